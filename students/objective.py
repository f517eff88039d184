"""The parts of the training loss that depend on the action codec.

They use only operators that NumPy, torch and MLX share, so validation and both backends run the same code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lunar_pilot.core.actions import ActionCodec
from lunar_pilot.students.backend import MASKED_LOGIT, Float32s
from lunar_pilot.students.checkpoint import StudentKind

# For continuous actions. Cross-entropy is flat at its minimum, so alone it leaves twice the error near equilibrium.
CROSS_ENTROPY_WEIGHT = 0.03
ERROR_SMOOTHING = 0.005  # fraction of an actuator's range below which the action error's loss is quadratic


class Objective:
    """Groups a network's logits for the softmax, and adds the error of a continuous action to the loss."""

    def __init__(
        self,
        kind: StudentKind,
        codec: ActionCodec,
        convert_array: Callable[[Float32s], Any] = np.asarray,
        temperature: float = 1.0,
    ) -> None:
        """Prepare the constants.

        Args:
            kind: The network's.
            codec: The template's.
            convert_array: Converts a constant to the array type and device of the logits.
            temperature: Divides the logits, unless actions are continuous.
        """
        self.temperature = 1.0 if codec.is_continuous else temperature
        option_counts = np.array(codec.option_counts)[:, None]
        option_indices = np.arange(option_counts.max())
        is_option = (option_indices < option_counts).ravel()
        self.is_continuous = codec.is_continuous
        self._max_option_count = len(option_indices)
        # Otherwise each group is a question, whose row of logits the network has padded already.
        self._needs_padding = (kind == "mlp" or codec.is_continuous) and not is_option.all()
        if self._needs_padding:
            self._padding_matrix = convert_array(np.eye(len(is_option), dtype=np.float32)[is_option])
            self._padding_logits = convert_array(np.where(is_option, 0, MASKED_LOGIT).astype(np.float32))
        self._level_fractions = convert_array((option_indices / (option_counts - 1)).astype(np.float32))

    def group_logits(self, logits: Any) -> Any:
        """Convert a network's output to one row per softmax, shape (batch_size * group_count, max_option_count)."""
        if self._needs_padding:
            logits = logits @ self._padding_matrix + self._padding_logits
        return logits.reshape(-1, self._max_option_count) / self.temperature

    def compute_action_errors(self, probabilities: Any, targets: Any) -> Any:
        """Compute the student's continuous action minus the teacher's, as a fraction of the actuator's range.

        Args:
            probabilities: The softmax of `group_logits`.
            targets: Two-hot labels of the same shape.
        Returns:
            Shape (batch_size, actuator_count).
        """
        differences = (probabilities - targets).reshape(-1, *self._level_fractions.shape)
        return (differences * self._level_fractions).sum(-1)

    def compute_loss(self, cross_entropy: Any, probabilities: Any, targets: Any) -> Any:
        """Return the scalar loss: the mean `cross_entropy`, or for continuous actions mainly the absolute error.

        An absolute error is minimal at the median, so a teacher with two distant optima is not averaged.
        """
        if not self.is_continuous:
            return cross_entropy
        squared_errors = self.compute_action_errors(probabilities, targets) ** 2
        absolute_errors = (squared_errors + ERROR_SMOOTHING**2) ** 0.5 - ERROR_SMOOTHING
        return 2 * absolute_errors.mean() + CROSS_ENTROPY_WEIGHT * cross_entropy
