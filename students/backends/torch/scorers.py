"""Inference for checkpoints that torch loads."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lunar_pilot.students.backend import Float32s, Precision
from lunar_pilot.students.backends.torch.networks import Network, convert_to_tensors, uses_bfloat16
from lunar_pilot.students.encoding import TokenBatch

LARGE_MODEL_PARAMETER_COUNT = 50_000_000  # above this, padding a single row to a batch would delay a decision
# Rows per batch, for a small model and a large one.
CPU_BATCH_SIZES = 4, 1
GPU_BATCH_SIZES = 64, 16
CACHED_PARAMETER_COUNT = 5_000_000  # up to this, the weights stay in a CPU's cache between batches
EFFICIENT_CPU_TOKEN_COUNT = 512  # with fewer, reading the weights takes a large part of the time
_replay_lock = threading.Lock()  # threads may share a student, and a CUDA graph has one set of buffers


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input_buffers: tuple[Tensor, ...]
    logits: Tensor


class TorchScorer:
    """The fixed batch size keeps near ties from changing with the number of episodes."""

    def __init__(self, network: Network, device: str, precision: Precision) -> None:
        self._network = network.to(device)
        self._device = torch.device(device)
        self._uses_bfloat16 = uses_bfloat16(precision, self._device)
        parameter_count = sum(parameter.numel() for parameter in network.parameters())
        is_large = parameter_count > LARGE_MODEL_PARAMETER_COUNT
        self.fixed_batch_size: int | None = (CPU_BATCH_SIZES if device == "cpu" else GPU_BATCH_SIZES)[is_large]
        can_vary_batch = device == "cpu" and not self._uses_bfloat16 and parameter_count > CACHED_PARAMETER_COUNT
        self.efficient_token_count = EFFICIENT_CPU_TOKEN_COUNT if can_vary_batch else 0
        if self._uses_bfloat16:
            for module in network.backbone.modules():
                if type(module) is torch.nn.Linear:
                    module.bfloat16()  # once, where autocast would convert the weights for every batch

    def _run_network(self, *inputs: Tensor) -> Tensor:
        autocast = torch.autocast(self._device.type, torch.bfloat16, self._uses_bfloat16, cache_enabled=False)
        with torch.no_grad(), autocast:
            logits: Tensor = self._network(*inputs)
        return logits

    def compute_logits(self, batch: TokenBatch) -> Float32s:
        return self._run_network(*convert_to_tensors(batch, self._device)).cpu().numpy()


class CudaScorer(TorchScorer):
    """Captures a CUDA graph for each batch shape, because launching the kernels takes longer than running them."""

    def __init__(self, network: Network, device: str, precision: Precision) -> None:
        super().__init__(network, device, precision)
        self.captured_graphs: dict[tuple[int, ...], CapturedGraph | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"captured_graphs": {}}

    def _capture_graph(self, batch: TokenBatch) -> CapturedGraph | None:
        graph = torch.cuda.CUDAGraph()
        inputs = convert_to_tensors(batch, self._device)
        self._run_network(*inputs)  # libraries initialize on first use, which can't be captured
        try:
            # The outer block restores the stream, which torch leaves switched when a capture fails.
            with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                return CapturedGraph(graph, inputs, self._run_network(*inputs))
        except RuntimeError:
            return None  # the network has data-dependent control flow, as a mixture of experts does

    def compute_logits(self, batch: TokenBatch) -> Float32s:
        shape = batch.input_ids.shape
        with _replay_lock, torch.cuda.device(self._device):
            if shape not in self.captured_graphs:
                self.captured_graphs[shape] = self._capture_graph(batch)
            if (captured := self.captured_graphs[shape]) is None:
                return super().compute_logits(batch)
            for buffer, values in zip(captured.input_buffers, convert_to_tensors(batch, "cpu"), strict=True):
                buffer.copy_(values)
            captured.graph.replay()
            return captured.logits.cpu().numpy()
