"""LunarLander-v3's plan as a quadratic program over engine duties.

The model is linearized at the current tilt and the hover duty, and the states are eliminated by substitution. Each
block keeps three duties, and three slack variables that soften its constraints on terrain, tilt and offset.
"""

import math
from typing import NamedTuple

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Bools, Floats
from lunar_pilot.teachers.gym.estimator import get_dynamics, get_state
from lunar_pilot.teachers.gym.guidance import GuidanceConfig, compute_references
from lunar_pilot.teachers.gym.model import GRAVITY, SPIN, STATE_SIZE, TILT, VX, VY, X, Y
from lunar_pilot.teachers.gym.planner import BLOCK_STEPS
from lunar_pilot.worlds.gym.conditions import STEP_SECONDS

BLOCK_COUNT = 16
ENGINE_COUNT = 3  # left, main and right
DUTY_COUNT = BLOCK_COUNT * ENGINE_COUNT
CONSTANT_COLUMN = STATE_SIZE + ENGINE_COUNT  # of one block's affine model

DUTY_WEIGHT = 0.03
SLACK_WEIGHTS = (1000.0, 200.0, 1000.0)  # terrain, tilt and offset
MIN_TILT_COSINE = 0.1  # bounds the hover thrust at large tilts
MIN_REFERENCE_ALTITUDE = -0.08  # m. It is below the pad, so that the plan makes contact.
REFERENCE_VX_SMOOTHING = 0.1  # the fraction of the vx error that the reference removes per block

# A row (a, b, c, slack index, bound) is the constraint a * x + b * y + c * tilt + slack >= bound.
STATE_CONSTRAINTS = np.array(
    [
        (-0.5, 1, 0, 0, -0.55),
        (0.5, 1, 0, 0, -0.55),
        (0, 1, 0, 0, -0.05),
        (0, 0, 1, 1, -0.65),
        (0, 0, -1, 1, -0.65),
        (1, 0, 0, 2, -8.5),
        (-1, 0, 0, 2, -8.5),
    ]
)
SLACK_INDEX_COLUMN = 3
DUTY_CONSTRAINT_COUNT = DUTY_COUNT + BLOCK_COUNT  # the first rows keep each duty, and each block's sum, in [0, 1]
CONSTRAINT_COUNT = DUTY_CONSTRAINT_COUNT + BLOCK_COUNT * len(STATE_CONSTRAINTS)
VARIABLE_COUNT = DUTY_COUNT + BLOCK_COUNT * len(SLACK_WEIGHTS)
OSQP_INFINITY = 1e30


class QpObjective(NamedTuple):
    guidance: GuidanceConfig
    state_weights: tuple[float, float, float, float, float, float]
    terminal_weight: float  # multiplies state_weights in the last block
    tracks_guidance: bool  # if False, the references are the pad's center and one constant descent rate


class QuadraticProgram(NamedTuple):
    """Minimize z @ hessian @ z / 2 + gradient @ z, subject to lower_bounds <= constraints @ z <= upper_bounds."""

    hessian: Floats  # (VARIABLE_COUNT, VARIABLE_COUNT)
    gradient: Floats  # (VARIABLE_COUNT,)
    constraints: Floats  # (CONSTRAINT_COUNT, VARIABLE_COUNT)
    lower_bounds: Floats  # (CONSTRAINT_COUNT,)
    upper_bounds: Floats  # (CONSTRAINT_COUNT,)


def create_program() -> QuadraticProgram:
    """Return a program that holds only the entries that do not depend on the state."""
    hessian = np.diag([*np.zeros(DUTY_COUNT), *np.tile(SLACK_WEIGHTS, BLOCK_COUNT)])
    duty_sums = np.kron(np.eye(BLOCK_COUNT), np.ones(ENGINE_COUNT))
    slack_selectors = np.eye(len(SLACK_WEIGHTS))[STATE_CONSTRAINTS[:, SLACK_INDEX_COLUMN].astype(int)]
    constraints = np.zeros((CONSTRAINT_COUNT, VARIABLE_COUNT))
    constraints[:DUTY_CONSTRAINT_COUNT, :DUTY_COUNT] = np.vstack([np.eye(DUTY_COUNT), duty_sums])
    constraints[DUTY_CONSTRAINT_COUNT:, DUTY_COUNT:] = np.kron(np.eye(BLOCK_COUNT), slack_selectors)
    upper_bounds = np.where(np.arange(CONSTRAINT_COUNT) < DUTY_CONSTRAINT_COUNT, 1.0, OSQP_INFINITY)
    return QuadraticProgram(hessian, np.zeros(VARIABLE_COUNT), constraints, np.zeros(CONSTRAINT_COUNT), upper_bounds)


