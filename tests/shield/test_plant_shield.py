import math
import pickle
from functools import cache
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from plant_specs import MockPlant, create_spec
from slider import create_plant, predict_state, set_strength

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import ObservationBatch, PolicyOutput
from lunar_pilot.shield.plant.design import ShieldDesigner
from lunar_pilot.shield.plant.model_error import measure_model_error
from lunar_pilot.shield.plant.shield import PlantAdversary, PlantShield
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.worlds.plant_distribution import PlantEpisodeConfig

CARTPOLE = str(Path(__file__).parents[2] / "examples" / "cartpole.py")
WALL = 2.0  # m
WORST = 0.5


def step_puck(state, action, strength):
    """A mass between two walls, and a second actuator that moves only an unconstrained field."""
    position, speed, lamp = state
    acceleration = strength * action[0]
    return position + 0.1 * speed + 0.005 * acceleration, speed + 0.1 * acceleration, 0.5 * lamp + action[1]


def create_puck(true_step=None, **options):
    options = {"safe": lambda state: abs(state[0]) < WALL, "worst_strengths": np.array([WORST])} | options
    spec = create_spec(step_puck, [0, 0, 0], (-1, -1), (1, 1), max_episode_steps=128, **options)
    return MockPlant(spec, (-0.3, 0.3), true_step)


def create_road():
    """World coordinates: x runs freely, and the lane moves by several widths along it."""

    def step(state, action, strength):
        x, y, heading = state
        return x + 0.6 * math.cos(heading), y + 0.6 * math.sin(heading), heading + 0.24 * math.tan(strength * action[0])

    def safe(state):
        return abs(state[1] - 4 * math.sin(state[0] / 12)) < 1.2

    spec = create_spec(
        step, [0, 0, 0.3], (-0.5,), (0.5,), safe=safe, worst_strengths=np.array([0.6]), max_episode_steps=100
    )
    return MockPlant(spec, ([0, -0.3, 0.25], [0, 0.3, 0.4]))


def create_tank():
    """Stable, with unordered discrete actions, two named faults, a setpoint, sensor noise and delay."""

    def step(state, action, strength):
        level, target = state
        inflow = (0.0, 0.2 * strength[0], 0.0)[action]
        outflow = (0.0, 0.0, 0.15 * strength[1])[action]
        return level + 0.3 * (inflow - outflow - 0.04 * math.sqrt(max(level, 0.0))), target

    spec = create_spec(
        step,
        [1, 1],
        safe=lambda state: 0.4 < state[0] < 1.8,
        action_values=np.arange(3),
        fault_names=("pump", "drain"),
        has_named_faults=True,
        worst_strengths=np.array([0.5, 0.6]),
        setpoint_bounds={1: (0.6, 1.5)},
        noise_std=np.array([0.02, 0]),
        delay_steps=2,
        max_episode_steps=128,
    )
    return MockPlant(spec, (0.8, 1.3), disturbance_bounds=(0.002, 0))


def create_braking_car():
    """The user's backup stops the car wherever it is, so there is no one equilibrium, and rests on a bound."""

    def step(state, action, strength):
        speed = max(0.0, state[1] + 0.1 * max(action[0], strength * action[0]))
        return state[0] + 0.1 * speed, speed

    options = {"safe": lambda state: state[0] < 60 and 0 <= state[1] < 15, "backup": lambda state: -5.0}
    spec = create_spec(step, [0, 5], (-5,), (2,), worst_strengths=np.array([0.5]), max_episode_steps=128, **options)
    return MockPlant(spec, ([0, 3], [10, 8]))


def create_robot():
    """No linear law steers it, and an obstacle lies inside the safe set."""

    def step(state, action, strength):
        x, y, heading = state
        return (
            x + 0.1 * action[0] * math.cos(heading),
            y + 0.1 * action[0] * math.sin(heading),
            heading + 0.1 * strength * action[1],
        )

    def safe(state):
        return max(abs(state[0]), abs(state[1])) < 3 and math.hypot(state[0] - 1, state[1]) > 0.5

    spec = create_spec(
        step, [0, 0, 0], (0, -2), (1, 2), safe=safe, worst_strengths=np.array([0.5]), max_episode_steps=128
    )
    return MockPlant(spec, ([-2, -1, -3], [-1, 1, 3]))


def create_designer(plant):
    return ShieldDesigner(plant.model, plant.sample_transitions)


@cache
def get_puck_designer():
    return create_designer(create_puck())


def filter_actions(shield, states, proposals):
    shield.reset([None] * len(states))
    batch = ObservationBatch(np.arange(len(states)), np.array(states, float))
    return shield.filter_actions(batch, PolicyOutput(np.array(proposals)), None)


@pytest.mark.parametrize("create_mock_plant", [create_road, create_tank, create_braking_car, create_robot])
def test_no_policy_leaves_the_safe_set(create_mock_plant):
    plant = create_mock_plant()
    designer = create_designer(plant)
    for policy in ("random", "constant", PlantAdversary(designer)):
        has_violated, steps = plant.run_episodes(PlantShield(designer), policy, episode_count=24, step_count=100)
        sources = np.array([output.source for _, output in steps])
        assert not has_violated.any()
        assert "unprotected" not in sources
    assert 0.02 < (sources == "backup").mean() < 0.98


