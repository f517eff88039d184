"""Lowers an ONNX graph to a `Program` for one row: static shapes, folded constants and reused scratch memory."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from lunar_pilot.students.graph.executor import execute_program
from lunar_pilot.students.graph.program import VECTOR_LENGTH, Instruction, Opcode, Program, Tensor

# With a batch size of 1 and float32 for every type, these only rename their first input.
ALIASING_OPERATORS = frozenset({"Cast", "Expand", "Identity", "Reshape"})
BINARY_OPCODES = {"Add": Opcode.ADD, "Mul": Opcode.MUL, "Max": Opcode.MAX, "Min": Opcode.MIN, "Greater": Opcode.GREATER}
UNARY_OPCODES = {
    "Abs": Opcode.ABS,
    "Asinh": Opcode.ASINH,
    "Gelu": Opcode.GELU,
    "Relu": Opcode.RELU,
    "Sigmoid": Opcode.SIGMOID,
}
LAST_AXIS_OPCODES = {"ArgMax": Opcode.ARGMAX, "Softmax": Opcode.SOFTMAX}

type Shape = tuple[int, ...]


def _get_padded_size(size: int) -> int:
    return (math.ceil(size / VECTOR_LENGTH) + 1) * VECTOR_LENGTH


def _offset_address(address: int, offset: int) -> int:
    return address + offset if address >= 0 else address - offset


def _compute_strides(shape: Shape, broadcast_shape: Shape | None = None) -> Shape:
    """Return the strides of a contiguous tensor, with 0 on the axes along which it is broadcast."""
    array = np.empty(shape, np.int8)
    return np.broadcast_to(array, broadcast_shape or shape).strides


def _iterate_offsets(shape: Shape, operand_strides: Sequence[Shape]) -> Iterator[list[int]]:
    """Yield each operand's element offset, for each index into `shape`."""
    for index in np.ndindex(shape):
        yield [int(math.sumprod(index, strides[: len(shape)])) for strides in operand_strides]


