"""The configuration of a LunarLander-v3 episode. The seed determines its terrain, initial state and thrust noise."""

from typing import Literal

from pydantic import Field

from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.validation import Name, Record
from lunar_pilot.worlds.faults import FaultDistribution

STEP_SECONDS = 0.02
MAX_STEPS = 1000
DEFAULT_GRAVITY = 10.0  # m/s^2
CEILING = 12.0  # m above the pad, which is above the highest initial state
FRAME_SIZE = 84  # pixels per side of a rendered frame
ACTION_NAMES = ("coast", "left", "main", "right")


class GymSettings(Record, frozen=True):
    start: Name[Literal["off-pad", "centred"]] = "off-pad"
    gravity: float = Field(default=DEFAULT_GRAVITY, gt=0, lt=12)
    wind: float = Field(default=0.0, ge=0, le=20)  # Gymnasium's wind_power
    turbulence: float = Field(default=0.0, ge=0, le=2)  # Gymnasium's turbulence_power


class InitialState(Record, frozen=True):
    """An explicit initial state relative to the pad, in m, m/s and rad."""

    x: float
    y: float
    vx: float
    vy: float
    tilt: float


class GymEpisodeConfig(EpisodeConfig, GymSettings, frozen=True):
    start: Literal["off-pad", "centred"] | InitialState = "off-pad"  # type: ignore[assignment]


class GymEpisodeDistribution(FaultDistribution, GymSettings, frozen=True):
    def sample_config(self, seed: int, pad: None, label: str) -> GymEpisodeConfig:
        """Return the episode of `seed`: these settings, and one sample of the faults."""
        return GymEpisodeConfig(**self.model_dump(exclude={"faults"}), **dict(super().sample_config(seed, pad, label)))