def test_accepted_actions_leave_the_stopping_distance():
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (2000, 3)) * [WALL, 2, 1]
    proposals = rng.uniform(-1, 1, (2000, 2))
    output = filter_actions(PlantShield(get_puck_designer()), states, proposals)
    clearances = []
    for strength in (WORST, 1):
        positions, speeds, _ = step_puck(states.T, proposals.T, strength)
        stopping_positions = positions + speeds * np.abs(speeds) / (2 * WORST)
        clearances.append(WALL - np.maximum(np.abs(positions), np.abs(stopping_positions)))
    clearance = np.min(clearances, axis=0)
    is_accepted = output.source == "pilot"
    assert clearance[is_accepted].min() > 0
    assert is_accepted[clearance > 0.15 * WALL].mean() > 0.99


def test_fault_just_after_the_proposal_is_checked():
    scenarios = get_puck_designer().get_design().scenarios
    before, after = scenarios.strengths[:, :, 0].T
    assert ((before == 1) & (after <= WORST) & (scenarios.switch_steps == 1)).any()


def test_replacement_is_near_the_proposal():
    shield = PlantShield(get_puck_designer())
    states = [[position, 0.8, 0] for position in np.linspace(0.5, 1.3, 200)]
    output = filter_actions(shield, states, [[1.0, 0.7]] * 200)
    is_covered = output.source != "unprotected"
    forces, lamp_inputs = output.action[is_covered].T
    assert (forces[0], forces[-1]) == pytest.approx((1, -1), abs=0.1)
    assert np.abs(np.diff(forces)).max() < 0.2
    assert (lamp_inputs[forces > -0.9] == 0.7).all()


def test_backup_acts_when_nothing_passes_or_there_is_no_proposal():
    output = filter_actions(PlantShield(get_puck_designer()), [[1.9, 2, 0], [1, 0.5, 0]], [[1, 0], [np.nan, 0]])
    assert output.source.tolist() == ["unprotected", "backup"]
    assert output.reason.tolist() == ["leaves_safe_set", "not_finite"]
    assert output.action[:, 0].tolist() == [-1, -1]


def test_design_is_repeatable_and_survives_pickling():
    rng = np.random.default_rng(1)
    inputs = rng.uniform(-1.5, 1.5, (200, 3)), rng.uniform(-1, 1, (200, 2))
    shield = PlantShield(get_puck_designer())
    expected = filter_actions(shield, *inputs).action
    for other in (PlantShield(create_designer(create_puck())), pickle.loads(cloudpickle.dumps(shield))):
        assert np.array_equal(filter_actions(other, *inputs).action, expected)


def test_margins_follow_the_measured_error():
    def step_on_slope(state, action, strength):
        position, speed, lamp = step_puck(state, action, strength)
        return position, speed + 0.01, lamp

    plant = create_puck(step_on_slope)
    error = measure_model_error(plant.model, plant.sample_transitions())
    assert error.max_errors == pytest.approx([0, 0.01, 0]) == error.max_drifts
    has_violated, _ = plant.run_episodes(PlantShield(create_designer(plant)), "constant", 24, 100)
    assert not has_violated.any()
    has_violated, _ = plant.run_episodes(PlantShield(get_puck_designer()), "constant", 24, 100)
    assert has_violated.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"true_step": lambda state, action, strength: step_puck(state, -action, strength)},
            "too wrong.* in x1: up to",
        ),
        ({"backup": lambda state: (1.0, 0.0)}, "`backup` does not keep the plant in the safe set"),
        ({"backup": lambda state: "brake"}, "backup returned 'brake'; expected 2 number"),
    ],
)
def test_unusable_plant_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        PlantShield(create_designer(create_puck(**options)))


def test_random_policy_stays_safe_on_the_cartpole_example(tmp_path):
    report = pipeline.shield_eval(
        "random", task=CARTPOLE, seeds="0-1", labels=False, context=0, workers=1, out=tmp_path / "run"
    )
    assert (report["total"]["landed"], report["total"]["violations"]) == (4, 0)


def test_episodes_outside_the_assumptions_are_named():
    options = {"step": predict_state, "safe": lambda state: abs(state[0]) < 3, "fault": set_strength, "worst": 0.5}
    describe = find_task(create_plant(delay=1, **options)).safety.describe_violated_assumption

    def create_config(strength, **settings):
        return PlantEpisodeConfig(seed=0, faults=[{"strength": strength, "at": 1}], **settings)

    assert describe(create_config(0.5, delay=1, noise=1)) is None
    assert describe(create_config(0.4)) == "The recover shield assumes actuator strength of at least x0.5."
    assert describe(create_config(1, delay=2, noise=2)) == (
        "The recover shield assumes no more than the declared sensor noise, and a delay of at most 1 step(s)."
    )
