"""95% confidence intervals. They use scipy.special, because importing scipy.stats takes longer than a small report."""

import math
from statistics import NormalDist

import numpy as np
import scipy

from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.pipeline.report.schema import PairedDifference

CONFIDENCE_LEVEL = 0.95
UPPER_QUANTILE = (1 + CONFIDENCE_LEVEL) / 2


def compute_wilson_interval(event_count: int, trial_count: int) -> list[float]:
    """Return Wilson's [low, high] for a rate of `event_count` in `trial_count` independent trials."""
    z_squared = NormalDist().inv_cdf(UPPER_QUANTILE) ** 2
    center = event_count + z_squared / 2
    half_width = math.sqrt(z_squared * (event_count * (trial_count - event_count) / trial_count + z_squared / 4))
    return [
        float((center - half_width) / (trial_count + z_squared)) if event_count else 0.0,
        float((center + half_width) / (trial_count + z_squared)) if event_count < trial_count else 1.0,
    ]


def compute_upper_bound(event_count: int, trial_count: int) -> float:
    """Return the exact one-sided upper bound (Clopper-Pearson) on a rate of `event_count` in `trial_count`."""
    if event_count == trial_count:
        return 1.0
    return float(scipy.special.betaincinv(event_count + 1, trial_count - event_count, CONFIDENCE_LEVEL))


def _compute_clustered_upper_bound(event_counts: Ints, step_counts: Ints) -> float:
    """Bound the rate by a Bayesian bootstrap of the episodes, plus one more in which every step is an event.

    That is Gaffke's bound for a mean in [0, 1], with a beta distribution fitted to the bootstrap's two moments.
    """
    if (event_counts == step_counts).all():
        return 1.0
    mean_length = step_counts.mean()
    events = np.append(event_counts, mean_length) / mean_length
    lengths = np.append(step_counts, mean_length) / mean_length
    rate = events.mean()
    variance = np.mean((events - rate * lengths) ** 2) / (len(events) + 1)
    # A sample can't be less informative than its smallest possible size, which also keeps the beta shape positive.
    concentration = max(rate * (1 - rate) / variance - 1, 1.0)
    return float(scipy.special.betaincinv(rate * concentration, (1 - rate) * concentration, UPPER_QUANTILE))


def compute_clustered_interval(event_counts: Ints, step_counts: Ints) -> list[float]:
    """Return [low, high] for a rate per step, when episodes are independent and the steps within one are not.

    If each episode has either no events or only events, this is the Clopper-Pearson interval over episodes. So with
    no events at all, the bound depends on the number of episodes, and not on their length.

    Args:
        event_counts: The events in each episode, shape (episode_count,).
        step_counts: The steps in each episode, shape (episode_count,).
    """
    return [
        1 - _compute_clustered_upper_bound(step_counts - event_counts, step_counts),
        _compute_clustered_upper_bound(event_counts, step_counts),
    ]


def compute_paired_difference(differences: Floats, seeds: Ints, *, is_rate: bool) -> PairedDifference:
    """Return the mean of per-episode differences, with a t interval.

    Args:
        differences: One policy's result minus another's, shape (episode_count,).
        seeds: Shape (episode_count,). Episodes with one seed share their start, so they count as one sample.
        is_rate: Whether the results are 0 or 1. The interval then also covers a difference too rare to have been
            seen in this many seeds, so it does not shrink to a point when all differences are equal.
    Returns:
        The mean and its interval, which is None if there is only one seed.
    """
    mean = float(differences.mean())
    unique_seeds, group_indices, group_sizes = np.unique(seeds, return_inverse=True, return_counts=True)
    group_count = len(unique_seeds)
    if group_count < 2:
        return {"mean": mean, "interval": None}
    residuals = np.bincount(group_indices, differences) - mean * group_sizes
    standard_error = residuals.std(ddof=1) / math.sqrt(group_count) / group_sizes.mean()
    half_width = float(scipy.special.stdtrit(group_count - 1, UPPER_QUANTILE) * standard_error)
    if not is_rate:
        return {"mean": mean, "interval": [mean - half_width, mean + half_width]}
    half_width = max(half_width, compute_wilson_interval(0, group_count)[1])
    return {"mean": mean, "interval": [max(-1.0, mean - half_width), min(1.0, mean + half_width)]}
