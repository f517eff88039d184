"""Substitutes for pretrained bases: the real architectures and file layouts, at a tiny size with random weights."""

import itertools

import pyarrow.parquet as pq
import pytest
import torch
import transformers
from laya.common import DecisionModel
from laya.train import save_checkpoint
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from lunar_pilot import pipeline
from lunar_pilot.students.backend import load_backend
from lunar_pilot.students.nano import SPECIAL_TOKENS

MODEL_SIZE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "vocab_size": 400,
}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


@pytest.fixture(scope="session")
def sentence_dataset(tmp_path_factory):
    return pipeline.generate(flights=2, template="sentences", out=tmp_path_factory.mktemp("sentences") / "data")


@pytest.fixture(scope="session")
def prompts(sentence_dataset):
    return pq.read_table(next(sentence_dataset.glob("data/train-*")))["prompt"].to_pylist()[::25]


def train_tokenizer(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=MODEL_SIZE["vocab_size"],
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.enable_truncation(8)  # sentence-transformers also ships tokenizers that truncate
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL_TOKENS)


@pytest.fixture(scope="session")
def tiny_base_models(tmp_path_factory, prompts):
    """A directory that holds the bases `modernbert`, `bert`, `llama` and `laya`."""
    directory = tmp_path_factory.mktemp("bases")
    tokenizer = train_tokenizer([*prompts, " A B C D E F G H I left hold right off half full"])
    torch.manual_seed(0)
    modernbert_config = transformers.ModernBertConfig(
        **MODEL_SIZE, **TOKEN_IDS, cls_token_id=2, sep_token_id=3, local_attention=16
    )
    llama_config = transformers.LlamaConfig(**MODEL_SIZE, **TOKEN_IDS, tie_word_embeddings=True)
    for name, model in {
        "modernbert": transformers.ModernBertForMaskedLM(modernbert_config),
        "bert": transformers.BertModel(transformers.BertConfig(**MODEL_SIZE)),
        "llama": transformers.LlamaForCausalLM(llama_config),
    }.items():
        model.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    laya_config = {
        "encoder": "tiny",
        "head_layers": 1,
        "act_costs": {"a": 1},
        "temperature_by_options": {"choice:6-10": 4.0},
    }
    laya_model = DecisionModel(transformers.ModernBertModel(modernbert_config), 1)
    save_checkpoint(laya_model, tokenizer, laya_config, str(directory / "laya"))
    return directory


@pytest.fixture
def interrupt_fourth_step(monkeypatch):
    """Return a function that makes a backend's fourth training step raise KeyboardInterrupt, and returns a counter."""

    def patch_backend(backend_name):
        learner_class = load_backend(backend_name).create_learner
        original_train_step = learner_class.train_step
        step_counter = itertools.count(1)

        def train_step(*arguments):
            if next(step_counter) == 4:
                raise KeyboardInterrupt
            return original_train_step(*arguments)

        monkeypatch.setattr(learner_class, "train_step", train_step)
        return step_counter

    return patch_backend
