"""torch's Muon, batched over the matrices of each shape."""

from collections import defaultdict
from typing import Any, override

import torch
from torch import Tensor

from lunar_pilot.students.backend import ADAMW_UPDATE_RMS
from lunar_pilot.students.backends.torch.devices import has_native_bfloat16
from lunar_pilot.students.backends.torch.optimizers import Optimizer
from lunar_pilot.students.shampoo import NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEP_COUNT

MOMENTUM = 0.95
EPSILON = 1e-7  # the least norm that an update is divided by
MAX_FLOAT32_SIZE = 128  # rows. On a CPU, a product this small is faster in float32 than in bfloat16.


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Apply Newton-Schulz iterations to `matrices`, shape (matrix_count, row_count, column_count)."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    update: Tensor = matrices.mT if is_tall else matrices
    is_small = update.is_cpu and update.shape[1] <= MAX_FLOAT32_SIZE
    if not is_small and has_native_bfloat16(update.device):  # an emulated product is a hundred times slower
        update = update.bfloat16()
    update = update / update.norm(dim=(1, 2), keepdim=True).clamp(min=EPSILON)
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = update @ update.mT
        update = update.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), update, beta=linear)
    return update.mT if is_tall else update


class BatchedMuon(Optimizer):
    """torch's class updates one matrix at a time, and its small products take nearly half of a `nano` step."""

    def __init__(self, matrices: list[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, weight_decay=weight_decay, momentum=MOMENTUM)

    @override
    def _update_weights(self, indices: list[int], group: dict[str, Any]) -> None:
        indices_by_shape = defaultdict(list)
        for index, weight in enumerate(self.weights):
            indices_by_shape[weight.shape].append(index)
        for shape, shape_indices in indices_by_shape.items():
            weights = [self.weights[index] for index in shape_indices]
            gradients = torch.stack(
                [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
            )
            momentum = self.state[shape_indices[0]].setdefault("momentum", torch.zeros_like(gradients))
            momentum.lerp_(gradients, 1 - group["momentum"])
            updates = _orthogonalize_matrices(gradients.lerp(momentum, group["momentum"]))
            step_size = group["lr"] * ADAMW_UPDATE_RMS * max(shape) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                if weight.grad is not None:  # a warm-up skips the later layers
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-step_size)
