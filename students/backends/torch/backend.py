"""The `Backend` interface, on torch."""

from lunar_pilot.students.backend import Precision, Scorer
from lunar_pilot.students.backends.torch.devices import get_gpu_memory, measure_flop_rate, select_device
from lunar_pilot.students.backends.torch.learner import TorchLearner as create_learner
from lunar_pilot.students.backends.torch.networks import build_head, load_network
from lunar_pilot.students.backends.torch.scorers import CudaScorer, TorchScorer
from lunar_pilot.students.checkpoint import Checkpoint

__all__ = ["build_head", "create_learner", "get_gpu_memory", "load_scorer", "measure_flop_rate", "select_device"]


def load_scorer(checkpoint: Checkpoint, device: str, precision: Precision) -> Scorer:
    scorer_class = CudaScorer if device.startswith("cuda") else TorchScorer
    return scorer_class(load_network(checkpoint.model), device, precision)
