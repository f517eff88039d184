"""PPO on whole episodes, with a critic that estimates the return and the probability of failure separately.

One value for both would have to resolve a step's reward beside a penalty that is a thousand times larger.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lunar_pilot.baselines.ppo_objective import compute_clipped_objective
from lunar_pilot.core.jit import compile_kernel
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.pipeline.rl.networks import TrainableActor, TrainableMlp, iter_minibatches, sample_layers
from lunar_pilot.pipeline.rl.trajectories import Trajectories

ADVANTAGE_TRACE_DECAY = 0.95
TARGET_TRACE_DECAY = 0.98  # higher than the advantages', so that an outcome reaches early states in few iterations
CLIP_RANGE = 0.2
ACTOR_EPOCHS = 3
ACTOR_BATCH_SIZE = 2048
CRITIC_EPOCHS = 1
CRITIC_BATCH_SIZE = 1024
CRITIC_WARMUP_EPOCHS = 6
CRITIC_HIDDEN_SIZES = (64, 64, 64)
CRITIC_LEARNING_RATE = 3e-3
MIN_MINIBATCH_COUNT = 4  # per epoch. An iteration of short episodes gets smaller batches.
FINAL_ACTOR_RATE_FRACTION = 0.05  # of the initial learning rate
FINAL_CRITIC_RATE_FRACTION = 0.2
INITIAL_FAILURE_LOGIT = -3.0
MIN_INPUT_STD = 0.2  # of a critic's input, which may be constant in the first episodes
INFERENCE_CHUNK_SIZE = 2048  # rows whose activations fit in the cache
NOISE_STD_RANGE = (0.08, 0.03)  # at the start and at the end, as fractions of an actuator's range
# At a constant temperature, the actor learns to get intermediate commands by mixing actions, and fails when greedy.
TEMPERATURE_RANGE = (1.0, 0.15)


@dataclass(frozen=True, kw_only=True)
class PpoConfig:
    """The penalties are in the reward's units. The learning rate and the entropy weight are the initial ones."""

    failure_penalty: float
    veto_penalty: float
    discount: float  # of the reward. A failure is never discounted, or postponing it would count as progress.
    learning_rate: float
    entropy_weight: float


def get_noise_scale(progress: float, is_continuous: bool) -> float:
    """Return a continuous action's standard deviation, or else the sampling temperature, at `progress` (0 to 1)."""
    initial, final = NOISE_STD_RANGE if is_continuous else TEMPERATURE_RANGE
    return float(initial * (final / initial) ** progress)


@compile_kernel
def compute_lambda_returns(
    rewards: Floats, values: Floats, lengths: Ints, discount: float, trace_decay: float
) -> Floats:
    """Compute each step's TD(lambda) return. Minus `values`, that is the generalized advantage estimate.

    Args:
        rewards: Of whole episodes end to end, shape (step_count,).
        values: The critic's before each step, shape (step_count,).
        lengths: The steps in each episode, shape (episode_count,).
        discount: Per step.
        trace_decay: Lambda. 1 gives the plain discounted return, and 0 the one-step return.
    Returns:
        Shape (step_count,).
    """
    returns = np.empty_like(rewards)
    end = 0
    for length in lengths:
        end += length
        continuation = 0.0
        for index in range(end - 1, end - length - 1, -1):
            returns[index] = rewards[index] + discount * continuation
            continuation = trace_decay * returns[index] + (1 - trace_decay) * values[index]
    return returns


