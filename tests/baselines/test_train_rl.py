import copy
import json
import pickle

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from rollout_utils import ARCADE, GYM, build_episode_set, run_policy

from lunar_pilot import pipeline
from lunar_pilot.baselines import evolution, resume, training
from lunar_pilot.baselines.checkpoint import ALGORITHMS, NetworkConfig
from lunar_pilot.baselines.gtrxl import Gtrxl
from lunar_pilot.baselines.hyperparameters import LANDER_HYPERPARAMETERS, PIXEL_GTRXL, Hyperparameters
from lunar_pilot.baselines.networks import REWARD_SCALE, LinearNetwork
from lunar_pilot.baselines.policy import RlPolicy
from lunar_pilot.baselines.rewards import RewardShaping, evaluate_linear_policy
from lunar_pilot.baselines.trainers import create_trainer
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.runtime.registry import create_rl_policy, find_checkpoint
from lunar_pilot.worlds.gym.conditions import GymEpisodeConfig, GymEpisodeDistribution, InitialState
from lunar_pilot.worlds.gym.env import FEATURE_SCALE, LanderEnv, preprocess_observations

SHAPING = RewardShaping(off_pad_penalty=60, failure_penalty=30)
# Smaller rollouts, so that a short run has several updates.
SHORT_RUN_SETTINGS = {
    "gtrxl": {"n_steps": 32, "batch_size": 256},
    "ppo": {"n_steps": 32, "batch_size": 256},
    "dqn": {"learning_starts": 600, "n_steps": 3},
    "linear": {"popsize": 4},
}


@pytest.fixture(autouse=True)
def validate_only_at_the_end(monkeypatch):
    monkeypatch.setattr(training, "POINTS_PER_VALIDATION", 1000)


def shrink_hyperparameters(algorithm):
    defaults = LANDER_HYPERPARAMETERS[algorithm]
    return copy.replace(defaults, env_count=8, settings=defaults.settings | SHORT_RUN_SETTINGS[algorithm])


class OneStepEnv(gymnasium.Env):
    """Each episode is one unsuccessful step with a reward of 1."""

    observation_space = gymnasium.spaces.Box(-1, 1, (8,))
    action_space = gymnasium.spaces.Discrete(4)
    mirror = None

    def __init__(self, terminated, truncated):
        self.flags = (terminated, truncated)

    def reset(self, *, seed=None, options=None):
        return np.zeros(8, np.float32), {}

    def step(self, action):
        return np.ones(8, np.float32), 1.0, *self.flags, {"landed": False}


END_FLAGS = pytest.mark.parametrize(("terminated", "truncated"), [(True, False), (False, True), (True, True)])


@END_FLAGS
def test_linear_gets_the_terminal_penalty_only_on_termination(terminated, truncated):
    (score,) = evaluate_linear_policy(lambda: OneStepEnv(terminated, truncated), SHAPING, range(1), np.zeros((8, 4)))
    assert score.episode_return == 1
    assert score.shaped_return == (1 - 90 if terminated else 1)


@END_FLAGS
@pytest.mark.parametrize("algorithm", ["gtrxl", "ppo", "dqn"])
def test_truncation_is_bootstrapped_and_termination_is_penalized(algorithm, terminated, truncated):
    hyperparameters = shrink_hyperparameters(algorithm)
    hyperparameters = copy.replace(hyperparameters, total_steps=256, shaping=SHAPING)
    config = NetworkConfig(features=8, actions=4, **hyperparameters.network)
    trainer = create_trainer(
        algorithm,
        lambda: OneStepEnv(terminated, truncated),
        config,
        hyperparameters,
        seed=0,
        first_episode_seed=0,
        device="cpu",
    )
    model = trainer.model
    model.train = lambda: None
    # The value of the last observation is 8, and that of the next episode's first observation is 0.
    if algorithm == "dqn":
        model.q_net_target.q_net.forward = lambda observations: observations.sum(dim=1, keepdim=True).expand(-1, 4)
    else:
        model.policy.predict_values = lambda observations: observations[..., :8].flatten(1).sum(dim=1, keepdim=True)
    trainer.learn(lambda: None)
    targets = (
        model._compute_targets(model._sample_transitions(9)) if algorithm == "dqn" else model.rollout_buffer.returns
    )
    expected_target = (1 - 90) * REWARD_SCALE if terminated else REWARD_SCALE + model.gamma * 8
    assert np.asarray(targets) == pytest.approx(expected_target, abs=1e-5)


