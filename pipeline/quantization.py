"""Quantized copies of a checkpoint for MLX, each evaluated to measure what it lost."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.checkpoints import WEIGHTS_FILE
from lunar_pilot.data.files import read_json, write_atomically, write_json
from lunar_pilot.data.records import get_column, read_tables
from lunar_pilot.pipeline.option_parsers import parse_bit_widths
from lunar_pilot.pipeline.options import ExportOptions
from lunar_pilot.pipeline.outputs import format_command_line, open_output_directory, redact_path, run_stage_if_missing
from lunar_pilot.pipeline.report.page import write_page
from lunar_pilot.pipeline.stages.shield_eval import shield_eval
from lunar_pilot.students.backend import load_backend
from lunar_pilot.students.checkpoint import Checkpoint, copy_configuration, open_checkpoint, write_metadata
from lunar_pilot.students.pilot import Student
from lunar_pilot.tasks.registry import find_recorded_task

COMPARED_PROMPT_COUNT = 1000
EVALUATION_OPTION_NAMES = ("seeds", "faults", "device", "task")


def _write_quantized_copy(original: Checkpoint, bits: int, directory: Path) -> None:
    from lunar_pilot.students.backends.mlx.backend import write_quantized_weights

    with write_atomically(directory) as temporary_path:
        copy_configuration(temporary_path, original.model, original.model.temperature)
        write_quantized_weights(original, bits, temporary_path)
        write_metadata(temporary_path, original.metadata.model_copy(update={"bits": bits}))


def _measure_drift(student: Student, run_directory: Path, step_count: int) -> dict[str, float]:
    """Compare the answers of `student` with those recorded in `run_directory`, on a sample of the same prompts."""
    codec = student.template.codec
    stride = math.ceil(step_count / COMPARED_PROMPT_COUNT)
    probability_changes = []
    action_changes = []
    for table in read_tables([run_directory / "decisions.parquet"], ["prompt", "probabilities", "proposed"]):
        sample = table.take(np.arange(0, len(table), stride))
        actions, probabilities = codec.decode_answers(student.answer(sample["prompt"].to_pylist()))
        probability_changes.append(np.abs(probabilities - get_column(sample, "probabilities")).max())
        action_changes.append(codec.actions_differ(actions, get_column(sample, "proposed")))
    return {
        "changed_choices": float(np.concatenate(action_changes).mean()),
        "largest_probability_change": float(max(probability_changes)),
    }


def export_quantized_copies(original: Checkpoint, options: ExportOptions) -> dict[str, Any]:
    """Write and evaluate one copy for each of `options.bits`, and return the contents of `report.json`."""
    if original.metadata.bits:
        raise InputError(f"{original.directory} is already quantised: export the checkpoint that it came from")
    if original.model.kind == "mlp":
        raise InputError(f"{original.directory} is an mlp student, which is not quantised: give --format onnx or c")
    find_recorded_task(original.metadata.task, options.task)
    load_backend("mlx").select_device(options.device)
    evaluation_options: dict[str, Any] = {name: getattr(options, name) for name in EVALUATION_OPTION_NAMES}
    evaluation_options |= {"shield": "off", "backend": "mlx", "context": 0}

    fingerprints = {"checkpoint": original.compute_input_fingerprint()}
    with open_output_directory(options, fingerprints, [original.directory]) as output_directory:
        rows = []
        for bits in (None, *parse_bit_widths(options.bits)):
            name = f"{bits}-bit" if bits else "original"
            checkpoint_directory = output_directory / name if bits else original.directory
            run_directory = output_directory / "flights" / name
            if bits and not checkpoint_directory.exists():
                _write_quantized_copy(original, bits, checkpoint_directory)
            log_info(f"Flying the {name} weights.")
            run_stage_if_missing(shield_eval, run_directory, checkpoint_directory, **evaluation_options)
            total = read_json(run_directory / "report.json")["total"]
            rows.append({"copy": name, "bytes": (checkpoint_directory / WEIGHTS_FILE).stat().st_size, **total})
            student = Student(open_checkpoint(checkpoint_directory), "mlx", options.device)
            rows[-1] |= _measure_drift(student, output_directory / "flights/original", rows[0]["decisions"])
        report = {
            "format": "lunar-pilot export",
            "format_version": 1,
            "pilot": redact_path(options.source),
            "rows": rows,
        }
        write_json(output_directory / "report.json", report)
        write_page(output_directory / "report.html", "export", r=report, command=format_command_line(options))
    for row in rows:
        log_info(
            f"{row['copy']}: {row['bytes'] / 2**20:.1f} MiB, landed {row['landed']}/{row['flights']} with no shield,"
            f" {row['changed_choices']:.1%} of choices changed"
        )
    return report
