"""A policy object as the value of a stage's option. This module imports nothing, so that `--help` stays fast."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, eq=False)
class PolicyObject:
    """Gives `value` the short name under which options and reports record it."""

    value: Any

    def __str__(self) -> str:
        policy = getattr(self.value, "policy", self.value)
        name = getattr(self.value, "name", None) or getattr(policy, "__name__", None)
        return name if isinstance(name, str) else type(policy).__name__


@dataclass(frozen=True)
class PolicyList:
    """Several policies as one option, which is recorded as their names with commas between."""

    references: tuple[str | Path | PolicyObject, ...]
    labels: tuple[str | None, ...]  # what a report calls each one; None for its own name

    def __str__(self) -> str:
        return ",".join(map(str, self.references))
