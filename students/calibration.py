"""Temperature scaling, so that an answer's probability estimates the chance that it is the teacher's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.actions import ActionCodec
from lunar_pilot.core.answers import softmax
from lunar_pilot.core.records import Actions, Floats

TEMPERATURE_BOUNDS = (0.5, 5.0)  # Laya clamps to this range when it loads a checkpoint
MIN_CALIBRATION_ROW_COUNT = 200  # with fewer, the fit often ends at a bound
BIN_COUNT = 15


def has_enough_rows(row_count: int) -> bool:
    """Return whether a temperature may be fitted on `row_count` states."""
    return row_count >= MIN_CALIBRATION_ROW_COUNT


def fit_temperature(logits: NDArray[Any], teacher_options: NDArray[Any]) -> float:
    """Find the temperature at which the top probability best predicts that its answer is the teacher's.

    The loss is that prediction's Brier score. The likelihood of all options would follow the rare, distant errors.

    Args:
        logits: Shape (row_count, max_option_count).
        teacher_options: Option indices, shape (row_count,).
    """
    from scipy.optimize import minimize_scalar

    is_agreement = logits.argmax(axis=1) == teacher_options

    def compute_brier_score(temperature: float) -> float:
        return float(np.mean((softmax(logits / temperature).max(axis=1) - is_agreement) ** 2))

    solution = minimize_scalar(compute_brier_score, bounds=TEMPERATURE_BOUNDS, method="bounded")
    return round(float(solution.x), 3)


def refit_temperature(
    probabilities: NDArray[Any], teacher_actions: Actions, codec: ActionCodec, used_temperature: float
) -> float:
    """Fit the temperature on recorded steps.

    Args:
        probabilities: As `codec.decode_answers` records them, shape (step_count, column_count).
        teacher_actions: Shape (step_count, *action_shape). Steps with no valid action are skipped.
        codec: The student's.
        used_temperature: The temperature at which `probabilities` were computed.
    Returns:
        The fitted temperature, or `used_temperature` if actions are continuous or there are too few steps.
    """
    is_usable = codec.is_valid(teacher_actions) & np.isfinite(probabilities).all(axis=1)
    if codec.is_continuous or not has_enough_rows(int(is_usable.sum())):
        return used_temperature
    padded_groups = [
        np.pad(group, ((0, 0), (0, max(codec.option_counts) - group.shape[1])))
        for group in codec.split_probabilities(probabilities[is_usable])
    ]
    logits = used_temperature * np.log(np.concatenate(padded_groups) + 1e-30)
    return fit_temperature(logits, np.concatenate(codec.get_option_indices(teacher_actions[is_usable])))


class ReliabilitySummary(TypedDict):
    """A reliability diagram. Each list has one entry per bin that is not empty."""

    expected_calibration_error: float
    answers: list[int]
    confidence: list[float]  # mean top probability
    agreement: list[float]  # fraction of answers that are the teacher's


@dataclass
class ReliabilityHistogram:
    """Answers counted in equal bins of their top probability. Arrays have shape (BIN_COUNT,)."""

    answer_counts: Floats = field(default_factory=lambda: np.zeros(BIN_COUNT))
    confidence_sums: Floats = field(default_factory=lambda: np.zeros(BIN_COUNT))
    agreement_counts: Floats = field(default_factory=lambda: np.zeros(BIN_COUNT))

    def add_answers(self, group_probabilities: Sequence[Floats], teacher_options: Sequence[NDArray[Any]]) -> None:
        """Count a batch of answers.

        Args:
            group_probabilities: One array per question, shape (batch_size, option_count).
            teacher_options: One array of option indices per question, shape (batch_size,).
        """
        for probabilities, option_indices in zip(group_probabilities, teacher_options, strict=True):
            confidences = probabilities.max(axis=1)
            bin_indices = np.minimum((confidences * BIN_COUNT).astype(int), BIN_COUNT - 1)
            self.answer_counts += np.bincount(bin_indices, minlength=BIN_COUNT)
            self.confidence_sums += np.bincount(bin_indices, confidences, BIN_COUNT)
            self.agreement_counts += np.bincount(bin_indices, probabilities.argmax(axis=1) == option_indices, BIN_COUNT)

    def compute_summary(self) -> ReliabilitySummary | None:
        """Return None if no answer was counted."""
        is_used = self.answer_counts > 0
        if not is_used.any():
            return None
        total_error = np.abs(self.confidence_sums - self.agreement_counts).sum()
        return ReliabilitySummary(
            expected_calibration_error=float(total_error / self.answer_counts.sum()),
            answers=self.answer_counts[is_used].astype(int).tolist(),
            confidence=(self.confidence_sums[is_used] / self.answer_counts[is_used]).tolist(),
            agreement=(self.agreement_counts[is_used] / self.answer_counts[is_used]).tolist(),
        )
