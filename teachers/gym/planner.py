"""LunarLander-v3's cost function, and beam search over blocks of steps."""

from typing import NamedTuple

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Floats
from lunar_pilot.teachers import beam
from lunar_pilot.teachers.beam import ACTION, ALIVE, STATE, TOTAL_COST
from lunar_pilot.teachers.gym.estimator import get_dynamics
from lunar_pilot.teachers.gym.guidance import GuidanceConfig, compute_references
from lunar_pilot.teachers.gym.model import (
    SPIN,
    STATE_SIZE,
    TILT,
    VX,
    VY,
    DynamicsParameters,
    State,
    X,
    Y,
    decode_action,
    predict_state,
)
from lunar_pilot.worlds.gym.conditions import ACTION_NAMES, STEP_SECONDS

BLOCK_STEPS = 4  # a plan holds each action for this many steps
ACTION_COUNT = len(ACTION_NAMES)

PAD_HALF_WIDTH = 1.1  # m
TERRAIN_SLOPE = 0.5  # assumed beside the pad
MIN_ALTITUDE = -0.05  # m
BELOW_GROUND_WEIGHT = 1000  # per m^2 below MIN_ALTITUDE
MAX_OFFSET = 9  # m
FUEL_COST = 0.005  # per block of main thrust
# A touchdown on the pad within these limits ends the plan.
MAX_TOUCHDOWN_VX = 0.7  # m/s
MAX_TOUCHDOWN_DESCENT_RATE = 1  # m/s
MAX_TOUCHDOWN_TILT = 0.15  # rad
MAX_TOUCHDOWN_SPIN = 0.3  # rad/s


class CostWeights(NamedTuple):
    # Weights of squared tracking errors, per second.
    x: float
    vx: float
    vy: float
    fast_descent: float  # added to `vy` when the descent is faster than the reference
    tilt: float
    spin: float
    tilt_gain: float  # 1/s: reference spin per rad of tilt error
    # Weights of squared constraint violations, per block.
    terrain: float
    excess_tilt: float
    max_tilt: float  # rad
    screen_edge: float
    edge_lookahead_seconds: float  # of horizontal drift, when measuring the distance to the screen's edge
    touchdown: float  # applied once, to x^2 + vx^2 at touchdown


PUBLISHED_WEIGHTS = CostWeights(
    x=0.2,
    vx=0.4,
    vy=2.0,
    fast_descent=0.0,
    tilt=25.0,
    spin=2.0,
    tilt_gain=2.0,
    terrain=300.0,
    excess_tilt=100.0,
    max_tilt=0.65,
    screen_edge=0.0,
    edge_lookahead_seconds=0.0,
    touchdown=0.0,
)
CONSERVATIVE_WEIGHTS = CostWeights(
    x=0.175,
    vx=0.67,
    vy=2.0,
    fast_descent=0.15,
    tilt=220.0,
    spin=8.0,
    tilt_gain=1.1,
    terrain=70.0,
    excess_tilt=85.0,
    max_tilt=0.74,
    screen_edge=3.0,
    edge_lookahead_seconds=0.3,
    touchdown=2.5,
)


class PlanningModel(NamedTuple):
    dynamics: DynamicsParameters
    guidance: GuidanceConfig
    weights: CostWeights


@compile_inline
def _square_positive_part(value: float) -> float:
    return max(0.0, value) ** 2


@compile_inline
def _compute_tracking_cost_rate(state: State, model: PlanningModel) -> float:
    x, _, vx, vy, tilt, spin = state
    weights = model.weights
    reference_vx, reference_vy, reference_tilt = compute_references(
        state, model.dynamics.main_acceleration, model.dynamics.disturbance_x, model.guidance
    )
    tilt_error = tilt - reference_tilt
    cost_rate = weights.x * x**2 + weights.vx * (vx - reference_vx) ** 2 + weights.vy * (vy - reference_vy) ** 2
    cost_rate += weights.tilt * tilt_error**2 + weights.spin * (spin + weights.tilt_gain * tilt_error) ** 2
    return cost_rate + weights.fast_descent * _square_positive_part(reference_vy - vy)


