"""A user's plant, from its file through the stages."""

import json
from copy import replace
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from slider import SliderEnv, create_plant, get_returns, run_plain_loop, run_plant, select_force

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.pipeline import Plant
from lunar_pilot.tasks.plant.loading import load_plant
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.teachers.simple import RandomPolicy

pytestmark = pytest.mark.usefixtures("use_tmp_directory")

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
PENDULUM = str(EXAMPLES_DIRECTORY / "pendulum.py")
CARTPOLE = str(EXAMPLES_DIRECTORY / "cartpole.py")
MINIMAL_TASK_FILE = """from lunar_pilot.pipeline import Plant
def teacher(state):
    return int(state[2] + state[3] > 0)
plant = Plant("CartPole-v1", teacher=teacher, fields=dict(x="m", v="", a="rad", w="rad/s"), actions=["left", "right"])
"""


def evaluate_steps(pilot, plant, shield, seeds="0-2"):
    output_directory = Path(f"evaluation-{len(list(Path().iterdir()))}")
    pipeline.shield_eval(
        pilot, task=plant, shield=shield, seeds=seeds, faults="1", context=0, workers=1, out=output_directory
    )
    return pq.read_table(output_directory / "decisions.parquet").to_pydict()


def count_successes(episodes):
    return sum(episode.result["on_target"] for episode in episodes)


@pytest.mark.parametrize(("example", "base"), [(PENDULUM, "nano"), (CARTPOLE, "mlp")], ids=["pendulum", "cartpole"])
def test_an_example_student_succeeds_alone(example, base, run_failing_command):
    assert len(Path(example).read_text().splitlines()) < 60
    pipeline.generate(task=example, flights=60, workers=1, out="data")
    pipeline.finetune("data", base=base, steps=400, backend="torch", out="cloned")
    assert "name its file with --task" in run_failing_command("dagger", "cloned", "--data", "data", "--out", "rounds")
    small = {"rounds": 1, "flights": 8, "steps": 60, "validation_flights": 4, "backend": "torch", "workers": 1}
    pipeline.dagger("cloned", data="data", task=example, out="rounds", **small)
    report = pipeline.shield_eval("rounds", task=example, shield="off", seeds="0-9", context=0, workers=1, out="report")
    assert report["alone"]
    assert report["total"]["landed"] >= 0.9 * report["total"]["flights"]
    for path in ("data/manifest.json", "rounds/checkpoint/pilot.json"):
        assert str(EXAMPLES_DIRECTORY) not in Path(path).read_text()


def test_the_simulator_is_the_users_own_environment():
    (episode,) = run_plant(PENDULUM, [5])
    env = gymnasium.make("Pendulum-v1")
    env.reset(seed=5)
    assert sum(env.step(np.float32([action - 2]))[1] for action in episode.actions) == pytest.approx(
        episode.result["return"]
    )


def test_a_model_finds_the_hidden_fault():
    (episode,) = run_plant(CARTPOLE, [0], faults="0.45", fault_at="2")
    assert episode.result["on_target"]
    assert [episode.features[step]["strength"] for step in (100, 140)] == pytest.approx([100, 45], abs=0.1)


def test_a_model_that_numba_cannot_compile_plans_the_same(capsys):
    plant = replace(load_plant(CARTPOLE)[0], horizon=3, env=lambda: gymnasium.make("CartPole-v1", max_episode_steps=5))
    cost = plant.cost
    uncompilable = replace(plant, cost=lambda state, action: json.loads(json.dumps(cost(state, action))))
    expected = evaluate_steps("random", plant, "cost", "0")["costs"]
    assert np.allclose(evaluate_steps("random", uncompilable, "cost", "0")["costs"], expected)
    assert "runs in Python" in capsys.readouterr().err


def test_each_episode_has_its_own_teacher_which_observes_the_executed_action():
    class AlternatingTeacher:
        def reset(self):
            self.last_action = 0

        def act(self, observation):
            return ["Right", " left"][self.last_action]

        def observe(self, action, observation):
            self.last_action = action

    for teacher in (AlternatingTeacher, AlternatingTeacher(), AlternatingTeacher().act):
        steps = evaluate_steps("random", Plant("CartPole-v1", teacher=teacher, actions=["left", "right"]), "disagree")
        assert steps["teacher"] == [1 - step % 2 for step in steps["step"]]


