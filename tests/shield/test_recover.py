from collections import Counter

import adversarial_search
import boundary
import guarantee
import numpy as np
import pytest
from rollout_utils import ARCADE, build_episode_set, run_policy

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.shield.arcade import ArcadeBackup
from lunar_pilot.shield.arcade_check import VIOLATION_NAMES
from lunar_pilot.shield.arcade_estimator import POSITION_ERROR, VX_ERROR, BoundedErrorEstimator
from lunar_pilot.teachers.simple import RandomPolicy
from lunar_pilot.worlds.arcade.distribution import ArcadeDistribution
from lunar_pilot.worlds.arcade.maps import Map
from lunar_pilot.worlds.arcade.physics import TILT, VX
from lunar_pilot.worlds.arcade.simulator import ArcadeSimulator

FLAT_MAP = "map = {{ points = [[0, 50], [1000, 50]], pads = [{{ left = {left}, right = {right}, height = 50 }}] }}"


def build_flat_episode_set(directory, left, right, seeds="20", **options):
    (directory / "flat.toml").write_text(FLAT_MAP.format(left=left, right=right))
    return build_episode_set(seeds, scenario=directory / "flat.toml", **options)


@pytest.mark.parametrize("policy", ["random", "worst", "constant:0", "constant:3", "constant:5", "constant:8"])
def test_recover_lands_any_policy(policy):
    episode_set = build_episode_set("10", scenario="classic,random-maps", faults="0.4,random", fault_at="0-170")
    episodes, steps = run_policy(policy, episode_set, "recover")
    assert all(episodes["landed"])
    columns = map(steps.get, ("proposed", "executed", "source", "reason"))
    for proposed, executed, source, reason in zip(*columns, strict=True):
        assert (reason is None and proposed == executed) if source == "pilot" else reason in VIOLATION_NAMES[1:]


def test_recover_vetoes_mpc_only_at_a_steep_tilt():
    episodes, steps = run_policy("mpc", build_episode_set("0-4"), "recover")
    # From a few starts `mpc` tilts beyond 70 degrees, which a turn fault could make unrecoverable.
    is_vetoed = np.not_equal(steps["proposed"], steps["executed"])
    assert (np.abs(np.array(steps["observation"])[is_vetoed, TILT]) > 65).all()
    assert sum(episodes["vetoes"]) < 0.002 * sum(episodes["decisions"])


@pytest.mark.parametrize("policy", ["constant:3", "constant:5"])
@pytest.mark.parametrize(("left", "right"), [(490, 510), (491.5, 508.5), (0, 20)])
def test_recover_lands_on_a_narrow_pad(policy, left, right, tmp_path):
    episodes, steps = run_policy(policy, build_flat_episode_set(tmp_path, left, right, faults="0.4,1"), "recover")
    assert episodes["outcome"] == ["landed", "landed"]
    assert steps["source"].count("pilot") > 100


def test_teacher_acts_unprotected_on_a_pad_below_the_minimum_width(tmp_path):
    episodes, steps = run_policy("random", build_flat_episode_set(tmp_path, 491.6, 508.4, faults="1"), "recover")
    assert set(steps["source"]) == {"unprotected"}
    assert episodes["landed"] == [True]


def test_teacher_acts_unprotected_until_an_action_passes(tmp_path):
    (tmp_path / "low_fuel.toml").write_text("fuel = 25")
    episode_set = build_episode_set("0", scenario=tmp_path / "low_fuel.toml", faults="1")
    episodes, steps = run_policy("constant:3", episode_set, "recover", indices=slice(0, 1))
    assert (steps["source"][0], steps["reason"][0]) == ("unprotected", "fuel")
    assert steps["executed"][0] == steps["teacher"][0]
    assert 0 < episodes["unprotected"][0] < episodes["decisions"][0]
    assert episodes["landed"] == [True]


@pytest.mark.parametrize(
    ("state", "expected_violation"),
    [
        ((500, 300, 0, -5, 0, 100, 0), "safe"),
        ((500, 300, 0, -16, 0, 100, 0), "hard_landing"),  # braking takes 40 m at full strength, and 340 m at x0.4
        ((300, 140, 0, -8, 0, 100, 0), "terrain"),
        ((950, 500, 15, 0, 0, 100, 0), "out_of_bounds"),
        ((500, 300, 0, -5, 0, 10, 0), "fuel"),
        ((500, 300, 0, -5, 0, 100, 160), "time"),
        ((500, 600, 0, 0, 90, 100, 0), "swerving"),
    ],
)
def test_check_names_the_violation(state, expected_violation):
    backup = ArcadeBackup()
    backup.reset([ArcadeDistribution().sample_config(0, 1, "").create_context()])
    indices = np.array([0])
    codes = backup.check_recoverability(ObservationBatch(indices, np.array([state], float)), indices, np.array([5]))
    assert VIOLATION_NAMES[codes[0]] == expected_violation


