"""Executes a `Program` with numba. Rows run one at a time, so a row's result never depends on its batch."""

import math

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple
from numpy.typing import ArrayLike, NDArray

from lunar_pilot.core.jit import compile_inline, compile_kernel, run_in_threads
from lunar_pilot.students.graph.program import (
    CACHE_LINE_BYTES,
    EXP2_INPUT_LIMIT,
    EXP2_POLYNOMIAL,
    GELU_DENOMINATOR,
    GELU_INPUT_LIMIT,
    GELU_NUMERATOR,
    LAYER_NORM_EPSILON,
    LOG2_E,
    VECTOR_LENGTH,
    Instruction,
    Opcode,
    Program,
)
from lunar_pilot.students.graph.simd import (
    FLOAT32_BYTES,
    TILE_ROW_COUNT,
    Pointer,
    Vector,
    broadcast_scalar,
    cast_to_pointer,
    clip_magnitude,
    compute_powers_of_two,
    load_vector,
    mask_lanes,
    multiply_tile,
    offset_pointer,
    reduce_max,
    reduce_sum,
    round_lanes,
    store_vector,
)

INSTRUCTION_LENGTH = len(Instruction._fields)
LOWEST_FLOAT32 = np.finfo(np.float32).min


@compile_inline
def _evaluate_polynomial(coefficients: tuple[float, ...], argument: Vector) -> Vector:
    result = broadcast_scalar(coefficients[0])
    for index in range(1, len(coefficients)):
        result = result * argument + broadcast_scalar(coefficients[index])
    return result


@compile_inline
def _compute_exp(argument: Vector) -> Vector:
    exponent = clip_magnitude(argument * broadcast_scalar(LOG2_E), EXP2_INPUT_LIMIT)
    integer_part = round_lanes(exponent)
    return _evaluate_polynomial(EXP2_POLYNOMIAL, exponent - integer_part) * compute_powers_of_two(integer_part)


@compile_kernel
def _apply_gelu(output: Pointer, source: Pointer, size: int) -> None:
    for index in range(0, size, VECTOR_LENGTH):
        argument = load_vector(source, index)
        clipped = clip_magnitude(argument, GELU_INPUT_LIMIT)
        square = clipped * clipped
        ratio = _evaluate_polynomial(GELU_NUMERATOR, square) / _evaluate_polynomial(GELU_DENOMINATOR, square)
        store_vector(output, index, argument * (clipped * ratio + broadcast_scalar(0.5)))


@compile_kernel
def _apply_unary(opcode: int, output: Pointer, source: Pointer, size: int) -> None:
    if opcode == Opcode.SIGMOID:
        for index in range(0, size, VECTOR_LENGTH):
            denominator = broadcast_scalar(1.0) + _compute_exp(broadcast_scalar(0.0) - load_vector(source, index))
            store_vector(output, index, broadcast_scalar(1.0) / denominator)
        return
    for index in range(size):
        if opcode == Opcode.ABS:
            output[index] = abs(source[index])
        elif opcode == Opcode.RELU:
            output[index] = max(source[index], np.float32(0))
        else:
            output[index] = math.asinh(source[index])


@compile_inline
def _combine_scalars(opcode: int, left: np.float32, right: np.float32) -> np.float32:
    if opcode == Opcode.ADD:
        return left + right
    if opcode == Opcode.MUL:
        return left * right
    if opcode == Opcode.GREATER:
        return np.float32(left > right)
    return max(left, right) if opcode == Opcode.MAX else min(left, right)


