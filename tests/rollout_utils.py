"""Shorthand for running episodes in tests."""

from lunar_pilot.data.records import TIMING_COLUMNS
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.collection import run_episode_batch
from lunar_pilot.pipeline.option_groups import RolloutOptions
from lunar_pilot.runtime.loading import assemble_controller
from lunar_pilot.runtime.registry import create_scripted_policy, create_shield, create_teacher
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.teacher_options import TeacherOptions

ARCADE = find_task("arcade")
GYM = find_task("gym")


def build_episode_set(seeds="0-2", task=ARCADE, **options):
    distributions = episodes.resolve_distributions(task, RolloutOptions(**options), "random", None)
    return episodes.build_evaluation_set(distributions, seeds)


def run_policy(policy, episode_set, shield="off", margin=0.0, teacher="mpc", indices=None, task=ARCADE):
    """Return the episode table and the step table, as dicts of lists."""
    if isinstance(policy, str):
        policy = create_scripted_policy(task, policy)
    teacher_policy = create_teacher(task, TeacherOptions(teacher=teacher)) if shield != "off" else None
    controller = assemble_controller(task, policy, create_shield(task, shield, margin), teacher_policy)
    start, stop, _ = (indices or slice(None)).indices(len(episode_set))
    simulator = task.environment.create_simulator()
    episode_table, step_table = run_episode_batch(
        simulator, episode_set.get_slice(start, stop - start), start, controller
    )
    return episode_table.to_pydict(), step_table.drop_columns(TIMING_COLUMNS).to_pydict()
