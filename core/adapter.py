"""Conversions between a user's environment and the arrays that policies work on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from lunar_pilot.core.episode import EpisodeConfig, EpisodeContext
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats
from lunar_pilot.core.validation import lookup_by_name


@dataclass
class EnvironmentAdapter:
    """For flat observations and integer actions. A task with other spaces overrides the conversions."""

    observation_size: int
    action_count: int
    setpoints: Mapping[str, tuple[int, float, float]] = field(default_factory=dict)  # observation index, low, high

    def create_context(self, seed: int, **options: Any) -> EpisodeContext:
        """Build an episode's context from the arguments of `Controller.reset`."""
        if options:
            raise InputError(f"reset: this task takes no argument {min(options)!r}")
        return EpisodeConfig(seed=seed).create_context()

    def validate_setpoint(self, name: str, value: float | None) -> int:
        """Return the observation index of the setpoint `name`, or raise InputError if `value` is out of range."""
        if not self.setpoints:
            raise InputError(f"unknown setpoint {name!r}: this task declares no setpoints")
        index, low, high = lookup_by_name("setpoint", name, self.setpoints)
        if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
            raise InputError(f"setpoint {name} must be a number from {low:g} to {high:g}, not {value!r}")
        return index

    def check_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Raise InputError if an environment with these Gymnasium spaces cannot be the task's."""
        return

    def flatten_observation(self, observation: Any) -> Floats:
        """Copy an environment's observation to shape (observation_size,), or raise InputError."""
        try:
            values = np.array(observation, dtype=np.float64)
        except TypeError, ValueError:
            raise InputError(f"observation must be {self.observation_size} numbers, not {observation!r:.200}") from None
        if values.shape != (self.observation_size,):
            raise InputError(f"observation has shape {values.shape}; expected ({self.observation_size},)")
        return values

    def to_env_action(self, action: Any) -> Any:
        """Convert one action from the codec's form to the environment's action space."""
        return int(action)

    def from_env_action(self, env_action: Any) -> Any:
        """Convert one action from the environment's action space to the codec's form, or raise InputError."""
        if np.ndim(env_action) or env_action not in range(self.action_count):
            raise InputError(f"action must be an integer from 0 to {self.action_count - 1}, not {env_action!r}")
        return int(env_action)
