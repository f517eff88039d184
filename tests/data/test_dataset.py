import json
import shutil

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.data.dataset import open_dataset


def test_datasets_opens_it_and_no_episode_is_in_both_splits(dataset, tmp_path):
    splits = datasets.load_dataset(str(dataset), cache_dir=str(tmp_path))
    manifest = open_dataset(dataset).manifest
    assert {name: len(split) for name, split in splits.items()} == {name: manifest.count_rows(name) for name in splits}
    train, validation = (set(splits[name]["flight"]) for name in ("train", "validation"))
    assert train and validation and not train & validation
    assert train | validation == set(range(12))


def test_rows_hold_soft_labels_and_random_actions(dataset):
    rows = pq.read_table(next(dataset.glob("data/train-*"))).to_pydict()
    targets = np.array([item["command"] for item in rows["labels"]])
    assert targets.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert (np.argmin(rows["costs"], axis=1) == rows["teacher"]).all()
    assert (targets[np.arange(len(targets)), rows["teacher"]] == targets.max(axis=1)).all()
    assert 0.3 < targets.max(axis=1).mean() < 0.95
    assert np.not_equal(rows["teacher"], rows["executed"]).mean() == pytest.approx(0.3 * 8 / 9, abs=0.03)
    assert min(pq.read_table(dataset / "flights.parquet")["seed"].to_pylist()) >= 1_000_000


def test_the_card_names_no_local_path_and_keeps_text_as_text(tmp_path):
    (scenario := tmp_path / "<b>odd.toml").write_text("noise = 1")
    directory = pipeline.generate(flights=1, scenario=scenario, out=tmp_path / "data")
    card = (directory / "README.md").read_text()
    assert "&lt;b&gt;odd" in card and "<b>" not in card
    assert str(tmp_path) not in card + (directory / "manifest.json").read_text()


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "error_message"),
    [
        (lambda shard, manifest: shard.write_bytes(shard.read_bytes()[:-9]), "cut off or changed"),
        (lambda shard, manifest: shard.unlink(), "missing from the dataset"),
        (lambda shard, manifest: manifest.unlink(), "not a lunar-pilot dataset"),
        (lambda shard, manifest: manifest.write_text('{"a'), "cut off"),
        (lambda shard, manifest: manifest.write_text("[]"), "written by something else"),
        (lambda shard, manifest: update_json(manifest, format_version=3, novelty=1), "format version 3"),
    ],
)
def test_a_damaged_dataset_is_refused(dataset, tmp_path, damage, error_message):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    damage(next(copy.glob("data/*")), copy / "manifest.json")
    with pytest.raises(InputError, match=error_message):
        open_dataset(copy)
