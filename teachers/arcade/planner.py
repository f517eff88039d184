"""Beam search over the arcade model and cost."""

from typing import NamedTuple

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.teachers import beam
from lunar_pilot.teachers.arcade import cost
from lunar_pilot.teachers.arcade.estimator import LAST_ACTION, THRUST, TURN_RATE
from lunar_pilot.teachers.arcade.guidance import PAD_CENTRE, PAD_HEIGHT, PAD_TOLERANCE
from lunar_pilot.teachers.arcade.model import (
    KinematicState,
    RotationIntegrals,
    compute_rotation_integrals,
    load_kinematic_state,
    make_kinematic_state,
    predict_step,
    store_kinematic_state,
)
from lunar_pilot.teachers.beam import ACTION, ALIVE, STATE, TOTAL_COST
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.physics import ACTION_COUNT, GRAVITY, RADIUS, STEP_SECONDS, TILT, VX, VY, X, Y

# A node's state is a KinematicState and the previous action. TERRAIN_HEIGHT is a scratch row.
LAST_TURN, LAST_THROTTLE, TERRAIN_HEIGHT, ROW_COUNT = range(STATE + len(KinematicState._fields), STATE + 11)


class PlanningModel(NamedTuple):
    """The constants of one search."""

    references: cost.ReferenceParameters
    pad_centre: float
    pad_tolerance: float
    pad_height: float
    thrust: float
    rotation: RotationIntegrals
    switching_cost: float
    segments: Floats  # only the terrain segments that a plan can approach


@compile_inline
def _decode_float_action(action: float) -> tuple[float, float]:
    """Equal to `physics.decode_action`, without integer division, which has no vector instruction."""
    turn = 1.0 * (action >= 6) - 1.0 * (action < 3)
    return turn, (action - 3 * (turn + 1)) / 2


@compile_inline
def _predict_states(nodes: Floats, node_count: int, model: PlanningModel) -> None:
    for node in range(node_count):
        turn, throttle = _decode_float_action(nodes[ACTION, node])
        state = predict_step(load_kinematic_state(nodes, STATE, node), turn, throttle * model.thrust, model.rotation)
        store_kinematic_state(nodes, STATE, node, state)
        nodes[TERRAIN_HEIGHT, node] = 0.0


@compile_inline
def _compute_terrain_heights(nodes: Floats, node_count: int, segments: Floats) -> None:
    for segment_index in range(len(segments)):
        x0, x1, y0, slope = segments[segment_index]
        for node in range(node_count):
            x = nodes[STATE + X, node]
            height = physics.get_max_segment_height(x0, x1, y0, slope, x - RADIUS, x + RADIUS)
            nodes[TERRAIN_HEIGHT, node] = max(nodes[TERRAIN_HEIGHT, node], height)


@compile_inline
def _accumulate_costs(nodes: Floats, node_count: int, model: PlanningModel) -> None:
    for node in range(node_count):
        state = load_kinematic_state(nodes, STATE, node)
        turn, throttle = _decode_float_action(nodes[ACTION, node])
        offset = state.x - model.pad_centre
        altitude = max(0.0, state.y - RADIUS - model.pad_height)
        clearance = state.y - RADIUS - nodes[TERRAIN_HEIGHT, node]
        is_off_pad = abs(offset) > model.pad_tolerance
        action_change = abs(turn - nodes[LAST_TURN, node]) / 2 + abs(throttle - nodes[LAST_THROTTLE, node])

        rate = cost.compute_cost_rate(state, offset, altitude, clearance, is_off_pad, model.references)
        rate = rate + cost.THROTTLE_COST * throttle + model.switching_cost * action_change
        rate += model.references.turn_cost * abs(turn)
        is_out_of_bounds = physics.is_out_of_bounds(state.x, state.y)
        is_terminal = is_out_of_bounds | (clearance <= 0)
        is_failure = is_out_of_bounds | is_off_pad | (not physics.is_soft_landing(state.vx, state.vy, state.tilt))
        step_cost = cost.FAILURE_COST * is_failure if is_terminal else rate * STEP_SECONDS

        nodes[TOTAL_COST, node] += nodes[ALIVE, node] * step_cost
        nodes[ALIVE, node] *= not is_terminal
        nodes[LAST_TURN, node] = turn
        nodes[LAST_THROTTLE, node] = throttle


