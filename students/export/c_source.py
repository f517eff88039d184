"""C99 source for a `Program`.

emx-onnx-cgen 1.4 compiles the same graph, but its matrix products are not tiled, and `nano` runs 5 to 10 times slower.
"""

import functools
import itertools
import math
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lunar_pilot.students.graph import program as definitions
from lunar_pilot.students.graph.program import Instruction, Opcode, Program

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
WEIGHTS_PER_LINE = 8
# Without quotes, backslashes and the "?" of trigraphs.
LITERAL_CHARACTERS = frozenset(string.ascii_letters + string.digits + " _-+.,:()[]")

_STRIDED_PARAMETERS = tuple(name for name in Instruction._fields if name not in ("opcode", "depth"))
_UNARY_OPCODES = Opcode.ABS, Opcode.ASINH, Opcode.GELU, Opcode.RELU, Opcode.SIGMOID
# The instruction fields that each C function takes, in order.
FUNCTION_PARAMETERS = {
    **dict.fromkeys((Opcode.COPY, Opcode.ADD, Opcode.MUL, Opcode.MAX, Opcode.MIN, Opcode.GREATER), _STRIDED_PARAMETERS),
    **dict.fromkeys(_UNARY_OPCODES, ("output", "first", "column_count")),
    **dict.fromkeys((Opcode.ARGMAX, Opcode.SOFTMAX), ("output", "first", "row_count", "column_count")),
    Opcode.LAYER_NORM: ("output", "first", "second", "row_count", "column_count"),
    Opcode.MATMUL: ("output", "first", "second", "row_count", "column_count", "depth"),
    Opcode.GATHER: ("output", "first", "second", "row_count", "column_count", "depth", "first_row_stride"),
}
ADDRESS_FIELDS = frozenset({"output", "first", "second"})


def format_string(text: str) -> str:
    """Return a C string literal whose bytes are `text` in UTF-8."""
    escaped = (chr(byte) if chr(byte) in LITERAL_CHARACTERS else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(escaped)}"'


def _format_float(value: float) -> str:
    """Return the shortest literal that rounds to the same float32."""
    return "INFINITY" if value == math.inf else f"{np.float32(value)!s}f"


def _format_polynomial(coefficients: Sequence[float], variable: str) -> str:
    literals = map(_format_float, coefficients)
    return functools.reduce(lambda result, literal: f"({result} * {variable} + {literal})", literals)


def _format_address(address: int) -> str:
    return f"scratch + {address}" if address >= 0 else f"constants + {~address}"


def _format_call(instruction: Instruction) -> str:
    opcode = Opcode(instruction.opcode)
    fields = instruction._asdict()
    arguments = (
        _format_address(fields[name]) if name in ADDRESS_FIELDS else str(fields[name])
        for name in FUNCTION_PARAMETERS[opcode]
    )
    return f"apply_{opcode.name.lower()}({', '.join(arguments)});"


def render_c_files(file_names: Sequence[str], context: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each of `file_names`, from its template and the variables in `context`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    formatters = {
        "format_float": _format_float,
        "format_polynomial": _format_polynomial,
        "format_string": format_string,
    }
    return {name: environment.get_template(f"{name}.jinja").render(context, **formatters) for name in file_names}


def generate_c_source(program: Program, feature_names: Sequence[str], is_continuous: bool) -> dict[str, str]:
    """Return the text of each C file, by file name.

    Args:
        program: A lowered policy graph, with the output `action`.
        feature_names: The name of each input element.
        is_continuous: Whether the action is float, and not int32_t.
    """
    context = {
        "program": program,
        "definitions": definitions,
        "action": program.outputs["action"],
        "statements": [_format_call(Instruction(*row)) for row in program.instructions.tolist()],
        "feature_names": feature_names,
        "is_continuous": is_continuous,
    }
    files = render_c_files(("model.h", "model.c", "example.c"), context)
    lines = itertools.batched(map(_format_float, program.constants.tolist()), WEIGHTS_PER_LINE, strict=False)
    return files | {"weights.inc": "".join(f"{', '.join(line)},\n" for line in lines)}
