"""A dataset: labelled states in Parquet shards, split by episode, with a manifest and a card."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lunar_pilot.core.actions import ActionCodec, DiscreteCodec, is_valid
from lunar_pilot.core.answers import LABEL_TEMPERATURE_SCALE
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import HINT
from lunar_pilot.core.validation import Record
from lunar_pilot.data.cards import describe_features, get_default_license, render_card
from lunar_pilot.data.files import VersionedRecord, compute_sha256, read_versioned_record, write_bytes, write_json
from lunar_pilot.data.history import REPLAY_COLUMNS, add_history_features
from lunar_pilot.data.hub import resolve_directory
from lunar_pilot.data.provenance import TeacherProvenance
from lunar_pilot.data.records import get_column, get_optional_column, get_struct_columns, read_tables, to_list_array
from lunar_pilot.prompts.matching import match_questions
from lunar_pilot.prompts.render import render_prompts
from lunar_pilot.prompts.template import Template

MANIFEST_FILE = "manifest.json"
SPLITS = ("train", "validation")
VALIDATION_INTERVAL = 10  # one episode in this many is held out


class Shard(Record, frozen=True):
    rows: int
    sha256: str


class Manifest(VersionedRecord, frozen=True):
    format: str = "lunar-pilot dataset"
    format_version: int = 2
    task: str
    template: Template
    actions: tuple[str, ...]  # the name of each discrete action, part or actuator
    fields: dict[str, str]  # each feature's meaning and unit
    teacher: TeacherProvenance  # empty for an imported log, which also has no conditions
    conditions: dict[str, dict[str, Any]]  # by label, the distributions that the episodes were drawn from
    command: str
    flights: int
    landed: int | None = None
    seeds: tuple[int, int] | None = None  # the first and the last
    label_counts: tuple[int, ...]  # how often the teacher chose each discrete action, or else each option
    unlabelled: int = 0  # states that were left out because the teacher gave no action
    splits: dict[str, dict[str, Shard]]

    @property
    def codec(self) -> ActionCodec:
        """The task's actions when the dataset was made."""
        codec = self.template.codec
        return DiscreteCodec(self.actions) if codec.is_discrete else codec

    @property
    def row_count(self) -> int:
        return sum(map(self.count_rows, self.splits))

    def count_rows(self, split: str) -> int:
        return sum(shard.rows for shard in self.splits.get(split, {}).values())


@dataclass(frozen=True)
class Dataset:
    directory: Path
    manifest: Manifest

    @property
    def fingerprint(self) -> str:
        return compute_sha256(self.directory / MANIFEST_FILE)

    def iter_tables(
        self, split: str, columns: Sequence[str] | None = ("fields", "teacher", "costs")
    ) -> Iterator[pa.Table]:
        """Yield the `columns` of `split`, one row group at a time."""
        # Read directly: `datasets.load_dataset` returns cached rows after a local directory has changed.
        paths = [self.directory / "data" / name for name in self.manifest.splits.get(split, ())]
        tables = read_tables(paths, columns)
        if self.manifest.format_version == 1 and "labels" in (columns or ["labels"]):
            # Format 1 stored labels by position, which is wrong for a template whose options were in another order.
            sources = read_tables(paths, ["teacher", "costs"])
            return map(self._replace_labels, tables, sources, strict=True)
        return tables

    def iter_examples(self, split: str, template: Template) -> Iterator[pa.Table]:
        """Like `iter_tables`, with the history features of `template`, which are computed if they are not stored."""
        if not template.history:
            return self.iter_tables(split)
        tables = self.iter_tables(split, (*REPLAY_COLUMNS, "teacher", "costs"))
        is_stored = template.history.items() <= self.manifest.template.history.items()
        return tables if is_stored else add_history_features(template, tables)

    def _replace_labels(self, table: pa.Table, source: pa.Table) -> pa.Table:
        labels = _compute_label_column(self.manifest.template, source)
        return table.set_column(table.column_names.index("labels"), "labels", labels)


def is_dataset(name: str | Path) -> bool:
    """Return whether `name` is a dataset's directory, or the Hub id of a dataset that downloads."""
    try:
        return (resolve_directory(str(name), "dataset") / MANIFEST_FILE).exists()
    except InputError:
        return False


def _migrate_manifest(manifest: Manifest) -> Manifest:
    """Put a format 1 template's options in the order of the actions that they name."""
    if manifest.format_version > 1 or not (questions := match_questions(manifest.template.questions, manifest.codec)):
        return manifest
    return manifest.model_copy(update={"template": manifest.template.model_copy(update={"questions": questions})})


def open_dataset(name: str | Path) -> Dataset:
    """Open a directory or a Hub id, and verify every shard against the manifest."""
    directory = resolve_directory(str(name), "dataset")
    manifest = read_versioned_record(directory / MANIFEST_FILE, Manifest)
    for shards in manifest.splits.values():
        for file_name, shard in shards.items():
            path = directory / "data" / file_name
            if Path(file_name).name != file_name or not path.is_file():
                raise InputError(f"{path} is missing from the dataset")
            if compute_sha256(path) != shard.sha256:
                raise InputError(f"{path} is cut off or changed: it doesn't match the dataset's manifest")
    if not manifest.count_rows("train"):
        raise InputError(f"{directory} has no training rows")
    return Dataset(directory, _migrate_manifest(manifest))


