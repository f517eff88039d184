"""The arcade lander's dynamics and termination rules.

Units are metres, seconds and degrees. Tilt is positive towards +x.
"""

import math

import numpy as np

from lunar_pilot.core.jit import clip, compile_inline, compile_kernel
from lunar_pilot.core.records import Floats, Ints

GRAVITY = 1.62  # m/s^2
RATED_THRUST = 5.0  # m/s^2 at full throttle
RATED_TURN_RATE = 30.0  # degrees/s
RADIUS = 8.0  # m, of the hull
WIDTH = 1000.0  # m, of every map
CEILING = 750.0  # m

FUEL_CAPACITY = 100.0  # fuel units
ENGINE_BURN_RATE = 0.65  # fuel units/s at full throttle
TURN_BURN_RATE = 0.04  # fuel units/s while turning

SUBSTEP_SECONDS = 0.02
SUBSTEP_COUNT = 10  # per step
STEP_SECONDS = SUBSTEP_SECONDS * SUBSTEP_COUNT
TIME_LIMIT = 180.0  # s
MAX_SUBSTEPS = round(TIME_LIMIT / SUBSTEP_SECONDS)

MAX_LANDING_VX = 2.0  # m/s
MAX_LANDING_DESCENT_RATE = 3.0  # m/s
MAX_LANDING_TILT = 8.0  # degrees

ACTION_COUNT = 9
NOOP_ACTION = 3

# Columns of a lander state. An observation has the same columns, with sensor noise added.
X, Y, VX, VY, TILT, FUEL, SECONDS = range(7)
# Columns of a terrain segment.
SEGMENT_X0, SEGMENT_X1, SEGMENT_Y0, SEGMENT_SLOPE = range(4)
# The parts that a fault can weaken, in the order of the `strengths` array.
FAULT_PARTS = ("engine", "turn")
ENGINE_PART, TURN_PART = range(2)

# LANDED is a soft landing on the target pad, and OFF_PAD is a soft landing on any other pad.
OUTCOME_NAMES = ("flying", "landed", "crashed", "out_of_bounds", "timeout", "off_pad")
FLYING, LANDED, CRASHED, OUT_OF_BOUNDS, TIMEOUT, OFF_PAD = range(6)


@compile_inline
def decode_action(action: int) -> tuple[float, float]:
    """Return the turn direction (-1, 0 or 1) and the throttle (0, 0.5 or 1) of `action`."""
    return action // 3 - 1.0, action % 3 / 2


@compile_inline
def encode_action(turn: float, throttle: float) -> int:
    """Return the action for a turn direction (-1, 0 or 1) and a throttle (0, 0.5 or 1)."""
    return int(3 * (turn + 1) + 2 * throttle)


@compile_inline
def compute_burn_rate(turn: float, throttle: float) -> float:
    """Return the fuel consumption in units/s."""
    return ENGINE_BURN_RATE * throttle + TURN_BURN_RATE * abs(turn)


@compile_inline
def wrap_degrees(angle: float) -> float:
    """Wrap `angle` into [-180, 180). It must be less than one revolution outside that interval."""
    return angle - 360.0 * (angle >= 180) + 360.0 * (angle < -180)


@compile_inline
def is_out_of_bounds(x: float, y: float) -> bool:
    return (x < RADIUS) | (x > WIDTH - RADIUS) | (y > CEILING)


@compile_inline
def is_soft_landing(vx: float, vy: float, tilt: float) -> bool:
    is_slow = (abs(vx) <= MAX_LANDING_VX) & (vy >= -MAX_LANDING_DESCENT_RATE) & (vy <= 0)
    return is_slow & (abs(tilt) <= MAX_LANDING_TILT)


@compile_inline
def get_max_segment_height(x0: float, x1: float, y0: float, slope: float, left: float, right: float) -> float:
    """Return the maximum height of one terrain segment over [left, right], or 0 if they do not overlap."""
    height = y0 + slope * (clip(right if slope > 0 else left, x0, x1) - x0)
    return height if (right >= x0) & (left <= x1) else 0.0


@compile_kernel
def find_segment_range(segments: Floats, left: float, right: float) -> tuple[int, int]:
    """Return the (start, stop) indices of the segments that overlap [left, right].

    Args:
        segments: Terrain segments in increasing x, shape (segment_count, 4).
        left: The interval's lower x.
        right: The interval's upper x.
    """
    start = 0
    stop = len(segments)
    while start < stop:
        middle = (start + stop) // 2
        if segments[middle, SEGMENT_X1] < left:
            start = middle + 1
        else:
            stop = middle
    while stop < len(segments) and segments[stop, SEGMENT_X0] <= right:
        stop += 1
    return start, stop


