"""Reward shaping, and the linear policy's evaluation. This module does not import torch, so workers start quickly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
from numpy.typing import NDArray

type EnvFactory = Callable[[], gymnasium.Env[Any, Any]]


@dataclass(frozen=True)
class RewardShaping:
    """Penalties that apply in training only. Reported returns never include them."""

    # LunarLander-v3 rewards a sleeping body anywhere. This is subtracted from that reward unless the landing counts.
    off_pad_penalty: float = 0.0
    step_penalty: float = 0.0  # for algorithms that would converge to a slow descent
    failure_penalty: float = 0.0  # without it, a crash would be the cheapest way to end step_penalty

    def compute_terminal_penalty(self, reward: float, terminated: bool, info: dict[str, Any]) -> float:
        """Return the penalty for an episode's last step. It is 0 for a success, and for a truncated episode."""
        if not terminated or info.get("landed", True):
            return 0.0
        return self.failure_penalty + self.off_pad_penalty * (reward > 0)


class EpisodeScore(NamedTuple):
    shaped_return: float
    episode_return: float
    step_count: int
    succeeded: bool


def evaluate_linear_policy(
    create_env: EnvFactory, shaping: RewardShaping, seeds: range, matrix: NDArray[Any]
) -> list[EpisodeScore]:
    """Run one episode per seed with the policy `argmax(observation @ matrix)`."""
    env = create_env()
    scores = []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        episode_return = 0.0
        step_count = 0
        while True:
            observation, reward, terminated, truncated, info = env.step(int((observation @ matrix).argmax()))
            episode_return += float(reward)
            step_count += 1
            if terminated or truncated:
                break
        penalty = shaping.compute_terminal_penalty(float(reward), terminated, info) + shaping.step_penalty * step_count
        scores.append(EpisodeScore(episode_return - penalty, episode_return, step_count, info.get("landed", False)))
    return scores
