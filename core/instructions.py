"""Instructions in words: what a reader finds in a sentence, and the values that this gives an episode."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from pydantic import Field

from lunar_pilot.core.episode import TIME_TOLERANCE, EpisodeContext, Instruction, InstructionValues
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.core.validation import Record

type Objectives = Mapping[str, InstructionValues]  # the values that each objective sets, by its name


class InstructionRefusedError(InputError):
    """A sentence has no single trained meaning.

    Attributes:
        text: The sentence.
        reason: Why it was refused.
    """

    def __init__(self, text: str, reason: str) -> None:
        super().__init__(text, reason)
        self.text = text
        self.reason = reason

    def __str__(self) -> str:
        shortened = self.text if len(self.text) <= 100 else f"{self.text[:100]}..."
        return f"the instruction {shortened!r} is refused: {self.reason}"


class Reading(Record, frozen=True):
    """What a reader found in one sentence."""

    text: str
    objectives: tuple[str, ...] = ()  # those that it asks for
    excluded: tuple[str, ...] = ()  # the objectives that it negates or retracts
    setpoints: dict[str, float] = Field(default_factory=dict)  # in their declared units


class InstructionReader(Protocol):
    def read_instruction(self, text: str, /) -> Reading:
        """Interpret `text`, or raise InstructionRefusedError."""

    def load_networks(self) -> object:
        """Do now whatever would make the first `read_instruction` slow."""


def describe_values(values: InstructionValues) -> str:
    """Return text such as "height = 2.3, pace = 1"."""
    return ", ".join(
        f"{name} = {value if isinstance(value, str) else f'{value:.6g}'}" for name, value in values.items()
    )


def find_step_index(seconds: float, step_seconds: float) -> int:
    """Return the first step that begins at or after `seconds`."""
    return math.ceil((seconds - TIME_TOLERANCE) / step_seconds)


@dataclass(frozen=True, kw_only=True)
class InstructionBinding:
    """Where a task keeps the values that instructions set. This class keeps them in fields of the observation."""

    step_seconds: float
    objectives: Objectives = field(default_factory=dict)
    numeric_names: tuple[str, ...] = ()  # the setpoints that a sentence can give as a number
    observation_indices: Mapping[str, int] = field(default_factory=dict)
    # In a simulated episode, a student gets one of these if it fails to read a first value.
    neutral_values: InstructionValues = field(default_factory=dict)
    option_names: tuple[str, ...] = ()  # the arguments of `Controller.reset` that an instruction can supply

    def get_objectives(self, context: Any, /) -> Objectives:
        """Return the objectives that the episode `context` offers."""
        return self.objectives

    def apply_values(self, context: Any, text: str, values: InstructionValues, /) -> EpisodeContext:
        """Return `context` after the instruction `text`, or that same object if it holds none of `values`."""
        unchanged: EpisodeContext = context
        return unchanged

    def list_required_names(self, context: Any, /) -> tuple[str, ...]:
        """Return those of `option_names` without which the episode `context` has no goal."""
        return ()

    def resolve_reading(self, reading: Reading, context: Any) -> InstructionValues:
        """Return the values that `reading` sets in the episode `context`, or raise InstructionRefusedError."""
        objectives = self.get_objectives(context)
        values: InstructionValues = dict(reading.setpoints)
        sources = {name: f"{value:g}" for name, value in reading.setpoints.items()}
        for objective in reading.objectives:
            if objective not in objectives:
                raise InstructionRefusedError(reading.text, f"it asks for {objective}, which this episode doesn't have")
            for name, value in objectives[objective].items():
                if values.setdefault(name, value) != value:
                    reason = f"it asks for both {sources[name]} and {objective}, which give {name} different values"
                    raise InstructionRefusedError(reading.text, reason)
                sources[name] = objective
        for objective in reading.excluded:
            if objective in objectives and not objectives[objective].keys() & values.keys():
                values |= self._find_only_alternative(reading, objective, objectives)
        if not values:
            raise InstructionRefusedError(reading.text, "it names no objective and no setpoint")
        return values

    def _find_only_alternative(self, reading: Reading, objective: str, objectives: Objectives) -> InstructionValues:
        names = objectives[objective].keys()
        excluded_values = [objectives.get(name) for name in reading.excluded]
        alternatives = [
            other for other in objectives.values() if other.keys() == names and other not in excluded_values
        ]
        if not alternatives or names & self.numeric_names or any(other != alternatives[0] for other in alternatives):
            raise InstructionRefusedError(reading.text, f"it rules out {objective}, but doesn't say what to do instead")
        return alternatives[0]


class InstructionTracker:
    """Applies the instructions of a batch of episodes when they are due.

    Args:
        binding: The task's.
        reader: Interprets sentences. None if the policy can't follow them.
        reads_schedule: Whether the policy gets only the sentence of a scheduled instruction, and not its values.

    Attributes:
        true_contexts: The episodes' contexts with the values that were meant, for the teacher.
        read_contexts: Those with the values that were read, for every other component.
        is_active: Whether the current episodes have any scheduled instruction.
    """

    def __init__(
        self, binding: InstructionBinding, reader: InstructionReader | None = None, *, reads_schedule: bool = False
    ) -> None:
        self.binding = binding
        self.reader = reader
        self.reads_schedule = reads_schedule
        self.reset(())

    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        self.true_contexts = list(contexts)
        self.read_contexts = list(contexts)
        self._step_index = 0
        self._read_values: list[InstructionValues] = [{} for _ in contexts]
        self._overrides: dict[int, Floats] = {}  # by observation index, shape (episode_count,); NaN for none
        self._schedule: dict[int, list[tuple[int, Instruction]]] = defaultdict(list)  # by step
        for env_index, context in enumerate(contexts):
            for instruction in context.instruction_schedule:
                step_index = find_step_index(instruction.at, self.binding.step_seconds)
                self._schedule[step_index].append((env_index, instruction))
        self.is_active = bool(self._schedule)

    def advance_step(self) -> bool:
        """Apply the instructions that are due at this step. Returns whether any context changed."""
        due = self._schedule.pop(self._step_index, ())
        self._step_index += 1
        changes = [
            self.apply_values(env_index, instruction.text, instruction.values, self._read(env_index, instruction))
            for env_index, instruction in due
        ]
        return any(changes)

    def _read(self, env_index: int, instruction: Instruction) -> InstructionValues:
        if not (self.reader and self.reads_schedule and instruction.text):
            return instruction.values
        unknown_names = instruction.values.keys() - self._read_values[env_index].keys()
        values = {name: value for name, value in self.binding.neutral_values.items() if name in unknown_names}
        try:
            reading = self.reader.read_instruction(instruction.text)
            return values | self.binding.resolve_reading(reading, self.read_contexts[env_index])
        except InstructionRefusedError:
            return values

    def apply_values(
        self, env_index: int, text: str, true_values: InstructionValues, read_values: InstructionValues
    ) -> bool:
        """Give one episode the instruction `text`. Returns whether either of its contexts changed."""
        self._read_values[env_index] |= read_values
        for name, value in read_values.items():
            if self.reads_schedule and name in self.binding.observation_indices:
                no_overrides = np.full(len(self.true_contexts), np.nan)
                self._overrides.setdefault(self.binding.observation_indices[name], no_overrides)[env_index] = value
        is_changed = False
        for contexts, values in ((self.true_contexts, true_values), (self.read_contexts, read_values)):
            previous = contexts[env_index]
            contexts[env_index] = self.binding.apply_values(previous, text, values)
            is_changed |= contexts[env_index] is not previous
        return is_changed

    def override_observations(self, env_indices: Ints, observations: Floats) -> Floats:
        """Replace the true setpoints in `observations`, shape (batch_size, observation_size), with those read."""
        if not self._overrides:
            return observations
        observations = observations.copy()
        for index, column in self._overrides.items():
            values = column[env_indices]
            np.copyto(observations[:, index], values, where=~np.isnan(values))
        return observations

    def read_instruction(self, text: Any) -> Reading:
        """Interpret a user's sentence, or raise InputError."""
        if self.reader is None:
            raise InputError(
                "this pilot has no slot for an instruction, or no reader: on arcade use nano-instructed, and for a"
                " student of a plant with `wordings` run `lunar-pilot train-reader`"
            )
        if not isinstance(text, str):
            raise InputError(f"an instruction must be text, not {text!r:.100}")
        return self.reader.read_instruction(text)
