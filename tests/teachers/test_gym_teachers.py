import copy
import itertools
import signal
import threading

import numpy as np
import pytest
from rollout_utils import GYM, build_episode_set, run_policy
from scipy.optimize import LinearConstraint, minimize

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import EpisodeContext, Fault
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.runtime.registry import create_scripted_policy
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.teachers.gym import condense, model, recovery
from lunar_pilot.teachers.gym.estimator import GymStateEstimator, get_dynamics, get_state
from lunar_pilot.teachers.gym.qp import QP_CONFIGS, QpMpc
from lunar_pilot.worlds.gym.conditions import STEP_SECONDS, GymEpisodeConfig, InitialState

EXAMPLE_BATCH = ObservationBatch(np.array([0]), np.array([[0.2, 0.6, -0.1, -0.3, 0.15, -0.04, 0, 0]]))


@pytest.fixture
def state_estimate():
    estimator = GymStateEstimator()
    estimator.reset([EpisodeContext(0)])
    return estimator.estimate_state(EXAMPLE_BATCH)[0]


def create_qp_policy(name, **solver_settings):
    config = QP_CONFIGS[name]
    policy = QpMpc(copy.replace(config, solver_settings=config.solver_settings | solver_settings))
    policy.reset([EpisodeContext(0)])
    return policy


def test_the_model_predicts_the_simulators_mean_acceleration(state_estimate):
    _, steps = run_policy("random", build_episode_set("0-19", GYM, faults="1"), task=GYM)
    states = np.array(steps["observation"])[:, : model.STATE_SIZE] * model.OBSERVATION_SCALE
    dynamics = get_dynamics(state_estimate)
    errors_by_action = [[], [], [], []]
    transitions = zip(itertools.pairwise(states), steps["step"][1:], steps["executed"], strict=False)
    for (state, next_state), next_step, action in transitions:
        if next_step > 10 and next_state[model.Y] > 4:
            error = model.predict_state(tuple(state), *model.decode_action(action), dynamics) - next_state
            errors_by_action[action].append(error[[model.VX, model.VY, model.SPIN]] / STEP_SECONDS)
    assert np.array([np.mean(errors, axis=0) for errors in errors_by_action]) == pytest.approx(0, abs=0.6)


def test_the_estimator_finds_the_fault_from_observations():
    _, steps = run_policy("mpc", build_episode_set("0-9", GYM, faults="0.7"), task=GYM)
    estimates = np.array([features["engine"] for features in steps["fields"]])
    mean_estimates = [estimates[np.equal(steps["step"], step)].mean() for step in (99, 230)]
    assert mean_estimates == pytest.approx([98, 71], abs=3)


@pytest.mark.parametrize("scenario", ["off-pad", "centred", "windy"])
def test_mpc_lands(scenario):
    assert all(run_policy("mpc", build_episode_set("0-7", GYM, scenario=scenario), task=GYM)[0]["landed"])


def test_only_a_recovery_plan_lands_seed_235():
    episode_set = build_episode_set("235", GYM, faults="1,0.7")
    assert run_policy("mpc-published", episode_set, task=GYM)[0]["outcome"] == ["off_screen"] * 2
    assert run_policy("mpc", episode_set, task=GYM)[0]["outcome"] == ["landed"] * 2


def test_a_cost_limit_never_changes_which_recovery_plan_is_cheaper(state_estimate):
    rng = np.random.default_rng(0)
    for _ in range(300):
        state_estimate[: model.STATE_SIZE] = rng.uniform((-8, 2, -5, -4, -0.5, -1), (8, 9, 5, 1, 0.5, 1))
        candidate = np.append(rng.integers(25, size=recovery.SEGMENT_COUNT), rng.choice([-1, 1]))
        full_cost = recovery._compute_plan_cost(state_estimate, candidate, recovery.NO_COST_LIMIT)
        cost_limit = full_cost * rng.uniform(0, 2)
        assert min(recovery._compute_plan_cost(state_estimate, candidate, cost_limit), cost_limit) == min(
            full_cost, cost_limit
        )


def test_the_condensed_response_equals_a_rollout_of_the_model(state_estimate):
    state = get_state(state_estimate)
    for _ in range(16):
        state = model.predict_state(state, 0.58, -0.01, get_dynamics(state_estimate))
    duties = np.tile([0.02, 0.58, 0.01], condense.BLOCK_COUNT)
    assert condense.compute_response(state_estimate)[3] @ [*duties, 1] == pytest.approx(state, abs=0.005)


