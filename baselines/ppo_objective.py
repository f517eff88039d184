"""PPO's policy objective, for the transformer baseline and for fine-tuning a student."""

import torch
from torch import Tensor


def compute_clipped_objective(log_ratios: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """Return the scalar to maximize. The advantages are standardized within the batch.

    Args:
        log_ratios: Each action's log probability now, minus that when it was sampled.
        advantages: Of the same shape.
        clip_range: The change in a probability ratio beyond which the objective is flat.
    """
    ratios = log_ratios.exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return torch.min(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages).mean()
