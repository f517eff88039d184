"""A container that passes many arrays to a numba kernel at the cost of one."""

from typing import Any, Self

import numba
from numba.experimental import structref

from lunar_pilot.core.jit import compile_kernel


@structref.register
class _KernelArgumentsType(numba.types.StructRef):  # type: ignore[misc]
    pass


class KernelArguments[T](structref.StructRefProxy):  # type: ignore[misc]
    """Holds a tuple in numba's own representation, so that a call does not type and convert each member again.

    A kernel reads the tuple as `arguments.value`. Arrays are shared with the caller, and not copied.
    """

    value: T
    _numba_type_ = structref.StructRefProxy._type  # numba reads this on each call, and its own is a slower property

    def __new__(cls, value: T) -> Self:
        arguments: Self = _wrap_value(value)
        arguments.value = value
        return arguments

    def __reduce__(self) -> tuple[type[Self], tuple[T]]:
        return type(self), (self.value,)


structref.define_proxy(KernelArguments, _KernelArgumentsType, ["value"])


@compile_kernel
def _wrap_value(value: Any) -> Any:
    return KernelArguments(value)
