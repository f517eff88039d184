"""The processes that a launcher started. Without a launcher there is one, and accelerate is not imported."""

import os
from collections.abc import Callable
from typing import Any

from lunar_pilot.core.errors import InputError

SHARDING_ENGINES = ("DEEPSPEED", "FSDP", "MEGATRON_LM")  # unsupported: the optimizers need unsharded weights


def is_distributed_launch() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def _reject_sharding() -> None:
    for engine in SHARDING_ENGINES:
        if os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true":
            raise InputError(
                f"accelerate is set to use {engine}, and only plain data-parallel training is supported:"
                " launch with `torchrun`, or `accelerate launch --multi_gpu`"
            )


class DistributedState:
    """All processes share the output directory. Only the main process writes files other than its own shards."""

    def __init__(self, device: str | None = None) -> None:
        """With `device=None`, this process works alone even under a launcher."""
        self._partial_state: Any = None
        self.rank = 0
        self.world_size = 1
        if device is None:
            return
        _reject_sharding()
        if not is_distributed_launch():
            return
        if device == "mps":  # accelerate would give every process rank 0
            raise InputError("torch cannot train in several processes on --device mps: use one, or --device cpu")
        from accelerate import PartialState

        self._partial_state = PartialState(cpu=device == "cpu")
        self.rank = self._partial_state.process_index
        self.world_size = self._partial_state.num_processes

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def wait_for_all_processes(self) -> None:
        if self._partial_state:
            self._partial_state.wait_for_everyone()

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the main process after a barrier, and return its result, or its InputError, on all."""
        if not self._partial_state:
            return function()
        from accelerate.utils import broadcast_object_list

        self.wait_for_all_processes()
        message: list[Any] = [None]
        if self.is_main_process:
            try:
                message[0] = function()
            except InputError as error:
                message[0] = error
        result: T = broadcast_object_list(message)[0]
        if isinstance(result, InputError):
            raise result
        return result