def test_a_crash_on_the_last_step_is_a_termination(monkeypatch):
    def run_free_fall():
        env = LanderEnv()
        env.reset(seed=0)
        step_count = 1
        while not any(flags := env.step(0)[2:4]):
            step_count += 1
        return step_count, flags

    crash_step, flags = run_free_fall()
    assert flags == (True, False)
    monkeypatch.setattr("lunar_pilot.worlds.gym.world.MAX_STEPS", crash_step)
    assert run_free_fall() == (crash_step, (True, True))
    monkeypatch.setattr("lunar_pilot.worlds.gym.world.MAX_STEPS", crash_step - 1)
    assert run_free_fall() == (crash_step - 1, (False, True))


def test_the_arcade_environment_passes_the_checker_and_rewards_the_teachers_landing():
    env = gymnasium.make("lunar_pilot.worlds.arcade.env:Arcade-v0").unwrapped
    check_env(env)
    episode_set = build_episode_set("4", faults="1")
    episode_returns = {}
    for policy_name in ("mpc", "constant:3"):
        env.start_episode(episode_set.sample_configs(slice(1))[0])
        _, steps = run_policy(policy_name, episode_set, task=ARCADE, indices=slice(1))
        _, rewards, terminated, _, infos = zip(*map(env.step, steps["executed"]), strict=True)
        assert terminated.index(True) == len(terminated) - 1
        assert infos[-1]["landed"] == (policy_name == "mpc")
        episode_returns[policy_name] = sum(rewards)
    assert episode_returns["mpc"] > 150
    assert episode_returns["constant:3"] < -100


def test_the_lander_environment_runs_the_same_episode_as_the_simulator():
    episode_set = build_episode_set("3", GYM, faults="0.7")
    episodes, steps = run_policy("backup", episode_set, task=GYM)
    env = LanderEnv([GYM.scenarios.load_distribution({"faults": [{"strength": 0.7, "at": 2}]})])
    assert env.reset(seed=3)[0] / FEATURE_SCALE == pytest.approx(steps["observation"][0])
    assert sum(env.step(action)[1] for action in steps["executed"]) == pytest.approx(episodes["return"][0])


@pytest.mark.parametrize("action", range(4))
def test_the_mirrored_action_has_the_mirrored_effect(action):
    def run_constant_action(direction, action):
        start = InitialState(x=2 * direction, y=6, vx=direction, vy=-1, tilt=0.1 * direction)
        env = LanderEnv()
        env.start_episode(GymEpisodeConfig(seed=0, start=start))
        return [env.step(action)[0] for _ in range(15)][-1]

    mirror_matrix, mirrored_actions = LanderEnv.mirror
    expected = run_constant_action(-1, mirrored_actions[action])
    assert run_constant_action(1, action) @ mirror_matrix == pytest.approx(expected, abs=0.15)


