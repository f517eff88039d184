"""A report's context: some of a run's episodes again, under other shields and with baseline policies."""

from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.jit import get_cpu_count, limit_kernels_to_one_thread
from lunar_pilot.core.records import Bools, Floats, Ints, StepRecord
from lunar_pilot.data.records import get_column
from lunar_pilot.pipeline.collection import (
    ParallelConfig,
    RolloutShards,
    collect_rollouts,
    discard_steps,
    run_episode_batch,
)
from lunar_pilot.pipeline.episodes import EpisodeSet
from lunar_pilot.pipeline.outputs import redact_path
from lunar_pilot.pipeline.report.metrics import count_episodes
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.loading import ControllerSetup, assemble_controller
from lunar_pilot.shield.rules import CostShield

BASELINE_POLICY_NAMES = ("random", "repeat")

type ShieldChoice = tuple[str, float | None]  # a shield's name, and its margin


def _create_baseline_controller(setup: ControllerSetup, name: str) -> Controller:
    """Put the shield of `setup` on the scripted policy `name`. It shares no state with the main controller."""
    task = setup.task
    shield = registry.create_shield(task, setup.shield_name, setup.margin or 0.0)
    teacher = None
    if shield.requires_teacher:
        teacher = registry.create_teacher(task, setup.teacher_options, returns_action_costs=setup.shield_name == "cost")
    return assemble_controller(task, registry.create_scripted_policy(task, name), shield, teacher)


def _list_baseline_names(setup: ControllerSetup) -> list[str]:
    return [name for name in BASELINE_POLICY_NAMES if name != setup.loaded.name]


@contextmanager
def start_baseline_runs(
    setup: ControllerSetup, episode_set: EpisodeSet, parallel: ParallelConfig
) -> Iterator[Mapping[str, Future[pa.Table]]]:
    """Run the baseline policies on `episode_set` in background threads, which stop when the block ends.

    They don't depend on the main run, and they use the CPU time that its Python code leaves to kernels. Yields each
    one's future episode table by name, or none if they should run in turn: a user's code may not be thread-safe.
    """
    task = setup.task
    pool = parallel.worker_pool
    has_threads = (pool.worker_count or get_cpu_count()) > 1 and not pool.ray_address
    is_one_batch = 0 < len(episode_set) <= task.environment.max_batch_size
    has_built_in_parts = not task.is_user_defined and setup.teacher_options.teacher in task.teachers.names_with_costs
    if not (has_threads and is_one_batch and has_built_in_parts):
        yield {}
        return
    is_cancelled = Event()

    def raise_if_cancelled(_: StepRecord) -> None:
        if is_cancelled.is_set():
            raise CancelledError

    def run_baseline(controller: Controller) -> pa.Table:
        with limit_kernels_to_one_thread():
            return run_episode_batch(
                task.environment.create_simulator(), episode_set, 0, controller, raise_if_cancelled
            )[0]

    with ThreadPoolExecutor() as executor:
        try:
            names = _list_baseline_names(setup)
            yield {name: executor.submit(run_baseline, _create_baseline_controller(setup, name)) for name in names}
        finally:
            is_cancelled.set()


