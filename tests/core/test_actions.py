import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lunar_pilot.core.actions import Actuator, ContinuousCodec, DiscreteCodec, MultiDiscreteCodec, are_equal, is_valid
from lunar_pilot.core.episode import EpisodeContext, EpisodeRngs
from lunar_pilot.core.records import ObservationBatch, PolicyOutput, Transition
from lunar_pilot.shield.rules import DisagreeShield, HoldLastAction

CONTINUOUS = ContinuousCodec(
    (Actuator(name="feed", low=5, high=100), Actuator(name="heat", low=-8500, high=0, level_count=5))
)
CODECS = [
    DiscreteCodec(tuple("abcdef"), question_sizes=(2, 3)),
    MultiDiscreteCodec(("gear", "valve"), (("low", "mid", "high"), ("shut", "open"))),
    CONTINUOUS,
]


def create_rngs(seed, count):
    return EpisodeRngs("random", [EpisodeContext(seed + index) for index in range(count)])


@pytest.mark.parametrize("codec", CODECS)
@given(seed=st.integers(0, 2**32))
def test_targets_are_distributions_that_decode_to_their_actions(codec, seed):
    actions = codec.sample_actions(create_rngs(seed, 5), np.arange(5))
    targets = codec.encode_targets(actions, None, 0.0)
    assert [target.shape for target in targets] == [(5, count) for count in codec.option_counts]
    assert np.sum([target.sum(axis=1) for target in targets], axis=0) == pytest.approx(len(targets))
    decoded, probabilities = codec.decode_answers(targets)
    assert decoded == pytest.approx(actions)
    assert np.hstack(codec.split_probabilities(probabilities)) == pytest.approx(np.hstack(targets))
    assert not codec.actions_differ(decoded, actions).any()


@pytest.mark.parametrize("codec", CODECS)
def test_a_row_with_nan_probabilities_decodes_to_an_invalid_action(codec):
    answers = [np.full((2, count), 1 / count) for count in codec.option_counts]
    answers[-1][1] = np.nan
    assert is_valid(codec.decode_answers(answers)[0]).tolist() == [True, False]


def test_a_two_hot_label_splits_between_the_neighbouring_levels():
    feed, heat = CONTINUOUS.encode_targets(np.array([[28.75, -1062.5], [200, -8500]]), None, 0.1)
    assert feed.tolist() == [[0.5, 0.5, 0], [0, 0, 1]]
    assert heat.tolist() == [[0, 0, 0, 0.5, 0.5], [1, 0, 0, 0, 0]]


def test_perturbed_actions_stay_in_bounds_and_do_not_depend_on_the_batch():
    actions = np.tile(CONTINUOUS.high, (50, 1))
    perturbed = CONTINUOUS.perturb_actions(actions, create_rngs(0, 50), np.arange(50))
    assert ((perturbed >= CONTINUOUS.low) & (perturbed <= CONTINUOUS.high)).all()
    assert not are_equal(perturbed, actions).all()
    assert (CONTINUOUS.perturb_actions(actions[:1], create_rngs(0, 50), np.array([7])) == perturbed[7]).all()


def test_a_failed_solver_leaves_the_proposal_or_else_the_last_action():
    shield = HoldLastAction(DisagreeShield(CONTINUOUS), CONTINUOUS)
    shield.reset([EpisodeContext(0)] * 4)
    batch = ObservationBatch(np.arange(4), np.zeros((4, 1)))
    shield.observe_transition(Transition(batch.env_indices, np.full((4, 2), [9.0, -9]), batch.observation, None))
    missing = [np.nan, np.nan]
    proposed = PolicyOutput(np.array([[50, -10], [50, -10], [50, -10], missing]))
    teacher = PolicyOutput(np.array([[51, -20], [70, -10], missing, missing]))
    output = shield.filter_actions(batch, proposed, teacher)
    assert output.action.tolist() == [[50, -10], [70, -10], [50, -10], [9, -9]]
    assert output.source.tolist() == ["pilot", "teacher", "pilot", "held"]
