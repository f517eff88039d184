from pathlib import Path

import pyarrow.parquet as pq

from lunar_pilot.data.records import TIMING_COLUMNS


def read_outputs(directory):
    """Return every path under `directory`, with its content if that is independent of timing, or else None."""
    outputs = {}
    for path in Path(directory).rglob("*"):
        content = None
        if path.suffix == ".parquet":
            table = pq.read_table(path)
            content = table.drop_columns(set(TIMING_COLUMNS) & set(table.column_names)).to_pydict()
        elif path.suffix in (".safetensors", ".jsonl"):
            content = path.read_bytes()
        outputs[path.relative_to(directory)] = content
    return outputs
