"""The training loop for either backend: batch order, learning rate, validation and resuming."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import SupportsFloat, TypedDict

import numpy as np

from lunar_pilot.core.answers import softmax
from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import create_progress_bar
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.data.files import read_json, remove_path, write_atomically, write_json
from lunar_pilot.students.backend import Learner, MicroBatch
from lunar_pilot.students.calibration import fit_temperature, has_enough_rows
from lunar_pilot.students.distributed import DistributedState
from lunar_pilot.students.objective import Objective
from lunar_pilot.students.training_data import TrainingDataset
from lunar_pilot.students.warmup import PROBE_STATE_COUNT

RAMP_FRACTION = 0.05  # of the steps
DECAY_FRACTION = 0.6  # of the steps
FULL_DEPTH_RATE_FRACTION = 0.25  # of the peak, for the steps after a warm-up
CURVE_POINT_COUNT = 100
MAX_VALIDATION_COUNT = 4
TRAINING_ROWS_PER_VALIDATION_ROW = 4  # at least, so that validation does not dominate a short run
VALIDATION_BATCH_SIZE = 64
MAX_PENDING_LOSSES = 50  # steps that may run before their losses are copied from the device and checked


class ValidationMetrics(TypedDict, total=False):
    validation_loss: float
    validation_agreement: float  # discrete actions: fraction of questions with the teacher's answer
    temperature: float  # discrete actions, given enough rows
    validation_action_error: float  # continuous actions: mean absolute error, as a fraction of the range


class CurvePoint(ValidationMetrics):
    """One entry of `training.json`'s curve."""

    step: int
    loss: float  # the mean since the previous point


def compute_rate_factor(step_index: int, step_count: int, decay_fraction: float) -> float:
    """Return the fraction of the peak learning rate. It ramps up, and falls over the last `decay_fraction` of steps."""
    ramp_factor = (step_index + 1) / (RAMP_FRACTION * step_count)
    decay_factor = (step_count - step_index) / (decay_fraction * step_count)
    return min(1.0, ramp_factor, decay_factor)


@dataclass(frozen=True)
class Schedule:
    step_count: int
    batch_size: int  # states in one update, over all processes
    micro_batch_count: int  # in one update, on each process
    peak_learning_rate: float
    seed: int
    save_interval_seconds: float
    warmup_step_count: int = 0  # the first steps, which run only `TrainerConfig.warmup_layer_count` layers
    measures_skipped_updates: bool = False  # see students/warmup.py
    samples_by_regret: bool = False

    def get_learning_rate(self, step_index: int) -> float:
        """Return the rate for a zero-based step: a linear ramp, a plateau, and a linear decay.

        A warm-up has that shape to itself. The steps after it only adapt the network to its full depth, so they ramp
        to a fraction of the peak and decay from there.
        """
        if 0 < self.warmup_step_count <= step_index:
            step_count = self.step_count - self.warmup_step_count
            factor = compute_rate_factor(step_index - self.warmup_step_count, step_count, 1.0)
            return FULL_DEPTH_RATE_FRACTION * self.peak_learning_rate * factor
        step_count = self.warmup_step_count or self.step_count
        return self.peak_learning_rate * compute_rate_factor(step_index, step_count, DECAY_FRACTION)

    def iterate_batches(
        self, row_count: int, first_step_index: int, probabilities: Floats | None = None
    ) -> Iterator[Ints]:
        """Yield row indices, shape (batch_size,), from shuffled epochs without end.

        A step's batch depends only on the step's index, which makes resuming exact. With `probabilities`, shape
        (row_count,), an epoch draws its rows with replacement.
        """
        epoch, offset = divmod(first_step_index * self.batch_size, row_count)
        pending_indices = np.empty(0, dtype=np.int64)
        while True:
            rng = make_rng("epoch", self.seed, epoch)
            order = (
                rng.permutation(row_count)
                if probabilities is None
                else rng.choice(row_count, row_count, p=probabilities)
            )
            pending_indices = np.concatenate([pending_indices, order[offset:]])
            epoch += 1
            offset = 0
            while len(pending_indices) >= self.batch_size:
                yield pending_indices[: self.batch_size]
                pending_indices = pending_indices[self.batch_size :]


def _require_finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise InputError(
            f"the loss is no longer finite ({loss}), so training stopped, and earlier saves are unchanged:"
            " lower --learning-rate, or try --precision fp32"
        )
    return loss


def compute_validation_metrics(learner: Learner, dataset: TrainingDataset, objective: Objective) -> ValidationMetrics:
    """Evaluate `learner` on all of `dataset`, which must not be empty."""
    index_chunks = np.array_split(np.arange(len(dataset)), math.ceil(len(dataset) / VALIDATION_BATCH_SIZE))
    results = [
        (objective.group_logits(learner.compute_logits(inputs)), targets, teacher_options)
        for inputs, targets, teacher_options in map(dataset.get_batch, index_chunks)
    ]
    logits, targets, teacher_options = map(np.concatenate, zip(*results, strict=True))
    _require_finite(float(logits.sum()))
    probabilities = softmax(logits)
    cross_entropy = -(targets * np.log(probabilities + 1e-12)).sum(axis=1).mean()
    metrics = ValidationMetrics(validation_loss=float(objective.compute_loss(cross_entropy, probabilities, targets)))
    if objective.is_continuous:  # a temperature would bias the expectation
        action_errors = objective.compute_action_errors(probabilities, targets)
        metrics["validation_action_error"] = float(np.abs(action_errors).mean())
        return metrics
    metrics["validation_agreement"] = float((logits.argmax(axis=1) == teacher_options).mean())
    if has_enough_rows(len(dataset)):
        metrics["temperature"] = fit_temperature(logits * objective.temperature, teacher_options)
    return metrics


