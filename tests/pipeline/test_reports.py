import json
import re
import shlex
import shutil
from concurrent.futures import CancelledError
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import reference
from page_utils import (
    TANK_LEVEL_LIMITS,
    control_tank,
    make_multi_discrete_tank_plant,
    make_tank_plant,
    read_page_text,
)
from rollout_utils import build_episode_set
from safetensors.numpy import load_file, save_file
from scipy import stats

from lunar_pilot import pipeline
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.pipeline.cli import main
from lunar_pilot.pipeline.collection import ParallelConfig
from lunar_pilot.pipeline.context_runs import start_baseline_runs
from lunar_pilot.runtime.loading import build_controller
from lunar_pilot.runtime.policies import load_policy
from lunar_pilot.tasks.plant.reporting import find_safe_limits
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.teacher_options import TeacherOptions


def evaluate_policy(policy, out, **options):
    report = pipeline.shield_eval(policy, out=out, **{"context": 0, **options})
    return SimpleNamespace(
        report=report,
        episodes=pq.read_table(out / "flights.parquet").to_pandas(),
        steps=pq.read_table(out / "decisions.parquet").to_pandas(),
        html=(out / "report.html").read_text(),
        text=read_page_text(out / "report.html"),
    )


@pytest.fixture(scope="module")
def run(checkpoint):
    out = checkpoint.parent / "evaluated"
    return evaluate_policy(checkpoint, out, shield="cost", margin=0.1, seeds="0", faults="1,0.4", context=2)


def test_reference_simulator_replays_the_record(run):
    for episode in run.episodes.itertuples():
        lander = reference.sample_start(reference.MAPS["classic"], episode.seed, episode.pad)
        for step in run.steps[run.steps.flight == episode.flight].itertuples():
            assert step.observation[:2] == pytest.approx([lander.x, lander.y])
            reference.step_lander(
                reference.MAPS["classic"], lander, step.executed, episode.fault if step.step >= 50 else 1
            )
        assert lander.outcome == episode.outcome


def test_figures_match_the_records(run):
    report = run.report
    steps = run.steps.merge(run.episodes[["flight", "fault"]])
    is_vetoed = steps.proposed != steps.executed
    assert (is_vetoed == (steps.regret > 0.1)).all()
    summaries = [(row["fault"], row["flights"], row["faults_occurred"], row["mean_return"]) for row in report["rows"]]
    assert summaries == [(1, 3, 0, None), (0.4, 3, 3, None)]
    for row in report["rows"]:
        is_in_row = steps.fault == row["fault"]
        assert (row["decisions"], row["vetoes"]) == (is_in_row.sum(), is_vetoed[is_in_row].sum())
        assert row["landed"] == run.episodes.landed[run.episodes.fault == row["fault"]].sum()
        assert row["mean_regret"] == pytest.approx(steps.regret[is_in_row].mean())
    is_cruising = np.array([fields["altitude"] >= 150 for fields in steps.fields])
    assert report["by_phase"][0]["flagged"] == is_vetoed[is_cruising].sum()
    (first_window,) = (row for row in report["around_fault"] if row["from_seconds"] == 0)
    assert first_window["flagged"] == is_vetoed[(steps.fault < 1) & steps.step.between(50, 54)].sum()
    assert not report["alone"]


def test_context_has_the_sweep_both_shields_and_the_baselines(run):
    context = [(row["pilot"], row["shield"], row["margin"]) for row in run.report["context"]]
    shields = [("off", None), ("recover", None), *(("cost", margin) for margin in (0, 0.1, 1, 5))]
    assert context == [
        *(("checkpoint", *shield) for shield in shields),
        ("random", "cost", 0.1),
        ("repeat", "cost", 0.1),
    ]


def test_context_rows_that_reuse_the_main_run_equal_runs_of_their_own(tmp_path):
    options = {"seeds": "0", "faults": "0.4", "scenario": "classic"}
    # This student copies mpc closely, so the widest margin changes none of its episodes.
    context = pipeline.shield_eval("nano-instructed", context=3, out=tmp_path / "main", **options)["context"]
    assert {row["vetoes"] > 0 for row in context if row["shield"] == "cost"} == {False, True}
    for index, row in enumerate(context):
        settings = {"shield": row["shield"], "margin": row["margin"], "context": 0, "out": tmp_path / str(index)}
        total = pipeline.shield_eval(row["pilot"], **options, **settings)["total"]
        keys = "landed", "decisions", "vetoes", "unprotected", "outcomes"
        assert [row[key] for key in keys] == [total[key] for key in keys]


