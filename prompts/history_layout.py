"""History features as index tables, from which the kernel and the exports compute them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lunar_pilot.core.actions import ActionCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.prompts.history import HistoryFeature, list_part_names
from lunar_pilot.prompts.matching import normalize_action_name

NO_COLUMN = -1


class HistoryRule(NamedTuple):
    """One history feature. A buffer row holds one step's measurements, and then the action that was executed in it."""

    column: int
    lag: int  # the buffer row to sample. Row 0 is the current step.
    is_change: bool
    is_conditional: bool
    delay: int
    delay_column: int  # or NO_COLUMN
    window: int
    initial_count: int  # the number of samples that the initial value stands for
    starts_at_measurement: bool


class HistoryLayout:
    """Raises InputError on construction if a feature names an action that `codec` does not have.

    Attributes:
        feature_names: The history features, in the order of the other attributes.
        source_names: The measurements, in the order of a buffer row.
        part_names: The parts of an action, which follow the measurements in a buffer row.
        row_count: The number of steps in the buffer, including the current one.
        rules: One for each feature.
        initial_values: Shape (feature_count,).
        action_masks: Whether a conditional feature samples each action, shape (feature_count, len(codec.names)).
    """

    def __init__(self, features: Mapping[str, HistoryFeature], codec: ActionCodec) -> None:
        self.feature_names = tuple(features)
        self.source_names = tuple(dict.fromkeys(name for feature in features.values() for name in feature.source_names))
        self.part_names = list_part_names(codec)
        self.row_count = 1 + max(1, *(feature.lag + feature.delay for feature in features.values()))
        self.rules = [self._build_rule(name, feature, codec) for name, feature in features.items()]
        self.initial_values = np.array([feature.initial or 0.0 for feature in features.values()])
        self.action_masks = np.array([_build_action_mask(name, feature, codec) for name, feature in features.items()])

    @property
    def column_count(self) -> int:
        return len(self.source_names) + len(self.part_names)

    def _build_rule(self, name: str, feature: HistoryFeature, codec: ActionCodec) -> HistoryRule:
        if not feature.action:
            column = self.source_names.index(feature.source_names[0])
        elif feature.action not in self.part_names:
            raise InputError(
                f"history {name}: unknown action {feature.action!r}: choose from {', '.join(self.part_names)}"
            )
        elif feature.window > 1 and not codec.is_continuous:
            raise InputError(f"history {name}: window = {feature.window} would average indices of discrete actions")
        else:
            column = len(self.source_names) + self.part_names.index(feature.action)
        return HistoryRule(
            column=column,
            lag=feature.lag,
            is_change=bool(feature.change),
            is_conditional=bool(feature.after),
            delay=feature.delay,
            delay_column=self.source_names.index(feature.delay_field) if feature.delay_field else NO_COLUMN,
            window=feature.window,
            initial_count=0 if feature.initial is None else feature.window,
            starts_at_measurement=bool(feature.field) and feature.initial is None,
        )


def _build_action_mask(name: str, feature: HistoryFeature, codec: ActionCodec) -> list[bool]:
    if feature.after and not codec.is_discrete:
        raise InputError(f"history {name}: after is for a task with one discrete action")
    action_names = list(map(normalize_action_name, codec.names))
    for action_name in feature.after:
        if normalize_action_name(action_name) not in action_names:
            raise InputError(f"history {name}: unknown action {action_name!r}: choose from {', '.join(codec.names)}")
    selected_names = set(map(normalize_action_name, feature.after))
    return [action_name in selected_names for action_name in action_names]
