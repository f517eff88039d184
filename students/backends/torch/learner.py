"""Optimizer steps on torch, in one process or, through accelerate, in several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from lunar_pilot.core.jit import get_cpu_count
from lunar_pilot.prompts.template import Template
from lunar_pilot.students import backend
from lunar_pilot.students.backend import Float32s, InputBatch, MicroBatch, OptimizerName, TrainerConfig
from lunar_pilot.students.backends.torch.devices import copy_to_device
from lunar_pilot.students.backends.torch.muon import BatchedMuon
from lunar_pilot.students.backends.torch.networks import convert_to_tensors, uses_bfloat16
from lunar_pilot.students.backends.torch.optimizers import AdamW, Optimizer
from lunar_pilot.students.backends.torch.shampoo import Shampoo
from lunar_pilot.students.backends.torch.trainable import TrainableMlp, TrainableTextModel
from lunar_pilot.students.checkpoint import ModelSpec, Weights
from lunar_pilot.students.distributed import is_distributed_launch
from lunar_pilot.students.objective import Objective
from lunar_pilot.students.shampoo import select_optimizer
from lunar_pilot.students.warmup import select_skipped_updates

CUDA_PADDING_MULTIPLE = 8  # tokens, for tensor cores


@contextmanager
def _translate_memory_errors() -> Iterator[None]:
    """torch reports a failed allocation as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if "out of memory" in str(error).lower() or "allocate memory" in str(error):
            raise MemoryError from error
        raise


def _create_optimizers(weights: dict[str, nn.Parameter], config: TrainerConfig) -> list[tuple[Optimizer, float]]:
    """Return each optimizer with its fraction of the schedule's learning rate."""
    groups: dict[tuple[OptimizerName, float], dict[str, Tensor]] = {}
    for name, weight in weights.items():
        groups.setdefault(select_optimizer(name, tuple(weight.shape), config), {})[name] = weight
    factories: dict[OptimizerName, Callable[[dict[str, Tensor]], Optimizer]] = {
        "adamw": lambda group: AdamW(group.values()),
        "muon": lambda group: BatchedMuon(list(group.values()), backend.WEIGHT_DECAY),
        "shampoo": lambda group: Shampoo(group, config.finetuning_mode),
    }
    return [(factories[name](groups[name, scale]), scale) for name, scale in sorted(groups)]


def _create_launcher_accelerator(config: TrainerConfig) -> Any:
    """Return None without a launcher: one process needs nothing of accelerate, which is slow to import."""
    if not is_distributed_launch():
        return None
    from accelerate import DistributedDataParallelKwargs

    from lunar_pilot.students.backends.torch.accelerator import create_accelerator

    parallel_options = DistributedDataParallelKwargs(find_unused_parameters=bool(config.warmup_layer_count))
    return create_accelerator(config.device, kwargs_handlers=[parallel_options])


