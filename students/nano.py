"""`nano`: a two-layer Laya, trained from scratch, whose tokenizer has one token for each phrase of the template."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.files import write_bytes, write_json
from lunar_pilot.prompts.template import SEPARATOR, Template
from lunar_pilot.students import phrase_embedding
from lunar_pilot.students.checkpoint import ENCODER_CONFIG_FILE, ModelSpec
from lunar_pilot.students.phrase_embedding import EmbeddingFactors, TokenBlock

SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
DEFAULT_LAYER_COUNT = 2
HEAD_SIZE = 32  # channels in one attention head
ROPE_THETA = 1000.0
MAPPING_INIT_STD = 0.3


def _build_token_blocks(template: Template) -> list[TokenBlock]:
    """Return the vocabulary in order: the special tokens and the questions, then each slot."""
    texts = list(SPECIAL_TOKENS.values())
    for question in template.questions.values():
        texts += [f"choice question: {question.instructions}", *question.criteria]
    blocks = [phrase_embedding.build_one_hot_block(list(dict.fromkeys(text.strip() for text in texts)))]
    for slot in template.slots:
        block = phrase_embedding.build_slot_block(slot)
        if block is None:
            raise InputError(f"nano cannot read the free text in the field {slot.field}: choose a pretrained --base")
        blocks.append(block)
    return blocks


def load_embedding_factors(model: ModelSpec, template: Template, seed: int) -> EmbeddingFactors:
    """Return the factors of the whole embedding table. An untrained model's map is drawn from `seed`."""
    basis = phrase_embedding.build_basis(_build_token_blocks(template))
    if model.pretrained_weights == "none":
        shape = (basis.shape[1], model.network_config["hidden_size"])
        return EmbeddingFactors(basis, phrase_embedding.sample_mapping(shape, MAPPING_INIT_STD, seed))
    return EmbeddingFactors(basis, phrase_embedding.read_mapping(model))


def _build_vocabulary(template: Template) -> dict[str, int]:
    vocabulary: dict[str, int] = {}
    for block in _build_token_blocks(template):
        for text in map(str.strip, block.texts):
            if text in vocabulary:
                raise InputError(f"template {template.name} can give {text!r} in two ways: word its slots differently")
            vocabulary[text] = len(vocabulary)
    return vocabulary


def write_configuration(directory: Path, template: Template, width: int, layer_count: int) -> None:
    """Write the tokenizer and the encoder's configuration."""
    vocabulary = _build_vocabulary(template)
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=SPECIAL_TOKENS["unk_token"]))
    tokenizer.normalizer = normalizers.Strip()
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(rf"\s*{SEPARATOR}\s*"), "removed")
    write_bytes(directory / "tokenizer/tokenizer.json", tokenizer.to_str().encode())
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL_TOKENS}
    write_json(directory / "tokenizer/tokenizer_config.json", tokenizer_config)

    token_ids = {name: vocabulary[text] for name, text in SPECIAL_TOKENS.items()}
    config = {
        "model_type": "modernbert",
        "vocab_size": len(vocabulary),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layer_count,
        "num_attention_heads": width // HEAD_SIZE,
        "layer_types": ["full_attention"] * layer_count,
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": ROPE_THETA}},
        "initializer_range": width**-0.5,
        "pad_token_id": token_ids["pad_token"],
        "cls_token_id": token_ids["cls_token"],
        "bos_token_id": token_ids["cls_token"],
        "sep_token_id": token_ids["sep_token"],
        "eos_token_id": token_ids["sep_token"],
    }
    write_json(directory / ENCODER_CONFIG_FILE, config)
