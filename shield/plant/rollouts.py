"""Rollouts of a plant under its backup law: the check on which the shield and its synthesis both rest.

Terms used throughout this package:
    queue: The last `delay_steps` executed codec actions, newest first. Shape (delay_steps, action_size).
    input: An action as the backup law's output, shape (input_size,). A continuous action is its own input.
    error: The state and then the queue's inputs, minus their reference.
        Shape (error_size,), where error_size = field_count + delay_steps * input_size.
"""

from typing import NamedTuple

import numpy as np

from lunar_pilot.core.jit import clip, compile_borrowing, compile_kernel, compile_subroutine
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.teachers.plant.native import call_native

# The outcomes of a rollout.
RECOVERED = 0
LEFT_SAFE_SET = 1
TIMED_OUT = 2

NOISE_PERIOD = 8  # steps after which a scenario's sensor noise repeats
TERMINAL_MARGIN_FACTOR = 2.0  # the terminal set keeps this multiple of a rollout's margin


class ClosedLoop(NamedTuple):
    """A plant with a backup law and a terminal set, in the form that kernels take.

    Without `backup_address`, the law is `reference input - gain @ clip(error, -error_limits, error_limits)`.
    """

    step_address: int
    safe_address: int
    backup_address: int  # of the user's `backup`, or 0
    backup_strengths: Floats  # what that function is given as `strength`, shape (fault_count,)
    action_table: Floats  # every codec action, shape (action_count, action_size); no rows if actions are continuous
    action_inputs: Floats  # the input of each of those, shape (action_count, input_size)
    input_bounds: Floats  # low and high, shape (2, input_size)
    references: Floats  # a state and then an input at each knot, shape (knot_count, field_count + input_size)
    schedule_field: int  # the field along which the knots lie
    schedule_start: float  # its value at the first knot
    schedule_rate: float  # knots per unit of that field; 0 with one knot
    gain: Floats  # shape (input_size, error_size)
    error_limits: Floats  # shape (error_size,)
    margins: Floats  # a state must stay safe when each field's error grows by this fraction, shape (field_count,)
    # With obstacles, it must also stay safe at each of these offsets. Shape (offset_count, field_count).
    margin_offsets: Floats
    field_limits: Floats  # where the plant clamps each field, and so needs no margin; shape (2, field_count)
    jump_fields: Ints  # the fields, such as setpoints, that a scenario may set to a new value
    # The terminal set is the safe part of |terminal_factor @ (error - terminal_center)| <= 1.
    terminal_center: Floats
    terminal_factor: Floats


class Scenarios(NamedTuple):
    """Realizations of the declared uncertainty. Each has two phases, and the second starts at its switch step."""

    strengths: Floats  # shape (scenario_count, 2, fault_count)
    switch_steps: Ints
    delays: Ints  # in steps
    initial_offsets: Floats  # the true state minus the observation, shape (scenario_count, field_count)
    drifts: Floats  # added to the state at each step, shape (scenario_count, 2, field_count)
    sensor_noise: Floats  # shape (scenario_count, NOISE_PERIOD, field_count)
    jump_steps: Ints  # when the jump fields change; -1 for never
    jump_values: Floats  # shape (scenario_count, field_count)


class Workspace(NamedTuple):
    """The variables of one rollout."""

    state: Floats
    queue: Floats
    action: Floats
    effective_action: Floats
    reference: Floats
    error: Floats
    inputs: Floats
    probe_state: Floats


@compile_kernel
def allocate_workspace(loop: ClosedLoop, queues: Floats) -> Workspace:
    _, delay_steps, action_size = queues.shape
    field_count = len(loop.margins)
    input_size, error_size = loop.gain.shape
    return Workspace(
        np.empty(field_count),
        np.empty((delay_steps, action_size)),
        np.empty(action_size),
        np.empty(action_size),
        np.empty(field_count + input_size),
        np.empty(error_size),
        np.empty(input_size),
        np.empty(field_count),
    )


@compile_borrowing
def copy_values(source: Floats, destination: Floats) -> None:
    """A loop, because numba's slice assignment is slower for short arrays and compiles slowly."""
    for index in range(len(destination)):
        destination[index] = source[index]


@compile_borrowing
def find_action_index(action_table: Floats, action: Floats) -> int:
    """Return the row of `action_table`, which counts through the parts' options, that holds `action`."""
    action_index = 0.0
    for part in range(len(action)):
        action_index = action_index * (action_table[len(action_table) - 1, part] + 1) + action[part]
    return int(action_index)


