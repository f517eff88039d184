"""Solvers and Stable-Baselines3 models as teachers: their tolerances, failures and internal state."""

import pickle
import warnings

import cloudpickle
import gymnasium
import numpy as np
import osqp
import pytest
import scipy.sparse
from gymnasium import spaces, wrappers
from slider import (
    FIELDS,
    IntegralController,
    ResettingController,
    SliderEnv,
    create_plant,
    get_returns,
    run_plain_loop,
    run_plant,
    select_force,
    share_teacher,
)

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.pipeline import Plant
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.teachers.plant import factory


class OsqpController:
    """Projects a feedback law on the bounds. At OSQP's default tolerance the result can overshoot them."""

    def __init__(self):
        identity = scipy.sparse.eye(1, format="csc")
        self.solver = osqp.OSQP()
        self.solver.setup(identity, np.zeros(1), identity, -np.ones(1), np.ones(1), verbose=False)

    def act(self, observation):
        self.solver.update(q=np.array([2 * observation[0] + 2.5 * observation[1]]))
        return self.solver.solve(raise_error=False).x


@pytest.mark.parametrize("create_teacher", [OsqpController, lambda: OsqpController, lambda: OsqpController().act])
def test_a_solver_is_clipped_within_its_tolerance(create_teacher):
    episodes = run_plant(create_plant(teacher=create_teacher()))
    assert get_returns(episodes) == pytest.approx(run_plain_loop(SliderEnv(), share_teacher(select_force)), rel=1e-2)
    assert max(np.abs(episode.actions).max() for episode in episodes) == 1


def test_an_action_far_outside_its_bounds_is_refused():
    with pytest.raises(InputError, match=r"illegal action 1.5 .* from \[-1.0\] to \[1.0\]"):
        run_plant(create_plant(teacher=lambda observation: 1.5))


def raise_solver_failure():
    raise RuntimeError("Solver failed. You may use opti.debug.value")


@pytest.mark.parametrize("fail", [lambda: None, lambda: [np.nan], lambda: np.array([None]), raise_solver_failure])
@pytest.mark.parametrize("actions", [None, {"back": -1, "coast": 0, "forward": 1}])
def test_a_failed_solve_is_an_invalid_action(fail, actions):
    plant = create_plant(teacher=lambda state: fail() if abs(state[1]) > 0.5 else select_force(state), actions=actions)
    (episode,) = run_plant(plant, [3])
    expected = [abs(features["speed"]) <= 0.5 for features in episode.features]
    assert find_task(plant).actions.is_valid(np.array(episode.actions)).tolist() == expected
    assert not all(expected)


def test_a_teacher_that_never_answers_is_refused():
    with pytest.raises(InputError, match="gave no action in its first 500 calls"):
        run_plant(create_plant(teacher=lambda observation: None), range(20))


@pytest.mark.parametrize("base", [IntegralController, ResettingController])
def test_a_slow_constructor_is_not_repeated(monkeypatch, base):
    monkeypatch.setattr(factory, "SLOW_CONSTRUCTION_SECONDS", 0)
    constructions = []

    class SlowController(base):
        def __init__(self):
            constructions.append(None)
            super().__init__()

    actual = get_returns(run_plant(create_plant(teacher=SlowController)))
    assert actual == run_plain_loop(SliderEnv(), IntegralController)
    assert len(constructions) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_do_mpc_teacher_matches_a_plain_loop():
    with warnings.catch_warnings(action="ignore"):
        do_mpc = pytest.importorskip("do_mpc")

    class Nmpc:
        def __init__(self):
            model = do_mpc.model.Model("discrete")
            position, speed = (model.set_variable("_x", name) for name in FIELDS)
            force = model.set_variable("_u", "force")
            model.set_rhs("position", position + SliderEnv.dt * speed)
            model.set_rhs("speed", speed + SliderEnv.dt * force)
            model.setup()
            self.mpc = do_mpc.controller.MPC(model)
            self.mpc.set_param(n_horizon=4, t_step=SliderEnv.dt)
            self.mpc.settings.supress_ipopt_output()
            self.mpc.set_objective(mterm=position**2, lterm=position**2 + speed**2)
            self.mpc.set_rterm(force=1.0)  # makes each action depend on the previous one
            self.mpc.bounds["lower", "_u", "force"] = -1
            self.mpc.bounds["upper", "_u", "force"] = 1
            self.mpc.setup()
            self.mpc.set_initial_guess()

        def __call__(self, observation):
            return self.mpc.make_step(observation[:, None]).ravel()

    def create_env():
        return wrappers.TimeLimit(SliderEnv(), 5)

    plant = create_plant(create_env, Nmpc())
    assert find_task(plant).fingerprint == find_task(create_plant(create_env, Nmpc())).fingerprint
    assert get_returns(run_plant(plant, [0, 1])) == pytest.approx(run_plain_loop(create_env(), Nmpc, [0, 1]))


