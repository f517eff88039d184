"""The actor, which is an `mlp` student's network, as a policy that explores and as a teacher. It needs no torch."""

from collections.abc import Sequence
from typing import Self, override

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.actions import ContinuousCodec
from lunar_pilot.core.answers import softmax
from lunar_pilot.core.episode import EpisodeContext, make_rng
from lunar_pilot.core.interfaces import FeatureExtractor, Policy
from lunar_pilot.core.records import FeatureMap, Floats, ObservationBatch, PolicyOutput, Transition
from lunar_pilot.data.checkpoints import METADATA_FILE
from lunar_pilot.prompts.template import Template
from lunar_pilot.students import mlp
from lunar_pilot.students.checkpoint import Checkpoint, Weights, open_checkpoint

type Float32s = NDArray[np.float32]

ACTOR_SUBDIRECTORY = "actor"  # of a checkpoint that was distilled from an actor
MIN_PROBABILITY = 1e-12  # bounds the cost of an action that the actor never takes


def find_actor(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return the actor from which `rl-finetune` distilled `checkpoint`, or None if it has none."""
    directory = checkpoint.directory / ACTOR_SUBDIRECTORY
    return open_checkpoint(directory) if (directory / METADATA_FILE).exists() else None


class ActorNetwork:
    """Evaluates `weights` on a whole batch with NumPy. Unlike a student's runner, it needs no compilation."""

    def __init__(self, template: Template, weights: Weights) -> None:
        self.template = template
        self.codec = template.codec
        self.weights = weights
        self._layers = [(np.ascontiguousarray(matrix.T), bias) for matrix, bias in mlp.list_layers(weights)]
        self._group_ends = np.cumsum(self.codec.option_counts)[:-1]

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        template = checkpoint.metadata.template
        return cls(template, mlp.load_weights(checkpoint.model, template))

    def compute_inputs(self, features: FeatureMap) -> Float32s:
        """Return the first layer's inputs, shape (batch_size, input_count)."""
        return mlp.compute_inputs(self.weights, self.template, features)

    def compute_logits(self, inputs: Float32s) -> list[Float32s]:
        """Return one array of shape (batch_size, option_count) for each option group."""
        hidden = inputs
        for matrix, bias in self._layers[:-1]:
            halves = (hidden @ matrix + bias) / 2
            hidden = halves * (1 + np.tanh(halves))  # SiLU
        matrix, bias = self._layers[-1]
        return np.split(hidden @ matrix + bias, self._group_ends, axis=1)

    def select_greedy_actions(self, inputs: Float32s) -> PolicyOutput:
        """Return the most probable actions, or the expected ones if they are continuous."""
        return PolicyOutput(*self.codec.decode_answers([softmax(logits) for logits in self.compute_logits(inputs)]))


class SamplingActor(Policy):
    """Samples one option for each question, or adds Gaussian noise to a continuous action.

    Attributes:
        inputs: The network's at the last step, shape (batch_size, input_count).
        samples: What that step drew, shape (batch_size, group_count): option indices, or unclipped fractions of each
            actuator's range.
    """

    inputs: Float32s
    samples: Float32s

    def __init__(self, network: ActorNetwork, noise_scale: float, seed_keys: Sequence[int]) -> None:
        """`noise_scale` is as `get_noise_scale` returns it. With `seed_keys`, a replayed episode explores anew."""
        self.template = network.template
        self._network = network
        self._noise_scale = noise_scale
        self._seed_keys = seed_keys

    @override
    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        self._rng = make_rng("exploration", *self._seed_keys, contexts[0].policy_seed)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        codec = self._network.codec
        self.inputs = self._network.compute_inputs(batch.features)
        if isinstance(codec, ContinuousCodec):
            ranges = codec.high - codec.low
            means = (self._network.select_greedy_actions(self.inputs).action - codec.low) / ranges
            self.samples = self._rng.normal(means, self._noise_scale).astype(np.float32)
            return PolicyOutput(np.clip(codec.low + self.samples * ranges, codec.low, codec.high))
        groups = self._network.compute_logits(self.inputs)
        options = [(logits + self._rng.gumbel(0, self._noise_scale, logits.shape)).argmax(axis=1) for logits in groups]
        self.samples = np.column_stack(options).astype(np.float32)
        if codec.is_discrete:
            return PolicyOutput(np.asarray(np.ravel_multi_index(options, codec.option_counts)))
        return PolicyOutput(np.column_stack(options))


class ActorTeacher(Policy):
    """The greedy actor. A discrete action's cost is its negative log probability, which gives soft labels.

    A controller calls its teacher before it extracts features, so this one has its own `feature_extractor`.
    """

    def __init__(self, network: ActorNetwork, feature_extractor: FeatureExtractor) -> None:
        self.template = network.template
        self._network = network
        self._feature_extractor = feature_extractor

    @override
    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        self._feature_extractor.reset(contexts)

    @override
    def observe_transition(self, transition: Transition) -> None:
        self._feature_extractor.observe_transition(transition)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        network = self._network
        output = network.select_greedy_actions(network.compute_inputs(self._feature_extractor.extract_features(batch)))
        costs: Floats | None = None
        if network.codec.is_discrete and output.probabilities is not None:
            costs = -np.log(np.maximum(output.probabilities, MIN_PROBABILITY))
        return PolicyOutput(output.action, costs=costs)
