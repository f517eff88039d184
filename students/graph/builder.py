"""Incremental construction of an ONNX model whose constants are NumPy arrays."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

OPSET_VERSION = 20  # the first with Gelu
BATCH_DIMENSION = "batch_size"

# The name of a graph input or node output, or the value of a constant.
type Operand = str | ArrayLike


class GraphBuilder:
    """Collects nodes in execution order. Axis 0 of every input and output is the batch."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def add_input(self, name: str, element_type: int, column_count: int) -> str:
        """Declare an input of shape (batch_size, column_count), and return `name`."""
        self._inputs.append(helper.make_tensor_value_info(name, element_type, [BATCH_DIMENSION, column_count]))
        return name

    def add_constant(self, value: ArrayLike) -> str:
        """Store `value` as float32, or as int64 if it holds integers, and return its name."""
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = f"constant_{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(array, name))
        return name

    def add_node(self, operator: str, *operands: Operand, **attributes: float | Sequence[int]) -> str:
        """Append a standard ONNX operator with one output, and return that output's name."""
        input_names = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        name = f"{operator.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, input_names, [name], name, None, None, None, **attributes))
        return name

    def add_reshape(self, tensor: str, *row_shape: int) -> str:
        """Reshape `tensor` to (batch_size, *row_shape)."""
        return self.add_node("Reshape", tensor, [0, *row_shape])

    def add_linear(self, tensor: str, weight: ArrayLike, bias: ArrayLike | None = None) -> str:
        """Apply a linear layer whose `weight` has torch's shape, (output_size, input_size)."""
        product = self.add_node("MatMul", tensor, np.transpose(weight))
        return product if bias is None else self.add_node("Add", product, bias)

    def build_model(self, outputs: Mapping[str, str]) -> onnx.ModelProto:
        """Return the model, with inferred output types and shapes.

        Args:
            outputs: For each public output name, the tensor that it exposes.
        """
        output_nodes = [helper.make_node("Identity", [tensor], [name], name) for name, tensor in outputs.items()]
        output_infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self._nodes + output_nodes, "policy", self._inputs, output_infos, self._initializers)
        opsets = [helper.make_opsetid("", OPSET_VERSION)]
        model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="lunar-pilot")
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True, data_prop=True)
