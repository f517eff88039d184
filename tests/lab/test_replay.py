import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from page_utils import (
    DESKTOP,
    PHONE,
    get_panel,
    is_unobscured,
    make_multi_discrete_tank_plant,
    make_tank_plant,
)
from PIL import Image
from playwright.sync_api import expect
from rollout_utils import ARCADE, build_episode_set, run_policy

from lunar_pilot import pipeline
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.lab import frames
from lunar_pilot.lab.explanations import VETO_REASONS
from lunar_pilot.pipeline import Plant
from lunar_pilot.shield import arcade_check as arcade_shield
from lunar_pilot.shield import gym as gym_shield
from lunar_pilot.shield.plant import shield as plant_shield

pytestmark = pytest.mark.usefixtures("use_tmp_directory")

MARKUP = "</script><b>"
RECORD_CANVAS_TEXT = """() => {
  window.drawnTexts = [];
  const fillText = CanvasRenderingContext2D.prototype.fillText;
  CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
    const left = this.textAlign === "right" ? x - this.measureText(text).width : x;
    drawnTexts.push({ chart: this.canvas.ariaLabel, text, left });
    fillText.call(this, text, x, y);
  };
}"""


@pytest.fixture(scope="module")
def run_directory(checkpoint):
    out = checkpoint.parent / "replayed"
    pipeline.shield_eval(checkpoint, shield="cost", margin=1, seeds="0", faults="0.4", context=0, out=out)
    return out


def seek_to_step(page, step_index):
    page.get_by_label("Time", exact=True).fill(str(step_index))


def test_panels_follow_the_record(run_directory, open_page):
    steps = pq.read_table(run_directory / "decisions.parquet", filters=[("flight", "=", 1)]).to_pylist()
    page = open_page(pipeline.replay(run_directory, out="replay.html"), "#flight=1")
    slider = page.get_by_label("Time", exact=True)

    page.keyboard.press("f")
    expect(get_panel(page, "Engine strength")).to_contain_text(
        "(solid): 100%. True, and hidden from the pilot (dashed): 40%"
    )
    page.keyboard.press("v")
    veto = next(step for step in steps[51:] if step["proposed"] != step["executed"])
    expect(slider).to_have_value(str(veto["step"]))
    expected_actions = [ARCADE.actions.names[veto[name]] for name in ("teacher", "proposed", "executed")]
    expect(get_panel(page, "Decision").locator("dd")).to_have_text(expected_actions)
    expect(get_panel(page, "Decision")).to_contain_text("Vetoed. Its best plan costs too much")
    cells = get_panel(page, "Options").locator("tr").nth(1 + veto["proposed"]).locator("td").all_inner_texts()
    assert float(cells[1].strip("%")) == pytest.approx(100 * max(veto["probabilities"]), abs=0.6)
    assert float(cells[2]) == pytest.approx(veto["regret"], rel=0.05)

    seek_to_step(page, 120)
    page.get_by_label("Next decision").click()
    page.keyboard.press("Shift+ArrowLeft")
    expect(get_panel(page, "Prompt").locator("p")).to_have_text(steps[111]["prompt"])
    page.get_by_label("Playback speed").select_option("16")
    page.get_by_label("Next decision").click()
    page.keyboard.press("Space")  # plays, although a button was clicked last
    expect(page.locator(".outcome")).to_have_text("✓ landed")
    page.get_by_label("Next flight").click()
    expect(slider).to_have_value("0")

    page.get_by_label("Flight", exact=True).click()
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowRight")
    expect(slider).to_have_value("1")
    assert page.url.endswith("#flight=2")


def test_report_and_replay_link_to_each_other(run_directory, open_page):
    report_html = (run_directory / "report.html").read_text()
    assert all(f'href="worst.html#flight={index}"' in report_html for index in range(3))
    page = open_page(run_directory / "worst.html", "#flight=7", PHONE, ready_selector=".notice")
    expect(page.get_by_role("status")).to_contain_text("has no flight 7")
    expect(page.locator(".episode")).to_have_count(0)
    expect(page.get_by_label("Flight", exact=True).locator("option")).to_have_count(3)
    page.get_by_role("link", name="Report").click()
    landed_count = sum(pq.read_table(run_directory / "flights.parquet")["landed"].to_pylist())
    expect(page.locator("h1")).to_contain_text(f"{landed_count} of 3 flights landed")


