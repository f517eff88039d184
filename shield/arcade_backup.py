"""The arcade backup law: state feedback that lands with the weakest declared engine and turn rate.

It demands no more than those can deliver, and switches the throttle on the error in vy. So it needs no parameter
estimate, and follows nearly the same trajectory for any strengths in the declared range.
"""

import math
from typing import NamedTuple

import numpy as np

from lunar_pilot.core.jit import clip, compile_inline, compile_kernel
from lunar_pilot.core.records import Floats
from lunar_pilot.teachers.arcade.model import KinematicState
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.physics import CEILING, GRAVITY, RADIUS, STEP_SECONDS, WIDTH

# The declared range of faults, as fractions of the rated strength.
MIN_ENGINE_STRENGTH = 0.4
MIN_TURN_STRENGTH = 0.3

# Rows of a height map, which has one column per metre of x.
LOCAL_HEIGHT, ROUTE_HEIGHT, PATH_HEIGHT, HEIGHT_ROW_COUNT = range(4)
SIDE_MARGIN = 3.0  # m by which a height map widens the hull on each side

# The law holds above the terrain until the lander is over the pad and slow. Each condition ramps over a range.
OFF_PAD_RAMP = (0.7, 1.0)  # fractions of the tolerance
HOLD_SPEED_RAMP = (1.0, 1.5)  # m/s
ABORT_ALTITUDE_RAMP = (1.0, 2.5)  # m; below it, the law aborts a landing only beyond the stop tolerance
MAX_STOP_ALLOWANCE = 1.0  # m by which the stop tolerance exceeds the tolerance
STOP_ALLOWANCE_FRACTION = 0.3  # of the tolerance, if that is less
ROUTE_CLEARANCE = 12.0  # m above the terrain on the route to the pad
SPEED_CLEARANCE = 1.5  # m more per m/s of vx, because braking sideways takes thrust from the descent
OVER_PAD_HOLD_ALTITUDE = 6.0  # m; over the pad, the law climbs no higher than this to hold
MAX_HOLD_Y = CEILING - 12.0  # m

# Vertical control.
ALTITUDE_GAIN = 0.4  # 1/s
DESCENT_DECELERATION = 0.22  # m/s^2
CLIMB_DECELERATION = 0.6  # m/s^2
TOUCHDOWN_RATE = 1.3  # m/s
MAX_VERTICAL_SPEED = 13.0  # m/s
FULL_THROTTLE_ERROR = 0.25  # m/s below the reference vy
MIN_THRUST_COS = 0.05  # the engine is off beyond about 87 degrees of tilt

# Horizontal control.
OFFSET_GAIN = 0.45  # 1/s, at the pad's centre
APPROACH_DECELERATION = 0.3  # m/s^2
APPROACH_LAG = 1.0  # s by which the offset is extrapolated, so that a slow turn causes no overshoot
CRUISE_SPEED = 12.0  # m/s
CLEARANCE_GAIN = 1.0  # m/s of speed limit per m above the route's terrain
CENTRING_SPEED = 1.0  # m/s that is always allowed within one hull radius of the pad
FINAL_SPEED = 0.3  # m/s at touchdown
FINAL_SPEED_SLOPE = 0.03  # m/s per m of altitude
STOPPING_DECELERATION = 0.5  # m/s^2
STOPPING_LAG = 1.0  # s
STEERING_THRESHOLD = 6.0  # degrees * m/s, for the product of tilt and vx error
STEERING_THRESHOLD_SLOPE = 3.0  # degrees * m/s per m of tolerance, which limits the threshold on a narrow pad
HARD_STEERING_FACTOR = 2.0  # times the threshold, beyond which horizontal control has priority over vertical
ADVERSE_DESCENT_RATE = 0.8  # m/s, while thrust would increase the vx error
STEERING_VY_ALLOWANCE = 2.0  # m/s above the reference vy

# Tilt control.
TURN_STEP = physics.RATED_TURN_RATE * STEP_SECONDS  # degrees
FINE_TILT_GAIN = 70.0  # degrees per m/s of vx error, for a small error
COARSE_TILT_GAIN = 18.0  # degrees per m/s, beyond FINE_TILT
FINE_TILT = 4.0  # degrees
MAX_TILT = 24.0  # degrees
BRAKING_TILT = 17.0  # degrees, the limit while the engine is needed for vy and vx must fall
ACCELERATING_TILT = 9.0  # degrees, the same limit while vx must rise
TILT_REDUCTION_GAIN = 6.0  # degrees per m/s below the reference vy
FLARE_DISTANCE = 1.7  # m from the pad within which the tilt is limited to `touchdown_tilt`
FLARE_SLOPE = 3.0  # degrees per m beyond FLARE_DISTANCE

