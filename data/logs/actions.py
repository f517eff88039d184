"""Reading a log's action columns, and inferring the action space when no task declares one."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Actions, Floats, Ints
from lunar_pilot.core.validation import normalize_name
from lunar_pilot.data.logs.schema import ActionPart, ContinuousPart, DiscretePart, LogSchema
from lunar_pilot.data.logs.table import LogTable, normalize_column_name

ACTION_COLUMNS = ("action", "actions")
ACTION_COLUMN = re.compile(r"actions?([._/].+|\d+)?")
ACTION_METADATA_COLUMN = re.compile(r".*_(masks?|(log_?)?probs?|logits|values?|next|prev|previous)(_\d+)?")
MAX_OPTION_COUNT = 64
MAX_PART_COUNT = 32
# Fractional values that rarely repeat are samples of a continuous action, once there are more than this many.
MAX_UNREPEATED_VALUE_COUNT = 8
BOUND_TOLERANCE = 1e-3  # of an actuator's range; a solver's overshoot or a logger's rounding is clipped


def is_action_column(schema: LogSchema, name: str) -> bool:
    """Return whether a column with this normalised name may hold the action."""
    if schema.action_columns:
        return name in map(normalize_column_name, schema.action_columns)
    part_names = [normalize_column_name(part.name) for part in schema.action_parts]
    return name in part_names or ACTION_COLUMN.fullmatch(name) is not None


def find_action_columns(table: LogTable, schema: LogSchema) -> list[str]:
    """Return the columns that hold the action, in the order of the task's parts if the schema has them."""
    part_columns = [
        table.find_column(part.name, part.unit if isinstance(part, ContinuousPart) else "") or ""
        for part in schema.action_parts
    ]
    if schema.action_columns:
        columns = list(map(normalize_column_name, schema.action_columns))
        if missing_names := [name for name in columns if name not in table.columns]:
            raise table.make_column_error(missing_names[0], "--action")
        return part_columns if set(part_columns) == set(columns) else columns
    if part_columns and all(part_columns):
        return part_columns
    columns = [name for name in ACTION_COLUMNS if name in table.columns][:1]
    columns = columns or table.find_numbered_columns(ACTION_COLUMNS)
    # Other names are never matched to a task's parts by position, because their order says nothing.
    if not columns and len(schema.action_parts) < 2:
        columns = sorted(filter(ACTION_COLUMN.fullmatch, table.columns))
        columns = [name for name in columns if not ACTION_METADATA_COLUMN.fullmatch(name)]
    if not columns:
        expected_names = [part.name for part, name in zip(schema.action_parts, part_columns, strict=True) if not name]
        raise table.make_column_error(expected_names[0] if expected_names else "action", "--action")
    return columns


def _looks_continuous(values: Floats) -> bool:
    distinct_count = len(np.unique(values))
    rarely_repeats = distinct_count > max(MAX_UNREPEATED_VALUE_COUNT, len(values) / 2)
    return distinct_count > MAX_OPTION_COUNT or (rarely_repeats and bool((values != values.round()).any()))


def _infer_discrete_part(name: str, log_columns: Sequence[tuple[LogTable, str]]) -> DiscretePart:
    """The options are the labels that occur: numbers in order of size, or words in alphabetical order."""
    options = sorted({label for table, column in log_columns for (label,) in table.read_labels([column])[0]})
    if len(options) < 2:
        raise InputError(f"the only value of {name} in the log is {options[0]}, so there is no choice to learn")
    if len(options) > MAX_OPTION_COUNT:
        raise InputError(f"{name} has {len(options)} different values, and the limit is {MAX_OPTION_COUNT}")
    with suppress(ValueError):
        options.sort(key=float)
    return DiscretePart(name, tuple(options), {option: index for index, option in enumerate(options)}.get)


def _infer_continuous_part(name: str, log_columns: Sequence[tuple[LogTable, str]]) -> ContinuousPart:
    """The bounds are the extremes that occur, in the unit of the first log."""
    first_table, first_column = log_columns[0]
    unit = first_table.units[first_column]
    values = np.concatenate([table.read_numbers(column, unit) for table, column in log_columns])
    if values.min() == values.max():
        raise InputError(f"the only value of {name} in the log is {values[0]:g}, so there is no choice to learn")
    return ContinuousPart(name, unit, float(values.min()), float(values.max()))


