"""A plain Gymnasium loop around `load_controller` is the independent answer for `shield-eval`, and the reverse."""

import logging
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.envs.box2d import lunar_lander

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.runtime import load_controller

ROOT = Path(__file__).parents[2]
CARTPOLE = str(ROOT / "examples/cartpole.py")
PENDULUM = str(ROOT / "examples/pendulum.py")
HOVERING = [0.1, 1.0, 0.0, -0.3, 0.0, 0.0, 0.0, 0.0]


def run_plain_loop(controller, env, seed, inject_fault=lambda step_index: None):
    observation, _ = env.reset(seed=seed)
    controller.reset(seed=seed)
    steps = []
    reward = None
    done = False
    while not done:
        inject_fault(len(steps))
        action = controller.select_action(observation, reward=reward)
        assert env.action_space.contains(action)
        steps.append(controller.last_step)
        observation, reward, terminated, truncated, _ = env.step(action)
        done = terminated or truncated
    return steps


def evaluate_steps(pilot, directory, **options):
    pipeline.shield_eval(pilot, out=directory, context=0, workers=1, **options)
    return pq.read_table(directory / "decisions.parquet").to_pydict()


@pytest.mark.parametrize(
    ("pilot", "shield"), [("nano", "off"), ("nano", "recover"), ("gtrxl", "off"), ("random", "recover")]
)
def test_a_plain_loop_on_gym_gives_the_actions_of_shield_eval(pilot, shield, tmp_path, monkeypatch):
    options = {"task": "gym", "shield": shield}
    expected = evaluate_steps(pilot, tmp_path / "out", scenario="centred", seeds="3", faults="0.7", **options)

    def inject_fault(step_index):
        if step_index == 100:
            monkeypatch.setattr(lunar_lander, "MAIN_ENGINE_POWER", 0.7 * lunar_lander.MAIN_ENGINE_POWER)

    steps = run_plain_loop(load_controller(pilot, **options), gymnasium.make("LunarLander-v3"), 3, inject_fault)
    assert [step.action for step in steps] == expected["executed"]
    assert [step.proposed_action for step in steps] == expected["proposed"]
    assert [step.prompt for step in steps] == expected["prompt"]
    assert [step.reason for step in steps] == expected["reason"]
    assert any(step.vetoed for step in steps) or pilot != "random"


@pytest.mark.parametrize(
    ("task", "env_id", "shield", "env_actions"),
    [(CARTPOLE, "CartPole-v1", "recover", [0, 1]), (PENDULUM, "Pendulum-v1", "disagree", [-2, -1, 0, 1, 2])],
    ids=["cartpole", "pendulum"],
)
def test_a_plain_loop_on_a_plant_gives_the_actions_of_shield_eval(task, env_id, shield, env_actions, tmp_path):
    dataset = pipeline.generate(task=task, flights=2, workers=1, out=tmp_path / "dataset")
    student = pipeline.finetune(dataset, steps=5, batch=16, backend="torch", out=tmp_path / "student")
    for shield_name in ("off", shield):
        expected = evaluate_steps(student, tmp_path / shield_name, task=task, shield=shield_name, seeds="1", faults="1")
        steps = run_plain_loop(load_controller(student, task=task, shield=shield_name), gymnasium.make(env_id), 1)
        assert [np.ravel(step.action)[0] for step in steps] == [env_actions[index] for index in expected["executed"]]
        assert [step.prompt for step in steps] == expected["prompt"]
        assert any(step.vetoed for step in steps) == (shield_name != "off")


def test_replayed_arcade_observations_give_the_recorded_actions(tmp_path):
    options = {"map": "ridges", "pad": 2, "scenario": "delay"}
    expected = evaluate_steps("nano", tmp_path / "out", seeds="0", faults="0.4", **options)
    controller = load_controller("nano")
    controller.reset(**options)
    assert [controller.select_action(observation) for observation in expected["observation"]] == expected["executed"]


