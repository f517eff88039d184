"""Plans that extend to the ground, for initial states that a short horizon cannot recover.

A lander that moves fast towards the screen's edge must tilt far, burn, and begin to tilt back long before the cost
falls. A recovery plan is therefore a few timed segments followed by the backup law, scored by how the episode ends.
"""

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel, run_in_threads
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.teachers.gym.backup import (
    SCREEN_HALF_WIDTH,
    is_below_terrain,
    select_airborne_action,
    select_ground_action,
)
from lunar_pilot.teachers.gym.estimator import (
    DISTURBANCE_X,
    RATED_ACCELERATION,
    get_dynamics,
    get_ground_contacts,
    get_state,
    has_ground_contact,
)
from lunar_pilot.teachers.gym.model import (
    COAST,
    LEFT,
    MAIN,
    RIGHT,
    TILT,
    VX,
    VY,
    DynamicsParameters,
    State,
    X,
    Y,
    decode_action,
    predict_state,
    replace_main_acceleration,
)

NO_OVERRIDE = -1
WORST_STRENGTH = 0.7
THRUST_NOISE_MARGIN = 0.015  # the fraction of rated thrust that noise may remove, averaged over a descent
WORST_ACCELERATION = (WORST_STRENGTH - THRUST_NOISE_MARGIN) * RATED_ACCELERATION
MAX_ROLLOUT_STEPS = 450
MIN_PLANNING_ALTITUDE = 1.0  # m

# A touchdown within these limits costs nothing.
MAX_TOUCHDOWN_OFFSET = 0.5  # m
MAX_TOUCHDOWN_VX = 0.6  # m/s
MAX_TOUCHDOWN_DESCENT_RATE = 1.4  # m/s
MAX_TOUCHDOWN_TILT = 0.15  # rad
# Weights, relative to 1 m/s of excess descent rate.
HORIZONTAL_WEIGHT = 0.3  # per m and per m/s
TILT_WEIGHT = 3  # per rad
OFF_SCREEN_WEIGHT = 20  # per m
EARLY_CONTACT_COST = 5  # for ground contact before the last segment ends
WORST_ENGINE_WEIGHT = 0.5  # of the rollout in which the engine fails after the last segment
DURATION_WEIGHT = 1e-3  # per step. Shorter segments win a tie, so that a recovery ends.
NO_COST_LIMIT = 1e30

# A plan is the number of steps in each segment, and then its direction: -1 swaps LEFT and RIGHT.
SEGMENT_ACTIONS = (LEFT, MAIN, RIGHT, MAIN)
SEGMENT_COUNT = len(SEGMENT_ACTIONS)
DIRECTION = SEGMENT_COUNT
PLAN_SIZE = SEGMENT_COUNT + 1

# Fixed random tables keep episodes reproducible. The order of the draws determines their values.
_rng = np.random.default_rng(0)
INITIAL_DURATIONS = (_rng.random((160, SEGMENT_COUNT)) * (24, 60, 16, 40)).astype(np.int64)
PERTURBATIONS = np.rint(_rng.normal(size=(997, SEGMENT_COUNT)) * _rng.choice([0, 1, 4], (997, SEGMENT_COUNT))).astype(
    np.int64
)
PERTURBATIONS_PER_STEP = 60
SHORT_PLAN_DIVISOR = 4  # one row of INITIAL_DURATIONS in this many is shortened by the same factor


@compile_inline
def _compute_touchdown_cost(state: State) -> float:
    offset_excess = max(0.0, abs(state[X]) - MAX_TOUCHDOWN_OFFSET)
    vx_excess = max(0.0, abs(state[VX]) - MAX_TOUCHDOWN_VX)
    descent_excess = max(0.0, -state[VY] - MAX_TOUCHDOWN_DESCENT_RATE)
    tilt_excess = max(0.0, abs(state[TILT]) - MAX_TOUCHDOWN_TILT)
    return HORIZONTAL_WEIGHT * (offset_excess + vx_excess) + descent_excess + TILT_WEIGHT * tilt_excess


