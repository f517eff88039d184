"""Each algorithm's network, and its stored weights.

`compute_outputs` returns `logits` or `scores`, shape (batch_size, config.actions), and diagnostics such as `value`.
For continuous actions, `logits` holds the action means on the scale [-1, 1].
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn

from lunar_pilot.baselines.checkpoint import Algorithm, NetworkConfig
from lunar_pilot.baselines.gtrxl import Gtrxl
from lunar_pilot.core.errors import InputError

REWARD_SCALE = 0.02  # multiplies rewards in training, which keeps a lander's values near 1
MAX_NORMALIZED_OBSERVATION = 10.0  # standard deviations

# The attributes whose name in a checkpoint's weight keys differs from their name in the code.
STORED_KEY_PARTS = {
    "observation_embedding": "see",
    "frame_encoder": "look",
    "history_embedding": "recall",
    "attention_norm": "before_attention",
    "mlp_norm": "before_mlp",
    "output_projection": "mix",
    "input_projection": "new",
    "state_projection": "old",
    "candidate_projection": "reset",
    "coefficients": "numbers",
    "q_function": "values",
}


def _build_mlp(config: NetworkConfig, output_count: int, activation: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(config.features, config.width),
        activation(),
        nn.Linear(config.width, config.width),
        activation(),
        nn.Linear(config.width, output_count),
    )


class ActorCritic(nn.Module):
    def __init__(self, actor: nn.Module, critic: nn.Module) -> None:
        super().__init__()
        self.actor = actor
        self.critic = critic

    def compute_outputs(self, features: Tensor) -> dict[str, Tensor]:
        return {"logits": self.actor(features), "value": self.critic(features)[:, 0]}


class QNetwork(nn.Module):
    def __init__(self, q_function: nn.Module) -> None:
        super().__init__()
        self.q_function = q_function

    def compute_outputs(self, features: Tensor) -> dict[str, Tensor]:
        action_values = self.q_function(features)
        return {"scores": action_values / REWARD_SCALE, "value": action_values.amax(dim=1)}


class NormalizedNetwork(nn.Module):
    """Applies the statistics that Stable-Baselines3's `VecNormalize` collected in training."""

    observation_mean: Tensor
    observation_std: Tensor
    return_std: Tensor

    def __init__(
        self,
        network: ActorCritic | QNetwork,
        observation_mean: NDArray[Any],
        observation_std: NDArray[Any],
        return_std: float,
    ) -> None:
        super().__init__()
        self.network = network
        device = next(network.parameters()).device
        self.register_buffer("observation_mean", torch.tensor(observation_mean, dtype=torch.float32, device=device))
        self.register_buffer("observation_std", torch.tensor(observation_std, dtype=torch.float32, device=device))
        self.register_buffer("return_std", torch.tensor(return_std, dtype=torch.float32, device=device))

    def compute_outputs(self, features: Tensor) -> dict[str, Tensor]:
        normalized = (features - self.observation_mean) / self.observation_std
        outputs = self.network.compute_outputs(
            normalized.clamp(-MAX_NORMALIZED_OBSERVATION, MAX_NORMALIZED_OBSERVATION)
        )
        return {name: values if name == "logits" else values * self.return_std for name, values in outputs.items()}


class LinearNetwork(nn.Module):
    """A linear policy for LunarLander-v3, constrained so that a mirrored state gives the mirrored action."""

    COEFFICIENT_COUNT = 14

    def __init__(self, coefficients: NDArray[Any]) -> None:
        super().__init__()
        self.coefficients = nn.Parameter(torch.tensor(coefficients).float())

    @staticmethod
    def build_matrix(coefficients: NDArray[Any]) -> NDArray[Any]:
        """Expand `coefficients`, shape (14,), to the matrix from observations to action scores, shape (8, 4)."""
        x, y, vx, vy, tilt, spin, first_leg, second_leg = np.eye(8)
        symmetric_features = np.array([y, vy, first_leg + second_leg])
        antisymmetric_features = np.array([x, vx, tilt, spin, first_leg - second_leg])
        coast, main, side = coefficients[:9].reshape(3, 3) @ symmetric_features
        turn = coefficients[9:] @ antisymmetric_features
        return np.column_stack([coast, side + turn, main, side - turn])

    def compute_outputs(self, features: Tensor) -> dict[str, Tensor]:
        return {"scores": features.double() @ torch.from_numpy(self.build_matrix(self.coefficients.detach().numpy()))}


type Network = Gtrxl | ActorCritic | QNetwork | NormalizedNetwork | LinearNetwork


def build_network(algorithm: Algorithm, config: NetworkConfig) -> Network:
    """Return an untrained network."""
    if algorithm == "gtrxl":
        return Gtrxl(config)
    if algorithm == "linear":
        return LinearNetwork(np.zeros(LinearNetwork.COEFFICIENT_COUNT))
    network = (
        ActorCritic(_build_mlp(config, config.actions, nn.Tanh), _build_mlp(config, 1, nn.Tanh))
        if algorithm == "ppo"
        else QNetwork(_build_mlp(config, config.actions, nn.ReLU))
    )
    if config.normalized:
        return NormalizedNetwork(network, np.zeros(config.features), np.ones(config.features), 1.0)
    return network


def _rename_keys(weights: Mapping[str, Tensor], new_parts: Mapping[str, str]) -> dict[str, Tensor]:
    return {".".join(new_parts.get(part, part) for part in key.split(".")): tensor for key, tensor in weights.items()}


def export_weights(network: Network) -> dict[str, Tensor]:
    """Return the network's weights on the CPU, under their stored keys."""
    weights = {key: tensor.cpu().contiguous() for key, tensor in network.state_dict().items()}
    return _rename_keys(weights, STORED_KEY_PARTS)


def load_network(algorithm: Algorithm, config: NetworkConfig, weights_path: Path) -> Network:
    """Return the network with the weights in the safetensors file `weights_path`."""
    attribute_names = {stored_name: name for name, stored_name in STORED_KEY_PARTS.items()}
    try:
        network = build_network(algorithm, config)
        network.load_state_dict(_rename_keys(load_file(weights_path), attribute_names))
    except RuntimeError:
        raise InputError(f"{weights_path} doesn't fit the {algorithm} network that its pilot.json describes") from None
    return network
