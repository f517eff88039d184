"""The four algorithms behind one interface. A trainer pickles completely, so resuming does not change the result."""

import random
from collections.abc import Callable
from contextlib import closing
from typing import Any, override

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from lunar_pilot.baselines.checkpoint import Algorithm, NetworkConfig
from lunar_pilot.baselines.double_dqn import DoubleDqn
from lunar_pilot.baselines.evolution import CmaEsTrainer
from lunar_pilot.baselines.gtrxl_ppo import GtrxlPpo
from lunar_pilot.baselines.hyperparameters import Hyperparameters
from lunar_pilot.baselines.networks import MAX_NORMALIZED_OBSERVATION, ActorCritic, Network, NormalizedNetwork, QNetwork
from lunar_pilot.baselines.rewards import EnvFactory
from lunar_pilot.baselines.training import Trainer
from lunar_pilot.baselines.vec_env import ReplayableVecEnv

FINAL_LEARNING_RATE_FRACTION = 0.02
INITIAL_LOG_STD = -0.7  # of continuous actions on the scale [-1, 1]
# Stable-Baselines3's defaults assume values near 1. These are negligible in any unit.
VARIANCE_EPSILON = 1e-20
PRIOR_SAMPLE_COUNT = 1e-20


class _RolloutStartCallback(BaseCallback):
    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    @override
    def _on_rollout_start(self) -> None:
        self._callback()

    @override
    def _on_step(self) -> bool:
        return True


def _create_normalizer(vec_env: ReplayableVecEnv, gamma: float, feature_count: int) -> Any:
    normalizer: Any = VecNormalize(vec_env, clip_obs=MAX_NORMALIZED_OBSERVATION, gamma=gamma, epsilon=VARIANCE_EPSILON)
    normalizer.obs_rms = RunningMeanStd(PRIOR_SAMPLE_COUNT, (feature_count,))
    normalizer.ret_rms = RunningMeanStd(PRIOR_SAMPLE_COUNT)
    return normalizer


class Sb3Trainer:
    """PPO or DQN. The learning rate and PPO's entropy bonus decay linearly, so the final policy is nearly greedy."""

    def __init__(
        self,
        algorithm: Algorithm,
        vec_env: ReplayableVecEnv,
        config: NetworkConfig,
        hyperparameters: Hyperparameters,
        seed: int,
        device: str,
    ) -> None:
        self.step_count = 0
        self.episode_returns = vec_env.episode_returns
        self._hyperparameters = hyperparameters
        self._vec_env = vec_env
        self._normalizer: Any = None
        if config.normalized:
            self._normalizer = _create_normalizer(vec_env, hyperparameters.settings["gamma"], config.features)

        env = self._normalizer or vec_env
        learning_rate = hyperparameters.learning_rate
        schedule = LinearSchedule(learning_rate, FINAL_LEARNING_RATE_FRACTION * learning_rate, 1.0)
        settings = {"learning_rate": schedule, "seed": seed, "device": device, **hyperparameters.settings}
        mlp_settings = {"net_arch": [config.width] * 2, "optimizer_kwargs": {"fused": True, "eps": 1e-5}}
        self.model: Any
        if algorithm == "gtrxl":
            self.model = GtrxlPpo(env, config, **settings)
        elif algorithm == "ppo":
            self.model = PPO(
                "MlpPolicy", env, policy_kwargs=mlp_settings | {"log_std_init": INITIAL_LOG_STD}, **settings
            )
        else:
            self.model = DoubleDqn("MlpPolicy", env, policy_kwargs=mlp_settings, **settings)
        self.model.set_logger(Logger(None, []))

    @override
    def __getstate__(self) -> dict[str, Any]:
        """Add the global RNGs, and the running returns that `VecNormalize` omits from its own pickle."""
        return vars(self) | {
            "rng_states": (random.getstate(), np.random.get_state(), torch.get_rng_state()),
            "discounted_returns": self._normalizer.returns if self._normalizer else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        python_state, numpy_state, torch_state = state.pop("rng_states")
        discounted_returns = state.pop("discounted_returns")
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        vars(self).update(state)
        if self._normalizer:
            self._normalizer.set_venv(self._vec_env)
            self._normalizer.returns = discounted_returns

    def get_network(self) -> Network:
        policy = self.model.policy
        if isinstance(self.model, GtrxlPpo):
            return policy.network  # type: ignore[no-any-return]
        network: ActorCritic | QNetwork
        if isinstance(self.model, DoubleDqn):
            network = QNetwork(self.model.averaged_network)
        else:
            actor = nn.Sequential(*policy.mlp_extractor.policy_net, policy.action_net)
            critic = nn.Sequential(*policy.mlp_extractor.value_net, policy.value_net)
            network = ActorCritic(actor, critic)
        if not self._normalizer:
            return network
        observation_std = np.sqrt(self._normalizer.obs_rms.var + VARIANCE_EPSILON)
        return_std = float(np.sqrt(self._normalizer.ret_rms.var + VARIANCE_EPSILON))
        return NormalizedNetwork(network, self._normalizer.obs_rms.mean, observation_std, return_std)

    def learn(self, callback: Callable[[], None]) -> None:
        total_steps = self._hyperparameters.total_steps

        def prepare_rollout() -> None:
            self.step_count = self.model.num_timesteps
            if isinstance(self.model, PPO):
                self.model.ent_coef = self._hyperparameters.settings["ent_coef"] * (1 - self.step_count / total_steps)
            if self.step_count:
                callback()

        torch.distributions.Distribution.set_default_validate_args(False)
        rollout_callback = _RolloutStartCallback(prepare_rollout)
        remaining_steps = total_steps - self.step_count
        with closing(self._vec_env):
            self.model.learn(remaining_steps, rollout_callback, log_interval=None, reset_num_timesteps=False)
        self.step_count = self.model.num_timesteps


def create_trainer(
    algorithm: Algorithm,
    create_env: EnvFactory,
    config: NetworkConfig,
    hyperparameters: Hyperparameters,
    *,
    seed: int,
    first_episode_seed: int,
    device: str,
) -> Trainer:
    """Return an untrained trainer.

    Args:
        algorithm: Selects the trainer and the network.
        create_env: Returns a new environment at each call.
        config: The network's sizes.
        hyperparameters: The algorithm's settings.
        seed: Seeds the weights and the exploration.
        first_episode_seed: Training episodes take consecutive seeds from this one.
        device: A torch device. `linear` ignores it.
    """
    if algorithm == "linear":
        return CmaEsTrainer(create_env, hyperparameters, seed, first_episode_seed)
    vec_env = ReplayableVecEnv(
        create_env, hyperparameters.env_count, config, first_episode_seed, hyperparameters.shaping
    )
    return Sb3Trainer(algorithm, vec_env, config, hyperparameters, seed, device)
