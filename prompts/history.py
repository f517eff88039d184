"""History features: what a template shows of earlier steps. They need no model of the plant."""

import re
from collections.abc import Collection, Mapping
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from lunar_pilot.core.actions import ActionCodec
from lunar_pilot.core.records import HINT
from lunar_pilot.core.validation import Name, Record, normalize_name

MAX_LAG = 128  # steps
MAX_RECENT_STEPS = 16  # in the default history
MAX_WINDOW = 10_000  # samples
DISCRETE_PART_NAME = "action"  # of the one part of a discrete action
CHANGE_SUFFIX = "_change"
_LAG_PREFIX = re.compile(r"previous_(?:([1-9][0-9]{0,2})_)?")


class HistoryFeature(Record, frozen=True):
    """One sample of an earlier step, or a moving average of such samples.

    Attributes:
        field: Sample this feature at the start of the step.
        change: Sample this feature's change over the step.
        action: Sample this part of the action that was executed in the step.
        lag: The step, counted back from now. 1 is the last one. For `field`, 0 is the current measurement.
        after: Sample only steps in which one of these discrete actions took effect, and hold the value otherwise.
        delay: With `after`, the number of steps from executing an action to its effect.
        delay_field: The feature that holds each episode's own delay, which is then at most `delay`.
        window: Each sample moves the value by 1 / `window` of the difference. 1 keeps only the last sample.
        initial: The value before the first sample. Without it, the value starts at 0, or at the first measurement of
            `field`, and is the plain mean until there are `window` samples.
    """

    field: Name[str] | None = None
    change: Name[str] | None = None
    action: Name[str] | None = None
    lag: int = Field(default=1, ge=0, le=MAX_LAG)
    after: tuple[str, ...] = ()
    delay: int = Field(default=0, ge=0, le=MAX_LAG)
    delay_field: Name[str] | None = None
    window: int = Field(default=1, ge=1, le=MAX_WINDOW)
    initial: float | None = None

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if sum(map(bool, (self.field, self.change, self.action))) != 1:
            raise ValueError("give exactly one of field, change and action")
        if HINT in self.source_names:
            raise ValueError(f"{HINT} is another policy's action, and history samples only the task's own fields")
        if self.lag == 0 and (self.after or not self.field):
            raise ValueError("lag = 0 is the current step, which has no change or action yet: use lag = 1")
        if self.delay and not self.after:
            raise ValueError("delay is for after: use lag to sample an earlier step")
        if self.delay_field and not self.delay:
            raise ValueError("delay_field needs delay, the largest value that it can have")
        return self

    @property
    def source_names(self) -> tuple[str, ...]:
        """The features from which this one is computed."""
        return tuple(name for name in (self.field, self.change, self.delay_field) if name)


def list_part_names(codec: ActionCodec) -> tuple[str, ...]:
    """Name each number in an action of `codec`."""
    return (DISCRETE_PART_NAME,) if codec.is_discrete else tuple(map(normalize_name, codec.names))


def format_lagged_name(name: str, lag: int) -> str:
    """Return the standard name of the action part or field `name`, `lag` steps ago."""
    return f"previous_{name}" if lag == 1 else f"previous_{lag}_{name}"


def format_change_name(field_name: str, lag: int) -> str:
    """Return the standard name of the change in `field_name` over the step `lag` steps ago."""
    return (field_name if lag == 1 else format_lagged_name(field_name, lag - 1)) + CHANGE_SUFFIX


def parse_history_name(name: str, field_names: Collection[str], codec: ActionCodec) -> HistoryFeature | None:
    """Return the feature that `format_lagged_name` or `format_change_name` calls `name`, or None if there is none.

    Args:
        name: A slot's field, such as `previous_2_left` or `speed_change`.
        field_names: The task's own features.
        codec: The task's actions.
    """
    if name in field_names:
        return None
    if name.removesuffix(CHANGE_SUFFIX) in field_names:
        return HistoryFeature(change=name.removesuffix(CHANGE_SUFFIX))
    if not (prefix := _LAG_PREFIX.match(name)) or (lag := int(prefix[1] or 1)) >= MAX_LAG:
        return None
    source_name = name[prefix.end() :]
    noop_values = dict(zip(list_part_names(codec), np.ravel(codec.noop_action).tolist(), strict=True))
    if source_name in noop_values:
        return HistoryFeature(action=source_name, lag=lag, initial=noop_values[source_name])
    if source_name in field_names:
        return HistoryFeature(field=source_name, lag=lag)
    if source_name.removesuffix(CHANGE_SUFFIX) in field_names:
        return HistoryFeature(change=source_name.removesuffix(CHANGE_SUFFIX), lag=lag + 1)
    return None


def define_recent_history(
    field_names: Collection[str], codec: ActionCodec, step_count: int, delay: int = 0
) -> dict[str, HistoryFeature]:
    """Define the default history: the last executed actions, and each field's change over the last steps.

    Args:
        field_names: The fields whose changes to show. One that has a standard history name replaces that feature.
        codec: The task's actions.
        step_count: The number of steps to show.
        delay: The number of steps from executing an action to its effect. That many more actions are shown.
    """
    names = [
        *(format_lagged_name(part, lag) for lag in range(1, delay + step_count + 1) for part in list_part_names(codec)),
        *(format_change_name(name, lag) for lag in range(1, step_count + 1) for name in field_names),
    ]
    return {name: feature for name in names if (feature := parse_history_name(name, field_names, codec))}


def reveals_last_actions(history: Mapping[str, HistoryFeature]) -> bool:
    """Return whether a student could learn to copy its last actions from `history`, or from their effects."""
    return any(not feature.after for feature in history.values())
