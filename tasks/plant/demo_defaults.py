"""The sizes of `demo`'s stages on a user's plant."""

import math
from typing import Any

SETPOINT_SIZE_FACTOR = 2  # of the episodes to collect, and of each DAgger round's training steps


def _count_episodes(state_count: int, episode_steps: int, min_count: int, max_count: int) -> int:
    return min(max(math.ceil(state_count / episode_steps), min_count), max_count)


def build_demo_defaults(episode_steps: int, *, is_discrete: bool, has_setpoints: bool) -> dict[str, dict[str, Any]]:
    """Size each stage by its number of states, within bounds that keep the starts and faults varied.

    Args:
        episode_steps: The typical length of the teacher's episodes.
        is_discrete: Whether actions are discrete. Only then does the report use the teacher's labels, to calibrate.
        has_setpoints: Whether episodes have different goals, which multiplies the states to learn.
    Returns:
        By stage, the options that `demo` changes.
    """
    scale = SETPOINT_SIZE_FACTOR if has_setpoints else 1
    return {
        "generate": {"flights": scale * _count_episodes(20_000, episode_steps, 20, 60)},
        "finetune": {"steps": 500},
        "dagger": {
            "rounds": 2,
            "mix": 0.25,
            "screen": _count_episodes(25_000, episode_steps, 0, 500),
            "steps": scale * 500,
            "flights": scale * _count_episodes(10_000, episode_steps, 20, 40),
            "validation_flights": _count_episodes(20_000, episode_steps, 30, 50),
        },
        "shield-eval": {"context": 0, "labels": is_discrete},
    }
