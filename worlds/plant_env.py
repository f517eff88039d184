"""A user's plant as an RL environment: flat observations and codec actions, with its faults, noise and delay."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
from gymnasium import spaces

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, MultiDiscreteCodec
from lunar_pilot.core.records import Floats
from lunar_pilot.worlds.episodes import Features, RandomizedEnv
from lunar_pilot.worlds.plant import PlantEnvConfig, PlantSimulator
from lunar_pilot.worlds.plant_distribution import PlantEpisodeConfig

_SINGLE_INDEX = np.zeros(1, dtype=np.int64)


def convert_observations(observations: Floats, contexts: object = None) -> Features:
    """Convert the simulator's observations, shape (batch_size, field_count), to an RL policy's inputs."""
    return observations.astype(np.float32)


def _build_action_space(codec: ActionCodec) -> spaces.Space[Any]:
    if isinstance(codec, ContinuousCodec):
        return spaces.Box(codec.low, codec.high, dtype=np.float64)
    if isinstance(codec, MultiDiscreteCodec):
        return spaces.MultiDiscrete(list(codec.option_counts))
    return spaces.Discrete(len(codec.names))


class PlantRlEnv(RandomizedEnv):
    """Runs the same episodes as `PlantSimulator`, one at a time. The reward is the user's environment's own."""

    def __init__(self, env_config: PlantEnvConfig, codec: ActionCodec, distributions: Sequence[Any]) -> None:
        super().__init__(distributions, len(env_config.layout.units), _build_action_space(codec))
        self._simulator = PlantSimulator(env_config)

    @override
    def start_episode(self, config: PlantEpisodeConfig) -> Features:
        self.close()
        return convert_observations(self._simulator.reset([config]))[0]  # type: ignore[no-any-return]

    @override
    def step(self, action: Any) -> tuple[Features, float, bool, bool, dict[str, Any]]:
        transition = self._simulator.step(_SINGLE_INDEX, np.array([action]))
        assert transition.reward is not None
        (episode,) = self._simulator.episodes
        info = {"landed": self._simulator.get_episode_results()[0]["on_target"]} if episode.done else {}
        observation = convert_observations(transition.observation)[0]
        return observation, transition.reward.item(), episode.terminated, episode.truncated, info

    @override
    def close(self) -> None:
        """Release an unfinished episode, so that its fault does not stay in an environment that others share."""
        while self._simulator.episodes:
            episode = self._simulator.episodes.pop()
            if not episode.done:
                episode.close()
