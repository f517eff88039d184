"""The examples, from their files to a student, beside the MLP and the teacher on 200 fresh episodes.

Usage: python benchmarks/plants.py [pendulum] [cartpole] [reactor] [double_pendulum] [vehicle] [quadrotor]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from common import FIRST_HELD_OUT_SEED, RUNS_DIRECTORY, get_task_file, measure_command, print_table

from lunar_pilot import pipeline
from lunar_pilot.data.files import read_json, write_json
from lunar_pilot.data.records import get_column
from lunar_pilot.data.runs import open_run
from lunar_pilot.pipeline.outputs import run_stage_if_missing
from lunar_pilot.runtime import load_controller
from lunar_pilot.tasks.registry import find_task

EXAMPLE_NAMES = ("pendulum", "cartpole", "reactor", "double_pendulum", "vehicle", "quadrotor")
EPISODE_COUNT = 200
SEEDS = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + EPISODE_COUNT)
TIMED_EPISODE_COUNT = 3


class DemoCost(NamedTuple):
    """Times are CPU seconds over all processes, which other load on the machine changes little."""

    cpu_seconds: float
    student_cpu_seconds: float  # until the text student was finished
    peak_gigabytes: float


def _get_child_cpu_seconds() -> float:
    process = psutil.Process()
    seconds = sum(process.cpu_times()[2:4])
    with suppress(psutil.Error):
        seconds += sum(sum(child.cpu_times()[:4]) for child in process.children(recursive=True))
    return float(seconds)


def measure_demo(name: str) -> DemoCost:
    """Run `demo` with its defaults, unless an earlier run of this benchmark has."""
    directory = RUNS_DIRECTORY / name
    if not (result_path := RUNS_DIRECTORY / f"{name}.json").exists():
        start_seconds = _get_child_cpu_seconds()
        student_seconds = start_seconds
        with ThreadPoolExecutor(1) as executor:
            demo = executor.submit(measure_command, "demo", "--task", get_task_file(name), "--out", directory)
            while not (demo.done() or (RUNS_DIRECTORY / f"{name}.partial/checkpoint").exists()):
                time.sleep(0.5)
                student_seconds = _get_child_cpu_seconds()
        seconds = _get_child_cpu_seconds() - start_seconds, student_seconds - start_seconds
        write_json(result_path, [*seconds, demo.result().peak_gigabytes])
    return DemoCost(*read_json(result_path))


def list_policies(name: str) -> dict[str, Any]:
    demo = RUNS_DIRECTORY / name
    return {"Teacher": find_task(get_task_file(name)).teachers.names[0], "Student": demo, "MLP": demo / "mlp"}


def evaluate_alone(name: str, label: str, policy: Any) -> Path:
    """Run `policy` with no shield on the fresh seeds, with random faults if the plant has any."""
    options = {"task": get_task_file(name), "shield": "off", "labels": False, "seeds": SEEDS, "faults": "random"}
    return run_stage_if_missing(pipeline.shield_eval, RUNS_DIRECTORY / f"{name}-{label}", policy, **options)


def measure_step_seconds(name: str, policy: Any, run_directory: Path) -> float:
    """The median time of `select_action`, on the observations of the policy's own first episodes."""
    controller = load_controller(policy, task=get_task_file(name), shield="off")
    seconds = []
    for episode_index in range(TIMED_EPISODE_COUNT):
        steps = open_run(run_directory).read_table("decisions", [episode_index], ["flight", "observation"])
        controller.reset()
        for observation in get_column(steps, "observation"):
            start_time = time.perf_counter()
            controller.select_action(observation)
            seconds.append(time.perf_counter() - start_time)
    return float(np.median(seconds))


def main(names: list[str]) -> None:
    if unknown_names := set(names) - set(EXAMPLE_NAMES):
        raise SystemExit(f"unknown example {min(unknown_names)}: choose from {', '.join(EXAMPLE_NAMES)}")
    demo_rows = []
    policy_rows = []
    for name in names:
        cost = measure_demo(name)
        training_log = read_json(RUNS_DIRECTORY / name / "checkpoint/training.json")
        times = f"{cost.cpu_seconds:.0f} s", f"{cost.student_cpu_seconds:.0f} s", f"{cost.peak_gigabytes:.2f} GB"
        demo_rows.append((name, *times, len(training_log["rounds"]) - 1, training_log["stop_reason"]))
        for label, policy in list_policies(name).items():
            run_directory = evaluate_alone(name, label, policy)
            total = open_run(run_directory).report["total"]
            step_microseconds = 1e6 * measure_step_seconds(name, policy, run_directory)
            successes = f"{total['landed']}/{total['flights']}"
            policy_rows.append((name, label, successes, f"{total['mean_return']:.5g}", f"{step_microseconds:,.0f}"))
    print_table(("Example", "`demo`, CPU time", "Until the student", "Memory", "Rounds", "Stopped because"), demo_rows)
    print_table(("Example", "Policy", "Successes", "Mean return", "`select_action`, microseconds"), policy_rows)


if __name__ == "__main__":
    main(sys.argv[1:] or list(EXAMPLE_NAMES))