@compile_kernel
def _apply_strided(instruction: Instruction, output: Pointer, first: Pointer, second: Pointer) -> None:
    opcode = instruction.opcode
    vector_end = 0
    if instruction.first_column_stride == 1 and instruction.second_column_stride == 1 and opcode <= Opcode.MUL:
        vector_end = instruction.column_count // VECTOR_LENGTH * VECTOR_LENGTH
    for row in range(instruction.row_count):
        output_row = offset_pointer(output, row * instruction.output_row_stride)
        first_row = offset_pointer(first, row * instruction.first_row_stride)
        second_row = offset_pointer(second, row * instruction.second_row_stride)
        for column in range(0, vector_end, VECTOR_LENGTH):
            vector = load_vector(first_row, column)
            if opcode == Opcode.ADD:
                vector = vector + load_vector(second_row, column)
            elif opcode == Opcode.MUL:
                vector = vector * load_vector(second_row, column)
            store_vector(output_row, column, vector)
        if opcode == Opcode.COPY:
            for column in range(vector_end, instruction.column_count):
                output_row[column] = first_row[column * instruction.first_column_stride]
        else:
            for column in range(vector_end, instruction.column_count):
                left = first_row[column * instruction.first_column_stride]
                right = second_row[column * instruction.second_column_stride]
                output_row[column] = _combine_scalars(opcode, left, right)


@compile_kernel
def _apply_argmax(output: Pointer, source: Pointer, row_count: int, column_count: int) -> None:
    for row in range(row_count):
        values = offset_pointer(source, row * column_count)
        best_column = 0
        for column in range(1, column_count):
            if values[column] > values[best_column]:
                best_column = column
        output[row] = best_column


@compile_kernel
def _apply_layer_norm(output: Pointer, source: Pointer, parameters: Pointer, row_count: int, column_count: int) -> None:
    """`column_count` is a multiple of VECTOR_LENGTH, and `parameters` holds the scale and then the bias."""
    reciprocal_count = np.float32(1 / column_count)
    for start in range(0, row_count * column_count, column_count):
        total = broadcast_scalar(0.0)
        for column in range(0, column_count, VECTOR_LENGTH):
            total = total + load_vector(source, start + column)
        mean = broadcast_scalar(reduce_sum(total) * reciprocal_count)
        total = broadcast_scalar(0.0)
        for column in range(0, column_count, VECTOR_LENGTH):
            centered = load_vector(source, start + column) - mean
            total = total + centered * centered
        variance = reduce_sum(total) * reciprocal_count + np.float32(LAYER_NORM_EPSILON)
        scale = broadcast_scalar(np.float32(1) / math.sqrt(variance))
        for column in range(0, column_count, VECTOR_LENGTH):
            scaled = (load_vector(source, start + column) - mean) * load_vector(parameters, column)
            store_vector(output, start + column, scaled * scale + load_vector(parameters, column_count + column))


@compile_kernel
def _apply_softmax(output: Pointer, source: Pointer, row_count: int, column_count: int) -> None:
    """A row's last store runs into the next row, which is written afterwards."""
    for start in range(0, row_count * column_count, column_count):
        maximum = LOWEST_FLOAT32
        for column in range(0, column_count, VECTOR_LENGTH):
            logits = mask_lanes(load_vector(source, start + column), column_count - column, LOWEST_FLOAT32)
            maximum = max(maximum, reduce_max(logits))
        total = broadcast_scalar(0.0)
        for column in range(0, column_count, VECTOR_LENGTH):
            exponentials = _compute_exp(load_vector(source, start + column) - broadcast_scalar(maximum))
            store_vector(output, start + column, exponentials)
            total = total + mask_lanes(exponentials, column_count - column, 0.0)
        scale = broadcast_scalar(np.float32(1) / reduce_sum(total))
        for column in range(0, column_count, VECTOR_LENGTH):
            store_vector(output, start + column, load_vector(output, start + column) * scale)


@compile_kernel
def _apply_matmul(
    output: Pointer, left: Pointer, right: Pointer, row_count: int, column_count: int, depth: int
) -> None:
    """A partial tile's stores run into the following rows, so the last columns go first and are then overwritten."""
    last_column = (column_count - 1) // VECTOR_LENGTH * VECTOR_LENGTH
    for column in range(last_column, -1, -VECTOR_LENGTH):
        for row in range(0, row_count, TILE_ROW_COUNT):
            output_tile = offset_pointer(output, row * column_count + column)
            left_rows = offset_pointer(left, row * depth)
            multiply_tile(output_tile, left_rows, offset_pointer(right, column), row_count - row, column_count, depth)


