"""`lunar-pilot demo`: its time and memory from a cold start, and how its student performs.

Usage: python benchmarks/demo.py [SEED ...]
"""

import sys
import tempfile

from common import (
    RUNS_DIRECTORY,
    CommandCost,
    evaluate_policy,
    format_landing_count,
    get_held_out_seeds,
    measure_command,
    print_table,
)

from lunar_pilot.data.files import read_json, write_json

DEFAULT_SEEDS = (0, 1, 2)
HEADINGS = (
    "Seed",
    "Time",
    "Memory",
    "Alone, published",
    "Alone, random faults",
    "Cost shield at 0.1",
    "Vetoed",
    "Calibration error",
)


def measure_demo(seed: int) -> CommandCost:
    result_path = RUNS_DIRECTORY / f"demo-{seed}.json"
    if not result_path.exists():
        with tempfile.TemporaryDirectory() as empty_cache:  # so that compiling is counted
            arguments = "demo", "--seed", seed, "--out", RUNS_DIRECTORY / f"demo-{seed}", "--overwrite"
            write_json(result_path, measure_command(*arguments, environment={"NUMBA_CACHE_DIR": empty_cache}))
    return CommandCost(*read_json(result_path))


def evaluate_demo(seed: int, cost: CommandCost) -> tuple[object, ...]:
    directory = RUNS_DIRECTORY / f"demo-{seed}"
    published = read_json(directory / "report.json")
    fresh = evaluate_policy(
        f"demo-{seed}-fresh", directory, shield="off", seeds=get_held_out_seeds(900), faults="random"
    )
    shielded = evaluate_policy(f"demo-{seed}-cost", directory, shield="cost", margin=0.1)
    return (
        seed,
        f"{cost.seconds:.0f} s",
        f"{cost.peak_gigabytes:.2f} GB",
        *(format_landing_count(report["total"]) for report in (published, fresh, shielded)),
        f"{shielded['total']['veto_rate']:.1%}",
        f"{published['calibration']['expected_calibration_error']:.3f}",
    )


if __name__ == "__main__":
    costs = {seed: measure_demo(seed) for seed in list(map(int, sys.argv[1:])) or DEFAULT_SEEDS}
    print_table(HEADINGS, [evaluate_demo(seed, cost) for seed, cost in costs.items()])
