"""Detects a student that copies its last action from its history, where it should read the state."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, are_equal, is_valid
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.records import HINT, Actions, Ints, ObservationBatch
from lunar_pilot.data.checkpoints import TRAINING_LOG_FILE, read_training_log
from lunar_pilot.data.dataset import Dataset
from lunar_pilot.data.files import write_json
from lunar_pilot.data.records import get_column, get_struct_columns
from lunar_pilot.pipeline.option_groups import TrainingOptions
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.pilot import Student

MIN_SWITCH_COUNT = 20  # fewer steps say too little for a warning
MAX_SWITCH_COUNT = 500  # of held-out steps that a student answers
MAX_REPETITION_RATE = 0.5


def find_switches(codec: ActionCodec, steps: pa.Table) -> Ints:
    """Return the rows where the teacher's action differs from the one executed in the row before.

    Args:
        codec: The task's actions.
        steps: Has the columns `flight`, `step`, `teacher` and `executed`, in order of episode and step.
    """
    teacher_actions = get_column(steps, "teacher")[1:]
    is_next_step = (np.diff(get_column(steps, "flight")) == 0) & (np.diff(get_column(steps, "step")) == 1)
    is_switch = is_valid(teacher_actions) & codec.actions_differ(teacher_actions, get_column(steps, "executed")[:-1])
    return 1 + np.flatnonzero(is_next_step & is_switch)


@dataclass
class RepetitionCounter:
    """Counts the steps where the teacher changes the action, and those of them where the student keeps it.

    Overall agreement hides such a student, because a steady teacher also repeats itself in most steps.
    """

    codec: ActionCodec
    switch_count: int = 0
    repeat_count: int = 0

    def add_switches(self, steps: pa.Table, row_indices: Ints, proposed: Actions) -> None:
        """Count the rows `row_indices` from `find_switches`, given the student's action in each of them."""
        previous = get_column(steps, "executed")[row_indices - 1]
        if isinstance(self.codec, ContinuousCodec):
            candidates = np.array([previous, get_column(steps, "teacher")[row_indices]])
            distances = np.linalg.norm((candidates - proposed) / (self.codec.high - self.codec.low), axis=2)
            is_repeated = distances[0] < distances[1]
        else:
            is_repeated = are_equal(proposed, previous)
        self.switch_count += len(row_indices)
        self.repeat_count += int(is_repeated.sum())

    def format_summary(self) -> str:
        return (
            f"the student keeps its last action in {self.repeat_count:,} of the {self.switch_count:,} steps where the"
            " teacher changes it"
        )

    def list_warnings(self) -> list[str]:
        """Return one warning if the student repeats its last action in most switches, and otherwise none."""
        if self.switch_count < MIN_SWITCH_COUNT or self.repeat_count <= MAX_REPETITION_RATE * self.switch_count:
            return []
        return [f"{self.format_summary()}, so it copies its history: train it with `dagger`, or with no history"]


def count_repetitions(student: Student, tables: Iterable[pa.Table]) -> RepetitionCounter:
    """Ask `student` about the first MAX_SWITCH_COUNT switches in `tables`, which are from `Dataset.iter_examples`."""
    counter = RepetitionCounter(student.template.codec)
    for table in filter(len, tables):
        row_indices = find_switches(counter.codec, table)[: MAX_SWITCH_COUNT - counter.switch_count]
        if len(row_indices):
            rows = table.take(row_indices)
            features = {HINT: get_column(rows, "teacher"), **get_struct_columns(rows)}
            batch = ObservationBatch(np.arange(len(rows)), np.empty((len(rows), 0)), features)
            counter.add_switches(table, row_indices, student.select_actions(batch).action)
        if counter.switch_count == MAX_SWITCH_COUNT:
            break
    return counter


def record_repetitions(directory: Path, dataset: Dataset, options: TrainingOptions) -> None:
    """Test a student that reads history on the held-out episodes of `dataset`, and add the result to its training log.

    Args:
        directory: The student's checkpoint. Nothing is done if its template has no history.
        dataset: Its first dataset.
        options: Give the backend and the device.
    """
    checkpoint = open_checkpoint(directory)
    if not checkpoint.metadata.template.history:
        return
    student = Student(checkpoint, options.backend, options.device)
    counter = count_repetitions(student, dataset.iter_examples("validation", student.template))
    warnings = counter.list_warnings()
    if counter.switch_count:
        log_info(f"Warning: {warnings[0]}." if warnings else f"On held-out episodes, {counter.format_summary()}.")
    result = {"switches": counter.switch_count, "repeats": counter.repeat_count, "warnings": warnings}
    write_json(directory / TRAINING_LOG_FILE, read_training_log(directory) | {"repetition": result})
