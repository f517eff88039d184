"""Finding logs, and reading each format into a LogTable."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.logs.csv_file import open_text, read_csv
from lunar_pilot.data.logs.minari_dataset import find_minari_directory, read_minari
from lunar_pilot.data.logs.table import LogTable, join_keys, parse_heading

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
LOG_SUFFIXES = (*CSV_SUFFIXES, *JSON_LINES_SUFFIXES, ".parquet")


class JsonPairs(list[tuple[str, Any]]):
    """A JSON object as its key-value pairs, which keeps duplicate keys."""


def find_logs(source: str) -> list[Path]:
    """Return the logs that `source` names: a file, a directory of files, or a Minari dataset's directory or id."""
    path = Path(source)
    if path.is_file():
        return [path]
    if minari_directory := find_minari_directory(source):
        return [minari_directory]
    if not path.is_dir():
        raise InputError(f"there is no log called {source}")
    files = sorted(file for file in path.glob("[!.~]*") if file.suffix.lower() in LOG_SUFFIXES and file.is_file())
    if not files:
        raise InputError(f"there is no log in {source}: no file name ends in {', '.join(LOG_SUFFIXES)}")
    return files


def _flatten_json(pairs: JsonPairs, parent_key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the heading and text of each leaf, so that JSON values are parsed as CSV cells are."""
    for key, value in pairs:
        heading = join_keys(parent_key, key)
        if isinstance(value, JsonPairs):
            yield from _flatten_json(value, heading)
        elif value is not None:
            yield heading, str(value)


def _read_json_lines(path: Path) -> LogTable:
    line_numbers: list[int] = []
    parsed_headings: dict[str, tuple[str, str]] = {}
    cells_by_column = defaultdict[tuple[str, str], list[str]](list)
    for line_number, line in enumerate(open_text(path), start=1):
        if not line.strip():
            continue
        try:
            pairs = json.loads(line, object_pairs_hook=JsonPairs)
        except ValueError, RecursionError:
            pairs = None
        if not isinstance(pairs, JsonPairs):
            raise InputError(f"{path}, line {line_number}: it is not one JSON object")
        row_index = len(line_numbers)
        line_numbers.append(line_number)
        for heading, text in _flatten_json(pairs):
            if heading not in parsed_headings:
                parsed_headings[heading] = parse_heading(heading)
            cells = cells_by_column[parsed_headings[heading]]
            if len(cells) > row_index:
                raise InputError(f"{path}, line {line_number}: the key {heading} occurs twice")
            cells += [""] * (row_index - len(cells)) + [text]
    table = LogTable(path, np.array(line_numbers))
    for (name, unit), cells in cells_by_column.items():
        table.add_column(name, pa.array(cells + [""] * (len(table) - len(cells)), pa.string()), unit)
    return table


def _read_parquet(path: Path) -> LogTable:
    try:
        with pq.ParquetFile(path) as file:
            content = file.read()
        table = LogTable(path, np.arange(len(content)) + 1, "row")
        for heading, values in zip(content.column_names, content.columns, strict=True):
            table.add_column(heading, values.combine_chunks())
    except pa.ArrowException as error:
        raise InputError(f"{path} is cut off or is not Parquet: {error}") from None
    return table


def read_log(path: Path, is_action_column: Callable[[str], bool]) -> LogTable:
    """Read one of the paths that `find_logs` returns. `is_action_column` is as for `read_csv`."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            table = read_minari(path)
        elif suffix in CSV_SUFFIXES:
            table = read_csv(path, is_action_column)
        elif suffix in JSON_LINES_SUFFIXES:
            table = _read_json_lines(path)
        elif suffix == ".parquet":
            table = _read_parquet(path)
        else:
            raise InputError(f"{path}: a log's name must end in one of {', '.join(LOG_SUFFIXES)}")
    except UnicodeError as error:
        raise InputError(f"{path} is not valid text ({error}): save it as UTF-8") from None
    if not len(table):
        raise InputError(f"{path} has no rows")
    return table
