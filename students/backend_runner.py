"""Inference for a text student on torch or MLX."""

from collections.abc import Sequence

import numpy as np

from lunar_pilot.core.answers import softmax
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.students.backend import BackendName, Float32s, Precision, load_backend
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.students.encoding import PromptEncoder, TokenBatch, round_up

PADDING_MULTIPLE = 8  # tokens
NEAR_TIE_LOGIT_GAP = 2e-3  # about a hundred times the rounding error of a logit in float32


def _select_rows(batch: TokenBatch, rows: Ints, token_count: int) -> TokenBatch:
    return TokenBatch(
        batch.input_ids[rows, :token_count],
        batch.attention_mask[rows, :token_count],
        batch.option_indices[rows],
        batch.option_mask[rows],
    )


class BackendRunner:
    """A row's padding depends only on its own length, and the batch size is fixed, so actions don't vary by batch."""

    def __init__(
        self, checkpoint: Checkpoint, temperature: float, backend_name: BackendName, device: str, precision: Precision
    ) -> None:
        backend = load_backend(backend_name)
        template = checkpoint.metadata.template
        self.device = backend.select_device(device)
        self.encoder = PromptEncoder(checkpoint.model, template, backend.build_head)
        self.scorer = backend.load_scorer(checkpoint, self.device, precision)
        self._temperature = temperature
        self._is_argmax = not template.codec.is_continuous
        # A group is a question, except that a continuous template's one question has a group for each actuator.
        self._option_mask = np.arange(max(template.option_counts)) < np.array(template.option_counts)[:, None]
        self._group_starts = np.cumsum(template.codec.option_counts)[:-1]

    def answer_prompts(self, prompts: Sequence[str]) -> list[Floats]:
        """Return each option group's probabilities, shape (prompt_count, option_count)."""
        batch = self.encoder.build_batch(*self.encoder.tokenize_prompts(prompts), PADDING_MULTIPLE)
        logits = self._compute_logits(batch).reshape(len(prompts), *self._option_mask.shape)[:, self._option_mask]
        groups = np.split(np.ascontiguousarray(logits) / self._temperature, self._group_starts, axis=1)
        with np.errstate(invalid="ignore"):
            return [softmax(group) for group in groups]

    def _compute_logits(self, batch: TokenBatch) -> Float32s:
        fixed_batch_size = self.scorer.fixed_batch_size or len(batch.input_ids)
        padded_lengths = round_up(batch.attention_mask.sum(axis=1), PADDING_MULTIPLE)
        logits = np.empty(batch.option_indices.shape, dtype=np.float32)
        pending_rows = np.arange(len(logits))
        if self.scorer.efficient_token_count and self._is_argmax and len(logits) > fixed_batch_size:
            # The batch's shape changes the logits only by rounding, so it can change only a near tie's answer.
            logits = self._compute_logits_in_large_batches(batch)
            top_logits = np.sort(logits, axis=1)[:, -2:]
            pending_rows = np.flatnonzero(np.ptp(top_logits, axis=1) < NEAR_TIE_LOGIT_GAP)
        for padded_length in np.unique(padded_lengths[pending_rows]):
            matching_rows = pending_rows[padded_lengths[pending_rows] == padded_length]
            for start in range(0, len(matching_rows), fixed_batch_size):
                requested_rows = matching_rows[start : start + fixed_batch_size]
                fixed_batch = _select_rows(batch, np.resize(requested_rows, fixed_batch_size), padded_length)
                logits[requested_rows] = self.scorer.compute_logits(fixed_batch)[: len(requested_rows)]
        return logits

    def _compute_logits_in_large_batches(self, batch: TokenBatch) -> Float32s:
        """Compute each distinct row once. Episodes that differ only in a later fault begin with the same prompts."""
        keys = np.hstack([batch.input_ids, batch.option_indices])
        _, distinct_rows, inverse_indices = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        length = int(batch.attention_mask.sum(axis=1).max())
        batch_count = np.clip(len(distinct_rows) * length // self.scorer.efficient_token_count, 1, len(distinct_rows))
        row_chunks = np.array_split(distinct_rows, batch_count)
        logits = np.concatenate([self.scorer.compute_logits(_select_rows(batch, rows, length)) for rows in row_chunks])
        return logits[inverse_indices]
