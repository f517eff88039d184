import json

import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from slider import STEP_SECONDS, SliderEnv, create_plant, predict_state, select_force, set_strength

from lunar_pilot import pipeline
from lunar_pilot.core.actions import Actuator, ContinuousCodec, DiscreteCodec
from lunar_pilot.data.checkpoints import read_training_log
from lunar_pilot.data.dataset import open_dataset
from lunar_pilot.data.records import get_column, get_struct_columns
from lunar_pilot.pipeline.repetition import RepetitionCounter, find_switches
from lunar_pilot.pipeline.stages import import_logs
from lunar_pilot.prompts.history import HistoryFeature
from lunar_pilot.runtime import load_controller
from lunar_pilot.tasks.registry import find_task, find_template

RECENT_NAMES = ["previous_force", "position_change", "speed_change"]


class ThrusterEnv(SliderEnv):
    """A fault weakens only the forward thruster, whose force varies by 30% from step to step."""

    action_space = spaces.Discrete(3)

    def compute_force(self, action):
        return (-1.0, 0.0, self.strength * self.np_random.normal(1, 0.3))[action]


def create_thruster_plant():
    def select_thruster(observation):
        return int(np.rint(select_force(observation)[0])) + 1

    return create_plant(ThrusterEnv, select_thruster, actions=["back", "off", "forward"], fault=set_strength)


def get_default_history(plant):
    return find_template(find_task(plant), None).history


def read_rows(directory, template=None):
    dataset = open_dataset(directory)
    return pa.concat_tables(dataset.iter_examples("train", template or dataset.manifest.template))


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ({}, []),
        ({"fault": set_strength}, RECENT_NAMES),
        ({"fault": set_strength, "history": False}, []),
        ({"fault": set_strength, "step": predict_state}, []),
        ({"fault": set_strength, "delay": 1}, ["previous_force", "previous_2_force", *RECENT_NAMES[1:]]),
        ({"fault": set_strength, "noise": {"speed": 0.03}}, [*RECENT_NAMES, "mean_force", "mean_speed_change"]),
    ],
)
def test_history_is_the_default_for_a_fault_with_no_estimate(options, expected_names):
    assert list(get_default_history(create_plant(actuators={"force": "N"}, **options))) == expected_names


def test_a_discrete_plant_keeps_what_followed_the_action_that_a_fault_weakens():
    history = get_default_history(create_thruster_plant())
    assert list(history) == ["previous_action", *RECENT_NAMES[1:], "speed_change_after_forward"]
    response = history["speed_change_after_forward"]
    assert (response.change, response.after) == ("speed", ("forward",))
    assert 3 <= response.window <= 10
    assert response.initial == pytest.approx(STEP_SECONDS, rel=0.15)


def test_retemplating_gives_the_history_that_the_controller_computes(tmp_path):
    """The first dataset has the student's own history, from its extractor. DAgger also explores for it."""
    plant = create_thruster_plant()
    dataset = pipeline.generate(task=plant, flights=12, out=tmp_path / "dataset", workers=1)
    student = pipeline.finetune(dataset, base="mlp", steps=100, out=tmp_path / "student")
    options = {"rounds": 1, "flights": 8, "steps": 5, "validation_flights": 2, "collect": "alone", "workers": 1}
    run = pipeline.dagger(student, data=dataset, task=plant, out=tmp_path / "dagger", **options)
    repetition = read_training_log(run / "checkpoint")["repetition"]
    assert repetition["repeats"] < repetition["switches"] / 2

    rows = read_rows(run / "round-01/dataset")
    rows = rows.filter(get_column(rows, "flight") == 0).to_pylist()
    controller = load_controller(student, task=plant, shield="off")
    controller.reset()
    overridden_count = 0
    for row, previous_row in zip(rows, [rows[0], *rows], strict=False):
        observation = np.array([row["fields"]["position"], row["fields"]["speed"]])
        overridden_count += (
            controller.select_action(observation, executed_action=previous_row["executed"]) != row["executed"]
        )
        assert controller.last_step.features.items() <= row["fields"].items()
    assert overridden_count > 0

    template = controller.policy.template
    changed = template.model_copy(update={"history": {"speed_change": HistoryFeature(change="speed", lag=2)}})
    features = get_struct_columns(read_rows(dataset, changed)[: ThrusterEnv.step_limit])
    assert features["speed_change"].tolist() == [0, 0, *np.diff(features["speed"])[:-1]]


