"""A batch of Gymnasium's LunarLander-v3 environments, each with its own faults."""

import cmath
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.envs.box2d.lunar_lander import LunarLander
from numpy.typing import NDArray

from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.records import SUCCESS_OUTCOME, Floats, Ints, Transition
from lunar_pilot.worlds.gym.camera import Camera
from lunar_pilot.worlds.gym.conditions import ACTION_NAMES, MAX_STEPS, STEP_SECONDS, GymEpisodeConfig, InitialState

# An off-pad start has a random offset and tilt, each between MIN_START_FRACTION and 1 times its maximum.
MAX_START_OFFSET = 6.0  # m
MAX_START_TILT = 0.5  # rad
MIN_START_FRACTION = 0.4
FUEL_COSTS = (0.0, 0.03, 0.3, 0.03)  # the reward that Gymnasium subtracts for each action
FOOT_DEPTH = 0.6  # m below the hull's origin
FOOT_REACH = 2 / 3  # m to each side
COAST_ACTION = ACTION_NAMES.index("coast")
MAIN_ACTION = ACTION_NAMES.index("main")


class _ScaledImpulse:
    """Replaces one Box2D body's `ApplyLinearImpulse`, through which LunarLander-v3 fires every engine.

    Gymnasium's engine powers are module constants, so changing them would affect all environments and threads.
    """

    def __init__(self, apply_impulse: Callable[..., None]) -> None:
        self.apply_unscaled = apply_impulse
        self.scale = 1.0

    def __call__(self, impulse: Sequence[float], *args: Any, **kwargs: Any) -> None:
        self.apply_unscaled((impulse[0] * self.scale, impulse[1] * self.scale), *args, **kwargs)


