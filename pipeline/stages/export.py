"""`export`: a student as ONNX or C, a checkpoint's quantized copies for MLX, or a dataset as Laya's JSONL."""

from collections.abc import Mapping
from typing import Any

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.dataset import is_dataset, open_dataset
from lunar_pilot.data.files import write_json
from lunar_pilot.data.laya_jsonl import write_jsonl
from lunar_pilot.pipeline.options import ExportOptions
from lunar_pilot.pipeline.outputs import define_stage, open_output_directory
from lunar_pilot.runtime.registry import find_student_checkpoint
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.students.export.description import DESCRIPTION_FILE, describe_history, describe_model
from lunar_pilot.students.export.history_writers import write_history_c, write_history_onnx
from lunar_pilot.students.export.writers import StudentExporter
from lunar_pilot.tasks.registry import BUILT_IN_TASKS, find_recorded_task, find_task

QUANTIZATION_OPTION_NAMES = ("bits", "seeds", "faults", "device")


def _export_dataset(options: ExportOptions) -> dict[str, Any]:
    if options.format:
        raise InputError(f"--format {options.format} is for a checkpoint, and {options.source} is a dataset")
    dataset = open_dataset(options.source)
    with open_output_directory(options, {"dataset": dataset.fingerprint}, [dataset.directory]) as output_directory:
        for split in dataset.manifest.splits:
            write_jsonl(dataset, split, output_directory / f"{split}.jsonl")
    return {f"{split}.jsonl": dataset.manifest.count_rows(split) for split in dataset.manifest.splits}


def _export_graph(checkpoint: Checkpoint, options: ExportOptions) -> dict[str, Any]:
    for name in QUANTIZATION_OPTION_NAMES:
        if getattr(options, name) != getattr(ExportOptions, name):
            raise InputError(f"--{name} is for quantised copies, and can't be combined with --format {options.format}")
    # The graph needs only the checkpoint, so a user's task is optional. It adds descriptions to model.json.
    has_task = options.task or checkpoint.metadata.task in BUILT_IN_TASKS
    template = checkpoint.metadata.template
    descriptions: Mapping[str, str] = {}
    if has_task:
        task = find_recorded_task(checkpoint.metadata.task, options.task)
        descriptions = task.features.descriptions
        template = template.define_history(descriptions, task.actions)  # a format 2 checkpoint has only the names
    exporter = StudentExporter(checkpoint)
    fingerprints = {"checkpoint": checkpoint.compute_input_fingerprint()}
    with open_output_directory(options, fingerprints, [checkpoint.directory]) as output_directory:
        verification = (exporter.write_c if options.format == "c" else exporter.write_onnx)(output_directory)
        history = None
        if template.history:
            write_history = write_history_c if options.format == "c" else write_history_onnx
            history = describe_history(template, write_history(template, output_directory))
        model_description = describe_model(checkpoint, descriptions, verification, history)
        description = model_description.model_dump(mode="json", exclude_none=True)
        write_json(output_directory / DESCRIPTION_FILE, description)
    log_info(
        f"Run by {verification.runtime}, the export matches the checkpoint on {verification.row_count:,} rows"
        f" (largest error {verification.max_error:.1e})."
    )
    if history:
        file_name = "history.c" if options.format == "c" else "history.onnx"
        log_info(f"The student reads history: {file_name} computes its features from {', '.join(history.inputs)}.")
    return description


@define_stage(ExportOptions)
def export(options: ExportOptions) -> dict[str, Any]:
    if is_dataset(options.source):
        return _export_dataset(options)
    checkpoint = find_student_checkpoint(find_task(options.task or BUILT_IN_TASKS[0]), options.source)
    if options.format:
        return _export_graph(checkpoint, options)

    from lunar_pilot.pipeline.quantization import export_quantized_copies  # imports the reports' plotting libraries

    return export_quantized_copies(checkpoint, options)
