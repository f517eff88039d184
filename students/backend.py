"""The interface that the torch and MLX backends implement, and the training rules that they share."""

import importlib
import importlib.util
import platform
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, SupportsFloat, cast

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.errors import require_extra
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.checkpoint import Checkpoint, FinetuningMode, ModelSpec, Weights
from lunar_pilot.students.encoding import HeadBuilder, TokenBatch
from lunar_pilot.students.mlp import FeatureBatch

type Float32s = NDArray[np.float32]
type BackendName = Literal["auto", "torch", "mlx"]
type Precision = Literal["auto", "fp32", "bf16"]
type OptimizerName = Literal["adamw", "muon", "shampoo"]
type InputBatch = TokenBatch | FeatureBatch
# Inputs and their targets, shape (batch_size * group_count, max_option_count).
type MicroBatch = tuple[InputBatch, Float32s]

TOP_LAYER_COUNT = 2  # layers that `--tune top` trains
LORA_RANK = 16
LORA_ALPHA = 32
ADAMW_BETAS = (0.9, 0.98)
WEIGHT_DECAY = 0.01
ADAMW_UPDATE_RMS = 0.2  # Muon's update is scaled to this, so that both optimizers take one learning rate
MAX_GRADIENT_NORM = 1.0
MASKED_LOGIT = -1e4  # for the padding after a question's last option
MAX_ERROR_LENGTH = 300
PROBE_MATRIX_SIZE = 1024  # for `measure_flop_rate`
LAYER_PATTERN = re.compile(r"(?:^|\.)(?:layers?|h)\.(\d+)\.")
FINAL_NORM_PATTERN = re.compile(r"(final_norm|model\.norm|ln_f)\.")
LAYA_HEAD_PREFIXES = ("head.", "type_emb.", "scorer.")


@dataclass(frozen=True)
class TrainerConfig:
    """What a backend needs to prepare a model for training."""

    finetuning_mode: FinetuningMode
    seed: int
    device: str
    optimizer: OptimizerName
    precision: Precision = "auto"
    compile: bool = False
    temperature: float = 1.0  # divides the logits in the loss
    warmup_layer_count: int = 0  # layers that run while `Learner.is_warming_up`. A Laya head's layers are skipped.


class Scorer(Protocol):
    """Inference for a text student."""

    fixed_batch_size: int | None  # None if a row's logits never depend on the batch size
    efficient_token_count: int  # a batch of this many tokens is much faster per row than the fixed size, or 0

    def compute_logits(self, batch: TokenBatch) -> Float32s:
        """Return the options' logits before the temperature, shape (row_count, max_option_count)."""


class Learner(Protocol):
    """A model in training, with its optimizers."""

    pad_to_multiple_of: int  # tokens
    is_warming_up: bool  # set by the training loop; see `TrainerConfig.warmup_layer_count`

    def compute_logits(self, batch: InputBatch) -> Float32s:
        """Return the network's output, which `Objective.group_logits` takes."""

    def measure_skipped_updates(self, batch: InputBatch) -> None:
        """Record what the layers that the warm-up skips add for `batch`. The warm-up then adds it in their place."""

    def train_step(self, micro_batches: Sequence[MicroBatch], learning_rate: float) -> SupportsFloat:
        """Make one update from micro-batches of equal size.

        Returns:
            The mean loss. It may still be on the device: converting it to `float` waits for the update to finish.
        """

    def save_state(self, path: Path) -> None:
        """Write the trainable weights and the optimizers' state."""

    def load_state(self, path: Path) -> None:
        """Restore what `save_state` wrote."""

    def export_weights(self) -> Weights:
        """Return every weight, merged and under its upstream torch name. The learner is unusable afterwards.

        The embedding map and the LoRA factors, if there are any, are included under their own names.
        """


class Backend(Protocol):
    """Implemented by a module, so that the other backend's library is never imported."""

    build_head: HeadBuilder

    def select_device(self, name: str) -> str:
        """Resolve a `--device` value, or raise InputError if there is no such device."""

    def get_gpu_memory(self, device: str) -> int:
        """Return the dedicated memory of `device` in bytes, or 0 if it has none."""

    def measure_flop_rate(self, device: str) -> float:
        """Return the floating-point operations per second of a matrix product on `device`."""

    def load_scorer(self, checkpoint: Checkpoint, device: str, precision: Precision) -> Scorer: ...

    def create_learner(self, model: ModelSpec, template: Template, config: TrainerConfig) -> Learner: ...


def resolve_backend_name(name: BackendName, model: ModelSpec | None = None) -> Literal["torch", "mlx"]:
    """Resolve `auto`: to MLX on Apple silicon if it is installed and supports `model`, and otherwise to torch."""
    if name != "auto":
        return name
    is_apple_silicon = platform.system() == "Darwin" and platform.machine() == "arm64"
    if not (is_apple_silicon and importlib.util.find_spec("laya_mlx")):
        return "torch"
    with require_extra("mlx"):
        from lunar_pilot.students.backends.mlx.networks import supports_model

    return "mlx" if model is None or supports_model(model) else "torch"


def load_backend(name: BackendName) -> Backend:
    """Import a backend, or raise InputError if its extra is not installed."""
    resolved_name = resolve_backend_name(name)
    with require_extra("mlx") if resolved_name == "mlx" else nullcontext():
        return cast(Backend, importlib.import_module(f"lunar_pilot.students.backends.{resolved_name}.backend"))


def summarize_error(error: Exception) -> str:
    """Return a library's error message as one line of at most `MAX_ERROR_LENGTH` characters."""
    return " ".join(str(error).split())[:MAX_ERROR_LENGTH]


def is_trainable(weight_name: str, finetuning_mode: FinetuningMode, layer_count: int) -> bool:
    """Return whether a weight is updated.

    Weights that the logits do not depend on are frozen, because data-parallel training waits for every gradient.
    """
    if weight_name.startswith(("act_head.", "temperature")) or ".pooler." in weight_name:
        return False
    if finetuning_mode == "full" or weight_name.startswith(LAYA_HEAD_PREFIXES) or weight_name.endswith(".mapping"):
        return True
    if finetuning_mode == "lora":
        return ".lora_" in weight_name
    if layer_match := LAYER_PATTERN.search(weight_name):
        return int(layer_match[1]) >= layer_count - TOP_LAYER_COUNT
    return bool(FINAL_NORM_PATTERN.search(weight_name))


def is_skipped_in_warmup(weight_name: str, warmup_layer_count: int) -> bool:
    """Return whether a weight belongs to a layer that the warm-up skips. With a count of 0, none does."""
    layer_match = LAYER_PATTERN.search(weight_name)
    if not (warmup_layer_count and layer_match):
        return False
    return weight_name.startswith("head.") or int(layer_match[1]) >= warmup_layer_count


def is_hidden_matrix(weight_name: str, shape: Sequence[int]) -> bool:
    """Return whether Muon can update a weight. Embeddings, norms, adapters and the output layer use AdamW."""
    return len(shape) == 2 and bool(LAYER_PATTERN.search(weight_name)) and ".lora_" not in weight_name
