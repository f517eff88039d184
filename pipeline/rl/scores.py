"""Scoring the rounds of `rl-finetune` on the validation episodes, and choosing which to keep."""

from collections.abc import Sequence
from typing import Self

import pyarrow as pa

from lunar_pilot.core.validation import Record
from lunar_pilot.data.records import get_column, get_optional_column
from lunar_pilot.pipeline.report.intervals import compute_paired_difference
from lunar_pilot.pipeline.report.schema import PairedDifference

PAIRED_COLUMNS = ("landed", "return", "fuel_used")


class PolicyScore(Record, frozen=True):
    """The outcome of the validation episodes, with no shield. A mean is None if the task has no such quantity."""

    flights: int
    landed: int
    mean_return: float | None
    mean_fuel: float | None

    @classmethod
    def from_outcomes(cls, outcomes: pa.Table) -> Self:
        returns = get_optional_column(outcomes, "return")
        fuel = get_optional_column(outcomes, "fuel_used")
        return cls(
            flights=len(outcomes),
            landed=int(get_column(outcomes, "landed").sum()),
            mean_return=None if returns is None else float(returns.mean()),
            mean_fuel=None if fuel is None else float(fuel.mean()),
        )

    @property
    def rank(self) -> tuple[int, float]:
        """Successes decide first. Then the return does, or the fuel on a task with no return."""
        return self.landed, -(self.mean_fuel or 0.0) if self.mean_return is None else self.mean_return

    def format_summary(self, success_label: str) -> str:
        means = {"mean return": self.mean_return, "mean fuel": self.mean_fuel}
        parts = [f"{name} {value:.4g}" for name, value in means.items() if value is not None]
        return ", ".join([f"{success_label} {self.landed}/{self.flights}", *parts])


def list_kept_rounds(scores: Sequence[PolicyScore]) -> list[int]:
    """Return the rounds that were kept, in order. `scores[0]` is the initial student's, which starts the list.

    A round is kept if it succeeds at least as often as the last kept one, and is better in successes or in reward.
    """
    kept_indices = [0]
    for round_index, score in enumerate(scores):
        if score.rank > scores[kept_indices[-1]].rank:
            kept_indices.append(round_index)
    return kept_indices


def compute_differences(first: pa.Table, second: pa.Table) -> dict[str, PairedDifference]:
    """Return `first` minus `second` in each of the PAIRED_COLUMNS that they have. They hold the same episodes."""
    seeds = get_column(first, "seed")
    return {
        name: compute_paired_difference(
            values.astype(float) - get_column(second, name), seeds, is_rate=name == "landed"
        )
        for name in PAIRED_COLUMNS
        if (values := get_optional_column(first, name)) is not None
    }