class LunarLanderEpisode:
    """One episode of Gymnasium's environment, with the initial state and the faults of `config`."""

    def __init__(self, config: GymEpisodeConfig) -> None:
        self.env: Any = LunarLander(
            gravity=-config.gravity,
            enable_wind=bool(config.wind or config.turbulence),  # this changes the noise, even at zero power
            wind_power=config.wind,
            turbulence_power=config.turbulence,
        )
        self.step_count = 0
        self.episode_return = 0.0
        self.fuel_used = 0.0
        self.terminated = False
        self.truncated = False
        self.update_faults(config)
        self.observation = self.env.reset(seed=config.seed)[0]
        hull: Any = self.env.lander
        self._impulse = _ScaledImpulse(hull.ApplyLinearImpulse)
        hull.ApplyLinearImpulse = self._impulse
        if config.start == "off-pad":
            self._move_off_pad()
        elif isinstance(config.start, InitialState):
            self._set_initial_state(config.start)

    def __del__(self) -> None:
        """Break the cycle between the environment and its Box2D world, whose size the garbage collector cannot see."""
        self.env.world = None

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @cached_property
    def camera(self) -> Camera:
        return Camera(self.env)

    def update_faults(self, config: EpisodeConfig) -> None:
        """Use the faults of `config` from the next step on."""
        times = np.arange(MAX_STEPS, dtype=float) * STEP_SECONDS
        self._main_strengths = config.compute_strengths("engine", times)
        self._side_strengths = config.compute_strengths("turn", times)

    def _move_lander(self, translation: complex, rotation: float) -> None:
        """Rotate the hull and legs about the hull's origin, translate them, and step once to observe the result."""
        origin = complex(*self.env.lander.position)
        for body in (self.env.lander, *self.env.legs):
            position = origin + translation + (complex(*body.position) - origin) * cmath.rect(1, rotation)
            body.position = (position.real, position.imag)
            body.angle += rotation
        self.observation = self.env.step(COAST_ACTION)[0]

    def _sample_start_value(self, max_value: float) -> float:
        sign = 1 if self.env.np_random.random() < 0.5 else -1
        return sign * float(self.env.np_random.uniform(MIN_START_FRACTION * max_value, max_value))

    def _move_off_pad(self) -> None:
        """Apply the published initial state, which depends on the order of these draws."""
        offset = self._sample_start_value(MAX_START_OFFSET)
        tilt = self._sample_start_value(MAX_START_TILT)
        self._move_lander(offset, tilt)

    def _set_initial_state(self, start: InitialState) -> None:
        env = self.env
        for body in (env.lander, *env.legs):
            body.linearVelocity = (start.vx, start.vy)
            body.angularVelocity = 0.0
        position = complex((env.helipad_x1 + env.helipad_x2) / 2 + start.x, env.helipad_y + FOOT_DEPTH + start.y)
        self._move_lander(position - complex(*env.lander.position), start.tilt - env.lander.angle)

    def step(self, action: int) -> float:
        """Execute `action`, and return Gymnasium's reward."""
        strengths = self._main_strengths if action == MAIN_ACTION else self._side_strengths
        self._impulse.scale = strengths.item(self.step_count)
        self.observation, reward, self.terminated, _, _ = self.env.step(action)
        self.step_count += 1
        self.truncated = self.step_count >= MAX_STEPS
        self.episode_return += float(reward)
        self.fuel_used += FUEL_COSTS[action]
        return float(reward)

    def _find_failure(self) -> str | None:
        """Return why the lander is not asleep on the pad, or None. Gymnasium's +100 only means that it is asleep."""
        env = self.env
        if env.game_over:
            return "crashed"
        if abs(self.observation[0]) >= 1:
            return "off_screen"
        if env.lander.awake or self.truncated:
            return "timeout"
        center = env.lander.position.x + FOOT_DEPTH * math.sin(env.lander.angle)
        reach = abs(FOOT_REACH * math.cos(env.lander.angle))
        return None if env.helipad_x1 <= center - reach and center + reach <= env.helipad_x2 else "off_pad"

    def get_result(self) -> dict[str, Any]:
        """Return the episode's row of `flights.parquet`.

        `outcome` uses Gymnasium's leg flags, which are cleared when a foot slides onto the next ground segment.
        `rested` uses Box2D's contacts instead.
        """
        failure = self._find_failure()
        legs = self.env.legs
        outcome = failure or (SUCCESS_OUTCOME if all(leg.ground_contact for leg in legs) else "one_leg")
        return {
            "outcome": outcome,
            "on_target": outcome == SUCCESS_OUTCOME,
            "rested": not failure and all(any(edge.contact.touching for edge in leg.contacts) for leg in legs),
            "seconds": self.step_count * STEP_SECONDS,
            "fuel_used": self.fuel_used,
            "return": self.episode_return,
            "final_state": list(map(float, self.observation)),
        }


class GymSimulator:
    """The `VectorSimulator` of the task `gym`. Observations have shape (batch_size, 8)."""

    def reset(self, configs: Sequence[GymEpisodeConfig]) -> Floats:
        self._episodes = [LunarLanderEpisode(config) for config in configs]
        return np.array([episode.observation for episode in self._episodes], dtype=float)

    def step(self, env_indices: Ints, actions: Ints) -> Transition:
        episodes = [self._episodes[env_index] for env_index in env_indices.tolist()]
        rewards = np.array([episode.step(action) for episode, action in zip(episodes, actions.tolist(), strict=True)])
        observations = np.array([episode.observation for episode in episodes], dtype=float)
        return Transition(env_indices, actions, observations, np.array([episode.done for episode in episodes]), rewards)

    def update_faults(self, env_index: int, config: EpisodeConfig) -> None:
        """Replace the faults of one running episode with those of `config`."""
        self._episodes[env_index].update_faults(config)

    def render_frames(self, env_indices: Ints) -> NDArray[np.float32]:
        """Return the selected episodes' frames, shape (batch_size, FRAME_SIZE**2)."""
        return np.array([self._episodes[env_index].camera.render_frame() for env_index in env_indices.tolist()])

    def get_episode_results(self) -> list[dict[str, Any]]:
        return [episode.get_result() for episode in self._episodes]
