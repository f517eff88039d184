import json

import pyarrow.parquet as pq
import pytest
from rollout_utils import GYM, build_episode_set, run_policy

from lunar_pilot import pipeline

ONE_EPISODE = {"seeds": "1", "faults": "1", "context": 0}


@pytest.mark.parametrize(("teacher", "collect"), [("mpc", "shielded"), ("qp", "mixed")])
def test_every_stage_works_with_either_teacher(tmp_path, teacher, collect):
    training_options = {"steps": 5, "batch": 16, "backend": "torch"}
    dataset = pipeline.generate(task="gym", teacher=teacher, flights=2, out=tmp_path / "data")
    student = pipeline.finetune(dataset, out=tmp_path / "student", **training_options)
    dagger_options = {"rounds": 1, "flights": 1, "validation_flights": 1, "collect": collect, **training_options}
    student = pipeline.dagger(student, data=dataset, out=tmp_path / "dagger", **dagger_options)
    report = pipeline.shield_eval(student, shield="disagree", out=tmp_path / "evaluation", **ONE_EPISODE)
    assert (report["task"], report["teacher"]) == ("gym", teacher)
    assert (report["total"]["landed"], report["total"]["rested"]) == (1, 1)
    (episode,) = pq.read_table(tmp_path / "evaluation/flights.parquet").to_pylist()
    assert episode["pad"] is None
    assert episode["return"] == report["rows"][0]["mean_return"]
    assert json.loads(episode["scenario"])["seed"] == 1


def test_the_bundled_student_lands_without_a_shield(tmp_path):
    report = pipeline.shield_eval(
        "nano", task="gym", shield="off", seeds="0-9", context=0, backend="torch", out=tmp_path / "out"
    )
    assert report["total"]["landed"] >= 19


def test_recover_lands_most_episodes_of_a_policy_that_lands_none():
    episode_set = build_episode_set("0-11", GYM)
    assert not any(run_policy("random", episode_set, task=GYM)[0]["landed"])
    assert sum(run_policy("random", episode_set, "recover", task=GYM)[0]["landed"]) >= 11


def test_a_qp_report_has_the_solvers_diagnostics(tmp_path):
    report = pipeline.shield_eval("qp", task="gym", shield="off", out=tmp_path / "out", **ONE_EPISODE)
    assert set(report["diagnostics"]) >= {"iterations", "slack", "allocation_error", "failed", "primal_residual"}
    assert "allocation error" in (tmp_path / "out/report.html").read_text()