@dataclass(frozen=True)
class ContextRuns:
    """An episode is deterministic, so one that a shield would not have changed is copied from the main run.

    Attributes:
        setup: The main run's controller.
        episode_set: The main run's episodes.
        shards: The main run's results, with the teacher's labels.
        episode_count: The number of episodes in each context run.
        directory: Receives the shards of the context runs.
        parallel: Who runs them.
    """

    setup: ControllerSetup
    episode_set: EpisodeSet
    shards: RolloutShards
    episode_count: int
    directory: Path
    parallel: ParallelConfig

    @cached_property
    def _episode_indices(self) -> Ints:
        indices = {spec: index for index, spec in enumerate(self.episode_set.specs)}
        return np.array([indices[spec] for spec in self.episode_set.get_subset(self.episode_count).specs])

    @cached_property
    def _main_outcomes(self) -> pa.Table:
        return self.shards.read_outcomes().take(self._episode_indices)

    @cached_property
    def _max_regrets(self) -> Floats:
        """Infinite for an episode that has a step with no regret."""
        max_regrets = np.zeros(len(self.episode_set))
        for steps in self.shards.iter_step_tables(["flight", "regret"]):
            regrets = np.nan_to_num(get_column(steps, "regret"), nan=np.inf)
            np.maximum.at(max_regrets, get_column(steps, "flight"), regrets)
        return max_regrets[self._episode_indices]

    def _find_unchanged_episodes(self, shield_choice: ShieldChoice) -> Bools:
        """Mark the episodes whose row is the same under `shield_choice` as in the main run."""
        outcomes = self._main_outcomes
        shield_name, margin = shield_choice
        if shield_choice == (self.setup.shield_name, self.setup.margin):
            return np.ones(len(outcomes), dtype=bool)
        is_unshielded: Bools = get_column(outcomes, "vetoes") + get_column(outcomes, "unprotected") == 0
        if shield_name == "cost":
            return is_unshielded & ~CostShield(margin or 0.0).exceeds_margin(self._max_regrets)
        return is_unshielded & (shield_name == "off")

    def _create_controller(self, shield_choice: ShieldChoice) -> Controller:
        """Put another shield on the main run's policy."""
        task = self.setup.task
        shield_name, margin = shield_choice
        shield = registry.create_shield(task, shield_name, margin or 0.0)
        main_controller = self.setup.controller
        policy = main_controller.policy
        teacher = main_controller.teacher
        is_teacher_used = shield.requires_teacher or policy is teacher
        if is_teacher_used and shield_name != "cost" and not main_controller.hint_policy:
            # On the published teachers, a cost for each action takes ten times as long as the action alone.
            teacher = registry.create_teacher(task, self.setup.teacher_options, returns_action_costs=False)
            policy = teacher if policy is main_controller.teacher else policy
        teacher = teacher if shield.requires_teacher else None
        controller = assemble_controller(task, policy, shield, teacher, main_controller.hint_policy)
        controller.instruction_tracker = main_controller.instruction_tracker
        return controller

    def _run_episodes(self, controller: Controller, episode_indices: Ints, label: str, run_name: str) -> pa.Table:
        episode_set = EpisodeSet(self.episode_set.distributions, [self.episode_set.specs[i] for i in episode_indices])
        directory = self.directory / f"context-{run_name}"
        shards = collect_rollouts(
            self.setup.task, episode_set, controller, directory, label, self.parallel, discard_steps
        )
        return shards.read_outcomes()

    def _list_shields(self, is_damaged: bool) -> list[ShieldChoice]:
        setup = self.setup
        task = setup.task
        shields: list[ShieldChoice] = [] if is_damaged else [("off", None)]
        shields.append((task.safety.default_shield, None))
        if setup.teacher_options.teacher in task.teachers.names_with_costs:
            shields += [("cost", margin) for margin in task.safety.cost_margins]
        return list(dict.fromkeys([*shields, (setup.shield_name, setup.margin)]))

    def _iterate_shield_rows(self, is_damaged: bool) -> Iterator[dict[str, Any]]:
        name = redact_path(self.setup.loaded.name)
        is_teacher = self.setup.controller.policy is self.setup.controller.teacher
        unshielded_counts: dict[str, Any] | None = None
        for run_index, shield_choice in enumerate(self._list_shields(is_damaged)):
            shield_name, margin = shield_choice
            row = {"pilot": name, "shield": shield_name, "margin": margin}
            if unshielded_counts and shield_name == "cost" and is_teacher:  # the teacher's regret is 0
                yield row | unshielded_counts
                continue
            is_unchanged = self._find_unchanged_episodes(shield_choice)
            tables = [self._main_outcomes.filter(is_unchanged)]
            if len(changed_indices := self._episode_indices[~is_unchanged]):
                controller = self._create_controller(shield_choice)
                label = f"{name}, shield {shield_name}"
                tables.append(self._run_episodes(controller, changed_indices, label, str(run_index)))
            counts: dict[str, Any] = {**count_episodes(pa.concat_tables(tables, promote_options="default"))}
            if shield_name == "off":
                unshielded_counts = counts
            yield row | counts

    def iterate_rows(
        self, started_baselines: Mapping[str, Future[pa.Table]], *, is_damaged: bool
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows of a report's `context`.

        Args:
            started_baselines: From `start_baseline_runs`. The other baseline policies run now.
            is_damaged: Whether the main policy gave no action at some step. If so, it is not run without a shield.
        """
        setup = self.setup
        yield from self._iterate_shield_rows(is_damaged)
        for name in _list_baseline_names(setup):
            if name in started_baselines:
                outcomes = started_baselines[name].result()
            else:
                label = f"{name}, shield {setup.shield_name}"
                outcomes = self._run_episodes(
                    _create_baseline_controller(setup, name), self._episode_indices, label, name
                )
            yield {"pilot": name, "shield": setup.shield_name, "margin": setup.margin, **count_episodes(outcomes)}
