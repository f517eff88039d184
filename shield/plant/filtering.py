"""The shield's work at each step: check the proposed action, and replace it with a near one that passes."""

from typing import NamedTuple

import numpy as np

from lunar_pilot.core.decoding import is_finite
from lunar_pilot.core.jit import clip, compile_borrowing, compile_kernel, compile_subroutine
from lunar_pilot.core.kernel_arguments import KernelArguments
from lunar_pilot.core.records import Bools, Floats, Ints
from lunar_pilot.shield.plant.rollouts import (
    RECOVERED,
    TIMED_OUT,
    ClosedLoop,
    Scenarios,
    Workspace,
    allocate_workspace,
    copy_values,
    find_action_index,
    load_state,
    roll_out,
    select_backup_action,
)

INVALID_PROPOSAL = TIMED_OUT + 1
OUTCOME_COUNT = INVALID_PROPOSAL + 1
BISECTION_COUNT = 5  # the replacement is within 1/32 of the distance between the backup action and the proposal
MAX_SEARCH_ROUNDS = 4  # each round of a continuous search adds the scenario that rejected the previous result
MAX_DISCRETE_CANDIDATES = 8


class ActionCheck(NamedTuple):
    """What `_check_action` needs besides the closed loop."""

    observation: Floats  # of the episode that is being checked, shape (field_count,)
    queue: Floats  # likewise, shape (delay_steps, action_size)
    horizon: int  # the most steps that a recovery may take
    scenario_order: Ints  # scenarios that have rejected an action at this step come first
    rejecting_count: Ints  # how many of those there are, shape (1,)
    distances: Floats  # scratch space, shape (action_count,)


class FilterState(NamedTuple):
    """Everything that `filter_proposals` keeps between steps, so that a step allocates nothing."""

    loop: ClosedLoop
    scenarios: Scenarios  # an action passes if the backup law recovers after it in all of them
    queues: Floats  # shape (episode_count, delay_steps, action_size)
    is_protected: Bools  # whether an action has passed in each episode, shape (episode_count,)
    work: Workspace
    check: ActionCheck
    candidates: Floats  # the proposal, the backup action, a search's result and scratch space; shape (4, action_size)


def create_filter_state(
    loop: ClosedLoop, scenarios: Scenarios, horizon: int, queues: Floats, is_protected: Bools
) -> KernelArguments[FilterState]:
    """Allocate the scratch space of `filter_proposals`. The result shares `queues` and `is_protected`."""
    check = ActionCheck(
        observation=np.empty(len(loop.margins)),
        queue=np.empty(queues.shape[1:]),
        horizon=horizon,
        scenario_order=np.empty(len(scenarios.delays), np.int64),
        rejecting_count=np.empty(1, np.int64),
        distances=np.empty(len(loop.action_table)),
    )
    work = allocate_workspace(loop, queues)
    candidates = np.empty((4, queues.shape[2]))
    return KernelArguments(FilterState(loop, scenarios, queues, is_protected, work, check, candidates))


@compile_subroutine
def _check_action(
    loop: ClosedLoop, scenarios: Scenarios, work: Workspace, check: ActionCheck, action: Floats, count: int
) -> int:
    """Return the first outcome other than RECOVERED among the first `count` scenarios, or else RECOVERED."""
    order = check.scenario_order
    for position in range(count):
        scenario = order[position]
        load_state(loop, work, check.observation, check.queue)
        for field in range(len(work.state)):
            work.state[field] += scenarios.initial_offsets[scenario, field]
        copy_values(action, work.action)
        # For a literal 0, numba would compile `roll_out` a second time.
        outcome = roll_out(loop, scenarios, scenario, work, int(np.int64(0)), check.horizon)
        if outcome != RECOVERED:
            for index in range(position, 0, -1):
                order[index] = order[index - 1]
            order[0] = scenario
            check.rejecting_count[0] += position >= check.rejecting_count[0]
            return outcome
    return RECOVERED


@compile_borrowing
def _search_continuous(
    loop: ClosedLoop, scenarios: Scenarios, work: Workspace, check: ActionCheck, candidates: Floats
) -> bool:
    """Move from the backup action towards the proposal, as far as passes. Returns whether any such action passed.

    Actuators whose proposed values do no harm take them first, and bisection moves the rest. The search uses only the
    scenarios that have rejected an action so far, and its result must then pass all of them.
    """
    proposal = candidates[0]
    result = candidates[2]
    trial = candidates[3]
    part_count = len(proposal)
    restored_count = part_count if part_count > 1 else 0
    for _ in range(MAX_SEARCH_ROUNDS):
        copy_values(candidates[1], result)
        has_moved = False
        fraction = 0.5  # of the way from `result` to the proposal
        interval = 1.0  # from `result` to the nearest rejected action, in the same unit
        for attempt in range(restored_count + BISECTION_COUNT):
            for part in range(part_count):
                weight = 1.0 * (part == attempt) if attempt < restored_count else fraction
                trial[part] = proposal[part] + (1 - weight) * (result[part] - proposal[part])
            has_passed = _check_action(loop, scenarios, work, check, trial, check.rejecting_count[0]) == RECOVERED
            if has_passed:
                copy_values(trial, result)
                has_moved = True
            if attempt >= restored_count:
                interval = fraction / (1 - fraction) if has_passed else fraction
                fraction = interval / 2
        if not has_moved:
            return False
        if _check_action(loop, scenarios, work, check, result, len(check.scenario_order)) == RECOVERED:
            return True
    return False