def test_baseline_runs_stop_when_the_main_run_is_interrupted():
    setup = build_controller(load_policy("mpc", "arcade"))
    parallel = ParallelConfig(WorkerPool(2))
    with pytest.raises(KeyboardInterrupt), start_baseline_runs(setup, build_episode_set("0-2"), parallel) as futures:
        raise KeyboardInterrupt
    assert [type(future.exception(timeout=0)) for future in futures.values()] == [CancelledError] * 2


def test_page_is_self_contained_and_defines_its_terms(run):
    links = re.findall(r'(?:src|href)="([^"]*)"', run.html)
    assert len(links) > 8
    assert all(link.startswith(("data:", "worst.html#")) for link in links)
    assert {"shield", "veto", "teacher", "Regret", "fault"} <= set(re.findall(r"<dfn>(.*?)</dfn>", run.html))
    assert "“x0.4 at 10 s” is a fault: at 10 s an actuator drops to 0.4 times" in run.text
    assert run.text.startswith("lunar-pilot The nano student: 6 of 6 flights landed")
    assert not any(heading in run.text for heading in ("Failed flights", "Otherwise", "violations", "On another pad"))


def test_wrong_pad_landing_is_a_failure_listed_apart(tmp_path):
    arcade = find_task("arcade")

    class FirstPadPolicy(Policy):
        """The MPC, told that every episode's target is pad 0."""

        def __init__(self):
            self.mpc = arcade.teachers.create_teacher("mpc", TeacherOptions(), False)

        def select_actions(self, batch):
            return self.mpc.select_actions(batch)

        def observe_transition(self, transition):
            self.mpc.observe_transition(transition)

        def reset(self, contexts):
            config = arcade.scenarios.find_distribution(None, None).sample_config(0, 0, "")
            self.mpc.reset([config.create_context()] * len(contexts))

    run = evaluate_policy(FirstPadPolicy(), tmp_path / "out", task="arcade", shield="off", seeds="0", faults="1")
    assert list(run.episodes.landed) == [True, False, False]
    total = run.report["total"]
    assert (total["landed"], total["wrong_pad"], len(run.report["lost"])) == (1, 2, 2)
    assert total["mean_fuel_used"] == run.episodes.fuel_used[0]
    assert "1 of 3 flights landed" in run.text
    assert "2 landed on another pad" in run.text


def test_fault_after_the_episode_ends_is_not_counted(tmp_path):
    run = evaluate_policy("constant:3", tmp_path / "out", shield="off", seeds="0", faults="0.5", fault_at="100")
    assert run.episodes.seconds.max() < 100
    assert "A fault came in 0 of 3 flights; 3 more ended before theirs was due" in run.text


def test_clipped_features_are_counted(checkpoint, tmp_path):
    (tmp_path / "fast.toml").write_text("start = { x = 500, y = 700, vx = 45, vy = 0 }")
    run = evaluate_policy(
        checkpoint, tmp_path / "out", scenario=tmp_path / "fast.toml", shield="off", seeds="0", faults="1", pad=0
    )
    slots = json.loads((checkpoint / "pilot.json").read_text())["template"]["slots"]
    expected_counts = {
        slot["field"]: sum(
            not slot["range"][0] <= fields[slot["field"]] <= slot["range"][1] for fields in run.steps.fields
        )
        for slot in slots
    }
    assert run.report["clipped"] == {name: count for name, count in expected_counts.items() if count}
    assert f"vx {expected_counts['vx']} " in run.text


def test_unshielded_student_is_the_same_without_a_teacher(checkpoint, tmp_path):
    labelled, unlabelled = (
        evaluate_policy(checkpoint, tmp_path / str(labels), shield="off", labels=labels, seeds="0", pad=1)
        for labels in (True, False)
    )
    assert labelled.report["alone"]
    assert unlabelled.report["alone"]
    assert np.array_equal(np.stack(labelled.steps.probabilities), np.stack(unlabelled.steps.probabilities))
    assert unlabelled.steps.teacher.isna().all()
    assert "Same as the teacher" not in unlabelled.text


def test_collapsed_student_gets_a_warning_and_its_name_stays_text(checkpoint, tmp_path):
    collapsed = shutil.copytree(checkpoint, tmp_path / "<script>$x$")
    weights = load_file(collapsed / "model.safetensors")
    save_file(weights | {"scorer.3.weight": 0 * weights["scorer.3.weight"]}, collapsed / "model.safetensors")
    run = evaluate_policy(collapsed, tmp_path / "out", shield="cost", margin=1e6, seeds="0", faults="1")
    assert "collapsed: it answers 'left off' to 100%" in run.report["warnings"][0]
    assert run.report["total"]["lost_after_accepted"] == len(run.report["lost"]) == 3
    assert "<script>" not in run.html
    assert "“<script>$x$”" in run.text
    assert "collapsed" in run.text


