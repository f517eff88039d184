"""Finding the numbers in a sentence, in digits or in words, with their signs and units."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import numpy as np

from lunar_pilot.data.logs.cells import normalize_text
from lunar_pilot.data.logs.units import convert_units, is_unit

_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL_NUMBERS.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
FRACTION_WORDS = {"half": 2, "third": 3, "quarter": 4, "tenth": 10}  # their denominators
# Spellings that pint lacks or reads otherwise. It is asked about any other word of at least MIN_UNIT_LENGTH letters.
UNIT_SPELLINGS = {
    spelling.replace("_", " "): unit
    for unit, spellings in {
        "m": "m mtr mtrs",
        "cm": "cm cms",
        "mm": "mm",
        "km": "km kms",
        "ft": "ft ' ′",  # noqa: RUF001
        "inch": 'inch " ″',
        "yd": "yd yds",
        "s": "s sec secs",
        "ms": "ms",
        "min": "min mins",
        "h": "h hr hrs",
        "kg": "kg kgs kilo kilos",
        "g": "g",
        "lb": "lb lbs",
        "l": "l",
        "ml": "ml",
        "bar": "bar",
        "psi": "psi",
        "atm": "atm",
        "rpm": "rpm revs",
        "rad": "rad",
        "mph": "mph",
        "km/h": "kph kmh kmph",
        "knot": "kt kts",
        "percent": "% percent per_cent pct",
        "degree": "° deg degs degree degrees",
        "degC": "c °c celsius centigrade °_c deg_c degc degrees_c degree_celsius degrees_celsius degrees_centigrade",
        "degF": "f °f fahrenheit °_f deg_f degf degree_f degrees_f degree_fahrenheit degrees_fahrenheit",
        "K": "k kelvin degrees_kelvin",
        "V": "v",
        "W": "w",
        "kW": "kw",
        "Hz": "hz",
        "kPa": "kpa",
        "N": "n",
        "A": "amp amps",
    }.items()
    for spelling in spellings.split()
}
MIN_UNIT_LENGTH = 4
NOT_UNITS = frozenset(
    {"point", "points", "then", "place", "pace", "count", "turn", "mind", "that", "past", "fast", "mark"}
)
TEMPERATURE_UNITS = ("degC", "degF")  # "degrees" also means one of these, if that is the setpoint's unit

_DIGIT_WORD = rf"(?:{'|'.join(_SMALL_NUMBERS.split()[:10])}|oh)\b"
_BELOW_HUNDRED = (
    rf"(?:(?:{'|'.join(_TENS.split())})\b(?:[ -](?!zero|oh){_DIGIT_WORD})?|(?:{'|'.join(_SMALL_NUMBERS.split())})\b)"
)
_BELOW_THOUSAND = rf"(?:(?:{_BELOW_HUNDRED}|a) hundred\b(?:(?: and)? {_BELOW_HUNDRED})?|{_BELOW_HUNDRED})"
_INTEGER_WORDS = rf"(?:(?:{_BELOW_THOUSAND}|a) thousand\b(?:(?: and)? {_BELOW_THOUSAND})?|{_BELOW_THOUSAND})"
_FRACTION = (
    rf"(?:\d+/[1-9]\d*|(?:(?:a|{_DIGIT_WORD})[ -])?(?:half|quarters?)\b|(?:a|{_DIGIT_WORD})[ -](?:third|tenth)s?\b)"
)
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+,\d+|\d+(?:\.\d+)?|(?<!\w)\.\d+)(?:e[+-]?\d{1,2}\b)?"
_NUMBER = re.compile(
    rf"""(?P<sign>\b(?:minus|negative|plus)\ |(?<![\w.)%°-])[+–-]|(?:(?<==\ )|(?<=\bto\ )|(?<=\bat\ ))-\ )?
    (?<![\d.])(?:\b|(?=[\d.]))(?:
        (?P<fraction>{_FRACTION.replace(" ", r"\ ")})(?:(?:\ of)?\ an?\b)?
        |(?:(?P<digits>{_DIGITS})|(?P<words>{_INTEGER_WORDS.replace(" ", r"\ ")})|(?:nought|oh)(?=\ point)|(?=point\ ))
        (?:\ ?point\ (?P<decimals>\d+|{_DIGIT_WORD}(?:\ {_DIGIT_WORD})*|{_BELOW_HUNDRED.replace(" ", r"\ ")}))?
        (?:\ (?P<multiplier>hundred|thousand)\b)?
        (?:(?:[ -]and[ -]|\ (?=\d+/))(?P<added>{_FRACTION.replace(" ", r"\ ")}))?
        |(?P<article>an?)(?=\ (?:met(?:er|re)|foot|yard|inch|bar|degree|lit(?:er|re))\b)
    )""",  # noqa: RUF001
    re.VERBOSE | re.IGNORECASE,
)
_UNIT_TAIL = re.compile(r"(?: ?/ ?| per | an? (?=hour|minute|second))([^\W\d]+(?:\^?\d)?)")
_SUFFIX = re.compile(rf"(?: and (?P<added>{_FRACTION})(?! (?:of )?an?\b))?(?P<below> below zero)?", re.IGNORECASE)
_PRONOUN_CONTEXT = re.compile(r"\b(?:the|that|this|which|wrong|no|any|each|every)(?: \w+)? $", re.IGNORECASE)


@dataclass(frozen=True)
class Quantity:
    start: int  # the span in the sentence, with the sign and the unit
    end: int
    value: float
    unit: str  # as pint spells it, or "" for a bare number


def normalize_sentence(text: str) -> str:
    """Return `text` on one line, with typographic characters replaced. "1½" becomes "1 1/2"."""
    text = "".join(
        f" {character}" if "FRACTION" in unicodedata.name(character, "") else character for character in text
    )
    text = normalize_text(text.replace("º", "°")).replace("\N{FRACTION SLASH}", "/").replace("’", "'")  # noqa: RUF001
    text = re.sub(r"\.{2,}", "... ", text)  # "wait...2" is not .2
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _parse_integer_words(text: str) -> int:
    total = 0
    group = 0
    for word in re.split(r"[ -]", text.lower()):
        if word == "thousand":
            total, group = 1000 * max(group, 1), 0
        elif word == "hundred":
            group = 100 * max(group, 1)
        else:
            group += NUMBER_WORDS.get(word, 0)
    return total + group


def _parse_fraction(text: str | None) -> float:
    if not text:
        return 0.0
    if "/" in text:
        numerator, denominator = text.split("/")
        return float(numerator) / float(denominator)
    *count, name = re.split(r"[ -]", text.lower())
    return NUMBER_WORDS.get("".join(count), 1) / FRACTION_WORDS[name.removesuffix("s")]


def _parse_magnitude(match: re.Match[str]) -> float:
    if match["article"]:
        return 1.0
    digits = match["digits"] or "0"
    has_thousands = re.match(r"[1-9]\d{0,2}(,\d{3})+(?!\d)", digits)
    value = float(digits.replace(",", "" if has_thousands else ".")) + _parse_integer_words(match["words"] or "")
    if decimals := match["decimals"]:
        words = decimals.lower().split()
        is_digit_list = all(NUMBER_WORDS.get(word, 0) < 10 and "-" not in word for word in words)
        spelled = (
            "".join(str(NUMBER_WORDS.get(word, 0)) for word in words)
            if is_digit_list
            else _parse_integer_words(decimals)
        )
        value += float(f"0.{decimals if decimals.isdigit() else spelled}")
    value *= _parse_integer_words(match["multiplier"] or "one")
    return value + _parse_fraction(match["fraction"]) + _parse_fraction(match["added"])


@cache
def _parse_unit_word(word: str) -> str | None:
    if word.lower() in UNIT_SPELLINGS:
        return UNIT_SPELLINGS[word.lower()]
    if len(word) >= MIN_UNIT_LENGTH:
        return word.lower() if word.lower() not in NOT_UNITS and is_unit(word.lower()) else None
    is_symbol = word[1:] != word[1:].lower() and not word.isupper()  # such as mA, and not "UP" or "No"
    return word if is_symbol and is_unit(word) else None


def _match_unit(text: str, start: int, declared_units: Collection[str]) -> tuple[str, int]:
    """Return the unit that follows the index `start`, or "", and the index after it."""
    offset = start + (text[start : start + 1] in (" ", "-"))
    for unit in sorted(declared_units, key=len, reverse=True):
        if unit and re.match(rf"{re.escape(unit)}(?![\w/^]| per )", text[offset:]):
            return unit, offset + len(unit)
    for pattern in (r"(?:°|[^\W\d]+) [^\W\d]+", r"°?[^\W\d]+|[%°'\"′″]"):  # noqa: RUF001
        match = re.compile(pattern).match(text, offset)
        if (
            match
            and (" " not in match[0] or match[0].lower() in UNIT_SPELLINGS)
            and (name := _parse_unit_word(match[0]))
        ):
            tail = _UNIT_TAIL.match(text, match.end())
            if tail and (divisor := _parse_unit_word(tail[1]) or (is_unit(tail[1]) and tail[1])):
                return f"{name}/{divisor}", tail.end()
            return name, match.end()
    if re.match(r"in\b(?! \w)", text[offset:]):  # "40 in", and not "40 in total"
        return "inch", offset + len("in")
    return "", start


def find_quantities(text: str, declared_units: Collection[str] = ()) -> list[Quantity]:
    """Find the numbers in a normalised sentence.

    Args:
        text: From `normalize_sentence`.
        declared_units: Spellings to accept as units, even if pint doesn't know them.
    """
    quantities: list[Quantity] = []
    for match in _NUMBER.finditer(text):
        is_inside_previous = bool(quantities) and match.start() < quantities[-1].end
        if is_inside_previous or not any(text for name, text in match.groupdict().items() if name != "sign"):
            continue
        unit, end = _match_unit(text, match.end(), declared_units)
        if match[0].lower() == "one" and not unit and _PRONOUN_CONTEXT.search(text, 0, match.start()):
            continue
        suffix = _SUFFIX.match(text, end)
        assert suffix
        is_negative = (match["sign"] or "+").strip().lower() not in ("+", "plus") or suffix["below"]
        magnitude = _parse_magnitude(match) + _parse_fraction(suffix["added"])
        quantities.append(Quantity(match.start(), suffix.end(), -magnitude if is_negative else magnitude, unit))
    return quantities


def convert_quantity(value: float, unit: str, target_unit: str) -> float | None:
    """Convert `value` from `unit` to `target_unit`, or return None if that fails. A bare number is unchanged."""
    if not unit or unit == target_unit:
        return value
    target_unit = UNIT_SPELLINGS.get(target_unit.lower(), target_unit) if "°" in target_unit else target_unit
    if unit == "degree" and any(
        convert_units(np.ones(1), scale, target_unit or "m") is not None for scale in TEMPERATURE_UNITS
    ):
        return None if target_unit == "K" else value
    converted = convert_units(np.array(value), unit, target_unit or "dimensionless")
    return None if converted is None else float(f"{float(converted):.12g}")
