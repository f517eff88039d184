"""The part of `torch.optim.Optimizer` that training needs, and AdamW on it.

That class imports torch's compiler when it is constructed, which takes longer than a short run of `nano` or `mlp`.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, override

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lunar_pilot.students.backend import ADAMW_BETAS, WEIGHT_DECAY

DEFAULT_LEARNING_RATE = 1e-3
ADAMW_EPSILON = 1e-8


class Optimizer(ABC):
    """Has one parameter group. `state` is indexed by a weight's position in it, as in torch's saved states."""

    def __init__(self, weights: Iterable[Tensor], **options: Any) -> None:
        self.weights = list(weights)
        self.param_groups: list[dict[str, Any]] = [{"lr": DEFAULT_LEARNING_RATE, **options}]
        self.state: defaultdict[int, dict[str, Any]] = defaultdict(dict)

    @abstractmethod
    def _update_weights(self, indices: list[int], group: dict[str, Any]) -> None:
        """Update the weights at `indices`, which have gradients."""

    def step(self) -> None:
        indices = [index for index, weight in enumerate(self.weights) if weight.grad is not None]
        with torch.no_grad():
            self._update_weights(indices, self.param_groups[0])

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(self.state)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for index, entries in saved["state"].items():
            device = self.weights[index].device
            self.state[index] = {
                name: value.to(device) if isinstance(value, Tensor) else value for name, value in entries.items()
            }


class AdamW(Optimizer):
    """torch's fused kernel."""

    @override
    def _update_weights(self, indices: list[int], group: dict[str, Any]) -> None:
        weights = [self.weights[index] for index in indices]
        states = [self.state[index] for index in indices]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=weight.device)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
        adamw(
            params=weights,
            grads=[weight.grad for weight in weights if weight.grad is not None],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=ADAMW_BETAS[0],
            beta2=ADAMW_BETAS[1],
            lr=group["lr"],
            weight_decay=WEIGHT_DECAY,
            eps=ADAMW_EPSILON,
            maximize=False,
        )