@compile_inline
def _compute_block_cost(state: State, model: PlanningModel) -> float:
    x, y, vx, _, tilt, _ = state
    weights = model.weights
    terrain_depth = TERRAIN_SLOPE * (abs(x) - PAD_HALF_WIDTH) - y
    terrain_cost = weights.terrain * _square_positive_part(terrain_depth) * (abs(x) > PAD_HALF_WIDTH)
    ground_cost = BELOW_GROUND_WEIGHT * _square_positive_part(MIN_ALTITUDE - y)
    tilt_cost = weights.excess_tilt * _square_positive_part(abs(tilt) - weights.max_tilt)
    edge_cost = weights.screen_edge * _square_positive_part(abs(x + weights.edge_lookahead_seconds * vx) - MAX_OFFSET)
    tracking_cost = _compute_tracking_cost_rate(state, model) * BLOCK_STEPS * STEP_SECONDS
    return tracking_cost + (terrain_cost + ground_cost + tilt_cost) + edge_cost


@compile_inline
def _is_soft_touchdown(state: State) -> bool:
    """A touchdown must end the cost, or the cheapest plan would hover. `&` avoids branches, so this vectorizes."""
    x, y, vx, vy, tilt, spin = state
    is_on_pad = (y <= 0) & (abs(x) < PAD_HALF_WIDTH)
    is_slow = (abs(vx) < MAX_TOUCHDOWN_VX) & (vy > -MAX_TOUCHDOWN_DESCENT_RATE)
    return is_on_pad & is_slow & (abs(tilt) < MAX_TOUCHDOWN_TILT) & (abs(spin) < MAX_TOUCHDOWN_SPIN)


@compile_inline
def _load_state(nodes: Floats, node_index: int) -> State:
    return (
        nodes[STATE + X, node_index],
        nodes[STATE + Y, node_index],
        nodes[STATE + VX, node_index],
        nodes[STATE + VY, node_index],
        nodes[STATE + TILT, node_index],
        nodes[STATE + SPIN, node_index],
    )


@compile_inline
def _store_state(nodes: Floats, node_index: int, state: State) -> None:
    nodes[STATE + X, node_index] = state[X]
    nodes[STATE + Y, node_index] = state[Y]
    nodes[STATE + VX, node_index] = state[VX]
    nodes[STATE + VY, node_index] = state[VY]
    nodes[STATE + TILT, node_index] = state[TILT]
    nodes[STATE + SPIN, node_index] = state[SPIN]


@compile_kernel
def _advance_nodes(nodes: Floats, node_count: int, model: PlanningModel) -> None:
    """Advance each node by one block, and add the block's cost."""
    # LLVM vectorizes only the innermost loop, so that must be the loop over nodes.
    for _step_index in range(BLOCK_STEPS):
        for node_index in range(node_count):
            main_duty, side_duty = decode_action(nodes[ACTION, node_index])
            next_state = predict_state(_load_state(nodes, node_index), main_duty, side_duty, model.dynamics)
            _store_state(nodes, node_index, next_state)

    for node_index in range(node_count):
        state = _load_state(nodes, node_index)
        main_duty = decode_action(nodes[ACTION, node_index])[0]
        has_landed = _is_soft_touchdown(state)
        touchdown_cost = model.weights.touchdown * (state[X] ** 2 + state[VX] ** 2)
        block_cost = _compute_block_cost(state, model) + FUEL_COST * main_duty
        nodes[TOTAL_COST, node_index] += nodes[ALIVE, node_index] * (touchdown_cost if has_landed else block_cost)
        nodes[ALIVE, node_index] *= not has_landed


@compile_kernel
def search_plans(
    state_estimates: Floats,
    guidance: GuidanceConfig,
    weights: CostWeights,
    horizon: int,
    beam_width: int,
    each_action: bool,
    costs: Floats,
    paths: Floats,
) -> None:
    """Run one beam search per state estimate.

    Args:
        state_estimates: Shape (batch_size, ESTIMATE_SIZE).
        guidance: Defines the references that the cost tracks.
        weights: The cost's weights.
        horizon: The number of blocks in a plan.
        beam_width: The number of plans kept after each block.
        each_action: Give each first action its own beam.
        costs: Output, shape (batch_size, ACTION_COUNT): the best plan's cost after each first action.
        paths: Output, shape (batch_size, horizon or 0, 2): the best plan's positions.
    """
    workspace = beam.allocate_workspace(STATE + STATE_SIZE, ACTION_COUNT, horizon, beam_width, each_action)
    for batch_index in range(len(state_estimates)):
        beam.run_search(
            _advance_nodes,
            PlanningModel(get_dynamics(state_estimates[batch_index]), guidance, weights),
            state_estimates[batch_index, :STATE_SIZE],
            ACTION_COUNT,
            beam_width,
            each_action,
            workspace,
            costs[batch_index],
            paths[batch_index],
        )
