"""A float32 vector type and raw pointers, for numba kernels.

LLVM's auto-vectorizer neither tiles a matrix product into registers nor handles rows as short as `nano`'s well.
LLVM splits a vector of `VECTOR_LENGTH` lanes into the registers of whichever processor it compiles for.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lunar_pilot.students.graph.program import VECTOR_LENGTH

type Pointer = Any  # float32*
type Vector = Any

# A tile needs 8 accumulators to hide the latency of a multiply-add. AVX2's 16 registers hold 12 of them, 3 left
# operands and 1 right operand with no spill. The result is the same for any tile.
REGISTER_LENGTH = 16 if binding.get_host_cpu_features().get("avx512f") else 8
TILE_ROW_COUNT = {8: 3, 16: 4}[REGISTER_LENGTH]
SHORT_TILE_ROW_COUNT = 2  # for the last rows, and for a question with two options

FLOAT32_BYTES = 4
FLOAT32_MANTISSA_BITS = 23
FLOAT32_EXPONENT_BIAS = 127

_INT32_IR = ir.IntType(32)
_VECTOR_IR = ir.VectorType(ir.FloatType(), VECTOR_LENGTH)
_INT_VECTOR_IR = ir.VectorType(_INT32_IR, VECTOR_LENGTH)
_POINTER = types.CPointer(types.float32)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType(f"float32x{VECTOR_LENGTH}")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR_IR))


def _define_intrinsic(return_type: Any, *argument_types: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that kernels can call from `generate(builder, *arguments)`, which emits its LLVM IR."""

    def register_intrinsic(generate: Callable[..., Any]) -> Any:
        definition = return_type(*argument_types), lambda _, builder, __, arguments: generate(builder, *arguments)
        # numba reads the parameters from the typing function's signature, whose first one it also supplies itself.
        return intrinsic(functools.wraps(generate)(lambda *_, **__: definition))

    return register_intrinsic


def _emit_broadcast(builder: Any, scalar: Any, lane_count: int = VECTOR_LENGTH) -> Any:
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, _INT32_IR(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(_INT32_IR, lane_count)(None))


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    overloaded_name = f"llvm.{name}.v{arguments[-1].type.count}f32"
    function = cgutils.get_or_insert_function(builder.module, function_type, overloaded_name)
    return builder.call(function, arguments, fastmath=flags)


def _define_operator(function: Callable[[Any, Any], Any], instruction_name: str) -> None:
    type_callable(function)(lambda _: lambda left, right: _VECTOR if left == right == _VECTOR else None)
    lower_builtin(function, _VectorType, _VectorType)(
        lambda _, builder, __, arguments: getattr(builder, instruction_name)(*arguments)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@_define_intrinsic(_VECTOR, types.float32)
def broadcast_scalar(builder: Any, scalar: Any) -> Any:
    return _emit_broadcast(builder, scalar)


@_define_intrinsic(_POINTER, types.uintp)
def cast_to_pointer(builder: Any, byte_address: Any) -> Any:
    return builder.inttoptr(byte_address, ir.FloatType().as_pointer())


@_define_intrinsic(_POINTER, _POINTER, types.intp)
def offset_pointer(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.gep(pointer, [index])


@_define_intrinsic(_VECTOR, _POINTER, types.intp)
def load_vector(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), _VECTOR_IR.as_pointer()), align=FLOAT32_BYTES)


@_define_intrinsic(types.void, _POINTER, types.intp, _VECTOR)
def store_vector(builder: Any, pointer: Any, index: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(builder.gep(pointer, [index]), _VECTOR_IR.as_pointer()), align=FLOAT32_BYTES)


@_define_intrinsic(_VECTOR, _VECTOR, types.int32, types.float32)
def mask_lanes(builder: Any, vector: Any, lane_count: Any, fill_value: Any) -> Any:
    """Keep the first `lane_count` lanes, and set the others to `fill_value`."""
    lane_indices = _INT_VECTOR_IR([_INT32_IR(index) for index in range(VECTOR_LENGTH)])
    is_kept = builder.icmp_signed("<", lane_indices, _emit_broadcast(builder, lane_count))
    return builder.select(is_kept, vector, _emit_broadcast(builder, fill_value))


