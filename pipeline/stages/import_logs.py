"""`import-logs`: convert a user's own records of observations and actions to a dataset."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from lunar_pilot.core.actions import ActionCodec, Actuator, ContinuousCodec, DiscreteCodec, MultiDiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.records import Ints
from lunar_pilot.data.dataset import finish_dataset, label_shard
from lunar_pilot.data.files import compute_sha256
from lunar_pilot.data.logs.loading import load_logs
from lunar_pilot.data.logs.schema import ActionPart, ContinuousPart, DiscretePart, LoggedSteps, LogSchema
from lunar_pilot.data.logs.sources import find_logs
from lunar_pilot.data.logs.table import normalize_column_name, parse_heading
from lunar_pilot.data.records import to_list_array, write_tables
from lunar_pilot.pipeline.options import ImportLogsOptions
from lunar_pilot.pipeline.outputs import define_stage, format_command_line, open_output_directory
from lunar_pilot.prompts.history import HistoryFeature, define_recent_history
from lunar_pilot.prompts.history_buffer import HistoryReplay
from lunar_pilot.prompts.history_inference import add_history_slots
from lunar_pilot.prompts.infer import infer_template
from lunar_pilot.prompts.template import Template
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.task import Task

SHARD_ROW_COUNT = 200_000


def _get_field_units(options: ImportLogsOptions, task: Task | None) -> dict[str, str]:
    """Return the fields to read, with the units to convert them to. An empty result means that they are inferred."""
    requested_units = dict(map(parse_heading, options.fields.split(","))) if options.fields else {}
    if not task:
        return requested_units
    descriptions = task.features.descriptions
    task_names = {normalize_column_name(name): name for name in descriptions if name not in task.features.derived_names}
    if unknown_names := [name for name in requested_units if name not in task_names]:
        raise InputError(f"fields: {task.name} has no {unknown_names[0]}, only {', '.join(task_names.values())}")
    return {task_names[name]: descriptions[task_names[name]] for name in requested_units or task_names}


def _get_action_parts(task: Task) -> tuple[ActionPart, ...]:
    match task.actions:
        case ContinuousCodec(actuators=actuators):
            return tuple(ContinuousPart(part.name, part.unit, part.low, part.high) for part in actuators)
        case MultiDiscreteCodec(names=names, option_names=option_names):
            first_values = np.ravel(task.environment.create_adapter().to_env_action(task.actions.noop_action)).tolist()
            parts = zip(names, option_names, first_values, strict=True)
            return tuple(DiscretePart(name, options, first_value=value) for name, options, value in parts)
    return (DiscretePart("action", task.actions.names, task.environment.parse_logged_action),)


def _build_schema(options: ImportLogsOptions, task: Task | None) -> LogSchema:
    if task and not task.is_user_defined:
        raise InputError(f"--task is for a plant of your own: to make data for {task.name}, use `generate`")
    if task and options.action_type:
        raise InputError("--action-type is for a log without --task, since a task declares its actions")
    return LogSchema(
        field_units=_get_field_units(options, task),
        action_parts=_get_action_parts(task) if task else (),
        action_columns=() if options.action == "action" else tuple(options.action.split(",")),
        action_type=options.action_type,
        episode_column=options.episode,
    )


def _build_codec(parts: Sequence[ActionPart]) -> ActionCodec:
    discrete_parts = [part for part in parts if isinstance(part, DiscretePart)]
    if not discrete_parts:
        return ContinuousCodec(tuple(Actuator(**vars(part)) for part in parts))
    if len(discrete_parts) == 1:
        return DiscreteCodec(discrete_parts[0].options)
    return MultiDiscreteCodec(tuple(part.name for part in parts), tuple(part.options for part in discrete_parts))


def _describe_action_part(part: ActionPart, is_only_part: bool) -> str:
    if isinstance(part, ContinuousPart):
        return f"{part.name} from {part.low:g} to {part.high:g} {part.unit}".strip()
    return ", ".join(part.options) if is_only_part else f"{part.name} ({', '.join(part.options)})"


def _compute_fingerprint(paths: Sequence[Path]) -> str:
    files = (file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    return "".join(compute_sha256(file) for file in files if file.is_file())


def _compute_step_indices(steps: LoggedSteps) -> Ints:
    episode_lengths = np.bincount(steps.episode_indices)
    first_row_indices = episode_lengths.cumsum() - episode_lengths
    step_indices: Ints = np.arange(len(steps.actions)) - first_row_indices[steps.episode_indices]
    return step_indices


def _define_history(
    step_count: int | None, task: Task | None, steps: LoggedSteps, codec: ActionCodec
) -> dict[str, HistoryFeature]:
    """Return the history of `step_count` steps, or by default that of `task`, for the fields that were read."""
    if task and step_count is None:
        history = task.features.define_history()
        return {name: feature for name, feature in history.items() if steps.fields.keys() >= {*feature.source_names}}
    return define_recent_history(steps.fields, codec, step_count or 0)


def _infer_log_template(steps: LoggedSteps, codec: ActionCodec, history: Mapping[str, HistoryFeature]) -> Template:
    template = infer_template(steps.field_units, steps.fields, codec)
    if not history:
        return template
    replay = HistoryReplay(history, codec)
    features, _ = replay.compute_features(
        steps.fields, steps.actions, steps.episode_indices, _compute_step_indices(steps)
    )
    return add_history_slots(template, history, features)


def _write_steps(directory: Path, steps: LoggedSteps, template: Template) -> None:
    """Write the dataset's shards and `flights.parquet`."""
    codec = template.codec
    episode_lengths = np.bincount(steps.episode_indices)
    step_indices = _compute_step_indices(steps)
    actions = steps.actions if codec.is_continuous else steps.actions.astype(np.int16)
    action_column = pa.array(actions[:, 0]) if codec.is_discrete else to_list_array(actions)
    table = pa.table(
        {
            "flight": steps.episode_indices,
            "step": step_indices.astype(np.int32),
            "teacher": action_column,
            "executed": action_column,
            "costs": pa.nulls(len(actions), pa.list_(pa.float64())),
            "fields": pa.table(steps.fields).to_struct_array(),
        }
    )
    # A shard begins with an episode, so that it has the earlier steps that its history needs.
    first_row_indices = np.unique((np.arange(len(table)) - step_indices)[::SHARD_ROW_COUNT]).tolist()
    for first_row_index, end_row_index in pairwise([*first_row_indices, len(table)]):
        shard = table[first_row_index:end_row_index]
        for path, rows in label_shard(directory, template, first_row_index, shard).items():
            write_tables(path, [rows])
    episodes = pa.table({"flight": np.arange(len(episode_lengths)), "decisions": episode_lengths})
    write_tables(directory / "flights.parquet", [episodes])


