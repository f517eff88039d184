"""A user's own Gymnasium environment as a simulator. Each episode runs in a real environment."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.errors import InputError, wrap_user_errors
from lunar_pilot.core.records import SUCCESS_OUTCOME, Actions, Floats, Ints, Transition
from lunar_pilot.worlds.global_rng import GlobalRngStream, seed_global_rngs
from lunar_pilot.worlds.observations import ObservationLayout
from lunar_pilot.worlds.plant_distribution import PlantEpisodeConfig
from lunar_pilot.worlds.plant_probe import EnvTraits

NOISE_CLIP_SIGMAS = 3.0
TIME_TOLERANCE_SECONDS = 1e-9  # so that an event at 10 s is due at step 50 of 0.2 s
SETPOINT_TOLERANCE = 1e-5  # relative; an observation may hold a setpoint as float32


@dataclass(frozen=True, kw_only=True)
class PlantEnvConfig:
    """How to run a user's environment. The callbacks are those of `Plant`."""

    create_env: Callable[[], Any]
    layout: ObservationLayout
    to_env_action: Callable[[Any], Any]
    noop_action: Any  # the codec action that fills the delay queue at reset
    max_steps: int
    step_seconds: float
    noise_std: Floats  # shape (field_count,)
    traits: EnvTraits = field(default_factory=EnvTraits)
    faults: Mapping[str, Callable[[Any, float], object]] = field(default_factory=dict)  # by part
    set_setpoint: Callable[[Any, str, float], object] | None = None
    safe: Callable[[Floats], Any] | None = None
    success: Callable[[Any, float], bool] | None = None  # None accepts every episode that stays safe

    @cached_property
    def shared_env(self) -> Any:
        """The environment of every episode, if `traits.needs_one_instance`."""
        return self.create_env()