def test_qp_and_rl_are_side_by_side_on_a_phone(open_page, run_failing_command, run_directory):
    for name, seeds in (("qp", "1-2"), ("gtrxl", "1")):
        pipeline.shield_eval(name, shield="off", labels=False, seeds=seeds, faults="0.7", context=0, out=name)
    page = open_page(pipeline.replay("qp", beside="gtrxl"), viewport=PHONE)
    expect(page.get_by_role("status")).to_contain_text("the second run lacks them: 1 of the first run's flights (1)")
    page.locator(".stage").first.evaluate("stage => stage.scrollIntoView()")
    assert all(is_unobscured(page, scene) for scene in page.locator(".sky").all())

    seek_to_step(page, 31)
    expect(page.locator(".clock")).to_contain_text("0.62 /")
    qp, gtrxl = (pq.read_table(f"{name}/decisions.parquet")["diagnostics"][31].as_py() for name in ("qp", "gtrxl"))
    expect(get_panel(page, "Solver").locator("dd").first).to_have_text(qp["status"])
    expect(get_panel(page, "Solver").locator("dd").nth(1)).to_have_text(f"{qp['iterations']:.0f}")
    expect(get_panel(page, "Critic")).to_contain_text(f"Value: {gtrxl['value']:.3g}")
    expect(get_panel(page, "Attention").locator("i")).to_have_count(len(gtrxl["attention"]))
    assert "add --overwrite" in run_failing_command("replay", "qp")
    assert "another task" in run_failing_command("replay", run_directory, "--beside", "qp", "--out", "x.html")
    assert "no flight 9" in run_failing_command("replay", "gtrxl", "--flights", "9")


def test_continuous_runs_share_axes_and_show_each_actuator(open_page):
    plant = make_tank_plant()
    for out, shield in (("alone", "off"), ("shielded", "disagree")):
        pipeline.shield_eval("constant:1:0.5", task=plant, shield=shield, seeds="0", faults="1", context=0, out=out)
    page = open_page(pipeline.replay("alone", beside="shielded"))
    assert page.locator(".caption b").all_inner_texts() == ["constant:1:0.5 (alone)", "constant:1:0.5 (shielded)"]
    page.evaluate(RECORD_CANVAS_TEXT)
    seek_to_step(page, 12)

    step = pq.read_table("shielded/decisions.parquet").to_pylist()[12]
    rows = [row.locator("td").all_inner_texts() for row in get_panel(page, "Decision").last.locator("tr").all()[1:]]
    assert [row[0] for row in rows] == ["pump, L/s", "heater, kW"]
    expected_values = np.transpose([step["teacher"], step["proposed"], step["executed"]])
    assert np.array([row[1:] for row in rows], dtype=float) == pytest.approx(expected_values, abs=1e-3)
    expect(get_panel(page, "Decision").last).to_contain_text("Vetoed")
    chart_names = [heading.split(":")[0] for heading in page.locator(".charts").first.locator("h2").all_inner_texts()]
    assert chart_names == ["level", "temperature", "pump", "heater"]

    labels = [label for label in page.evaluate("drawnTexts") if label["chart"] == "level"]
    max_level = max(fields["level"] for fields in pq.read_table("alone/decisions.parquet")["fields"].to_pylist())
    assert [label["text"] for label in labels] == ["-0.0469", f"{max_level:.3g}"] * 2
    assert min(label["left"] for label in labels) >= 0


def test_continuous_student_shows_each_actuators_distribution(open_page):
    plant = make_tank_plant()
    dataset = pipeline.generate(task=plant, flights=10, workers=1, out="dataset")
    student = pipeline.finetune(dataset, base="mlp", steps=20, backend="torch", out="student")
    pipeline.shield_eval(student, task=plant, shield="off", seeds="0", faults="1", context=0, out="run")
    page = open_page(Path("run/worst.html"), viewport=PHONE)
    probabilities = pq.read_table("run/decisions.parquet")["probabilities"][0].as_py()
    heights = (
        get_panel(page, "Options").locator("i").evaluate_all("bars => bars.map(bar => parseFloat(bar.style.height))")
    )
    assert heights == pytest.approx(100 * np.array(probabilities), abs=0.6)
    expect(get_panel(page, "Options").locator(".bars + p")).to_have_text(["pump", "heater"])


def test_multi_discrete_actions_are_named(open_page):
    plant = make_multi_discrete_tank_plant()
    pipeline.shield_eval("constant:0:2", task=plant, shield="disagree", seeds="0", faults="0.7", context=0, out="run")
    page = open_page(pipeline.replay("run"), viewport=PHONE)
    cells = get_panel(page, "Decision").locator("td")
    expect(cells).to_have_text(["pump", "fill", "drain", "fill", "heater", "off", "heat", "off"])
    page.get_by_label("Jump to the fault").click()
    expect(get_panel(page, "Actuator strength")).to_contain_text("(dashed): 70%")


def test_turn_fault_is_shown(open_page):
    pipeline.shield_eval("mpc", scenario="weak-turn", shield="off", seeds="0", pad=0, context=0, out="run")
    (fault,) = json.loads(pq.read_table("run/flights.parquet")["scenario"][0].as_py())["faults"]
    page = open_page(Path("run/worst.html"))
    page.get_by_label("Jump to the fault").click()
    expect(page.get_by_label("Time", exact=True)).to_have_value(str(int(np.ceil(fault["at"] / 0.2))))
    expect(get_panel(page, "Turn strength")).to_contain_text(f"(dashed): {100 * fault['strength']:.0f}%")


