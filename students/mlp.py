"""`mlp`: the numeric baseline, a multilayer perceptron on the template's features, trained from scratch.

It reads the features unrounded, and its logits are a text student's: the option groups end to end.
`model.safetensors` holds the whole computation:

    scaled = (features[:, input.feature_index] - input.center) / input.scale
    hidden = input.transform applied to each column of scaled
    hidden = silu(hidden @ layers.N.weight.T + layers.N.bias), for each hidden layer N
    logits = hidden @ output.weight.T + output.bias
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import FeatureMap
from lunar_pilot.data.checkpoints import WEIGHTS_FILE
from lunar_pilot.data.files import write_json
from lunar_pilot.prompts.render import FeatureReader
from lunar_pilot.prompts.template import Slot, Template
from lunar_pilot.students.checkpoint import MLP_CONFIG_FILE, ModelSpec, Weights

DEFAULT_LAYER_COUNT = 3
INPUT_PREFIX = "input."
LINEAR_SCALE = 0.25  # fraction of a feature's range that maps to 1
ASINH_SCALE = 0.02  # fraction of a feature's largest magnitude below which its asinh column is linear
OUTPUT_INIT_GAIN = 0.1  # so that the first answers are nearly uniform


class InputTransform(IntEnum):
    """The function of an input column. The values are stored in checkpoints."""

    LINEAR = 0
    ASINH = 1
    ONE_HOT = 2  # max(0, 1 - |scaled|)


@dataclass(frozen=True)
class FeatureBatch:
    inputs: NDArray[np.float32]  # the first layer's, shape (batch_size, input_count)


def _list_slot_columns(slot: Slot) -> Iterator[tuple[InputTransform, float, float]]:
    """Yield the transform, center and scale of each input column that reads `slot`."""
    if slot.choices:
        for choice_index in range(len(slot.choices)):
            yield InputTransform.ONE_HOT, choice_index, 1.0
    elif slot.range:
        low, high = slot.range
        midpoint = (low + high) / 2
        yield InputTransform.LINEAR, midpoint, LINEAR_SCALE * (high - low)
        if low <= 0 <= high:  # a regulator needs most resolution near zero
            yield InputTransform.ASINH, 0.0, ASINH_SCALE * max(-low, high)
    else:
        raise InputError(f"--base mlp cannot read the free text in the field {slot.field}: choose a pretrained --base")


def build_input_weights(template: Template) -> Weights:
    """Return the `input.*` arrays, each of shape (input_count,). They are constants of the template."""
    slots = {slot.field: slot for slot in template.slots}
    columns = [
        (feature_index, *column)
        for feature_index, feature_name in enumerate(template.feature_names)
        for column in _list_slot_columns(slots[feature_name])
    ]
    dtypes = {"feature_index": np.int32, "transform": np.int32, "center": np.float32, "scale": np.float32}
    return {
        INPUT_PREFIX + name: np.array(values, dtype)
        for (name, dtype), values in zip(dtypes.items(), zip(*columns, strict=True), strict=True)
    }


def compute_inputs(input_weights: Weights, template: Template, features: FeatureMap) -> NDArray[np.float32]:
    """Compute the first layer's inputs.

    Args:
        input_weights: A mapping that includes the `input.*` arrays.
        template: Names the features to read.
        features: Arrays of shape (batch_size,), by name.
    Returns:
        Shape (batch_size, input_count).
    """
    feature_matrix = np.array(FeatureReader(template, template.feature_names).read_rows(features), np.float32)
    columns = feature_matrix[:, input_weights["input.feature_index"]]
    scaled = (columns - input_weights["input.center"]) / input_weights["input.scale"]
    inputs: NDArray[np.float32] = np.choose(
        input_weights["input.transform"], [scaled, np.arcsinh(scaled), np.maximum(0, 1 - np.abs(scaled))]
    )
    return inputs


def write_configuration(directory: Path, template: Template, width: int, layer_count: int) -> None:
    """Write the configuration of an untrained network, or raise InputError if it cannot read `template`."""
    build_input_weights(template)
    config = {"model_type": "mlp", "hidden_size": width, "num_hidden_layers": layer_count, "temperature": 1.0}
    write_json(directory / MLP_CONFIG_FILE, config)


def load_input_weights(model: ModelSpec, template: Template) -> Weights:
    """Return the `input.*` arrays of `model`."""
    return {name: values for name, values in load_weights(model, template).items() if name.startswith(INPUT_PREFIX)}


def load_weights(model: ModelSpec, template: Template, seed: int = 0) -> Weights:
    """Return a checkpoint's weights, or for an untrained `model` random ones that depend only on `seed`."""
    if model.pretrained_weights != "none":
        return load_file(model.directory / WEIGHTS_FILE)
    config = model.network_config
    weights = build_input_weights(template)
    layer_names = [f"layers.{layer_index}" for layer_index in range(config["num_hidden_layers"])]
    hidden_sizes = [config["hidden_size"]] * len(layer_names)
    sizes = [len(weights["input.scale"]), *hidden_sizes, sum(template.codec.option_counts)]
    rng = make_rng("mlp", seed)
    for name, (input_size, output_size) in zip([*layer_names, "output"], pairwise(sizes), strict=True):
        gain = OUTPUT_INIT_GAIN if name == "output" else 1.0
        matrix = rng.normal(0, gain / np.sqrt(input_size), (output_size, input_size))
        weights[f"{name}.weight"] = matrix.astype(np.float32)
        weights[f"{name}.bias"] = np.zeros(output_size, np.float32)
    return weights


def list_layers(weights: Weights) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Return each layer's matrix and bias, with the output layer last."""
    hidden_layer_count = sum(name.startswith("layers.") for name in weights) // 2
    names = [*(f"layers.{layer_index}" for layer_index in range(hidden_layer_count)), "output"]
    return [(weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in names]
