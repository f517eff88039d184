"""Selecting a torch device, and copying arrays to it."""

import timeit
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lunar_pilot.core.errors import InputError
from lunar_pilot.students.backend import PROBE_MATRIX_SIZE
from lunar_pilot.students.distributed import is_distributed_launch

GPU_PROBE_SCALE = 4  # a GPU needs a larger product to reach its rate


def select_device(name: str) -> str:
    """Resolve a `--device` value, or raise InputError if there is no such device."""
    available_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if available_names:
        available_names.insert(0, "cuda")
    # Several processes cannot share Apple's GPU, so under a launcher `auto` skips it.
    if torch.backends.mps.is_available() and not (name == "auto" and is_distributed_launch()):
        available_names.append("mps")
    available_names.append("cpu")
    if name == "auto" or (name == "gpu" and len(available_names) > 1):
        return available_names[0]
    if name not in available_names:
        raise InputError(f"torch finds no device {name!r} here: use --device {' or '.join(available_names)}")
    return name


def get_gpu_memory(device: str) -> int:
    """Return the memory of a CUDA device in bytes, or 0 for any other device."""
    return int(torch.cuda.get_device_properties(device).total_memory) if device.startswith("cuda") else 0


def measure_flop_rate(device: str) -> float:
    """Return the operations per second of a matrix product on `device`, in the precision that training uses."""
    size = PROBE_MATRIX_SIZE * (1 if device == "cpu" else GPU_PROBE_SCALE)
    dtype = torch.bfloat16 if has_native_bfloat16(torch.device(device)) else torch.float32
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1))


@cache
def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def copy_to_device(array: NDArray[Any], device: str | torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for the kernels that are queued there."""
    tensor = torch.from_numpy(array)
    if torch.device(device).type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)
