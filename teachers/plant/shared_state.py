"""The state that a teacher keeps outside its own instance: in globals, closures and class attributes."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from lunar_pilot.core.introspection import get_attributes, is_user_code, list_references, list_variables

MAX_TRACKED_SIZE = 10_000  # elements; a larger array or container is taken to be a constant table
# Libraries whose objects give the same result however often they have been called before.
STATELESS_PACKAGES = frozenset(
    {"numpy", "scipy", "torch", "jax", "jaxlib", "sklearn", "pandas", "control", "casadi", "onnxruntime"}
    | {"stable_baselines3", "sb3_contrib", "gymnasium", "lunar_pilot", "builtins", "functools", "collections"}
    | {"types", "typing", "dataclasses", "enum", "logging", "pathlib", "re", "random", "_io"}
)
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic)


def iter_reachable(roots: Iterable[Any], should_expand: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield each object that can be reached from `roots` through objects for which `should_expand` is true."""
    visited: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if isinstance(value, _SCALAR_TYPES) or id(value) in visited:
            continue
        visited[id(value)] = value
        yield value
        if should_expand(value):
            pending += [reference for _, reference in list_references(value)]


def has_native_state(value: Any) -> bool:
    """Return whether `value` has state that `copy.deepcopy` appears to copy and does not, or must not."""
    return isinstance(value, gymnasium.Env) or (_get_package(value), type(value).__name__) == ("casadi", "Opti")


def _get_package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_opaque(value: Any) -> bool:
    """Return whether `value` may have state that no snapshot can capture, as a solver or a generator has."""
    if isinstance(value, type | FunctionType | ModuleType) or "py_func" in get_attributes(value):
        return False
    # A cached function may return the same stateful object to every episode.
    if has_native_state(value) or isinstance(value, Iterator) or hasattr(type(value), "cache_clear"):
        return True
    return _get_package(value) not in STATELESS_PACKAGES and not is_user_code(type(value))


def _is_tracked(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= MAX_TRACKED_SIZE
    if isinstance(value, dict | list | tuple | deque | set):
        return len(value) <= MAX_TRACKED_SIZE
    is_plain_python = _get_package(value) in ("builtins", "functools", "types") or is_user_code(type(value))
    return (isinstance(value, type) or is_plain_python) and not _is_opaque(value)


def _are_identical(first: Any, second: Any) -> bool:
    """Compare two shallow copies, which are tuples, by the identity of their items."""
    return len(first) == len(second) and all(map(is_, first, second, strict=True))


@dataclass(frozen=True, eq=False)
class _Location:
    """One mutable location. `read` returns a shallow copy of its content, and `write` puts such a copy back."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    is_unchanged: Callable[[Any, Any], bool] = _are_identical


def _flatten_items(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return (*mapping, *mapping.values())


def _restore_items(items: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))


def _write_container(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(items)
    else:
        container.update(_restore_items(items) if isinstance(container, dict) else items)


def _write_attributes(owner: Any, items: tuple[Any, ...]) -> None:
    attributes = _restore_items(items)
    for name in get_attributes(owner).keys() - attributes.keys():
        delattr(owner, name)
    for name, value in attributes.items():
        setattr(owner, name, value)


def _iter_locations(value: Any) -> Iterator[_Location]:
    if isinstance(value, np.random.Generator):
        generator = value.bit_generator
        yield _Location(lambda: generator.state, partial(setattr, generator, "state"), lambda a, b: str(a) == str(b))
    elif isinstance(value, random.Random):
        yield _Location(value.getstate, value.setstate, tuple.__eq__)
    elif not _is_tracked(value) or isinstance(value, ModuleType):
        return
    elif isinstance(value, np.ndarray):
        yield _Location(value.copy, partial(np.copyto, value), lambda a, b: a.tobytes() == b.tobytes())
    elif isinstance(value, dict):
        yield _Location(partial(_flatten_items, value), partial(_write_container, value))
    elif isinstance(value, list | deque | set):
        yield _Location(partial(tuple, value), partial(_write_container, value))
    elif isinstance(value, FunctionType):
        if is_user_code(value):
            yield _Location(partial(_flatten_items, vars(value)), partial(_write_container, vars(value)))
            for variable in list_variables(value):
                if variable.is_assigned:
                    yield _Location(variable.get_value, variable.set_value, is_)
    elif is_user_code(value if isinstance(value, type) else type(value)) or _get_package(value) == "types":
        yield _Location(lambda: _flatten_items(get_attributes(value)), partial(_write_attributes, value))


type Changes = dict[_Location, Any]


class SharedState:
    """Every mutable location that some functions or classes can reach.

    Attributes:
        objects: The reachable objects.
        is_opaque: Whether one of them may have state that is not tracked.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.objects = list(iter_reachable(roots, _is_tracked))
        self.is_opaque = any(map(_is_opaque, self.objects))
        self._locations = [location for value in self.objects for location in _iter_locations(value)]

    @contextmanager
    def isolate_changes(self, changes: Changes) -> Iterator[None]:
        """Apply `changes` for the duration of a block, then move all the block's changes into `changes`."""
        originals = [location.read() for location in self._locations]
        for location, content in changes.items():
            location.write(content)
        try:
            yield
        finally:
            changes.clear()
            contents = [location.read() for location in self._locations]
            for location, original, content in zip(self._locations, originals, contents, strict=True):
                if not location.is_unchanged(original, content):
                    changes[location] = content
                    location.write(original)
