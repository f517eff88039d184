import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from page_utils import make_multi_discrete_tank_plant, read_page_text
from scipy import stats
from slider import create_plant, predict_state

from lunar_pilot import pipeline
from lunar_pilot.core.actions import Actuator
from lunar_pilot.core.episode import EpisodeContext
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.pipeline.rl import networks
from lunar_pilot.pipeline.rl.actor import ActorNetwork, SamplingActor
from lunar_pilot.pipeline.rl.improvement import ActorImprover
from lunar_pilot.pipeline.rl.ppo import compute_lambda_returns
from lunar_pilot.pipeline.rl.scores import PolicyScore, compute_differences, list_kept_rounds
from lunar_pilot.prompts.template import Question, Slot, Template
from lunar_pilot.runtime import load_controller
from lunar_pilot.students import mlp
from lunar_pilot.students.checkpoint import ModelSpec

SMALL_OPTIONS = {"ppo_flights": 16, "validation_flights": 20, "workers": 1}


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def select_weak_force(observation):
    """A teacher that parks the slider slowly, so that a better policy exists."""
    return np.clip([-0.3 * observation[0] - observation[1]], -1, 1)


@pytest.fixture(scope="module")
def slider(tmp_path_factory):
    """A continuous plant, and an `mlp` student of its slow teacher."""
    directory = tmp_path_factory.mktemp("slider")
    plant = create_plant(
        teacher=select_weak_force, actuators={"force": "N"}, step=predict_state, safe=lambda state: 2.5 - abs(state[0])
    )
    dataset = pipeline.generate(task=plant, flights=30, workers=1, out=directory / "data")
    return plant, pipeline.finetune(dataset, base="mlp", steps=100, backend="torch", out=directory / "mlp")


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=4), st.floats(0.5, 1), st.floats(0, 1), st.integers(0, 2**32 - 1)
)
def test_lambda_returns_equal_the_discounted_sum_of_td_errors(lengths, discount, trace_decay, seed):
    rewards, values = np.random.default_rng(seed).normal(size=(2, sum(lengths)))
    expected = []
    for indices in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]):
        errors = rewards[indices] + discount * np.append(values[indices][1:], 0) - values[indices]
        weights = (discount * trace_decay) ** np.arange(len(indices))
        expected += [errors[step:] @ weights[: len(indices) - step] for step in range(len(indices))]
    returns = compute_lambda_returns(rewards, values, np.array(lengths), discount, trace_decay)
    np.testing.assert_allclose(returns - values, expected, atol=1e-9)


@pytest.mark.parametrize("kind", ["discrete", "multi_discrete", "continuous"])
def test_ppo_differentiates_the_distribution_that_the_actor_samples(kind, tmp_path):
    criteria = {"first": tuple("abcde")} if kind == "continuous" else {"first": ("a", "b"), "second": ("c", "d", "e")}
    actuators = (Actuator(name="u", low=-4, high=2, level_count=2), Actuator(name="v", low=1, high=3))
    template = Template(
        name="test",
        slots=(Slot(field="x", text="x {}", range=(-1, 1)),),
        questions={name: Question(instructions=name, criteria=options) for name, options in criteria.items()},
        actuators=actuators if kind == "continuous" else (),
        multi_discrete=kind == "multi_discrete",
    )
    mlp.write_configuration(tmp_path, template, 8, 2)
    weights = mlp.load_weights(ModelSpec("mlp", tmp_path, "none"), template)
    weights["output.weight"] *= 20
    sample_count = 20_000
    noise_scale = 0.01 if kind == "continuous" else 0.6
    actor = SamplingActor(ActorNetwork(template, weights), noise_scale, (0,))
    actor.reset([EpisodeContext(0)])
    batch = ObservationBatch(np.arange(sample_count), np.zeros((sample_count, 1)), {"x": np.full(sample_count, 0.4)})
    actions = actor.select_actions(batch).action
    with torch.no_grad():
        trainable = networks.TrainableActor(weights, template.codec)
        log_probs = trainable.evaluate_samples(torch.tensor(actor.inputs), torch.tensor(actor.samples), noise_scale)[0]

    if kind == "continuous":
        np.testing.assert_allclose(actions.std(axis=0), [6 * noise_scale, 2 * noise_scale], rtol=0.03)
        np.testing.assert_allclose(log_probs, -0.5 * (stats.zscore(actions) ** 2).sum(axis=1), rtol=0.05, atol=0.05)
        return
    expected_actions = actor.samples @ [3, 1] if kind == "discrete" else actor.samples
    np.testing.assert_array_equal(actions, expected_actions)
    _, inverse, counts = np.unique(actions, axis=0, return_inverse=True, return_counts=True)
    np.testing.assert_allclose(log_probs.exp(), counts[inverse] / sample_count, atol=0.015)


def test_a_round_is_kept_only_if_success_has_not_fallen():
    results = [(90, 10.0), (89, 99.0), (90, 9.0), (90, 11.0), (95, 5.0), (94, 50.0)]
    by_return = [PolicyScore(flights=100, landed=count, mean_return=mean, mean_fuel=1) for count, mean in results]
    by_fuel = [
        PolicyScore(flights=100, landed=count, mean_return=None, mean_fuel=100 - mean) for count, mean in results
    ]
    assert list_kept_rounds(by_return) == list_kept_rounds(by_fuel) == [0, 3, 4]


def test_differences_are_paired_by_episode():
    first_returns, noise = np.random.default_rng(0).normal(size=(2, 30))
    second_returns = first_returns - 1 + 0.1 * noise
    columns = {"seed": np.arange(30), "landed": np.ones(30, bool), "fuel_used": pa.nulls(30)}
    tables = [pa.table(columns | {"return": returns}) for returns in (first_returns, second_returns)]
    differences = compute_differences(*tables)
    assert list(differences) == ["landed", "return"]
    expected = stats.ttest_rel(first_returns, second_returns).confidence_interval()
    np.testing.assert_allclose(differences["return"]["interval"], expected)


