import numpy as np
import pytest
from rollout_utils import GYM, build_episode_set, run_policy

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import Fault
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.runtime.policies import load_policy
from lunar_pilot.shield.gym import TIGHTENING_VETO_RANGE, VIOLATION_NAMES, GymBackupPolicy
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.teachers.gym.model import COAST, LEFT, MAIN, OBSERVATION_SCALE
from lunar_pilot.worlds.gym.conditions import GymEpisodeConfig, InitialState


def check_action(state, action, has_contact=False, veto_count=0):
    """Return the name of the violation. `state` is (x, y, vx, vy, tilt, spin) in m, m/s, rad and rad/s."""
    backup = GymBackupPolicy()
    backup.reset([GymEpisodeConfig(seed=0).create_context()])
    indices = np.array([0])
    batch = ObservationBatch(indices, np.array([[*(state / OBSERVATION_SCALE), has_contact, has_contact]]))
    backup.select_actions(batch)
    for _ in range(veto_count):
        backup.record_vetoes(indices)
    return VIOLATION_NAMES[backup.check_recoverability(batch, indices, np.array([action]))[0]]


@pytest.mark.parametrize(
    ("state", "action", "has_contact", "expected_violation"),
    [
        ((0, 6, 0, -4, 0, 0), COAST, False, "safe"),
        ((1, 0.2, 0, -1.5, 0, 0), COAST, False, "safe"),  # both feet are over the pad
        ((0, 2, 0, -4, 0, 0), MAIN, False, "hard_landing"),  # a x0.7 engine would reach the pad at 2.6 m/s
        ((1.1, 0.2, 1, -1.5, 0, 0), MAIN, False, "terrain"),  # a foot would slide off the pad
        ((0, 11.9, 0, 2, 0, 0), MAIN, False, "off_screen"),
        ((0, 0, 0, -0.5, 0, 0), MAIN, True, "safe"),
        ((0, 0, 0, -1.5, 0, 0), COAST, True, "waking"),
        ((0, 0, 0, 0, 0, 0), MAIN, True, "waking"),
        ((0, 0, 0, 0, 0, 0), LEFT, True, "safe"),
        ((1, 0, 0, 0, 0, 0), LEFT, True, "waking"),
    ],
)
def test_check_names_the_violation(state, action, has_contact, expected_violation):
    assert check_action(state, action, has_contact) == expected_violation


@pytest.mark.parametrize(
    ("state", "expected_violation"), [((0, 6, 0, -4, 0, 0), "hard_landing"), ((0, 1, 0, -2.3, 0, 0), "safe")]
)
def test_only_vetoes_above_the_final_braking_tighten_the_limits(state, expected_violation):
    assert check_action(state, MAIN) == "safe"
    assert check_action(state, MAIN, veto_count=TIGHTENING_VETO_RANGE[1]) == expected_violation


def test_backup_lands_from_the_fastest_accepted_descents_with_the_weakest_engine():
    configs = []
    for y in (0.5, 1, 2, 4, 8):
        vy = next(vy for vy in np.arange(-7, 0, 0.1) if check_action((0, y, 0, vy, 0, 0), MAIN) == "safe")
        # The simulator coasts for one step from `start`, which adds 0.2 m/s to the descent rate.
        start = InitialState(x=0, y=y - 0.02 * vy, vx=0, vy=vy + 0.2, tilt=0)
        configs += [GymEpisodeConfig(seed=seed, start=start, faults=(Fault(strength=0.7, at=0),)) for seed in range(8)]
    simulator = GYM.environment.create_simulator()
    for _ in run_episodes(simulator, configs, Controller(GymBackupPolicy(), NoShield(), None)):
        pass
    assert {result["outcome"] for result in simulator.get_episode_results()} == {"landed"}


@pytest.mark.parametrize(
    ("tilt", "descent_rate", "is_safe"), [(0.0, 1.8, True), (0.0, 2.9, False), (0.4, 2.5, True), (0.4, 3.8, False)]
)
def test_touchdown_limit_grows_with_the_tilt_as_in_box2d(tilt, descent_rate, is_safe):
    start = InitialState(x=0, y=0.15 + 0.55 * tilt, vx=0, vy=0.2 - descent_rate, tilt=tilt)
    configs = [GymEpisodeConfig(seed=seed, start=start, faults=(Fault(strength=0.7, at=0),)) for seed in range(4)]
    simulator = GYM.environment.create_simulator()
    for _ in run_episodes(simulator, configs, Controller(GymBackupPolicy(), NoShield(), None)):
        pass
    assert {result["outcome"] != "crashed" for result in simulator.get_episode_results()} == {is_safe}
    assert (check_action((0, start.y, 0, -descent_rate, tilt, 0), COAST) == "safe") == is_safe


def test_lander_that_rests_with_both_contact_flags_cleared_must_hop():
    assert check_action((0.5, 0, 0, 0, 0, 0), COAST) == "waking"
    assert check_action((0.5, 0, 0, 0, 0, 0), MAIN) == "safe"


@pytest.mark.parametrize("name", ["ppo", "nano"])
def test_recover_admits_an_efficient_descent(name):
    episode_set = build_episode_set("0-11", task=GYM, faults="0.7")
    episodes, _ = run_policy(load_policy(name, GYM).policy, episode_set, "recover", task=GYM)
    assert all(episodes["landed"])
    assert sum(episodes["vetoes"]) < 0.15 * sum(episodes["decisions"])
    assert np.mean(episodes["fuel_used"]) < 45
