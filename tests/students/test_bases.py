import json
import shutil
import subprocess
import sys

import laya
import laya_mlx
import numpy as np
import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from laya_mlx.convert import convert
from safetensors.numpy import load_file

from lunar_pilot import pipeline
from lunar_pilot.core.answers import LABEL_TEMPERATURE_SCALE
from lunar_pilot.data.dataset import open_dataset
from lunar_pilot.pipeline.option_groups import TrainingOptions
from lunar_pilot.pipeline.trainer import StudentTrainer, TrainingContext
from lunar_pilot.students import bases
from lunar_pilot.students.backends.mlx import networks as mlx_networks
from lunar_pilot.students.backends.torch import networks as torch_networks
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.encoding import TokenBatch
from lunar_pilot.students.pilot import Student

SHORT_RUN = {"steps": 4, "batch": 4, "learning_rate": 6e-3, "precision": "fp32", "device": "cpu"}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


def compute_answers(directory, prompts, backend="torch"):
    return Student(open_checkpoint(directory), backend, "cpu").answer(prompts)[0]


def compute_stock_answers(agent, directory, prompts):
    questions = json.loads((directory / "pilot.json").read_text())["questions"]
    answers = [agent.predict(prompt, questions)["answers"]["command"] for prompt in prompts]
    return [list(answer["probabilities"].values()) for answer in answers]


@pytest.fixture
def finetune_base(tiny_base_models, sentence_dataset, tmp_path):
    """Return a function that trains briefly on a tiny base, given by name or by an absolute path."""

    def run_finetune(base, out="out", **options):
        options = {"backend": "torch", **SHORT_RUN, **options}
        return pipeline.finetune(sentence_dataset, base=tiny_base_models / base, out=tmp_path / out, **options)

    return run_finetune


@pytest.mark.parametrize("backend", ["torch", "mlx"])
@pytest.mark.parametrize("tune", ["full", "top", "lora"])
@pytest.mark.parametrize("base", ["laya", "modernbert", "llama"])
def test_each_base_trains_on_each_backend_and_runs_on_both(
    finetune_base, tiny_base_models, prompts, base, tune, backend
):
    student = finetune_base(base, tune=tune, backend=backend)
    base_weights = load_file(tiny_base_models / base / "model.safetensors")
    student_weights = load_file(student / "model.safetensors")
    assert not any("lora" in name for name in student_weights)
    assert (student / "adapter").exists() == (tune == "lora")

    def has_changed(suffix):
        (before,) = (values for name, values in base_weights.items() if name.endswith(suffix))
        (after,) = (values for name, values in student_weights.items() if name.endswith(suffix))
        return not np.array_equal(after[:256], before[:256])  # these rows of an embedding table are the base's own

    matrix, table = ("mlp.down_proj", "embed_tokens") if base == "llama" else ("mlp.Wo", "tok_embeddings")
    changes = [has_changed(f"{name}.weight") for name in (table, f"layers.0.{matrix}", f"layers.2.{matrix}")]
    assert changes == {"full": [True, True, True], "top": [False, False, True], "lora": [False, True, True]}[tune]

    torch_answers = compute_answers(student, prompts)
    np.testing.assert_allclose(compute_answers(student, prompts, "mlx"), torch_answers, atol=1e-4)
    if base != "llama" and tune == "lora":
        for agent in (
            laya.load(str(student), device="cpu"),
            laya_mlx.load(str(student), dtype="float32", device="cpu"),
        ):
            np.testing.assert_allclose(compute_stock_answers(agent, student, prompts[:3]), torch_answers[:3], atol=2e-4)


def test_both_backends_learn_the_same_function(finetune_base, prompts):
    options = {"tune": "full", "optimizer": "adamw", "accumulate": 2, "learning_rate": 3e-3}
    torch_answers, mlx_answers = (
        compute_answers(finetune_base("laya", backend, backend=backend, **options), prompts)
        for backend in ("torch", "mlx")
    )
    np.testing.assert_allclose(torch_answers, mlx_answers, atol=2e-4)
    assert np.ptp(torch_answers) > 0.01