def test_a_continuous_student_beats_its_teacher_on_fresh_episodes(slider, tmp_path):
    plant, student = slider
    out = pipeline.rl_finetune(student, task=plant, env_steps=20_000, out=tmp_path / "out", **SMALL_OPTIONS)
    report = read_report(out)
    assert report["chosen"]
    assert report["differences"]["teacher"]["landed"]["interval"][0] > 0
    assert f"The teacher {report['scores']['teacher']['landed']}/20" in read_page_text(out / "report.html")
    options = {"task": plant, "shield": "off", "seeds": "100000-100019", "context": 0, "workers": 1}
    teacher_total, student_total = (
        pipeline.shield_eval(pilot, out=tmp_path / name, **options)["total"]
        for name, pilot in (("teacher", "teacher"), ("student", out))
    )
    assert student_total["landed"] >= teacher_total["landed"] + 4


def test_a_round_that_loses_successes_leaves_the_student_unchanged(slider, tmp_path):
    plant, student = slider
    options = SMALL_OPTIONS | {"env_steps": 3000, "rounds": 1, "ppo_learning_rate": 1}
    out = pipeline.rl_finetune(student, task=plant, out=tmp_path / "out", **options)
    before, after = read_report(out)["rounds"]
    assert after["landed"] < before["landed"]
    assert (out / "checkpoint/model.safetensors").read_bytes() == (student / "model.safetensors").read_bytes()
    assert "No round improved" in read_page_text(out / "report.html")


def test_an_interrupted_run_under_a_shield_resumes_to_the_same_result(slider, tmp_path, monkeypatch):
    plant, student = slider
    options = SMALL_OPTIONS | {"task": plant, "env_steps": 5000, "shield": "disagree", "save_every": 0}
    expected = pipeline.rl_finetune(student, out=tmp_path / "whole", **options)
    assert 0 < read_report(expected)["curve"][0]["veto_rate"] < 1

    run_iteration = ActorImprover._run_iteration
    iterations = []

    def interrupt_once(improver, state):
        iterations.append(len(state.curve))
        if len(iterations) == 7:
            raise KeyboardInterrupt
        run_iteration(improver, state)

    monkeypatch.setattr(ActorImprover, "_run_iteration", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        pipeline.rl_finetune(student, out=tmp_path / "resumed", **options)
    actual = pipeline.rl_finetune(student, out=tmp_path / "resumed", **options)
    assert iterations == [0, 1, 2, 3, 4, 5, 6, 6, 7]
    weights_file = "round-02/checkpoint/model.safetensors"
    assert (actual / weights_file).read_bytes() == (expected / weights_file).read_bytes()


def test_a_text_student_is_distilled_from_its_actor_and_calibrated_against_it(tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "CLONING_STEP_COUNT", 50)
    plant = make_multi_discrete_tank_plant()
    dataset = pipeline.generate(task=plant, flights=10, workers=1, out=tmp_path / "data")
    student = pipeline.finetune(dataset, steps=20, batch=32, backend="torch", out=tmp_path / "nano")
    options = SMALL_OPTIONS | {"env_steps": 3000, "rounds": 1, "flights": 12, "steps": 30, "batch": 32}
    out = pipeline.rl_finetune(student, task=plant, backend="torch", out=tmp_path / "out", **options)
    tuned = out / "round-01/checkpoint"
    report = pipeline.shield_eval(tuned, task=plant, shield="off", seeds="0-3", context=0, out=tmp_path / "run")

    actor = load_controller(tuned / "actor", task=plant, shield="off")
    agreements = []
    steps = pq.read_table(tmp_path / "run/decisions.parquet").sort_by([("flight", "ascending"), ("step", "ascending")])
    executed_action = None
    for step in steps.to_pylist():
        if step["step"] == 0:
            actor.reset()
        agreements.append(actor.select_action(step["observation"], executed_action=executed_action) == step["proposed"])
        executed_action = np.array(step["executed"])
    calibration = report["calibration"]
    assert np.average(calibration["agreement"], weights=calibration["answers"]) == pytest.approx(np.mean(agreements))
    assert np.mean(agreements) > 0.8
    assert "answer of its actor" in read_page_text(tmp_path / "run/report.html")


@pytest.mark.parametrize(
    ("pilot", "options", "message"),
    [
        ("mpc", {}, "mpc"),
        ("ppo", {}, "is an RL policy"),
        ("nano", {"scenario": "noise,delay", "scenario_weights": "1"}, "has 1 numbers, and --scenario has 2"),
        ("nano", {"scenario_weights": "0"}, "positive numbers"),
        ("nano", {"failure_penalty": -1}, "failure_penalty"),
        ("nano", {"shield": "cost", "teacher": "feedback"}, "needs a teacher that gives costs"),
    ],
)
def test_invalid_input_is_refused_before_any_output(pilot, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pipeline.rl_finetune(pilot, out=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_an_actor_must_be_numeric_and_read_the_same_template(dataset, checkpoint, tmp_path):
    with pytest.raises(InputError, match="is a text student"):
        pipeline.rl_finetune("nano", actor=checkpoint, out=tmp_path / "out")
    actor = pipeline.finetune(dataset, base="mlp", steps=1, backend="torch", out=tmp_path / "mlp")
    with pytest.raises(InputError, match="has the template estimate"):
        pipeline.rl_finetune("nano", actor=actor, out=tmp_path / "out")
