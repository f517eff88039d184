"""Every figure in an evaluation report, computed from the episode records."""

from collections import Counter
from collections.abc import Mapping
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lunar_pilot.core.records import Bools
from lunar_pilot.data.records import get_column
from lunar_pilot.pipeline.collection import RolloutShards
from lunar_pilot.pipeline.report.intervals import (
    compute_clustered_interval,
    compute_upper_bound,
    compute_wilson_interval,
)
from lunar_pilot.pipeline.report.schema import (
    AssumptionCheck,
    ConditionRow,
    EpisodeCounts,
    PolicyInfo,
    RunSummary,
    Totals,
)
from lunar_pilot.pipeline.report.step_metrics import STEP_COLUMNS, StepMetricsAccumulator
from lunar_pilot.prompts.template import Template
from lunar_pilot.tasks.task import EpisodeDistribution, Task

MAX_LISTED_FAILURES = 50
TIME_TOLERANCE_SECONDS = 1e-9


def _find_occurred_faults(episodes: pa.Table) -> Bools:
    """Return whether each episode was still running when its first fault began, shape (episode_count,)."""
    if "fault_occurred" in episodes.column_names:
        return get_column(episodes, "fault_occurred")
    has_occurred: Bools = get_column(episodes, "fault_at") < get_column(episodes, "seconds") - TIME_TOLERANCE_SECONDS
    return has_occurred


def count_episodes(episodes: pa.Table) -> EpisodeCounts:
    """Summarize rows of an episode table. There must be at least one."""
    episode_count = len(episodes)
    succeeded = get_column(episodes, "landed")
    success_count = int(succeeded.sum())
    veto_counts = get_column(episodes, "vetoes")
    step_counts = get_column(episodes, "decisions")
    # Only a plant with a safe set has these columns, and they are null for one without.
    violation_count = (
        pc.sum(episodes["violated"].cast(pa.bool_())).as_py() if "violated" in episodes.column_names else None
    )
    min_margin = pc.min(episodes["min_margin"]).as_py() if "min_margin" in episodes.column_names else None
    return {
        "flights": episode_count,
        "landed": success_count,
        "landed_interval": compute_wilson_interval(success_count, episode_count),
        "outcomes": dict(Counter(episodes["outcome"].to_pylist())),
        "failures": dict(Counter(episodes["outcome"].filter(~succeeded).to_pylist())),
        "violations": violation_count,
        "violation_upper_bound": None
        if violation_count is None
        else compute_upper_bound(violation_count, episode_count),
        "min_margin": min_margin,
        "faults_scheduled": episode_count - episodes["fault_at"].null_count,
        "faults_occurred": int(_find_occurred_faults(episodes).sum()),
        "decisions": int(step_counts.sum()),
        "vetoes": int(veto_counts.sum()),
        "veto_rate": float(veto_counts.sum() / step_counts.sum()),
        "veto_interval": compute_clustered_interval(veto_counts, step_counts),
        "unprotected": int(get_column(episodes, "unprotected").sum()),
        "lost_after_accepted": int((~succeeded & episodes["last_accepted"].is_valid().to_numpy()).sum()),
        "mean_seconds": pc.mean(episodes["seconds"]).as_py(),
        "mean_return": pc.mean(episodes["return"]).as_py(),
    }


def _compute_totals(task: Task, episodes: pa.Table, accumulator: StepMetricsAccumulator, mask: Bools) -> Totals:
    selected = episodes.filter(mask)
    columns = {name: get_column(selected, name) for name in selected.column_names if task.report.result_metrics}
    task_metrics = {metric.key: metric.compute(columns) for metric in task.report.result_metrics}
    return cast(Totals, {**count_episodes(selected), **accumulator.compare_with_teacher(mask), **task_metrics})


def _get_fixed_strength(distribution: EpisodeDistribution) -> float | None:
    """Return the main actuator's strength after its faults, or None if that differs between episodes."""
    faults = [fault for fault in distribution.faults if fault.part == "engine"]
    if any(fault.chance < 1 or fault.strength[0] != fault.strength[1] for fault in faults):
        return None
    return min((fault.strength[0] for fault in faults), default=1.0)


