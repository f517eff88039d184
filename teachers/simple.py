"""Policies that need no model: baselines for reports, and the exploration that widens a dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lunar_pilot.core.actions import ActionCodec, is_valid, select_where
from lunar_pilot.core.episode import EpisodeContext, EpisodeRngs
from lunar_pilot.core.interfaces import Policy, Shield
from lunar_pilot.core.records import Actions, ObservationBatch, PolicyOutput, ShieldOutput, Transition


def _repeat_action(action: Any, count: int) -> Actions:
    return np.full((count, *np.shape(action)), action)


class ConstantPolicy(Policy):
    def __init__(self, action: Any) -> None:
        self.action = action

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        return PolicyOutput(_repeat_action(self.action, len(batch.env_indices)))


class RandomPolicy(Policy):
    def __init__(self, codec: ActionCodec) -> None:
        self._codec = codec

    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        self._rngs = EpisodeRngs("random", contexts)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        return PolicyOutput(self._codec.sample_actions(self._rngs, batch.env_indices))


class RepeatPolicy(Policy):
    """Proposes the last executed action. Under a shield it is rarely vetoed wherever the teacher is steady."""

    def __init__(self, first_action: Any) -> None:
        self._first_action = first_action

    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        self._last_actions = _repeat_action(self._first_action, len(contexts))

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        return PolicyOutput(self._last_actions[batch.env_indices])

    def observe_transition(self, transition: Transition) -> None:
        self._last_actions[transition.env_indices] = transition.action


class EpsilonExploration(Shield):
    """Takes the shield's role, and replaces a fraction `epsilon` of the actions with perturbed ones.

    The actions are the proposed ones, or the output of `shield` if that is given.
    """

    def __init__(self, codec: ActionCodec, epsilon: float, shield: Shield | None = None) -> None:
        self._codec = codec
        self._epsilon = epsilon
        self._shield = shield

    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        self._action_rngs = EpisodeRngs("random", contexts)
        self._mask_rngs = EpisodeRngs("jolts", contexts)
        if self._shield:
            self._shield.reset(contexts)

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        actions = policy_output.action
        sources = np.full(len(actions), "pilot", dtype=object)
        if self._shield:
            output = self._shield.filter_actions(batch, policy_output, teacher_output)
            actions = output.action
            sources = output.source
        is_replaced = (self._mask_rngs.sample_uniform(batch.env_indices) < self._epsilon) & is_valid(actions)
        perturbed = self._codec.perturb_actions(actions, self._action_rngs, batch.env_indices)
        sources[is_replaced] = "random"
        return ShieldOutput(select_where(is_replaced, perturbed, actions), np.full(len(actions), None), sources)

    def observe_transition(self, transition: Transition) -> None:
        if self._shield:
            self._shield.observe_transition(transition)
