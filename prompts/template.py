"""A template is data: which fields, in what words and rounding, and the questions."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from lunar_pilot.core.actions import ActionCodec, Actuator, ContinuousCodec, DiscreteCodec, MultiDiscreteCodec
from lunar_pilot.core.records import HINT, Bools, FeatureMap
from lunar_pilot.core.validation import Name, Record
from lunar_pilot.prompts.history import HistoryFeature, parse_history_name

SEPARATOR = "; "
MAX_LEVELS = 100_000
INFERRED_TEMPLATE_NAME = "fields"  # its slots are "NAME {} UNIT"


class Slot(Record, frozen=True):
    """One phrase of the prompt: a number if it has a `range`, an index if it has `choices`, and otherwise text."""

    field: Name[str]
    text: str  # with {} for the value
    negative: str | None = None  # the text for a number below zero, which then loses its sign
    range: tuple[float, float] | None = None  # a number outside reads "under" or "over" that end
    decimals: int = Field(default=1, ge=-6, le=6)
    digits: int | None = Field(default=None, ge=1, le=9)  # the most significant digits kept
    choices: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _validate_phrases(self) -> Self:
        if self.text.count("{}") != 1 or (self.negative or "{}").count("{}") != 1:
            raise ValueError("the text needs exactly one {} for the value")
        if any(SEPARATOR.strip() in words for words in (self.text, self.negative or "", *(self.choices or ()))):
            raise ValueError(f"{SEPARATOR.strip()!r} separates the phrases, so a phrase can't hold one")
        if self.range and self.choices:
            raise ValueError("give a range or choices, not both")
        if self.range and not 2 <= (self.range[1] - self.range[0]) * 10.0**self.decimals <= MAX_LEVELS:
            raise ValueError(f"the range must hold between 2 and {MAX_LEVELS:,} steps of its last decimal")
        return self


class Question(Record, frozen=True):
    type: Literal["choice"] = "choice"
    instructions: str
    criteria: tuple[str, ...] = Field(min_length=2)
    # The task's name for each option, if the options are in other words.
    actions: tuple[str, ...] = Field(default=(), exclude_if=lambda actions: not actions)

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if len(set(self.criteria)) < len(self.criteria):
            raise ValueError("two options are the same")
        if self.actions and len(self.actions) != len(self.criteria):
            raise ValueError(f"actions has {len(self.actions)} names for {len(self.criteria)} options")
        return self

    def get_meanings(self) -> tuple[str, ...]:
        """Return the task's name for each option."""
        return self.actions or self.criteria


class Template(Record, frozen=True):
    """The action index counts through the questions' options in order, last question fastest."""

    name: str
    slots: tuple[Slot, ...] = Field(min_length=1)
    questions: dict[str, Question] = Field(min_length=1)
    # For continuous actions. The one question then lists each actuator's levels, end to end.
    actuators: tuple[Actuator, ...] = Field(default=(), exclude_if=lambda actuators: not actuators)
    # Whether each question is one part of a MultiDiscrete action.
    multi_discrete: bool = Field(default=False, exclude_if=lambda multi_discrete: not multi_discrete)
    # For a template file on a user's task: each feature's unit when the file was read.
    units: dict[str, str] = Field(default_factory=dict, exclude_if=lambda units: not units)
    # The features that are computed from earlier steps, by the name that slots give as their field.
    history: dict[Name[str], HistoryFeature] = Field(default_factory=dict, exclude_if=lambda history: not history)

    @model_validator(mode="after")
    def _validate_levels(self) -> Self:
        level_count = sum(actuator.level_count for actuator in self.actuators)
        if self.actuators and self.option_counts != (level_count,):
            raise ValueError(f"the actuators need one question with {level_count} options, not {self.option_counts}")
        return self

    @property
    def codec(self) -> ActionCodec:
        """Built on each access, so keep the result outside a loop."""
        if self.actuators:
            return ContinuousCodec(self.actuators)
        option_names = tuple(question.get_meanings() for question in self.questions.values())
        if self.multi_discrete:
            return MultiDiscreteCodec(tuple(self.questions), option_names)
        return DiscreteCodec(tuple(map(" ".join, itertools.product(*option_names))), question_sizes=self.option_counts)

    @property
    def option_counts(self) -> tuple[int, ...]:
        return tuple(len(question.criteria) for question in self.questions.values())

    @property
    def action_count(self) -> int:
        return math.prod(self.option_counts)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(slot.field for slot in self.slots))

    @property
    def input_names(self) -> tuple[str, ...]:
        """The task's own features that the slots read, directly or through their history."""
        names = (self.history[name].source_names if name in self.history else (name,) for name in self.feature_names)
        return tuple(dict.fromkeys(itertools.chain.from_iterable(names)))

    def define_history(self, field_names: Collection[str], codec: ActionCodec) -> Self:
        """Return a copy that also defines its standard history names, such as `previous_action` and `speed_change`.

        Args:
            field_names: The task's own features.
            codec: The task's actions.
        """
        features = {
            name: self.history.get(name) or parse_history_name(name, field_names, codec) for name in self.feature_names
        }
        return self.model_copy(update={"history": {name: feature for name, feature in features.items() if feature}})

    @property
    def uses_hint(self) -> bool:
        """Whether the prompt holds another policy's action, so that its student never acts alone."""
        return HINT in self.feature_names

    def get_units(self) -> dict[str, str]:
        """Return the unit in which each feature was given, as far as the template records it."""
        if self.name == INFERRED_TEMPLATE_NAME and not self.units:
            slots = (slot for slot in self.slots if slot.range and slot.field not in self.history)
            return {slot.field: slot.text.partition("{}")[2].strip() for slot in slots}
        return self.units

    def has_same_text(self, other: Template) -> bool:
        """Return whether `other` gives the same prompts and asks the same questions, in the same order."""
        questions = (list(template.get_laya_questions().items()) for template in (self, other))
        return (self.slots, self.history) == (other.slots, other.history) and next(questions) == next(questions)

    def find_clipped_values(self, features: FeatureMap) -> dict[str, Bools]:
        """For each feature that has a range, mark the values outside it. Arrays have shape (row_count,)."""
        return {
            slot.field: np.logical_or(features[slot.field] < slot.range[0], features[slot.field] > slot.range[1])
            for slot in self.slots
            if slot.range
        }

    def list_clipped_features(self, features: Mapping[str, Any]) -> tuple[str, ...]:
        """Name the features whose one value in `features` is outside its slot's range."""
        return tuple(name for name, is_clipped in self.find_clipped_values(features).items() if is_clipped)

    def get_laya_questions(self) -> dict[str, Any]:
        """Return the questions exactly as Laya's `predict` takes them."""
        return {
            name: question.model_dump(mode="json", exclude={"actions"}) for name, question in self.questions.items()
        }
