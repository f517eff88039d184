"""Copying a policy between the student and the actor: cloning before PPO, and DAgger after it."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.jit import limit_to_one_thread
from lunar_pilot.data.files import write_atomically
from lunar_pilot.data.records import get_column, get_struct_columns
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.collection import ParallelConfig, collect_rollouts
from lunar_pilot.pipeline.outputs import format_command_line
from lunar_pilot.pipeline.rl.actor import ActorNetwork, ActorTeacher
from lunar_pilot.pipeline.rl.networks import TrainableActor
from lunar_pilot.pipeline.rl.options import MAX_PASSES, RlFinetuneOptions
from lunar_pilot.pipeline.stages.generate import collect_dataset
from lunar_pilot.pipeline.trainer import CurveLogger, StudentTrainer, TrainingContext
from lunar_pilot.runtime.loading import assemble_controller, create_feature_extractor
from lunar_pilot.students import bases, mlp
from lunar_pilot.students.checkpoint import (
    Checkpoint,
    Provenance,
    Weights,
    create_metadata,
    open_checkpoint,
    write_metadata,
    write_model,
)
from lunar_pilot.students.pilot import Student
from lunar_pilot.tasks.task import Task
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.simple import EpsilonExploration

EXPLORATION_FRACTION = 0.02  # of the steps in a collected episode, so that the data surrounds the usual trajectories
LABEL_SOFTNESS = 0.4  # the default. Soft labels show how far the actor is from choosing each other action.
MATCHED_SOFTNESS = 0.04  # at which a student's confidence is near its agreement with the actor


@dataclass(frozen=True)
class Distiller:
    """Each step's result is stored below `work_directory`, so a resumed run skips it."""

    options: RlFinetuneOptions
    task: Task
    distributions: episodes.Distributions
    parallel: ParallelConfig
    context: TrainingContext
    work_directory: Path

    def load_student(self, checkpoint: Checkpoint) -> Student:
        return Student(checkpoint, self.options.backend, self.options.device, self.options.precision)

    def create_actor_teacher(self, actor: Checkpoint) -> ActorTeacher:
        feature_extractor = create_feature_extractor(self.task, actor.metadata.template)
        return ActorTeacher(ActorNetwork.from_checkpoint(actor), feature_extractor)

    def _build_episode_set(self, block_index: int) -> episodes.EpisodeSet:
        first_seed = episodes.get_first_training_seed(self.options.seed, block_index)
        return episodes.build_training_set(self.distributions, first_seed, self.options.flights)

    def clone_student(self, student: Checkpoint) -> Weights:
        """Return the weights of a new `mlp` that gives the answers of `student` on the states that it visits."""
        template = student.metadata.template
        exploration = EpsilonExploration(self.task.actions, EXPLORATION_FRACTION)
        controller = assemble_controller(self.task, self.load_student(student), exploration)
        directory = self.work_directory / "cloning"
        shards = collect_rollouts(
            self.task, self._build_episode_set(0), controller, directory, "cloning", self.parallel
        )
        steps = pa.concat_tables(shards.iter_step_tables(["fields", "probabilities"]))
        model = bases.prepare_base_model(bases.resolve_base("mlp"), template, directory / "base", bases.Architecture())
        weights = mlp.load_weights(model, template, self.options.seed)
        actor = TrainableActor(weights, template.codec)
        with limit_to_one_thread():
            actor.clone_answers(
                mlp.compute_inputs(weights, template, get_struct_columns(steps)),
                template.codec.split_probabilities(get_column(steps, "probabilities")),
                make_rng("cloning", self.options.seed),
            )
        return actor.export_weights()

    def write_actor(self, directory: Path, weights: Weights, student: Checkpoint, provenance: Provenance) -> None:
        """Write `weights` as an `mlp` checkpoint with the template of `student`."""
        template = student.metadata.template
        layers = mlp.list_layers(weights)
        architecture = bases.Architecture(width=len(layers[0][1]), layer_count=len(layers) - 1)
        model = bases.prepare_base_model(
            bases.resolve_base("mlp"), template, self.work_directory / "base", architecture
        )
        mlp_provenance = provenance.model_copy(update={"base": "mlp", "tune": "full"})
        with write_atomically(directory) as temporary_directory:
            write_model(temporary_directory, model, weights, 1.0)
            write_metadata(temporary_directory, create_metadata("mlp", self.task.name, template, mlp_provenance))

    def distill_actor(
        self, actor: Checkpoint, student: Checkpoint, round_index: int, log_point: CurveLogger
    ) -> Checkpoint:
        """Train `student` on the labels of `actor`. The actor flies the first pass, and the student the later ones."""
        template = student.metadata.template
        round_directory = self.work_directory / f"distillation-{round_index:02}"
        softness = LABEL_SOFTNESS if self.options.softness is None else self.options.softness
        context = copy.copy(self.context)
        context.options = replace(self.options, softness=softness)
        mode = student.metadata.provenance.tune
        trainer = StudentTrainer(context, student.model, template, round_directory, mode, MATCHED_SOFTNESS)
        teacher = self.create_actor_teacher(actor)
        collect = partial(
            collect_dataset,
            parallel=self.parallel,
            template=template,
            teacher_options=TeacherOptions(teacher="actor"),
            command=format_command_line(self.options),
        )
        for pass_index in range(self.options.passes):
            block_index = (round_index - 1) * MAX_PASSES + pass_index + 1
            policy: Policy = self.load_student(student) if pass_index else teacher
            exploration = EpsilonExploration(self.task.actions, EXPLORATION_FRACTION)
            controller = assemble_controller(self.task, policy, exploration, teacher)
            dataset_directory = round_directory / f"dataset-{pass_index}"
            trainer.add_dataset(collect(self.task, self._build_episode_set(block_index), controller, dataset_directory))
            student_directory = round_directory / f"student-{pass_index}"
            if not student_directory.exists():
                trainer.train_round(student.model, student.metadata, student_directory, log_point, block_index)
            student = open_checkpoint(student_directory)
        return student
