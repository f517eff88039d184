"""Reading a user's template file."""

from collections.abc import Callable, Mapping
from pathlib import Path

from lunar_pilot.core.actions import ActionCodec, MultiDiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import HINT
from lunar_pilot.core.validation import lookup_by_name, read_toml, translate_validation_errors
from lunar_pilot.prompts.history_layout import HistoryLayout
from lunar_pilot.prompts.matching import normalize_action_name, require_matching_questions
from lunar_pilot.prompts.template import Slot, Template

DERIVED_KEYS = ("actuators", "multi_discrete", "units")  # these come from the task, never from the file


def _sort_action_choices(slot: Slot, codec: ActionCodec) -> Slot:
    """A slot that shows an action, such as the hint, lists the actions by name too."""
    choices = {normalize_action_name(choice): choice for choice in slot.choices or ()}
    action_names = list(map(normalize_action_name, codec.names))
    if sorted(choices) != sorted(action_names):
        return slot
    return slot.model_copy(update={"choices": tuple(choices[name] for name in action_names)})


def read_template(
    path: Path,
    units: Mapping[str, str],
    codec: ActionCodec,
    get_default_template: Callable[[], Template],
    *,
    record_units: bool,
) -> Template:
    """Read a template, and put its options in the order of the task's actions.

    Args:
        path: A TOML file with `slots` and, optionally, `questions` and `history`.
        units: The unit of each feature that the task offers.
        codec: The task's actions.
        get_default_template: Supplies the questions if the file has none.
        record_units: Whether the template keeps its features' units, to detect a later change in the task.
    """
    table = {"name": path.stem, **read_toml(path)}
    if derived_keys := table.keys() & DERIVED_KEYS:
        raise InputError(f"{path}: {min(derived_keys)}: unknown key")
    if codec.is_continuous and "questions" in table:
        raise InputError(f"{path}: leave out `questions`: for continuous actions they follow from the actuators")
    if "questions" not in table:
        default = get_default_template()
        table |= {"questions": default.questions, "actuators": default.actuators}
    with translate_validation_errors(path):
        template = Template.model_validate(table | {"multi_discrete": isinstance(codec, MultiDiscreteCodec)})
    for name in template.history:
        if name in units or name not in template.feature_names:
            cause = "the task has a field of that name" if name in units else "no slot has it as its field"
            raise InputError(f"{path}: history {name}: {cause}")
    template = template.define_history(units, codec)
    if template.history:
        HistoryLayout(template.history, codec)  # validates the names of actions
    for name in template.input_names:
        lookup_by_name(f"field in {path}:", name, dict.fromkeys((*units, *[HINT] * codec.is_discrete)))

    if not codec.is_continuous:
        slots = tuple(_sort_action_choices(slot, codec) for slot in template.slots)
        questions = require_matching_questions(template.questions, codec, path)
        template = template.model_copy(update={"slots": slots, "questions": questions})
    used_units = {name: units[name] for name in template.input_names if name in units and record_units}
    return template.model_copy(update={"units": used_units})
