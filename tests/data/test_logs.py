import json
import re
import warnings
from pathlib import Path

import hypothesis.strategies as st
import minari
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import Env, spaces
from hypothesis import HealthCheck, given, settings
from minari.data_collector import EpisodeBuffer

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.data.dataset import open_dataset
from lunar_pilot.data.files import read_json
from lunar_pilot.data.logs.loading import load_logs
from lunar_pilot.data.logs.schema import ContinuousPart, LogSchema
from lunar_pilot.data.logs.units import convert_units
from lunar_pilot.pipeline import Plant

pytestmark = pytest.mark.usefixtures("use_tmp_directory")

PENDULUM = str(Path(__file__).parents[2] / "examples/pendulum.py")
CLEAN_CSV = "episode,step,Level (m),flow,action\n7,0,1.5,-2,open\n7,1,2.25,0,shut\n9,0,3,1e-2,open\n7,2,0.5,4,shut\n"
HEADER, *DATA_LINES = CLEAN_CSV.splitlines(keepends=True)
EXPECTED = {"episodes": [0, 0, 0, 1], "actions": [0, 1, 1, 0], "level": [1.5, 2.25, 0.5, 3], "flow": [-2, 0, 4, 0.01]}
# The rows of EXPECTED in order, to which a test prepends its own columns.
ORDERED_LINES = ["level,flow,action", "1.5,-2,open", "2.25,0,shut", "0.5,4,shut", "3,0.01,open"]


