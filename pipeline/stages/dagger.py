"""`dagger`: rounds of running the student, relabelling the states that it visits, and retraining."""

from dataclasses import dataclass, replace
from pathlib import Path

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy, Shield
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.validation import translate_validation_errors
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.data.checkpoints import TRAINING_LOG_FILE, read_training_log
from lunar_pilot.data.dataset import Dataset, open_dataset
from lunar_pilot.data.files import read_json, write_atomically, write_json
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.collection import ParallelConfig, collect_rollouts, discard_steps
from lunar_pilot.pipeline.extra_data import open_extra_datasets
from lunar_pilot.pipeline.option_parsers import MAX_EPISODES, parse_margins
from lunar_pilot.pipeline.options import DaggerOptions
from lunar_pilot.pipeline.outputs import WORK_SUBDIRECTORY, define_stage, format_command_line, open_output_directory
from lunar_pilot.pipeline.repetition import record_repetitions
from lunar_pilot.pipeline.report.page import write_training_page
from lunar_pilot.pipeline.stages.generate import collect_dataset
from lunar_pilot.pipeline.trainer import StudentTrainer, TrainingContext
from lunar_pilot.pipeline.validation_scores import (
    PLATEAU_ROUNDS,
    EpisodeScore,
    RoundScore,
    has_plateaued,
    matches_teacher,
    score_episodes,
    score_round,
    select_best_round,
)
from lunar_pilot.prompts.history import reveals_last_actions
from lunar_pilot.prompts.template import Template
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.compatibility import check_compatibility, check_dataset_compatibility
from lunar_pilot.runtime.loading import assemble_controller
from lunar_pilot.runtime.policies import resolve_student_checkpoint
from lunar_pilot.shield.rules import CostShield, NoShield, TeacherMix
from lunar_pilot.students.checkpoint import Checkpoint, copy_checkpoint, open_checkpoint
from lunar_pilot.students.pilot import Student
from lunar_pilot.tasks.registry import check_template_option, find_recorded_task
from lunar_pilot.tasks.task import Task
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.simple import EpsilonExploration

SCORE_FILE = "validation.json"
MAX_HISTORY_EXPLORATION = 0.1  # the fraction of random discrete actions for a student that sees its last ones


