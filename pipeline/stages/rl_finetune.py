"""`rl-finetune`: rounds of PPO on a numeric copy of the student, distillation back into it, and validation."""

import math
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pyarrow as pa

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.data.checkpoints import TRAINING_LOG_FILE, read_training_log
from lunar_pilot.data.files import write_atomically, write_json
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.collection import ParallelConfig, RolloutShards, StepWriter, collect_rollouts, discard_steps
from lunar_pilot.pipeline.outputs import WORK_SUBDIRECTORY, define_stage, format_command_line, open_output_directory
from lunar_pilot.pipeline.rl.actor import ACTOR_SUBDIRECTORY, find_actor
from lunar_pilot.pipeline.rl.calibration import fit_actor_temperature
from lunar_pilot.pipeline.rl.distillation import Distiller
from lunar_pilot.pipeline.rl.improvement import ActorImprover, resolve_rl_settings
from lunar_pilot.pipeline.rl.options import RlFinetuneOptions, parse_weights
from lunar_pilot.pipeline.rl.report import write_report
from lunar_pilot.pipeline.rl.scores import PolicyScore, list_kept_rounds
from lunar_pilot.pipeline.trainer import CurveLogger, TrainingContext
from lunar_pilot.prompts.template import Template
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.compatibility import check_compatibility
from lunar_pilot.runtime.loading import assemble_controller
from lunar_pilot.runtime.policies import load_policy, resolve_student_checkpoint, resolve_task_and_checkpoint
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.students import mlp
from lunar_pilot.students.checkpoint import Checkpoint, Weights, copy_checkpoint, open_checkpoint, write_metadata
from lunar_pilot.students.distributed import is_distributed_launch
from lunar_pilot.tasks.task import Task


def _resolve_task(options: RlFinetuneOptions) -> Task:
    if isinstance(options.checkpoint, str | Path):
        return resolve_task_and_checkpoint(options.checkpoint, options.task)[0]
    return load_policy(options.checkpoint, options.task).task


def _check_student(task: Task, student: Checkpoint) -> None:
    check_compatibility(student, task)
    template = student.metadata.template
    if student.metadata.bits:
        raise InputError(f"{student.directory} is quantised, and can't be trained: use the checkpoint it came from")
    if template.uses_hint:
        raise InputError(f"{student.directory} reads a hint, so it never acts alone: train one on another template")
    if text_fields := [slot.field for slot in template.slots if not (slot.range or slot.choices)]:
        raise InputError(f"rl-finetune's actor reads numbers, and the field {text_fields[0]} of this student is text")


def _find_initial_actor(options: RlFinetuneOptions, task: Task, student: Checkpoint) -> Checkpoint | None:
    """Return the `mlp` that PPO starts from, or None if the student must be cloned."""
    if not options.actor:
        return student if student.metadata.kind == "mlp" else find_actor(student)
    actor = registry.find_student_checkpoint(task, options.actor)
    actor = find_actor(actor) or actor
    check_compatibility(actor, task)
    if actor.metadata.kind != "mlp":
        raise InputError(f"--actor {options.actor} is a text student: give an mlp, or an output of rl-finetune")
    if not actor.metadata.template.has_same_text(student.metadata.template):
        raise InputError(
            f"--actor {options.actor} has the template {actor.metadata.template.name}, which isn't the student's,"
            f" {student.metadata.template.name}"
        )
    return actor


def _resolve_label_weights(task: Task, options: RlFinetuneOptions, template: Template) -> dict[str, float]:
    """Return each distribution's weight by its label. A scenario's faults share the scenario's weight."""
    names: list[str | None] = [*options.scenario.split(",")] if options.scenario else [None]
    weights = parse_weights(options.scenario_weights) if options.scenario_weights else [1.0] * len(names)
    if len(weights) != len(names):
        raise InputError(f"--scenario-weights has {len(weights)} numbers, and --scenario has {len(names)} names")
    label_weights: dict[str, float] = {}
    for name, weight in zip(names, weights, strict=True):
        labels = episodes.resolve_distributions(task, replace(options, scenario=name), "random", template)
        label_weights |= dict.fromkeys(labels, weight / len(labels))
    return label_weights


