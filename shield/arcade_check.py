"""The arcade recoverability check: rollouts of one action and then the backup law, under several fault cases.

Each case is one lane, a column of one array. The lanes advance together, in loops that compile to vector instructions.
"""

from typing import NamedTuple

import numpy as np

from lunar_pilot.core.jit import compile_borrowing, compile_inline, compile_kernel
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.shield import arcade_backup as backup
from lunar_pilot.shield.arcade_backup import BackupParameters
from lunar_pilot.shield.arcade_estimator import PENDING_ACTION, POSITION_ERROR, TILT_ERROR, VX_ERROR, VY_ERROR
from lunar_pilot.teachers.arcade.model import (
    KinematicState,
    RotationIntegrals,
    compute_rotation_integrals,
    load_kinematic_state,
    make_kinematic_state,
    predict_step,
    store_kinematic_state,
)
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.physics import FUEL, RADIUS, SECONDS, STEP_SECONDS, TILT, VX, VY, WIDTH, X, Y

VIOLATION_NAMES = ("safe", "terrain", "hard_landing", "out_of_bounds", "fuel", "time", "swerving")
SAFE, TERRAIN, HARD_LANDING, OUT_OF_BOUNDS, NO_FUEL, NO_TIME, SWERVING = range(7)
RUNNING = -1

# Slightly under the declared strengths, which gives a margin that grows with the length of a manoeuvre.
WORST_ENGINE = backup.MIN_ENGINE_STRENGTH - 0.01
WORST_TURN = backup.MIN_TURN_STRENGTH - 0.01

# After `switch_step` steps of its own, a case has the turn strength WORST_TURN and the engine strength `final_engine`.
# `x_sign` and `y_sign` apply the initial state's error bounds: +1 is further along the horizontal motion, or upwards.
# With delay, the pending action turns at the extreme rate that gives the larger |tilt| if `tilt_sign` is +1.
NEVER = -1
FAULT_CASES = np.array(
    [
        # engine, turn, switch_step, final_engine, x_sign, y_sign, tilt_sign
        (WORST_ENGINE, WORST_TURN, NEVER, WORST_ENGINE, 1, -1, 1),
        (WORST_ENGINE, WORST_TURN, 10, 1.0, 1, -1, -1),
        (WORST_ENGINE, 1.0, NEVER, WORST_ENGINE, 1, -1, -1),
        (0.5, 0.6, NEVER, 0.5, -1, -1, -1),
        (0.6, 1.0, 1, 0.6, 1, -1, 1),
        (1.0, 1.0, NEVER, 1.0, -1, 1, -1),
        (1.0, 1.0, 1, 1.0, 1, 1, 1),
        (1.0, 1.0, 1, WORST_ENGINE, 1, -1, 1),
        (1.0, 1.0, 5, WORST_ENGINE, 1, -1, -1),
        (1.0, WORST_TURN, NEVER, 1.0, 1, 1, 1),
        (1.0, WORST_TURN, 15, WORST_ENGINE, 1, -1, 1),
        (1.0, WORST_TURN, 40, WORST_ENGINE, 1, -1, -1),
    ]
)
CASE_ENGINE, CASE_TURN, CASE_SWITCH_STEP, CASE_FINAL_ENGINE, CASE_X_SIGN, CASE_Y_SIGN, CASE_TILT_SIGN = range(7)
LANE_COUNT = len(FAULT_CASES)
WORST_ROTATION, RATED_ROTATION = LANE_COUNT, LANE_COUNT + 1  # rows of the rotation table, after one for each case
LAST_SWITCH_STEP = int(FAULT_CASES[:, CASE_SWITCH_STEP].max())

