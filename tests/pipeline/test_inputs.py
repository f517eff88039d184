import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from filelock import FileLock
from rollout_utils import ARCADE, build_episode_set

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.pipeline import collection
from lunar_pilot.pipeline.cli import main
from lunar_pilot.tasks.registry import find_template

EXAMPLES = Path(__file__).parents[2] / "examples"
CANYON = (EXAMPLES / "canyon.toml").read_text()


@pytest.fixture(autouse=True)
def use_tmp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "error_message"),
    [
        ("generate --flihgts 3", "--flihgts"),
        ("generate --flights 0", "flights: input should be greater than or equal to 1"),
        ("generate --flights 99999999", "less than or equal to 1000000"),
        ("generate --task moon", "unknown task 'moon'"),
        ("generate --task LunarLander-v2", "use --task gym"),
        ("generate --task gym --map ridges", "--map is for the task arcade"),
        ("shield-eval STUDENT --task gym", "trained on the task arcade"),
        ("generate --template poem", "unknown template 'poem'"),
        ("generate --explore nan", "finite"),
        ("generate --teacher feedback --beam 3", "--beam is for MPC"),
        ("generate --config nowhere.toml", "can't read nowhere.toml"),
        ("shield-eval", "needs PILOT"),
        ("generate --task=", "task: it is empty"),
        ("generate --ray local", "expected auto, host:port"),
        ("shield-eval mcp", "unknown pilot 'mcp'"),
        ("shield-eval ./missing/run", "there is no directory"),
        ("shield-eval constant:9", "unknown constant action '9'"),
        ("shield-eval mpc --faults 1.5", "'1.5' is not"),
        ("shield-eval mpc --faults=-0.2", "'-0.2' is not"),
        ("shield-eval mpc --fault-at=-1", "not a time"),
        ("shield-eval mpc --fault-at 500", "never comes"),
        ("shield-eval mpc --seeds 9-3", "runs backwards"),
        ("shield-eval mpc --seeds 1-5,3", "given twice"),
        ("shield-eval mpc --seeds 0-999999999999", "over the limit"),
        ("shield-eval mpc --seeds 0-999999", "9,000,000 flights"),
        ("shield-eval mpc --pad 3", "no pad 3"),
        ("shield-eval mpc --margin 1", "--margin is for --shield cost"),
        ("shield-eval mpc --no-labels", "needs --shield off"),
        ("shield-eval mpc --shield cost --teacher feedback", "gives no costs"),
        ("shield-eval mpc --scenario stormy", "unknown scenario 'stormy'"),
        ("shield-eval mpc --scenario gradual --fault-at 3", "sets its own faults"),
        ("shield-eval nano --template telemetry", "trained on its own template, robust"),
        ("shield-eval nano --instruction left", "no slot for an instruction"),
        ("shield-eval nano --backend torch --device cuda:99", "no device 'cuda:99'"),
        ("shield-eval DATA", "not a lunar-pilot checkpoint"),
        ("finetune missing", "there is no directory missing"),
        ("finetune STUDENT", "not a lunar-pilot dataset"),
        ("finetune DATA --base DATA", "no safetensors weights"),
        ("finetune DATA --tune lora", "random weights"),
        ("finetune DATA --batch 10 --accumulate 4", "multiple of"),
        ("dagger nano --data DATA", "isn't the checkpoint's"),
        ("export nano --bits 5", "8, 6 and 4"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run_failing_command, dataset, checkpoint, command, error_message):
    arguments = [{"DATA": dataset, "STUDENT": checkpoint}.get(word, word) for word in command.split()]
    assert error_message in run_failing_command(*arguments, "--out", "out")
    assert not list(Path().iterdir())


def test_python_gets_the_same_checks():
    with pytest.raises(InputError, match="flihgts: unknown key"):
        pipeline.generate(flihgts=3, out="out")


@pytest.mark.parametrize(
    ("old", "new", "error_message"),
    [
        ("[560, 280]", "[360, 280]", "points #5: x = 360 is out of order"),
        ("[1000, 220]", "[900, 220]", "from 0 to 1000"),
        ("[250, 240]", "[250, nan]", "points #2"),
        ("height = 180", "height = 190", "pads #2 (700 to 800) is off the ground"),
        ("right = 460", "right = 470", "pads #1 (380 to 470) is off the ground"),
        ("right = 460", "right = 395", "pads #1 (380 to 395) must be wider than the hull"),
        ("height = 40", "hieght = 40", "pads #1 hieght: unknown key"),
        ("[560, 280]", "[500, 600]", "pads #1: its start, at y = 450 between x = 320 and 520, can be inside a hill"),
        ("points = [", "points = ", "not valid TOML"),
    ],
)
def test_a_bad_map_names_the_entry(run_failing_command, old, new, error_message):
    Path("map.toml").write_text(CANYON.replace(old, new))
    assert error_message in run_failing_command("shield-eval", "mpc", "--map", "map.toml", "--out", "out")


def test_a_start_inside_a_hill_is_named(run_failing_command):
    Path("low.toml").write_text("start = { x = 80, y = 100 }")
    assert "low.toml: start (x = 80, y = 100) is inside a hill" in run_failing_command(
        "generate", "--scenario", "low.toml", "--out", "out"
    )


def test_files_as_people_save_them_read_the_same():
    reformatted = CANYON.replace("left", " Left ").replace("points", "POINTS").replace("\n", "  \r\n\r\n")
    Path("canyon.toml").write_bytes(reformatted.encode("utf-8-sig"))
    assert build_episode_set(map="canyon.toml").sample_configs(slice(None)) == build_episode_set(
        map=EXAMPLES / "canyon.toml"
    ).sample_configs(slice(None))


def test_the_examples_work():
    report = pipeline.shield_eval("mpc", scenario=EXAMPLES / "bad-day.toml", seeds="0-1", context=0, out="out")
    assert [(row["condition"], row["landed"], row["flights"]) for row in report["rows"]] == [("bad-day", 4, 4)]
    assert find_template(ARCADE, str(EXAMPLES / "terse.toml")).option_counts == (3, 3)


def test_flags_override_a_config_file(run_failing_command):
    Path("run.toml").write_text('\ufeffFlights = 5\nfault-at = 3\nfaults = [0.5]\nteacher = " MPC-Fixed "\nout = "out"')
    main(["generate", "--config", "run.toml", "--flights", "2"])
    episodes = pq.read_table("out/flights.parquet").to_pydict()
    assert (episodes["fault"], episodes["fault_at"]) == ([0.5, 0.5], [3, 3])
    assert json.loads(Path("out/manifest.json").read_text())["teacher"]["teacher"] == "mpc-fixed"
    Path("run.toml").write_text("flihgts = 5")
    assert "flihgts is not an option of generate" in run_failing_command(
        "generate", "--config", "run.toml", "--out", "other"
    )


def test_an_output_is_replaced_only_when_asked_and_only_if_it_is_ours(run_failing_command):
    Path("out").mkdir()
    pipeline.generate(flights=1, out="out")
    assert "add --overwrite" in run_failing_command("generate", "--flights", "2", "--out", "out")
    assert "holds an input" in run_failing_command("finetune", "out", "--out", "out", "--overwrite")
    assert len(pq.read_table("out/flights.parquet")) == 1
    pipeline.generate(flights=2, out="out", overwrite=True)
    assert len(pq.read_table("out/flights.parquet")) == 2

    Path("thesis").mkdir()
    Path("thesis/chapter.txt").write_text("precious")
    for target in ("thesis", "thesis/chapter.txt", "."):
        assert "never replaced" in run_failing_command("generate", "--out", target, "--overwrite")
    assert sorted(map(str, Path().iterdir())) == ["out", "thesis"]


def test_two_runs_cannot_share_a_directory(run_failing_command):
    with FileLock(".out.lock"):
        assert "another run is writing" in run_failing_command("generate", "--out", "out")


def test_a_stopped_generate_resumes_and_runs_only_what_is_missing(monkeypatch, run_failing_command):
    monkeypatch.setattr(collection, "MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(collection, "MIN_SHARD_COUNT", 1)
    uninterrupted = pipeline.generate(flights=6, out="a/data")
    run_episode_batch, first_indices = collection.run_episode_batch, []

    def interrupt_second_batch(simulator, episode_set, first_index, *rest):
        first_indices.append(first_index)
        if first_indices == [0, 2]:
            raise KeyboardInterrupt
        return run_episode_batch(simulator, episode_set, first_index, *rest)

    monkeypatch.setattr(collection, "run_episode_batch", interrupt_second_batch)
    assert "same command to resume" in run_failing_command(
        "generate", "--flights", "6", "--workers", "1", "--out", "b/data"
    )
    assert "unfinished run with different flights" in run_failing_command(
        "generate", "--flights", "7", "--out", "b/data"
    )
    saved = json.loads(Path("b/data.partial/options.json").read_text())
    del saved["options"]["map"]  # as if that option were newer than the run
    Path("b/data.partial/options.json").write_text(json.dumps(saved))
    resumed = pipeline.generate(flights=6, workers=1, out="b/data")
    assert first_indices == [0, 2, 2, 4]
    assert (resumed / "manifest.json").read_text() == (uninterrupted / "manifest.json").read_text()
