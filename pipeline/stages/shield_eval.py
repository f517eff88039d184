"""`shield-eval`: run a policy, and report what it and its shield did."""

from typing import Any

from lunar_pilot.core.progress import log_info
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.data.checkpoints import read_training_log
from lunar_pilot.data.files import write_json
from lunar_pilot.data.records import write_tables
from lunar_pilot.data.runs import REPORT_FORMAT, REPORT_FORMAT_VERSION
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.collection import ParallelConfig, collect_rollouts
from lunar_pilot.pipeline.context_runs import ContextRuns, start_baseline_runs
from lunar_pilot.pipeline.evaluation import build_evaluation, measure_latency
from lunar_pilot.pipeline.instructions import apply_instruction_options
from lunar_pilot.pipeline.options import ShieldEvalOptions
from lunar_pilot.pipeline.outputs import (
    WORK_SUBDIRECTORY,
    define_stage,
    format_command_line,
    open_output_directory,
    redact_path,
)
from lunar_pilot.pipeline.report.metrics import summarize_run
from lunar_pilot.pipeline.report.page import write_evaluation_page
from lunar_pilot.pipeline.report.schema import PolicyInfo
from lunar_pilot.pipeline.rl.actor import find_actor
from lunar_pilot.pipeline.rl.calibration import measure_actor_calibration
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.loading import ControllerSetup
from lunar_pilot.shield.rules import NOT_FINITE
from lunar_pilot.students.pilot import Student

CONTEXT_EPISODE_COUNT = 18  # fewer would say too little to be worth their time


def _build_episode_set(setup: ControllerSetup, options: ShieldEvalOptions) -> episodes.EpisodeSet:
    task = setup.task
    distributions = episodes.resolve_distributions(task, options, task.defaults.faults, setup.loaded.template)
    instructed_distributions, target = apply_instruction_options(setup, options, distributions)
    return episodes.build_evaluation_set(instructed_distributions, options.seeds or task.defaults.seeds, target)


def _resolve_context_count(setup: ControllerSetup, options: ShieldEvalOptions, episode_count: int) -> int:
    if not setup.controller.teacher:
        return 0
    if options.context is None:
        return CONTEXT_EPISODE_COUNT if episode_count >= CONTEXT_EPISODE_COUNT else 0
    return options.context


def _describe_setup(setup: ControllerSetup, options: ShieldEvalOptions) -> dict[str, Any]:
    """The entries of `report.json` that say what was evaluated."""
    checkpoint = setup.loaded.checkpoint
    template = setup.loaded.template
    provenance = checkpoint.metadata.provenance.model_dump(mode="json") if checkpoint else None
    return {
        "format": REPORT_FORMAT,
        "format_version": REPORT_FORMAT_VERSION,
        "task": setup.task.name,
        "subject": setup.task.description.build_subject(),
        "weights": checkpoint and checkpoint.fingerprint,
        "alone": setup.shield_name == "off" and not setup.hint_name,
        "hint": setup.hint_name and redact_path(setup.hint_name),
        "sees": setup.extra_inputs,
        "teacher": redact_path(setup.teacher_options.teacher) if setup.controller.teacher else None,
        "seeds": options.seeds or setup.task.defaults.seeds,
        "command": format_command_line(options, keep_relative_paths=True),
        "student": template and {"template": template.name, **(provenance or {})},
        "policy": None if template else provenance,
    }


def run_evaluation(setup: ControllerSetup, options: ShieldEvalOptions) -> dict[str, Any]:
    """Evaluate the controller in `setup` on the episodes that `options` selects, and write `options.out`.

    Returns:
        The content of `report.json`.
    """
    task = setup.task
    loaded = setup.loaded
    parallel = ParallelConfig(WorkerPool(options.workers, options.ray))
    episode_set = _build_episode_set(setup, options)
    fingerprints = {
        "conditions": episodes.compute_fingerprint(task, episode_set.distributions),
        "pilot": loaded.compute_fingerprint(),
        "teacher": registry.compute_teacher_fingerprint(task, setup.teacher_options),
    }
    source_paths = episodes.list_source_files(options) + loaded.source_paths
    context_count = _resolve_context_count(setup, options, len(episode_set))

    with (
        open_output_directory(options, fingerprints, source_paths) as directory,
        start_baseline_runs(setup, episode_set.get_subset(context_count), parallel) as started_baselines,
    ):
        work_directory = directory / WORK_SUBDIRECTORY
        if isinstance(loaded.policy, Student):
            log_info(f"Running the student with {loaded.policy.backend_description}.")
        shards = collect_rollouts(task, episode_set, setup.controller, work_directory / "main", "evaluating", parallel)
        write_tables(directory / "flights.parquet", shards.iter_episode_tables())
        write_tables(directory / "decisions.parquet", shards.iter_step_tables())
        row_keys = PolicyInfo(pilot=redact_path(loaded.name), shield=setup.shield_name, margin=setup.margin)
        metrics = summarize_run(task, episode_set.distributions, shards, row_keys, loaded.template)

        context = []
        if context_count:
            context_runs = ContextRuns(setup, episode_set, shards, context_count, work_directory, parallel)
            context = list(context_runs.iterate_rows(started_baselines, is_damaged=NOT_FINITE in metrics["reasons"]))
        timings = measure_latency(setup, episode_set.get_slice(len(episode_set) - 1, 1))
        report = {**_describe_setup(setup, options), **row_keys, **metrics, "context": context, **timings}
        if loaded.student_checkpoint and (actor := find_actor(loaded.student_checkpoint)):
            # `rl-finetune` calibrated this student against its actor, which disagrees with the teacher on purpose.
            report["teacher_calibration"] = report["calibration"]
            report["calibration"] = measure_actor_calibration(actor, shards)
        write_json(directory / "report.json", report)
        training_log = read_training_log(loaded.student_checkpoint.directory) if loaded.student_checkpoint else None
        write_evaluation_page(directory, report, task, training_log)
    return report


@define_stage(ShieldEvalOptions)
def shield_eval(options: ShieldEvalOptions) -> dict[str, Any]:
    setup = build_evaluation(options)
    report = run_evaluation(setup, options)
    for row in report["rows"]:
        vetoes = f"{row['veto_rate']:.2%} vetoed by the {setup.shield_name} shield"
        result = f"{setup.task.environment.success_label} {row['landed']}/{row['flights']}"
        log_info(f"{row['condition']}: {result}, {'no shield' if setup.shield_name == 'off' else vetoes}")
    for warning in report["warnings"]:
        log_info(f"Warning: {warning}")
    return report
