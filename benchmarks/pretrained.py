"""Students on pretrained bases, and one trained on MLX. These are long runs on a CPU.

Usage: python benchmarks/pretrained.py [encoder] [causal] [laya] [tokens] [sentences] [orders] [mlx]
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import laya
import numpy as np
import pyarrow.parquet as pq
from common import (
    RUNS_DIRECTORY,
    evaluate_policy,
    format_landing_count,
    get_held_out_seeds,
    measure_command,
    print_table,
    run_selected_benchmarks,
)
from training import build_laya_stand_in

from lunar_pilot import pipeline
from lunar_pilot.core.records import Floats
from lunar_pilot.data.checkpoints import read_training_log
from lunar_pilot.data.files import read_json, write_json
from lunar_pilot.data.records import get_column
from lunar_pilot.pipeline.outputs import run_stage_if_missing
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.pilot import Student

ENCODER_ID = "sentence-transformers/all-MiniLM-L6-v2"
CAUSAL_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPARED_DECISION_COUNT = 200


def run_stage(stage: Callable[..., Any], run_name: str, *arguments: Any, **options: Any) -> Path:
    return run_stage_if_missing(stage, RUNS_DIRECTORY / run_name, *arguments, **options)


def run_dagger(run_name: str, student: Path, dataset: Path, **options: Any) -> Path:
    """Return the best checkpoint. The defaults are sized for a pretrained base on a CPU."""
    options = {"rounds": 2, "collect": "alone", "flights": 90, "validation_flights": 24} | options
    return run_stage(pipeline.dagger, run_name, student, data=dataset, **options) / "checkpoint"


def print_landings(label: str, run_name: str, student: Path, **options: Any) -> None:
    report = evaluate_policy(run_name, student, shield="off", **options)
    row = (label, f"{report['student']['samples']:,}", format_landing_count(report["total"]))
    print_table(("Student", "Samples", "Landed alone"), [row])


def run_demo(run_name: str, base: str | Path) -> Path:
    """Run `demo --base` with no other option, and print its cost and its landings."""
    directory = RUNS_DIRECTORY / run_name
    cost_path = RUNS_DIRECTORY / f"{run_name}-cost.json"
    if not directory.exists():
        write_json(cost_path, measure_command("demo", "--base", base, "--out", directory))
    seconds, peak_gigabytes, *_ = read_json(cost_path)
    report = read_json(directory / "report.json")
    student = report["student"]
    row = (student["base"], f"{student['samples']:,}", f"{seconds / 60:.0f} min", f"{peak_gigabytes:.1f} GB")
    print_table(("Base", "Samples", "Time", "Memory", "Landed alone"), [(*row, format_landing_count(report["total"]))])
    return directory


def print_agreement(label: str, directory: Path, answer_prompts: Callable[[list[str]], Floats]) -> None:
    """Compare another runtime's probabilities with those that a demo's evaluation recorded, on evenly spaced steps."""
    steps = pq.read_table(directory / "evaluation/decisions.parquet", columns=["prompt", "proposed", "probabilities"])
    steps = steps.take(np.linspace(0, len(steps) - 1, COMPARED_DECISION_COUNT).astype(int))
    probabilities = answer_prompts(steps["prompt"].to_pylist())
    same_count = (probabilities.argmax(axis=1) == get_column(steps, "proposed")).sum()
    difference = np.abs(probabilities - get_column(steps, "probabilities")).max()
    row = (label, f"{same_count}/{len(steps)}", f"{difference:.0e}")
    print_table(("Runtime", "Same choice", "Largest difference in a probability"), [row])


def print_stock_laya_agreement(directory: Path) -> None:
    agent = laya.load(str(directory / "checkpoint"), device="cpu")
    questions = open_checkpoint(directory / "checkpoint").metadata.questions

    def answer_prompts(prompts: list[str]) -> Floats:
        answers = [agent.predict(prompt, questions)["answers"]["command"] for prompt in prompts]
        return np.array([list(answer["probabilities"].values()) for answer in answers])

    print_agreement("laya.load", directory, answer_prompts)


def measure_encoder() -> None:
    print_stock_laya_agreement(run_demo("demo-encoder", ENCODER_ID))


def measure_causal() -> None:
    directory = run_demo("demo-causal", CAUSAL_MODEL_ID)
    student = Student(open_checkpoint(directory / "checkpoint"), "mlx")
    print_agreement("MLX", directory, lambda prompts: student.answer(prompts)[0])


def measure_laya() -> None:
    print_stock_laya_agreement(run_demo("demo-laya", build_laya_stand_in()))


def generate_sentence_dataset() -> Path:
    return run_stage(pipeline.generate, "s-data", template="sentences", flights=300)


def measure_tokens() -> None:
    """The same short run with phrase tokens and with digits, on the encoder's first two layers."""
    dataset = run_stage(pipeline.generate, "tokens-data", template="sentences")
    options = {"base": ENCODER_ID, "tune": "full", "layers": 2, "steps": 200, "batch": 32, "learning_rate": 7e-4}
    rows = []
    for tokens in ("phrases", "digits"):
        start_time = time.process_time()
        student = run_stage(pipeline.finetune, f"tokens-{tokens}", dataset, tokens=tokens, **options)
        seconds = time.process_time() - start_time
        point = read_training_log(student)["curve"][-1]
        rows.append(
            (tokens, f"{seconds:.0f}", f"{point['validation_loss']:.2f}", f"{point['validation_agreement']:.0%}")
        )
    print_table(("--tokens", "CPU seconds", "Validation loss", "Agreement with the teacher"), rows)


