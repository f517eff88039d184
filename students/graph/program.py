"""An ONNX graph lowered to loops over flat float32 memory, for one row. numba, C and JavaScript each execute it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A vector load or store may run up to this many elements past a tensor's end, so each allocation is padded by it.
VECTOR_LENGTH = 32
CACHE_LINE_BYTES = 64
LOG2_E = math.log2(math.e)
LAYER_NORM_EPSILON = 1e-5  # the default of ONNX, torch and ModernBERT

# erf(x / sqrt(2)) / 2 = x * P(x^2) / Q(x^2) to within 1e-7, for x clipped to +-GELU_INPUT_LIMIT. Highest degree first.
GELU_INPUT_LIMIT = 5.5
GELU_NUMERATOR = (2.2749358e-08, 6.3521143e-06, 0.00016882585, 0.0046772617, 0.03385267, 0.39894223)
GELU_DENOMINATOR = (1.1975035e-06, 7.3647534e-05, 0.0018844458, 0.028645882, 0.25152197, 1.0)
# 2^x for |x| <= 0.5, to within 1e-7 of its value. Highest degree first.
EXP2_POLYNOMIAL = (0.00015461445, 0.0013400428, 0.009618057, 0.05550327, 0.2402265, 0.6931472, 1.0)
# Arguments of 2^x are clipped to this, so that neither results nor their products with weights are denormal.
EXP2_INPUT_LIMIT = 90.0


class Opcode(IntEnum):
    """What an instruction computes. `i` indexes rows and `j` columns."""

    # output[i, j] = f(first[i, j], second[i, j]), where every operand has its own strides.
    COPY = 0
    ADD = auto()
    MUL = auto()
    MAX = auto()
    MIN = auto()
    GREATER = auto()
    # output[j] = f(first[j])
    ABS = auto()
    ASINH = auto()
    GELU = auto()
    RELU = auto()
    SIGMOID = auto()
    # Over each row of `first`. For LAYER_NORM, `second` holds the scale and then the bias.
    ARGMAX = auto()
    LAYER_NORM = auto()
    SOFTMAX = auto()
    # output (rows, columns) = first (rows, depth) @ second (depth, columns)
    MATMUL = auto()
    # output[i, k, j] = first[i, second[k], j] for k < depth, where `first_row_stride` separates the values of i.
    GATHER = auto()


class Instruction(NamedTuple):
    """An address a >= 0 is `scratch[a]`, and a < 0 is `constants[~a]`. Addresses and strides count elements."""

    opcode: int
    output: int
    first: int
    second: int
    row_count: int
    column_count: int
    depth: int = 0
    output_row_stride: int = 0
    first_row_stride: int = 0
    first_column_stride: int = 0
    second_row_stride: int = 0
    second_column_stride: int = 0


class Tensor(NamedTuple):
    """A contiguous tensor. Integers and booleans are stored as float32, which is exact below 2^24."""

    address: int
    size: int


@dataclass(frozen=True)
class Program:
    instructions: NDArray[np.int64]  # shape (instruction_count, len(Instruction._fields))
    constants: NDArray[np.float32]
    scratch_size: int
    input: Tensor
    outputs: Mapping[str, Tensor]

    def __post_init__(self) -> None:
        """Align `constants`, because a vector load that crosses a cache line costs two."""
        if self.constants.ctypes.data % CACHE_LINE_BYTES:
            buffer = np.empty(self.constants.nbytes + CACHE_LINE_BYTES, np.uint8)
            start = -buffer.ctypes.data % CACHE_LINE_BYTES
            aligned = buffer[start : start + self.constants.nbytes].view(np.float32)
            aligned[:] = self.constants
            object.__setattr__(self, "constants", aligned)

    def __reduce__(self) -> tuple[type[Program], tuple[object, ...]]:
        return Program, tuple(vars(self).values())  # so that `__post_init__` also runs in a worker process
