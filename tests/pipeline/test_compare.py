import numpy as np
import pyarrow.parquet as pq
import pytest
from page_utils import control_tank, make_tank_plant, read_page_text
from scipy import stats

from lunar_pilot import pipeline
from lunar_pilot.runtime import policies


def read_episode_tables(directory):
    return [pq.read_table(path).to_pandas() for path in sorted(directory.glob("flights/*/flights.parquet"))]


def test_policies_get_the_same_episodes_and_their_own_figures(tmp_path):
    out = tmp_path / "out"
    report = pipeline.compare(["qp", "gtrxl", "constant:0"], shield="off", seeds="0-2", faults="0.7", sweep=0, out=out)
    qp, gtrxl, falling = tables = read_episode_tables(out)
    rows = report["rows"]
    assert report["task"] == "gym"
    assert list(qp.scenario) == list(gtrxl.scenario) == list(falling.scenario)
    assert [row["sees"] for row in rows] == [None, "rewards", None]
    assert [row["return"]["worst_5_percent"] for row in rows] == [table["return"].min() for table in tables]
    assert [row["allocation_error"] is None for row in rows] == [False, True, True]
    assert rows[0]["mean_fuel_used"] == pytest.approx(qp.fuel_used[qp.landed].mean())
    assert rows[2]["mean_fuel_used"] is None  # it never lands
    assert rows[1]["training"]["steps"] > 0
    assert rows[0]["deadline"]["timed"] == qp.decisions.sum()
    pair = report["differences"][1]
    assert (pair["first"], pair["second"], pair["pass_rate"]["mean"]) == ("qp", "constant:0", qp.landed.mean())
    expected_interval = stats.ttest_rel(qp["return"], falling["return"]).confidence_interval()
    assert pair["return"]["interval"] == pytest.approx(expected_interval)
    assert "gtrxl sees more than the observation" in read_page_text(out / "report.html")


def test_sweeps_and_shields_separate_policies(tmp_path):
    report = pipeline.compare("feedback,mpc", seeds="0", faults="0.4", sweep=3, out=tmp_path / "out")
    results = [(row["shield"], row["landed"]) for row in report["rows"]]
    assert results == [("off", 0), ("off", 3), ("recover", 3), ("recover", 3)]
    assert report["rows"][2]["veto_rate"] > 0 == report["rows"][3]["veto_rate"]
    curves = [{point["value"]: point["landed"] for point in points} for points in report["curves"].values()]
    assert [(curve[1], curve[0.4], curve[0.3]) for curve in curves] == [(3, 0, 0), (3, 3, 0)]
    assert report["ranking"] == {
        "off": [{"pilot": "mpc", "rank": 1}, {"pilot": "feedback", "rank": 2}],
        "recover": [{"pilot": "feedback", "rank": 1}, {"pilot": "mpc", "rank": 1}],
    }
    text = read_page_text(tmp_path / "out/report.html")
    assert text.startswith("lunar-pilot mpc ranks first")
    assert "against 0 for feedback: a lead of 100 percentage points" in text
    assert "feedback − mpc -100.0 points" in text  # noqa: RUF001
    assert not any(heading in text for heading in ("QP slack", "Training", "Mean return", "Violations", "assumptions"))


def test_each_checkpoint_is_loaded_once_and_assumptions_are_checked(tmp_path, monkeypatch):
    loaded_checkpoints = []
    original_init = policies.Student.__init__

    def record_load(student, checkpoint, *arguments):
        loaded_checkpoints.append(checkpoint)
        original_init(student, checkpoint, *arguments)

    monkeypatch.setattr(policies.Student, "__init__", record_load)
    out = tmp_path / "out"
    report = pipeline.compare("nano,constant:0", task="gym", seeds="0", faults="1,0.5", sweep=0, workers=1, out=out)
    assert len(loaded_checkpoints) == 1
    assert report["assumptions"]["flights_outside"] == 1
    assert "1 of 2 flights are outside the shield's assumptions" in read_page_text(out / "report.html")


def test_policy_objects_are_ranked_with_their_violations(tmp_path):
    def control_slowly(observation):
        return 0.6 * control_tank(observation)

    def overflow_tank(_):
        return np.array([1.0, 0.0])

    out = tmp_path / "out"
    candidates = {"slow": control_slowly, "reference": "teacher", "flood": overflow_tank}
    report = pipeline.compare(
        candidates, task=make_tank_plant(), shield="off", seeds="0-9", faults="1", sweep=0, out=out
    )
    slow, reference, flood = read_episode_tables(out)
    assert [entry["pilot"] for entry in report["ranking"]["off"]] == ["reference", "slow", "flood"]
    assert report["headline"] == "reference ranks first"
    assert f"leads by {(reference['return'] - slow['return']).mean():.3g} in mean return" in report["verdict"]
    assert [row["violations"] for row in report["rows"]] == [0, 0, 10]
    assert report["rows"][2]["min_margin"] == pytest.approx(2 - max(state[0] for state in flood.final_state))
    text = read_page_text(out / "report.html")
    assert "Violations Least margin Median decision Missed deadlines" in text
    assert not any(word in text.lower() for word in ("fuel", "landed", "pad", "terrain"))


def test_identical_policies_tie(tmp_path):
    plant = make_tank_plant()
    report = pipeline.compare(
        [control_tank, "teacher"], task=plant, shield="off", seeds="0", sweep=0, out=tmp_path / "out"
    )
    assert report["headline"] == "control_tank and teacher tie"