def test_an_updated_osqp_problem_has_the_optimum_that_slsqp_finds():
    policy = create_qp_policy("qp-published")
    # With zero tilt, many entries of the first problem are zero.
    policy.select_actions(copy.replace(EXAMPLE_BATCH, observation=EXAMPLE_BATCH.observation * ([1] * 4 + [0] * 4)))
    solution = policy._solve_program(0, policy.estimator.estimate_state(EXAMPLE_BATCH)[0]).x
    hessian, gradient, constraints, lower_bounds, upper_bounds = policy._program

    def compute_cost_and_gradient(variables):
        return variables @ hessian @ variables / 2 + gradient @ variables, hessian @ variables + gradient

    bounds = LinearConstraint(constraints, lower_bounds, np.where(upper_bounds > 1, np.inf, upper_bounds))
    expected = minimize(compute_cost_and_gradient, 0 * solution, jac=True, method="SLSQP", constraints=bounds)
    assert compute_cost_and_gradient(solution)[0] == pytest.approx(expected.fun, rel=2e-3)


def test_the_qp_lands_and_its_pulses_sum_to_its_fractions():
    episodes, steps = run_policy("qp", build_episode_set("1", GYM, faults="0.7"), task=GYM)
    assert episodes["landed"] == [True]
    expected_counts = np.sum([diagnostics["fractions"] for diagnostics in steps["diagnostics"][:150]], axis=0)
    assert np.bincount(steps["executed"][:150], minlength=4) == pytest.approx(expected_counts, abs=1.2)


def test_a_failed_solve_is_counted_and_the_backup_law_acts():
    episode_set = build_episode_set("1", GYM, faults="1")
    _, steps = run_policy(create_qp_policy("qp", max_iter=1, eps_abs=1e-12, eps_rel=1e-12), episode_set, task=GYM)
    assert all(row["failed"] or row["status"] in ("grounded", "rescue") for row in steps["diagnostics"])
    assert steps["executed"] == run_policy("backup", episode_set, task=GYM)[1]["executed"]


def test_ctrl_c_during_a_solve_is_not_a_failed_solve():
    create_qp_policy("qp-published").select_actions(EXAMPLE_BATCH)  # compiles the kernels
    policy = create_qp_policy("qp-published", eps_abs=1e-300, eps_rel=0, max_iter=10**9, time_limit=10)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            policy.select_actions(EXAMPLE_BATCH)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("name", ["mpc", "qp"])
def test_an_episode_does_not_depend_on_its_batch(name):
    episode_set = build_episode_set("2-3", GYM)
    _, batched_steps = run_policy(name, episode_set, "recover", task=GYM)
    _, single_steps = run_policy(name, episode_set, "recover", task=GYM, indices=slice(1, 2))
    assert batched_steps["executed"][batched_steps["flight"].index(1) :] == single_steps["executed"]


@pytest.mark.parametrize("name", ["mpc", "mpc-fixed", "qp", "backup"])
def test_a_non_finite_observation_is_an_error(name):
    policy = create_scripted_policy(GYM, name)
    policy.reset([EpisodeContext(0)])
    with pytest.raises(InputError, match="not finite"):
        policy.select_actions(copy.replace(EXAMPLE_BATCH, observation=EXAMPLE_BATCH.observation * np.nan))


@pytest.mark.parametrize("name", ["mpc", "qp", "backup"])
def test_a_lander_that_touches_down_beside_the_pad_takes_off_and_lands_on_it(name):
    starts = [InitialState(x=x, y=0.05, vx=0, vy=-0.8, tilt=0) for x in (-1.6, 1.6)]
    configs = [GymEpisodeConfig(seed=seed, start=start) for seed in range(3) for start in starts]
    simulator = GYM.environment.create_simulator()
    records = list(run_episodes(simulator, configs, Controller(create_scripted_policy(GYM, name), NoShield(), None)))
    assert any(record.batch.observation[:, model.STATE_SIZE :].any() for record in records[:15])
    assert [result["outcome"] for result in simulator.get_episode_results()] == ["landed"] * 6


@pytest.mark.parametrize(
    ("settings", "expected_assumptions"),
    [
        ({}, None),
        ({"faults": [Fault(strength=0.7, at=0)], "start": "centred"}, None),
        ({"faults": [Fault(strength=0.69, at=2)]}, "a main engine of at least x0.7"),
        ({"faults": [Fault(part="turn", strength=0.9, at=2)]}, "side engines at full strength"),
        ({"gravity": 11, "turbulence": 1}, "gravity of 10 m/s², and no wind or turbulence"),
    ],
)
def test_the_task_names_each_violated_assumption_of_the_shield(settings, expected_assumptions):
    expected = expected_assumptions and f"The recover shield assumes {expected_assumptions}."
    assert GYM.safety.describe_violated_assumption(GymEpisodeConfig(seed=0, **settings)) == expected
