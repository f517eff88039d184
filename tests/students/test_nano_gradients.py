"""`nano`'s shortened training computation, against upstream Laya's whole one."""

import copy
from pathlib import Path

import pytest
import torch

from lunar_pilot import runtime
from lunar_pilot.students.backends.torch.networks import load_network
from lunar_pilot.students.checkpoint import open_checkpoint


@pytest.mark.parametrize("shared_count", [0, 5, 12])
def test_logits_and_gradients_equal_upstream_for_any_shared_prefix(shared_count):
    model = open_checkpoint(Path(runtime.__file__).parent / "bundled/gym/nano").model
    generator = torch.Generator().manual_seed(shared_count)
    input_ids = torch.randint(5, 500, (4, 12), generator=generator)
    input_ids[:, :shared_count] = input_ids[0, :shared_count].clone()
    attention_mask = torch.arange(12) < torch.tensor([[12], [12], [10], [9]])
    option_indices = torch.tensor([[1, 3, 7], [1, 3, 7], [2, 4, 8], [2, 4, 0]])
    inputs = input_ids, attention_mask, option_indices, option_indices > 0

    results = []
    for network in (load_network(model), load_network(copy.replace(model, is_nano=False))):
        logits = network(*inputs)
        parameters = [weight for _, weight in sorted(network.backbone.named_parameters())]
        results.append([logits, *torch.autograd.grad(logits.log_softmax(dim=-1)[:, 0].sum(), parameters)])
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item() ** 0.5)
