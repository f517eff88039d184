"""Episode records as the viewer reads them: JSON columns, rounded to the precision that is shown."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lunar_pilot.core.actions import are_equal, is_valid
from lunar_pilot.core.episode import EpisodeConfig, Instruction
from lunar_pilot.core.instructions import describe_values, find_step_index
from lunar_pilot.core.records import Floats
from lunar_pilot.data.records import get_column, get_optional_column, get_struct_columns
from lunar_pilot.tasks.rendering import LanderState, RenderConfig, SceneJson, TaskDescription

PATH_POINT_COUNT = 4
PATH_UNITS_PER_SIZE = 10  # as in web/scene.js
NOISE_DECIMALS = 6  # a live value is rounded by itself, so without this a level lander's tilt would read 8e-18
MAX_EXTRA_COST = 1e15
POSE_COLUMNS = ("x", "y", "tilt")

type StepColumns = dict[str, list[Any]]  # web/episode.js turns them into rows


class InstructionJson(TypedDict):
    step: int  # the first at which it applies
    text: str
    meaning: str


class EpisodeHeader(TypedDict):
    instructions: list[InstructionJson]
    shield: str
    extra_inputs: str | None
    scene: SceneJson | None


class EpisodeEnding(TypedDict):
    final_state: dict[str, float] | None
    outcome: NotRequired[str]  # absent while a live episode runs
    succeeded: NotRequired[bool]


def round_column(values: NDArray[Any], digit_count: int = 4) -> list[Any]:
    """Round floats to `digit_count` significant digits of the largest one. Non-finite values become None."""
    rounded: NDArray[Any] = values
    if values.dtype.kind == "f":
        is_finite = np.isfinite(values)
        max_magnitude = np.abs(values[is_finite]).max(initial=0.0) or 1.0
        rounded = values.astype(float).round(digit_count - 1 - math.floor(math.log10(max_magnitude)))
        if not is_finite.all():
            rounded = np.where(is_finite, rounded, np.array(None))
    return list(rounded.tolist())


def _round_each(values: NDArray[Any], digit_count: int) -> list[Any]:
    """Round each scalar to its own `digit_count` significant digits, for values that span many magnitudes."""
    if values.ndim > 1 or values.dtype.kind != "f":
        return round_column(values, digit_count)
    return [float(f"{value:.{digit_count}g}") if math.isfinite(value) else None for value in values.tolist()]


def _compute_extra_costs(costs: Floats) -> list[Any]:
    """Return each action's cost above the lowest: to three decimals for a near tie, and to none for a crash."""
    excess = (costs - costs.min(axis=1, keepdims=True)).clip(max=MAX_EXTRA_COST)
    thresholds = [excess < 0.1, excess < 1, excess < 10]
    rounded = np.select(thresholds, [excess.round(3), excess.round(2), excess.round(1)], excess.round())
    return list(np.where(np.isfinite(rounded), rounded, np.array(None)).tolist())


def _encode_actions(actions: NDArray[Any]) -> list[Any]:
    """Round each actuator's values to its own scale. An invalid action's values become None, or stay NO_ACTION."""
    if actions.dtype.kind != "f":
        return list(actions.tolist())
    return list(zip(*map(round_column, actions.T), strict=True))


def encode_paths(render: RenderConfig, trajectories: Floats, observations: Floats) -> list[list[int]]:
    """Reduce predicted trajectories to a few points each, relative to the lander.

    Args:
        render: Gives the lander's position and size.
        trajectories: Shape (batch_size, point_count, 2).
        observations: Where each trajectory starts, shape (batch_size, observation_size).
    Returns:
        For each trajectory, PATH_POINT_COUNT (x, y) pairs end to end, in 1/PATH_UNITS_PER_SIZE of the lander's size.
    """
    point_indices = np.linspace(0, trajectories.shape[1] - 1, PATH_POINT_COUNT + 1).astype(int)[1:]
    offsets = trajectories[:, point_indices] - render.compute_states(observations)[:, None, :2]
    scaled_offsets = (offsets * PATH_UNITS_PER_SIZE / render.size).round().astype(int)
    return list(scaled_offsets.reshape(len(trajectories), -1).tolist())


