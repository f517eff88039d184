import numpy as np
import pytest
from scipy import stats

from lunar_pilot.pipeline.report.intervals import (
    compute_clustered_interval,
    compute_paired_difference,
    compute_upper_bound,
    compute_wilson_interval,
)

COUNTS = [(0, 1), (0, 7), (1, 10), (3, 10), (90, 90), (499, 500), (0, 10_000)]


@pytest.mark.parametrize(("event_count", "trial_count"), COUNTS)
def test_binomial_intervals_match_scipy(event_count, trial_count):
    expected_interval = stats.binomtest(event_count, trial_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(event_count, trial_count) == pytest.approx(expected_interval)
    expected_bound = stats.binomtest(event_count, trial_count, alternative="less").proportion_ci().high
    assert compute_upper_bound(event_count, trial_count) == pytest.approx(expected_bound)


@pytest.mark.parametrize("episode_length", [1, 1000])
@pytest.mark.parametrize(("vetoed_episode_count", "episode_count"), COUNTS)
def test_veto_interval_counts_episodes_not_steps(vetoed_episode_count, episode_count, episode_length):
    step_counts = np.full(episode_count, episode_length)
    veto_counts = np.where(np.arange(episode_count) < vetoed_episode_count, episode_length, 0)
    expected = stats.binomtest(vetoed_episode_count, episode_count).proportion_ci(method="exact")
    assert compute_clustered_interval(veto_counts, step_counts) == pytest.approx(expected, abs=1e-9)


def test_one_veto_does_not_lower_the_upper_bound():
    step_counts = np.full(90, 300)
    veto_counts = np.zeros(90, dtype=int)
    bound_without_vetoes = compute_clustered_interval(veto_counts, step_counts)[1]
    veto_counts[0] = 1
    assert compute_clustered_interval(veto_counts, step_counts)[1] >= bound_without_vetoes


@pytest.mark.parametrize(("alpha", "beta"), [(0.02, 1), (0.3, 3), (20, 40)])
def test_veto_interval_covers_the_true_rate(alpha, beta):
    """Each episode has its own veto rate from a beta distribution, so its steps are correlated."""
    rng = np.random.default_rng(0)
    step_counts = rng.integers(50, 500, (400, 30))
    veto_counts = rng.binomial(step_counts, rng.beta(alpha, beta, step_counts.shape))
    lows, highs = np.transpose(list(map(compute_clustered_interval, veto_counts, step_counts, strict=True)))
    true_rate = alpha / (alpha + beta)
    assert np.mean((lows <= true_rate) & (true_rate <= highs)) >= 0.95
    assert np.median(highs - lows) < 0.2


def test_paired_difference_never_claims_certainty():
    difference = compute_paired_difference(np.zeros(30), np.arange(30) // 3, is_rate=True)
    assert difference["interval"] == pytest.approx([-0.2775, 0.2775], abs=1e-4)
    assert compute_paired_difference(np.ones(3), np.zeros(3, dtype=int), is_rate=True) == {"mean": 1, "interval": None}
