"""`finetune`: a student from a base and a dataset."""

import copy
import shutil
from pathlib import Path

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.checkpoints import read_training_log
from lunar_pilot.data.dataset import Manifest, open_dataset
from lunar_pilot.data.files import remove_path
from lunar_pilot.pipeline.extra_data import open_extra_datasets
from lunar_pilot.pipeline.options import FinetuneOptions
from lunar_pilot.pipeline.outputs import WORK_SUBDIRECTORY, define_stage, format_command_line, open_output_directory
from lunar_pilot.pipeline.repetition import record_repetitions
from lunar_pilot.pipeline.report.page import write_training_page
from lunar_pilot.pipeline.trainer import StudentTrainer, TrainingContext
from lunar_pilot.prompts.reading import read_template
from lunar_pilot.prompts.template import Template
from lunar_pilot.students import bases
from lunar_pilot.students.checkpoint import Provenance, create_metadata
from lunar_pilot.students.training import CurvePoint
from lunar_pilot.tasks.registry import BUILT_IN_TASKS, find_task, find_template


def _resolve_template(manifest: Manifest, name: str | None) -> Template:
    """A user's task is not loaded, because its dataset holds every feature that a template can name."""
    if name and manifest.task in BUILT_IN_TASKS:
        return find_template(find_task(manifest.task), name)
    if name is None or name == manifest.template.name:
        return manifest.template
    return read_template(Path(name), manifest.fields, manifest.codec, lambda: manifest.template, record_units=True)


def _log_validation_result(point: CurvePoint) -> None:
    if "validation_agreement" in point:
        log_info(f"It gives the teacher's answer to {point['validation_agreement']:.1%} of held-out questions.")
    if "validation_action_error" in point:
        log_info(f"Its mean error on held-out states is {point['validation_action_error']:.2%} of an actuator's range.")


@define_stage(FinetuneOptions)
def finetune(options: FinetuneOptions) -> Path:
    dataset = open_dataset(options.dataset)
    datasets = [dataset, *open_extra_datasets(options.extra_data, dataset)]
    manifest = dataset.manifest
    template = _resolve_template(manifest, options.template)
    # Every process resolves the base, because each node has its own Hub cache.
    base = bases.resolve_base(str(options.base))
    base_fingerprint = base.compute_fingerprint()
    context = TrainingContext(options, base.source, is_mlp=base.name == "mlp")
    distributed = context.distributed_state
    if distributed.run_on_main_process(lambda: base_fingerprint) != base_fingerprint:
        raise InputError(f"--base {options.base} has different files on rank {distributed.rank} than on rank 0")
    fingerprints = {
        "dataset": "".join(source.fingerprint for source in datasets),
        "template": template.model_dump_json(),
        "base": base_fingerprint,
    }
    source_paths = [*(source.directory for source in datasets), Path(options.base)]
    architecture = bases.Architecture(options.width, options.layers, options.head_layers, options.tokens == "phrases")

    with (
        open_output_directory(options, fingerprints, source_paths, distributed) as directory,
        context.open_trackers(directory) as log_point,
    ):
        work_directory = directory / WORK_SUBDIRECTORY
        base_directory = work_directory / "base"
        trained_directory = work_directory / "trained"
        model = distributed.run_on_main_process(
            lambda: bases.prepare_base_model(base, template, base_directory, architecture)
        )
        if base.source:
            model = copy.replace(model, weights_directory=base.source.directory)
        trainer = StudentTrainer(context, model, template, work_directory)
        context.log_device()
        provenance = Provenance(
            base=base.name,
            tune=trainer.finetuning_mode,
            teacher=manifest.teacher,
            datasets=(),
            commands=(manifest.command, format_command_line(options)),
            samples=0,
        )
        if not distributed.run_on_main_process(trained_directory.exists):
            for source in datasets:
                trainer.add_dataset(source)
            metadata = create_metadata(model.kind, manifest.task, template, provenance)
            trainer.train_round(model, metadata, trained_directory, log_point)
        del trainer  # closes its files before the directory is renamed

        def write_outputs() -> None:
            remove_path(base_directory)
            shutil.copytree(trained_directory, directory, dirs_exist_ok=True)
            record_repetitions(directory, dataset, options)
            write_training_page(directory / "report.html", read_training_log(directory), provenance.commands)

        distributed.run_on_main_process(write_outputs)
        last_point = read_training_log(directory)["curve"][-1]
    _log_validation_result(last_point)
    return Path(options.out)
