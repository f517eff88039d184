"""The reader's two networks: a frozen sentence encoder, and a trained head on its token states."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lunar_pilot.core.errors import InputError
from lunar_pilot.prompts.wordings.labels import Role, encode_target
from lunar_pilot.prompts.wordings.vocabulary import Vocabulary
from lunar_pilot.students.reader.inputs import MaskedSentence

ENCODER_BATCH_SIZE = 64
LAYER_FRACTIONS = (1 / 6, 1 / 2, 1)  # of the encoder's depth. Early layers keep the word, and late ones the context.
PROJECTION_SIZE = 128
RECURRENT_SIZE = 64  # in each direction
RECURRENT_LAYER_COUNT = 2
FEATURE_DROPOUT = 0.15
PADDING_LOGIT = -1e4
OBJECTIVE_BIAS = 4.0  # offsets the sum over tokens, so that an untrained head finds no objective


@dataclass(frozen=True)
class EncodedSentence:
    states: Tensor  # float16, shape (token_count, state_size)
    quantity_indices: list[int]  # the token of each quantity
    token_offsets: list[int]  # where each token starts in the masked text; -1 for a special token


class SentenceEncoder:
    """A pretrained transformer encoder, which is never trained further."""

    def __init__(self, directory: Path) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
            self._network = transformers.AutoModel.from_pretrained(
                directory, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, use_kernels=False
            ).eval()
        except (ValueError, KeyError, RuntimeError, OSError) as error:
            raise InputError(f"{directory} is not a sentence encoder: {str(error).partition('\n')[0]}") from None
        config = self._network.config
        self._layer_indices = [round(fraction * config.num_hidden_layers) for fraction in LAYER_FRACTIONS]
        self.state_size: int = config.hidden_size * len(LAYER_FRACTIONS)

    @torch.no_grad()
    def encode_sentences(self, sentences: Sequence[MaskedSentence]) -> list[EncodedSentence]:
        """Return the token states of each sentence, in order."""
        tokens = self._tokenizer([sentence.text for sentence in sentences], split_special_tokens=True)
        token_ids = [torch.tensor(ids) for ids in tokens["input_ids"]]
        encoded = {}
        by_length = sorted(range(len(sentences)), key=lambda index: len(token_ids[index]))
        for indices in batched(by_length, ENCODER_BATCH_SIZE, strict=False):
            batch_ids = [token_ids[index] for index in indices]
            mask = pad_sequence([torch.ones_like(ids) for ids in batch_ids], batch_first=True)
            output = self._network(pad_sequence(batch_ids, batch_first=True), mask, output_hidden_states=True)
            layers = torch.stack([output.hidden_states[index] for index in self._layer_indices], dim=2)
            states = nn.functional.layer_norm(layers, layers.shape[-1:]).flatten(2).half()
            for row, index in enumerate(indices):
                quantity_indices = [tokens.char_to_token(index, offset) for offset in sentences[index].offsets]
                token_offsets = [start if end else -1 for start, end in tokens.encodings[index].offsets]
                encoded[index] = EncodedSentence(states[row, : len(token_offsets)], quantity_indices, token_offsets)
        return [encoded[index] for index in range(len(sentences))]


@cache
def load_encoder(directory: Path) -> SentenceEncoder:
    """Load the encoder in `directory` once in each process."""
    return SentenceEncoder(directory)


class ReaderLogits(NamedTuple):
    relevance: Tensor  # whether the sentence is about the task, shape (batch_size,)
    # Each token's evidence that an objective is asked for, and that it is excluded. A sentence's logit is their
    # log-sum-exp. Shape (batch_size, length, 2, objective_count), with PADDING_LOGIT for padding.
    objectives: Tensor
    retractions: Tensor  # whether each token is retracted, shape (batch_size, length). Only training uses it.
    roles: Tensor  # of each quantity in the batch, shape (quantity_count, len(Role))
    targets: Tensor  # shape (quantity_count, 1 + 2 * setpoint_count)


class _BidirectionalLayer(nn.Module):
    """Two LSTMs on padded rows. Unlike a packed sequence, that takes torch's fused CPU kernel."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.forward_lstm = nn.LSTM(input_size, RECURRENT_SIZE, batch_first=True)
        self.backward_lstm = nn.LSTM(input_size, RECURRENT_SIZE, batch_first=True)

    def forward(self, states: Tensor, reversal: Tensor) -> Tensor:
        """`reversal` reverses each row and leaves its padding last. It has shape (batch_size, length, 1)."""
        backward_states = self.backward_lstm(states.take_along_dim(reversal, dim=1))[0]
        return torch.cat([self.forward_lstm(states)[0], backward_states.take_along_dim(reversal, dim=1)], dim=-1)


class ReaderHead(nn.Module):
    """Recurrent layers find the scope of negations and corrections. Every token then scores every objective."""

    def __init__(self, state_size: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._objective_count = len(vocabulary.objective_names)
        self.projection = nn.Linear(state_size, PROJECTION_SIZE)
        self.dropout = nn.Dropout(FEATURE_DROPOUT)
        self.layers = nn.ModuleList(_BidirectionalLayer(PROJECTION_SIZE) for _ in range(RECURRENT_LAYER_COUNT))
        self.hidden = nn.Sequential(
            nn.LayerNorm(PROJECTION_SIZE), nn.Linear(PROJECTION_SIZE, PROJECTION_SIZE), nn.GELU()
        )
        self.relevance = nn.Linear(2 * PROJECTION_SIZE, 1)
        self._score_sizes = [2 * self._objective_count, 1, len(Role), encode_target(len(vocabulary.setpoints))]
        self.token_scores = nn.Linear(PROJECTION_SIZE, sum(self._score_sizes))

    def forward(self, sentences: Sequence[EncodedSentence]) -> ReaderLogits:
        lengths = torch.tensor([len(sentence.states) for sentence in sentences])[:, None, None]
        states = pad_sequence([sentence.states for sentence in sentences], batch_first=True).float()
        states = self.projection(states * self.dropout(torch.ones_like(states[:, :1])))  # one mask for each sentence
        positions = torch.arange(states.shape[1])[None, :, None]
        is_padding = positions >= lengths
        reversal = torch.where(is_padding, positions, lengths - 1 - positions)
        for layer in self.layers:
            states = self.dropout(states)
            states = states + 2 * layer(states, reversal)
        states = self.hidden(self.dropout(states))

        mean_states = states.masked_fill(is_padding, 0).sum(dim=1) / lengths[:, 0]
        max_states = states.masked_fill(is_padding, -torch.inf).amax(dim=1)
        relevance = self.relevance(torch.cat([mean_states, max_states], dim=-1))[:, 0]
        objectives, retractions, roles, targets = self.token_scores(states).split(self._score_sizes, dim=-1)
        objectives = (objectives - OBJECTIVE_BIAS).masked_fill(is_padding, PADDING_LOGIT)
        rows = [row for row, sentence in enumerate(sentences) for _ in sentence.quantity_indices]
        columns = [index for sentence in sentences for index in sentence.quantity_indices]
        return ReaderLogits(
            relevance,
            objectives.reshape(*states.shape[:2], 2, self._objective_count),
            retractions[..., 0],
            roles[rows, columns],
            targets[rows, columns],
        )
