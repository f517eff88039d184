import multiprocessing

import numpy as np
import pytest
from rollout_utils import ARCADE, build_episode_set, run_policy

from lunar_pilot.core.episode import EpisodeConfig, Fault
from lunar_pilot.core.jit import run_in_threads
from lunar_pilot.runtime.registry import find_student_checkpoint
from lunar_pilot.students.pilot import Student


@pytest.mark.parametrize("name", ["mpc", "mpc-switching", "feedback", "backup", "random", "repeat", "worst", "nano"])
def test_an_episode_does_not_depend_on_its_batch(name):
    policy = Student(find_student_checkpoint(ARCADE, name), "torch") if name == "nano" else name
    episode_set = build_episode_set("0-2", scenario="noise,random-anywhere")
    batched, single = (
        run_policy(policy, episode_set, "recover", indices=indices)[1] for indices in (None, slice(7, 8))
    )
    rows = slice(batched["flight"].index(7), batched["flight"].index(8))
    for name in ("observation", "proposed", "executed", "costs", "probabilities"):
        assert batched[name][rows] == single[name]


def test_an_episode_context_holds_nothing_about_the_fault():
    (healthy,), (faulty,) = (
        build_episode_set("5", faults=strength).sample_configs(slice(0, 1)) for strength in ("1", "0.4")
    )
    assert healthy.faults != faulty.faults
    assert healthy.create_context() == faulty.create_context()


def test_faults_ramp_and_follow_one_another():
    faults = (
        Fault(strength=0.4, at=30, over=10),
        Fault(strength=0.8, at=10),
        Fault(part="turn", strength=0.5, at=0),
    )
    times = np.array([0, 9.8, 10, 30, 35, 40, 99.0])
    assert EpisodeConfig(seed=0, faults=faults).compute_strengths("engine", times) == pytest.approx(
        [1, 1, 0.8, 0.8, 0.6, 0.4, 0.4]
    )


def count_visits(count):
    visits = np.zeros(count, dtype=int)
    run_in_threads(lambda indices: np.add(visits[indices], 1, out=visits[indices]), count)
    return visits.tolist()


def test_threads_visit_each_index_once_also_in_a_forked_child():
    assert [count_visits(count) for count in (0, 1, 101)] == [[], [1], [1] * 101]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_visits, (101,)).get(30) == [1] * 101