# The margins cover the fault sequences between the cases, and the substeps within a step.
# How far an actual trajectory can be from every case grows with the manoeuvre. That deviation is a fraction of the
# initial vx and of what the initial tilt adds to it. It offsets each case's vx, and widens each case on both sides.
VX_DEVIATION_FRACTION = 0.04
TILT_DEVIATION_FRACTION = 0.13
INITIAL_DEVIATION_FRACTION = 0.5  # of the deviation, which is added to the error bound of the initial vx
# At a steep tilt the law uses full throttle, so the time of an engine fault moves the trajectory by tens of metres.
STEEP_TILT = 50.0  # degrees
STEEP_TILT_DEVIATION = 0.15  # m/s per degree beyond STEEP_TILT, which widens the cases but does not offset them
DEVIATION_GROWTH_STEPS = 30  # for which the width grows at the deviation's speed
DEVIATION_STEPS = 75  # after which the law has removed it
TERRAIN_MARGIN = 3.0  # m above terrain other than the pad
BOUNDS_MARGIN = 5.0  # m from the sides and the ceiling
VX_MARGIN = 0.4  # m/s at touchdown
DESCENT_RATE_MARGIN = 0.5  # m/s at touchdown
DELAY_TILT_MARGIN = 1.0  # degrees at touchdown, because with delay the law pauses between its last turn steps
FUEL_MARGIN = 5.0  # fuel units
TIME_MARGIN = 15.0  # s
FUEL_FACTOR = 1.05  # by which the real fuel use may exceed a rollout's, besides FUEL_MARGIN
DURATION_FACTOR = 1.1  # likewise for the duration, besides TIME_MARGIN
# On a narrow pad a small disturbance can make the law abort a descent, so both margins are larger there.
NARROW_TOLERANCE = 4.0  # m
NARROW_MARGIN_FACTOR = 2.0
MAX_TILT = 82.0  # degrees, below the tilt at which the law cuts the engine
BRAKING_DECELERATION = backup.MIN_ENGINE_STRENGTH * physics.RATED_THRUST - physics.GRAVITY  # m/s^2
# A rollout must satisfy the landing limits from above the pad to below it, so that the step of contact cannot matter.
CONTACT_ALTITUDE = 0.3  # m
CONTACT_DEPTH = 0.2  # m
TILT_CONE_ALTITUDE = 0.5  # m above which the tilt may exceed the landing limit
TILT_CONE_SLOPE = 8.0  # degrees per m

# Rows of the lane array. A KinematicState starts at STATE, and the RotationIntegrals at ROTATION.
STATE = 0
ROTATION = STATE + len(KinematicState._fields)
FUEL_USED, ENGINE, TURN, THROTTLE, NEXT_TURN, NEXT_THROTTLE = range(ROTATION + 7, ROTATION + 13)
STOP_X, ROUTE_HEIGHT, OBSTACLE_HEIGHT, CAN_LAND, STATUS, ROW_COUNT = range(ROTATION + 13, ROTATION + 19)


class Limits(NamedTuple):
    """The constraints of one check that depend on the pad and on the estimate's error bounds."""

    min_x: float  # m
    max_x: float  # m
    stop_tolerance: float  # m from the pad's centre
    position_error: float  # m
    vx_deviation: float  # m/s
    max_landing_tilt: float  # degrees
    usable_fuel: float
    step_count: int


@compile_inline
def _compute_limits(estimate: Floats, parameters: BackupParameters) -> Limits:
    stop_tolerance = backup.compute_stop_tolerance(parameters)
    margin_factor = NARROW_MARGIN_FACTOR if parameters.tolerance < NARROW_TOLERANCE else 1.0
    usable_seconds = (physics.TIME_LIMIT - margin_factor * TIME_MARGIN - estimate[SECONDS]) / DURATION_FACTOR
    vx_deviation = VX_DEVIATION_FRACTION * abs(estimate[VX])
    vx_deviation += TILT_DEVIATION_FRACTION * backup.UPRIGHT_VX_FACTOR * estimate[TILT] ** 2
    # A pad at the map's edge is exempt from BOUNDS_MARGIN.
    return Limits(
        min(RADIUS + BOUNDS_MARGIN, parameters.pad_centre - stop_tolerance),
        max(WIDTH - RADIUS - BOUNDS_MARGIN, parameters.pad_centre + stop_tolerance),
        stop_tolerance,
        estimate[POSITION_ERROR],
        vx_deviation,
        physics.MAX_LANDING_TILT - max(estimate[TILT_ERROR], DELAY_TILT_MARGIN * parameters.delay),
        (estimate[FUEL] - margin_factor * FUEL_MARGIN) / FUEL_FACTOR,
        int(usable_seconds / STEP_SECONDS),
    )


