"""SIMD instructions for numba kernels, where LLVM's auto-vectorizer does badly."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from lunar_pilot.core.records import Floats, Ints

VECTOR_LANE_COUNT = 8  # float64 values in the widest vector register, and in a cache line
SEARCH_LANE_COUNT = 4  # keys that `find_next_key` compares at once


def _emit_broadcast(builder: Any, value: Any, lane_count: int) -> Any:
    vector = ir.VectorType(value.type, lane_count)(ir.Undefined)
    for lane_index in range(lane_count):
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane_index))
    return vector


@intrinsic  # type: ignore[untyped-decorator]
def _store_vector(_typing_context: Any, array_type: Any, row_type: Any, column_type: Any, value_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        array_value, row, column, value = arguments
        array = context.make_array(array_type)(context, builder, array_value)
        pointer = cgutils.get_item_pointer(context, builder, array_type, array, (row, column))
        vector = _emit_broadcast(builder, value, VECTOR_LANE_COUNT)
        builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=8)
        return context.get_dummy_value()

    return numba.void(array_type, row_type, column_type, value_type), generate_code


def broadcast_store(array: Floats, row: int, column: int, value: float) -> None:
    """Set `array[row, column : column + VECTOR_LANE_COUNT]` to `value`.

    In a kernel this is one vector store, with no bounds check. numba would unroll a loop into scalar stores.
    """
    array[row, column : column + VECTOR_LANE_COUNT] = value


@overload(broadcast_store)  # type: ignore[untyped-decorator]
def _compile_broadcast_store(array, row, column, value) -> Callable[..., None]:  # type: ignore[no-untyped-def]
    return lambda array, row, column, value: _store_vector(array, row, column, value)


@intrinsic  # type: ignore[untyped-decorator]
def _search_vectors(_typing_context: Any, array_type: Any, _start: Any, _stop: Any, _floor: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        array_value, start, stop, floor = arguments
        data = context.make_array(array_type)(context, builder, array_value).data
        double = ir.DoubleType()
        floors = _emit_broadcast(builder, builder.bitcast(floor, double), SEARCH_LANE_COUNT)
        largest = _emit_broadcast(builder, double(float(np.finfo(np.float64).max)), SEARCH_LANE_COUNT)
        minimum = cgutils.alloca_once_value(builder, largest)
        last_index = builder.sub(stop, stop.type(SEARCH_LANE_COUNT))
        with cgutils.for_range_slice(builder, start, stop, stop.type(SEARCH_LANE_COUNT)) as (index, _):
            # The last vector may overlap the one before, which does not change a minimum.
            index = builder.select(builder.icmp_signed("<", index, last_index), index, last_index)
            values = builder.load(builder.bitcast(builder.gep(data, [index]), floors.type.as_pointer()), align=8)
            values = builder.select(builder.fcmp_ordered(">", values, floors), values, largest)
            previous = builder.load(minimum)
            builder.store(builder.select(builder.fcmp_ordered("<", values, previous), values, previous), minimum)
        reduction = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(double, [floors.type]), f"llvm.vector.reduce.fmin.v{SEARCH_LANE_COUNT}f64"
        )
        return builder.bitcast(builder.call(reduction, [builder.load(minimum)], fastmath=("nnan", "nsz")), floor.type)

    return numba.int64(array_type, numba.int64, numba.int64, numba.int64), generate_code


def find_next_key(keys: Ints, start: int, stop: int, floor: int) -> int:
    """Return the smallest of `keys[start:stop]` that is greater than `floor`. There must be one.

    A kernel compares the keys as floats, for which AVX2 has a minimum instruction. Each must therefore be the bit
    pattern of a positive, normal float, and there must be at least SEARCH_LANE_COUNT.
    """
    return int(min(key for key in keys[start:stop] if key > floor))


@overload(find_next_key)  # type: ignore[untyped-decorator]
def _compile_find_next_key(keys, start, stop, floor) -> Callable[..., int]:  # type: ignore[no-untyped-def]
    return lambda keys, start, stop, floor: _search_vectors(keys, start, stop, floor)
