"""The recipe that trains a pretrained base on a CPU: the warm-up, Shampoo, sampling by regret, and large batches."""

import copy
import json
import shutil

import gymnasium
import mlx.core as mx
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

from lunar_pilot import pipeline
from lunar_pilot.data.dataset import open_dataset
from lunar_pilot.pipeline.option_groups import TrainingOptions
from lunar_pilot.pipeline.training_recipe import TRAINING_DEFAULTS, count_warmup_steps, resolve_recipe
from lunar_pilot.students import bases, shampoo
from lunar_pilot.students.backend import TrainerConfig, load_backend
from lunar_pilot.students.backends.mlx.shampoo import Shampoo as MlxShampoo
from lunar_pilot.students.backends.torch import scorers
from lunar_pilot.students.backends.torch.shampoo import Shampoo as TorchShampoo
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.compute_cost import read_network_size
from lunar_pilot.students.pilot import Student
from lunar_pilot.students.training import Schedule
from lunar_pilot.students.training_data import create_datasets

SHORT_RUN = {"batch": 4, "precision": "fp32", "device": "cpu", "backend": "torch"}


@pytest.fixture
def prepare_model(tiny_base_models, sentence_dataset, tmp_path):
    """Return a function from a tiny base's name to its model and a training set."""
    dataset = open_dataset(sentence_dataset)
    template = dataset.manifest.template

    def prepare_model_and_dataset(base_name, layer_count=None):
        base = bases.resolve_base(str(tiny_base_models / base_name))
        directory = tmp_path / f"{base_name}-{layer_count}"
        model = bases.prepare_base_model(base, template, directory, bases.Architecture(layer_count=layer_count))
        training_dataset, _ = create_datasets(model, template, load_backend("torch").build_head, 0.3, tmp_path)
        training_dataset.add_tables(dataset.iter_tables("train"))
        return model, template, training_dataset

    return prepare_model_and_dataset


def test_shampoo_is_the_whitened_polar_factor_on_both_backends(monkeypatch):
    rng = np.random.default_rng(0)
    gradients = (rng.normal(size=(11, 4, 12)) * np.geomspace(0.1, 10, 12)).astype(np.float32)
    monkeypatch.setattr(shampoo, "NEWTON_SCHULZ_COEFFICIENTS", (1.5, -0.5, 0.0))  # these converge exactly
    monkeypatch.setattr(shampoo, "NEWTON_SCHULZ_STEP_COUNT", 25)
    weight = torch.zeros(4, 12)
    torch_optimizer = TorchShampoo({"layers.0.lora_A.weight": weight}, "lora")
    mlx_optimizer = MlxShampoo([shampoo.find_rule("layers.0.lora_a", (12, 4), "lora")])
    mlx_optimizer.learning_rate = torch_optimizer.param_groups[0]["lr"] = 1.0
    for gradient in gradients:
        weight.zero_().grad = torch.tensor(gradient)
        torch_optimizer.step()
        mlx_result = mlx_optimizer.apply_gradients({"weights": [mx.array(gradient.T)]}, {"weights": [0.0]})

    ages = np.arange(11)[::-1]
    covariance = np.einsum("s,sri,srj->ij", 0.95**ages, gradients, gradients)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance + 0.03 * np.trace(covariance) / 12 * np.eye(12))
    inverse_root = eigenvectors * eigenvalues**-0.5 @ eigenvectors.T
    momentum = 0.9 * np.tensordot(0.1 * 0.9**ages, gradients, 1) + 0.1 * gradients[-1]
    left, _, right = np.linalg.svd(momentum @ inverse_root, full_matrices=False)
    expected = -left @ right @ inverse_root
    expected *= 0.2 / np.sqrt(np.mean(expected**2))
    np.testing.assert_allclose(weight, expected, atol=1e-4)
    np.testing.assert_allclose(np.array(mlx_result["weights"][0]).T, expected, atol=1e-4)


@pytest.mark.parametrize("backend_name", ["torch", "mlx"])
def test_the_warmup_runs_the_network_with_fewer_layers(prepare_model, backend_name):
    model, template, dataset = prepare_model("llama")
    shallow_model = copy.replace(model, directory=shutil.copytree(model.directory, model.directory.with_name("short")))
    (shallow_model.directory / "config.json").write_text(json.dumps(model.network_config | {"num_hidden_layers": 2}))
    batch = dataset.get_batch(np.arange(3))[0]
    config = TrainerConfig("lora", 0, "cpu", "shampoo", "fp32", warmup_layer_count=2)
    expected = load_backend("torch").create_learner(shallow_model, template, config).compute_logits(batch)
    learner = load_backend(backend_name).create_learner(model, template, config)
    full_depth_logits = learner.compute_logits(batch)
    learner.is_warming_up = True
    np.testing.assert_allclose(learner.compute_logits(batch), expected, atol=1e-5)
    learner.is_warming_up = False
    np.testing.assert_array_equal(learner.compute_logits(batch), full_depth_logits)
    assert np.abs(full_depth_logits - expected).max() > 1e-3


