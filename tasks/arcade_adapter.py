"""The arguments of `Controller.reset` on the task `arcade`."""

from pathlib import Path
from typing import Any

from lunar_pilot.core.adapter import EnvironmentAdapter
from lunar_pilot.core.episode import EpisodeContext
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import translate_validation_errors
from lunar_pilot.prompts.arcade import ACTION_NAMES
from lunar_pilot.tasks.arcade_distribution import resolve_distribution

OBSERVATION_SIZE = 7  # x, y, vx, vy, tilt, fuel and seconds


class ArcadeAdapter(EnvironmentAdapter):
    def __init__(self) -> None:
        super().__init__(OBSERVATION_SIZE, len(ACTION_NAMES))

    def create_context(
        self,
        seed: int,
        *,
        map: str | Path | None = None,
        pad: int | None = None,
        scenario: str | Path = "classic",
        **options: Any,
    ) -> EpisodeContext:
        """Build the context of one episode.

        Args:
            seed: Seeds a random policy, and selects the map when `map` is "random".
            map: A built-in map's name or a TOML file. Default: the scenario's.
            pad: The index of the target pad. It may be left out if the map has one pad.
            scenario: A scenario's name or TOML file, for its sensor noise, delay and objective.
        """
        super().create_context(seed, **options)
        distribution = resolve_distribution(str(scenario), None if map is None else str(map))
        if pad is None and len(distribution.pads) == 1:
            pad = 0
        if pad is None or pad not in distribution.pads:
            raise InputError(f"reset: pad must be an index from 0 to {len(distribution.pads) - 1}, not {pad!r}")
        with translate_validation_errors("reset"):
            return distribution.sample_config(seed, pad, "").create_context()
