"""The recover shield: it accepts a proposed action only if a backup law can still land afterwards."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from lunar_pilot.core.interfaces import Policy, Shield
from lunar_pilot.core.records import NO_ACTION, Bools, Ints, ObservationBatch, PolicyOutput, ShieldOutput, Transition
from lunar_pilot.shield.rules import NOT_FINITE, require_teacher_output

SAFE = 0


class BackupPolicy(Policy, Protocol):
    """A feedback law, with a model that predicts whether it would land."""

    violation_names: Sequence[str]  # the name of each code of `check_recoverability`, starting with SAFE
    is_model_exact: bool  # whether the check bounds the model's error, so that a pass still holds at later steps

    def check_recoverability(self, batch: ObservationBatch, batch_indices: Ints, actions: Ints, /) -> Ints:
        """Predict whether the law lands after each action, under every declared fault.

        Args:
            batch: The current observations.
            batch_indices: The rows of `batch` to check, shape (check_count,).
            actions: One action per checked row, shape (check_count,).
        Returns:
            SAFE, or the index of a violation in `violation_names`, shape (check_count,).
        """

    def select_unprotected_actions(
        self, batch: ObservationBatch, batch_indices: Ints, proposed_actions: Ints, teacher_actions: Ints, /
    ) -> Ints:
        """Choose the actions where none passes the check. All but `batch` have shape (len(batch_indices),)."""
        return teacher_actions

    def record_vetoes(self, env_indices: Ints, /) -> None:
        """Note that in these episodes another action replaced the proposed one."""
        return


class RecoverShield(Shield):
    """Replaces a vetoed action with the teacher's if that passes the same check, and otherwise with the backup law's.

    Until an action has passed in an episode, the backup law is not known to land it. So where nothing passes, an
    action that failed is executed, usually the teacher's, with the source `unprotected`. If the model is not exact, an
    earlier pass proves nothing, and that applies at every step.
    """

    def __init__(self, backup: BackupPolicy) -> None:
        self._backup = backup
        self._reasons = np.array([None, *backup.violation_names[1:], NOT_FINITE], dtype=object)

    def reset(self, contexts: Sequence[Any]) -> None:
        self._backup.reset(contexts)
        self._is_protected = np.zeros(len(contexts), dtype=bool)
        self._contexts = list(contexts)
        self._requested_contexts: dict[int, Any] = {}  # by episode, until the backup law can reach the new target

    def update_contexts(self, contexts: Sequence[Any]) -> None:
        self._requested_contexts = {
            env_index: context for env_index, context in enumerate(contexts) if context is not self._contexts[env_index]
        }

    def _adopt_requested_contexts(self, batch: ObservationBatch, proposed_actions: Ints) -> None:
        """A protected episode keeps its old target until a proposed action passes the check for the new one."""
        is_requested = np.isin(batch.env_indices, list(self._requested_contexts))
        indices = np.flatnonzero(is_requested & (proposed_actions != NO_ACTION))
        if not len(indices):
            return
        self._backup.update_contexts(list((dict(enumerate(self._contexts)) | self._requested_contexts).values()))
        has_passed = self._backup.check_recoverability(batch, indices, proposed_actions[indices]) == SAFE
        env_indices = batch.env_indices[indices]
        for env_index in env_indices[has_passed | ~self._is_protected[env_indices]].tolist():
            self._contexts[env_index] = self._requested_contexts.pop(env_index)
        self._backup.update_contexts(self._contexts)

    def get_teacher_actions(
        self, batch: ObservationBatch, teacher_output: PolicyOutput | None, is_vetoed: Bools
    ) -> Ints:
        """Return the teacher's actions, shape (batch_size,). Only those where `is_vetoed` is true are read."""
        return require_teacher_output(teacher_output).action

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        proposed_actions = policy_output.action
        if self._requested_contexts:
            self._adopt_requested_contexts(batch, proposed_actions)
        violation_codes = np.full(len(proposed_actions), len(self._reasons) - 1)
        valid_indices = np.flatnonzero(proposed_actions != NO_ACTION)
        violation_codes[valid_indices] = self._backup.check_recoverability(
            batch, valid_indices, proposed_actions[valid_indices]
        )
        actions = proposed_actions.copy()
        sources = np.full(len(actions), "pilot", dtype=object)
        has_passed = violation_codes == SAFE

        if not has_passed.all():
            is_protected = self._is_protected[batch.env_indices]
            teacher_actions = self.get_teacher_actions(batch, teacher_output, ~has_passed)
            backup_actions = self._backup.select_actions(batch).action
            # In a protected episode an earlier check already covers the backup law's action.
            for source, candidates, needs_check in (
                ("teacher", teacher_actions, True),
                ("backup", backup_actions, ~is_protected),
            ):
                indices = np.flatnonzero(~has_passed & needs_check & (candidates != proposed_actions))
                indices = indices[self._backup.check_recoverability(batch, indices, candidates[indices]) == SAFE]
                actions[indices] = candidates[indices]
                sources[indices] = source
                has_passed[indices] = True
            indices = np.flatnonzero(~has_passed & is_protected)
            actions[indices] = backup_actions[indices]
            sources[indices] = "backup"
            indices = np.flatnonzero(~has_passed & ~is_protected)
            actions[indices] = self._backup.select_unprotected_actions(
                batch, indices, proposed_actions[indices], teacher_actions[indices]
            )
            sources[indices] = "unprotected"
            self._backup.record_vetoes(batch.env_indices[actions != proposed_actions])

        self._is_protected[batch.env_indices] |= has_passed & self._backup.is_model_exact
        return ShieldOutput(actions, self._reasons[violation_codes], sources)

    def observe_transition(self, transition: Transition) -> None:
        self._backup.observe_transition(transition)


class WorstAcceptedPolicy(Policy):
    """An adversary: of the actions that the recover shield would accept, it selects the one with the highest cost."""

    def __init__(self, backup: BackupPolicy, teacher: Policy) -> None:
        self._backup = backup
        self._teacher = teacher

    def reset(self, contexts: Sequence[Any]) -> None:
        self._backup.reset(contexts)
        self._teacher.reset(contexts)

    def update_contexts(self, contexts: Sequence[Any]) -> None:
        self._backup.update_contexts(contexts)
        self._teacher.update_contexts(contexts)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        costs = self._teacher.select_actions(batch).costs
        assert costs is not None
        ranked_actions = np.argsort(-costs, axis=1, kind="stable")
        actions = ranked_actions[:, 0].copy()
        remaining_indices = np.arange(len(actions))
        for candidates in ranked_actions.T:
            codes = self._backup.check_recoverability(batch, remaining_indices, candidates[remaining_indices])
            accepted_indices = remaining_indices[codes == SAFE]
            actions[accepted_indices] = candidates[accepted_indices]
            remaining_indices = remaining_indices[codes != SAFE]
        return PolicyOutput(actions)

    def observe_transition(self, transition: Transition) -> None:
        self._backup.observe_transition(transition)
        self._teacher.observe_transition(transition)
