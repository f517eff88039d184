"""What `Controller.select_action` adds to the student's own work, with the shield off.

The bare student is what a user would otherwise call at each step: the estimator's update, the feature extractor and
the student. The last column leaves out the first two, which a student with an estimate cannot do without.
"""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import numpy as np
from common import FIRST_HELD_OUT_SEED, print_table

from lunar_pilot.core.records import ObservationBatch, Transition
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.runtime import load_controller
from lunar_pilot.runtime.loading import create_feature_extractor
from lunar_pilot.students.pilot import Student
from lunar_pilot.tasks.registry import find_task

RESET_OPTIONS: dict[str, dict[str, Any]] = {"arcade": {"pad": 0}, "gym": {}}
REPEAT_COUNT = 10
ENV_INDICES = np.zeros(1, dtype=np.int64)


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_task(task_name: str) -> tuple[str, ...]:
    task = find_task(task_name)
    controller = load_controller("nano", task, shield="off")
    distribution = task.scenarios.find_distribution(None, None)
    config = distribution.sample_config(FIRST_HELD_OUT_SEED, distribution.pads[0], "")
    steps = list(run_episodes(task.environment.create_simulator(), [config], controller))
    student = cast(Student, controller.policy)
    extractor = create_feature_extractor(task, student.template)

    def run_bare_step(transition: Transition) -> None:
        extractor.observe_transition(transition)
        features = extractor.extract_features(ObservationBatch(ENV_INDICES, transition.observation))
        student.select_actions(ObservationBatch(ENV_INDICES, transition.observation, features))

    seconds = []
    for _ in range(REPEAT_COUNT):
        controller.reset(**RESET_OPTIONS[task_name])
        controller.select_action(steps[0].batch.observation[0])
        extractor.reset([config.create_context()])
        extractor.extract_features(steps[0].batch)
        for previous, step in pairwise(steps):
            controller_seconds = measure_seconds(controller.select_action, step.batch.observation[0])
            bare_seconds = measure_seconds(run_bare_step, previous.transition)
            seconds.append((controller_seconds, bare_seconds, measure_seconds(student.select_actions, step.batch)))
    total, *baselines = 1e6 * np.median(seconds, axis=0)
    return task_name, f"{total:.0f} µs", *(f"{baseline:.0f} µs (x{total / baseline:.2f})" for baseline in baselines)


if __name__ == "__main__":
    headings = "Task", "`select_action`", "The bare student, with its estimator", "From ready features"
    print_table(headings, [measure_task(task_name) for task_name in RESET_OPTIONS])