def train_digit_reader() -> Path:
    dataset = generate_sentence_dataset()
    options = {"base": ENCODER_ID, "tune": "full", "tokens": "digits", "layers": 2, "steps": 900, "learning_rate": 7e-4}
    cloned = run_stage(pipeline.finetune, "s-cloned", dataset, **options)
    return run_dagger("s-dagger", cloned, dataset, collect=None, steps=500, flights=60, learning_rate=5e-4)


def measure_sentences() -> None:
    options = {"steps": 600, "validation_flights": 45, "learning_rate": 4e-4, "seed": 1}
    student = run_dagger("s-more", train_digit_reader(), generate_sentence_dataset(), **options)
    print_landings("MiniLM's first two layers, on sentences", "s-more-alone", student, precision="auto")


def measure_orders() -> None:
    """It starts from the student that reads sentences. Frozen word embeddings keep unseen words near seen ones."""

    def generate_dataset(run_name: str, episode_count: int, **options: Any) -> Path:
        return run_stage(pipeline.generate, run_name, template="instructed", flights=episode_count, **options)

    options = {"tune": "top", "tokens": "digits", "learning_rate": 7e-4}
    dataset = generate_dataset("o-data", 1500, pilot="mpc", seed=1)
    student = run_stage(pipeline.finetune, "o-cloned", dataset, base=train_digit_reader(), steps=1400, **options)
    dataset = generate_dataset("o-exploring", 1500, explore=0.2, seed=2)
    student = run_stage(pipeline.finetune, "o-refined", dataset, base=student, steps=1200, **options)
    dataset = generate_dataset("o-small", 150)
    student = run_dagger("o-rounds", student, dataset, steps=500, learning_rate=5e-4)
    larger_rounds = {"flights": 120, "validation_flights": 36}
    student = run_dagger("o-more", student, dataset, steps=700, learning_rate=4e-4, seed=1, **larger_rounds)
    dataset = generate_dataset("o-varied", 400, explore=0.2, seed=3)
    student = run_dagger("o-reworded", student, dataset, steps=1400, learning_rate=6e-4, seed=2, **larger_rounds)
    print_instruction_results("o-reworded", student, 90)


def print_instruction_results(run_name: str, student: Path, episode_count: int) -> None:
    """Evaluate the student and its teacher on unseen wordings, for each objective."""
    rows = []
    for objective in ("quick", "thrifty"):
        scenario = RUNS_DIRECTORY / f"{objective}.toml"
        scenario.write_text(f'start = "middle"\norders = "unseen"\nmanner = "{objective}"')
        options = {"seeds": get_held_out_seeds(episode_count), "faults": "random", "precision": "auto", "shield": "off"}
        for label, policy in (("teacher", "mpc"), ("student", student)):
            total = evaluate_policy(f"{run_name}-{label}-{objective}", policy, scenario=scenario, **options)["total"]
            means = (f"{total['mean_seconds']:.1f} s", f"{total['mean_fuel_used'] or float('nan'):.1f}")
            rows.append((objective, label, format_landing_count(total), *means))
    print_table(("Unseen wordings", "Policy", "Landed on the target pad", "Mean time", "Mean fuel"), rows)


def measure_mlx() -> None:
    dataset = run_stage(pipeline.generate, "mlx-data")
    cloned = run_stage(pipeline.finetune, "mlx-cloned", dataset, backend="mlx")
    options = {"backend": "mlx", "collect": None, "rounds": 1, "flights": 60, "validation_flights": 15}
    student = run_dagger("mlx-dagger", cloned, dataset, **options)
    print_landings("nano, trained on MLX and run without it", "mlx-dagger-alone", student, backend="torch")


if __name__ == "__main__":
    run_selected_benchmarks(
        measure_encoder, measure_causal, measure_laya, measure_tokens, measure_sentences, measure_orders, measure_mlx
    )
