import copy
import json

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from lunar_pilot import pipeline
from lunar_pilot.baselines.hyperparameters import PLANT_HYPERPARAMETERS
from lunar_pilot.core.errors import InputError
from lunar_pilot.pipeline import Plant
from lunar_pilot.runtime import load_controller
from lunar_pilot.tasks.registry import find_task

EPISODE_STEPS = 12
TARGET_PRESSURE = 100_000.0  # Pa. A policy learns from observations this large only if they are normalized.
QUICK_OPTIONS = {"validation_flights": 4, "steps": 4000}


class TankEnv(gymnasium.Env):
    """Each step changes the pressure by up to 1,000 Pa, times the pump's strength."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)

    def __init__(self, action_space):
        self.action_space = action_space
        self.strength = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pressure = TARGET_PRESSURE + self.np_random.choice([-1, 1]) * self.np_random.uniform(2000, 3000)
        self.step_count = 0
        return np.array([self.pressure, 293.15]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        if isinstance(self.action_space, spaces.Box):
            flow = (action[0] - 15) / 5
        else:
            flow = action[0] * (action[1] - 1) if np.ndim(action) else action - 1
        self.pressure += 1000 * self.strength * flow
        self.step_count += 1
        reward = -abs(self.pressure - TARGET_PRESSURE)
        return np.array([self.pressure, 293.15]), reward, False, self.step_count == EPISODE_STEPS, {}


ACTION_SPACES = {
    "discrete": (spaces.Discrete(3), {"actions": ["vent", "hold", "fill"]}),
    "multi_discrete": (spaces.MultiDiscrete([2, 3]), {"actions": {"power": ["off", "on"], "valve": ["a", "b", "c"]}}),
    "continuous": (spaces.Box(10, 20, (1,)), {"actuators": {"pump": "V"}}),
}


def create_plant(kind, **overrides):
    action_space, action_arguments = ACTION_SPACES[kind]
    arguments = {
        "env": lambda: TankEnv(action_space),
        "fields": {"pressure": "Pa", "temperature": "K"},
        "success": lambda observation, _: abs(observation[0] - TARGET_PRESSURE) < 1500,
        "fault": lambda env, strength: setattr(env, "strength", strength),
        "name": "tank",
    }
    return Plant(**arguments | action_arguments | overrides)


@pytest.fixture(autouse=True)
def use_small_rollouts(monkeypatch):
    for algorithm, settings in {
        "ppo": {"n_steps": 32, "batch_size": 256, "gamma": 0.8},
        "dqn": {"learning_starts": 200, "gamma": 0.8, "gradient_steps": 1},
    }.items():
        defaults = PLANT_HYPERPARAMETERS[algorithm]
        small = copy.replace(defaults, env_count=16, settings=defaults.settings | settings)
        monkeypatch.setitem(PLANT_HYPERPARAMETERS, algorithm, small)


@pytest.mark.parametrize(
    ("algorithm", "kind"), [("ppo", "discrete"), ("ppo", "multi_discrete"), ("ppo", "continuous"), ("dqn", "discrete")]
)
def test_a_policy_learns_and_acts_the_same_in_every_stage(algorithm, kind, tmp_path):
    plant = create_plant(kind)
    checkpoint = pipeline.train_rl(algorithm, task=plant, out=tmp_path / "policy", **QUICK_OPTIONS)
    options = {"task": plant, "faults": "1", "workers": 1}
    report = pipeline.shield_eval(checkpoint, seeds="0-9", shield="off", out=tmp_path / "evaluation", **options)
    assert report["total"]["landed"] == 10

    controller = load_controller(checkpoint, task=plant, shield="off")
    controller.reset()
    env = plant.env()
    observation, _ = env.reset(seed=0)
    actions = []
    for _ in range(EPISODE_STEPS):
        actions.append(controller.select_action(observation))
        observation, *_ = env.step(actions[-1])
    recorded_actions = pq.read_table(tmp_path / "evaluation/decisions.parquet")["executed"].to_pylist()
    assert np.array(actions) == pytest.approx(np.array(recorded_actions[:EPISODE_STEPS]))

    dataset = pipeline.generate(teacher=str(checkpoint), flights=3, explore=0, out=tmp_path / "data", **options)
    rows = pq.read_table(dataset / "data").to_pydict()
    assert rows["teacher"] == rows["executed"]


def test_compare_runs_a_policy_and_a_changed_plant_is_refused(tmp_path):
    plant = create_plant("continuous")
    checkpoint = pipeline.train_rl("ppo", task=plant, out=tmp_path / "policy", **QUICK_OPTIONS)
    options = {"seeds": "0-3", "faults": "1", "shield": "off", "sweep": 0, "workers": 1}
    pipeline.compare([str(checkpoint), "constant:15"], task=plant, out=tmp_path / "comparison", **options)
    assert [row["landed"] for row in json.loads((tmp_path / "comparison/report.json").read_text())["rows"]] == [4, 0]

    for changes, error_message in (
        ({"fields": {"pressure": "kPa", "temperature": "K"}}, "pressure in 'Pa'"),
        ({"fields": {"temperature": "K", "pressure": "Pa"}}, "pressure, temperature, in that order"),
        ({"env": lambda: TankEnv(spaces.Box(10, 30, (1,)))}, "pump from 10 to 20 V"),
    ):
        with pytest.raises(InputError, match=error_message):
            load_controller(checkpoint, task=create_plant("continuous", **changes), shield="off")


def test_training_episodes_have_the_plants_faults():
    task = find_task(create_plant("discrete"))
    env = task.rl.create_env([task.scenarios.load_distribution({"faults": [{"strength": 0.5, "at": 2}]})])
    pressures = [env.reset(seed=0)[0][0], *(env.step(2)[0][0] for _ in range(4))]
    assert np.diff(pressures) == pytest.approx([1000, 1000, 500, 500], abs=0.1)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_an_interrupted_run_resumes_to_the_same_weights(algorithm, tmp_path, interrupt_training):
    options = {
        "task": create_plant("continuous" if algorithm == "ppo" else "discrete"),
        "steps": 1100,
        "validation_flights": 1,
    }
    expected = pipeline.train_rl(algorithm, out=tmp_path / "expected", **options)
    interrupt_training(algorithm, min_step_count=300, out=tmp_path / "resumed", **options)
    resumed = pipeline.train_rl(algorithm, out=tmp_path / "resumed", save_every=0, **options)
    assert (resumed / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def test_a_single_shared_environment_trains_one_episode_at_a_time(tmp_path):
    env = TankEnv(spaces.Discrete(3))
    plant = create_plant("discrete", env=lambda: env)
    checkpoint = pipeline.train_rl("ppo", task=plant, out=tmp_path / "policy", validation_flights=4, steps=2000)
    assert json.loads((checkpoint / "training.json").read_text())["curve"][-1]["validation_landed"] == 1
    assert env.strength == 1


@pytest.mark.parametrize(
    ("algorithm", "kind", "error_message"),
    [
        ("dqn", "continuous", "dqn needs a Discrete action space.*use ppo$"),
        ("dqn", "multi_discrete", "dqn needs a Discrete action space.*use ppo$"),
        ("gtrxl", "discrete", "gtrxl is for the task gym.*use ppo or dqn$"),
        ("linear", "discrete", "linear is for the task gym.*use ppo or dqn$"),
    ],
)
def test_an_unsuitable_algorithm_is_refused(algorithm, kind, error_message, tmp_path):
    with pytest.raises(InputError, match=error_message):
        pipeline.train_rl(algorithm, task=create_plant(kind), out=tmp_path / "policy")
    assert not list(tmp_path.iterdir())
