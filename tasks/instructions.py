"""The part of instructions that all tasks share: what a task declares, and the scenario keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from lunar_pilot.core.episode import Instruction, InstructionValues
from lunar_pilot.core.instructions import InstructionBinding, Reading
from lunar_pilot.core.validation import Record
from lunar_pilot.prompts.template import Template
from lunar_pilot.prompts.wordings.vocabulary import Vocabulary
from lunar_pilot.worlds.faults import TimeBounds

MAX_INSTRUCTION_COUNT = 100  # in one episode
CHANGE_CHANCE = 0.5  # that a drawn instruction is followed by a second one


@dataclass(frozen=True, kw_only=True)
class InstructionSpec:
    binding: InstructionBinding
    get_vocabulary: Callable[[], Vocabulary]
    feature_names: tuple[str, ...]  # those that a student must read, or else `sentence_feature`, to obey
    sentence_feature: str | None = None  # the feature that holds the sentence itself
    default_reader: str | None = None  # the bundled checkpoint whose reader serves a policy that has none

    def list_missing_features(self, template: Template) -> list[str]:
        """Name the features that instructions change and that `template` doesn't show."""
        if self.sentence_feature in template.feature_names:
            return []
        return [name for name in self.feature_names if name not in template.feature_names]


class GivenInstruction(Record, frozen=True):
    """An instruction for every episode. Its true values are those of `reading`, updated with `values`."""

    text: str
    at: float = Field(default=0.0, ge=0)
    values: InstructionValues = Field(default_factory=dict)
    reading: Reading | None = None

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        if not (self.values or self.reading):
            raise ValueError("give `values`, which the teacher gets and the episode is scored on")
        return self

    def resolve_values(self, binding: InstructionBinding, context: Any) -> Instruction:
        """Return the instruction as the episode `context` gets it."""
        read_values = binding.resolve_reading(self.reading, context) if self.reading else {}
        return Instruction(text=self.text, values=read_values | self.values, at=self.at)


class InstructionKeys(Record, frozen=True):
    """The scenario keys for instructions. One at its default is not stored, so that older programs read the rest."""

    instructed: bool = Field(default=False, exclude_if=lambda value: not value)  # each episode draws an instruction
    # The time of a second drawn instruction, which half of the episodes get.
    instruction_change_at: TimeBounds | None = Field(default=None, exclude_if=lambda value: value is None)
    instructions: tuple[GivenInstruction, ...] = Field(
        default=(), max_length=MAX_INSTRUCTION_COUNT, exclude_if=lambda value: not value
    )