@dataclass(frozen=True)
class TrainingLoop:
    learner: Learner
    objective: Objective
    training_dataset: TrainingDataset
    validation_dataset: TrainingDataset
    schedule: Schedule
    state_directory: Path  # for the states that a stopped run resumes from
    distributed_state: DistributedState
    prefetch: bool = False  # whether a thread reads the next batch while an accelerator computes

    def run_schedule(self, log_point: Callable[[CurvePoint], None]) -> list[CurvePoint]:
        """Train to the end of the schedule, from the last saved state if there is one, and return the whole curve."""
        curve = self._restore_state()
        completed_step_count = curve[-1]["step"] if curve else 0
        step_count = self.schedule.step_count
        point_interval = math.ceil(step_count / CURVE_POINT_COUNT)
        validation_interval = self._compute_validation_interval(point_interval)
        pending_losses: list[SupportsFloat] = []
        losses: list[float] = []
        last_save_time = time.monotonic()
        with (
            create_progress_bar("training", step_count, "steps", completed_step_count) as progress_bar,
            closing(self._iterate_micro_batches(completed_step_count)) as batches,
        ):
            for step in range(completed_step_count + 1, step_count + 1):
                self.learner.is_warming_up = step <= self.schedule.warmup_step_count
                if (step - 1) % point_interval == 0:  # a run resumes only at such a step, so nothing need be saved
                    self._measure_skipped_updates()
                pending_losses.append(self.learner.train_step(next(batches), self.schedule.get_learning_rate(step - 1)))
                progress_bar.update()
                is_curve_point = step % point_interval == 0 or step == step_count
                if is_curve_point or len(pending_losses) == MAX_PENDING_LOSSES:
                    losses += [_require_finite(float(loss)) for loss in pending_losses]
                    pending_losses.clear()
                if not is_curve_point:
                    continue

                metrics = ValidationMetrics()
                if len(self.validation_dataset) and (step % validation_interval == 0 or step == step_count):
                    metrics = compute_validation_metrics(self.learner, self.validation_dataset, self.objective)
                point: CurvePoint = {"step": step, "loss": float(np.mean(losses)), **metrics}
                losses.clear()
                curve.append(point)
                log_point(point)
                progress_bar.set_postfix_str(f"loss {point['loss']:.3f}", refresh=False)
                is_save_due = time.monotonic() - last_save_time >= self.schedule.save_interval_seconds
                if is_save_due and self.distributed_state.is_main_process:
                    self._save_state(curve)
                    last_save_time = time.monotonic()
        return curve

    def _measure_skipped_updates(self) -> None:
        if self.learner.is_warming_up and self.schedule.measures_skipped_updates:
            indices = np.linspace(0, len(self.training_dataset) - 1, PROBE_STATE_COUNT).astype(np.int64)
            self.learner.measure_skipped_updates(self.training_dataset.get_batch(indices)[0])

    def _compute_validation_interval(self, point_interval: int) -> int:
        """Return the steps between validations, as a multiple of `point_interval`."""
        training_row_count = self.schedule.step_count * self.schedule.batch_size
        affordable_count = training_row_count // (TRAINING_ROWS_PER_VALIDATION_ROW * len(self.validation_dataset) + 1)
        validation_count = min(max(affordable_count, 1), MAX_VALIDATION_COUNT)
        return point_interval * math.ceil(self.schedule.step_count / point_interval / validation_count)

    def _read_micro_batches(self, row_indices: Ints) -> list[MicroBatch]:
        """Read this process's part of one update."""
        shape = (self.distributed_state.world_size, self.schedule.micro_batch_count, -1)
        return [
            self.training_dataset.get_batch(indices, self.learner.pad_to_multiple_of)[:2]
            for indices in row_indices.reshape(shape)[self.distributed_state.rank]
        ]

    def _iterate_micro_batches(self, first_step_index: int) -> Generator[list[MicroBatch]]:
        dataset = self.training_dataset
        probabilities = dataset.compute_sampling_probabilities() if self.schedule.samples_by_regret else None
        index_batches = self.schedule.iterate_batches(len(dataset), first_step_index, probabilities)
        if not self.prefetch:
            yield from map(self._read_micro_batches, index_batches)
            return
        with ThreadPoolExecutor(max_workers=1) as executor:
            futures = (executor.submit(self._read_micro_batches, row_indices) for row_indices in index_batches)
            for future, _next_future in pairwise(futures):
                yield future.result()

    def _save_state(self, curve: list[CurvePoint]) -> None:
        with write_atomically(self.state_directory / f"step-{curve[-1]['step']:09}") as temporary_directory:
            temporary_directory.mkdir()
            self.learner.save_state(temporary_directory / "state")
            write_json(temporary_directory / "curve.json", curve)
        for older_directory in sorted(self.state_directory.glob("step-*"))[:-1]:
            remove_path(older_directory)

    def _restore_state(self) -> list[CurvePoint]:
        """Load the last saved state and return its curve, which is empty if nothing was saved."""
        last_directory = max(self.state_directory.glob("step-*"), default=None)
        if last_directory is None:
            return []
        self.learner.load_state(last_directory / "state")
        return list(read_json(last_directory / "curve.json"))
