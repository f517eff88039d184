"""Conversion between an environment's observation, of any structure, and a flat state with named fields."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats
from lunar_pilot.core.validation import normalize_name

MAX_FIELD_COUNT = 256
NUMERIC_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class _Leaf:
    """One array or number in an observation."""

    path: tuple[str | int, ...]  # the keys and indices that lead to it
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def name(self) -> str:
        return str(normalize_name("_".join(map(str, self.path))))

    def list_element_names(self) -> list[str]:
        return [self.name] if self.size == 1 else [f"{self.name}_{index}" for index in range(self.size)]

    def get_value(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def restore_value(self, values: Floats) -> Any:
        array = (values if self.dtype.kind == "f" else values.round()).astype(self.dtype).reshape(self.shape)
        return array if self.shape else array.item()


def _iter_leaves(space: Any, path: tuple[str | int, ...] = ()) -> Iterator[_Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _iter_leaves(subspace, (*path, key))
    elif isinstance(space, NUMERIC_SPACES):
        yield _Leaf(path, tuple(space.shape or ()), np.dtype(space.dtype))
    else:
        raise InputError(f"the environment's observation has a {type(space).__name__} space; it must hold only numbers")


def _match_example(leaf: _Leaf, example: Any) -> _Leaf:
    """Take the shape and precision that the environment really returns, which its space may misstate."""
    try:
        array = np.asarray(leaf.get_value(example))
    except LookupError, TypeError, ValueError:
        raise InputError(f"the environment's observation does not match its space: {example!r:.200}") from None
    if array.size != leaf.size:
        raise InputError(f"the environment's observation has {array.size} numbers, and its space {leaf.size}")
    is_float = array.dtype.kind == "f"
    return _Leaf(
        leaf.path, array.shape, array.dtype if is_float else np.dtype(float if leaf.dtype.kind == "f" else leaf.dtype)
    )


def _find_dict_space(env: Any) -> spaces.Dict | None:
    """Return the Dict space that `env` has, or that it flattens with FlattenObservation."""
    while isinstance(env, gymnasium.Wrapper) and env.observation_space == env.env.observation_space:
        env = env.env
    if isinstance(env, gymnasium.wrappers.FlattenObservation):
        env = env.env
    return env.observation_space if isinstance(env.observation_space, spaces.Dict) else None


def _match_keys(units: Mapping[str, str], leaves: Sequence[_Leaf]) -> tuple[dict[str, str], list[int]] | None:
    """Match fields to a Dict's entries. Return each element's unit and flat index, or None if they do not match."""
    element_names = [name for leaf in leaves for name in leaf.list_element_names()]
    expansions = {leaf.name: leaf.list_element_names() for leaf in leaves}
    elements = [(element, unit) for name, unit in units.items() for element in expansions.get(name, [name])]
    if sorted(name for name, _ in elements) != sorted(element_names):
        return None
    return dict(elements), [element_names.index(name) for name, _ in elements]


class ObservationLayout:
    """The order, names and units of the numbers in an environment's observation.

    Args:
        env: The environment.
        example: One of its observations.
        fields: `Plant.fields`: units by name, a list of names, or None for default names.

    Attributes:
        units: Each field's unit by name, in the order of the state.
    """

    def __init__(self, env: Any, example: Any, fields: Mapping[str, str] | Sequence[str] | None) -> None:
        self._space = env.observation_space
        self._leaves = [_match_example(leaf, example) for leaf in _iter_leaves(self._space)]
        self._is_array = not isinstance(self._space, spaces.Dict | spaces.Tuple)
        self._order: list[int] | None = None  # for each field, its index in the concatenated leaves
        size = sum(leaf.size for leaf in self._leaves)
        if not 1 <= size <= MAX_FIELD_COUNT:
            raise InputError(f"fields: the observation has {size} numbers, and the limit is {MAX_FIELD_COUNT}")
        dict_space = _find_dict_space(env)
        keyed_leaves = list(_iter_leaves(dict_space)) if dict_space is not None else []
        key_names = [name for leaf in keyed_leaves for name in leaf.list_element_names()]
        if fields is None:
            fields = key_names if len(key_names) == size else [f"observation_{index}" for index in range(size)]
        self.units = _read_units(fields)
        if len(key_names) == size and (match := _match_keys(self.units, keyed_leaves)):
            self.units, self._order = match
        elif isinstance(self._space, spaces.Dict):
            raise InputError(
                f"fields: the observation is a Dict, so name each of {', '.join(key_names)} once, in any order"
                f" (given: {', '.join(self.units)})"
            )
        if len(self.units) != size:
            raise InputError(f"fields: {len(self.units)} are named, and the observation has {size} numbers")

    def flatten_observation(self, observation: Any) -> Floats:
        """Copy an observation to a state of shape (field_count,), or raise InputError."""
        try:
            if self._is_array:
                state = np.array(observation, dtype=np.float64)
                if state.ndim != 1 and state.shape == self._leaves[0].shape:
                    state = state.ravel()
            else:
                state = np.concatenate([np.ravel(leaf.get_value(observation)) for leaf in self._leaves], dtype=float)
        except LookupError, TypeError, ValueError:
            raise InputError(f"observation must be in {self._space}, not {observation!r:.200}") from None
        if state.shape != (len(self.units),):
            expected = self._leaves[0].shape if self._is_array else (len(self.units),)
            raise InputError(f"observation has shape {state.shape}; expected {expected}")
        return state if self._order is None else state[self._order]

    def restore_observation(self, state: Floats) -> Any:
        """Convert a state of shape (field_count,) to a new observation of the environment's own type."""
        values = state if self._order is None else state[np.argsort(self._order)]
        if self._is_array:
            return self._leaves[0].restore_value(values)
        pieces = np.split(values, np.cumsum([leaf.size for leaf in self._leaves])[:-1])
        return _assemble_observation(self._space, map(_Leaf.restore_value, self._leaves, pieces, strict=True))


def _assemble_observation(space: Any, leaf_values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assemble_observation(subspace, leaf_values) for key, subspace in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([_assemble_observation(subspace, leaf_values) for subspace in space.spaces])
    return next(leaf_values)


def _read_units(fields: Any) -> dict[str, str]:
    if isinstance(fields, str) or not isinstance(fields, Mapping | Sequence):
        raise InputError(f'fields: give a dict from names to units, such as {{"angle": "rad"}}, not {fields!r:.100}')
    pairs = fields.items() if isinstance(fields, Mapping) else [(name, "") for name in fields]
    units = {normalize_name(str(name)): str(unit or "") for name, unit in pairs}
    if len(units) < len(fields) or "" in units:
        raise InputError(f"fields: the names must differ, and none can be empty: {list(fields)}")
    return units
