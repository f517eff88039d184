"""A template that follows from the fields' names and units, and from the values that they really take."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, MultiDiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import FeatureMap
from lunar_pilot.core.validation import translate_validation_errors
from lunar_pilot.prompts.template import INFERRED_TEMPLATE_NAME, MAX_LEVELS, Question, Slot, Template

MAX_DECIMALS = 6
# The least number of steps in the observed span. Rounding to a whole decimal gives up to ten times as many.
DISCRETE_LEVEL_COUNT = 400
# For continuous actions, rounding bounds the tracking error. A field that is centred on zero gets finer steps there,
# and keeps its vocabulary small with a limit on significant digits.
CENTERED_LEVEL_COUNT = 2000
CENTERED_DIGITS = 3
PADDING_FRACTION = 0.25  # of the observed span, added at each end
MAX_EXCURSION_FRACTION = 1.5  # of the observed span, by which an untrained policy's values may extend each end
OUTLIER_FRACTION = 0.001  # at each end; far outliers read "under" and "over"


def _find_observed_range(values: NDArray[Any]) -> tuple[float, float]:
    low, high = np.quantile(values, (OUTLIER_FRACTION, 1 - OUTLIER_FRACTION)).tolist()
    return (low, high) if low < high else (float(values.min()), float(values.max()))


def _extend_range(low: float, high: float, span: float, excursions: NDArray[Any] | None) -> tuple[float, float]:
    """Pad a range, and extend it towards the values that an untrained policy reaches."""
    lower_end = low - PADDING_FRACTION * span
    upper_end = high + PADDING_FRACTION * span
    if excursions is None or not len(excursions):
        return lower_end, upper_end
    # A range that includes zero gets a logarithmic embedding, which would waste the precision of an offset field.
    floor = lower_end / 2 if lower_end > 0 else -math.inf
    ceiling = upper_end / 2 if upper_end < 0 else math.inf
    reach = MAX_EXCURSION_FRACTION * span
    return (
        min(lower_end, max(float(excursions.min()), low - reach, floor)),
        max(upper_end, min(float(excursions.max()), high + reach, ceiling)),
    )


def _infer_slot(
    name: str,
    unit: str,
    values: NDArray[Any],
    declared_range: tuple[float, float] | None,
    excursions: NDArray[Any] | None,
    is_continuous: bool,
) -> Slot:
    low, high = _find_observed_range(values)
    if declared_range:
        low = min(low, declared_range[0])
        high = max(high, declared_range[1])
    span = high - low or abs(high) or 1.0
    is_centered = is_continuous and abs(low + high) < span / 2
    decimals = math.ceil(math.log10((CENTERED_LEVEL_COUNT if is_centered else DISCRETE_LEVEL_COUNT) / span))
    if not declared_range and (values == values.round()).all():
        decimals = min(decimals, 0)
    if abs(decimals) > MAX_DECIMALS:
        decimals = max(-MAX_DECIMALS, min(decimals, MAX_DECIMALS))
        if not 10 <= span * 10.0**decimals <= MAX_LEVELS / 10:
            raise InputError(
                f"{name} runs from {low:g} to {high:g}, which six decimals can't write: choose another unit"
            )
    step = 10.0**-decimals
    lower_end, upper_end = _extend_range(low, high, span, excursions)
    lower_end = round((math.floor(lower_end / step) - 1) * step, MAX_DECIMALS)
    upper_end = round((math.ceil(upper_end / step) + 1) * step, MAX_DECIMALS)
    with translate_validation_errors(f"the field {name}"):
        return Slot(
            field=name,
            text=f"{name.replace('_', ' ')} {{}} {unit}".strip(),
            range=(lower_end, upper_end),
            decimals=decimals,
            digits=CENTERED_DIGITS if is_centered else None,
        )


def build_questions(codec: ActionCodec) -> dict[str, Any]:
    """Return the entries of a `Template` that ask for the actions of `codec`."""
    with translate_validation_errors("actions"):
        if isinstance(codec, ContinuousCodec):
            options = tuple(
                f"{actuator.name.replace('_', ' ')} at {level:.10g} {actuator.unit}".strip()
                for actuator, levels in zip(codec.actuators, codec.levels, strict=True)
                for level in levels
            )
            question = Question(instructions="Which level for each actuator?", criteria=options)
            return {"questions": {"action": question}, "actuators": codec.actuators}
        if isinstance(codec, MultiDiscreteCodec):
            parts = zip(codec.names, codec.option_names, strict=True)
            questions = {name: Question(instructions=f"Which {name}?", criteria=options) for name, options in parts}
            return {"questions": questions, "multi_discrete": True}
        return {"questions": {"action": Question(instructions="Which action?", criteria=codec.names)}}


def infer_template(
    units: Mapping[str, str],
    features: FeatureMap,
    codec: ActionCodec,
    declared_ranges: Mapping[str, tuple[float, float]] | None = None,
    excursions: FeatureMap | None = None,
) -> Template:
    """Infer a template with one slot for each feature.

    Args:
        units: Each feature's unit, by name.
        features: The values in a teacher's episodes, which set the ranges and the rounding. Shape (row_count,) each.
        codec: The actions to ask for.
        declared_ranges: Ranges that the slots must cover, whatever was observed.
        excursions: The values in an untrained policy's episodes, which extend the ranges.
    """
    ranges = declared_ranges or {}
    slots = tuple(
        _infer_slot(name, unit, features[name], ranges.get(name), (excursions or {}).get(name), codec.is_continuous)
        for name, unit in units.items()
    )
    return Template(name=INFERRED_TEMPLATE_NAME, slots=slots, **build_questions(codec))
