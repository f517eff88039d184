"""The teacher that a user wrote, as a policy."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np

from lunar_pilot.core.errors import InputError, wrap_user_errors
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.records import Floats, ObservationBatch, PolicyOutput, Transition
from lunar_pilot.teachers.interrupts import forward_osqp_interrupts
from lunar_pilot.teachers.plant.actions import ActionMap
from lunar_pilot.teachers.plant.estimator import PlantEstimator
from lunar_pilot.teachers.plant.factory import EpisodeTeacher, TeacherFactory
from lunar_pilot.teachers.plant.shared_state import Changes

MAX_INITIAL_FAILURES = 500  # a teacher that has never answered after this many calls is broken
OSQP_INFEASIBLE_VALUE = 2143289344.0  # fills the solution of an infeasible problem
SOLVER_ERROR_TYPES = frozenset({"OSQPException", "SolverError", "LinAlgError"})
SOLVER_ERROR_PATTERN = re.compile(r"infeasible|solver failed|failed to (solve|converge)|not converge", re.IGNORECASE)


def _is_solver_failure(error: Exception) -> bool:
    return type(error).__name__ in SOLVER_ERROR_TYPES or bool(SOLVER_ERROR_PATTERN.search(str(error)))


def _is_missing(answer: Any) -> bool:
    """Return whether an answer is one of the ways in which solvers report that they have no solution."""
    with suppress(TypeError, ValueError):
        values = np.asarray(answer, dtype=float)  # None becomes NaN
        return bool((~np.isfinite(values) | (values == OSQP_INFEASIBLE_VALUE)).any())
    return False


class UserTeacher:
    """What all adapters of one user's teacher have in common.

    Args:
        teacher: `Plant.teacher`.
        action_map: Converts the teacher's answers.
        restore_observation: Converts a state to the environment's own observation type.
        example_state: A state that the teacher can be asked about, shape (field_count,).
        nominal_strength: The teacher's `strength` argument without a fault, or None if the plant has no estimator.
    """

    def __init__(
        self,
        teacher: Any,
        action_map: ActionMap,
        restore_observation: Callable[[Floats], Any],
        example_state: Floats,
        nominal_strength: float | Floats | None,
    ) -> None:
        self.factory = TeacherFactory(teacher)
        self.action_map = action_map
        self.restore_observation = restore_observation
        self._example_state = example_state
        parameter = self.factory.strength_parameter
        if parameter and parameter.default is parameter.empty and nominal_strength is None:
            raise InputError(
                "teacher: its parameter `strength` is estimated from `step(state, action, strength)`. Without that,"
                " let the teacher adapt in its own `observe(action, observation)`"
            )
        self.nominal_strength = nominal_strength if parameter else None

    def request_answer(self, teacher: EpisodeTeacher, state: Floats, strength: Any) -> Any:
        """Return the teacher's raw answer, or None if its solver raised a failure."""
        arguments = {} if strength is None else {"strength": strength}
        try:
            return teacher.act(self.restore_observation(state), **arguments)
        except Exception as error:
            if _is_solver_failure(error):
                return None
            raise

    @cached_property
    def is_sequential(self) -> bool:
        """Whether episodes share state through the teacher, and must run one after another as in a plain loop."""
        with wrap_user_errors("the teacher"):
            if self.factory.has_untracked_state:
                return True
            changes: Changes = {}
            with self.factory.shared_state.isolate_changes(changes):
                teacher = self.factory.create_teacher()
                self.request_answer(teacher, self._example_state, self.nominal_strength)
                if teacher.observe:
                    noop_action = self.action_map.to_env_action(self.action_map.codec.noop_action)
                    teacher.observe(noop_action, self.restore_observation(self._example_state))
        return bool(changes)

    def discard_changes(self) -> AbstractContextManager[None]:
        """Undo what a block changes in the teacher's shared state, so that a survey does not affect later episodes."""
        # Restoring only the tracked part could leave it inconsistent with a solver's own state.
        if not self.is_sequential or self.factory.has_untracked_state:
            return nullcontext()
        return self.factory.shared_state.isolate_changes({})


