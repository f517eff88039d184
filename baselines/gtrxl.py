"""The gated causal transformer (Parisotto et al., 2020), with a two-hot symlog critic and the Impala CNN.

The window is divided among the blocks: each attends to a few earlier steps, and drops that many from the start of the
sequence. One window therefore gives one output, and a longer sequence gives, for each later step, exactly the output
of that step's own window. Acting uses single windows. Updates use sequences, which cost much less per step.

Attribute names and `Sequential` positions determine the weight keys: see `STORED_KEY_PARTS` in `networks.py`.
"""

import math
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from lunar_pilot.baselines.checkpoint import NetworkConfig
from lunar_pilot.worlds.gym.conditions import FRAME_SIZE

ATTENTION_HEAD_WIDTH = 32
OUTPUT_HEAD_WIDTH = 128
GATE_BIAS = 2.0  # makes an untrained block close to the identity
BIN_COUNT = 41
MAX_SYMLOG = 20.0  # the critic's bins span [-MAX_SYMLOG, MAX_SYMLOG]
CNN_CHANNELS = (1, 16, 32, 32)
FRAME_EMBEDDING_SCALE = 0.05  # the CNN's thousands of inputs change together, and would otherwise dominate the token


def _get_bin_centers(device: torch.device) -> Tensor:
    return torch.linspace(-MAX_SYMLOG, MAX_SYMLOG, BIN_COUNT, device=device)


def encode_two_hot(returns: Tensor) -> Tensor:
    """Return weights on the two bins around each return's symlog, whose mean is that symlog. Shape (..., BIN_COUNT)."""
    symlogs = (returns.sign() * returns.abs().log1p()).clamp(-MAX_SYMLOG, MAX_SYMLOG)
    distances = (symlogs[..., None] - _get_bin_centers(returns.device)).abs()
    return (1 - distances * (BIN_COUNT - 1) / (2 * MAX_SYMLOG)).relu()


def decode_values(critic_logits: Tensor) -> Tensor:
    """Convert logits of shape (..., BIN_COUNT) to the returns that they predict, shape (...)."""
    symlogs = critic_logits.softmax(dim=-1) @ _get_bin_centers(critic_logits.device)
    return symlogs.sign() * symlogs.abs().expm1()


class GruGate(nn.Module):
    """A GRU cell in place of a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_projection = nn.Linear(width, 3 * width, bias=False)
        self.state_projection = nn.Linear(width, 2 * width, bias=False)
        self.candidate_projection = nn.Linear(width, width, bias=False)
        self.bias = nn.Parameter(torch.full((width,), GATE_BIAS))

    def forward(self, state: Tensor, inputs: Tensor) -> Tensor:
        input_reset, input_update, input_candidate = self.input_projection(inputs.relu()).chunk(3, -1)
        state_reset, state_update = self.state_projection(state).chunk(2, -1)
        reset_gate = torch.sigmoid(input_reset + state_reset)
        candidate = torch.tanh(input_candidate + self.candidate_projection(reset_gate * state))
        return torch.lerp(state, candidate, torch.sigmoid(input_update + state_update - self.bias))


def _split_heads(vectors: Tensor) -> Tensor:
    return torch.unflatten(vectors, -1, (-1, ATTENTION_HEAD_WIDTH)).transpose(1, 2)


def _apply_rotary_embedding(vectors: Tensor, rotations: Tensor) -> Tensor:
    """Multiply each pair of channels, as a complex number, by its position's rotation."""
    return torch.view_as_real(torch.view_as_complex(vectors.unflatten(-1, (-1, 2))) * rotations).flatten(-2)