@compile_kernel
def get_max_terrain_height(segments: Floats, left: float, right: float) -> float:
    """Return the maximum terrain height under the hull while its centre moves from `left` to `right`.

    Args:
        segments: Terrain segments in increasing x, shape (segment_count, 4).
        left: The lower x of the hull's centre.
        right: The upper x of the hull's centre.
    """
    hull_left = left - RADIUS
    hull_right = right + RADIUS
    max_height = 0.0
    start, stop = find_segment_range(segments, hull_left, hull_right)
    for index in range(start, stop):
        x0 = segments[index, SEGMENT_X0]
        x1 = segments[index, SEGMENT_X1]
        y0 = segments[index, SEGMENT_Y0]
        slope = segments[index, SEGMENT_SLOPE]
        max_height = max(max_height, get_max_segment_height(x0, x1, y0, slope, hull_left, hull_right))
    return max_height


@compile_inline
def _is_over_pad(x: float, pads: Floats, pad_index: int) -> bool:
    return bool(pads[pad_index, 0] + RADIUS <= x <= pads[pad_index, 1] - RADIUS)


@compile_inline
def _classify_contact(lander_state: Floats, pads: Floats, target_index: int) -> int:
    if not is_soft_landing(lander_state[VX], lander_state[VY], lander_state[TILT]):
        return CRASHED
    if _is_over_pad(lander_state[X], pads, target_index):
        return LANDED
    for pad_index in range(len(pads)):
        if _is_over_pad(lander_state[X], pads, pad_index):
            return OFF_PAD
    return CRASHED


@compile_inline
def integrate_substep(lander_state: Floats, action: int, engine_strength: float, turn_strength: float) -> None:
    """Advance `lander_state`, shape (7,), in place by one semi-implicit Euler substep. SECONDS is not updated."""
    turn, throttle = decode_action(action)
    requested_fuel = compute_burn_rate(turn, throttle) * SUBSTEP_SECONDS
    burned_fuel = min(requested_fuel, lander_state[FUEL])
    fuel_fraction = burned_fuel / requested_fuel if requested_fuel else 1.0
    lander_state[FUEL] -= burned_fuel

    rotation = fuel_fraction * turn * turn_strength * RATED_TURN_RATE * SUBSTEP_SECONDS
    lander_state[TILT] = wrap_degrees(lander_state[TILT] + rotation)
    acceleration = fuel_fraction * throttle * engine_strength * RATED_THRUST
    tilt_radians = math.radians(lander_state[TILT])
    lander_state[VX] += SUBSTEP_SECONDS * acceleration * math.sin(tilt_radians)
    lander_state[VY] += SUBSTEP_SECONDS * (acceleration * math.cos(tilt_radians) - GRAVITY)
    lander_state[X] += SUBSTEP_SECONDS * lander_state[VX]
    lander_state[Y] += SUBSTEP_SECONDS * lander_state[VY]


@compile_kernel
def step_physics(
    lander_states: Floats,
    outcomes: Ints,
    env_indices: Ints,
    actions: Ints,
    strengths: Floats,
    terrains: Floats,
    pads: Floats,
    target_indices: Ints,
) -> None:
    """Advance the selected episodes by one step, or until they terminate.

    Args:
        lander_states: Shape (episode_count, 7). Updated in place.
        outcomes: Indices into OUTCOME_NAMES, shape (episode_count,). Updated in place.
        env_indices: The episodes to advance, shape (batch_size,).
        actions: Shape (batch_size,).
        strengths: Fractions of the rated strength, shape (episode_count, len(FAULT_PARTS), step_count).
        terrains: Terrain segments, shape (episode_count, segment_count, 4).
        pads: The left and right edge of each pad, shape (episode_count, pad_count, 2).
        target_indices: The target pad of each episode, shape (episode_count,).
    """
    for batch_index, env_index in enumerate(env_indices):
        lander_state = lander_states[env_index]
        segments = terrains[env_index]
        elapsed_substeps = int(np.rint(lander_state[SECONDS] / SUBSTEP_SECONDS))
        step = elapsed_substeps // SUBSTEP_COUNT
        engine_strength = strengths[env_index, ENGINE_PART, step]
        turn_strength = strengths[env_index, TURN_PART, step]
        for _ in range(SUBSTEP_COUNT):
            if outcomes[env_index] != FLYING:
                break
            integrate_substep(lander_state, actions[batch_index], engine_strength, turn_strength)
            elapsed_substeps += 1
            x = lander_state[X]
            if is_out_of_bounds(x, lander_state[Y]):
                outcomes[env_index] = OUT_OF_BOUNDS
            elif lander_state[Y] - RADIUS <= get_max_terrain_height(segments, x, x):
                outcomes[env_index] = _classify_contact(lander_state, pads[env_index], target_indices[env_index])
            elif elapsed_substeps >= MAX_SUBSTEPS:
                outcomes[env_index] = TIMEOUT
        lander_state[SECONDS] = elapsed_substeps * SUBSTEP_SECONDS
