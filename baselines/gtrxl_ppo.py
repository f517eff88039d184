"""PPO for the transformer. Stable-Baselines3 collects steps and computes advantages, and the update uses sequences."""

from collections.abc import Callable
from typing import Any, NamedTuple, override

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor
from torch.nn import functional

from lunar_pilot.baselines.checkpoint import NetworkConfig
from lunar_pilot.baselines.gtrxl import Gtrxl, decode_values, encode_two_hot
from lunar_pilot.baselines.ppo_objective import compute_clipped_objective

SEQUENCE_LENGTH = 32  # steps


class SequenceBatch(NamedTuple):
    """Every field but `tokens` has shape (sequence_count, SEQUENCE_LENGTH)."""

    tokens: Tensor  # (sequence_count, window - 1 + SEQUENCE_LENGTH, token_size)
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


class GtrxlActorCriticPolicy(BasePolicy):
    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        learning_rate_schedule: Callable[[float], float],
        config: NetworkConfig,
        use_sde: bool,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.network = Gtrxl(config)
        self.optimizer = torch.optim.Adam(self.parameters(), learning_rate_schedule(1), eps=1e-5, fused=True)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sample one action per window. Return the actions, the values, and the actions' log probabilities."""
        actor_logits, critic_logits, _ = self.network(windows)
        log_probs = actor_logits[:, 0].log_softmax(dim=1)
        actions = torch.multinomial(log_probs.exp(), 1)
        return actions[:, 0], decode_values(critic_logits), log_probs.gather(1, actions)[:, 0]

    def predict_values(self, windows: Tensor) -> Tensor:
        return decode_values(self.network(windows)[1])

    @override
    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        if deterministic:
            return self.network.compute_outputs(observation)["logits"].argmax(dim=1)
        return self.forward(observation)[0]


class TokenBuffer(RolloutBuffer):
    """Stores each token once, and not once per window that contains it."""

    def __init__(self, buffer_size: int, observation_space: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(buffer_size, spaces.Box(-np.inf, np.inf, observation_space.shape[1:]), *args, **kwargs)

    @override
    def add(self, obs: NDArray[Any], *args: Any) -> None:
        if self.pos == 0:
            self._prefix_tokens = obs[:, :-1].copy()
        super().add(obs[:, -1], *args)

    def build_sequences(self) -> SequenceBatch:
        """Split the rollout into sequences. Each begins with the earlier tokens that its first window needs."""
        tokens = np.concatenate([self._prefix_tokens, self.observations.swapaxes(0, 1)], axis=1)
        token_count = self._prefix_tokens.shape[1] + SEQUENCE_LENGTH
        sequences = self.to_torch(tokens, copy=False).unfold(1, token_count, SEQUENCE_LENGTH).mT.flatten(0, 1)
        columns = (self.actions[..., 0], self.log_probs, self.advantages, self.returns)
        return SequenceBatch(sequences, *(self.to_torch(column.T.reshape(-1, SEQUENCE_LENGTH)) for column in columns))


class GtrxlPpo(PPO):
    policy: Any
    rollout_buffer: TokenBuffer

    def __init__(self, env: Any, config: NetworkConfig, **settings: Any) -> None:
        policy_class: Any = GtrxlActorCriticPolicy
        super().__init__(
            policy_class, env, policy_kwargs={"config": config}, rollout_buffer_class=TokenBuffer, **settings
        )

    def _compute_loss(self, batch: SequenceBatch) -> Tensor:
        actor_logits, critic_logits, _ = self.policy.network(batch.tokens)
        log_probs = actor_logits.log_softmax(dim=-1)
        clip_range = self.clip_range(self._current_progress_remaining)  # type: ignore[operator]
        log_ratios = log_probs.gather(-1, batch.actions.long()[..., None])[..., 0] - batch.log_probs
        objective = compute_clipped_objective(log_ratios, batch.advantages, clip_range)
        entropy = -(log_probs.exp() * log_probs).sum(dim=-1).mean()
        value_loss = functional.cross_entropy(critic_logits.flatten(0, 1), encode_two_hot(batch.returns.flatten()))
        return self.vf_coef * value_loss - objective - self.ent_coef * entropy  # type: ignore[no-any-return]

    @override
    def train(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        sequences = self.rollout_buffer.build_sequences()
        for _ in range(self.n_epochs):
            for indices in torch.randperm(len(sequences.tokens)).split(self.batch_size // SEQUENCE_LENGTH):
                self.policy.optimizer.zero_grad()
                self._compute_loss(SequenceBatch(*(column[indices] for column in sequences))).backward()
                torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm, foreach=True)
                self.policy.optimizer.step()
