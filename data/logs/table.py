"""One log file as named columns, with the units from its headings and the line number of each row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.data.logs import cells
from lunar_pilot.data.logs.schema import ActionPart
from lunar_pilot.data.logs.units import convert_units

OBSERVATION_COLUMNS = ("observation", "observations", "obs", "state", "states")
OBSERVATION_PREFIX = re.compile(rf"^({'|'.join(OBSERVATION_COLUMNS)})[./](?=\D)", re.IGNORECASE)
HEADING_WITH_UNIT = re.compile(r"(.*?)\s*(?:\((.*)\)|\[(.*)\])")


def normalize_column_name(text: object) -> str:
    """Return a name in which letter case, spaces, hyphens and underscores make no difference."""
    return "_".join(re.sub(r"[-_]", " ", cells.normalize_text(text).lower()).split())


def parse_heading(heading: str) -> tuple[str, str]:
    """Return a heading's column name and unit: `Angle (rad)` is `angle` in rad, and `obs[0]` is `obs_0`."""
    text = OBSERVATION_PREFIX.sub("", cells.normalize_text(heading))
    text = re.sub(r"\[(\d+)\]", r"_\1", text)
    match = HEADING_WITH_UNIT.fullmatch(text)
    if not match:
        return normalize_column_name(text), ""
    return normalize_column_name(match[1]), (match[2] or match[3] or "").strip()


