"""Beam search over a fixed set of actions, for any model that can advance a block of nodes.

Nodes are the columns of one array, so that a model's loop over them compiles to vector instructions.
The children of one parent are adjacent, and so are the nodes of one beam.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lunar_pilot.core.jit import clip, compile_inline, compile_kernel
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.core.vectors import SEARCH_LANE_COUNT, VECTOR_LANE_COUNT, broadcast_store, find_next_key

# The rows that the search owns. The model's state starts at STATE.
ACTION, TOTAL_COST, ALIVE, STATE = range(4)
# A sort key is a cost's bit pattern with the node's index in the lowest bits. Costs are never negative, so keys have
# the same order as costs. They are also unique, and break a tie in favour of the earlier node.
NODE_INDEX_BITS = 14
NODE_INDEX_MASK = (1 << NODE_INDEX_BITS) - 1
MAX_KEY = np.iinfo(np.int64).max
# Adding the first to a key, and limiting it to the second, makes it the bit pattern of a normal float.
MIN_FLOAT_KEY = 0x001 << 52
MAX_FLOAT_KEY = 0x7FD << 52
MAX_NARROW_BEAM_WIDTH = 6  # up to this, one pass for each kept node is faster than a search for the threshold
# The range of an interpolated pivot, as a fraction of the remaining key interval.
MIN_PIVOT_FRACTION = 0.05
MAX_PIVOT_FRACTION = 0.9

# Two blocks of nodes, their sort keys, and the columns of the nodes kept at each depth.
type Workspace = tuple[Floats, Floats, Ints, Ints]


@compile_kernel
def allocate_workspace(
    row_count: int, action_count: int, horizon: int, beam_width: int, each_action: bool
) -> Workspace:
    """Allocate the arrays of `run_search`. Each row starts a cache line, so that no vector load spans two.

    Args:
        row_count: STATE, plus the model's state and scratch rows.
        action_count: As in `run_search`.
        horizon: Steps per plan.
        beam_width: As in `run_search`.
        each_action: As in `run_search`.
    """
    parent_count = (action_count if each_action else 1) * beam_width
    column_count = (parent_count * action_count // VECTOR_LANE_COUNT + 2) * VECTOR_LANE_COUNT
    element_count = (2 * row_count + 1) * column_count
    memory = np.empty(element_count + VECTOR_LANE_COUNT)
    offset = -int(memory.ctypes.data // memory.itemsize) % VECTOR_LANE_COUNT
    blocks = memory[offset : offset + element_count].reshape((2 * row_count + 1, column_count))
    nodes = blocks[:row_count]
    next_nodes = blocks[row_count : 2 * row_count]
    for parent in range(parent_count):
        for action in range(action_count):
            nodes[ACTION, parent * action_count + action] = action
            next_nodes[ACTION, parent * action_count + action] = action
    return nodes, next_nodes, blocks[-1].view(np.int64), np.empty((horizon, parent_count + 1), np.int64)


@compile_inline
def _partition_keys(keys: Ints, key_count: int, pivot: int) -> tuple[int, int, int]:
    """Return the number of keys that are at most `pivot`, the largest of those, and the smallest of the others."""
    lower_count = 0
    max_lower = 0
    min_upper = MAX_KEY
    for index in range(key_count):
        key = keys[index]
        lower_count += key <= pivot
        max_lower = max(max_lower, key if key <= pivot else 0)
        min_upper = min(min_upper, MAX_KEY if key <= pivot else key)
    return lower_count, max_lower, min_upper


@compile_inline
def _find_threshold(keys: Ints, key_count: int, keep_count: int, low: int, high: int) -> int:
    """Return a value that exactly `keep_count` keys do not exceed. All keys are in [low, high].

    This is an interpolation search, because counting vectorises and sorting does not.
    """
    count_below_low = 0
    count_through_high = key_count
    while True:
        fraction = (keep_count - count_below_low - 0.5) / (count_through_high - count_below_low - 1)
        pivot = low + int(clip(fraction, MIN_PIVOT_FRACTION, MAX_PIVOT_FRACTION) * (high - low))
        lower_count, max_lower, min_upper = _partition_keys(keys, key_count, pivot)
        if lower_count == keep_count:
            return pivot
        if lower_count > keep_count:
            high = max_lower
            count_through_high = lower_count
        else:
            low = min_upper
            count_below_low = lower_count


@compile_inline
def _select_from_narrow_beams(
    cost_bits: Ints, beam_count: int, node_count: int, keep_count: int, keys: Ints, selected: Ints
) -> None:
    """As `select_best_nodes`, with no branch that depends on a cost. Unsigned indices need no check for a sign."""
    for beam_index in range(beam_count):
        for index in range(node_count):
            column = np.uint64(beam_index * node_count + index)
            keys[column] = (min(max(cost_bits[column], 0), MAX_FLOAT_KEY) + MIN_FLOAT_KEY) & ~NODE_INDEX_MASK | index
    # The beams are the inner loop, because the processor can overlap their independent passes.
    for rank in range(keep_count):
        for beam_index in range(beam_count):
            slot = beam_index * keep_count + rank
            floor = selected[np.uint64(slot - 1)] if rank else 0
            first_column = beam_index * node_count
            selected[np.uint64(slot)] = find_next_key(keys, first_column, first_column + node_count, floor)
    for slot in range(beam_count * keep_count):
        keys[slot] = selected[slot] & NODE_INDEX_MASK
    for beam_index in range(beam_count):
        first_slot = beam_index * keep_count
        for rank in range(keep_count):
            index = keys[np.uint64(first_slot + rank)]
            slot = first_slot
            for other_rank in range(keep_count):
                slot += keys[np.uint64(first_slot + other_rank)] < index
            selected[np.uint64(slot)] = beam_index * node_count + index


@compile_kernel
def select_best_nodes(
    nodes: Floats, beam_count: int, node_count: int, keep_count: int, keys: Ints, selected: Ints
) -> None:
    """Select the `keep_count` nodes with the lowest cost in each beam, in their original order.

    Args:
        nodes: Shape (row_count, at least beam_count * node_count).
        beam_count: The number of beams.
        node_count: Nodes per beam.
        keep_count: At most `node_count`.
        keys: Scratch space for beam_count * node_count values.
        selected: The output for the nodes' columns, with space for beam_count * keep_count + 1 values.
    """
    cost_bits = nodes[TOTAL_COST].view(np.int64)
    if keep_count <= MAX_NARROW_BEAM_WIDTH and node_count >= SEARCH_LANE_COUNT:
        _select_from_narrow_beams(cost_bits, beam_count, node_count, keep_count, keys, selected)
        return
    selected_count = np.uint64(0)  # an unsigned index needs no check for a negative value
    for beam_index in range(beam_count):
        first_column = beam_index * node_count
        min_key = MAX_KEY
        max_key = 0
        for index in range(node_count):
            key = cost_bits[np.uint64(first_column + index)] & ~NODE_INDEX_MASK | index
            keys[index] = key
            min_key = min(min_key, key)
            max_key = max(max_key, key)
        if keep_count == node_count:
            threshold = max_key
        elif keep_count == 1:
            threshold = min_key
        else:
            threshold = _find_threshold(keys, node_count, keep_count, min_key, max_key)
        for index in range(node_count):
            selected[selected_count] = first_column + index
            selected_count += np.uint64(keys[index] <= threshold)


@compile_inline
def _initialize_nodes(nodes: Floats, root_state: Floats, node_count: int) -> None:
    for node in range(node_count):
        nodes[TOTAL_COST, node] = 0.0
        nodes[ALIVE, node] = 1.0
        for index in range(len(root_state)):
            nodes[STATE + index, node] = root_state[index]


@compile_inline
def _expand_parents(
    nodes: Floats, children: Floats, parents: Ints, parent_count: int, state_size: int, action_count: int
) -> None:
    """Copy each parent's cost and state to its `action_count` children."""
    for row in range(TOTAL_COST, STATE + state_size):
        for slot in range(parent_count):
            value = nodes[row, np.uint64(parents[slot])]
            # A store can run past the last child. The next parent's stores overwrite the excess.
            for action in range(0, action_count, VECTOR_LANE_COUNT):
                broadcast_store(children, row, slot * action_count + action, value)


