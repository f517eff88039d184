"""A plant's objectives and wordings, and the instructions that its episodes draw."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field, InstanceOf

from lunar_pilot.core.episode import Instruction, InstructionValues, make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.instructions import InstructionBinding
from lunar_pilot.core.validation import lookup_by_name
from lunar_pilot.prompts.wordings.patterns import parse_pattern
from lunar_pilot.prompts.wordings.requests import round_setpoint
from lunar_pilot.prompts.wordings.sampler import sample_wording
from lunar_pilot.prompts.wordings.vocabulary import (
    NEGATED_NUMBER,
    NUMBER,
    ObjectiveWordings,
    SetpointWordings,
    Vocabulary,
)
from lunar_pilot.students.reader.quantities import find_quantities, normalize_sentence
from lunar_pilot.tasks.instructions import CHANGE_CHANCE, InstructionKeys
from lunar_pilot.worlds.plant_distribution import PlantDistribution, PlantEpisodeConfig, SetpointChange

IRRELEVANT_KEY = "irrelevant"  # in `wordings`: sentences to refuse
MAX_WORDING_LENGTH = 150  # characters

type Setpoints = Mapping[str, tuple[int, float, float]]  # the field's index, low and high, by name


@dataclass(frozen=True)
class PlantInstructions:
    vocabulary: Vocabulary
    binding: InstructionBinding

    @property
    def setpoint_names(self) -> set[str]:
        """The setpoints that some sentence can set."""
        return set(self.binding.numeric_names).union(*self.binding.objectives.values())

    def sample_instruction(self, at: float, is_complete: bool, rng: np.random.Generator) -> Instruction:
        """Draw an instruction. If `is_complete` it sets every setpoint, and otherwise one or more."""
        vocabulary = self.vocabulary
        candidates = [*vocabulary.setpoints, *vocabulary.objectives]
        objectives = []
        numbers = {}
        values: InstructionValues = {}
        for index in rng.permutation(len(candidates)).tolist():
            if isinstance(item := candidates[index], SetpointWordings):
                if item.name not in values:
                    values[item.name] = numbers[item.name] = round_setpoint(item, rng.uniform(item.low, item.high))
            elif not values.keys() & (objective_values := self.binding.objectives[item.names[0]]):
                objectives.append(item.names[0])
                values |= objective_values
            if not is_complete and rng.random() < 0.5:
                break
        return Instruction(text=sample_wording(vocabulary, objectives, numbers, rng), values=values, at=at)


def _clean_wording(name: str, wording: str) -> str:
    text = normalize_sentence(wording).rstrip(".!")
    try:
        parse_pattern(text)
    except ValueError as error:
        raise InputError(f"wordings: {name}: {error}") from None
    if not any(map(str.isalpha, text)) or len(text) > MAX_WORDING_LENGTH:
        raise InputError(
            f"wordings: {name}: {wording!r:.200} must have words, and up to {MAX_WORDING_LENGTH} characters"
        )
    return text


def _parse_setpoint_wording(name: str, unit: str, wording: str) -> str:
    """Return `wording` with one placeholder for the number and its unit. It may have had a number instead."""
    text = _clean_wording(name, wording)
    placeholders = list(re.finditer(r"\{(-?)\w*\}", text))
    if len(placeholders) == 1:
        text = text.replace(placeholders[0][0], "1")
    starts = [match.start() for match in placeholders]
    quantities = [item for item in find_quantities(text, [unit]) if not starts or item.start <= starts[0] < item.end]
    if len(quantities) != 1 or len(placeholders) > 1:
        raise InputError(f'wordings: {name}: {wording!r} needs exactly one {{}} for the number, as in "climb to {{}}"')
    placeholder = NEGATED_NUMBER if placeholders and placeholders[0][1] else NUMBER
    return f"{text[: quantities[0].start]}{placeholder}{text[quantities[0].end :]}".lower()


def _build_objective_wordings(binding: InstructionBinding, name: str, wordings: Sequence[str]) -> ObjectiveWordings:
    if placeholder_wordings := [wording for wording in wordings if "{" in wording]:
        raise InputError(
            f"wordings: {name}: an objective has no number, so {placeholder_wordings[0]!r} can't have {{}}"
        )
    setpoint_names = binding.objectives[name].keys()
    rivals = [
        other for other, values in binding.objectives.items() if values.keys() == setpoint_names and other != name
    ]
    return ObjectiveWordings(
        names=(name,),
        group=", ".join(sorted(setpoint_names)),
        wordings=tuple(_clean_wording(name, wording).lower() for wording in wordings),
        labels=re.sub(r"[\W_]+", " ", name),
        opposite=rivals[0] if len(rivals) == 1 and not setpoint_names & binding.numeric_names else None,
    )


def infer_objective_setpoints(
    objectives: Mapping[str, Mapping[str, float]], field_indices: Mapping[str, int]
) -> dict[str, tuple[int, float, float]]:
    """Return each field that an objective sets as a setpoint, with the range of the objectives' values."""
    setpoints = {}
    for name in dict.fromkeys(name for values in objectives.values() for name in values):
        field_values = [values[name] for values in objectives.values() if name in values]
        setpoints[name] = (
            lookup_by_name("field in objectives:", name, field_indices),
            min(field_values),
            max(field_values),
        )
    return setpoints


