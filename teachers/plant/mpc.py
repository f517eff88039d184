"""Adaptive beam-search MPC on a user's model, for plants with discrete actions."""

import numpy as np

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.jit import compile_inline, compile_kernel, run_in_threads
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.teachers import beam
from lunar_pilot.teachers.beam import ACTION, STATE, TOTAL_COST, allocate_workspace, run_search
from lunar_pilot.teachers.mpc import BeamMpc, MpcConfig
from lunar_pilot.teachers.plant.estimator import PlantEstimator
from lunar_pilot.teachers.plant.model import UNSAFE_STEP_COST, PlantModel
from lunar_pilot.teachers.plant.native import call_native


@compile_inline
def _advance_nodes(nodes: Floats, node_count: int, model: tuple[int, Floats, Floats, Floats, Floats]) -> None:
    stage_address, strengths, state, action, lowest_cost = model
    for node in range(node_count):
        for field in range(len(state)):
            state[field] = nodes[STATE + field, node]
        action[0] = nodes[ACTION, node]
        step_cost = call_native(stage_address, state, action, strengths, state)
        lowest_cost[0] = min(lowest_cost[0], step_cost)
        for field in range(len(state)):
            nodes[STATE + field, node] = state[field]
        nodes[TOTAL_COST, node] += max(step_cost, 0.0)


@compile_kernel
def _search_batch(
    stage_address: int, state_estimates: Floats, field_count: int, horizon: int, beam_width: int, costs: Floats
) -> bool:
    """Fill `costs`, shape (batch_size, action_count). Returns False if the user's model failed."""
    action_count = costs.shape[1]
    workspace = allocate_workspace(STATE + field_count, action_count, horizon, beam_width, True)
    no_trajectory = np.empty((0, 2))
    state = np.empty(field_count)
    action = np.empty(1)
    lowest_cost = np.zeros(1)
    for row in range(len(state_estimates)):
        model = (stage_address, state_estimates[row, field_count:], state, action, lowest_cost)
        start = state_estimates[row, :field_count]
        run_search(_advance_nodes, model, start, action_count, beam_width, True, workspace, costs[row], no_trajectory)
        if lowest_cost[0] < 0:
            return False
    return True


class PlantMpc(BeamMpc):
    """Plans with the estimated strengths, from the state in which the next action will take effect."""

    def __init__(self, model: PlantModel, config: MpcConfig) -> None:
        super().__init__(config, PlantEstimator(model, compensates_delay=True), True)
        self._model = model
        action_count = len(model.action_table)
        max_beam_width = beam.NODE_INDEX_MASK // action_count
        if config.beam > max_beam_width:
            raise InputError(f"beam={config.beam} is too wide: with {action_count} actions it can be {max_beam_width}")

    def search_plans(self, state_estimates: Floats, env_indices: Ints, each_action: bool, paths: Floats) -> Floats:
        model = self._model
        field_count = len(model.spec.field_names)
        search_size = self.config.horizon, self.config.beam
        total_costs = np.empty((len(state_estimates), len(model.action_table)))

        def search_rows(rows: slice) -> None:
            estimates = state_estimates[rows]
            model.run_planner(
                lambda address: _search_batch(address, estimates, field_count, *search_size, total_costs[rows])
            )

        model.get_function("stage")  # Compile before the threads start.
        run_in_threads(search_rows, len(state_estimates))
        unsafe_step_counts, costs = np.divmod(total_costs, UNSAFE_STEP_COST)
        # The smallest penalty that keeps the order. UNSAFE_STEP_COST would hide every other difference in the labels.
        penalty = np.ptp(costs, axis=1, keepdims=True) + 1
        excess_counts = unsafe_step_counts - unsafe_step_counts.min(axis=1, keepdims=True)
        return costs + penalty * excess_counts  # type: ignore[no-any-return]
