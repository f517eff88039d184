"""Whole episodes of a sampling actor, as the flat arrays that PPO trains on. Workers run this without torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from lunar_pilot.core.actions import are_equal
from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.interfaces import VectorSimulator
from lunar_pilot.core.records import Bools, Floats, Ints
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.pipeline.rl.actor import Float32s, SamplingActor


@dataclass(frozen=True)
class Trajectories:
    """Steps are ordered by episode, and then by time."""

    inputs: Float32s  # the actor's, shape (step_count, input_count)
    hidden_states: Float32s  # for the critic alone: the step index, the true faults and the simulator's hidden state
    samples: Float32s  # as `SamplingActor.samples`
    rewards: Floats  # shape (step_count,)
    is_vetoed: Bools  # shape (step_count,)
    lengths: Ints  # shape (episode_count,)
    is_success: Bools  # shape (episode_count,)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def compute_returns(self) -> Floats:
        """Return the sum of each episode's rewards, shape (episode_count,)."""
        return np.add.reduceat(self.rewards, self.lengths.cumsum() - self.lengths)


def _compute_fault_states(config: EpisodeConfig, length: int, parts: Sequence[str], step_seconds: float) -> Floats:
    """Return the step index and each part's true loss of strength, shape (length, 1 + len(parts))."""
    steps = np.arange(length, dtype=float)
    return np.column_stack([steps, *(1 - config.compute_strengths(part, steps * step_seconds) for part in parts)])


def collect_trajectories(
    create_simulator: Callable[[], VectorSimulator],
    controller: Controller,
    fault_parts: Sequence[str],
    step_seconds: float,
    configs: Sequence[EpisodeConfig],
) -> Trajectories:
    """Run one batch of episodes.

    Args:
        create_simulator: Its transitions have rewards. It may have `get_hidden_states(env_indices)`.
        controller: Its policy is a `SamplingActor`. For PPO, its shield is part of the environment.
        fault_parts: The actuators whose true strength the critic reads.
        step_seconds: The duration of a step.
        configs: The episodes, which are stepped together.
    """
    actor = controller.policy
    assert isinstance(actor, SamplingActor)
    simulator = create_simulator()
    get_hidden_states = getattr(simulator, "get_hidden_states", lambda indices: np.empty((len(indices), 0)))
    rows = []
    for step in run_episodes(simulator, configs, controller):
        transition = step.transition
        is_vetoed = ~are_equal(step.policy_output.action, transition.action)
        next_states = get_hidden_states(transition.env_indices)
        rows.append((transition.env_indices, actor.inputs, next_states, actor.samples, transition.reward, is_vetoed))
    env_indices, *columns = map(np.concatenate, zip(*rows, strict=True))
    order = env_indices.argsort(kind="stable")
    inputs, next_states, samples, rewards, is_vetoed = (column[order] for column in columns)
    lengths = np.bincount(env_indices)

    fault_states = np.concatenate(
        [
            _compute_fault_states(config, length, fault_parts, step_seconds)
            for config, length in zip(configs, lengths.tolist(), strict=True)
        ]
    )
    # A baseline must not depend on the step's own action, so each step gets the state after the one before it.
    previous_indices = np.arange(len(rewards)) - (fault_states[:, 0] > 0)
    return Trajectories(
        inputs=inputs,
        hidden_states=np.hstack([fault_states, next_states[previous_indices]], dtype=np.float32),
        samples=samples,
        rewards=rewards,
        is_vetoed=is_vetoed,
        lengths=lengths,
        is_success=np.array([result["on_target"] for result in simulator.get_episode_results()]),
    )
