"""Faults as users specify them: fixed values or ranges, which each episode samples from its seed."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from lunar_pilot.core.episode import EpisodeConfig, Fault, make_rng
from lunar_pilot.core.validation import Name, Record

DEFAULT_PART = "engine"
MAX_FAULT_COUNT = 100


def _expand_scalar(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _validate_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    low, high = bounds
    if low > high:
        raise ValueError(f"the range {low:g} to {high:g} runs backwards")
    return bounds


def _validate_strengths(bounds: tuple[float, float]) -> tuple[float, float]:
    low, high = bounds
    if low < 0 or high > 1:
        raise ValueError(f"a fault leaves between 0 and 1 of the rated strength, not {low if low < 0 else high:g}")
    return bounds


def _validate_times(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] < 0:
        raise ValueError(f"a time can't be negative, and this is {bounds[0]:g}")
    return bounds


Bounds = Annotated[tuple[float, float], BeforeValidator(_expand_scalar), AfterValidator(_validate_bounds)]
TimeBounds = Annotated[Bounds, AfterValidator(_validate_times)]


class NamedFaultRange(Record, frozen=True):
    """A `Fault` whose numbers may each be a [low, high] range, which is sampled uniformly."""

    part: Name[str] = DEFAULT_PART
    strength: Annotated[Bounds, AfterValidator(_validate_strengths)]
    at: TimeBounds
    over: TimeBounds = (0.0, 0.0)
    chance: float = Field(default=1.0, ge=0, le=1)


class FaultRange(NamedFaultRange, frozen=True):
    """A fault range for the built-in parts."""

    part: Name[Literal["engine", "turn"]] = "engine"


def sample_faults(fault_ranges: Sequence[NamedFaultRange], rng: np.random.Generator) -> tuple[Fault, ...]:
    """Sample one episode's faults. Each range uses four draws, whether or not its fault occurs."""
    faults = []
    for fault_range in fault_ranges:
        strength = rng.uniform(*fault_range.strength)
        start_time = rng.uniform(*fault_range.at)
        duration = rng.uniform(*fault_range.over)
        if rng.random() < fault_range.chance:
            faults.append(Fault(part=fault_range.part, strength=strength, at=start_time, over=duration))
    return tuple(faults)


class FaultDistribution(Record, frozen=True):
    """For an environment that has one target, and that derives the rest of an episode from the seed."""

    faults: tuple[FaultRange, ...] = Field(default=(), max_length=MAX_FAULT_COUNT)

    @property
    def pads(self) -> tuple[None]:
        return (None,)

    def sample_config(self, seed: int, target: None, label: str) -> EpisodeConfig:
        # The faults have their own RNG, so that they do not change the environment's terrain or noise.
        return EpisodeConfig(seed=seed, condition=label, faults=sample_faults(self.faults, make_rng("faults", seed)))
