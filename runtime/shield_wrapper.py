"""A Gymnasium wrapper that puts a plant's recover shield between an agent and its environment."""

import math
from numbers import Real
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from lunar_pilot.core.actions import ActionCodec, are_equal
from lunar_pilot.core.adapter import EnvironmentAdapter
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Shield
from lunar_pilot.core.records import Actions, Floats, ObservationBatch, PolicyOutput, Transition
from lunar_pilot.runtime.registry import create_shield
from lunar_pilot.tasks.plant.definition import Plant
from lunar_pilot.tasks.registry import find_task

_ENV_INDICES = np.zeros(1, dtype=np.int64)


class ShieldWrapper(gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Replaces each action after which the plant's backup law could not keep it in its safe set.

    `step` adds to `info`: `vetoed`, `executed_action`, `veto_reason` (None if the action was accepted), and
    `protected`, which is False until some action has passed the check in this episode.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], plant: Plant | str | Path, veto_penalty: float = 0.0) -> None:
        """Design the shield, or reuse the design from another wrapper of the same plant.

        Args:
            env: Has the plant's own observations and actions, so wrappers that change those go outside this one.
            plant: A `Plant` with `step` and `safe`, or its file.
            veto_penalty: Subtracted from the reward of each step with a veto.
        Raises:
            InputError: An argument is invalid, or the plant has no shield.
        """
        RecordConstructorArgs.__init__(self, plant=plant, veto_penalty=veto_penalty, _disable_deepcopy=True)
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"env must be one Gymnasium environment, not a {type(env).__name__}: wrap each one")
        gymnasium.Wrapper.__init__(self, env)
        if not (isinstance(veto_penalty, Real) and 0 <= float(veto_penalty) < math.inf):
            raise InputError(f"veto_penalty must be a finite number that is at least 0, not {veto_penalty!r}")
        if not isinstance(plant, Plant | str | Path):
            raise InputError(f"plant must be a Plant or its file, not {plant!r:.200}")
        task = find_task(plant if isinstance(plant, Plant) else str(plant))
        if not task.is_user_defined:
            raise InputError(f"ShieldWrapper is for a Plant, and {task.name} is built in: use load_controller")
        self.veto_penalty: float = float(veto_penalty)
        self._codec: ActionCodec = task.actions
        self._adapter: EnvironmentAdapter = task.environment.create_adapter()
        self._adapter.check_spaces(env.observation_space, env.action_space)
        self._shield: Shield = create_shield(task, "recover")
        self._observations: Floats | None = None

    def _convert_observation(self, observation: Any) -> Floats:
        values = self._adapter.flatten_observation(observation)
        if not np.isfinite(values).all():
            raise InputError(f"the environment's observation is not finite: {values.tolist()}")
        return values[None]

    def _convert_action(self, action: Any) -> Actions:
        """Return a batch of one codec action. Continuous values are clipped to their bounds, and NaN is kept."""
        space = self.env.action_space
        if isinstance(space, gymnasium.spaces.Box) and np.size(action) == space.low.size:
            action = np.clip(np.reshape(action, space.shape), space.low, space.high)
            if np.isnan(action).any():
                return self._codec.invalid_action[None]
        return np.array([self._adapter.from_env_action(action)])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._shield.reset([None])
        self._observations = self._convert_observation(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._observations is None:
            raise gymnasium.error.ResetNeeded("call reset() before the first step() of a ShieldWrapper")
        proposals = self._convert_action(action)
        batch = ObservationBatch(_ENV_INDICES, self._observations)
        output = self._shield.filter_actions(batch, PolicyOutput(proposals), None)
        vetoed = not are_equal(proposals, output.action)[0]

        observation, reward, terminated, truncated, info = self.env.step(self._adapter.to_env_action(output.action[0]))
        self._observations = self._convert_observation(observation)
        is_done = np.array([terminated or truncated])
        self._shield.observe_transition(Transition(_ENV_INDICES, output.action, self._observations, is_done))
        shield_info = {
            "vetoed": vetoed,
            "executed_action": self._adapter.to_env_action(output.action[0]),
            "veto_reason": output.reason[0],
            "protected": output.source[0] != "unprotected",
        }
        return observation, float(reward) - self.veto_penalty * vetoed, terminated, truncated, info | shield_info
