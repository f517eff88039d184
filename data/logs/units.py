"""Unit conversion, with pint."""

import re
from functools import cache
from typing import Any

import numpy as np

from lunar_pilot.core.records import Floats
from lunar_pilot.data.logs.cells import normalize_text

# pint reads a bare C or F as coulomb or farad, and knows none of the others.
UNIT_ALIASES = {"C": "degC", "F": "degF", "degc": "degC", "degf": "degF", "kmh": "km/h", "Nm": "N*m"}


@cache
def _get_registry() -> Any:
    import pint  # Importing pint and building its registry takes half a second.

    return pint.UnitRegistry()


def _parse_unit(text: str) -> Any:
    """Return the pint unit for `text`, or None. `m/s2` and `m s-2` mean `m/s^2`."""
    expression = re.sub(r"(?<=[a-zA-Z])(-?\d)\b", r"^\1", UNIT_ALIASES.get(text, text))
    try:
        return _get_registry().Unit(expression.replace("deg ", "deg"))
    except Exception:  # pint's parser raises many unrelated exception types.
        return None


def is_unit(text: str) -> bool:
    """Return whether pint knows the unit `text`."""
    return _parse_unit(text) is not None


def convert_units(values: Floats, source_unit: str, target_unit: str) -> Floats | None:
    """Convert `values` from `source_unit` to `target_unit`.

    Returns:
        The converted values; `values` itself if either unit is empty; or None if the units are unknown or incompatible.
    """
    source_unit = normalize_text(source_unit)
    target_unit = normalize_text(target_unit)
    if not source_unit or not target_unit or source_unit == target_unit:
        return values
    registry = _get_registry()
    target = _parse_unit(target_unit)
    # A heading in capitals has lost the case of its unit.
    for spelling in (source_unit, source_unit.lower()) if source_unit.isupper() else (source_unit,):
        if spelling == target_unit:
            return values
        source = _parse_unit(spelling)
        # Root units keep the radian, so that Hz is not converted to rad/s with a factor of 1.
        if None not in (source, target) and registry.get_root_units(source)[1] == registry.get_root_units(target)[1]:
            with np.errstate(over="ignore"):
                return np.asarray(registry.convert(values, source, target), dtype=float)
    return None
