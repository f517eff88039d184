"""What `--scenario` and `--map` mean on `arcade`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from lunar_pilot.core.episode import Instruction, make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import Name, normalize_name, translate_validation_errors
from lunar_pilot.prompts.instructions import OBJECTIVES, sample_instruction
from lunar_pilot.tasks.arcade_instructions import BINDING, sample_instructions, schedule_instructions
from lunar_pilot.tasks.instructions import InstructionKeys
from lunar_pilot.tasks.task import read_scenario_table
from lunar_pilot.worlds.arcade.distribution import ArcadeDistribution
from lunar_pilot.worlds.arcade.maps import MAPS, Map, read_map
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, Objective

NAMED_SCENARIOS: dict[str, dict[str, Any]] = {
    "classic": {},
    "ridges": {"map": "ridges"},
    "random-maps": {"map": "random"},
    "anywhere": {"start": "anywhere"},
    "random-anywhere": {"map": "random", "start": "anywhere"},
    "gradual": {"faults": [{"strength": (0.4, 0.7), "at": (0, 30), "over": (10, 30)}]},
    "repeated": {"faults": [{"strength": (0.6, 0.8), "at": (0, 20)}, {"strength": (0.4, 0.5), "at": (25, 55)}]},
    "weak-turn": {"faults": [{"part": "turn", "strength": (0.3, 0.6), "at": (0, 30)}]},
    "noise": {"noise": 1},
    "delay": {"delay": 1},
    "low-fuel": {"fuel": 40},
    "instructions": {"start": "middle", "instructed": True},
    "changed-instructions": {"start": "middle", "instructed": True, "instruction_change_at": (2, 30)},
    "random-instructions": {"map": "random", "start": "anywhere", "instructed": True, "instruction_change_at": (2, 60)},
    "orders": {"start": "middle", "orders": "training"},
    "reworded-orders": {"start": "middle", "orders": "training", "wordings": 60},
    "unseen-orders": {"start": "middle", "orders": "unseen"},
}


class InstructedDistribution(InstructionKeys, ArcadeDistribution, frozen=True):
    """Adds instructions in plain language, which the simulator does not use."""

    orders: Name[Literal["training", "unseen"]] | None = None  # the set of paraphrases that each episode samples from
    wordings: int = Field(default=1, ge=1, le=1000)  # paraphrases sampled per episode, used in rotation
    instruction: None = Field(default=None, exclude=True)  # formats 1 and 2 store this key
    manner: Name[Objective] | None = None

    @model_validator(mode="after")
    def _validate_instructions(self) -> Self:
        if self.orders and self.map != MAPS["classic"]:
            raise ValueError("orders name the pads of the map classic, so they can't be given on another")
        for instruction in self.instructions:
            for name, value in instruction.values.items():
                if value not in {"pad": self.pads, "manner": OBJECTIVES}.get(name, ()):
                    raise ValueError(f"instructions: {name} = {value!r} is neither a pad's index nor a manner")
        return self

    def sample_config(self, seed: int, pad: int, label: str) -> ArcadeEpisodeConfig:
        config = super().sample_config(seed, pad, label).model_copy(update={"manner": self.manner})
        instructions = []
        if self.instructions:
            context = config.create_context()
            instructions = [instruction.resolve_values(BINDING, context) for instruction in self.instructions]
        elif self.orders:
            rng = make_rng("order", seed, pad)
            manner = self.manner or OBJECTIVES[rng.integers(len(OBJECTIVES))]
            texts = [sample_instruction(self.orders, pad, manner, rng) for _ in range(self.wordings)]
            instructions = [Instruction(text=texts[0], values={"pad": pad, "manner": manner})]
            config = config.model_copy(update={"rewordings": tuple(texts[1:])})
        elif self.instructed:
            instructions = sample_instructions(config, self.instruction_change_at)
        return schedule_instructions(config, instructions) if instructions else config


def resolve_map(name: str, directory: Path = Path()) -> Map | Literal["random"]:
    """Return the built-in map `name`, "random", or the map in the TOML file `name`, relative to `directory`."""
    if normalize_name(name) == "random":
        return "random"
    if normalize_name(name) in MAPS:
        return MAPS[normalize_name(name)]
    if not (path := directory / name.strip()).is_file():
        raise InputError(f"unknown map {name!r}: choose from {', '.join(MAPS)}, random, or give a TOML file")
    return read_map(path)


def resolve_distribution(name: str, map_name: str | None = None) -> InstructedDistribution:
    """Return the built-in scenario or the scenario file `name`. `map_name` replaces its map."""
    path = Path(name)
    table = read_scenario_table(name, NAMED_SCENARIOS)
    if "points" in table:
        raise InputError(f"{path} is a map: give it with --map, or name it as `map` in a scenario file")
    if map_name:
        table["map"] = resolve_map(map_name)
    elif isinstance(table.get("map"), str):
        table["map"] = resolve_map(table["map"], path.parent)
    elif isinstance(table.get("map"), dict):
        table["map"] = {"name": path.stem, **table["map"]}
    with translate_validation_errors(name if name != "classic" else map_name):
        return InstructedDistribution.model_validate(table)