def _compute_label_column(template: Template, steps: pa.Table) -> pa.Array:
    codec = template.codec
    action_costs = get_optional_column(steps, "costs")
    targets = codec.encode_targets(get_column(steps, "teacher"), action_costs, LABEL_TEMPERATURE_SCALE)
    if codec.is_continuous:
        targets = [np.hstack(targets) / len(targets)]  # one question, whose probabilities must sum to 1
    arrays = [to_list_array(target.astype(np.float32)) for target in targets]
    return pa.StructArray.from_arrays(arrays, list(template.questions))


def label_shard(directory: Path, template: Template, shard_index: int, steps: pa.Table) -> dict[Path, pa.Table]:
    """Render prompts and labels for one batch of episodes. States with no teacher's action are left out.

    Args:
        directory: The dataset's.
        template: Gives the prompts and questions.
        shard_index: Names the files. Shards sort in its order.
        steps: Has the columns `flight`, `step`, `fields`, `teacher`, `executed` and `costs`.
    Returns:
        Each split's rows, by the path to write them to.
    """
    if template.history:
        (steps,) = add_history_features(template, [steps])
    steps = steps.filter(is_valid(get_column(steps, "teacher")))
    if not len(steps):
        return {}
    features = get_struct_columns(steps)
    if template.codec.is_discrete:
        # With the teacher's action kept as the hint, the same rows can also train a hinted student.
        features = {HINT: get_column(steps, "teacher"), **features}
    rows = pa.table(
        {
            **{name: steps[name] for name in ("flight", "step")},
            "prompt": render_prompts(template, features),
            "labels": _compute_label_column(template, steps),
            **{name: steps[name] for name in ("teacher", "executed", "costs")},
            "fields": pa.table(features).to_struct_array(),
        }
    )
    is_validation = get_column(steps, "flight") % VALIDATION_INTERVAL == 1
    return {
        directory / "data" / f"{split}-{shard_index:07}.parquet": rows.filter(mask)
        for split, mask in zip(SPLITS, (~is_validation, is_validation), strict=True)
        if mask.any()
    }


def _count_labels(paths: Sequence[Path], codec: ActionCodec) -> list[int]:
    if codec.is_discrete:
        codec = DiscreteCodec(codec.names)
    counts = [np.zeros(option_count, dtype=int) for option_count in codec.option_counts]
    for table in read_tables(paths, ["teacher"]):
        for group_counts, indices in zip(counts, codec.get_option_indices(get_column(table, "teacher")), strict=True):
            group_counts += np.bincount(indices, minlength=len(group_counts))
    return list(np.concatenate(counts).tolist())


def finish_dataset(directory: Path, **entries: Any) -> Dataset:
    """Write the manifest and the card for the shards in `directory`.

    Args:
        directory: Has `data/` and `flights.parquet`.
        **entries: The manifest's `task`, `template`, `actions`, `fields`, `teacher`, `conditions` and `command`.
    """
    paths = {split: sorted((directory / "data").glob(f"{split}-*.parquet")) for split in SPLITS}
    if not paths["train"]:
        raise InputError("the teacher gave no action for any training state, so there is nothing to learn from")
    splits = {
        split: {path.name: Shard(rows=pq.read_metadata(path).num_rows, sha256=compute_sha256(path)) for path in files}
        for split, files in paths.items()
        if files
    }
    row_count = sum(shard.rows for shards in splits.values() for shard in shards.values())
    with pq.ParquetFile(directory / "flights.parquet") as file:
        entries["flights"] = file.metadata.num_rows
        if entries["conditions"]:
            episodes = file.read(["seed", "landed", "decisions"])
            seeds = get_column(episodes, "seed")
            entries["seeds"] = seeds.min(), seeds.max()
            entries["landed"] = get_column(episodes, "landed").sum()
            entries["unlabelled"] = get_column(episodes, "decisions").sum() - row_count
    label_counts = _count_labels(paths["train"] + paths["validation"], entries["template"].codec)
    dataset = Dataset(directory, Manifest(label_counts=tuple(label_counts), splits=splits, **entries))
    write_bytes(directory / "README.md", render_dataset_card(dataset).encode())
    write_json(directory / MANIFEST_FILE, dataset.manifest.model_dump(mode="json"))
    return dataset


def render_dataset_card(dataset: Dataset, license_id: str | None = None) -> str:
    """Render the dataset's README.md. `license_id` is the Hub's id; the default depends on the task."""
    manifest = dataset.manifest
    first_table = next(dataset.iter_tables("train", None))
    data_files = [{"split": split, "path": f"data/{split}-*.parquet"} for split in manifest.splits]
    split_sizes = [{"name": split, "num_examples": manifest.count_rows(split)} for split in manifest.splits]
    metadata = {
        "license": license_id or get_default_license(manifest.task),
        "tags": ["lunar-pilot", "imitation-learning", "control"],
        "task_categories": ["multiple-choice"],
        "configs": [{"config_name": "default", "data_files": data_files}],
        "dataset_info": {"features": describe_features(first_table.schema), "splits": split_sizes},
    }
    label_names: Sequence[str] = manifest.actions
    if not manifest.codec.is_discrete:
        label_names = [option for question in manifest.template.questions.values() for option in question.criteria]
    samples = first_table["prompt"][:300].to_pylist()[::100]
    success_count = None
    if manifest.seeds:
        # In an earlier release's manifest, `landed` includes landings on another pad than the target.
        episodes = read_tables([dataset.directory / "flights.parquet"], ["on_target"])
        success_count = sum(int(get_column(table, "on_target").sum()) for table in episodes)
    return render_card(
        "dataset", metadata, manifest=manifest, success_count=success_count, samples=samples, label_names=label_names
    )
