import time

import numpy as np
import pytest
from gymnasium import wrappers
from slider import SliderEnv, create_plant, predict_state, select_force, set_strength

from lunar_pilot import pipeline
from lunar_pilot.pipeline.cli import main

TASK_FILE = "from slider import *\nplant = create_plant({})"


class UnseededEnv(SliderEnv):
    def sample_position(self):
        return np.random.default_rng().uniform(-1, 1)


def select_force_slowly(observation):
    time.sleep(2e-4)
    return select_force(observation)


def test_a_sound_plant_has_no_problems():
    report = pipeline.check(create_plant(step=predict_state, fault=set_strength, worst=0.9, period=10))
    texts = {finding.topic: finding.text for finding in report.findings}
    assert report.problem_count == 0
    assert "10 of 10 episodes (x0.9 at 40 s); the fault came in 10" in texts["teacher"]
    assert texts["episodes"] == "40 steps of 10 s"
    assert "RMS 0.0%" in texts["model"]


@pytest.mark.parametrize(
    ("options", "topic", "message"),
    [
        ({"teacher": lambda observation: 1.0}, "teacher", "succeeded in 0 of 10"),
        ({"env": UnseededEnv}, "seeding", "a different start each time"),
        ({"step": lambda state, action: predict_state(state, action, 2.0)}, "model", "wrong in speed: up to 0.1"),
        ({"teacher": select_force_slowly, "period": 1e-4}, "timing", "the period is 0.1 ms"),
        ({"teacher": lambda state: None if abs(state[1]) > 0.5 else select_force(state)}, "solver", "no answer in"),
        (
            {
                "env": lambda: wrappers.TimeLimit(SliderEnv(), 40),
                "fault": lambda env, strength: setattr(env, "strength", strength),
            },
            "faults",
            "changes nothing",
        ),
        ({"teacher": lambda observation: observation[2]}, "teacher", "raised IndexError"),
    ],
)
def test_each_problem_is_found(options, topic, message):
    report = pipeline.check(create_plant(**options))
    assert [
        finding
        for finding in report.findings
        if finding.is_problem and finding.topic == topic and message in finding.text
    ]


def test_the_command_prints_its_findings_and_fails_only_on_a_problem(tmp_path, capsys):
    task_file = tmp_path / "rig.py"
    task_file.write_text(TASK_FILE.format("period=10"))
    main(["check", str(task_file), "--seeds", "0-2"])
    assert "succeeded in 3 of 3" in capsys.readouterr().out
    task_file.write_text(TASK_FILE.format("period=10, teacher=lambda observation: 1.0"))
    with pytest.raises(SystemExit) as exit_info:
        main(["check", str(task_file)])
    assert exit_info.value.code == 1
    assert capsys.readouterr().out.endswith("rig: 1 problem.\n")
