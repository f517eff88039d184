"""The onboard dynamics model: one step in closed form, for a given thrust and turn rate."""

import math
from typing import NamedTuple

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Floats
from lunar_pilot.worlds.arcade.physics import GRAVITY, STEP_SECONDS, SUBSTEP_COUNT, SUBSTEP_SECONDS, wrap_degrees

# Displacement in one step per m/s^2 of acceleration, in s^2, under the simulator's semi-implicit Euler substeps.
DISPLACEMENT_FACTOR = SUBSTEP_SECONDS * SUBSTEP_SECONDS * SUBSTEP_COUNT * (SUBSTEP_COUNT + 1) / 2


class KinematicState(NamedTuple):
    """The sine and cosine of `tilt` are propagated with the state, so that a step calls no trigonometric function."""

    x: float
    y: float
    vx: float
    vy: float
    tilt: float
    sin_tilt: float
    cos_tilt: float


class RotationIntegrals(NamedTuple):
    """Sums over the substeps of one turning step, which reduce that step to a few multiply-adds."""

    angle: float  # degrees turned in the step
    final_cos: float  # of `angle`
    final_sin: float
    velocity_cos: float  # s, integrated once over the step
    velocity_sin: float
    position_cos: float  # s^2, integrated twice
    position_sin: float


@compile_kernel
def compute_rotation_integrals(turn_rate: float) -> RotationIntegrals:
    """Integrate the cosine and sine of the rotation over one step at `turn_rate` degrees/s."""
    cos = sin = velocity_cos = velocity_sin = position_cos = position_sin = 0.0
    for substep in range(1, SUBSTEP_COUNT + 1):
        angle = math.radians(turn_rate * SUBSTEP_SECONDS * substep)
        cos = math.cos(angle)
        sin = math.sin(angle)
        velocity_cos += SUBSTEP_SECONDS * cos
        velocity_sin += SUBSTEP_SECONDS * sin
        position_cos += SUBSTEP_SECONDS * velocity_cos
        position_sin += SUBSTEP_SECONDS * velocity_sin
    return RotationIntegrals(turn_rate * STEP_SECONDS, cos, sin, velocity_cos, velocity_sin, position_cos, position_sin)


@compile_inline
def make_kinematic_state(x: float, y: float, vx: float, vy: float, tilt: float) -> KinematicState:
    return KinematicState(x, y, vx, vy, tilt, math.sin(math.radians(tilt)), math.cos(math.radians(tilt)))


@compile_inline
def predict_step(state: KinematicState, turn: float, thrust: float, rotation: RotationIntegrals) -> KinematicState:
    """Return the state one step later.

    Args:
        state: The state at the start of the step.
        turn: The turn direction: -1, 0 or 1.
        thrust: The engine's acceleration in m/s^2, with the throttle applied.
        rotation: The integrals for the lander's turn rate.
    """
    x, y, vx, vy, tilt, sin, cos = state
    final_cos = rotation.final_cos if turn else 1.0
    velocity_cos = rotation.velocity_cos if turn else STEP_SECONDS
    position_cos = rotation.position_cos if turn else DISPLACEMENT_FACTOR
    turn_cos = turn * cos
    turn_sin = turn * sin
    thrust_dx = sin * position_cos + turn_cos * rotation.position_sin
    thrust_dy = cos * position_cos - turn_sin * rotation.position_sin
    return KinematicState(
        x + STEP_SECONDS * vx + thrust * thrust_dx,
        y + STEP_SECONDS * vy + thrust * thrust_dy - GRAVITY * DISPLACEMENT_FACTOR,
        vx + thrust * (sin * velocity_cos + turn_cos * rotation.velocity_sin),
        vy + thrust * (cos * velocity_cos - turn_sin * rotation.velocity_sin) - GRAVITY * STEP_SECONDS,
        wrap_degrees(tilt + turn * rotation.angle),
        sin * final_cos + turn_cos * rotation.final_sin,
        cos * final_cos - turn_sin * rotation.final_sin,
    )


@compile_inline
def load_kinematic_state(block: Floats, row: int, column: int) -> KinematicState:
    """Read a state from one `column` of `block`, in the seven rows that start at `row`."""
    return KinematicState(
        block[row, column],
        block[row + 1, column],
        block[row + 2, column],
        block[row + 3, column],
        block[row + 4, column],
        block[row + 5, column],
        block[row + 6, column],
    )


@compile_inline
def store_kinematic_state(block: Floats, row: int, column: int, state: KinematicState) -> None:
    """Write `state` where `load_kinematic_state` reads it."""
    block[row, column] = state.x
    block[row + 1, column] = state.y
    block[row + 2, column] = state.vx
    block[row + 3, column] = state.vy
    block[row + 4, column] = state.tilt
    block[row + 5, column] = state.sin_tilt
    block[row + 6, column] = state.cos_tilt
