import json
import subprocess

import numpy as np
import onnxruntime
import pytest
from history_utils import CODEC, HISTORY, compute_expected_value

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import split_columns
from lunar_pilot.prompts.infer import build_questions
from lunar_pilot.prompts.template import Slot, Template
from lunar_pilot.runtime import load_controller
from lunar_pilot.students.export.history_graph import build_history_model
from lunar_pilot.students.export.history_verification import sample_episodes, verify_features
from lunar_pilot.students.export.history_writers import HISTORY_PROGRAM_FILES, write_history_c
from lunar_pilot.students.export.runtimes import find_c_compiler, run_c_model
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.worlds.arcade.simulator import ArcadeSimulator

requires_compiler = pytest.mark.skipif(not find_c_compiler(), reason="no C compiler")
STRICT_FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
TEMPLATE = Template(
    name="all",
    slots=tuple(Slot(field=name, text="{}", range=(-9, 9)) for name in ("speed", *HISTORY)),
    history=HISTORY,
    **build_questions(CODEC),
)
STUB_HEADER = f"""
#include <stdint.h>
#define MODEL_FEATURE_COUNT {len(TEMPLATE.feature_names)}
#define MODEL_ACTION_SIZE 1
typedef int32_t model_action;
typedef int model_workspace;
#define model_select_action(features, action, workspace) (*(workspace))
"""


def compute_expected_features(episodes):
    """Return shape (episode_count, 20, feature_count), for the first 20 steps of `sample_episodes`."""
    rows = []
    for inputs, actions in zip(episodes.inputs, episodes.actions[..., 0].astype(int), strict=True):
        fields = split_columns(TEMPLATE.input_names, inputs)
        rows += [
            [speed, *(compute_expected_value(feature, fields, actions, index) for feature in HISTORY.values())]
            for index, speed in enumerate(fields["speed"][:20])
        ]
    return np.reshape(rows, (len(episodes.inputs), 20, -1))


def test_the_onnx_history_follows_the_definitions():
    session = onnxruntime.InferenceSession(build_history_model(TEMPLATE).SerializeToString())
    episodes = sample_episodes(TEMPLATE)
    state = np.zeros((2, session.get_inputs()[-1].shape[1]), np.float32)
    for step_index, expected in enumerate(compute_expected_features(episodes).swapaxes(0, 1)):
        inputs = {"inputs": episodes.inputs[:, step_index], "executed_action": episodes.actions[:, step_index - 1]}
        features, state = session.run(None, inputs | {"state": state})
        np.testing.assert_allclose(features, expected, atol=1e-5)


@requires_compiler
def test_the_c_history_follows_the_definitions_and_refuses_invalid_input(tmp_path):
    (tmp_path / "model.h").write_text(STUB_HEADER)
    (tmp_path / "model.c").write_text("")
    assert write_history_c(TEMPLATE, tmp_path).max_error < 1e-5
    executable = tmp_path / "example"
    subprocess.check_call(
        [*find_c_compiler(), *STRICT_FLAGS, *HISTORY_PROGRAM_FILES[:2], "-o", executable], cwd=tmp_path
    )
    for second_row, status in (("0 1 1 0 2", 0), ("0 1 1 0 3", 1), ("0 1 1 0 -1", 1), ("0 nan 1 0 2", 1)):
        result = subprocess.run(executable, input=f"1 0 0 0 -1\n{second_row}", capture_output=True, text=True)
        assert result.returncode == status


def test_verification_names_a_wrong_feature():
    episodes = sample_episodes(TEMPLATE)
    with pytest.raises(InputError, match=r"gives speed=0 where the controller gives .* in step 0"):
        verify_features(TEMPLATE, episodes, np.zeros((1000, len(TEMPLATE.feature_names))), "a stub")


@pytest.fixture(scope="module")
def student(dataset, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("history") / "mlp"
    return pipeline.finetune(dataset, base="mlp", template="history", steps=30, out=output_directory)


@pytest.fixture(scope="module")
def steps(student):
    """For each step of a delayed episode in which every third action is overridden: the last action and StepInfo."""
    controller = load_controller(student, shield="off")
    controller.reset(pad=1, scenario="delay")
    simulator = ArcadeSimulator()
    (observation,) = simulator.reset(
        [find_task("arcade").scenarios.find_distribution("delay", None).sample_config(0, 1, "")]
    )
    executed_action = 0
    records = []
    for step_index in range(40):
        action = controller.select_action(observation, executed_action=executed_action)
        records.append((executed_action, controller.last_step))
        executed_action = action if step_index % 3 else step_index // 3 % 9
        (observation,) = simulator.step(np.array([0]), np.array([executed_action])).observation
    assert [step.features["previous_action"] for _, step in records[1:]] == [action for action, _ in records[1:]]
    return records


def test_a_program_with_both_onnx_files_gives_the_controllers_actions(student, steps, tmp_path):
    pipeline.export(student, format="onnx", out=tmp_path / "onnx")
    description = json.loads((tmp_path / "onnx/model.json").read_text())["history"]
    history, model = (onnxruntime.InferenceSession(tmp_path / f"onnx/{name}.onnx") for name in ("history", "model"))
    state = np.zeros((1, description["state_size"]), np.float32)
    for executed_action, step in steps:
        inputs = np.array([[step.features[name] for name in description["inputs"]]], np.float32)
        actions = np.array([[executed_action]], np.float32)
        features, state = history.run(None, {"inputs": inputs, "executed_action": actions, "state": state})
        assert model.run(None, {"features": features})[0] == step.action


@requires_compiler
def test_the_c_program_gives_the_controllers_features_and_actions(student, steps, tmp_path):
    description = pipeline.export(student, format="c", out=tmp_path / "c")
    rows = [
        [index == 0, *(step.features[name] for name in description["history"]["inputs"]), executed_action]
        for index, (executed_action, step) in enumerate(steps)
    ]
    outputs = run_c_model(find_c_compiler(), tmp_path / "c", np.array(rows, np.float32), HISTORY_PROGRAM_FILES)
    expected = [[*(step.features[name] for name in description["features"]), step.action] for _, step in steps]
    np.testing.assert_allclose(outputs, expected, rtol=1e-5, atol=1e-5)
