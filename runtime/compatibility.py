"""Checks that a dataset or a checkpoint still fits its task. A user's task can change after either was made."""

from collections.abc import Mapping
from pathlib import Path

from lunar_pilot.baselines.checkpoint import NetworkConfig, RlCheckpoint, RlMetadata
from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, MultiDiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import HINT
from lunar_pilot.data.dataset import Dataset
from lunar_pilot.prompts.history import parse_history_name
from lunar_pilot.prompts.matching import normalize_action_name
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.tasks.registry import matches_task_name
from lunar_pilot.tasks.task import Task


def describe_actions(codec: ActionCodec) -> list[str]:
    """Describe each action, each part with its options, or each actuator with its bounds and unit."""
    if isinstance(codec, ContinuousCodec):
        return [f"{item.name} from {item.low:g} to {item.high:g} {item.unit}".strip() for item in codec.actuators]
    if isinstance(codec, MultiDiscreteCodec):
        return [f"{part} ({', '.join(names)})" for part, names in zip(codec.names, codec.option_names, strict=True)]
    return list(codec.names)


def _check_actions(directory: Path, stored: list[str], task: Task) -> None:
    expected = describe_actions(task.actions)
    if list(map(normalize_action_name, stored)) != list(map(normalize_action_name, expected)):
        raise InputError(
            f"{directory} was made for the actions {', '.join(stored)}, in that order, and {task.name} now has"
            f" {', '.join(expected)}"
        )


def _check_units(directory: Path, units: Mapping[str, str], task: Task) -> None:
    for name, unit in units.items():
        if parse_history_name(name, task.features.descriptions, task.actions):
            continue  # it has the unit of its source
        if name not in task.features.descriptions:
            raise InputError(f"{directory} was made with the field {name}, which {task.name} does not have")
        if unit != (expected := task.features.descriptions[name]):
            raise InputError(f"{directory} has the field {name} in {unit!r}, and {task.name} gives it in {expected!r}")


def _check_template(directory: Path, template: Template, task: Task) -> None:
    codec = template.codec
    if type(codec) is not type(task.actions) or len(codec.names) != len(task.actions.names):
        _check_actions(directory, describe_actions(codec), task)
    if not task.is_user_defined:
        return
    input_names = template.define_history(task.features.descriptions, task.actions).input_names
    if missing := [name for name in input_names if name not in (*task.features.descriptions, HINT)]:
        raise InputError(f"{directory} reads the field {missing[0]}, which {task.name} does not have")
    # A format 1 template from a file has no units, and its options are in the task's order whatever they are called.
    if units := template.get_units():
        _check_actions(directory, describe_actions(codec), task)
        _check_units(directory, units, task)


def _check_rl_interface(directory: Path, metadata: RlMetadata, task: Task) -> None:
    if interface := metadata.interface:
        _check_actions(directory, list(interface.actions), task)
        units = dict(interface.fields)
        _check_units(directory, units, task)
        if list(units) != (expected_names := list((task.rl and task.rl.field_units) or ())):
            raise InputError(
                f"{directory} reads the fields {', '.join(units)}, in that order, and {task.name} now has"
                f" {', '.join(expected_names)}"
            )
    expected_count = NetworkConfig.from_codec(task.actions, features=1).actions
    if metadata.shape.actions != expected_count:
        raise InputError(f"{directory} answers with {metadata.shape.actions} actions, not {expected_count}")


def check_compatibility(checkpoint: Checkpoint | RlCheckpoint, task: Task) -> None:
    """Raise InputError unless `checkpoint` was trained on the name, actions, fields and units of `task`."""
    directory = checkpoint.directory
    if not matches_task_name(checkpoint.metadata.task, task):
        raise InputError(f"{directory} was trained on the task {checkpoint.metadata.task}, and can't run {task.name}")
    if isinstance(checkpoint, Checkpoint):
        _check_template(directory, checkpoint.metadata.template, task)
    else:
        _check_rl_interface(directory, checkpoint.metadata, task)


def check_dataset_compatibility(dataset: Dataset, task: Task) -> None:
    """Raise InputError unless `dataset` has the actions, fields and units of `task`."""
    if task.is_user_defined:
        _check_actions(dataset.directory, describe_actions(dataset.manifest.codec), task)
        _check_units(dataset.directory, dataset.manifest.fields, task)
