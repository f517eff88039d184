import itertools
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wording_sets import parse_key_words

from lunar_pilot import pipeline
from lunar_pilot.core.actions import DiscreteCodec
from lunar_pilot.core.answers import compute_joint, compute_marginals, compute_soft_labels
from lunar_pilot.core.errors import InputError
from lunar_pilot.prompts import instructions
from lunar_pilot.prompts.arcade import ACTION_NAMES, ONE_QUESTION, TEMPLATES
from lunar_pilot.prompts.render import render_prompts
from lunar_pilot.prompts.template import Slot, Template

STATE = {"altitude": 123.44, "offset": -4.26, "vx": -0.004, "vy": -2.137, "tilt": 6.0, "fuel": 88.0, "engine": 40.4}
FEATURES = {name: np.array([value]) for name, value in (STATE | {"pad_width": 50.0}).items()}


def render_value(value, **slot):
    template = Template(name="", slots=[Slot(field="v", **{"text": "{}", **slot})], questions=ONE_QUESTION)
    return render_prompts(template, {"v": np.array([value])})[0]


def test_the_prompts_read_as_documented():
    assert render_prompts(TEMPLATES["estimate"], FEATURES) == [
        "altitude 123 m; pad offset -4.3 m; horizontal velocity 0.00 m/s; vertical velocity -2.14 m/s;"
        " tilt 6.0 degrees; engine 40%; pad width 50 m"
    ]
    assert render_prompts(TEMPLATES["sentences"], FEATURES) == [
        "Height 120; pad is 4 right; drifting right 0.0; falling 2.1; leaning right 6; engine 40"
    ]


@given(st.floats(-99, 99))
def test_a_number_is_rounded_to_the_nearest(value):
    assert abs(float(render_value(value, range=(-99, 99))) - value) <= 0.05 + 1e-9
    assert float(render_value(value, range=(-99, 99), digits=2)) == pytest.approx(
        value, abs=0.5 if abs(value) > 10 else 0.0501
    )


def test_a_number_out_of_range_says_so():
    signed_slot = {"text": "up {}", "negative": "down {}", "range": (-5, 5)}
    assert [render_value(value, **signed_slot) for value in (1e9, -1e9, -5)] == [
        "up over 5.0",
        "down over 5.0",
        "down 5.0",
    ]


def test_what_cannot_be_written_is_an_error():
    with pytest.raises(InputError, match="not a finite number"):
        render_value(np.nan, range=(0, 1))
    with pytest.raises(InputError, match="not one of its 9 choices"):
        render_value(9, choices=ACTION_NAMES)
    with pytest.raises(InputError, match="needs the field hint"):
        render_prompts(TEMPLATES["hinted"], FEATURES)


def test_only_the_hinted_template_uses_a_hint():
    assert [name for name, template in TEMPLATES.items() if template.uses_hint] == ["hinted"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_options_count_through_the_actions_in_order(name):
    options = itertools.product(*(question.criteria for question in TEMPLATES[name].questions.values()))
    assert tuple(map(" ".join, options)) == ACTION_NAMES


def test_soft_labels_take_the_least_regret_over_the_other_question():
    costs = 10 + np.array([[1.0, 0, 4, 2, 3, 5, 9, 6, 6]])  # the mean regret is 4
    turn, power = compute_soft_labels(np.array([1]), costs, (3, 3), label_temperature_scale=0.5)
    for actual, regrets in ((turn, [0, 2, 6]), (power, [1, 0, 4])):
        weights = np.exp(-np.array(regrets) / 2)
        assert actual[0] == pytest.approx(weights / weights.sum())
    assert [
        item.tolist() for item in DiscreteCodec(ACTION_NAMES, 0, (3, 3)).encode_targets(np.array([5]), None, 0.5)
    ] == [
        [[0, 1, 0]],
        [[0, 0, 1]],
    ]
    assert compute_marginals(compute_joint([turn, power]), (3, 3))[1] == pytest.approx(power)


def test_unseen_paraphrases_are_disjoint_and_each_parses_to_its_meaning():
    for table in (instructions.FRAMES, instructions.NOUNS, instructions.PAD_PHRASES, instructions.OBJECTIVE_PHRASES):
        assert not set(np.ravel(table["training"])) & set(np.ravel(table["unseen"]))
    rng = np.random.default_rng(0)
    for split, pad, objective, _ in itertools.product(
        instructions.FRAMES, range(3), instructions.OBJECTIVES, range(50)
    ):
        instruction = instructions.sample_instruction(split, pad, objective, rng)
        assert parse_key_words(instruction) == {"pad": pad, "manner": objective}, instruction


def test_a_dataset_paraphrases_each_episodes_instruction_and_keeps_its_meaning(tmp_path):
    dataset = pipeline.generate(template="instructed", flights=3, out=tmp_path / "data")
    rows = pq.read_table(dataset / "data").flatten().to_pandas()
    for episode in pq.read_table(dataset / "flights.parquet").to_pylist():
        sentences = set(rows[rows["flight"] == episode["flight"]]["fields.order"])
        expected = episode["pad"], json.loads(episode["scenario"])["manner"]
        assert len(sentences) > 50
        assert {tuple(parse_key_words(instruction).values()) for instruction in sentences} == {expected}
