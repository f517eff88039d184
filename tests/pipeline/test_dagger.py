import json
import subprocess
import sys
import time
from types import SimpleNamespace

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest

from lunar_pilot import pipeline
from lunar_pilot.pipeline.stages.dagger import DaggerTrainer
from lunar_pilot.pipeline.validation_scores import EpisodeScore, RoundScore, matches_teacher

SMALL_OPTIONS = {
    "rounds": 2,
    "flights": 4,
    "validation_flights": 3,
    "steps": 20,
    "batch": 32,
    "backend": "torch",
    "device": "cpu",
}


def read_json(path):
    return json.loads(path.read_text())


def test_a_killed_run_resumes_to_the_same_result(dataset, checkpoint, tmp_path):
    uninterrupted = pipeline.dagger(checkpoint, data=dataset, out=tmp_path / "whole", **SMALL_OPTIONS)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_OPTIONS.items()]
    command = [sys.executable, "-m", "lunar_pilot.pipeline", "dagger", checkpoint, "--data", dataset, *flags]
    first_round = tmp_path / "killed.partial/round-01/checkpoint"
    with subprocess.Popen([*command, "--out", tmp_path / "killed"]) as process:
        while not first_round.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed").exists()
    modification_time = (first_round / "model.safetensors").stat().st_mtime_ns

    resumed = pipeline.dagger(checkpoint, data=dataset, out=tmp_path / "killed", **SMALL_OPTIONS)
    assert (resumed / "round-01/checkpoint/model.safetensors").stat().st_mtime_ns == modification_time
    for file in ("round-02/checkpoint/model.safetensors", "checkpoint/model.safetensors", "checkpoint/training.json"):
        assert (resumed / file).read_bytes() == (uninterrupted / file).read_bytes()
    training_log = read_json(resumed / "checkpoint/training.json")
    scores = [(result["landed"], -result["veto_rate"]) for result in training_log["rounds"]]
    assert scores[training_log["chosen"]] == max(scores)
    assert (
        read_json(resumed / "checkpoint/rl_agent_config.json")["temperature"][0]
        == training_log["rounds"][training_log["chosen"]]["temperature"]
    )


@pytest.mark.parametrize(
    ("collection_options", "regret_bounds"),
    [({"margins": "0,0.5"}, [0, 0.5]), ({"collect": "mixed", "mix": 1}, [0, 0]), ({"collect": "alone"}, None)],
)
def test_each_collection_mode_bounds_the_regret(dataset, checkpoint, tmp_path, collection_options, regret_bounds):
    out = pipeline.dagger(
        checkpoint, data=dataset, out=tmp_path / "out", **SMALL_OPTIONS | {"steps": 1} | collection_options
    )
    max_regrets = []
    for round_index in (1, 2):
        rows = pq.read_table(out / f"round-0{round_index}/dataset/data").to_pydict()
        costs = np.array(rows["costs"])
        max_regrets.append((costs[np.arange(len(costs)), rows["executed"]] - costs.min(axis=1)).max())
    assert max_regrets == pytest.approx(regret_bounds, abs=0.05) if regret_bounds else min(max_regrets) > 1


def test_reproduce_evaluates_each_kind_of_row(tmp_path, monkeypatch):
    from lunar_pilot.pipeline.stages import reproduce

    rows = [entry for entry in reproduce.TABLE if entry.policy_name in ("mpc-fixed", "run-2-dagger")]
    monkeypatch.setattr("lunar_pilot.pipeline.stages.reproduce.TABLE", rows)
    fixed, student = pipeline.reproduce(seeds="0", effort=0.005, out=tmp_path / "out")["rows"]
    assert (fixed["landed_by_fault"], student["landed_by_fault"]) == ([3, 3, 0], [3, 3, 3])
    assert read_json(tmp_path / "out/flights/02/report.json")["teacher"] == "mpc-switching"


def test_screening_collects_the_students_worst_episodes_and_max_rounds_stops_at_the_teacher(tmp_path):
    plant = pipeline.Plant(
        lambda: gymnasium.make("Pendulum-v1", max_episode_steps=10),
        teacher=lambda observation: np.clip(-observation[2:], -2, 2),
        success=lambda observation, episode_return: True,
        name="damper",
    )
    dataset = pipeline.generate(task=plant, flights=20, workers=1, out=tmp_path / "dataset")
    student = pipeline.finetune(dataset, base="mlp", steps=100, out=tmp_path / "student")
    options = {"task": plant, "workers": 1}
    out = pipeline.dagger(
        student, data=dataset, rounds=1, max_rounds=3, flights=4, screen=12, steps=20, out=tmp_path / "out", **options
    )
    seeds = pq.read_table(out / "round-01/dataset/flights.parquet")["seed"].to_pylist()
    screened_seeds = range(seeds[0] + 4, seeds[0] + 16)
    pipeline.shield_eval(student, shield="off", seeds=screened_seeds, out=tmp_path / "screened", **options)
    worst_first = pq.read_table(tmp_path / "screened/flights.parquet").sort_by("return")["seed"].to_pylist()
    assert seeds == [seeds[0], seeds[0] + 1, *worst_first[:2]]
    training_log = read_json(out / "checkpoint/training.json")
    assert len(training_log["rounds"]) == 2
    assert "matches the teacher" in training_log["stop_reason"]


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([-200], None),
        ([-200, -100.9], "matches the teacher"),
        ([-200, -101.1], None),
        ([-150, -160, -151], "stopped improving"),
        ([-150, -160, -140], None),
        ([-150, -140, -130, -120], "limit of 3 rounds"),
    ],
)
def test_the_reason_to_stop(returns, expected):
    task = SimpleNamespace(defaults=SimpleNamespace(return_tolerance=0.01))
    trainer = DaggerTrainer(SimpleNamespace(rounds=1, max_rounds=3), task, *[None] * 5)
    scores = [
        RoundScore(round=index, flights=9, landed=9, mean_return=value, temperature=1)
        for index, value in enumerate(returns)
    ]
    reason = trainer.get_stop_reason(scores, EpisodeScore(flights=9, landed=9, mean_return=-100))
    assert expected in reason if expected else reason is None


@pytest.mark.parametrize(
    ("episode_count", "margin", "veto_rate", "expected"),
    [(9, 0.1, 0.6, False), (9, 0.1, 0.13, True), (30, 0.1, 0.6, True), (9, 0.0, 0.6, True)],
)
def test_few_successes_with_high_regret_do_not_match_the_teacher(episode_count, margin, veto_rate, expected):
    counts = {"flights": episode_count, "landed": episode_count}
    score = RoundScore(**counts, round=0, margin=margin, veto_rate=veto_rate, temperature=1)
    assert matches_teacher(score, EpisodeScore(**counts), None) == expected
