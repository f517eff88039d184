"""Students that read history, against those that read an onboard estimate."""

from functools import partial
from pathlib import Path
from typing import Any

from common import (
    ARCADE_PAD_COUNT,
    FIRST_HELD_OUT_SEED,
    RUNS_DIRECTORY,
    evaluate_policy,
    format_landing_count,
    get_task_file,
    print_table,
    run_selected_benchmarks,
)

from lunar_pilot import pipeline
from lunar_pilot.data.checkpoints import read_training_log
from lunar_pilot.pipeline.outputs import run_stage_if_missing
from lunar_pilot.tasks.registry import find_task

EPISODE_COUNT = 1000
ROUND_COUNT = 2  # of DAgger
HEADINGS = ("Task", "Prompt", "Base", "Successes", "Mean return", "Repeats its action at a switch")


def _get_directory(task: str) -> Path:
    return RUNS_DIRECTORY / "history" / Path(task).stem


def _train_student(task: str, template: str | None, base: str, directory: Path) -> Path:
    """Train as `demo` does, with ROUND_COUNT rounds. All the students of `task` start from one dataset."""
    get_options = partial(find_task(task).defaults.get_demo_options, base=base)
    dataset_directory = _get_directory(task) / "dataset"
    dataset = run_stage_if_missing(pipeline.generate, dataset_directory, task=task, **get_options("generate"))
    cloned = run_stage_if_missing(
        pipeline.finetune, directory / "cloned", dataset, base=base, template=template, **get_options("finetune")
    )
    dagger_options = get_options("dagger") | {"template": template, "task": task, "rounds": ROUND_COUNT}
    rounds = run_stage_if_missing(pipeline.dagger, directory / "dagger", cloned, data=dataset, **dagger_options)
    return rounds / "checkpoint"


def _measure_student(task: str, prompt: str, template: str | None, base: str, **conditions: Any) -> list[str]:
    directory = _get_directory(task) / f"{prompt}-{base}"
    student = _train_student(task, template, base, directory)
    seed_count = -(-EPISODE_COUNT // (ARCADE_PAD_COUNT if task == "arcade" else 1))
    seeds = f"{FIRST_HELD_OUT_SEED}-{FIRST_HELD_OUT_SEED + seed_count - 1}"
    run_name = str(directory.relative_to(RUNS_DIRECTORY) / "evaluation")
    total = evaluate_policy(run_name, student, task=task, shield="off", seeds=seeds, **conditions)["total"]
    repetition = read_training_log(student).get("repetition")
    return [
        Path(task).stem,
        prompt,
        base,
        format_landing_count(total),
        "" if total["mean_return"] is None else f"{total['mean_return']:.1f}",
        f"{repetition['repeats']}/{repetition['switches']}" if repetition else "",
    ]


def _measure_lander(task: str, base: str, **conditions: Any) -> None:
    print_table(HEADINGS, [_measure_student(task, name, name, base, **conditions) for name in ("estimate", "history")])


def measure_arcade() -> None:
    _measure_lander("arcade", "nano", faults="random")


def measure_gym() -> None:
    _measure_lander("gym", "nano", faults="0.7", fault_at="2")


def measure_quadrotor() -> None:
    students = {"estimate": get_task_file("quadrotor"), "history": get_task_file("quadrotor_history")}
    print_table(
        HEADINGS, [_measure_student(task, name, None, "nano", faults="random") for name, task in students.items()]
    )


if __name__ == "__main__":
    run_selected_benchmarks(measure_arcade, measure_gym, measure_quadrotor)
