"""A plant's actions: their codec, and the conversions to and from the environment's action space."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from lunar_pilot.core.actions import ActionCodec, Actuator, ContinuousCodec, DiscreteCodec, MultiDiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats
from lunar_pilot.core.validation import normalize_name

MAX_ACTION_COUNT = 64
MAX_PART_COUNT = 32  # of actuators, or of MultiDiscrete parts
BOUND_TOLERANCE = 0.01  # fraction of an input's range by which a solver may overshoot a bound


def _read_names(parameter: str, names: Any, min_count: int, max_count: int) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Sequence | Mapping | np.ndarray):
        raise InputError(f"{parameter}: give a list of names, or a dict by name, not {names!r:.100}")
    stripped = tuple(str(name).strip() for name in names)
    if not min_count <= len(set(map(normalize_name, stripped))) == len(stripped) <= max_count or "" in stripped:
        raise InputError(f"{parameter}: give {min_count} to {max_count}, with different names that are not empty")
    return stripped


def _number_names(count: int) -> list[str]:
    return [f"action_{index}" for index in range(count)]


def _read_vector(answer: Any, size: int) -> Floats | None:
    """Convert numbers in any array type to shape (size,). Return None for anything else."""
    with suppress(TypeError, ValueError):
        return np.asarray(answer, dtype=float).reshape(size)
    return None


def _get_bounds(space: spaces.Box) -> tuple[Floats, Floats]:
    """Return the bounds as they were typed: 0.1, and not the 0.10000000149 of float32."""
    return space.low.ravel().astype(str).astype(float), space.high.ravel().astype(str).astype(float)


def _is_within_bounds(values: Floats, low: Floats, high: Floats) -> bool:
    span = high - low
    tolerance = BOUND_TOLERANCE * np.where(np.isfinite(span), span, 1.0)
    return bool((np.isfinite(values) & (low - tolerance <= values) & (values <= high + tolerance)).all())


class ActionMap(ABC):
    """Converts single actions between a codec's form and an environment's action space.

    Attributes:
        codec: The plant's action codec.
        low: The lower bound of each part of an action, in the environment's units, shape (part_count,).
        high: The upper bound of each part, shape (part_count,).
    """

    codec: ActionCodec
    low: Floats
    high: Floats

    @abstractmethod
    def to_env_action(self, action: Any) -> Any:
        """Convert a codec action to a new value for `env.step`."""

    @abstractmethod
    def parse_action(self, answer: Any) -> Any:
        """Convert a name, or a value for `env.step`, to a codec action. Return None if it is neither."""

    @abstractmethod
    def describe_valid_actions(self) -> str:
        """Describe what `parse_action` accepts, for an error message."""

    def parse_logged_action(self, text: str) -> Any:
        """Convert a name, a number or a list of numbers in a log to a codec action, or return None."""
        action = self.parse_action(text)
        return self.parse_action(text.strip("[]()").replace(",", " ").split()) if action is None else action


class DiscreteActionMap(ActionMap):
    """A Discrete space, or a finite list of values from another space.

    Attributes:
        values: Each action's value, shape (action_count, part_count).
    """

    def __init__(self, actions: Sequence[Any] | Mapping[str, Any], space: Any) -> None:
        names = _read_names("actions", actions, 2, MAX_ACTION_COUNT)
        self._indices = {normalize_name(name): index for index, name in enumerate(names)}
        self._space = space
        self._bounds = _get_bounds(space) if isinstance(space, spaces.Box) else None
        values = list(actions.values() if isinstance(actions, Mapping) else actions)
        if isinstance(space, spaces.Discrete) and not isinstance(actions, Mapping):
            if len(values) != space.n:
                raise InputError(f"actions: there are {len(values)} names, and the environment has {space.n} actions")
            values = list(range(space.start, space.start + space.n))
        self._env_actions = [self._convert_value(name, value) for name, value in zip(names, values, strict=True)]
        self.values = np.array(self._env_actions, dtype=float).reshape(len(values), -1)
        self.low = self.values.min(axis=0)
        self.high = self.values.max(axis=0)
        self.codec = DiscreteCodec(names, noop_index=int(np.abs(self.values).sum(axis=1).argmin()))

    def _convert_value(self, name: str, value: Any) -> Any:
        with suppress(TypeError, ValueError):
            env_action = np.asarray(value, dtype=self._space.dtype).reshape(self._space.shape)
            if self._space.contains(env_action) and np.allclose(env_action.ravel(), np.ravel(value)):
                return env_action if env_action.shape else env_action.item()
        remedy = "give values" + (", or use `actuators` for continuous actions" if self._bounds else "")
        raise InputError(f"actions: {name} is {value!r}, which is not in the environment's {self._space}: {remedy}")

    def get_model_actions(self) -> NDArray[Any]:
        """Return what `step` receives: shape (action_count,) for one part, else (action_count, part_count)."""
        values = self.values if np.dtype(self._space.dtype).kind == "f" else self.values.astype(np.int64)
        return values[:, 0].copy() if values.shape[1] == 1 else values

    def to_env_action(self, action: Any) -> Any:
        env_action = self._env_actions[action]
        return env_action.copy() if isinstance(env_action, np.ndarray) else env_action

    def parse_action(self, answer: Any) -> int | None:
        """A continuous value within the bounds stands for the nearest action."""
        if isinstance(answer, str):
            return self._indices.get(normalize_name(answer))
        if (value := _read_vector(answer, len(self.low))) is None:
            return None
        distances = np.abs(self.values - value).sum(axis=1)
        nearest_index = int(distances.argmin())
        is_valid = _is_within_bounds(value, *self._bounds) if self._bounds else distances[nearest_index] == 0
        return nearest_index if is_valid else None

    def describe_valid_actions(self) -> str:
        return f"{', '.join(self.codec.names)}, or a value in {self._space}"


class MultiDiscreteActionMap(ActionMap):
    """A MultiDiscrete or MultiBinary space, with one question for each part."""

    def __init__(self, parts: Sequence[str] | Mapping[str, Sequence[str]] | None, space: Any) -> None:
        self._space = space
        option_counts = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel()
        self._first_values = np.broadcast_to(getattr(space, "start", 0), space.shape).ravel().astype(np.int64)
        self.low = self._first_values.astype(float)
        self.high = self.low + option_counts - 1
        parts = _number_names(len(option_counts)) if parts is None else parts
        names = _read_names("actions", parts, 1, MAX_PART_COUNT)
        if len(names) != len(option_counts):
            raise InputError(
                f"actions: {len(names)} parts are named, and the environment's {space} has {len(self.low)}"
            )
        numbers = [range(first, first + count) for first, count in zip(self._first_values, option_counts, strict=True)]
        option_names = []
        for name, options, count in zip(
            names, parts.values() if isinstance(parts, Mapping) else numbers, option_counts, strict=True
        ):
            option_names.append(_read_names(f"actions: the options of {name}", options, 2, MAX_ACTION_COUNT))
            if len(options) != count:
                raise InputError(f"actions: {name} has {len(options)} options, and in the environment it has {count}")
        self._option_indices = [
            {normalize_name(name): i for i, name in enumerate(part_options)} for part_options in option_names
        ]
        self.codec = MultiDiscreteCodec(names, tuple(option_names))

    def to_env_action(self, action: Any) -> Any:
        return (self._first_values + action).astype(self._space.dtype).reshape(self._space.shape)

    def parse_action(self, answer: Any) -> Any:
        values = _read_vector(answer, len(self.low))
        if values is not None:
            is_valid = (values == values.round()) & (self.low <= values) & (values <= self.high)
            return values.astype(np.int64) - self._first_values if is_valid.all() else None
        with suppress(KeyError, TypeError, ValueError):
            parts = zip(self._option_indices, answer, strict=True)
            return np.array([indices[normalize_name(name)] for indices, name in parts])
        return None

    def describe_valid_actions(self) -> str:
        return f"an option name for each of {', '.join(self.codec.names)}, or a value in {self._space}"


class ContinuousActionMap(ActionMap):
    """A Box space, whose actions keep their values."""

    def __init__(self, actuators: Sequence[str] | Mapping[str, str] | None, space: spaces.Box) -> None:
        self._space = space
        self.low, self.high = _get_bounds(space)
        if len(self.low) > MAX_PART_COUNT:
            raise InputError(f"the environment has {len(self.low)} actuators, over the limit of {MAX_PART_COUNT}")
        actuators = _number_names(len(self.low)) if actuators is None else actuators
        names = _read_names("actuators", actuators, 1, MAX_PART_COUNT)
        if len(names) != len(self.low):
            raise InputError(f"actuators: {len(names)} are named, and the environment's action has {len(self.low)}")
        units = list(actuators.values()) if isinstance(actuators, Mapping) else [""] * len(names)
        records = []
        for name, unit, low, high in zip(names, units, self.low.tolist(), self.high.tolist(), strict=True):
            if not isinstance(unit, str | None):
                raise InputError(f"actuators: the unit of {name} is {unit!r}: give text, or use `actions` for values")
            if not -1e30 < low < high < 1e30:
                raise InputError(f"actuators: {name} is from {low:g} to {high:g}: give the action space finite bounds")
            records.append(Actuator(name=name, unit=unit or "", low=low, high=high))
        self.codec = ContinuousCodec(tuple(records))

    def to_env_action(self, action: Any) -> Any:
        return np.array(action, dtype=self._space.dtype).reshape(self._space.shape)

    def parse_action(self, answer: Any) -> Floats | None:
        """A value that overshoots a bound by no more than a solver's tolerance is clipped."""
        values = _read_vector(answer, len(self.low))
        if values is None:
            return None
        clipped: Floats = np.minimum(np.maximum(values, self.low), self.high)
        is_valid = (clipped == values).all() or _is_within_bounds(values, self.low, self.high)
        return clipped if is_valid else None

    def describe_valid_actions(self) -> str:
        return f"values from {self.low.tolist()} to {self.high.tolist()} (use np.clip to saturate them)"


