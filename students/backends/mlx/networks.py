"""Each kind of student as an MLX module from inputs to logits. The only user of laya-mlx's private API."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from laya_mlx.common import build_head
from laya_mlx.model import DecisionModel, EncoderConfig, sanitize_weights
from mlx.utils import tree_flatten

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.files import read_json
from lunar_pilot.students import mlp
from lunar_pilot.students.backend import MASKED_LOGIT, InputBatch, summarize_error
from lunar_pilot.students.checkpoint import LAYA_CONFIG_FILE, ModelSpec, Weights

__all__ = ["build_head", "compute_option_logits", "get_backbone", "load_network", "quantize_network"]

QUANTIZATION_GROUP_SIZE = 32  # weights that share a scale
UNSUPPORTED_MODEL_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RuntimeError)


class Mlp(nn.Module):  # type: ignore[misc]
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        linear_layers = [
            nn.Linear(*matrix.shape[::-1]).update({"weight": mx.array(matrix), "bias": mx.array(bias)})
            for matrix, bias in mlp.list_layers(weights)
        ]
        self.output = linear_layers.pop()
        self.layers = linear_layers

    def __call__(self, hidden: mx.array) -> mx.array:
        for layer in self.layers:
            hidden = layer(hidden)
            hidden = hidden * mx.sigmoid(hidden)  # `nn.silu` is compiled, which on a CPU takes a C++ compiler
        return self.output(hidden)


def flatten_parameters(tree: Any) -> dict[str, Any]:
    """Convert nested parameters to a mapping by dotted name."""
    return dict(tree_flatten(tree))


def get_backbone(network: Any) -> Any:
    """Return a text model's transformer, without an output head."""
    return network.encoder if isinstance(network, DecisionModel) else network.model


def compute_option_logits(network: Any, batch: InputBatch) -> mx.array:
    """Return shape (row_count, max_option_count) for a text model, and (batch_size, option_count) for an mlp."""
    arrays = [mx.array(array) for array in vars(batch).values()]
    if isinstance(network, Mlp):
        return network(*arrays)
    input_ids, attention_mask, option_indices, option_mask = arrays
    if isinstance(network, DecisionModel):
        question_types = mx.zeros_like(input_ids[:, 0])  # "choice"
        return network(*arrays, question_types)[0]
    backbone = get_backbone(network)
    last_hidden = backbone(input_ids)[mx.arange(input_ids.shape[0]), attention_mask.sum(axis=1) - 1]
    output_layer = network.lm_head if "lm_head" in network else backbone.embed_tokens.as_linear
    return mx.where(option_mask, mx.take_along_axis(output_layer(last_hidden), option_indices, axis=1), MASKED_LOGIT)


def quantize_network(network: Any, bits: int) -> None:
    """Quantize the backbone in place. The head is small and every logit depends on it, so it stays in float32."""
    nn.quantize(get_backbone(network), QUANTIZATION_GROUP_SIZE, bits)


def _add_legacy_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Repeat transformers 5's `rope_parameters` under the older keys, which are all that most of mlx-lm reads."""
    rope_parameters = config.get("rope_parameters")
    if not rope_parameters:
        return config
    scaling = dict(rope_parameters.get("full_attention", rope_parameters))
    legacy_keys = {key: scaling[key] for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if (rope_type := scaling.get("rope_type", "default")) != "default":
        legacy_keys["rope_scaling"] = scaling | {"type": rope_type}
    if sliding_parameters := rope_parameters.get("sliding_attention"):
        legacy_keys["rope_local_base_freq"] = sliding_parameters["rope_theta"]
    return config | legacy_keys


def _build_causal_model(config: dict[str, Any]) -> Any:
    from mlx_lm.utils import _get_classes

    model_class, arguments_class = _get_classes(config)
    network = model_class(arguments_class.from_dict(_add_legacy_rope_keys(config)))
    if "embed_tokens" not in get_backbone(network):
        raise ValueError(f"the embedding layout of {config['model_type']} models is not supported")
    return network


def supports_model(model: ModelSpec) -> bool:
    """Return whether MLX implements the architecture. Its arrays are lazy, so this allocates no weights."""
    try:
        if model.kind == "laya":
            EncoderConfig.from_dict(model.network_config)
        elif model.kind == "causal":
            _build_causal_model(model.network_config)
    except UNSUPPORTED_MODEL_ERRORS:
        return False
    return True


def _load_weights(network: Any, model: ModelSpec) -> None:
    weights: dict[str, Any] = {}
    for path in sorted((model.weights_directory or model.directory).glob("model*.safetensors")):
        for name, values in mx.load(str(path)).items():
            # One training step in float16 gives NaN. Quantized weights are packed in uint32.
            weights[name] = values if values.dtype == mx.uint32 else values.astype(mx.float32)
    if model.pretrained_weights == "encoder":
        network = network.encoder
        weights = {name.removeprefix("model."): values for name, values in weights.items()}
        weights = {name: weights[name] for name in flatten_parameters(network.parameters())}
    else:
        sanitize = sanitize_weights if model.kind == "laya" else getattr(network, "sanitize", dict)
        weights = sanitize(weights)
    if model.stored_vocabulary_size:
        vocabulary_size = model.network_config["vocab_size"]
        for name, initial_values in flatten_parameters(network.parameters()).items():
            if initial_values.shape[:1] == (vocabulary_size,):  # an embedding table: truncate it, or add zero rows
                weights[name] = mx.concatenate([weights[name], mx.zeros_like(initial_values)])[:vocabulary_size]
    network.load_weights(list(weights.items()))


def load_network(model: ModelSpec, bits: int | None = None) -> Any:
    """Load a text model in evaluation mode. `bits` is set if its stored weights are quantized."""
    try:
        if model.kind == "causal":
            network = _build_causal_model(model.network_config)
        else:
            laya_config = read_json(model.directory / LAYA_CONFIG_FILE)
            network = DecisionModel(EncoderConfig.from_dict(model.network_config), laya_config)
        if bits:
            quantize_network(network, bits)
        if model.pretrained_weights != "whole":
            # At its default scale it would dominate the encoder's output.
            network.type_emb.weight = mx.zeros_like(network.type_emb.weight)
        if model.pretrained_weights != "none":
            _load_weights(network, model)
    except UNSUPPORTED_MODEL_ERRORS as error:
        directory = model.weights_directory or model.directory
        raise InputError(
            f"MLX cannot run the model in {directory} ({summarize_error(error)}): try --backend torch"
        ) from None
    mx.eval(network.parameters())
    return network.eval()
