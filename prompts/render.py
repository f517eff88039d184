"""The one renderer from features to prompts, for training and for inference."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import FeatureMap, Floats
from lunar_pilot.prompts.template import SEPARATOR, Slot, Template

RANGE_TOLERANCE = 1e-6  # in units of a slot's last decimal


@dataclass(frozen=True)
class SlotVocabulary:
    """Every phrase that a slot can produce. A closed list lets a tokenizer have one token for each."""

    phrases: NDArray[np.object_]
    values: Floats  # the number that each phrase stands for
    edges: Floats  # phrase i covers edges[i - 1] < value <= edges[i]


@cache
def build_slot_vocabulary(slot: Slot) -> SlotVocabulary | None:
    """Return the phrases of `slot`, or None if it holds free text."""
    if slot.choices:
        values = np.arange(len(slot.choices), dtype=float)
        phrases = [slot.text.replace("{}", choice) for choice in slot.choices]
    elif slot.range:
        values, numerals = _list_numerals(slot, *slot.range)
        phrases = [_format_phrase(slot, numeral) for numeral in numerals]
    else:
        return None
    return SlotVocabulary(np.array(phrases, dtype=object), values, (values[1:] + values[:-1]) / 2)


def _list_numerals(slot: Slot, low: float, high: float) -> tuple[Floats, list[str]]:
    """Return each representable value from `low` to `high`, with one more beyond each end, and its text."""
    scale = 10.0**slot.decimals
    values = []
    numerals = []
    for units in range(math.ceil(low * scale - RANGE_TOLERANCE), math.floor(high * scale + RANGE_TOLERANCE) + 1):
        dropped_digit_count = max(0, len(str(abs(units))) - slot.digits) if slot.digits else 0
        if units % 10**dropped_digit_count == 0:
            values.append(units / scale)
            numerals.append(f"{units / scale:.{max(0, slot.decimals - dropped_digit_count)}f}")
    if len(values) < 2:
        raise InputError(f"the range of {slot.field} holds fewer than two values at {slot.digits} digits")
    values = [2 * values[0] - values[1], *values, 2 * values[-1] - values[-2]]
    return np.array(values), [f"under {numerals[0]}", *numerals, f"over {numerals[-1]}"]


def _format_phrase(slot: Slot, numeral: str) -> str:
    if slot.negative and "-" in numeral:
        magnitude = numeral.replace("under -", "over ").replace("over -", "under ").strip("-")
        return slot.negative.replace("{}", magnitude)
    return slot.text.replace("{}", numeral)


def _get_values(template: Template, features: FeatureMap, name: str) -> list[Any]:
    if name not in features:
        raise InputError(f"template {template.name} needs the field {name}; there are: {', '.join(features)}")
    values: list[Any] = features[name].tolist()
    return values


class FeatureReader:
    """Reads numeric features as Python numbers, which for one row is several times faster than NumPy."""

    def __init__(self, template: Template, feature_names: Sequence[str]) -> None:
        self._template = template
        self._feature_names = feature_names
        self._choice_counts = {slot.field: len(slot.choices) for slot in template.slots if slot.choices}

    def read_rows(self, features: FeatureMap) -> list[tuple[float, ...]]:
        """Return each row's values in the order of `feature_names`, or raise InputError if one is invalid."""
        try:
            columns = [features[name].tolist() for name in self._feature_names]
            is_finite = all(map(math.isfinite, chain.from_iterable(columns)))
        except KeyError, TypeError:
            is_finite = False
        for name in () if is_finite else self._feature_names:
            values = _get_values(self._template, features, name)
            if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
                raise InputError(f"feature {name} is not a finite number, so a student can't read it")
        for name, choice_count in self._choice_counts.items():
            if invalid_values := set(features[name].tolist()).difference(range(choice_count)):
                raise InputError(f"feature {name} is {min(invalid_values)}, not one of its {choice_count} choices")
        return list(zip(*columns, strict=True))


class PromptRenderer:
    """Renders one template. A control loop keeps one, because building it takes longer than rendering a row."""

    def __init__(self, template: Template) -> None:
        self._template = template
        vocabularies = [build_slot_vocabulary(slot) for slot in template.slots]
        self._text_slots = [
            (index, template.slots[index]) for index, vocabulary in enumerate(vocabularies) if vocabulary is None
        ]
        self._reader = FeatureReader(template, [slot.field for slot in template.slots if slot.range or slot.choices])
        # For each slot that is not free text.
        self.slot_phrases: list[list[str]] = [vocabulary.phrases.tolist() for vocabulary in vocabularies if vocabulary]
        self._slot_edges = [array("d", vocabulary.edges.tobytes()) for vocabulary in vocabularies if vocabulary]

    def find_phrase_indices(self, features: FeatureMap) -> list[list[int]]:
        """Return, for each row of `features`, an index into each list of `slot_phrases`."""
        rows = self._reader.read_rows(features)
        if not self.slot_phrases:
            return [[] for _ in _get_values(self._template, features, self._template.slots[0].field)]
        return [list(map(bisect_left, self._slot_edges, row, strict=True)) for row in rows]

    def format_prompts(self, phrase_indices: list[list[int]], features: FeatureMap) -> list[str]:
        """Join the phrases that `find_phrase_indices` chose, and the free text in `features`."""
        rows = [list(map(getitem, self.slot_phrases, indices, strict=True)) for indices in phrase_indices]
        for slot_index, slot in self._text_slots:
            for row, text in zip(rows, _get_values(self._template, features, slot.field), strict=True):
                if not (isinstance(text, str) and text):
                    raise InputError(
                        f"the template reads {slot.field} as text, but these flights have none:"
                        " choose a --scenario that does"
                    )
                row.insert(slot_index, slot.text.replace("{}", text))
        return list(map(SEPARATOR.join, rows))

    def render_prompts(self, features: FeatureMap) -> list[str]:
        """Return one prompt for each row of `features`, whose arrays have shape (row_count,)."""
        return self.format_prompts(self.find_phrase_indices(features), features)


def render_prompts(template: Template, features: FeatureMap) -> list[str]:
    """Return one prompt for each row of `features`, from a new `PromptRenderer`."""
    return PromptRenderer(template).render_prompts(features)
