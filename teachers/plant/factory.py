"""How each episode gets a user's teacher: as a new instance, as a copy, or as the one shared object."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from time import perf_counter
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.introspection import is_user_code
from lunar_pilot.teachers.plant.sb3 import Sb3Teacher, check_normalizer, is_sb3_model
from lunar_pilot.teachers.plant.shared_state import SharedState, has_native_state, iter_reachable

SLOW_CONSTRUCTION_SECONDS = 0.1  # a class that takes longer is constructed once, if its instance can be reused


class EpisodeTeacher:
    """A user's teacher, reset for one episode.

    Attributes:
        act: Returns the teacher's answer for an observation.
        observe: The teacher's `observe(action, observation)`, or None.
    """

    def __init__(self, teacher: Any) -> None:
        owner = teacher.__self__ if isinstance(teacher, MethodType) else teacher
        if reset := getattr(owner, "reset", None):
            reset()
        self.act: Callable[..., Any] = getattr(teacher, "act", teacher)
        self.observe: Callable[[Any, Any], None] | None = getattr(owner, "observe", None)


@dataclass(frozen=True)
class _Strategy:
    create_instance: Callable[[], Any]
    shared_roots: list[Any]  # the objects from which all instances reach the same state
    is_single_instance: bool = False


def _has_only_predict(teacher: Any) -> bool:
    return hasattr(teacher, "predict") and not hasattr(teacher, "act")


def _choose_copy_strategy(teacher: Any) -> _Strategy | None:
    """Return a strategy that copies `teacher`, or None if a copy would fail or would not be independent."""
    owned = list(iter_reachable([teacher], lambda value: not isinstance(value, type | FunctionType)))
    if any(map(has_native_state, owned)):
        return None
    # `deepcopy` shares functions, so a callback that refers to the teacher would keep using the original.
    definitions = [value for value in owned if isinstance(value, type | FunctionType) and is_user_code(value)]
    mutable_ids = {id(value) for value in owned if not isinstance(value, type | FunctionType | tuple | np.ndarray)}
    if any(id(value) in mutable_ids for value in SharedState(definitions).objects):
        return None
    try:
        copy.deepcopy(teacher)
    except Exception:  # each solver library raises a different type
        return None
    return _Strategy(partial(copy.deepcopy, teacher), definitions)


def _share_instance(teacher: Any) -> _Strategy:
    return _Strategy(lambda: teacher, [], is_single_instance=True)


def _choose_class_strategy(teacher_class: type) -> _Strategy:
    construct_each = _Strategy(teacher_class, [teacher_class])
    for _ in range(2):  # the first construction may include imports
        start_time = perf_counter()
        instance = teacher_class()
        if perf_counter() - start_time < SLOW_CONSTRUCTION_SECONDS:
            return construct_each
    fallback = _share_instance(instance) if hasattr(instance, "reset") else construct_each
    return _choose_copy_strategy(instance) or fallback


class TeacherFactory:
    """Creates a user's teacher for each episode. Nothing is constructed or copied before the first one."""

    def __init__(self, teacher: Any) -> None:
        if isinstance(teacher, MethodType) and is_sb3_model(teacher.__self__):
            teacher = teacher.__self__
        if not (callable(teacher) or hasattr(teacher, "act") or hasattr(teacher, "predict")):
            raise InputError(
                "teacher: give a function, a class, an object with `act`, or a Stable-Baselines3 model,"
                f" not {teacher!r:.100}"
            )
        check_normalizer(teacher)
        self._teacher = teacher

    def __getstate__(self) -> dict[str, Any]:
        return {"_teacher": self._teacher}

    @cached_property
    def _strategy(self) -> _Strategy:
        teacher = self._teacher
        if inspect.isclass(teacher):
            return _choose_class_strategy(teacher)
        if _has_only_predict(teacher) and (is_sb3_model(teacher) or not callable(teacher)):
            return _Strategy(partial(Sb3Teacher, teacher), [] if is_sb3_model(teacher) else [teacher])
        if inspect.isfunction(teacher):
            return _Strategy(lambda: teacher, [teacher])
        return _choose_copy_strategy(teacher) or _share_instance(teacher)

    @cached_property
    def shared_state(self) -> SharedState:
        """The state that all of the teacher's instances can reach."""
        return SharedState(self._strategy.shared_roots)

    @property
    def has_untracked_state(self) -> bool:
        """Whether episodes would share state that `shared_state` cannot isolate."""
        return self._strategy.is_single_instance or self.shared_state.is_opaque

    @cached_property
    def strength_parameter(self) -> inspect.Parameter | None:
        """The parameter of the teacher's function that is named `strength`, if it has one."""
        function = getattr(self._teacher, "act", self._teacher)
        if inspect.isclass(function):
            function = function.__call__
        try:
            return inspect.signature(function).parameters.get("strength")
        except TypeError, ValueError:
            return None

    def create_teacher(self) -> EpisodeTeacher:
        return EpisodeTeacher(self._strategy.create_instance())
