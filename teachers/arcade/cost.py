"""The arcade MPC's references and stage cost. Costs are in the published units for every configuration."""

import math
from typing import NamedTuple

import numpy as np

from lunar_pilot.core.jit import clip, compile_inline, compile_kernel
from lunar_pilot.core.records import Floats
from lunar_pilot.teachers.arcade.guidance import (
    PAD_CENTRE,
    PAD_HEIGHT,
    PAD_TOLERANCE,
    compute_route_height,
    compute_stop_x,
)
from lunar_pilot.teachers.arcade.model import KinematicState
from lunar_pilot.worlds.arcade.physics import CEILING, GRAVITY, RADIUS, VX, VY, X, Y, get_max_terrain_height

FAILURE_COST = 1000.0  # of a plan that crashes or leaves the bounds
# Cost rates, per second.
OFFSET_COST = 0.005  # per m^2
VX_COST = 0.4  # per (m/s)^2
VY_COST = 2.0  # per (m/s)^2
TILT_COST = 0.02  # per degree^2
PROXIMITY_COST = 0.05  # per m^2 of clearance below PROXIMITY_RANGE, while off the pad
THROTTLE_COST = 0.05  # at full throttle

PROXIMITY_RANGE = 40.0  # m
ROUTE_CLEARANCE = 30.0  # m that the conservative references keep above the terrain on the route
CLIMB_RATE = 3.0  # m/s, below that clearance
MIN_CRUISE_SPEED = 1.0  # m/s, below the terrain on the route
CRUISE_GAIN = 0.5  # m/s of cruise speed per m above that terrain
MAX_DESCENT_RATE = 12.0  # m/s
TILT_GAIN = 12.0  # degrees per m/s of vx error
DETOUR_GAIN = 0.15  # 1/s
NO_DETOUR = -1e3  # m, a `detour_altitude` that never binds
MIN_BRAKING_HEIGHT = 0.05  # m, so that the braking curve never demands a hover

# Within PRECISION_RANGE of a pad with a smaller tolerance, the horizontal gains and costs grow as the error shrinks.
PRECISION_RANGE = 4.0  # m
MAX_PRECISION = 8.0

# Where the route's terrain exceeds TALL_ROUTE_HEIGHT, the lander climbs faster and stops its approach short of it.
TALL_ROUTE_HEIGHT = 150.0  # m
CLIMB_DECELERATION = 0.6  # m/s^2
MAX_CLIMB_ERROR = 2.0  # m/s by which the reference may exceed vy, so that a weak engine still steers
APPROACH_DECELERATION = 0.2  # m/s^2
OBSTACLE_DISTANCE = 25.0  # m at which an approach stops
OBSTACLE_CLEARANCE = 20.0  # m below the hull from which terrain is an obstacle
PROBE_SPACING = 10.0  # m
MAX_FLOOR_Y = CEILING - 6.0  # m, the highest y that a route demands


class ReferenceParameters(NamedTuple):
    """The references that one plan tracks."""

    floor_altitude: float  # m above the pad at which the descent ends
    detour_altitude: float  # m above the pad to hold while off the pad
    descent_gain: float  # m/s per m above `floor_altitude`
    min_descent_rate: float  # m/s; a negative value allows a climb
    deceleration: float  # m/s^2 that the descent profile assumes
    usable_thrust: float  # m/s^2 of the estimated thrust that it assumes instead, if that brakes harder
    cruise_speed: float  # m/s
    max_tilt: float  # degrees
    offset_gain: float  # m/s of reference vx per m from the pad's centre
    tilt_gain: float  # degrees per m/s of vx error
    proximity_range: float  # m
    offset_cost: float  # per second and m^2
    vx_cost: float  # per second and (m/s)^2
    turn_cost: float  # per second of turning


# One row per objective. Hovering burns most of the fuel, so `thrifty` is not slow: it saves fuel by turning less.
OBJECTIVES = (None, "quick", "thrifty")
OBJECTIVE_PARAMETERS = np.array(
    [
        # descent_gain, min_descent_rate, deceleration, cruise_speed, max_tilt, offset_gain, turn_cost
        (0.25, 1.0, 0.22, 10.0, 24.0, 0.15, 0.0),
        (0.6, 1.8, 0.24, 15.0, 28.0, 0.15, 0.0),
        (0.3, 1.2, 0.23, 12.0, 18.0, 0.1, 3.0),
    ]
)


@compile_inline
def compute_published_references(thrust: float) -> ReferenceParameters:
    """Return the published references for an estimated `thrust` in m/s^2."""
    return ReferenceParameters(
        floor_altitude=0.0,
        detour_altitude=120.0,
        descent_gain=0.12,
        min_descent_rate=0.7,
        deceleration=0.2,
        usable_thrust=0.7 * thrust,
        cruise_speed=10.0,
        max_tilt=30.0,
        offset_gain=0.15,
        tilt_gain=TILT_GAIN,
        proximity_range=PROXIMITY_RANGE,
        offset_cost=OFFSET_COST,
        vx_cost=VX_COST,
        turn_cost=0.0,
    )


@compile_kernel
def _compute_approach_speed(segments: Floats, x: float, bottom: float, pad_centre: float) -> float:
    """Return the speed towards the pad from which the lander can stop before terrain that it has not yet cleared."""
    free_distance = 0.0
    while free_distance < abs(pad_centre - x):
        probe_x = x + math.copysign(free_distance + PROBE_SPACING, pad_centre - x)
        if get_max_terrain_height(segments, min(x, probe_x), max(x, probe_x)) > bottom - OBSTACLE_CLEARANCE:
            break
        free_distance += PROBE_SPACING
    speed = math.sqrt(2 * APPROACH_DECELERATION * max(0.0, free_distance - OBSTACLE_DISTANCE))
    is_route_clear = get_max_terrain_height(segments, min(x, pad_centre), max(x, pad_centre)) < bottom
    return max(speed, MIN_CRUISE_SPEED) if is_route_clear else speed


