"""How a user's plant appears in reports and replays."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from lunar_pilot.core.records import Floats
from lunar_pilot.tasks.plant.fingerprint import ignore_changes
from lunar_pilot.tasks.plant.validation import ValidatedPlant
from lunar_pilot.tasks.rendering import ReportConfig, SafeLimits

PROBE_DISTANCES = 1e-6 * 4.0 ** np.arange(21)  # up to 1e6, in the field's own unit
BISECTION_COUNT = 32
LIMIT_DIGITS = 6
LIMIT_TOLERANCE = 1e-5  # relative
PROBE_SHIFT = 0.01  # how far the second probe moves a field that has no limit, in its own unit


def _find_limit(is_safe: Callable[[Floats], bool], state: Floats, index: int, direction: int) -> float | None:
    """Return the value at which `state[index]`, moved in `direction`, first leaves the safe set, if it does."""

    def is_safe_at(distance: float) -> bool:
        moved_state = state.copy()
        moved_state[index] += direction * distance
        return is_safe(moved_state)

    inside = 0.0
    for outside in PROBE_DISTANCES.tolist():
        if not is_safe_at(outside):
            break
        inside = outside
    else:
        return None
    for _ in range(BISECTION_COUNT):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if is_safe_at(middle) else (inside, middle)
    return float(state[index] + direction * inside)


def find_safe_limits(is_safe: Callable[[Floats], bool], field_names: list[str], state: Floats) -> SafeLimits:
    """Find the safe set's constant bounds on single fields, by bisection along each axis.

    A bound that moves when the other fields do can't be drawn as a line, so it is left out.

    Args:
        is_safe: Tests a state of shape (field_count,).
        field_names: The names of a state's entries.
        state: A safe state to search from. If it is not safe, no limits are found.
    """
    if not is_safe(state):
        return {}
    limits = [[_find_limit(is_safe, state, index, direction) for direction in (-1, 1)] for index in range(len(state))]
    shifts = np.full(len(state), PROBE_SHIFT)
    for index, (low, high) in enumerate(limits):
        if (limit := low if high is None else high) is not None:
            shifts[index] = (limit - state[index]) / (2 * len(state))  # small enough to stay inside a convex set

    def keep_if_constant(index: int, direction: int, limit: float | None) -> float | None:
        if limit is None or not is_safe(state + shifts):
            return None
        second_limit = _find_limit(is_safe, state + shifts, index, direction)
        tolerance = LIMIT_TOLERANCE * abs(limit - state[index])
        if second_limit is None or abs(second_limit - limit) > tolerance:
            return None
        return 0.0 if abs(limit) < tolerance else float(f"{limit:.{LIMIT_DIGITS}g}")

    constant_limits = {
        name: [keep_if_constant(index, -1, low), keep_if_constant(index, 1, high)]
        for index, (name, (low, high)) in enumerate(zip(field_names, limits, strict=True))
    }
    return {name: bounds for name, bounds in constant_limits.items() if bounds != [None, None]}


def _probe_safe_set(plant: ValidatedPlant) -> SafeLimits:
    if not (safe := plant.definition.safe):
        return {}

    def is_safe(state: Floats) -> bool:
        result = safe(state.copy())
        return bool(result >= 0 if isinstance(result, float | np.floating) else result)

    # The probe visits states that no episode does, where `safe` may be undefined. The plots then have no limits.
    try:
        with ignore_changes(plant.definition), np.errstate(all="ignore"):
            return find_safe_limits(is_safe, list(plant.layout.units), plant.example_state)
    except ArithmeticError, ValueError, IndexError:
        return {}


def build_report_config(plant: ValidatedPlant) -> ReportConfig:
    definition = plant.definition
    test = "passes the plant's success test" if definition.success else "reaches the plant's threshold of return"
    safety_condition = ", and never leaves the safe set" if definition.safe else ""
    return ReportConfig(
        success_rule=f"A flight has succeeded if it {test}{safety_condition}.",
        estimates=dict(zip(plant.parameters.worst, plant.feature_names.strengths, strict=False)),
        setpoints=tuple(plant.setpoints),
        get_safe_limits=cache(partial(_probe_safe_set, plant)),
    )
