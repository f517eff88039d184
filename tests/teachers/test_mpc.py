import copy
import itertools

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from rollout_utils import build_episode_set, run_policy

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.teachers import beam
from lunar_pilot.teachers.arcade.mpc import MPC_CONFIGS, ArcadeMpc
from lunar_pilot.worlds.arcade.distribution import ArcadeDistribution
from lunar_pilot.worlds.arcade.maps import MAPS, Map, generate_random_map
from lunar_pilot.worlds.arcade.simulator import ArcadeSimulator

MAP_NAMES = st.sampled_from(list(MAPS))
PAD_INDICES = st.integers(0, 2)
SEEDS = st.integers(0, 2**32)


def sample_state(map_name, pad, seed):
    """Return a state near the pad, near a hill or high up. NumPy draws it, because round numbers cause exact ties."""
    rng = np.random.default_rng(seed)
    x = MAPS[map_name].pads[pad].centre + rng.normal() * rng.choice([10, 60])
    y = MAPS[map_name].get_height_under_hull(x) + 8 + rng.exponential(rng.choice([3, 100]))
    vx = rng.normal() * 3
    vy = rng.normal() * 3 - 1
    return reference.LanderState(x, y, vx, vy, rng.uniform(-1, 1) * rng.choice([10, 180]))


def query_published_mpc(map_name, pad, state, **overrides):
    teacher = ArcadeMpc(copy.replace(MPC_CONFIGS["mpc-published"], **overrides))
    teacher.reset([ArcadeDistribution(map=MAPS[map_name]).sample_config(0, pad, "").create_context()])
    observations = np.array([[state.x, state.y, state.vx, state.vy, state.tilt, 100, 0]])
    output = teacher.select_actions(ObservationBatch(np.array([0]), observations))
    return output.action[0], output.costs[0]


def collect_mpc_outcomes(configs):
    simulator = ArcadeSimulator()
    for _ in run_episodes(simulator, configs, Controller(ArcadeMpc(MPC_CONFIGS["mpc"]), NoShield(), None)):
        pass
    return {result["outcome"] for result in simulator.get_episode_results()}


@given(MAP_NAMES, PAD_INDICES, SEEDS)
def test_plan_costs_match_the_reference(map_name, pad, seed):
    state = sample_state(map_name, pad, seed)
    reference_teacher = reference.Teacher(reference.MAPS[map_name], pad)
    action, costs = query_published_mpc(map_name, pad, state)
    assert costs[action] == pytest.approx(reference_teacher.search_plan(state)[1], rel=1e-8, abs=1e-8)
    other_action = (action + 4) % 9
    _, expected_cost = reference_teacher.search_plan(state, first_action=other_action)
    assert costs[other_action] == pytest.approx(expected_cost, rel=1e-8, abs=1e-8)


@given(MAP_NAMES, PAD_INDICES, SEEDS, st.sampled_from([0.0, 8.0]))
def test_a_wide_beam_matches_exhaustive_search(map_name, pad, seed, switching):
    state = sample_state(map_name, pad, seed)
    reference_teacher = reference.Teacher(reference.MAPS[map_name], pad)
    plans = np.array(list(itertools.product(range(9), repeat=3)))
    nodes = np.tile([state.x, state.y, state.vx, state.vy, state.tilt], (len(plans), 1))
    total_costs = np.zeros(len(plans))
    has_ended = np.zeros(len(plans), dtype=bool)
    last_actions = 3
    for actions in plans.T:
        nodes = reference_teacher.predict_step(nodes, actions)
        stage_costs, is_terminal = reference_teacher.compute_stage_costs(nodes, actions)
        changes = sum(abs(table[actions] - table[last_actions]) for table in (reference.TURN / 2, reference.THROTTLE))
        total_costs += ~has_ended * (stage_costs + ~is_terminal * 0.2 * switching * changes)
        has_ended |= is_terminal
        last_actions = actions
    _, costs = query_published_mpc(map_name, pad, state, horizon=3, beam=81, switching=switching)
    assert costs == pytest.approx(total_costs.reshape(9, -1).min(axis=1), rel=1e-8, abs=1e-8)


@given(st.lists(st.sampled_from([0.0, 1.0, 2.5, 1000.0]) | st.integers(0, 10**6), min_size=1, max_size=300), st.data())
def test_node_selection_equals_a_truncated_stable_sort(costs, data):
    node_count = len(costs)
    keep_count = data.draw(st.integers(1, node_count))
    beams = np.array([costs, costs[::-1]])
    nodes = np.zeros((beam.STATE, beams.size))
    nodes[beam.TOTAL_COST] = beams.ravel()
    selected = np.zeros(beams.size + 1, dtype=np.int64)
    beam.select_best_nodes(nodes, 2, node_count, keep_count, np.empty(beams.size, dtype=np.int64), selected)
    expected = np.sort(np.argsort(beams, kind="stable")[:, :keep_count]) + np.array([[0], [node_count]])
    assert selected[: 2 * keep_count].tolist() == expected.ravel().tolist()