@compile_kernel
def _apply_gather(instruction: Instruction, output: Pointer, table: Pointer, indices: Pointer) -> None:
    """Stores run in ascending order, so a partial vector's excess is overwritten or falls in the padding."""
    column_count = instruction.column_count
    for row in range(instruction.row_count):
        for index in range(instruction.depth):
            source_start = row * instruction.first_row_stride + int(indices[index]) * column_count
            output_start = (row * instruction.depth + index) * column_count
            for column in range(0, column_count, VECTOR_LENGTH):
                store_vector(output, output_start + column, load_vector(table, source_start + column))


@compile_inline
def _resolve_address(address: int, constants: Pointer, scratch: Pointer) -> Pointer:
    return offset_pointer(scratch, address) if address >= 0 else offset_pointer(constants, ~address)


@compile_kernel
def _execute_instruction(instruction: Instruction, constants: Pointer, scratch: Pointer) -> None:
    opcode = instruction.opcode
    output = _resolve_address(instruction.output, constants, scratch)
    first = _resolve_address(instruction.first, constants, scratch)
    second = _resolve_address(instruction.second, constants, scratch)
    if opcode <= Opcode.GREATER:
        _apply_strided(instruction, output, first, second)
    elif opcode == Opcode.GELU:
        _apply_gelu(output, first, instruction.column_count)
    elif opcode <= Opcode.SIGMOID:
        _apply_unary(opcode, output, first, instruction.column_count)
    elif opcode == Opcode.ARGMAX:
        _apply_argmax(output, first, instruction.row_count, instruction.column_count)
    elif opcode == Opcode.LAYER_NORM:
        _apply_layer_norm(output, first, second, instruction.row_count, instruction.column_count)
    elif opcode == Opcode.SOFTMAX:
        _apply_softmax(output, first, instruction.row_count, instruction.column_count)
    elif opcode == Opcode.MATMUL:
        _apply_matmul(output, first, second, instruction.row_count, instruction.column_count, instruction.depth)
    else:
        _apply_gather(instruction, output, first, second)


@compile_kernel
def _execute_rows(
    instructions: NDArray[np.int64],
    constants: NDArray[np.float32],
    scratch_size: int,
    input_address: int,
    output_address: int,
    inputs: NDArray[np.float64],
    outputs: NDArray[np.float64],
) -> None:
    scratch = np.empty(scratch_size + CACHE_LINE_BYTES // FLOAT32_BYTES, np.float32)
    scratch = scratch[-np.int64(scratch.ctypes.data) % CACHE_LINE_BYTES // FLOAT32_BYTES :]
    for row in range(len(inputs)):
        for column in range(inputs.shape[1]):
            scratch[input_address + column] = inputs[row, column]
        for index in range(len(instructions)):
            instruction = Instruction(*to_fixed_tuple(instructions[index], INSTRUCTION_LENGTH))
            _execute_instruction(
                instruction, cast_to_pointer(constants.ctypes.data), cast_to_pointer(scratch.ctypes.data)
            )
        for column in range(outputs.shape[1]):
            outputs[row, column] = scratch[output_address + column]


def execute_program(program: Program, inputs: ArrayLike, output_name: str) -> NDArray[np.float64]:
    """Run `program` on each row of `inputs`, on all cores if there are enough rows.

    Args:
        program: A lowered graph. Values that it uses as indices are not bounds-checked.
        inputs: Shape (batch_size, program.input.size). They are rounded to float32.
        output_name: A key of `program.outputs`.
    Returns:
        That output, shape (batch_size, output_size).
    """
    output = program.outputs[output_name]
    rows = np.ascontiguousarray(inputs, np.float64)
    if rows.size != len(rows) * program.input.size:
        raise ValueError(f"inputs has shape {rows.shape}, but the program takes {program.input.size} values a row")
    outputs = np.empty((len(rows), output.size))
    arguments = program.instructions, program.constants, program.scratch_size, program.input.address, output.address
    if len(rows) == 1:  # a control loop's step, for which slicing would cost more than `mlp`
        _execute_rows(*arguments, rows, outputs)
    elif rows.size:
        run_in_threads(lambda part: _execute_rows(*arguments, rows[part], outputs[part]), len(rows))
    return outputs
