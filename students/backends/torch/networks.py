"""Text models as torch modules from token rows to option logits. The only user of Laya's private API."""

from pathlib import Path
from typing import Any, cast, override

import torch
from laya.common import DecisionModel, build_head, build_model
from safetensors.torch import load_file
from torch import Tensor, nn

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.checkpoints import WEIGHTS_FILE
from lunar_pilot.data.files import read_json
from lunar_pilot.students.backend import MASKED_LOGIT, InputBatch, Precision, summarize_error
from lunar_pilot.students.backends.torch.devices import copy_to_device, has_native_bfloat16
from lunar_pilot.students.backends.torch.nano_encoder import NanoEncoder
from lunar_pilot.students.checkpoint import LAYA_CONFIG_FILE, NETWORK_CONFIG_FILES, ModelSpec, get_torch_weight_name

__all__ = ["Network", "build_head", "convert_to_tensors", "load_network", "uses_bfloat16"]


class Network(nn.Module):
    """Wraps `upstream_model`, the library's own module, whose weights a checkpoint holds."""

    def __init__(self, upstream_model: Any, is_causal: bool) -> None:
        super().__init__()
        self.upstream_model = upstream_model
        self.is_causal = is_causal

    @property
    def backbone(self) -> Any:
        """The transformer, without an output head."""
        return self.upstream_model.base_model if self.is_causal else self.upstream_model.encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor, option_indices: Tensor, option_mask: Tensor) -> Tensor:
        """Take the fields of a `TokenBatch`, and return logits of shape (row_count, max_option_count)."""
        if not self.is_causal:
            question_types = torch.zeros_like(input_ids[:, 0])  # "choice"
            logits, _ = self.upstream_model(input_ids, attention_mask, option_indices, option_mask, question_types)
            return cast(Tensor, logits)
        # Padding is on the right, so causal attention needs no mask. Only the options' rows of the head are used.
        hidden = self.backbone(input_ids=input_ids, use_cache=False).last_hidden_state
        last_hidden = hidden[torch.arange(len(input_ids), device=input_ids.device), attention_mask.sum(dim=1) - 1]
        option_embeddings = self.upstream_model.get_output_embeddings().weight[option_indices]
        logits = (option_embeddings.float() * last_hidden[:, None].float()).sum(dim=-1)
        return cast(Tensor, logits.masked_fill(~option_mask, MASKED_LOGIT))


def gather_positions(hidden: Tensor, positions: Tensor | None) -> Tensor:
    """Select tokens from each row.

    Args:
        hidden: Shape (row_count, token_count, hidden_size).
        positions: Shape (row_count, position_count), or None for all tokens.
    Returns:
        Shape (row_count, position_count, hidden_size).
    """
    if positions is None:
        return hidden
    row_starts = torch.arange(hidden.shape[0], device=hidden.device)[:, None] * hidden.shape[1]
    return nn.functional.embedding(row_starts + positions, hidden.flatten(0, 1))


