"""Running an episode set in shards. Each is stored when it ends, so memory is bounded and a rerun skips it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.interfaces import VectorSimulator
from lunar_pilot.core.progress import create_progress_bar
from lunar_pilot.core.records import StepRecord
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.data.files import write_bytes
from lunar_pilot.data.records import build_episode_table, build_step_table, read_tables, serialize_parquet
from lunar_pilot.pipeline.episodes import EpisodeSet
from lunar_pilot.students.distributed import DistributedState
from lunar_pilot.tasks.task import Task

MAX_BATCH_SIZE = 256  # the most episodes that are stepped together
MIN_SHARD_COUNT = 8  # for a large episode set, so that workers finish at nearly the same time
SERIAL_SHARD_SIZE = 16  # episodes in a shard, on a task that runs one at a time

# From the index of a shard's first episode and its step table: the tables to store, by path.
type StepWriter = Callable[[int, pa.Table], Mapping[Path, pa.Table]]


def discard_steps(first_episode_index: int, steps: pa.Table) -> Mapping[Path, pa.Table]:
    """A `StepWriter` for runs of which only the outcomes are needed."""
    return {}


def run_episode_batch(
    simulator: VectorSimulator,
    episode_set: EpisodeSet,
    first_episode_index: int,
    controller: Controller,
    on_step: Callable[[StepRecord], None] | None = None,
) -> tuple[pa.Table, pa.Table]:
    """Run all of `episode_set` together, and call `on_step` after each step. Returns the episode and step tables."""
    configs = episode_set.sample_configs()
    steps = []
    for step in run_episodes(simulator, configs, controller):
        steps.append(step)
        if on_step:
            on_step(step)
    step_table = build_step_table(steps, first_episode_index)
    return build_episode_table(configs, simulator.get_episode_results(), step_table, first_episode_index), step_table


@dataclass(frozen=True)
class RolloutShards:
    """The files of a run. A shard is named after its first episode."""

    directory: Path

    def get_path(self, table_name: str, first_episode_index: int) -> Path:
        return self.directory / f"{table_name}-{first_episode_index:07}.parquet"

    def iter_episode_tables(self) -> Iterator[pa.Table]:
        return read_tables(sorted(self.directory.glob("flights-*.parquet")))

    def read_outcomes(self) -> pa.Table:
        """Return every episode's row, without the large columns."""
        return pa.concat_tables(table.drop_columns(["scenario", "final_state"]) for table in self.iter_episode_tables())

    def iter_step_tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        return read_tables(sorted(self.directory.glob("decisions-*.parquet")), columns)


@dataclass(frozen=True)
class ParallelConfig:
    """Under a launcher, each process runs its part of an episode set. Otherwise the worker pool does."""

    worker_pool: WorkerPool = field(default_factory=WorkerPool)
    distributed_state: DistributedState = field(default_factory=DistributedState)


def _update_progress_bar(progress_bar: Any, step: StepRecord) -> None:
    # A batch's episodes all end late, and with a large student their count alone would look stuck.
    progress_bar.set_postfix_str(f"step {step.step + 1}", refresh=False)
    progress_bar.update(int(step.transition.done.sum()))


def _run_shard(
    create_simulator: Callable[[], VectorSimulator],
    batch_size: int,
    controller: Controller,
    shards: RolloutShards,
    step_writer: StepWriter | None,
    job: tuple[int, EpisodeSet],
    progress_bar: Any = None,
) -> tuple[int, dict[Path, bytes]]:
    """Returns the number of episodes that the bar has not counted, and the files. The last marks the shard done."""
    first_index, episode_set = job
    batches = [
        run_episode_batch(
            create_simulator(),
            episode_set.get_slice(offset, batch_size),
            first_index + offset,
            controller,
            None if progress_bar is None else partial(_update_progress_bar, progress_bar),
        )
        for offset in range(0, len(episode_set), batch_size)
    ]
    episodes, steps = (pa.concat_tables(tables, promote_options="default") for tables in zip(*batches, strict=True))
    tables = (
        dict(step_writer(first_index, steps)) if step_writer else {shards.get_path("decisions", first_index): steps}
    )
    tables[shards.get_path("flights", first_index)] = episodes
    uncounted = len(episode_set) if progress_bar is None else 0
    return uncounted, {path: serialize_parquet(table) for path, table in tables.items()}


def _get_shard_size(task: Task, batch_size: int, episode_count: int, process_count: int) -> int:
    """The result does not depend on the worker count, so a run can resume with another."""
    shard_size = SERIAL_SHARD_SIZE if batch_size == 1 else batch_size
    # A built-in task's kernels use every core on one batch. A user's Python code needs workers for that.
    if episode_count > shard_size or task.is_user_defined:
        shard_size = min(shard_size, max(shard_size // 4, math.ceil(episode_count / MIN_SHARD_COUNT)))
    return min(shard_size, math.ceil(episode_count / process_count))


def collect_rollouts(
    task: Task,
    episode_set: EpisodeSet,
    controller: Controller,
    directory: Path,
    label: str,
    parallel: ParallelConfig,
    step_writer: StepWriter | None = None,
) -> RolloutShards:
    """Run the episodes whose shards are not yet in `directory`.

    Args:
        task: Supplies the simulator.
        episode_set: The episodes.
        controller: Chooses the actions. Each worker gets a copy.
        directory: Receives the shards.
        label: The progress bar's text.
        parallel: Who runs the shards.
        step_writer: Chooses what to store of each step table. Default: all of it.
    """
    distributed = parallel.distributed_state
    shards = RolloutShards(directory)
    is_sequential = getattr(controller.policy, "is_sequential", False)  # a user's policy whose episodes share state
    batch_size = 1 if is_sequential else min(MAX_BATCH_SIZE, task.environment.max_batch_size)
    shard_size = _get_shard_size(task, batch_size, len(episode_set), distributed.world_size)
    first_indices = range(0, len(episode_set), shard_size)[distributed.rank :: distributed.world_size]
    jobs = [(first_index, episode_set.get_slice(first_index, shard_size)) for first_index in first_indices]
    pending_jobs = [job for job in jobs if not shards.get_path("flights", job[0]).exists()]

    # Drop the state of earlier episodes, which would otherwise be sent to the workers.
    controller.reset_episodes([config.create_context() for config in episode_set.sample_configs(slice(1))])
    run_job = partial(_run_shard, task.environment.create_simulator, batch_size, controller, shards, step_writer)
    uses_all_cores = getattr(controller.policy, "uses_all_cores", False) and not parallel.worker_pool.ray_address
    total_count = sum(len(job_episodes) for _, job_episodes in jobs)
    pending_count = sum(len(job_episodes) for _, job_episodes in pending_jobs)
    with create_progress_bar(label, total_count, "flights", total_count - pending_count) as progress_bar:
        run_job_here = partial(run_job, progress_bar=progress_bar)
        results: Iterator[tuple[int, tuple[int, dict[Path, bytes]]]]
        if uses_all_cores or distributed.world_size > 1:
            results = enumerate(map(run_job_here, pending_jobs))
        else:
            results = parallel.worker_pool.map(run_job, pending_jobs, run_job_here)
        for _, (uncounted, files) in results:
            for path, content in files.items():
                write_bytes(path, content)
            progress_bar.update(uncounted)
    distributed.wait_for_all_processes()
    return shards