@dataclass(frozen=True)
class RoundRunner:
    """The steps of a round after PPO. Each one's result is stored, so a resumed run skips it."""

    distiller: Distiller
    directory: Path

    def get_round_directory(self, round_index: int) -> Path:
        return self.directory / f"round-{round_index:02}"

    def validate_policy(
        self, name: str, policy: Policy, step_writer: StepWriter | None = discard_steps
    ) -> RolloutShards:
        """Run `policy` with no shield on the validation episodes. `name` identifies the stored result."""
        distiller = self.distiller
        episode_count = distiller.options.validation_flights
        episode_set = episodes.build_training_set(distiller.distributions, episodes.VALIDATION_SEEDS, episode_count)
        controller = assemble_controller(distiller.task, policy, NoShield())
        directory = distiller.work_directory / f"validation-{name}"
        return collect_rollouts(
            distiller.task, episode_set, controller, directory, "validating", distiller.parallel, step_writer
        )

    def finish_round(
        self, round_index: int, student: Checkpoint, actor: Checkpoint, log_point: CurveLogger
    ) -> tuple[Checkpoint, pa.Table]:
        """Distil `actor` into `student`, and calibrate the result. Return it, and its validation episodes."""
        distiller = self.distiller
        is_mlp = student.metadata.kind == "mlp"
        trained = actor if is_mlp else distiller.distill_actor(actor, student, round_index, log_point)
        shards = self.validate_policy(f"{round_index:02}", distiller.load_student(trained), None)
        directory = self.get_round_directory(round_index) / "checkpoint"
        if not directory.exists():
            temperature = actor.model.temperature if is_mlp else fit_actor_temperature(trained, actor, shards)
            provenance = trained.metadata.provenance.model_copy(update={"commands": actor.metadata.provenance.commands})
            with write_atomically(directory) as temporary_directory:
                copy_checkpoint(trained, temporary_directory, temperature)
                write_metadata(temporary_directory, trained.metadata.model_copy(update={"provenance": provenance}))
                training_log = read_training_log(student.directory if is_mlp else trained.directory)
                write_json(temporary_directory / TRAINING_LOG_FILE, {"curve": training_log["curve"], "rounds": []})
                if not is_mlp:
                    shutil.copytree(actor.directory, temporary_directory / ACTOR_SUBDIRECTORY)
        return open_checkpoint(directory), shards.read_outcomes()


def _save_kept_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    if directory.exists():
        return
    with write_atomically(directory) as temporary_directory:
        copy_checkpoint(checkpoint, temporary_directory, checkpoint.model.temperature)
        write_json(temporary_directory / TRAINING_LOG_FILE, read_training_log(checkpoint.directory))
        if actor := find_actor(checkpoint):
            copy_checkpoint(actor, temporary_directory / ACTOR_SUBDIRECTORY, actor.model.temperature)


