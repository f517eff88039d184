"""The compiled lookup from features to a graph's inputs, against the prompt renderer."""

import numpy as np
import pytest

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.feature_table import FeatureTable
from lunar_pilot.prompts.render import PromptRenderer, build_slot_vocabulary
from lunar_pilot.prompts.template import Question, Slot, Template
from lunar_pilot.students.graph.inputs import InputEncoder

SPEED_SLOT = Slot(field="speed", text="speed {}", range=(-30, 30), decimals=2, digits=2)
TEMPLATE = Template(
    name="test",
    slots=(SPEED_SLOT, Slot(field="gear", text="gear {}", choices=("low", "middle", "high"))),
    questions={"action": Question(instructions="Which?", criteria=("brake", "coast"))},
)
RENDERER = PromptRenderer(TEMPLATE)


def build_feature_maps(speeds, gears):
    """The same features as a dict, and as a table whose columns are in another order."""
    table = FeatureTable({"gear": 0, "unused": 1, "speed": 2}, np.column_stack([gears, gears, speeds]).astype(float))
    return {"speed": np.array(speeds), "gear": np.array(gears)}, table


def test_tokens_are_those_of_the_rendered_phrases_on_both_sides_of_every_edge():
    edges = build_slot_vocabulary(SPEED_SLOT).edges
    speeds = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), [-1e300, 1e300]])
    phrases = [phrase for slot_phrases in RENDERER.slot_phrases for phrase in slot_phrases][::-1]
    token_ids = [[phrases.index(phrase) for phrase in slot_phrases] for slot_phrases in RENDERER.slot_phrases]
    encoder = InputEncoder(TEMPLATE, token_ids)
    for features in build_feature_maps(speeds, np.arange(len(speeds)) % 3):
        prompts = ["; ".join(phrases[int(token)] for token in row) for row in encoder.encode_features(features)]
        assert prompts == RENDERER.render_prompts(features)


def test_mlp_inputs_are_the_features_in_the_template_order():
    for features in build_feature_maps([0.125, -99.0], [2, 0]):
        assert InputEncoder(TEMPLATE).encode_features(features).tolist() == [[0.125, 2], [-99, 0]]


@pytest.mark.parametrize(
    ("speed", "gear", "message"),
    [
        (np.nan, 0, "speed is not a finite"),
        (-np.inf, 0, "speed is not a finite"),
        (1, 3, "gear is 3"),
        (1, -1, "gear is -1"),
        (1, 0.5, "gear is 0.5"),
    ],
)
def test_invalid_feature_is_named(speed, gear, message):
    for features in build_feature_maps([0.0, speed], [0, gear]):
        with pytest.raises(InputError, match=message):
            InputEncoder(TEMPLATE).encode_features(features)


def test_missing_or_text_feature_is_named():
    encoder = InputEncoder(TEMPLATE)
    with pytest.raises(InputError, match="needs the field gear"):
        encoder.encode_features(FeatureTable({"speed": 0}, np.zeros((1, 1))))
    with pytest.raises(InputError, match="speed is not a finite"):
        encoder.encode_features({"speed": np.array(["1.5"], dtype=object), "gear": np.array([0])})
