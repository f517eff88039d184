"""The arcade episode distribution, which maps a seed and a pad to an episode configuration."""

import random
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import Name, Record
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.maps import MAPS, RANDOM_PAD_COUNT, Map, generate_random_map
from lunar_pilot.worlds.arcade.physics import CEILING, RADIUS, WIDTH
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, Start
from lunar_pilot.worlds.faults import FaultRange, sample_faults

# The start `published`.
PUBLISHED_Y = 450.0  # m
PUBLISHED_MAX_OFFSET = 100.0  # m from the pad's centre
PUBLISHED_MAX_VX = 8.0  # m/s
PUBLISHED_VY = -8.0  # m/s
PUBLISHED_MAX_TILT = 12.0  # degrees

# The start `anywhere`.
START_CLEARANCE = 60.0  # m from the terrain, the sides and the ceiling
ANYWHERE_MAX_VX = 5.0  # m/s
ANYWHERE_VY_RANGE = (-5.0, 2.0)  # m/s
ANYWHERE_MAX_TILT = 20.0  # degrees


def _get_union_tag(value: Any) -> str:
    return "name" if isinstance(value, str) else "table"


class ArcadeDistribution(Record, frozen=True):
    """The keys of an arcade scenario file, except those for instructions."""

    map: Annotated[
        Annotated[Literal["random"], Tag("name")] | Annotated[Map, Tag("table")], Discriminator(_get_union_tag)
    ] = MAPS["classic"]
    start: Annotated[
        Annotated[Name[Literal["published", "middle", "anywhere"]], Tag("name")] | Annotated[Start, Tag("table")],
        Discriminator(_get_union_tag),
    ] = "published"
    fuel: float = Field(default=physics.FUEL_CAPACITY, ge=0, le=physics.FUEL_CAPACITY)
    noise: float = Field(default=0.0, ge=0, le=100)
    delay: int = Field(default=0, ge=0, le=1)
    faults: tuple[FaultRange, ...] = Field(default=(), max_length=100)

    @model_validator(mode="after")
    def _validate_start(self) -> Self:
        """Reject a start that is invalid for some seed, where the map is known, before the first episode."""
        if isinstance(self.map, Map) and isinstance(self.start, Start):
            _require_free_space(self.map, self.start, "start")
        elif isinstance(self.map, Map) and self.start == "published":
            for number, pad in enumerate(self.map.pads, start=1):
                left = pad.centre - PUBLISHED_MAX_OFFSET
                right = pad.centre + PUBLISHED_MAX_OFFSET
                if physics.get_max_terrain_height(self.map.compute_segments(), left, right) >= PUBLISHED_Y - RADIUS:
                    raise ValueError(
                        f"pads #{number}: its start, at y = {PUBLISHED_Y:g} between x = {left:g} and {right:g},"
                        " can be inside a hill; lower the hill, or set `start` in a scenario file"
                    )
        return self

    @property
    def pads(self) -> range:
        """The valid target indices."""
        return range(len(self.map.pads) if isinstance(self.map, Map) else RANDOM_PAD_COUNT)

    def sample_config(self, seed: int, pad: int, label: str) -> ArcadeEpisodeConfig:
        """Return the episode for `seed` with the target index `pad`. `label` names its row in reports."""
        terrain = self.map if isinstance(self.map, Map) else generate_random_map(seed)
        if isinstance(self.start, Start):
            start = self.start
        elif self.start == "anywhere":
            start = _sample_anywhere_start(terrain, seed, pad)
        else:
            start = _sample_published_start(terrain, seed, pad if self.start == "published" else len(terrain.pads) // 2)
        _require_free_space(terrain, start, f"the start of seed {seed}")
        return ArcadeEpisodeConfig(
            seed=seed,
            pad=pad,
            condition=label,
            faults=sample_faults(self.faults, make_rng("faults", seed, pad)),
            map=terrain,
            start=start,
            fuel=self.fuel,
            noise=self.noise,
            delay=self.delay,
        )


def _require_free_space(terrain: Map, start: Start, name: str) -> None:
    label = f"{name} (x = {start.x:g}, y = {start.y:g})"
    if not RADIUS <= start.x <= WIDTH - RADIUS or start.y > CEILING:
        raise InputError(f"{label} is outside the sky: x is {RADIUS:g} to {WIDTH - RADIUS:g}, y up to {CEILING:g}")
    terrain_height = terrain.get_height_under_hull(start.x)
    if start.y - RADIUS <= terrain_height:
        raise InputError(f"{label} is inside a hill: the hull needs y above {terrain_height + RADIUS:g} there")


def _sample_published_start(terrain: Map, seed: int, pad_index: int) -> Start:
    rng = random.Random(seed)
    offset = rng.uniform(-PUBLISHED_MAX_OFFSET, PUBLISHED_MAX_OFFSET)
    vx = rng.uniform(-PUBLISHED_MAX_VX, PUBLISHED_MAX_VX)
    tilt = rng.uniform(-PUBLISHED_MAX_TILT, PUBLISHED_MAX_TILT)
    # The clip affects only a pad near a map's edge, and the published maps have none.
    x = min(max(terrain.pads[pad_index].centre + offset, START_CLEARANCE), WIDTH - START_CLEARANCE)
    return Start(x=x, y=PUBLISHED_Y, vx=vx, vy=PUBLISHED_VY, tilt=tilt)


def _sample_anywhere_start(terrain: Map, seed: int, pad_index: int) -> Start:
    rng = make_rng("start", seed, pad_index)
    x = rng.uniform(START_CLEARANCE, WIDTH - START_CLEARANCE)
    max_y = CEILING - START_CLEARANCE
    min_y = min(terrain.get_height_under_hull(x) + RADIUS + START_CLEARANCE, max_y)
    return Start(
        x=x,
        y=rng.uniform(min_y, max_y),
        vx=rng.uniform(-ANYWHERE_MAX_VX, ANYWHERE_MAX_VX),
        vy=rng.uniform(*ANYWHERE_VY_RANGE),
        tilt=rng.uniform(-ANYWHERE_MAX_TILT, ANYWHERE_MAX_TILT),
    )