# A pending action is extrapolated with the middle of each declared range.
MEAN_THRUST = physics.RATED_THRUST * (1 + MIN_ENGINE_STRENGTH) / 2  # m/s^2
MEAN_TURN_STEP = TURN_STEP * (1 + MIN_TURN_STRENGTH) / 2  # degrees
# The vx that a hovering lander gains while it turns upright at the minimum turn rate, in m/s per degree^2 of tilt.
UPRIGHT_VX_FACTOR = math.radians(GRAVITY) / (2 * MIN_TURN_STRENGTH * physics.RATED_TURN_RATE)


class BackupParameters(NamedTuple):
    """What the law needs to know about one episode."""

    pad_centre: float  # m
    pad_height: float  # m
    tolerance: float  # m from `pad_centre` within which the law may touch down
    touchdown_tilt: float  # degrees, the limit of the reference tilt near the pad
    delay: float  # steps: 0 or 1


@compile_inline
def load_parameters(row: Floats) -> BackupParameters:
    """Convert one row of an array of `BackupParameters`."""
    return BackupParameters(row[0], row[1], row[2], row[3], row[4])


@compile_kernel
def build_height_maps(terrains: Floats, pad_centres: Floats) -> Floats:
    """Tabulate the maximum terrain height near each x, and between each x and the pad.

    LOCAL_HEIGHT and ROUTE_HEIGHT include the hull and SIDE_MARGIN on both sides. PATH_HEIGHT has no margin: it extends
    from the pad's centre to the far side of the hull, at the column's edge that is nearer to the pad.

    Args:
        terrains: Terrain segments, shape (episode_count, segment_count, 4).
        pad_centres: Shape (episode_count,).
    Returns:
        Shape (episode_count, HEIGHT_ROW_COUNT, WIDTH + 1).
    """
    column_count = int(WIDTH) + 1
    height_maps = np.empty((len(terrains), HEIGHT_ROW_COUNT, column_count))
    for index in range(len(terrains)):
        route_heights = height_maps[index, ROUTE_HEIGHT]
        pad_column = int(pad_centres[index])
        for column in range(column_count):
            height = physics.get_max_terrain_height(terrains[index], column - SIDE_MARGIN, column + 1 + SIDE_MARGIN)
            height_maps[index, LOCAL_HEIGHT, column] = height
            route_heights[column] = height
            left = column + 1.0 if column < pad_column else pad_centres[index] + RADIUS
            right = pad_centres[index] - RADIUS if column < pad_column else column
            height_maps[index, PATH_HEIGHT, column] = physics.get_max_terrain_height(terrains[index], left, right)
        for column in range(pad_column + 1, column_count):
            route_heights[column] = max(route_heights[column], route_heights[column - 1])
        for column in range(pad_column - 1, -1, -1):
            route_heights[column] = max(route_heights[column], route_heights[column + 1])
    return height_maps


@compile_inline
def look_up_height(height_map: Floats, row: int, x: float) -> float:
    """Return the value at `x` of one `row` of `height_map`, shape (HEIGHT_ROW_COUNT, WIDTH + 1)."""
    return float(height_map[row, np.uint64(np.int64(clip(x, 0.0, WIDTH)))])


@compile_inline
def look_up_route_height(height_map: Floats, x: float, stop_x: float) -> float:
    """Return the maximum terrain height between the pad and both `x` and `stop_x`."""
    return max(look_up_height(height_map, ROUTE_HEIGHT, x), look_up_height(height_map, ROUTE_HEIGHT, stop_x))


@compile_inline
def limit_route_height(height_map: Floats, x: float, y: float, route_height: float) -> float:
    """Return the terrain height that the law must clear, given the result of `look_up_route_height`.

    Terrain that is not between the lander and the pad stops a descent, but commands no climb. Otherwise one more metre
    of overshoot towards a cliff would add a climb to its top, and the check could not bound the duration.
    """
    hold_height = y - RADIUS - ROUTE_CLEARANCE
    return route_height if route_height < hold_height else max(look_up_height(height_map, PATH_HEIGHT, x), hold_height)


