"""The training settings that follow from the base and the device, unless an option overrides them."""

import math
from dataclasses import dataclass

from lunar_pilot.core.answers import LABEL_TEMPERATURE_SCALE
from lunar_pilot.core.errors import InputError
from lunar_pilot.pipeline.option_groups import TrainingOptions
from lunar_pilot.students.backend import OptimizerName
from lunar_pilot.students.checkpoint import FinetuningMode, ModelSpec
from lunar_pilot.students.compute_cost import read_network_size
from lunar_pilot.students.warmup import needs_skipped_updates

MAX_GPU_BATCH_SIZE = 512  # states. Throughput no longer rises with a larger batch.
ACTIVATION_BYTES = 80  # stored for the backward pass, per token, layer and hidden unit
ACTIVATION_MEMORY_FRACTION = 0.4  # of the GPU's. The rest is for weights, optimizer state and longer rows.
SHAMPOO_LEARNING_RATES = {"nano": 2e-2, "modernbert": 3e-3, "laya": 6e-3, "causal": 1e-2}
SKIPPED_UPDATE_FULL_DEPTH_FRACTION = 1 / 3  # of the warm-up's arithmetic, if that included the skipped layers' output
WARMUP_LAYER_COUNT = 2


@dataclass(frozen=True)
class TrainingDefaults:
    finetuning_mode: FinetuningMode
    batch_size: int
    step_count: int
    max_validation_row_count: int
    optimizer: OptimizerName
    learning_rates: dict[FinetuningMode, float]  # for each mode that the base supports
    label_temperature_scale: float = LABEL_TEMPERATURE_SCALE
    samples_by_regret: bool = False


TRAINING_DEFAULTS = {
    "nano": TrainingDefaults("full", 128, 400, 2000, "muon", {"full": 5e-3, "top": 5e-3, "lora": 5e-3}),
    "mlp": TrainingDefaults("full", 256, 2000, 2000, "muon", {"full": 1e-2}),
    "laya": TrainingDefaults("full", 64, 1000, 500, "muon", {"full": 3e-4, "top": 1e-3, "lora": 1e-3}),
    "causal": TrainingDefaults("lora", 32, 1000, 400, "adamw", {"full": 5e-5, "top": 2e-4, "lora": 5e-4}),
    # A pretrained base on a CPU can afford few samples, so each must teach as much as it can.
    "cpu-lora": TrainingDefaults("lora", 32, 800, 400, "shampoo", {"lora": 1e-3}, 0.3, samples_by_regret=True),
    "cpu-modernbert": TrainingDefaults("lora", 32, 1800, 400, "shampoo", {"lora": 1e-3}, 0.3, samples_by_regret=True),
}


@dataclass(frozen=True)
class Recipe:
    """The resolved options. `defaults` has the values of those that depend on the data, such as the step count."""

    defaults: TrainingDefaults
    finetuning_mode: FinetuningMode
    optimizer: OptimizerName
    peak_learning_rate: float
    label_temperature_scale: float
    warmup_layer_count: int  # 0 for no warm-up

    def compute_temperature(self, matched_softness: float) -> float:
        """Return the loss's temperature, at which the student's logits become those of `matched_softness` labels.

        Calibrating a student that matched softer labels directly would need a temperature below Laya's limit.
        """
        return max(1.0, self.label_temperature_scale / matched_softness)


def is_pretrained(model: ModelSpec) -> bool:
    """Return False for `nano` and `mlp`, also after they were trained."""
    return not model.is_nano and model.kind != "mlp"


def _resolve_warmup_layer_count(options: TrainingOptions, model: ModelSpec, default_count: int) -> int:
    if not is_pretrained(model):
        if options.warmup_layers:
            raise InputError("--warmup-layers is for pretrained bases: nano and mlp always train at full depth")
        return 0
    layer_count = default_count if options.warmup_layers is None else options.warmup_layers
    return layer_count if layer_count < read_network_size(model).layer_count else 0


def resolve_recipe(
    options: TrainingOptions, model: ModelSpec, inherited_mode: FinetuningMode | None, *, is_cpu: bool
) -> Recipe:
    """Fill in the defaults of `options`, or raise InputError if `model` does not support one of them.

    Args:
        options: As the user gave them.
        model: The model to train.
        inherited_mode: The `--tune` of the model's earlier training, if it had any.
        is_cpu: Whether the run began on a CPU.
    """
    base_name = "nano" if model.is_nano else model.kind
    requested_mode = options.tune or inherited_mode
    is_cpu_lora = is_cpu and is_pretrained(model) and requested_mode in (None, "lora")
    cpu_name = "cpu-modernbert" if needs_skipped_updates(model) else "cpu-lora"
    defaults = TRAINING_DEFAULTS[cpu_name if is_cpu_lora else base_name]
    mode = requested_mode or defaults.finetuning_mode
    optimizer = options.optimizer or defaults.optimizer
    if mode not in defaults.learning_rates:
        raise InputError(f"{base_name} supports only --tune full, not --tune {mode}")
    if model.pretrained_weights == "none" and mode != "full":
        raise InputError(f"nano starts from random weights, so --tune {mode} would leave most of them random")
    if optimizer == "shampoo" and mode != "lora" and not model.is_nano:
        raise InputError(f"--optimizer shampoo trains nano or adapters, so it needs --tune lora, not --tune {mode}")
    learning_rate = defaults.learning_rates[mode]
    if optimizer == "shampoo":
        is_modernbert = is_pretrained(model) and needs_skipped_updates(model)
        learning_rate = SHAMPOO_LEARNING_RATES["modernbert" if is_modernbert else base_name]
    return Recipe(
        defaults=defaults,
        finetuning_mode=mode,
        optimizer=optimizer,
        peak_learning_rate=options.learning_rate or learning_rate,
        label_temperature_scale=defaults.label_temperature_scale if options.softness is None else options.softness,
        warmup_layer_count=_resolve_warmup_layer_count(options, model, WARMUP_LAYER_COUNT if is_cpu_lora else 0),
    )


def count_warmup_steps(step_count: int, model: ModelSpec, warmup_layer_count: int) -> int:
    """Return how many of `step_count` steps are the warm-up. The rest, at least one, take no more arithmetic."""
    if not warmup_layer_count:
        return 0
    size = read_network_size(model)
    step_ratio = size.count_parameters(warmup_layer_count) / size.count_parameters()
    if needs_skipped_updates(model):
        step_ratio *= SKIPPED_UPDATE_FULL_DEPTH_FRACTION
    return math.floor(step_count / (1 + step_ratio))


def fit_batch_size(default_batch_size: int, model: ModelSpec, token_count: int, gpu_memory_bytes: int) -> int:
    """Double `default_batch_size` while the activations fit in the GPU. `token_count` is for one state."""
    config = model.network_config
    if not {"hidden_size", "num_hidden_layers"} <= config.keys():
        return default_batch_size
    state_bytes = ACTIVATION_BYTES * token_count * config["hidden_size"] * config["num_hidden_layers"]
    max_batch_size = min(MAX_GPU_BATCH_SIZE, ACTIVATION_MEMORY_FRACTION * gpu_memory_bytes / state_bytes)
    batch_size = default_batch_size
    while 2 * batch_size <= max_batch_size:
        batch_size *= 2
    return batch_size
