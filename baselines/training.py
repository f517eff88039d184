"""The training loop that all algorithms share: the learning curve, validation, the best weights, and resuming."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from safetensors.torch import save

from lunar_pilot.baselines.hyperparameters import Hyperparameters
from lunar_pilot.baselines.networks import Network, export_weights
from lunar_pilot.baselines.resume import load_state, save_state
from lunar_pilot.baselines.rewards import EnvFactory
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import create_progress_bar

CURVE_POINT_COUNT = 100
POINTS_PER_VALIDATION = 8
RETURN_WINDOW = 100  # episodes in the curve's moving average


class Trainer(Protocol):
    step_count: int
    episode_returns: list[float]  # of finished training episodes

    def get_network(self) -> Network:
        """Return the network to evaluate. It may share its weights with the one in training."""

    def learn(self, callback: Callable[[], None]) -> None:
        """Train up to `total_steps`, and call `callback` between updates."""


class ValidationResult(NamedTuple):
    success_rate: float
    mean_return: float | None  # None if the task's simulator has no reward


type CurvePoint = dict[str, float]  # an entry of `curve` in training.json
type EvaluationFunction = Callable[[Network], ValidationResult]


@dataclass
class TrainingRun:
    trainer: Trainer
    success_weight: float
    curve: list[CurvePoint] = field(default_factory=list)
    seconds: float = 0.0
    best_weights: bytes = b""  # in the safetensors format
    best_point: CurvePoint = field(default_factory=dict)
    best_score: float = -math.inf

    def record_point(self, evaluate: EvaluationFunction | None) -> None:
        """Append a point to the curve. With `evaluate`, also validate, and keep the weights if they are the best."""
        point = {"step": self.trainer.step_count, "seconds": self.seconds}
        if episode_returns := self.trainer.episode_returns:
            del episode_returns[:-RETURN_WINDOW]
            point["return"] = float(np.mean(episode_returns))
        if evaluate:
            self._validate_network(evaluate, point)
        self.curve.append(point)

    def _validate_network(self, evaluate: EvaluationFunction, point: CurvePoint) -> None:
        network = self.trainer.get_network()
        weights = export_weights(network)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise InputError("the weights are no longer finite (NaN), so training stopped: lower --learning-rate")
        result = evaluate(network)
        point["validation_landed"] = result.success_rate
        if result.mean_return is not None:
            point["validation_return"] = result.mean_return
        score = (result.mean_return or 0) + self.success_weight * result.success_rate
        if score >= self.best_score:
            self.best_weights = save(weights)
            self.best_point = point
            self.best_score = score


def run_training(
    create_trainer: Callable[[], Trainer],
    create_env: EnvFactory,
    hyperparameters: Hyperparameters,
    evaluate: EvaluationFunction,
    state_path: Path,
    save_interval: float,
) -> TrainingRun:
    """Train up to `hyperparameters.total_steps`.

    Args:
        create_trainer: Called unless `state_path` exists.
        create_env: The environment factory that the trainer holds.
        hyperparameters: Those that the trainer holds.
        evaluate: Runs the validation episodes.
        state_path: The file in which the run is saved, and from which it resumes.
        save_interval: The minimum time between saves, in seconds.
    """
    total_steps = hyperparameters.total_steps
    min_point_interval = math.ceil(CURVE_POINT_COUNT * hyperparameters.min_validation_interval / total_steps)
    points_per_validation = max(POINTS_PER_VALIDATION, min_point_interval)
    run: TrainingRun
    if state_path.exists():
        run = load_state(state_path, create_env)
    else:
        run = TrainingRun(create_trainer(), hyperparameters.success_weight)
    last_save_time = time.monotonic()
    start_time = last_save_time - run.seconds

    def record_progress() -> None:
        nonlocal last_save_time
        progress.update(run.trainer.step_count - progress.n)
        previous_index = int(run.curve[-1]["step"] * CURVE_POINT_COUNT // total_steps) if run.curve else 0
        point_index = run.trainer.step_count * CURVE_POINT_COUNT // total_steps
        if not previous_index < point_index < CURVE_POINT_COUNT:
            return
        run.seconds = time.monotonic() - start_time
        is_validation_due = previous_index // points_per_validation < point_index // points_per_validation
        run.record_point(evaluate if is_validation_due else None)
        progress.set_postfix_str(f"return {run.curve[-1].get('return', np.nan):.4g}", refresh=False)
        if time.monotonic() - last_save_time >= save_interval:
            save_state(state_path, run, create_env)
            last_save_time = time.monotonic()

    with create_progress_bar("training", total_steps, "steps", run.trainer.step_count) as progress:
        run.trainer.learn(record_progress)
    run.seconds = time.monotonic() - start_time
    run.record_point(evaluate)
    return run
