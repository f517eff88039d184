"""The CPU time to reach a return of 308 on `gym` with x0.7 at 2 s. Usage: python benchmarks/rl_race.py [ppo] [finetune]

Each method trains anew with more steps each time, until its greedy policy reaches that return on validation seeds. Only
the last run's commands are counted, start-up and the teacher's episodes included.
"""

from collections.abc import Callable
from pathlib import Path

from common import (
    RUNS_DIRECTORY,
    CommandCost,
    evaluate_policy,
    format_landing_count,
    measure_command,
    print_table,
    run_selected_benchmarks,
)

from lunar_pilot.data.files import read_json, write_json

TARGET_RETURN = 308
STEP_COUNTS = (1_000_000, 1_500_000, 2_000_000, 3_000_000, 4_000_000)
CONDITIONS = ("--faults", "0.7", "--fault-at", "2")
ONE_CORE = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}  # a waiting thread would count as CPU time
HEADINGS = ("Method", "Steps", "CPU time", "Validation return", "Fresh: strict passes", "Return")

type TrainedPolicy = tuple[Path, float]  # its directory, and the CPU seconds that it took


def run_command(run_name: str, *arguments: object) -> TrainedPolicy:
    """Run `lunar-pilot ARGUMENTS` on one core, unless its result is stored."""
    directory = RUNS_DIRECTORY / f"race-{run_name}"
    cost_path = directory.with_suffix(".json")
    if not cost_path.exists():
        write_json(cost_path, measure_command(*arguments, "--out", directory, "--overwrite", environment=ONE_CORE))
    return directory, CommandCost(*read_json(cost_path)).cpu_seconds


def generate_dataset() -> TrainedPolicy:
    return run_command("data", "generate", "--task", "gym", *CONDITIONS, "--flights", 40)


def train_ppo(step_count: int) -> TrainedPolicy:
    return run_command(f"ppo-{step_count}", "train-rl", "ppo", *CONDITIONS, "--steps", step_count)


def finetune_mlp(step_count: int) -> TrainedPolicy:
    dataset, generation_seconds = generate_dataset()
    cloned, cloning_seconds = run_command("mlp", "finetune", dataset, "--base", "mlp", "--steps", 500)
    options = "--env-steps", step_count, "--rounds", 1, "--validation-flights", 20, "--failure-penalty", 150
    tuned, seconds = run_command(f"mlp-{step_count}", "rl-finetune", cloned, *CONDITIONS, *options)
    return tuned, generation_seconds + cloning_seconds + seconds


def finetune_nano(step_count: int) -> TrainedPolicy:
    actor, actor_seconds = finetune_mlp(step_count)
    cloned, cloning_seconds = run_command("nano", "finetune", generate_dataset()[0], "--steps", 10)
    options = "--actor", actor, "--env-steps", 0, "--rounds", 1, "--validation-flights", 20
    distillation = "--optimizer", "shampoo", "--steps", 400
    tuned, seconds = run_command(f"nano-{step_count}", "rl-finetune", cloned, *CONDITIONS, *options, *distillation)
    return tuned, actor_seconds + cloning_seconds + seconds


def measure_method(label: str, train_policy: Callable[[int], TrainedPolicy], min_step_count: int = 0) -> int:
    """Print a row for each step count from `min_step_count` until the target is reached. Return the last count."""
    rows = []
    options = {"task": "gym", "shield": "off", "faults": "0.7"}
    for step_count in (count for count in STEP_COUNTS if count >= min_step_count):
        policy, seconds = train_policy(step_count)
        validation = evaluate_policy(f"{policy.name}-validation", policy, seeds="2000-2299", **options)["total"]
        rows.append([label, f"{step_count:,}", f"{seconds:.0f} s", f"{validation['mean_return']:.1f}", "", ""])
        if validation["mean_return"] >= TARGET_RETURN:
            fresh = evaluate_policy(f"{policy.name}-fresh", policy, seeds="100000-100999", **options)["total"]
            rows[-1][-2:] = format_landing_count(fresh), f"{fresh['mean_return']:.1f}"
            break
    print_table(HEADINGS, rows)
    return step_count


def race_ppo() -> None:
    measure_method("`train-rl ppo`", train_ppo)


def race_finetune() -> None:
    step_count = measure_method("`rl-finetune`, `mlp`", finetune_mlp)
    measure_method("`rl-finetune`, `nano`", finetune_nano, step_count)


if __name__ == "__main__":
    run_selected_benchmarks(race_ppo, race_finetune)
