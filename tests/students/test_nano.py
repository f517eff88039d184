import json
import pickle
import shutil
import subprocess
import sys

import laya
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollout_utils import ARCADE, build_episode_set, run_policy
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from lunar_pilot import pipeline
from lunar_pilot.core.actions import DiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.prompts.render import render_prompts
from lunar_pilot.runtime.registry import find_student_checkpoint
from lunar_pilot.students import bases, nano
from lunar_pilot.students.backends.torch.networks import build_head
from lunar_pilot.students.calibration import ReliabilityHistogram, fit_temperature, refit_temperature
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.encoding import PromptEncoder, build_nano_head
from lunar_pilot.students.pilot import Student

BUNDLED = find_student_checkpoint(ARCADE, "nano")


@pytest.fixture(scope="module", params=["estimate", "terrain", "telemetry", "hinted", "flown"])
def untrained_model(request, tmp_path_factory):
    template = ARCADE.features.get_templates()[request.param]
    directory = tmp_path_factory.mktemp("nano")
    return bases.prepare_base_model(bases.resolve_base("nano"), template, directory, bases.Architecture()), template


@pytest.fixture(scope="module")
def encoder(untrained_model):
    return PromptEncoder(*untrained_model, build_nano_head)


@pytest.fixture(scope="module")
def reference_tokenizer(untrained_model):
    return Tokenizer.from_file(str(untrained_model[0].directory / "tokenizer/tokenizer.json"))


@pytest.fixture(scope="module")
def upstream_agent():
    return laya.load(str(BUNDLED.directory), device="cpu")


def predict_upstream(agent, prompt, questions):
    answers = agent.predict(prompt, questions)["answers"].values()
    return [list(answer["probabilities"].values()) for answer in answers]


def copy_with_weights(source_directory, target_directory, transform_weights):
    shutil.copytree(source_directory, target_directory)
    weights_path = target_directory / "model.safetensors"
    save_file(transform_weights(load_file(weights_path)), weights_path)
    return target_directory


@given(data=st.data())
def test_no_state_gives_an_unknown_token(encoder, reference_tokenizer, data):
    numbers = st.floats(allow_nan=False, allow_infinity=False) | st.floats(-50, 50)
    slots = encoder.template.slots
    features = {slot.field: np.array([data.draw(st.integers(0, 8) if slot.choices else numbers)]) for slot in slots}
    (prompt,) = render_prompts(encoder.template, features)
    token_ids, lengths = encoder.tokenize_prompts([prompt, prompt])
    assert lengths.tolist() == [len(slots)] * 2
    assert token_ids.tolist() == 2 * reference_tokenizer.encode(prompt).ids


def test_question_tokens_equal_those_of_layas_own_builder(encoder, untrained_model):
    assert encoder.question_tokens == PromptEncoder(*untrained_model, build_head).question_tokens


def test_unknown_reserved_and_overlong_prompts_are_errors(encoder):
    for prompt, error_message in (
        ("warp 9", "unknown"),
        ("[MASK]", "reserved"),
        ("; ".join(["tilt 0.0 degrees"] * 600), "truncated"),
    ):
        with pytest.raises(InputError, match=error_message):
            encoder.tokenize_prompts([prompt])


def test_the_bundled_student_lands_alone_on_an_unseen_map_and_upstream_laya_agrees(upstream_agent):
    episodes, steps = run_policy(
        Student(BUNDLED), build_episode_set("0-2", map="ridges", faults="0.4,random", fault_at="0-60")
    )
    assert all(episodes["on_target"])
    questions = json.loads((BUNDLED.directory / "pilot.json").read_text())["questions"]
    for prompt, actual in list(zip(steps["prompt"], steps["probabilities"], strict=True))[::200]:
        assert predict_upstream(upstream_agent, prompt, questions)[0] == pytest.approx(actual, abs=1e-4)


def test_prompts_of_mixed_lengths_get_upstream_answers(upstream_agent):
    student = Student(BUNDLED)
    prompts = ["altitude 5.0 m; tilt 20.0 degrees", "engine 40%", "; ".join(["tilt 3.0 degrees"] * 45), "engine 50%"]
    expected = [predict_upstream(upstream_agent, prompt, BUNDLED.metadata.questions)[0] for prompt in prompts]
    np.testing.assert_allclose(student.answer(prompts)[0], expected, atol=1e-4)
    assert student.answer([])[0].shape == (0, 9)
    with pytest.raises(InputError, match="prompt 1 is empty"):
        student.answer(["engine 40%", ""])


@pytest.mark.parametrize(
    "size", [{"layers": 1, "width": 32}, {"layers": 3, "width": 96}, {"head_layers": 2, "width": 128}]
)
def test_other_sizes_get_upstream_answers_for_any_batch(dataset, tmp_path, size):
    directory = pipeline.finetune(dataset, template="telemetry", steps=3, backend="torch", out=tmp_path / "out", **size)
    student = Student(open_checkpoint(directory))
    agent = laya.load(str(directory), device="cpu")
    prompts = render_prompts(student.template, dict.fromkeys(student.template.feature_names, np.linspace(-9, 9, 21)))
    batch_answers = student.answer(prompts)
    for row in (0, 20):
        expected_answers = predict_upstream(agent, prompts[row], student.template.get_laya_questions())
        single_answers = pickle.loads(pickle.dumps(student)).answer([prompts[row]])
        for batched, single, expected in zip(batch_answers, single_answers, expected_answers, strict=True):
            assert batched[row].tolist() == single[0].tolist()
            assert batched[row] == pytest.approx(expected, abs=1e-4)