@compile_inline
def _compute_off_screen_cost(max_offset: float) -> float:
    return OFF_SCREEN_WEIGHT * max(0.0, max_offset - SCREEN_HALF_WIDTH)


@compile_inline
def _get_segment_action(plan: Ints, segment_index: int) -> int:
    action = SEGMENT_ACTIONS[segment_index]
    return LEFT + RIGHT - action if plan[DIRECTION] < 0 and action != MAIN else action


@compile_kernel
def _simulate_segments(state: State, dynamics: DynamicsParameters, plan: Ints) -> tuple[State, float, bool]:
    """Return the final state, the largest |x|, and whether ground contact ended the simulation early."""
    max_offset = 0.0
    for segment_index in range(SEGMENT_COUNT):
        main_duty, side_duty = decode_action(_get_segment_action(plan, segment_index))
        for _ in range(plan[segment_index]):
            state = predict_state(state, main_duty, side_duty, dynamics)
            max_offset = max(max_offset, abs(state[X]))
            if is_below_terrain(state):
                return state, max_offset, True
    return state, max_offset, False


@compile_kernel
def _compute_rollout_cost(state: State, dynamics: DynamicsParameters, max_offset: float, cost_limit: float) -> float:
    """Return the cost of following the backup law to the ground. Stops early once the cost exceeds `cost_limit`."""
    for _ in range(MAX_ROLLOUT_STEPS):
        if is_below_terrain(state) or _compute_off_screen_cost(max_offset) > cost_limit:
            break
        main_duty, side_duty = decode_action(select_airborne_action(state, dynamics.disturbance_x))
        state = predict_state(state, main_duty, side_duty, dynamics)
        max_offset = max(max_offset, abs(state[X]))
    return _compute_touchdown_cost(state) + _compute_off_screen_cost(max_offset)


@compile_kernel
def _compute_plan_cost(state_estimate: Floats, plan: Ints, cost_limit: float) -> float:
    """Return the plan's cost if it is below `cost_limit`, and otherwise some value that is not below `cost_limit`."""
    duration_cost = DURATION_WEIGHT * float(plan[:SEGMENT_COUNT].sum())
    if duration_cost >= cost_limit:
        return cost_limit
    dynamics = get_dynamics(state_estimate)
    state, max_offset, has_contact = _simulate_segments(get_state(state_estimate), dynamics, plan)
    if has_contact:
        contact_cost = EARLY_CONTACT_COST + _compute_touchdown_cost(state) + _compute_off_screen_cost(max_offset)
        return contact_cost + WORST_ENGINE_WEIGHT * contact_cost + duration_cost

    nominal_cost = _compute_rollout_cost(state, dynamics, max_offset, cost_limit)
    if nominal_cost + duration_cost >= cost_limit:
        return cost_limit
    worst_dynamics = replace_main_acceleration(dynamics, WORST_ACCELERATION)
    remaining_cost = (cost_limit - nominal_cost) / WORST_ENGINE_WEIGHT
    worst_cost = _compute_rollout_cost(state, worst_dynamics, max_offset, remaining_cost)
    return nominal_cost + WORST_ENGINE_WEIGHT * worst_cost + duration_cost


@compile_kernel
def _keep_cheaper_plan(state_estimate: Floats, plan: Ints, plan_cost: float, candidate: Ints) -> float:
    """Copy `candidate` into `plan` if it costs less than `plan_cost`. Return the lower cost."""
    candidate_cost = _compute_plan_cost(state_estimate, candidate, plan_cost)
    if candidate_cost >= plan_cost:
        return plan_cost
    for column in range(PLAN_SIZE):
        plan[column] = candidate[column]
    return candidate_cost


