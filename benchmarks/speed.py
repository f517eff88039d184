"""The time of one step on one thread, against a baseline on the same states.

Usage: python benchmarks/speed.py [planner] [student] [full_size_student]
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import laya
import numpy as np
import pyarrow.parquet as pq
import reference
import torch
from common import get_held_out_seeds, print_table, run_selected_benchmarks
from training import build_large_student, generate_dataset

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.jit import limit_to_one_thread
from lunar_pilot.core.records import StepRecord
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.option_groups import RolloutOptions
from lunar_pilot.runtime import load_controller
from lunar_pilot.runtime.loading import assemble_controller
from lunar_pilot.runtime.registry import find_student_checkpoint
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.students.checkpoint import Checkpoint, open_checkpoint
from lunar_pilot.students.pilot import Student
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.teachers.arcade.mpc import MPC_CONFIGS, ArcadeMpc
from lunar_pilot.worlds.arcade.physics import NOOP_ACTION

TASK = find_task("arcade")
DISTRIBUTIONS = episodes.resolve_distributions(TASK, RolloutOptions(), "1,0.4", None)
EPISODE_CONFIGS = episodes.build_evaluation_set(DISTRIBUTIONS, get_held_out_seeds(3)).sample_configs(slice(None))
HEADINGS = ("What", "Time", "Baseline", "Times faster")
PLANNER_STEP_STRIDE = 5
BATCH_REPEAT_COUNT = 5
FULL_SIZE_PROMPT_STRIDES = {"cpu": 500, "cuda": 20}


def measure_median_seconds[T](function: Callable[[T], object], inputs: Sequence[T]) -> float:
    function(inputs[0])  # to compile it and fill its caches
    seconds = []
    for argument in inputs:
        start_time = time.perf_counter()
        function(argument)
        seconds.append(time.perf_counter() - start_time)
    return float(np.median(seconds))


def format_row(label: str, seconds: float, baseline_name: str, baseline_seconds: float) -> tuple[str, ...]:
    baseline = f"{baseline_name}, {baseline_seconds * 1e3:.2f} ms"
    return label, f"{seconds * 1e3:.3f} ms", baseline, f"{baseline_seconds / seconds:.1f}"


def run_episode(controller: Controller, config: Any) -> list[StepRecord]:
    return list(run_episodes(TASK.environment.create_simulator(), [config], controller))


def run_unshielded_episode(policy: Policy, config: Any) -> list[StepRecord]:
    return run_episode(assemble_controller(TASK, policy, NoShield()), config)


def measure_planner() -> None:
    """Time the published MPC on an episode to each pad, and the recover shield, against the NumPy reference."""
    search_seconds = []
    reference_seconds = []
    policy_seconds = []
    cost_differences = []
    for config in EPISODE_CONFIGS[:3]:
        mpc = ArcadeMpc(MPC_CONFIGS["mpc-published"], returns_action_costs=False)
        reference_mpc = reference.Teacher(reference.MAPS["classic"], config.target_index or 0)
        steps = run_unshielded_episode(mpc, config)[::PLANNER_STEP_STRIDE]
        policy_seconds += [step.seconds["pilot"] for step in steps]
        observations = [step.batch.observation[0] for step in steps]
        reference_states = [reference.LanderState(*observation[:5]) for observation in observations]
        estimates = [
            np.array([[*observation, reference.THRUST, reference.TURN_RATE, NOOP_ACTION]])
            for observation in observations
        ]
        search = partial(mpc.compute_action_costs, env_indices=np.array([0]), each_action=False)
        search_seconds.append(measure_median_seconds(search, estimates))
        reference_seconds.append(measure_median_seconds(reference_mpc.search_plan, reference_states))
        for estimate, state in zip(estimates, reference_states, strict=True):
            cost_differences.append(abs(search(estimate).min() - reference_mpc.search_plan(state)[1]))

    seconds = {
        f"One mpc-published plan (costs within {max(cost_differences):.0e})": np.median(search_seconds),
        "The same through `select_actions`, in an episode": np.median(policy_seconds),
    }
    for policy_name in ("mpc", "random"):
        controller = load_controller(policy_name, task="arcade", shield="recover")
        steps = [step for config in EPISODE_CONFIGS for step in run_episode(controller, config)]
        shield_seconds = [step.seconds["shield"] + step.seconds["teacher"] for step in steps]
        seconds[f"recover and its teacher, 99th percentile, under {policy_name}"] = np.percentile(shield_seconds, 99)
    baseline = "NumPy plan", float(np.median(reference_seconds))
    print_table(HEADINGS, [format_row(label, float(value), *baseline) for label, value in seconds.items()])


def measure_upstream_predict(checkpoint: Checkpoint, device: str, prompts: Sequence[str]) -> tuple[str, float]:
    agent = laya.load(str(checkpoint.directory), device=device)
    predict: Callable[[str], object] = partial(agent.predict, questions=checkpoint.metadata.questions)
    return "Laya's `predict`", measure_median_seconds(predict, prompts)


def measure_student() -> None:
    checkpoint = find_student_checkpoint(TASK, "nano")
    student = Student(checkpoint)
    steps = run_unshielded_episode(student, EPISODE_CONFIGS[0])
    prompts = [prompt for step in steps for prompt in step.policy_output.prompts or ()]
    baseline = measure_upstream_predict(checkpoint, "cpu", prompts)
    single_seconds = measure_median_seconds(student.answer, [[prompt] for prompt in prompts])
    batch_seconds = measure_median_seconds(student.answer, [prompts] * BATCH_REPEAT_COUNT)
    rows = [
        format_row("One nano decision, from text to probabilities", single_seconds, *baseline),
        format_row(f"The same, for each of {len(prompts)} prompts together", batch_seconds / len(prompts), *baseline),
    ]
    print_table(HEADINGS, rows)


def measure_full_size_student() -> None:
    """Time a network of the published Laya's shape, on the GPU if there is one."""
    checkpoint = open_checkpoint(build_large_student(multilingual=True, tokens="digits"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    all_prompts = pq.read_table(min(generate_dataset().glob("data/train-*")))["prompt"].to_pylist()
    prompts = all_prompts[:: FULL_SIZE_PROMPT_STRIDES[device]]
    baseline = measure_upstream_predict(checkpoint, device, prompts)
    rows = []
    for precision in ("fp32", "bf16"):
        student = Student(checkpoint, "torch", device, precision)
        seconds = measure_median_seconds(student.answer, [[prompt] for prompt in prompts])
        rows.append(format_row(f"One full-size Laya decision on the {device}, in {precision}", seconds, *baseline))
    print_table(HEADINGS, rows)


if __name__ == "__main__":
    with limit_to_one_thread():
        run_selected_benchmarks(measure_planner, measure_student, measure_full_size_student)
