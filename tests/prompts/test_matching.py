"""Options, choices, fields and units are matched by name wherever a task, a dataset and a checkpoint meet."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollout_utils import ARCADE, GYM

from lunar_pilot import pipeline
from lunar_pilot.core.actions import MultiDiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.prompts.matching import match_questions
from lunar_pilot.prompts.template import Question
from lunar_pilot.runtime import load_controller
from lunar_pilot.tasks.registry import find_template

TORQUES = {"hard clockwise": -2, "clockwise": -1, "none": 0, "anticlockwise": 1, "hard anticlockwise": 2}
PLANT = pipeline.Plant(
    "Pendulum-v1",
    teacher=lambda observation: -2 if observation[2] > 0 else 1,
    fields={"height": "m", "sideways": "m", "speed": "rad/s"},
    actions=TORQUES,
    success=lambda observation, episode_return: True,
    name="damper",
)
SPEED_SLOT = 'slots = [{ field = "speed", text = "speed {}", range = [-9, 9], decimals = 2 }]\n'


def write_template(path, criteria, slots=SPEED_SLOT, **keys):
    lines = [
        f"{key} = {json.dumps(value)}"
        for key, value in {"instructions": "Which?", "criteria": criteria, **keys}.items()
    ]
    path.write_text(slots + "[questions.action]\n" + "\n".join(lines))
    return str(path)


def export_rows(dataset, directory):
    pipeline.export(dataset, out=directory)
    return [json.loads(line) for line in (directory / "train.jsonl").read_text().splitlines()]


@given(st.permutations(["left", "hold", "right"]), st.permutations(["off", "half", "full"]), st.booleans())
def test_any_order_of_questions_and_options_gives_the_order_of_the_actions(turns, powers, is_reversed):
    questions = [
        ("turn", Question(instructions="", criteria=turns)),
        ("power", Question(instructions="", criteria=powers)),
    ]
    matched = match_questions(dict(questions[::-1] if is_reversed else questions), ARCADE.actions)
    assert [(name, question.criteria) for name, question in matched.items()] == [
        ("turn", ("left", "hold", "right")),
        ("power", ("off", "half", "full")),
    ]


def test_multi_discrete_parts_are_matched_by_question_name():
    codec = MultiDiscreteCodec(("pump", "valve"), (("off", "on"), ("on", "off")))
    question = Question(instructions="", criteria=("OFF", "On"))
    matched = match_questions({"valve": question, "pump": question}, codec)
    assert [(name, item.criteria) for name, item in matched.items()] == [
        ("pump", ("OFF", "On")),
        ("valve", ("On", "OFF")),
    ]
    assert match_questions({"valve": question, "fan": question}, codec) is None


def test_other_words_need_actions_and_a_slots_choices_are_sorted_too(tmp_path):
    words = ["starboard", "up", "port", "idle"]
    slots = 'slots = [{ field = "hint", text = "try {}", choices = ["right", "main", "left", "coast"] }]\n'
    with pytest.raises(InputError, match="do not name the actions coast, left, main, right"):
        find_template(GYM, write_template(tmp_path / "a.toml", words, slots))
    template = find_template(
        GYM, write_template(tmp_path / "b.toml", words, slots, actions=["right", "main", "left", "coast"])
    )
    assert template.get_laya_questions() == {
        "action": {"type": "choice", "instructions": "Which?", "criteria": ["idle", "port", "up", "starboard"]}
    }
    assert template.slots[0].choices == ("coast", "left", "main", "right")


@pytest.fixture(scope="module")
def reversed_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reversed")
    template = write_template(directory / "reversed.toml", list(TORQUES)[::-1])
    return pipeline.generate(task=PLANT, template=template, flights=1, out=directory / "dataset")


def test_a_reversed_template_exports_the_teachers_actions(reversed_dataset, tmp_path):
    speeds = [row["speed"] for row in pq.read_table(reversed_dataset / "data")["fields"].to_pylist()]
    expected = ["hard clockwise" if speed > 0 else "anticlockwise" for speed in speeds]
    rows = export_rows(reversed_dataset, tmp_path / "rows")
    assert [row["expected"]["action"] for row in rows] == expected
    assert all(row["gold"]["action"]["probabilities"][name] == 1 for row, name in zip(rows, expected, strict=True))


def test_a_format_1_dataset_with_reversed_options_is_corrected(tmp_path):
    original = Path(__file__).parents[1] / "fixtures/format-1/dataset"
    copy = shutil.copytree(original, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    for question in manifest["template"]["questions"].values():
        question["criteria"].reverse()
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert export_rows(copy, tmp_path / "actual") == export_rows(original, tmp_path / "expected")


def test_a_changed_plant_is_refused(reversed_dataset, tmp_path):
    options = {"steps": 1, "batch": 8, "backend": "torch"}
    inferred_dataset = pipeline.generate(task=PLANT, flights=1, out=tmp_path / "inferred")
    students = [
        pipeline.finetune(dataset, out=tmp_path / f"student-{index}", **options)
        for index, dataset in enumerate((reversed_dataset, inferred_dataset))
    ]
    changes = {
        "has the field speed in 'rad/s'": {"fields": {"height": "m", "sideways": "m", "speed": "deg/s"}},
        "the field speed, which damper does not have": {"fields": {"height": "m", "sideways": "m", "spin": "rad/s"}},
        "was made for the actions hard clockwise": {"actions": dict(reversed(TORQUES.items()))},
    }
    for error_message, change in changes.items():
        for student in students:
            with pytest.raises(InputError, match=error_message):
                load_controller(student, task=replace(PLANT, **change))

    rescaled = replace(PLANT, fields={"height": "cm", "sideways": "m", "speed": "rad/s"})
    assert load_controller(students[0], task=rescaled).policy.template.feature_names == ("speed",)
    with pytest.raises(InputError, match="dataset has the field height in 'm'"):
        pipeline.dagger(students[0], data=reversed_dataset, task=rescaled, out=tmp_path / "rounds", **options)


def test_an_unnamed_plant_object_and_its_file_share_checkpoints(tmp_path):
    task_file = str(Path(__file__).parents[2] / "examples/pendulum.py")
    plant = runpy.run_path(task_file)["plant"]
    for index, (training_task, deployed_task) in enumerate([(task_file, plant), (plant, task_file)]):
        dataset = pipeline.generate(task=training_task, flights=1, out=tmp_path / f"dataset-{index}")
        student = pipeline.finetune(dataset, base="mlp", steps=1, out=tmp_path / f"student-{index}")
        actions = []
        for task in (training_task, deployed_task):
            controller = load_controller(student, task=task, shield="off")
            controller.reset()
            actions.append(controller.select_action([0.0, 1.0, 2.0]))
        assert actions[0] == actions[1]

    with pytest.raises(InputError, match="trained on the task pendulum"):
        load_controller(tmp_path / "student-0", task=replace(plant, name="crane"))
    with pytest.raises(InputError, match="trained on the task plant"):
        load_controller(tmp_path / "student-1", task="gym")
