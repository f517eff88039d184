"""Continuous and MultiDiscrete students, and the `mlp` baseline."""

import json

import gymnasium as gym
import laya
import laya_mlx
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file
from scipy.linalg import solve_discrete_are

from lunar_pilot import pipeline
from lunar_pilot.core.actions import Actuator, ContinuousCodec
from lunar_pilot.core.answers import softmax
from lunar_pilot.data.checkpoints import WEIGHTS_FILE
from lunar_pilot.pipeline import Plant
from lunar_pilot.runtime import load_controller
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.objective import Objective

STATE_MATRIX = np.array([[1.0, 0.2], [0.1, 1.0]])  # unstable
INPUT_MATRIX = np.array([[0.1, 0.05], [-0.05, 0.2]])
ACTION_WEIGHT = 0.1
LOWER_BOUNDS = np.array([-3.0, -2.0])
UPPER_BOUNDS = np.array([4.0, 2.0])
COST_MATRIX = solve_discrete_are(STATE_MATRIX, INPUT_MATRIX, np.eye(2), ACTION_WEIGHT * np.eye(2))
LQR_GAIN = np.linalg.solve(
    ACTION_WEIGHT * np.eye(2) + INPUT_MATRIX.T @ COST_MATRIX @ INPUT_MATRIX, INPUT_MATRIX.T @ COST_MATRIX @ STATE_MATRIX
)
EPISODE_LENGTH = 20
SHORT_RUN = {"steps": 4, "batch": 4, "device": "cpu"}


class LinearEnv(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2)
        self.step_count = 0
        return self.state, {}

    def step(self, action):
        cost = self.state @ self.state + ACTION_WEIGHT * action @ action
        self.state = STATE_MATRIX @ self.state + INPUT_MATRIX @ action
        self.step_count += 1
        return self.state, -cost, False, self.step_count == EPISODE_LENGTH, {}


class RandomStateEnv(LinearEnv):
    def step(self, action):
        self.state = self.np_random.uniform(-1, 1, 2)
        self.step_count += 1
        return self.state, 0.0, False, self.step_count == EPISODE_LENGTH, {}


def select_lqr_action(state):
    return np.clip(-LQR_GAIN @ state, LOWER_BOUNDS, UPPER_BOUNDS)


def select_part_options(state):
    return np.array([state[0] > 0, np.digitize(state[1], [-0.3, 0.3])], dtype=np.int64)


def create_continuous_env():
    return LinearEnv(gym.spaces.Box(LOWER_BOUNDS, UPPER_BOUNDS, dtype=np.float64))


CONTINUOUS_PLANT = Plant(create_continuous_env, teacher=select_lqr_action, name="linear")
MULTI_DISCRETE_PLANT = Plant(
    lambda: RandomStateEnv(gym.spaces.MultiDiscrete([2, 3])), teacher=select_part_options, name="parts"
)


def generate_dataset(plant, episode_count, directory):
    return pipeline.generate(task=plant, flights=episode_count, workers=1, out=directory / "data")


def compute_closed_loop_cost(select_action):
    env = create_continuous_env()
    total_cost = 0.0
    for seed in range(20):
        state, _ = env.reset(seed=seed)
        for _ in range(EPISODE_LENGTH):
            state, reward, *_ = env.step(select_action(state))
            total_cost -= reward
    return total_cost


def start_controller(student, plant, **options):
    controller = load_controller(student, task=plant, shield="off", **options)
    controller.reset()
    return controller


def compute_stock_action(agent, student, prompt):
    """Decode stock Laya's answer: renormalize each actuator's three options, and take their expectation."""
    metadata = json.loads((student / "pilot.json").read_text())
    answer = agent.predict(prompt, metadata["questions"])["answers"]["action"]
    probabilities = np.reshape(list(answer["probabilities"].values()), (-1, 3))
    levels = [np.linspace(actuator["low"], actuator["high"], 3) for actuator in metadata["template"]["actuators"]]
    return (probabilities * levels).sum(axis=1) / probabilities.sum(axis=1)


@pytest.fixture(scope="module")
def continuous_dataset(tmp_path_factory):
    return generate_dataset(CONTINUOUS_PLANT, 120, tmp_path_factory.mktemp("continuous"))


@pytest.mark.parametrize(("base", "step_count"), [("mlp", 300), ("nano", 200)])
def test_a_continuous_student_is_within_two_percent_of_the_lqr_cost(continuous_dataset, tmp_path, base, step_count):
    options = {"base": base, "steps": step_count, "batch": 64, "width": 32, "backend": "torch"}
    student = pipeline.finetune(continuous_dataset, out=tmp_path / "out", **options)
    cost = compute_closed_loop_cost(start_controller(student, CONTINUOUS_PLANT).select_action)
    assert cost == pytest.approx(compute_closed_loop_cost(select_lqr_action), rel=0.02)
    checkpoint = open_checkpoint(student)
    assert (checkpoint.model.temperature, checkpoint.metadata.format_version) == (1.0, 2)


