"""A student's exported graph as page data, which web/program.js executes."""

import base64
from typing import Any

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import HINT
from lunar_pilot.prompts.history_layout import HistoryLayout
from lunar_pilot.prompts.template import SEPARATOR, Template
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.students.export.policy_graph import build_policy_model
from lunar_pilot.students.export.writers import StudentExporter
from lunar_pilot.students.graph import program as definitions
from lunar_pilot.students.graph.lowering import lower_model
from lunar_pilot.students.graph.program import Instruction, Opcode, Program
from lunar_pilot.students.graph.runners import NanoRunner

OPERATOR_CONSTANT_NAMES = ("GELU_INPUT_LIMIT", "GELU_NUMERATOR", "GELU_DENOMINATOR", "LAYER_NORM_EPSILON")


def serialize_program(program: Program) -> dict[str, Any]:
    """Return `program` as JSON values, with its constants as little-endian float32 in base64."""
    instructions = map(Instruction._make, program.instructions.tolist())
    return {
        "instructions": [
            instruction._asdict() | {"opcode": Opcode(instruction.opcode).name} for instruction in instructions
        ],
        "constants": base64.b64encode(program.constants.astype("<f4").tobytes()).decode(),
        "scratch_size": program.scratch_size,
        "input": program.input._asdict(),
        "outputs": {name: tensor._asdict() for name, tensor in program.outputs.items()},
        "operator_constants": {name: getattr(definitions, name) for name in OPERATOR_CONSTANT_NAMES},
    }


def serialize_history(template: Template) -> dict[str, Any]:
    """Return the argument of `History` in web/history.js. `template` has at least one history feature."""
    layout = HistoryLayout(template.history, template.codec)
    return vars(layout) | {
        "rules": [rule._asdict() for rule in layout.rules],
        "initial_values": layout.initial_values.tolist(),
        "action_masks": layout.action_masks.tolist(),
    }


def serialize_student(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the argument of `createStudentPolicy` in web/student.js, for a student of `arcade`."""
    runner = StudentExporter(checkpoint).runner
    if runner.template.uses_hint:
        raise InputError(f"{checkpoint.directory} reads the field {HINT}, which the static page does not compute")
    phrase_ids = runner.encoder.phrase_ids if isinstance(runner, NanoRunner) else {}
    return {
        "program": serialize_program(lower_model(build_policy_model(runner, with_details=True))),
        "features": runner.template.feature_names,
        "history": serialize_history(runner.template) if runner.template.history else None,
        "option_counts": runner.template.option_counts,
        "phrases": {token_id: phrase for phrase, token_id in sorted(phrase_ids.items())},
        "separator": SEPARATOR,
    }
