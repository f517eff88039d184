"""A validated numeric description of a user's plant, for planners, estimators and shields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from lunar_pilot.core.records import Floats


@dataclass(frozen=True, kw_only=True)
class PlantSpec:
    """The user's model functions, and the declared bounds under which they are used.

    Attributes:
        step: `step(state, action[, strength])`, which returns the next state.
        cost: `cost(state, action)`, if given.
        safe: `safe(state)`, if given. It returns a bool, or a margin that is negative outside the safe set.
        backup: `backup(state[, strength])`, if given.
        field_names: The state's entries, in order.
        example_state: The first state of seed 0, shape (field_count,).
        action_values: For a discrete plant, what `step` receives for each action index: shape (action_count,) if an
            action has one part, else (action_count, part_count). None for continuous and MultiDiscrete plants.
        action_low: The lower bound of each action part, shape (part_count,).
        action_high: The upper bound of each action part, shape (part_count,).
        is_continuous: Whether every action between the bounds is valid. If not, and `action_values` is None, the
            plant is MultiDiscrete: `step` receives `action_low` plus the codec's indices, as int64.
        noop_action: The codec action that fills the delay queue at reset.
        fault_names: One name per strength. `("engine",)` unless `Plant.fault` is a mapping.
        has_named_faults: Whether `strength` is passed as an array of shape (fault_count,), and not as a float.
        worst_strengths: The lowest strength of each fault, shape (fault_count,). 1 if the plant has no `fault`.
        noise_std: Each field's sensor standard deviation, shape (field_count,). Noise is clipped at 3 sigma.
        delay_steps: The number of steps from selecting an action to its effect.
        setpoint_bounds: The (low, high) range of each setpoint, by its index in the state.
        step_seconds: The control period.
        max_episode_steps: The environment's declared step limit, or the default one.
    """

    step: Callable[..., Any]
    cost: Callable[..., Any] | None
    safe: Callable[..., Any] | None
    backup: Callable[..., Any] | None
    field_names: tuple[str, ...]
    example_state: Floats
    action_values: NDArray[Any] | None
    action_low: Floats
    action_high: Floats
    is_continuous: bool
    noop_action: NDArray[Any]
    fault_names: tuple[str, ...]
    has_named_faults: bool
    worst_strengths: Floats
    noise_std: Floats
    delay_steps: int
    setpoint_bounds: Mapping[int, tuple[float, float]]
    step_seconds: float
    max_episode_steps: int = 1000


@dataclass(frozen=True)
class TransitionSamples:
    """Transitions of the real environment on development seeds, free of sensor noise and delay.

    Attributes:
        states: Shape (sample_count, field_count).
        actions: The codec actions that took effect, shape (sample_count,) or (sample_count, part_count).
        strengths: The true strengths, shape (sample_count, fault_count).
        next_states: Shape (sample_count, field_count). Setpoints keep the value that they have in `states`.
        step_indices: Each sample's step in its episode, shape (sample_count,). 0 marks an initial state.
    """

    states: Floats
    actions: NDArray[Any]
    strengths: Floats
    next_states: Floats
    step_indices: NDArray[Any]