def build_sparsity_masks() -> tuple[Bools, Bools]:
    """Return the entries of the Hessian's upper triangle, and of the constraint matrix, that can be nonzero.

    OSQP ignores an update whose sparsity pattern differs, so entries that are zero in one state must stay in it.
    """
    program = create_program()
    hessian_mask = program.hessian != 0
    hessian_mask[:DUTY_COUNT, :DUTY_COUNT] = np.triu(np.ones((DUTY_COUNT, DUTY_COUNT)))
    constraint_mask = program.constraints != 0
    block_mask = np.ones((len(STATE_CONSTRAINTS), ENGINE_COUNT))
    constraint_mask[DUTY_CONSTRAINT_COUNT:, :DUTY_COUNT] = np.kron(np.tri(BLOCK_COUNT), block_mask)
    return hessian_mask, constraint_mask


type _AccelerationRow = tuple[float, float, float, float, float]


@compile_inline
def _linearize_accelerations(state_estimate: Floats) -> tuple[_AccelerationRow, _AccelerationRow, _AccelerationRow]:
    """Return the x, y and angular accelerations as coefficients of (tilt, left, main, right, 1)."""
    dynamics = get_dynamics(state_estimate)
    tilt = state_estimate[TILT]
    sin = math.sin(tilt)
    cos = math.cos(tilt)
    main = dynamics.main_acceleration
    side = dynamics.side_acceleration
    hover = min(main, (GRAVITY - dynamics.disturbance_y) / max(cos, MIN_TILT_COSINE))
    angular = dynamics.angular_acceleration * (1 + dynamics.lever_growth * sin * sin)
    return (
        (-hover * cos, -side * cos, -main * sin, side * cos, dynamics.disturbance_x + hover * cos * tilt),
        (-hover * sin, -side * sin, main * cos, side * sin, dynamics.disturbance_y - GRAVITY + hover * sin * tilt),
        (0.0, angular, 0.0, -angular, dynamics.angular_disturbance),
    )


@compile_kernel
def _linearize_block(state_estimate: Floats) -> Floats:
    """Return the state after one block as an affine map of (state, duties, 1), shape (STATE_SIZE, 10)."""
    accelerations = _linearize_accelerations(state_estimate)
    block_map = np.eye(STATE_SIZE, CONSTANT_COLUMN + 1)
    for _ in range(BLOCK_STEPS):
        for axis, (position_row, velocity_row) in enumerate(((X, VX), (Y, VY), (TILT, SPIN))):
            for column in range(CONSTANT_COLUMN + 1):
                input_term = accelerations[axis][column - STATE_SIZE + 1] if column >= STATE_SIZE else 0.0
                acceleration = accelerations[axis][0] * block_map[TILT, column] + input_term
                block_map[velocity_row, column] += STEP_SECONDS * acceleration
                block_map[position_row, column] += STEP_SECONDS * block_map[velocity_row, column]
    return block_map


@compile_kernel
def compute_response(state_estimate: Floats) -> Floats:
    """Return each block's final state as an affine map of (all duties, 1).

    Args:
        state_estimate: Shape (ESTIMATE_SIZE,).
    Returns:
        Shape (BLOCK_COUNT, STATE_SIZE, DUTY_COUNT + 1).
    """
    block_map = _linearize_block(state_estimate)
    response = np.zeros((BLOCK_COUNT + 1, STATE_SIZE, DUTY_COUNT + 1))
    for row in range(STATE_SIZE):
        response[0, row, DUTY_COUNT] = state_estimate[row]
    for block_index in range(BLOCK_COUNT):
        for row in range(STATE_SIZE):
            next_row = response[block_index + 1, row]
            for state_index in range(STATE_SIZE):
                for column in range(DUTY_COUNT + 1):
                    next_row[column] += block_map[row, state_index] * response[block_index, state_index, column]
            for engine_index in range(ENGINE_COUNT):
                next_row[block_index * ENGINE_COUNT + engine_index] = block_map[row, STATE_SIZE + engine_index]
            next_row[DUTY_COUNT] += block_map[row, CONSTANT_COLUMN]
    return response[1:]


