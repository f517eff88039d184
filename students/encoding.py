"""From prompts to the token sequences that a network reads: one for each question about each prompt."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.files import read_json
from lunar_pilot.prompts.template import SEPARATOR, Question, Template
from lunar_pilot.students.checkpoint import CONFIG_FILES, LAYA_CONFIG_FILE, ModelSpec

type Int32s = NDArray[np.int32]
# Laya's `build_head`: (tokenizer, question, max_length) to (token ids, each option's position, statistics).
type HeadBuilder = Callable[[Any, dict[str, Any], int], tuple[list[int], list[int], Any]]

UNLIMITED_LENGTH = 100_000  # tokens
# Laya's defaults, in tokens, for a configuration that has no limits.
DEFAULT_MAX_LENGTH = 512
DEFAULT_HEAD_MAX_LENGTH = 192


@dataclass(frozen=True)
class TokenBatch:
    input_ids: Int32s  # shape (row_count, token_count), padded on the right
    attention_mask: NDArray[np.bool_]  # the same shape; False for padding
    option_indices: Int32s  # shape (row_count, max_option_count): positions for Laya, token ids for a causal model
    option_mask: NDArray[np.bool_]  # the same shape; False where the row's question has fewer options


@dataclass(frozen=True)
class QuestionTokens:
    """The tokens around a prompt, for one question."""

    prefix_ids: list[int]
    suffix_ids: list[int]
    option_indices: list[int]  # as in `TokenBatch`
    suffix_text: str = ""  # for a causal model, the text of `suffix_ids`


class _LayaTokenizerAdapter:
    """The parts of a transformers tokenizer that Laya's `build_head` uses, without importing transformers."""

    def __init__(self, tokenizer: Tokenizer, special_tokens: dict[str, str]) -> None:
        self._tokenizer = tokenizer
        self.cls_token = special_tokens["cls_token"]
        self.sep_token = special_tokens["sep_token"]
        self.mask_token = special_tokens["mask_token"]
        self.cls_token_id = tokenizer.token_to_id(self.cls_token)
        self.sep_token_id = tokenizer.token_to_id(self.sep_token)
        self.mask_token_id = tokenizer.token_to_id(self.mask_token)

    def __call__(self, text: str, max_length: int = UNLIMITED_LENGTH, **_: Any) -> dict[str, list[int]]:
        token_ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if len(token_ids) > max_length:
            raise InputError(f"the option {text.strip()!r} would be truncated: it is over {max_length} tokens")
        return {"input_ids": token_ids}


def build_nano_head(tokenizer: Any, question: dict[str, Any], max_length: int) -> tuple[list[int], list[int], None]:
    """Laya's `build_head` without its import of torch. Laya never truncates `nano`'s one-token phrases."""
    instruction_ids = tokenizer(f"choice question: {question['ins']}")["input_ids"]
    token_ids = [tokenizer.cls_token_id, *instruction_ids, tokenizer.sep_token_id]
    option_positions = []
    for option in question["crit"]:
        option_positions.append(len(token_ids))
        token_ids += [tokenizer.mask_token_id, *tokenizer(f" {option}")["input_ids"]]
    return [*token_ids, tokenizer.sep_token_id], option_positions, None


def load_tokenizer(model: ModelSpec) -> Tokenizer:
    """Load a text model's tokenizer, or raise InputError if its file is damaged."""
    path = model.directory / CONFIG_FILES[model.kind][0]
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"{path} is not a tokenizer: {error}") from None


