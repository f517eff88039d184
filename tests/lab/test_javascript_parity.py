import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from rollout_utils import ARCADE, build_episode_set, run_policy

from lunar_pilot.lab.static import collect_constants

NARROW_PAD_BEHIND_A_WALL = """
start = { x = 80, y = 500 }
map.points = [[0, 50], [200, 50], [210, 720], [230, 720], [240, 400], [1000, 400]]
map.pads = [{ left = 320, right = 338, height = 400 }]
"""


@pytest.mark.skipif(not shutil.which("node"), reason="install Node.js")
@pytest.mark.parametrize(
    ("policy", "scenario"), [("mpc", "classic"), ("mpc", "ridges"), ("random", "classic"), ("mpc", "wall.toml")]
)
def test_javascript_simulator_and_mpc_match_python(policy, scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("wall.toml").write_text(NARROW_PAD_BEHIND_A_WALL)
    episode_set = build_episode_set("8", scenario=scenario, faults="0.5")
    episodes, steps = run_policy(policy, episode_set, "cost", 50.0)
    episode_rows = [np.flatnonzero(np.array(steps["flight"]) == index) for index in episodes["flight"]]
    inputs = [
        {
            "scene": ARCADE.render.build_scene(config).to_json(),
            "start": config.start.model_dump(),
            "executed": np.array(steps["executed"])[rows].tolist(),
            "strengths": config.compute_strengths(
                "engine", np.arange(len(rows)) * ARCADE.environment.step_seconds
            ).tolist(),
        }
        for config, rows in zip(episode_set.sample_configs(), episode_rows, strict=True)
    ]
    process = subprocess.run(
        ["node", Path(__file__).with_name("replay_in_javascript.mjs")],
        input=json.dumps({"constants": collect_constants(), "episodes": inputs}),
        text=True,
        stdout=subprocess.PIPE,
        check=True,
    )
    for index, (result, rows) in enumerate(zip(json.loads(process.stdout), episode_rows, strict=True)):
        assert result["outcome"] == episodes["outcome"][index]
        assert result["state"] == pytest.approx(episodes["final_state"][index][:6], abs=1e-8)
        costs = np.array(steps["costs"])[rows]
        assert costs[np.arange(len(rows)), result["actions"]] == pytest.approx(costs.min(axis=1), rel=1e-12)
