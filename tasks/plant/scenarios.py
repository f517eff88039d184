"""A plant's episode distributions: its declared conditions, with the changes in a scenario file."""

from collections.abc import Callable
from typing import Any

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import lookup_by_name, translate_validation_errors
from lunar_pilot.tasks.instructions import CHANGE_CHANCE
from lunar_pilot.tasks.plant.instructions import InstructedPlantDistribution
from lunar_pilot.tasks.plant.validation import ValidatedPlant
from lunar_pilot.tasks.task import read_scenario_table
from lunar_pilot.worlds.faults import DEFAULT_PART
from lunar_pilot.worlds.plant_distribution import PlantDistribution, SetpointRange

SETPOINT_CHANGE_WINDOW = (0.2, 0.5)  # fractions of a typical episode


def build_declared_distribution(plant: ValidatedPlant, episode_seconds: float | None) -> PlantDistribution:
    """Return the declared noise, delay, setpoints and instructions, without faults.

    Args:
        plant: The plant.
        episode_seconds: The duration of a typical episode, or None to keep each setpoint constant.
    """
    changes = []
    window = None
    if episode_seconds is not None:
        window = SETPOINT_CHANGE_WINDOW[0] * episode_seconds, SETPOINT_CHANGE_WINDOW[1] * episode_seconds
    for name, (_, low, high) in plant.setpoints.items() if plant.definition.set_setpoint else ():
        if plant.instructions and name in plant.instructions.setpoint_names:
            continue
        changes.append(SetpointRange(name=name, value=(low, high)))
        if window:
            changes.append(changes[-1].model_copy(update={"at": window, "chance": CHANGE_CHANCE}))
    return InstructedPlantDistribution(
        declared=plant.instructions,
        instructed=bool(plant.instructions),
        instruction_change_at=window if plant.instructions else None,
        noise=float(plant.env_config.noise_std.any()),
        delay=plant.parameters.delay,
        setpoint_changes=tuple(changes),
        worst=plant.parameters.worst if plant.has_named_faults else {},
    )


def load_distribution(plant: ValidatedPlant, table: Any, source: str = "the recorded scenario") -> PlantDistribution:
    """Validate the keys of a scenario against the plant. Errors begin with `source`."""
    with translate_validation_errors(source):
        distribution = InstructedPlantDistribution.model_validate({**table, "declared": plant.instructions})
    for fault in distribution.faults:
        if fault.part != DEFAULT_PART and not plant.has_named_faults:
            raise InputError(f"{source}: {plant.definition} has one actuator, so leave `part` out")
        if fault.part != DEFAULT_PART:
            lookup_by_name(f"part in {source}:", fault.part, plant.faults)
    if distribution.noise and not plant.env_config.noise_std.any():
        raise InputError(f"{source}: noise multiplies the Plant's `noise`, and {plant.definition} declares none")
    if (distribution.instructed or distribution.instructions) and not plant.instructions:
        raise InputError(f"{source}: instructions need the Plant's `wordings`")
    changes = list(distribution.setpoint_changes)
    for name, value in (item for instruction in distribution.instructions for item in instruction.values.items()):
        with translate_validation_errors(source):
            changes.append(SetpointRange.model_validate({"name": name, "value": value}))
    for change in changes:
        if plant.definition.set_setpoint is None:
            raise InputError(f"{source}: setpoint_changes need the Plant's `setpoints` and `set_setpoint`")
        _, low, high = lookup_by_name(f"setpoint in {source}:", change.name, plant.setpoints)
        if change.value[0] < low or change.value[1] > high:
            raise InputError(f"{source}: the setpoint {change.name} is declared from {low:g} to {high:g} only")
    return distribution


def find_distribution(
    plant: ValidatedPlant, get_episode_seconds: Callable[[], float], scenario: str | None, map_name: str | None
) -> PlantDistribution:
    """Return the distribution for --scenario. Its keys replace the declared ones."""
    if map_name:
        raise InputError("--map is for the task arcade")
    table = read_scenario_table(scenario, {}) if scenario else {}
    if internal_keys := table.keys() & {"worst", "declared"}:
        raise InputError(f"{scenario}: {min(internal_keys)}: unknown key")
    draws_setpoints = plant.definition.set_setpoint is not None and "setpoint_changes" not in table
    if "setpoint_changes" in table:
        table = {"instructed": False} | table
    declared = build_declared_distribution(plant, get_episode_seconds() if draws_setpoints else None)
    return load_distribution(plant, declared.model_dump(exclude={"faults"}) | table, scenario or "")
