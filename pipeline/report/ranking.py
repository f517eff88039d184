"""Which policy won a comparison, and by how much."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import pyarrow as pa

from lunar_pilot.data.records import get_column, get_optional_column
from lunar_pilot.pipeline.report.intervals import compute_paired_difference
from lunar_pilot.pipeline.report.schema import ComparisonRow, PairedDifference, PolicyPair, RankingEntry

PAIRED_COLUMNS = ["seed", "landed", "return"]


def compute_policy_pairs(shield: str, episode_tables: Mapping[str, pa.Table]) -> list[PolicyPair]:
    """Compare every two policies episode by episode. Each table has the PAIRED_COLUMNS of the same episodes."""
    pairs = []
    for (first_name, first), (second_name, second) in combinations(episode_tables.items(), 2):
        seeds = get_column(first, "seed")
        success_differences = get_column(first, "landed").astype(float) - get_column(second, "landed")
        pair: PolicyPair = {
            "shield": shield,
            "first": first_name,
            "second": second_name,
            "pass_rate": compute_paired_difference(success_differences, seeds, is_rate=True),
        }
        if (returns := get_optional_column(first, "return")) is not None:
            pair["return"] = compute_paired_difference(returns - get_column(second, "return"), seeds, is_rate=False)
        pairs.append(pair)
    return pairs


def is_significant(difference: PairedDifference) -> bool:
    """Return whether the difference's interval excludes zero."""
    interval = difference["interval"]
    return interval is not None and not interval[0] <= 0 <= interval[1]


def _get_score(row: ComparisonRow) -> tuple[int, float]:
    return row["landed"], row["mean_return"] or 0.0


def rank_policies(rows: Sequence[ComparisonRow]) -> list[RankingEntry]:
    """Order one shield's rows by successes, then by mean return."""
    return [
        {"pilot": row["pilot"], "rank": 1 + sum(_get_score(other) > _get_score(row) for other in rows)}
        for row in sorted(rows, key=_get_score, reverse=True)
    ]


def _describe_lead(difference: PairedDifference, scale: float, unit: str) -> str:
    """Word the winner's lead. `difference` may be either policy's result minus the other's."""
    factor = scale if difference["mean"] > 0 else -scale
    lead = f"{factor * difference['mean']:.3g} {unit}"
    if difference["interval"] is None:
        return f"{lead}. One seed is too few to rule out chance."
    low, high = sorted(factor * bound for bound in difference["interval"])
    conclusion = "which is more than chance" if is_significant(difference) else "which could be chance"
    return f"{lead} (95% interval {low:.3g} to {high:.3g}), {conclusion}."


def describe_winner(rows: Sequence[ComparisonRow], pairs: Sequence[PolicyPair], success_label: str) -> tuple[str, str]:
    """Return a headline that names the winner, and a verdict that gives its margin over the runner-up.

    Args:
        rows: The rows of two or more policies with no shield.
        pairs: The differences between those policies.
        success_label: The task's verb for a success.
    """
    best, runner_up, *_ = ranked_rows = sorted(rows, key=_get_score, reverse=True)
    result = f"{best['landed']:,} of {best['flights']:,} flights {success_label} with no shield"
    winner_names = [row["pilot"] for row in ranked_rows if _get_score(row) == _get_score(best)]
    if len(winner_names) > 1:
        return f"{', '.join(winner_names[:-1])} and {winner_names[-1]} tie", f"For each of them, {result}."

    pair = next(pair for pair in pairs if {pair["first"], pair["second"]} == {best["pilot"], runner_up["pilot"]})
    if best["landed"] > runner_up["landed"]:
        difference = pair["pass_rate"]
        lead = _describe_lead(difference, 100, "percentage points")
        verdict = (
            f"For {best['pilot']}, {result}, against {runner_up['landed']:,} for {runner_up['pilot']}: a lead of {lead}"
        )
    else:
        difference = pair["return"]
        lead = _describe_lead(difference, 1, "in mean return")
        verdict = f"For both {best['pilot']} and {runner_up['pilot']}, {result}. The first leads by {lead}"
    qualifier = "" if is_significant(difference) else ", but not by a clear margin"
    return f"{best['pilot']} ranks first{qualifier}", verdict
