"""`python -m lunar_pilot.pipeline` is the command line, for launchers that want a module."""

from lunar_pilot.pipeline.cli import run_process

if __name__ == "__main__":
    run_process()
