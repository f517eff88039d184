"""Adaptive beam-search MPC for LunarLander-v3."""

from collections.abc import Sequence
from typing import override

import numpy as np

from lunar_pilot.core.episode import EpisodeContext
from lunar_pilot.core.jit import run_in_threads
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.teachers.gym import planner
from lunar_pilot.teachers.gym.estimator import GymStateEstimator
from lunar_pilot.teachers.gym.guidance import CONSERVATIVE_GUIDANCE, PUBLISHED_GUIDANCE
from lunar_pilot.teachers.gym.recovery import NO_OVERRIDE, RecoveryPlanner, select_published_overrides
from lunar_pilot.teachers.mpc import BeamMpc, MpcConfig

# The first entry is the task's default teacher.
MPC_CONFIGS = {
    "mpc": MpcConfig(horizon=16, beam=4),
    "mpc-published": MpcConfig(conservative=False, horizon=16, beam=32),
    "mpc-fixed": MpcConfig(conservative=False, adaptive=False, horizon=16, beam=32),
}
OVERRIDDEN_ACTION_COST = 10.0  # of every action except the override, during a recovery or on the ground


class GymMpc(BeamMpc):
    """Beam search, overridden on the ground and, in the conservative configuration, by recovery plans."""

    def __init__(self, config: MpcConfig, *, returns_action_costs: bool = True) -> None:
        estimator = GymStateEstimator(published=not config.conservative, adaptive=config.adaptive)
        super().__init__(config, estimator, returns_action_costs)
        self._guidance = CONSERVATIVE_GUIDANCE if config.conservative else PUBLISHED_GUIDANCE
        self._weights = planner.CONSERVATIVE_WEIGHTS if config.conservative else planner.PUBLISHED_WEIGHTS

    @override
    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        super().reset(contexts)
        self._recovery_planner = RecoveryPlanner(len(contexts))

    @override
    def search_plans(self, state_estimates: Floats, env_indices: Ints, each_action: bool, paths: Floats) -> Floats:
        costs = np.full((len(env_indices), planner.ACTION_COUNT), np.inf)
        search_options = (self._guidance, self._weights, self.config.horizon, self.config.beam, each_action)

        def search_slice(part: slice) -> None:
            planner.search_plans(state_estimates[part], *search_options, costs[part], paths[part])

        run_in_threads(search_slice, len(env_indices))
        return costs

    @override
    def compute_action_costs(self, state_estimates: Floats, env_indices: Ints, *, each_action: bool) -> Floats:
        costs = super().compute_action_costs(state_estimates, env_indices, each_action=each_action)
        if self.config.conservative:
            overrides = self._recovery_planner.select_override_actions(state_estimates, env_indices)
        else:
            overrides = select_published_overrides(state_estimates)
        if overrides.max() == NO_OVERRIDE:
            return costs
        override_costs = OVERRIDDEN_ACTION_COST * (np.arange(planner.ACTION_COUNT) != overrides[:, None])
        return np.where(overrides[:, None] == NO_OVERRIDE, costs, override_costs)