def _merge_axes(shape: Shape, operand_strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Merge adjacent axes that every operand traverses with one stride. At least two axes remain."""
    sizes = [1]
    axis_strides = [(1,) * len(operand_strides)]
    for size, strides in reversed(list(zip(shape, zip(*operand_strides, strict=True), strict=True))):
        if size == 1:
            continue
        if sizes[0] == 1 and strides[0] == 1:
            sizes[0] = size
            axis_strides[0] = strides
        elif all(outer == inner * sizes[0] for outer, inner in zip(strides, axis_strides[0], strict=True)):
            sizes[0] *= size
        else:
            sizes.insert(0, size)
            axis_strides.insert(0, strides)
    if len(sizes) == 1:
        sizes.insert(0, 1)
        axis_strides.insert(0, (0,) * len(operand_strides))
    return tuple(sizes), list(zip(*axis_strides, strict=True))


def _infer_row_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Return every tensor's shape for a batch size of 1, which is the only dimension that is not static."""
    graph = model.graph
    shapes = {initializer.name: tuple(initializer.dims) for initializer in graph.initializer}
    for info in (*graph.input, *graph.value_info, *graph.output):
        shapes[info.name] = tuple(dimension.dim_value or 1 for dimension in info.type.tensor_type.shape.dim)
    return shapes


class _Lowering:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._shapes = _infer_row_shapes(model)
        self._initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._addresses: dict[str, int] = {}
        self._constant_blocks: list[NDArray[np.float32]] = []
        self._constant_size = 0
        self._scratch_blocks: dict[int, int] = {}  # the size of each live block, by address
        self._scratch_size = 0

    def build_program(self) -> Program:
        (input_info,) = self._graph.input
        self._addresses[input_info.name] = self._allocate_scratch(self._get_size(input_info.name))
        last_uses = {name: index for index, node in enumerate(self._graph.node) for name in node.input}
        last_uses |= {output.name: len(self._graph.node) for output in self._graph.output}
        instructions: list[Instruction] = []
        for node_index, node in enumerate(self._graph.node):
            instructions += self._lower_node(node)
            live_addresses = {
                address for name, address in self._addresses.items() if last_uses.get(name, 0) > node_index
            }
            self._scratch_blocks = {key: size for key, size in self._scratch_blocks.items() if key in live_addresses}

        table = np.array(instructions, np.int64)
        writes_constant = table[:, Instruction._fields.index("output")] < 0
        program = Program(
            instructions=table[~writes_constant],
            constants=np.concatenate(self._constant_blocks),
            scratch_size=self._scratch_size,
            input=self._get_tensor(input_info.name),
            outputs={output.name: self._get_tensor(output.name) for output in self._graph.output},
        )
        # Constant folding: instructions that read only constants write into `program.constants`, once.
        folding_program = copy.replace(program, instructions=table[writes_constant])
        execute_program(folding_program, np.zeros((1, program.input.size)), self._graph.output[0].name)
        return program

    def _get_size(self, name: str) -> int:
        return math.prod(self._shapes[name])

    def _get_tensor(self, name: str) -> Tensor:
        return Tensor(self._get_address(name), self._get_size(name))

    def _get_address(self, name: str) -> int:
        if name not in self._addresses:
            self._addresses[name] = self._allocate_constant(self._initializers[name])
        return self._addresses[name]

    def _allocate_constant(self, values: ArrayLike) -> int:
        elements = np.ravel(values)
        block = np.zeros(_get_padded_size(elements.size), np.float32)
        block[: elements.size] = elements
        address = ~self._constant_size
        self._constant_blocks.append(block)
        self._constant_size += block.size
        return address

    def _allocate_scratch(self, size: int) -> int:
        """Return the lowest address at which `size` elements overlap no live block."""
        padded_size = _get_padded_size(size)
        address = 0
        for block_address, block_size in sorted(self._scratch_blocks.items()):
            if address + padded_size <= block_address:
                break
            address = block_address + block_size
        self._scratch_blocks[address] = padded_size
        self._scratch_size = max(self._scratch_size, address + padded_size)
        return address

    def _lower_node(self, node: onnx.NodeProto) -> list[Instruction]:
        operator = node.op_type
        (output_name,) = node.output
        if operator in ALIASING_OPERATORS and self._get_size(output_name) == self._get_size(node.input[0]):
            self._addresses[output_name] = self._get_address(node.input[0])
            return []
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if operator == "Shape":
            self._addresses[output_name] = self._allocate_constant(self._shapes[node.input[0]][: attributes["end"]])
            return []
        if all(self._addresses.get(name, -1) < 0 for name in node.input):
            self._addresses[output_name] = self._allocate_constant(np.zeros(self._get_size(output_name)))
        else:
            self._addresses[output_name] = self._allocate_scratch(self._get_size(output_name))
        return list(self._generate_instructions(operator, output_name, list(node.input), attributes))

    def _generate_instructions(
        self, operator: str, output_name: str, input_names: list[str], attributes: dict[str, Any]
    ) -> Iterator[Instruction]:
        output = self._get_address(output_name)
        output_shape = self._shapes[output_name]
        first = self._get_address(input_names[0])
        first_shape = self._shapes[input_names[0]]
        row_count = math.prod(first_shape[:-1])
        column_count = math.prod(first_shape[-1:])
        match operator:
            case _ if operator in BINARY_OPCODES:
                addresses = [output, *map(self._get_address, input_names)]
                strides = [_compute_strides(self._shapes[name], output_shape) for name in (output_name, *input_names)]
                yield from _generate_strided(BINARY_OPCODES[operator], output_shape, addresses, strides)
            case _ if operator in UNARY_OPCODES:
                yield Instruction(UNARY_OPCODES[operator], output, first, first, 1, row_count * column_count)
            case _ if operator in LAST_AXIS_OPCODES and attributes.get("axis", -1) == -1:
                yield Instruction(LAST_AXIS_OPCODES[operator], output, first, first, row_count, column_count)
            case "LayerNormalization" if not attributes and column_count % VECTOR_LENGTH == 0:
                scale_and_bias = [np.broadcast_to(self._initializers[name], column_count) for name in input_names[1:]]
                parameters = self._allocate_constant(scale_and_bias)
                yield Instruction(Opcode.LAYER_NORM, output, first, parameters, row_count, column_count)
            case "ReduceSum" if self._initializers[input_names[1]].tolist() == [-1]:
                ones = self._allocate_constant(np.ones(column_count))
                yield Instruction(Opcode.MATMUL, output, first, ones, row_count, 1, column_count)
            case "MatMul":
                yield from self._generate_matmuls(output_name, *input_names)
            case "Gather":
                axis = attributes.get("axis", 0)
                indices = self._get_tensor(input_names[1])
                counts = math.prod(first_shape[:axis]), math.prod(first_shape[axis + 1 :]), indices.size
                row_stride = math.prod(first_shape[axis:])
                yield Instruction(Opcode.GATHER, output, first, indices.address, *counts, first_row_stride=row_stride)
            case "Transpose":
                source_strides = tuple(_compute_strides(first_shape)[axis] for axis in attributes["perm"])
                yield from _generate_copy(output_shape, output, _compute_strides(output_shape), first, source_strides)
            case "Concat":
                output_strides = _compute_strides(output_shape)
                for name in input_names:
                    shape = self._shapes[name]
                    source = self._get_address(name)
                    yield from _generate_copy(shape, output, output_strides, source, _compute_strides(shape))
                    output = _offset_address(output, math.prod(shape[attributes["axis"] :]))
            case _:
                raise NotImplementedError(f"cannot lower {operator} with attributes={attributes}, shape={first_shape}")

    def _generate_matmuls(self, output_name: str, left_name: str, right_name: str) -> Iterator[Instruction]:
        """Yield one product for each index into the operands' leading axes, such as attention heads."""
        names = output_name, left_name, right_name
        *leading_shape, row_count, column_count = self._shapes[output_name]
        depth = self._shapes[left_name][-1]
        strides = [_compute_strides(self._shapes[name], (*leading_shape, *self._shapes[name][-2:])) for name in names]
        for offsets in _iterate_offsets(tuple(leading_shape), strides):
            output, left, right = map(_offset_address, map(self._get_address, names), offsets, strict=True)
            yield Instruction(Opcode.MATMUL, output, left, right, row_count, column_count, depth)


def _generate_strided(
    opcode: Opcode, shape: Shape, addresses: Sequence[int], operand_strides: Sequence[Shape]
) -> Iterator[Instruction]:
    """Yield two-dimensional instructions that cover `shape`. Operands are ordered output, first, second."""
    shape, operand_strides = _merge_axes(shape, operand_strides)
    axes = [*sorted(range(len(shape) - 1), key=shape.__getitem__), -1]  # the longest outer axis becomes the rows
    shape, *operand_strides = (tuple(values[axis] for axis in axes) for values in (shape, *operand_strides))
    output_strides, first_strides, second_strides = operand_strides
    for offsets in _iterate_offsets(shape[:-2], operand_strides):
        operands = map(_offset_address, addresses, offsets, strict=True)
        strides = output_strides[-2], *first_strides[-2:], *second_strides[-2:]
        yield Instruction._make(itertools.chain([opcode], operands, shape[-2:], [0], strides))


def _generate_copy(
    shape: Shape, output: int, output_strides: Shape, source: int, source_strides: Shape
) -> Iterator[Instruction]:
    strides = output_strides, source_strides, source_strides
    return _generate_strided(Opcode.COPY, shape, (output, source, source), strides)


def lower_model(model: onnx.ModelProto) -> Program:
    """Lower a model from `GraphBuilder`, which has one input and inferred shapes.

    Raises:
        NotImplementedError: The model uses an operator or attribute that has no instruction.
    """
    return _Lowering(model).build_program()
