"""The weights of `nano`'s encoder, under the names of transformers' ModernBERT.

`NanoNetwork` has the computation. Importing transformers for the weights alone would double a short run's time.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

INITIALIZATION_CUTOFF = 2.0  # standard deviations


@dataclass(frozen=True)
class NanoConfig:
    """The entries of `encoder/config.json` that the weights depend on. Laya and PEFT read it too."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    initializer_range: float
    rope_parameters: dict[str, Any]


def _create_linear(input_size: int, output_size: int, standard_deviation: float) -> nn.Linear:
    layer = nn.Linear(input_size, output_size, bias=False)
    limit = INITIALIZATION_CUTOFF * standard_deviation
    nn.init.trunc_normal_(layer.weight, std=standard_deviation, a=-limit, b=limit)
    return layer


def _create_layer(config: NanoConfig, layer_index: int) -> nn.Module:
    width = config.hidden_size
    input_deviation = config.initializer_range
    output_deviation = input_deviation / math.sqrt(2 * config.num_hidden_layers)
    attention = {
        "Wqkv": _create_linear(width, 3 * width, input_deviation),
        "Wo": _create_linear(width, width, output_deviation),
    }
    mlp = {
        "Wi": _create_linear(width, 2 * config.intermediate_size, input_deviation),
        "Wo": _create_linear(config.intermediate_size, width, output_deviation),
    }
    return nn.ModuleDict(
        {
            "attn_norm": nn.LayerNorm(width, bias=False) if layer_index else nn.Identity(),
            "attn": nn.ModuleDict(attention),
            "mlp_norm": nn.LayerNorm(width, bias=False),
            "mlp": nn.ModuleDict(mlp),
        }
    )


class NanoEncoder(nn.Module):
    """Built from `encoder/config.json`, with ModernBERT's initialization."""

    def __init__(self, network_config: dict[str, Any]) -> None:
        super().__init__()
        config = NanoConfig(**{field.name: network_config[field.name] for field in fields(NanoConfig)})
        self.config = config
        width = config.hidden_size
        self.embeddings: Any = nn.ModuleDict(
            {"tok_embeddings": nn.Embedding(config.vocab_size, width), "norm": nn.LayerNorm(width, bias=False)}
        )
        self.layers = nn.ModuleList(_create_layer(config, index) for index in range(config.num_hidden_layers))
        self.final_norm = nn.LayerNorm(width, bias=False)
        self.head_size = width // config.num_attention_heads
        rope_theta = config.rope_parameters["full_attention"]["rope_theta"]
        frequencies = rope_theta ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        self.rotary_frequencies = nn.Buffer(frequencies, persistent=False)  # radians per token

    def get_input_embeddings(self) -> Any:
        return self.embeddings.tok_embeddings

    def set_input_embeddings(self, table: nn.Module) -> None:
        self.embeddings.tok_embeddings = table

    def embed_tokens(self, input_ids: Tensor) -> Any:
        """Return shape (*input_ids.shape, hidden_size)."""
        return self.embeddings.norm(self.embeddings.tok_embeddings(input_ids))
