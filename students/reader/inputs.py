"""A sentence as the reader's encoder gets it. Each number becomes one fixed digit, so no network sees a value."""

from dataclasses import dataclass

from lunar_pilot.prompts.wordings.vocabulary import Vocabulary
from lunar_pilot.students.reader.quantities import Quantity, convert_quantity, find_quantities

NUMBER_TOKEN = "2"


@dataclass(frozen=True)
class MaskedSentence:
    text: str
    quantities: list[Quantity]  # their spans are in the original sentence
    offsets: list[int]  # the index in `text` of each quantity's NUMBER_TOKEN
    source_indices: list[int]  # for each character of `text`, its index in the original sentence


def mask_quantities(sentence: str, vocabulary: Vocabulary) -> MaskedSentence:
    """Replace each quantity in `sentence`. A unit that converts to a setpoint's unit is replaced by that one."""
    units = [setpoint.unit for setpoint in vocabulary.setpoints]
    quantities = find_quantities(sentence, units) if units else []
    text = ""
    offsets = []
    source_indices: list[int] = []
    end = 0
    for quantity in quantities:
        matching_units = (unit for unit in units if unit and convert_quantity(1.0, quantity.unit, unit) is not None)
        unit = quantity.unit and next(matching_units, quantity.unit)
        replacement = f" {NUMBER_TOKEN} {unit} "
        text += sentence[end : quantity.start]
        offsets.append(len(text) + 1)
        text += replacement
        source_indices += [*range(end, quantity.start), *[quantity.end - 1] * len(replacement)]
        end = quantity.end
    return MaskedSentence(text + sentence[end:], quantities, offsets, [*source_indices, *range(end, len(sentence))])