class TankEnv(Env):
    observation_space = spaces.Box(-10, 10, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.step_count = 0
        return self.state, {}

    def step(self, action):
        self.step_count += 1
        return self.state, 0.0, False, self.step_count >= 5, {}


def create_tank(action_space, **options):
    """Return a plant that has no teacher."""
    return Plant(
        lambda: TankEnv(action_space),
        fields={"level": "m", "flow": "L/s"},
        period=0.1,
        success=lambda *_: True,
        **options,
    )


def load_text(text, name="log.csv", encoding="utf-8", **schema):
    Path(name).write_bytes(text.encode(encoding))
    return load_logs([Path(name)], LogSchema(**schema))


def summarize_steps(steps):
    fields = {name: values.tolist() for name, values in steps.fields.items()}
    return {"episodes": steps.episode_indices.tolist(), "actions": steps.actions.ravel().tolist(), **fields}


def import_rows(source, **options):
    directory = pipeline.import_logs(source, out="data", overwrite=True, **options)
    table = pq.read_table(directory / "data").sort_by([("flight", "ascending"), ("step", "ascending")])
    return table.to_pydict() | pa.Table.from_struct_array(table["fields"]).to_pydict()


def prepend_columns(*prefixes):
    return "".join(f"{prefix},{line}\n" for prefix, line in zip(prefixes, ORDERED_LINES, strict=True))


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "typographic": CLEAN_CSV.replace("-2,", "\N{MINUS SIGN}\N{FULLWIDTH DIGIT TWO},").replace("\n", ",note\n"),
    "bom and crlf": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n\r\n"),
    "capitals and spaces": CLEAN_CSV.upper().replace(",", " , ").replace("OPEN", "Open", 1),
    "semicolons": "\n" + CLEAN_CSV.replace(",", ";") + ";;;;\n  \n",
    "tabs": CLEAN_CSV.replace(",", "\t").replace("\n", "\t\n").replace("9\t", "9.0\t"),
    "quotes and index": "".join(
        f'{index or ""},"' + line.replace(",", '","') + '"\n' for index, line in enumerate(CLEAN_CSV.splitlines())
    ),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN_CSV.replace("1.5", '"1,5"').replace("2.25", '"2,25"').replace("0.5", '"0,500"'),
    "title and metadata": "Tank test 3,,,,\naction,valve\nsep=,\n\n" + CLEAN_CSV,
    "comments": "# period: 0.1 s, by hand\n# " + HEADER + "# paused\n".join(DATA_LINES),
    "numpy savetxt": "# " + CLEAN_CSV.replace(" (m)", "").replace(",", " "),
    "unit row": HEADER.replace(" (m)", "") + "-,-,[m],,\n" + "".join(DATA_LINES),
    "empty unit row": HEADER + "-,-,-,-,-\n" + "".join(DATA_LINES),
    "nul padding": CLEAN_CSV.replace("open", "open\0", 1),
    "copies of the action": prepend_columns("step,applied_action,q_values_0", "0,1,1", "1,0,2", "2,0,3", "0,1,4"),
    "concatenated files": HEADER + HEADER.join(DATA_LINES),
    "newest first in an episode": HEADER + "".join(DATA_LINES[::-1]),
    "terminal observation": CLEAN_CSV + "7,3,0.25,1,\n9,1,2,2,nan\n",
    "done flag and next state": prepend_columns(
        "done,next_level,flow_next,reward", "False,2.25,0,1", "False,0.5,4,1", "True,9,9,0", "False,8,8,1"
    ),
    "truncated flag": prepend_columns(
        "terminated,truncated,next_obs", "0,0,[1 2]", "0,0,[1 2]", "0,1,[1 2]", "0,0,[1 2]"
    ),
    "start flag": prepend_columns("episode_start", 1, 0, 0, 1),
    "run and timestamp": prepend_columns("timestamp_ms,Run", "5000,a", "5100,a", "5200,a", "5300,b"),
    "run and episode": prepend_columns("trial_id,episode", "0,0", "0,0", "0,0", "1,0"),
    "step restart": prepend_columns("step", 0, 1, 2, 0),
    "time gap": prepend_columns("t,date", "0.1,2024-05-01", "0.2,2024-05-01", "0.3,2024-05-01", "60,2024-05-02"),
    "uptime": prepend_columns("uptime_ms,test_id", "10,1", "20,1", "30,1", "40,2"),
    "unix time with any name": prepend_columns("logged", 1767000000.0, 1767000000.1, 1767000000.2, 1767000900.0),
    "interleaved environments": CLEAN_CSV.replace("episode", "env_id"),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variant_reads_as_the_clean_file(text):
    assert summarize_steps(load_text(text, "log.CSV")) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_encoding_is_detected(encoding):
    steps = load_text(CLEAN_CSV.replace("(m)", "(°C)"), encoding=encoding)
    assert summarize_steps(steps) == EXPECTED
    assert steps.field_units["level"] == "°C"


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["1,500", "2,250"], [1.5, 2.25]),
        (";", ["1.234,5", "2 000,25"], [1234.5, 2000.25]),
        (",", ['"1,234.5"', '"2,000"'], [1234.5, 2000]),
        (",", ["1'234.5", "7"], [1234.5, 7]),
        (",", ["True", "false"], [1, 0]),
    ],
)
def test_number_formats(delimiter, cells, expected):
    text = f"level{delimiter}action\n{cells[0]}{delimiter}open\n{cells[1]}{delimiter}shut\n"
    assert load_text(text).fields["level"].tolist() == expected


def test_fields_that_resemble_bookkeeping_are_kept():
    text = "T (K),run,next_waypoint,time_to_go,action\n300,1,2,9,a\n301,0,2,8,b\n302,1,3,7,a\n303,0,3,6,b\n"
    assert list(load_text(text).fields) == ["next_waypoint", "run", "t", "time_to_go"]


def test_log_without_episodes_is_cut_into_pieces():
    steps = load_text("x,action\n" + "".join(f"{index % 7},{index % 2}\n" for index in range(450)))
    assert np.bincount(steps.episode_indices).tolist() == [200, 200, 50]


