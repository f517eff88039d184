"""Per-layer `torch.compile`, where the machine has a compiler for it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import ShortenTraceback

from lunar_pilot.core.progress import log_once
from lunar_pilot.students.backend import LAYER_PATTERN


def _compile_with_inductor(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Any:
    """Slim containers have no C compiler, Windows has no Triton, and Triton rejects old GPUs."""
    try:
        return torch._dynamo.lookup_backend("inductor")(graph, example_inputs)
    except ShortenTraceback as error:
        cause = str(error).splitlines()[0]
        log_once(f"torch cannot compile the layers here, so they run uncompiled, which is only slower: {cause}")
        return graph.forward


def compile_layers(backbone: nn.Module) -> None:
    """Compile each layer in place. Identical layers share a graph, so this is faster than compiling the network."""
    for name, module in backbone.named_modules():
        layer_match = LAYER_PATTERN.search(f"{name}.")
        if layer_match and layer_match.end(1) == len(name):
            module.compile(backend=_compile_with_inductor)
