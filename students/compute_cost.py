"""How much arithmetic a pretrained student takes, for sizing its defaults and estimating the time of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from safetensors import safe_open

from lunar_pilot.students.backend import LAYER_PATTERN, is_skipped_in_warmup
from lunar_pilot.students.checkpoint import FinetuningMode, ModelSpec
from lunar_pilot.students.training import Schedule

# The cost of a training step in forward passes. Frozen matrices need no weight gradients.
TRAINING_PASS_COUNTS: dict[FinetuningMode, float] = {"full": 3.0, "lora": 2.4, "top": 1.5}
EFFICIENCY = 0.75  # of a network's operations, as a fraction of the rate of one large matrix product
LAYER_OVERHEAD_SECONDS = 1e-3  # for dispatching one layer's kernels in a forward pass


@dataclass(frozen=True)
class NetworkSize:
    """The weights inside the layers, which is where the arithmetic is."""

    layer_count: int
    parameter_counts: dict[str, int]  # by weight name

    def count_parameters(self, warmup_layer_count: int = 0) -> int:
        """Count the parameters that run in a warm-up on that many layers, or all of them for 0."""
        counts = self.parameter_counts.items()
        return sum(count for name, count in counts if not is_skipped_in_warmup(name, warmup_layer_count))


def read_network_size(model: ModelSpec) -> NetworkSize:
    """Read the size of a pretrained text model from the headers of its weight files."""
    parameter_counts = {}
    layer_indices = {0}
    max_layer_count = model.network_config.get("num_hidden_layers", math.inf)  # `--layers` may have lowered it
    for path in (model.weights_directory or model.directory).glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a mapping)
                if (layer_match := LAYER_PATTERN.search(name)) and int(layer_match[1]) < max_layer_count:
                    parameter_counts[name] = math.prod(file.get_slice(name).get_shape())
                    layer_indices.add(int(layer_match[1]))
    return NetworkSize(len(layer_indices), parameter_counts)


@dataclass(frozen=True)
class CostModel:
    """Estimates times from a network's size and a device's measured rate."""

    size: NetworkSize
    token_count: float  # in all rows of one state
    flop_rate: float  # operations per second

    def count_flops(self, state_count: float, warmup_layer_count: int = 0) -> float:
        """Count the operations of a forward pass over `state_count` states."""
        return 2 * self.size.count_parameters(warmup_layer_count) * self.token_count * state_count

    def estimate_forward_seconds(self, state_count: float, batch_size: int, warmup_layer_count: int = 0) -> float:
        """Estimate the time of forward passes over `state_count` states, in batches of `batch_size`."""
        overhead = LAYER_OVERHEAD_SECONDS * (warmup_layer_count or self.size.layer_count) * state_count / batch_size
        return self.count_flops(state_count, warmup_layer_count) / (EFFICIENCY * self.flop_rate) + overhead

    def estimate_training_seconds(self, schedule: Schedule, mode: FinetuningMode, warmup_layer_count: int) -> float:
        """Estimate the time of `schedule` in one process."""
        phases: Sequence[tuple[int, int]] = (
            (schedule.warmup_step_count, warmup_layer_count),
            (schedule.step_count - schedule.warmup_step_count, 0),
        )
        return TRAINING_PASS_COUNTS[mode] * sum(
            self.estimate_forward_seconds(step_count * schedule.batch_size, schedule.batch_size, layer_count)
            for step_count, layer_count in phases
        )


def format_duration(seconds: float) -> str:
    """Round an estimate to a phrase such as "about 12 minutes"."""
    minutes = round(seconds / 60)
    if minutes < 2:
        return "a minute or less"
    return f"about {minutes} minutes" if minutes < 120 else f"about {minutes / 60:.1f} hours"
