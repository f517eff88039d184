"""The recover shield of a user's plant, and a policy that attacks it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lunar_pilot.core.episode import EpisodeRngs
from lunar_pilot.core.interfaces import EpisodeComponent, Policy
from lunar_pilot.core.records import Actions, Floats, Ints, ObservationBatch, PolicyOutput, ShieldOutput, Transition
from lunar_pilot.shield.plant.design import ShieldDesign, ShieldDesigner
from lunar_pilot.shield.plant.filtering import OUTCOME_COUNT, create_filter_state, filter_proposals
from lunar_pilot.shield.plant.rollouts import evaluate_backup_law
from lunar_pilot.teachers.plant.model import to_action_rows

# By the codes that `filter_proposals` returns.
_REASONS = np.array([None, "leaves_safe_set", "no_recovery", "not_finite"] * 2, dtype=object)
_SOURCES = np.array(["pilot"] + ["backup"] * (OUTCOME_COUNT - 1) + ["unprotected"] * OUTCOME_COUNT, dtype=object)

ATTACK_SWITCH_PROBABILITY = 0.04  # per step
MAX_ATTACK_OFFSET = 3.0  # in error scales


class _DesignUser(EpisodeComponent):
    """Holds the plant's design and each episode's queue of executed actions."""

    def __init__(self, designer: ShieldDesigner) -> None:
        self.designer = designer
        self._spec = designer.model.spec
        designer.get_design()  # A refusal comes before any episode, and workers receive the finished design.

    def reset(self, contexts: Sequence[Any]) -> None:
        self.designer.model.recompile_if_stale()
        self._queues = np.empty((len(contexts), self._spec.delay_steps, self.designer.model.action_size))
        self._queues[:] = self._spec.noop_action

    def observe_transition(self, transition: Transition) -> None:
        if self._spec.delay_steps:
            env_indices = transition.env_indices
            self._queues[env_indices, 1:] = self._queues[env_indices, :-1]
            self._queues[env_indices, 0] = transition.action.reshape(len(env_indices), -1)

    def _convert_to_codec_actions(self, actions: Floats) -> Actions:
        if self._spec.is_continuous:
            return actions
        return (actions if self._spec.action_values is None else actions[:, 0]).astype(np.int64)


class PlantShield(_DesignUser):
    """Accepts an action only if the backup law then stays safe and reaches its terminal set in every scenario.

    A rejected action is replaced by a passing one near it, or else by the backup action, which the last check that
    passed has covered. Until some action has passed in an episode, its steps have the source "unprotected".
    """

    requires_teacher = False

    def reset(self, contexts: Sequence[Any]) -> None:
        super().reset(contexts)
        self._is_protected = np.zeros(len(contexts), dtype=bool)
        self._design: ShieldDesign | None = None

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        design = self.designer.get_design()
        if design is not self._design:
            self._filter_state = create_filter_state(
                design.loop, design.scenarios, design.horizon, self._queues, self._is_protected
            )
            self._design = design
        actions = to_action_rows(policy_output.action)
        codes = np.empty(len(actions), np.int64)
        filter_proposals(self._filter_state, batch.env_indices, batch.observation, actions, codes)
        self.designer.model.raise_pending_interrupt()
        return ShieldOutput(self._convert_to_codec_actions(actions), _REASONS.take(codes), _SOURCES.take(codes))


class PlantAdversary(_DesignUser, Policy):
    """The policy `worst`. It knows the backup law, and at random times switches between two attacks.

    One steers with that law towards a point outside the safe set, which also reaches the boundary of slow fields such
    as a position. The other proposes the action that is farthest from the backup's.
    """

    def reset(self, contexts: Sequence[Any]) -> None:
        super().reset(contexts)
        self._rngs = EpisodeRngs("adversary", contexts)
        self._offsets = np.zeros((len(contexts), len(self._spec.field_names)))
        self._opposes_backup = np.zeros(len(contexts), dtype=bool)
        self._steps_left = np.zeros(len(contexts))

    def _draw_attacks(self, env_indices: Ints) -> None:
        scales = self.designer.get_design().error_scales
        draws = self._rngs.sample_uniform(env_indices, (len(scales) + 3,))
        durations, modes, sparsities = draws[:, -3:].T
        directions = 2 * draws[:, :-3] - 1
        # Most offsets are in few fields, because a large one in a fast field hides all the others.
        directions *= np.abs(directions) >= (sparsities**0.3 * np.abs(directions * (scales > 0)).max(axis=1))[:, None]
        self._offsets[env_indices] = MAX_ATTACK_OFFSET * scales * directions
        self._opposes_backup[env_indices] = modes < 0.3
        self._steps_left[env_indices] = -np.log1p(-durations) / ATTACK_SWITCH_PROBABILITY

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        env_indices = batch.env_indices
        expired_indices = env_indices[self._steps_left[env_indices] <= 0]
        if len(expired_indices):
            self._draw_attacks(expired_indices)
        self._steps_left[env_indices] -= 1
        opposes_backup = self._opposes_backup[env_indices, None]
        loop = self.designer.get_design().loop
        shifted_states = batch.observation - self._offsets[env_indices] * ~opposes_backup
        actions, _ = evaluate_backup_law(loop, shifted_states, self._queues[env_indices])
        self.designer.model.raise_pending_interrupt()
        if self._spec.is_continuous:
            low, high = loop.input_bounds
            opposites = np.where(actions > (low + high) / 2, low, high)
        else:
            action_indices = np.ravel_multi_index(tuple(actions.T.astype(int)), loop.action_table[-1].astype(int) + 1)
            differences = loop.action_inputs[action_indices, None] - loop.action_inputs
            opposites = loop.action_table[np.linalg.norm(differences, axis=2).argmax(axis=1)]
        return PolicyOutput(self._convert_to_codec_actions(np.where(opposes_backup, opposites, actions)))