class GatedBlock(nn.Module):
    """Each step attends to itself and to at most `lookback` earlier steps of its episode."""

    def __init__(self, width: int, lookback: int) -> None:
        super().__init__()
        self.lookback = lookback
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output_projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.attention_gate = GruGate(width)
        self.mlp_gate = GruGate(width)

    def forward(self, hidden: Tensor, step_indices: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the block.

        Args:
            hidden: Shape (batch_size, length, width).
            step_indices: Each token's step in its episode, shape (batch_size, at least length), aligned at the end.
            rotations: Complex, shape (at least length, ATTENTION_HEAD_WIDTH / 2).
        Returns:
            The output, shape (batch_size, length - lookback, width), and the attention weights, shape
            (batch_size, head_count, length - lookback, length).
        """
        length = hidden.shape[1]
        normalized = self.attention_norm(hidden)
        query = _split_heads(self.query(normalized[:, self.lookback :]))
        key, value = map(_split_heads, self.key_value(normalized).chunk(2, -1))
        query = _apply_rotary_embedding(query, rotations[self.lookback : length])
        key = _apply_rotary_embedding(key, rotations[:length])

        positions = torch.arange(length, device=hidden.device)
        distances = positions[self.lookback :, None] - positions
        max_distances = step_indices[:, -len(distances) :, None].clamp(max=self.lookback)
        is_masked = (distances < 0) | (distances > max_distances)
        scores = query @ key.mT * ATTENTION_HEAD_WIDTH**-0.5
        attention = scores.masked_fill(is_masked[:, None], -math.inf).softmax(dim=-1)
        attended = self.output_projection((attention @ value).transpose(1, 2).flatten(2))
        hidden = self.attention_gate(hidden[:, self.lookback :], attended)
        return self.mlp_gate(hidden, self.mlp(self.mlp_norm(hidden))), attention


class ResidualBlock(nn.Sequential):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([nn.ReLU(), nn.Conv2d(channel_count, channel_count, 3, padding=1)])

    def forward(self, input: Tensor) -> Tensor:
        return cast(Tensor, input + super().forward(input))  # type: ignore[no-untyped-call]


def _build_impala_cnn(frame_size: int, width: int) -> nn.Sequential:
    network = nn.Sequential(nn.Unflatten(1, (1, frame_size, frame_size)))
    for in_channels, out_channels in pairwise(CNN_CHANNELS):
        network.extend([nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.MaxPool2d(3, 2, 1)])
        network.extend([ResidualBlock(out_channels), ResidualBlock(out_channels)])
        frame_size = (frame_size + 1) // 2
    output_norm = nn.LayerNorm(width)
    nn.init.constant_(output_norm.weight, FRAME_EMBEDDING_SCALE)
    network.extend([nn.ReLU(), nn.Flatten(), nn.Linear(CNN_CHANNELS[-1] * frame_size**2, width), output_norm])
    return network.to(memory_format=torch.channels_last)


def _build_output_head(width: int, output_count: int) -> nn.Sequential:
    output_layer = nn.Linear(OUTPUT_HEAD_WIDTH, output_count)
    nn.init.zeros_(output_layer.weight)
    nn.init.zeros_(output_layer.bias)
    first_layer = nn.Linear(width, OUTPUT_HEAD_WIDTH)
    second_layer = nn.Linear(OUTPUT_HEAD_WIDTH, OUTPUT_HEAD_WIDTH)
    return nn.Sequential(first_layer, nn.SiLU(), second_layer, nn.SiLU(), output_layer)


class Gtrxl(nn.Module):
    """Reads the tokens of `HistoryBuffer`."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        pixel_count = FRAME_SIZE**2 if config.pixels else 0
        observation_size = config.features - pixel_count
        history_size = config.actions + 1  # the previous action and reward
        self._token_sections = [observation_size, pixel_count, history_size, 1]
        self.observation_embedding = nn.Linear(observation_size, config.width)
        self.frame_encoder = _build_impala_cnn(FRAME_SIZE, config.width) if config.pixels else None
        self.history_embedding = nn.Linear(history_size, config.width, bias=False)
        nn.init.normal_(self.history_embedding.weight, std=0.02)
        lookbacks = [(config.window - 1 + block_index) // config.blocks for block_index in range(config.blocks)]
        self.blocks = nn.ModuleList(GatedBlock(config.width, lookback) for lookback in lookbacks)
        self.actor = _build_output_head(config.width, config.actions)
        self.critic = _build_output_head(config.width, BIN_COUNT)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Apply the network to `tokens`, shape (batch_size, length, token_size).

        Returns:
            The actor's and the critic's logits for the last length - window + 1 steps, and each block's attention.
        """
        observations, frames, history, step_indices = tokens.split(self._token_sections, dim=-1)
        hidden = self.observation_embedding(observations) + self.history_embedding(history)
        if self.frame_encoder:
            hidden = hidden + self.frame_encoder(frames.flatten(0, 1)).unflatten(0, tokens.shape[:2])
        frequencies = torch.logspace(0, -2, ATTENTION_HEAD_WIDTH // 2).to(tokens.device)  # mps has no logspace
        rotations = torch.exp(1j * torch.arange(tokens.shape[1], device=tokens.device)[:, None] * frequencies)
        attentions = []
        for block in self.blocks:
            hidden, attention = block(hidden, step_indices[..., 0], rotations)
            attentions.append(attention)
        return self.actor(hidden), self.critic(hidden), attentions

    def compute_outputs(self, windows: Tensor) -> dict[str, Tensor]:
        """`attention` is each step's weight through all blocks (attention rollout), shape (batch_size, window)."""
        actor_logits, critic_logits, attentions = self(windows)
        contributions = torch.ones_like(actor_logits[..., :1])
        for attention in reversed(attentions):
            skip_contributions = functional.pad(contributions, (attention.shape[-1] - attention.shape[-2], 0))
            contributions = (contributions @ attention.mean(dim=1) + skip_contributions) / 2
        return {
            "logits": actor_logits[:, 0],
            "value": decode_values(critic_logits[:, 0]),
            "attention": contributions[:, 0],
        }
