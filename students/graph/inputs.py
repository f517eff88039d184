"""From named features to the input rows of a student's graph."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from lunar_pilot.core.decoding import is_finite
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.feature_table import FeatureTable
from lunar_pilot.core.jit import compile_kernel
from lunar_pilot.core.records import FeatureMap, Floats, Ints
from lunar_pilot.prompts.render import FeatureReader, build_slot_vocabulary
from lunar_pilot.prompts.template import Template

# The columns of a layout, which has one row per input.
_COLUMN, _CHOICE_COUNT, _FIRST_PHRASE, _PHRASE_COUNT = range(4)


@compile_kernel
def _encode_rows(matrix: Floats, layout: Ints, phrases: Floats, inputs: Floats) -> bool:
    """Fill `inputs`. Returns False if a feature is invalid. A row of `phrases` is an upper edge and a token id."""
    for row in range(len(matrix)):
        for index in range(len(layout)):
            value = matrix[row, layout[index, _COLUMN]]
            choice_count = layout[index, _CHOICE_COUNT]
            if not is_finite(value) or (choice_count and not (0 <= value < choice_count and value == int(value))):
                return False
            # `bisect_left`, because `np.searchsorted` takes a second to compile.
            low = layout[index, _FIRST_PHRASE]
            high = low + layout[index, _PHRASE_COUNT] - 1
            while low < high:
                middle = (low + high) // 2
                if phrases[middle, 0] < value:
                    low = middle + 1
                else:
                    high = middle
            inputs[row, index] = phrases[low, 1] if layout[index, _PHRASE_COUNT] else value
    return True


class InputEncoder:
    """Validates features, and converts them to `mlp`'s numbers or to the token ids of `nano`'s prompt."""

    def __init__(self, template: Template, slot_token_ids: Sequence[Sequence[int]] | None = None) -> None:
        """`slot_token_ids` has each phrase's token, for each slot that is not free text. It is None for `mlp`."""
        self._template = template
        vocabularies = [
            (slot.field, vocabulary)
            for slot in (() if slot_token_ids is None else template.slots)
            if (vocabulary := build_slot_vocabulary(slot))
        ]
        self._names = template.feature_names if slot_token_ids is None else [name for name, _ in vocabularies]
        choice_counts = {slot.field: len(slot.choices) for slot in template.slots if slot.choices}
        self._layout = np.zeros((len(self._names), 4), np.int64)
        self._layout[:, _COLUMN] = range(len(self._names))
        self._layout[:, _CHOICE_COUNT] = [choice_counts.get(name, 0) for name in self._names]
        blocks = [np.empty((0, 2))]
        for index, (_, vocabulary) in enumerate(vocabularies):
            assert slot_token_ids
            self._layout[index, _FIRST_PHRASE:] = sum(map(len, blocks)), len(vocabulary.phrases)
            blocks.append(np.column_stack([np.append(vocabulary.edges, 0.0), slot_token_ids[index]]))
        self._phrases = np.concatenate(blocks)
        self._table_layout: tuple[Mapping[str, int] | None, Ints] = None, self._layout

    def _get_table_layout(self, table: FeatureTable) -> Ints:
        column_indices, layout = self._table_layout
        if table.column_indices is not column_indices:
            layout = self._layout.copy()
            layout[:, _COLUMN] = [table.column_indices[name] for name in self._names]
            self._table_layout = table.column_indices, layout
        return layout

    def _raise_invalid_feature(self, features: FeatureMap) -> NoReturn:
        FeatureReader(self._template, self._names).read_rows(features)  # raises an error that names the feature
        raise InputError(f"the features {', '.join(self._names)} must be arrays of numbers, of equal length")

    def encode_features(self, features: FeatureMap) -> Floats:
        """Return the graph's inputs, shape (row_count, input_size), or raise InputError."""
        try:
            if type(features) is FeatureTable:
                matrix = features.matrix
                layout = self._get_table_layout(features)
            else:
                columns = np.array([features[name] for name in self._names])
                if columns.dtype.kind in "OSU":
                    columns = np.array(columns.tolist())  # numbers in an array of objects are valid, and text is not
                matrix = columns.T.astype(np.float64, order="C", casting="same_kind")
                layout = self._layout
        except KeyError, TypeError, ValueError:
            self._raise_invalid_feature(features)
        inputs = np.empty((len(matrix), len(layout)))
        if not _encode_rows(matrix, layout, self._phrases, inputs):
            self._raise_invalid_feature(features)
        return inputs
