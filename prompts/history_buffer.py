"""Computes a template's history features: step by step in a controller, and over the rows of a recording."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lunar_pilot.core.actions import ActionCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.feature_table import FeatureTable
from lunar_pilot.core.interfaces import FeatureExtractor
from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.kernel_arguments import KernelArguments
from lunar_pilot.core.records import (
    Actions,
    Bools,
    FeatureMap,
    Floats,
    Ints,
    ObservationBatch,
    Transition,
    split_columns,
)
from lunar_pilot.prompts.history import HistoryFeature
from lunar_pilot.prompts.history_layout import NO_COLUMN, HistoryLayout, HistoryRule

COLUMN, LAG, IS_CHANGE, IS_CONDITIONAL, DELAY, DELAY_COLUMN, WINDOW, INITIAL_COUNT, STARTS_AT_MEASUREMENT = range(
    len(HistoryRule._fields)
)
VALUE, SAMPLE_COUNT = range(2)  # the rows of an episode's averages
# An episode's counters: the number of executed steps, and the number that its averages include.
EXECUTED_STEPS, SAMPLED_STEPS = range(2)

# Each episode's buffer, averages and counters, and then the rules and the action masks.
type ExtractorState = KernelArguments[tuple[Floats, Floats, Ints, Ints, Bools]]


@compile_inline
def _push_action(buffer: Floats, action: Actions) -> None:
    """Complete the current step with its executed action, and move every step one row back."""
    for part_index in range(len(action)):
        buffer[0, buffer.shape[1] - len(action) + part_index] = action[part_index]
    for row in range(len(buffer) - 1, 0, -1):
        for column in range(buffer.shape[1]):
            buffer[row, column] = buffer[row - 1, column]


@compile_inline
def _update_averages(
    buffer: Floats, averages: Floats, step_count: int, source_count: int, rules: Ints, action_masks: Bools
) -> None:
    """Add each feature's sample. `buffer` holds the current measurements, and then `step_count` earlier steps."""
    for index in range(len(rules)):
        column = rules[index, COLUMN]
        lag = rules[index, LAG]
        delay = rules[index, DELAY]
        if rules[index, DELAY_COLUMN] != NO_COLUMN:
            delay = min(max(int(buffer[0, rules[index, DELAY_COLUMN]]), 0), delay)
        if step_count == 0 and rules[index, STARTS_AT_MEASUREMENT]:
            averages[VALUE, index] = buffer[0, column]
        if step_count < lag + delay:
            continue
        if rules[index, IS_CONDITIONAL]:
            action = int(buffer[lag + delay, source_count])
            if not (0 <= action < action_masks.shape[1] and action_masks[index, action]):
                continue
        sample = buffer[lag - 1, column] - buffer[lag, column] if rules[index, IS_CHANGE] else buffer[lag, column]
        sample_count = min(averages[SAMPLE_COUNT, index] + 1, rules[index, WINDOW])
        averages[SAMPLE_COUNT, index] = sample_count
        averages[VALUE, index] = (averages[VALUE, index] * (sample_count - 1) + sample) / sample_count


@compile_kernel
def _push_actions(state: ExtractorState, env_indices: Ints, actions: Actions) -> None:
    buffers, _, counters, _, _ = state.value
    for batch_index, env_index in enumerate(env_indices):
        _push_action(buffers[env_index], actions[batch_index])
        counters[env_index, EXECUTED_STEPS] += 1


@compile_kernel
def _append_history(state: ExtractorState, env_indices: Ints, matrix: Floats, source_columns: Ints) -> Floats:
    """Return `matrix`, of shape (batch_size, column_count), with one more column for each history feature."""
    buffers, averages, counters, rules, action_masks = state.value
    column_count = matrix.shape[1]
    result = np.empty((len(env_indices), column_count + len(rules)))
    for batch_index, env_index in enumerate(env_indices):
        step_count = counters[env_index, EXECUTED_STEPS]
        if counters[env_index, SAMPLED_STEPS] != step_count:  # a step that is retried is sampled once
            counters[env_index, SAMPLED_STEPS] = step_count
            buffer = buffers[env_index]
            for index, column in enumerate(source_columns):
                buffer[0, index] = matrix[batch_index, column]
            _update_averages(buffer, averages[env_index], step_count, len(source_columns), rules, action_masks)
        for column in range(column_count):
            result[batch_index, column] = matrix[batch_index, column]
        for index in range(len(rules)):
            result[batch_index, column_count + index] = averages[env_index, VALUE, index]
    return result


@compile_kernel
def _replay_rows(
    buffer: Floats,
    averages: Floats,
    initial_averages: Floats,
    is_episode_start: Bools,
    step_counts: Ints,
    measurements: Floats,
    actions: Floats,
    rules: Ints,
    action_masks: Bools,
) -> Floats:
    """`measurements` has shape (row_count, source_count). Returns shape (row_count, feature_count)."""
    values = np.empty((len(actions), len(rules)))
    for row in range(len(actions)):
        for index in range(len(rules) if is_episode_start[row] else 0):
            averages[VALUE, index] = initial_averages[VALUE, index]
            averages[SAMPLE_COUNT, index] = initial_averages[SAMPLE_COUNT, index]
        for column in range(measurements.shape[1]):
            buffer[0, column] = measurements[row, column]
        _update_averages(buffer, averages, step_counts[row], measurements.shape[1], rules, action_masks)
        _push_action(buffer, actions[row])
        for index in range(len(rules)):
            values[row, index] = averages[VALUE, index]
    return values


