"""Adapts a user's `step`, `cost`, `safe` and `backup` to the one signature of `ArrayFunction`.

Each builder applies `translate` to the user's functions and `prepare` to its own. Both either compile a function or
return it unchanged, so the compiled and the Python version share one definition. Actions arrive as codec actions in
a float array.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import literal_unroll
from numba.extending import overload, register_jitable

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats
from lunar_pilot.teachers.plant.native import FAILED, ArrayFunction
from lunar_pilot.teachers.plant.spec import PlantSpec

type Prepare = Callable[[Any], Any]

UNSAFE_STEP_COST = 1e9  # added for each step outside the safe set
MAX_STEP_COST = 1e6  # caps the user's cost, so that it never outweighs UNSAFE_STEP_COST


def keep_function(function: Any) -> Any:
    """Return `function` unchanged, to run it in Python."""
    return function


def accepts_strength(function: Callable[..., Any], argument_count: int) -> bool:
    """Return whether `function` takes the strength after its first `argument_count` arguments."""
    parameters = inspect.signature(getattr(function, "py_func", function)).parameters
    required = [
        parameter
        for parameter in parameters.values()
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
    ]
    return len(required) > argument_count or "strength" in parameters


def _store_values(values: Any, output: Floats) -> None:
    output[:] = np.asarray(values, dtype=float).reshape(len(output))


@overload(_store_values, strict=False)  # type: ignore[untyped-decorator]
def _overload_store_values(values: Any, output: Any) -> Any:
    def store_scalar(values: Any, output: Any) -> None:
        output[0] = values

    def store_mixed_tuple(values: Any, output: Any) -> None:
        index = 0
        for value in literal_unroll(values):
            output[index] = value
            index += 1  # noqa: SIM113 (numba cannot unroll `enumerate`)

    def store_sequence(values: Any, output: Any) -> None:
        if len(values) != len(output):
            raise ValueError("wrong length")
        for index in range(len(output)):
            output[index] = values[index]

    if isinstance(values, numba.types.Number | numba.types.Boolean):
        return store_scalar
    if getattr(values, "ndim", 1) != 1:
        return lambda values, output: _store_values(values.ravel(), output)
    return store_mixed_tuple if isinstance(values, numba.types.Tuple | numba.types.NamedTuple) else store_sequence


def _convert_to_margin(value: Any) -> float:
    """Return the result of `safe` as a number that is negative outside the safe set. An integer is a truth value."""
    if np.asarray(value).dtype.kind != "f":
        return 1.0 if value > 0 else -1.0
    return FAILED if math.isnan(value) else float(value)


@overload(_convert_to_margin, strict=False)  # type: ignore[untyped-decorator]
def _overload_convert_to_margin(value: Any) -> Any:
    if isinstance(value, numba.types.Float):
        return lambda value: FAILED if math.isnan(value) else float(value)
    return lambda value: 1.0 if value > 0 else -1.0


@register_jitable  # type: ignore[untyped-decorator]
def _check_finite(values: Floats) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return 0.0 if math.isfinite(total) else FAILED


def _build_action_decoder(spec: PlantSpec, prepare: Prepare) -> Any:
    """Return a function from a codec action to the value that the user's functions receive."""
    if spec.is_continuous:
        return prepare(lambda action: action)
    if spec.action_values is None:
        action_low = spec.action_low
        return prepare(lambda action: (action_low + action).astype(np.int64))
    action_values = spec.action_values.astype(float if spec.action_values.dtype.kind == "f" else np.int64)
    return prepare(lambda action: action_values[int(action[0])])


def _bind_strength(function: Any, argument_count: int, spec: PlantSpec, translate: Prepare, prepare: Prepare) -> Any:
    """Return `function` as one of (state, action, strengths). It gets the action if `argument_count` is 2."""
    user_function = translate(function)
    if not accepts_strength(function, argument_count):
        if argument_count == 1:
            return prepare(lambda state, action, strengths: user_function(state))
        return prepare(lambda state, action, strengths: user_function(state, action))
    select = prepare((lambda strengths: strengths) if spec.has_named_faults else (lambda strengths: strengths[0]))
    if argument_count == 1:
        return prepare(lambda state, action, strengths: user_function(state, select(strengths)))
    return prepare(lambda state, action, strengths: user_function(state, action, select(strengths)))