@compile_borrowing
def _search_discrete(
    loop: ClosedLoop, scenarios: Scenarios, work: Workspace, check: ActionCheck, candidates: Floats
) -> bool:
    """Try the actions that are nearer to the proposal than the backup action is. Returns whether one passed."""
    inputs = loop.action_inputs
    proposal_index = find_action_index(loop.action_table, candidates[0])
    backup_index = find_action_index(loop.action_table, candidates[1])
    distances = check.distances
    for action_index in range(len(inputs)):
        distances[action_index] = 0.0
        for index in range(inputs.shape[1]):
            distances[action_index] += (inputs[action_index, index] - inputs[proposal_index, index]) ** 2
    excluded = distances[backup_index] + 1
    distances[proposal_index] = excluded
    for _ in range(MAX_DISCRETE_CANDIDATES):
        nearest_index = backup_index
        for action_index in range(len(inputs)):
            if distances[action_index] < distances[nearest_index]:
                nearest_index = action_index
        if nearest_index == backup_index or backup_index == proposal_index:
            break
        distances[nearest_index] = excluded
        copy_values(loop.action_table[nearest_index], candidates[2])
        if _check_action(loop, scenarios, work, check, candidates[2], len(check.scenario_order)) == RECOVERED:
            return True
    return False


@compile_borrowing
def _load_proposal(loop: ClosedLoop, proposals: Floats, row: int, proposal: Floats) -> bool:
    """Copy one proposal, clipped to its bounds. Returns False, and copies nothing usable, if it is not an action."""
    for part in range(len(proposal)):
        value = proposals[row, part]
        if not is_finite(value):
            return False
        if not len(loop.action_table):
            value = clip(value, loop.input_bounds[0, part], loop.input_bounds[1, part])
        elif not 0 <= value <= loop.action_table[len(loop.action_table) - 1, part]:
            return False
        proposal[part] = value
    return True


@compile_borrowing
def _is_on_schedule(loop: ClosedLoop, state: Floats) -> bool:
    """Return whether the table of references reaches `state`. Beyond it, the terminal set has not been verified."""
    position = (state[loop.schedule_field] - loop.schedule_start) * loop.schedule_rate
    return bool(-1 <= position <= len(loop.references))


@compile_kernel
def filter_proposals(
    state: KernelArguments[FilterState], env_indices: Ints, observations: Floats, actions: Floats, outcomes: Ints
) -> None:
    """Replace each proposed action that fails the check.

    Args:
        state: From `create_filter_state`. Its `is_protected` is updated in place.
        env_indices: The episode of each row, shape (batch_size,).
        observations: Shape (batch_size, field_count).
        actions: The proposals, shape (batch_size, action_size). Replaced in place by the actions to execute.
        outcomes: Receives each proposal's outcome, plus OUTCOME_COUNT if its episode is not protected.
    """
    loop, scenarios, queues, is_protected, work, check, candidates = state.value
    scenario_order = check.scenario_order
    scenario_count = len(scenario_order)
    for row in range(len(env_indices)):
        env_index = env_indices[row]
        copy_values(observations[row], check.observation)
        for age in range(queues.shape[1]):
            copy_values(queues[env_index, age], check.queue[age])
        # Each row starts from the same order, so that its result does not depend on the rest of the batch.
        for scenario in range(scenario_count):
            scenario_order[scenario] = scenario
        check.rejecting_count[0] = 0
        outcomes[row] = INVALID_PROPOSAL
        if _load_proposal(loop, actions, row, candidates[0]):
            outcomes[row] = _check_action(loop, scenarios, work, check, candidates[0], scenario_count)
        has_passed = outcomes[row] == RECOVERED
        chosen_row = 0
        if not has_passed:
            load_state(loop, work, check.observation, check.queue)
            select_backup_action(loop, work)
            copy_values(work.action, candidates[1])
            if outcomes[row] != INVALID_PROPOSAL and len(loop.action_table):
                has_passed = _search_discrete(loop, scenarios, work, check, candidates)
            elif outcomes[row] != INVALID_PROPOSAL:
                has_passed = _search_continuous(loop, scenarios, work, check, candidates)
            chosen_row = 2 if has_passed else 1
        # In a protected episode, the last check that passed has covered the backup action already.
        if not has_passed and not is_protected[env_index]:
            has_passed = _check_action(loop, scenarios, work, check, candidates[1], scenario_count) == RECOVERED
        is_protected[env_index] = (is_protected[env_index] or has_passed) and _is_on_schedule(loop, observations[row])
        outcomes[row] += 0 if is_protected[env_index] else OUTCOME_COUNT
        copy_values(candidates[chosen_row], actions[row])
