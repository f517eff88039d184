"""The arcade lander as a Gymnasium environment: `gymnasium.make("lunar_pilot.worlds.arcade.env:Arcade-v0")`."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from lunar_pilot.core.records import Floats
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.distribution import ArcadeDistribution
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, ArcadeEpisodeContext, ArcadeSimulator
from lunar_pilot.worlds.episodes import Features, RandomizedEnv

# The scale of each feature: offset (m), altitude (m), vx (m/s), vy (m/s), tilt (degrees), fuel and pad width (m).
FEATURE_SCALES = np.array([20.0, 30.0, 3.0, 3.0, 12.0, 100.0, 100.0])
LANDING_REWARD = 100.0
FAILURE_REWARD = -100.0

# The weights of the shaping potential.
OFFSET_WEIGHT = 0.3  # per m
ALTITUDE_WEIGHT = 0.2  # per m
VELOCITY_WEIGHT = 6.0  # per m/s of error from the glide path
TILT_WEIGHT = 0.5  # per degree

# The glide path.
GLIDE_DECELERATION = 0.2  # m/s^2, within the capability of a x0.4 engine
GLIDE_TOUCHDOWN_RATE = 1.0  # m/s
GLIDE_MAX_VX = 8.0  # m/s
GLIDE_OFFSET_SCALE = 80.0  # m


def _compute_relative_states(observations: Floats, contexts: Sequence[ArcadeEpisodeContext]) -> Floats:
    """Make x and y relative to the target pad, and replace the time with the pad's width."""
    pads = np.array([(context.target.centre, context.target.height, context.target.left) for context in contexts])
    relative_states = observations.copy()
    relative_states[:, :2] -= pads[:, :2] + (0, physics.RADIUS)
    relative_states[:, physics.SECONDS] = 2 * (pads[:, 0] - pads[:, 2])
    return relative_states


def compute_features(observations: Floats, contexts: Sequence[ArcadeEpisodeContext]) -> Features:
    """Compute an RL policy's inputs. asinh gives the last metres as much resolution as the first hundreds.

    Args:
        observations: Shape (batch_size, 7).
        contexts: One per row of `observations`.
    Returns:
        Shape (batch_size, 7), in the order of FEATURE_SCALES.
    """
    features: Features = np.arcsinh(_compute_relative_states(observations, contexts) / FEATURE_SCALES, dtype=np.float32)
    return features


def compute_potential(offset: float, altitude: float, vx: float, vy: float, tilt: float) -> float:
    """Return the shaping potential of a state relative to the target pad. It is never positive."""
    descent_rate = GLIDE_TOUCHDOWN_RATE + math.sqrt(2 * GLIDE_DECELERATION * max(0.0, altitude - abs(offset)))
    velocity_error = math.hypot(vx + math.tanh(offset / GLIDE_OFFSET_SCALE) * GLIDE_MAX_VX, vy + descent_rate)
    position_cost = OFFSET_WEIGHT * abs(offset) + ALTITUDE_WEIGHT * abs(altitude)
    return -(position_cost + VELOCITY_WEIGHT * velocity_error + TILT_WEIGHT * abs(tilt))


class ArcadeEnv(RandomizedEnv):
    """The reward is the increase in `compute_potential`, minus the fuel burned.

    A landing on the target pad adds LANDING_REWARD, and any other termination adds FAILURE_REWARD.
    A timeout truncates the episode and adds neither.
    """

    def __init__(self, conditions: Sequence[ArcadeDistribution] = ()) -> None:
        super().__init__(conditions or [ArcadeDistribution()], len(FEATURE_SCALES), physics.ACTION_COUNT)
        self._simulator = ArcadeSimulator()
        self._env_indices = np.zeros(1, dtype=np.int64)

    def _process_observations(self, observations: Floats) -> Features:
        *kinematics, fuel, _ = _compute_relative_states(observations, self._contexts)[0].tolist()
        self._potential = compute_potential(*kinematics) + fuel
        features: Features = compute_features(observations, self._contexts)[0]
        return features

    def start_episode(self, config: ArcadeEpisodeConfig) -> Features:
        self._contexts = [config.create_context()]
        return self._process_observations(self._simulator.reset([config]))

    def step(self, action: int) -> tuple[Features, float, bool, bool, dict[str, Any]]:
        previous_potential = self._potential
        transition = self._simulator.step(self._env_indices, self._env_indices + action)
        features = self._process_observations(transition.observation)
        reward = self._potential - previous_potential
        if not transition.done[0]:
            return features, reward, False, False, {}
        (result,) = self._simulator.get_episode_results()
        truncated = result["outcome"] == "timeout"
        if not truncated:
            reward += LANDING_REWARD if result["on_target"] else FAILURE_REWARD
        return features, reward, not truncated, truncated, {"landed": result["on_target"]}


gymnasium.register("Arcade-v0", f"{__name__}:ArcadeEnv")
