"""Embeddings for tokens that each stand for one phrase of a template, such as "tilt 6.0 degrees".

In training, a phrase's embedding is a learned linear map of smooth features of its value. Near values therefore have
near vectors, including values that the data never held. A checkpoint stores the product as an ordinary table, and
the map in a side file for further training.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from scipy import sparse

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.records import Floats
from lunar_pilot.data.checkpoints import check_weights
from lunar_pilot.prompts.render import build_slot_vocabulary
from lunar_pilot.prompts.template import Slot
from lunar_pilot.students.checkpoint import EMBEDDING_MAP_FILE, EMBEDDING_MAP_KEY, ModelSpec

ONE_HOT_MAGNITUDE = 2.0  # about the norm of a number's features
STEP_FEATURE_COUNT = 6
WAVE_FREQUENCIES = (1, 2, 3, 5)  # periods over a slot's range


@dataclass(frozen=True)
class TokenBlock:
    """Tokens that share columns of the basis."""

    texts: list[str]
    features: sparse.csr_array  # shape (token_count, feature_count)


@dataclass(frozen=True)
class EmbeddingFactors:
    """The embeddings of the tokens from `first_token_id` to the end of the vocabulary are `basis @ mapping`."""

    basis: sparse.csr_array  # shape (token_count, feature_count). Sparse, since each slot has its own columns.
    mapping: NDArray[np.float32]  # shape (feature_count, embedding_size)
    first_token_id: int = 0

    def gather_features(self, token_ids: NDArray[Any]) -> NDArray[np.float32]:
        """Return shape (*token_ids.shape, feature_count). An id below `first_token_id` gets that token's row."""
        row_indices = np.maximum(token_ids.ravel() - self.first_token_id, 0)
        features: NDArray[np.float32] = self.basis[row_indices].toarray()
        return features.reshape(*token_ids.shape, -1)

    def build_padded_rows(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Return the column indices and values of the basis's rows, padded with zeros to (token_count, max_count)."""
        entry_counts = np.diff(self.basis.indptr)
        is_entry = np.arange(entry_counts.max()) < entry_counts[:, None]
        column_indices = np.zeros(is_entry.shape, np.int64)
        column_indices[is_entry] = self.basis.indices
        values = np.zeros(is_entry.shape, np.float32)
        values[is_entry] = self.basis.data
        return column_indices, values


def _compute_smooth_features(values: Floats) -> Floats:
    """Part of the checkpoint format: a saved embedding map applies to exactly these features.

    Args:
        values: A slot's values in ascending order, shape (value_count,).
    Returns:
        Shape (value_count, 17).
    """
    linear = 2 * (values - values[0]) / (values[-1] - values[0]) - 1
    if values[0] > 0 or values[-1] < 0:
        compressed = linear
        steps = [np.tanh(6 * (linear - center)) for center in np.linspace(-0.8, 0.8, STEP_FEATURE_COUNT)]
    else:  # the range includes zero, where the resolution is highest
        max_magnitude = np.abs(values).max()
        linear_limit = max(5 * np.diff(values).min(), max_magnitude / 200)
        compressed = np.arcsinh(values / linear_limit) / np.arcsinh(max_magnitude / linear_limit)
        steps = [np.tanh(values / scale) for scale in np.geomspace(linear_limit, max_magnitude / 2, STEP_FEATURE_COUNT)]
    waves = [
        wave(np.pi * frequency * compressed) / frequency for frequency in WAVE_FREQUENCIES for wave in (np.sin, np.cos)
    ]
    return np.column_stack([np.ones_like(values), linear, 2 * compressed, *steps, *waves])


def build_one_hot_block(texts: list[str]) -> TokenBlock:
    """Give each token an embedding of its own."""
    return TokenBlock(texts, ONE_HOT_MAGNITUDE * sparse.eye_array(len(texts), format="csr"))


def build_slot_block(slot: Slot) -> TokenBlock | None:
    """Return a token for each phrase of `slot`, or None if it holds free text."""
    vocabulary = build_slot_vocabulary(slot)
    if vocabulary is None:
        return None
    if slot.choices:
        return build_one_hot_block(list(vocabulary.phrases))
    return TokenBlock(list(vocabulary.phrases), sparse.csr_array(_compute_smooth_features(vocabulary.values)))


def build_basis(blocks: list[TokenBlock]) -> sparse.csr_array:
    """Return the blocks' features on a diagonal, with one row per token in order."""
    return sparse.block_diag([block.features for block in blocks], "csr", np.float32)


def sample_mapping(shape: tuple[int, int], standard_deviation: float, seed: int) -> NDArray[np.float32]:
    """Return an initial embedding map. `shape` is (feature_count, embedding_size)."""
    return make_rng("embedding", seed).normal(0, standard_deviation, shape).astype(np.float32)


def read_mapping(model: ModelSpec) -> NDArray[np.float32]:
    """Return a checkpoint's embedding map, or raise InputError if its file is missing or damaged."""
    check_weights(model.directory / EMBEDDING_MAP_FILE)
    return load_file(model.directory / EMBEDDING_MAP_FILE)[EMBEDDING_MAP_KEY]