def _flatten_column(heading: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield the column's leaves as numeric, string or list arrays. A struct has one leaf per member."""
    value_type = values.type
    if pa.types.is_struct(value_type):
        for member, member_values in zip(value_type, values.flatten(), strict=True):
            yield from _flatten_column(join_keys(heading, member.name), member_values)
    elif isinstance(value_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        yield heading, values.cast(pa.list_(value_type.value_type))
    elif pa.types.is_integer(value_type) or pa.types.is_floating(value_type):
        yield heading, values
    elif not (pa.types.is_nested(value_type) or pa.types.is_binary(value_type)):
        yield heading, cells.normalize_cells(values.cast(pa.string()))


def join_keys(parent_key: str, key: str) -> str:
    """Return the heading of a nested value. The members of an observation keep their own names."""
    return key if normalize_column_name(parent_key) in ("", *OBSERVATION_COLUMNS) else f"{parent_key}_{key}"


@dataclass
class LogTable:
    """The rows of one log.

    Attributes:
        path: The file.
        row_numbers: Each row's position in the file, counted from 1. Shape (row_count,).
        row_noun: What `row_numbers` counts, for error messages.
        delimiter: The CSV delimiter, if the file has one.
        action_parts: The action space, if the file declares one.
        columns: Cells by normalised column name.
        units: The unit of each column whose heading has one.
    """

    path: Path
    row_numbers: Ints
    row_noun: Literal["line", "row"] = "line"
    delimiter: str = ""
    action_parts: tuple[ActionPart, ...] = ()
    columns: dict[str, pa.Array] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def add_column(self, heading: str, values: pa.Array, default_unit: str = "") -> None:
        """Add a column, unless it has no name, like an index that a library wrote."""
        for leaf_heading, leaf_values in _flatten_column(heading, values):
            name, unit = parse_heading(leaf_heading)
            if name in self.columns:
                raise InputError(f"{self.path} has two columns called {name}")
            if name:
                self.columns[name] = leaf_values
                self.units[name] = unit or default_unit

    def select_rows(self, row_indices: Ints) -> LogTable:
        """Return a table with the rows at `row_indices`, in that order."""
        columns = {name: values.take(row_indices) for name, values in self.columns.items()}
        table = replace(self, row_numbers=self.row_numbers[row_indices], columns=columns, units=dict(self.units))
        table.uses_decimal_comma = self.uses_decimal_comma
        return table

    def make_row_error(self, row_index: int, message: str) -> InputError:
        """Return an error that names the file and the line of the row at `row_index`."""
        return InputError(f"{self.path}, {self.row_noun} {self.row_numbers[row_index]}: {message}")

    def make_column_error(self, name: str, option: str) -> InputError:
        """Return the error for a column that the file lacks, and that `option` can name."""
        return InputError(f"{self.path} has no column {name}, only {', '.join(self.columns)}: see {option}")

    def check_complete(self, names: Sequence[str]) -> None:
        """Raise an InputError that names the first missing value in these columns, if there is one."""
        for name in names:
            if (is_missing := cells.find_missing(self.columns[name])).any():
                raise self.make_row_error(int(is_missing.argmax()), f"{name} is missing")

    @cached_property
    def uses_decimal_comma(self) -> bool:
        """Whether a cell such as `1,500` is one and a half. Other cells or a semicolon delimiter must show it."""
        text_columns = [values for values in self.columns.values() if cells.is_text(values)]
        for values in text_columns:
            comma_cells = values.filter(pc.match_substring(values, ","))
            is_decimal = cells.match_cells(comma_cells, cells.COMMA_DECIMAL)
            if (is_decimal & ~cells.match_cells(comma_cells, cells.AMBIGUOUS_COMMA)).any():
                return True
        return (
            self.delimiter == ";"
            and not any(cells.match_cells(values, r"[-+]?[\d,]*\.\d+").any() for values in text_columns)
            and any(cells.match_cells(values, cells.COMMA_DECIMAL).any() for values in text_columns)
        )

    def parse_numbers(self, name: str) -> Floats:
        """Return a column's numbers, with NaN for each cell that is not one. Shape (row_count,)."""
        return cells.parse_numbers(self.columns[name], self.uses_decimal_comma)

    def read_numbers(self, name: str, unit: str = "", advice: str = "") -> Floats:
        """Return a column's numbers, or raise an InputError that names the first cell that is not a finite number.

        Args:
            name: The column.
            unit: The unit to convert to. Nothing is converted unless the column has a unit too.
            advice: Text to append to the error message.

        Returns:
            Shape (row_count,).
        """
        numbers = self.parse_numbers(name)
        if not np.isfinite(numbers).all():
            row_index = int(np.isfinite(numbers).argmin())
            value = self.columns[name][row_index].as_py()
            if value in (None, ""):
                raise self.make_row_error(row_index, f"{name} is missing")
            if re.fullmatch(r"[-+\d ]*[.,][\d., ]+", str(value)):
                advice = ": write it with a decimal point and no separators, since the file leaves it ambiguous"
            raise self.make_row_error(row_index, f"{name} is {value!r}, not a finite number{advice}")
        converted = convert_units(numbers, self.units[name], unit)
        if converted is None:
            raise InputError(f"{self.path}: {name} is in {self.units[name]}, which can't be converted to {unit}")
        return converted

    def read_labels(self, names: Sequence[str]) -> tuple[list[tuple[str, ...]], Ints]:
        """Return the distinct combinations of canonical labels in these columns, and each row's index into them.

        The combinations are in order of first appearance. The indices have shape (row_count,).
        """
        combinations: list[tuple[str, ...]] = [()]
        indices = np.zeros(len(self), dtype=np.int64)
        for name in names:
            labels, label_indices = cells.encode_labels(self.columns[name], self.uses_decimal_comma)
            encoded = pc.dictionary_encode(indices * len(labels) + label_indices)
            index_pairs = (divmod(code, len(labels)) for code in encoded.dictionary.to_pylist())
            combinations = [(*combinations[previous], labels[current]) for previous, current in index_pairs]
            indices = np.asarray(encoded.indices, dtype=np.int64)
        return combinations, indices

    def expand_column(self, name: str, expected_length: int | None = None) -> list[str]:
        """Replace a column of lists with the columns `NAME_0`, `NAME_1` and so on. Leave any other column as it is.

        Args:
            name: The column.
            expected_length: The length that every list must have. Default: that of the first.

        Returns:
            The names of the resulting columns.
        """
        if not cells.holds_lists(self.columns[name]):
            return [name]
        lists = cells.split_lists(self.columns[name])
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        length = expected_length or max(1, int(lengths[0]))
        if (lengths != length).any():
            row_index = int((lengths != length).argmax())
            raise self.make_row_error(row_index, f"{name} has {lengths[row_index]} numbers, expected {length}")
        del self.columns[name]
        previous_names = set(self.columns)
        for index in range(length):
            self.add_column(f"{name}_{index}", pc.list_element(lists, index), self.units[name])
        return [
            expanded_name
            for new_name in [column for column in self.columns if column not in previous_names]
            for expanded_name in self.expand_column(new_name)
        ]

    def find_column(self, name: str, unit: str = "") -> str | None:
        """Return the column that holds the quantity `name`, or None.

        A suffix that is convertible to `unit`, as in `position_cm` or `speed_km_h`, is taken as the column's unit.
        """
        name = normalize_column_name(name)
        for prefix in ("", *(f"{column}_" for column in OBSERVATION_COLUMNS), "action_"):
            if prefix + name in self.columns:
                return prefix + name
        for column in self.columns:
            if unit and not self.units[column] and (match := re.fullmatch(rf"{re.escape(name)}[_/]+(.+)", column)):
                suffix_unit = re.sub(r"_(per_)?", "/", match[1].removeprefix("in_"))
                if convert_units(np.zeros(1), suffix_unit, unit) is not None:
                    self.units[column] = suffix_unit
                    return column
        return None

    def find_numbered_columns(self, stems: Sequence[str]) -> list[str]:
        """Return the columns such as `obs_0` or `obs1`, for any of `stems`, in numerical order."""
        pattern = re.compile(rf"(?:{'|'.join(stems)})[_.]?(\d+)")
        indices = {column: int(match[1]) for column in self.columns if (match := pattern.fullmatch(column))}
        return sorted(indices, key=indices.__getitem__)