def test_published_estimator_and_episode_match_the_reference():
    terrain = reference.MAPS["classic"]
    episode_set = build_episode_set("7", faults="0.4")
    episodes, steps = run_policy("mpc-published", episode_set, "cost", teacher="mpc-published", indices=slice(0, 1))
    state = reference.sample_start(terrain, 7, 0)
    reference_teacher = reference.Teacher(terrain, 0)
    for step, action in enumerate(steps["executed"]):
        if step % 10 == 0:
            assert steps["costs"][step][action] == pytest.approx(reference_teacher.search_plan(state)[1], abs=1e-6)
        previous_state = copy.copy(state)
        reference.step_lander(terrain, state, action, 0.4 if step >= 50 else 1.0)
        reference_teacher.update_estimate(previous_state, action, state)
    assert episodes["outcome"] == [state.outcome] == ["landed"]


@pytest.mark.parametrize(
    ("policy", "expected_counts"),
    [("mpc-published", [30, 30, 30]), ("mpc-fixed", [30, 30, 0]), ("feedback", [30, 18, 0])],
)
def test_landing_counts_on_the_published_protocol(policy, expected_counts):
    episodes, _ = run_policy(policy, build_episode_set("3000-3009", faults="1,0.7,0.4"))
    assert np.reshape(episodes["landed"], (3, 30)).sum(axis=1).tolist() == expected_counts


def test_only_the_conservative_mpc_lands_after_a_late_fault():
    episode_set = build_episode_set("0-4", faults="0.4", fault_at="20-25")
    assert not any(run_policy("mpc-published", episode_set)[0]["landed"])
    assert all(run_policy("mpc", episode_set)[0]["landed"])


@pytest.mark.parametrize(
    "scenario", ["ridges", "random-anywhere", "gradual", "repeated", "weak-turn", "noise", "delay"]
)
def test_mpc_lands_in_harder_scenarios(scenario):
    episodes, _ = run_policy("mpc", build_episode_set("0-3", scenario=scenario))
    assert all(episodes["landed"])


def test_mpc_lands_on_narrow_pads():
    distributions = [ArcadeDistribution(map=generate_random_map(seed, [17, 18, 20])) for seed in range(4)]
    configs = [distributions[seed].sample_config(seed, pad, "") for seed in range(4) for pad in range(3)]
    assert collect_mpc_outcomes(configs) == {"landed"}


@pytest.mark.parametrize("wall_height", [600, 725])
def test_mpc_crosses_a_tall_wall(wall_height):
    terrain = Map(
        name="wall",
        points=[(0, 50), (200, 50), (210, wall_height), (230, wall_height), (240, 50), (1000, 50)],
        pads=[{"left": 440, "right": 560, "height": 50}, {"left": 800, "right": 900, "height": 50}],
    )
    distributions = [
        ArcadeDistribution(map=terrain, start={"x": 170, "y": 100}),
        ArcadeDistribution(map=terrain, start={"x": 100, "y": 450, "vy": -8}, faults=[{"strength": 0.4, "at": 10}]),
    ]
    configs = [distribution.sample_config(0, pad, "") for distribution in distributions for pad in range(2)]
    assert collect_mpc_outcomes(configs) == {"landed"}


def test_engine_estimate_uses_executed_actions_and_not_the_hidden_fault():
    _, steps = run_policy("random", build_episode_set("3", faults="0.5"), "cost", 5.0, indices=slice(0, 1))
    estimates = np.array([features["engine"] for features in steps["fields"]])
    assert estimates[:51] == pytest.approx(100)  # the fault starts at step 50, so step 51 is the first to observe it
    assert estimates[70:] == pytest.approx(50, abs=1)


def test_quick_takes_less_time_and_thrifty_uses_less_fuel(tmp_path):
    episodes = {}
    for objective in ("quick", "thrifty"):
        (tmp_path / "objective.toml").write_text(f'start = "middle"\nmanner = "{objective}"')
        episodes[objective], _ = run_policy("mpc", build_episode_set("0-4", scenario=tmp_path / "objective.toml"))
        assert all(episodes[objective]["landed"])
    assert sum(episodes["quick"]["seconds"]) < sum(episodes["thrifty"]["seconds"])
    assert sum(episodes["quick"]["fuel_used"]) > sum(episodes["thrifty"]["fuel_used"])
