"""The default `shield-eval` and `demo` of this checkout, against those of an older one in the same environment.

Usage: git worktree add ../baseline ae7aa52 && python benchmarks/baseline.py ../baseline [shield-eval] [demo]

`shield-eval` is timed with its kernels compiled, and `demo` with an empty cache, as on a fresh clone.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common import RUNS_DIRECTORY, CommandCost, format_landing_count, measure_command, print_table

from lunar_pilot.data.files import read_json, write_json

CHECKOUT = Path(__file__).resolve().parents[1]
COMMANDS = (("shield-eval", "mpc-published"), ("shield-eval", "mpc"), ("shield-eval", "nano"), ("demo",))
WARM_UP_FLAGS = ("--seeds=0", "--faults=0.4", "--pad=1")
HEADINGS = ("Command", "Baseline", "This checkout", "Times faster, wall", "Times faster, CPU", "Landed, before and now")


@contextmanager
def expose_checkout(checkout: Path) -> Iterator[dict[str, str]]:
    """Yield the environment variables with which `lunar_pilot` is imported from `checkout`, without installing it."""
    with tempfile.TemporaryDirectory() as directory:
        package_directory = Path(directory, "lunar_pilot")
        package_directory.mkdir()
        for init_path in checkout.glob("*/__init__.py"):
            (package_directory / init_path.parent.name).symlink_to(init_path.parent, target_is_directory=True)
        yield {"PYTHONPATH": directory}


def run_command(checkout: Path, label: str, command: Sequence[str]) -> tuple[CommandCost, str]:
    """Run `command` from `checkout`, unless its result is stored. Returns its cost and its landing count."""
    directory = RUNS_DIRECTORY / "-".join([label, *command])
    cost_path = directory.with_suffix(".json")
    if not cost_path.exists():
        arguments = *command, "--out", directory, "--overwrite"
        with expose_checkout(checkout) as environment, tempfile.TemporaryDirectory() as empty_cache:
            if command[0] == "demo":
                environment["NUMBA_CACHE_DIR"] = empty_cache
            else:
                measure_command(*arguments, *WARM_UP_FLAGS, environment=environment)
            write_json(cost_path, measure_command(*arguments, environment=environment))
    return CommandCost(*read_json(cost_path)), format_landing_count(read_json(directory / "report.json")["total"])


def compare_command(baseline: Path, command: Sequence[str]) -> tuple[str, ...]:
    old_cost, old_landings = run_command(baseline, "baseline", command)
    new_cost, new_landings = run_command(CHECKOUT, "current", command)
    return (
        f"`{' '.join(command)}`",
        *(f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} s of CPU" for cost in (old_cost, new_cost)),
        f"{old_cost.seconds / new_cost.seconds:.2f}",
        f"{old_cost.cpu_seconds / new_cost.cpu_seconds:.2f}",
        f"{old_landings}; {new_landings}",
    )


def main(arguments: Sequence[str]) -> None:
    known_names = {command[0] for command in COMMANDS}
    if not arguments or not Path(arguments[0], "pipeline").is_dir() or not known_names.issuperset(arguments[1:]):
        raise SystemExit(__doc__)
    commands = [command for command in COMMANDS if command[0] in (arguments[1:] or known_names)]
    print_table(HEADINGS, [compare_command(Path(arguments[0]).resolve(), command) for command in commands])


if __name__ == "__main__":
    main(sys.argv[1:])
