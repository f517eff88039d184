"""The shields that need no model, only the teacher's output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lunar_pilot.core.actions import ActionCodec, are_all_valid, is_valid, select_where
from lunar_pilot.core.episode import EpisodeRngs
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Shield
from lunar_pilot.core.records import (
    Bools,
    Floats,
    ObservationBatch,
    PolicyOutput,
    ShieldOutput,
    Transition,
    compute_regret,
)
from lunar_pilot.teachers.simple import RepeatPolicy

NOT_FINITE = "not_finite"
COST_TOLERANCE = 1e-9  # costs this close differ only by rounding


def require_teacher_output(teacher_output: PolicyOutput | None) -> PolicyOutput:
    if teacher_output is None:
        raise InputError("a shield needs the teacher: use --shield off to run without one")
    return teacher_output


def _accept_all(policy_output: PolicyOutput) -> ShieldOutput:
    reasons = np.empty(len(policy_output.action), dtype=object)
    sources = reasons.copy()
    sources.fill("pilot")
    return ShieldOutput(policy_output.action, reasons, sources)


def substitute_teacher_actions(
    policy_output: PolicyOutput, teacher_output: PolicyOutput, is_vetoed: Bools, reason: str
) -> ShieldOutput:
    """Execute the teacher's action in place of vetoed and invalid ones, wherever the teacher has an action.

    Args:
        policy_output: The proposed actions.
        teacher_output: Their replacements.
        is_vetoed: Shape (batch_size,).
        reason: The code to record for a veto.
    """
    is_invalid = ~is_valid(policy_output.action)
    is_replaced = (is_vetoed | is_invalid) & is_valid(teacher_output.action)
    accepted = _accept_all(policy_output)
    accepted.reason[is_replaced] = reason
    accepted.reason[is_invalid] = NOT_FINITE
    accepted.source[is_replaced] = "teacher"
    actions = select_where(is_replaced, teacher_output.action, policy_output.action)
    return ShieldOutput(actions, accepted.reason, accepted.source)


class NoShield(Shield):
    """Accepts every action. An invalid one is an error, unless `allow_invalid` leaves it to `HoldLastAction`."""

    requires_teacher = False

    def __init__(self, *, allow_invalid: bool = False) -> None:
        self._allow_invalid = allow_invalid

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        if not (self._allow_invalid or are_all_valid(policy_output.action)):
            raise InputError(
                "the policy's probabilities aren't finite, and with the shield off no action can replace its own:"
                " its weights are damaged, so train it again"
            )
        return _accept_all(policy_output)


class DisagreeShield(Shield):
    """Vetoes every proposed action that differs from the teacher's."""

    def __init__(self, codec: ActionCodec) -> None:
        self._codec = codec

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        teacher_output = require_teacher_output(teacher_output)
        is_vetoed = self._codec.actions_differ(policy_output.action, teacher_output.action)
        return substitute_teacher_actions(policy_output, teacher_output, is_vetoed, "disagrees")


class CostShield(Shield):
    """Vetoes an action whose best plan costs over `margin` more than the teacher's. It guarantees nothing."""

    def __init__(self, margin: float) -> None:
        self._margin = margin

    def exceeds_margin(self, regrets: Floats) -> Bools:
        """Return whether an action with each of `regrets` would be vetoed."""
        return regrets > self._margin + COST_TOLERANCE

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        teacher_output = require_teacher_output(teacher_output)
        if teacher_output.costs is None:
            raise InputError("the cost shield needs a teacher that gives a cost for each action, such as mpc")
        regrets = compute_regret(teacher_output.costs, teacher_output.action)
        is_vetoed = self.exceeds_margin(regrets[np.arange(len(regrets)), policy_output.action])
        return substitute_teacher_actions(policy_output, teacher_output, is_vetoed, "costs_more")


class TeacherMix(Shield):
    """Classic DAgger: the teacher acts at a random `teacher_fraction` of the steps."""

    def __init__(self, teacher_fraction: float) -> None:
        self._teacher_fraction = teacher_fraction

    def reset(self, contexts: Sequence[Any]) -> None:
        self._rngs = EpisodeRngs("mix", contexts)

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        is_vetoed = self._rngs.sample_uniform(batch.env_indices) < self._teacher_fraction
        return substitute_teacher_actions(policy_output, require_teacher_output(teacher_output), is_vetoed, "mixed")


class HoldLastAction(Shield):
    """Wraps a shield. Where that leaves no action, because a solver failed, the last executed one is repeated."""

    def __init__(self, shield: Shield, codec: ActionCodec) -> None:
        self._shield = shield
        self._fallback = RepeatPolicy(codec.noop_action)
        self.requires_teacher = shield.requires_teacher

    def reset(self, contexts: Sequence[Any]) -> None:
        self._shield.reset(contexts)
        self._fallback.reset(contexts)

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        output = self._shield.filter_actions(batch, policy_output, teacher_output)
        has_action = is_valid(output.action)
        if has_action.all():
            return output
        output.reason[~has_action] = "no_answer"
        output.source[~has_action] = "held"
        actions = select_where(has_action, output.action, self._fallback.select_actions(batch).action)
        return ShieldOutput(actions, output.reason, output.source)

    def observe_transition(self, transition: Transition) -> None:
        self._shield.observe_transition(transition)
        self._fallback.observe_transition(transition)
