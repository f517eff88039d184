"""An RL network as a deterministic `Policy`."""

from collections.abc import Callable, Sequence
from typing import Any, Self, override

import numpy as np
import torch
from numpy.typing import NDArray

from lunar_pilot.baselines.checkpoint import NetworkConfig, RlCheckpoint
from lunar_pilot.baselines.history import HistoryBuffer
from lunar_pilot.baselines.networks import REWARD_SCALE, Network, load_network
from lunar_pilot.core.answers import softmax
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.records import NO_ACTION, Actions, Floats, ObservationBatch, PolicyOutput, Transition
from lunar_pilot.data.checkpoints import WEIGHTS_FILE
from lunar_pilot.worlds.episodes import Features

# From a simulator's observations and each one's episode context to the network's inputs.
type ObservationPreprocessor = Callable[[Floats, Sequence[Any]], Features]
PADDED_BATCH_SIZE = 32  # a fixed shape keeps rounding, and so near ties, independent of the number of episodes


class RlPolicy(Policy):
    """Selects the most probable or most valuable action, or the mean of a continuous one."""

    is_network = True

    def __init__(
        self,
        network: Network,
        config: NetworkConfig,
        preprocess: ObservationPreprocessor,
        checkpoint: RlCheckpoint | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.reads_rewards = config.blocks > 0
        self._network = network
        self._config = config
        self._preprocess = preprocess
        self._padded_batch_size = 1 if config.pixels else PADDED_BATCH_SIZE

    @classmethod
    def from_checkpoint(cls, checkpoint: RlCheckpoint, preprocess: ObservationPreprocessor) -> Self:
        """Load the weights of `checkpoint`. `preprocess` is the task's `rl.preprocess_observations`."""
        config = checkpoint.metadata.shape
        network = load_network(checkpoint.metadata.kind, config, checkpoint.directory / WEIGHTS_FILE)
        return cls(network, config, preprocess, checkpoint)

    @override
    def reset(self, contexts: Sequence[Any]) -> None:
        self._contexts = contexts
        self._history = HistoryBuffer(len(contexts), self._config) if self._config.blocks else None

    @override
    def update_contexts(self, contexts: Sequence[Any]) -> None:
        self._contexts = contexts

    def _build_inputs(self, batch: ObservationBatch) -> Features:
        contexts = [self._contexts[env_index] for env_index in batch.env_indices.tolist()]
        features = self._preprocess(batch.observation, contexts)
        if self._config.pixels:
            if batch.render_frames is None:
                raise InputError("this policy was trained with --pixels, so it needs the frames of the gym simulator")
            features = np.hstack([features, batch.render_frames(batch.env_indices)])
        if not self._history:
            return features
        self._history.set_observations(batch.env_indices, features)
        return self._history.tokens[batch.env_indices]

    @torch.inference_mode()
    def _run_network(self, inputs: Features) -> dict[str, NDArray[Any]]:
        row_count = len(inputs)
        padded_shape = (row_count + -row_count % self._padded_batch_size, *inputs.shape[1:])
        padded_inputs = torch.from_numpy(np.resize(inputs, padded_shape)).to(next(self._network.parameters()).device)
        chunks = [self._network.compute_outputs(chunk) for chunk in padded_inputs.split(self._padded_batch_size)]
        return {name: torch.cat([chunk[name] for chunk in chunks])[:row_count].cpu().numpy() for name in chunks[0]}

    def _decode_outputs(self, outputs: NDArray[Any]) -> tuple[Actions, list[NDArray[Any]]]:
        """Return the actions, which are invalid where an output is not finite, and each softmax group's outputs."""
        is_finite = np.isfinite(outputs).all(axis=1, keepdims=True)
        if self._config.action_bounds:
            return np.where(is_finite, self._config.rescale_actions(outputs), np.nan), []
        groups = np.split(outputs, np.cumsum(self._config.option_counts[:-1], dtype=int), axis=1)
        actions = np.where(is_finite, np.column_stack([group.argmax(axis=1) for group in groups]), NO_ACTION)
        return actions if self._config.option_counts else actions[:, 0], groups

    @override
    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        diagnostics = self._run_network(self._build_inputs(batch))
        if "value" in diagnostics:
            diagnostics["value"] /= REWARD_SCALE
        if "scores" in diagnostics:
            return PolicyOutput(self._decode_outputs(diagnostics["scores"])[0], diagnostics=diagnostics)
        actions, groups = self._decode_outputs(diagnostics.pop("logits"))
        probabilities = np.hstack([softmax(logits) for logits in groups]) if groups else None
        return PolicyOutput(actions, probabilities, diagnostics=diagnostics)

    @override
    def observe_transition(self, transition: Transition) -> None:
        if self._history and transition.reward is not None:
            self._history.append_tokens(transition.env_indices, transition.action, transition.reward)