class PlantEpisode:
    """One episode, with its faults, setpoints, sensor noise and delay.

    Attributes:
        state: The true state, shape (field_count,).
        observation: The state as policies see it, shape (field_count,).
        applied_action: The codec action that took effect in the last step.
        applied_strengths: Each fault's strength in the last step.
    """

    def __init__(self, env_config: PlantEnvConfig, episode_config: PlantEpisodeConfig) -> None:
        self._env_config = env_config
        self._config = episode_config
        self._rng_stream = GlobalRngStream(episode_config.seed) if env_config.traits.uses_global_rng else None
        self._sensor_rng = make_rng("sensors", episode_config.seed) if episode_config.noise else None
        self._pending_actions = deque([env_config.noop_action] * episode_config.delay)
        self._pending_setpoints = deque(episode_config.setpoint_changes)
        self._setpoints: dict[int, float] = {}  # by field index
        self._strength_schedules: dict[str, list[float]] = {fault.part: [] for fault in episode_config.faults}
        self._strengths = dict.fromkeys(env_config.faults, 1.0)
        self.applied_action = env_config.noop_action
        self.applied_strengths = list(self._strengths.values())
        self.step_count = 0
        self.episode_return = 0.0
        self.terminated = False
        self.truncated = False
        self.fault_occurred = False
        self.violated = False
        self.min_margin: float | None = None
        with self._activate_rngs():
            self._env = env_config.shared_env if env_config.traits.needs_one_instance else env_config.create_env()
            if self._rng_stream:
                seed_global_rngs(episode_config.seed)
            env_observation, _ = self._env.reset(seed=episode_config.seed)
            if env_config.traits.needs_one_instance:  # an abandoned episode may have left a fault in it
                for apply_fault in env_config.faults.values():
                    apply_fault(self._env, 1.0)
            self._record_observation(env_observation)

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    def _activate_rngs(self) -> AbstractContextManager[None]:
        return self._rng_stream.activate_state() if self._rng_stream else nullcontext()

    def _set_strength(self, part: str, strength: float) -> None:
        if strength != self._strengths[part]:
            self._strengths[part] = strength
            self._env_config.faults[part](self._env, strength)

    def _apply_faults(self) -> None:
        for part, schedule in self._strength_schedules.items():
            if self.step_count >= len(schedule):  # grows by doubling, since `max_steps` may be far beyond the end
                times = np.arange(max(256, 2 * len(schedule)), dtype=float) * self._env_config.step_seconds
                schedule[:] = self._config.compute_strengths(part, times).tolist()
            self._set_strength(part, schedule[self.step_count])
            self.fault_occurred |= schedule[self.step_count] < 1
            self.applied_strengths = list(self._strengths.values())

    def _apply_setpoints(self) -> None:
        field_names = list(self._env_config.layout.units)
        for index, value in self._setpoints.items():
            if not math.isclose(self.state[index], value, rel_tol=SETPOINT_TOLERANCE, abs_tol=1e-12):
                raise InputError(
                    f"set_setpoint set {field_names[index]} to {value:g}, but the environment's next observation has"
                    f" {self.state[index]:g} in that field"
                )
        time = self.step_count * self._env_config.step_seconds + TIME_TOLERANCE_SECONDS
        while self._pending_setpoints and self._pending_setpoints[0].at <= time and not self.done:
            change = self._pending_setpoints.popleft()
            assert self._env_config.set_setpoint
            self._env_config.set_setpoint(self._env, change.name, change.value)
            index = field_names.index(change.name)
            self._setpoints[index] = self.state[index] = change.value

    def _record_safety(self, result: Any) -> None:
        if isinstance(result, float | np.floating):
            margin = -math.inf if math.isnan(result) else float(result)
            self.min_margin = margin if self.min_margin is None else min(self.min_margin, margin)
            self.violated |= margin < 0
        else:
            self.violated |= not result

    def _record_observation(self, env_observation: Any) -> None:
        self.state = self._env_config.layout.flatten_observation(env_observation)
        if self._config.setpoint_changes:
            self._apply_setpoints()
        if self._env_config.safe:
            with wrap_user_errors("`safe`"):
                self._record_safety(self._env_config.safe(self.state.copy()))
        self.observation = self.state
        if self._sensor_rng:
            noise = self._sensor_rng.standard_normal(len(self.state)).clip(-NOISE_CLIP_SIGMAS, NOISE_CLIP_SIGMAS)
            self.observation = self.state + self._config.noise * self._env_config.noise_std * noise

    def step(self, action: Any) -> float:
        """Execute a codec action, which takes effect after the episode's delay, and return the reward."""
        self._pending_actions.append(action)
        self.applied_action = self._pending_actions.popleft()
        with self._activate_rngs():
            self._apply_faults()
            env_action = self._env_config.to_env_action(self.applied_action)
            env_observation, reward, terminated, truncated, _ = self._env.step(env_action)
            self.step_count += 1
            self.terminated = bool(terminated)
            self.truncated = bool(truncated) or self.step_count >= self._env_config.max_steps
            self._record_observation(env_observation)
        reward = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        self.episode_return += reward
        if self.done:
            self.close()
        return reward

    def close(self) -> None:
        """Release the environment. One that later episodes may share gets its full strength back."""
        traits = self._env_config.traits
        if traits.is_sequential:
            for part in self._strengths:
                self._set_strength(part, 1.0)
        if not traits.needs_one_instance:
            self._env.close()

    def get_result(self) -> dict[str, Any]:
        """Return the episode's columns of `flights.parquet`."""
        config = self._env_config
        succeeded = not self.violated
        if succeeded and config.success:
            succeeded = bool(config.success(config.layout.restore_observation(self.state), self.episode_return))
        return {
            "outcome": SUCCESS_OUTCOME if succeeded else "failed",
            "on_target": succeeded,
            "seconds": self.step_count * config.step_seconds,
            "fuel_used": None,
            "return": self.episode_return,
            "final_state": self.state.tolist(),
            **({"fault_occurred": self.fault_occurred} if config.faults else {}),
            **({"violated": self.violated, "min_margin": self.min_margin} if config.safe else {}),
        }


class PlantSimulator:
    """A batch of `PlantEpisode`s, which are in `episodes` after `reset`."""

    def __init__(self, env_config: PlantEnvConfig) -> None:
        self._env_config = env_config
        self.episodes: list[PlantEpisode] = []

    def reset(self, episode_configs: Sequence[PlantEpisodeConfig]) -> Floats:
        if len(episode_configs) > 1 and self._env_config.traits.is_sequential:
            raise InputError(
                f"the environment's state is shared, so it cannot run {len(episode_configs)} episodes at once"
            )
        with wrap_user_errors("the environment"):
            self.episodes = [PlantEpisode(self._env_config, config) for config in episode_configs]
        return _stack_observations(self.episodes)

    def step(self, env_indices: Ints, actions: Actions) -> Transition:
        episodes = [self.episodes[env_index] for env_index in env_indices.tolist()]
        with wrap_user_errors("the environment"):
            rewards = np.array([episode.step(action) for episode, action in zip(episodes, actions, strict=True)])
        if not np.isfinite(rewards).all():
            raise InputError("the environment gave a reward that is not a finite number")
        done = np.array([episode.done for episode in episodes])
        return Transition(env_indices, actions, _stack_observations(episodes), done, rewards)

    def get_episode_results(self) -> list[dict[str, Any]]:
        with wrap_user_errors("`success`"):
            return [episode.get_result() for episode in self.episodes]


def _stack_observations(episodes: Sequence[PlantEpisode]) -> Floats:
    observations = np.array([episode.observation for episode in episodes])
    if not np.isfinite(observations).all():
        raise InputError("the environment gave an observation that is not a finite number")
    return observations
