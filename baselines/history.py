"""The window of recent steps that a transformer policy reads, in training and in evaluation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.baselines.checkpoint import NetworkConfig
from lunar_pilot.core.records import Ints

type EnvSelection = int | slice | Ints
REWARD_COLUMN = -2
STEP_INDEX_COLUMN = -1


def get_token_size(config: NetworkConfig) -> int:
    """A token is the features, the previous action as a one-hot, the previous reward's symlog, and the step index."""
    return config.features + config.actions + 2


class HistoryBuffer:
    """Holds `tokens`, shape (episode_count, window, token_size). Step indices keep attention within one episode."""

    def __init__(self, episode_count: int, config: NetworkConfig) -> None:
        self._feature_count = config.features
        self.tokens = np.zeros((episode_count, config.window, get_token_size(config)), dtype=np.float32)

    def reset_episodes(self, env_indices: EnvSelection) -> None:
        self.tokens[env_indices] = 0

    def append_tokens(self, env_indices: slice | Ints, actions: NDArray[Any], rewards: NDArray[Any]) -> None:
        """Start the next step's tokens from `actions` and `rewards`, shape (batch_size,). The features stay 0."""
        new_tokens = np.zeros((len(actions), self.tokens.shape[2]), dtype=np.float32)
        new_tokens[np.arange(len(actions)), self._feature_count + actions] = 1
        new_tokens[:, REWARD_COLUMN] = np.sign(rewards) * np.log1p(np.abs(rewards))
        new_tokens[:, STEP_INDEX_COLUMN] = self.tokens[env_indices, -1, STEP_INDEX_COLUMN] + 1
        self.tokens[env_indices] = np.concatenate([self.tokens[env_indices, 1:], new_tokens[:, None]], axis=1)

    def set_observations(self, env_indices: EnvSelection, features: NDArray[Any]) -> None:
        """Write `features`, shape (batch_size, feature_count), to the newest tokens."""
        self.tokens[env_indices, -1, : self._feature_count] = features
