import numpy as np
import pytest
from rollout_utils import ARCADE, build_episode_set, run_policy

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.records import NO_ACTION, ObservationBatch, PolicyOutput
from lunar_pilot.shield.rules import CostShield, DisagreeShield, TeacherMix


class NoActionPolicy(Policy):
    def select_actions(self, batch):
        return PolicyOutput(np.full(len(batch.env_indices), NO_ACTION))


def test_cost_and_disagree_shields_veto_the_expected_actions():
    batch = ObservationBatch(np.arange(4), np.zeros((4, 7)))
    policy_output = PolicyOutput(np.array([0, 1, 2, 3]))
    teacher_output = PolicyOutput(np.zeros(4, dtype=int), costs=np.tile([5.0, 5.0, 5.5, 7.0], (4, 1)))
    arguments = (batch, policy_output, teacher_output)
    assert CostShield(0).filter_actions(*arguments).action.tolist() == [0, 1, 0, 0]
    assert CostShield(1).filter_actions(*arguments).reason.tolist() == [None, None, None, "costs_more"]
    assert DisagreeShield(ARCADE.actions).filter_actions(*arguments).source.tolist() == ["pilot", *["teacher"] * 3]


def test_teacher_mix_executes_the_requested_fraction_of_teacher_actions():
    shield = TeacherMix(0.3)
    shield.reset([config.create_context() for config in build_episode_set("0-499").sample_configs()])
    batch = ObservationBatch(np.arange(1500), np.zeros((1500, 7)))
    output = shield.filter_actions(
        batch, PolicyOutput(np.zeros(1500, dtype=int)), PolicyOutput(np.ones(1500, dtype=int))
    )
    assert output.action.mean() == pytest.approx(0.3, abs=0.04)


def test_a_cost_margin_does_not_guarantee_a_landing():
    episodes, _ = run_policy("constant:8", build_episode_set("0-4", faults="0.4", fault_at="0-60"), "cost", 5.0)
    assert not all(episodes["landed"])


@pytest.mark.parametrize("shield", ["cost", "disagree", "recover"])
def test_non_finite_probabilities_are_vetoed(shield):
    episodes, steps = run_policy(NoActionPolicy(), build_episode_set("0"), shield, 1e9)
    assert all(episodes["landed"])
    assert episodes["vetoes"] == episodes["decisions"]
    assert set(steps["reason"]) == {"not_finite"}


def test_non_finite_probabilities_are_an_error_without_a_shield():
    with pytest.raises(InputError, match="finite"):
        run_policy(NoActionPolicy(), build_episode_set("0"))