def _get_batch_size(max_batch_size: int, row_count: int) -> int:
    return max(2, min(max_batch_size, row_count // MIN_MINIBATCH_COUNT))


class PpoLearner:
    """Holds the actor, the critic and their optimizers. It pickles completely.

    Args:
        actor: Is updated in place.
        config: The objective and the step sizes.
        trajectories: The first episodes, which set the scales of the critic's inputs and output.
        rng: Draws the critic's weights.
    """

    def __init__(
        self, actor: TrainableActor, config: PpoConfig, trajectories: Trajectories, rng: np.random.Generator
    ) -> None:
        self.actor = actor
        self.config = config
        states = np.hstack([trajectories.inputs, trajectories.hidden_states])
        self._state_mean = states.mean(axis=0)
        self._state_std = np.maximum(states.std(axis=0), MIN_INPUT_STD)
        rewards = self._get_penalized_rewards(trajectories)
        returns = compute_lambda_returns(rewards, rewards, trajectories.lengths, config.discount, 1.0)
        self._return_mean = float(returns.mean())
        self._return_std = float(returns.std()) or 1.0
        layers = sample_layers([states.shape[1], *CRITIC_HIDDEN_SIZES, 2], rng)
        layers[-1][1][1] = INITIAL_FAILURE_LOGIT
        self._critic = TrainableMlp(layers)

    def _get_penalized_rewards(self, trajectories: Trajectories) -> Floats:
        return trajectories.rewards - self.config.veto_penalty * trajectories.is_vetoed

    def _train_critic(
        self, trajectories: Trajectories, is_warmup: bool, progress: float, rng: np.random.Generator
    ) -> Tensor:
        """Update the critic, and return the advantages that it gave before, shape (step_count,)."""
        lengths = trajectories.lengths
        raw_states = np.hstack([trajectories.inputs, trajectories.hidden_states])
        states = torch.from_numpy((raw_states - self._state_mean) / self._state_std)
        with torch.no_grad():
            outputs = torch.cat(list(map(self._critic.compute_outputs, states.split(INFERENCE_CHUNK_SIZE))), dim=1)
        values = outputs[0].double().numpy() * self._return_std + self._return_mean
        risks = outputs[1].sigmoid().double().numpy()
        rewards = self._get_penalized_rewards(trajectories)
        failures = np.zeros(len(rewards))
        failures[lengths.cumsum() - 1] = ~trajectories.is_success

        def compute_returns(trace_decay: float) -> tuple[Floats, Floats]:
            return (
                compute_lambda_returns(rewards, values, lengths, self.config.discount, trace_decay),
                compute_lambda_returns(failures, risks, lengths, 1.0, trace_decay),
            )

        value_returns, risk_returns = compute_returns(1.0 if is_warmup else TARGET_TRACE_DECAY)
        value_targets = torch.from_numpy((value_returns - self._return_mean) / self._return_std).float()
        risk_targets = torch.from_numpy(risk_returns).float()
        learning_rate = CRITIC_LEARNING_RATE * (1 - progress * (1 - FINAL_CRITIC_RATE_FRACTION))
        epoch_count = CRITIC_WARMUP_EPOCHS if is_warmup else CRITIC_EPOCHS
        for indices in iter_minibatches(len(states), _get_batch_size(CRITIC_BATCH_SIZE, len(states)), epoch_count, rng):
            scaled_values, risk_logits = self._critic.compute_outputs(states[indices])
            value_loss = functional.smooth_l1_loss(scaled_values, value_targets[indices])
            risk_loss = functional.binary_cross_entropy_with_logits(risk_logits, risk_targets[indices])
            self._critic.apply_update(value_loss + risk_loss, learning_rate)

        value_returns, risk_returns = compute_returns(ADVANTAGE_TRACE_DECAY)
        advantages = value_returns - values - self.config.failure_penalty * (risk_returns - risks)
        return torch.from_numpy(advantages / self._return_std).float()

    def run_update(
        self, trajectories: Trajectories, progress: float, rng: np.random.Generator, *, is_warmup: bool = False
    ) -> None:
        """Learn from one iteration's episodes.

        Args:
            trajectories: Sampled from the current actor, with the noise that `get_noise_scale` gives.
            progress: The fraction of the run that is done. The step sizes and the entropy bonus fall with it.
            rng: Orders the minibatches.
            is_warmup: Train only the critic, whose advantages would at first be noise.
        """
        advantages = self._train_critic(trajectories, is_warmup, progress, rng)
        if is_warmup:
            return
        inputs = torch.from_numpy(trajectories.inputs)
        samples = torch.from_numpy(trajectories.samples)
        noise_scale = get_noise_scale(progress, self.actor.is_continuous)
        with torch.no_grad():
            chunks = zip(inputs.split(INFERENCE_CHUNK_SIZE), samples.split(INFERENCE_CHUNK_SIZE), strict=True)
            old_log_probs = torch.cat([self.actor.evaluate_samples(*chunk, noise_scale)[0] for chunk in chunks])
        learning_rate = self.config.learning_rate * (1 - progress * (1 - FINAL_ACTOR_RATE_FRACTION))
        if not self.actor.is_continuous:
            learning_rate *= noise_scale**0.5  # a lower temperature magnifies each change of the logits
        entropy_weight = self.config.entropy_weight * (1 - progress)
        for indices in iter_minibatches(len(inputs), _get_batch_size(ACTOR_BATCH_SIZE, len(inputs)), ACTOR_EPOCHS, rng):
            log_probs, entropy = self.actor.evaluate_samples(inputs[indices], samples[indices], noise_scale)
            objective = compute_clipped_objective(log_probs - old_log_probs[indices], advantages[indices], CLIP_RANGE)
            self.actor.apply_update(-objective - entropy_weight * entropy, learning_rate)
