import os
import signal

import hypothesis
import pytest

from lunar_pilot import pipeline
from lunar_pilot.pipeline.cli import main
from lunar_pilot.pipeline.startup import retain_freed_memory

# This keeps Ray on loopback. Ray reads it on import.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# A shell ignores SIGINT in a background job, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
retain_freed_memory()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return pipeline.generate(flights=12, out=tmp_path_factory.mktemp("shared") / "dataset")


@pytest.fixture(scope="session")
def checkpoint(dataset):
    return pipeline.finetune(dataset, steps=60, batch=64, backend="torch", out=dataset.parent / "checkpoint")


@pytest.fixture
def use_tmp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_failing_command(capsys):
    """Return a function that runs a command, asserts that it fails without a traceback, and returns its message."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        stderr = capsys.readouterr().err
        assert exit_info.value.code
        assert "Traceback" not in stderr
        assert stderr.splitlines()[-1].startswith("lunar-pilot: ")
        return stderr.splitlines()[-1]

    return run_command