@_define_intrinsic(_VECTOR, _VECTOR, types.float32)
def clip_magnitude(builder: Any, vector: Any, limit: Any) -> Any:
    upper = _emit_broadcast(builder, limit)
    lower = builder.fneg(upper)
    vector = builder.select(builder.fcmp_ordered("<", upper, vector), upper, vector)
    return builder.select(builder.fcmp_ordered(">", lower, vector), lower, vector)


@_define_intrinsic(_VECTOR, _VECTOR)
def round_lanes(builder: Any, vector: Any) -> Any:
    return _emit_call(builder, "rint", _VECTOR_IR, vector)


@_define_intrinsic(_VECTOR, _VECTOR)
def compute_powers_of_two(builder: Any, exponents: Any) -> Any:
    """2 ** exponents, for whole numbers in the normal range of float32."""
    bias = _emit_broadcast(builder, _INT32_IR(FLOAT32_EXPONENT_BIAS))
    shift = _emit_broadcast(builder, _INT32_IR(FLOAT32_MANTISSA_BITS))
    return builder.bitcast(builder.shl(builder.add(builder.fptosi(exponents, _INT_VECTOR_IR), bias), shift), _VECTOR_IR)


@_define_intrinsic(types.float32, _VECTOR)
def reduce_sum(builder: Any, vector: Any) -> Any:
    return _emit_call(builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(-0.0), vector, flags=("reassoc",))


@_define_intrinsic(types.float32, _VECTOR)
def reduce_max(builder: Any, vector: Any) -> Any:
    return _emit_call(builder, "vector.reduce.fmax", ir.FloatType(), vector, flags=("nnan",))


def _emit_tile_product(
    builder: Any, tile_row_count: int, output: Any, left: Any, right: Any, row_count: Any, column_count: Any, depth: Any
) -> None:
    register_type = ir.VectorType(ir.FloatType(), REGISTER_LENGTH)
    columns = range(0, VECTOR_LENGTH, REGISTER_LENGTH)
    last_row = builder.sub(row_count, row_count.type(1))
    rows = [row_count.type(row) for row in range(tile_row_count)]
    rows = [builder.select(builder.icmp_signed("<", row, last_row), row, last_row) for row in rows]

    def get_register_pointer(matrix: Any, row: Any, column: int) -> Any:
        row_start = builder.gep(matrix, [builder.mul(row, column_count)])
        return builder.bitcast(builder.gep(row_start, [row.type(column)]), register_type.as_pointer())

    sums = [{column: cgutils.alloca_once_value(builder, register_type(None)) for column in columns} for _ in rows]
    left_rows = [builder.gep(left, [builder.mul(row, depth)]) for row in rows]
    with cgutils.for_range(builder, depth) as loop:
        scalars = [builder.load(builder.gep(left_row, [loop.index])) for left_row in left_rows]
        factors = [_emit_broadcast(builder, scalar, REGISTER_LENGTH) for scalar in scalars]
        for column in columns:
            weights = builder.load(get_register_pointer(right, loop.index, column), align=FLOAT32_BYTES)
            for factor, row_sums in zip(factors, sums, strict=True):
                total = _emit_call(builder, "fmuladd", register_type, factor, weights, builder.load(row_sums[column]))
                builder.store(total, row_sums[column])
    for row, row_sums in zip(rows, sums, strict=True):
        for column, total in row_sums.items():
            builder.store(builder.load(total), get_register_pointer(output, row, column), align=FLOAT32_BYTES)


@_define_intrinsic(types.void, _POINTER, _POINTER, _POINTER, types.intp, types.intp, types.intp)
def multiply_tile(
    builder: Any, output: Any, left: Any, right: Any, row_count: Any, column_count: Any, depth: Any
) -> None:
    """Write the first TILE_ROW_COUNT rows and VECTOR_LENGTH columns of `left @ right`, accumulated in registers.

    `left` is (row_count, depth) and `right` is (depth, column_count). With fewer rows, the last one is repeated.
    """
    is_short = builder.icmp_signed("<=", row_count, row_count.type(SHORT_TILE_ROW_COUNT))
    with builder.if_else(is_short) as branches:
        for branch, tile_row_count in zip(branches, (SHORT_TILE_ROW_COUNT, TILE_ROW_COUNT), strict=True):
            with branch:
                _emit_tile_product(builder, tile_row_count, output, left, right, row_count, column_count, depth)
