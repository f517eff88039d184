"""From the reader's probabilities to a reading, or to the reason for a refusal."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lunar_pilot.core.instructions import InstructionRefusedError, Reading
from lunar_pilot.core.records import Floats
from lunar_pilot.prompts.wordings.labels import INHERITED_TARGET, Role, decode_target, encode_target
from lunar_pilot.prompts.wordings.vocabulary import SetpointWordings, Vocabulary
from lunar_pilot.students.reader.quantities import Quantity, convert_quantity

MIN_RELEVANCE = 0.3
MIN_CONFIDENCE = 0.65  # of every decision that changes the reading
# An objective below the first probability yields to another of its group that is above the second.
DOMINANCE = (0.85, 0.98)
ROLE_REASONS = {
    Role.RELATIVE: "is a change: give the new value itself",
    Role.UNUSABLE: "is not one value for a setpoint to hold from now on",
}


@dataclass(frozen=True)
class ReaderProbabilities:
    relevance: float
    objectives: Floats  # that each objective is asked for, shape (objective_count,)
    excluded: Floats  # the same shape
    roles: Floats  # shape (quantity_count, len(Role))
    targets: Floats  # shape (quantity_count, 1 + 2 * setpoint_count)


def _is_uncertain(probability: float) -> bool:
    return 1 - MIN_CONFIDENCE < probability < MIN_CONFIDENCE


def _fits_setpoint(quantity: Quantity, setpoint: SetpointWordings) -> bool:
    return convert_quantity(quantity.value, quantity.unit, setpoint.unit) is not None


def describe_vocabulary(vocabulary: Vocabulary) -> str:
    """List what a sentence can ask for."""
    setpoints = [f"{item.name} from {item.low:g} to {item.high:g} {item.unit}".strip() for item in vocabulary.setpoints]
    return ", ".join([*setpoints, *vocabulary.objective_names])


class ReadingDecoder:
    """Decodes one sentence.

    Args:
        vocabulary: The reader's.
        text: As the user gave it.
        sentence: The normalised text, to which the spans of quantities refer.
    """

    def __init__(self, vocabulary: Vocabulary, text: str, sentence: str) -> None:
        self._vocabulary = vocabulary
        self._text = text
        self._sentence = sentence

    def _create_refusal(self, reason: str) -> InstructionRefusedError:
        return InstructionRefusedError(self._text, reason)

    def _refuse_quantity(self, quantity: Quantity, problem: str) -> InstructionRefusedError:
        return self._create_refusal(f"{self._sentence[quantity.start : quantity.end]!r} {problem}")

    def _convert_value(self, quantity: Quantity, target: int, retracted: list[Quantity]) -> tuple[str, float]:
        """A bare number has the unit of a retracted one, as in "50 cm, sorry, 60", or else the declared unit."""
        setpoint_index, is_negated = decode_target(target)
        setpoint = self._vocabulary.setpoints[setpoint_index]
        other_units = (other.unit for other in retracted if other.unit and _fits_setpoint(other, setpoint))
        signed_value = -abs(quantity.value) if is_negated else quantity.value
        value = convert_quantity(signed_value, quantity.unit or next(other_units, ""), setpoint.unit)
        if value is None:
            unit = setpoint.unit or "a plain number"
            raise self._refuse_quantity(quantity, f"can't be converted to {unit}, the unit of {setpoint.name}")
        if not setpoint.low <= value <= setpoint.high:
            bounds = f"{setpoint.low:g} to {setpoint.high:g} {setpoint.unit}".strip()
            raise self._create_refusal(f"{setpoint.name} = {value:g} is outside the trained range, {bounds}")
        return setpoint.name, value + 0.0  # -0.0 becomes 0.0

    def _choose_target(self, quantity: Quantity, probabilities: Floats, sources: list[tuple[Quantity, Floats]]) -> int:
        """A quantity with no words of its own has the target of the nearest of `sources`, or the one of its unit."""
        inherited = np.zeros_like(probabilities)
        indices = [index for index, item in enumerate(self._vocabulary.setpoints) if _fits_setpoint(quantity, item)]
        if sources := [source for source in sources if source[1].argmax() != INHERITED_TARGET]:
            inherited = min(sources, key=lambda source: abs(source[0].start - quantity.start))[1]
        elif len(indices) == 1:
            inherited[encode_target(indices[0])] = 1
        probabilities = probabilities + probabilities[INHERITED_TARGET] * inherited
        probabilities[INHERITED_TARGET] = 0
        if probabilities.max() < MIN_CONFIDENCE:
            raise self._refuse_quantity(quantity, "could be for more than one setpoint: name the one that you mean")
        return int(probabilities.argmax())

    def _decode_setpoints(self, quantities: list[Quantity], probabilities: ReaderProbabilities) -> dict[str, float]:
        for first, second in pairwise(quantities):
            if not self._sentence[first.end : second.start].strip(" -"):
                raise self._refuse_quantity(first, "runs into another number: give one number")
        roles = probabilities.roles.argmax(axis=1).tolist()
        rows = list(zip(quantities, roles, probabilities.roles[:, Role.VALUE], probabilities.targets, strict=True))
        retracted = [(quantity, targets) for quantity, role, _, targets in rows if role == Role.RETRACTED]
        values: dict[str, float] = {}
        for quantity, role, value_probability, targets in rows:
            if role in ROLE_REASONS:
                raise self._refuse_quantity(quantity, ROLE_REASONS[role])
            if _is_uncertain(value_probability) or (role == Role.VALUE and value_probability < MIN_CONFIDENCE):
                raise self._refuse_quantity(quantity, "may or may not be a new value: say it in other words")
            if role == Role.VALUE:
                target = self._choose_target(quantity, targets, retracted)
                name, value = self._convert_value(quantity, target, [other for other, _ in retracted])
                if values.setdefault(name, value) != value:
                    raise self._create_refusal(f"it gives {name} two values, {values[name]:g} and {value:g}")
        return values

    def _drop_dominated(self, probabilities: Floats) -> Floats:
        groups = {name: item.group for item in self._vocabulary.objectives for name in item.names}
        certain_groups = {
            group for group, value in zip(groups.values(), probabilities, strict=True) if value > DOMINANCE[1]
        }
        has_rival = np.array([group in certain_groups for group in groups.values()], dtype=bool)
        return np.where(has_rival & (probabilities < DOMINANCE[0]), 0.0, probabilities)

    def decode_reading(self, quantities: list[Quantity], probabilities: ReaderProbabilities) -> Reading:
        """Return the reading, or raise InstructionRefusedError."""
        if not probabilities.relevance >= MIN_RELEVANCE:
            raise self._create_refusal(
                f"it asks for nothing that was trained ({describe_vocabulary(self._vocabulary)})"
            )
        setpoints = self._decode_setpoints(quantities, probabilities)
        names = np.array(self._vocabulary.objective_names, dtype=object)
        objectives = self._drop_dominated(probabilities.objectives)
        for name, probability in zip(names, objectives, strict=True):
            if _is_uncertain(probability):
                raise self._create_refusal(f"it is unclear whether it asks for {name}: say it in other words")
        is_asked = objectives > 0.5
        excluded = names[(probabilities.excluded > 0.5) & ~is_asked]
        if not (setpoints or is_asked.any() or len(excluded)):
            raise self._create_refusal(f"it gives no value to follow ({describe_vocabulary(self._vocabulary)})")
        return Reading(
            text=self._text, objectives=tuple(names[is_asked]), excluded=tuple(excluded), setpoints=setpoints
        )
