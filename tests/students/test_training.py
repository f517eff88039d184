import copy
import itertools
import json
import shutil
import socket
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lunar_pilot import pipeline
from lunar_pilot.core.actions import Actuator, ContinuousCodec, DiscreteCodec
from lunar_pilot.core.answers import softmax
from lunar_pilot.data.files import read_json
from lunar_pilot.students.backend import TrainerConfig, load_backend
from lunar_pilot.students.calibration import refit_temperature
from lunar_pilot.students.checkpoint import ModelSpec, open_checkpoint
from lunar_pilot.students.distributed import DistributedState
from lunar_pilot.students.training import Schedule

SHORT_RUN = {"steps": 6, "batch": 16, "width": 32, "layers": 1, "precision": "fp32", "device": "cpu"}
SHORT_RUN_FLAGS = [f"--{name}={value}" for name, value in SHORT_RUN.items()]
COMMAND_SCRIPT = """
import json, sys
from lunar_pilot.pipeline.cli import main
for arguments in json.loads(sys.argv[1]):
    main(arguments)
"""


def read_flat_weights(directory):
    # The scorer's last bias shifts every logit alike, so its gradient is rounding error, which Adam magnifies.
    weights = load_file(directory / "model.safetensors")
    return np.concatenate([weights[name].ravel() for name in sorted(weights) if name != "scorer.3.bias"])


def read_curve(directory):
    return json.loads((directory / "training.json").read_text())["curve"]


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def two_process_outputs(dataset, checkpoint, tmp_path_factory):
    """Run `finetune` and `dagger` under one launcher, so that the processes import torch once."""
    directory = tmp_path_factory.mktemp("launched")
    (directory / "commands.py").write_text(COMMAND_SCRIPT)
    dagger_flags = ["--rounds=1", "--flights=4", "--validation-flights=2", "--steps=2", "--device=cpu"]
    commands = [
        ["finetune", dataset, *SHORT_RUN_FLAGS, "--out", directory / "finetune"],
        ["dagger", checkpoint, "--data", dataset, *dagger_flags, "--out", directory / "dagger"],
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = [f"--master-port={find_free_port()}", directory / "commands.py", json.dumps(commands, default=str)]
    subprocess.run([*launcher, *arguments], check=True, timeout=300)
    return directory


def test_every_epoch_is_a_new_permutation_and_can_be_entered_at_any_step():
    schedule = Schedule(10, batch_size=3, micro_batch_count=1, peak_learning_rate=1, seed=0, save_interval_seconds=1)
    batches = list(itertools.islice(schedule.iterate_batches(10, 0), 10))
    first_epoch, second_epoch, _ = np.concatenate(batches).reshape(3, 10).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(10))
    assert first_epoch != second_epoch
    assert next(schedule.iterate_batches(10, 4)).tolist() == second_epoch[2:5]


def test_training_reduces_the_validation_loss(checkpoint):
    last_point = read_curve(checkpoint)[-1]
    assert last_point["validation_loss"] < 0.8 * np.log(9)
    assert last_point["validation_agreement"] > 0.4
    assert open_checkpoint(checkpoint).metadata.format_version == 1  # it uses no newer feature


@pytest.mark.parametrize("backend", ["torch", "mlx"])
@pytest.mark.parametrize("base", ["nano", "mlp"])
def test_a_run_interrupted_in_mid_epoch_resumes_to_the_same_weights(
    dataset, tmp_path, interrupt_fourth_step, base, backend
):
    options = {**SHORT_RUN, "base": base, "backend": backend, "save_every": 0}
    uninterrupted = pipeline.finetune(dataset, out=tmp_path / "uninterrupted", **options)
    step_counter = interrupt_fourth_step(backend)
    with pytest.raises(KeyboardInterrupt):
        pipeline.finetune(dataset, out=tmp_path / "resumed", **options)
    assert not (tmp_path / "resumed").exists()
    resumed = pipeline.finetune(dataset, out=tmp_path / "resumed", **options)
    assert next(step_counter) == 8  # three steps, the interrupted one, and the last three
    np.testing.assert_array_equal(read_flat_weights(resumed), read_flat_weights(uninterrupted))


def test_the_input_fingerprint_covers_every_file_of_a_checkpoint(checkpoint, tmp_path):
    opened = open_checkpoint(shutil.copytree(checkpoint, tmp_path / "copy"))
    fingerprints = {opened.compute_input_fingerprint()}
    file_names = ["training.safetensors", "rl_agent_config.json", "encoder/config.json", "tokenizer/tokenizer.json"]
    for file_name in file_names:
        with (opened.directory / file_name).open("ab") as file:
            file.write(b" ")
        fingerprints.add(opened.compute_input_fingerprint())
    assert len(fingerprints) == len(file_names) + 1


def test_two_processes_and_accumulation_give_the_weights_of_one_process(dataset, two_process_outputs, tmp_path):
    options = {**SHORT_RUN, "backend": "torch"}
    expected = read_flat_weights(pipeline.finetune(dataset, out=tmp_path / "single", **options))
    accumulated = pipeline.finetune(dataset, accumulate=4, out=tmp_path / "accumulated", **options)
    np.testing.assert_allclose(read_flat_weights(accumulated), expected, atol=1e-4)
    np.testing.assert_allclose(read_flat_weights(two_process_outputs / "finetune"), expected, atol=1e-4)


def test_dagger_under_a_launcher_divides_its_episodes(two_process_outputs):
    manifest = json.loads((two_process_outputs / "dagger/round-01/dataset/manifest.json").read_text())
    assert (manifest["flights"], len(manifest["splits"]["train"])) == (4, 2)
    assert (two_process_outputs / "dagger/checkpoint/pilot.json").exists()


