"""A fingerprint changes with anything that a plant's behaviour depends on, and with nothing else."""

import os
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from slider import STEP_SECONDS, SliderEnv, create_plant, run_plant

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.teacher_options import TeacherOptions

SCRIPT = """
import dataclasses, functools, numba, numpy as np, scipy.sparse, osqp
from lunar_pilot.pipeline import Plant

GAINS = np.array([1.0, 2.0])
MODES = {"soft", "hard", "off"}

@dataclasses.dataclass(slots=True)
class Limits:
    torque: float = 1.5

@numba.njit
def clip_value(value, limit):
    return min(max(value, -limit), limit)

class Controller:
    bias = 0.25

    def __init__(self, weight):
        self.limits = Limits()
        self.rng = np.random.default_rng(11)
        self.solver = osqp.OSQP()
        identity = scipy.sparse.eye(1, format="csc")
        self.solver.setup(weight * identity, np.zeros(1), identity, -np.ones(1), np.ones(1), verbose=False)

    def act(self, observation, scale=0.75):
        assert "soft" in MODES
        return clip_value(scale * GAINS @ observation[1:] + self.bias, self.limits.torque)

def create_success(threshold):
    return lambda observation, episode_return: episode_return > threshold

def is_safe(state, limit):
    return abs(state[2]) < limit

plant = Plant(
    "Pendulum-v1", teacher=Controller(3.0), success=create_success(-300), safe=functools.partial(is_safe, limit=7)
)
"""
TASK_FILE = """
from lunar_pilot.pipeline import Plant
from rig_control.law import select_force
from slider import SliderEnv
plant = Plant(SliderEnv, teacher=select_force, success=lambda observation, episode_return: True)
"""
TARGET = 1.0


def compute_script_fingerprint(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return find_task(namespace["plant"]).fingerprint


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[1.0, 2.0]", "[1.0, 2.5]"),
        ('"off"', '"idle"'),
        ("= 1.5", "= 1.4"),
        ("-limit), limit)", "-limit), 2 * limit)"),
        ("bias = 0.25", "bias = 0.5"),
        ("default_rng(11)", "default_rng(12)"),
        ("scale=0.75", "scale=0.7"),
        ("Controller(3.0)", "Controller(4.0)"),
        ("(-300)", "(-200)"),
        ("limit=7", "limit=6"),
        ("< limit", "<= limit"),
    ],
)
def test_an_edit_to_a_plant_object_changes_its_fingerprint(old, new):
    assert compute_script_fingerprint(SCRIPT.replace(old, new)) != compute_script_fingerprint(SCRIPT)


def test_a_fingerprint_is_the_same_in_another_process_and_after_unrelated_edits(tmp_path):
    footer = "from lunar_pilot.tasks.registry import find_task\nprint(find_task(plant).fingerprint)"
    (script := tmp_path / "script.py").write_text(f"# A comment\nUNUSED = 1\n{SCRIPT}{footer}")
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    output = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=True)
    assert output.stdout.strip() == compute_script_fingerprint(SCRIPT)


def test_running_a_stateful_plant_keeps_its_fingerprint_and_an_edit_changes_it():
    state = {"integral": 0.0, "gain": 0.01}

    def select_action(observation):
        state["integral"] += observation[0]
        return np.tanh(-state["gain"] * state["integral"])

    plant = create_plant(SliderEnv(), select_action)
    task = find_task(plant)
    run_plant(plant)
    assert state["integral"] != 0
    assert find_task(plant) is task
    state["gain"] = 0.02
    assert find_task(plant).fingerprint != task.fingerprint


def write_task_directory(directory, force):
    (directory / "rig_control").mkdir(parents=True, exist_ok=True)
    (directory / "rig_control/__init__.py").write_text("")
    (directory / "rig_control/gains.py").write_text(f"FORCE = {force}\n")
    (directory / "rig_control/law.py").write_text("from . import gains\ndef select_force(_):\n    return gains.FORCE\n")
    (directory / "rig.py").write_text(TASK_FILE)
    return str(directory / "rig.py")


def test_an_edited_import_is_loaded_again_and_is_not_resumed(tmp_path, monkeypatch):
    task_file = write_task_directory(tmp_path, 0.1)
    assert run_plant(task_file, [0])[0].actions[0] == [0.1]

    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("lunar_pilot.pipeline.stages.generate.finish_dataset", raise_interrupt)
        pipeline.generate(task=task_file, flights=2, out=tmp_path / "data")
    write_task_directory(tmp_path, 0.2)
    assert run_plant(task_file, [0])[0].actions[0] == [0.2]
    with pytest.raises(InputError, match="--overwrite"):
        pipeline.generate(task=task_file, flights=2, out=tmp_path / "data")
    write_task_directory(tmp_path, 0.1)
    assert pipeline.generate(task=task_file, flights=2, out=tmp_path / "data").is_dir()


def test_two_task_files_keep_their_own_modules_of_the_same_name(tmp_path):
    for force in (0.3, 0.4):
        assert run_plant(write_task_directory(tmp_path / str(force), force), [0])[0].actions[0] == [force]


def test_a_module_that_is_imported_inside_a_function_is_covered(tmp_path, monkeypatch):
    def select_action(observation):
        from late_gains import FORCE

        return FORCE

    monkeypatch.syspath_prepend(tmp_path)
    fingerprints = set()
    for force in (0.1, 0.2):
        Path(tmp_path / "late_gains.py").write_text(f"FORCE = {force}")
        fingerprints.add(find_task(create_plant(teacher=select_action)).fingerprint)
    assert len(fingerprints) == 2


def test_a_bound_method_of_an_array_is_covered():
    fingerprints = {find_task(create_plant(teacher=np.array([gain, 0.0]).dot)).fingerprint for gain in (0.1, 0.2, 0.1)}
    assert len(fingerprints) == 2


def return_target(observation):
    return TARGET


def test_a_worker_gets_the_current_value_of_a_global(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "TARGET", 0.5)
        teacher = find_task(create_plant(teacher=return_target)).teachers.create_teacher(
            "teacher", TeacherOptions(), False
        )
        payload = cloudpickle.dumps(teacher)
    assert run_plant(create_plant(), [0], cloudpickle.loads(payload))[0].actions[0] == [0.5]


def predict_state(state, action):
    speed = state[1] + STEP_SECONDS * action
    return state[0] + STEP_SECONDS * speed, speed


def compute_cost(state, action):
    return (state[0] - TARGET + state[1]) ** 2


def test_the_mpc_follows_a_global_that_changes_within_the_process(monkeypatch):
    actions = {"back": -1, "coast": 0, "forward": 1}
    plant = create_plant(teacher=None, step=predict_state, cost=compute_cost, actions=actions)
    for target in (1.0, -1.0):
        monkeypatch.setitem(globals(), "TARGET", target)
        assert run_plant(plant, [0])[0].result["final_state"][0] == pytest.approx(target, abs=0.2)