@compile_borrowing
def _compute_error(loop: ClosedLoop, work: Workspace) -> None:
    """Set `work.reference` and `work.error` from `work.state` and `work.queue`."""
    references = loop.references
    last_knot = len(references) - 1
    position = clip((work.state[loop.schedule_field] - loop.schedule_start) * loop.schedule_rate, 0.0, last_knot)
    if last_knot:
        knot = min(int(position), last_knot - 1)
        for index in range(len(work.reference)):
            change = references[knot + 1, index] - references[knot, index]
            work.reference[index] = references[knot, index] + (position - knot) * change
    field_count = len(work.state)
    for field in range(field_count):
        work.error[field] = work.state[field] - work.reference[field]
    input_size = len(work.inputs)
    for age in range(len(work.queue)):
        action_index = find_action_index(loop.action_table, work.queue[age]) if len(loop.action_table) else -1
        for index in range(input_size):
            value = work.queue[age, index] if action_index < 0 else loop.action_inputs[action_index, index]
            work.error[field_count + age * input_size + index] = value - work.reference[field_count + index]


@compile_borrowing
def _limit_field(loop: ClosedLoop, field: int, value: float) -> float:
    return clip(value, loop.field_limits[0, field], loop.field_limits[1, field])


@compile_borrowing
def _is_safe(loop: ClosedLoop, state: Floats) -> bool:
    return call_native(loop.safe_address, state, state, state, state) >= 0


@compile_borrowing
def _is_safe_with_margin(loop: ClosedLoop, work: Workspace, factor: float) -> bool:
    probe = work.probe_state
    for row in range(len(loop.margin_offsets)):
        for field in range(len(probe)):
            probe[field] = _limit_field(loop, field, work.state[field] + factor * loop.margin_offsets[row, field])
        if not _is_safe(loop, probe):
            return False
    for field in range(len(probe)):
        probe[field] = _limit_field(loop, field, work.state[field] + factor * loop.margins[field] * work.error[field])
    return _is_safe(loop, probe)


@compile_borrowing
def _is_in_terminal_ellipsoid(loop: ClosedLoop, error: Floats) -> bool:
    squared_level = 0.0
    for row in range(len(loop.terminal_factor)):
        component = 0.0
        for index in range(len(error)):
            component += loop.terminal_factor[row, index] * (error[index] - loop.terminal_center[index])
        squared_level += component * component
        if squared_level > 1:
            return False
    return True


@compile_borrowing
def _convert_inputs_to_action(loop: ClosedLoop, work: Workspace) -> None:
    """Set `work.action` to the legal action that is nearest to `work.inputs`."""
    nearest_index = 0
    nearest_distance = 0.0
    for action_index in range(len(loop.action_table)):
        distance = 0.0
        for index in range(len(work.inputs)):
            distance += (work.inputs[index] - loop.action_inputs[action_index, index]) ** 2
        if action_index == 0 or distance < nearest_distance:
            nearest_index = action_index
            nearest_distance = distance
    for part in range(len(work.action)):
        if len(loop.action_table):
            work.action[part] = loop.action_table[nearest_index, part]
        else:
            work.action[part] = clip(work.inputs[part], loop.input_bounds[0, part], loop.input_bounds[1, part])


@compile_borrowing
def _apply_backup_law(loop: ClosedLoop, work: Workspace) -> bool:
    """Set `work.action` from the measured `work.probe_state` and `work.error`. False if the user's `backup` failed."""
    field_count = len(work.state)
    has_succeeded = True
    if loop.backup_address:
        result = call_native(loop.backup_address, work.probe_state, work.action, loop.backup_strengths, work.inputs)
        has_succeeded = result >= 0
    if not loop.backup_address or not has_succeeded:
        for row in range(len(work.inputs)):
            value = work.reference[field_count + row]
            for index in range(len(work.error)):
                limit = loop.error_limits[index]
                value -= loop.gain[row, index] * clip(work.error[index], -limit, limit)
            work.inputs[row] = value
    _convert_inputs_to_action(loop, work)
    return has_succeeded


@compile_borrowing
def load_state(loop: ClosedLoop, work: Workspace, state: Floats, queue: Floats) -> None:
    """Copy `state` and `queue` to `work`."""
    copy_values(state, work.state)
    for index in range(len(work.reference)):
        work.reference[index] = loop.references[0, index]
    for age in range(len(work.queue)):
        for part in range(len(work.action)):
            work.queue[age, part] = queue[age, part]


@compile_subroutine
def select_backup_action(loop: ClosedLoop, work: Workspace) -> None:
    """Set `work.error` and `work.action` for the observation in `work.state`."""
    _compute_error(loop, work)
    copy_values(work.state, work.probe_state)
    _apply_backup_law(loop, work)


@compile_borrowing
def push_action(queue: Floats, action: Floats) -> None:
    """Insert `action` at the front of `queue`, and drop the oldest entry."""
    for age in range(len(queue) - 1, -1, -1):
        for part in range(len(action)):
            queue[age, part] = queue[age - 1, part] if age else action[part]


