"""The `Backend` interface on MLX, and quantization, which only MLX provides."""

import timeit
from pathlib import Path

import mlx.core as mx

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.checkpoints import WEIGHTS_FILE
from lunar_pilot.students.backend import PROBE_MATRIX_SIZE, Precision, Scorer
from lunar_pilot.students.backends.mlx.learner import MlxLearner as create_learner
from lunar_pilot.students.backends.mlx.learner import MlxScorer
from lunar_pilot.students.backends.mlx.networks import build_head, flatten_parameters, load_network, quantize_network
from lunar_pilot.students.checkpoint import Checkpoint

__all__ = [
    "build_head",
    "create_learner",
    "get_gpu_memory",
    "load_scorer",
    "measure_flop_rate",
    "select_device",
    "write_quantized_weights",
]


def select_device(name: str) -> str:
    available_names = ["gpu", "cpu"] if mx.is_available(mx.gpu) else ["cpu"]
    device = {"auto": available_names[0], "mps": "gpu"}.get(name, name)
    if device not in available_names:
        raise InputError(f"MLX finds no device {name!r} here: use --device {' or '.join(available_names)}")
    return device


def get_gpu_memory(device: str) -> int:
    """Apple's GPU shares the system's memory."""
    return 0


def measure_flop_rate(device: str) -> float:
    """Return the operations per second of a matrix product on `device`."""
    with mx.stream(getattr(mx, device)):
        matrix = mx.ones((PROBE_MATRIX_SIZE, PROBE_MATRIX_SIZE))
        return 2 * PROBE_MATRIX_SIZE**3 / min(timeit.repeat(lambda: mx.eval(matrix @ matrix), number=1, repeat=3))


def load_scorer(checkpoint: Checkpoint, device: str, precision: Precision) -> Scorer:
    if precision == "bf16":
        raise InputError("the MLX backend runs in float32: use --backend torch for --precision bf16")
    return MlxScorer(load_network(checkpoint.model, checkpoint.metadata.bits), device)


def write_quantized_weights(checkpoint: Checkpoint, bits: int, output_directory: Path) -> None:
    """Write a text student's weights with `bits` per weight, under their MLX names."""
    network = load_network(checkpoint.model)
    quantize_network(network, bits)
    with (output_directory / WEIGHTS_FILE).open("wb") as file:
        mx.save_safetensors(file, flatten_parameters(network.parameters()), metadata={"format": "mlx"})
