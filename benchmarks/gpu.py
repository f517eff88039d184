"""Benchmarks that need a CUDA GPU.

Usage: python benchmarks/gpu.py [devices] [speed] [encoder] [causal] [laya] [orders]
"""

import time
from pathlib import Path
from typing import Any

import torch
from common import evaluate_policy, format_landing_count, get_held_out_seeds, print_table, run_selected_benchmarks
from pretrained import CAUSAL_MODEL_ID, ENCODER_ID, print_instruction_results, run_dagger, run_stage
from training import build_large_student, build_laya_stand_in, generate_dataset, time_laya_trainer, time_trainer

from lunar_pilot import pipeline
from lunar_pilot.pipeline.training_recipe import MAX_GPU_BATCH_SIZE, TRAINING_DEFAULTS

PUBLISHED_RECIPE = {"micro_batch": 16, "grad_accum": 1, "gradient_checkpointing": False}


def measure_devices() -> None:
    """The training speed of the small networks on each device, which decides what `--device auto` selects."""
    dataset = generate_dataset("terrain")
    rows = []
    for base in ("nano", "mlp"):
        student = run_stage(pipeline.finetune, f"devices-{base}", dataset, base=base, steps=2, device="cpu")
        batch_size = TRAINING_DEFAULTS[base].batch_size
        rates = [time_trainer(student, dataset, 200 * batch_size, "full", batch_size, name) for name in ("cpu", "cuda")]
        rows.append((base, *(f"{rate:,.0f}" for rate in rates)))
    print_table(("Rows a second", f"CPU, {torch.get_num_threads()} threads", "CUDA"), rows)


def measure_speed() -> None:
    """At laya-multilingual's shape, with the top two layers and the head trained. The baseline reads digits."""
    dataset = generate_dataset()
    students = {tokens: build_large_student(multilingual=True, tokens=tokens) for tokens in ("digits", "phrases")}
    baseline_rate = time_laya_trainer(students["digits"], dataset, 4096, "top", "cuda", **PUBLISHED_RECIPE)
    rows = [("Published recipe, batch 16", f"{baseline_rate:,.0f}", "")]
    for tokens, student in students.items():
        rate = time_trainer(student, dataset, 40 * MAX_GPU_BATCH_SIZE, "top", MAX_GPU_BATCH_SIZE, "cuda")
        rows.append((f"Ours, --tokens {tokens}", f"{rate:,.0f}", f"{rate / baseline_rate:.1f}"))
    print_table(("Trainer", "Rows a second", "Times faster"), rows)


def print_default_results(run_name: str, base: str | Path) -> None:
    """Train by `finetune` with every option at its default, and evaluate the student with no shield."""
    dataset = run_stage(pipeline.generate, "gpu-data", template="sentences")
    start_time = time.perf_counter()
    student = run_stage(pipeline.finetune, run_name, dataset, base=base)
    seconds = time.perf_counter() - start_time
    options: dict[str, Any] = {"shield": "off", "precision": "auto"}
    published = evaluate_policy(f"{run_name}-published", student, **options)
    fresh = evaluate_policy(f"{run_name}-fresh", student, seeds=get_held_out_seeds(240), faults="random", **options)
    landings = [format_landing_count(report["total"]) for report in (published, fresh)]
    row = (published["student"]["base"], f"{published['student']['samples']:,}", f"{seconds:.0f} s", *landings)
    print_table(("Base", "Samples", "Training", "Alone, published", "Alone, random faults"), [row])


def measure_encoder() -> None:
    print_default_results("gpu-encoder", ENCODER_ID)


def measure_causal() -> None:
    print_default_results("gpu-causal", CAUSAL_MODEL_ID)


def measure_laya() -> None:
    print_default_results("gpu-laya", build_laya_stand_in())


def measure_orders() -> None:
    """LoRA leaves the word embeddings unchanged, which keeps unseen words near seen ones."""
    options = {"batch": 256, "steps": 700}
    dataset = run_stage(pipeline.generate, "gpu-orders-data", template="instructed", flights=600)
    cloned = run_stage(pipeline.finetune, "gpu-orders-cloned", dataset, base=ENCODER_ID, tune="lora", **options)
    student = run_dagger("gpu-orders", cloned, dataset, rounds=3, flights=240, validation_flights=90, **options)
    print_instruction_results("gpu-orders", student, 240)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    run_selected_benchmarks(
        measure_devices, measure_speed, measure_encoder, measure_causal, measure_laya, measure_orders
    )