def test_the_stored_embedding_map_still_gives_the_stored_table():
    factors = nano.load_embedding_factors(BUNDLED.model, BUNDLED.metadata.template, 0)
    table = load_file(BUNDLED.directory / "model.safetensors")["encoder.embeddings.tok_embeddings.weight"]
    np.testing.assert_allclose(factors.basis @ factors.mapping, table, atol=1e-4)


def test_nan_weights_are_vetoed_and_never_answer_the_first_option(tmp_path):
    def insert_nan(weights):
        weights["encoder.layers.1.attn.Wqkv.weight"][0, 0] = np.nan
        return weights

    directory = copy_with_weights(BUNDLED.directory, tmp_path / "copy", insert_nan)
    report = pipeline.shield_eval(directory, seeds="0", faults="1", pad=0, context=1, out=tmp_path / "out")
    assert report["total"]["landed"] == 1
    assert report["total"]["veto_rate"] == 1
    assert "wasn't finite" in report["warnings"][0]


@pytest.mark.parametrize(
    ("name", "row_count", "error_message"),
    [
        ("scorer.1.weight", None, "it has no 'scorer.1.weight'"),
        ("encoder.embeddings.tok_embeddings.weight", 100, "but it has 100 embeddings"),
        ("encoder.layers.0.mlp.Wi.weight", 64, "can't load the model"),
        ("encoder.final_norm.weight", 32, "can't load the model"),
    ],
)
def test_missing_or_misshapen_weights_are_refused(tmp_path, name, row_count, error_message):
    def truncate_weight(weights):
        values = weights.pop(name)
        return weights | {name: values[:row_count]} if row_count else weights

    directory = copy_with_weights(BUNDLED.directory, tmp_path / "copy", truncate_weight)
    with pytest.raises(InputError, match=error_message):
        Student(open_checkpoint(directory))


@pytest.mark.parametrize(
    "file_name", ["model.safetensors", "pilot.json", "tokenizer/tokenizer.json", "rl_agent_config.json"]
)
def test_a_truncated_or_incomplete_checkpoint_is_refused(tmp_path, file_name):
    directory = shutil.copytree(BUNDLED.directory, tmp_path / "copy")
    path = directory / file_name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{file_name} is (cut off|truncated)"):
        open_checkpoint(directory)
    path.unlink()
    with pytest.raises(InputError, match=file_name):
        open_checkpoint(directory)


def test_calibration_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(20_000, 4))
    labels = (logits / 2 + rng.gumbel(size=logits.shape)).argmax(axis=1)  # a draw from softmax(logits / 2)
    assert fit_temperature(logits, labels) == pytest.approx(2, abs=0.06)

    errors = []
    for temperature in (1, 2):
        probabilities = np.exp(logits / temperature) / np.exp(logits / temperature).sum(axis=1, keepdims=True)
        assert refit_temperature(probabilities, labels, DiscreteCodec(tuple("abcd")), temperature) == pytest.approx(
            2, abs=0.06
        )
        histogram = ReliabilityHistogram()
        histogram.add_answers([probabilities], [labels])
        errors.append(histogram.compute_summary()["expected_calibration_error"])
    assert errors[0] > 0.1 > 0.015 > errors[1]


def test_nano_inference_imports_no_training_library():
    prompt = "altitude 5.0 m; tilt 20.0 degrees; engine 40%"
    expected = Student(BUNDLED).answer([prompt])[0][0].tolist()
    script = f"""
import sys
from lunar_pilot.students.checkpoint import open_checkpoint
from lunar_pilot.students.pilot import Student
print(Student(open_checkpoint({str(BUNDLED.directory)!r})).answer([{prompt!r}])[0][0].tolist())
assert not {{"torch", "mlx", "onnxruntime"}} & set(sys.modules)
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == expected


def test_stray_spaces_and_an_empty_choice_in_a_template_still_give_known_phrases(dataset, tmp_path):
    def train_student(name, gap):
        (tmp_path / name).mkdir()
        (tmp_path / name / "own.toml").write_text(f"""
slots = [
    {{field = "vy", text = "{gap}vy {{}}{gap}", range = [-9, 9]}},
    {{field = "flown", text = "{{}} flown", choices = {["", *(gap + letter for letter in "bcdefghi")]}}},
    {{field = "vx", text = "{gap}vx {{}}{gap}", range = [-9, 9]}},
]
questions.command = {{instructions = "{gap}Which?{gap}", criteria = {[action + gap for action in action_names]}}}
""")
        options = {"template": tmp_path / name / "own.toml", "steps": 2, "backend": "torch"}
        return open_checkpoint(pipeline.finetune(dataset, **options, out=tmp_path / name / "out"))

    action_names = BUNDLED.metadata.template.codec.names
    clean = train_student("clean", "")
    spaced = train_student("spaced", " ")
    assert spaced.metadata.template == clean.metadata.template
    assert (spaced.directory / "model.safetensors").read_bytes() == (clean.directory / "model.safetensors").read_bytes()


def test_adapters_on_nano_reach_every_matrix_in_its_layers(dataset, checkpoint, tmp_path):
    options = {"rounds": 1, "flights": 1, "validation_flights": 1, "steps": 2, "backend": "torch"}
    output_directory = pipeline.dagger(checkpoint, data=dataset, tune="lora", out=tmp_path / "out", **options)
    before = load_file(checkpoint / "model.safetensors")
    after = load_file(output_directory / "round-01/checkpoint/model.safetensors")
    matrix_names = [name for name, weight in before.items() if ".layers." in name and weight.ndim == 2]
    assert len(matrix_names) == 8
    assert not [name for name in matrix_names if np.array_equal(before[name], after[name])]
