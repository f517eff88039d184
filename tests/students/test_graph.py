"""The three executors of a lowered graph, each against ONNX Runtime."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from onnx import TensorProto

from lunar_pilot.lab.pages import WEB_DIRECTORY
from lunar_pilot.lab.static_student import serialize_program
from lunar_pilot.students.export.c_source import generate_c_source
from lunar_pilot.students.export.runtimes import find_c_compiler, run_c_model, run_onnx_model
from lunar_pilot.students.graph.builder import GraphBuilder
from lunar_pilot.students.graph.executor import execute_program
from lunar_pilot.students.graph.lowering import lower_model

INPUT_SIZE = 6
# Rows, columns and depth on each side of the tile's height and of the vector lengths.
MATRIX_SIZES = [(1, 1, 1), (2, 7, 3), (3, 32, 5), (4, 33, 17), (7, 31, 40), (5, 70, 2)]


def add_operator_cases(builder, features, rng, row_count, column_count, depth):
    """Yield tensors that use every operator on matrices of one size."""

    def add_projection(*shape):
        return builder.add_reshape(builder.add_linear(features, rng.normal(size=(np.prod(shape), INPUT_SIZE))), *shape)

    product = builder.add_node("MatMul", add_projection(2, row_count, depth), add_projection(2, depth, column_count))
    yield builder.add_node("Mul", product, 0.01)
    matrix = add_projection(2, row_count, column_count)
    for operator in ("Abs", "Asinh", "Gelu", "Relu", "Sigmoid", "Softmax"):
        yield builder.add_node(operator, matrix)
    for operator, shape in zip(
        ("Add", "Mul", "Max", "Min"), ((row_count, 1), (column_count,), (2, 1, 1), ()), strict=True
    ):
        yield builder.add_node(operator, matrix, rng.normal(size=shape))
    yield builder.add_node("Cast", builder.add_node("Greater", matrix, 0.5), to=TensorProto.FLOAT)
    yield builder.add_node("Cast", builder.add_node("ArgMax", matrix, axis=-1), to=TensorProto.FLOAT)
    yield builder.add_node("ReduceSum", matrix, [-1])
    yield builder.add_node("Transpose", matrix, perm=(0, 3, 1, 2))
    for axis in (2, 3):
        yield builder.add_node("Concat", matrix, builder.add_node("Relu", matrix), axis=axis)
    yield builder.add_node("Gather", matrix, rng.integers(row_count, size=3), axis=2)
    yield builder.add_node("Gather", matrix, rng.integers(column_count, size=3), axis=3)
    yield builder.add_node("LayerNormalization", add_projection(row_count, 96), *rng.normal(size=(2, 96)))
    folded = builder.add_node("Softmax", rng.normal(size=(row_count, column_count)))
    yield builder.add_node("Add", matrix, folded)


@pytest.fixture(scope="module")
def operator_case(tmp_path_factory):
    """The program, its inputs, and ONNX Runtime's outputs."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    features = builder.add_input("features", TensorProto.FLOAT, INPUT_SIZE)
    tensors = [tensor for sizes in MATRIX_SIZES for tensor in add_operator_cases(builder, features, rng, *sizes)]
    flat_tensors = [builder.add_reshape(tensor, -1) for tensor in tensors]
    model = builder.build_model({"action": builder.add_node("Concat", *flat_tensors, axis=1)})
    path = tmp_path_factory.mktemp("graph") / "model.onnx"
    path.write_bytes(model.SerializeToString())
    inputs = (rng.normal(size=(4, INPUT_SIZE)) * [[0.1], [1], [1], [4]]).astype(np.float32)
    return lower_model(model), inputs, run_onnx_model(path, inputs)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=3e-5)


def test_numba_matches_onnx_runtime_for_any_batch(operator_case):
    program, inputs, expected = operator_case
    actual = execute_program(program, np.tile(inputs, (8, 1)), "action")
    assert_close(actual[:4], expected)
    np.testing.assert_array_equal(actual[-1:], execute_program(program, inputs[-1:], "action"))


@pytest.mark.skipif(not find_c_compiler(), reason="no C compiler")
@pytest.mark.parametrize(("has_vector_extensions", "flags"), [(False, []), (True, ["-O1", "-march=native"])])
def test_c_matches_onnx_runtime(operator_case, tmp_path, has_vector_extensions, flags):
    program, inputs, expected = operator_case
    for name, text in generate_c_source(program, "abcdef", is_continuous=True).items():
        (tmp_path / name).write_text(text if has_vector_extensions else text.replace("defined(__GNUC__)", "0"))
    assert_close(run_c_model([*find_c_compiler(), *flags], tmp_path, inputs), expected)


@pytest.mark.skipif(not shutil.which("node"), reason="no Node.js")
def test_javascript_matches_onnx_runtime(operator_case):
    program, inputs, expected = operator_case
    script = f"""
import {{ json }} from "node:stream/consumers";
import {{ loadProgram }} from {json.dumps((WEB_DIRECTORY / "program.js").resolve().as_uri())};
const {{ program, inputs }} = await json(process.stdin);
console.log(JSON.stringify(inputs.map(loadProgram(program)).map((outputs) => outputs.action)));
"""
    request = json.dumps({"program": serialize_program(program), "inputs": inputs.tolist()})
    output = subprocess.check_output(["node", "--input-type=module", "-e", script], input=request, text=True)
    assert_close(json.loads(output), expected)


def test_an_operator_without_an_instruction_is_refused():
    builder = GraphBuilder()
    tangent = builder.add_node("Tan", builder.add_input("features", TensorProto.FLOAT, 2))
    with pytest.raises(NotImplementedError, match="Tan"):
        lower_model(builder.build_model({"action": tangent}))
