"""`history.onnx`: the graph that keeps a template's history, for a program that runs `model.onnx`."""

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto

from lunar_pilot.prompts.history_layout import NO_COLUMN, HistoryLayout, HistoryRule
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.graph.builder import GraphBuilder


def count_state_elements(layout: HistoryLayout) -> int:
    """The state holds the step count, each feature's value and sample count, and the buffer without its oldest row."""
    return 1 + 2 * len(layout.rules) + (layout.row_count - 1) * layout.column_count


class _HistoryGraph:
    """Computes all features at once, as prompts/history_buffer.py does one by one. Tensors have a batch axis."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._layout = HistoryLayout(template.history, template.codec)
        self._builder = GraphBuilder()
        self._add_node = self._builder.add_node
        # By the name of a HistoryRule field, an array of shape (feature_count,).
        self._rules = dict(zip(HistoryRule._fields, np.array(self._layout.rules, np.int64).T, strict=True))
        self._zero_index = self._layout.row_count * self._layout.column_count  # of the flat buffer's last element

    def _gather_columns(self, tensor: str, indices: ArrayLike) -> str:
        return self._add_node("Gather", tensor, indices, axis=1)

    def _add_buffer(self, inputs: str, executed_action: str, old_rows: str) -> str:
        """Return the flat buffer, with the current step first, and then one 0."""
        layout = self._layout
        input_names = self._template.input_names
        source_count = len(layout.source_names)
        part_count = len(layout.part_names)
        old_start = len(input_names) + part_count
        zero_index = old_start + (layout.row_count - 1) * layout.column_count
        indices = [
            *map(input_names.index, layout.source_names),
            *[zero_index] * part_count,
            *range(old_start, old_start + source_count),
            *range(len(input_names), old_start),
            *range(old_start + layout.column_count, zero_index + 1),
        ]
        columns = self._add_node("Concat", inputs, executed_action, old_rows, axis=1)
        return self._gather_columns(self._add_node("Pad", columns, [0, 0, 0, 1]), indices)

    def _add_samples(self, buffer: str) -> str:
        rules = self._rules
        indices = rules["lag"] * self._layout.column_count + rules["column"]
        minuends = self._gather_columns(buffer, indices - rules["is_change"] * self._layout.column_count)
        subtrahends = self._gather_columns(buffer, np.where(rules["is_change"], indices, self._zero_index))
        return self._add_node("Sub", minuends, subtrahends)

    def _add_clipped_integers(self, tensor: str, low: ArrayLike, high: ArrayLike) -> str:
        integers = self._add_node("Cast", tensor, to=TensorProto.INT64)
        return self._add_node("Min", self._add_node("Max", integers, low), high)

    def _add_sample_mask(self, buffer: str, step_count: str) -> str:
        """Return whether each feature takes a sample in this step."""
        layout = self._layout
        rules = self._rules
        has_fixed_delay = rules["delay_column"] == NO_COLUMN
        delays = self._gather_columns(buffer, np.where(has_fixed_delay, self._zero_index, rules["delay_column"]))
        delays = self._add_clipped_integers(delays, has_fixed_delay * rules["delay"], rules["delay"])
        rows = self._add_node("Add", delays, rules["lag"])
        has_row = self._add_node("LessOrEqual", self._add_node("Cast", rows, to=TensorProto.FLOAT), step_count)

        masks = layout.action_masks | (rules["is_conditional"] == 0)[:, None]
        action_indices = self._add_node(
            "Add", self._add_node("Mul", rows, layout.column_count), len(layout.source_names)
        )
        actions = self._add_node("GatherElements", buffer, action_indices, axis=1)
        actions = self._add_clipped_integers(actions, 0, masks.shape[1] - 1)
        mask_indices = self._add_node("Add", actions, masks.shape[1] * np.arange(len(masks)))
        is_selected = self._add_node("Cast", self._add_node("Gather", masks.ravel(), mask_indices), to=TensorProto.BOOL)
        return self._add_node("And", has_row, is_selected)

    def build_model(self) -> onnx.ModelProto:
        add_node = self._add_node
        layout = self._layout
        rules = self._rules
        state_size = count_state_elements(layout)
        inputs = self._builder.add_input("inputs", TensorProto.FLOAT, len(self._template.input_names))
        executed_action = self._builder.add_input("executed_action", TensorProto.FLOAT, len(layout.part_names))
        state = self._builder.add_input("state", TensorProto.FLOAT, state_size)
        sections = np.split(np.arange(state_size), 1 + len(layout.rules) * np.arange(3))
        step_count, values, counts, old_rows = (self._gather_columns(state, indices) for indices in sections)
        buffer = self._add_buffer(inputs, executed_action, old_rows)

        is_first_step = add_node("Equal", step_count, 0.0)
        first_indices = np.where(rules["starts_at_measurement"], rules["column"], self._zero_index)
        initial_values = add_node("Add", self._gather_columns(buffer, first_indices), layout.initial_values)
        values = add_node("Where", is_first_step, initial_values, values)
        counts = add_node("Where", is_first_step, rules["initial_count"].astype(float), counts)

        is_sampled = self._add_sample_mask(buffer, step_count)
        new_counts = add_node("Min", add_node("Add", counts, 1.0), rules["window"].astype(float))
        sums = add_node("Add", add_node("Mul", values, add_node("Sub", new_counts, 1.0)), self._add_samples(buffer))
        values = add_node("Where", is_sampled, add_node("Div", sums, new_counts), values)
        counts = add_node("Where", is_sampled, new_counts, counts)

        step_count = add_node("Min", add_node("Add", step_count, 1.0), float(layout.row_count))
        kept_rows = self._gather_columns(buffer, np.arange(len(sections[-1])))
        names = (*self._template.input_names, *layout.feature_names)
        feature_indices = list(map(names.index, self._template.feature_names))
        return self._builder.build_model(
            {
                "features": self._gather_columns(add_node("Concat", inputs, values, axis=1), feature_indices),
                "next_state": add_node("Concat", step_count, values, counts, kept_rows, axis=1),
            }
        )


def build_history_model(template: Template) -> onnx.ModelProto:
    """Build the graph that computes the input of `model.onnx`. Every tensor is float32.

    Args:
        template: Has at least one history feature.
    Returns:
        A model with the inputs `inputs` (batch_size, input_count), `executed_action` (batch_size, part_count) and
        `state` (batch_size, state_size), which is 0 at an episode's start. Its outputs are `features` and `next_state`.
    """
    return _HistoryGraph(template).build_model()
