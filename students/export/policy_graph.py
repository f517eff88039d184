"""The graph that is exported: features in, action out, with the prompt's rounding and the codec's decoding inside."""

import math

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec
from lunar_pilot.core.records import NO_ACTION, Floats
from lunar_pilot.prompts.render import build_slot_vocabulary
from lunar_pilot.students.graph.builder import GraphBuilder
from lunar_pilot.students.graph.runners import GraphRunner, NanoRunner


def _round_down_to_float32(values: Floats) -> NDArray[np.float32]:
    """For any float32 x, `x > result` then equals `x > values`."""
    nearest = values.astype(np.float32)
    return np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _add_count_below(builder: GraphBuilder, values: str, edges: str | NDArray[np.float32]) -> str:
    is_below = builder.add_node("Cast", builder.add_node("Greater", values, edges), to=TensorProto.FLOAT)
    return builder.add_node("ReduceSum", is_below, [-1], keepdims=0)


def _add_token_ids(builder: GraphBuilder, runner: NanoRunner, features: str) -> str:
    """Find each slot's token, shape (batch_size, slot_count).

    ONNX has no binary search. Each slot's edges are split into blocks of about the square root of their count, and a
    value is compared with each block's last edge, and then with the edges of one block.
    """
    template = runner.template
    vocabularies = [vocabulary for slot in template.slots if (vocabulary := build_slot_vocabulary(slot))]
    block_size = math.isqrt(max(len(vocabulary.phrases) for vocabulary in vocabularies)) + 1
    block_counts = [math.ceil(len(vocabulary.phrases) / block_size) for vocabulary in vocabularies]
    first_blocks = np.cumsum([0, *block_counts[:-1]])
    edges = np.full((sum(block_counts), block_size), np.inf, np.float32)
    token_ids = np.zeros(edges.size, np.int64)
    last_edges = np.full((len(vocabularies), max(block_counts)), np.inf, np.float32)
    for slot_index, (vocabulary, first_block) in enumerate(zip(vocabularies, first_blocks, strict=True)):
        start = first_block * block_size
        block_count = block_counts[slot_index]
        edges.flat[start : start + len(vocabulary.edges)] = _round_down_to_float32(vocabulary.edges)
        token_ids[start : start + len(vocabulary.phrases)] = runner.slot_token_ids[slot_index]
        last_edges[slot_index, :block_count] = edges[first_block : first_block + block_count, -1]

    feature_indices = [[template.feature_names.index(slot.field)] for slot in template.slots]
    values = builder.add_node("Gather", features, feature_indices, axis=1)
    blocks = builder.add_node("Add", _add_count_below(builder, values, last_edges), first_blocks.astype(float))
    block_edges = builder.add_node("Gather", edges, builder.add_node("Cast", blocks, to=TensorProto.INT64))
    block_starts = builder.add_node("Mul", blocks, float(block_size))
    phrase_indices = builder.add_node("Add", block_starts, _add_count_below(builder, values, block_edges))
    return builder.add_node("Gather", token_ids, builder.add_node("Cast", phrase_indices, to=TensorProto.INT64))


def _add_action(builder: GraphBuilder, codec: ActionCodec, probabilities: str, features: str) -> str:
    """Decode as `codec.decode_answers` does. A row with a feature that is not finite gets the invalid action."""
    zero_or_nan = builder.add_node("ReduceSum", builder.add_node("Mul", features, 0.0), [-1])
    if isinstance(codec, ContinuousCodec):
        levels = [np.pad(values, (0, max(codec.option_counts) - len(values))) for values in codec.levels]
        action = builder.add_node("ReduceSum", builder.add_node("Mul", probabilities, levels), [-1], keepdims=0)
        action = builder.add_node("Max", action, -_round_down_to_float32(-codec.low))
        action = builder.add_node("Min", action, _round_down_to_float32(codec.high))
        return builder.add_node("Add", action, zero_or_nan)

    action = builder.add_node("ArgMax", probabilities, axis=-1, keepdims=0)
    action = builder.add_node("Cast", action, to=TensorProto.FLOAT)
    if codec.is_discrete:
        strides = [float(math.prod(codec.option_counts[index + 1 :])) for index in range(len(codec.option_counts))]
        action = builder.add_node("ReduceSum", builder.add_node("Mul", action, strides), [-1])
    is_finite = builder.add_node("Cast", builder.add_node("Greater", zero_or_nan, -1.0), to=TensorProto.FLOAT)
    action = builder.add_node("Mul", builder.add_node("Add", action, -float(NO_ACTION)), is_finite)
    action = builder.add_node("Cast", builder.add_node("Add", action, float(NO_ACTION)), to=TensorProto.INT64)
    return builder.add_reshape(action, *codec.action_shape)


def build_policy_model(runner: GraphRunner, *, with_details: bool = False) -> onnx.ModelProto:
    """Build a student's graph, with the float32 input `features` of shape (batch_size, feature_count).

    Args:
        runner: The student's network.
        with_details: Whether to add the outputs `probabilities` and, for `nano`, `token_ids`.
    Returns:
        A model with the output `action`, of shape (batch_size, *codec.action_shape).
    """
    builder = GraphBuilder()
    template = runner.template
    features = builder.add_input("features", TensorProto.FLOAT, len(template.feature_names))
    details = {}
    if isinstance(runner, NanoRunner):
        details["token_ids"] = _add_token_ids(builder, runner, features)
        details["probabilities"] = runner.add_probabilities(builder, details["token_ids"], len(template.slots))
    else:
        details["probabilities"] = runner.add_probabilities(builder, features, len(template.feature_names))
    outputs = {"action": _add_action(builder, template.codec, details["probabilities"], features)}
    return builder.build_model(outputs | details if with_details else outputs)
