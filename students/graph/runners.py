"""Inference for `nano` and `mlp` on the CPU, through their graphs. It imports neither torch nor MLX."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np
from onnx import TensorProto
from onnx.shape_inference import InferenceError
from safetensors.numpy import load_file

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import FeatureMap, Floats
from lunar_pilot.data.checkpoints import WEIGHTS_FILE
from lunar_pilot.prompts.render import PromptRenderer
from lunar_pilot.students.backend import MASKED_LOGIT
from lunar_pilot.students.checkpoint import Checkpoint, get_torch_weight_name
from lunar_pilot.students.encoding import PromptEncoder, build_nano_head
from lunar_pilot.students.graph.builder import GraphBuilder
from lunar_pilot.students.graph.executor import execute_program
from lunar_pilot.students.graph.inputs import InputEncoder
from lunar_pilot.students.graph.lowering import lower_model
from lunar_pilot.students.graph.mlp import add_mlp_logits
from lunar_pilot.students.graph.program import Program
from lunar_pilot.students.graph.transformer import EMBEDDING_TABLE_KEY, NanoGraph

MAX_CACHED_PROGRAMS = 8  # one for each prompt length, at a few megabytes each
MAX_FEATURE_MAGNITUDE = 1e15  # far enough below float32's limit that no activation of `mlp` overflows


class GraphRunner(ABC):
    """Holds a checkpoint's weights, and adds its network to graphs."""

    _input_type: ClassVar[int]
    _input_encoder: InputEncoder

    def __init__(self, checkpoint: Checkpoint, temperature: float) -> None:
        self.template = checkpoint.metadata.template
        self._directory = checkpoint.directory
        self._temperature = temperature
        self._codec = self.template.codec
        self._option_counts = self._codec.option_counts
        self._is_option = np.arange(max(self._option_counts)) < np.array(self._option_counts)[:, None]
        self._programs: dict[int, Program] = {}
        with self._translate_errors():
            weights = load_file(checkpoint.directory / WEIGHTS_FILE)
        self._weights = {get_torch_weight_name(name): values for name, values in weights.items()}
        # The kernels clip their arguments, which could turn a NaN into a plausible answer.
        self.has_finite_weights = all(np.isfinite(values).all() for values in weights.values())

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, NotImplementedError, InferenceError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
            raise InputError(f"can't load the model in {self._directory}: {cause:.300}") from None

    @abstractmethod
    def _add_logits(self, builder: GraphBuilder, inputs: str, input_size: int) -> str: ...

    def add_probabilities(self, builder: GraphBuilder, inputs: str, input_size: int) -> str:
        """Add the network, the temperature and a softmax for each option group.

        Args:
            builder: The graph to extend.
            inputs: `nano`'s token ids or `mlp`'s features, shape (batch_size, input_size).
            input_size: The number of tokens or features.
        Returns:
            A tensor of shape (batch_size, group_count, max_option_count). Smaller groups are padded with zeros.
        """
        logits = self._add_logits(builder, inputs, input_size)
        logits = builder.add_reshape(logits, sum(self._option_counts))
        logits = builder.add_node("Mul", logits, 1 / self._temperature)
        is_option = self._is_option
        # A padding element repeats its group's last logit, and is then masked.
        grid = builder.add_node("Gather", logits, is_option.cumsum().reshape(is_option.shape) - 1, axis=1)
        return builder.add_node("Softmax", builder.add_node("Add", grid, np.where(is_option, 0.0, MASKED_LOGIT)))

    def _get_program(self, input_size: int) -> Program:
        if (program := self._programs.get(input_size)) is None:
            builder = GraphBuilder()
            inputs = builder.add_input("inputs", self._input_type, input_size)
            with self._translate_errors():
                grid = builder.add_reshape(self.add_probabilities(builder, inputs, input_size), self._is_option.size)
                outputs = {"probabilities": builder.add_node("Gather", grid, np.flatnonzero(self._is_option), axis=1)}
                program = lower_model(builder.build_model(outputs))
            if len(self._programs) >= MAX_CACHED_PROGRAMS:
                self._programs.clear()
            self._programs[input_size] = program
        return program

    def _answer_rows(self, rows: Floats) -> Floats:
        probabilities = execute_program(self._get_program(rows.shape[1]), rows, "probabilities")
        if not self.has_finite_weights:
            probabilities[:] = np.nan
        return probabilities

    def answer_features(self, features: FeatureMap) -> Floats:
        """Return all option groups' probabilities end to end, shape (row_count, total_option_count)."""
        return self._answer_rows(self._input_encoder.encode_features(features))