def _encode_state_columns(task: TaskDescription, config: EpisodeConfig, steps: pa.Table) -> StepColumns:
    # The first estimated part is shown even with no fault, because the live lab can add one at any time.
    fault_parts = dict.fromkeys([*list(task.report.estimates)[:1], *(fault.part for fault in config.faults)])
    times = get_column(steps, "step") * task.step_seconds
    columns = {f"strength:{part}": round_column(100 * config.compute_strengths(part, times), 3) for part in fault_parts}

    plotted_names = task.render.readouts if task.render else task.features
    shown_names = [*plotted_names, *(task.report.estimates.get(part) for part in fault_parts)]
    features = {name: values for name, values in get_struct_columns(steps).items() if name in shown_names}
    if task.render:
        features = {name: values.round(NOISE_DECIMALS) for name, values in features.items()}
        states = task.render.compute_states(get_column(steps, "observation")).round(NOISE_DECIMALS)
        columns |= {name: round_column(states[:, LanderState._fields.index(name)]) for name in POSE_COLUMNS}
    # A plant can vary by a small fraction of its offset, as a temperature in kelvin does.
    digit_count = 4 if task.render else 6
    return columns | {f"feature:{name}": round_column(values, digit_count) for name, values in features.items()}


def encode_steps(task: TaskDescription, config: EpisodeConfig, steps: pa.Table) -> StepColumns:
    """Convert consecutive rows of one episode's step table to the viewer's columns. Empty columns are left out."""
    proposed = get_column(steps, "proposed")
    executed = get_column(steps, "executed")
    columns = _encode_state_columns(task, config, steps)
    columns["proposed"] = _encode_actions(proposed)
    columns["executed"] = _encode_actions(executed)
    columns["vetoed"] = (~are_equal(proposed, executed)).astype(int).tolist()
    if (teacher := get_optional_column(steps, "teacher")) is not None and is_valid(teacher).any():
        columns["teacher"] = _encode_actions(teacher)
    for name in ("source", "reason", "prompt"):
        if steps[name].null_count < len(steps):
            columns[name] = steps[name].to_pylist()
    if "pilot_ms" in steps.column_names:
        columns["policy_ms"] = _round_each(get_column(steps, "pilot_ms"), 2)
        columns["batch_size"] = steps["batch"].to_pylist()
    if (probabilities := get_optional_column(steps, "probabilities")) is not None:
        columns["probabilities"] = round_column(100 * probabilities, 3)
    if (costs := get_optional_column(steps, "costs")) is not None:
        columns["best_cost"] = _round_each(costs.min(axis=1), 3)
        columns["extra_costs"] = _compute_extra_costs(costs)
    if not pa.types.is_null(steps["diagnostics"].type):
        for name, values in get_struct_columns(steps, "diagnostics").items():
            columns[f"diagnostic:{name}"] = _round_each(values, 3)
    return columns


def encode_instruction(task: TaskDescription, instruction: Instruction) -> InstructionJson:
    step_index = find_step_index(instruction.at, task.step_seconds)
    return {"step": step_index, "text": instruction.text, "meaning": describe_values(instruction.values)}


def encode_header(task: TaskDescription, config: EpisodeConfig, shield: str, extra_inputs: str | None) -> EpisodeHeader:
    """Return what the viewer needs before an episode's first step."""
    scene = task.render.build_scene(config).to_json() if task.render else None
    instructions = [encode_instruction(task, instruction) for instruction in config.instructions if instruction.text]
    return {"instructions": instructions, "shield": shield, "extra_inputs": extra_inputs, "scene": scene}


def encode_lander_state(task: TaskDescription, observation: Any) -> dict[str, float] | None:
    """Return one observation's LanderState by field name, or None if the task has no scene."""
    if not task.render:
        return None
    state = task.render.compute_states(np.array([observation]))[0]
    return LanderState(*state.round(3).tolist())._asdict()


def encode_ending(task: TaskDescription, result: Mapping[str, Any]) -> EpisodeEnding:
    """Return an episode's outcome. `result` is a simulator's episode result, or a row of flights.parquet."""
    succeeded = bool(result["on_target"])
    return {
        "outcome": task.describe_outcome(result["outcome"], succeeded),
        "succeeded": succeeded,
        "final_state": encode_lander_state(task, result["final_state"]),
    }


def encode_task(task: TaskDescription) -> dict[str, Any]:
    """Return the `task` object that the viewer's modules read."""
    lander = task.render and {
        "size": task.render.size,
        "flames": task.render.flames,
        "readouts": task.render.readouts,
        "landing_rule": task.report.success_rule,
        "landing_limits": [limit._asdict() for limit in task.render.landing_limits],
    }
    return {
        "name": task.name,
        "step_seconds": task.step_seconds,
        "features": task.features,
        "actions": task.action_names,
        "actuators": [asdict(actuator) for actuator in task.actuators],
        "estimates": task.report.estimates,
        "limits": task.report.get_safe_limits(),
        "lander": lander,
    }
