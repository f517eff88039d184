import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from gymnasium import spaces
from slider import FIELDS, SliderEnv, create_plant, select_force

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.data.hub import resolve_directory
from lunar_pilot.prompts.wordings.labels import INHERITED_TARGET, Role
from lunar_pilot.prompts.wordings.sampler import sample_training_sentences
from lunar_pilot.runtime import InstructionRefusedError, load_controller
from lunar_pilot.students.reader.decoding import ReaderProbabilities, ReadingDecoder
from lunar_pilot.students.reader.quantities import find_quantities
from lunar_pilot.tasks.instructions import GivenInstruction
from lunar_pilot.tasks.registry import find_task

WORDINGS = {"target": ["slide to {} m", "park {-} behind the mark"], "soft": ["push softly"], "hard": ["push hard"]}


class InstructedEnv(SliderEnv):
    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    target = 0.0
    limit = 1.0

    def get_observation(self):
        return np.array([self.position, self.speed, self.target, self.limit])


def select_limited_force(observation):
    return observation[3] * select_force([observation[0] - observation[2], observation[1]])


def create_instructed_plant(**options):
    defaults = {
        "fields": FIELDS | {"target": "m", "limit": "N"},
        "setpoints": {"target": (-1, 3)},
        "objectives": {"soft": {"limit": 0.5}, "hard": {"limit": 1}},
        "wordings": WORDINGS,
        "set_setpoint": setattr,
    }
    return create_plant(InstructedEnv, select_limited_force, **defaults | options)


@pytest.fixture(scope="module")
def plant():
    return create_instructed_plant()


@pytest.fixture(scope="module")
def student(plant, tmp_path_factory):
    """An `mlp` with a reader on a tiny stand-in for the encoder, which has random weights."""
    directory = tmp_path_factory.mktemp("instructed")
    tokenizer_directory = resolve_directory("sentence-transformers/all-MiniLM-L6-v2")
    transformers.AutoTokenizer.from_pretrained(tokenizer_directory).save_pretrained(directory / "encoder")
    config = transformers.BertConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(directory / "encoder")
    dataset = pipeline.generate(task=plant, flights=6, workers=1, out=directory / "dataset")
    network = pipeline.finetune(dataset, base="mlp", steps=5, backend="torch", out=directory / "network")
    return pipeline.train_reader(
        network, task=plant, encoder=directory / "encoder", sentences=1000, out=directory / "student"
    )


def test_episodes_draw_sentences_whose_values_reach_the_environment(plant):
    task = find_task(plant)
    configs = [task.scenarios.find_distribution(None, None).sample_config(seed, None, "") for seed in range(20)]
    steps = list(
        run_episodes(task.environment.create_simulator(), configs, load_controller("teacher", plant, shield="off"))
    )
    assert {len(config.instructions) for config in configs} == {1, 2}
    for index, config in enumerate(configs):
        first, last = config.instructions[0], config.instructions[-1]
        assert f"{abs(first.values['target']):g}" in first.text
        assert first.values["limit"] in (0.5, 1)
        for step, values in ((steps[0], first.values), (steps[-1], first.values | last.values)):
            assert step.batch.observation[index, 2:].tolist() == [values["target"], values["limit"]]


def test_a_trained_reader_sets_setpoints_whatever_the_observation_holds(plant, student):
    controller = load_controller(student, plant, shield="off")
    controller.reset(instruction="push softly")
    assert controller.set_instruction("slide to 150 cm") == {"target": 1.5}
    with pytest.raises(InstructionRefusedError, match="outside the trained range, -1 to 3 m"):
        controller.set_instruction("slide to 4 m")
    controller.select_action([0.0, 0.0, -1.0, 1.0])
    assert (controller.last_step.features["target"], controller.last_step.features["limit"]) == (1.5, 0.5)


def test_a_simulated_student_never_sees_the_true_values(plant, student):
    task = find_task(plant)
    instructions = [
        GivenInstruction(text="slide to 2 m", values={"target": -0.5}),
        GivenInstruction(text="", at=1, values={"limit": 0.5}),
        GivenInstruction(text="?", at=2, values={"target": 3.0}),
    ]
    config = (
        task.scenarios.find_distribution(None, None)
        .model_copy(update={"instructions": instructions})
        .sample_config(0, None, "")
    )
    controller = load_controller(student, plant, shield="disagree")
    steps = list(run_episodes(task.environment.create_simulator(), [config], controller))
    assert {step.batch.features["target"][0] for step in steps} == {2}
    last_observation = steps[-2].transition.observation[0]
    assert last_observation[2] == 3
    assert steps[-1].teacher_output.action[0] == pytest.approx(select_limited_force(last_observation))