class NanoRunner(GraphRunner):
    """Has one program for each prompt length, so no row is padded."""

    _input_type = TensorProto.INT64

    def __init__(self, checkpoint: Checkpoint, temperature: float) -> None:
        super().__init__(checkpoint, temperature)
        self.encoder = PromptEncoder(checkpoint.model, self.template, build_nano_head)
        self._encoder_config = checkpoint.model.network_config
        with self._translate_errors():
            question_ids = (max(question.prefix_ids) for question in self.encoder.question_tokens)
            max_token_id = max(*self.encoder.phrase_ids.values(), *question_ids)
            if max_token_id >= (embedding_count := len(self._weights[EMBEDDING_TABLE_KEY])):
                raise ValueError(f"its tokenizer has token id {max_token_id}, but it has {embedding_count} embeddings")
        self.slot_token_ids = [
            self._tokenize_phrases(phrases) for phrases in PromptRenderer(self.template).slot_phrases
        ]
        self._input_encoder = InputEncoder(self.template, self.slot_token_ids)
        self._get_program(len(self.template.slots))

    def _tokenize_phrases(self, phrases: list[str]) -> list[int]:
        token_ids, lengths = self.encoder.tokenize_prompts(phrases)
        if (lengths != 1).any():
            phrase = phrases[int((lengths != 1).argmax())]
            raise InputError(f"can't load the model in {self._directory}: the phrase {phrase!r} is not one token")
        return list(token_ids.tolist())

    def _add_logits(self, builder: GraphBuilder, inputs: str, input_size: int) -> str:
        network = NanoGraph(builder, self._weights, self._encoder_config)
        return network.add_logits(inputs, input_size, self.encoder.question_tokens)

    def answer_prompts(self, prompts: Sequence[str]) -> list[Floats]:
        """Return each option group's probabilities, shape (prompt_count, option_count)."""
        token_ids, lengths = self.encoder.tokenize_prompts(prompts)
        if not lengths.all():
            raise InputError(f"prompt {int(lengths.argmin())} is empty")
        probabilities = np.empty((len(prompts), sum(self._option_counts)))
        for length in set(lengths.tolist()):
            has_length = lengths == length
            token_rows = token_ids[has_length.repeat(lengths)].reshape(-1, length)
            probabilities[has_length] = self._answer_rows(token_rows)
        return self._codec.split_groups(probabilities)


class MlpRunner(GraphRunner):
    _input_type = TensorProto.FLOAT

    def __init__(self, checkpoint: Checkpoint, temperature: float) -> None:
        super().__init__(checkpoint, temperature)
        self._input_encoder = InputEncoder(self.template)
        self._get_program(len(self.template.feature_names))

    def _add_logits(self, builder: GraphBuilder, inputs: str, input_size: int) -> str:
        feature_indices = self._weights["input.feature_index"]
        if not np.isin(feature_indices, range(input_size)).all():
            raise ValueError(f"input.feature_index is {feature_indices}, but its template has {input_size} features")
        clipped = builder.add_node(
            "Min", builder.add_node("Max", inputs, -MAX_FEATURE_MAGNITUDE), MAX_FEATURE_MAGNITUDE
        )
        return add_mlp_logits(builder, self._weights, clipped)
