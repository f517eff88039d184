"""The behavior on CUDA and on Apple silicon, as far as a CPU can check it."""

import os
import platform

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors.numpy import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.data.dataset import open_dataset
from lunar_pilot.data.files import write_json
from lunar_pilot.pipeline import trainer
from lunar_pilot.pipeline.option_groups import TrainingOptions
from lunar_pilot.students import bases
from lunar_pilot.students.backend import load_backend
from lunar_pilot.students.backends.torch.learner import TorchLearner
from lunar_pilot.students.backends.torch.networks import build_head, convert_to_tensors, load_network
from lunar_pilot.students.checkpoint import ModelSpec, open_checkpoint
from lunar_pilot.students.distributed import DistributedState
from lunar_pilot.students.encoding import PromptEncoder
from lunar_pilot.students.training import TrainingLoop

SHORT_RUN = {"steps": 2, "batch": 8, "width": 32, "precision": "fp32", "backend": "torch", "device": "cpu"}
ATEN = torch.ops.aten
DEVICE_TO_HOST_OPERATIONS = {ATEN._local_scalar_dense, ATEN.nonzero, ATEN.equal, ATEN.masked_select}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.add(operation.overloadpacket)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("base", ["nano", "laya", "bert", "llama"])
def test_a_forward_pass_can_be_recorded_in_a_cuda_graph(
    tiny_base_models, sentence_dataset, prompts, tmp_path, monkeypatch, base
):
    template = open_dataset(sentence_dataset).manifest.template
    resolved_base = bases.resolve_base(base if base == "nano" else str(tiny_base_models / base))
    model = bases.prepare_base_model(resolved_base, template, tmp_path, bases.Architecture(width=32))
    encoder = PromptEncoder(model, template, build_head)
    network = load_network(model)
    inputs = convert_to_tensors(encoder.build_batch(*encoder.tokenize_prompts(prompts), 8), "cpu")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with torch.no_grad(), OperationRecorder() as recorder:
        network(*inputs)
    assert ATEN.embedding in recorder.operations
    assert not recorder.operations & {*DEVICE_TO_HOST_OPERATIONS, ATEN.lift_fresh}


@pytest.mark.parametrize("base", ["nano", "mlp"])
def test_a_training_step_copies_nothing_to_the_host(dataset, tmp_path, monkeypatch, base):
    recorder = OperationRecorder()
    original_train_step = TorchLearner.train_step

    def train_step(*arguments):
        with monkeypatch.context() as patch, recorder:
            patch.setattr(torch.Tensor, "cpu", None)
            patch.setattr(torch.Tensor, "numpy", None)
            patch.setattr(torch.Tensor, "is_cpu", False)
            return original_train_step(*arguments)

    monkeypatch.setattr(TorchLearner, "train_step", train_step)
    pipeline.finetune(dataset, base=base, out=tmp_path / "out", **SHORT_RUN)
    assert ATEN._fused_adamw_ in recorder.operations
    assert not recorder.operations & DEVICE_TO_HOST_OPERATIONS


