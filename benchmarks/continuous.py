"""Closed-loop cost of continuous students against their teacher's, by the number of actuators.

Usage: python benchmarks/continuous.py [two_actuators] [eight_actuators] [thirty_two_actuators]

The plant is a random unstable linear system with bounded inputs and process noise. The teacher is a saturated LQR.
"""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from common import FIRST_HELD_OUT_SEED, RUNS_DIRECTORY, evaluate_policy, print_table, run_selected_benchmarks
from numpy.typing import NDArray
from scipy.linalg import solve_discrete_are

from lunar_pilot import pipeline
from lunar_pilot.data.checkpoints import read_training_log
from lunar_pilot.pipeline import Plant
from lunar_pilot.pipeline.outputs import run_stage_if_missing

type Vector = NDArray[np.float64]

STATE_SIZE = 6
EPISODE_LENGTH = 60  # steps
EVALUATION_EPISODE_COUNT = 200
SPECTRAL_RADIUS = 1.02
ACTION_WEIGHT = 0.1
PROCESS_NOISE = 0.01  # standard deviation per step


def build_system(actuator_count: int) -> tuple[Vector, Vector]:
    """Return the state matrix and the input matrix. The actuators' total authority does not depend on their count."""
    rng = np.random.default_rng(0)
    state_matrix = np.eye(STATE_SIZE) + rng.normal(0, 0.1, (STATE_SIZE, STATE_SIZE))
    state_matrix *= SPECTRAL_RADIUS / np.abs(np.linalg.eigvals(state_matrix)).max()
    return state_matrix, rng.normal(0, 0.2 / np.sqrt(actuator_count), (STATE_SIZE, actuator_count))


class LinearEnv(gym.Env[Vector, Vector]):
    def __init__(self, actuator_count: int) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (STATE_SIZE,), np.float64)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (actuator_count,), np.float64)
        self._state_matrix, self._input_matrix = build_system(actuator_count)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Vector, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self.np_random.uniform(-1, 1, STATE_SIZE)
        self._step_count = 0
        return self._state, {}

    def step(self, action: Vector) -> tuple[Vector, float, bool, bool, dict[str, Any]]:
        cost = self._state @ self._state + ACTION_WEIGHT * action @ action
        noise = self.np_random.normal(0, PROCESS_NOISE, STATE_SIZE)
        self._state = self._state_matrix @ self._state + self._input_matrix @ action + noise
        self._step_count += 1
        return self._state, -float(cost), False, self._step_count == EPISODE_LENGTH, {}


def create_plant(actuator_count: int) -> Plant:
    state_matrix, input_matrix = build_system(actuator_count)
    action_weights = ACTION_WEIGHT * np.eye(actuator_count)
    cost_matrix = solve_discrete_are(state_matrix, input_matrix, np.eye(STATE_SIZE), action_weights)
    weighted_inputs = input_matrix.T @ cost_matrix
    gain = np.linalg.solve(action_weights + weighted_inputs @ input_matrix, weighted_inputs @ state_matrix)
    return Plant(
        partial(LinearEnv, actuator_count),
        teacher=lambda state: np.clip(-gain @ state, -1, 1),
        name=f"linear-{actuator_count}",
    )


def compare_with_teacher(actuator_count: int) -> None:
    """Train each base by `finetune` alone, with its default options."""
    plant = create_plant(actuator_count)
    prefix = f"linear-{actuator_count}"
    dataset = run_stage_if_missing(pipeline.generate, RUNS_DIRECTORY / f"{prefix}-data", task=plant, flights=200)
    seeds = f"{FIRST_HELD_OUT_SEED}-{FIRST_HELD_OUT_SEED + EVALUATION_EPISODE_COUNT - 1}"

    def measure_cost(name: str, policy: Any) -> float:
        report = evaluate_policy(f"{prefix}-{name}-evaluation", policy, task=plant, seeds=seeds, shield="off")
        return -float(report["total"]["mean_return"])

    teacher_cost = measure_cost("teacher", "teacher")
    rows = []
    for base in ("nano", "mlp"):
        student = run_stage_if_missing(pipeline.finetune, RUNS_DIRECTORY / f"{prefix}-{base}", dataset, base=base)
        action_error = read_training_log(student)["curve"][-1]["validation_action_error"]
        rows.append((actuator_count, base, f"x{measure_cost(base, student) / teacher_cost:.4f}", f"{action_error:.2%}"))
    print_table(("Actuators", "Base", "Cost against the teacher's", "Mean action error, of the range"), rows)


def measure_two_actuators() -> None:
    compare_with_teacher(2)


def measure_eight_actuators() -> None:
    compare_with_teacher(8)


def measure_thirty_two_actuators() -> None:
    compare_with_teacher(32)


if __name__ == "__main__":
    run_selected_benchmarks(measure_two_actuators, measure_eight_actuators, measure_thirty_two_actuators)
