"""Merging a dataset's shards for upload. `generate` writes two per batch, and the Hub advises 100 files a commit."""

import math
from itertools import batched
from pathlib import Path

from lunar_pilot.data.dataset import MANIFEST_FILE, Dataset, Shard
from lunar_pilot.data.files import compute_sha256, write_json
from lunar_pilot.data.records import read_tables, write_tables

# With two splits, a commit that adds this many and deletes as many from an earlier upload stays under 100 files.
MAX_SHARDS_PER_SPLIT = 24


def limit_shard_count(dataset: Dataset, output_directory: Path) -> Dataset:
    """Return `dataset`, or a copy of its rows in the same order if it has over MAX_SHARDS_PER_SPLIT shards in a split.

    Args:
        dataset: The source, which is not modified.
        output_directory: Where the copy's shards and manifest are written.
    """
    if all(len(shards) <= MAX_SHARDS_PER_SPLIT for shards in dataset.manifest.splits.values()):
        return dataset
    merged_splits: dict[str, dict[str, Shard]] = {}
    for split, shards in dataset.manifest.splits.items():
        merged_splits[split] = {}
        for names in batched(shards, math.ceil(len(shards) / MAX_SHARDS_PER_SPLIT), strict=False):
            path = output_directory / "data" / names[0]
            write_tables(path, read_tables(dataset.directory / "data" / name for name in names))
            row_count = sum(shards[name].rows for name in names)
            merged_splits[split][path.name] = Shard(rows=row_count, sha256=compute_sha256(path))
    manifest = dataset.manifest.model_copy(update={"splits": merged_splits})
    write_json(output_directory / MANIFEST_FILE, manifest.model_dump(mode="json"))
    return Dataset(output_directory, manifest)
