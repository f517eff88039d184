"""Training speed and memory, and the agreement between the backends.

Usage: python benchmarks/training.py [speed] [memory] [agreement]

The published Laya weights are not needed: `build_laya_stand_in` builds a checkpoint of that layout on ModernBERT-base.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import laya.train
import numpy as np
import pyarrow.parquet as pq
import torch
import transformers
from common import RUNS_DIRECTORY, measure_command, print_table, run_selected_benchmarks
from laya.common import DecisionModel

from lunar_pilot import pipeline
from lunar_pilot.core.answers import LABEL_TEMPERATURE_SCALE
from lunar_pilot.data.dataset import open_dataset
from lunar_pilot.data.files import write_atomically
from lunar_pilot.pipeline.outputs import run_stage_if_missing
from lunar_pilot.pipeline.training_recipe import TRAINING_DEFAULTS, is_pretrained
from lunar_pilot.runtime.registry import BUNDLED_DIRECTORY
from lunar_pilot.students.backend import TrainerConfig, is_trainable, load_backend
from lunar_pilot.students.checkpoint import FinetuningMode, open_checkpoint
from lunar_pilot.students.pilot import Student
from lunar_pilot.students.training_data import create_datasets

STAND_IN_ENCODER = "answerdotai/ModernBERT-base"
MULTILINGUAL_VOCABULARY_SIZE = 256_000  # the only difference in shape between laya-multilingual and the stand-in
BUNDLED_NANO = BUNDLED_DIRECTORY / "arcade/nano"
WARMUP_STEP_COUNT = 2
LAYA_WARMUP_ROW_COUNT = 16


def build_laya_stand_in(*, multilingual: bool = False) -> Path:
    """With `multilingual`, it has laya-multilingual's shape and random weights, and is only for timing."""
    directory = RUNS_DIRECTORY / f"stand-in-{'multilingual' if multilingual else 'plain'}"
    if directory.exists():
        return directory
    if multilingual:
        config = transformers.AutoConfig.from_pretrained(STAND_IN_ENCODER, vocab_size=MULTILINGUAL_VOCABULARY_SIZE)
        encoder = transformers.AutoModel.from_config(config)
    else:
        encoder = transformers.AutoModel.from_pretrained(STAND_IN_ENCODER, use_kernels=False)
    laya_config = {"encoder": STAND_IN_ENCODER, "head_layers": 2, "act_costs": {"escalate": 0.5}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(STAND_IN_ENCODER)
    with write_atomically(directory) as temporary_directory:
        laya.train.save_checkpoint(DecisionModel(encoder, 2), tokenizer, laya_config, str(temporary_directory))
    return directory


def generate_dataset(template: str = "sentences") -> Path:
    return run_stage_if_missing(pipeline.generate, RUNS_DIRECTORY / f"speed-{template}", template=template, flights=30)


def build_large_student(*, multilingual: bool = False, tokens: str = "phrases") -> Path:
    """Return a full-size student that has had two training steps."""
    base = build_laya_stand_in(multilingual=multilingual)
    dataset = run_stage_if_missing(pipeline.generate, RUNS_DIRECTORY / "one-flight", template="sentences", flights=1)
    options: dict[str, Any] = {"tune": "top", "steps": 2, "batch": 4, "backend": "torch", "compile": False}
    output_directory = RUNS_DIRECTORY / f"large-{base.name}-{tokens}"
    return run_stage_if_missing(pipeline.finetune, output_directory, dataset, base=base, tokens=tokens, **options)


def time_trainer(
    student: Path, dataset: Path, row_count: int, finetuning_mode: FinetuningMode, batch_size: int, device: str
) -> float:
    """Return this project's training rows per second, from reading a batch to the end of its update."""
    checkpoint = open_checkpoint(student)
    model = checkpoint.model
    template = checkpoint.metadata.template
    backend = load_backend("torch")
    training_dataset, _ = create_datasets(
        model, template, backend.build_head, LABEL_TEMPERATURE_SCALE, Path(tempfile.gettempdir())
    )
    training_dataset.add_tables(open_dataset(dataset).iter_tables("train"))
    optimizer = TRAINING_DEFAULTS["nano" if model.is_nano else model.kind].optimizer
    config = TrainerConfig(finetuning_mode, 0, device, optimizer, compile=device != "cpu" and is_pretrained(model))
    learner = backend.create_learner(model, template, config)
    for step_count in (WARMUP_STEP_COUNT, row_count // batch_size):
        start_time = time.perf_counter()
        for indices in np.arange(step_count * batch_size).reshape(step_count, -1) % len(training_dataset):
            loss = learner.train_step([training_dataset.get_batch(indices, learner.pad_to_multiple_of)[:2]], 1e-5)
        float(loss)  # waits for the device
    return step_count * batch_size / (time.perf_counter() - start_time)


def time_laya_trainer(
    student: Path, dataset: Path, row_count: int, finetuning_mode: FinetuningMode, device: str, **settings: Any
) -> float:
    """Return the rows per second of `laya.train` with `settings`, on the same rows and trainable weights."""
    model, tokenizer, config = laya.train.load_checkpoint(str(student))
    for name, weight in model.named_parameters():
        weight.requires_grad_(is_trainable(name, finetuning_mode, model.encoder.config.num_hidden_layers))
    questions = open_checkpoint(student).metadata.questions
    examples = [
        {
            "state": row["prompt"],
            "questions": questions,
            "gold": {
                name: {"probabilities": dict(zip(question["criteria"], row["labels"][name], strict=True))}
                for name, question in questions.items()
            },
        }
        for row in pq.read_table(min(dataset.glob("data/train-*"))).slice(0, row_count).to_pylist()
    ]
    max_lengths = (config.get("max_len", 512), config.get("head_max_len", 192))
    items = laya.train.items_from_rows(tokenizer, examples, *max_lengths)[0]
    train_config = laya.train.TrainConfig(epochs=1, loss="soft-ce", **settings)
    with contextlib.redirect_stdout(io.StringIO()):
        for timed_items in (items[:LAYA_WARMUP_ROW_COUNT], items):
            start_time = time.perf_counter()
            laya.train.train_model(model, tokenizer, timed_items, train_config, torch.device(device), *max_lengths)
    return len(items) / (time.perf_counter() - start_time)


def measure_speed() -> None:
    stand_in = build_large_student(tokens="digits")
    cases: list[tuple[str, Path, str, int, FinetuningMode, int]] = [
        ("nano, all weights", BUNDLED_NANO, "robust", 6400, "full", TRAINING_DEFAULTS["nano"].batch_size),
        ("The stand-in, top two layers and head", stand_in, "sentences", 128, "top", 64),
    ]
    rows = []
    for label, student, template, row_count, finetuning_mode, batch_size in cases:
        arguments = (student, generate_dataset(template), row_count, finetuning_mode)
        rate = time_trainer(*arguments, batch_size, "cpu")
        laya_rates = [
            time_laya_trainer(*arguments, "cpu"),
            time_laya_trainer(*arguments, "cpu", micro_batch=batch_size, grad_accum=1),
        ]
        rows.append((label, f"{rate:,.1f}", *(f"{baseline:,.1f} (x{rate / baseline:.1f})" for baseline in laya_rates)))
    print_table(("Rows a second", "Ours", "`laya.train`, its defaults", "`laya.train`, our batch"), rows)


def measure_memory() -> None:
    rows = []
    for episode_count in (150, 1500):
        dataset = RUNS_DIRECTORY / f"memory-{episode_count}"
        costs = [
            measure_command("generate", "--flights", episode_count, "--out", dataset, "--overwrite"),
            measure_command("finetune", dataset, "--steps", 100, "--out", f"{dataset}-student", "--overwrite"),
        ]
        row_count = open_dataset(dataset).manifest.row_count
        rows.append((f"{row_count:,}", *(f"{cost.peak_gigabytes:.2f} GB" for cost in costs)))
    print_table(("Rows", "generate", "finetune"), rows)


def compute_backend_difference(student: Path, dataset: Path, prompt_count: int) -> float:
    """Return the largest difference between torch's and MLX's probabilities."""
    prompts = pq.read_table(min(dataset.glob("data/train-*")))["prompt"].to_pylist()
    prompts = prompts[:: len(prompts) // prompt_count][:prompt_count]
    checkpoint = open_checkpoint(student)
    torch_answers = np.hstack(Student(checkpoint, "torch").answer(prompts))
    mlx_answers = np.hstack(Student(checkpoint, "mlx").answer(prompts))
    return float(np.abs(torch_answers - mlx_answers).max())


def measure_agreement() -> None:
    cases = [("nano", BUNDLED_NANO, "robust", 1000), ("The stand-in", build_large_student(), "sentences", 100)]
    rows = [
        (label, prompt_count, f"{compute_backend_difference(student, generate_dataset(template), prompt_count):.0e}")
        for label, student, template, prompt_count in cases
    ]
    print_table(("Checkpoint", "Prompts", "Largest difference"), rows)


if __name__ == "__main__":
    run_selected_benchmarks(measure_speed, measure_memory, measure_agreement)
