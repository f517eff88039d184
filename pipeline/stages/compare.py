"""`compare`: several policies on the same episodes."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.data.files import read_json, write_json
from lunar_pilot.data.records import get_column, get_optional_column
from lunar_pilot.data.runs import EvaluationRun, open_run
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.collection import ParallelConfig, collect_rollouts, discard_steps
from lunar_pilot.pipeline.evaluation import measure_latency
from lunar_pilot.pipeline.option_groups import RolloutOptions
from lunar_pilot.pipeline.options import CompareOptions, ShieldEvalOptions
from lunar_pilot.pipeline.outputs import (
    WORK_SUBDIRECTORY,
    define_stage,
    format_command_line,
    open_output_directory,
    redact_path,
)
from lunar_pilot.pipeline.report.metrics import describe_assumption_check
from lunar_pilot.pipeline.report.page import REPORT_PAGE, write_comparison_page
from lunar_pilot.pipeline.report.ranking import PAIRED_COLUMNS, compute_policy_pairs, describe_winner, rank_policies
from lunar_pilot.pipeline.report.schema import (
    AssumptionCheck,
    ComparisonReport,
    ComparisonRow,
    MeanAndMax,
    ReturnSummary,
    SweepPoint,
)
from lunar_pilot.pipeline.stages.shield_eval import run_evaluation
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.compatibility import check_compatibility
from lunar_pilot.runtime.loading import ControllerSetup, build_controller
from lunar_pilot.runtime.policies import LoadedPolicy, load_policy, load_resolved_policy, resolve_task_and_checkpoint
from lunar_pilot.runtime.references import PolicyObject
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.tasks.registry import BUILT_IN_TASKS, find_task
from lunar_pilot.tasks.task import EpisodeDistribution, Task

MAX_POLICY_COUNT = 50
TIMED_EPISODE_COUNT = 3
WORST_RETURN_FRACTION = 0.05
RETURN_QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)
SWEEP_STRENGTHS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
SWEEP_STRENGTH_OVERSHOOT = 0.25  # how far below the task's worst fault the sweep goes


@dataclass(frozen=True)
class _Candidate:
    """A policy that has been found and checked. Its weights are loaded only when its turn comes."""

    reference: str | Path | PolicyObject
    checkpoint: registry.AnyCheckpoint | None
    fingerprint: str
    load: Callable[[], LoadedPolicy]


def _resolve_task(options: CompareOptions) -> Task:
    """With no --task, this is the first built-in task, unless a policy belongs to another."""
    if options.task:
        return find_task(options.task)
    tasks = [
        load_policy(reference).task
        if isinstance(reference, PolicyObject)
        else resolve_task_and_checkpoint(reference, None)[0]
        for reference in options.pilots.references
    ]
    return next((task for task in tasks if task.name != BUILT_IN_TASKS[0]), tasks[0])


def _resolve_candidate(reference: str | Path | PolicyObject, task: Task, options: CompareOptions) -> _Candidate:
    if isinstance(reference, PolicyObject):
        loaded = load_policy(reference, task)
        candidate = _Candidate(reference, loaded.checkpoint, loaded.compute_fingerprint(), lambda: loaded)
    else:
        _, checkpoint = resolve_task_and_checkpoint(reference, task)
        if checkpoint:
            check_compatibility(checkpoint, task)
        else:
            registry.create_scripted_policy(task, str(reference))  # so that a bad `constant:K` fails before any run
        load = partial(
            load_resolved_policy, reference, task, checkpoint, backend=options.backend, device=options.device
        )
        candidate = _Candidate(reference, checkpoint, checkpoint.fingerprint if checkpoint else "", load)
    student = candidate.checkpoint
    scenario = isinstance(student, Checkpoint) and task.scenarios.template_scenarios.get(student.metadata.template.name)
    if scenario and not options.scenario:
        raise InputError(f"{reference} needs flights of its own kind: add --scenario {scenario}, for every pilot")
    return candidate


def _list_sweep_points(
    task: Task, base: EpisodeDistribution, fault_at: str | None
) -> Iterator[tuple[str, float, EpisodeDistribution]]:
    """Yield (quantity, value, distribution). One quantity at a time differs from `base` without its main fault."""
    healthy = base.model_copy(update={"faults": tuple(fault for fault in base.faults if fault.part != "engine")})
    if random_faults := task.scenarios.random_faults:
        for strength in SWEEP_STRENGTHS:
            if strength > random_faults.strength[0] - SWEEP_STRENGTH_OVERSHOOT:
                (faults,) = episodes.build_fault_ranges(task, str(strength), fault_at).values()
                yield (
                    task.report.strength_label,
                    strength,
                    healthy.model_copy(update={"faults": healthy.faults + faults}),
                )
    for quantity, changes_by_value in task.scenarios.sweeps.items():
        for value, changes in changes_by_value.items():
            yield quantity, value, healthy.model_copy(update=changes)


def _summarize_returns(episode_table: pa.Table) -> ReturnSummary | None:
    if (returns := get_optional_column(episode_table, "return")) is None:
        return None
    worst_count = max(1, round(WORST_RETURN_FRACTION * len(returns)))
    return {
        "mean": float(returns.mean()),
        "quantiles": {str(quantile): float(np.quantile(returns, quantile)) for quantile in RETURN_QUANTILES},
        "worst_5_percent": float(np.sort(returns)[:worst_count].mean()),
    }


def _summarize_diagnostic(run: EvaluationRun, name: str) -> MeanAndMax | None:
    if not (summary := run.report["diagnostics"].get(name)):
        return None
    return {"mean": summary["total"] / run.report["total"]["decisions"], "most": summary["most"]}


class _Comparison:
    """Evaluates one policy at a time, and collects the results."""

    def __init__(self, task: Task, options: CompareOptions) -> None:
        self._task = task
        # One teacher serves every policy's shield, so that only the policies differ.
        self._teacher_options = registry.resolve_teacher_options(task, options)
        self._options = options
        self._seeds = options.seeds or task.defaults.seeds
        distributions = episodes.resolve_distributions(task, options, task.defaults.faults, None)
        self.episode_set = episodes.build_evaluation_set(distributions, self._seeds)
        self._shields = list(dict.fromkeys(["off", options.shield or task.safety.default_shield]))
        registry.create_shield(task, self._shields[-1])  # so that a shield that the task lacks fails before any run
        self._rows: dict[str, list[ComparisonRow]] = {shield: [] for shield in self._shields}
        self._episode_tables: dict[str, dict[str, pa.Table]] = {shield: {} for shield in self._shields}
        self._curves: dict[str, list[SweepPoint]] = {}
        self._assumptions: AssumptionCheck | None = None

    def _build_evaluation_options(self, candidate: _Candidate, shield: str, out: Path) -> ShieldEvalOptions:
        shared_names = [*(field.name for field in dataclasses.fields(RolloutOptions)), "seeds", "backend", "device"]
        settings: dict[str, Any] = {name: getattr(self._options, name) for name in shared_names}
        settings |= {"task": self._options.task or self._task.name, "teacher": self._teacher_options.teacher}
        settings |= {"shield": shield, "labels": shield != "off", "context": 0}
        return ShieldEvalOptions(candidate.reference, out=out, **settings)

    def evaluate_policy(self, candidate: _Candidate, label: str | None, directory: Path) -> None:
        """Run `candidate` under each shield, and through the sweeps. A finished run in `directory` is reused."""
        policy_number = len(self._curves) + 1
        loaded = candidate.load()
        if label and not loaded.is_built_in:
            loaded = replace(loaded, name=label)
        label = label or redact_path(loaded.name)
        if label in self._curves:
            label += f" ({policy_number})"
        for shield in self._shields:
            log_info(f"{policy_number}/{len(self._options.pilots.references)} {label}, shield {shield}")
            run_name = f"{policy_number:02}-{shield}"
            run_directory = directory / "flights" / run_name
            work_directory = directory / WORK_SUBDIRECTORY / run_name
            setup = build_controller(
                loaded, shield, teacher_options=self._teacher_options, record_labels=shield != "off"
            )
            if not run_directory.exists():
                run_evaluation(setup, self._build_evaluation_options(candidate, shield, run_directory))
            if not (timings_path := work_directory / "timings.json").exists():
                write_json(timings_path, measure_latency(setup, self.episode_set.get_subset(TIMED_EPISODE_COUNT)))
            self._add_row(label, open_run(run_directory), read_json(timings_path))
            if shield == "off":
                self._curves[label] = self._run_sweeps(setup, work_directory)

    def _add_row(self, label: str, run: EvaluationRun, timings: dict[str, Any]) -> None:
        report = run.report
        episode_table = run.read_table("flights", columns=PAIRED_COLUMNS)
        row = {
            "pilot": label,
            "page": f"flights/{run.directory.name}/{REPORT_PAGE}",
            **{key: report[key] for key in ("shield", "alone", "sees")},
            **report["total"],
            "by_condition": {
                row["condition"]: {"landed": row["landed"], "flights": row["flights"]} for row in report["rows"]
            },
            "return": _summarize_returns(episode_table),
            "training": report["student"] or report["policy"],
            **{name: _summarize_diagnostic(run, name) for name in ("slack", "allocation_error")},
            **timings,
        }
        self._rows[report["shield"]].append(cast(ComparisonRow, row))
        self._episode_tables[report["shield"]][label] = episode_table
        self._assumptions = self._assumptions or report["assumptions"]

    def _run_sweeps(self, setup: ControllerSetup, work_directory: Path) -> list[SweepPoint]:
        options = self._options
        base_label, base = next(iter(self.episode_set.distributions.items()))
        if not options.sweep or not (points := list(_list_sweep_points(self._task, base, options.fault_at))):
            return []
        base_specs = [spec for spec in self.episode_set.specs if spec.label == base_label][: options.sweep]
        distributions = {str(index): distribution for index, (*_, distribution) in enumerate(points)}
        specs = [spec._replace(label=label) for label in distributions for spec in base_specs]
        parallel = ParallelConfig(WorkerPool(options.workers, options.ray))
        sweep_set = episodes.EpisodeSet(distributions, specs)
        shards = collect_rollouts(
            self._task, sweep_set, setup.controller, work_directory, "sweeping", parallel, discard_steps
        )
        success_counts = get_column(shards.read_outcomes(), "landed").reshape(len(points), -1).sum(axis=1).tolist()
        return [
            {"quantity": quantity, "value": value, "flights": len(base_specs), "landed": success_count}
            for (quantity, value, _), success_count in zip(points, success_counts, strict=True)
        ]

    def build_report(self) -> ComparisonReport:
        pairs = {shield: compute_policy_pairs(shield, tables) for shield, tables in self._episode_tables.items()}
        headline, verdict = describe_winner(self._rows["off"], pairs["off"], self._task.environment.success_label)
        return {
            "format": "lunar-pilot comparison",
            "format_version": 1,
            "task": self._task.name,
            "seeds": self._seeds,
            "conditions": list(self.episode_set.distributions),
            "deadline_ms": 1e3 * self._task.environment.step_seconds,
            "command": format_command_line(self._options, keep_relative_paths=True),
            "headline": headline,
            "verdict": verdict,
            "ranking": {shield: rank_policies(rows) for shield, rows in self._rows.items()},
            "assumptions": self._assumptions,
            "rows": [row for rows in self._rows.values() for row in rows],
            "differences": [pair for shield_pairs in pairs.values() for pair in shield_pairs],
            "curves": self._curves,
        }


@define_stage(CompareOptions)
def compare(options: CompareOptions) -> ComparisonReport:
    references = options.pilots.references
    if not 2 <= len(set(references)) == len(references) <= MAX_POLICY_COUNT:
        raise InputError(f"pilots: give 2 to {MAX_POLICY_COUNT} different ones")
    task = _resolve_task(options)
    if seeding_problem := task.environment.describe_seeding_problem():
        raise InputError(f"compare needs the same starts for every pilot, but {seeding_problem}")
    candidates = [_resolve_candidate(reference, task, options) for reference in references]
    comparison = _Comparison(task, options)
    fingerprints = {
        "conditions": episodes.compute_fingerprint(task, comparison.episode_set.distributions),
        "pilots": "".join(candidate.fingerprint for candidate in candidates),
        "teacher": registry.compute_teacher_fingerprint(task, options),
    }
    checkpoint_directories = [candidate.checkpoint.directory for candidate in candidates if candidate.checkpoint]

    with open_output_directory(
        options, fingerprints, episodes.list_source_files(options) + checkpoint_directories
    ) as directory:
        for candidate, label in zip(candidates, options.pilots.labels, strict=True):
            comparison.evaluate_policy(candidate, label, directory)
        report = comparison.build_report()
        write_json(directory / "report.json", report)
        write_comparison_page(directory, report, task)

    for row in report["rows"]:
        violations = "" if row["violations"] is None else f", {row['violations']} violations"
        successes = f"{task.environment.success_label} {row['landed']}/{row['flights']}"
        log_info(f"{row['pilot']}, shield {row['shield']}: {successes}{violations}")
    log_info(f"{report['headline']}. {report['verdict']}")
    if warning := describe_assumption_check(report["assumptions"], len(comparison.episode_set)):
        log_info(f"Warning: {warning}")
    return report
