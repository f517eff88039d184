import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from scipy.special import expit, softmax

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.prompts.render import build_slot_vocabulary
from lunar_pilot.runtime.registry import list_bundled_checkpoints
from lunar_pilot.students import mlp
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.export import policy_graph
from lunar_pilot.students.export.runtimes import find_c_compiler, run_c_model, run_onnx_model
from lunar_pilot.students.pilot import Student

BUNDLED_DIRECTORY = list_bundled_checkpoints("arcade")["nano"]
# It would end a C comment or string, start a trigraph or a directive, or be a Jinja expression.
AWKWARD_NAME = 'v*/ "x" \\ ??/\n#error {{ 7*7 }} °'
ACTUATORS = [
    {"name": "steer */", "unit": "rad", "low": -0.3, "high": 0.7, "level_count": 4},
    {"name": "force", "unit": "N", "low": 2.0, "high": 5.0, "level_count": 5},
]
NAMES_PROGRAM = """
#include <stdio.h>
#include <string.h>
#include "model.h"
int main(void) {
    static model_workspace workspace;
    const char *names[MODEL_FEATURE_COUNT] = MODEL_FEATURE_NAMES;
    float features[MODEL_FEATURE_COUNT] = {0};
    model_action action[MODEL_ACTION_SIZE];
    for (int index = 0; index < MODEL_FEATURE_COUNT; index++) printf("%s|", names[index]);
    memset(&features[1], 0xff, sizeof features[1]); /* a NaN */
    printf("%d", model_select_action(features, action, &workspace));
    return 0;
}
"""
requires_compiler = pytest.mark.skipif(not find_c_compiler(), reason="no C compiler")


@pytest.fixture(scope="module")
def mlp_directory(dataset, tmp_path_factory):
    """Its template has one question, and slots that use each input transform."""
    directory = tmp_path_factory.mktemp("mlp")
    action_names = list(open_checkpoint(BUNDLED_DIRECTORY).metadata.template.codec.names)
    (directory / "template.toml").write_text(f"""
slots = [
    {{field = "vy", text = "vy {{}}", range = [-9, 9]}},
    {{field = "flown", text = "{{}} flown", choices = {action_names}}},
    {{field = "engine", text = "engine {{}}", range = [20, 120]}},
    {{field = "tilt", text = "tilt {{}}", range = [-90, 90]}},
]
questions.command = {{instructions = "Which?", criteria = {action_names}}}
""")
    return pipeline.finetune(dataset, base="mlp", template=directory / "template.toml", steps=30, out=directory / "out")


def write_variant(directory, action_type):
    """Copy the bundled student with another action space. Its tokens, and so its weights, stay valid."""
    shutil.copytree(BUNDLED_DIRECTORY, directory)
    metadata = json.loads((directory / "pilot.json").read_text())
    template = metadata["template"]
    question = template["questions"]["command"]
    if action_type == "continuous":
        template["actuators"] = ACTUATORS
    else:
        criteria = question["criteria"]
        template["questions"] = {"a": question | {"criteria": criteria[:4]}, "b": question | {"criteria": criteria[6:]}}
        template["multi_discrete"] = action_type == "multi_discrete"
    metadata |= {"task": "my plant", "questions": template["questions"]}
    (directory / "pilot.json").write_text(json.dumps(metadata))
    return directory


def draw_features(template, row_count=200):
    """Mostly near zero, with heavy tails beyond each range, and a row on and beside a rounding boundary."""
    rng = np.random.default_rng(1)
    columns = {}
    for slot in template.slots:
        if slot.choices:
            columns[slot.field] = rng.integers(len(slot.choices), size=row_count).astype(np.float32)
            continue
        values = (np.ptp(slot.range) / 20 * rng.standard_t(2, row_count)).astype(np.float32)
        values[:3] = rng.choice(build_slot_vocabulary(slot).edges)
        values[1:3] = np.nextafter(values[1:3], np.float32([-np.inf, np.inf]))
        columns[slot.field] = values
    return columns


def compute_expected_actions(directory, features):
    student = Student(open_checkpoint(directory))
    row_count = len(next(iter(features.values())))
    return student.select_actions(ObservationBatch(np.arange(row_count), np.zeros((row_count, 1)), features)).action


@pytest.mark.parametrize("action_type", ["discrete", "multi_discrete", "continuous"])
def test_onnx_gives_the_checkpoints_actions_with_standard_operators(tmp_path, action_type):
    directory = write_variant(tmp_path / "student", action_type)
    description = pipeline.export(directory, format="onnx", out=tmp_path / "out")
    assert description == json.loads((tmp_path / "out/model.json").read_text())
    assert description["action"]["type"] == action_type

    model_path = tmp_path / "out/model.onnx"
    model = onnx.load(model_path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} | {opset.domain for opset in model.opset_import} == {""}
    assert [info.name for info in (*model.graph.input, *model.graph.output)] == ["features", "action"]

    features = draw_features(open_checkpoint(directory).metadata.template)
    matrix = np.column_stack([features[name] for name in description["features"]])
    expected = compute_expected_actions(directory, features)
    actual = run_onnx_model(model_path, matrix)
    assert len(np.unique(expected)) > 2
    assert actual.shape == (len(matrix), *description["action"]["shape"])
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)

    matrix[[0, 1, 2], [0, 3, 8]] = np.nan, np.inf, -np.inf
    actual = run_onnx_model(model_path, matrix[:4])
    np.testing.assert_array_equal(actual[:3], np.nan if action_type == "continuous" else -1)
    np.testing.assert_allclose(actual[3], expected[3], atol=1e-4, rtol=0)


