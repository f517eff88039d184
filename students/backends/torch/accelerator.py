"""An `Accelerator` that follows the command's options, and not the settings that `accelerate config` saved."""

from typing import Any

from accelerate import Accelerator

from lunar_pilot.students.distributed import is_distributed_launch


def create_accelerator(device: str, **options: Any) -> Accelerator:
    """Create an `Accelerator` with `options` added.

    accelerate's state is global and cannot change from a GPU to the CPU, so `cpu` is set only under a launcher.
    """
    return Accelerator(
        cpu=is_distributed_launch() and device == "cpu",
        mixed_precision="no",
        dynamo_backend="no",
        device_placement=False,
        **options,
    )
