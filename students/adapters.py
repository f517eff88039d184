"""A student's LoRA adapter in PEFT's format, which is saved beside the merged weights.

It applies to the base's causal model or encoder. A Laya head is not part of it.
"""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from lunar_pilot.data.checkpoints import check_weights
from lunar_pilot.data.files import write_json
from lunar_pilot.students.backend import LORA_ALPHA, LORA_RANK
from lunar_pilot.students.checkpoint import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, ModelSpec, Weights, write_weights
from lunar_pilot.students.phrase_tokens import FIRST_TOKEN_KEY

PEFT_PREFIX = "base_model.model."
LORA_A_SUFFIX = ".lora_A.weight"  # shape (rank, input_size)
LORA_B_SUFFIX = ".lora_B.weight"  # shape (output_size, rank)
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"  # despite its name, PEFT stores whole rows in it


def _get_peft_name(weight_name: str, model: ModelSpec) -> str:
    return PEFT_PREFIX + (weight_name.removeprefix("encoder.") if model.kind == "laya" else weight_name)


def _stack_on_earlier_rounds(factors: Weights, model: ModelSpec) -> Weights | None:
    """Each round starts from merged weights, so the total update is the rounds' factors joined along the rank.

    Returns None if an earlier round changed the weights in a way that no adapter expresses.
    """
    if model.weights_directory:  # `model` is the base itself
        return factors
    earlier_path = model.directory / ADAPTER_WEIGHTS_FILE
    if not earlier_path.exists():
        return None
    check_weights(earlier_path)
    earlier_factors = load_file(earlier_path)
    return {
        name: np.concatenate([earlier_factors[name], factor], axis=0 if name.endswith(LORA_A_SUFFIX) else 1)
        for name, factor in factors.items()
    }


def write_adapter(output_directory: Path, model: ModelSpec, weights: Weights, base_name: str) -> None:
    """Write the adapter of a LoRA run. For other runs, write nothing.

    Args:
        output_directory: The new checkpoint.
        model: The model that this round started from.
        weights: From `Learner.export_weights`.
        base_name: The `--base`, as the provenance records it.
    """
    round_factors = {_get_peft_name(name, model): factor for name, factor in weights.items() if ".lora_" in name}
    tensors = _stack_on_earlier_rounds(round_factors, model) if round_factors else None
    if tensors is None:
        return
    target_names = [name.removesuffix(LORA_A_SUFFIX) for name in tensors if name.endswith(LORA_A_SUFFIX)]
    rank = len(tensors[target_names[0] + LORA_A_SUFFIX])
    config: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if model.kind == "causal" else None,
        "base_model_name_or_path": base_name.partition("@")[0],
        "r": rank,
        "lora_alpha": rank * LORA_ALPHA // LORA_RANK,
        "target_modules": [name.removeprefix(PEFT_PREFIX) for name in target_names],
    }
    if (first_token_id := model.network_config.get(FIRST_TOKEN_KEY)) is not None:
        vocabulary_size = model.network_config["vocab_size"]
        table_name = next(name for name, values in weights.items() if values.shape[:-1] == (vocabulary_size,))
        module_name = _get_peft_name(table_name.removesuffix(".weight"), model)
        tensors[module_name + TOKEN_ROWS_SUFFIX] = weights[table_name][first_token_id:]
        config["trainable_token_indices"] = list(range(first_token_id, vocabulary_size))
    write_weights(output_directory / ADAPTER_WEIGHTS_FILE, tensors)
    write_json(output_directory / ADAPTER_CONFIG_FILE, config)
