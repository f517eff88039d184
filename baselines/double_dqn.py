"""Stable-Baselines3's DQN, with the extensions that it needs to learn a fast landing in 300,000 steps."""

import copy
from typing import Any, override

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.utils import polyak_update
from torch import Tensor
from torch.nn import functional

MAX_REPEAT_STEPS = 64
REPEAT_PHASE_FRACTION = 0.5  # of the run, over which the probability of a repeated action decays to 0
WEIGHT_AVERAGING_RATE = 0.002  # per call of `train`


class DoubleDqn(DQN):
    """Double Q-learning (van Hasselt et al., 2016), because overestimated values reward hovering.

    One step's action changes the return by about 0.1%, which is less than the network's error. Advantage learning
    (Bellemare et al., 2016) widens those differences, and the result is `averaged_network`, a moving average.

    Exploration repeats random actions (Dabney et al., 2021), because the landing reward comes only after half a second
    without thrust, which independent random steps do not produce.

    Args:
        advantage_coefficient: The multiple of an action's value gap that is subtracted from its target.
        repeat_probability: The initial probability per step of starting to repeat a random action.
        **settings: Passed to `DQN`.
    """

    def __init__(
        self, policy: str, env: Any, advantage_coefficient: float, repeat_probability: float, **settings: Any
    ) -> None:
        super().__init__(policy, env, **settings)
        self.averaged_network = copy.deepcopy(self.q_net.q_net)
        self._advantage_coefficient = advantage_coefficient
        self._repeat_probability = repeat_probability
        self._repeated_actions = np.zeros(self.n_envs, dtype=np.int64)
        self._remaining_repeats = np.zeros(self.n_envs, dtype=np.int64)
        mirror = env.get_attr("mirror")[0]
        self._mirror = mirror and [torch.tensor(values, device=self.device) for values in mirror]

    @override
    def _sample_action(self, *args: Any, **kwargs: Any) -> Any:
        decay = 1 - (1 - self._current_progress_remaining) / REPEAT_PHASE_FRACTION
        is_drawn = np.random.random(self.n_envs) < self._repeat_probability * decay
        env_indices = np.flatnonzero((self._remaining_repeats <= 0) & is_drawn)
        self._remaining_repeats[env_indices] = MAX_REPEAT_STEPS ** np.random.random(len(env_indices))
        self._repeated_actions[env_indices] = [self.action_space.sample() for _ in env_indices]
        greedy_actions = super()._sample_action(*args, **kwargs)[0]
        actions = np.where(self._remaining_repeats > 0, self._repeated_actions, greedy_actions)
        self._remaining_repeats -= 1
        return actions, actions

    def _sample_transitions(self, sample_count: int) -> Any:
        """Sample the replay buffer. On a symmetric task, every second transition is mirrored."""
        assert self.replay_buffer
        batch: Any = self.replay_buffer.sample(sample_count, self.get_vec_normalize_env())
        if self._mirror:
            mirror_matrix, mirrored_actions = self._mirror
            batch.observations[::2] = batch.observations[::2] @ mirror_matrix
            batch.next_observations[::2] = batch.next_observations[::2] @ mirror_matrix
            batch.actions[::2] = mirrored_actions[batch.actions[::2]]
        return batch

    @torch.no_grad()
    def _compute_targets(self, batch: Any) -> Tensor:
        values, next_values = self.q_net_target.q_net(torch.cat([batch.observations, batch.next_observations])).chunk(2)
        next_actions = self.q_net.q_net(batch.next_observations).argmax(dim=1, keepdim=True)
        value_gaps = values.amax(dim=1, keepdim=True) - values.gather(1, batch.actions)
        discounts = self.gamma if batch.discounts is None else batch.discounts
        # `dones` is 0 for a truncated episode, so its next state's value is included.
        returns: Tensor = batch.rewards + (1 - batch.dones) * discounts * next_values.gather(1, next_actions)
        return returns - self._advantage_coefficient * value_gaps  # type: ignore[no-any-return]

    @override
    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        network = self.q_net.q_net
        batch = self._sample_transitions(gradient_steps * batch_size)
        columns = (batch.observations, batch.actions, self._compute_targets(batch))
        for observations, actions, targets in zip(*(column.split(batch_size) for column in columns), strict=True):
            self.policy.optimizer.zero_grad()
            functional.smooth_l1_loss(network(observations).gather(1, actions), targets).backward()
            self.policy.optimizer.step()
        polyak_update(network.parameters(), self.averaged_network.parameters(), WEIGHT_AVERAGING_RATE)