@compile_kernel
def _compute_case_rotations() -> Floats:
    """Return the RotationIntegrals of each case, of WORST_TURN and of the rated turn, shape (LANE_COUNT + 2, 7)."""
    rotations = np.empty((RATED_ROTATION + 1, 7))
    for index in range(len(rotations)):
        strength = WORST_TURN if index == WORST_ROTATION else 1.0
        strength = FAULT_CASES[index, CASE_TURN] if index < LANE_COUNT else strength
        for column, value in enumerate(compute_rotation_integrals(strength * physics.RATED_TURN_RATE)):
            rotations[index, column] = value
    return rotations


@compile_inline
def _set_strengths(lanes: Floats, lane: int, engine_strength: float, rotation: Floats) -> None:
    lanes[ENGINE, lane] = engine_strength
    for index in range(len(rotation)):
        lanes[ROTATION + index, lane] = rotation[index]


@compile_inline
def _initialize_lanes(
    lanes: Floats, rotations: Floats, estimate: Floats, action: int, delay: float, limits: Limits
) -> None:
    turn, throttle = physics.decode_action(int(estimate[PENDING_ACTION]) if delay else action)
    next_turn, next_throttle = physics.decode_action(action)
    vx_error = estimate[VX_ERROR] + INITIAL_DEVIATION_FRACTION * limits.vx_deviation
    direction = 1.0 if backup.compute_upright_vx(estimate[VX], estimate[TILT]) > 0 else -1.0
    for lane in range(LANE_COUNT):
        x_sign = FAULT_CASES[lane, CASE_X_SIGN] * direction
        y_sign = FAULT_CASES[lane, CASE_Y_SIGN]
        state = make_kinematic_state(
            estimate[X] + x_sign * estimate[POSITION_ERROR],
            estimate[Y] + y_sign * estimate[POSITION_ERROR],
            estimate[VX] + x_sign * vx_error,
            estimate[VY] + y_sign * estimate[VY_ERROR],
            estimate[TILT],
        )
        store_kinematic_state(lanes, STATE, lane, state)
        is_pending_turn_fast = FAULT_CASES[lane, CASE_TILT_SIGN] * turn * estimate[TILT] >= 0
        rotation = rotations[RATED_ROTATION if is_pending_turn_fast else WORST_ROTATION]
        _set_strengths(lanes, lane, FAULT_CASES[lane, CASE_ENGINE], rotation)
        lanes[FUEL_USED, lane] = 0.0
        lanes[TURN, lane] = turn
        lanes[THROTTLE, lane] = throttle
        lanes[NEXT_TURN, lane] = next_turn
        lanes[NEXT_THROTTLE, lane] = next_throttle
        lanes[STATUS, lane] = RUNNING


@compile_inline
def _load_rotation(lanes: Floats, lane: int) -> RotationIntegrals:
    return RotationIntegrals(*load_kinematic_state(lanes, ROTATION, lane)[:])


@compile_inline
def _meets_landing_limits(state: KinematicState, limits: Limits) -> bool:
    is_slow = abs(state.vx) <= physics.MAX_LANDING_VX - VX_MARGIN
    is_slow &= -state.vy <= physics.MAX_LANDING_DESCENT_RATE - DESCENT_RATE_MARGIN
    return is_slow & (abs(state.tilt) <= limits.max_landing_tilt)


@compile_inline
def _predict_lanes(lanes: Floats, lane_count: int, delay: float, limits: Limits) -> None:
    for lane in range(lane_count):
        turn = lanes[TURN, lane]
        throttle = lanes[THROTTLE, lane]
        thrust = throttle * lanes[ENGINE, lane] * physics.RATED_THRUST
        previous_state = load_kinematic_state(lanes, STATE, lane)
        state = predict_step(previous_state, turn, thrust, _load_rotation(lanes, lane))
        store_kinematic_state(lanes, STATE, lane, state)
        lanes[FUEL_USED, lane] += physics.compute_burn_rate(turn, throttle) * STEP_SECONDS
        delayed_state = backup.compensate_delay(state, lanes[NEXT_TURN, lane], lanes[NEXT_THROTTLE, lane], delay)
        lanes[STOP_X, lane] = backup.compute_stop_x(delayed_state)
        can_land = _meets_landing_limits(previous_state, limits) & _meets_landing_limits(state, limits)
        lanes[CAN_LAND, lane] = 1.0 if can_land else 0.0


