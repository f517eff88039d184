from pathlib import Path

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from rollout_utils import build_episode_set

from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.distribution import ArcadeDistribution
from lunar_pilot.worlds.arcade.env import ArcadeEnv
from lunar_pilot.worlds.arcade.maps import MAPS, generate_random_map
from lunar_pilot.worlds.arcade.simulator import SENSOR_SIGMA, ArcadeSimulator
from lunar_pilot.worlds.faults import FaultRange

RECORDINGS = np.load(Path(__file__).parents[1] / "fixtures/trajectories.npz")
CASE_INDICES = range(len(RECORDINGS) // 3)
ABOVE_MIDDLE_PAD = ArcadeDistribution(start={"x": 500, "y": 28.5})


def replay_actions(config, actions):
    simulator = ArcadeSimulator()
    observations = [simulator.reset([config])[0]]
    for action in actions:
        transition = simulator.step(np.array([0]), np.array([action]))
        observations.append(transition.observation[0])
        if transition.done[0]:
            break
    return np.array(observations), simulator.get_episode_results()[0]


@pytest.mark.parametrize("case_index", CASE_INDICES)
def test_every_substep_matches_the_reference(case_index):
    map_name, seed, pad, fuel, strength, outcome = RECORDINGS[f"case{case_index}"]
    actions = RECORDINGS[f"commands{case_index}"]
    expected_states = RECORDINGS[f"ticks{case_index}"]
    faults = [FaultRange(strength=float(strength), at=10)]
    distribution = ArcadeDistribution(map=MAPS[map_name], fuel=float(fuel), faults=faults)
    observations, result = replay_actions(distribution.sample_config(int(seed), int(pad), ""), actions)

    assert result["outcome"] == outcome
    assert round(result["seconds"] / physics.SUBSTEP_SECONDS) == len(expected_states)
    step_end_indices = np.minimum(10 * np.arange(1, len(observations)), len(expected_states)) - 1
    np.testing.assert_allclose(observations[1:, :6], expected_states[step_end_indices], atol=1e-8)
    state = observations[0].copy()
    for substep, expected_state in enumerate(expected_states):
        physics.integrate_substep(state, actions[substep // 10], float(strength) if substep >= 500 else 1.0, 1.0)
        assert np.abs(state[:6] - expected_state).max() < 1e-8


def test_recordings_cover_every_published_outcome_and_an_empty_tank():
    outcomes = {RECORDINGS[f"case{index}"][-1] for index in CASE_INDICES}
    assert outcomes == {"landed", "crashed", "out_of_bounds", "timeout"}
    assert any(RECORDINGS[f"ticks{index}"][-100, physics.FUEL] == 0 for index in CASE_INDICES)


@given(st.integers(0, 10**9), st.floats(8, 992))
def test_random_maps_are_valid_and_their_heights_match_the_reference(seed, x):
    terrain = generate_random_map(seed)
    reference_map = reference.Map(*zip(*terrain.points, strict=True), ())
    assert terrain.get_height_under_hull(x) == pytest.approx(reference_map.get_height_under_hull(np.array(x)))
    assert len(terrain.pads) == 3
    assert generate_random_map(seed) == terrain != generate_random_map(seed + 1)
    assert [pad.right - pad.left for pad in generate_random_map(seed, [17, 20.5, 120]).pads] == [17, 20.5, 120]


def test_random_faults_follow_their_distribution():
    configs = build_episode_set("0-999").sample_configs()
    strengths, times = np.array([(fault.strength, fault.at) for config in configs for fault in config.faults]).T
    assert len(strengths) / len(configs) == pytest.approx(0.8, abs=0.025)
    assert np.quantile(strengths, [0, 0.5, 1]) == pytest.approx([0.4, 0.7, 1], abs=0.02)
    assert np.quantile(times, [0, 0.5, 1]) == pytest.approx([0, 30, 60], abs=2)


def test_delay_noise_and_a_turn_fault_have_their_documented_effects():
    def collect_observations(actions, **options):
        return replay_actions(ArcadeDistribution(**options).sample_config(1, 1, ""), actions)[0]

    actions = np.random.default_rng(0).integers(9, size=60).tolist()
    delayed_actions = [physics.NOOP_ACTION, *actions[:-1]]
    np.testing.assert_array_equal(collect_observations(actions, delay=1), collect_observations(delayed_actions))
    errors = collect_observations(actions, noise=2) - collect_observations(actions)
    assert errors.std(axis=0) == pytest.approx(2 * SENSOR_SIGMA, rel=0.3)
    observations = collect_observations([6, 6], faults=[FaultRange(part="turn", strength=0.5, at=0.2)])
    assert np.diff(observations[:, physics.TILT]) == pytest.approx([6, 3])


@pytest.mark.parametrize(("pad", "expected_outcome"), [(0, "off_pad"), (1, "landed"), (2, "off_pad")])
def test_only_the_target_pad_counts_as_landed(pad, expected_outcome):
    config = ABOVE_MIDDLE_PAD.sample_config(0, pad, "")
    _, result = replay_actions(config, [physics.NOOP_ACTION] * 10)
    assert (result["outcome"], result["on_target"]) == (expected_outcome, pad == 1)

    env = ArcadeEnv()
    env.start_episode(config)
    terminated = False
    while not terminated:
        _, reward, terminated, _, info = env.step(physics.NOOP_ACTION)
    assert info == {"landed": pad == 1}
    assert reward == pytest.approx(100 if pad == 1 else -100, abs=5)