def test_the_linear_policy_has_14_coefficients_and_is_symmetric():
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(50, 8))
    matrix = LinearNetwork.build_matrix(rng.normal(size=14))
    mirrored = (observations * [-1, 1, -1, 1, -1, -1, 1, 1])[:, [0, 1, 2, 3, 4, 5, 7, 6]]
    assert observations @ LanderEnv.mirror[0] == pytest.approx(mirrored)
    assert mirrored @ matrix == pytest.approx((observations @ matrix)[:, [0, 3, 2, 1]])
    assert np.linalg.matrix_rank([LinearNetwork.build_matrix(unit).ravel() for unit in np.eye(14)]) == 14


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_interrupted_run_resumes_to_the_same_weights(algorithm, tmp_path, monkeypatch, interrupt_training):
    monkeypatch.setitem(LANDER_HYPERPARAMETERS, algorithm, shrink_hyperparameters(algorithm))
    monkeypatch.setattr("lunar_pilot.core.workers.get_cpu_count", lambda: 1)
    options = {"steps": 4000 if algorithm == "linear" else 1200, "validation_flights": 1}
    expected = pipeline.train_rl(algorithm, out=tmp_path / "expected", **options)
    interrupt_training(algorithm, min_step_count=700, out=tmp_path / "resumed", **options)
    resumed = pipeline.train_rl(algorithm, out=tmp_path / "resumed", save_every=0, **options)
    assert (resumed / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert json.loads((resumed / "pilot.json").read_text())["format_version"] == 1


def test_a_state_from_another_version_is_refused_and_a_corrupt_one_is_named(tmp_path, monkeypatch, interrupt_training):
    monkeypatch.setitem(LANDER_HYPERPARAMETERS, "ppo", shrink_hyperparameters("ppo"))
    options = {"steps": 600, "validation_flights": 1, "out": tmp_path / "out"}
    state_path = interrupt_training("ppo", min_step_count=0, **options)
    content = state_path.read_bytes()
    torch_version = f"torch {resume.version('torch')}".encode()
    for state, error_message in (
        (pickle.dumps(torch.zeros(1)), r"another version \(format 1\)"),
        (content.replace(torch_version, b"torch 1.0", 1), r"another version \(.*torch 1\.0,"),
        (content[: len(content) // 2], "truncated or corrupt"),
    ):
        state_path.write_bytes(state)
        with pytest.raises(InputError, match=error_message):
            pipeline.train_rl("ppo", save_every=0, **options)
    state_path.unlink()
    assert (pipeline.train_rl("ppo", save_every=0, **options) / "model.safetensors").exists()


def test_an_unsuccessful_search_restarts_and_does_not_depend_on_the_worker_count(monkeypatch):
    def run_search(worker_count):
        monkeypatch.setattr("lunar_pilot.core.workers.get_cpu_count", lambda: worker_count)
        hyperparameters = Hyperparameters(total_steps=9000, learning_rate=0.5, env_count=4, settings={"popsize": 4})
        trainer = evolution.CmaEsTrainer(LanderEnv, hyperparameters, seed=0, first_seed=10**6)
        generations = []
        trainer.learn(lambda: generations.append((trainer._strategy.countiter, trainer._strategy.mean.tolist())))
        return generations

    monkeypatch.setattr(evolution, "RESTART_TIMEOUT_STEPS", 3000)
    generations = run_search(1)
    assert run_search(2) == generations
    assert 1 < [generation for generation, _ in generations].count(1) < len(generations)


def test_ppo_learns_on_arcade_and_serves_as_a_policy_and_a_teacher(tmp_path):
    checkpoint = pipeline.train_rl("ppo", task="arcade", steps=65_000, validation_flights=1, out=tmp_path / "ppo")
    curve = json.loads((checkpoint / "training.json").read_text())["curve"]
    mean_returns = [point["return"] for point in curve if "return" in point]
    assert mean_returns[-1] > mean_returns[0] + 20
    report = pipeline.shield_eval(checkpoint, seeds="0", faults="0.4", context=0, out=tmp_path / "evaluation")
    assert (report["task"], report["total"]["landed"]) == ("arcade", 3)
    dataset = pipeline.generate(teacher=str(checkpoint), flights=2, explore=0, out=tmp_path / "data")
    rows = pq.read_table(dataset / "data").to_pydict()
    assert rows["teacher"] == rows["executed"]
    assert json.loads((dataset / "manifest.json").read_text())["teacher"]["teacher"] == "./ppo"


def test_pixels_reach_the_policy_and_do_not_change_the_episode():
    plain_env = LanderEnv()
    pixel_env = LanderEnv(pixels=True)
    plain_env.reset(seed=1)
    first_observation, _ = pixel_env.reset(seed=1)
    for _ in range(20):
        last_observation, reward, *_ = pixel_env.step(2)
        assert reward == plain_env.step(2)[1]
    assert first_observation.shape == (8 + 84 * 84,)
    assert 0.002 < np.mean(last_observation != first_observation) < 0.05

    config = NetworkConfig(features=len(first_observation), actions=4, pixels=True, **PIXEL_GTRXL.network)
    policy = RlPolicy(Gtrxl(config), config, preprocess_observations)
    policy.reset([None])
    simulator = GYM.environment.create_simulator()
    observations = simulator.reset([GymEpisodeDistribution().sample_config(1, None, "")])
    with pytest.raises(InputError, match="--pixels"):
        policy.select_actions(ObservationBatch(np.array([0]), observations))
    policy.select_actions(ObservationBatch(np.array([0]), observations, render_frames=simulator.render_frames))
    assert (policy._history.tokens[0, -1, : config.features] == first_observation).all()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_bundled_policy_lands_and_does_not_depend_on_its_batch(name):
    policy = create_rl_policy(GYM, find_checkpoint(GYM, name))
    episode_set = build_episode_set("0-9", GYM)
    episodes, batched_steps = run_policy(policy, episode_set, task=GYM)
    _, single_steps = run_policy(policy, episode_set, task=GYM, indices=slice(1))
    assert sum(episodes["landed"]) >= 7
    assert batched_steps["diagnostics"][: len(single_steps["step"])] == single_steps["diagnostics"]


def test_a_short_run_is_validated_only_at_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "POINTS_PER_VALIDATION", 8)
    monkeypatch.setitem(LANDER_HYPERPARAMETERS, "ppo", shrink_hyperparameters("ppo"))
    checkpoint = pipeline.train_rl("ppo", steps=1000, validation_flights=1, out=tmp_path / "out")
    curve = json.loads((checkpoint / "training.json").read_text())["curve"]
    assert len(curve) > 2
    assert [point for point in curve if "validation_landed" in point] == curve[-1:]
