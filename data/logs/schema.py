"""What to read from a log, and what was read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from lunar_pilot.core.records import Actions, Floats, Ints


@dataclass(frozen=True)
class DiscretePart:
    """A choice between named options.

    Attributes:
        name: The part's name.
        options: The options' names.
        parse_label: Maps a logged name or value to its index in `options`, or to None. Default: match by name.
        first_value: The integer by which a log may name the first option. The other options follow consecutively.
    """

    name: str
    options: tuple[str, ...]
    parse_label: Callable[[str], int | None] | None = None
    first_value: int | None = None


@dataclass(frozen=True)
class ContinuousPart:
    """An actuator, whose value in `unit` lies in [low, high]."""

    name: str
    unit: str
    low: float
    high: float


type ActionPart = DiscretePart | ContinuousPart


@dataclass(frozen=True)
class LogSchema:
    """What a task and the command's options say about a log. Whatever is empty is inferred from the log.

    Attributes:
        field_units: The fields to read, each with the unit to convert it to, or with an empty string.
        action_parts: The task's action space.
        action_columns: The columns that hold the action.
        action_type: How to read numeric actions when `action_parts` is empty.
        episode_column: The column that identifies episodes.
    """

    field_units: Mapping[str, str] = field(default_factory=dict)
    action_parts: tuple[ActionPart, ...] = ()
    action_columns: tuple[str, ...] = ()
    action_type: Literal["discrete", "continuous"] | None = None
    episode_column: str | None = None


@dataclass(frozen=True)
class LoggedSteps:
    """The steps of all logs, in order of episode and then of time.

    Attributes:
        episode_indices: Consecutive integers from 0. Shape (step_count,).
        fields: Each field's values. Shape (step_count,).
        field_units: Each field's unit, or an empty string.
        actions: Option indices or actuator values. Shape (step_count, len(action_parts)).
        action_parts: The action space, whose parts are all discrete or all continuous.
        notes: Sentences for the user, on what was left out, converted or assumed.
    """

    episode_indices: Ints
    fields: dict[str, Floats]
    field_units: dict[str, str]
    actions: Actions
    action_parts: tuple[ActionPart, ...]
    notes: tuple[str, ...]
