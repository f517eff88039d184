"""`nano`'s tokens for a pretrained base: one added token for each phrase of the template, and for each question.

Rows become several times shorter, and a number arrives as a smooth vector instead of digits. Free text keeps the
base's own tokens. The result is a stock tokenizer with added tokens, and a stock model with a longer embedding table.
"""

import shutil
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.files import read_json, write_bytes, write_json
from lunar_pilot.prompts.template import SEPARATOR, Template
from lunar_pilot.students import nano, phrase_embedding
from lunar_pilot.students.checkpoint import CONFIG_FILES, EMBEDDING_MAP_FILE, NETWORK_CONFIG_FILES, ModelSpec
from lunar_pilot.students.encoding import PromptEncoder, build_nano_head, load_tokenizer
from lunar_pilot.students.phrase_embedding import EmbeddingFactors, TokenBlock

FIRST_TOKEN_KEY = "first_phrase_token_id"  # in the network's configuration. The rest of the vocabulary is phrases.
MAPPING_INIT_STD = 0.02  # gives embeddings about as large as pretrained ones


def _build_slot_blocks(template: Template) -> list[TokenBlock]:
    """A phrase's token includes the separator before it."""
    blocks = []
    for slot_index, slot in enumerate(template.slots):
        if block := phrase_embedding.build_slot_block(slot):
            prefix = SEPARATOR if slot_index else ""
            blocks.append(TokenBlock([prefix + text for text in block.texts], block.features))
    return blocks


def _list_question_texts(model: ModelSpec, template: Template) -> list[str]:
    if model.kind == "causal":  # its answers stay the base's own tokens, which have trained output embeddings
        return [tokens.suffix_text for tokens in PromptEncoder(model, template, build_nano_head).question_tokens]
    questions = template.questions.values()
    texts = [f"choice question: {question.instructions}" for question in questions]
    if all(slot.choices or slot.range for slot in template.slots):  # an option's token would also match in free text
        texts += [f" {option}" for question in questions for option in question.criteria]
    return texts


def _add_tokens(model: ModelSpec, tokenizer: Tokenizer, texts: Iterable[str]) -> None:
    new_texts = [text for text in dict.fromkeys(texts) if tokenizer.token_to_id(text) is None]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in new_texts])
    write_bytes(model.directory / CONFIG_FILES[model.kind][0], tokenizer.to_str().encode())


def _write_network_config(model: ModelSpec, config: dict[str, Any]) -> None:
    write_json(model.directory / NETWORK_CONFIG_FILES[model.kind], config)


def list_phrase_tokens(model: ModelSpec) -> list[str]:
    """Return the text of each phrase token, in the order of their ids. It is empty for a model with none."""
    first_token_id = model.network_config.get(FIRST_TOKEN_KEY)
    if first_token_id is None:
        return []
    added_tokens = read_json(model.directory / CONFIG_FILES[model.kind][0])["added_tokens"]
    texts = {token["id"]: token["content"] for token in added_tokens if token["id"] >= first_token_id}
    return [texts[token_id] for token_id in sorted(texts)]


def remove_phrase_tokens(model: ModelSpec) -> None:
    """Remove from `model`'s tokenizer and configuration the phrase tokens of an earlier student, if it has any."""
    config = model.network_config
    first_token_id = config.pop(FIRST_TOKEN_KEY, None)
    if first_token_id is None:
        return
    tokenizer_path = model.directory / CONFIG_FILES[model.kind][0]
    tokenizer = read_json(tokenizer_path)
    added_tokens = [token for token in tokenizer["added_tokens"] if token["id"] < first_token_id]
    write_json(tokenizer_path, tokenizer | {"added_tokens": added_tokens})
    _write_network_config(model, config | {"vocab_size": first_token_id})


def add_phrase_tokens(model: ModelSpec, template: Template, source: ModelSpec) -> None:
    """Extend `model`'s tokenizer and configuration. If its base `source` has the same tokens, keep their embeddings."""
    config = model.network_config
    if "vocab_size" not in config:
        raise InputError(f"the configuration in {source.directory} has no vocab_size to extend: use --tokens digits")
    tokenizer = load_tokenizer(model)
    first_token_id = tokenizer.get_vocab_size()
    _add_tokens(model, tokenizer, (text for block in _build_slot_blocks(template) for text in block.texts))
    _add_tokens(model, tokenizer, _list_question_texts(model, template))
    _write_network_config(model, config | {"vocab_size": tokenizer.get_vocab_size(), FIRST_TOKEN_KEY: first_token_id})
    source_map_path = source.directory / EMBEDDING_MAP_FILE
    if source_map_path.exists() and list_phrase_tokens(source) == list_phrase_tokens(model):
        shutil.copyfile(source_map_path, model.directory / EMBEDDING_MAP_FILE)


def load_embedding_factors(
    model: ModelSpec, template: Template, embedding_size: int, seed: int
) -> EmbeddingFactors | None:
    """Return the factors of the phrase tokens' embeddings, or None if `model` has no such tokens.

    In `nano` every token is one. The map is drawn from `seed` if `model` is a base that has none yet.
    """
    if model.is_nano:
        return nano.load_embedding_factors(model, template, seed)
    token_texts = list_phrase_tokens(model)
    if not token_texts:
        return None
    blocks = _build_slot_blocks(template)
    phrase_texts = {text for block in blocks for text in block.texts}
    blocks.append(phrase_embedding.build_one_hot_block([text for text in token_texts if text not in phrase_texts]))
    row_indices = {text: index for index, text in enumerate(text for block in blocks for text in block.texts)}
    basis = phrase_embedding.build_basis(blocks)[[row_indices[text] for text in token_texts]]
    if model.weights_directory and not (model.directory / EMBEDDING_MAP_FILE).exists():
        mapping = phrase_embedding.sample_mapping((basis.shape[1], embedding_size), MAPPING_INIT_STD, seed)
    else:
        mapping = phrase_embedding.read_mapping(model)
    return EmbeddingFactors(basis, mapping, model.network_config[FIRST_TOKEN_KEY])