@compile_inline
def compensate_delay(state: KinematicState, turn: float, throttle: float, delay: float) -> KinematicState:
    """Extrapolate `state` over `delay` steps of the pending `turn` and `throttle`, to first order."""
    duration = delay * STEP_SECONDS
    impulse = duration * throttle * MEAN_THRUST
    return KinematicState(
        state.x + duration * state.vx,
        state.y + duration * state.vy,
        state.vx + impulse * state.sin_tilt,
        state.vy + impulse * state.cos_tilt - duration * GRAVITY,
        state.tilt + delay * turn * MEAN_TURN_STEP,
        state.sin_tilt,
        state.cos_tilt,
    )


@compile_inline
def compute_upright_vx(vx: float, tilt: float) -> float:
    """Return the vx that a hovering lander has once it has turned upright at the minimum turn rate."""
    return vx + UPRIGHT_VX_FACTOR * tilt * abs(tilt)


@compile_inline
def compute_stop_x(state: KinematicState) -> float:
    """Return the x at which horizontal braking would end, with the weakest engine and turn rate."""
    upright_vx = compute_upright_vx(state.vx, state.tilt)
    return state.x + upright_vx * (STOPPING_LAG + abs(upright_vx) * (0.5 / STOPPING_DECELERATION))


@compile_inline
def _compute_ramp(value: float, bounds: tuple[float, float]) -> float:
    return clip((value - bounds[0]) * (1 / (bounds[1] - bounds[0])), 0.0, 1.0)


@compile_inline
def compute_stop_tolerance(parameters: BackupParameters) -> float:
    """Return the distance from the pad's centre within which the result of `compute_stop_x` counts as on the pad."""
    return parameters.tolerance + min(MAX_STOP_ALLOWANCE, STOP_ALLOWANCE_FRACTION * parameters.tolerance)


@compile_inline
def compute_hold_weights(state: KinematicState, stop_x: float, parameters: BackupParameters) -> tuple[float, float]:
    """Return two weights in [0, 1]: for being off the pad, and for being either off the pad or too fast to land."""
    max_offset = max(abs(state.x - parameters.pad_centre), abs(stop_x - parameters.pad_centre))
    off_pad_weight = _compute_ramp(max_offset * (1 / parameters.tolerance), OFF_PAD_RAMP)
    speed_weight = _compute_ramp(abs(compute_upright_vx(state.vx, state.tilt)), HOLD_SPEED_RAMP)
    return off_pad_weight, max(off_pad_weight, speed_weight)


@compile_inline
def _compute_abort_weight(state: KinematicState, parameters: BackupParameters) -> float:
    """Return 0 just above the pad. The law has almost no horizontal control there, so an abort would drift off it."""
    weight = _compute_ramp(state.y - RADIUS - parameters.pad_height, ABORT_ALTITUDE_RAMP)
    return weight if abs(state.x - parameters.pad_centre) < compute_stop_tolerance(parameters) else 1.0


@compile_inline
def _compute_reference_vy(
    state: KinematicState, route_height: float, off_pad_weight: float, hold_weight: float, parameters: BackupParameters
) -> float:
    is_over_pad = abs(state.x - parameters.pad_centre) < parameters.tolerance
    altitude = state.y - RADIUS - parameters.pad_height
    altitude = max(altitude, 0.0) if is_over_pad else altitude  # a noisy estimate can be below the pad
    hold_altitude = off_pad_weight * (route_height - parameters.pad_height) + hold_weight * ROUTE_CLEARANCE
    hold_altitude = min(hold_altitude, max(altitude, OVER_PAD_HOLD_ALTITUDE)) if is_over_pad else hold_altitude
    hold_altitude += hold_weight * SPEED_CLEARANCE * abs(state.vx)
    height = altitude - min(hold_altitude, MAX_HOLD_Y - RADIUS - parameters.pad_height)
    deceleration = DESCENT_DECELERATION if height > 0 else CLIMB_DECELERATION
    max_speed = min(math.sqrt(TOUCHDOWN_RATE**2 + 2 * deceleration * abs(height)), MAX_VERTICAL_SPEED)
    return -clip(ALTITUDE_GAIN * height + TOUCHDOWN_RATE * (1 - hold_weight), -max_speed, max_speed)


@compile_inline
def _compute_reference_vx(
    state: KinematicState, route_height: float, off_pad_weight: float, parameters: BackupParameters
) -> float:
    offset = state.x + APPROACH_LAG * state.vx - parameters.pad_centre
    bottom = state.y - RADIUS
    # A constant-deceleration profile, shifted so that its slope at the pad's centre is OFFSET_GAIN.
    shift = APPROACH_DECELERATION / OFFSET_GAIN
    speed = math.sqrt(2 * APPROACH_DECELERATION * abs(offset) + shift * shift) - shift
    # Below the route's terrain the lander climbs vertically, unless it is near the pad.
    min_limit = CENTRING_SPEED if abs(offset) < parameters.tolerance + RADIUS else 0.0
    speed = min(speed, clip(CLEARANCE_GAIN * (bottom - route_height), min_limit, CRUISE_SPEED))
    final_limit = FINAL_SPEED + FINAL_SPEED_SLOPE * max(0.0, bottom - parameters.pad_height)
    # The cube keeps the lander slow in the outer part of a wide pad, where it is already descending.
    speed = min(speed, final_limit + CRUISE_SPEED * off_pad_weight**3)
    return -speed if offset > 0 else speed


@compile_inline
def _compute_turn(
    state: KinematicState, pending_turn: float, vx_error: float, vy_error: float, parameters: BackupParameters
) -> float:
    altitude = state.y - RADIUS - parameters.pad_height
    pad_distance = max(altitude, abs(state.x - parameters.pad_centre) - parameters.tolerance)
    reduced_tilt = BRAKING_TILT if state.vx * vx_error < 0 else ACCELERATING_TILT
    max_tilt = min(
        clip(MAX_TILT - TILT_REDUCTION_GAIN * vy_error, reduced_tilt, MAX_TILT),
        parameters.touchdown_tilt + FLARE_SLOPE * max(0.0, pad_distance - FLARE_DISTANCE),
        FINE_TILT + COARSE_TILT_GAIN * abs(vx_error),
    )
    tilt_error = clip(FINE_TILT_GAIN * vx_error, -max_tilt, max_tilt) - state.tilt
    # The dead band covers the unknown rate of a pending turn, so that no turn overshoots by more than half a step.
    dead_band = TURN_STEP / 2 + (TURN_STEP - MEAN_TURN_STEP) * parameters.delay * abs(pending_turn)
    return (1.0 if tilt_error > dead_band else 0.0) - (1.0 if tilt_error < -dead_band else 0.0)


@compile_inline
def _compute_throttle(state: KinematicState, vx_error: float, vy_error: float, tolerance: float) -> float:
    steering_effect = state.tilt * vx_error  # positive if thrust reduces the vx error
    threshold = min(STEERING_THRESHOLD, STEERING_THRESHOLD_SLOPE * tolerance)
    # While thrust would increase a large vx error, by an amount that depends on the engine, the lander sinks slowly.
    is_thrust_adverse = steering_effect < -HARD_STEERING_FACTOR * threshold
    vy_error = min(vy_error, -ADVERSE_DESCENT_RATE - state.vy) if is_thrust_adverse else vy_error
    # Only thrust accelerates sideways, so half throttle stays on while it reduces the vx error.
    is_braking = (state.vy < 0) & (state.vx * vx_error < 0)
    is_steering = (steering_effect > threshold) & ((vy_error > -STEERING_VY_ALLOWANCE) | is_braking)
    # Half of the weakest engine gives less than STOPPING_DECELERATION, so hard braking takes full throttle.
    is_braking_hard = is_braking & (steering_effect > HARD_STEERING_FACTOR * threshold)
    throttle = 0.5 if (vy_error > 0) | is_steering else 0.0
    throttle = 1.0 if (vy_error > FULL_THROTTLE_ERROR) | is_braking_hard else throttle
    return throttle if state.cos_tilt > MIN_THRUST_COS else 0.0


@compile_inline
def compute_controls(
    state: KinematicState, pending_turn: float, stop_x: float, route_height: float, parameters: BackupParameters
) -> tuple[float, float]:
    """Return the law's turn direction and throttle. Every branch is a select, so that a loop over it vectorises.

    Args:
        state: From `compensate_delay`.
        pending_turn: The turn direction that was passed to `compensate_delay`.
        stop_x: From `compute_stop_x`.
        route_height: From `limit_route_height`.
        parameters: The episode's parameters.
    """
    off_pad_weight, hold_weight = compute_hold_weights(state, stop_x, parameters)
    hold_weight *= _compute_abort_weight(state, parameters)
    off_pad_weight = min(off_pad_weight, hold_weight)
    reference_vx = _compute_reference_vx(state, route_height, off_pad_weight, parameters)
    vx_error = reference_vx - compute_upright_vx(state.vx, state.tilt)
    vy_error = _compute_reference_vy(state, route_height, off_pad_weight, hold_weight, parameters) - state.vy
    turn = _compute_turn(state, pending_turn, vx_error, vy_error, parameters)
    return turn, _compute_throttle(state, vx_error, vy_error, parameters.tolerance)
