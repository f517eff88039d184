"""`nano`'s network as graph nodes: a ModernBERT encoder, Laya's optional head layers, and Laya's scorer.

The result equals the upstream model's, without the work that no logit depends on:
- The question's tokens are constant, so their embeddings and first-layer projections are constant subgraphs.
- Only the options' positions need the last layer's queries and MLP.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.students.encoding import QuestionTokens
from lunar_pilot.students.graph.builder import GraphBuilder

EMBEDDING_TABLE_KEY = "encoder.embeddings.tok_embeddings.weight"
LAYA_HEAD_SIZE = 64  # channels per attention head in Laya's head layers
CHOICE_TYPE_INDEX = 0  # the row of `type_emb` for multiple-choice questions


@dataclass(frozen=True)
class _Tokens:
    """A tensor of shape (batch_size, token_count, hidden_size), and each token's position in the sequence."""

    tensor: str
    positions: NDArray[np.int64]


class NanoGraph:
    """Adds the nodes of one `nano` checkpoint to a graph."""

    def __init__(
        self, builder: GraphBuilder, weights: Mapping[str, NDArray[np.float32]], encoder_config: Mapping[str, Any]
    ) -> None:
        self._builder = builder
        self._weights = weights
        self._hidden_size: int = encoder_config["hidden_size"]
        self._encoder_head_count: int = encoder_config["num_attention_heads"]
        self._encoder_layer_count: int = encoder_config["num_hidden_layers"]
        self._rope_theta: float = encoder_config["rope_parameters"]["full_attention"]["rope_theta"]
        self._head_layer_count = len({name.split(".")[2] for name in weights if name.startswith("head.layers.")})
        self._embedding_table = builder.add_constant(weights[EMBEDDING_TABLE_KEY])

    def add_logits(self, token_ids: str, token_count: int, questions: Sequence[QuestionTokens]) -> str:
        """Add the network once for each question.

        Args:
            token_ids: The prompt's tokens, an int64 tensor of shape (batch_size, token_count).
            token_count: The number of tokens in the prompt.
            questions: The tokens around the prompt, for each question.
        Returns:
            All questions' logits end to end, shape (batch_size, total_option_count), before the temperature.
        """
        logits = [self._add_question(token_ids, token_count, question) for question in questions]
        return self._builder.add_node("Concat", *logits, axis=1)

    def _add_question(self, token_ids: str, token_count: int, question: QuestionTokens) -> str:
        # Attention depends on token order only through `positions`, so all constant tokens can come first.
        constant_ids = [*question.prefix_ids, *question.suffix_ids]
        prompt_positions = len(question.prefix_ids) + np.arange(token_count)
        constant_positions = np.delete(np.arange(len(constant_ids) + token_count), prompt_positions)
        segments = [
            self._add_embeddings(self._builder.add_constant([constant_ids]), constant_positions),
            self._add_embeddings(token_ids, prompt_positions),
        ]
        last_layer_index = self._encoder_layer_count + self._head_layer_count - 1
        query_indices = {last_layer_index: question.option_indices}
        for layer_index in range(self._encoder_layer_count):
            segments = [self._add_encoder_layer(layer_index, segments, query_indices.get(layer_index))]
        hidden = self._add_layer_norm(segments[0].tensor, "encoder.final_norm")
        hidden = self._builder.add_node("Add", hidden, self._weights["type_emb.weight"][CHOICE_TYPE_INDEX])
        for layer_index in range(self._head_layer_count):
            hidden = self._add_head_layer(
                layer_index, hidden, query_indices.get(self._encoder_layer_count + layer_index)
            )
        hidden = self._add_linear(self._add_layer_norm(hidden, "scorer.0"), "scorer.1")
        logits = self._add_linear(self._builder.add_node("Gelu", hidden), "scorer.3")
        return self._builder.add_reshape(logits, len(question.option_indices))

    def _add_embeddings(self, token_ids: str, positions: NDArray[np.int64]) -> _Tokens:
        embeddings = self._builder.add_node("Gather", self._embedding_table, token_ids)
        return _Tokens(self._add_layer_norm(embeddings, "encoder.embeddings.norm"), positions)

    def _add_encoder_layer(
        self, layer_index: int, segments: Sequence[_Tokens], query_indices: Sequence[int] | None
    ) -> _Tokens:
        """Add a ModernBERT layer over the concatenated `segments`, for the tokens at `query_indices` or for all."""
        builder = self._builder
        prefix = f"encoder.layers.{layer_index}"
        query_weight, key_weight, value_weight = np.split(self._weights[f"{prefix}.attn.Wqkv.weight"], 3)
        query_weight = query_weight * (self._hidden_size // self._encoder_head_count) ** -0.5
        positions = np.concatenate([segment.positions for segment in segments])
        residual = _Tokens(self._add_concatenation([segment.tensor for segment in segments]), positions)
        if layer_index > 0:  # the embeddings are already normalized
            segments = [_Tokens(self._add_layer_norm(residual.tensor, f"{prefix}.attn_norm"), positions)]
        query_segments = segments
        if query_indices is not None:
            normalized = self._add_concatenation([segment.tensor for segment in segments])
            query_positions = positions[list(query_indices)]
            query_segments = [_Tokens(self._add_selection(normalized, query_indices), query_positions)]
            residual = _Tokens(self._add_selection(residual.tensor, query_indices), query_positions)

        queries = [self._add_rotary_projection(segment, query_weight) for segment in query_segments]
        keys = [self._add_rotary_projection(segment, key_weight) for segment in segments]
        values = [builder.add_linear(segment.tensor, value_weight) for segment in segments]
        all_queries, all_keys, all_values = map(self._add_concatenation, (queries, keys, values))
        context = self._add_attention(all_queries, all_keys, all_values, self._encoder_head_count)
        hidden = builder.add_node("Add", residual.tensor, self._add_linear(context, f"{prefix}.attn.Wo"))

        normalized = self._add_layer_norm(hidden, f"{prefix}.mlp_norm")
        input_weight, gate_weight = np.split(self._weights[f"{prefix}.mlp.Wi.weight"], 2)
        activation = builder.add_node("Gelu", builder.add_linear(normalized, input_weight))
        gated = builder.add_node("Mul", activation, builder.add_linear(normalized, gate_weight))
        hidden = builder.add_node("Add", hidden, self._add_linear(gated, f"{prefix}.mlp.Wo"))
        return _Tokens(hidden, residual.positions)

    def _add_head_layer(self, layer_index: int, hidden: str, query_indices: Sequence[int] | None) -> str:
        """Add a pre-norm `torch.nn.TransformerEncoderLayer`, for the tokens at `query_indices` or for all."""
        builder = self._builder
        prefix = f"head.layers.{layer_index}"
        head_count = max(1, self._hidden_size // LAYA_HEAD_SIZE)
        scale = (self._hidden_size // head_count) ** -0.5
        query_weight, key_weight, value_weight = np.split(self._weights[f"{prefix}.self_attn.in_proj_weight"], 3)
        query_bias, key_bias, value_bias = np.split(self._weights[f"{prefix}.self_attn.in_proj_bias"], 3)

        normalized = self._add_layer_norm(hidden, f"{prefix}.norm1")
        queries = builder.add_linear(
            self._add_selection(normalized, query_indices), query_weight * scale, query_bias * scale
        )
        keys = builder.add_linear(normalized, key_weight, key_bias)
        values = builder.add_linear(normalized, value_weight, value_bias)
        context = self._add_attention(queries, keys, values, head_count)
        residual = self._add_selection(hidden, query_indices)
        hidden = builder.add_node("Add", residual, self._add_linear(context, f"{prefix}.self_attn.out_proj"))

        expanded = self._add_linear(self._add_layer_norm(hidden, f"{prefix}.norm2"), f"{prefix}.linear1")
        update = self._add_linear(builder.add_node("Relu", expanded), f"{prefix}.linear2")
        return builder.add_node("Add", hidden, update)

    def _add_rotary_projection(self, tokens: _Tokens, weight: NDArray[np.float32]) -> str:
        """Project `tokens`, then rotate channels i and i + head_size / 2 of each head by the position's angle."""
        builder = self._builder
        token_count = len(tokens.positions)
        pair_count = self._hidden_size // self._encoder_head_count // 2
        angles = np.outer(tokens.positions, self._rope_theta ** (-np.arange(pair_count) / pair_count))
        cosines = np.tile(np.cos(angles), 2 * self._encoder_head_count)
        signed_sines = np.tile(np.hstack([-np.sin(angles), np.sin(angles)]), self._encoder_head_count)

        projected = builder.add_linear(tokens.tensor, weight)
        halves = builder.add_reshape(projected, token_count * self._encoder_head_count, 2, pair_count)
        swapped = builder.add_node("Gather", halves, [1, 0], axis=2)
        swapped = builder.add_reshape(swapped, token_count, self._hidden_size)
        cosine_term = builder.add_node("Mul", projected, cosines)
        return builder.add_node("Add", cosine_term, builder.add_node("Mul", swapped, signed_sines))

    def _add_attention(self, queries: str, keys: str, values: str, head_count: int) -> str:
        """Add multi-head attention. All tensors are (batch_size, tokens, hidden_size), and `queries` are scaled."""
        builder = self._builder

        def split_heads(tensor: str, permutation: Sequence[int]) -> str:
            heads = builder.add_reshape(tensor, 0, head_count, self._hidden_size // head_count)
            return builder.add_node("Transpose", heads, perm=permutation)

        scores = builder.add_node("MatMul", split_heads(queries, (0, 2, 1, 3)), split_heads(keys, (0, 2, 3, 1)))
        context = builder.add_node("MatMul", builder.add_node("Softmax", scores), split_heads(values, (0, 2, 1, 3)))
        return builder.add_reshape(builder.add_node("Transpose", context, perm=(0, 2, 1, 3)), 0, self._hidden_size)

    def _add_concatenation(self, tensors: Sequence[str]) -> str:
        """Join tensors along the token axis. All but the last are constant, and are expanded to its batch size."""
        builder = self._builder
        *constants, variable = tensors
        if not constants:
            return variable
        shape = builder.add_node("Concat", builder.add_node("Shape", variable, end=1), [1, 1], axis=0)
        expanded = [builder.add_node("Expand", constant, shape) for constant in constants]
        return builder.add_node("Concat", *expanded, variable, axis=1)

    def _add_selection(self, tensor: str, token_indices: Sequence[int] | None) -> str:
        return tensor if token_indices is None else self._builder.add_node("Gather", tensor, token_indices, axis=1)

    def _add_layer_norm(self, tensor: str, name: str) -> str:
        scale = self._weights[f"{name}.weight"]
        bias = self._weights.get(f"{name}.bias", np.zeros_like(scale))
        return self._builder.add_node("LayerNormalization", tensor, scale, bias)

    def _add_linear(self, tensor: str, name: str) -> str:
        return self._builder.add_linear(tensor, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))
