"""`model.json`, which tells the user of an exported model what its input and output mean."""

from collections.abc import Mapping
from typing import Any, Literal

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, MultiDiscreteCodec
from lunar_pilot.core.validation import Record
from lunar_pilot.prompts.history import HistoryFeature
from lunar_pilot.prompts.history_layout import HistoryLayout
from lunar_pilot.prompts.template import Slot, Template
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.students.export.history_graph import count_state_elements
from lunar_pilot.students.export.verification import Verification

DESCRIPTION_FILE = "model.json"


class FeatureDescription(Record, frozen=True):
    text: str  # the prompt's phrase, which shows the unit
    description: str | None  # from the task, if it is known
    range: tuple[float, float] | None  # the values that the student was trained to read
    choices: tuple[str, ...] | None  # if the feature is an index into these


class ActionDescription(Record, frozen=True):
    type: Literal["discrete", "multi_discrete", "continuous"]
    shape: tuple[int, ...]  # of one row
    names: tuple[str, ...]  # of each action, part or actuator
    options: tuple[tuple[str, ...], ...] | None = None  # of each part
    units: tuple[str, ...] | None = None
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None


class HistoryDescription(Record, frozen=True):
    inputs: tuple[str, ...]  # what a program measures, in the order of the history's input
    state_size: int  # of history.onnx
    definitions: dict[str, HistoryFeature]  # of the features that the history computes
    verification: Verification | None  # None for C with no compiler


class ModelDescription(Record, frozen=True):
    format: str = "lunar-pilot model"
    format_version: int = 1
    task: str
    base: str
    checkpoint_fingerprint: str
    features: tuple[str, ...]  # in the order of the input's columns
    feature_details: dict[str, FeatureDescription]
    action: ActionDescription
    verification: Verification
    history: HistoryDescription | None = None


def _describe_feature(slot: Slot, feature_descriptions: Mapping[str, str]) -> FeatureDescription:
    description = feature_descriptions.get(slot.field)
    return FeatureDescription(text=slot.text, description=description, range=slot.range, choices=slot.choices)


def _describe_action(codec: ActionCodec) -> ActionDescription:
    common_fields: dict[str, Any] = {"shape": codec.action_shape, "names": codec.names}
    if isinstance(codec, ContinuousCodec):
        return ActionDescription(
            type="continuous",
            units=tuple(actuator.unit for actuator in codec.actuators),
            low=tuple(codec.low.tolist()),
            high=tuple(codec.high.tolist()),
            **common_fields,
        )
    if isinstance(codec, MultiDiscreteCodec):
        return ActionDescription(type="multi_discrete", options=codec.option_names, **common_fields)
    return ActionDescription(type="discrete", **common_fields)


def describe_history(template: Template, verification: Verification | None) -> HistoryDescription:
    """Describe the exported history of `template`, which has at least one history feature."""
    return HistoryDescription(
        inputs=template.input_names,
        state_size=count_state_elements(HistoryLayout(template.history, template.codec)),
        definitions=template.history,
        verification=verification,
    )


def describe_model(
    checkpoint: Checkpoint,
    feature_descriptions: Mapping[str, str],
    verification: Verification,
    history: HistoryDescription | None = None,
) -> ModelDescription:
    """Describe the export of `checkpoint`. `feature_descriptions` is its task's, or empty if that is not loaded."""
    template = checkpoint.metadata.template
    return ModelDescription(
        task=checkpoint.metadata.task,
        base=checkpoint.metadata.provenance.base,
        checkpoint_fingerprint=checkpoint.fingerprint,
        features=template.feature_names,
        feature_details={slot.field: _describe_feature(slot, feature_descriptions) for slot in template.slots},
        action=_describe_action(template.codec),
        verification=verification,
        history=history,
    )