def test_a_machine_with_no_compiler_trains_the_same_weights(
    tiny_base_models, sentence_dataset, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    options = {**SHORT_RUN, "base": tiny_base_models / "bert", "layers": 1}
    expected = load_file(pipeline.finetune(sentence_dataset, out=tmp_path / "eager", **options) / "model.safetensors")
    with torch._inductor.config.patch("cpp.cxx", (str(tmp_path / "absent"),)):
        student = pipeline.finetune(sentence_dataset, compile=True, out=tmp_path / "compiled", **options)
    assert capsys.readouterr().err.count("No working C++ compiler") == 1
    for name, values in load_file(student / "model.safetensors").items():
        np.testing.assert_array_equal(values, expected[name], err_msg=name)


@pytest.fixture(scope="module")
def reference_weights(dataset, tmp_path_factory):
    student = pipeline.finetune(dataset, out=tmp_path_factory.mktemp("reference") / "out", **SHORT_RUN)
    return (student / "model.safetensors").read_bytes()


@pytest.fixture
def assert_weights_unchanged(dataset, reference_weights, tmp_path):
    """Return a function that trains and compares with `reference_weights`. accelerate's global state is reset."""

    def train_and_compare(**options):
        student = pipeline.finetune(dataset, out=tmp_path / "out", **SHORT_RUN, **options)
        assert (student / "model.safetensors").read_bytes() == reference_weights

    AcceleratorState._reset_state(reset_partial_state=True)
    yield train_and_compare
    AcceleratorState._reset_state(reset_partial_state=True)


def test_the_cpu_can_be_selected_after_a_gpu_was(assert_weights_unchanged, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    assert Accelerator().device.type == "meta"
    assert_weights_unchanged(track="tensorboard")


@pytest.mark.parametrize(
    ("setting", "value"),
    [("MIXED_PRECISION", "bf16"), ("GRADIENT_ACCUMULATION_STEPS", "3"), ("DYNAMO_BACKEND", "INDUCTOR")],
)
def test_the_saved_settings_of_a_launcher_are_ignored(assert_weights_unchanged, monkeypatch, setting, value):
    monkeypatch.setenv(f"ACCELERATE_{setting}", value)
    monkeypatch.setattr(torch, "compile", None)
    assert_weights_unchanged()


def test_prefetching_keeps_the_order_of_batches(assert_weights_unchanged, monkeypatch):
    monkeypatch.setattr(trainer, "TrainingLoop", lambda *arguments, prefetch: TrainingLoop(*arguments, prefetch=True))
    assert_weights_unchanged()


def test_gradients_are_clipped_on_a_device_with_no_foreach_kernels(assert_weights_unchanged, monkeypatch):
    """Apple's GPU is such a device."""
    for function_name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, function_name, lambda *_: False)
    assert_weights_unchanged()


@pytest.mark.parametrize("engine", ["FSDP", "DEEPSPEED"])
def test_a_launcher_that_would_shard_the_weights_is_rejected(
    dataset, tmp_path, monkeypatch, run_failing_command, engine
):
    monkeypatch.setenv(f"ACCELERATE_USE_{engine}", "true")
    message = run_failing_command("finetune", dataset, "--backend=torch", "--out", tmp_path / "out")
    assert engine in message
    assert "--multi_gpu" in message


@pytest.mark.parametrize(("gigabytes", "expected"), [(8, 64), (24, 128), (48, 256), (80, 512), (1000, 512)])
def test_the_default_batch_grows_with_the_memory_of_the_gpu(tmp_path, gigabytes, expected):
    write_json(tmp_path / "encoder/config.json", {"hidden_size": 768, "num_hidden_layers": 22})
    assert trainer.fit_batch_size(64, ModelSpec("laya", tmp_path), 40, gigabytes * 10**9) == expected


def test_a_run_keeps_its_batch_size_when_it_resumes_on_another_device(
    tiny_base_models, sentence_dataset, tmp_path, monkeypatch, interrupt_fourth_step
):
    options = {"base": tiny_base_models / "llama", "steps": 4, "backend": "torch", "device": "cpu", "save_every": 0}
    interrupt_fourth_step("torch")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(load_backend("torch"), "get_gpu_memory", lambda device: 80 * 10**9)
        pipeline.finetune(sentence_dataset, out=tmp_path / "out", **options)
    student = pipeline.finetune(sentence_dataset, out=tmp_path / "out", **options)
    assert open_checkpoint(student).metadata.provenance.samples == 4 * 512


@pytest.fixture
def simulate_apple_silicon(monkeypatch):
    load_backend("mlx")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.parametrize(
    ("base", "options", "expected"),
    [
        ("nano", {}, "mlx"),
        ("modernbert", {}, "mlx"),
        ("laya", {}, "mlx"),
        ("llama", {}, "mlx"),
        ("bert", {}, "torch"),
        ("nano", {"track": "tensorboard"}, "torch"),
        ("nano", {"precision": "bf16"}, "torch"),
    ],
)
def test_apple_silicon_uses_mlx_only_for_what_mlx_supports(
    tiny_base_models, simulate_apple_silicon, base, options, expected
):
    model = bases.resolve_base(base if base == "nano" else str(tiny_base_models / base)).source
    assert trainer.TrainingContext(TrainingOptions(**options), model).backend_name == expected
    assert os.environ["MLX_ENABLE_TF32"] == "0"


def test_several_processes_never_share_the_gpu_of_apple_silicon(simulate_apple_silicon, monkeypatch):
    select_device = load_backend("torch").select_device
    assert select_device("auto") == "mps"
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert select_device("auto") == "cpu"
    with pytest.raises(InputError, match="several processes on --device mps"):
        DistributedState(select_device("gpu"))
