"""Regression tests for the hardest conditions in the arcade shield's declared range."""

import copy

import boundary
import guarantee
import numpy as np

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import Fault
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.shield.arcade import ArcadeBackup
from lunar_pilot.shield.recover import SAFE
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.worlds.arcade.maps import Map, Pad
from lunar_pilot.worlds.arcade.physics import NOOP_ACTION
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, ArcadeSimulator, Start

WEAK_TURN = Fault(part="turn", strength=0.3, at=0)


def build_map(pad, left_points=(), right_points=()):
    points = (*(left_points or [(0, pad.height)]), (pad.left, pad.height), (pad.right, pad.height))
    return Map(name="test", points=(*points, *(right_points or [(1000, pad.height)])), pads=(pad,))


def run_backup(configs):
    """Return the episode results of the backup law alone, and the greatest y that any episode observes."""
    simulator = ArcadeSimulator()
    records = run_episodes(simulator, configs, Controller(ArcadeBackup(), NoShield(), None))
    max_y = max(record.batch.observation[:, 1].max() for record in records)
    return simulator.get_episode_results(), max_y


def test_backup_does_not_abort_over_the_narrowest_pad_with_noise_delay_and_weak_turn():
    terrain = build_map(Pad(left=488.5, right=511.5, height=50))
    start = Start(x=500, y=98, vy=-3)
    configs = [
        ArcadeEpisodeConfig(seed=seed, pad=0, map=terrain, start=start, noise=2, delay=1, faults=(WEAK_TURN,))
        for seed in range(200)
    ]
    results, _ = run_backup(configs)
    assert {result["outcome"] for result in results} == {"landed"}
    # A direct descent takes about 15 s, and an abort adds at least 10 s.
    assert max(result["seconds"] for result in results) < 22


def test_recover_lands_a_stalling_policy_in_those_conditions():
    [(_, condition, is_protected, outcome)] = guarantee.run_batch(
        "held", range(108527, 108528), is_teacher_hostile=True
    )
    assert (condition, is_protected, outcome) == ("engine, turn, delay, noise 2", True, "landed")


def test_a_passing_steep_tilt_clears_a_peak_whenever_the_engine_fails():
    terrain = build_map(
        Pad(left=545.2, right=576.6, height=134.9),
        left_points=[(0, 428), (385, 428), (445, 321)],
        right_points=[(601.6, 539.3), (661.6, 434.7), (761.6, 236), (1000, 236)],
    )
    heights = np.arange(560.8, 740, 2)
    config = ArcadeEpisodeConfig(seed=0, pad=0, map=terrain, start=Start(x=595.3, y=600))
    backup = ArcadeBackup()
    backup.reset([config.create_context()] * len(heights))
    indices = np.arange(len(heights))
    cases = []
    for tilt in (60, 65, 70, 75, 78.15):
        batch = ObservationBatch(indices, np.array([(595.3, y, -8.64, -0.69, tilt, 100, 0) for y in heights]))
        has_passed = backup.check_recoverability(batch, indices, np.full(len(heights), NOOP_ACTION)) == SAFE
        for y in heights[has_passed][:1]:
            start = Start(x=595.3, y=y, vx=-8.64, vy=-0.69, tilt=tilt)
            for seconds in np.arange(0, 8, 0.2).tolist():
                faults = (WEAK_TURN, Fault(strength=0.4, at=seconds))
                cases.append(boundary.BoundaryCase(copy.replace(config, start=start, faults=faults), NOOP_ACTION, 0))
    assert len(cases) >= 80
    assert {outcome for _, outcome in boundary.replay_cases(cases)} == {"landed"}


def test_backup_does_not_climb_a_cliff_that_is_behind_it():
    pad = Pad(left=329, right=365, height=148)
    terrain = build_map(pad, left_points=[(0, 570), (169, 570), (169.1, 148)])
    faults = (Fault(strength=0.4, at=0), Fault(strength=1, at=5), WEAK_TURN)
    # The hull is 8 m in radius, so these starts are from 0.4 m to 4.4 m from the cliff.
    configs = [
        ArcadeEpisodeConfig(seed=0, pad=0, map=terrain, start=Start(x=x, y=200), delay=1, faults=faults)
        for x in (177.5, 178.5, 179.5, 180.5, 181.5)
    ]
    results, max_y = run_backup(configs)
    assert {result["outcome"] for result in results} == {"landed"}
    assert max_y < 220


def test_backup_lands_on_the_narrowest_pad_at_the_edge_of_the_map():
    terrain = Map(name="edge", points=((0, 50), (1000, 50)), pads=(Pad(left=0, right=17, height=50),))
    configs = [
        ArcadeEpisodeConfig(
            seed=0,
            pad=0,
            map=terrain,
            start=Start(x=x, y=y),
            delay=delay,
            faults=(Fault(strength=strength, at=seconds), WEAK_TURN),
        )
        for x in (15, 40, 120)
        for y in (75, 150, 400)
        for delay in (0, 1)
        for strength, seconds in ((1, 0), (0.4, 0), (0.4, 8), (0.4, 20))
    ]
    results, _ = run_backup(configs)
    assert {result["outcome"] for result in results} == {"landed"}
