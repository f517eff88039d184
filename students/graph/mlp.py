"""The `mlp` student's network as graph nodes."""

import numpy as np

from lunar_pilot.students.checkpoint import Weights
from lunar_pilot.students.graph.builder import GraphBuilder
from lunar_pilot.students.mlp import InputTransform, list_layers


def add_mlp_logits(builder: GraphBuilder, weights: Weights, features: str) -> str:
    """Add the network.

    Args:
        builder: The graph to extend.
        weights: The contents of the checkpoint's `model.safetensors`.
        features: A tensor of shape (batch_size, feature_count).
    Returns:
        All groups' logits end to end, shape (batch_size, total_option_count), before the temperature.
    """
    transforms = weights["input.transform"]
    blocks = []  # the input columns, grouped by transform
    for transform in np.unique(transforms):
        columns = transforms == transform
        block = builder.add_node("Gather", features, weights["input.feature_index"][columns], axis=1)
        block = builder.add_node("Add", block, -weights["input.center"][columns])
        block = builder.add_node("Mul", block, 1 / weights["input.scale"][columns])
        if transform == InputTransform.ASINH:
            block = builder.add_node("Asinh", block)
        elif transform == InputTransform.ONE_HOT:
            negative_distance = builder.add_node("Mul", builder.add_node("Abs", block), -1.0)
            block = builder.add_node("Relu", builder.add_node("Add", negative_distance, 1.0))
        elif transform != InputTransform.LINEAR:
            raise ValueError(f"input.transform has the unknown code {transform}")
        blocks.append(block)
    hidden = builder.add_node("Concat", *blocks, axis=1)

    (first_weight, first_bias), *other_layers = list_layers(weights)
    hidden = builder.add_linear(hidden, first_weight[:, np.argsort(transforms, kind="stable")], first_bias)
    for weight, bias in other_layers:
        activation = builder.add_node("Mul", hidden, builder.add_node("Sigmoid", hidden))
        hidden = builder.add_linear(activation, weight, bias)
    return hidden