def test_all_file_formats_give_the_same_dataset():
    Path("log.csv").write_text(CLEAN_CSV)
    frame = pd.read_csv("log.csv")
    frame.to_parquet("log.parquet")
    frame.to_json("log.jsonl", orient="records", lines=True)
    nested_rows = [
        {"episode": episode, "obs": {"level (m)": level, "flow": flow}, "next_obs": {"flow": 1}, "action": action}
        for episode, _, level, flow, action in frame.values.tolist()
    ]
    Path("nested.jsonl").write_text("\n".join(map(json.dumps, nested_rows)))
    pq.write_table(pa.Table.from_pylist(nested_rows), "nested.parquet")
    for name in ("log.csv", "log.parquet", "log.jsonl", "nested.jsonl", "nested.parquet"):
        rows = import_rows(name)
        assert (rows["flight"], rows["step"], rows["teacher"]) == ([0, 0, 0, 1], [0, 1, 2, 0], [0, 1, 1, 0])
        assert (rows["level"], rows["flow"]) == (EXPECTED["level"], EXPECTED["flow"])
        assert rows["prompt"][0] == "flow -2.00; level 1.500 m"


@pytest.mark.parametrize(
    "cell", ["[1.5, -2]", "[ 1.5 -2. ]", "(1.5, -2)", "['1.5', '-2']", "array([[ 1.5, -2. ]], dtype=float32)"]
)
def test_observation_list_is_expanded(cell):
    steps = load_text(f'obs,action\n"{cell}",a\n"[0, 1]",b\n')
    assert summarize_steps(steps) == {"episodes": [0, 0], "actions": [0, 1], "obs_0": [1.5, 0], "obs_1": [-2, 1]}


@pytest.mark.parametrize(
    ("source_unit", "target_unit", "expected"),
    [
        ("cm", "m", 1.8),
        ("CM/S", "m/s", 1.8),
        ("km/h", "m/s", 50),
        ("deg", "rad", np.pi),
        ("rpm", "rad/s", 6 * np.pi),
        ("°C", "K", 453.15),
        ("cm/s²", "m s-2", 1.8),
        ("Hz", "rad/s", None),
        ("kg", "m", None),
        ("ticks", "m", None),
    ],
)
def test_unit_conversion(source_unit, target_unit, expected):
    assert convert_units(np.array(180.0), source_unit, target_unit) == pytest.approx(expected)


def test_logs_in_one_directory_are_converted_to_the_first_unit():
    Path("logs").mkdir()
    Path("logs/a.csv").write_text("level (m),action\n1.5,open\n")
    Path("logs/b.tsv").write_text("action\tlevel [mm]\nshut\t250\n")
    rows = import_rows("logs")
    assert (rows["flight"], rows["level"], rows["teacher"]) == ([0, 1], [1.5, 0.25], [0, 1])


