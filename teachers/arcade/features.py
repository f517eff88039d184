"""The features that the arcade task offers to prompts. None uses a plan or the simulator's hidden state."""

from collections.abc import Sequence

import numpy as np

from lunar_pilot.core.jit import compile_kernel
from lunar_pilot.core.records import FeatureMap, Floats, Ints, ObservationBatch
from lunar_pilot.teachers.arcade.cost import OBJECTIVES
from lunar_pilot.teachers.arcade.estimator import LAST_ACTION, THRUST, TURN_RATE, ArcadeStateEstimator
from lunar_pilot.teachers.arcade.guidance import PAD_CENTRE, compute_route_height, stack_targets
from lunar_pilot.teachers.mpc import EstimatorMixin
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.maps import stack_terrain_segments
from lunar_pilot.worlds.arcade.physics import RADIUS, VX, X
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeContext

CLEARANCE_HORIZON = 3.0  # s of horizontal motion that the feature `clearance` covers

FIELDS = {
    "x": "m from the map's left edge",
    "y": "m above the map's base",
    "altitude": "m from the hull's bottom down to the target pad's level",
    "offset": "m from the target pad's centre, positive to its right",
    "vx": "m/s, positive to the right",
    "vy": "m/s, positive upwards",
    "tilt": "degrees, positive to the right",
    "fuel": "units left, of 100",
    "engine": "% of rated thrust, as estimated on board",
    "steering": "% of the rated turn rate, as estimated on board",
    "pad_width": "m",
    "ridge_clearance": "m above the highest ground on the way to the pad, or to where the drift can be stopped",
    "clearance": f"m above the highest ground in the next {CLEARANCE_HORIZON:g} s of drift",
    "flown": "the last command executed",
    "delay": "steps from a command to its effect, as rated",
    "noise": "the sensors' rated noise, as a multiple of that in the scenario `noise`",
    "manner": "0 for the standard objective, 1 for quick and 2 for thrifty",
    "order": "the pad and the manner in plain language, in model-written wordings, or nothing",
}


@compile_kernel
def _compute_terrain_heights(observations: Floats, env_indices: Ints, targets: Floats, terrains: Floats) -> Floats:
    """Return the heights on the route and within CLEARANCE_HORIZON, shape (2, batch_size)."""
    heights = np.empty((2, len(env_indices)))
    for batch_index, env_index in enumerate(env_indices):
        x = observations[batch_index, X]
        vx = observations[batch_index, VX]
        segments = terrains[env_index]
        distance = CLEARANCE_HORIZON * vx
        heights[0, batch_index] = compute_route_height(segments, targets[env_index, PAD_CENTRE], x, vx)
        heights[1, batch_index] = physics.get_max_terrain_height(
            segments, x + min(0.0, distance), x + max(0.0, distance)
        )
    return heights


class ArcadeFeatureExtractor(EstimatorMixin):
    def __init__(self) -> None:
        super().__init__(ArcadeStateEstimator())

    def reset(self, contexts: Sequence[ArcadeEpisodeContext]) -> None:
        super().reset(contexts)
        self._targets = stack_targets(contexts)
        self._terrains = stack_terrain_segments([context.map for context in contexts])
        self._manners = np.array([OBJECTIVES.index(context.objective) for context in contexts])
        self._delays = np.array([context.delay for context in contexts])
        self._noise_scales = np.array([context.noise for context in contexts])
        self._instructions = np.array([text for context in contexts for text in context.instructions], dtype=object)
        self._instruction_counts = np.array([len(context.instructions) for context in contexts])
        self._instruction_offsets = self._instruction_counts.cumsum() - self._instruction_counts

    def extract_features(self, batch: ObservationBatch) -> FeatureMap:
        """Return each feature in FIELDS, with shape (batch_size,)."""
        env_indices = batch.env_indices
        estimates = self.estimator.estimate_state(batch)
        x, y, vx, vy, tilt, fuel, seconds = batch.observation.T
        pad_centre, pad_tolerance, pad_height = self._targets[env_indices].T
        route_height, local_height = _compute_terrain_heights(
            batch.observation, env_indices, self._targets, self._terrains
        )
        steps = np.rint(seconds / physics.STEP_SECONDS).astype(np.int64)
        instruction_indices = self._instruction_offsets[env_indices] + steps % self._instruction_counts[env_indices]
        return {
            "x": x,
            "y": y,
            "altitude": y - RADIUS - pad_height,
            "offset": x - pad_centre,
            "vx": vx,
            "vy": vy,
            "tilt": tilt,
            "fuel": fuel,
            "engine": 100 * estimates[:, THRUST] / physics.RATED_THRUST,
            "steering": 100 * estimates[:, TURN_RATE] / physics.RATED_TURN_RATE,
            "pad_width": 2 * (pad_tolerance + RADIUS),
            "ridge_clearance": y - RADIUS - route_height,
            "clearance": y - RADIUS - local_height,
            "flown": estimates[:, LAST_ACTION].astype(np.int64),
            "delay": self._delays[env_indices],
            "noise": self._noise_scales[env_indices],
            "manner": self._manners[env_indices],
            "order": self._instructions[instruction_indices],
        }
