"""What defines an episode, the part of it that policies may know, and its random number generators."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import Field, model_validator

from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.core.validation import Record

DEFAULT_PART = "engine"  # the stored name of a task's main actuator
TIME_TOLERANCE = 1e-9  # seconds, so that a fault at 10 s is present at 50 x 0.2 s

type InstructionValues = dict[str, int | float | str]  # by the name of a setpoint, or of another part of the goal


class Fault(Record, frozen=True):
    """From `at` seconds, `part` weakens to `strength` times its rating, linearly during `over` seconds."""

    part: str = DEFAULT_PART
    strength: float
    at: float
    over: float = 0.0


class Instruction(Record, frozen=True):
    """From `at` seconds the episode's goal has `values`. `text` says that in words, or is empty."""

    text: str
    values: InstructionValues
    at: float = 0.0


@dataclass(frozen=True)
class EpisodeContext:
    """What a controller is told before an episode. A task adds its public facts, such as a map."""

    policy_seed: int
    instruction_schedule: tuple[Instruction, ...] = field(default=(), kw_only=True)


class EpisodeConfig(Record, frozen=True):
    """Everything that defines one episode. Only the simulator and the records see it."""

    seed: int
    condition: str = ""  # the label of the report row that counts this episode
    faults: tuple[Fault, ...] = ()
    instructions: tuple[Instruction, ...] = Field(default=(), exclude_if=lambda instructions: not instructions)

    @model_validator(mode="before")
    @classmethod
    def _drop_foreign_keys(cls, values: Any) -> Any:
        """Format 1 stores null for keys that only another task has."""
        return {key: value for key, value in values.items() if value is not None or key in cls.model_fields}

    @property
    def target_index(self) -> int | None:
        """Which target the episode has, on a task with several."""
        return None

    def create_context(self) -> EpisodeContext:
        policy_seed = int(make_rng("pilot", self.seed, self.target_index or 0).integers(2**63))
        return EpisodeContext(policy_seed, instruction_schedule=self.instructions)

    def get_min_strength(self, part: str = DEFAULT_PART) -> float:
        """Return the lowest fraction of its rating that any fault leaves `part`."""
        return min((fault.strength for fault in self.faults if fault.part == part), default=1.0)

    def get_first_fault_time(self) -> float | None:
        """Return the time in seconds at which the first loss of strength begins, or None."""
        return min((fault.at for fault in self.faults if fault.strength < 1), default=None)

    def compute_strengths(self, part: str, seconds: Floats) -> Floats:
        """Compute the fraction of its rating that `part` has. A fault ramps from the strength at its onset.

        Args:
            part: The actuator's name.
            seconds: Increasing times, shape (step_count,).
        Returns:
            Shape (step_count,).
        """
        strengths = np.ones_like(seconds)
        onset_strength = np.float64(1)
        for fault in sorted((fault for fault in self.faults if fault.part == part), key=lambda fault: fault.at):
            elapsed = seconds - fault.at + TIME_TOLERANCE
            has_begun = elapsed >= 0
            if has_begun.any():
                onset_strength = strengths[has_begun][0]
            ramp = np.interp(elapsed, (0, fault.over), (onset_strength, fault.strength))
            strengths = np.where(has_begun, np.where(elapsed >= fault.over, fault.strength, ramp), strengths)
        return strengths


def make_rng(stream_label: str, *keys: int) -> np.random.Generator:
    """Create an independent generator, so that adding noise to an episode does not move its fault.

    Args:
        stream_label: Part of the seed. Changing a label changes stored and published results.
        *keys: The rest of the seed.
    """
    return np.random.default_rng([zlib.crc32(stream_label.encode()), *keys])


class EpisodeRngs:
    """One generator per episode, so that an episode never depends on the others in its batch."""

    def __init__(self, stream_label: str, contexts: Sequence[EpisodeContext]) -> None:
        self._rngs = [make_rng(stream_label, context.policy_seed) for context in contexts]

    def sample_uniform(self, env_indices: Ints, shape: tuple[int, ...] = ()) -> Floats:
        """Draw values in [0, 1) from each selected episode's generator.

        Args:
            env_indices: Indices into the episodes passed to `__init__`, shape (batch_size,).
            shape: The shape of each episode's sample.
        Returns:
            The samples, shape (batch_size, *shape).
        """
        return np.array([self._rngs[env_index].random(shape or None) for env_index in env_indices.tolist()])
