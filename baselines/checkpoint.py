"""An RL policy's checkpoint. The records' field names are the keys of `pilot.json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
from pydantic import Field, model_validator

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, MultiDiscreteCodec
from lunar_pilot.core.records import Floats
from lunar_pilot.core.validation import Record
from lunar_pilot.data.checkpoints import (
    METADATA_FILE,
    WEIGHTS_FILE,
    CheckpointMetadata,
    check_weights,
    compute_checkpoint_fingerprint,
)
from lunar_pilot.data.files import read_versioned_record

Algorithm = Literal["gtrxl", "ppo", "dqn", "linear"]
ALGORITHMS = get_args(Algorithm)
_FORMAT_2_KEYS: dict[str, Any] = {"interface": True, "shape": {"normalized", "option_counts", "action_bounds"}}


class NetworkConfig(Record, frozen=True):
    features: int = Field(ge=1, le=100_000)  # the number of inputs
    actions: int = Field(ge=1, le=10_000)  # the number of outputs: discrete actions, options of all parts, or actuators
    width: int = Field(default=0, ge=0, le=4096)
    blocks: int = Field(default=0, ge=0, le=32)
    window: int = Field(default=1, ge=1, le=1024)  # the steps that can affect an action, including the current one
    pixels: bool = False
    normalized: bool = False  # whether the weights include the statistics of observations and returns
    option_counts: tuple[int, ...] = ()  # for MultiDiscrete actions, the size of each part
    action_bounds: tuple[tuple[float, float], ...] = ()  # for continuous actions, each actuator's (low, high)

    @model_validator(mode="after")
    def _validate_output_count(self) -> Self:
        output_count = sum(self.option_counts) + len(self.action_bounds)
        if output_count not in (0, self.actions):
            raise ValueError(f"actions={self.actions}, but option_counts and action_bounds describe {output_count}")
        return self

    @classmethod
    def from_codec(cls, codec: ActionCodec, **fields: Any) -> Self:
        """Build the configuration whose outputs match `codec`. `fields` are the remaining fields."""
        if isinstance(codec, ContinuousCodec):
            bounds = tuple((actuator.low, actuator.high) for actuator in codec.actuators)
            return cls(actions=len(bounds), action_bounds=bounds, **fields)
        if isinstance(codec, MultiDiscreteCodec):
            return cls(actions=sum(codec.option_counts), option_counts=codec.option_counts, **fields)
        return cls(actions=len(codec.names), **fields)

    def rescale_actions(self, network_actions: Floats) -> Floats:
        """Map continuous actions from [-1, 1] to `action_bounds`, and clip them. Shape (batch_size, actions)."""
        low, high = np.transpose(self.action_bounds)
        actions: Floats = np.clip(low + (high - low) * (network_actions.astype(np.float64) + 1) / 2, low, high)
        return actions


class PolicyInterface(Record, frozen=True):
    """The meaning of a policy's inputs and outputs on a user's plant, whose definition can change after training."""

    fields: tuple[tuple[str, str], ...]  # each input's name and unit, in order
    actions: tuple[str, ...]  # from `describe_actions`


class RlProvenance(Record, frozen=True):
    """Every policy is trained from scratch."""

    commands: tuple[str, ...]
    steps: int  # environment steps in the whole run
    seconds: float
    kept: int  # the step at which these weights had the best validation score


class RlMetadata(CheckpointMetadata, frozen=True):
    format_version: int = 2
    kind: Algorithm
    shape: NetworkConfig
    provenance: RlProvenance
    interface: PolicyInterface | None = None  # for a user's plant

    def to_json_dict(self) -> dict[str, Any]:
        """Return the content of `pilot.json`. A built-in task's policy needs only format 1."""
        if self.interface:
            return self.model_dump(mode="json")
        return self.model_dump(mode="json", exclude=_FORMAT_2_KEYS) | {"format_version": 1}


@dataclass(frozen=True)
class RlCheckpoint:
    directory: Path
    metadata: RlMetadata

    @property
    def fingerprint(self) -> str:
        return compute_checkpoint_fingerprint(self.directory)

    @property
    def extra_inputs(self) -> str | None:
        """What the policy receives besides the observation."""
        if self.metadata.kind != "gtrxl":
            return None
        return "rewards and rendered frames" if self.metadata.shape.pixels else "rewards"


def open_rl_checkpoint(directory: Path) -> RlCheckpoint:
    """Read and validate the checkpoint in `directory`, without loading its weights."""
    metadata = read_versioned_record(directory / METADATA_FILE, RlMetadata)
    check_weights(directory / WEIGHTS_FILE)
    return RlCheckpoint(directory, metadata)