@dataclass(frozen=True)
class DaggerTrainer:
    """The steps of a round that run episodes. Each one's result is stored, so a resumed run skips it."""

    options: DaggerOptions
    task: Task
    teacher: Policy
    teacher_options: TeacherOptions
    distributions: episodes.Distributions
    parallel: ParallelConfig
    directory: Path

    @property
    def _validation_set(self) -> episodes.EpisodeSet:
        episode_count = self.options.validation_flights
        return episodes.build_training_set(self.distributions, episodes.VALIDATION_SEEDS, episode_count)

    def get_round_directory(self, round_index: int) -> Path:
        return self.directory / f"round-{round_index:02}"

    def _create_controller(self, checkpoint: Checkpoint, shield: Shield) -> Controller:
        student = Student(checkpoint, self.options.backend, self.options.device, self.options.precision)
        hint_policy = self.teacher if student.template.uses_hint else None
        return assemble_controller(self.task, student, shield, self.teacher, hint_policy)

    def _create_collection_shield(self, round_index: int, template: Template) -> Shield:
        """A tight shield would keep the student on the teacher's trajectory, where it has nothing more to learn."""
        has_costs = self.teacher_options.teacher in self.task.teachers.names_with_costs
        mode = self.options.collect or (self.task.defaults.collect if has_costs else "mixed")
        shield: Shield = TeacherMix(self.options.mix**round_index) if mode == "mixed" else NoShield()
        if mode == "shielded":
            margins = parse_margins(self.options.margins)
            shield = CostShield(margins[min(round_index, len(margins)) - 1])
        if self.task.actions.is_continuous:
            # A good student settles at the equilibrium, whose states would crowd the transients out of the data.
            return EpsilonExploration(self.task.actions, self.task.defaults.explore, shield)
        if reveals_last_actions(template.history):
            # After a random action the label differs from the last action, so copying that is penalized.
            epsilon = min(self.task.defaults.explore, MAX_HISTORY_EXPLORATION)
            return EpsilonExploration(self.task.actions, epsilon, shield)
        return shield

    def _select_episodes(self, checkpoint: Checkpoint, round_index: int) -> episodes.EpisodeSet:
        """Return the round's training episodes. With --screen, up to half are those where the student does worst."""
        first_seed = episodes.get_first_training_seed(self.options.seed, round_index)
        episode_count = self.options.flights
        screened_count = min(self.options.screen, MAX_EPISODES - episode_count)
        candidates = episodes.build_training_set(self.distributions, first_seed, episode_count + screened_count)
        if not screened_count:
            return candidates
        screened = candidates.get_slice(episode_count, screened_count)
        controller = replace(self._create_controller(checkpoint, NoShield()), teacher=None)
        work_directory = self.directory / WORK_SUBDIRECTORY / f"screen-{round_index:02}"
        shards = collect_rollouts(
            self.task, screened, controller, work_directory, "screening", self.parallel, discard_steps
        )
        outcomes = shards.read_outcomes().sort_by([("landed", "ascending"), ("return", "ascending")])
        worst_specs = [screened.specs[index] for index in outcomes["flight"][: episode_count // 2].to_pylist()]
        return episodes.EpisodeSet(
            self.distributions, [*candidates.specs[: episode_count - len(worst_specs)], *worst_specs]
        )

    def collect_dataset(self, checkpoint: Checkpoint, round_index: int) -> Dataset:
        """Run the student `checkpoint` on the round's training seeds, and label every state that it visits."""
        return collect_dataset(
            self.task,
            self._select_episodes(checkpoint, round_index),
            self._create_controller(
                checkpoint, self._create_collection_shield(round_index, checkpoint.metadata.template)
            ),
            self.get_round_directory(round_index) / "dataset",
            self.parallel,
            template=checkpoint.metadata.template,
            teacher_options=self.teacher_options,
            command=format_command_line(self.options),
        )

    def evaluate_checkpoint(self, checkpoint: Checkpoint, round_index: int) -> RoundScore:
        """Run the student on the validation episodes with no shield, and count what one would have vetoed."""
        run_on_main_process = self.parallel.distributed_state.run_on_main_process
        score_path = self.get_round_directory(round_index) / SCORE_FILE
        if not run_on_main_process(score_path.exists):
            controller = self._create_controller(checkpoint, NoShield())
            if self.task.actions.is_continuous:
                controller = replace(controller, teacher=None)
            work_directory = self.directory / WORK_SUBDIRECTORY / score_path.parent.name
            shards = collect_rollouts(
                self.task, self._validation_set, controller, work_directory, "validating", self.parallel
            )
            run_on_main_process(
                lambda: write_json(score_path, score_round(self.task, checkpoint, round_index, shards).model_dump())
            )
        score = RoundScore.model_validate(read_json(score_path))
        message = f"Round {round_index}: {score.format_summary(self.task.environment.success_label)} with no shield"
        if score.veto_rate is not None:
            message += f"; {score.veto_rate:.1%} of actions would be vetoed at margin {score.margin:g}"
        log_info(f"{message}.")
        return score

    def evaluate_teacher(self) -> EpisodeScore:
        controller = assemble_controller(self.task, self.teacher, NoShield())
        work_directory = self.directory / WORK_SUBDIRECTORY / "teacher"
        shards = collect_rollouts(
            self.task, self._validation_set, controller, work_directory, "validating", self.parallel, discard_steps
        )
        score = score_episodes(self.task, shards)
        log_info(f"The teacher {score.format_summary(self.task.environment.success_label)} on the validation episodes.")
        return score

    def get_stop_reason(self, scores: list[RoundScore], teacher_score: EpisodeScore | None) -> str | None:
        """Return why no further round should run after those in `scores`, or None to continue."""
        round_count = len(scores) - 1
        if round_count < self.options.rounds:
            return None
        if teacher_score is None:
            return "it finished the requested rounds"
        if matches_teacher(select_best_round(scores), teacher_score, self.task.defaults.return_tolerance):
            return "the student matches the teacher on the validation episodes"
        if has_plateaued(scores):
            return f"the student stopped improving for {PLATEAU_ROUNDS} rounds, short of the teacher"
        if round_count >= (self.options.max_rounds or 0):
            return f"it reached the limit of {round_count} rounds, with the student still short of the teacher"
        return None


def _resolve_distributions(task: Task, options: DaggerOptions, dataset: Dataset) -> episodes.Distributions:
    stored = dataset.manifest.conditions
    if options.scenario or options.map or options.faults or options.fault_at or not stored:
        return episodes.resolve_distributions(task, options, "random", dataset.manifest.template)
    with translate_validation_errors(dataset.directory):
        return {label: task.scenarios.load_distribution(values) for label, values in stored.items()}


def _check_inputs(task: Task, checkpoint: Checkpoint, dataset: Dataset, options: DaggerOptions) -> None:
    template = checkpoint.metadata.template
    check_compatibility(checkpoint, task)
    check_dataset_compatibility(dataset, task)
    check_template_option(task, template, options.template, checkpoint.directory)
    if checkpoint.metadata.bits:
        raise InputError(f"{checkpoint.directory} is quantised, and can't be trained: use the checkpoint it came from")
    is_own_dataset = dataset.fingerprint in checkpoint.metadata.provenance.datasets
    if not (template.has_same_text(dataset.manifest.template) or options.template or is_own_dataset):
        raise InputError(
            f"{dataset.directory} has the template {dataset.manifest.template.name}, which isn't the checkpoint's,"
            f" {template.name}: add --template {template.name} to write its prompts anew"
        )
    if options.max_rounds and options.max_rounds < options.rounds:
        raise InputError(f"--max-rounds {options.max_rounds} is less than --rounds {options.rounds}")


def save_best_checkpoint(
    best: Checkpoint,
    scores: list[RoundScore],
    stop_reason: str,
    directory: Path,
    dataset: Dataset,
    options: DaggerOptions,
) -> None:
    """Write `directory/checkpoint` and the report. The checkpoint is calibrated on the states that it visits."""
    best_score = select_best_round(scores)
    rounds = [score.model_dump() for score in scores]
    training_log = read_training_log(best.directory)
    training_log |= {"rounds": rounds, "chosen": best_score.round, "stop_reason": stop_reason}
    if not (directory / "checkpoint").exists():
        with write_atomically(directory / "checkpoint") as temporary_path:
            copy_checkpoint(best, temporary_path, best_score.temperature)
            write_json(temporary_path / TRAINING_LOG_FILE, training_log)
            record_repetitions(temporary_path, dataset, options)
    training_log = read_training_log(directory / "checkpoint")
    write_training_page(directory / "report.html", training_log, best.metadata.provenance.commands)


@define_stage(DaggerOptions)
def dagger(options: DaggerOptions) -> Path:
    dataset = open_dataset(options.data)
    datasets = [dataset, *open_extra_datasets(options.extra_data, dataset)]
    task = find_recorded_task(dataset.manifest.task, options.task)
    initial = resolve_student_checkpoint(options.checkpoint, task)
    _check_inputs(task, initial, dataset, options)
    teacher_options = registry.resolve_teacher_options(task, options, dataset.manifest.teacher)
    if options.collect == "shielded" and teacher_options.teacher not in task.teachers.names_with_costs:
        raise InputError(
            f"{teacher_options.teacher} gives no costs for a shield to compare: use --collect mixed or alone"
        )
    teacher = registry.create_teacher(task, teacher_options)
    distributions = _resolve_distributions(task, options, dataset)
    context = TrainingContext(options, initial.model)
    distributed = context.distributed_state
    parallel = ParallelConfig(WorkerPool(options.workers, options.ray), distributed)
    provenance = initial.metadata.provenance
    provenance_update = {
        "commands": (*provenance.commands, format_command_line(options)),
        "teacher": registry.describe_teacher(teacher_options),
    }
    fingerprints = {
        "dataset": "".join(source.fingerprint for source in datasets),
        "checkpoint": initial.compute_input_fingerprint(),
        "conditions": episodes.compute_fingerprint(task, distributions),
        "teacher": registry.compute_teacher_fingerprint(task, teacher_options),
        "processes": str(distributed.world_size),  # which sets where the shards begin
    }
    source_paths = [*(source.directory for source in datasets), initial.directory, *episodes.list_source_files(options)]

    with (
        open_output_directory(options, fingerprints, source_paths, distributed) as directory,
        context.open_trackers(directory) as log_point,
    ):
        rounds = DaggerTrainer(options, task, teacher, teacher_options, distributions, parallel, directory)
        work_directory = directory / WORK_SUBDIRECTORY
        trainer = StudentTrainer(context, initial.model, initial.metadata.template, work_directory, provenance.tune)
        context.log_device()
        teacher_score = rounds.evaluate_teacher() if options.max_rounds else None
        students = [initial]
        scores = [rounds.evaluate_checkpoint(initial, 0)]
        while not (stop_reason := rounds.get_stop_reason(scores, teacher_score)):
            round_index = len(scores)
            previous = students[-1]
            for source in [*(datasets if round_index == 1 else []), rounds.collect_dataset(previous, round_index)]:
                trainer.add_dataset(source)
            checkpoint_directory = rounds.get_round_directory(round_index) / "checkpoint"
            if not distributed.run_on_main_process(checkpoint_directory.exists):
                updated_provenance = previous.metadata.provenance.model_copy(update=provenance_update)
                metadata = previous.metadata.model_copy(update={"provenance": updated_provenance})
                trainer.train_round(previous.model, metadata, checkpoint_directory, log_point, round_index)
            students.append(open_checkpoint(checkpoint_directory))
            scores.append(rounds.evaluate_checkpoint(students[-1], round_index))
        best_index = select_best_round(scores).round
        distributed.run_on_main_process(
            lambda: save_best_checkpoint(students[best_index], scores, stop_reason, directory, dataset, options)
        )
        del trainer  # closes its files before the directory is renamed
    log_info(f"Kept round {best_index}. DAgger stopped because {stop_reason}.")
    return Path(options.out)
