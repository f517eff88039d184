"""What stands in for the layers that a warm-up skips.

ModernBERT's later layers add five times as much to the residual stream as its first two. A warm-up that left this out
would learn a signal that they drown. So it adds their real output, measured on a few other states.
"""

import numpy as np

from lunar_pilot.students.backend import Float32s, InputBatch
from lunar_pilot.students.checkpoint import ModelSpec
from lunar_pilot.students.encoding import TokenBatch

PROBE_STATE_COUNT = 8


def needs_skipped_updates(model: ModelSpec) -> bool:
    """Return whether the warm-up of `model` adds the skipped layers' output. BERT and Llama recover without it."""
    return model.network_config.get("model_type") == "modernbert"


def select_skipped_updates(probe_updates: Float32s | None, batch: InputBatch) -> Float32s | None:
    """Choose a probe row for each row of `batch` by its tokens, so that the choice doesn't depend on the batch.

    Args:
        probe_updates: What the skipped layers added, shape (probe_row_count, probe_token_count, hidden_size), or None.
        batch: The rows to train on.
    Returns:
        Shape (row_count, token_count, hidden_size), or None if there are no `probe_updates`.
    """
    if probe_updates is None or not isinstance(batch, TokenBatch):
        return None
    row_indices = (batch.input_ids * batch.attention_mask).sum(axis=1) % len(probe_updates)
    token_indices = np.minimum(np.arange(batch.input_ids.shape[1]), probe_updates.shape[1] - 1)
    updates: Float32s = probe_updates[row_indices[:, None], token_indices]
    return updates