def test_the_estimator_follows_executed_action(tmp_path):
    expected = evaluate_steps("random", tmp_path / "out", shield="recover", seeds="0", pad=1, faults="0.4")
    controller = load_controller("constant:3", shield="off")
    controller.reset(pad=1)
    for observation, executed_action in zip(expected["observation"], [None, *expected["executed"]], strict=False):
        controller.select_action(observation, executed_action=executed_action)
    assert controller.last_step.features["engine"] == pytest.approx(40, abs=0.5)


@pytest.mark.parametrize(
    ("observation", "options", "error_message"),
    [
        (HOVERING[:7], {}, r"shape \(7,\); expected \(8,\)"),
        ([HOVERING], {}, r"shape \(1, 8\)"),
        ((np.array(HOVERING), {}), {}, "must be 8 numbers"),
        ([*HOVERING[:7], np.nan], {}, "element 7 is nan"),
        ([np.inf, *HOVERING[1:]], {}, "element 0 is inf"),
        (HOVERING, {"executed_action": 4}, "integer from 0 to 3, not 4"),
        (HOVERING, {"reward": np.nan}, "reward is not finite"),
    ],
)
def test_an_invalid_step_raises_and_changes_nothing(observation, options, error_message):
    controllers = [load_controller("nano", task="gym", shield="off") for _ in range(2)]
    for controller in controllers:
        controller.reset()
        controller.select_action(HOVERING, reward=0.0)
    with pytest.raises(InputError, match=error_message):
        controllers[0].select_action(observation, **options)
    for controller in controllers:
        controller.select_action(np.multiply(HOVERING, 0.99))
    assert controllers[0].last_step.features == controllers[1].last_step.features


def test_misuse_is_named():
    controller = load_controller("nano", shield="off")
    with pytest.raises(InputError, match=r"call reset\(\)"):
        controller.select_action(np.zeros(7))
    with pytest.raises(InputError, match="pad must be an index from 0 to 2, not None"):
        controller.reset()
    with pytest.raises(InputError, match="no argument 'wind'"):
        controller.reset(pad=0, wind=3)
    with pytest.raises(InputError, match="declares no setpoints"):
        controller.set_setpoint("height", 1)
    with pytest.raises(InputError, match="unknown shield 'recovr'"):
        load_controller("nano", shield="recovr")


def test_last_step_names_clipped_features():
    controller = load_controller("nano", task="gym", shield="off")
    controller.reset()
    controller.select_action(HOVERING)
    assert controller.last_step.clipped_features == ()
    controller.select_action([*HOVERING[:4], 2.5, *HOVERING[5:]])
    assert controller.last_step.clipped_features == ("tilt",)
    assert "tilt over 2.00 rad" in controller.last_step.prompt


def test_stages_accept_a_controller_and_generate_accepts_a_checkpoint(tmp_path):
    options = {"task": "gym", "seeds": "0", "faults": "1", "shield": "off"}
    by_name = evaluate_steps("nano", tmp_path / "name", **options)
    by_object = evaluate_steps(load_controller("nano", task="gym"), tmp_path / "object", **options)
    assert by_object["executed"] == by_name["executed"]
    for pilot in ("nano", "ppo"):
        dataset = pipeline.generate(task="gym", pilot=pilot, explore=0, flights=1, out=tmp_path / pilot)
        rows = pq.read_table(dataset / "data").to_pydict()
        assert 0 < np.not_equal(rows["teacher"], rows["executed"]).mean() < 0.9


def test_a_controller_imports_no_stage_and_no_torch():
    script = """
import sys
from lunar_pilot.runtime import load_controller
load_controller("nano", task="gym", shield="off").reset()
assert not [name for name in sys.modules if name.startswith(("lunar_pilot.pipeline", "lunar_pilot.lab", "torch"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_logger_can_be_silenced(capsys, caplog):
    log_info("first")
    with caplog.at_level(logging.WARNING, "lunar_pilot"):
        log_info("second")
    assert capsys.readouterr().err == "first\n"
