"""Each kind of student as a torch module for training, and its conversion back to a checkpoint's weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lunar_pilot.prompts.template import Template
from lunar_pilot.students import backend, mlp, phrase_tokens
from lunar_pilot.students.backend import TrainerConfig
from lunar_pilot.students.backends.torch.networks import NanoNetwork, load_network
from lunar_pilot.students.checkpoint import EMBEDDING_MAP_KEY, ModelSpec, Weights
from lunar_pilot.students.phrase_embedding import EmbeddingFactors


def _convert_to_arrays(tensors: dict[str, Any]) -> Weights:
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


class PhraseEmbedding(nn.Module):
    """Replaces `table`'s rows for phrase tokens. The basis is on the device, so a lookup needs no copy from it."""

    def __init__(self, table: Any, factors: EmbeddingFactors) -> None:
        super().__init__()
        column_indices, values = factors.build_padded_rows()
        self._factors = factors
        self.pretrained = table if factors.first_token_id else None
        self._column_indices = nn.Buffer(torch.from_numpy(column_indices), persistent=False)
        self._values = nn.Buffer(torch.from_numpy(values), persistent=False)
        self.mapping = nn.Parameter(torch.tensor(factors.mapping))

    def forward(self, input_ids: Tensor) -> Tensor:
        row_indices = (input_ids - self._factors.first_token_id).clamp(min=0)
        features = self._values.new_zeros(*input_ids.shape, len(self.mapping))
        features.scatter_add_(-1, self._column_indices[row_indices], self._values[row_indices])
        # Neighbouring values differ by less than bfloat16 resolves.
        with torch.autocast(input_ids.device.type, enabled=False):
            embeddings = features @ self.mapping
        if self.pretrained is None:
            return embeddings
        embeddings = embeddings * getattr(self.pretrained, "embed_scale", 1.0)  # Gemma's table scales its output
        is_phrase = input_ids[..., None] >= self._factors.first_token_id
        return torch.where(is_phrase, embeddings, self.pretrained(input_ids))

    def materialize_embeddings(self) -> Any:
        """Return an equivalent `nn.Embedding`. The module must be on the CPU."""
        rows = torch.from_numpy(self._factors.basis @ self.mapping.detach().numpy())
        if self.pretrained is None:
            return nn.Embedding.from_pretrained(rows)
        self.pretrained.weight.data[self._factors.first_token_id :] = rows
        return self.pretrained


def _add_lora_adapters(backbone: Any) -> Any:
    """Add an adapter to each linear map inside the layers, in place, and return PEFT's wrapper."""
    from peft import LoraConfig, get_peft_model

    target_types = {
        name: type(module).__name__
        for name, module in backbone.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and backend.LAYER_PATTERN.search(name)
    }
    config = LoraConfig(
        r=backend.LORA_RANK,
        lora_alpha=backend.LORA_ALPHA,
        target_modules=list(target_types),
        fan_in_fan_out="Conv1D" in target_types.values(),  # GPT-2 stores its matrices transposed
    )
    return get_peft_model(backbone, config)


class TrainableTextModel:
    def __init__(self, model: ModelSpec, template: Template, config: TrainerConfig) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.network = load_network(model)
            self.backbone = self.network.backbone
            self._peft_model = _add_lora_adapters(self.backbone) if config.finetuning_mode == "lora" else None
        table = self.backbone.get_input_embeddings()
        if factors := phrase_tokens.load_embedding_factors(model, template, table.weight.shape[1], config.seed):
            self.backbone.set_input_embeddings(PhraseEmbedding(table, factors))
        if config.device == "cpu" and not isinstance(self.network, NanoNetwork):
            self.backbone.set_attn_implementation("eager")  # the fused kernel's backward pass is slow on short rows
        self._layer_lists = {
            name: module
            for name, module in self.network.upstream_model.named_modules()
            if isinstance(module, nn.ModuleList) and backend.LAYER_PATTERN.search(f"{name.rpartition('.')[2]}.0.")
        }
        layer_count = self.backbone.config.num_hidden_layers
        for name, weight in self.list_parameters().items():
            weight.requires_grad_(backend.is_trainable(name, config.finetuning_mode, layer_count))

    def list_parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.network.upstream_model.named_parameters())

    def _get_backbone_layers(self) -> nn.ModuleList:
        return next(layers for name, layers in self._layer_lists.items() if not name.startswith("head."))

    @contextmanager
    def truncate_layers(self, layer_count: int, skipped_updates: Tensor | None = None) -> Iterator[None]:
        """Inside the block, the network has only its first `layer_count` layers, and none in a Laya head.

        `skipped_updates`, shape (row_count, token_count, hidden_size), is added to the last one's output.
        """
        with ExitStack() as stack:
            if skipped_updates is not None:
                last_layer = self._get_backbone_layers()[layer_count - 1]
                stack.enter_context(last_layer.register_forward_hook(lambda _, __, hidden: hidden + skipped_updates))
            for name, layers in self._layer_lists.items():
                kept_layers = layers[: 0 if name.startswith("head.") else layer_count]
                self.network.upstream_model.set_submodule(name, kept_layers)
                stack.callback(self.network.upstream_model.set_submodule, name, layers)
            yield

    def compute_skipped_updates(self, layer_count: int, inputs: Sequence[Tensor]) -> Tensor:
        """Return what the layers after the first `layer_count` add, shape (row_count, token_count, hidden_size)."""
        layers = self._get_backbone_layers()
        outputs: list[Tensor] = []
        with ExitStack() as stack:
            for layer in (layers[layer_count - 1], layers[-1]):
                stack.enter_context(layer.register_forward_hook(lambda _, __, hidden: outputs.append(hidden)))
            self.network(*inputs)
        return outputs[1] - outputs[0]

    def export_weights(self) -> Weights:
        network = self.network.cpu()
        parameters = self.list_parameters()
        side_weights = {name.replace(".default.", "."): parameters[name] for name in parameters if ".lora_" in name}
        if isinstance(embedding := self.backbone.get_input_embeddings(), PhraseEmbedding):
            self.backbone.set_input_embeddings(embedding.materialize_embeddings())
            side_weights[EMBEDDING_MAP_KEY] = embedding.mapping
        if self._peft_model:
            self._peft_model.merge_and_unload()
        # Tied weights are listed once, as transformers saves them.
        weights = self.list_parameters() if network.is_causal else network.upstream_model.state_dict()
        return _convert_to_arrays(weights | side_weights)


class Mlp(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        linear_layers = []
        for matrix, bias in mlp.list_layers(weights):
            layer = nn.Linear(matrix.shape[1], matrix.shape[0])
            layer.load_state_dict({"weight": torch.tensor(matrix), "bias": torch.tensor(bias)}, assign=True)
            linear_layers.append(layer)
        self.output = linear_layers.pop()
        self.layers = nn.ModuleList(linear_layers)

    def forward(self, hidden: Tensor) -> Any:
        for layer in self.layers:
            hidden = nn.functional.silu(layer(hidden))
        return self.output(hidden)


class TrainableMlp:
    def __init__(self, model: ModelSpec, template: Template, config: TrainerConfig) -> None:
        self._initial_weights = mlp.load_weights(model, template, config.seed)
        self.network = self.backbone = Mlp(self._initial_weights)

    def list_parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters())

    def export_weights(self) -> Weights:
        return self._initial_weights | _convert_to_arrays(self.network.cpu().state_dict())
