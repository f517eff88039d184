import copy

import mlx.core as mx
import numpy as np
import pytest
import torch

from lunar_pilot.students.backend import ADAMW_BETAS, WEIGHT_DECAY, TrainerConfig
from lunar_pilot.students.backends.mlx.learner import create_parameter_groups
from lunar_pilot.students.backends.torch import muon
from lunar_pilot.students.backends.torch.muon import BatchedMuon
from lunar_pilot.students.backends.torch.optimizers import AdamW

SHAPES = [(64, 64), (192, 64), (64, 64), (64, 128), (160, 200)]


def create_reference_optimizer(weights, weight_decay, **options):
    return torch.optim.Muon(weights, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw", **options)


def test_batched_muon_matches_the_muon_of_torch():
    torch.manual_seed(0)
    actual_weights = [torch.zeros(shape, requires_grad=True) for shape in SHAPES]
    expected_weights = [torch.zeros(shape, requires_grad=True) for shape in SHAPES]
    optimizers = [BatchedMuon(actual_weights, 0.1), create_reference_optimizer(expected_weights, 0.1)]
    for _ in range(3):
        for actual, expected in zip(actual_weights, expected_weights, strict=True):
            actual.grad = expected.grad = torch.randn(actual.shape)
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected in zip(actual_weights, expected_weights, strict=True):
        assert ((actual - expected).norm() / expected.norm()).item() < 0.05  # torch's is in bfloat16


def test_adamw_matches_the_class_of_torch_and_resumes_from_its_state():
    torch.manual_seed(0)
    expected = torch.randn(5, 3, requires_grad=True)
    reference = torch.optim.AdamW([expected], betas=ADAMW_BETAS, weight_decay=WEIGHT_DECAY, fused=True)
    expected.grad = torch.randn(5, 3)
    reference.step()
    actual = expected.detach().clone()
    optimizer = AdamW([actual])
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    actual.grad = expected.grad = torch.randn(5, 3)
    optimizer.step()
    reference.step()
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("is_native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_large_products_use_bfloat16_only_where_it_is_native(monkeypatch, is_native, expected):
    dtypes = set()
    monkeypatch.setattr(muon, "has_native_bfloat16", lambda device: is_native)
    monkeypatch.setattr(torch.Tensor, "baddbmm", lambda tensor, *_, **__: dtypes.add(tensor.dtype) or tensor)
    weight = torch.zeros(130, 130, requires_grad=True)
    weight.grad = torch.eye(130)
    BatchedMuon([weight], 0.0).step()
    assert dtypes == {expected}


@pytest.mark.parametrize("shape", [(48, 16), (16, 48)])
def test_muon_on_mlx_has_the_step_size_and_weight_decay_of_torch(shape):
    torch.manual_seed(0)
    initial = 100 * torch.randn(shape)  # large, so that the decay is five times the gradient's update
    expected = initial.clone().requires_grad_()
    expected.grad = torch.randn(shape)
    create_reference_optimizer([expected], WEIGHT_DECAY, lr=0.1).step()

    weights = {"layers.0.weight": mx.array(initial.numpy())}
    (group,) = create_parameter_groups(weights, TrainerConfig("full", 0, "cpu", "muon"))
    group.apply_gradients({"layers.0.weight": mx.array(expected.grad.numpy())}, weights, 0.1)
    np.testing.assert_allclose(np.array(weights["layers.0.weight"]), expected.detach(), atol=3e-3)
