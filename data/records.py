"""Rollout records: one table with a row per episode, and one with a row per step."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lunar_pilot.core.actions import are_equal
from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.records import Actions, FeatureMap, StepRecord, compute_regret
from lunar_pilot.data.files import write_atomically

FORMAT = {"format": "lunar-pilot records", "format_version": "2"}
ROW_GROUP_SIZE = 16_384
TIMING_COLUMNS = ["pilot_ms", "batch"]  # the only columns that differ from one run to the next


def to_list_array(matrix: NDArray[Any]) -> pa.Array:
    """Convert shape (row_count, width) to an Arrow array of lists."""
    row_count, width = matrix.shape
    return pa.ListArray.from_arrays(np.arange(row_count + 1, dtype=np.int32) * width, matrix.ravel())


def to_action_array(actions: Actions) -> pa.Array:
    """Convert actions to their stored form: an int16 index, or a list of int16 indices or float64 values."""
    actions = actions.astype(np.float64 if actions.dtype.kind == "f" else np.int16)
    return to_list_array(actions) if actions.ndim == 2 else pa.array(actions)


def get_column(table: pa.Table, name: str) -> NDArray[Any]:
    """Return the column `name`: shape (row_count,), or (row_count, width) for a column of lists."""
    values = table[name].combine_chunks()
    result: NDArray[Any]
    if pa.types.is_list(values.type):
        result = values.flatten().to_numpy().reshape(len(values), -1)
    else:
        result = values.to_numpy(zero_copy_only=False)
    return result


def get_optional_column(table: pa.Table, name: str) -> NDArray[Any] | None:
    """Like `get_column`, but None for a column with nulls, such as the costs of a teacher that gives none."""
    return None if table[name].null_count else get_column(table, name)


def get_struct_columns(table: pa.Table, name: str = "fields") -> FeatureMap:
    """Return each member of the struct column `name` as an array."""
    members = pa.Table.from_struct_array(table[name])
    return {member: get_column(members, member) for member in members.column_names}


def build_step_table(steps: Sequence[StepRecord], first_episode_index: int) -> pa.Table:
    """Build the rows of `decisions.parquet`, ordered by episode and then by step.

    Args:
        steps: Consecutive steps of one batch of episodes.
        first_episode_index: The number that the batch's first episode has in the run.
    """
    env_indices = np.concatenate([step.batch.env_indices for step in steps])
    order = np.argsort(env_indices, kind="stable")
    batch_sizes = [len(step.batch.env_indices) for step in steps]

    def gather_rows(get_values: Callable[[StepRecord], Any]) -> Any:
        return None if get_values(steps[0]) is None else np.concatenate([get_values(step) for step in steps])[order]

    def repeat_per_row(step_values: Sequence[float]) -> Any:
        return np.repeat(step_values, batch_sizes)[order]

    def to_array(values: NDArray[Any] | None, data_type: pa.DataType) -> pa.Array:
        if values is None:
            return pa.nulls(len(order), data_type)
        return to_list_array(values).cast(data_type) if values.ndim == 2 else pa.array(values, data_type)

    def to_struct_array(step_maps: Sequence[FeatureMap]) -> pa.Array:
        columns = {name: np.concatenate([values[name] for values in step_maps])[order] for name in step_maps[0]}
        columns = {name: to_list_array(values) if values.ndim == 2 else values for name, values in columns.items()}
        return pa.table(columns).to_struct_array() if columns else pa.nulls(len(order))

    teacher_actions = gather_rows(lambda step: step.teacher_output and step.teacher_output.action)
    action_costs = gather_rows(lambda step: step.teacher_output and step.teacher_output.costs)
    proposed_actions = gather_rows(lambda step: step.policy_output.action)
    executed = to_action_array(gather_rows(lambda step: step.shield_output.action))
    regrets = None
    if action_costs is not None:
        regrets = compute_regret(action_costs, teacher_actions)[np.arange(len(order)), proposed_actions]
        regrets[proposed_actions < 0] = np.nan
    prompts = None
    if steps[0].policy_output.prompts is not None:
        prompts = np.fromiter(chain.from_iterable(step.policy_output.prompts or () for step in steps), object)[order]

    return pa.table(
        {
            "flight": to_array(first_episode_index + env_indices[order], pa.int64()),
            "step": to_array(repeat_per_row([step.step for step in steps]), pa.int32()),
            "observation": to_array(gather_rows(lambda step: step.batch.observation), pa.list_(pa.float64())),
            "fields": to_struct_array([step.batch.features for step in steps]),
            "prompt": to_array(prompts, pa.string()),
            "teacher": to_array(None, executed.type) if teacher_actions is None else to_action_array(teacher_actions),
            "proposed": to_action_array(proposed_actions),
            "executed": executed,
            "source": to_array(gather_rows(lambda step: step.shield_output.source), pa.string()),
            "reason": to_array(gather_rows(lambda step: step.shield_output.reason), pa.string()),
            "regret": to_array(regrets, pa.float64()),
            "costs": to_array(action_costs, pa.list_(pa.float64())),
            "probabilities": to_array(
                gather_rows(lambda step: step.policy_output.probabilities), pa.list_(pa.float32())
            ),
            "diagnostics": to_struct_array([step.policy_output.diagnostics or {} for step in steps]),
            "pilot_ms": to_array(repeat_per_row([1e3 * step.seconds["pilot"] for step in steps]), pa.float32()),
            "batch": to_array(repeat_per_row(batch_sizes), pa.int16()),
        }
    )


def build_episode_table(
    configs: Sequence[EpisodeConfig], results: Sequence[Mapping[str, Any]], steps: pa.Table, first_episode_index: int
) -> pa.Table:
    """Build the rows of `flights.parquet`.

    Args:
        configs: One per episode of a batch.
        results: The simulator's, one per episode.
        steps: The batch's table from `build_step_table`.
        first_episode_index: The number that the batch's first episode has in the run.
    """
    env_indices = get_column(steps, "flight") - first_episode_index
    sources = get_column(steps, "source")
    is_vetoed = ~are_equal(get_column(steps, "proposed"), get_column(steps, "executed")) & (sources != "held")
    is_accepted = sources == "pilot"
    last_accepted = np.full(len(configs), -1)
    np.maximum.at(last_accepted, env_indices[is_accepted], get_column(steps, "step")[is_accepted])
    return pa.table(
        {
            "flight": first_episode_index + np.arange(len(configs)),
            "seed": [config.seed for config in configs],
            "pad": pa.array([config.target_index for config in configs], pa.int16()),
            "condition": [config.condition for config in configs],
            "fault": [config.get_min_strength() for config in configs],
            "fault_at": pa.array([config.get_first_fault_time() for config in configs], pa.float64()),
            "landed": [result["on_target"] for result in results],
            **{name: [result[name] for result in results] for name in results[0]},
            "decisions": np.bincount(env_indices),
            "vetoes": np.bincount(env_indices[is_vetoed], minlength=len(configs)),
            "unprotected": np.bincount(env_indices[sources == "unprotected"], minlength=len(configs)),
            "last_accepted": pa.array(last_accepted, mask=last_accepted < 0),
            "scenario": [config.model_dump_json() for config in configs],
        }
    )


def _write_parquet(sink: Any, tables: Iterable[pa.Table]) -> None:
    remaining_tables = iter(tables)
    first_table = next(remaining_tables)
    # Dictionary encoding only slows down the columns of measured numbers.
    flat_columns = [field.name for field in first_table.schema if not pa.types.is_nested(field.type)]
    dictionary_columns = [name for name in flat_columns if name != "prompt"]
    schema = first_table.schema.with_metadata(FORMAT)
    with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=dictionary_columns) as writer:
        for table in chain([first_table], remaining_tables):
            writer.write_table(table, row_group_size=ROW_GROUP_SIZE)


def serialize_parquet(table: pa.Table) -> bytes:
    sink = io.BytesIO()
    _write_parquet(sink, [table])
    return sink.getvalue()


def write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write one Parquet file from `tables`, which need not fit in memory together."""
    with write_atomically(path) as temporary_path:
        _write_parquet(temporary_path, tables)


def read_tables(paths: Iterable[Path], columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """Yield the `columns` of the Parquet files `paths`, one row group at a time."""
    for path in paths:
        with pq.ParquetFile(path) as file:
            for group_index in range(file.num_row_groups):
                yield file.read_row_group(group_index, columns)
