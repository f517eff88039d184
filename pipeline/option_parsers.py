"""Parsers for the text of options: lists, ranges of seeds, fault strengths and ranges of time."""

import re
from pathlib import Path
from typing import Any

from lunar_pilot.core.validation import normalize_name

MAX_EPISODES = 1_000_000
MAX_SEED = 2**53
NUMBER_PATTERN = r"\d+\.?\d*|\.\d+"


def join_list_option(value: Any) -> Any:
    """Normalise a flag's "a, b", a config file's ["a", "b"] or a range to comma-separated text."""
    if isinstance(value, range):
        if value.step == 1:
            return f"{value.start}-{value.stop - 1}"
        return join_list_option(list(value[: MAX_EPISODES + 1]))
    if not isinstance(value, str | int | float | Path | list | tuple):
        return value
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    if not (text := ",".join(filter(None, (str(item).strip() for item in items)))):
        raise ValueError("it is empty")
    return text


def parse_seed_ranges(text: str) -> list[range]:
    """Parse text such as "3000-3009,42"."""
    seed_ranges = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\d{1,18})(?:\s*-\s*(\d{1,18}))?", item)):
            raise ValueError(f"{item!r} is not a seed or a range such as 3000-3009")
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1)
        if not seed_range:
            raise ValueError(f"the range {item} runs backwards")
        if seed_range.stop > MAX_SEED:
            raise ValueError(f"{item} is over 2**53")
        seed_ranges.append(seed_range)
    seed_count = sum(map(len, seed_ranges))
    if seed_count > MAX_EPISODES:
        raise ValueError(f"{seed_count:,} seeds are over the limit of {MAX_EPISODES:,}")
    if len({seed for seed_range in seed_ranges for seed in seed_range}) < seed_count:
        raise ValueError("a seed is given twice, and would be counted twice")
    return seed_ranges


def parse_fault_strengths(text: str) -> list[float | None]:
    """Parse text such as "1,0.7,random". None stands for the task's random faults."""
    strengths: list[float | None] = []
    for item in map(normalize_name, text.split(",")):
        if item in ("random", "none"):
            strengths.append(None if item == "random" else 1.0)
        elif re.fullmatch(NUMBER_PATTERN, item) and 0 < float(item) <= 1:
            strengths.append(float(item))
        else:
            raise ValueError(f"{item!r} is not `random` or the fraction of strength left, above 0 and at most 1")
    if len(set(strengths)) < len(strengths):
        raise ValueError("a fault is given twice")
    return strengths


def parse_time_range(text: str) -> tuple[float, float]:
    """Parse seconds such as "10" or "0-60"."""
    if not (match := re.fullmatch(rf"({NUMBER_PATTERN})(?:\s*-\s*({NUMBER_PATTERN}))?", text)):
        raise ValueError(f"{text!r} is not a time in seconds from 0 up, or a range such as 0-60")
    start = float(match[1])
    end = float(match[2] or match[1])
    if start > end:
        raise ValueError(f"the range {text} runs backwards")
    return start, end


def parse_times(text: str) -> list[float]:
    """Parse increasing seconds such as "0,4.5"."""
    if not all(re.fullmatch(NUMBER_PATTERN, item) for item in text.split(",")):
        raise ValueError(f"{text!r} is not a list of times in seconds from 0 up, such as 0,4.5")
    times = [float(item) for item in text.split(",")]
    if times != sorted(set(times)):
        raise ValueError(f"the times {text} must increase")
    return times


def parse_margins(text: str) -> list[float]:
    if not all(re.fullmatch(NUMBER_PATTERN, item) for item in text.split(",")):
        raise ValueError(f"{text!r} is not a list of margins from 0 up, such as 1,5,25")
    return [float(item) for item in text.split(",")]


def parse_bit_widths(text: str) -> list[int]:
    if not set(text.split(",")) <= {"8", "6", "4"}:
        raise ValueError(f"{text!r} is not a list of 8, 6 and 4")
    return list(dict.fromkeys(map(int, text.split(","))))