def _apply_rotary_embedding(vectors: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """As transformers' function, without its copy to float32 and back."""
    return torch.addcmul(vectors * cos, vectors.roll(vectors.shape[-1] // 2, -1), signed_sin)


def _project_parts(layer: Any, *inputs: Tensor) -> list[Tensor]:
    """Apply the i-th of `len(inputs)` equal parts of a fused linear layer to `inputs[i]`.

    Slices of one product would not be contiguous, which slows every later operation and the backward pass.
    """
    if type(layer) is not nn.Linear or layer.bias is not None:  # it has an adapter
        return [layer(hidden).chunk(len(inputs), dim=-1)[index] for index, hidden in enumerate(inputs)]
    return list(map(nn.functional.linear, inputs, layer.weight.chunk(len(inputs)), strict=True))


def _count_shared_tokens(input_ids: Tensor) -> int:
    """Return the length of the prefix that all rows share, or 0 on a GPU, where reading it would stall the queue."""
    if not input_ids.is_cpu or not torch.is_grad_enabled():  # in inference, a row must not depend on its batch
        return 0
    return int((input_ids == input_ids[:1]).all(dim=0)[:-1].cumprod(dim=0).sum())


class NanoNetwork(Network):
    """The upstream computation, without the parts that no logit depends on.

    With no head layers, the last layer's queries and MLP are needed only at the options' positions. In training, the
    question's tokens are embedded and projected once for the whole batch. Together that saves half of the arithmetic.
    """

    def _compute_rotations(self, hidden: Tensor, token_count: int) -> list[Tensor]:
        """Return the cosines and the signed sines, each of shape (token_count, 1, head_size)."""
        positions = torch.arange(token_count, device=hidden.device)
        angles = positions[:, None, None] * self.backbone.rotary_frequencies
        return [angles.cos().tile(2), torch.cat([-angles.sin(), angles.sin()], dim=-1)]

    def _project_tokens(
        self, attention: Any, hidden: Tensor, rotations: list[Tensor], positions: Tensor | None
    ) -> list[Tensor]:
        """Return the queries at `positions`, the keys and the values, each (rows, heads, tokens, head_size)."""
        head_size = self.backbone.head_size
        parts = _project_parts(attention.Wqkv, gather_positions(hidden, positions), hidden, hidden)
        query, key, value = (part.unflatten(-1, (-1, head_size)) for part in parts)
        rotations = [table.to(key.dtype) for table in rotations]
        query_rotations = [head_size**-0.5 * (table if positions is None else table[positions]) for table in rotations]
        parts = [_apply_rotary_embedding(query, *query_rotations), _apply_rotary_embedding(key, *rotations), value]
        return [part.transpose(1, 2) for part in parts]

    def _project_first_layer(
        self, input_ids: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the embeddings, the rotations, and the result of `_project_tokens`."""
        attention = self.backbone.layers[0].attn
        shared_count = _count_shared_tokens(input_ids) if positions is None else 0
        hidden = self.backbone.embed_tokens(input_ids[:, shared_count:])
        rotations = self._compute_rotations(hidden, input_ids.shape[1])
        parts = self._project_tokens(attention, hidden, [table[shared_count:] for table in rotations], positions)
        if shared_count:
            prefix = self.backbone.embed_tokens(input_ids[:1, :shared_count])
            prefix_parts = self._project_tokens(attention, prefix, [table[:shared_count] for table in rotations], None)
            hidden, *parts = (
                torch.cat([shared.expand(len(own), *shared.shape[1:]), own], dim=-2)
                for shared, own in zip((prefix, *prefix_parts), (hidden, *parts), strict=True)
            )
        return hidden, rotations, parts

    @override
    def forward(self, input_ids: Tensor, attention_mask: Tensor, option_indices: Tensor, option_mask: Tensor) -> Tensor:
        layers = self.backbone.layers
        score_offsets = ~attention_mask[:, None, None] * MASKED_LOGIT
        for layer in layers:
            positions = option_indices if layer is layers[-1] else None
            if layer is layers[0]:
                hidden, rotations, (query, key, value) = self._project_first_layer(input_ids, positions)
            else:
                query, key, value = self._project_tokens(layer.attn, layer.attn_norm(hidden), rotations, positions)
            scores = (query @ key.contiguous().mT).add_(score_offsets.to(key.dtype))
            context = (scores.softmax(dim=-1) @ value).transpose(1, 2).flatten(2)
            hidden = gather_positions(hidden, positions) + layer.attn.Wo(context)
            normalized = layer.mlp_norm(hidden)
            activation, gate = _project_parts(layer.mlp.Wi, normalized, normalized)
            hidden = hidden + layer.mlp.Wo(nn.functional.gelu(activation) * gate)
        logits = self.upstream_model.scorer(self.backbone.final_norm(hidden) + self.upstream_model.type_emb.weight[0])
        return cast(Tensor, logits[..., 0].float().masked_fill(~option_mask, MASKED_LOGIT))


def convert_to_tensors(batch: InputBatch, device: str | torch.device) -> tuple[Tensor, ...]:
    """Return the batch's fields in order, as a network's `forward` takes them."""
    arrays = (array.astype("int64") if array.dtype.kind == "i" else array for array in vars(batch).values())
    return tuple(copy_to_device(array, device) for array in arrays)


def uses_bfloat16(precision: Precision, device: torch.device) -> bool:
    """Resolve `auto` to bfloat16 where the hardware computes it natively."""
    return has_native_bfloat16(device) if precision == "auto" else precision == "bf16"


def _load_config(model: ModelSpec) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model.directory / NETWORK_CONFIG_FILES[model.kind], trust_remote_code=False)


def _load_pretrained(auto_class: Any, model: ModelSpec) -> Any:
    config = _load_config(model)
    if model.stored_vocabulary_size:
        config.vocab_size = model.stored_vocabulary_size
    network, loading_info = auto_class.from_pretrained(
        model.weights_directory or model.directory,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,  # they would be downloaded from the Hub and run
        output_loading_info=True,
    )
    if missing_names := sorted(name for name in loading_info["missing_keys"] if "pooler" not in name):
        raise ValueError(f"it has no {missing_names[0]}")
    if model.stored_vocabulary_size:
        network.resize_token_embeddings(model.network_config["vocab_size"], mean_resizing=False)
    return network


def _create_decision_model(encoder: nn.Module, laya_config: dict[str, Any]) -> Any:
    decision_model = DecisionModel(encoder, laya_config["head_layers"], len(laya_config["act_costs"]) + 1)
    nn.init.zeros_(decision_model.type_emb.weight)  # at its default scale it would dominate the encoder's output
    return decision_model


def _load_laya_weights(decision_model: Any, directory: Path) -> None:
    weights = load_file(directory / WEIGHTS_FILE)
    decision_model.load_state_dict({get_torch_weight_name(name): values for name, values in weights.items()})


def _load_nano(model: ModelSpec) -> NanoNetwork:
    laya_config = read_json(model.directory / LAYA_CONFIG_FILE)
    decision_model = _create_decision_model(NanoEncoder(model.network_config), laya_config)
    if model.pretrained_weights == "whole":
        _load_laya_weights(decision_model, model.directory)
    return NanoNetwork(decision_model, is_causal=False)


def _load_upstream_model(model: ModelSpec) -> Any:
    from transformers import AutoModel, AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if model.kind == "causal":
        return _load_pretrained(AutoModelForCausalLM, model)
    laya_config = read_json(model.directory / LAYA_CONFIG_FILE)
    if "auto_map" in model.network_config:
        raise ValueError("it needs code of its own, which is never run")
    if model.pretrained_weights == "whole":
        weights_directory = model.weights_directory or model.directory
        decision_model = build_model(laya_config, str(weights_directory / "encoder"), pretrained=False)
        _load_laya_weights(decision_model, weights_directory)
        if model.stored_vocabulary_size:
            decision_model.encoder.resize_token_embeddings(model.network_config["vocab_size"], mean_resizing=False)
        return decision_model.float()
    if model.pretrained_weights == "encoder":
        return _create_decision_model(_load_pretrained(AutoModel, model), laya_config)
    return _create_decision_model(AutoModel.from_config(_load_config(model)), laya_config)


def load_network(model: ModelSpec) -> Network:
    """Load a text model in evaluation mode. Training keeps that mode, since dropout would make it irreproducible."""
    try:
        if model.is_nano and not read_json(model.directory / LAYA_CONFIG_FILE)["head_layers"]:
            return _load_nano(model).eval()
        upstream_model = _load_upstream_model(model)
    except (ValueError, KeyError, AttributeError, RuntimeError, OSError) as error:
        directory = model.weights_directory or model.directory
        raise InputError(f"torch cannot open the model in {directory}: {summarize_error(error)}") from None
    return Network(upstream_model, is_causal=model.kind == "causal").eval()