@compile_borrowing
def _advance_plant(loop: ClosedLoop, scenarios: Scenarios, scenario: int, work: Workspace, step: int) -> bool:
    """Execute `work.action` for one step. Returns whether the new state is safe."""
    if step == scenarios.jump_steps[scenario]:
        for index in range(len(loop.jump_fields)):
            work.state[loop.jump_fields[index]] = scenarios.jump_values[scenario, loop.jump_fields[index]]
    delay = scenarios.delays[scenario]
    for part in range(len(work.action)):
        work.effective_action[part] = work.queue[delay - 1, part] if delay else work.action[part]
    push_action(work.queue, work.action)
    phase = int(step >= scenarios.switch_steps[scenario])
    strengths = scenarios.strengths[scenario, phase]
    if call_native(loop.step_address, work.state, work.effective_action, strengths, work.state) < 0:
        return False
    for field in range(len(work.state)):
        work.state[field] = _limit_field(loop, field, work.state[field] + scenarios.drifts[scenario, phase, field])
    return _is_safe(loop, work.state)


@compile_subroutine
def roll_out(
    loop: ClosedLoop, scenarios: Scenarios, scenario: int, work: Workspace, min_steps: int, max_steps: int
) -> int:
    """Execute `work.action`, and then the backup law, from the true state in `work.state`.

    Returns:
        RECOVERED as soon as the state is in the terminal set after at least `min_steps` steps, LEFT_SAFE_SET as soon
        as it lacks its margin, and otherwise TIMED_OUT after `max_steps` steps. `work` holds the last state.
    """
    for step in range(max_steps):
        if not _advance_plant(loop, scenarios, scenario, work, step):
            return LEFT_SAFE_SET
        _compute_error(loop, work)
        if not _is_safe_with_margin(loop, work, 1.0):
            return LEFT_SAFE_SET
        is_terminal = step + 1 >= min_steps and _is_in_terminal_ellipsoid(loop, work.error)
        if is_terminal and _is_safe_with_margin(loop, work, TERMINAL_MARGIN_FACTOR):
            return RECOVERED
        for field in range(len(work.state)):
            noise = scenarios.sensor_noise[scenario, step % NOISE_PERIOD, field]
            work.probe_state[field] = work.state[field] + noise
            work.error[field] += noise
        if not _apply_backup_law(loop, work):
            return LEFT_SAFE_SET
    return TIMED_OUT


@compile_kernel
def simulate_batch(
    loop: ClosedLoop,
    scenarios: Scenarios,
    scenario_indices: Ints,
    step_ranges: Ints,
    states: Floats,
    queues: Floats,
    first_actions: Floats,
) -> tuple[Ints, Floats]:
    """Run one rollout for each row.

    Args:
        loop: The closed loop.
        scenarios: The scenarios to which `scenario_indices` refers.
        scenario_indices: Shape (batch_size,).
        step_ranges: Each rollout's `min_steps` and `max_steps`, shape (batch_size, 2).
        states: Shape (batch_size, field_count).
        queues: Shape (batch_size, delay_steps, action_size).
        first_actions: Shape (batch_size, action_size), for `states` that are observations. With no rows, `states`
            are true states, and the backup law acts from the first step.
    Returns:
        The outcomes, shape (batch_size,), and the last errors, shape (batch_size, error_size).
    """
    work = allocate_workspace(loop, queues)
    outcomes = np.empty(len(states), np.int64)
    errors = np.empty((len(states), len(work.error)))
    for row in range(len(states)):
        scenario = scenario_indices[row]
        load_state(loop, work, states[row], queues[row])
        if len(first_actions):
            copy_values(first_actions[row], work.action)
            for field in range(len(work.state)):
                work.state[field] += scenarios.initial_offsets[scenario, field]
        else:
            select_backup_action(loop, work)
        outcomes[row] = roll_out(loop, scenarios, scenario, work, step_ranges[row, 0], step_ranges[row, 1])
        copy_values(work.error, errors[row])
    return outcomes, errors


@compile_kernel
def evaluate_backup_law(loop: ClosedLoop, states: Floats, queues: Floats) -> tuple[Floats, Floats]:
    """Return each row's backup action, shape (batch_size, action_size), and error, shape (batch_size, error_size)."""
    work = allocate_workspace(loop, queues)
    actions = np.empty((len(states), len(work.action)))
    errors = np.empty((len(states), len(work.error)))
    for row in range(len(states)):
        load_state(loop, work, states[row], queues[row])
        select_backup_action(loop, work)
        copy_values(work.action, actions[row])
        copy_values(work.error, errors[row])
    return actions, errors
