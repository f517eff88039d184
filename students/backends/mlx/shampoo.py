"""`students.shampoo` with the interface of an MLX optimizer."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from lunar_pilot.students import shampoo


def _compute_whitening(covariance: mx.array, damping: mx.array) -> mx.array:
    factor = mx.linalg.cholesky(covariance + damping * mx.eye(covariance.shape[0]), stream=mx.cpu)
    return mx.linalg.tri_inv(factor, stream=mx.cpu)  # MLX has neither function on a GPU


class Shampoo:
    """Updates a list of matrices, each by its entry of `rules`."""

    def __init__(self, rules: list[shampoo.ShampooRule]) -> None:
        self._rules = rules
        self.learning_rate = 0.0
        self.state: list[shampoo.ShampooState] = [{"step_count": mx.array(0)} for _ in rules]

    def apply_gradients(self, gradients: dict[str, list[Any]], weights: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Return the updated weights. All three mappings have the one key `weights`."""
        updates = [
            shampoo.compute_update(gradient, state, rule, _compute_whitening)
            for gradient, state, rule in zip(gradients["weights"], self.state, self._rules, strict=True)
        ]
        # The memory layout affects rounding, and a resumed run reads every array in row-major order.
        self.state = tree_map(mx.contiguous, self.state)
        pairs = zip(weights["weights"], updates, strict=True)
        return {"weights": [mx.contiguous(weight - self.learning_rate * update) for weight, update in pairs]}
