"""Opening the output of `shield-eval`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.files import read_versioned_json

REPORT_FORMAT = "lunar-pilot report"
REPORT_FORMAT_VERSION = 2  # in format 1, `landed` includes landings on another pad than the target


def _read_episodes(file: pq.ParquetFile, episode_indices: Sequence[int], columns: Sequence[str] | None) -> pa.Table:
    tables = []
    for group_index in range(file.num_row_groups):
        bounds = file.metadata.row_group(group_index).column(0).statistics
        if any(bounds.min <= index <= bounds.max for index in episode_indices):
            table = file.read_row_group(group_index, columns)
            tables.append(table.filter(np.isin(table["flight"], episode_indices)))
    return pa.concat_tables(tables)


@dataclass(frozen=True)
class EvaluationRun:
    directory: Path
    report: dict[str, Any]

    def read_table(
        self, name: str, episode_indices: Sequence[int] | None = None, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Read the table `name`, "flights" or "decisions". By default, every episode and every column."""
        path = self.directory / f"{name}.parquet"
        needs_migration = name == "flights" and self.report["format_version"] == 1
        stored_columns = None if needs_migration else columns
        try:
            with pq.ParquetFile(path) as file:
                if episode_indices is None:
                    table = file.read(stored_columns)
                else:
                    table = _read_episodes(file, episode_indices, stored_columns)
        except pa.ArrowException, FileNotFoundError:
            raise InputError(f"{path} is missing, cut off or not Parquet") from None
        if needs_migration:
            table = table.set_column(table.column_names.index("landed"), "landed", table["on_target"])
        return table.select(columns) if columns else table


def _migrate_report(report: dict[str, Any]) -> dict[str, Any]:
    if report["format_version"] == 1:
        for counts in (*report["rows"], *report["context"], report["total"]):
            counts["landed"] -= counts["wrong_pad"]
    return report


def open_run(directory: Path) -> EvaluationRun:
    """Open the output directory of `shield-eval` or `demo`. `landed` means success, whatever its format version."""
    if not directory.is_dir():
        raise InputError(f"there is no directory {directory}")
    if (directory / "evaluation").is_dir():
        directory /= "evaluation"
    elif inner_reports := sorted(directory.glob("flights/*/report.json")):
        raise InputError(f"{directory} holds several runs: name one, such as {inner_reports[0].parent}")
    report = read_versioned_json(directory / "report.json", REPORT_FORMAT, REPORT_FORMAT_VERSION)
    return EvaluationRun(directory, _migrate_report(report))
