"""The torch networks that PPO trains: the actor, which is an `mlp` student, and the critic."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from lunar_pilot.core.actions import ActionCodec
from lunar_pilot.students import mlp
from lunar_pilot.students.backends.torch.muon import BatchedMuon
from lunar_pilot.students.checkpoint import Weights

type Layer = tuple[NDArray[np.float32], NDArray[np.float32]]  # the matrix and the bias

MUON_MOMENTUM = 0.9  # lower than in supervised training, because the data changes at each iteration
MAX_GRADIENT_NORM = 1.0
CLONING_STEP_COUNT = 1000
CLONING_BATCH_SIZE = 512
CLONING_LEARNING_RATE = 1e-2
CLONING_LABEL_SMOOTHING = 0.03  # for discrete actions, so that PPO still samples those that the student rules out


def sample_layers(sizes: Sequence[int], rng: np.random.Generator) -> list[Layer]:
    """Return random layers. `sizes` runs from the input's size to the output's."""
    return [
        (
            rng.normal(0, 1 / math.sqrt(3 * input_size), (output_size, input_size)).astype(np.float32),
            np.zeros(output_size, np.float32),
        )
        for input_size, output_size in pairwise(sizes)
    ]


def iter_minibatches(row_count: int, batch_size: int, epoch_count: int, rng: np.random.Generator) -> Iterator[Tensor]:
    """Yield row indices in random order, in batches of at least `batch_size` if there are that many rows."""
    for _ in range(epoch_count):
        yield from torch.from_numpy(rng.permutation(row_count)).tensor_split(max(1, row_count // batch_size))


class TrainableMlp:
    """A SiLU network with its optimizers: Muon for the hidden matrices, and Adam for the rest."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._matrices: list[Tensor] = [nn.Parameter(torch.tensor(matrix)) for matrix, _ in layers]
        self._biases: list[Tensor] = [nn.Parameter(torch.tensor(bias)) for _, bias in layers]
        muon = BatchedMuon(self._matrices[:-1], weight_decay=0.0)
        muon.param_groups[0]["momentum"] = MUON_MOMENTUM
        self._optimizers = (muon, torch.optim.Adam([self._matrices[-1], *self._biases], fused=True))

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        """Return shape (output_count, batch_size), in which a softmax over few outputs is several times faster."""
        hidden = inputs
        for matrix, bias in zip(self._matrices[:-1], self._biases, strict=False):
            hidden = functional.silu(functional.linear(hidden, matrix, bias))
        return torch.addmm(self._biases[-1][:, None], self._matrices[-1], hidden.T)

    def apply_update(self, loss: Tensor, learning_rate: float) -> None:
        parameters = self._matrices + self._biases
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient.contiguous()
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()

    def export_layers(self) -> list[Layer]:
        pairs = zip(self._matrices, self._biases, strict=True)
        return [(matrix.detach().numpy().copy(), bias.detach().numpy().copy()) for matrix, bias in pairs]


class TrainableActor(TrainableMlp):
    """The distribution that `SamplingActor` draws from, with gradients."""

    def __init__(self, weights: Weights, codec: ActionCodec) -> None:
        super().__init__(mlp.list_layers(weights))
        self._initial_weights = weights
        self._option_counts = list(codec.option_counts)
        self.is_continuous = codec.is_continuous

    def _compute_group_log_probs(self, inputs: Tensor, temperature: float = 1.0) -> list[Tensor]:
        groups = (self.compute_outputs(inputs) / temperature).split(self._option_counts)
        return [logits.log_softmax(dim=0) for logits in groups]

    def evaluate_samples(self, inputs: Tensor, samples: Tensor, noise_scale: float) -> tuple[Tensor, Tensor]:
        """Compute the samples' log probabilities, up to a constant.

        Args:
            inputs: Shape (batch_size, input_count).
            samples: As `SamplingActor.samples`, shape (batch_size, group_count).
            noise_scale: The one with which the samples were drawn.
        Returns:
            The log probabilities, shape (batch_size,), and the mean entropy, which is 0 for continuous actions.
        """
        groups = self._compute_group_log_probs(inputs, 1.0 if self.is_continuous else noise_scale)
        if self.is_continuous:
            means = torch.stack([torch.linspace(0, 1, len(group)) @ group.exp() for group in groups])
            return -0.5 * ((samples.T - means) / noise_scale).square().sum(dim=0), torch.zeros(())
        chosen = [group.gather(0, options[None]) for group, options in zip(groups, samples.T.long(), strict=True)]
        log_probs = torch.cat(groups)
        return torch.cat(chosen).sum(dim=0), -(log_probs.exp() * log_probs).sum(dim=0).mean()

    def clone_answers(
        self, inputs: NDArray[np.float32], group_probabilities: Sequence[NDArray[np.float64]], rng: np.random.Generator
    ) -> None:
        """Fit a student's answers, one array of shape (row_count, option_count) per group, by cross-entropy."""
        smoothing = 0.0 if self.is_continuous else CLONING_LABEL_SMOOTHING
        smoothed_groups = [(1 - smoothing) * group + smoothing / group.shape[1] for group in group_probabilities]
        targets = np.hstack(smoothed_groups, dtype=np.float32)
        for step_index in range(CLONING_STEP_COUNT):
            indices = rng.integers(len(inputs), size=CLONING_BATCH_SIZE)
            log_probs = torch.cat(self._compute_group_log_probs(torch.from_numpy(inputs[indices])))
            loss = -(torch.from_numpy(targets[indices]).T * log_probs).sum(dim=0).mean()
            self.apply_update(loss, CLONING_LEARNING_RATE * (1 - step_index / CLONING_STEP_COUNT))

    def export_weights(self) -> Weights:
        """Return the weights of an `mlp` checkpoint."""
        layers = self.export_layers()
        names = [*(f"layers.{layer_index}" for layer_index in range(len(layers) - 1)), "output"]
        weights = dict(self._initial_weights)
        for name, (matrix, bias) in zip(names, layers, strict=True):
            weights |= {f"{name}.weight": matrix, f"{name}.bias": bias}
        return weights