@compile_kernel
def _backtrack_action(history: Ints, slot: int, depth: int, action_count: int) -> int:
    """Return the action at `depth` of the plan that ended in `slot`."""
    for later_depth in range(len(history) - 1, depth, -1):
        slot = history[later_depth, slot] // action_count
    return int(history[depth, slot]) % action_count


@compile_inline
def run_search(
    advance_nodes: Callable[[Floats, int, Any], None],
    model: Any,
    root_state: Floats,
    action_count: int,
    beam_width: int,
    each_action: bool,
    workspace: Workspace,
    costs: Floats,
    trajectory: Floats,
) -> None:
    """Search from `root_state`, and write the best plan's cost under its first action.

    Args:
        advance_nodes: `advance_nodes(nodes, node_count, model)` applies each node's ACTION to its state, adds to its
            TOTAL_COST, which must not become negative, and sets ALIVE to 0 when its plan terminates.
        model: Passed to `advance_nodes`.
        root_state: Shape (state_size,).
        action_count: Children per node.
        beam_width: Nodes kept per beam at each depth.
        each_action: Give each first action its own beam, so that each gets a cost.
        workspace: From `allocate_workspace`. It sets the horizon.
        costs: The output, shape (action_count,). Entries without a plan are left unchanged.
        trajectory: The output for the first state variables along the best plan, shape (horizon or 0, variable_count).
    """
    nodes, next_nodes, keys, history = workspace
    _initialize_nodes(nodes, root_state, action_count)
    beam_count = action_count if each_action else 1
    node_count = 1 if each_action else action_count

    for depth in range(len(history)):
        advance_nodes(nodes, beam_count * node_count, model)
        is_last = depth == len(history) - 1
        keep_count = 1 if is_last else min(beam_width, node_count)
        selected = history[depth]
        select_best_nodes(nodes, beam_count, node_count, keep_count, keys, selected)
        if not is_last:
            _expand_parents(nodes, next_nodes, selected, beam_count * keep_count, len(root_state), action_count)
            nodes, next_nodes = next_nodes, nodes
            node_count = keep_count * action_count

    for slot in range(beam_count):
        costs[_backtrack_action(history, slot, 0, action_count)] = nodes[TOTAL_COST, history[-1, slot]]

    if len(trajectory):
        best_slot = int(costs.argmin()) if each_action else 0
        _initialize_nodes(nodes, root_state, 1)
        for depth in range(len(trajectory)):
            nodes[ACTION, 0] = _backtrack_action(history, best_slot, depth, action_count)
            was_alive = nodes[ALIVE, 0]
            advance_nodes(nodes, int(np.int64(1)), model)  # numba would compile another version for a literal 1
            for index in range(trajectory.shape[1]):
                trajectory[depth, index] = nodes[STATE + index, 0] if was_alive else trajectory[depth - 1, index]
        nodes[ACTION, 0] = 0
