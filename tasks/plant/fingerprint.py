"""A digest of all the code and data that define a `Plant`. It is the same in every process."""

import hashlib
import importlib
import io
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from lunar_pilot.core.introspection import (
    Variable,
    is_user_code,
    is_user_module,
    list_local_imports,
    list_references,
    list_source_files,
)
from lunar_pilot.tasks.plant.definition import Plant
from lunar_pilot.teachers.plant.sb3 import get_normalizer, is_sb3_model

MAX_DEPTH = 100  # of references; keeps a linked structure within the recursion limit
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, bytearray, range, slice, np.generic, np.dtype)
# Libraries whose objects have a deterministic `str`, and whose state is not in Python attributes.
_PRINTABLE_PACKAGES = frozenset({"casadi", "decimal", "fractions", "datetime", "re"})
# Libraries whose objects change when they are used, and whose parameters are read when they are first seen.
_SOLVER_PACKAGES = frozenset({"do_mpc", "osqp", "cvxpy", "mujoco"})

_first_digests: dict[int, bytes] = {}  # of solver objects, by id
_aliases: dict[str, str] = {}  # from the digest that running a plant left, to its digest before that


class _Hasher:
    """Hashes an object graph by content, never by address, file name or line number."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._visited: dict[int, tuple[int, Any]] = {}  # keeps each object alive, so that its id is not reused
        self.module_names: set[str] = set()  # of the modules that define the user's functions and classes

    def get_digest(self) -> bytes:
        return self._hash.digest()

    def add_text(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode(errors="backslashreplace"))

    def add_files(self, paths: Sequence[Path]) -> None:
        self.add_text(sorted(hashlib.sha256(path.read_bytes()).digest() for path in paths if path.is_file()))

    def add_value(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, (*_SCALAR_TYPES, Enum, PurePath)):
            self.add_text(value)
        elif isinstance(value, set | frozenset):
            self.add_text(sorted(map(_compute_digest, value)))
        elif id(value) in self._visited:
            self.add_text("reference", self._visited[id(value)][0])
        elif depth < MAX_DEPTH:
            if not isinstance(value, tuple):  # whether equal tuples are one object depends on the compiler
                self._visited[id(value)] = (len(self._visited), value)
            references = self._add_content(value)
            self.add_text(len(references))
            for label, reference in references:
                self.add_value(label, depth + 1)
                self.add_value(reference, depth + 1)

    def _add_content(self, value: Any) -> list[tuple[Any, Any]]:
        """Hash the part of `value` that is not a reference, and return its references."""
        self.add_text(type(value).__name__)
        package = str(type(value).__module__).partition(".")[0]
        if isinstance(value, np.ndarray):
            self.add_text(value.dtype, value.shape)
            if value.dtype.hasobject:
                return list(enumerate(value.flat))
            self._hash.update(np.ascontiguousarray(value).tobytes())
            return []
        if isinstance(value, CodeType):
            self.add_text(value.co_code, value.co_names, value.co_varnames, value.co_argcount)
            return list(enumerate(value.co_consts))
        if isinstance(value, type | FunctionType | ModuleType | BuiltinFunctionType | np.ufunc):
            return self._add_definition(value)
        if isinstance(value, io.IOBase | logging.Logger):
            return []
        if isinstance(value, np.random.Generator):
            return [("state", value.bit_generator.state)]
        if isinstance(value, np.random.RandomState):
            return [("state", value.get_state())]
        if package == "torch" and hasattr(type(value), "numpy"):
            return [("tensor", value.detach().cpu().double().numpy())]
        if is_sb3_model(value):  # its other attributes hold clocks, loggers and training buffers
            normalizer = get_normalizer(value)
            statistics = [getattr(normalizer, name, None) for name in ("obs_rms", "norm_obs", "clip_obs", "epsilon")]
            return [("class", type(value.policy)), ("weights", value.policy.state_dict()), ("statistics", statistics)]
        if package in _PRINTABLE_PACKAGES and " at 0x" not in (text := str(value)):
            self.add_text(value.serialize() if type(value).__name__ == "Function" else text)
            return []
        if package in _SOLVER_PACKAGES:
            self.add_text(_get_first_digest(value))
            return []
        return list_references(value)

    def _add_definition(self, value: Any) -> list[tuple[Any, Any]]:
        module_name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if not isinstance(value, type | FunctionType | ModuleType) or not is_user_code(value):
            self.add_text(module_name, value.__name__)
            if isinstance(value, FunctionType):  # a library's factory may have bound the user's parameters
                cells = [Variable("", cell, is_assigned=False).get_value() for cell in value.__closure__ or ()]
                return [*enumerate(cells), *list_references(value)]
            return [("instance", value.__self__)] if isinstance(value, BuiltinFunctionType) else []
        self.module_names.add(str(module_name))
        if isinstance(value, ModuleType):
            self.add_files(list_source_files(module_names=[value.__name__]))
        if isinstance(value, FunctionType):
            self.add_files(list_source_files(module_names=list_local_imports(value)))
            return [("code", value.__code__), *list_references(value)]
        return list_references(value)


def _compute_digest(value: Any) -> bytes:
    hasher = _Hasher()
    hasher.add_value(value)
    return hasher.get_digest()


def _get_first_digest(solver: Any) -> bytes:
    if id(solver) not in _first_digests:
        try:
            weakref.finalize(solver, _first_digests.pop, id(solver), None)
        except TypeError:
            return b""  # a native handle, which has no attributes to read
        _first_digests[id(solver)] = b""  # ends a reference cycle
        _first_digests[id(solver)] = _compute_digest(list_references(solver))
    return _first_digests[id(solver)]


def _find_registered_env(env_id: str) -> tuple[Any, ...]:
    """Return the class and the arguments behind a Gymnasium id. Creating the environment reports a bad id."""
    module_name, _, name = env_id.rpartition(":")
    with suppress(Exception):
        if module_name:
            importlib.import_module(module_name)
        spec = gymnasium.spec(name)
        creator: Any = spec.entry_point
        if isinstance(creator, str):
            creator = gymnasium.envs.registration.load_env_creator(creator)
        return creator, spec.kwargs, spec.max_episode_steps, spec.reward_threshold
    return ()


def _hash_plant(plant: Plant) -> _Hasher:
    hasher = _Hasher()
    hasher.add_value(vars(plant))
    if isinstance(plant.env, str):
        hasher.add_value(_find_registered_env(plant.env))
    return hasher


def compute_plant_digest(plant: Plant) -> str:
    """Hash the code of `plant`, with the globals, closures and parameters that this code refers to.

    A change that the plant made to its own state inside `ignore_changes` does not alter the result.
    """
    digest = _hash_plant(plant).get_digest().hex()
    return _aliases.get(digest, digest)


def list_user_modules(plant: Plant) -> list[ModuleType]:
    """List the importable modules that define the user's functions and classes in `plant`."""
    names = sorted(_hash_plant(plant).module_names - {"__main__"})
    return [sys.modules[name] for name in names if name in sys.modules and is_user_module(name)]


def start_ignoring_changes(plant: Plant) -> Callable[[], None]:
    """Return a function that makes the digest of `plant` what it is now, whatever its code has changed since.

    Running a teacher or an environment changes its state, which must not look like an edit to a resumed run.
    """
    original_digest = compute_plant_digest(plant)

    def stop_ignoring_changes() -> None:
        _aliases[_hash_plant(plant).get_digest().hex()] = original_digest

    return stop_ignoring_changes


@contextmanager
def ignore_changes(plant: Plant) -> Iterator[None]:
    """Keep the digest of `plant` constant across a block that runs its code."""
    stop_ignoring_changes = start_ignoring_changes(plant)
    try:
        yield
    finally:
        stop_ignoring_changes()
