"""The one rollout loop, for generation, evaluation, DAgger and the lab."""

from collections.abc import Iterator, Sequence

import numpy as np

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.interfaces import VectorSimulator
from lunar_pilot.core.records import ObservationBatch, StepRecord


def run_episodes(
    simulator: VectorSimulator, configs: Sequence[EpisodeConfig], controller: Controller
) -> Iterator[StepRecord]:
    """Step a batch of episodes together until all have ended.

    Args:
        simulator: Holds the episodes' results afterwards.
        configs: One per episode. The controller gets only their public contexts.
        controller: Chooses the actions.
    Yields:
        One record per step, for the episodes that were still active.
    """
    controller.reset_episodes([config.create_context() for config in configs])
    render_frames = getattr(simulator, "render_frames", None)
    env_indices = np.arange(len(configs))
    observations = simulator.reset(configs)
    step_index = 0

    while len(env_indices):
        output = controller.select_actions(ObservationBatch(env_indices, observations, render_frames=render_frames))
        transition = simulator.step(env_indices, output.shield_output.action)
        controller.observe_transition(transition)
        yield StepRecord(**vars(output), step=step_index, transition=transition)
        is_active = ~transition.done
        env_indices = env_indices[is_active]
        observations = transition.observation[is_active]
        step_index += 1
