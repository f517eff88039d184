"""Students of examples/vehicle.py against its OSQP MPC, on one core: in Python, and exported as C.

Usage: python benchmarks/deployment.py [python] [c]
"""

import runpy
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import EXAMPLES_DIRECTORY, FIRST_HELD_OUT_SEED, RUNS_DIRECTORY, print_table, run_selected_benchmarks

from lunar_pilot import pipeline
from lunar_pilot.core.jit import limit_to_one_thread
from lunar_pilot.data.files import read_json
from lunar_pilot.pipeline.outputs import run_stage_if_missing
from lunar_pilot.runtime import load_controller
from lunar_pilot.students.export.runtimes import find_c_compiler, run_c_model

EXAMPLE_PATH = EXAMPLES_DIRECTORY / "vehicle.py"
EXAMPLE = runpy.run_path(str(EXAMPLE_PATH))
TASK = str(EXAMPLE_PATH)
BASES = ("nano", "mlp")
TRAINING_EPISODE_COUNT = 100
TIMED_EPISODE_COUNT = 10
FAULT_STEP = 50
FAULT_STRENGTH = 0.7
COMPILER_FLAGS = ("-O3", "-march=native")
# Prints the seconds of each call, for rows of float32 on standard input. The clock's own cost is included.
TIMER_SOURCE = """
#include <stdio.h>
#include <time.h>
#include "model.h"
int main(void) {
    static model_workspace workspace;
    float features[MODEL_FEATURE_COUNT];
    model_action action[MODEL_ACTION_SIZE];
    struct timespec start, end;
    while (fread(features, sizeof features, 1, stdin)) {
        clock_gettime(CLOCK_MONOTONIC, &start);
        model_select_action(features, action, &workspace);
        clock_gettime(CLOCK_MONOTONIC, &end);
        printf("%.9f\\n", (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec));
    }
}
"""


class Trace(NamedTuple):
    seconds: float  # the median time of one action
    actions: list[Any]


@cache
def train_student(base: str) -> Path:
    """Clone the teacher. A student's speed depends on its default size and its template, and not on its training."""
    dataset = run_stage_if_missing(
        pipeline.generate, RUNS_DIRECTORY / "deployment-data", task=TASK, flights=TRAINING_EPISODE_COUNT
    )
    return run_stage_if_missing(pipeline.finetune, RUNS_DIRECTORY / f"deployment-{base}", dataset, base=base)


def run_timed_episodes(
    reset: Callable[[], object], select_action: Callable[[Any, float], Any], on_step: Callable[[], object] = object
) -> Trace:
    """Time `select_action(observation, strength)` in a plain Gymnasium loop, with a steering fault in each episode."""
    env = EXAMPLE["VehicleEnv"]()
    seconds = []
    actions = []
    for seed in range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + TIMED_EPISODE_COUNT):
        observation, _ = env.reset(seed=seed)
        reset()
        for step_index in range(EXAMPLE["EPISODE_STEPS"]):
            env.strength = FAULT_STRENGTH if step_index >= FAULT_STEP else 1.0
            start_time = time.perf_counter()
            action = select_action(observation, env.strength)
            seconds.append(time.perf_counter() - start_time)
            actions.append(action)
            on_step()
            observation, _, terminated, *_ = env.step(action)
            if terminated:
                break
    return Trace(float(np.median(seconds)), actions)


def measure_mpc() -> float:
    """Return the median seconds of the example's warm-started solve, with its update of the problem."""
    return run_timed_episodes(object, EXAMPLE["VehicleMpc"]().act).seconds


def format_times(seconds: float, mpc_seconds: float) -> tuple[str, ...]:
    return f"{seconds * 1e6:.1f} µs", f"{mpc_seconds * 1e6:.0f} µs", f"{mpc_seconds / seconds:.1f}"


def run_controller(policy: str | Path, shield: str, features: list[dict[str, float]] | None = None) -> Trace:
    """Time `Controller.select_action`, and append each step's features to `features` if it is given."""
    controller = load_controller(policy, task=TASK, shield=shield)

    def record_features() -> None:
        if features is not None and controller.last_step:
            features.append(controller.last_step.features)

    return run_timed_episodes(
        controller.reset, lambda observation, _: controller.select_action(observation), record_features
    )


def measure_python() -> None:
    """The MPC needs the fault estimate too, so it is also timed inside a controller, which computes that."""
    rows = []
    for base in BASES:
        for shield in ("off", "recover"):
            seconds = run_controller(train_student(base), shield).seconds
            teacher_seconds = run_controller("teacher", "off").seconds
            rows.append(
                (base, shield, *format_times(seconds, measure_mpc()), *format_times(seconds, teacher_seconds)[1:])
            )
    headings = (
        "Student",
        "Shield",
        "`select_action`",
        "MPC alone",
        "Times faster",
        "MPC in a controller",
        "Times faster",
    )
    print_table(headings, rows)


def measure_c() -> None:
    compiler = [*(find_c_compiler() or ["cc"]), *COMPILER_FLAGS]
    rows = []
    for base in BASES:
        directory = RUNS_DIRECTORY / f"deployment-{base}-c"
        run_stage_if_missing(pipeline.export, directory, train_student(base), format="c")
        step_features: list[dict[str, float]] = []
        expected_actions = run_controller(train_student(base), "off", step_features).actions
        feature_names = read_json(directory / "model.json")["features"]
        matrix = np.array([[features[name] for name in feature_names] for features in step_features], np.float32)
        max_error = np.abs(run_c_model(compiler, directory, matrix) - expected_actions).max()
        with tempfile.TemporaryDirectory() as build_directory:
            source = Path(build_directory, "timer.c")
            source.write_text(TIMER_SOURCE)
            executable = source.with_suffix(".exe")
            subprocess.run(
                [*compiler, "-I", directory, source, directory / "model.c", "-lm", "-o", executable], check=True
            )
            seconds = float(
                np.median(np.array(subprocess.check_output(executable, input=matrix.tobytes()).split(), float))
            )
        rows.append((base, *format_times(seconds, measure_mpc()), f"{max_error:.0e} in {len(matrix):,} steps"))
    print_table(
        ("Student", "Exported C", "MPC", "Times faster", "Largest difference from the controller's action"), rows
    )


if __name__ == "__main__":
    with limit_to_one_thread():
        run_selected_benchmarks(measure_python, measure_c)
