"""From log files to arrays of fields and actions, in episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from lunar_pilot.core.records import Bools, Floats
from lunar_pilot.data.logs import cells
from lunar_pilot.data.logs.actions import find_action_columns, infer_action_parts, is_action_column, read_actions
from lunar_pilot.data.logs.episodes import find_episodes
from lunar_pilot.data.logs.fields import infer_field_columns, match_field_columns
from lunar_pilot.data.logs.schema import LoggedSteps, LogSchema
from lunar_pilot.data.logs.sources import read_log
from lunar_pilot.data.logs.table import LogTable, normalize_column_name

# A log that marks no episodes is cut into pieces of this many rows, so that some can be held out for validation.
DEFAULT_EPISODE_LENGTH = 200


@dataclass(frozen=True)
class OrderedLog:
    """A log whose rows are in order of episode and time.

    Attributes:
        table: The rows.
        is_first_step: Which rows start an episode. Shape (row_count,).
        action_columns: The columns that hold the action, with lists expanded.
        episode_columns: The columns that the episodes are based on.
        dropped_row_count: The number of terminal rows that had no action.
    """

    table: LogTable
    is_first_step: Bools
    action_columns: list[str]
    episode_columns: tuple[str, ...]
    dropped_row_count: int


def _read_ordered_log(path: Path, schema: LogSchema) -> OrderedLog:
    table = read_log(path, partial(is_action_column, schema))
    action_columns = find_action_columns(table, schema)
    reserved_columns = [*action_columns, *map(normalize_column_name, schema.field_units)]
    layout = find_episodes(table, schema.episode_column, reserved_columns)

    # Loggers often end an episode with its terminal observation, for which no action was chosen.
    has_no_action = np.all([cells.find_missing(table.columns[name]) for name in action_columns], axis=0)
    is_last_step = np.append(layout.is_first_step[1:], True)
    is_kept = ~(has_no_action[layout.row_indices] & is_last_step & ~layout.is_first_step)
    table = table.select_rows(layout.row_indices[is_kept])
    is_first_step = layout.is_first_step[is_kept]
    if not layout.source_columns:
        is_first_step[::DEFAULT_EPISODE_LENGTH] = True
    action_columns = [expanded_name for name in action_columns for expanded_name in table.expand_column(name)]
    table.check_complete(action_columns)
    return OrderedLog(table, is_first_step, action_columns, layout.source_columns, int((~is_kept).sum()))


def _read_fields(logs: Sequence[OrderedLog], schema: LogSchema) -> tuple[dict[str, Floats], dict[str, str], list[str]]:
    """Return each field's values in all logs, each field's unit, and notes for the user."""
    notes = []
    advice = ""
    field_units = dict(schema.field_units)
    if not field_units:
        reserved_columns = [*logs[0].action_columns, *logs[0].episode_columns]
        names, left_out = infer_field_columns(logs[0].table, reserved_columns)
        field_units = dict.fromkeys(names, "")
        advice = "; if that column is not an observation, list those that are in --fields"
        if left_out:
            notes.append(f"Left out {', '.join(left_out)}. To choose the fields, give --fields.")
    values_by_field: dict[str, list[Floats]] = {name: [] for name in field_units}
    for log in logs:
        for name, column in zip(field_units, match_field_columns(log.table, field_units), strict=True):
            logged_unit = log.table.units[column]
            field_units[name] = field_units[name] or logged_unit
            values_by_field[name].append(log.table.read_numbers(column, field_units[name], advice))
            if logged_unit not in ("", field_units[name]):
                notes.append(f"Converted {name} from {logged_unit} to {field_units[name]}.")
    return {name: np.concatenate(values) for name, values in values_by_field.items()}, field_units, notes


def load_logs(paths: Sequence[Path], schema: LogSchema) -> LoggedSteps:
    """Read logs, or raise an InputError that names the file, the line and the value at fault.

    Args:
        paths: The result of `find_logs`. An episode never spans two logs.
        schema: What is known about the fields and the actions.
    """
    logs = [_read_ordered_log(path, schema) for path in paths]
    fields, field_units, notes = _read_fields(logs, schema)
    action_parts = schema.action_parts
    if not action_parts and not schema.action_type:
        action_parts = logs[0].table.action_parts
    if not action_parts:
        action_parts = infer_action_parts([log.table for log in logs], [log.action_columns for log in logs], schema)
    actions = np.concatenate([read_actions(log.table, log.action_columns, action_parts) for log in logs])

    for log in logs:
        if log.episode_columns:
            notes.append(f"Flights are identified by {', '.join(log.episode_columns)}.")
        else:
            notes.append(
                f"No column marks flights, so every {DEFAULT_EPISODE_LENGTH} rows count as one: see --episode."
            )
    if dropped_row_count := sum(log.dropped_row_count for log in logs):
        notes.append(f"Dropped {dropped_row_count:,} rows that end a flight and have no action.")
    episode_indices = np.concatenate([log.is_first_step for log in logs]).cumsum() - 1
    return LoggedSteps(episode_indices, fields, field_units, actions, action_parts, tuple(dict.fromkeys(notes)))