@compile_borrowing
def _scan_heights(height_map: Floats, left: float, right: float) -> float:
    """Return the maximum local height from `left` to `right`. Each sample covers the width of the hull."""
    max_height = backup.look_up_height(height_map, backup.LOCAL_HEIGHT, right)
    while left < min(right, WIDTH):
        max_height = max(max_height, backup.look_up_height(height_map, backup.LOCAL_HEIGHT, left))
        left = max(0.0, left + 2 * RADIUS)
    return max_height


@compile_borrowing
def _look_up_terrain(lanes: Floats, height_map: Floats, x_deviation: float) -> None:
    """OBSTACLE_HEIGHT covers `x_deviation` and the braking distance on each axis, so a fault that starts now too."""
    for lane in range(LANE_COUNT):
        x = lanes[STATE + X, lane]
        y = lanes[STATE + Y, lane]
        stop_x = lanes[STOP_X, lane]
        height = backup.look_up_route_height(height_map, x, stop_x)
        lanes[ROUTE_HEIGHT, lane] = backup.limit_route_height(height_map, x, y, height)
        left = min(x, stop_x) - x_deviation
        right = max(x, stop_x) + x_deviation
        height = backup.look_up_route_height(height_map, left, right) if x_deviation else height
        braking_distance = min(0.0, lanes[STATE + VY, lane]) ** 2 * (0.5 / BRAKING_DECELERATION)
        # The route's height is an upper bound, so the exact value is needed only where that bound fails.
        if y - RADIUS < height + braking_distance + TERRAIN_MARGIN:
            local_height = _scan_heights(height_map, x - x_deviation, x + x_deviation)
            height = max(local_height + braking_distance, _scan_heights(height_map, left, right))
        lanes[OBSTACLE_HEIGHT, lane] = height


@compile_inline
def _classify_over_pad(
    state: KinematicState, can_land: bool, hold_weight: float, pad_height: float, limits: Limits
) -> float:
    altitude = state.y - RADIUS - pad_height
    cone_height = max(0.0, altitude - TILT_CONE_ALTITUDE - limits.position_error)
    is_hard_landing = (altitude < CONTACT_ALTITUDE + limits.position_error) & (not can_land)
    is_hard_landing |= abs(state.tilt) > physics.MAX_LANDING_TILT + TILT_CONE_SLOPE * cone_height
    # Where the law aborts a landing, it must do so well clear of the pad.
    is_hard_landing |= (hold_weight > 0) & (altitude < TERRAIN_MARGIN * hold_weight)
    status = float(SAFE) if altitude <= -CONTACT_DEPTH - 2 * limits.position_error else float(RUNNING)
    return float(HARD_LANDING) if is_hard_landing else status


@compile_inline
def _classify_state(
    state: KinematicState,
    stop_x: float,
    x_deviation: float,
    obstacle_height: float,
    over_pad_status: float,
    parameters: BackupParameters,
    limits: Limits,
) -> float:
    """Return a violation code, SAFE or RUNNING."""
    is_off_pad = abs(state.x - parameters.pad_centre) + x_deviation > parameters.tolerance
    is_off_pad |= abs(stop_x - parameters.pad_centre) + x_deviation > limits.stop_tolerance
    is_too_low = state.y - RADIUS < obstacle_height + TERRAIN_MARGIN
    is_out_of_bounds = min(state.x, stop_x) - x_deviation < limits.min_x
    is_out_of_bounds |= max(state.x, stop_x) + x_deviation > limits.max_x
    is_out_of_bounds |= state.y > physics.CEILING - BOUNDS_MARGIN

    status = (float(TERRAIN) if is_too_low else float(RUNNING)) if is_off_pad else over_pad_status
    status = float(OUT_OF_BOUNDS) if is_out_of_bounds else status
    return float(SWERVING) if abs(state.tilt) > MAX_TILT else status