def test_a_checkpoint_with_only_the_standard_names_still_gets_its_history(tmp_path):
    plant = create_plant(actuators={"force": "N"}, history=True)
    dataset = pipeline.generate(task=plant, flights=3, out=tmp_path / "dataset", workers=1)
    student = pipeline.finetune(dataset, base="mlp", steps=2, out=tmp_path / "student")
    metadata = json.loads((student / "pilot.json").read_text())
    del metadata["template"]["history"]
    (student / "pilot.json").write_text(json.dumps(metadata))
    controller = load_controller(student, task=plant, shield="off")
    controller.reset()
    controller.select_action(np.array([1.0, 0.0]))
    controller.select_action(np.array([1.5, 0.25]), executed_action=np.array([0.75]))
    assert [controller.last_step.features[name] for name in RECENT_NAMES] == [0.75, 0.5, 0.25]
    description = pipeline.export(student, format="onnx", task=plant, out=tmp_path / "onnx")
    assert list(description["history"]["definitions"]) == RECENT_NAMES


def write_steady_log(path):
    """The operator holds each action for 10 steps, and switches for a reason that the log does not have."""
    rng = np.random.default_rng(0)
    lines = [
        f"{episode},{rng.normal():.3f},{('open', 'shut')[(episode + step // 10) % 2]}"
        for episode in range(32)
        for step in range(100)
    ]
    path.write_text("\n".join(["episode,level,action", *lines]))
    return path


def test_logs_get_history_and_a_student_that_copies_it_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(import_logs, "SHARD_ROW_COUNT", 1030)  # which is inside an episode
    dataset = pipeline.import_logs(write_steady_log(tmp_path / "log.csv"), history=1, out=tmp_path / "dataset")
    rows = read_rows(dataset)
    features = get_struct_columns(rows)
    has_previous = get_column(rows, "step")[1:] > 0
    assert len(rows) == 2800
    assert (features["previous_action"][1:] == get_column(rows, "executed")[:-1])[has_previous].all()
    assert (features["level_change"][1:] == np.diff(features["level"]) * has_previous).all()

    student = pipeline.finetune(dataset, base="mlp", steps=60, out=tmp_path / "student")
    warning = "keeps its last action in 36 of the 36 steps where the teacher changes it, so it copies its history"
    assert warning in capsys.readouterr().err
    assert warning in (student / "report.html").read_text()


@pytest.mark.parametrize(
    ("codec", "teacher", "executed", "proposed"),
    [
        (DiscreteCodec(("a", "b", "c")), [0, 1, 1, 2, -1, 1], [0, 1, 0, 2, 2, 1], [0, 2]),
        (
            ContinuousCodec((Actuator(name="a", low=0, high=2),)),
            [[0.0], [1.0], [1.05], [2.0], [np.nan], [1.0]],
            [[0.0], [1.0], [0.0], [2.0], [2.0], [1.0]],
            [[0.4], [1.2]],
        ),
    ],
)
def test_only_a_labelled_change_of_action_within_an_episode_is_a_switch(codec, teacher, executed, proposed):
    steps = pa.table({"flight": [0] * 5 + [1], "step": [0, 1, 2, 3, 4, 0], "teacher": teacher, "executed": executed})
    row_indices = find_switches(codec, steps)
    assert row_indices.tolist() == [1, 3]
    counter = RepetitionCounter(codec)
    counter.add_switches(steps, row_indices, np.array(proposed))
    assert (counter.switch_count, counter.repeat_count, counter.list_warnings()) == (2, 1, [])