@compile_kernel
def _improve_plan(state_estimate: Floats, plan: Ints, step_index: int) -> None:
    """Improve `plan` in place by random search. An empty plan first tries INITIAL_DURATIONS in both directions."""
    plan_cost = _compute_plan_cost(state_estimate, plan, NO_COST_LIMIT)
    candidate = plan.copy()
    initial_count = 0 if plan[:SEGMENT_COUNT].any() else 2 * len(INITIAL_DURATIONS)
    for attempt in range(initial_count):
        row = attempt // 2
        divisor = 1 if row % SHORT_PLAN_DIVISOR else SHORT_PLAN_DIVISOR
        for segment_index in range(SEGMENT_COUNT):
            candidate[segment_index] = INITIAL_DURATIONS[row, segment_index] // divisor
        candidate[DIRECTION] = -1 if attempt % 2 else 1
        plan_cost = _keep_cheaper_plan(state_estimate, plan, plan_cost, candidate)

    candidate[DIRECTION] = plan[DIRECTION]
    for attempt in range(initial_count, initial_count + PERTURBATIONS_PER_STEP):
        row = (step_index * PERTURBATIONS_PER_STEP + attempt) % len(PERTURBATIONS)
        for segment_index in range(SEGMENT_COUNT):
            candidate[segment_index] = max(0, plan[segment_index] + PERTURBATIONS[row, segment_index])
        plan_cost = _keep_cheaper_plan(state_estimate, plan, plan_cost, candidate)


@compile_kernel
def _can_backup_land(state_estimate: Floats) -> bool:
    worst_dynamics = replace_main_acceleration(get_dynamics(state_estimate), WORST_ACCELERATION)
    return _compute_rollout_cost(get_state(state_estimate), worst_dynamics, 0.0, 0.0) == 0


@compile_kernel
def _pop_next_action(state_estimate: Floats, plan: Ints) -> int:
    """Remove and return the plan's first action, or return the backup law's if the plan is empty."""
    for segment_index in range(SEGMENT_COUNT):
        if plan[segment_index]:
            plan[segment_index] -= 1
            return _get_segment_action(plan, segment_index)
    return select_airborne_action(get_state(state_estimate), state_estimate[DISTURBANCE_X])


@compile_kernel
def _select_overrides(state_estimates: Floats, env_indices: Ints, plans: Ints, step_index: int, actions: Ints) -> None:
    for batch_index, env_index in enumerate(env_indices):
        state_estimate = state_estimates[batch_index]
        plan = plans[env_index]
        if has_ground_contact(state_estimate):
            plan[:] = 0
            actions[batch_index] = select_ground_action(state_estimate)
        elif _can_backup_land(state_estimate):
            plan[:] = 0
            actions[batch_index] = NO_OVERRIDE
        else:
            if state_estimate[Y] < MIN_PLANNING_ALTITUDE:
                plan[:] = 0
            else:
                _improve_plan(state_estimate, plan, step_index)
            actions[batch_index] = _pop_next_action(state_estimate, plan)


class RecoveryPlanner:
    """Keeps one recovery plan per episode. Call `select_override_actions` once per step."""

    def __init__(self, episode_count: int) -> None:
        self._plans = np.zeros((episode_count, PLAN_SIZE), dtype=np.int64)
        self._step_index = 0

    def select_override_actions(self, state_estimates: Floats, env_indices: Ints) -> Ints:
        """Choose an action for each episode that has ground contact, or that the backup law alone would not land.

        Args:
            state_estimates: Shape (batch_size, ESTIMATE_SIZE).
            env_indices: Shape (batch_size,).
        Returns:
            The actions, with NO_OVERRIDE for all other episodes, shape (batch_size,).
        """
        actions = np.empty_like(env_indices)

        def select_for_slice(part: slice) -> None:
            _select_overrides(state_estimates[part], env_indices[part], self._plans, self._step_index, actions[part])

        run_in_threads(select_for_slice, len(env_indices))
        self._step_index += 1
        return actions


def select_published_overrides(state_estimates: Floats) -> Ints:
    """Return COAST for episodes with ground contact and NO_OVERRIDE for the rest, as the published planners do."""
    return np.where(get_ground_contacts(state_estimates), COAST, NO_OVERRIDE)
