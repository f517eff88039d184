import numpy as np
import pytest
from gymnasium.envs.box2d import lunar_lander
from rollout_utils import build_episode_set

from lunar_pilot.core.episode import Fault
from lunar_pilot.worlds.arcade.simulator import Start
from lunar_pilot.worlds.arcade.training import ArcadeTrainingSimulator
from lunar_pilot.worlds.gym import training
from lunar_pilot.worlds.gym.conditions import GymEpisodeConfig
from lunar_pilot.worlds.gym.world import LunarLanderEpisode

FIRST_INDEX = np.zeros(1, dtype=np.int64)
FAULTS = (Fault(strength=0.8, at=0.5), Fault(part="turn", strength=0.7, at=0.2))


@pytest.mark.parametrize(("seed", "wind"), [(0, 0), (1, 0), (2, 0), (3, 0), (4, 5)])
def test_gym_training_simulator_follows_gymnasium(seed, wind):
    config = GymEpisodeConfig(seed=seed, wind=wind, faults=FAULTS)
    reference = LunarLanderEpisode(config)
    exact = training.GymTrainingSimulator(training.VELOCITY_ITERATIONS)
    fast = training.GymTrainingSimulator()
    exact.reset([config])
    fast.reset([config])
    total_reward = 0.0
    while not reference.done:
        action = lunar_lander.heuristic(reference.env, reference.observation)
        reference.step(action)
        transition = exact.step(FIRST_INDEX, FIRST_INDEX + action)
        total_reward += transition.reward[0] + training.compute_near_miss_costs(transition.observation)[0]
        np.testing.assert_allclose(transition.observation[0], reference.observation, atol=1e-6)
        assert transition.done[0] == reference.done
        if reference.step_count <= 50:
            observation = fast.step(FIRST_INDEX, FIRST_INDEX + action).observation[0]
            np.testing.assert_allclose(observation, reference.observation, atol=1e-2)
    assert exact.get_episode_results()[0]["outcome"] == reference.get_result()["outcome"]
    offset_cost = 100 * min(abs(reference.observation[0]), 0.2)
    expected_cost = reference.fuel_used + offset_cost + training.STEP_COST * reference.step_count
    assert total_reward == pytest.approx(-expected_cost)


def test_arcade_training_reward_is_minus_the_fuel_burned():
    simulator = ArcadeTrainingSimulator()
    simulator.reset(build_episode_set("0").sample_configs()[:1])
    rewards = [simulator.step(FIRST_INDEX, FIRST_INDEX + action).reward[0] for action in (3, 4, 5, 8)]
    assert rewards == pytest.approx([0, -0.065, -0.13, -0.138])


def test_gym_near_misses_cost_only_near_the_pad_or_the_edge():
    observations = np.zeros((4, 8))
    observations[1, 1] = -(0.6 - 1 / 3) / training.HALF_HEIGHT  # the hull's base is on the pad
    observations[2, :2] = 0.5, -0.2  # in a valley
    observations[3, :2] = -1, 1
    expected_costs = [0, training.CLEARANCE_COST, 0, training.EDGE_COST]
    assert training.compute_near_miss_costs(observations) == pytest.approx(expected_costs)


def test_arcade_touchdown_costs_more_near_its_limits():
    config = build_episode_set("0").sample_configs()[0]
    pad = config.map.pads[config.pad]
    gentle = {"x": pad.centre, "y": pad.height + 8.01, "vy": -1}
    changes = [{}, {"vy": -2.8}, {"vx": 1.9}, {"tilt": 7.5}, {"x": pad.right - 8.5}]
    simulator = ArcadeTrainingSimulator()
    simulator.reset([config.model_copy(update={"start": Start(**gentle | change)}) for change in changes])
    gentle_reward, *rewards = simulator.step(np.arange(len(changes)), np.full(len(changes), 3)).reward
    assert all(result["on_target"] for result in simulator.get_episode_results())
    assert max(rewards) < gentle_reward - 5
