"""Tasks and their templates, by name. Each task is imported only when it is used."""

import importlib
from functools import partial
from pathlib import Path

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import lookup_by_name, normalize_name
from lunar_pilot.prompts.reading import read_template
from lunar_pilot.prompts.template import Template
from lunar_pilot.tasks.plant.definition import DEFAULT_PLANT_NAME, Plant
from lunar_pilot.tasks.task import Task

BUILT_IN_TASKS = ("arcade", "gym")


def find_task(name: str | Plant) -> Task:
    """Return a built-in task, or a user's: `file.py`, `module:name`, or the `Plant` itself."""
    if isinstance(name, Plant) or ":" in name or normalize_name(name).endswith(".py"):
        from lunar_pilot.tasks.plant.loading import load_plant
        from lunar_pilot.tasks.plant.task import build_plant_task

        plant, source = (name, b"") if isinstance(name, Plant) else load_plant(name.strip())
        if normalize_name(str(plant)) in BUILT_IN_TASKS:
            raise InputError(f"{plant} is the name of a built-in task: give the Plant another `name`")
        return build_plant_task(plant, source)
    if normalize_name(name).startswith("lunarlander"):
        raise InputError(
            f"{name}: use --task gym, which is LunarLander-v3. Gymnasium has retired v2, whose physics differ"
        )
    if normalize_name(name) not in BUILT_IN_TASKS:
        raise InputError(
            f"unknown task {name!r}: choose from {', '.join(BUILT_IN_TASKS)}, or give your file.py or module:name"
        )
    task: Task = importlib.import_module(f"{__package__}.{normalize_name(name)}").TASK
    return task


def matches_task_name(recorded_name: str, task: Task) -> bool:
    """Return whether something that was recorded under `recorded_name` may be for `task`.

    A plant without a `name` is named after its file only when it is loaded from that file. So the default name
    matches any user's task, and the checks of actions, fields and units decide.
    """
    names = {recorded_name, task.name}
    return len(names) == 1 or (DEFAULT_PLANT_NAME in names and names.isdisjoint(BUILT_IN_TASKS))


def find_recorded_task(recorded_name: str, reference: str | Plant | None) -> Task:
    """Return the task of a dataset or checkpoint. They record only its name, so a user's task needs `reference`."""
    if not reference and recorded_name not in BUILT_IN_TASKS:
        raise InputError(
            f"this was made for the task {recorded_name!r}, which isn't built in: name its file with --task"
        )
    task = find_task(reference or recorded_name)
    if not matches_task_name(recorded_name, task):
        raise InputError(f"this was made for the task {recorded_name!r}, not for {task.name!r}")
    return task


def find_template(task: Task, name: str | None) -> Template:
    """Return the built-in template `name`, the one in the TOML file `name`, or the default one of `task`."""
    get_templates = task.features.get_templates
    if not name:
        return next(iter(get_templates().values()))
    if Path(name).is_file() and (task.is_user_defined or normalize_name(name) not in get_templates()):
        get_default = partial(find_template, task, None)
        units = task.features.descriptions
        return read_template(Path(name), units, task.actions, get_default, record_units=task.is_user_defined)
    return lookup_by_name("template", name, get_templates())


def check_template_option(task: Task, template: Template, name: str | None, directory: Path) -> None:
    """Raise InputError if `--template name` was given, and is not the `template` of the checkpoint in `directory`."""
    if name and not find_template(task, name).has_same_text(template):
        raise InputError(f"{directory} was trained on its own template, {template.name}, not on {name}")