def create_action_map(space: Any, actions: Any, actuators: Any) -> ActionMap:
    """Create the map for an action space from `Plant.actions` and `Plant.actuators`, either of which may be None."""
    is_continuous = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"
    if actuators is not None and actions is not None:
        raise InputError("give `actuators` for continuous actions or `actions` for discrete ones, not both")
    if actuators is not None and not is_continuous:
        raise InputError(f"actuators: the environment's action space is {space}, not a Box of floats: use `actions`")
    if is_continuous and actions is None:
        return ContinuousActionMap(actuators, space)
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and not _lists_values(actions):
        return MultiDiscreteActionMap(actions, space)
    if isinstance(space, spaces.Discrete) and actions is None:
        actions = _number_names(int(space.n))
    if actions is None or getattr(space, "shape", None) is None:
        raise InputError(
            f"the environment's action space is {space}: use a Discrete, a MultiDiscrete or a Box of floats,"
            " with gymnasium.wrappers.TransformAction if necessary"
        )
    return DiscreteActionMap(actions, space)


def _lists_values(actions: Any) -> bool:
    """Return whether `Plant.actions` lists whole numeric actions, and not the parts of a MultiDiscrete one."""
    if not isinstance(actions, Mapping | Sequence | np.ndarray) or not len(actions):
        return False
    first = next(iter(actions.values() if isinstance(actions, Mapping) else actions))
    return np.asarray(first).dtype.kind in "biuf"