@compile_inline
def _control_lanes(
    lanes: Floats, lane_count: int, x_deviation: float, parameters: BackupParameters, limits: Limits
) -> None:
    for lane in range(lane_count):
        pending_turn = lanes[NEXT_TURN, lane]
        pending_throttle = lanes[NEXT_THROTTLE, lane]
        stop_x = lanes[STOP_X, lane]
        state = load_kinematic_state(lanes, STATE, lane)
        delayed_state = backup.compensate_delay(state, pending_turn, pending_throttle, parameters.delay)
        route_height = lanes[ROUTE_HEIGHT, lane]
        _, hold_weight = backup.compute_hold_weights(delayed_state, stop_x, parameters)
        status = _classify_over_pad(state, lanes[CAN_LAND, lane] > 0, hold_weight, parameters.pad_height, limits)
        status = _classify_state(state, stop_x, x_deviation, lanes[OBSTACLE_HEIGHT, lane], status, parameters, limits)
        status = float(NO_FUEL) if lanes[FUEL_USED, lane] > limits.usable_fuel else status
        previous_status = lanes[STATUS, lane]
        lanes[STATUS, lane] = status if previous_status == RUNNING else previous_status

        turn, throttle = backup.compute_controls(delayed_state, pending_turn, stop_x, route_height, parameters)
        lanes[TURN, lane] = pending_turn if parameters.delay else turn
        lanes[THROTTLE, lane] = pending_throttle if parameters.delay else throttle
        lanes[NEXT_TURN, lane] = turn
        lanes[NEXT_THROTTLE, lane] = throttle


@compile_inline
def _combine_statuses(lanes: Floats) -> int:
    """Return a violation code if any lane has one, else RUNNING if any lane is running, else SAFE."""
    min_status = max_status = float(SAFE)
    for lane in range(LANE_COUNT):
        min_status = min(min_status, lanes[STATUS, lane])
        max_status = max(max_status, lanes[STATUS, lane])
    return int(max_status if max_status > SAFE else min_status)


@compile_kernel
def _roll_out(rotations: Floats, estimate: Floats, action: int, height_map: Floats, parameter_row: Floats) -> int:
    parameters = backup.load_parameters(parameter_row)
    limits = _compute_limits(estimate, parameters)
    # LLVM vectorises these loops only if the array's shape is a constant and their trip count is not.
    lanes = np.empty((ROW_COUNT, LANE_COUNT))
    lane_count = len(rotations) - 2
    _initialize_lanes(lanes, rotations, estimate, action, parameters.delay, limits)
    widening_speed = limits.vx_deviation + STEEP_TILT_DEVIATION * max(0.0, abs(estimate[TILT]) - STEEP_TILT)

    for step in range(limits.step_count):
        own_step = step - parameters.delay
        if 0 <= own_step <= LAST_SWITCH_STEP:
            for lane in range(LANE_COUNT):
                if own_step == 0:
                    _set_strengths(lanes, lane, FAULT_CASES[lane, CASE_ENGINE], rotations[lane])
                elif own_step == FAULT_CASES[lane, CASE_SWITCH_STEP]:
                    _set_strengths(lanes, lane, FAULT_CASES[lane, CASE_FINAL_ENGINE], rotations[WORST_ROTATION])
        _predict_lanes(lanes, lane_count, parameters.delay, limits)
        growth_steps = min(step + 1, DEVIATION_GROWTH_STEPS) if step < DEVIATION_STEPS else 0
        x_deviation = widening_speed * growth_steps * STEP_SECONDS
        _look_up_terrain(lanes, height_map, x_deviation)
        _control_lanes(lanes, lane_count, x_deviation, parameters, limits)
        status = _combine_statuses(lanes)
        if status != RUNNING:
            return status
    return NO_TIME


@compile_kernel
def check_actions(
    estimates: Floats, env_indices: Ints, actions: Ints, height_maps: Floats, parameters: Floats, codes: Ints
) -> None:
    """Check whether the backup law lands after each action.

    Args:
        estimates: From `BoundedErrorEstimator`, shape (batch_size, ESTIMATE_SIZE).
        env_indices: Each estimate's index into `height_maps` and `parameters`, shape (batch_size,).
        actions: Shape (batch_size,).
        height_maps: From `build_height_maps`.
        parameters: One `BackupParameters` per row, shape (episode_count, 5).
        codes: The output, indices into VIOLATION_NAMES, shape (batch_size,).
    """
    rotations = _compute_case_rotations()
    for index, env_index in enumerate(env_indices):
        codes[index] = _roll_out(
            rotations, estimates[index], actions[index], height_maps[env_index], parameters[env_index]
        )
