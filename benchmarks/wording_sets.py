"""The labelled sentences in wordings/, and the key-word parser that is the baseline for reading them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from lunar_pilot.core.episode import InstructionValues

WORDINGS_DIRECTORY = Path(__file__).parent / "wordings"
MAX_SPEEDS = {"gentle": 0.7, "brisk": 1.5}  # m/s, of the drone's objectives
# For the map classic, from left to right.
PAD_PATTERNS = (
    "left|west",
    "middle|cent(?:re|er|ral)|wide|big|large|broad|between",
    "right(?! away| now)|(?:the|our|your|furthest) right|east|narrow|small|tiny",
)
MANNER_PATTERNS = {
    "quick": "quick|fast|hurry|speed|swift|soon|rapid|urgent|delay|time",
    "thrifty": "fuel|propellant|econom|burn|tank|frugal|gas|efficien",
}
INDIRECT_PATTERN = r"\b(not|avoid|except|second|third|last|next)\b|n't"  # after which a key word may mislead


@dataclass(frozen=True)
class Wording:
    kind: str
    values: InstructionValues  # empty if the sentence must be refused
    text: str


def _parse_value(assignment: str) -> tuple[str, int | float | str]:
    name, text = assignment.split("=")
    if name == "pace":
        return "max_speed", MAX_SPEEDS[text]
    return name, {"pad": int, "manner": str}.get(name, float)(text)


def read_wordings(name: str) -> list[Wording]:
    """Read the file `name` in WORDINGS_DIRECTORY."""
    lines = (WORDINGS_DIRECTORY / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    rows = (line.split("|") for line in lines if not line.startswith("#"))
    return [Wording(kind.strip(), dict(map(_parse_value, values.split())), text.strip()) for kind, values, text in rows]


def are_same_values(actual: InstructionValues, expected: InstructionValues) -> bool:
    return actual.keys() == expected.keys() and all(
        math.isclose(float(actual[name]), value, abs_tol=1e-6) if isinstance(value, float) else actual[name] == value
        for name, value in expected.items()
    )


def parse_key_words(text: str) -> InstructionValues:
    """Read an `arcade` instruction by its key words. The result is empty if they are missing or ambiguous."""

    def find_matches[Value](patterns: dict[Value, str]) -> list[Value]:
        return [value for value, pattern in patterns.items() if re.search(rf"\b(?:{pattern})", text, re.IGNORECASE)]

    pads = find_matches(dict(enumerate(PAD_PATTERNS)))
    manners = find_matches(MANNER_PATTERNS)
    if len(pads) > 1 or len(manners) > 1 or re.search(INDIRECT_PATTERN, text, re.IGNORECASE):
        return {}
    values: InstructionValues = {"pad": pads[0]} if pads else {}
    return values | ({"manner": manners[0]} if manners else {})
