"""Extends an inferred template with slots for history features."""

from collections.abc import Mapping

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, MultiDiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.records import FeatureMap
from lunar_pilot.prompts.history import HistoryFeature, list_part_names
from lunar_pilot.prompts.infer import infer_template
from lunar_pilot.prompts.template import SEPARATOR, Slot, Template


def _infer_action_slot(name: str, part_name: str, features: FeatureMap, codec: ActionCodec) -> Slot:
    part_index = list_part_names(codec).index(part_name)
    if isinstance(codec, ContinuousCodec):
        actuator = codec.actuators[part_index]
        return infer_template({name: actuator.unit}, features, codec, {name: (actuator.low, actuator.high)}).slots[0]
    option_names = codec.option_names[part_index] if isinstance(codec, MultiDiscreteCodec) else codec.names
    choices = tuple(option.replace(SEPARATOR.strip(), ",") for option in option_names)
    return Slot(field=name, text=f"{name.replace('_', ' ')} {{}}", choices=choices)


def add_history_slots(
    template: Template,
    history: Mapping[str, HistoryFeature],
    features: FeatureMap,
    excursions: FeatureMap | None = None,
) -> Template:
    """Return `template` with a slot for each feature in `history`, in the unit of its source.

    Args:
        template: From `infer_template`. It has a slot for every field that `history` samples.
        history: The features to add, by name.
        features: Their values in a teacher's episodes, which set the ranges and the rounding. Shape (row_count,) each.
        excursions: Their values in an untrained policy's episodes, which extend the ranges.
    """
    codec = template.codec
    units = template.get_units()
    slots = []
    for name, feature in history.items():
        if feature.action:
            slots.append(_infer_action_slot(name, feature.action, features, codec))
            continue
        try:
            slots += infer_template({name: units[feature.source_names[0]]}, features, codec, None, excursions).slots
        except InputError as error:  # a field can be readable while its change in one step is too small
            log_info(f"The prompt leaves out a history feature, because {error}.")
    definitions = {slot.field: history[slot.field] for slot in slots}
    return template.model_copy(update={"slots": (*template.slots, *slots), "history": definitions})
