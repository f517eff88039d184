"""A Stable-Baselines3 vector environment that can be pickled in the middle of its episodes."""

from dataclasses import dataclass, field
from typing import Any, NoReturn, override

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv

from lunar_pilot.baselines.checkpoint import NetworkConfig
from lunar_pilot.baselines.history import HistoryBuffer
from lunar_pilot.baselines.networks import REWARD_SCALE
from lunar_pilot.baselines.rewards import EnvFactory, RewardShaping


@dataclass
class _EpisodeLog:
    seed: int
    actions: list[Any] = field(default_factory=list)


class ReplayableVecEnv(VecEnv):
    """Episodes take consecutive seeds. Unpickling replays the running episodes, because simulators may not pickle.

    Attributes:
        episode_returns: The unshaped return of each finished episode.
    """

    def __init__(
        self, create_env: EnvFactory, env_count: int, config: NetworkConfig, first_seed: int, shaping: RewardShaping
    ) -> None:
        self.episode_returns: list[float] = []
        self._create_env = create_env
        self._config = config
        self._next_seed = first_seed
        self._shaping = shaping
        # In float32, the running mean of a constant has rounding errors, which normalization would amplify.
        self._dtype = np.float64 if config.normalized else np.float32
        self._envs = [create_env() for _ in range(env_count)]
        self._logs: dict[int, _EpisodeLog] = {}
        self._running_returns = np.zeros(env_count)
        self._history = HistoryBuffer(env_count, config) if config.blocks else None
        env = self._envs[0]
        super().__init__(
            env_count,
            Box(-np.inf, np.inf, self._history.tokens.shape[1:]) if self._history else env.observation_space,
            Box(-1, 1, (config.actions,)) if config.action_bounds else env.action_space,
        )

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_envs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._envs = [self._create_env() for _ in range(self.num_envs)]
        for env_index, log in self._logs.items():
            self._envs[env_index].reset(seed=log.seed)
            for action in log.actions:
                _, _, terminated, truncated, _ = self._envs[env_index].step(action)
                if terminated or truncated:  # only an environment that ignores its seed can end earlier in a replay
                    self._start_episode(env_index)
                    break

    def _start_episode(self, env_index: int) -> Any:
        self._logs[env_index] = _EpisodeLog(self._next_seed)
        self._running_returns[env_index] = 0.0
        observation, _ = self._envs[env_index].reset(seed=self._next_seed)
        self._next_seed += 1
        if not self._history:
            return observation
        self._history.reset_episodes(env_index)
        self._history.set_observations(env_index, observation)
        return self._history.tokens[env_index]

    @override
    def reset(self) -> NDArray[Any]:
        return np.array([self._start_episode(env_index) for env_index in range(self.num_envs)], self._dtype)

    @override
    def step_async(self, actions: NDArray[Any]) -> None:
        self._actions = self._config.rescale_actions(actions) if self._config.action_bounds else actions

    @override
    def step_wait(self) -> Any:
        step_results = []
        for env_index, action in enumerate(self._actions.tolist()):
            self._logs[env_index].actions.append(action)
            step_results.append(self._envs[env_index].step(action))
        *columns, infos = zip(*step_results, strict=True)
        observations, rewards, terminated, truncated = map(np.array, columns)
        self._running_returns += rewards
        if self._history:
            self._history.append_tokens(slice(None), self._actions, rewards)
            self._history.set_observations(slice(None), observations)
            observations = self._history.tokens.copy()

        dones = terminated | truncated
        for env_index in np.flatnonzero(dones).tolist():
            self.episode_returns.append(float(self._running_returns[env_index]))
            info = infos[env_index]
            # With these two keys, Stable-Baselines3 adds the last observation's value to a truncated episode's return.
            info["terminal_observation"] = observations[env_index].copy()
            info["TimeLimit.truncated"] = not terminated[env_index]
            rewards[env_index] -= self._shaping.compute_terminal_penalty(
                rewards[env_index], terminated[env_index], info
            )
            observations[env_index] = self._start_episode(env_index)
        return (
            observations.astype(self._dtype, copy=False),
            (rewards - self._shaping.step_penalty) * REWARD_SCALE,
            dones,
            infos,
        )

    @override
    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._envs[env_index], attr_name) for env_index in self._get_indices(indices)]

    @override
    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    @override
    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()

    @override
    def set_attr(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("a change to the environments would be lost when the run resumes")

    env_method = set_attr