class TorchLearner:
    """Implements `Learner`."""

    def __init__(self, model: ModelSpec, template: Template, config: TrainerConfig) -> None:
        torch.set_num_threads(min(torch.get_num_threads(), get_cpu_count()))  # torch ignores a container's CPU quota
        self._accelerator = _create_launcher_accelerator(config)
        self._warmup_layer_count = config.warmup_layer_count
        self.is_warming_up = False
        self._probe_updates: Float32s | None = None
        self._device = self._accelerator.device if self._accelerator else torch.device(config.device)
        self._uses_bfloat16 = uses_bfloat16(config.precision, self._device)
        self._is_compiled = config.compile
        self._objective = Objective(
            model.kind, template.codec, partial(copy_to_device, device=self._device), config.temperature
        )
        self.pad_to_multiple_of = CUDA_PADDING_MULTIPLE if self._device.type == "cuda" else 1

        self._model = (TrainableMlp if model.kind == "mlp" else TrainableTextModel)(model, template, config)
        with _translate_memory_errors():
            self._model.network.eval().to(self._device)
        parameters = self._model.list_parameters()
        self._trainable_weights = {name: weight for name, weight in parameters.items() if weight.requires_grad}
        self._optimizers = _create_optimizers(self._trainable_weights, config)
        if config.compile:
            from lunar_pilot.students.backends.torch.compiling import compile_layers

            compile_layers(self._model.backbone)
        self._parallel_network = self._model.network
        if self._accelerator:
            self._parallel_network = self._accelerator.prepare_model(self._model.network)

    def _select_layers(self, batch: InputBatch) -> AbstractContextManager[None]:
        if not (self.is_warming_up and isinstance(self._model, TrainableTextModel)):
            return nullcontext()
        updates = select_skipped_updates(self._probe_updates, batch)
        return self._model.truncate_layers(
            self._warmup_layer_count, None if updates is None else copy_to_device(updates, self._device)
        )

    @contextmanager
    def _enter_inference_mode(self) -> Iterator[None]:
        """Inference during training is too short to justify compiling the layers a second time."""
        stance = torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext()
        with _translate_memory_errors(), torch.no_grad(), stance:
            yield

    def measure_skipped_updates(self, batch: InputBatch) -> None:
        assert isinstance(self._model, TrainableTextModel)
        with self._enter_inference_mode():
            inputs = convert_to_tensors(batch, self._device)
            self._probe_updates = self._model.compute_skipped_updates(self._warmup_layer_count, inputs).cpu().numpy()

    def compute_logits(self, batch: InputBatch) -> Float32s:
        with self._enter_inference_mode(), self._select_layers(batch):
            logits: Float32s = self._model.network(*convert_to_tensors(batch, self._device)).cpu().numpy()
        return logits

    def _compute_loss(self, batch: InputBatch, targets: Float32s) -> Tensor:
        with self._select_layers(batch), torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            logits = self._parallel_network(*convert_to_tensors(batch, self._device))
        logits = self._objective.group_logits(logits.float())
        target_tensor = copy_to_device(targets, self._device)
        cross_entropy = nn.functional.cross_entropy(logits, target_tensor)
        return cast(Tensor, self._objective.compute_loss(cross_entropy, logits.softmax(dim=-1), target_tensor))

    def train_step(self, micro_batches: Sequence[MicroBatch], learning_rate: float) -> Tensor:
        total_loss = torch.zeros((), device=self._device)
        with _translate_memory_errors():
            for index, (batch, targets) in enumerate(micro_batches):
                skips_sync = self._accelerator and index < len(micro_batches) - 1
                with self._accelerator.no_sync(self._parallel_network) if skips_sync else nullcontext():
                    loss = self._compute_loss(batch, targets) / len(micro_batches)
                    torch.autograd.backward(loss)  # accelerate's would divide by a launcher's accumulation setting
                total_loss += loss.detach()
            nn.utils.clip_grad_norm_(self._trainable_weights.values(), backend.MAX_GRADIENT_NORM)
            for optimizer, learning_rate_scale in self._optimizers:
                optimizer.param_groups[0]["lr"] = learning_rate * learning_rate_scale
                optimizer.step()
            for weight in self._trainable_weights.values():
                weight.grad = None
        return cast(Tensor, self._accelerator.reduce(total_loss, "mean")) if self._accelerator else total_loss

    def save_state(self, path: Path) -> None:
        optimizer_states = [optimizer.state_dict() for optimizer, _ in self._optimizers]
        with path.open("wb") as file:
            try:
                torch.save((self._trainable_weights, optimizer_states), file)
            except RuntimeError as error:  # after a full disk or Ctrl-C, torch also fails to close its archive
                raise error.__context__ or error from None

    def load_state(self, path: Path) -> None:
        saved_weights, optimizer_states = torch.load(path, map_location="cpu")
        with torch.no_grad():
            for name, weight in self._trainable_weights.items():
                weight.copy_(saved_weights[name])
        for (optimizer, _), state in zip(self._optimizers, optimizer_states, strict=True):
            optimizer.load_state_dict(state)

    def export_weights(self) -> Weights:
        return self._model.export_weights()
