"""The report wording and figures that both landers share."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from lunar_pilot.tasks.rendering import ResultMetric

STRENGTH_LABEL = "share of thrust left"
READOUTS = {"altitude": "altitude, m", "offset": "offset, m", "vx": "vx, m/s", "vy": "vy, m/s", "engine": "engine, %"}


def _compute_mean_fuel(episodes: Mapping[str, NDArray[Any]]) -> float | None:
    fuel_used = episodes["fuel_used"][episodes["landed"]]
    return float(fuel_used.mean()) if len(fuel_used) else None


MEAN_FUEL = ResultMetric(
    key="mean_fuel_used",
    label="Mean fuel",
    note="Mean fuel counts only the flights that landed.",
    number_format="%.1f",
    compute=_compute_mean_fuel,
)
