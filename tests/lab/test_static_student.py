import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.runtime import load_controller
from lunar_pilot.runtime.registry import list_bundled_checkpoints
from lunar_pilot.worlds.arcade import physics

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="no Node.js")


@pytest.fixture(scope="module")
def students(dataset, tmp_path_factory):
    """The bundled student, an mlp with two questions that reads the last action, and one that reads history."""
    output_directory = tmp_path_factory.mktemp("static") / "mlp"
    return {
        "nano": "nano",
        "mlp": pipeline.finetune(dataset, base="mlp", template="flown", steps=30, out=output_directory),
        "history": pipeline.finetune(
            dataset, base="mlp", template="history-terrain", steps=30, out=output_directory.with_name("history")
        ),
    }


@pytest.fixture(scope="module")
def page_data(students):
    page = (
        pipeline.lab(f"{students['mlp']},{students['history']}", static=students["mlp"].with_name("page"))
        / "index.html"
    )
    return json.loads(re.search(r'type="application/json"[^>]*>(.*?)</script>', page.read_text(), re.DOTALL)[1])


@pytest.mark.parametrize("name", ["nano", "mlp", "history"])
def test_the_page_gives_the_controllers_prompts_probabilities_and_actions(students, page_data, name):
    assert name in [policy["name"] for policy in page_data["catalog"][0]["policies"]]
    start = {"x": 460, "y": 150, "vx": 4, "vy": -3, "tilt": 10}
    request = start | {"map": "classic", "pad": 1, "pilot": name, "shield": "off", "pace": 1e6}
    request |= {"fault_at": 1, "strength": 0.7}
    command = ["node", Path(__file__).with_name("run_static_episode.mjs")]
    output = subprocess.check_output(command, input=json.dumps({"pageData": page_data, "request": request}), text=True)
    _, *messages = json.loads(output)
    assert len(messages) > 10
    assert name != "nano" or messages[-1]["outcome"] == "landed"

    controller = load_controller(students[name], task="arcade", shield="off")
    controller.reset(map="classic", pad=1)
    for step_index, message in enumerate(messages):
        step = {column: values[0] for column, values in message["steps"].items()}
        state = [step["x"], step["y"] + physics.RADIUS, step["vx"], step["vy"], step["tilt"], step["feature:fuel"]]
        assert controller.select_action([*state, step_index * physics.STEP_SECONDS]) == step["proposed"]
        assert controller.last_step.prompt == step["prompt"]
        np.testing.assert_allclose(controller.last_step.probabilities, np.divide(step["probabilities"], 100), atol=1e-4)


def test_a_student_of_another_task_is_refused(tmp_path):
    with pytest.raises(InputError, match="students of arcade"):
        pipeline.lab(str(list_bundled_checkpoints("gym")["nano"]), static=tmp_path / "page")
