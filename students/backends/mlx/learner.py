"""Inference and optimizer steps on MLX, in float32."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx import optimizers
from mlx.utils import tree_map, tree_unflatten

from lunar_pilot.prompts.template import Template
from lunar_pilot.students import backend
from lunar_pilot.students.backend import Float32s, InputBatch, MicroBatch, TrainerConfig
from lunar_pilot.students.backends.mlx.networks import compute_option_logits, flatten_parameters
from lunar_pilot.students.backends.mlx.shampoo import Shampoo
from lunar_pilot.students.backends.mlx.trainable import TrainableMlp, TrainableTextModel
from lunar_pilot.students.checkpoint import ModelSpec, Weights
from lunar_pilot.students.objective import Objective
from lunar_pilot.students.shampoo import find_rule, select_optimizer
from lunar_pilot.students.warmup import select_skipped_updates

INFERENCE_BATCH_SIZES = {"cpu": 4, "gpu": 32}  # rows


@contextmanager
def _translate_memory_errors() -> Iterator[None]:
    """MLX reports a failed allocation as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if "malloc" in str(error) or "insufficient memory" in str(error).lower():
            raise MemoryError from error
        raise


@dataclass(frozen=True)
class ParameterGroup:
    weight_names: list[str]
    optimizer: Any
    learning_rate_scale: float
    update_scale: float  # unlike `learning_rate_scale`, it does not apply to the weight decay
    is_skipped_in_warmup: bool

    def apply_gradients(self, gradients: dict[str, Any], weights: dict[str, Any], learning_rate: float) -> None:
        """Replace the group's entries in `weights`, with decoupled weight decay as on torch.

        MLX's Muon would add its own decay to the gradient, and orthogonalization would then rescale it.
        """
        learning_rate *= self.learning_rate_scale
        decay_factor = 1 - learning_rate * backend.WEIGHT_DECAY
        self.optimizer.learning_rate = learning_rate * self.update_scale
        updated = self.optimizer.apply_gradients(
            {"weights": [gradients[name] for name in self.weight_names]},
            {"weights": [decay_factor * weights[name] for name in self.weight_names]},
        )
        weights.update(zip(self.weight_names, updated["weights"], strict=True))


def create_parameter_groups(weights: dict[str, Any], config: TrainerConfig) -> list[ParameterGroup]:
    """Muon gets one group per column count, because the scale that matches torch's update depends on it."""
    names_by_group = defaultdict(list)
    for name, weight in weights.items():
        optimizer_name, scale = select_optimizer(name, weight.shape, config)
        column_count = weight.shape[1] if optimizer_name == "muon" else 0
        is_skipped = backend.is_skipped_in_warmup(name, config.warmup_layer_count)
        names_by_group[optimizer_name, scale, column_count, is_skipped].append(name)
    groups = []
    for (optimizer_name, scale, column_count, is_skipped), names in sorted(names_by_group.items()):
        optimizer: Any = optimizers.Adam(0.0, list(backend.ADAMW_BETAS), bias_correction=True)
        update_scale = 1.0
        if optimizer_name == "muon":
            optimizer = optimizers.Muon(0.0, weight_decay=0.0)
            update_scale = backend.ADAMW_UPDATE_RMS * column_count**0.5
        elif optimizer_name == "shampoo":
            rules = [find_rule(name, weights[name].shape, config.finetuning_mode) for name in names]
            optimizer = Shampoo([rule for rule in rules if rule])
        groups.append(ParameterGroup(names, optimizer, scale, update_scale, is_skipped))
    return groups


class MlxScorer:
    """Implements `Scorer`."""

    efficient_token_count = 0

    def __init__(self, network: Any, device: str) -> None:
        self._network = network
        self._device = getattr(mx, device)
        self.fixed_batch_size: int | None = INFERENCE_BATCH_SIZES[device]

    def compute_logits(self, batch: InputBatch) -> Float32s:
        with _translate_memory_errors(), mx.stream(self._device):
            return np.array(self._run_network(batch), dtype=np.float32)

    def _run_network(self, batch: InputBatch) -> mx.array:
        return compute_option_logits(self._network, batch)


class MlxLearner(MlxScorer):
    """Implements `Learner`."""

    pad_to_multiple_of = 1

    def __init__(self, model: ModelSpec, template: Template, config: TrainerConfig) -> None:
        self._model = (TrainableMlp if model.kind == "mlp" else TrainableTextModel)(model, template, config)
        super().__init__(self._model.network, config.device)
        self._objective = Objective(model.kind, template.codec, mx.array, config.temperature)
        self._groups = create_parameter_groups(flatten_parameters(self._network.trainable_parameters()), config)
        self._warmup_layer_count = config.warmup_layer_count
        self.is_warming_up = False
        self._probe_updates: Float32s | None = None

    def measure_skipped_updates(self, batch: InputBatch) -> None:
        assert isinstance(self._model, TrainableTextModel)
        with _translate_memory_errors(), mx.stream(self._device):
            self._probe_updates = self._model.compute_skipped_updates(self._warmup_layer_count, batch)

    @override
    def _run_network(self, batch: InputBatch) -> mx.array:
        if self.is_warming_up and isinstance(self._model, TrainableTextModel):
            updates = select_skipped_updates(self._probe_updates, batch)
            with self._model.truncate_layers(self._warmup_layer_count, updates):
                return super()._run_network(batch)
        return super()._run_network(batch)

    def _compute_loss(self, batch: InputBatch, targets: Float32s) -> Any:
        logits = self._objective.group_logits(self._run_network(batch))
        target_array = mx.array(targets)
        cross_entropy = nn.losses.cross_entropy(logits, target_array, reduction="mean")
        return self._objective.compute_loss(cross_entropy, mx.softmax(logits, axis=-1), target_array)

    def train_step(self, micro_batches: Sequence[MicroBatch], learning_rate: float) -> float:
        with _translate_memory_errors(), mx.stream(self._device):
            sums: Any = None
            for batch, targets in micro_batches:
                loss_and_gradients = nn.value_and_grad(self._network, self._compute_loss)(batch, targets)
                sums = tree_map(mx.add, sums, loss_and_gradients) if sums else loss_and_gradients
                mx.eval(sums)  # frees this pass's activations before the next
            loss, gradients = tree_map(lambda values: values / len(micro_batches), sums)
            gradients = flatten_parameters(optimizers.clip_grad_norm(gradients, backend.MAX_GRADIENT_NORM)[0])
            weights = flatten_parameters(self._network.trainable_parameters())
            for group in self._groups:
                if not (self.is_warming_up and group.is_skipped_in_warmup):
                    group.apply_gradients(gradients, weights, learning_rate)
            self._network.update(tree_unflatten(list(weights.items())))
            mx.eval(self._get_state())
            return float(loss)

    def _get_state(self) -> dict[str, Any]:
        return {
            "weights": self._network.trainable_parameters(),
            "optimizers": [group.optimizer.state for group in self._groups],
        }

    def save_state(self, path: Path) -> None:
        with path.open("wb") as file:
            mx.save_safetensors(file, flatten_parameters(self._get_state()))

    def load_state(self, path: Path) -> None:
        state = tree_unflatten(list(mx.load(str(path), format="safetensors").items()))
        self._network.update(state["weights"])
        for group, optimizer_state in zip(self._groups, state["optimizers"], strict=True):
            group.optimizer.state = optimizer_state

    def export_weights(self) -> Weights:
        return self._model.export_weights()
