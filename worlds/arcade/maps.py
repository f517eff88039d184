"""Terrain and pads: the two published maps, seeded random maps, and map files."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.records import Floats
from lunar_pilot.core.validation import Record, read_toml, translate_validation_errors
from lunar_pilot.worlds.arcade.physics import CEILING, RADIUS, WIDTH, get_max_terrain_height

MAX_POINT_COUNT = 5000
MAX_PAD_COUNT = 50
LENGTH_TOLERANCE = 1e-6  # m

RANDOM_PAD_CENTRES = ((165, 240), (440, 560), (760, 835))  # m, the range of each pad's x
RANDOM_PAD_COUNT = len(RANDOM_PAD_CENTRES)
RANDOM_PAD_HALF_WIDTHS = (22, 61)  # m, upper bound excluded
RANDOM_PAD_HEIGHTS = (10, 230)  # m
RANDOM_TERRAIN_HEIGHTS = (10, 250)  # m
MIN_POINT_SPACING = 25  # m
MAX_POINT_SPACING = 100  # m
MAX_PAD_APPROACH = 60  # m from the last random point to a pad


class Pad(Record, frozen=True):
    left: float
    right: float
    height: float

    @property
    def centre(self) -> float:
        return (self.left + self.right) / 2

    @property
    def tolerance(self) -> float:
        """The maximum distance from `centre` at which the whole hull is on the pad."""
        return (self.right - self.left) / 2 - RADIUS


class Map(Record, frozen=True):
    name: str
    points: tuple[tuple[float, float], ...] = Field(min_length=2, max_length=MAX_POINT_COUNT)
    pads: tuple[Pad, ...] = Field(min_length=1, max_length=MAX_PAD_COUNT)

    @model_validator(mode="after")
    def _validate_points(self) -> Self:
        for number, ((previous_x, _), (x, _)) in enumerate(pairwise(self.points), start=2):
            if x - previous_x < LENGTH_TOLERANCE:
                raise ValueError(f"points #{number}: x = {x:g} is out of order, since it follows x = {previous_x:g}")
        for number, (_, y) in enumerate(self.points, start=1):
            if not 0 <= y < CEILING:
                raise ValueError(f"points #{number}: height {y:g} is not between 0 and the ceiling, {CEILING:g}")
        first_x = self.points[0][0]
        last_x = self.points[-1][0]
        if (first_x, last_x) != (0, WIDTH):
            raise ValueError(f"points: x must run from 0 to {WIDTH:g}, not from {first_x:g} to {last_x:g}")
        return self

    @model_validator(mode="after")
    def _validate_pads(self) -> Self:
        xs, ys = np.array(self.points).T
        for number, pad in enumerate(self.pads, start=1):
            label = f"pads #{number} ({pad.left:g} to {pad.right:g})"
            if pad.right - pad.left <= 2 * RADIUS:
                raise ValueError(f"{label} must be wider than the hull, which is {2 * RADIUS:g} m across")
            if pad.left < 0 or pad.right > WIDTH:
                raise ValueError(f"{label} is outside the map, which runs from 0 to {WIDTH:g}")
            heights = np.interp(xs.clip(pad.left, pad.right), xs, ys)
            if np.abs(heights - pad.height).max() > LENGTH_TOLERANCE:
                height_range = f"{heights.min():g} to {heights.max():g}"
                raise ValueError(
                    f"{label} is off the ground: its height is {pad.height:g}, the ground's is {height_range}"
                )
        return self

    def compute_segments(self) -> Floats:
        """Return x0, x1, y0 and the slope of each terrain segment, shape (len(points) - 1, 4)."""
        xs, ys = np.array(self.points).T
        return np.column_stack((xs[:-1], xs[1:], ys[:-1], np.diff(ys) / np.diff(xs)))

    def get_height_under_hull(self, x: float) -> float:
        """Return the maximum terrain height within one hull radius of `x`."""
        return get_max_terrain_height(self.compute_segments(), x, x)


def stack_terrain_segments(maps: Sequence[Map]) -> Floats:
    """Return the segments of `maps`, shape (len(maps), max_segment_count, 4).

    Shorter maps are padded with segments far beyond the right edge.
    """
    max_segment_count = max(len(terrain.points) for terrain in maps) - 1
    segments = np.full((len(maps), max_segment_count, 4), 10 * WIDTH)
    for index, terrain in enumerate(maps):
        segments[index, : len(terrain.points) - 1] = terrain.compute_segments()
    return segments


def _build_map(name: str, xs: Sequence[float], ys: Sequence[float], pad_indices: Sequence[int]) -> Map:
    pads = tuple(Pad(left=xs[index], right=xs[index + 1], height=ys[index]) for index in pad_indices)
    return Map(name=name, points=tuple(zip(xs, ys, strict=True)), pads=pads)


MAPS = {
    "classic": _build_map(
        "classic",
        (0, 80, 150, 240, 300, 370, 440, 560, 640, 720, 775, 825, 900, 1000),
        (85, 120, 30, 30, 105, 70, 20, 20, 100, 55, 40, 40, 130, 90),
        (2, 6, 10),
    ),
    "ridges": _build_map(
        "ridges",
        (0, 60, 120, 210, 270, 330, 380, 430, 550, 600, 680, 780, 830, 900, 1000),
        (45, 70, 140, 140, 45, 25, 40, 70, 70, 30, 40, 210, 210, 80, 60),
        (2, 7, 11),
    ),
}


def generate_random_map(seed: int, pad_widths: Sequence[float] | None = None) -> Map:
    """Generate a map with three pads, in valleys or on peaks, among hills of up to 250 m.

    Args:
        seed: Determines the map.
        pad_widths: The three widths in metres, each at most 120. Default: random, from 44 to 120.
    """
    rng = make_rng("map", seed)
    centres = [rng.integers(*bounds) for bounds in RANDOM_PAD_CENTRES]
    random_widths = 2 * rng.integers(*RANDOM_PAD_HALF_WIDTHS, RANDOM_PAD_COUNT)
    widths = random_widths if pad_widths is None else pad_widths
    pad_edges = [(centre - width / 2, centre + width / 2) for centre, width in zip(centres, widths, strict=True)]
    xs = [0.0]
    ys = [float(rng.integers(*RANDOM_TERRAIN_HEIGHTS))]
    pad_indices = []
    # A final pad of zero width at the right edge ends the terrain. Its second point is dropped below.
    for left, right in (*pad_edges, (WIDTH, WIDTH)):
        while left - xs[-1] > MAX_PAD_APPROACH:
            max_x = min(xs[-1] + MAX_POINT_SPACING, left - MIN_POINT_SPACING)
            xs.append(float(rng.integers(int(xs[-1] + MIN_POINT_SPACING), int(max_x))))
            ys.append(float(rng.integers(*RANDOM_TERRAIN_HEIGHTS)))
        pad_indices.append(len(xs))
        xs += [float(left), float(right)]
        ys += [float(rng.integers(*RANDOM_PAD_HEIGHTS))] * 2
    return _build_map("random", xs[:-1], ys[:-1], pad_indices[:-1])


def read_map(path: Path) -> Map:
    """Read a TOML map file. Its name defaults to the file's stem."""
    with translate_validation_errors(path):
        return Map.model_validate({"name": path.stem, **read_toml(path)})