def test_user_names_stay_text(open_page):
    fields = {MARKUP: MARKUP, "v": "", "a": "", "w": ""}
    plant = Plant("CartPole-v1", teacher=lambda _: 0, fields=fields, actions=[MARKUP, "b"], name=MARKUP)
    report = pipeline.shield_eval("random", task=plant, seeds="0", context=0, out="run")
    assert MARKUP not in Path("run/report.html").read_text()
    Path("run/report.json").write_text(json.dumps(report | {"pilot": MARKUP}))
    page = open_page(pipeline.replay("run"))
    expect(page.locator("h1")).to_have_text(f"{MARKUP} on {MARKUP}")
    expect(page.locator(".charts canvas")).to_have_count(len(fields) + 1)
    expect(page.locator(".charts h2").first).to_contain_text(MARKUP)
    assert page.locator("b").all_inner_texts() == [MARKUP]


def test_comparison_page_fits_desktop_and_phone(open_page):
    pipeline.compare("random,teacher", task=make_tank_plant(), shield="off", seeds="0-3", sweep=1, out="out")
    for viewport in (DESKTOP, PHONE):
        page = open_page(Path("out/report.html"), viewport=viewport, ready_selector="h1")
        expect(page.locator("h1")).to_contain_text("teacher ranks first")
        expect(page.locator(".verdict")).to_be_in_viewport()
        page.get_by_role("link", name="teacher").first.click()
        expect(page.locator(".tiles")).to_contain_text("violations of the safe set")


def test_format_1_wrong_pad_landing_replays_as_failure(open_page):
    pipeline.shield_eval("mpc", seeds="0", faults="1", shield="off", context=0, out="new")
    old_directory = Path(shutil.copytree("new", "old"))
    episodes = pq.read_table(old_directory / "flights.parquet").to_pydict()
    episodes["on_target"][2] = False  # `landed` and the outcome stay as format 1 stored a wrong pad
    configs = [json.loads(config) for config in episodes["scenario"]]
    episodes["scenario"] = [
        json.dumps({key: config[key] for key in config.keys() - {"rewordings"}}) for config in configs
    ]
    pq.write_table(pa.table(episodes), old_directory / "flights.parquet")
    report = json.loads((old_directory / "report.json").read_text())
    (old_directory / "report.json").write_text(json.dumps(report | {"format_version": 1}))

    page = open_page(pipeline.replay("old", beside="new"), "#flight=2")
    expect(page.locator("h1")).to_have_text("mpc (old) and mpc (new) on arcade")
    page.keyboard.press("End")
    expect(page.locator(".outcome")).to_have_text(["✕ landed on another pad", "✓ landed"])


@pytest.mark.parametrize("name", ["records", "run"])
def test_format_1_fixtures_replay(name, open_page):
    directory = Path(__file__).parents[1] / "fixtures/format-1" / name
    episode = pq.read_table(directory / "flights.parquet").to_pylist()[0]
    page = open_page(pipeline.replay(directory, out="replay.html"))
    page.keyboard.press("End")
    expect(page.get_by_label("Time", exact=True)).to_have_value(str(episode["decisions"]))
    expect(page.locator(".outcome")).to_contain_text("✓" if episode["on_target"] else "✕")


def test_every_veto_reason_has_a_sentence():
    reasons = {*arcade_shield.VIOLATION_NAMES, *gym_shield.VIOLATION_NAMES, *plant_shield._REASONS} - {"safe", None}
    assert reasons <= VETO_REASONS.keys()


def test_predicted_path_matches_the_planner():
    episode_set = build_episode_set("0", faults="1")
    _, steps = run_policy("mpc", episode_set, indices=slice(1))
    observations = np.array(steps["observation"])
    forecaster = ARCADE.render.create_forecaster()
    forecaster.reset([episode_set.sample_configs()[0].create_context()])
    (path,) = forecaster.predict_trajectories(ObservationBatch(np.array([0]), observations[:1]))
    # Later points differ, because the MPC plans again at each step.
    assert path[:3] == pytest.approx(ARCADE.render.compute_states(observations[1:4])[:, :2])
    thrust_accelerations = np.diff(path, 2, axis=0) / ARCADE.environment.step_seconds**2 + (0, 1.62)
    assert np.hypot(*thrust_accelerations.T).max() <= 5 + 1e-6


def test_live_readout_has_no_rounding_noise():
    episode_set = build_episode_set("0")
    _, steps = run_policy("mpc", episode_set, indices=slice(1))
    steps["fields"][0] |= {"vy": 8.3e-18, "vx": 0.002}
    columns = frames.encode_steps(ARCADE.description, episode_set.sample_configs()[0], pa.table(steps).slice(0, 1))
    assert columns["feature:vy"] == [0]
    assert columns["feature:vx"] == [0.002]


def test_gif_is_animated(run_directory, monkeypatch):
    monkeypatch.setattr("lunar_pilot.lab.gif.TARGET_SECONDS", 1)
    with Image.open(pipeline.replay(run_directory, gif=True, flights="2", out="flight.gif")) as animation:
        first_frame = np.array(animation.convert("RGB"))
        animation.seek(animation.n_frames - 1)
        assert animation.n_frames > 10
        assert (first_frame != np.array(animation.convert("RGB"))).mean() > 0.05