def test_a_teacher_with_a_casadi_symbol_runs_with_two_workers(tmp_path):
    casadi = pytest.importorskip("casadi")
    controller = IntegralController()
    controller.symbol = casadi.SX.sym("x")
    dataset = pipeline.generate(task=create_plant(teacher=controller), flights=70, workers=2, out=tmp_path / "data")
    assert (dataset / "manifest.json").is_file()


def test_a_simulator_reaches_a_worker_without_the_teacher():
    task = find_task(create_plant(teacher=ResettingController()))
    simulator = pickle.loads(cloudpickle.dumps(task.environment.create_simulator))()
    config = task.scenarios.find_distribution(None, None).sample_config(3, None, "")
    assert simulator.reset([config]).tolist() == [SliderEnv().reset(seed=3)[0].tolist()]


def test_a_stable_baselines3_teacher_is_greedy():
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    expected = run_plain_loop(
        gymnasium.make("CartPole-v1"), share_teacher(lambda x: model.predict(x, deterministic=True)[0])
    )
    assert get_returns(run_plant(Plant("CartPole-v1", teacher=model))) == expected


@pytest.mark.parametrize("algorithm_name", ["A2C", "SAC"])
def test_vec_normalize_statistics_are_applied(tmp_path, algorithm_name):
    import stable_baselines3
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    class Float32Env(SliderEnv):
        action_space = spaces.Box(-1, 1, (1,), np.float32)

    algorithm = getattr(stable_baselines3, algorithm_name)
    options = {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}
    normalizer = VecNormalize(DummyVecEnv([Float32Env]))
    model = algorithm("MlpPolicy", normalizer, **options).learn(10)
    teacher = share_teacher(
        lambda observation: model.predict(normalizer.normalize_obs(observation), deterministic=True)[0]
    )
    actual = get_returns(run_plant(create_plant(Float32Env, model), [0, 1]))
    assert actual == run_plain_loop(Float32Env(), teacher, [0, 1])
    model.save(tmp_path / "normalized")
    if algorithm_name == "A2C":
        with pytest.raises(InputError, match="trained under VecNormalize"):
            find_task(create_plant(teacher=algorithm.load(tmp_path / "normalized")))
    algorithm("MlpPolicy", Float32Env(), **options).learn(10).save(tmp_path / "plain")
    fingerprints = {find_task(create_plant(teacher=algorithm.load(tmp_path / "plain"))).fingerprint for _ in range(2)}
    assert len(fingerprints) == 1


def test_a_recurrent_model_keeps_its_state_for_each_episode():
    sb3_contrib = pytest.importorskip("sb3_contrib")
    model = sb3_contrib.RecurrentPPO("MlpLstmPolicy", SliderEnv(), seed=0, policy_kwargs={"lstm_hidden_size": 8})

    def create_reference():
        state = None

        def select_action(observation):
            nonlocal state
            action, state = model.predict(observation, state, np.array([state is None]), deterministic=True)
            return action

        return select_action

    actual = get_returns(run_plant(create_plant(teacher=model), [0, 1]))
    assert actual == run_plain_loop(SliderEnv(), create_reference, [0, 1])
