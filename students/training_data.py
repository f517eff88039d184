"""Encoded training examples. They are stored in a temporary file, so that memory does not grow with the dataset."""

import math
import tempfile
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import override

import numpy as np
import pyarrow as pa

from lunar_pilot.core.records import HINT, FeatureMap, Floats, Ints, compute_regret
from lunar_pilot.data.records import get_column, get_optional_column, get_struct_columns
from lunar_pilot.prompts.render import render_prompts
from lunar_pilot.prompts.template import Template
from lunar_pilot.students import mlp
from lunar_pilot.students.backend import Float32s, InputBatch
from lunar_pilot.students.checkpoint import ModelSpec
from lunar_pilot.students.encoding import HeadBuilder, Int32s, PromptEncoder

ENCODING_CHUNK_SIZE = 2048  # rows
WORD_BYTES = 4
REGRET_CAP_QUANTILE = 0.95  # states next to a crash have regrets a thousand times the median


class TrainingDataset(ABC):
    """Each record is a header (the targets, and the teacher's option in each group) and the input, in 32-bit words."""

    def __init__(self, template: Template, label_temperature_scale: float, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (closed by __del__)
        self._offsets = array("q", [0])  # bytes: the start of each record, then the end of the file
        self._mean_regrets = array("f")  # of each record's actions, or NaN if its teacher gave no costs
        self._template = template
        self._codec = template.codec
        # A hinted student must follow the hint even where the costs are nearly tied.
        self._label_temperature_scale = 0.0 if template.uses_hint else label_temperature_scale
        self._target_shape = (len(self._codec.option_counts), max(self._codec.option_counts))
        self._target_size = math.prod(self._target_shape)
        self._header_size = self._target_size + len(self._codec.option_counts)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __del__(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again after a full disk
            self._file.close()

    @abstractmethod
    def _encode_inputs(self, features: FeatureMap) -> tuple[Int32s, Int32s]:
        """Return all rows' words end to end, and the word count of each row."""

    @abstractmethod
    def _read_records(self, indices: Ints, pad_to_multiple_of: int) -> tuple[InputBatch, Int32s]:
        """Return the network's inputs and the headers, shape (batch_size, header_size)."""

    def add_tables(self, tables: Iterable[pa.Table], stride: int = 1) -> None:
        """Encode every `stride`-th row."""
        row_count = 0
        for table in tables:
            row_indices = np.arange(-row_count % stride, len(table), stride)
            row_count += len(table)
            for start in range(0, len(row_indices), ENCODING_CHUNK_SIZE):
                self._append_records(table.take(row_indices[start : start + ENCODING_CHUNK_SIZE]))

    def _append_records(self, table: pa.Table) -> None:
        teacher_actions = get_column(table, "teacher")
        action_costs = get_optional_column(table, "costs")
        words, lengths = self._encode_inputs({HINT: teacher_actions, **get_struct_columns(table)})
        targets = np.zeros((len(table), *self._target_shape), dtype=np.float32)
        group_targets = self._codec.encode_targets(teacher_actions, action_costs, self._label_temperature_scale)
        for group_index, probabilities in enumerate(group_targets):
            targets[:, group_index, : probabilities.shape[1]] = probabilities
        teacher_options = np.column_stack(self._codec.get_option_indices(teacher_actions)).astype(np.int32)
        headers = np.hstack([targets.reshape(len(table), -1).view(np.int32), teacher_options])
        records = np.insert(words, np.repeat(lengths.cumsum() - lengths, self._header_size), headers.ravel())
        self._file.seek(self._offsets[-1])
        self._file.write(records.tobytes())
        self._file.flush()
        record_ends = self._offsets[-1] + WORD_BYTES * (lengths + self._header_size).cumsum(dtype=np.int64)
        self._offsets.extend(record_ends.tolist())
        mean_regrets = np.full(len(table), np.nan)
        if action_costs is not None:
            mean_regrets = compute_regret(action_costs, teacher_actions).mean(axis=1)
        self._mean_regrets.extend(mean_regrets.tolist())

    def compute_sampling_probabilities(self) -> Floats | None:
        """Weight each record by the square root of its actions' mean regret, which says how much the choice matters.

        Returns:
            Shape (record_count,), or None if no record has a positive regret. One with no costs gets the median.
        """
        regrets = np.array(self._mean_regrets, np.float64)
        positive_regrets = regrets[np.isfinite(regrets) & (regrets > 0)]
        if not len(positive_regrets):
            return None
        low, median, high = np.quantile(positive_regrets, [1 - REGRET_CAP_QUANTILE, 0.5, REGRET_CAP_QUANTILE])
        weights: Floats = np.sqrt(np.where(np.isnan(regrets), median, regrets).clip(low, high))
        return weights / weights.sum()

    def get_batch(self, indices: Ints, pad_to_multiple_of: int = 1) -> tuple[InputBatch, Float32s, Int32s]:
        """Read examples.

        Args:
            indices: Record indices, shape (batch_size,).
            pad_to_multiple_of: Token rows are padded to a multiple of this length.
        Returns:
            The network's inputs; the targets, shape (batch_size * group_count, max_option_count); and the teacher's
            option in each group, shape (batch_size * group_count,).
        """
        inputs, headers = self._read_records(indices, pad_to_multiple_of)
        targets = headers[:, : self._target_size].copy().view(np.float32).reshape(-1, self._target_shape[1])
        return inputs, targets, headers[:, self._target_size :].ravel()


class TokenizedDataset(TrainingDataset):
    """For a text student. Prompts are rendered and tokenized by the code that inference uses."""

    def __init__(self, encoder: PromptEncoder, label_temperature_scale: float, directory: Path) -> None:
        super().__init__(encoder.template, label_temperature_scale, directory)
        self._encoder = encoder

    @override
    def _encode_inputs(self, features: FeatureMap) -> tuple[Int32s, Int32s]:
        return self._encoder.tokenize_prompts(render_prompts(self._template, features))

    @override
    def _read_records(self, indices: Ints, pad_to_multiple_of: int) -> tuple[InputBatch, Int32s]:
        header_bytes = WORD_BYTES * self._header_size
        records = []
        for index in indices.tolist():
            self._file.seek(self._offsets[index])
            records.append(self._file.read(self._offsets[index + 1] - self._offsets[index]))
        headers = np.frombuffer(b"".join(record[:header_bytes] for record in records), np.int32)
        token_ids = np.frombuffer(b"".join(record[header_bytes:] for record in records), np.int32)
        lengths = np.array([(len(record) - header_bytes) // WORD_BYTES for record in records], np.int32)
        return self._encoder.build_batch(token_ids, lengths, pad_to_multiple_of), headers.reshape(len(records), -1)


class FeatureDataset(TrainingDataset):
    """For `mlp`. Records have one length, so a batch is gathered from a memory map in one call."""

    def __init__(self, model: ModelSpec, template: Template, label_temperature_scale: float, directory: Path) -> None:
        super().__init__(template, label_temperature_scale, directory)
        self._input_weights = mlp.load_input_weights(model, template)
        self._records: Int32s | None = None

    @override
    def _encode_inputs(self, features: FeatureMap) -> tuple[Int32s, Int32s]:
        self._records = None  # the file is about to grow
        inputs = mlp.compute_inputs(self._input_weights, self._template, features)
        return inputs.ravel().view(np.int32), np.full(len(inputs), inputs.shape[1], np.int32)

    @override
    def _read_records(self, indices: Ints, pad_to_multiple_of: int) -> tuple[InputBatch, Int32s]:
        if self._records is None:
            self._records = np.asarray(np.memmap(self._file, np.int32, "r")).reshape(len(self), -1)
        records = self._records[indices]
        inputs = records[:, self._header_size :].copy().view(np.float32)
        return mlp.FeatureBatch(inputs), records[:, : self._header_size]


def create_datasets(
    model: ModelSpec, template: Template, build_head: HeadBuilder, label_temperature_scale: float, directory: Path
) -> tuple[TrainingDataset, TrainingDataset]:
    """Return an empty training set and an empty validation set for `model`, with their files in `directory`."""
    if model.kind == "mlp":
        arguments = (model, template, label_temperature_scale, directory)
        return FeatureDataset(*arguments), FeatureDataset(*arguments)
    encoder = PromptEncoder(model, template, build_head)
    return (
        TokenizedDataset(encoder, label_temperature_scale, directory),
        TokenizedDataset(encoder, label_temperature_scale, directory),
    )
