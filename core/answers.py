"""Conversions between distributions over discrete actions and over the options of several questions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.records import Floats, compute_regret

LABEL_TEMPERATURE_SCALE = 0.1  # the default label temperature, as a fraction of a state's mean regret


def softmax(logits: NDArray[Any]) -> Floats:
    """Return float64 probabilities over the last axis of `logits`."""
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    probabilities: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


def _reduce_per_question(
    action_values: NDArray[Any], option_counts: tuple[int, ...], reduction: np.ufunc
) -> list[Floats]:
    value_grid = action_values.reshape(-1, *option_counts)
    question_axes = set(range(1, len(option_counts) + 1))
    return [reduction.reduce(value_grid, axis=tuple(question_axes - {axis})) for axis in sorted(question_axes)]


def compute_marginals(probabilities: NDArray[Any], option_counts: tuple[int, ...]) -> list[Floats]:
    """Sum action probabilities over all questions but one.

    Args:
        probabilities: Shape (batch_size, prod(option_counts)). The last question varies fastest.
        option_counts: The number of options in each question.
    Returns:
        One array per question, shape (batch_size, option_count).
    """
    return _reduce_per_question(probabilities, option_counts, np.add)


def compute_joint(question_probabilities: list[Floats]) -> Floats:
    """Multiply independent answers.

    Args:
        question_probabilities: One array per question, shape (batch_size, option_count).
    Returns:
        Action probabilities, shape (batch_size, action_count).
    """
    product = question_probabilities[0]
    for probabilities in question_probabilities[1:]:
        product = (product[:, :, None] * probabilities[:, None, :]).reshape(len(probabilities), -1)
    return product


def compute_soft_labels(
    teacher_actions: NDArray[Any],
    action_costs: NDArray[Any],
    option_counts: tuple[int, ...],
    label_temperature_scale: float,
) -> list[Floats]:
    """Compute each question's target as a softmax of negative regret.

    An option's regret is the minimum over the other questions. The temperature is proportional to the row's mean
    regret, so that states with small cost differences train as strongly as any other.

    Args:
        teacher_actions: Action indices, shape (batch_size,).
        action_costs: Shape (batch_size, action_count).
        option_counts: The number of options in each question.
        label_temperature_scale: The temperature, as a fraction of the row's mean regret.
    Returns:
        One array per question, shape (batch_size, option_count).
    """
    regret = compute_regret(action_costs, teacher_actions)
    temperature = label_temperature_scale * regret.mean(axis=1, keepdims=True) + 1e-9
    option_regrets = _reduce_per_question(regret, option_counts, np.minimum)
    return [softmax(-option_regret / temperature) for option_regret in option_regrets]