class PromptEncoder:
    """Tokenizes prompts for one model and template. Unknown tokens and truncation raise InputError."""

    def __init__(self, model: ModelSpec, template: Template, build_head: HeadBuilder) -> None:
        tokenizer_config = read_json(model.directory / CONFIG_FILES[model.kind][2])
        self._tokenizer = load_tokenizer(model)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.template = template
        self._is_nano = model.is_nano
        special_tokens = {name: token for name, token in tokenizer_config.items() if name.endswith("_token")}
        self._pad_token_id = self._tokenizer.token_to_id(special_tokens.get("pad_token", "")) or 0
        # A prompt must not contain the markers that delimit it.
        self._reserved_ids = [self._tokenizer.token_to_id(token) for token in special_tokens.values()]

        questions = template.questions.values()
        max_length = model.network_config.get("max_position_embeddings", DEFAULT_MAX_LENGTH)
        if model.kind == "causal":
            self.question_tokens = [self._encode_causal_question(question) for question in questions]
        else:
            config = read_json(model.directory / LAYA_CONFIG_FILE)
            adapter = _LayaTokenizerAdapter(self._tokenizer, special_tokens)
            max_length = min(max_length, config.get("max_len", DEFAULT_MAX_LENGTH))
            head_max_length = config.get("head_max_len", DEFAULT_HEAD_MAX_LENGTH)
            self.question_tokens = [
                self._encode_laya_question(question, adapter, build_head, head_max_length) for question in questions
            ]
        self._max_question_length = max(
            len(tokens.prefix_ids) + len(tokens.suffix_ids) for tokens in self.question_tokens
        )
        self._max_prompt_length = max_length - self._max_question_length

    def _encode_laya_question(
        self, question: Question, adapter: _LayaTokenizerAdapter, build_head: HeadBuilder, max_length: int
    ) -> QuestionTokens:
        option_texts = (f" {option}" for option in question.criteria)
        self._tokenize_texts([f"choice question: {question.instructions}", *option_texts])  # only to validate them
        laya_question = {"t": "choice", "ins": question.instructions, "crit": dict.fromkeys(question.criteria)}
        token_ids, option_positions, _ = build_head(adapter, laya_question, max_length)
        if token_ids != build_head(adapter, laya_question, UNLIMITED_LENGTH)[0]:
            raise InputError(
                f"the question {question.instructions!r} would be truncated: it is over {max_length} tokens"
            )
        return QuestionTokens(token_ids, [adapter.sep_token_id], option_positions)

    def _encode_causal_question(self, question: Question) -> QuestionTokens:
        """The answer is one token: the option itself if every option is a single token, or else its letter."""
        answers = question.criteria
        option_list = ", ".join(question.criteria)
        if self._tokenize_texts([f" {answer}" for answer in answers])[1].max() > 1:
            if len(answers) > len(string.ascii_uppercase):
                raise InputError(
                    f"a causal model can answer at most 26 options, and {question.instructions!r} has {len(answers)}:"
                    " split the question in two, or use an encoder base, nano or mlp"
                )
            answers = tuple(string.ascii_uppercase[: len(answers)])
            option_list = ", ".join(map(" ".join, zip(answers, question.criteria, strict=True)))
        answer_ids, answer_lengths = self._tokenize_texts([f" {answer}" for answer in answers])
        suffix_text = f"\n{question.instructions} ({option_list})\nAnswer:"
        suffix_ids, _ = self._tokenize_texts([suffix_text])
        return QuestionTokens([], suffix_ids.tolist(), answer_ids[answer_lengths.cumsum() - 1].tolist(), suffix_text)

    def _tokenize_texts(self, texts: Sequence[str]) -> tuple[Int32s, Int32s]:
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        lengths = np.fromiter(map(len, rows), np.int32, len(rows))
        token_ids = np.fromiter(chain.from_iterable(rows), np.int32)
        is_reserved = (token_ids[:, None] == self._reserved_ids).any(axis=1)
        if is_reserved.any():
            text = texts[int(np.searchsorted(lengths.cumsum(), is_reserved.argmax(), side="right"))]
            raise InputError(f"the model's tokenizer has an unknown or reserved token for part of {text!r}")
        return token_ids, lengths

    @cached_property
    def phrase_ids(self) -> dict[str, int]:
        """The token id of each of `nano`'s phrases. It is empty for other models."""
        vocabulary = self._tokenizer.get_vocab() if self._is_nano else {}
        return {phrase: token_id for phrase, token_id in vocabulary.items() if token_id not in self._reserved_ids}

    def tokenize_prompts(self, prompts: Sequence[str]) -> tuple[Int32s, Int32s]:
        """Return all prompts' token ids end to end, and each prompt's token count, shape (prompt_count,)."""
        try:
            # nano's tokenizer only splits a prompt and looks up its phrases, which a dict does in a third of the time.
            token_ids = np.fromiter(
                map(self.phrase_ids.__getitem__, SEPARATOR.join(prompts).split(SEPARATOR)), np.int32
            )
            lengths = [prompt.count(SEPARATOR) + 1 for prompt in prompts]
        except KeyError:
            token_ids, length_array = self._tokenize_texts(prompts)
            lengths = length_array.tolist()
        if (max_length := max(lengths, default=0)) > self._max_prompt_length:
            raise InputError(
                f"a prompt would be truncated: {max_length} tokens where {self._max_prompt_length} fit:"
                f" {prompts[lengths.index(max_length)]!r}"
            )
        return token_ids, np.array(lengths, np.int32)

    def build_batch(self, token_ids: Int32s, lengths: Int32s, pad_to_multiple_of: int = 1) -> TokenBatch:
        """Wrap each prompt in each question's tokens. Rows are ordered by prompt, and then by question.

        Args:
            token_ids: All prompts' tokens end to end, from `tokenize_prompts`.
            lengths: Each prompt's token count, shape (prompt_count,).
            pad_to_multiple_of: The row length is rounded up to a multiple of this.
        """
        token_count = round_up(int(lengths.max()) + self._max_question_length, pad_to_multiple_of)
        grid_shape = len(lengths), len(self.question_tokens)
        positions = np.arange(token_count)
        input_ids = np.full((*grid_shape, token_count), self._pad_token_id, dtype=np.int32)
        attention_mask = np.empty(input_ids.shape, dtype=bool)
        option_indices = np.zeros((*grid_shape, max(self.template.option_counts)), dtype=np.int32)
        option_mask = np.zeros(option_indices.shape, dtype=bool)
        for question_index, question in enumerate(self.question_tokens):
            rows = input_ids[:, question_index]
            prompt_start = len(question.prefix_ids)
            prompt_ends = prompt_start + lengths[:, None]
            suffix_ids = np.array(question.suffix_ids, dtype=np.int32)
            rows[:, :prompt_start] = question.prefix_ids
            rows[(positions >= prompt_start) & (positions < prompt_ends)] = token_ids
            np.put_along_axis(rows, prompt_ends + np.arange(len(suffix_ids)), suffix_ids, axis=1)
            attention_mask[:, question_index] = positions < prompt_ends + len(suffix_ids)
            option_indices[:, question_index, : len(question.option_indices)] = question.option_indices
            option_mask[:, question_index, : len(question.option_indices)] = True
        arrays: tuple[NDArray[Any], ...] = input_ids, attention_mask, option_indices, option_mask
        return TokenBatch(*(array.reshape(-1, array.shape[-1]) for array in arrays))


def round_up[T: (int, NDArray[np.int64])](value: T, multiple: int) -> T:
    """Return the least multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple
