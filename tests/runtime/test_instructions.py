"""The bundled `nano-instructed`. These tests download its sentence encoder."""

import json
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.instructions import Reading
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.runtime import InstructionRefusedError, load_controller
from lunar_pilot.runtime.registry import list_bundled_checkpoints
from lunar_pilot.students.reader.network import SentenceEncoder
from lunar_pilot.tasks.arcade_distribution import resolve_distribution
from lunar_pilot.tasks.arcade_instructions import BINDING
from lunar_pilot.tasks.instructions import GivenInstruction
from lunar_pilot.worlds.arcade.maps import MAPS, generate_random_map
from lunar_pilot.worlds.arcade.simulator import ArcadeSimulator

ENV_INDICES = np.zeros(1, dtype=np.int64)


@pytest.fixture
def controller():
    return load_controller("nano-instructed", shield="off")


def find_landing_pad(result, terrain=MAPS["classic"]):
    assert result["outcome"] in ("landed", "off_pad")
    return next(index for index, pad in enumerate(terrain.pads) if pad.left < result["final_state"][0] < pad.right)


def run_own_loop(controller, texts_by_step):
    """Fly from above the middle pad, and return the episode's result and the reasons for any refusals."""
    simulator = ArcadeSimulator()
    observation = simulator.reset([resolve_distribution("classic").sample_config(0, 1, "")])[0]
    controller.reset()
    reasons = []
    for step_index in range(1000):
        try:
            if step_index in texts_by_step:
                controller.set_instruction(texts_by_step[step_index])
        except InstructionRefusedError as error:
            reasons.append(error.reason)
        transition = simulator.step(ENV_INDICES, np.array([controller.select_action(observation)]))
        observation = transition.observation[0]
        if transition.done[0]:
            break
    return simulator.get_episode_results()[0], reasons


def test_a_sentence_is_encoded_once_and_a_refused_one_changes_nothing(controller, monkeypatch):
    encoded = []
    encode = SentenceEncoder.encode_sentences
    monkeypatch.setattr(SentenceEncoder, "encode_sentences", lambda *args: encoded.append(args[1]) or encode(*args))
    texts = {0: "Go to the right pad and save fuel", 40: "Not the right pad, the left one", 80: "Knit me a scarf"}
    result, (reason,) = run_own_loop(controller, texts)
    assert find_landing_pad(result) == 0
    assert "nothing that was trained" in reason
    assert controller.instruction == texts[40]
    assert controller.last_step.prompt.endswith("manner thrifty")
    assert len(encoded) == len(texts)

    assert find_landing_pad(run_own_loop(controller, {})[0]) == 0
    controller.reset(pad=2)
    controller.select_action([500, 400, 0, 0, 0, 100, 0])
    assert controller.last_step.features["offset"] == 500 - MAPS["classic"].pads[2].centre


def test_a_quick_flight_is_shorter_than_a_thrifty_one(controller):
    quick, thrifty = (run_own_loop(controller, {0: f"left pad, {text}"})[0] for text in ("hurry", "conserve fuel"))
    assert quick["seconds"] < thrifty["seconds"]


def test_the_recover_shield_follows_a_new_target_and_never_leaves_the_lander_unprotected():
    controller = load_controller("nano-instructed")
    instructions = [GivenInstruction(text="", at=12, values={"pad": 2})]
    distribution = resolve_distribution("classic").model_copy(update={"instructions": instructions})
    simulator = ArcadeSimulator()
    steps = list(run_episodes(simulator, [distribution.sample_config(0, 1, "")], controller))
    assert find_landing_pad(simulator.get_episode_results()[0]) == 2
    assert "unprotected" not in {step.shield_output.source[0] for step in steps}


def test_the_student_gets_the_sentence_and_the_teacher_the_values():
    controller = load_controller("nano-instructed", shield="off")
    instructions = [GivenInstruction(text="Land on the left pad", values={"pad": 2})]
    config = (
        resolve_distribution("instructions").model_copy(update={"instructions": instructions}).sample_config(0, 2, "")
    )
    simulator = ArcadeSimulator()
    list(run_episodes(simulator, [config], pickle.loads(pickle.dumps(controller))))
    (result,) = simulator.get_episode_results()
    assert (find_landing_pad(result), result["on_target"]) == (0, False)
    list(run_episodes(simulator, [config], load_controller("mpc", shield="off")))
    assert find_landing_pad(simulator.get_episode_results()[0]) == 2