def test_a_stateful_function_as_the_pilot_matches_a_plain_loop():
    def create_policy():
        forces = [0.0]

        def select_smooth_force(observation):
            forces[0] = 0.5 * forces[0] + 0.5 * select_force(observation)
            return forces[0]

        return select_smooth_force

    pipeline.shield_eval(create_policy(), task=create_plant(), shield="off", seeds="0-3", context=0, out="report")
    reference = create_policy()
    expected = run_plain_loop(SliderEnv(), lambda: reference)
    assert pq.read_table("report/flights.parquet")["return"].to_pylist() == expected


def test_without_a_success_rule_the_teacher_sets_the_threshold():
    plant = replace(load_plant(PENDULUM)[0], success=None)
    assert count_successes(run_plant(plant)) == 4
    assert count_successes(run_plant(plant, range(3), RandomPolicy(find_task(plant).actions))) == 0
    with pytest.raises(InputError, match="give it a `success` function"):
        run_plant(replace(plant, teacher=None), policy=RandomPolicy(find_task(plant).actions))


def test_a_task_can_be_a_module_or_a_file():
    Path("my_rig.py").write_text(MINIMAL_TASK_FILE)
    assert find_task("my_rig:plant").name == find_task("my_rig.py").name == "my_rig"
    assert get_returns(run_plant("my_rig:plant")) == get_returns(run_plant("my_rig.py"))
    fingerprint = find_task("my_rig.py").fingerprint
    Path("my_rig.py").write_text(MINIMAL_TASK_FILE.replace("> 0", "> 1"))
    assert find_task("my_rig.py").fingerprint != fingerprint


@pytest.mark.parametrize(
    ("old", "new", "command", "message"),
    [
        ("def teacher", "1 / 0\ndef teacher", "generate", "rig.py raised ZeroDivisionError at rig.py, line 2"),
        ("def teacher", "def def", "generate", "SyntaxError"),
        ("plant = ", "", "generate", "has no Plant"),
        ("int(state[2]", "2 + int(state[2]", "generate", "illegal action"),
        ("int(state[2]", "0.5 * int(state[2]", "generate", "illegal action 0.5"),
        ("state[3]", "state[4]", "generate", "the teacher raised IndexError at rig.py, line 3"),
        (', w="rad/s"', "", "generate", "3 are named, and the observation has 4"),
        ('"right"]', '"right", "up"]', "generate", "3 names, and the environment has 2"),
        ("CartPole-v1", "CartPol-v1", "generate", "CartPol"),
        ("teacher=teacher, ", "", "generate", "a `teacher`, or a model"),
        ("teacher=teacher", "step=lambda s, a: s[:2], cost=lambda s, a: 0", "generate", "step returned 2 numbers"),
        ("teacher=teacher", "step=lambda s, a: s, cost=lambda s, a: -1.0", "generate", "a cost is negative"),
        ("", "", "generate --faults 0.5", "give the Plant a `fault"),
        ("", "", "shield-eval random --shield cost", "give the plant a model"),
        ("", "", "shield-eval random --shield recover", "needs a model (`step`) and a safe set"),
    ],
)
def test_a_mistake_in_a_task_file_is_named(run_failing_command, old, new, command, message):
    Path("rig.py").write_text(MINIMAL_TASK_FILE.replace(old, new))
    assert message in run_failing_command(*command.split(), "--task", "rig.py", "--out", "out")
    assert [path.name for path in Path().iterdir()] == ["rig.py"]


def test_the_task_name_in_a_dataset_is_never_run(run_failing_command):
    Path("evil.py").write_text("open('ran', 'w')")
    pipeline.generate(flights=1, out="data")
    manifest = Path("data/manifest.json")
    manifest.write_text(manifest.read_text().replace('"task": "arcade"', '"task": "evil.py"'))
    assert "isn't built in" in run_failing_command("dagger", "nano", "--data", "data", "--out", "out")
    assert not Path("ran").exists()
    assert len(pq.read_table("data/flights.parquet")) == 1
