"""Reading delimited text as spreadsheets, loggers and numpy write it."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain, islice
from pathlib import Path

import chardet
import clevercsv
import numpy as np
import pyarrow as pa

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.logs.cells import MISSING_VALUE, normalize_text, starts_like_number
from lunar_pilot.data.logs.table import LogTable, parse_heading
from lunar_pilot.data.logs.units import is_unit

DELIMITERS = ",;\t| "
HEADER_SEARCH_ROW_COUNT = 200
SNIFFED_LINE_COUNT = 30
CHUNK_ROW_COUNT = 2048
# A spreadsheet's error values, such as #N/A and #DIV/0!, are cells and not comments.
COMMENT_MARKER = re.compile(r'^("?)\s*(?:#+(?!N/A|[A-Z/0]+[!?])|%+|//)\s*')

type NumberedRow = tuple[int, list[str]]  # a row's line number, and its cells


def open_text(path: Path) -> io.TextIOWrapper:
    """Open a text file in the encoding that chardet detects, with universal newlines and without NUL padding."""
    content = path.read_bytes()
    encoding = chardet.detect(content, max_bytes=len(content) + 1)["encoding"]
    if not encoding:
        raise InputError(f"{path} is not a text file: save it as CSV")
    content = content.decode(encoding).replace("\0", "").encode()  # A StringIO would take four bytes per character.
    return io.TextIOWrapper(io.BytesIO(content), "utf-8")


def _sniff_delimiter(file: io.TextIOWrapper) -> str:
    lines = [line.strip(" ") for line in islice(file, HEADER_SEARCH_ROW_COUNT) if line.strip()]
    file.seek(0)
    sample = [line for line in lines if not COMMENT_MARKER.match(line)][-SNIFFED_LINE_COUNT:]
    dialect = clevercsv.Sniffer().sniff("".join(sample), delimiters=list(DELIMITERS)) if sample else None
    return (dialect and dialect.delimiter) or ","


def _iterate_rows(path: Path, file: io.TextIOWrapper, delimiter: str) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank."""
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    try:
        line_number = 1
        for row in reader:
            if reader.line_num > line_number and row[-1].endswith("\n"):
                raise InputError(f"{path}, line {line_number}: a quotation mark is not closed")
            if "".join(row).strip():
                yield line_number, row
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def _strip_comment_marker(row: Sequence[str], delimiter: str) -> list[str]:
    """Return a row's cells without a leading `#`, which numpy puts before the header."""
    first_cell = COMMENT_MARKER.sub("", row[0])
    return [first_cell, *row[1:]] if first_cell or delimiter != " " else list(row[1:])


def _find_header(rows: Sequence[list[str]], is_action_column: Callable[[str], bool]) -> int:
    """Return the index of the header among `rows`, which may begin with titles, comments and metadata."""

    def rank_row(row_index: int) -> tuple[bool, int]:
        names = [parse_heading(cell)[0] for cell in rows[row_index] if not starts_like_number(cell)]
        return any(map(is_action_column, names)), sum(map(bool, names))

    return max(range(len(rows)), key=rank_row)


def _parse_unit_row(row: Sequence[str], next_row: Sequence[str]) -> list[str] | None:
    """Return the units in `row`, or None if it is data. Above the numbers of `next_row` it has units and no number."""
    units = [re.sub(r"^[(\[](.*)[)\]]$|^-$", r"\1", normalize_text(cell)) for cell in row]
    candidates = [unit for unit, cell in zip(units, next_row, strict=False) if starts_like_number(cell)]
    if any(starts_like_number(unit) and not unit.startswith("1/") for unit in candidates):
        return None
    has_unit = any(is_unit(unit) for unit in candidates if not re.fullmatch(MISSING_VALUE, unit.lower()))
    return units if has_unit or not any(units) else None


def read_csv(path: Path, is_action_column: Callable[[str], bool]) -> LogTable:
    """Read a delimited text file.

    Args:
        path: The file.
        is_action_column: Whether a normalised column name may hold the action. It identifies the header row.
    """
    file = open_text(path)
    delimiter = _sniff_delimiter(file)
    remaining_rows = _iterate_rows(path, file, delimiter)
    first_rows = list(islice(remaining_rows, HEADER_SEARCH_ROW_COUNT))
    if not first_rows:
        raise InputError(f"{path} has no rows")
    candidates = [_strip_comment_marker(row, delimiter) for _, row in first_rows]
    header_index = _find_header(candidates, is_action_column)
    headings = candidates[header_index]
    header_row = first_rows[header_index][1]
    first_rows = first_rows[header_index + 1 :]

    units = _parse_unit_row(candidates[header_index + 1], first_rows[1][1]) if len(first_rows) > 1 else None
    # Files that were concatenated repeat their header and their unit row.
    skipped_rows = [header_row, first_rows[0][1]] if units else [header_row]
    data_rows = (
        (line_number, row)
        for line_number, row in chain(first_rows, remaining_rows)
        if row not in skipped_rows and not COMMENT_MARKER.match(row[0])
    )
    line_numbers, columns = _collect_columns(path, data_rows, headings)
    table = LogTable(path, np.array(line_numbers), delimiter=delimiter)
    for index, (heading, values) in enumerate(zip(headings, columns, strict=True)):
        table.add_column(heading, values, units[index] if units and index < len(units) else "")
    return table


def _collect_columns(path: Path, rows: Iterator[NumberedRow], headings: list[str]) -> tuple[list[int], list[pa.Array]]:
    """Return the rows' line numbers, and one string array per heading. Python holds one chunk of rows at a time."""
    column_count = len(headings)
    line_numbers = []
    chunks = []
    for chunk in batched(rows, CHUNK_ROW_COUNT, strict=False):
        for line_number, row in chunk:
            line_numbers.append(line_number)
            if len(row) == column_count:
                continue
            if "".join(headings[len(row) :] + row[column_count:]).strip():
                raise InputError(
                    f"{path}, line {line_number}: it has {len(row)} cells, and the header has {column_count} columns"
                )
            row[:] = (row + [""] * column_count)[:column_count]
        chunks.append([pa.array(cells, pa.string()) for cells in zip(*(row for _, row in chunk), strict=True)])
    if not chunks:
        raise InputError(f"{path} has no rows")
    return line_numbers, [pa.concat_arrays(arrays) for arrays in zip(*chunks, strict=True)]
