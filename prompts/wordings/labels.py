"""A generated sentence with its labels, and the bookkeeping that keeps them attached while it is composed."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

FIRST_MARKER = 0xE000  # a quantity is one private-use character until its sentence is complete
INHERITED_TARGET = 0  # of a quantity with no words of its own, as the second one in "climb to 2 m, sorry, 3 m"


class Role(IntEnum):
    """What a quantity does in its sentence."""

    VALUE = 0  # a setpoint's new value
    RETRACTED = 1  # negated or corrected
    REMARK = 2  # as in "unit 7, ..."
    RELATIVE = 3  # a change, as in "up by 1 m"
    UNUSABLE = 4  # a limit, a delay, one of two alternatives, or the measure of something else


def encode_target(setpoint_index: int, *, is_negated: bool = False) -> int:
    """Return the class of a quantity that gives a setpoint, or with `is_negated` the negative of one."""
    return 1 + 2 * setpoint_index + is_negated


def decode_target(target: int) -> tuple[int, bool]:
    """Invert `encode_target`."""
    return (target - 1) // 2, target % 2 == 0


class QuantityLabel(NamedTuple):
    role: Role
    target: int | None = None  # None if the quantity is not about a setpoint


class Mention(NamedTuple):
    """The span of a phrase that names `objectives`, or a setpoint's value if there are none."""

    span: range
    objectives: tuple[str, ...]
    is_retracted: bool


@dataclass
class LabelledSentence:
    text: str = ""
    is_relevant: bool = True
    objectives: set[str] = field(default_factory=set)  # that it asks for
    excluded: set[str] = field(default_factory=set)
    quantities: dict[int, QuantityLabel] = field(default_factory=dict)  # by the index in `text` of the first digit
    mentions: list[Mention] | None = None  # None if a phrase could not be located
    other_unit: str | None = None  # a unit in `text` that was chosen as one which no setpoint has


class SentenceBuilder:
    """Collects the labels of one sentence, in `label`."""

    def __init__(self) -> None:
        self.label = LabelledSentence()
        self._quantities: list[tuple[str, QuantityLabel]] = []  # by marker
        self._phrases: list[tuple[str, tuple[str, ...], bool]] = []

    def mark_quantity(self, text: str, role: Role, target: int | None = None) -> str:
        """Return the character that stands for the quantity `text`."""
        self._quantities.append((text, QuantityLabel(role, target)))
        return chr(FIRST_MARKER + len(self._quantities) - 1)

    def add_mention(self, phrase: str, objectives: tuple[str, ...], *, is_retracted: bool) -> None:
        """Record that the sentence has `phrase`."""
        self._phrases.append((phrase, objectives, is_retracted))

    def discard_labels(self) -> None:
        """Make the sentence an irrelevant one."""
        self.label = LabelledSentence(is_relevant=False)
        self._phrases = []

    def finish_sentence(self, text: str) -> LabelledSentence:
        """Replace the markers in `text` with their quantities, and return it with its labels."""
        label = self.label
        label.excluded -= label.objectives
        offsets = []
        for character in text:
            offsets.append(len(label.text))
            if 0 <= (index := ord(character) - FIRST_MARKER) < len(self._quantities):
                quantity, quantity_label = self._quantities[index]
                label.quantities[len(label.text) + quantity.startswith("-")] = quantity_label
                label.text += quantity
            else:
                label.text += character
        offsets.append(len(label.text))
        mentions = []
        for phrase, objectives, is_retracted in self._phrases:
            matches = list(re.finditer(rf"(?<!\w){re.escape(phrase)}(?!\w)", text))
            if len(matches) != 1:
                return label
            span = range(offsets[matches[0].start()], offsets[matches[0].end()])
            mentions.append(Mention(span, objectives, is_retracted))
        label.mentions = mentions
        return label