@pytest.mark.parametrize("backend_name", ["torch", "mlx"])
def test_the_warmup_with_a_rows_own_skipped_updates_gives_its_full_depth_logits(prepare_model, backend_name):
    model, template, dataset = prepare_model("modernbert")
    config = TrainerConfig("lora", 0, "cpu", "shampoo", "fp32", warmup_layer_count=2)
    learner = load_backend(backend_name).create_learner(model, template, config)
    batch = dataset.get_batch(np.array([5]))[0]
    expected = learner.compute_logits(batch)
    learner.is_warming_up = True
    assert np.abs(learner.compute_logits(batch) - expected).max() > 2e-5
    learner.measure_skipped_updates(batch)
    np.testing.assert_allclose(learner.compute_logits(batch), expected, atol=1e-6)


@pytest.mark.parametrize("backend_name", ["torch", "mlx"])
def test_the_warmup_leaves_the_later_layers_and_the_head_layers_unchanged(
    prepare_model, tiny_base_models, backend_name
):
    model, template, dataset = prepare_model("laya")
    config = TrainerConfig("lora", 0, "cpu", "shampoo", "fp32", warmup_layer_count=2)
    learner = load_backend(backend_name).create_learner(model, template, config)
    learner.is_warming_up = True
    learner.train_step([dataset.get_batch(np.arange(4))[:2]], 1e-2)
    weights = learner.export_weights()
    base_weights = load_file(tiny_base_models / "laya/model.safetensors")
    names = ["encoder.layers.1.mlp.Wo", "scorer.1", "encoder.layers.2.mlp.Wo", "head.layers.0.linear1"]
    changes = [not np.array_equal(weights[f"{name}.weight"], base_weights[f"{name}.weight"]) for name in names]
    assert changes == [True, True, False, False]


@pytest.mark.parametrize("backend_name", ["torch", "mlx"])
def test_a_run_interrupted_in_the_warmup_resumes_to_the_same_weights(
    tiny_base_models, sentence_dataset, tmp_path, interrupt_fourth_step, backend_name
):
    options = SHORT_RUN | {
        "base": tiny_base_models / "modernbert",
        "steps": 6,
        "save_every": 0,
        "backend": backend_name,
    }
    expected = pipeline.finetune(sentence_dataset, out=tmp_path / "whole", **options)
    interrupt_fourth_step(backend_name)
    with pytest.raises(KeyboardInterrupt):
        pipeline.finetune(sentence_dataset, out=tmp_path / "resumed", **options)
    resumed = pipeline.finetune(sentence_dataset, out=tmp_path / "resumed", **options)
    np.testing.assert_equal(load_file(resumed / "model.safetensors"), load_file(expected / "model.safetensors"))


def test_the_defaults_follow_the_device(prepare_model, tiny_base_models):
    model, _, _ = prepare_model("modernbert")

    def describe_recipe(*, is_cpu, model=model, **options):
        recipe = resolve_recipe(TrainingOptions(**options), model, None, is_cpu=is_cpu)
        return recipe.finetuning_mode, recipe.optimizer, recipe.warmup_layer_count

    assert describe_recipe(is_cpu=True) == ("lora", "shampoo", 2)
    assert describe_recipe(is_cpu=True, warmup_layers=0) == ("lora", "shampoo", 0)
    assert describe_recipe(is_cpu=True, model=prepare_model("modernbert", 2)[0]) == ("lora", "shampoo", 0)
    assert describe_recipe(is_cpu=False) == describe_recipe(is_cpu=True, tune="full") == ("full", "muon", 0)
    with pytest.raises(ValueError, match="needs --tune lora"):
        describe_recipe(is_cpu=False, optimizer="shampoo")
    assert [count_warmup_steps(step_count, model, 2) < step_count for step_count in (1, 2, 1000)] == [True] * 3
    weights = load_file(tiny_base_models / "modernbert/model.safetensors")
    expected_count = sum(values.size for name, values in weights.items() if name.startswith("model.layers."))
    assert read_network_size(model).count_parameters() == expected_count


