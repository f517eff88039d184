import math

import numpy as np
import pytest
from plant_specs import create_spec
from scipy.linalg import solve_discrete_are
from scipy.optimize import Bounds, LinearConstraint, minimize

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import ObservationBatch, Transition
from lunar_pilot.teachers.plant.model import PlantModel
from lunar_pilot.teachers.plant.sampling_mpc import SamplingMpc

# An unstable linear plant with two coupled actuators.
STATE_MATRIX = np.array([[1.0, 0.2, 0.0], [0.1, 1.0, 0.1], [0.0, 0.0, 0.9]])
INPUT_MATRIX = np.array([[0.0, 0.0], [0.3, 0.1], [-0.1, 0.4]])
ACTION_WEIGHT = 0.5
MAX_SPEED = 0.6


def step_linear_plant(state, action, strength):
    first = strength * action[0]
    second = strength * action[1]
    return (
        state[0] + 0.2 * state[1],
        0.1 * state[0] + state[1] + 0.1 * state[2] + 0.3 * first + 0.1 * second,
        0.9 * state[2] - 0.1 * first + 0.4 * second,
    )


def compute_quadratic_cost(state, action):
    return state[0] ** 2 + state[1] ** 2 + state[2] ** 2 + ACTION_WEIGHT * (action[0] ** 2 + action[1] ** 2)


def compute_lqr_gain(strength):
    """`cost` applies to the next state, which changes the total only by a constant."""
    inputs = strength * INPUT_MATRIX
    value = solve_discrete_are(STATE_MATRIX, inputs, np.eye(3), ACTION_WEIGHT * np.eye(2))
    return np.linalg.solve(ACTION_WEIGHT * np.eye(2) + inputs.T @ value @ inputs, inputs.T @ value @ STATE_MATRIX)


@pytest.fixture(scope="module")
def linear_model():
    return PlantModel(create_spec(step_linear_plant, [0, 0, 0], (-4, -3), (4, 5), cost=compute_quadratic_cost))


def select_actions(model, states, horizon=20):
    policy = SamplingMpc(model, horizon)
    policy.reset([None] * len(states))
    return policy.select_actions(ObservationBatch(np.arange(len(states)), np.array(states, float))).action


def run_closed_loop(model, initial_states, step_count, strength=1.0):
    """Return the states, shape (step_count + 1, episode_count, field_count), and the actions."""
    policy = SamplingMpc(model, horizon=20)
    policy.reset([None] * len(initial_states))
    env_indices = np.arange(len(initial_states))
    states = [np.array(initial_states, float)]
    actions = []
    for _ in range(step_count):
        actions.append(policy.select_actions(ObservationBatch(env_indices, states[-1])).action)
        states.append(model.predict_states(states[-1], actions[-1], strength))
        policy.observe_transition(Transition(env_indices, actions[-1], states[-1], np.zeros(len(env_indices), bool)))
    return np.array(states), np.array(actions)


def test_actions_equal_lqr_and_are_linear_in_the_state(linear_model):
    states = np.random.default_rng(0).uniform(-1, 1, (40, 3))
    actions = select_actions(linear_model, states)
    assert actions == pytest.approx(-states @ compute_lqr_gain(1.0).T, abs=0.02)
    # Sampling noise would show as a residual, and a student could not learn it.
    assert actions == pytest.approx(states @ np.linalg.lstsq(states, actions)[0], abs=2e-3)


def test_the_plan_uses_the_estimated_strength(linear_model):
    states, actions = run_closed_loop(linear_model, [[1, 1, -1]], step_count=4, strength=0.4)
    assert actions[-1, 0] == pytest.approx(-compute_lqr_gain(0.4) @ states[-2, 0], abs=0.03)
    assert actions[-1, 0] != pytest.approx(-compute_lqr_gain(1.0) @ states[-2, 0], abs=0.1)


@pytest.mark.parametrize("horizon", [1, 3, 20])
def test_an_action_does_not_depend_on_its_batch_and_stays_within_bounds(linear_model, horizon):
    states = np.random.default_rng(1).uniform(-30, 30, (33, 3))
    actions = select_actions(linear_model, states, horizon)
    assert (actions[[32, 7]] == select_actions(linear_model, states[[32, 7]], horizon)).all()
    assert actions.min(axis=0).tolist() == [-4, -3]
    assert actions.max(axis=0).tolist() == [4, 5]


def test_a_boolean_speed_limit_is_kept_at_nearly_the_optimal_cost():
    def compute_cost(state, action):
        return state[0] ** 2 + 0.05 * action[0] ** 2

    spec = create_spec(
        lambda state, action: (state[0] + 0.1 * state[1], state[1] + 0.1 * action[0]),
        [0, 0],
        cost=compute_cost,
        safe=lambda state: abs(state[1]) <= MAX_SPEED,
    )
    # An optimizer that has not converged gives other actions for starts that differ only by rounding.
    starts = [[2 + 1e-9 * index, 0] for index in range(6)]
    states, actions = run_closed_loop(PlantModel(spec), starts, step_count=60)
    assert 0.95 * MAX_SPEED < np.abs(states[..., 1]).max() <= MAX_SPEED

    speed_matrix = 0.1 * np.tri(60)
    position_matrix = 0.1 * np.tri(60, k=-1) @ speed_matrix
    optimum = minimize(
        lambda inputs: np.sum((2 + position_matrix @ inputs) ** 2 + 0.05 * inputs**2),
        np.zeros(60),
        jac=lambda inputs: 2 * position_matrix.T @ (2 + position_matrix @ inputs) + 0.1 * inputs,
        method="SLSQP",
        bounds=Bounds(-1, 1),
        constraints=LinearConstraint(speed_matrix, -MAX_SPEED, MAX_SPEED),
    )
    assert compute_cost(states[1:].T, actions.T).sum(axis=1) == pytest.approx(optimum.fun, rel=0.02)


def test_sampling_leaves_the_stationary_point_of_a_hanging_pendulum():
    def step_pendulum(state, action):
        speed = state[1] + 0.05 * (15 * math.sin(state[0]) + 3 * action[0])
        return state[0] + 0.05 * speed, speed

    def compute_cost(state, action):
        return ((state[0] + math.pi) % (2 * math.pi) - math.pi) ** 2 + 0.1 * state[1] ** 2

    model = PlantModel(create_spec(step_pendulum, [0, 0], (-2,), (2,), cost=compute_cost))
    states, _ = run_closed_loop(model, [[math.pi, 0], [2, -1]], step_count=150)
    assert np.cos(states[-1, :, 0]) == pytest.approx(1, abs=1e-3)


def test_an_error_in_the_users_cost_is_reported():
    model = PlantModel(create_spec(lambda state, action: state + action, [1], cost=lambda state, action: state[0]))
    with pytest.raises(InputError, match="negative"):
        select_actions(model, [[1]])
