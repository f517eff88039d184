"""Choosing the instruction reader for a loaded policy."""

from pathlib import Path

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.instructions import InstructionTracker
from lunar_pilot.prompts.wordings.vocabulary import Vocabulary
from lunar_pilot.runtime.policies import LoadedPolicy
from lunar_pilot.runtime.registry import list_bundled_checkpoints
from lunar_pilot.students.reader.reader import Reader, has_reader
from lunar_pilot.tasks.instructions import InstructionSpec


def _describe_interface(vocabulary: Vocabulary) -> set[object]:
    setpoints = ((item.name, item.unit, item.low, item.high) for item in vocabulary.setpoints)
    return {*setpoints, *((item.names, item.opposite) for item in vocabulary.objectives)}


def _open_reader(directory: Path, spec: InstructionSpec) -> Reader:
    reader = Reader(directory)
    if _describe_interface(reader.metadata.vocabulary) != _describe_interface(spec.get_vocabulary()):
        raise InputError(
            f"the reader in {directory} was trained on other objectives or setpoints than the task now has:"
            " run `lunar-pilot train-reader` again"
        )
    return reader


def can_follow_instructions(loaded: LoadedPolicy) -> bool:
    """Return whether the policy's inputs hold every value that an instruction can set."""
    spec = loaded.task.instructions
    if spec is None or loaded.template is None:
        return spec is not None and loaded.is_built_in
    return not spec.list_missing_features(loaded.template)


def create_instruction_tracker(loaded: LoadedPolicy) -> InstructionTracker | None:
    """Return a tracker with the policy's own reader, or else the task's. None if the task has no wordings."""
    if (spec := loaded.task.instructions) is None:
        return None
    if loaded.checkpoint and has_reader(loaded.checkpoint.directory):
        return InstructionTracker(spec.binding, _open_reader(loaded.checkpoint.directory, spec), reads_schedule=True)
    if spec.default_reader and can_follow_instructions(loaded):
        return InstructionTracker(spec.binding, Reader(list_bundled_checkpoints(loaded.task.name)[spec.default_reader]))
    return InstructionTracker(spec.binding)
