"""Writes a student as `model.onnx` or as C source, and verifies the files against its checkpoint."""

from pathlib import Path

import onnx

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.files import write_bytes
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.students.export.c_source import generate_c_source
from lunar_pilot.students.export.policy_graph import build_policy_model
from lunar_pilot.students.export.runtimes import find_c_compiler, run_c_model, run_onnx_model
from lunar_pilot.students.export.verification import Verification, sample_features, verify_actions
from lunar_pilot.students.graph.executor import execute_program
from lunar_pilot.students.graph.lowering import lower_model
from lunar_pilot.students.graph.runners import GraphRunner
from lunar_pilot.students.pilot import Student

ONNX_FILE = "model.onnx"


class StudentExporter:
    """Raises InputError on construction if the checkpoint can't be exported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.metadata.bits:
            raise InputError(f"{checkpoint.directory} is quantised: export the checkpoint that it came from")
        if not (checkpoint.model.is_nano or checkpoint.model.kind == "mlp"):
            raise InputError(
                f"only nano and mlp students can be exported as a graph, and the base of {checkpoint.directory} is"
                f" {checkpoint.metadata.provenance.base}: train one on the same dataset with --base nano or --base mlp"
            )
        self._student = Student(checkpoint)
        assert isinstance(self._student.runner, GraphRunner)
        self.runner = self._student.runner
        if not self.runner.has_finite_weights:
            raise InputError(f"{checkpoint.directory} has weights that are not finite, so it can't be exported")

    def write_onnx(self, directory: Path) -> Verification:
        """Write `model.onnx`, and verify it with `onnx.checker` and ONNX Runtime."""
        model = build_policy_model(self.runner)
        onnx.checker.check_model(model, full_check=True)
        write_bytes(directory / ONNX_FILE, model.SerializeToString())
        features = sample_features(self._student.template)
        return verify_actions(self._student, features, run_onnx_model(directory / ONNX_FILE, features), "onnxruntime")

    def write_c(self, directory: Path) -> Verification:
        """Write the C files, and verify them compiled. With no compiler, verify the instructions that they contain."""
        template = self._student.template
        program = lower_model(build_policy_model(self.runner))
        for name, text in generate_c_source(program, template.feature_names, template.codec.is_continuous).items():
            write_bytes(directory / name, text.encode())
        features = sample_features(template)
        if compiler := find_c_compiler():
            actions = run_c_model([*compiler, "-O1"], directory, features)
            return verify_actions(self._student, features, actions, "compiled C")
        log_info("No C compiler was found (CC, or cc), so the instructions are verified without compiling the source.")
        return verify_actions(self._student, features, execute_program(program, features, "action"), "numba")
