"""The kernels with which action codecs decode answers. For one row, NumPy would take as long as a small network."""

import numpy as np

from lunar_pilot.core.jit import clip, compile_borrowing, compile_kernel
from lunar_pilot.core.records import NO_ACTION, Floats, Ints

_EXPONENT_MASK = 0x7FF << 52


@compile_borrowing
def is_finite(value: float) -> bool:
    """Test a value that was read from an array by its bits, because fast-math kernels assume `isfinite`."""
    return bool(np.float64(value).view(np.int64) & _EXPONENT_MASK != _EXPONENT_MASK)


@compile_kernel
def decode_modes(probabilities: Floats, group_offsets: Ints, actions: Ints) -> None:
    """Find each group's most probable option, or NO_ACTION for all groups of a row that is not finite.

    Args:
        probabilities: All groups end to end, shape (batch_size, column_count).
        group_offsets: Each group's first column and then column_count, shape (group_count + 1,).
        actions: The output, row by row. Shape (batch_size * group_count,).
    """
    group_count = len(group_offsets) - 1
    for row in range(len(probabilities)):
        is_valid = True
        for column in range(probabilities.shape[1]):
            is_valid &= is_finite(probabilities[row, column])
        for group in range(group_count):
            best_column = group_offsets[group]
            for column in range(group_offsets[group] + 1, group_offsets[group + 1]):
                if probabilities[row, column] > probabilities[row, best_column]:
                    best_column = column
            actions[row * group_count + group] = best_column - group_offsets[group] if is_valid else NO_ACTION


@compile_kernel
def decode_expectations(probabilities: Floats, group_offsets: Ints, levels: Floats, actions: Floats) -> None:
    """Compute each group's expected level, or NaN for all groups of a row that is not finite.

    Args:
        probabilities: All groups end to end, shape (batch_size, column_count).
        group_offsets: Each group's first column and then column_count, shape (group_count + 1,).
        levels: The value of each column, ascending within a group. Shape (column_count,).
        actions: The output, shape (batch_size, group_count).
    """
    for row in range(len(probabilities)):
        is_valid = True
        for group in range(len(group_offsets) - 1):
            start = group_offsets[group]
            stop = group_offsets[group + 1]
            expectation = 0.0
            for column in range(start, stop):
                is_valid &= is_finite(probabilities[row, column])
                expectation += probabilities[row, column] * levels[column]
            # Rounding can put an expectation just outside its bounds.
            actions[row, group] = clip(expectation, levels[start], levels[stop - 1])
        for group in range(0 if is_valid else actions.shape[1]):
            actions[row, group] = np.nan