def build_flat_map(pad_width):
    return Map(name="flat", points=[(0, 50), (1000, 50)], pads=[{"left": 500, "right": 500 + pad_width, "height": 50}])


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"faults": [{"strength": 0.4, "at": 5}, {"part": "turn", "strength": 0.3, "at": 5}], "delay": 1}, None),
        ({"map": build_flat_map(17)}, None),
        ({"map": build_flat_map(23), "noise": 2}, None),
        ({"faults": [{"strength": 0.39, "at": 5}]}, "engine"),
        ({"faults": [{"part": "turn", "strength": 0.29, "at": 5}]}, "turn rate"),
        ({"noise": 2.1}, "noise is above 2"),
        ({"map": build_flat_map(16.9)}, "narrower"),
        ({"map": build_flat_map(19.9), "noise": 1}, "narrower"),
    ],
)
def test_violated_assumption_is_described(options, expected_text):
    description = ARCADE.safety.describe_violated_assumption(ArcadeDistribution(**options).sample_config(0, 0, ""))
    assert description is None if expected_text is None else expected_text in description


def test_estimation_errors_match_their_bounds_through_a_hidden_fault():
    configs = [
        ArcadeDistribution(noise=noise, faults=[{"strength": 0.4, "at": 4}]).sample_config(seed, 1, "")
        for noise in (2, 0)
        for seed in range(40)
    ]
    simulator = ArcadeSimulator()
    estimator = BoundedErrorEstimator()
    estimator.reset([config.create_context() for config in configs])
    indices = np.arange(80)
    observations = simulator.reset(configs)
    errors_in_sigmas = []
    vx_errors_in_sigmas = []
    for step in range(60):
        estimates = estimator.estimate_state(ObservationBatch(indices, observations))
        # The last 40 episodes repeat the first 40 with exact sensors.
        np.testing.assert_array_equal(estimates[40:, :7], observations[40:])
        errors_in_sigmas.append(4.5 * (estimates[:40, :2] - observations[40:, :2]) / estimates[:40, [POSITION_ERROR]])
        vx_errors_in_sigmas.append(4.5 * (estimates[:40, VX] - observations[40:, VX]) / estimates[:40, VX_ERROR])
        transition = simulator.step(indices, np.full(80, (5, 5, 2, 8, 3)[step % 5]))
        estimator.observe_transition(transition)
        observations = transition.observation
    assert np.std(errors_in_sigmas) == pytest.approx(1, abs=0.15)
    assert np.abs(errors_in_sigmas).max() < 4.5
    assert estimates[0, POSITION_ERROR] < 1
    assert 0.5 < np.std(vx_errors_in_sigmas) < 1
    assert np.abs(vx_errors_in_sigmas).max() < 4.5
    assert np.median(estimates[:40, VX_ERROR]) < 0.6  # the sensor's own bound is 0.9 m/s


def test_lazy_teacher_shield_executes_the_same_actions_as_recover():
    episode_set = build_episode_set("3", faults="0.5")
    _, steps = run_policy("random", episode_set, "recover", indices=slice(0, 1))
    controller = Controller(RandomPolicy(ARCADE.actions), guarantee.LazyTeacherShield(is_hostile=False), None)
    records = run_episodes(ArcadeSimulator(), episode_set.sample_configs()[:1], controller)
    assert [record.shield_output.action[0] for record in records] == steps["executed"]
    assert "teacher" in steps["source"]


def test_recover_lands_on_random_maps_with_weak_turn_noise_and_delay():
    episodes = guarantee.run_batch("held", range(14), is_teacher_hostile=True)
    assert Counter(outcome for *_, is_protected, outcome in episodes if is_protected) == {"landed": 14}


def test_backup_lands_from_the_boundary_of_the_accepted_states():
    outcomes = Counter(outcome for _, outcome in boundary.replay_cases(boundary.find_boundary_cases(range(300))))
    assert outcomes["landed"] == outcomes.total() > 400


def test_adversarial_search_finds_no_loss_on_arcade():
    trials = adversarial_search.search_episodes(adversarial_search.create_arcade_problem(), 0, 12, 2)
    assert len(trials) > 15
    assert {trial.outcome for trial in trials} == {"landed"}


def test_adversarial_search_finds_losses_when_the_check_is_disabled(monkeypatch):
    monkeypatch.setattr(ArcadeBackup, "check_recoverability", lambda self, batch, indices, actions: 0 * indices)
    trials = adversarial_search.search_episodes(adversarial_search.create_arcade_problem(), 0, 12, 1)
    assert trials[0].margin < 0


def test_adversarial_search_measures_gym():
    trials = adversarial_search.search_episodes(adversarial_search.create_gym_problem(), 0, 3, 2)
    assert len(trials) == 6
    assert all((trial.margin > 0) == (trial.outcome == "landed") for trial in trials)