def _check_assumptions(
    task: Task, distributions: Mapping[str, EpisodeDistribution], episodes: pa.Table
) -> AssumptionCheck:
    """Count the episodes whose configuration violates an assumption of the recover shield."""
    specs = zip(*(episodes[name].to_pylist() for name in ("seed", "pad", "condition")), strict=True)
    configs = (distributions[label].sample_config(seed, target, label) for seed, target, label in specs)
    violated = Counter(filter(None, map(task.safety.describe_violated_assumption, configs)))
    return {"flights_outside": violated.total(), "violated": dict(violated.most_common())}


def describe_assumption_check(check: AssumptionCheck | None, episode_count: int) -> str | None:
    """Return the warning for a run that is outside the shield's assumptions, or None if it is not."""
    if not check or not check["flights_outside"]:
        return None
    most_common, *others = check["violated"]
    warning = (
        f"{check['flights_outside']:,} of {episode_count:,} flights are outside the shield's assumptions. {most_common}"
    )
    return warning.rstrip(".") + (f" (report.json lists {len(others):,} more causes)" if others else "")


def _list_warnings(accumulator: StepMetricsAccumulator, total: Totals) -> list[str]:
    warnings = accumulator.describe_collapses() + accumulator.repetitions.list_warnings()
    if invalid_count := accumulator.reasons["not_finite"]:
        warnings.append(f"the pilot's answer wasn't finite in {invalid_count:,} decisions, which were all vetoed")
    if (failures := accumulator.diagnostics.get("failed")) and failures["total"]:
        warnings.append(f"the pilot's solver failed in {failures['total']:,.0f} decisions, which used its fallback")
    if total["unprotected"]:
        warnings.append(
            f"in {total['unprotected']:,} decisions no action was known to be safe, so an unchecked one was executed"
        )
    if total["unlabelled"]:
        warnings.append(f"the teacher gave no action in {total['unlabelled']:,} of {total['decisions']:,} states")
    return warnings


def summarize_run(
    task: Task,
    distributions: Mapping[str, EpisodeDistribution],
    shards: RolloutShards,
    policy_info: PolicyInfo,
    template: Template | None,
) -> RunSummary:
    """Compute a report's figures.

    Args:
        task: The task of the run.
        distributions: By condition label. Each becomes one of the report's rows.
        shards: The run's episode and step tables.
        policy_info: Copied into each row.
        template: The policy's, if it is a student.
    """
    episodes = shards.read_outcomes()
    accumulator = StepMetricsAccumulator(task, episodes, template, policy_info["shield"] != "off")
    for steps in shards.iter_step_tables(STEP_COLUMNS):
        accumulator.add_steps(steps)

    labels = get_column(episodes, "condition")
    rows: list[ConditionRow] = [
        {
            **policy_info,
            "condition": label,
            "fault": _get_fixed_strength(distribution),
            **_compute_totals(task, episodes, accumulator, labels == label),
        }
        for label, distribution in distributions.items()
    ]
    total = _compute_totals(task, episodes, accumulator, np.ones(len(episodes), dtype=bool))
    assumptions = _check_assumptions(task, distributions, episodes) if policy_info["shield"] == "recover" else None
    assumptions_warning = describe_assumption_check(assumptions, len(episodes))
    return {
        "rows": rows,
        "total": total,
        "warnings": [*filter(None, [assumptions_warning]), *_list_warnings(accumulator, total)],
        "assumptions": assumptions,
        "near_tie": task.teachers.near_tie,
        "reasons": dict(accumulator.reasons.most_common()),
        "replaced_by": dict(accumulator.sources.most_common()),
        "by_phase": accumulator.build_phase_rows(),
        "around_fault": accumulator.build_fault_window_rows(),
        "choices": {role: counts.tolist() for role, counts in accumulator.choice_counts.items()},
        "actuators": accumulator.build_actuator_rows(),
        "clipped": dict((+accumulator.clipped_counts).most_common()),
        "diagnostics": accumulator.diagnostics,
        "calibration": accumulator.reliability.compute_summary(),
        "lost": episodes.filter(~get_column(episodes, "landed")).slice(0, MAX_LISTED_FAILURES).to_pylist(),
    }
