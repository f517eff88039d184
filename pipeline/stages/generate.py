"""`generate`: episodes labelled by the teacher, as a dataset."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.validation import normalize_name
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.data.dataset import MANIFEST_FILE, Dataset, finish_dataset, label_shard, open_dataset
from lunar_pilot.data.files import remove_path
from lunar_pilot.data.records import write_tables
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.collection import ParallelConfig, collect_rollouts
from lunar_pilot.pipeline.options import GenerateOptions
from lunar_pilot.pipeline.outputs import WORK_SUBDIRECTORY, define_stage, format_command_line, open_output_directory
from lunar_pilot.prompts.template import Template
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.loading import assemble_controller
from lunar_pilot.runtime.policies import load_policy
from lunar_pilot.tasks.registry import find_task, find_template
from lunar_pilot.tasks.task import Task
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.simple import EpsilonExploration


def collect_dataset(
    task: Task,
    episode_set: episodes.EpisodeSet,
    controller: Controller,
    directory: Path,
    parallel: ParallelConfig,
    *,
    template: Template,
    teacher_options: TeacherOptions,
    command: str,
) -> Dataset:
    """Run the episodes, and store every visited state with its label from the controller's teacher.

    Args:
        task: Supplies the simulator.
        episode_set: The episodes.
        controller: Has a teacher.
        directory: Becomes the dataset. If it already is one, nothing is run.
        parallel: Who runs the episodes.
        template: Gives the prompts and questions.
        teacher_options: Recorded in the manifest.
        command: Recorded in the manifest.
    """
    run_on_main_process = parallel.distributed_state.run_on_main_process
    if run_on_main_process((directory / MANIFEST_FILE).exists):
        return open_dataset(directory)
    work_directory = directory / WORK_SUBDIRECTORY
    step_writer = partial(label_shard, directory, template)
    shards = collect_rollouts(task, episode_set, controller, work_directory, "collecting", parallel, step_writer)

    def write_manifest() -> None:
        write_tables(directory / "flights.parquet", shards.iter_episode_tables())
        finish_dataset(
            directory,
            task=task.name,
            template=template,
            actions=task.actions.names,
            fields=task.features.descriptions,
            teacher=registry.describe_teacher(teacher_options),
            conditions=episodes.describe_distributions(episode_set.distributions),
            command=command,
        )
        remove_path(work_directory)

    run_on_main_process(write_manifest)
    return open_dataset(directory)


@define_stage(GenerateOptions)
def generate(options: GenerateOptions) -> Path:
    task = find_task(options.task)
    teacher_options = registry.resolve_teacher_options(task, options)
    teacher = registry.create_teacher(task, teacher_options)
    template = find_template(task, options.template)
    template_defaults = task.defaults.template_defaults.get(template.name, {})
    resolved = replace(options, **{name: getattr(options, name) or value for name, value in template_defaults.items()})
    distributions = episodes.resolve_distributions(task, resolved, "random", template)
    first_seed = episodes.get_first_training_seed(options.seed)
    episode_set = episodes.build_training_set(distributions, first_seed, options.flights)

    is_teacher_acting = normalize_name(resolved.pilot) in (None, teacher_options.teacher)
    loaded = None if is_teacher_acting else load_policy(resolved.pilot, task)
    exploration = EpsilonExploration(
        task.actions, task.defaults.explore if options.explore is None else options.explore
    )
    hint_policy = teacher if loaded and loaded.template and loaded.template.uses_hint else None
    controller = assemble_controller(task, loaded.policy if loaded else teacher, exploration, teacher, hint_policy)

    fingerprints = {
        "conditions": episodes.compute_fingerprint(task, distributions),
        "template": template.model_dump_json(),
        "pilot": loaded.compute_fingerprint() if loaded else "",
        "teacher": registry.compute_teacher_fingerprint(task, teacher_options),
    }
    source_paths = episodes.list_source_files(options) + (loaded.source_paths if loaded else [])
    with open_output_directory(options, fingerprints, source_paths) as directory:
        manifest = collect_dataset(
            task,
            episode_set,
            controller,
            directory,
            ParallelConfig(WorkerPool(options.workers, options.ray)),
            template=template,
            teacher_options=teacher_options,
            command=format_command_line(options),
        ).manifest
    log_info(f"Labelled {manifest.row_count:,} states from {manifest.flights:,} flights.")
    if manifest.unlabelled:
        log_info(f"The teacher gave no action for {manifest.unlabelled:,} more states, which are left unlabelled.")
    return Path(options.out)