@compile_kernel
def _compute_reference_states(state_estimate: Floats, objective: QpObjective) -> Floats:
    """Return the reference state after each block, shape (BLOCK_COUNT, STATE_SIZE)."""
    references = np.zeros((BLOCK_COUNT, STATE_SIZE))
    dynamics = get_dynamics(state_estimate)
    main_acceleration = dynamics.main_acceleration
    block_seconds = BLOCK_STEPS * STEP_SECONDS
    state = get_state(state_estimate)
    x, y, vx, _, _, _ = state
    reference_vx, reference_vy, _ = compute_references(
        state, main_acceleration, dynamics.disturbance_x, objective.guidance
    )
    for block_index in range(BLOCK_COUNT):
        x += block_seconds * reference_vx
        y = max(MIN_REFERENCE_ALTITUDE, y + block_seconds * reference_vy)
        references[block_index, Y] = y
        references[block_index, VY] = reference_vy
        if objective.tracks_guidance:
            references[block_index, X] = x
            references[block_index, VX] = reference_vx
            references[block_index, TILT] = dynamics.disturbance_x / GRAVITY
            vx += REFERENCE_VX_SMOOTHING * (reference_vx - vx)
            reference_vx, reference_vy, _ = compute_references(
                (x, y, vx, reference_vy, 0.0, 0.0), main_acceleration, dynamics.disturbance_x, objective.guidance
            )
    return references


@compile_kernel
def _write_objective(
    response: Floats, references: Floats, objective: QpObjective, hessian: Floats, gradient: Floats
) -> None:
    for row in range(DUTY_COUNT):
        gradient[row] = 0.0
        for column in range(DUTY_COUNT):
            hessian[row, column] = DUTY_WEIGHT * (row == column)
    for block_index in range(BLOCK_COUNT):
        active_duty_count = (block_index + 1) * ENGINE_COUNT  # later duties do not affect this block
        block_weight = objective.terminal_weight if block_index == BLOCK_COUNT - 1 else 1.0
        for state_index in range(STATE_SIZE):
            coefficients = response[block_index, state_index]
            weight = objective.state_weights[state_index] * block_weight
            unforced_error = coefficients[DUTY_COUNT] - references[block_index, state_index]
            for row in range(active_duty_count):
                gradient[row] += weight * coefficients[row] * unforced_error
                for column in range(active_duty_count):
                    hessian[row, column] += weight * coefficients[row] * coefficients[column]


@compile_kernel
def _write_state_constraints(response: Floats, constraints: Floats, lower_bounds: Floats) -> None:
    for block_index in range(BLOCK_COUNT):
        for constraint_index in range(len(STATE_CONSTRAINTS)):
            row = DUTY_CONSTRAINT_COUNT + block_index * len(STATE_CONSTRAINTS) + constraint_index
            x_coefficient, y_coefficient, tilt_coefficient, _, bound = STATE_CONSTRAINTS[constraint_index]
            for column in range(DUTY_COUNT + 1):
                value = (
                    x_coefficient * response[block_index, X, column]
                    + y_coefficient * response[block_index, Y, column]
                    + tilt_coefficient * response[block_index, TILT, column]
                )
                if column < DUTY_COUNT:
                    constraints[row, column] = value
                else:
                    lower_bounds[row] = bound - value


@compile_kernel
def update_program(program: QuadraticProgram, state_estimate: Floats, objective: QpObjective) -> None:
    """Overwrite the entries of `program` that depend on `state_estimate`, shape (ESTIMATE_SIZE,)."""
    response = compute_response(state_estimate)
    references = _compute_reference_states(state_estimate, objective)
    _write_objective(response, references, objective, program.hessian, program.gradient)
    _write_state_constraints(response, program.constraints, program.lower_bounds)