@define_stage(ImportLogsOptions)
def import_logs(options: ImportLogsOptions) -> Path:
    paths = find_logs(str(options.logs))
    task = find_task(options.task) if options.task else None
    steps = load_logs(paths, _build_schema(options, task))
    codec = task.actions if task else _build_codec(steps.action_parts)
    template = _infer_log_template(steps, codec, _define_history(options.history, task, steps, codec))

    input_fingerprints = {"logs": _compute_fingerprint(paths), "template": template.model_dump_json()}
    with open_output_directory(options, input_fingerprints, paths) as directory:
        _write_steps(directory, steps, template)
        finish_dataset(
            directory,
            task=task.name if task else "logs",
            template=template,
            actions=codec.names,
            fields=steps.field_units,
            teacher={},
            conditions={},
            command=format_command_line(options),
        )
    log_info(f"Read {len(steps.actions):,} states in {steps.episode_indices[-1] + 1:,} flights.")
    field_descriptions = (f"{name} ({unit})" if unit else name for name, unit in steps.field_units.items())
    action_descriptions = (_describe_action_part(part, codec.is_discrete) for part in steps.action_parts)
    log_info(f"Fields: {', '.join(field_descriptions)}. Actions: {'; '.join(action_descriptions)}.")
    if template.history:
        log_info(f"History: {', '.join(template.history)}.")
    for note in steps.notes:
        log_info(note)
    return Path(options.out)