def build_step(spec: PlantSpec, translate: Prepare, prepare: Prepare) -> ArrayFunction:
    """Return a function that writes the next state to `output`, and returns FAILED if it is not finite."""
    step = _bind_strength(spec.step, 2, spec, translate, prepare)
    decode_action = _build_action_decoder(spec, prepare)

    def run_step(state: Floats, action: Floats, strengths: Floats, output: Floats) -> float:
        for index in range(len(state)):
            output[index] = state[index]  # `step` may modify its argument.
        _store_values(step(output, decode_action(action), strengths), output)
        return _check_finite(output)  # type: ignore[no-any-return]

    return prepare(run_step)  # type: ignore[no-any-return]


def build_safe(spec: PlantSpec, translate: Prepare, prepare: Prepare) -> ArrayFunction:
    """Return a function whose result is the state's margin, which is negative outside the safe set."""
    safe = translate(spec.safe or (lambda state: True))
    return prepare(lambda state, action, strengths, output: _convert_to_margin(safe(state)))  # type: ignore[no-any-return]


def build_stage(spec: PlantSpec, translate: Prepare, prepare: Prepare) -> ArrayFunction:
    """Return a function that writes the next state to `output`, and returns its cost with the unsafe penalty."""
    run_step = build_step(spec, translate, prepare)
    compute_margin = build_safe(spec, translate, prepare)
    cost = translate(spec.cost)
    decode_action = _build_action_decoder(spec, prepare)

    def run_stage(state: Floats, action: Floats, strengths: Floats, output: Floats) -> float:
        run_step(state, action, strengths, output)
        step_cost = cost(output, decode_action(action))
        if not step_cost >= 0:
            raise ValueError("a cost is negative or not a number")
        penalty = 0.0 if compute_margin(output, action, strengths, output) >= 0 else UNSAFE_STEP_COST
        return min(float(step_cost), MAX_STEP_COST) + penalty

    return prepare(run_stage)  # type: ignore[no-any-return]


def build_backup(spec: PlantSpec, translate: Prepare, prepare: Prepare) -> ArrayFunction:
    """Return a function that writes the user's backup action to `output`, as `step` would receive it."""
    backup = _bind_strength(spec.backup, 1, spec, translate, prepare)

    def run_backup(state: Floats, action: Floats, strengths: Floats, output: Floats) -> float:
        _store_values(backup(state, action, strengths), output)
        return _check_finite(output)  # type: ignore[no-any-return]

    return prepare(run_backup)  # type: ignore[no-any-return]


def validate_functions(spec: PlantSpec) -> None:
    """Call each of the user's functions once, and raise InputError if its result has the wrong size."""
    state = spec.example_state
    action = np.array(spec.noop_action, dtype=float).reshape(-1)
    decoded_action = _build_action_decoder(spec, keep_function)(action)
    strengths = np.ones(len(spec.fault_names))
    step = _bind_strength(spec.step, 2, spec, keep_function, keep_function)
    next_state = np.asarray(step(state.copy(), decoded_action, strengths), dtype=float).ravel()
    if next_state.size != state.size:
        raise InputError(f"step returned {next_state.size} numbers, and the observation has {state.size}")
    if spec.cost:
        float(spec.cost(next_state, decoded_action))
    if spec.safe:
        _convert_to_margin(spec.safe(next_state))
    if spec.backup:
        backup = _bind_strength(spec.backup, 1, spec, keep_function, keep_function)
        backup_action = backup(state.copy(), action, strengths)
        if np.asarray(backup_action).dtype.kind not in "biuf" or np.size(backup_action) != len(spec.action_low):
            raise InputError(
                f"backup returned {backup_action!r}; expected {len(spec.action_low)} number(s), as `step` takes them"
            )
