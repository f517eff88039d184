"""Tests that need a CUDA GPU. The expected values come from the CPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from lunar_pilot import pipeline
from lunar_pilot.students.backends.torch.learner import TorchLearner
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.pilot import Student

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHORT_RUN = {"steps": 6, "batch": 16, "backend": "torch", "device": "cuda"}


@pytest.mark.parametrize(
    ("base", "tune"), [("nano", "full"), ("laya", "top"), ("modernbert", "lora"), ("bert", "full"), ("llama", "lora")]
)
def test_a_student_trained_on_the_gpu_answers_there_as_on_the_cpu(
    tiny_base_models, sentence_dataset, prompts, tmp_path, base, tune
):
    options = {"base": base if base == "nano" else tiny_base_models / base, "tune": tune, "compile": base == "llama"}
    checkpoint = open_checkpoint(pipeline.finetune(sentence_dataset, out=tmp_path / "out", **options, **SHORT_RUN))
    (expected,) = Student(checkpoint, "torch", "cpu").answer(prompts)
    for precision, tolerance in (("fp32", 1e-4), ("bf16", 0.05)):
        student = Student(checkpoint, "torch", "cuda", precision)
        (batched,) = student.answer(prompts)
        np.testing.assert_allclose(batched, expected, atol=tolerance)
        with ThreadPoolExecutor(4) as executor:
            separate = [answers[0][0] for answers in executor.map(student.answer, [[prompt] for prompt in prompts])]
        np.testing.assert_array_equal(separate, batched)
        assert all(student.runner.scorer._graphs.values())


@pytest.mark.parametrize("base", ["nano", "mlp"])
def test_a_training_step_never_waits_for_the_gpu(dataset, tmp_path, monkeypatch, base):
    original_train_step = TorchLearner.train_step

    def train_step(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return original_train_step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    options = {**SHORT_RUN, "base": base, "precision": "fp32"}
    on_cpu = pipeline.finetune(dataset, out=tmp_path / "cpu", **options | {"device": "cpu"})
    monkeypatch.setattr(TorchLearner, "train_step", train_step)
    on_gpu = pipeline.finetune(dataset, out=tmp_path / "gpu", **options)
    actual, expected = (
        [point["loss"] for point in json.loads((directory / "training.json").read_text())["curve"]]
        for directory in (on_gpu, on_cpu)
    )
    assert actual == pytest.approx(expected, rel=0.02)  # on a GPU, Muon computes in bfloat16


def test_an_interrupted_run_resumes_on_the_gpu(dataset, tmp_path, interrupt_fourth_step):
    options = {**SHORT_RUN, "precision": "fp32", "save_every": 0}
    uninterrupted = pipeline.finetune(dataset, out=tmp_path / "uninterrupted", **options)
    step_counter = interrupt_fourth_step("torch")
    with pytest.raises(KeyboardInterrupt):
        pipeline.finetune(dataset, out=tmp_path / "resumed", **options)
    actual = load_file(pipeline.finetune(dataset, out=tmp_path / "resumed", **options) / "model.safetensors")
    assert next(step_counter) == 8
    for name, expected in load_file(uninterrupted / "model.safetensors").items():
        np.testing.assert_array_equal(actual[name], expected, err_msg=name)


def test_a_batch_that_exceeds_the_gpu_names_the_option_to_change(dataset, tmp_path, run_failing_command):
    torch.cuda.set_per_process_memory_fraction(0.5e9 / torch.cuda.get_device_properties().total_memory)
    try:
        message = run_failing_command("finetune", dataset, "--batch=65536", "--out", tmp_path / "out")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "raise --accumulate" in message


def test_a_policy_trained_on_the_gpu_runs_on_the_cpu(tmp_path):
    policy = pipeline.train_rl("gtrxl", pixels=True, steps=1, validation_flights=1, device="cuda", out=tmp_path / "rl")
    report = pipeline.shield_eval(policy, shield="off", seeds="2000", faults="1", out=tmp_path / "evaluation")
    assert report["total"]["flights"] == len(json.loads((policy / "training.json").read_text())["curve"]) == 1