@compile_kernel
def _advance_nodes(nodes: Floats, node_count: int, model: PlanningModel) -> None:
    _predict_states(nodes, node_count, model)
    _compute_terrain_heights(nodes, node_count, model.segments)
    _accumulate_costs(nodes, node_count, model)


@compile_inline
def _select_reachable_segments(segments: Floats, estimate: Floats, duration: float) -> Floats:
    """Return the segments that can affect the cost of a plan of `duration` seconds."""
    thrust_reach = estimate[THRUST] * duration * (duration + STEP_SECONDS) / 2
    left = estimate[X] + min(0.0, estimate[VX] * duration) - thrust_reach
    right = estimate[X] + max(0.0, estimate[VX] * duration) + thrust_reach
    min_y = estimate[Y] + min(0.0, estimate[VY] * duration) - thrust_reach * (1 + GRAVITY / estimate[THRUST])
    min_clearance = min_y - RADIUS - physics.get_max_terrain_height(segments, left, right)
    start, stop = physics.find_segment_range(segments, left - RADIUS, right + RADIUS)
    return segments[start : stop if min_clearance < cost.PROXIMITY_RANGE else start]


@compile_kernel
def search_plans(
    estimates: Floats,
    env_indices: Ints,
    targets: Floats,
    terrains: Floats,
    objective_indices: Ints,
    conservative: bool,
    switching_cost: float,
    horizon: int,
    beam_width: int,
    each_action: bool,
    costs: Floats,
    trajectories: Floats,
) -> None:
    """Run one beam search from each state estimate.

    Args:
        estimates: Shape (batch_size, 10).
        env_indices: Each estimate's index into the next three arrays, shape (batch_size,).
        targets: From `stack_targets`, shape (episode_count, 3).
        terrains: Terrain segments, shape (episode_count, segment_count, 4).
        objective_indices: Indices into `cost.OBJECTIVES`, shape (episode_count,).
        conservative: Use the conservative references, not the published ones.
        switching_cost: The cost rate per unit of change in the action.
        horizon: Steps per plan.
        beam_width: Nodes kept per beam.
        each_action: Give each first action its own beam.
        costs: The output, as in `beam.run_search`, shape (batch_size, 9).
        trajectories: The output for the best plans' x and y, shape (batch_size, horizon or 0, 2).
    """
    workspace = beam.allocate_workspace(ROW_COUNT, ACTION_COUNT, horizon, beam_width, each_action)
    root_state = np.empty(TERRAIN_HEIGHT - STATE)
    for batch_index, env_index in enumerate(env_indices):
        estimate = estimates[batch_index]
        target = targets[env_index]
        segments = terrains[env_index]
        if conservative:
            references = cost.compute_conservative_references(estimate, target, segments, objective_indices[env_index])
        else:
            references = cost.compute_published_references(estimate[THRUST])
        model = PlanningModel(
            references,
            target[PAD_CENTRE],
            target[PAD_TOLERANCE],
            target[PAD_HEIGHT],
            estimate[THRUST],
            compute_rotation_integrals(estimate[TURN_RATE]),
            switching_cost,
            _select_reachable_segments(segments, estimate, horizon * STEP_SECONDS),
        )
        state = make_kinematic_state(estimate[X], estimate[Y], estimate[VX], estimate[VY], estimate[TILT])
        for index, value in enumerate(state[:] + physics.decode_action(int(estimate[LAST_ACTION]))):
            root_state[index] = value
        beam.run_search(
            _advance_nodes,
            model,
            root_state,
            ACTION_COUNT,
            beam_width,
            each_action,
            workspace,
            costs[batch_index],
            trajectories[batch_index],
        )