@requires_compiler
def test_c_for_nano_matches_its_checkpoint_when_compiled(tmp_path):
    description = pipeline.export(write_variant(tmp_path / "student", "continuous"), format="c", out=tmp_path / "out")
    assert description["verification"]["runtime"] == "compiled C"
    assert description["verification"]["max_error"] < 1e-4
    assert description["action"]["units"] == ["rad", "N"]


@requires_compiler
@pytest.mark.parametrize("action_type", ["discrete", "continuous"])
def test_mlp_exports_match_numpy_and_keep_names_as_text(mlp_directory, tmp_path, action_type):
    directory = shutil.copytree(mlp_directory, tmp_path / "student")
    checkpoint = open_checkpoint(directory)
    features = draw_features(checkpoint.metadata.template)
    weights = mlp.load_weights(checkpoint.model, checkpoint.metadata.template)
    *hidden_layers, (output_weight, output_bias) = mlp.list_layers(weights)
    hidden = mlp.compute_inputs(weights, checkpoint.metadata.template, features).astype(np.float64)
    for weight, bias in hidden_layers:
        hidden = hidden @ weight.T + bias
        hidden = hidden * expit(hidden)
    logits = (hidden @ output_weight.T + output_bias) / checkpoint.model.temperature

    metadata = json.loads((directory / "pilot.json").read_text())
    metadata["template"]["slots"][0]["field"] = AWKWARD_NAME
    expected = logits.argmax(axis=1)
    if action_type == "continuous":
        metadata["template"]["actuators"] = ACTUATORS
        steer = softmax(logits[:, :4], axis=1) @ np.linspace(-0.3, 0.7, 4)
        expected = np.column_stack([steer, softmax(logits[:, 4:], axis=1) @ np.linspace(2, 5, 5)])
    (directory / "pilot.json").write_text(json.dumps(metadata))
    matrix = np.column_stack(list(features.values()))

    pipeline.export(directory, format="onnx", out=tmp_path / "onnx")
    np.testing.assert_allclose(run_onnx_model(tmp_path / "onnx/model.onnx", matrix), expected, atol=1e-5)
    feature_names = pipeline.export(directory, format="c", out=tmp_path / "c")["features"]
    assert "#error" in feature_names[0]
    strict_compiler = [*find_c_compiler(), "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    actual = run_c_model(strict_compiler, tmp_path / "c", matrix)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=1e-5)

    (tmp_path / "c/names.c").write_text(NAMES_PROGRAM)
    sources = tmp_path / "c/names.c", tmp_path / "c/model.c"
    subprocess.run([*strict_compiler, "-ffast-math", *sources, "-lm", "-o", tmp_path / "names"], check=True)
    assert subprocess.check_output(tmp_path / "names").decode() == f"{'|'.join(feature_names)}|-1"


def test_a_failing_compiler_is_reported(mlp_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", shlex.join([sys.executable, "-c", "raise SystemExit('no such header')"]))
    with pytest.raises(InputError, match="failed: no such header"):
        pipeline.export(mlp_directory, format="c", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_without_a_compiler_c_is_written_and_says_how_it_was_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    description = pipeline.export("nano", task="gym", format="c", out=tmp_path / "out")
    assert description["verification"]["runtime"] == "numba"
    assert {"model.c", "model.h", "weights.inc", "example.c", "model.json"} <= {
        path.name for path in (tmp_path / "out").iterdir()
    }


def test_an_export_that_disagrees_with_its_checkpoint_is_not_delivered(tmp_path, monkeypatch):
    monkeypatch.setattr(policy_graph, "_round_down_to_float32", lambda edges: 2 * edges.astype(np.float32))
    with pytest.raises(InputError, match="where the checkpoint gives"):
        pipeline.export("nano", format="onnx", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_unsuitable_sources_and_options_are_refused(tmp_path, dataset, run_failing_command):
    for arguments, error_message in (
        ((dataset, "--format", "c"), "is a dataset"),
        (("nano", "--format", "c", "--bits", "4"), "--bits is for quantised copies"),
        (("nano", "--format", "tflite"), "onnx"),
        (("ppo", "--task", "gym", "--format", "onnx"), "RL policy"),
    ):
        assert error_message in run_failing_command("export", *arguments, "--out", tmp_path / "out")


def test_onnx_runtime_writes_nothing_in_the_home_directory(tmp_path):
    pipeline.export("nano", format="onnx", out=tmp_path / "out")
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    script = f"""
from pathlib import Path
import numpy as np
from lunar_pilot.students.export.runtimes import run_onnx_model
print(run_onnx_model(Path({str(tmp_path / "out/model.onnx")!r}), np.zeros((2, 11), np.float32)).shape)
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=environment | {"HOME": str(home_directory)})
    assert output.strip() == b"(2,)"
    assert list(home_directory.rglob("*")) == []
