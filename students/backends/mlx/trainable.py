"""Each kind of student as an MLX module for training, and its conversion back to a checkpoint's weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten

from lunar_pilot.prompts.template import Template
from lunar_pilot.students import backend, mlp, phrase_tokens
from lunar_pilot.students.adapters import LORA_A_SUFFIX, LORA_B_SUFFIX
from lunar_pilot.students.backend import Float32s, InputBatch, TrainerConfig
from lunar_pilot.students.backends.mlx.networks import (
    Mlp,
    compute_option_logits,
    flatten_parameters,
    get_backbone,
    load_network,
)
from lunar_pilot.students.checkpoint import EMBEDDING_MAP_KEY, ModelSpec, Weights, get_torch_weight_name
from lunar_pilot.students.phrase_embedding import EmbeddingFactors


def _convert_to_arrays(parameters: Any) -> Weights:
    return {get_torch_weight_name(name): np.array(values) for name, values in flatten_parameters(parameters).items()}


class PhraseEmbedding(nn.Module):  # type: ignore[misc]
    """Replaces `table`'s rows for phrase tokens."""

    def __init__(self, table: Any, factors: EmbeddingFactors) -> None:
        super().__init__()
        self._factors = factors
        self.pretrained: Any = table if factors.first_token_id else None
        self.mapping = mx.array(factors.mapping)

    def __call__(self, input_ids: mx.array) -> mx.array:
        embeddings = mx.array(self._factors.gather_features(np.array(input_ids))) @ self.mapping
        if self.pretrained is None:
            return embeddings
        return mx.where(input_ids[..., None] >= self._factors.first_token_id, embeddings, self.pretrained(input_ids))

    def as_linear(self, hidden: mx.array) -> mx.array:
        """The tied output layer of a causal model. No answer is a phrase token, so only the other rows count."""
        return self.pretrained.as_linear(hidden)

    def materialize_embeddings(self) -> Any:
        """Return an equivalent `nn.Embedding`."""
        table = mx.array(self._factors.basis @ np.array(self.mapping))
        if self.pretrained is not None:
            table = mx.concatenate([self.pretrained.weight[: self._factors.first_token_id], table])
        return nn.Embedding(*table.shape).update({"weight": table})


class _LayerSubstitute:
    """Has a layer's attributes, and calls `function` in its place. mlx-lm's models index their list of layers."""

    def __init__(self, layer: Any, function: Callable[..., mx.array]) -> None:
        self._layer = layer
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, hidden: mx.array, *arguments: Any, **options: Any) -> mx.array:
        return self._function(hidden, *arguments, **options)


class TrainableTextModel:
    def __init__(self, model: ModelSpec, template: Template, config: TrainerConfig) -> None:
        mx.random.seed(config.seed)
        self.network = load_network(model)
        backbone = get_backbone(self.network)
        layer_count = len(backbone.layers)
        self._table_parent = backbone.embeddings if model.kind == "laya" else backbone
        self._table_name = "tok_embeddings" if model.kind == "laya" else "embed_tokens"
        table = self._table_parent[self._table_name]
        if factors := phrase_tokens.load_embedding_factors(model, template, table.weight.shape[1], config.seed):
            self._table_parent[self._table_name] = PhraseEmbedding(table, factors)
        if config.finetuning_mode == "lora":
            from mlx_lm.tuner.utils import linear_to_lora_layers

            lora_config = {"rank": backend.LORA_RANK, "scale": backend.LORA_ALPHA / backend.LORA_RANK, "dropout": 0.0}
            linear_to_lora_layers(backbone, layer_count, lora_config)

        self.network.freeze()
        for prefix, module in self.network.named_modules():
            trainable_keys = [
                key
                for key, value in module.items()
                if isinstance(value, mx.array)
                and not key.startswith("_")
                and backend.is_trainable(f"{prefix}.{key}".lstrip("."), config.finetuning_mode, layer_count)
            ]
            if trainable_keys:
                module.unfreeze(recurse=False, keys=trainable_keys)

    @contextmanager
    def _substitute_layers(self, functions: Mapping[int, Callable[..., mx.array]]) -> Iterator[None]:
        """Inside the block, `functions` replace the layers at their indices, and a Laya head has no layers."""
        backbone = get_backbone(self.network)
        head = self.network.get("head", SimpleNamespace(layers=[]))
        backbone_layers = backbone.layers
        head_layers = head.layers
        backbone.layers = [
            _LayerSubstitute(layer, functions[index]) if index in functions else layer
            for index, layer in enumerate(backbone_layers)
        ]
        head.layers = []
        try:
            yield
        finally:
            backbone.layers = backbone_layers
            head.layers = head_layers

    def truncate_layers(
        self, layer_count: int, skipped_updates: Float32s | None = None
    ) -> AbstractContextManager[None]:
        """Inside the block, the network runs only its first `layer_count` layers, and none in a Laya head.

        `skipped_updates`, shape (row_count, token_count, hidden_size), is added to the last one's output.
        """
        skipped_indices = range(layer_count, len(get_backbone(self.network).layers))
        functions: dict[int, Callable[..., mx.array]] = dict.fromkeys(skipped_indices, lambda hidden, *_, **__: hidden)
        if skipped_updates is not None:
            functions[layer_count] = lambda hidden, *_, **__: hidden + mx.array(skipped_updates)
        return self._substitute_layers(functions)

    def compute_skipped_updates(self, layer_count: int, batch: InputBatch) -> Float32s:
        """Return what the layers after the first `layer_count` add, shape (row_count, token_count, hidden_size)."""
        layers = get_backbone(self.network).layers
        states: list[mx.array] = []

        def record_layer(index: int, hidden: mx.array, *arguments: Any, **options: Any) -> mx.array:
            states.extend([hidden, layers[index](hidden, *arguments, **options)])
            return states[-1]

        with self._substitute_layers({index: partial(record_layer, index) for index in (layer_count, len(layers) - 1)}):
            compute_option_logits(self.network, batch)
        return np.array(states[-1] - states[0], dtype=np.float32)

    def export_weights(self) -> Weights:
        side_weights = {}
        lora_layers = [(name, module) for name, module in self.network.named_modules() if hasattr(module, "fuse")]
        for name, module in lora_layers:
            side_weights[name + LORA_A_SUFFIX] = np.array(module.lora_a).T
            side_weights[name + LORA_B_SUFFIX] = np.array(module.lora_b).T
        if lora_layers:
            self.network.update_modules(tree_unflatten([(name, module.fuse()) for name, module in lora_layers]))
        if isinstance(embedding := self._table_parent[self._table_name], PhraseEmbedding):
            self._table_parent[self._table_name] = embedding.materialize_embeddings()
            side_weights[EMBEDDING_MAP_KEY] = np.array(embedding.mapping)
        return _convert_to_arrays(self.network.parameters()) | side_weights


class TrainableMlp:
    def __init__(self, model: ModelSpec, template: Template, config: TrainerConfig) -> None:
        self._initial_weights = mlp.load_weights(model, template, config.seed)
        self.network = Mlp(self._initial_weights)

    def export_weights(self) -> Weights:
        return self._initial_weights | _convert_to_arrays(self.network.parameters())