@compile_inline
def _compute_climb_rate(remaining_height: float, vy: float) -> float:
    stoppable_rate = math.sqrt(2 * CLIMB_DECELERATION * max(0.0, remaining_height))
    return max(CLIMB_RATE, min(stoppable_rate, vy + MAX_CLIMB_ERROR))


@compile_kernel
def compute_conservative_references(
    estimate: Floats, target: Floats, segments: Floats, objective_index: int
) -> ReferenceParameters:
    """Descend no faster than a x0.4 engine can brake, and stay above the route's terrain until over the pad.

    Args:
        estimate: One state estimate, shape (10,).
        target: One row of `stack_targets`, shape (3,).
        segments: Terrain segments, shape (segment_count, 4).
        objective_index: An index into OBJECTIVES.
    """
    parameters = OBJECTIVE_PARAMETERS[objective_index]
    descent_gain, min_descent_rate, deceleration, cruise_speed, max_tilt, offset_gain, turn_cost = parameters
    x = estimate[X]
    bottom = estimate[Y] - RADIUS
    pad_centre = target[PAD_CENTRE]
    max_offset = max(abs(x - pad_centre), abs(compute_stop_x(x, estimate[VX]) - pad_centre))
    # 0 within half of the pad's tolerance, and 1 beyond all of it.
    off_pad_weight = clip(2 * max_offset / target[PAD_TOLERANCE] - 1, 0.0, 1.0)
    route_height = compute_route_height(segments, pad_centre, x, estimate[VX])
    headroom = MAX_FLOOR_Y - RADIUS - route_height
    floor_altitude = off_pad_weight * (route_height - target[PAD_HEIGHT] + min(ROUTE_CLEARANCE, headroom))
    precision = clip(PRECISION_RANGE / max(target[PAD_TOLERANCE], max_offset), 1.0, MAX_PRECISION)
    gain_scale = math.sqrt(precision)
    offset_cost = OFFSET_COST * precision**2 * gain_scale

    speed_limit = CRUISE_GAIN * (bottom - route_height)
    if route_height > TALL_ROUTE_HEIGHT and speed_limit < cruise_speed:
        speed_limit = max(speed_limit, _compute_approach_speed(segments, x, bottom, pad_centre))
        climb_rate = _compute_climb_rate(target[PAD_HEIGHT] + floor_altitude - bottom, estimate[VY])
        # Far from the pad, the quadratic offset cost would outweigh the speed limit.
        offset_cost *= OBSTACLE_DISTANCE / max(OBSTACLE_DISTANCE, max_offset)
    else:
        speed_limit = max(speed_limit, MIN_CRUISE_SPEED)
        climb_rate = CLIMB_RATE

    return ReferenceParameters(
        floor_altitude=floor_altitude,
        detour_altitude=NO_DETOUR,
        descent_gain=descent_gain,
        min_descent_rate=min_descent_rate - off_pad_weight * (min_descent_rate + climb_rate),
        deceleration=deceleration,
        usable_thrust=0.0,
        cruise_speed=min(speed_limit, cruise_speed),
        max_tilt=max_tilt,
        offset_gain=offset_gain * gain_scale,
        tilt_gain=TILT_GAIN * gain_scale,
        proximity_range=min(PROXIMITY_RANGE, headroom),
        offset_cost=offset_cost,
        vx_cost=VX_COST * precision * gain_scale,
        turn_cost=turn_cost,
    )


@compile_inline
def _compute_reference_vy(altitude: float, cos_tilt: float, is_off_pad: bool, references: ReferenceParameters) -> float:
    height = altitude - references.floor_altitude
    reference_vy = -clip(references.descent_gain * height, references.min_descent_rate, MAX_DESCENT_RATE)
    detour_vy = max(reference_vy, DETOUR_GAIN * (references.detour_altitude - altitude))
    deceleration = max(references.deceleration, references.usable_thrust * cos_tilt - GRAVITY)
    braking_vy = -math.sqrt(2 * deceleration * max(MIN_BRAKING_HEIGHT, height))
    return max(detour_vy if is_off_pad else reference_vy, braking_vy)


@compile_inline
def compute_cost_rate(
    state: KinematicState,
    offset: float,
    altitude: float,
    clearance: float,
    is_off_pad: bool,
    references: ReferenceParameters,
) -> float:
    """Return the cost per second of `state`, without the action's cost.

    Args:
        state: The predicted state.
        offset: Metres from the pad's centre.
        altitude: Metres from the pad's height up to the hull, at least 0.
        clearance: Metres from the terrain up to the hull.
        is_off_pad: Whether `offset` exceeds the pad's tolerance.
        references: The plan's references.
    """
    reference_vx = clip(-references.offset_gain * offset, -references.cruise_speed, references.cruise_speed)
    reference_tilt = clip(references.tilt_gain * (reference_vx - state.vx), -references.max_tilt, references.max_tilt)
    reference_vy = _compute_reference_vy(altitude, state.cos_tilt, is_off_pad, references)
    rate = references.offset_cost * offset**2 + references.vx_cost * (state.vx - reference_vx) ** 2
    rate += VY_COST * (state.vy - reference_vy) ** 2
    rate += TILT_COST * (state.tilt - reference_tilt) ** 2
    return rate + (PROXIMITY_COST * max(0.0, references.proximity_range - clearance) ** 2 if is_off_pad else 0.0)
