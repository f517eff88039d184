"""Vectorised parsing of a log's cells: numbers in any locale, missing values, lists and labels."""

import re
import unicodedata
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lunar_pilot.core.records import Bools, Floats, Ints

SAMPLE_ROW_COUNT = 100  # the leading rows from which a column's type is inferred
MISSING_VALUE = r"|[-+]?nan|null|<?na>?|#?n/a"
EXPONENT = r"(e[-+]?\d+)?"
NUMBER = rf"[-+]?(\d+\.?\d*|\.\d+){EXPONENT}"
POINT_DECIMAL = rf"[-+]?\d*\.\d+{EXPONENT}"
COMMA_DECIMAL = rf"[-+]?(\d*|\d{{1,3}}([. '\x{{2019}}]\d{{3}})+),\d+{EXPONENT}"
# The separator in these may be a decimal mark or a thousands separator.
AMBIGUOUS_COMMA = r"[-+]?[1-9]\d{0,2},\d{3}"
AMBIGUOUS_POINT = r"[-+]?[1-9]\d{0,2}\.\d{3}"
DATE_OR_TIME = r"(\d+[-/.]\d+[-/.]\d+|\d+:\d\d|\d+ [a-z]{3,}\.? \d+).*"
NUMERIC_CELL = r"(array|tensor)?[-+(\[.,\x27\x22\s]*(np\.\w+\(-?)?\d.*|true|false"
# A parenthesised number without a comma is not a list: accountants write negative numbers that way.
LIST = r"\[.*|\(.*,.*|(array|tensor)\(.*"
LIST_PUNCTUATION = r"dtype=[\w.]+|[a-zA-Z_][\w.]*\(|[\[\](),\s]"


def normalize_text(text: object) -> str:
    """Replace full-width characters, typographic minus signs and non-breaking spaces, and trim whitespace."""
    return unicodedata.normalize("NFKC", str(text)).replace("\N{MINUS SIGN}", "-").strip()


def normalize_cells(cells: pa.Array) -> pa.Array:
    """Apply `normalize_text` to a string array, and replace nulls with empty strings."""
    cells = cells.fill_null("")
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\N{MINUS SIGN}", "-")
    return pc.utf8_trim_whitespace(cells)


def is_text(cells: pa.Array) -> bool:
    """Return whether `cells` is a string array."""
    return bool(pa.types.is_string(cells.type))


def match_cells(cells: pa.Array, pattern: str) -> Bools:
    """Return which cells of a string array match the whole of `pattern`, ignoring case. Shape (row_count,)."""
    return np.asarray(pc.match_substring_regex(cells, f"(?is)^({pattern})$"), dtype=bool)


def find_missing(cells: pa.Array) -> Bools:
    """Return which cells are empty, null or NaN, or lists of nothing else. Shape (row_count,)."""
    if is_text(cells):
        return match_cells(cells, rf"{MISSING_VALUE}|\[(nan|null|[, ])*\]")
    return np.asarray(pc.is_null(cells, nan_is_null=True), dtype=bool)


def starts_like_number(text: str) -> bool:
    """Return whether `text` is a boolean, or begins with a number or a list of numbers."""
    return re.fullmatch(NUMERIC_CELL, normalize_text(text), re.IGNORECASE | re.DOTALL) is not None


def parse_numbers(cells: pa.Array, decimal_comma: bool) -> Floats:
    """Convert cells to numbers. True and false are 1 and 0.

    Args:
        cells: A numeric array, or a normalised string array.
        decimal_comma: Whether the file writes decimal commas. A column with decimal points overrides it.

    Returns:
        Shape (row_count,), with NaN for each cell that is missing, malformed or ambiguous.
    """
    if is_text(cells):
        if decimal_comma and (has_point := match_cells(cells, POINT_DECIMAL)).any():
            decimal_comma = bool((match_cells(cells, AMBIGUOUS_POINT) == has_point).all())
            cells = pc.if_else(has_point & decimal_comma, "", cells)
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(pa.float64()), dtype=float)
        cells = _rewrite_numbers(cells, decimal_comma)
    elif pa.types.is_nested(cells.type):
        return np.full(len(cells), np.nan)
    return np.asarray(cells.cast(pa.float64(), safe=False).fill_null(np.nan), dtype=float)


def _rewrite_numbers(cells: pa.Array, decimal_comma: bool) -> pa.Array:
    """Rewrite each number with a decimal point and no thousands separators. Other cells become null."""
    separators = r" '\x{2019}"
    if decimal_comma:
        separators += "."
    elif match_cells(cells, r"[-+]?\d{1,3}(,\d{3})+(\.\d+|,\d{3})").any():
        separators += ","
    is_grouped = match_cells(cells, rf"[-+]?[1-9]\d{{0,2}}([{separators}]\d{{3}})+([.,]\d+)?")
    cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, f"[{separators}]", ""), cells)
    if decimal_comma:
        cells = pc.replace_substring(cells, ",", ".")
    for word, digit in (("true", "1"), ("false", "0")):
        cells = pc.if_else(match_cells(cells, word), digit, cells)
    return pc.if_else(match_cells(cells, NUMBER), cells, None)


def holds_lists(cells: pa.Array) -> bool:
    """Return whether `cells` holds lists, natively or as text such as `[1, 2]` or `array([1. 2.])`."""
    return bool(match_cells(cells[:SAMPLE_ROW_COUNT], LIST).any() if is_text(cells) else pa.types.is_list(cells.type))


def split_lists(cells: pa.Array) -> pa.Array:
    """Convert a column for which `holds_lists` is true to a list array."""
    if not is_text(cells):
        return cells
    items = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, rf"{LIST_PUNCTUATION}|[\"']", " "))
    return pc.if_else(pc.equal(items, ""), None, pc.utf8_split_whitespace(items))


def _format_label(text: str, number: float) -> str:
    """Return the canonical label of a cell, so that `1` equals `1.0`, and `Left` equals `left`.

    Args:
        text: The cell as text.
        number: Its value from `parse_numbers`.
    """
    if re.fullmatch(r"[-+]?\d+", text) and np.isfinite(number):
        return str(int(text))  # A 64-bit identifier would lose digits as a float.
    if np.isfinite(number) and text.lower() not in ("true", "false"):
        return repr(number + 0.0).removesuffix(".0")
    return " ".join(text.lower().split())


def encode_labels(cells: pa.Array, decimal_comma: bool) -> tuple[list[str], Ints]:
    """Return a column's distinct canonical labels, and each cell's index into them, shape (row_count,)."""
    encoded = pc.dictionary_encode(cells.cast(pa.string()).fill_null(""))
    numbers = parse_numbers(encoded.dictionary, decimal_comma and is_text(cells))
    labels = list(map(_format_label, encoded.dictionary.to_pylist(), numbers.tolist(), strict=True))
    encoded_labels = pc.dictionary_encode(pa.array(labels, pa.string()))
    return encoded_labels.dictionary.to_pylist(), np.asarray(encoded_labels.indices.take(encoded.indices), np.int64)