def test_a_process_reads_the_base_from_its_own_node(tiny_base_models, sentence_dataset, tmp_path, monkeypatch):
    def run_on_another_node(self, function):
        result = function()
        if isinstance(result, ModelSpec):
            return copy.replace(result, weights_directory=tmp_path / "cache-of-rank-0")
        return result

    monkeypatch.setattr(DistributedState, "run_on_main_process", run_on_another_node)
    options = {"base": tiny_base_models / "bert", "tune": "top", "steps": 1, "batch": 4, "backend": "torch"}
    student = pipeline.finetune(sentence_dataset, out=tmp_path / "out", **options)
    name = "encoder.layer.0.output.dense.weight"
    expected = load_file(tiny_base_models / "bert/model.safetensors")[name]
    np.testing.assert_array_equal(load_file(student / "model.safetensors")[f"encoder.{name}"], expected)


def test_curves_reach_the_tracker(dataset, tmp_path):
    student = pipeline.finetune(dataset, track="tensorboard", out=tmp_path / "out", **SHORT_RUN)
    events = EventAccumulator(str(student / "logs/lunar-pilot")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([point["loss"] for point in read_curve(student)])


@pytest.mark.parametrize("backend", ["torch", "mlx"])
def test_a_nan_loss_names_the_option_to_change(dataset, tmp_path, run_failing_command, backend):
    arguments = ["finetune", dataset, *SHORT_RUN_FLAGS, "--backend", backend, "--out", tmp_path / "out"]
    assert "lower --learning-rate" in run_failing_command(*arguments, "--learning-rate", "1e30")
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_names_the_option_and_keeps_the_last_save(
    dataset, tmp_path, run_failing_command, monkeypatch
):
    step_counter = itertools.count(1)
    clip_gradients = torch.nn.utils.clip_grad_norm_

    def fail_at_third_step(*arguments):
        return torch.empty(2**60) if next(step_counter) == 3 else clip_gradients(*arguments)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", fail_at_third_step)
    arguments = ["finetune", dataset, *SHORT_RUN_FLAGS, "--backend=torch", "--save-every=0", "--out", tmp_path / "out"]
    assert "raise --accumulate" in run_failing_command(*arguments)
    pipeline.finetune(dataset, backend="torch", accumulate=2, out=tmp_path / "out", **SHORT_RUN)
    assert next(step_counter) == 8


def test_a_missing_backend_or_base_names_the_remedy(dataset, tmp_path, run_failing_command, monkeypatch):
    arguments = ["finetune", dataset, "--out", tmp_path / "out"]
    monkeypatch.setitem(sys.modules, "lunar_pilot.students.backends.mlx.backend", None)
    assert "[mlx]" in run_failing_command(*arguments, "--backend", "mlx")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "download" in run_failing_command(*arguments, "--base", "nobody/nothing")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["torch", "mlx"])
def test_a_learner_is_freed_without_the_cycle_collector(checkpoint, backend):
    """DAgger creates one in every round, and the collector does not know how much memory they hold."""
    opened = open_checkpoint(checkpoint)
    config = TrainerConfig("full", 0, "cpu", "muon")
    learner = load_backend(backend).create_learner(opened.model, opened.metadata.template, config)
    reference = weakref.ref(learner)
    del learner
    assert reference() is None


def test_shampoo_trains_nano_faster_than_muon(dataset, checkpoint, tmp_path):
    options = {"steps": 60, "batch": 64, "backend": "torch"}  # those of `checkpoint`, which used Muon
    student = pipeline.finetune(dataset, optimizer="shampoo", out=tmp_path / "out", **options)
    shampoo_loss, muon_loss = (read_json(path / "training.json")["curve"][-1]["loss"] for path in (student, checkpoint))
    assert shampoo_loss < muon_loss


def test_the_temperature_is_recovered_from_many_steps_and_kept_for_a_few():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (4000, 4))
    teacher_actions = (logits / 2 + rng.gumbel(size=logits.shape)).argmax(axis=1)  # samples at temperature 2
    probabilities = softmax(logits / 0.8)
    codec = DiscreteCodec(("a", "b", "c", "d"))
    assert refit_temperature(probabilities, teacher_actions, codec, 0.8) == pytest.approx(2, rel=0.05)
    assert refit_temperature(probabilities[:199], teacher_actions[:199], codec, 0.8) == 0.8
    continuous_codec = ContinuousCodec((Actuator(name="force", low=0, high=3, level_count=4),))
    assert refit_temperature(probabilities, teacher_actions[:, None].astype(float), continuous_codec, 1.0) == 1.0


def test_a_short_log_is_not_calibrated(tmp_path, capsys):
    rows = [f"{episode},{step / 10},{step % 2}" for episode in range(4) for step in range(5)]
    (tmp_path / "log.csv").write_text("\n".join(["episode,position,action", *rows]))
    dataset = pipeline.import_logs(tmp_path / "log.csv", out=tmp_path / "data")
    student = pipeline.finetune(dataset, out=tmp_path / "out", **SHORT_RUN)
    assert open_checkpoint(student).model.temperature == 1.0
    assert "there are 5 validation rows" in capsys.readouterr().err


def test_nano_and_mlp_train_without_the_slowest_imports(dataset, tmp_path):
    commands = [
        ["finetune", dataset, *SHORT_RUN_FLAGS, "--backend=torch", "--base", base, "--out", tmp_path / base]
        for base in ("nano", "mlp")
    ]
    check = 'assert not sys.modules.keys() & {"transformers", "accelerate", "torch._dynamo", "sympy"}'
    subprocess.run([sys.executable, "-c", COMMAND_SCRIPT + check, json.dumps(commands, default=str)], check=True)
