"""`students.shampoo` as a torch optimizer."""

from typing import Any, override

import torch
from torch import Tensor

from lunar_pilot.students import shampoo
from lunar_pilot.students.backend import WEIGHT_DECAY
from lunar_pilot.students.backends.torch.optimizers import Optimizer
from lunar_pilot.students.checkpoint import FinetuningMode


def _compute_whitening(covariance: Tensor, damping: Tensor) -> Tensor:
    identity = torch.eye(len(covariance), device=covariance.device)
    factor, _ = torch.linalg.cholesky_ex(covariance + damping * identity)  # a failure shows as a NaN loss
    whitening: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return whitening


class Shampoo(Optimizer):
    """Updates matrices for which `shampoo.find_rule` has a rule."""

    def __init__(self, weights: dict[str, Tensor], mode: FinetuningMode) -> None:
        super().__init__(weights.values())
        self._rules = [shampoo.find_rule(name, tuple(weight.shape), mode) for name, weight in weights.items()]

    @override
    def _update_weights(self, indices: list[int], group: dict[str, Any]) -> None:
        for index in indices:
            weight = self.weights[index]
            if rule := self._rules[index]:
                update = shampoo.compute_update(weight.grad, self.state[index], rule, _compute_whitening)
                weight.mul_(1 - group["lr"] * WEIGHT_DECAY).add_(update, alpha=-group["lr"])
