import pytest
from hypothesis import given, strategies

from lunar_pilot.students.reader.quantities import convert_quantity, find_quantities, normalize_sentence

ONES = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = ["ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def read_values(text, unit):
    quantities = find_quantities(normalize_sentence(text), [unit])
    return [convert_quantity(quantity.value, quantity.unit, unit) for quantity in quantities]


def spell_integer(number):
    if number >= 1000:
        return f"{spell_integer(number // 1000)} thousand {spell_integer(number % 1000)}".strip()
    if number >= 100:
        return f"{ONES[number // 100]} hundred and {spell_integer(number % 100)}".removesuffix(" and ")
    return TEENS[number - 10] if 10 <= number < 20 else f"{TENS[number // 10]}-{ONES[number % 10]}".strip("-")


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        ("climb to 2.3m.", "m", [2.3]),
        ("down to .6 M", "m", [0.6]),
        ("wait...2 m", "m", [2]),
        ("1,5 m or 1,500 mm", "m", [1.5, 1.5]),
        ("1½ m", "m", [1.5]),
        ("half a metre", "m", [0.5]),
        ("a metre and a half", "m", [1.5]),
        ("three quarters of a metre", "m", [0.75]),
        ("2 m and half a metre left", "m", [2, 0.5]),
        ("one point oh five", "m", [1.05]),
        ("six feet, 40 in", "m", [1.8288, 1.016]),
        ("2 in total", "m", [2]),
        ("2 fathoms", "m", [3.6576]),
        ("x = \N{MINUS SIGN}1.2, height - 2 m, 1-3", "m", [-1.2, 2, 1, 3]),
        ("the left one", "m", []),
        ("2 kg", "m", [None]),
        ("36 km/h, 10 metres per second, 5 miles an hour", "m/s", [10, 10, 2.2352]),
        ("212 F, 20 degrees, 5 degrees below zero", "°C", [100, 20, -5]),
        ("20 degrees celsius, 20 degrees", "K", [293.15, None]),
        ("90 degrees", "rad", [1.5707963]),
        ("50%", "", [0.5]),
        ("fifty per cent", "%", [50]),
        ("120 litres per hour", "L/min", [2]),
        ("30 widgets", "widgets", [30]),
    ],
)
def test_a_quantity_is_converted_to_the_declared_unit(text, unit, expected):
    assert read_values(text, unit) == pytest.approx(expected)


@given(strategies.integers(1, 99_999), strategies.text("123456789", max_size=3), strategies.booleans())
def test_a_spelled_number_has_the_value_of_its_digits(integer, decimals, is_negative):
    words = "minus " * is_negative + spell_integer(integer)
    words += " point " * bool(decimals) + " ".join(ONES[int(digit)] for digit in decimals)
    expected = float(f"{'-' * is_negative}{integer}.{decimals}")
    assert read_values(f"go to {words} centimetres now", "m") == pytest.approx([expected / 100])


@given(
    strategies.lists(
        strategies.sampled_from([*"0159 .,/-e½'°%m", "point ", "half ", "a ", "one ", "and "]), max_size=12
    )
)
def test_the_spans_of_any_text_are_disjoint_and_cover_its_digits(parts):
    text = normalize_sentence("".join(parts))
    indices = [index for quantity in find_quantities(text, ["m"]) for index in range(quantity.start, quantity.end)]
    assert indices == sorted(set(indices))
    assert bool(indices) or not any(map(str.isdigit, text)) or "." in text
