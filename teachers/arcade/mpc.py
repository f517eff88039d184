"""Adaptive beam-search MPC for the arcade lander."""

import copy
from collections.abc import Sequence

import numpy as np

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.jit import run_in_threads
from lunar_pilot.core.records import Floats, Ints, ObservationBatch
from lunar_pilot.teachers.arcade import planner
from lunar_pilot.teachers.arcade.cost import OBJECTIVES
from lunar_pilot.teachers.arcade.estimator import ArcadeStateEstimator
from lunar_pilot.teachers.arcade.guidance import stack_targets
from lunar_pilot.teachers.mpc import BeamMpc, MpcConfig
from lunar_pilot.worlds.arcade.maps import Pad, stack_terrain_segments
from lunar_pilot.worlds.arcade.physics import ACTION_COUNT, RADIUS
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeContext

# The first entry is the default teacher.
MPC_CONFIGS = {
    "mpc": MpcConfig(),
    "mpc-published": MpcConfig(conservative=False, beam=32),
    "mpc-fixed": MpcConfig(conservative=False, adaptive=False, beam=32),
    "mpc-switching": MpcConfig(conservative=False, beam=32, switching=8.0),
}


class ArcadeMpc(BeamMpc):
    def __init__(self, config: MpcConfig, *, returns_action_costs: bool = True) -> None:
        estimator = ArcadeStateEstimator(published=not config.conservative, adaptive=config.adaptive)
        super().__init__(config, estimator, returns_action_costs)

    def reset(self, contexts: Sequence[ArcadeEpisodeContext]) -> None:
        super().reset(contexts)
        self._targets = stack_targets(contexts)
        self._terrains = stack_terrain_segments([context.map for context in contexts])
        self._objective_indices = np.array([OBJECTIVES.index(context.objective) for context in contexts])

    def search_plans(self, estimates: Floats, env_indices: Ints, each_action: bool, trajectories: Floats) -> Floats:
        costs = np.full((len(env_indices), ACTION_COUNT), np.inf)

        def search_slice(rows: slice) -> None:
            planner.search_plans(
                estimates[rows],
                env_indices[rows],
                self._targets,
                self._terrains,
                self._objective_indices,
                self.config.conservative,
                float(self.config.switching),
                self.config.horizon,
                self.config.beam,
                each_action,
                costs[rows],
                trajectories[rows],
            )

        run_in_threads(search_slice, len(env_indices))
        return costs

    def predict_trajectories(self, batch: ObservationBatch) -> Floats:
        """Return the best plans' positions of the hull's bottom, shape (batch_size, horizon, 2)."""
        return super().predict_trajectories(batch) - (0, RADIUS)


def _sample_pad(context: ArcadeEpisodeContext) -> Pad:
    return context.map.pads[make_rng("wander", context.policy_seed).integers(len(context.map.pads))]


class RandomTargetMpc(ArcadeMpc):
    """Lands on a random pad, whatever the target.

    In the teacher's own episodes the motion reveals the target, so a student would learn to ignore its instruction.
    """

    def reset(self, contexts: Sequence[ArcadeEpisodeContext]) -> None:
        super().reset([copy.replace(context, target=_sample_pad(context)) for context in contexts])