def infer_action_parts(
    tables: Sequence[LogTable], columns_by_table: Sequence[list[str]], schema: LogSchema
) -> tuple[ActionPart, ...]:
    """Infer one part per action column from its values in all logs.

    Args:
        tables: The logs.
        columns_by_table: Each log's action columns, with lists expanded.
        schema: Its `action_type` overrides the choice between discrete and continuous parts.
    """
    names = columns_by_table[0]
    if len(names) > MAX_PART_COUNT:
        raise InputError(f"{tables[0].path} has {len(names)} action columns, and the limit is {MAX_PART_COUNT}")
    for table, columns in zip(tables, columns_by_table, strict=True):
        if columns != names:
            raise InputError(f"{table.path} has the action columns {', '.join(columns)}, expected {', '.join(names)}")
    is_continuous = schema.action_type == "continuous"
    for name in () if schema.action_type else names:
        values = np.concatenate([table.parse_numbers(name) for table in tables])
        if np.isfinite(values).mean() > 0.5:  # A word among numbers is a logging error, and not one more action.
            for table in tables:
                table.read_numbers(name, advice="; if it is an action's name, add --action-type discrete")
            is_continuous |= _looks_continuous(values)
    if not is_continuous:
        for name in names:
            if len(units := {table.units[name] for table in tables} - {""}) > 1:
                raise InputError(f"the logs give {name} in {' and '.join(sorted(units))}: use one unit")
    infer_part = _infer_continuous_part if is_continuous else _infer_discrete_part
    return tuple(infer_part(name, [(table, name) for table in tables]) for name in names)


def _read_option_indices(table: LogTable, columns: list[str], part: DiscretePart) -> Ints:
    index_by_name = {normalize_name(option): index for index, option in enumerate(part.options)}
    if part.first_value is not None:
        index_by_name = {
            normalize_name(str(part.first_value + index)): index for index in range(len(part.options))
        } | index_by_name
    parse_label = part.parse_label or (lambda label: index_by_name.get(normalize_name(label)))
    combinations, row_combinations = table.read_labels(columns)
    option_indices = []
    for combination_index, labels in enumerate(combinations):
        label = " ".join(labels)
        option_indices.append(parse_label(label))
        if option_indices[-1] is None:
            row_index = int((row_combinations == combination_index).argmax())
            raise table.make_row_error(row_index, f"{label!r} is not one of the actions {', '.join(part.options)}")
    return np.array(option_indices, dtype=np.int64)[row_combinations]


def _read_actuator_values(table: LogTable, column: str, part: ContinuousPart) -> Floats:
    values = table.read_numbers(column, part.unit)
    clipped_values: Floats = values.clip(part.low, part.high)
    is_outside = np.abs(values - clipped_values) > BOUND_TOLERANCE * (part.high - part.low)
    if is_outside.any():
        row_index = int(is_outside.argmax())
        bounds = f"{part.low:g} to {part.high:g} {part.unit}".strip()
        raise table.make_row_error(row_index, f"{part.name} is {values[row_index]:g}, outside its range of {bounds}")
    return clipped_values


def read_actions(table: LogTable, columns: list[str], parts: Sequence[ActionPart]) -> Actions:
    """Read one log's actions.

    Args:
        table: The log.
        columns: Its action columns, with lists expanded. Several may make up the value of a single discrete part.
        parts: The action space.

    Returns:
        Option indices or actuator values. Shape (row_count, len(parts)).
    """
    if len(parts) == 1 and isinstance(parts[0], DiscretePart):
        return _read_option_indices(table, columns, parts[0])[:, None]
    if len(columns) != len(parts):
        raise InputError(
            f"{table.path} has the action columns {', '.join(columns)}, expected one for each of"
            f" {', '.join(part.name for part in parts)}: see --action"
        )
    return np.column_stack(
        [
            _read_option_indices(table, [column], part)
            if isinstance(part, DiscretePart)
            else _read_actuator_values(table, column, part)
            for column, part in zip(columns, parts, strict=True)
        ]
    )
