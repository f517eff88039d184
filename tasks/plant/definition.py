"""What a user writes to define a plant. docs/plant.md is the guide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

DEFAULT_PLANT_NAME = "plant"  # of a `Plant` object that has no `name`

type FaultFunction = Callable[[Any, float], object]


@dataclass(frozen=True, eq=False)
class Plant:
    """A Gymnasium environment, with a teacher or a model from which to make one.

    The *state* is the observation as a float64 array, in the order of `fields`.

    Args:
        env: A Gymnasium id, a function that creates a new environment, or one environment.
        fields: The unit of each number in the observation, by name and in order. A Dict observation is matched by
            key. Default: `observation_0`, `observation_1`, ..., or a Dict's keys.
        actuators: For a Box action space: the unit of each continuous input, by name. Default: `action_0`, ...
        actions: For discrete actions: a name for each one; or the allowed values of a Box, by name; or the option
            names of each part of a MultiDiscrete space, by the part's name.
        teacher: A function of the observation; a class or an object with `act(observation)`, whose `reset()` and
            `observe(action, observation)` are called if it has them; or a Stable-Baselines3 model. It returns None
            when it has no answer. If it has a parameter `strength`, that receives the onboard estimate.
        success: `success(last_observation, episode_return)`. Default: the environment's `reward_threshold` if it has
            one, and otherwise a return near the teacher's. An episode that leaves the safe set always fails.
        step: `step(state, action)`, which returns the next state. With a third parameter, `strength`, the fraction
            of its rating that an actuator still delivers is estimated on board.
        cost: `cost(state, action)` of arriving at `state` by `action`. It is never negative.
        safe: `safe(state)`, which returns whether the state is in the safe set, or a margin that is negative outside.
        backup: `backup(state)` or `backup(state, strength)`, the shield's fallback law. Default: a synthesised one.
        fault: `fault(env, strength)`, which weakens an actuator; or several such functions by name, in which case
            `strength` elsewhere is an array in this order. The teacher and the student are never told.
        worst: The lowest strength that a fault leaves, or that of each named fault.
        noise: The standard deviation of each field's sensor noise, by name. The simulator adds it, clipped at 3 sigma.
        delay: The number of steps from selecting an action to its effect. The simulator applies it.
        setpoints: The (low, high) range of each field that is a setpoint, by name.
        set_setpoint: `set_setpoint(env, name, value)`. With it, episodes draw their setpoints from those ranges.
        objectives: The values that each named objective gives to setpoints, such as `{"gentle": {"max_speed": 0.7}}`.
            A field that only objectives set needs no range in `setpoints`.
        wordings: A few sample instructions for each objective and setpoint, by its name. A setpoint's have `{}` for the
            number with its unit, or `{-}` for its negative. The key "irrelevant" may list sentences to refuse.
        history: The number of earlier steps whose action and changes the prompt also shows; True is 1. Default: 1 if
            there is a `fault` whose strength is not estimated, and otherwise 0.
        period: Seconds per step. Default: the environment's `dt`, or 1.
        horizon: The number of steps that the MPC looks ahead.
        beam: The beam width of the MPC for discrete actions.
        near_tie: The extra cost below which two actions count as equally good.
        name: The name that datasets and checkpoints record. Default: the file's.
    """

    env: Any
    _: KW_ONLY
    fields: Mapping[str, str] | Sequence[str] | None = None
    actuators: Mapping[str, str] | Sequence[str] | None = None
    actions: Sequence[str] | Mapping[str, Any] | None = None
    teacher: Any = None
    success: Callable[[Any, float], bool] | None = None
    step: Callable[..., Any] | None = None
    cost: Callable[[Any, Any], float] | None = None
    safe: Callable[[Any], bool | float] | None = None
    backup: Callable[..., Any] | None = None
    fault: FaultFunction | Mapping[str, FaultFunction] | None = None
    worst: float | Mapping[str, float] = 0.5
    noise: Mapping[str, float] | None = None
    delay: int = 0
    setpoints: Mapping[str, tuple[float, float]] | None = None
    set_setpoint: Callable[[Any, str, float], object] | None = None
    objectives: Mapping[str, Mapping[str, float]] | None = None
    wordings: Mapping[str, Sequence[str]] | None = None
    history: bool | int | None = None
    period: float | None = None
    horizon: int = 20
    beam: int = 4
    near_tie: float = 0.1
    name: str | None = None

    def __str__(self) -> str:
        return self.name or DEFAULT_PLANT_NAME