def build_plant_instructions(
    wordings: Mapping[str, Sequence[str]],
    objectives: Mapping[str, Mapping[str, float]],
    setpoints: Setpoints,
    units: Mapping[str, str],
    step_seconds: float,
) -> PlantInstructions:
    """Check a plant's `wordings` and `objectives` against its `setpoints`, or raise InputError."""
    for name, values in objectives.items():
        if name in (*setpoints, IRRELEVANT_KEY):
            raise InputError(f"objectives: the name {name!r} is a setpoint's or is reserved: rename it")
        if name not in wordings:
            raise InputError(f"wordings: give sample wordings for the objective {name}")
        for setpoint_name, value in values.items():
            _, low, high = setpoints[setpoint_name]
            if not low <= value <= high:
                raise InputError(
                    f"objectives: {name}: {setpoint_name} = {value:g} is outside its range, {low:g} to {high:g}"
                )
    if unknown_names := wordings.keys() - {*setpoints, *objectives, IRRELEVANT_KEY}:
        choices = ", ".join((*setpoints, *objectives)) or "declare `setpoints` or `objectives`"
        raise InputError(f"wordings: {min(unknown_names)!r} is neither a setpoint nor an objective: {choices}")
    numeric_names = tuple(name for name in setpoints if name in wordings)
    if not (numeric_names or objectives):
        raise InputError("wordings: give sample wordings for at least one setpoint or objective")
    binding = InstructionBinding(
        step_seconds=step_seconds,
        objectives={name: dict(values) for name, values in objectives.items()},
        numeric_names=numeric_names,
        observation_indices={name: index for name, (index, _, _) in setpoints.items()},
        neutral_values={name: (low + high) / 2 for name, (_, low, high) in setpoints.items()},
    )
    setpoint_wordings = []
    for name in numeric_names:
        _, low, high = setpoints[name]
        if low == high:
            raise InputError(f"wordings: the setpoint {name} has only the value {low:g}, so no sentence can change it")
        texts = tuple(_parse_setpoint_wording(name, units[name], wording) for wording in wordings[name])
        setpoint_wordings.append(SetpointWordings(name=name, unit=units[name], low=low, high=high, wordings=texts))
    vocabulary = Vocabulary(
        objectives=tuple(_build_objective_wordings(binding, name, wordings[name]) for name in objectives),
        setpoints=tuple(setpoint_wordings),
        irrelevant=tuple(_clean_wording(IRRELEVANT_KEY, text) for text in wordings.get(IRRELEVANT_KEY, ())),
    )
    return PlantInstructions(vocabulary, binding)


class InstructedPlantDistribution(InstructionKeys, PlantDistribution, frozen=True):
    """Adds instructions, whose values reach the environment as setpoint changes. `declared` is set from the `Plant`."""

    declared: InstanceOf[PlantInstructions] | None = Field(default=None, exclude=True)

    def _list_instructions(self, seed: int) -> list[Instruction]:
        if self.declared is None:
            return []
        if self.instructions or not self.instructed:
            return [instruction.resolve_values(self.declared.binding, None) for instruction in self.instructions]
        rng = make_rng("instructions", seed)
        instructions = [self.declared.sample_instruction(0.0, True, rng)]
        if self.instruction_change_at and rng.random() < CHANGE_CHANCE:
            instructions.append(self.declared.sample_instruction(rng.uniform(*self.instruction_change_at), False, rng))
        return instructions

    def sample_config(self, seed: int, target: None, label: str) -> PlantEpisodeConfig:
        config = super().sample_config(seed, target, label)
        if not (instructions := self._list_instructions(seed)):
            return config
        changes = [
            SetpointChange(name=name, value=float(value), at=instruction.at)
            for instruction in instructions
            for name, value in instruction.values.items()
        ]
        changes = sorted([*config.setpoint_changes, *changes], key=lambda change: change.at)
        return config.model_copy(update={"instructions": tuple(instructions), "setpoint_changes": tuple(changes)})
