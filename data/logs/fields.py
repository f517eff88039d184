"""Choosing the columns that are observations, and leaving out those that would leak the action or the time."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import HINT
from lunar_pilot.data.logs import cells, episodes
from lunar_pilot.data.logs.table import OBSERVATION_COLUMNS, LogTable

METADATA_COLUMN = re.compile(
    rf"{HINT}|id|idx|index|index_level_\d+|row|seed|unnamed:_\d+|(\w+_|next\.)?(reward|return)s?|rew|cost|discount"
    r"|(is_)?success|log_?probs?|advantages?|(q_?values?|logits|probs)(_?\d+)?|infos?([._/].*)?"
)
# Another record of the action, such as `applied_action` or `action_index`. An earlier action is a valid field.
ACTION_COPY_COLUMN = re.compile(r"(?!.*(prev|last))(.*_)?actions?([._/\d].*)?")
NEXT_STATE_COLUMN = re.compile(r"(?:next|new|after)[._/]?(.+)|(.+?)(?:[._]?(?:next|new|after|prime|tp1|[tk]\+1)|')")
EARLIER_VALUE_COLUMN = re.compile(r".*(prev|last|lag|old|past|delay).*")
MIN_SHIFT_ROW_COUNT = 10  # fewer rows could match by chance
MIN_SHIFT_FRACTION = 0.6  # of rows; the rest allow for episode ends and for steps with no change
OBSERVATION_COLUMN = re.compile(rf"({'|'.join(OBSERVATION_COLUMNS)})([._/\d].*)?")
BOOKKEEPING_COLUMNS = (
    METADATA_COLUMN,
    ACTION_COPY_COLUMN,
    episodes.ENVIRONMENT_COLUMN,
    episodes.FIRST_STEP_COLUMN,
    episodes.LAST_STEP_COLUMN,
    episodes.STEP_COLUMN,
)


def _holds_next_state(table: LogTable, name: str) -> bool:
    """Return whether a column is another one's value after the action, which would reveal that action."""
    match = NEXT_STATE_COLUMN.fullmatch(name)
    stem = (match[1] or match[2]) if match else re.sub(r"_next(?=_)", "", name)
    return stem != name and (stem in table.columns or OBSERVATION_COLUMN.fullmatch(stem) is not None)


def _holds_numbers(table: LogTable, name: str) -> bool:
    """Return whether any cell begins like a number. Remarks, dates and empty columns hold none."""
    values = table.columns[name]
    if not cells.is_text(values):
        return not cells.find_missing(values).all()
    return any(
        (cells.match_cells(sample, cells.NUMERIC_CELL) & ~cells.match_cells(sample, cells.DATE_OR_TIME)).any()
        for sample in (values[: cells.SAMPLE_ROW_COUNT], values)
    )


def _check_no_shifted_copy(table: LogTable, names: list[str]) -> None:
    """Raise InputError if a column repeats another one's next row. It may be the next state, or a valid preview."""
    if len(table) < MIN_SHIFT_ROW_COUNT:
        return
    sample = table.select_rows(np.arange(min(len(table), cells.SAMPLE_ROW_COUNT)))
    values = np.array([sample.parse_numbers(name) for name in names])
    for name, column_values in zip(names, values, strict=True):
        if EARLIER_VALUE_COLUMN.fullmatch(name) or len(np.unique(column_values)) < MIN_SHIFT_ROW_COUNT / 2:
            continue
        is_shifted = (values[:, :-1] == column_values[1:]) & (values[:, :-1] != column_values[:-1])
        if (fractions := is_shifted.mean(axis=1)).max() >= MIN_SHIFT_FRACTION:
            raise InputError(
                f"{table.path}: {names[fractions.argmax()]} equals the next row's {name}, so it may be the state after"
                " the action: list the observation's columns in --fields"
            )


def infer_field_columns(table: LogTable, reserved_columns: Collection[str]) -> tuple[list[str], list[str]]:
    """Decide which columns are observations, when neither a task nor `--fields` names them.

    Args:
        table: The log. Its columns of lists are expanded.
        reserved_columns: The action and episode columns.

    Returns:
        The observation columns in alphabetical order, and the columns that were left out.
    """
    selected: list[str] = []
    left_out: list[str] = []
    for name in sorted(table.columns.keys() - set(reserved_columns)):
        is_observation = (
            not any(pattern.fullmatch(name) for pattern in BOOKKEEPING_COLUMNS)
            and not episodes.is_episode_column(table, name)
            and not episodes.is_time_column(table, name)
            and not _holds_next_state(table, name)
            and _holds_numbers(table, name)
        )
        (selected if is_observation else left_out).append(name)
    if not selected:
        raise InputError(f"{table.path} has no column of observations, only {', '.join(table.columns)}: see --fields")
    _check_no_shifted_copy(table, selected)
    return [expanded_name for name in selected for expanded_name in table.expand_column(name)], left_out


def match_field_columns(table: LogTable, field_units: Mapping[str, str]) -> list[str]:
    """Return the column of each field: by name, or else by position in an observation list or in numbered columns.

    Args:
        table: The log. Its columns of lists are expanded where a field needs it.
        field_units: The fields' names and units.
    """
    for name in field_units:
        stem = re.sub(r"(_\d+)+$", "", name)
        if stem != name and stem in table.columns and name not in table.columns:
            table.expand_column(stem)
    columns = {name: table.find_column(name, unit) for name, unit in field_units.items()}
    missing_names = [name for name, column in columns.items() if column is None]
    if not missing_names:
        return [table.expand_column(column or "", expected_length=1)[0] for column in columns.values()]
    if list_column := next((name for name in OBSERVATION_COLUMNS if name in table.columns), None):
        positional_columns = table.expand_column(list_column, len(field_units))
    else:
        positional_columns = table.find_numbered_columns(OBSERVATION_COLUMNS)
    if len(positional_columns) != len(field_units):
        raise table.make_column_error(missing_names[0], "--fields")
    return positional_columns
