"""LunarLander-v3 with this project's initial states and faults, as a Gymnasium environment with Gymnasium's reward."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.worlds.episodes import Features, RandomizedEnv
from lunar_pilot.worlds.gym.conditions import ACTION_NAMES, FRAME_SIZE, GymEpisodeConfig, GymEpisodeDistribution
from lunar_pilot.worlds.gym.world import LunarLanderEpisode

FEATURE_SCALE = np.array([4, 2, 2, 2, 4, 2, 1, 1], dtype=np.float32)  # gives each feature a deviation near 1
# Mirroring negates x, vx, tilt and spin, and swaps the two legs and the two side engines.
_MIRROR_MATRIX = np.diag(np.array([-1, 1, -1, 1, -1, -1, 1, 1], dtype=np.float32))[[0, 1, 2, 3, 4, 5, 7, 6]]
_MIRRORED_ACTIONS = (0, 3, 2, 1)


def preprocess_observations(observations: NDArray[Any], contexts: object = None) -> Features:
    """Scale Gymnasium's observations, shape (..., 8), to an RL policy's inputs."""
    return observations.astype(np.float32, copy=False) * FEATURE_SCALE


class LanderEnv(RandomizedEnv):
    """With `pixels`, a flattened frame follows the eight features in each observation."""

    mirror = (_MIRROR_MATRIX, _MIRRORED_ACTIONS)

    def __init__(
        self, distributions: Sequence[GymEpisodeDistribution] = (GymEpisodeDistribution(),), pixels: bool = False
    ) -> None:
        super().__init__(distributions, len(FEATURE_SCALE) + FRAME_SIZE**2 * pixels, len(ACTION_NAMES))
        self._pixels = pixels

    def _get_observation(self) -> Features:
        features = preprocess_observations(self._episode.observation)
        return np.concatenate([features, self._episode.camera.render_frame()]) if self._pixels else features

    @override
    def start_episode(self, config: GymEpisodeConfig) -> Features:
        self._episode = LunarLanderEpisode(config)
        return self._get_observation()

    @override
    def step(self, action: int) -> tuple[Features, float, bool, bool, dict[str, Any]]:
        episode = self._episode
        reward = episode.step(action)
        info = {"landed": episode.get_result()["on_target"]} if episode.done else {}
        return self._get_observation(), reward, episode.terminated, episode.truncated, info
