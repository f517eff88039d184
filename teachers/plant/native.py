"""A user's functions behind C function pointers.

Planners and the shield call them by address. Their own kernels are therefore compiled once and cached on disk, and a
new plant costs only the compilation of its own functions. A function that numba cannot compile gets the same
signature through a ctypes callback.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from lunar_pilot.core.jit import compile_inline
from lunar_pilot.core.records import Floats

# (state, action, strengths, output) -> result. The function may write to `output`, which may be `state`.
type ArrayFunction = Callable[[Floats, Floats, Floats, Floats], float]
# The lengths of those four arrays.
type ArraySizes = tuple[int, int, int, int]

FAILED = -1.0  # the result of a function that raised; every caller treats a negative result as failure
_NUMBA_SIGNATURE = numba.float64(*[numba.types.CPointer(numba.float64)] * 4)
_CTYPES_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.POINTER(ctypes.c_double)] * 4)


@intrinsic  # type: ignore[untyped-decorator]
def _call_address(typing_context: Any, address: Any, state: Any, action: Any, strengths: Any, output: Any) -> Any:
    array_types = state, action, strengths, output
    if not all(array_type.dtype == numba.float64 and array_type.layout == "C" for array_type in array_types):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = [
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in zip(array_types, arguments[1:], strict=True)
        ]
        function_type = ir.FunctionType(ir.DoubleType(), [pointer.type for pointer in pointers])
        return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), pointers)

    return numba.float64(numba.int64, *array_types), generate_code


@compile_inline
def call_native(address: int, state: Floats, action: Floats, strengths: Floats, output: Floats) -> float:
    """Call the `NativeFunction` at `address` from a kernel. All four arrays are contiguous and one-dimensional."""
    return _call_address(address, state, action, strengths, output)  # type: ignore[no-any-return]


class NativeFunction:
    """Owns the code at `address`, which is valid for as long as this object lives.

    Attributes:
        address: The function pointer for `call_native`.
        is_compiled: False if each call runs Python code.
    """

    def __init__(self, function: ArrayFunction, sizes: ArraySizes, *, is_compiled: bool) -> None:
        """Wrap `function`, a numba dispatcher if `is_compiled`. Raises numba's error if it does not compile."""
        self.is_compiled = is_compiled
        self._interrupt: BaseException | None = None
        self._error: Exception | None = None
        self._code = _compile_callback(function, sizes) if is_compiled else self._create_callback(function, sizes)
        self.address: int = self._code.address if is_compiled else ctypes.cast(self._code, ctypes.c_void_p).value or 0

    def raise_pending_interrupt(self) -> None:
        """Raise the KeyboardInterrupt or SystemExit that arrived during a callback, if there was one."""
        interrupt = self._interrupt
        self._interrupt = None
        if interrupt:
            raise interrupt

    def pop_error(self) -> Exception | None:
        """Return and clear the latest exception of a Python callback."""
        error = self._error
        self._error = None
        return error

    def _create_callback(self, function: ArrayFunction, sizes: ArraySizes) -> Any:
        state_size, action_size, strength_count, output_size = sizes

        def run_function(state: Any, action: Any, strengths: Any, output: Any) -> float:
            # An exception cannot cross the C stack, so it is stored for the caller.
            try:
                if self._interrupt:
                    return FAILED
                values = np.zeros(output_size)
                inputs = state[:state_size], action[:action_size], strengths[:strength_count]
                result = function(*map(np.array, inputs), values)  # type: ignore[call-arg]
                ctypes.memmove(output, values.tobytes(), values.nbytes)
                return float(result)
            except Exception as error:
                self._error = error
            except BaseException as interrupt:
                self._interrupt = interrupt
            return FAILED

        return _CTYPES_SIGNATURE(run_function)


def _compile_callback(function: ArrayFunction, sizes: ArraySizes) -> Any:
    state_size, action_size, strength_count, output_size = sizes

    def run_function(state: Any, action: Any, strengths: Any, output: Any) -> float:
        try:
            return function(
                numba.carray(state, state_size),
                numba.carray(action, action_size),
                numba.carray(strengths, strength_count),
                numba.carray(output, output_size),
            )
        except Exception:
            return FAILED

    return numba.cfunc(_NUMBA_SIGNATURE, forceinline=True)(run_function)
