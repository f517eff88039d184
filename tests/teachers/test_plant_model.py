import json
import math
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import cloudpickle
import numba
import numpy as np
import pytest
from plant_specs import create_spec

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import ObservationBatch, Transition
from lunar_pilot.teachers.plant.estimator import PlantEstimator
from lunar_pilot.teachers.plant.model import UNSAFE_STEP_COST, PlantModel

PARAMETERS = {"mass": 2.0, "gains": [1, 0.5], "label": "rig"}
WEIGHTS = [1, 0.25]
TARGET = 0.0
OFFSETS = np.zeros(2)
LIMITS = SimpleNamespace(position=3.0)


@dataclass
class Slider:
    drag: float = 0.3

    def compute_force(self, speed, force, scale=1.5):
        return scale * np.clip(force, -0.5, 0.5) - self.drag * speed

    def step(self, state, action, step_seconds):
        force = self.compute_force(state[1], action[0])
        state[1] += step_seconds * force * PARAMETERS["gains"][1] / PARAMETERS["mass"]
        return [state[0] + step_seconds * state[1], state[1]]


@numba.njit
def compute_error(position):
    return position - TARGET


def compute_cost(state, action):
    return WEIGHTS[0] * compute_error(state[0]) ** 2 + WEIGHTS[1] * (state[1] - OFFSETS[1]) ** 2


def is_safe(state):
    return all(np.abs(state) < LIMITS.position)


def step_integrator(state, action):
    return state[0] + action[0], 0


def test_helpers_objects_and_numpy_compile_and_match_python():
    step = partial(Slider().step, step_seconds=0.1)
    model = PlantModel(create_spec(step, [0, 0], cost=compute_cost, safe=is_safe))
    rng = np.random.default_rng(0)
    starts = rng.uniform(-3, 3, (20, 2))
    plans = rng.uniform(-1, 1, (20, 1, 5, 1))
    expected = np.zeros(20)
    for row, state in enumerate(starts.copy()):
        for action in plans[row, 0]:
            state = np.array(step(state, action))
            expected[row] += compute_cost(state, action) + UNSAFE_STEP_COST * (not is_safe(state))
    costs = model.compute_plan_costs(np.column_stack([starts, np.ones(20)]), plans)
    assert model.get_function("stage").is_compiled
    assert costs[:, 0] == pytest.approx(expected, rel=1e-12)
    assert 0 < (expected > UNSAFE_STEP_COST).sum() < 20


def test_substeps_of_a_helper_that_returns_a_tuple_compile():
    def integrate_state(state, force, seconds=0.5):
        return state[0] + seconds * state[1], state[1] + seconds * force

    def step(state, action):
        for _ in range(2):
            state = integrate_state(state, float(action[0] > 0))
        return state

    model = PlantModel(create_spec(step, [0, 0]))
    assert model.predict_states(np.array([[1.0, 2.0]]), 0.3, 1.0).tolist() == [[3.25, 3.0]]
    assert model.get_function("step").is_compiled


def test_changed_globals_are_compiled_again(monkeypatch):
    model = PlantModel(create_spec(step_integrator, [0, 0], cost=compute_cost))

    def compute_idle_cost():
        model.recompile_if_stale()
        return model.compute_plan_costs(np.array([[1.0, 0.0, 1.0]]), np.zeros((1, 1, 1, 1))).item()

    assert compute_idle_cost() == compute_idle_cost() == 1
    assert model.revision == 0
    monkeypatch.setitem(globals(), "TARGET", 4.0)
    assert compute_idle_cost() == 9
    OFFSETS[1] = 2
    try:
        assert compute_idle_cost() == 10
    finally:
        OFFSETS[1] = 0
    assert cloudpickle.loads(cloudpickle.dumps(model)).revision == 2


def test_model_that_numba_rejects_runs_in_python_and_forwards_interrupts(capsys):
    seen_positions = []

    def step(state, action):
        seen_positions.append(state[0])
        if state[0] > 1:
            raise KeyboardInterrupt
        return json.loads(json.dumps([state[0] + action[0], math.sqrt(state[1])]))

    model = PlantModel(create_spec(step, [0, 0]))
    predicted = model.predict_states(np.array([[0.5, 4.0], [0.5, -1.0]]), np.array([[0.25], [0.25]]), 1.0)
    assert predicted[0].tolist() == [0.75, 2.0]
    assert np.isnan(predicted[1]).all()
    assert "runs in Python" in capsys.readouterr().err
    model.recompile_if_stale()
    assert model.revision == 0
    with pytest.raises(KeyboardInterrupt):
        model.predict_states(np.array([[2.0, 0.0]]), 0.0, 1.0)


def test_error_in_compiled_code_names_the_users_line():
    model = PlantModel(create_spec(step_integrator, [0, 0], cost=lambda state, action: WEIGHTS[int(state[0])]))
    with pytest.raises(InputError, match="the model raised IndexError"):
        model.compute_plan_costs(np.array([[5.0, 0.0, 1.0]]), np.zeros((1, 1, 1, 1)))


def test_estimator_separates_named_faults_under_delay():
    def step(state, action, strength):
        forces = strength * action
        return state[0] + 0.1 * (forces[0] + forces[1]), state[1] + 0.1 * (forces[0] - forces[1])

    faults = {"fault_names": ("left", "right"), "has_named_faults": True, "worst_strengths": np.full(2, 0.5)}
    model = PlantModel(create_spec(step, [0, 0], low=(-1, -1), high=(1, 1), delay_steps=2, **faults))
    estimator = PlantEstimator(model, compensates_delay=True)
    estimator.reset([None])
    strengths = np.array([0.9, 0.6])
    actions = np.vstack([np.zeros((2, 2)), np.random.default_rng(0).uniform(-1, 1, (12, 2))])
    states = [np.zeros(2)]
    for action in actions:
        states.append(np.array(step(states[-1], action, strengths)))
    env_indices = np.zeros(1, np.int64)
    estimator.estimate_state(ObservationBatch(env_indices, states[0][None]))
    for index in range(12):
        estimator.observe_transition(Transition(env_indices, actions[None, index + 2], states[index + 1][None], None))
    estimate = estimator.estimate_state(ObservationBatch(env_indices, states[12][None]))[0]
    assert estimate == pytest.approx([*states[14], *strengths], abs=1e-3)