@pytest.mark.parametrize("backend", ["torch", "mlx"])
@pytest.mark.parametrize("base", ["nano", "mlp", "modernbert", "llama"])
def test_the_reported_action_error_is_that_of_the_controller(
    continuous_dataset, tiny_base_models, tmp_path, base, backend
):
    base_path = base if base in ("nano", "mlp") else tiny_base_models / base
    student = pipeline.finetune(continuous_dataset, base=base_path, backend=backend, out=tmp_path / "out", **SHORT_RUN)
    rows = pq.read_table(sorted(continuous_dataset.glob("data/validation-*"))).to_pylist()
    controller = start_controller(student, CONTINUOUS_PLANT, backend="torch")
    feature_names = open_checkpoint(student).metadata.template.feature_names
    actions = [controller.select_action(np.array([row["fields"][name] for name in feature_names])) for row in rows]
    errors = (np.array(actions) - [row["teacher"] for row in rows]) / (UPPER_BOUNDS - LOWER_BOUNDS)
    last_point = json.loads((student / "training.json").read_text())["curve"][-1]
    assert last_point["validation_action_error"] == pytest.approx(np.abs(errors).mean(), abs=1e-5)


def test_thirty_two_actuators_fit_a_stock_laya_checkpoint_but_not_a_causal_model(tiny_base_models, tmp_path):
    gains = np.random.default_rng(0).uniform(-0.5, 0.5, (32, 2))
    plant = Plant(
        lambda: RandomStateEnv(gym.spaces.Box(-1, 1, (32,), np.float64)),
        teacher=lambda state: np.tanh(gains @ state),
        name="wide",
    )
    dataset = generate_dataset(plant, 2, tmp_path)
    student = pipeline.finetune(dataset, width=32, learning_rate=0.05, out=tmp_path / "out", **SHORT_RUN)
    controller = start_controller(student, plant)
    action = controller.select_action(np.array([0.3, -0.2]))
    for agent in (laya.load(str(student), device="cpu"), laya_mlx.load(str(student), dtype="float32", device="cpu")):
        # Laya rounds each of the 96 probabilities to four decimals.
        np.testing.assert_allclose(compute_stock_action(agent, student, controller.last_step.prompt), action, atol=5e-3)
    with pytest.raises(ValueError, match="at most 26 options"):
        pipeline.finetune(dataset, base=tiny_base_models / "llama", out=tmp_path / "causal", **SHORT_RUN)


@pytest.fixture(scope="module")
def multi_discrete_dataset(tmp_path_factory):
    return generate_dataset(MULTI_DISCRETE_PLANT, 60, tmp_path_factory.mktemp("multi-discrete"))


@pytest.mark.parametrize(("base", "backend"), [("mlp", "torch"), ("mlp", "mlx"), ("nano", "torch")])
def test_a_multi_discrete_student_learns_each_part(multi_discrete_dataset, tmp_path, base, backend):
    options = {"base": base, "backend": backend, "steps": 120, "batch": 32, "width": 32, "layers": 1}
    student = pipeline.finetune(multi_discrete_dataset, out=tmp_path / "out", **options)
    controller = start_controller(student, MULTI_DISCRETE_PLANT)
    for state in np.array([(first, second) for first in (-0.7, 0.7) for second in (-0.8, 0.0, 0.8)]):
        assert controller.select_action(state).tolist() == select_part_options(state).tolist()


def test_both_backends_train_the_same_mlp(continuous_dataset, tmp_path):
    options = {"base": "mlp", "steps": 10, "width": 32, "device": "cpu"}
    torch_weights, mlx_weights = (
        load_file(pipeline.finetune(continuous_dataset, backend=name, out=tmp_path / name, **options) / WEIGHTS_FILE)
        for name in ("torch", "mlx")
    )
    assert torch_weights.keys() == mlx_weights.keys()
    for name, values in torch_weights.items():
        np.testing.assert_allclose(mlx_weights[name], values, atol=1e-4, err_msg=name)


def test_dagger_trains_an_mlp_further(continuous_dataset, tmp_path, run_failing_command):
    initial = pipeline.finetune(continuous_dataset, base="mlp", out=tmp_path / "initial", **SHORT_RUN)
    options = {"rounds": 1, "flights": 4, "validation_flights": 4, "steps": 60, "workers": 1}
    run = pipeline.dagger(initial, data=continuous_dataset, task=CONTINUOUS_PLANT, out=tmp_path / "dagger", **options)
    costs = [
        compute_closed_loop_cost(start_controller(student, CONTINUOUS_PLANT).select_action)
        for student in (initial, run)
    ]
    assert costs[1] < costs[0] / 2
    arguments = ["finetune", continuous_dataset, "--out", tmp_path / "rejected"]
    assert "only --tune full" in run_failing_command(*arguments, "--base", "mlp", "--tune", "lora")
    assert "with `dagger`" in run_failing_command(*arguments, "--base", initial)


def test_actuators_with_unequal_level_counts_each_get_their_own_softmax():
    codec = ContinuousCodec(
        (Actuator(name="a", low=-1, high=3, level_count=2), Actuator(name="b", low=0, high=8, level_count=5))
    )
    objective = Objective("laya", codec)
    probabilities = softmax(objective.group_logits(np.log([[1, 3, 1, 1, 2, 2, 2]])))
    targets = np.array([[1, 0, 0, 0, 0], [0, 0.5, 0.5, 0, 0]])  # a = -1 and b = 3
    # The expectations are a = 2 and b = 4.75.
    np.testing.assert_allclose(objective.compute_action_errors(probabilities, targets), [[3 / 4, 1.75 / 8]])
