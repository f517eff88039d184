"""Adds a template's history features to recorded steps, so that a dataset needs no new episodes to gain them."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from lunar_pilot.data.records import get_column, get_struct_columns
from lunar_pilot.prompts.history_buffer import HistoryReplay
from lunar_pilot.prompts.template import Template

REPLAY_COLUMNS = ("flight", "step", "executed", "fields")


def add_history_features(template: Template, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield each table with the history features of `template` in its column `fields`.

    Args:
        template: Defines at least one history feature.
        tables: Have `REPLAY_COLUMNS`, in order of episode and step. A row that samples a missing step is left out.
    """
    replay = HistoryReplay(template.history, template.codec)
    for table in filter(len, tables):
        features = get_struct_columns(table)
        indices = (get_column(table, name) for name in ("flight", "step"))
        history_features, is_complete = replay.compute_features(features, get_column(table, "executed"), *indices)
        fields = pa.table({**features, **history_features}).to_struct_array()
        table_with_history = table.set_column(table.column_names.index("fields"), "fields", fields)
        yield table_with_history if is_complete.all() else table_with_history.filter(is_complete)