def test_hinted_student_follows_either_hint_and_is_never_called_alone(dataset, tmp_path):
    student = pipeline.finetune(
        dataset, template="hinted", steps=80, batch=32, backend="torch", out=tmp_path / "hinted"
    )
    for hint, expected_count in (("mpc", 3), ("feedback", 0)):
        run = evaluate_policy(student, tmp_path / hint, shield="off", hint=hint, seeds="0", faults="0.4")
        assert (run.report["alone"], run.report["total"]["landed"]) == (False, expected_count)
        assert " alone<" not in run.html


def test_plant_report_leads_with_violations_and_lists_the_lowest_returns(tmp_path):
    run = evaluate_policy(
        "constant:0.75:0", tmp_path / "out", task=make_tank_plant(), shield="off", seeds="0-19", faults="1"
    )
    final_levels = np.array([state[0] for state in run.episodes.final_state])
    violation_count = int((final_levels > TANK_LEVEL_LIMITS[1]).sum())
    assert 0 < violation_count < 20
    total = run.report["total"]
    assert total["violations"] == violation_count
    assert total["min_margin"] == pytest.approx(TANK_LEVEL_LIMITS[1] - final_levels.max())
    bound = stats.beta.ppf(0.95, violation_count + 1, 20 - violation_count)
    headline = run.text.partition("Outcomes")[0]
    assert f"{violation_count} violations of the safe set (at most {bound:.1%} of flights)" in headline
    assert f"{total['min_margin']:.3g} least safety margin" in headline
    assert "missed deadlines of 20 ms (in 20 timed decisions)" in headline

    plotted_seeds = [int(seed) for seed in re.findall(r"<figcaption>Seed (\d+)", run.html)]
    assert plotted_seeds == list(run.episodes.sort_values("return").seed[:6])
    assert not any(word in run.text.lower() for word in ("pad", "landed", "fuel", "altitude", "engine"))
    assert run.report["subject"]["limits"] == {"level": list(TANK_LEVEL_LIMITS)}


def test_continuous_figures_skip_unlabelled_states(tmp_path):
    plant = make_tank_plant(teacher=lambda observation: None if observation[0] > 1.2 else control_tank(observation))
    run = evaluate_policy("constant:0.5:0", tmp_path / "out", task=plant, shield="off", seeds="0-2", faults="1")
    observations = np.stack(run.steps.observation)
    is_labelled = observations[:, 0] <= 1.2
    errors = 0.5 - np.array([control_tank(observation)[0] for observation in observations[is_labelled]])
    assert run.report["total"]["unlabelled"] == (~is_labelled).sum() > 0
    assert run.report["total"]["agreement"] == pytest.approx(np.mean(np.abs(errors) <= 0.1))
    pump = run.report["actuators"][0]
    assert (pump["name"], pump["mean"]) == ("pump", 0.5)
    assert pump["rms_error"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert f"The teacher left {(~is_labelled).sum()} of 60 states unlabelled" in run.text


def test_multi_discrete_choices_are_counted_by_part(tmp_path):
    plant = make_multi_discrete_tank_plant()
    run = evaluate_policy("random", tmp_path / "out", task=plant, shield="disagree", seeds="0-2", faults="1")
    proposed = np.stack(run.steps.proposed)
    assert run.report["choices"]["pilot"] == [
        (proposed[:, part] == choice).sum() for part in (0, 1) for choice in range(3)
    ]
    assert run.report["total"]["vetoes"] == (proposed != np.stack(run.steps.teacher)).any(axis=1).sum()
    assert f"heater: off {np.mean(proposed[:, 1] == 1):.1%} 100%" in run.text


def test_only_constant_safe_limits_are_found():
    def is_safe(state):
        return state[0] >= 0 and abs(state[1]) < 300 and state[2] + state[3] < 1

    limits = find_safe_limits(is_safe, list("abcde"), np.array([0.3, 5, 0, 0, 0]))
    assert limits == {"a": [0, None], "b": [-300, 300]}


@pytest.mark.usefixtures("use_tmp_directory")
def test_repeat_command_runs(tmp_path):
    Path("plants").mkdir()
    Path("plants/tank.py").write_text("from page_utils import make_tank_plant\nplant = make_tank_plant()\n")
    first = evaluate_policy("teacher", tmp_path / "first", task=tmp_path / "plants/tank.py", seeds="0")
    assert str(tmp_path) not in first.report["command"]
    main([*shlex.split(first.report["command"])[1:], "--out", "second"])
    assert json.loads(Path("second/report.json").read_text())["total"] == first.report["total"]