def test_a_pad_is_named_by_its_width_on_any_map(controller):
    for seed in range(4):
        pads = generate_random_map(seed).pads
        controller.reset(map="random", seed=seed, instruction="Use the narrowest pad")
        controller.select_action([500, 600, 0, 0, 0, 100, 0])
        assert controller.last_step.features["pad_width"] == min(pad.right - pad.left for pad in pads)


@pytest.mark.parametrize(
    ("objectives", "excluded", "expected"),
    [
        (("narrowest", "right"), (), {"pad": 2}),
        (("left",), ("widest",), {"pad": 0}),
        (("quick",), ("left", "widest"), {"manner": "quick", "pad": 2}),
        (("widest", "right"), (), "both widest and right"),
        (("quick",), ("left",), "doesn't say what to do instead"),
        ((), ("left", "middle", "right"), "doesn't say what to do instead"),
    ],
)
def test_objectives_resolve_to_one_pad_or_are_refused(objectives, excluded, expected):
    context = resolve_distribution("classic").sample_config(0, 0, "").create_context()
    reading = Reading(text="", objectives=objectives, excluded=excluded)
    if isinstance(expected, dict):
        assert BINDING.resolve_reading(reading, context) == expected
    else:
        with pytest.raises(InstructionRefusedError, match=expected):
            BINDING.resolve_reading(reading, context)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no words"),
        (" \n?!", "no words"),
        pytest.param("left " * 10_000, "50,000 characters", id="long"),
        (None, "must be text"),
        ("Land somewhere nice", "is refused"),
        ("Not the left one", "what to do instead"),
        ("The wide one on the right", "both right and widest"),
    ],
)
def test_text_with_no_single_meaning_is_refused(controller, text, message):
    with pytest.raises(InputError, match=message) as error_info:
        controller.set_instruction(text)
    assert len(str(error_info.value)) < 200
    controller.reset()
    with pytest.raises(InputError, match="has no pad"):
        controller.select_action([500, 400, 0, 0, 0, 100, 0])


def test_the_command_gives_instructions_at_their_times(tmp_path):
    options = {"seeds": "0", "faults": "0.4", "shield": "off", "labels": False, "workers": 1, "out": tmp_path / "run"}
    pipeline.shield_eval("nano-instructed", instruction="west pad | no, the east one", instruction_at="0,8", **options)
    (episode,) = pq.read_table(tmp_path / "run/flights.parquet").to_pylist()
    assert (episode["pad"], episode["landed"], find_landing_pad(episode)) == (2, True, 2)
    assert [item["text"] for item in json.loads(episode["scenario"])["instructions"]] == [
        "west pad",
        "no, the east one",
    ]
    offsets = pq.read_table(tmp_path / "run/decisions.parquet").flatten()["fields.offset"].to_pylist()
    assert offsets[39] > 0 > offsets[40]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nano-instructed", "--instruction", "Knit me a scarf"], "is refused: it asks for nothing"),
        (["nano-instructed", "--instruction", "left | right"], "one time for each of the 2 sentences"),
        (["nano-instructed", "--instruction", "left", "--instruction-at", "999"], "never comes"),
        (["nano-instructed", "--instruction-at", "3"], "needs --instruction"),
        (["mpc", "--task", "gym", "--instruction", "left"], "gym takes none"),
    ],
)
def test_the_command_refuses_before_it_writes_anything(run_failing_command, tmp_path, arguments, message):
    assert message in run_failing_command("shield-eval", *arguments, "--out", tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_another_encoder_than_the_trained_one_is_an_error(tmp_path):
    directory = shutil.copytree(list_bundled_checkpoints("arcade")["nano-instructed"], tmp_path / "checkpoint")
    path = directory / "reader/reader.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"encoder_sha256": "0"}))
    with pytest.raises(InputError, match="has changed"):
        load_controller(directory)
