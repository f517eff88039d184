"""The base class of the Gymnasium environments on which RL policies train."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

type Features = NDArray[np.float32]
# `reset` without a seed draws one from this range, which excludes all evaluation seeds.
TRAINING_SEED_RANGE = (1_000_000, 2**53)


class RandomizedEnv(gymnasium.Env[Features, Any], ABC):
    """Samples each episode's configuration from its seed. The last step's `info["landed"]` is the task's success.

    Args:
        distributions: Each episode samples from one of these, chosen uniformly.
        feature_count: The size of an observation.
        action_space: A Gymnasium space, or the number of discrete actions.
    """

    # For a left-right symmetric task: the matrix that mirrors an observation, and each action's mirror image.
    mirror: tuple[Features, tuple[int, ...]] | None = None

    def __init__(
        self, distributions: Sequence[Any], feature_count: int, action_space: gymnasium.Space[Any] | int
    ) -> None:
        self._distributions = distributions
        max_value = float(np.finfo(np.float32).max)
        self.observation_space = gymnasium.spaces.Box(-max_value, max_value, (feature_count,))
        self.action_space = gymnasium.spaces.Discrete(action_space) if isinstance(action_space, int) else action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Features, dict[str, Any]]:
        super().reset(seed=seed)
        distribution = self._distributions[int(self.np_random.integers(len(self._distributions)))]
        target = distribution.pads[self.np_random.integers(len(distribution.pads))]
        if seed is None:
            seed = int(self.np_random.integers(*TRAINING_SEED_RANGE))
        return self.start_episode(distribution.sample_config(seed, target, "")), {}

    @abstractmethod
    def start_episode(self, config: Any, /) -> Features:
        """Start the episode that `config` defines, and return its first observation, shape (feature_count,)."""
