"""Dividing a log's rows into episodes, from its identifier, flag, step and time columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from lunar_pilot.core.records import Bools, Floats, Ints
from lunar_pilot.data.logs import cells
from lunar_pilot.data.logs.table import LogTable, normalize_column_name

IDENTIFIER_SUFFIX = r"(_?(id|idx|index|no\.?|nr\.?|num|number|#))?"
EPISODE_COLUMN = re.compile(
    rf"(episode|ep|flight|run|trial|trajectory|traj|rollout|experiment|session|lap|test|case|batch){IDENTIFIER_SUFFIX}"
)
ENVIRONMENT_COLUMN = re.compile(rf"(env|worker){IDENTIFIER_SUFFIX}")
LAST_STEP_COLUMN = re.compile(
    r"(is_|next[._])?(done|terminated|terminal|termination|truncated|truncation|timeout)s?|is_last"
)
FIRST_STEP_COLUMN = re.compile(r"episode_starts?|is_first")
STEP_COLUMN = re.compile(rf"(global_|episode_)?(step|time_?step|frame|tick|iteration|sample)s?{IDENTIFIER_SUFFIX}")
TIME_UNIT = r"(s|ms|us|μs|ns|secs?|seconds|millis|milliseconds|micros|min|minutes|h|hours)"
TIME_COLUMN = re.compile(
    r"((sim|wall|unix|epoch|elapsed|utc|local|log)_?)?(time|time_?stamp|stamp|ts|date|date_?time|elapsed|clock|epoch)"
    rf"([_/]+({TIME_UNIT}|utc|unix))?|t[_/]+{TIME_UNIT}|millis|micros|seconds"
)
# A column with such a name is a time only if its values increase: `t` may be a temperature.
POSSIBLE_TIME_COLUMN = re.compile(r"t|.*(time|stamp|clock|elapsed).*|.*_(ms|us|ns)|seq|sequence")
MIN_UNIX_TIME = 1e9  # seconds; September 2001
MIN_INCREASING_FRACTION = 0.7  # of the rows of a time column, which may restart with each episode
MAX_TIME_GAP = 10  # sample periods; a longer gap starts an episode


@dataclass(frozen=True)
class EpisodeLayout:
    """The episodes of one log.

    Attributes:
        row_indices: The table's rows in order of episode and then of time. Shape (row_count,).
        is_first_step: Which of those rows start an episode. Shape (row_count,).
        source_columns: The columns that the division is based on. Empty if the log marks no episodes.
    """

    row_indices: Ints
    is_first_step: Bools
    source_columns: tuple[str, ...]


def is_time_column(table: LogTable, name: str) -> bool:
    """Return whether a column holds the time of each row."""
    if TIME_COLUMN.fullmatch(name):
        return True
    if table.units[name] and not re.fullmatch(TIME_UNIT, table.units[name].lower()):
        return False
    first_value = cells.parse_numbers(table.columns[name][:1], table.uses_decimal_comma)[0]
    if not (POSSIBLE_TIME_COLUMN.fullmatch(name) or first_value > MIN_UNIX_TIME):
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        return len(table) < 2 or bool((np.diff(table.parse_numbers(name)) > 0).mean() >= MIN_INCREASING_FRACTION)


def is_episode_column(table: LogTable, name: str) -> bool:
    """Return whether a column identifies episodes. A `run` that toggles between 0 and 1 is a state."""
    if name == "run":
        values = table.parse_numbers(name)
        return not (np.isin(values, (0, 1)).all() and np.count_nonzero(np.diff(values)) > 1)
    return EPISODE_COLUMN.fullmatch(name) is not None


def _group_rows(table: LogTable, names: list[str]) -> Ints:
    """Return each row's group, numbered in order of first appearance, by the values in these columns."""
    table.check_complete(names)
    expanded_names = [expanded_name for name in names for expanded_name in table.expand_column(name)]
    return table.read_labels(expanded_names)[1] if names else np.zeros(len(table), dtype=np.int64)


def _find_clock(table: LogTable, candidates: list[str]) -> tuple[str, Floats] | None:
    """Return the name and values of the first complete step counter, or else of the first complete time column."""
    step_columns = [name for name in candidates if STEP_COLUMN.fullmatch(name)]
    for name in step_columns + [name for name in candidates if is_time_column(table, name)]:
        if np.isfinite(values := table.parse_numbers(name)).all():
            return name, values
    return None


def _order_rows(groups: Ints, clock: Floats | None, groups_are_episodes: bool) -> Ints:
    """Sort by group, and by `clock` if that can't mix episodes. Otherwise rows keep the file's order."""
    if clock is not None and (groups_are_episodes or (clock[1:] < clock[:-1]).all()):
        order = np.lexsort((clock, groups))
        if not ((np.diff(groups[order]) == 0) & (clock[order][1:] == clock[order][:-1])).any():
            return order
    return np.argsort(groups, kind="stable")


def _find_clock_breaks(name: str, clock: Floats) -> Bools:
    """Return where the clock restarts or, if it is a time, jumps. Shape (row_count - 1,)."""
    with np.errstate(over="ignore"):
        increments = np.diff(clock)
        if STEP_COLUMN.fullmatch(name) or not (increments > 0).any():
            return increments < 0
        is_break: Bools = (increments < 0) | (increments > MAX_TIME_GAP * np.median(increments[increments > 0]))
    return is_break


def find_episodes(table: LogTable, episode_column: str | None, reserved_columns: Collection[str]) -> EpisodeLayout:
    """Divide a log into episodes by identifier columns, or else by end flags, or else by breaks in its clock.

    Args:
        table: The log.
        episode_column: The identifier column that the user named, if any.
        reserved_columns: Columns that are known to be fields or actions.
    """
    candidates = [name for name in table.columns if name not in reserved_columns]
    if episode_column:
        identifiers = [normalize_column_name(episode_column)]
        if identifiers[0] not in table.columns:
            raise table.make_column_error(episode_column, "--episode")
    else:
        identifiers = [name for name in candidates if is_episode_column(table, name)]
    source_columns = identifiers + list(filter(ENVIRONMENT_COLUMN.fullmatch, candidates))
    clock = _find_clock(table, candidates)
    groups = _group_rows(table, source_columns)
    order = _order_rows(groups, clock and clock[1], bool(identifiers))
    is_boundary = np.diff(groups[order]) != 0  # between each row and the next

    if not identifiers:
        for name in candidates:
            if LAST_STEP_COLUMN.fullmatch(name):
                is_boundary |= table.parse_numbers(name)[order][:-1] == 1
                source_columns.append(name)
            elif FIRST_STEP_COLUMN.fullmatch(name):
                is_boundary |= table.parse_numbers(name)[order][1:] == 1
                source_columns.append(name)
        if clock and (is_break := _find_clock_breaks(clock[0], clock[1][order]) & ~is_boundary).any():
            is_boundary |= is_break
            source_columns.append(clock[0])
    is_marked = bool(identifiers) or is_boundary.any()
    return EpisodeLayout(order, np.concatenate([[True], is_boundary]), tuple(source_columns) if is_marked else ())