class UserTeacherAdapter(Policy):
    """Calls a user's teacher for each episode of a batch. Where it has no answer, the action is invalid."""

    def __init__(self, teacher: UserTeacher, estimator: PlantEstimator | None) -> None:
        self._teacher = teacher
        self._estimator = estimator
        self._episodes: dict[int, EpisodeTeacher] = {}
        self._changes: list[Changes] = []
        self._initial_failure_count: int | None = 0  # None after the first answer

    @property
    def is_sequential(self) -> bool:
        """Whether it can run only one episode at a time."""
        return self._teacher.is_sequential

    def __getstate__(self) -> dict[str, Any]:
        if self._teacher.is_sequential:
            raise TypeError("the teacher's state is shared between episodes")
        return vars(self) | {"_episodes": {}, "_changes": []}

    def reset(self, contexts: Sequence[Any]) -> None:
        self._episodes = {}
        self._changes = [{} for _ in contexts]
        if self._estimator:
            self._estimator.reset(contexts)

    def _enter_episode(self, env_index: int) -> AbstractContextManager[None]:
        """A teacher that changes shared state only rarely runs in a batch, and each episode sees its own changes."""
        if self._teacher.is_sequential:
            return nullcontext()
        return self._teacher.factory.shared_state.isolate_changes(self._changes[env_index])

    def _get_strengths(self, batch: ObservationBatch) -> Sequence[Any]:
        if self._estimator is None:
            return [None] * len(batch.env_indices)
        strengths = self._estimator.estimate_state(batch)[:, batch.observation.shape[1] :]
        return (
            list(strengths.copy())
            if isinstance(self._teacher.nominal_strength, np.ndarray)
            else strengths[:, 0].tolist()
        )

    def _convert_answer(self, answer: Any, state: Floats) -> Any:
        action_map = self._teacher.action_map
        if (action := action_map.parse_action(answer)) is not None:
            self._initial_failure_count = None
            return action
        if not _is_missing(answer):
            raise InputError(
                f"the teacher returned the illegal action {answer!r} for {state.round(4).tolist()}:"
                f" it must return {action_map.describe_valid_actions()}"
            )
        if self._initial_failure_count is not None:
            self._initial_failure_count += 1
            if self._initial_failure_count >= MAX_INITIAL_FAILURES:
                raise InputError(f"the teacher gave no action in its first {MAX_INITIAL_FAILURES} calls: {answer!r}")
        return action_map.codec.invalid_action

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        if len(self._changes) > 1 and self._teacher.is_sequential:
            raise InputError(f"the teacher's state is shared, so it cannot run {len(self._changes)} episodes at once")
        forward_osqp_interrupts()
        actions = []
        rows = zip(batch.env_indices.tolist(), batch.observation, self._get_strengths(batch), strict=True)
        with wrap_user_errors("the teacher"):
            for env_index, state, strength in rows:
                with self._enter_episode(env_index):
                    if env_index not in self._episodes:
                        self._episodes[env_index] = self._teacher.factory.create_teacher()
                    answer = self._teacher.request_answer(self._episodes[env_index], state, strength)
                    actions.append(self._convert_answer(answer, state))
        return PolicyOutput(np.array(actions, dtype=self._teacher.action_map.codec.dtype))

    def observe_transition(self, transition: Transition) -> None:
        if self._estimator:
            self._estimator.observe_transition(transition)
        for row_index, env_index in enumerate(transition.env_indices.tolist()):
            teacher = self._episodes.get(env_index)
            if teacher and teacher.observe:
                env_action = self._teacher.action_map.to_env_action(transition.action[row_index])
                observation = self._teacher.restore_observation(transition.observation[row_index])
                with wrap_user_errors("the teacher"), self._enter_episode(env_index):
                    teacher.observe(env_action, observation)
