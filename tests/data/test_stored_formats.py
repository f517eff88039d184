"""Samples written by each format version. They are never rewritten: every later version must open them."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest
from rollout_utils import GYM, build_episode_set, run_policy

from lunar_pilot import pipeline
from lunar_pilot.baselines.checkpoint import ALGORITHMS
from lunar_pilot.data.files import read_json
from lunar_pilot.runtime.registry import create_rl_policy, find_checkpoint

SAMPLES = Path(__file__).parents[1] / "fixtures/format-1"
VERSION_2_SAMPLES = SAMPLES.with_name("format-2")


def test_a_version_1_checkpoint_gives_the_same_actions_and_trains_further(tmp_path):
    student = SAMPLES / "checkpoint"
    pipeline.shield_eval(
        student, shield="off", seeds="0", pad=1, faults="1", context=0, backend="torch", out=tmp_path / "flown"
    )
    expected, actual = (
        pq.read_table(directory / "decisions.parquet").slice(0, 20)
        for directory in (SAMPLES / "records", tmp_path / "flown")
    )
    assert set(expected.column_names) <= set(actual.column_names)
    assert (expected["prompt"], expected["executed"]) == (actual["prompt"], actual["executed"])

    options = {"rounds": 1, "flights": 1, "validation_flights": 1, "steps": 2, "backend": "torch"}
    out = pipeline.dagger(student, data=SAMPLES / "dataset", out=tmp_path / "rounds", **options)
    assert (out / "round-01/checkpoint/model.safetensors").exists()


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_a_version_1_policy_gives_the_same_outputs(kind):
    policy = create_rl_policy(GYM, find_checkpoint(GYM, SAMPLES / "policies" / kind))
    actual = run_policy(policy, build_episode_set("0", GYM), task=GYM)[1]["diagnostics"][3]
    expected = read_json(SAMPLES / "policies/fourth-step.json")[kind]
    assert actual == {name: pytest.approx(value, rel=1e-3, abs=1e-4) for name, value in expected.items()}


def test_a_version_1_log_exports_and_a_run_replays(tmp_path):
    assert pipeline.export(SAMPLES / "logged", out=tmp_path / "rows") == {"train.jsonl": 30, "validation.jsonl": 30}
    assert '"outcome":"crashed"' in pipeline.replay(SAMPLES / "run", out=tmp_path / "replay.html").read_text()


def test_a_version_2_mlp_with_history_gives_the_same_actions_and_its_dataset_trains(tmp_path):
    options = {"shield": "off", "seeds": "0", "pad": 1, "faults": "1", "labels": False}
    pipeline.shield_eval(VERSION_2_SAMPLES / "checkpoint", out=tmp_path / "run", **options)
    expected, actual = (
        pq.read_table(directory / "run/decisions.parquet").slice(0, 20) for directory in (VERSION_2_SAMPLES, tmp_path)
    )
    assert (expected["fields"], expected["executed"]) == (actual["fields"], actual["executed"])
    assert pipeline.replay(VERSION_2_SAMPLES / "run", out=tmp_path / "replay.html").exists()
    student = pipeline.finetune(VERSION_2_SAMPLES / "dataset", base="mlp", steps=2, out=tmp_path / "student")
    assert read_json(student / "pilot.json")["template"]["history"]
