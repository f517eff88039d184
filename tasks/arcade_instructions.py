"""What instructions set on `arcade`: the target pad, by its position or its width on any map, and the manner."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from lunar_pilot.core.episode import Instruction, InstructionValues, make_rng
from lunar_pilot.core.instructions import InstructionBinding, Objectives
from lunar_pilot.prompts.instructions import OBJECTIVES
from lunar_pilot.prompts.wordings.arcade import get_arcade_vocabulary
from lunar_pilot.prompts.wordings.sampler import sample_wording
from lunar_pilot.tasks.instructions import CHANGE_CHANCE, InstructionSpec
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.maps import Map
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, ArcadeEpisodeContext


def name_pads(terrain: Map) -> dict[str, int]:
    """Return the pad index for each name that denotes exactly one pad of `terrain`."""
    order = np.argsort([pad.centre for pad in terrain.pads]).tolist()
    names = {"left": order[0], "right": order[-1]}
    if len(order) % 2:
        names["middle"] = order[len(order) // 2]
    widths = [pad.right - pad.left for pad in terrain.pads]
    for name, width in (("widest", max(widths)), ("narrowest", min(widths))):
        if widths.count(width) == 1:
            names[name] = widths.index(width)
    return names


@dataclass(frozen=True, kw_only=True)
class ArcadeInstructionBinding(InstructionBinding):
    def get_objectives(self, context: ArcadeEpisodeContext) -> Objectives:
        # No sentence names "pad 3", but it is an alternative to the pads that a sentence rules out.
        pads = {f"pad {index}": index for index in range(len(context.map.pads))} | name_pads(context.map)
        pad_objectives: dict[str, InstructionValues] = {name: {"pad": index} for name, index in pads.items()}
        return pad_objectives | {manner: {"manner": manner} for manner in OBJECTIVES}

    def apply_values(self, context: ArcadeEpisodeContext, text: str, values: InstructionValues) -> ArcadeEpisodeContext:
        changes: dict[str, Any] = {}
        if "manner" in values:
            changes["objective"] = values["manner"] if values["manner"] in OBJECTIVES else None
        if "pad" in values:
            changes["target"] = context.map.pads[int(values["pad"])]
        if text not in ("", context.instructions[0]):
            changes["instructions"] = (text,)
        is_changed = any(getattr(context, name) != value for name, value in changes.items())
        return copy.replace(context, **changes) if is_changed else context

    def list_required_names(self, context: ArcadeEpisodeContext) -> tuple[str, ...]:
        return ("pad",) if len(context.map.pads) > 1 else ()


BINDING = ArcadeInstructionBinding(
    step_seconds=physics.STEP_SECONDS, option_names=("pad",), neutral_values={"pad": 0, "manner": "standard"}
)
INSTRUCTIONS = InstructionSpec(
    binding=BINDING,
    get_vocabulary=get_arcade_vocabulary,
    feature_names=("offset", "manner"),
    sentence_feature="order",
    default_reader="nano-instructed",
)


def _word_values(terrain: Map, values: InstructionValues, rng: np.random.Generator) -> str:
    """Draw a sentence for `values`, or return "" if its pad has no name."""
    objectives = [str(values["manner"])] if "manner" in values else []
    pad_names = [name for name, index in name_pads(terrain).items() if index == values["pad"]]
    if not pad_names:
        return ""
    return sample_wording(get_arcade_vocabulary(), [pad_names[rng.integers(len(pad_names))], *objectives], {}, rng)


def sample_instructions(config: ArcadeEpisodeConfig, change_at: tuple[float, float] | None) -> list[Instruction]:
    """Draw the instructions of an episode that ends with the target of `config`.

    Args:
        config: Its `manner`, if it has one, is that of every instruction.
        change_at: The range of times in seconds for a second instruction, or None for only one.
    """
    rng = make_rng("instructions", config.seed, config.pad)
    wording_rng = make_rng("wordings", config.seed, config.pad)
    schedule = [(0.0, config.pad)]
    if change_at and rng.random() < CHANGE_CHANCE:
        schedule = [(0.0, int(rng.integers(len(config.map.pads)))), (rng.uniform(*change_at), config.pad)]
    instructions = []
    for at, pad in schedule:
        manner = config.manner or (None, *OBJECTIVES)[rng.integers(len(OBJECTIVES) + 1)]
        values: InstructionValues = {"pad": pad} | ({"manner": manner} if manner else {})
        instructions.append(Instruction(text=_word_values(config.map, values, wording_rng), values=values, at=at))
    return instructions


def schedule_instructions(config: ArcadeEpisodeConfig, instructions: list[Instruction]) -> ArcadeEpisodeConfig:
    """Return `config` with `instructions`. The episode is scored on the last pad that they name."""
    instructions = sorted(instructions, key=lambda instruction: instruction.at)
    if not any(instruction.at == 0 and "pad" in instruction.values for instruction in instructions):
        instructions.insert(0, Instruction(text="", values={"pad": config.pad}))
    final_pad = [instruction.values["pad"] for instruction in instructions if "pad" in instruction.values][-1]
    update: dict[str, Any] = {"pad": final_pad, "instructions": tuple(instructions)}
    for instruction in (instruction for instruction in instructions if instruction.at == 0):
        update["order"] = instruction.text or update.get("order")
        update["manner"] = instruction.values.get("manner", update.get("manner", config.manner))
    return config.model_copy(update=update)
