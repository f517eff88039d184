"""What defines an episode of a user's plant, and how that is sampled from a seed."""

from dataclasses import dataclass

from pydantic import Field

from lunar_pilot.core.episode import EpisodeConfig, EpisodeContext, Fault, make_rng
from lunar_pilot.core.validation import Name, Record
from lunar_pilot.worlds.faults import DEFAULT_PART, MAX_FAULT_COUNT, Bounds, NamedFaultRange, TimeBounds, sample_faults

MAX_DELAY_STEPS = 10
MAX_SETPOINT_CHANGE_COUNT = 1000


@dataclass(frozen=True)
class PlantContext(EpisodeContext):
    noise: float = 0.0  # multiplies the declared sensor noise
    delay: int = 0  # steps from selecting an action to its effect


class SetpointChange(Record, frozen=True):
    """From `at` seconds, the setpoint `name` has `value`."""

    name: str
    value: float
    at: float


class SetpointRange(Record, frozen=True):
    """A `SetpointChange` whose numbers may each be a [low, high] range, which is sampled uniformly."""

    name: Name[str]
    value: Bounds
    at: TimeBounds = (0.0, 0.0)
    chance: float = Field(default=1.0, ge=0, le=1)


class PlantEpisodeConfig(EpisodeConfig, frozen=True):
    noise: float = 0.0
    delay: int = 0
    setpoint_changes: tuple[SetpointChange, ...] = ()

    def create_context(self) -> PlantContext:
        return PlantContext(
            super().create_context().policy_seed, self.noise, self.delay, instruction_schedule=self.instructions
        )

    def get_min_strength(self, part: str = DEFAULT_PART) -> float:
        """The default part stands for all of a plant's named faults."""
        return min((fault.strength for fault in self.faults if part in (fault.part, DEFAULT_PART)), default=1.0)


class PlantDistribution(Record, frozen=True):
    """The keys of a plant's scenario file. `worst` is set from the `Plant`, and is empty unless it names faults."""

    faults: tuple[NamedFaultRange, ...] = Field(default=(), max_length=MAX_FAULT_COUNT)
    noise: float = Field(default=0.0, ge=0, le=100)
    delay: int = Field(default=0, ge=0, le=MAX_DELAY_STEPS)
    setpoint_changes: tuple[SetpointRange, ...] = Field(default=(), max_length=MAX_SETPOINT_CHANGE_COUNT)
    worst: dict[str, float] = Field(default_factory=dict)

    @property
    def pads(self) -> tuple[None]:
        return (None,)

    def _assign_part(self, fault_range: NamedFaultRange, fraction: float) -> NamedFaultRange:
        """Give a range without a part to one named fault. `fraction` is a uniform draw in [0, 1)."""
        if not self.worst or fault_range.part != DEFAULT_PART:
            return fault_range
        part = list(self.worst)[int(fraction * len(self.worst))]
        strength = fault_range.strength
        if strength == (min(self.worst.values()), 1.0):  # random faults stay within each part's own bound
            strength = (self.worst[part], 1.0)
        return fault_range.model_copy(update={"part": part, "strength": strength})

    def _sample_faults(self, seed: int) -> tuple[Fault, ...]:
        fractions = make_rng("fault parts", seed).random(len(self.faults))
        return sample_faults(
            list(map(self._assign_part, self.faults, fractions, strict=True)), make_rng("faults", seed)
        )

    def _sample_setpoint_changes(self, seed: int) -> tuple[SetpointChange, ...]:
        rng = make_rng("setpoints", seed)
        changes = []
        for setpoint in self.setpoint_changes:
            change = SetpointChange(
                name=setpoint.name, value=rng.uniform(*setpoint.value), at=rng.uniform(*setpoint.at)
            )
            if rng.random() < setpoint.chance:
                changes.append(change)
        return tuple(sorted(changes, key=lambda change: change.at))

    def sample_config(self, seed: int, target: None, label: str) -> PlantEpisodeConfig:
        return PlantEpisodeConfig(
            seed=seed,
            condition=label,
            faults=self._sample_faults(seed),
            noise=self.noise,
            delay=self.delay,
            setpoint_changes=self._sample_setpoint_changes(seed),
        )