def test_states_are_drawn_by_the_root_of_their_mean_regret(prepare_model, sentence_dataset):
    _, _, dataset = prepare_model("llama")
    rows = pq.read_table(next(sentence_dataset.glob("data/train-*"))).to_pydict()
    regrets = [
        np.mean([max(cost - costs[teacher], 0) for cost in costs])
        for costs, teacher in zip(rows["costs"], rows["teacher"], strict=True)
    ]
    weights = np.sqrt(np.clip(regrets, *np.percentile(regrets, [5, 95])))
    probabilities = dataset.compute_sampling_probabilities()
    np.testing.assert_allclose(probabilities, weights / weights.sum(), rtol=1e-4)
    batches = Schedule(1, 50_000, 1, 1.0, 0, 1.0).iterate_batches(len(dataset), 0, probabilities)
    assert weights[next(batches)].mean() == pytest.approx(weights @ probabilities, rel=0.01)


def test_large_batches_give_the_answers_of_single_rows_even_at_a_tie(
    tiny_base_models, sentence_dataset, prompts, tmp_path, monkeypatch
):
    monkeypatch.setattr(scorers, "LARGE_MODEL_PARAMETER_COUNT", 0)
    monkeypatch.setattr(scorers, "CACHED_PARAMETER_COUNT", 0)
    directory = pipeline.finetune(
        sentence_dataset, base=tiny_base_models / "llama", steps=2, out=tmp_path / "out", **SHORT_RUN
    )
    student = Student(open_checkpoint(directory), "torch", "cpu")
    compute_logits = student.runner.scorer.compute_logits
    batch_sizes = []

    def compute_tied_logits(batch):
        """Emulate rounding that depends on the batch size, and decides between two otherwise equal options."""
        batch_sizes.append(len(batch.input_ids))
        logits = compute_logits(batch)
        logits[:, :2] = [5.0, 5.0 + (1e-5 if len(logits) > 1 else -1e-5)]
        return logits

    expected = np.concatenate([student.answer([prompt])[0] for prompt in prompts])
    np.testing.assert_allclose(student.answer(prompts * 2)[0], np.tile(expected, (2, 1)), atol=1e-6)
    monkeypatch.setattr(student.runner.scorer, "compute_logits", compute_tied_logits)
    assert not student.answer(prompts * 2)[0].argmax(axis=1).any()
    assert batch_sizes[0] == len(set(prompts))


def test_demo_trains_a_pretrained_base_on_the_rounds_of_the_mlp(tiny_base_models, tmp_path, monkeypatch, capsys):
    for name, defaults in TRAINING_DEFAULTS.items():
        monkeypatch.setitem(TRAINING_DEFAULTS, name, copy.replace(defaults, step_count=3))
    monkeypatch.setattr("lunar_pilot.pipeline.stages.demo.MAX_ROUNDS", 2)
    plant = pipeline.Plant(
        lambda: gymnasium.make("Pendulum-v1", max_episode_steps=4),
        teacher=lambda observation: np.clip(-observation[2:], -2, 2),
        success=lambda observation, episode_return: True,
        name="damper",
    )
    out = pipeline.demo(task=plant, base=tiny_base_models / "llama", workers=1, device="cpu", out=tmp_path / "a,b")
    metadata = open_checkpoint(out / "checkpoint").metadata
    round_datasets = [open_dataset(path).fingerprint for path in out.glob("mlp/dagger/round-*/dataset")]
    assert (metadata.kind, len(round_datasets)) == ("causal", 2)
    assert set(round_datasets) < set(metadata.provenance.datasets)
    assert (out / "checkpoint/adapter/adapter_config.json").exists()
    rows = json.loads((out / "comparison/report.json").read_text())["rows"]
    assert {row["pilot"] for row in rows} == {"student", "mlp", "teacher"}
    messages = capsys.readouterr().err
    assert messages.index("llama will take") < messages.index("Training with")


def test_extra_data_of_another_task_is_refused(sentence_dataset, tmp_path, run_failing_command):
    (tmp_path / "log.csv").write_text("episode,position,action\n0,0.1,0\n0,0.2,1\n")
    other_dataset = pipeline.import_logs(tmp_path / "log.csv", out=tmp_path / "other")
    arguments = ["finetune", sentence_dataset, "--extra-data", other_dataset, "--out", tmp_path / "out"]
    assert "has another task" in run_failing_command(*arguments)