class _HistoryTables:
    """A `HistoryLayout` as the arrays that the kernels take."""

    def __init__(self, features: Mapping[str, HistoryFeature], codec: ActionCodec) -> None:
        self.layout = HistoryLayout(features, codec)
        self._rules = np.array(self.layout.rules, np.int64)
        self._initial_averages = np.array([self.layout.initial_values, self._rules[:, INITIAL_COUNT]])
        self._buffer_shape = self.layout.row_count, self.layout.column_count

    def _stack_measurements(self, features: FeatureMap, row_count: int) -> Floats:
        """Return shape (row_count, source_count)."""
        try:
            columns = np.array([features[name] for name in self.layout.source_names], float)
        except KeyError as error:
            raise InputError(
                f"the template's history needs the field {error.args[0]}; there are: {', '.join(features)}"
            ) from None
        except ValueError:
            raise InputError(
                f"history needs numbers, and one of {', '.join(self.layout.source_names)} is text"
            ) from None
        return np.ascontiguousarray(columns.reshape(-1, row_count).T)


class HistoryExtractor(_HistoryTables, FeatureExtractor):
    """Adds history features to those of any task's extractor.

    Args:
        extractor: The task's.
        features: The history features, by name.
        codec: The task's actions.
    """

    def __init__(self, extractor: FeatureExtractor, features: Mapping[str, HistoryFeature], codec: ActionCodec) -> None:
        super().__init__(features, codec)
        self.extractor = extractor
        self._stacked_columns = np.arange(len(self.layout.source_names))
        self._input_indices: Mapping[str, int] | None = None  # of the last `FeatureTable` from `extractor`

    def reset(self, contexts: Sequence[Any]) -> None:
        self.extractor.reset(contexts)
        buffers = np.zeros((len(contexts), *self._buffer_shape))
        averages = np.tile(self._initial_averages, (len(contexts), 1, 1))
        counters = np.tile(np.array([0, -1], np.int64), (len(contexts), 1))
        self._state: ExtractorState = KernelArguments(
            (buffers, averages, counters, self._rules, self.layout.action_masks)
        )

    def update_contexts(self, contexts: Sequence[Any]) -> None:
        self.extractor.update_contexts(contexts)

    def _index_columns(self, table: FeatureTable) -> None:
        self._stack_measurements(table, len(table.matrix))  # raises InputError if a source is missing
        self._input_indices = table.column_indices
        self._source_columns = np.array([table.column_indices[name] for name in self.layout.source_names], np.int64)
        history_indices = enumerate(self.layout.feature_names, table.matrix.shape[1])
        self._output_indices = {**table.column_indices, **{name: index for index, name in history_indices}}

    def extract_features(self, batch: ObservationBatch) -> FeatureMap:
        features = self.extractor.extract_features(batch)
        if type(features) is FeatureTable:
            if features.column_indices is not self._input_indices:
                self._index_columns(features)
            matrix = _append_history(self._state, batch.env_indices, features.matrix, self._source_columns)
            return FeatureTable(self._output_indices, matrix)
        measurements = self._stack_measurements(features, len(batch.env_indices))
        matrix = _append_history(self._state, batch.env_indices, measurements, self._stacked_columns)
        return {**features, **split_columns(self.layout.feature_names, matrix[:, measurements.shape[1] :])}

    def observe_transition(self, transition: Transition) -> None:
        self.extractor.observe_transition(transition)
        actions = transition.action.reshape(len(transition.env_indices), -1)
        _push_actions(self._state, transition.env_indices, actions)


class HistoryReplay(_HistoryTables):
    """Computes history features over recorded rows, in order of episode and step. An episode may span several calls."""

    def __init__(self, features: Mapping[str, HistoryFeature], codec: ActionCodec) -> None:
        super().__init__(features, codec)
        self._buffer = np.zeros(self._buffer_shape)
        self._averages = self._initial_averages.copy()
        self._last_episode_index = -1
        self._last_step_index = -1
        self._last_step_count = -1

    def compute_features(
        self, features: FeatureMap, actions: Actions, episode_indices: Ints, step_indices: Ints
    ) -> tuple[FeatureMap, Bools]:
        """Compute the history features of the next rows.

        Args:
            features: The task's features, shape (row_count,) each.
            actions: The executed actions, shape (row_count, *action_shape).
            episode_indices: Shape (row_count,).
            step_indices: Shape (row_count,). Steps may be missing, and the averages then hold their values.
        Returns:
            The history features, and whether each row has all the earlier steps that they sample.
        """
        row_indices = np.arange(len(actions))
        is_episode_start = np.diff(episode_indices, prepend=self._last_episode_index) != 0
        is_run_start = is_episode_start | (np.diff(step_indices, prepend=self._last_step_index) != 1)
        run_starts = np.maximum.accumulate(np.where(is_run_start, row_indices, -1 - self._last_step_count))
        step_counts = row_indices - run_starts  # of consecutive steps before each row
        values = _replay_rows(
            self._buffer,
            self._averages,
            self._initial_averages,
            is_episode_start,
            step_counts,
            self._stack_measurements(features, len(actions)),
            np.array(actions, float).reshape(len(actions), -1),
            self._rules,
            self.layout.action_masks,
        )
        self._last_episode_index = int(episode_indices[-1])
        self._last_step_index = int(step_indices[-1])
        self._last_step_count = int(step_counts[-1])
        is_complete = step_counts >= np.minimum(step_indices, self.layout.row_count - 1)
        return split_columns(self.layout.feature_names, values), is_complete