def test_task_names_the_fields_and_actions_and_the_dataset_trains_without_calibration():
    actions = [[-1.9], 0.4, "Anticlockwise", 2]
    rows = [{"obs": [0.1 * index, 0, 1], "action": actions[index], "episode": index // 3} for index in range(4)]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    imported = import_rows("log.jsonl", task=PENDULUM)
    assert (imported["teacher"], imported["height"][:3]) == ([0, 2, 3, 4], [0, 0.1, 0.2])
    pipeline.finetune("data", steps=2, batch=4, backend="torch", out="student")
    assert set(read_json(Path("student/rl_agent_config.json"))["temperature"]) == {1}
    report = pipeline.shield_eval("student", task=PENDULUM, seeds="0", context=0, out="flown")
    assert (report["teacher"], report["total"]["landed"]) == ("teacher", 1)


def test_continuous_actions_of_a_plant_without_a_teacher_are_converted_and_train():
    tank = create_tank(spaces.Box(0, 2, (2,)), actuators={"pump": "kW", "valve": "m"})
    Path("log.csv").write_text("valve (cm),level_mm,flow (L/min),pump (W)\n50,1500,60,2001\n125,250,-30,250\n")
    rows = import_rows("log.csv", task=tank)
    assert np.allclose(rows["teacher"], [[2, 0.5], [0.25, 1.25]])
    assert np.allclose([rows["level"], rows["flow"]], [[1.5, 0.25], [1, -0.5]])
    pipeline.finetune("data", steps=2, batch=2, backend="torch", out="student")
    report = pipeline.shield_eval("student", task=tank, seeds="0-1", context=0, out="flown")
    assert report["total"]["decisions"] == 10

    for old, new, expected_message in (
        ("2001", "2100", "line 2: pump is 2.1, outside its range of 0 to 2 kW"),
        ("(L/min)", "(kg)", "flow is in kg, which can't be converted to L/s"),
        ("valve", "gate", "no column valve"),
    ):
        Path("invalid.csv").write_text(Path("log.csv").read_text().replace(old, new))
        with pytest.raises(InputError, match=expected_message):
            import_rows("invalid.csv", task=tank)


def test_multi_discrete_actions_are_matched_by_name():
    tank = create_tank(spaces.MultiDiscrete([2, 3]), actions={"pump": ["off", "on"], "valve": ["shut", "half", "open"]})
    Path("log.csv").write_text("level,flow,valve,pump\n1,2,Open,off\n2,3,1,1\n")
    assert import_rows("log.csv", task=tank)["teacher"] == [[0, 2], [1, 1]]


def test_action_space_is_inferred_from_several_columns():
    Path("log.csv").write_text("x,gear,brake\n1,2,on\n2,10,off\n3,-1,on\n")
    assert import_rows("log.csv", action="gear,brake")["teacher"] == [[1, 1], [2, 0], [0, 1]]
    assert open_dataset("data").manifest.template.codec.option_names == (("-1", "2", "10"), ("off", "on"))

    values = np.random.default_rng(0).uniform(-1, 1, (20, 3))
    pd.DataFrame(values, columns=["x", "action_0", "action_1"]).to_csv("log.csv")
    assert import_rows("log.csv")["teacher"] == values[:, 1:].tolist()
    assert open_dataset("data").manifest.template.codec.high.tolist() == values[:, 1:].max(axis=0).tolist()

    steps = load_text("x,action (N)\n1,0\n2,5\n", action_type="continuous")
    assert steps.action_parts == (ContinuousPart("action", "N", 0, 5),)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize(
    ("action_space", "actions"),
    [(spaces.Discrete(4), [3, 0, 1]), (spaces.Box(-2, 2, (2,)), [[0.5, 1], [-1, 0], [0.25, 2]])],
)
def test_minari_dataset_keeps_its_episodes_and_action_space(action_space, actions, data_format, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    observation_space = spaces.Dict({"level": spaces.Box(0, 9, (1,)), "flow": spaces.Box(0, 9, (2,))})
    buffers = []
    for episode_actions in (actions[:2], actions[2:]):
        step_count = len(episode_actions)
        levels = np.arange(step_count + 1, dtype=np.float32)[:, None]
        buffers.append(
            EpisodeBuffer(
                observations={"level": levels, "flow": levels + np.float32([1, 2])},
                actions=np.array(episode_actions, action_space.dtype),
                rewards=[0.0] * step_count,
                terminations=[False] * step_count,
                truncations=[False] * step_count,
            )
        )
    with warnings.catch_warnings(action="ignore"):  # Minari warns about each optional entry of the metadata.
        minari.create_dataset_from_buffers(
            "tank/test-v0",
            buffers,
            observation_space=observation_space,
            action_space=action_space,
            data_format=data_format,
        )
    for source in ("tank/test-v0", "minari/tank/test-v0"):
        rows = import_rows(source)
        assert (rows["flight"], rows["teacher"]) == ([0, 0, 1], actions)
        assert (rows["level"], rows["flow_1"]) == ([0, 1, 0], [2, 3, 2])
    codec = open_dataset("data").manifest.template.codec
    assert codec.low.tolist() == [-2, -2] if codec.is_continuous else codec.names == ("0", "1", "2", "3")
    with pytest.raises(InputError, match="run `minari download tank/other-v0`"):
        import_rows("tank/other-v0")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (CLEAN_CSV.replace("2.25", '"2,25"'), "line 3: level is '2,25', not a finite number: write it with a decimal"),
        (CLEAN_CSV.replace("2.25", "2,25"), "line 3: it has 6 cells"),
        (CLEAN_CSV.replace("2.25", ""), "line 3: level is missing"),
        (CLEAN_CSV.replace("7,0,1.5,-2", "ERR,ERR,ERR,ERR"), "line 2: flow is 'ERR'"),
        (CLEAN_CSV.replace("2.25", "nan"), "line 3: level is 'nan'"),
        (CLEAN_CSV.replace("2.25", "(2.25)"), "line 3: level is '(2.25)'"),
        (CLEAN_CSV.replace("0,shut", "0,"), "line 3: action is missing"),
        (CLEAN_CSV.replace("0,shut", "0,NaN"), "line 3: action is missing"),
        (CLEAN_CSV.replace("9,0", ",0"), "line 4: episode is missing"),
        (CLEAN_CSV.replace("9,0", "#N/A,0"), "line 4: episode is missing"),
        (CLEAN_CSV.replace("action", "command"), "no column action"),
        (CLEAN_CSV.replace("flow", "LEVEL"), "two columns called level"),
        (CLEAN_CSV.replace("shut", "open"), "no choice to learn"),
        ('x,action\n"1,500",a\n"2,250",b\n', "line 2: x is '1,500', not a finite number: write it with a decimal"),
        ("x;speed;action\n0,5;1.200;a\n1,5;2.400;b\n", "line 2: speed is '1.200', not a finite number: write it"),
        ("x,action\n1,0\n2,#DIV/0!\n3,1\n", "line 3: action is '#DIV/0!'"),
        ('obs,action\n"[1, 2]",a\n[3],b\n', "line 3: obs has 1 numbers, expected 2"),
        (CLEAN_CSV.replace("0,shut", '0,"shut'), "line 3: a quotation mark is not closed"),
        (
            "x,y,action\n" + "".join(f"{index**2},{(index + 1) ** 2},{index % 2}\n" for index in range(12)),
            "y equals the next row's x",
        ),
        ("", "has no rows"),
    ],
)
def test_invalid_log_is_rejected_with_its_line(run_failing_command, text, expected_message):
    Path("log.csv").write_text(text)
    assert expected_message in run_failing_command("import-logs", "log.csv", "--out", "data")
    assert [path.name for path in Path().iterdir()] == ["log.csv"]


JSON_LINES = '{"obs": [1, 2.5], "action": "a", "episode": 1}\n{"obs": [3, -4], "action": 2, "episode": 2}\n'


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sample=st.sampled_from([("csv", CLEAN_CSV), ("jsonl", JSON_LINES), ("parquet", "PAR1")]),
    offset=st.integers(0, 100),
    length=st.integers(0, 6),
    replacement=st.sampled_from(["1e999", "null", "true", "[]", "{}", "1e308", "[[1]]"]).map(str.encode)
    | st.text('",;\n{}[]():-.e19 a#', max_size=4).map(str.encode)
    | st.binary(max_size=2),
)
def test_corrupted_log_is_read_or_rejected(sample, offset, length, replacement):
    suffix, text = sample
    path = Path(f"log.{suffix}")
    path.write_bytes(text.encode()[:offset] + replacement + text.encode()[offset + length :])
    try:
        directory = pipeline.import_logs(path, out="data", overwrite=True)
    except InputError as error:
        assert re.search(r"\w", str(error))
    else:
        assert 2 <= len(pq.read_table(directory / "data")) <= 5


def test_laya_trains_on_the_exported_rows_with_the_same_labels(dataset, checkpoint):
    import laya.train
    import torch

    assert pipeline.export(dataset, out="out").keys() == {"train.jsonl", "validation.jsonl"}
    rows = laya.train.read_jsonl("out/validation.jsonl")[:20]
    expected_labels = pq.read_table(min(dataset.glob("data/val*")))["labels"][:20].to_pylist()
    model, tokenizer, config = laya.train.load_checkpoint(str(checkpoint))
    limits = config["max_len"], config["head_max_len"]
    items = laya.train.items_from_rows(tokenizer, rows, *limits)[0]
    assert [item["target"] for item in items] == [pytest.approx(row["command"], abs=1e-6) for row in expected_labels]
    initial_weights = [weight.clone() for weight in model.parameters()]
    laya.train.train_model(model, tokenizer, items, laya.train.TrainConfig(epochs=1), torch.device("cpu"), *limits)
    assert any((initial != trained).any() for initial, trained in zip(initial_weights, model.parameters(), strict=True))
