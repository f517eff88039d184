import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.envs.box2d import lunar_lander
from PIL import Image
from reference_lunar_lander import replay_actions
from rollout_utils import GYM, build_episode_set, run_policy

from lunar_pilot.core.episode import Fault
from lunar_pilot.worlds.gym.conditions import GymEpisodeConfig
from lunar_pilot.worlds.gym.world import LunarLanderEpisode


def run_heuristic(config):
    """Run Gymnasium's own policy. Return the episode, its observations and its actions."""
    episode = LunarLanderEpisode(config)
    observations = []
    actions = []
    while not episode.done:
        observations.append(episode.observation.tolist())
        actions.append(lunar_lander.heuristic(episode.env, episode.observation))
        episode.step(actions[-1])
    return episode, observations, actions


@pytest.mark.parametrize("policy_name", ["mpc", "mpc-fixed", "random", "constant:2"])
def test_the_reference_replays_recorded_actions_to_the_same_result(policy_name):
    """Episodes with and without a fault share a batch, so this also shows that a fault affects only its own."""
    episodes, steps = run_policy(policy_name, build_episode_set("1-3", GYM, faults="1,0.7"), task=GYM)
    for index, (seed, strength) in enumerate(zip(episodes["seed"], episodes["fault"], strict=True)):
        actions = np.array(steps["executed"])[np.equal(steps["flight"], index)].tolist()
        expected = replay_actions(actions, seed, strength)
        actual = [episodes[name][index] for name in ("landed", "rested", "return", "decisions")]
        assert actual == [expected.passed, expected.rested, expected.episode_return, len(expected.observations)]


def test_faults_in_concurrent_threads_equal_scaling_gymnasiums_constants():
    power_names = {"engine": "MAIN_ENGINE_POWER", "turn": "SIDE_ENGINE_POWER"}
    faults = [Fault(part=part, strength=strength, at=2) for part in power_names for strength in (1, 0.83, 0.31, 0)]
    configs = [GymEpisodeConfig(seed=5, faults=(fault,)) for fault in faults]
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # switches threads in the middle of steps
    try:
        with ThreadPoolExecutor(len(configs)) as executor:
            results = list(executor.map(run_heuristic, configs))
    finally:
        sys.setswitchinterval(switch_interval)
    assert len({episode.episode_return for episode, _, _ in results}) == len(faults) - 1
    for fault, (_, observations, actions) in zip(faults, results, strict=True):
        assert observations == replay_actions(actions, 5, fault.strength, power_names[fault.part]).observations


def test_an_episodes_box2d_world_is_freed_without_the_garbage_collector():
    episode, _, _ = run_heuristic(GymEpisodeConfig(seed=0))
    world_reference = weakref.ref(episode.env.world)
    gc.disable()
    try:
        del episode
        assert world_reference() is None
    finally:
        gc.enable()


def test_gymnasiums_heuristic_gets_the_reference_counts_and_several_outcomes():
    results = [run_heuristic(GymEpisodeConfig(seed=seed))[0].get_result() for seed in range(200, 250)]
    assert sum(result["on_target"] for result in results) == 25
    assert sum(result["rested"] for result in results) == 40
    assert {result["outcome"] for result in results} >= {"landed", "one_leg", "off_pad"}


def test_a_centred_start_drifts_only_with_wind():
    def measure_vx_change(wind):
        episode = LunarLanderEpisode(GymEpisodeConfig(seed=4, start="centred", wind=wind))
        assert abs(episode.observation[0]) < 0.02
        initial_vx = episode.observation[2]
        for _ in range(20):
            episode.step(0)
        return abs(episode.observation[2] - initial_vx)

    assert measure_vx_change(wind=0) < 0.002
    assert measure_vx_change(wind=15) > 0.01


@pytest.mark.parametrize("seed", range(3))
def test_the_camera_matches_gymnasiums_renderer(seed):
    episode = LunarLanderEpisode(GymEpisodeConfig(seed=seed))
    actual_frames = []
    expected_frames = []
    for _ in range(2):
        for _ in range(25):
            episode.step(1)
        actual_frames.append(episode.camera.render_frame())
        episode.env.render_mode = "rgb_array"
        image = Image.fromarray(episode.env.render()).convert("L").resize((84, 84), Image.Resampling.BOX)
        episode.env.render_mode = None
        expected_frames.append(np.ravel(image) / 255)
    assert np.abs(actual_frames[0] - expected_frames[0]).mean() < 0.005
    # The lander covers 1% of a frame, so also compare the change between frames.
    assert np.corrcoef(np.subtract(*actual_frames), np.subtract(*expected_frames))[0, 1] > 0.95