def test_the_command_changes_a_setpoint_in_mid_episode(plant, student, tmp_path):
    options = {"seeds": "0", "shield": "off", "workers": 1, "out": tmp_path / "run"}
    pipeline.shield_eval(student, task=plant, instruction="slide to 2.3 m", instruction_at=2, **options)
    targets = pq.read_table(tmp_path / "run/decisions.parquet").flatten()["fields.target"].to_pylist()
    assert targets == pytest.approx([0] * 16 + [2.3] * 24)
    (episode,) = pq.read_table(tmp_path / "run/flights.parquet").to_pylist()
    assert json.loads(episode["scenario"])["instructions"] == [
        {"text": "slide to 2.3 m", "values": {"target": 2.3}, "at": 2}
    ]


def test_a_reader_must_exist_and_match_the_plant(plant, student):
    with pytest.raises(InputError, match="train-reader"):
        load_controller(student.parent / "network", plant).set_instruction("slide to 2 m")
    with pytest.raises(InputError, match="other objectives or setpoints"):
        load_controller(student, create_instructed_plant(setpoints={"target": (-1, 2)}))


def test_a_sample_wording_may_have_its_unit_or_a_number():
    wordings = WORDINGS | {"target": ["Slide to {target} metres.", "stop 2.5 m out", "park {-}m behind gate 2"]}
    (setpoint,) = find_task(create_instructed_plant(wordings=wordings)).instructions.get_vocabulary().setpoints
    assert setpoint.wordings == ("slide to {}", "stop {} out", "park {-} behind gate 2")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objectives": None, "wordings": {"target": ["(slide | go) to {}"], "irrelevant": ["oil the rail"]}},
        {"objectives": {"home": {"target": 0, "limit": 1}}, "wordings": {"home": ["return home"]}},
        {
            "objectives": {f"bay_{index}": {"target": index} for index in range(3)},
            "wordings": {f"bay_{index}": [f"the {name} bay"] for index, name in enumerate(("red", "blue", "green"))},
        },
    ],
)
def test_generated_sentences_are_complete_and_their_quantities_are_found(options):
    vocabulary = find_task(create_instructed_plant(**options)).instructions.get_vocabulary()
    sentences = sample_training_sentences(vocabulary, 800, seed=0)
    assert set().union(*(sentence.objectives for sentence in sentences)) == set(vocabulary.objective_names)
    for sentence in sentences:
        assert not re.search(r"[{}|~()]", sentence.text), sentence.text
        quantities = find_quantities(sentence.text, ["m"])
        for index in sentence.quantities:
            assert any(quantity.start <= index < quantity.end for quantity in quantities), sentence.text


@pytest.mark.parametrize(
    ("text", "labels", "expected"),
    [
        ("50 cm behind the mark, sorry, 60", [(Role.RETRACTED, 2), (Role.VALUE, INHERITED_TARGET)], -0.6),
        ("make it 0.7", [(Role.VALUE, INHERITED_TARGET)], 0.7),
        ("2 m, then 1 m", [(Role.VALUE, 1)] * 2, "two values"),
        ("5 feet 6 inches", [(Role.RETRACTED, 1), (Role.VALUE, 1)], "give one number"),
        ("2 kg", [(Role.VALUE, 1)], "can't be converted"),
        ("by 1 m", [(Role.RELATIVE, 1)], "is a change"),
        ("not 1 m", [(Role.RETRACTED, 1)], "no value to follow"),
    ],
)
def test_roles_are_decoded_to_a_value_or_a_reason(plant, text, labels, expected):
    decoder = ReadingDecoder(find_task(plant).instructions.get_vocabulary(), text, text)
    roles, targets = np.transpose(labels)
    probabilities = ReaderProbabilities(1.0, np.zeros(2), np.zeros(2), np.eye(len(Role))[roles], np.eye(3)[targets])
    arguments = find_quantities(text), probabilities
    if isinstance(expected, float):
        assert decoder.decode_reading(*arguments).setpoints == {"target": expected}
    else:
        with pytest.raises(InstructionRefusedError, match=expected):
            decoder.decode_reading(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wordings": None}, "`objectives` needs `wordings`"),
        ({"set_setpoint": None}, "`wordings` needs `set_setpoint`"),
        ({"wordings": WORDINGS | {"target": ["slide over"]}}, "exactly one {}"),
        ({"wordings": WORDINGS | {"target": "slide to {}"}}, "wordings target"),
        ({"wordings": WORDINGS | {"soft": ["push with {}"]}}, "an objective has no number"),
        ({"wordings": WORDINGS | {"soft": ["push (softly"]}}, "unbalanced"),
        ({"wordings": WORDINGS | {"speed": ["go at {}"]}}, "neither a setpoint nor an objective"),
        ({"wordings": {"target": ["slide to {}"]}}, "sample wordings for the objective soft"),
        ({"objectives": {"soft": {"target": 5}, "hard": {"target": 1}}}, "outside its range"),
        ({"objectives": {"soft": {"force": 5}}}, "unknown field in objectives"),
    ],
)
def test_an_invalid_declaration_names_its_cause(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        find_task(create_instructed_plant(**options))
