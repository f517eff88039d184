"""`train-reader`: a copy of a student's checkpoint that follows instructions in words."""

import shutil
from pathlib import Path

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.checkpoints import TRAINING_LOG_FILE
from lunar_pilot.pipeline.outputs import define_stage, format_command_line, open_output_directory
from lunar_pilot.pipeline.reader_options import TrainReaderOptions
from lunar_pilot.runtime.compatibility import check_compatibility
from lunar_pilot.runtime.policies import resolve_task_and_checkpoint
from lunar_pilot.students.checkpoint import Checkpoint, copy_checkpoint
from lunar_pilot.students.reader.reader import ReaderMetadata, resolve_encoder, write_reader


@define_stage(TrainReaderOptions)
def train_reader(options: TrainReaderOptions) -> Path:
    task, checkpoint = resolve_task_and_checkpoint(options.checkpoint, options.task)
    if not isinstance(checkpoint, Checkpoint):
        raise InputError(f"{options.checkpoint} is not a student's checkpoint")
    check_compatibility(checkpoint, task)
    if (spec := task.instructions) is None:
        raise InputError(f"{task.name} has no instructions to learn: give the Plant `wordings`")
    if missing_names := spec.list_missing_features(checkpoint.metadata.template):
        raise InputError(f"{options.checkpoint} can't follow instructions: its template has no {missing_names[0]}")
    encoder_directory, encoder_digest = resolve_encoder(str(options.encoder))
    metadata = ReaderMetadata(
        encoder=str(encoder_directory.resolve()) if Path(options.encoder).is_dir() else str(options.encoder),
        encoder_sha256=encoder_digest,
        vocabulary=spec.get_vocabulary(),
        command=format_command_line(options),
    )
    fingerprints = {"checkpoint": checkpoint.compute_input_fingerprint(), "task": task.fingerprint}

    with open_output_directory(options, fingerprints, [checkpoint.directory, encoder_directory]) as directory:
        from lunar_pilot.students.reader.network import load_encoder
        from lunar_pilot.students.reader.training import build_examples, train_head

        log_info(
            f"Generating {options.sentences:,} sentences from the wordings, to train a reader on {options.encoder}."
        )
        examples = build_examples(load_encoder(encoder_directory), metadata.vocabulary, options.sentences, options.seed)
        head = train_head(examples, metadata.vocabulary, options.seed)
        copy_checkpoint(checkpoint, directory, checkpoint.model.temperature)
        if (checkpoint.directory / TRAINING_LOG_FILE).exists():
            shutil.copyfile(checkpoint.directory / TRAINING_LOG_FILE, directory / TRAINING_LOG_FILE)
        write_reader(directory, metadata, head)
    return Path(options.out)