@define_stage(RlFinetuneOptions)
def rl_finetune(options: RlFinetuneOptions) -> Path:
    if is_distributed_launch():
        raise InputError("rl-finetune trains in one process: start it without a launcher, and use --workers or --ray")
    task = _resolve_task(options)
    initial = resolve_student_checkpoint(options.checkpoint, task)
    _check_student(task, initial)
    template = initial.metadata.template
    initial_actor = _find_initial_actor(options, task, initial)
    distributions = episodes.resolve_distributions(task, options, "random", template)
    label_weights = _resolve_label_weights(task, options, template)
    teacher_options = registry.resolve_teacher_options(task, options, initial.metadata.provenance.teacher)
    teacher_name = registry.describe_teacher(teacher_options)["teacher"]
    shield_name = options.shield or "off"
    if shield_name == "cost" and teacher_options.teacher not in task.teachers.names_with_costs:
        raise InputError(f"--shield cost needs a teacher that gives costs, and {teacher_name or 'this task'} has none")
    shield = registry.create_shield(task, shield_name)
    teacher = None
    if teacher_options.teacher or shield.requires_teacher:
        teacher = registry.create_teacher(task, teacher_options, returns_action_costs=shield_name == "cost")
    context = TrainingContext(options, initial.model)
    worker_pool = WorkerPool(options.workers, options.ray)
    settings = resolve_rl_settings(task, options)

    def create_exploring_controller(actor: Policy) -> Controller:
        return assemble_controller(task, actor, shield, teacher if shield.requires_teacher else None)

    sources = [initial, *([initial_actor] if initial_actor else [])]
    earlier_commands = dict.fromkeys(command for source in sources for command in source.metadata.provenance.commands)
    provenance = initial.metadata.provenance.model_copy(
        update={"commands": (*earlier_commands, format_command_line(options))}
    )
    fingerprints = {
        "checkpoint": " ".join(source.compute_input_fingerprint() for source in sources),
        "conditions": episodes.compute_fingerprint(task, distributions),
        "teacher": registry.compute_teacher_fingerprint(task, teacher_options),
    }
    source_paths = [*(source.directory for source in sources), *episodes.list_source_files(options)]

    with (
        open_output_directory(options, fingerprints, source_paths) as directory,
        context.open_trackers(directory) as log_point,
    ):
        work_directory = directory / WORK_SUBDIRECTORY
        distiller = Distiller(options, task, distributions, ParallelConfig(worker_pool), context, work_directory)
        runner = RoundRunner(distiller, directory)
        improver = ActorImprover(
            options=options,
            task=task,
            template=template,
            distributions=distributions,
            label_weights=label_weights,
            create_controller=create_exploring_controller,
            worker_pool=worker_pool,
            settings=settings,
            state_path=work_directory / "state",
        )

        def create_initial_weights() -> Weights:
            return (
                mlp.load_weights(initial_actor.model, template) if initial_actor else distiller.clone_student(initial)
            )

        def log_outcomes(subject: str, outcomes: pa.Table) -> pa.Table:
            summary = PolicyScore.from_outcomes(outcomes).format_summary(task.environment.success_label)
            log_info(f"{subject}: {summary} with no shield.")
            return outcomes

        state = improver.load_state(create_initial_weights)
        students = [initial]
        initial_shards = runner.validate_policy("00", distiller.load_student(initial))
        round_outcomes = [log_outcomes("Round 0", initial_shards.read_outcomes())]
        for round_index in range(1, options.rounds + 1):
            actor_directory = runner.get_round_directory(round_index) / ACTOR_SUBDIRECTORY
            if not actor_directory.exists():
                improver.improve_until(state, math.ceil(settings.step_count * round_index / options.rounds))
                distiller.write_actor(actor_directory, state.actor.export_weights(), initial, provenance)
            student, outcomes = runner.finish_round(
                round_index, students[-1], open_checkpoint(actor_directory), log_point
            )
            students.append(student)
            round_outcomes.append(log_outcomes(f"Round {round_index}", outcomes))

        teacher_outcomes = None
        if teacher:
            teacher_shards = runner.validate_policy("teacher", teacher)
            teacher_outcomes = log_outcomes("The teacher", teacher_shards.read_outcomes())
        kept_index = list_kept_rounds([PolicyScore.from_outcomes(outcomes) for outcomes in round_outcomes])[-1]
        _save_kept_checkpoint(students[kept_index], directory / "checkpoint")
        write_report(
            directory,
            task,
            round_outcomes,
            teacher_outcomes,
            teacher=teacher_name,
            shield=shield_name,
            ppo=asdict(state.learner.config) if state.learner else None,
            curve=state.curve,
            commands=provenance.commands,
        )
    if kept_index:
        log_info(f"Kept round {kept_index}.")
    else:
        log_info("No round improved on the student without losing successes, so the checkpoint is a copy of it.")
    return Path(options.out)
