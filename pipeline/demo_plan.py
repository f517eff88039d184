"""Sizing `demo` for a pretrained base, whose decisions cost thousands of times more than `nano`'s."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lunar_pilot.data.dataset import Dataset
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.option_groups import ScenarioOptions
from lunar_pilot.pipeline.trainer import StudentTrainer, TrainingContext
from lunar_pilot.students import bases
from lunar_pilot.students.compute_cost import format_duration
from lunar_pilot.tasks.task import Task

CPU_VALIDATION_FLOPS = 1e13  # for one round's validation episodes: about two minutes of a core
MIN_VALIDATION_EPISODE_COUNT = 9
ROLLOUT_BATCH_SIZE = 16  # states in one forward pass, typically
COLLECTION_SECONDS = 60  # for the mlp's DAgger, and for loading and saving weights


@dataclass(frozen=True)
class DemoPlan:
    dagger_options: dict[str, Any]  # which replace the task's
    estimate: str  # of the time, as a sentence


def plan_demo(task: Task, base: bases.Base, dataset: Dataset, context: TrainingContext, directory: Path) -> DemoPlan:
    """Choose how many episodes the pretrained student runs itself, and estimate the time.

    Args:
        task: Supplies the episode counts that `nano` has.
        base: A pretrained one.
        dataset: The teacher's episodes, which give the lengths of a prompt and of an episode.
        context: Has the device.
        directory: For temporary files.
    """
    manifest = dataset.manifest
    model = bases.prepare_base_model(base, manifest.template, directory / "base", bases.Architecture())
    trainer = StudentTrainer(context, model, manifest.template, directory)
    trainer.add_dataset(dataset)
    cost_model = trainer.build_cost_model(model)
    episode_steps = manifest.row_count / manifest.flights

    validation_count = task.defaults.demo["dagger"]["validation_flights"]
    # The first round has trained on the mlp's rounds already, so another runs only if validation asks for it.
    dagger_options: dict[str, Any] = {"rounds": 0}
    if trainer.began_on_cpu:
        affordable_count = int(CPU_VALIDATION_FLOPS / max(cost_model.count_flops(episode_steps), 1))
        validation_count = min(validation_count, max(MIN_VALIDATION_EPISODE_COUNT, affordable_count))
        dagger_options |= {"validation_flights": validation_count, "flights": validation_count, "screen": 0}

    distributions = episodes.resolve_distributions(task, ScenarioOptions(), task.defaults.faults, manifest.template)
    evaluation_count = len(episodes.build_evaluation_set(distributions, task.defaults.seeds))
    evaluation_count *= 2 if task.is_user_defined else 1  # `compare` runs them too
    episode_seconds = cost_model.estimate_forward_seconds(episode_steps, ROLLOUT_BATCH_SIZE)
    training_seconds = trainer.estimate_round_seconds(model)
    round_seconds = training_seconds + validation_count * episode_seconds
    evaluation_seconds = evaluation_count * episode_seconds
    estimate = (
        f"On {context.device}, {base.name} will take"
        f" {format_duration(COLLECTION_SECONDS + round_seconds + evaluation_seconds)}, of which the last"
        f" {evaluation_count} episodes take {format_duration(evaluation_seconds)}. If it falls short of the"
        f" teacher in validation, each DAgger round adds"
        f" {format_duration(round_seconds + validation_count * episode_seconds)}."
    )
    return DemoPlan(dagger_options, estimate)