@pytest.mark.parametrize("backend", ["torch", "mlx"])
@pytest.mark.parametrize("base", ["modernbert", "llama"])
def test_the_saved_student_has_the_validation_loss_of_the_trained_one(finetune_base, sentence_dataset, base, backend):
    """This fails if merging the adapters or materializing the embeddings changes the function."""
    student = finetune_base(base, tune="lora", backend=backend, softness=LABEL_TEMPERATURE_SCALE)
    last_point = json.loads((student / "training.json").read_text())["curve"][-1]
    rows = pq.read_table(next(sentence_dataset.glob("data/validation-*")))
    logits = np.log(compute_answers(student, rows["prompt"].to_pylist())) * last_point.get("temperature", 1.0)
    labels = torch.tensor([row["command"] for row in rows["labels"].to_pylist()], dtype=torch.float64)
    expected_loss = torch.nn.functional.cross_entropy(torch.tensor(logits), labels).item()
    assert last_point["validation_loss"] == pytest.approx(expected_loss, abs=1e-4)


@pytest.mark.parametrize("tokens", ["phrases", "digits"])
def test_a_causal_student_matches_the_next_token_probabilities_of_transformers(finetune_base, prompts, tokens):
    student = finetune_base("llama", tokens=tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(student)
    tokenizer = transformers.AutoTokenizer.from_pretrained(student)
    text = (
        f"{prompts[3]}\nWhich turn and power? (A left off, B left half, C left full, D hold off, E hold half,"
        " F hold full, G right off, H right half, I right full)\nAnswer:"
    )
    input_ids = tokenizer.encode(text, add_special_tokens=False)
    letter_ids = [tokenizer.encode(f" {letter}", add_special_tokens=False)[-1] for letter in "ABCDEFGHI"]
    with torch.no_grad():
        logits = model(torch.tensor([input_ids])).logits[0, -1, letter_ids]
    expected = (logits / model.generation_config.temperature).softmax(0)
    np.testing.assert_allclose(compute_answers(student, prompts)[3], expected, atol=1e-5)
    phrase_count = prompts[3].count("; ") + 1
    assert (len(input_ids) == phrase_count + 1) == (tokens == "phrases")


def test_a_student_as_a_base_keeps_its_phrase_embeddings_or_drops_them_on_request(finetune_base, prompts):
    first = finetune_base("modernbert", "first")
    second = finetune_base(first, "second", learning_rate=1e-9)
    np.testing.assert_allclose(compute_answers(second, prompts), compute_answers(first, prompts), atol=1e-4)
    table_name = "encoder.embeddings.tok_embeddings.weight"
    for backend in ("torch", "mlx"):
        plain = finetune_base(first, backend, backend=backend, tokens="digits", tune="top")
        table = load_file(plain / "model.safetensors")[table_name]
        assert len(table) == len(transformers.AutoTokenizer.from_pretrained(plain / "tokenizer")) <= 400
        np.testing.assert_array_equal(table, load_file(first / "model.safetensors")[table_name][: len(table)])


@pytest.mark.parametrize("backend", ["torch", "mlx"])
@pytest.mark.parametrize("base", ["modernbert", "llama"])
def test_peft_applies_the_adapter_of_two_rounds_to_the_base(
    finetune_base, tiny_base_models, sentence_dataset, tmp_path, base, backend
):
    first = open_checkpoint(finetune_base(base, tune="lora", backend=backend))
    context = TrainingContext(TrainingOptions(backend=backend, **SHORT_RUN), first.model)
    trainer = StudentTrainer(context, first.model, first.metadata.template, tmp_path / "work", "lora")
    trainer.add_dataset(open_dataset(sentence_dataset))
    second = tmp_path / "second"
    trainer.train_round(first.model, first.metadata, second, lambda point: None, 1)

    auto_class = transformers.AutoModelForCausalLM if base == "llama" else transformers.AutoModel
    model = auto_class.from_pretrained(tiny_base_models / base)
    model.resize_token_embeddings(first.model.network_config["vocab_size"], mean_resizing=False)
    merged = peft.PeftModel.from_pretrained(model, second / "adapter").merge_and_unload()
    expected = load_file(second / "model.safetensors")
    for name, weight in merged.named_parameters():
        expected_name = name if base == "llama" else f"encoder.{name}"
        np.testing.assert_allclose(weight.detach(), expected[expected_name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("model_type", "rope_parameters"),
    [
        ("llama", {"rope_type": "default", "rope_theta": 500_000.0}),
        ("llama", {"rope_type": "llama3", "rope_theta": 500_000.0, **LLAMA3_ROPE}),
        ("qwen2", {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}),
        (
            "gemma3_text",
            {
                "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            },
        ),
    ],
)
def test_mlx_follows_the_rope_parameters_that_transformers_saves(tmp_path, model_type, rope_parameters):
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6, "vocab_size": 50, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        model_type,
        **size,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.3,
        rope_parameters=rope_parameters,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = bases.resolve_base(str(tmp_path)).source
    input_ids = np.random.default_rng(0).integers(3, 50, (2, 40), dtype=np.int32)
    batch = TokenBatch(input_ids, np.ones((2, 40), bool), input_ids[:, :9].copy(), np.ones((2, 9), bool))
    with torch.no_grad():
        expected = torch_networks.load_network(model)(*torch_networks.convert_to_tensors(batch, "cpu"))
    actual = mlx_networks.compute_option_logits(mlx_networks.load_network(model), batch)
    np.testing.assert_allclose(np.array(actual), expected, atol=2e-3)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "size"),
    [
        ("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
        ("qwen2", {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}),
    ],
)
def test_lora_trains_other_causal_layouts_without_warnings(
    finetune_base, tiny_base_models, prompts, tmp_path, model_type, size
):
    """GPT-2 has transposed matrices. This Qwen2 has untied embeddings, with more rows than its tokenizer has ids."""
    config = transformers.AutoConfig.for_model(model_type, vocab_size=448, intermediate_size=16, **size)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(tiny_base_models / "llama").save_pretrained(tmp_path / "base")
    student = finetune_base(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(student)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(student)
    assert model.get_input_embeddings().num_embeddings == len(model.lm_head.weight) == len(tokenizer)
    assert np.ptp(compute_answers(student, prompts), axis=0).max() > 1e-4  # the answers depend on the prompt


def test_bert_is_truncated_on_torch_and_rejected_by_mlx(finetune_base, prompts, tmp_path, run_failing_command):
    student = finetune_base("bert", layers=1)
    assert not any(".layer.1." in name for name in load_file(student / "model.safetensors"))
    expected = compute_stock_answers(laya.load(str(student), device="cpu"), student, prompts)
    np.testing.assert_allclose(compute_answers(student, prompts), expected, atol=2e-4)
    assert "try --backend torch" in run_failing_command(
        "shield-eval", student, "--backend", "mlx", "--out", tmp_path / "evaluation"
    )


def test_weights_under_mlx_names_are_the_same_base(finetune_base, tiny_base_models, prompts, tmp_path):
    convert(tiny_base_models / "laya", tmp_path / "converted")
    expected = compute_answers(finetune_base("laya", "from-torch"), prompts)
    np.testing.assert_array_equal(compute_answers(finetune_base(tmp_path / "converted"), prompts), expected)


@pytest.mark.parametrize("file_name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_run_does_not_resume_on_a_replaced_base(
    finetune_base, tiny_base_models, tmp_path, interrupt_fourth_step, file_name
):
    base = shutil.copytree(tiny_base_models / "bert", tmp_path / "base")
    interrupt_fourth_step("torch")
    with pytest.raises(KeyboardInterrupt):
        finetune_base(base, save_every=0)
    content = (base / file_name).read_bytes()
    (base / file_name).write_bytes(content[:-4] + b"\1\0\0\0" if file_name.endswith("tensors") else content + b" ")
    with pytest.raises(ValueError, match="unfinished run with different"):
        finetune_base(base)
    (base / file_name).write_bytes(content)
    assert open_checkpoint(finetune_base(base)).metadata.provenance.samples == 16


def test_transformers_is_never_allowed_to_download_kernels(finetune_base, monkeypatch):
    requests = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *a, **k: requests.append(use))
    finetune_base("llama", steps=1)
    assert requests == [False]


def test_mlx_trains_and_runs_nano_without_torch(dataset, tmp_path):
    script = """
import sys
from lunar_pilot import pipeline
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.pilot import Student
import pyarrow.parquet as pq
dataset, out = sys.argv[1:]
pipeline.finetune(dataset, backend="mlx", steps=3, batch=8, width=32, layers=1, out=out)
student = Student(open_checkpoint(out), "mlx")
prompts = pq.read_table(dataset + "/data/train-0000000.parquet")["prompt"][:2].to_pylist()
assert student.answer(prompts)[0].shape == (2, 9) and student.backend_description.startswith("mlx")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, dataset, tmp_path / "out"], check=True)
    assert laya.load(str(tmp_path / "out"), device="cpu").cfg["encoder"] == "nano"


def test_export_writes_smaller_copies_and_measures_the_loss(checkpoint, tmp_path, run_failing_command):
    report = pipeline.export(checkpoint, bits="8,4", seeds="0", faults="0.4", out=tmp_path / "out")
    sizes = [row["bytes"] for row in report["rows"]]
    changes = [row["largest_probability_change"] for row in report["rows"]]
    assert sizes[0] > 3 * sizes[1] > 3 * sizes[2]
    assert changes[0] < 1e-6 < changes[1] < changes[2]
    assert "--backend mlx" in run_failing_command(
        "shield-eval", tmp_path / "out/4-bit", "--backend", "torch", "--out", tmp_path / "evaluation"
    )


def test_an_instructed_student_reads_the_instruction_and_not_the_target(
    tiny_base_models, tmp_path, run_failing_command
):
    dataset = pipeline.generate(flights=2, template="instructed", out=tmp_path / "data")
    student = pipeline.finetune(
        dataset, base=tiny_base_models / "bert", backend="torch", out=tmp_path / "out", **SHORT_RUN
    )
    larger_dataset = pipeline.generate(flights=12, template="instructed", explore=0, out=tmp_path / "larger")
    # The collecting policy lands on a random pad, so that its motion does not reveal the target.
    outcomes = pq.read_table(larger_dataset / "flights.parquet")["outcome"].to_pylist()
    assert set(outcomes) == {"landed", "off_pad"}
    assert not {"offset", "altitude", "pad_width"} & set(open_checkpoint(student).metadata.template.feature_names)

    instruction = "The narrow one on the right, quickly"
    options = {"seeds": "0", "faults": "1", "shield": "off", "context": 0, "backend": "torch"}
    pipeline.shield_eval(student, instruction=instruction, out=tmp_path / "evaluation", **options)
    (episode,) = pq.read_table(tmp_path / "evaluation/flights.parquet").to_pylist()
    assert (episode["pad"], json.loads(episode["scenario"])["manner"]) == (2, "quick")
    assert pq.read_table(tmp_path / "evaluation/decisions.parquet")["prompt"][0].as_py().endswith(instruction)
    for base in ("nano", "mlp"):
        assert "pretrained --base" in run_failing_command("finetune", dataset, "--base", base, "--out", tmp_path / base)
