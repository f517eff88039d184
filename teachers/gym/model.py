"""The onboard model of LunarLander-v3, in Box2D's units and radians. A positive tilt leans the lander to the left."""

from typing import NamedTuple

import numpy as np

from lunar_pilot.core.jit import clip, compile_inline
from lunar_pilot.worlds.gym.conditions import STEP_SECONDS

GRAVITY = 10.0  # m/s^2
OBSERVATION_SCALE = np.array([10, 20 / 3, 5, 7.5, 1, 2.5])  # converts the first six observations to a State
COAST, LEFT, MAIN, RIGHT = range(4)
X, Y, VX, VY, TILT, SPIN = range(6)
STATE_SIZE = 6
type State = tuple[float, float, float, float, float, float]

# The published model omits these two effects.
CENTER_OF_MASS_HEIGHT = 0.101  # m above the observed position. The observed velocity is that of the center of mass.
LEVER_GROWTH = 0.26  # the side engines' torque grows by this fraction times sin(tilt)^2


class DynamicsParameters(NamedTuple):
    """Linear accelerations in m/s^2 and angular accelerations in rad/s^2."""

    main_acceleration: float
    side_acceleration: float
    disturbance_x: float
    disturbance_y: float
    angular_acceleration: float  # of a side engine
    angular_disturbance: float
    lever_growth: float


@compile_inline
def approximate_sin_cos(angle: float) -> tuple[float, float]:
    """Return (sin, cos) within 0.002 for |angle| <= pi, by a half-angle series. Unlike `math.sin`, it vectorizes."""
    half_angle = clip(angle, -np.pi, np.pi) / 2
    square = half_angle * half_angle
    half_sin = half_angle * (1 + square * (-1 / 6 + square * (1 / 120 - square * (1 / 5040))))
    half_cos = 1 + square * (-1 / 2 + square * (1 / 24 - square * (1 / 720)))
    return 2 * half_sin * half_cos, 1 - 2 * half_sin * half_sin


@compile_inline
def decode_action(action: float) -> tuple[float, float]:
    """Return the main engine's duty (0 or 1) and the side engines' duty (-1, 0 or 1) for an action index."""
    return 1.0 * (action == MAIN), 1.0 * (action == RIGHT) - 1.0 * (action == LEFT)


@compile_inline
def predict_state(state: State, main_duty: float, side_duty: float, dynamics: DynamicsParameters) -> State:
    """Advance `state` by one step of semi-implicit Euler integration, as Box2D does."""
    x, y, vx, vy, tilt, spin = state
    sin, cos = approximate_sin_cos(tilt)
    main = main_duty * dynamics.main_acceleration
    side = side_duty * dynamics.side_acceleration
    lever = 1 + dynamics.lever_growth * sin * sin
    vx += STEP_SECONDS * (side * cos - main * sin + dynamics.disturbance_x)
    vy += STEP_SECONDS * (side * sin + main * cos + dynamics.disturbance_y - GRAVITY)
    spin += STEP_SECONDS * (dynamics.angular_disturbance - side_duty * dynamics.angular_acceleration * lever)
    return x + STEP_SECONDS * vx, y + STEP_SECONDS * vy, vx, vy, tilt + STEP_SECONDS * spin, spin


@compile_inline
def replace_main_acceleration(dynamics: DynamicsParameters, main_acceleration: float) -> DynamicsParameters:
    """Return `dynamics` with another main engine. numba does not support `NamedTuple._replace`."""
    return DynamicsParameters(main_acceleration, *dynamics[1:])
