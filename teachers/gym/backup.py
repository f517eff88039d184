"""A feedback law that needs no thrust estimate: the recover shield's backup policy, and the QP's fallback."""

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.teachers.gym.estimator import DISTURBANCE_X, LEFT_LEG, RIGHT_LEG, get_state, has_ground_contact
from lunar_pilot.teachers.gym.guidance import CONSERVATIVE_GUIDANCE, compute_references
from lunar_pilot.teachers.gym.model import COAST, LEFT, MAIN, RIGHT, State, X, Y, approximate_sin_cos

UNLIMITED_ACCELERATION = 1e3  # m/s^2, so that only the guidance's max_braking limits the descent rate
TILT_GAIN = 2.4  # 1/s: reference spin per rad of tilt error
SPIN_DEAD_BAND = 0.1  # rad/s
TURN_PRIORITY = 5.0  # m/s of velocity error that equal 1 rad/s of spin error. Only one engine fires in a step.
HORIZONTAL_ERROR_WEIGHT = 0.63  # of the vx error, relative to the vy error

PAD_TOLERANCE = 1.3  # m: the pad's half width, less a leg's reach
MAX_TAKEOFF_TILT = 0.35  # rad
MAX_PASSIVE_DESCENT_RATE = 0.9  # m/s that the legs absorb without the engine
# Within these limits the lander is at rest.
REST_VX = 0.15  # m/s
REST_DESCENT_RATE = 0.02  # m/s
REST_TILT = 0.04  # rad
REST_SPIN = 0.2  # rad/s
STANDING_HEIGHT = 0.02  # m from the pad's level
STANDING_VY = 0.1  # m/s

# The terrain model: level over the pad, then the steepest slope that Gymnasium generates.
CONTACT_HEIGHT = 0.05  # m
TERRAIN_SLOPE = 0.55
TERRAIN_SLOPE_WIDTH = 6.0  # m
SCREEN_HALF_WIDTH = 9.75  # m, with a margin


@compile_inline
def is_below_terrain(state: State) -> bool:
    """Return whether the lander could touch the ground, on the highest terrain that is possible at its offset."""
    slope_distance = min(max(0.0, abs(state[X]) - PAD_TOLERANCE), TERRAIN_SLOPE_WIDTH)
    return state[Y] < CONTACT_HEIGHT + TERRAIN_SLOPE * slope_distance


@compile_inline
def is_on_ground(state_estimate: Floats) -> bool:
    """Return whether a leg has contact, or the lander stands on the pad after a slide that cleared both flags."""
    _, y, _, vy, _, _ = get_state(state_estimate)
    return has_ground_contact(state_estimate) or (abs(y) < STANDING_HEIGHT and abs(vy) < STANDING_VY)


@compile_inline
def select_ground_action(state_estimate: Floats) -> int:
    """Return the action for a lander with ground contact.

    Any firing keeps the Box2D body awake, so the action is COAST, with three exceptions. The main engine softens a
    hard touchdown. It takes off from beside the pad. And it lifts a resting lander that has a contact flag at 0: that
    foot slid onto the next ground segment, and only a new contact sets its flag.
    """
    x, _, vx, vy, tilt, spin = get_state(state_estimate)
    is_at_rest = abs(vx) < REST_VX and vy > -REST_DESCENT_RATE and abs(tilt) < REST_TILT and abs(spin) < REST_SPIN
    has_lost_flag = state_estimate[LEFT_LEG] + state_estimate[RIGHT_LEG] < 2 and abs(x) < PAD_TOLERANCE and is_at_rest
    is_off_pad = abs(x) > PAD_TOLERANCE and abs(tilt) < MAX_TAKEOFF_TILT and vy < MAX_PASSIVE_DESCENT_RATE
    return MAIN if has_lost_flag or is_off_pad or vy < -MAX_PASSIVE_DESCENT_RATE else COAST


@compile_inline
def select_airborne_action(state: State, disturbance_x: float) -> int:
    """Return the action that reduces the larger of the weighted spin error and the velocity error."""
    _, _, vx, vy, tilt, spin = state
    reference_vx, reference_vy, reference_tilt = compute_references(
        state, UNLIMITED_ACCELERATION, disturbance_x, CONSERVATIVE_GUIDANCE
    )
    sin, cos = approximate_sin_cos(tilt)
    velocity_error = (reference_vy - vy) * cos + HORIZONTAL_ERROR_WEIGHT * (vx - reference_vx) * sin
    spin_error = spin + TILT_GAIN * (tilt - reference_tilt)
    if TURN_PRIORITY * (abs(spin_error) - SPIN_DEAD_BAND) > max(velocity_error, 0.0):
        return RIGHT if spin_error > 0 else LEFT
    return MAIN if velocity_error > 0 else COAST


@compile_kernel
def select_backup_actions(state_estimates: Floats) -> Ints:
    """Return the law's action for each row of `state_estimates`, shape (batch_size,)."""
    actions = np.empty(len(state_estimates), dtype=np.int64)
    for batch_index in range(len(state_estimates)):
        state_estimate = state_estimates[batch_index]
        if is_on_ground(state_estimate):
            actions[batch_index] = select_ground_action(state_estimate)
        else:
            actions[batch_index] = select_airborne_action(get_state(state_estimate), state_estimate[DISTURBANCE_X])
    return actions
