"""Instructions in words, on the test wordings of `arcade` and of examples/drone.py.

Usage: python benchmarks/instructions.py [arcade] [manners] [drone] [pretraining] [latency]

A sentence is obeyed if its values are read exactly, and an episode that gets only that sentence then succeeds on the
true values. Every other episode gets it in mid-flight, after another instruction.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from common import FIRST_HELD_OUT_SEED, RUNS_DIRECTORY, get_task_file, print_table, run_selected_benchmarks
from wording_sets import Wording, are_same_values, parse_key_words, read_wordings

from lunar_pilot import pipeline
from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import EpisodeConfig, InstructionValues
from lunar_pilot.core.instructions import InstructionRefusedError
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.data.hub import resolve_directory
from lunar_pilot.pipeline.outputs import run_stage_if_missing
from lunar_pilot.runtime import load_controller
from lunar_pilot.tasks.instructions import GivenInstruction
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.task import Task

ENCODER_ID = "sentence-transformers/all-MiniLM-L6-v2"
TASK_REFERENCES = {"arcade": "arcade", "drone": get_task_file("drone")}
SCENARIOS = {"arcade": "instructions", "drone": None}
CHANGE_SECONDS = {"arcade": 10.0, "drone": 4.0}
OBEYED_KINDS = ("plain", "negation", "correction")
REFUSED_KINDS = ("irrelevant", "near-miss", "ambiguous")
HEADINGS = ("", "Plain", "Negations", "Corrections", "All", "Misread", "Irrelevant", "Near misses", "Ambiguous")
SPEED_TOLERANCE = 1.1  # the factor by which the drone may exceed its `max_speed`
SETTLING_STEPS = 10  # after a new `max_speed`
REPEAT_COUNT = 5


def get_student(task_name: str) -> str | Path:
    if task_name == "arcade":
        return "nano-instructed"
    return run_stage_if_missing(pipeline.demo, RUNS_DIRECTORY / "drone-demo", task=TASK_REFERENCES[task_name])


def read_values(controller: Controller, text: str) -> InstructionValues:
    try:
        return controller.set_instruction(text)
    except InstructionRefusedError:
        return {}


def format_row(
    label: str, wordings: Sequence[Wording], readings: Sequence[InstructionValues], failures: Any = ()
) -> list[str]:
    """Count the sentences of each kind that were obeyed or refused. `failures` are those whose episode failed."""

    def count_correct(*kinds: str) -> str:
        results = [
            are_same_values(values, wording.values) and wording not in failures
            for wording, values in zip(wordings, readings, strict=True)
            if wording.kind in kinds
        ]
        return f"{sum(results)}/{len(results)}" + (f" ({np.mean(results):.1%})" if len(kinds) > 1 else "")

    pairs = zip(wordings, readings, strict=True)
    misread_count = sum(
        bool(wording.values and values) and not are_same_values(values, wording.values) for wording, values in pairs
    )
    return [
        label,
        *map(count_correct, OBEYED_KINDS),
        count_correct(*OBEYED_KINDS),
        str(misread_count),
        *map(count_correct, REFUSED_KINDS),
    ]


def build_config(task: Task, wording: Wording, index: int) -> EpisodeConfig:
    """Return an episode with random faults, whose drawn instruction the sentence replaces or follows."""
    distribution = task.scenarios.find_distribution(SCENARIOS[task.name], None)
    faults = (task.scenarios.random_faults,) if task.scenarios.random_faults else ()
    seed = FIRST_HELD_OUT_SEED + index
    target = distribution.pads[index % len(distribution.pads)]
    first_values = distribution.sample_config(seed, target, "").instructions[0].values
    instructions = (
        GivenInstruction(text="", values=first_values),
        GivenInstruction(text=wording.text, values=wording.values, at=CHANGE_SECONDS[task.name] * (index % 2)),
    )
    return distribution.model_copy(update={"instructions": instructions, "faults": faults}).sample_config(
        seed, target, ""
    )


def find_failed_episodes(task: Task, student: str | Path, wordings: Sequence[Wording]) -> list[Wording]:
    """Fly one episode for each of `wordings`, with no shield. The drone must also keep to its speed limit."""
    configs = [build_config(task, wording, index) for index, wording in enumerate(wordings)]
    simulator = task.environment.create_simulator()
    steps = list(run_episodes(simulator, configs, load_controller(student, task, shield="off")))
    has_succeeded = np.array([result["on_target"] for result in simulator.get_episode_results()])
    if task.name == "drone":
        states = np.array([step.transition.observation for step in steps])
        recent_limits = np.maximum(states[SETTLING_STEPS:, :, 6], states[:-SETTLING_STEPS, :, 6])
        has_succeeded &= (np.abs(states[SETTLING_STEPS:, :, 2:4]).max(axis=2) <= SPEED_TOLERANCE * recent_limits).all(
            axis=0
        )
    return [wording for wording, succeeded in zip(wordings, has_succeeded, strict=True) if not succeeded]


def measure_task(task_name: str) -> None:
    task = find_task(TASK_REFERENCES[task_name])
    student = get_student(task_name)
    wordings = read_wordings(f"{task_name}-test")
    controller = load_controller(student, task, shield="off")
    readings = [read_values(controller, wording.text) for wording in wordings]
    failures = find_failed_episodes(task, student, [wording for wording in wordings if wording.values])
    rows = [format_row("Read", wordings, readings), format_row("Read and flown", wordings, readings, failures)]
    if task_name == "arcade":
        rows.append(format_row("Key words", wordings, [parse_key_words(wording.text) for wording in wordings]))
    print_table((task_name, *HEADINGS[1:]), rows)
    for wording, values in zip(wordings, readings, strict=True):
        if not are_same_values(values, wording.values) or wording in failures:
            print(f"{wording.text!r}: {values or 'refused'}{', and its episode failed' * (wording in failures)}")


def measure_arcade() -> None:
    measure_task("arcade")


def measure_manners() -> None:
    """Fly the same episodes in each manner, with no fault."""
    task = find_task("arcade")
    rows = []
    for pilot, manner in product(("mpc", "nano-instructed"), ("quick", "thrifty")):
        instructions = (GivenInstruction(text="", values={"manner": manner}),)
        distribution = task.scenarios.find_distribution("instructions", None)
        distribution = distribution.model_copy(update={"instructions": instructions})
        configs = [distribution.sample_config(FIRST_HELD_OUT_SEED + index, index % 3, "") for index in range(30)]
        simulator = task.environment.create_simulator()
        deque(run_episodes(simulator, configs, load_controller(pilot, task, shield="off")), maxlen=0)
        landed, seconds, fuel = np.mean(
            [
                [result[key] for key in ("on_target", "seconds", "fuel_used")]
                for result in simulator.get_episode_results()
            ],
            axis=0,
        )
        rows.append((f"`{pilot}`", manner, f"{landed:.0%}", f"{seconds:.1f} s", f"{fuel:.1f}"))
    print_table(("Pilot", "Manner", "Landed", "Mean time", "Mean fuel"), rows)


def measure_drone() -> None:
    measure_task("drone")


def write_random_encoder(out: Path) -> None:
    """Write ENCODER_ID's tokenizer and architecture, with random weights."""
    directory = resolve_directory(ENCODER_ID)
    torch.manual_seed(0)
    transformers.AutoTokenizer.from_pretrained(directory).save_pretrained(out)
    transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(directory)).save_pretrained(out)


def measure_pretraining() -> None:
    """Train `nano-instructed`'s reader again, on the same sentences and on an encoder with random weights."""
    encoder = run_stage_if_missing(write_random_encoder, RUNS_DIRECTORY / "random-encoder")
    student = run_stage_if_missing(
        pipeline.train_reader, RUNS_DIRECTORY / "random-reader", get_student("arcade"), encoder=encoder
    )
    controller = load_controller(student, shield="off")
    wordings = read_wordings("arcade-test")
    readings = [read_values(controller, wording.text) for wording in wordings]
    print_table(HEADINGS, [format_row("Read, with a random encoder", wordings, readings)])


def measure_cpu_seconds(function: Callable[[Any], object], argument: Any) -> float:
    start_time = time.thread_time()
    function(argument)
    return time.thread_time() - start_time


def measure_latency() -> None:
    """Time `select_action` of both students in turn, on the same observations, and then `set_instruction`."""
    torch.set_num_threads(1)
    task = find_task("arcade")
    controllers = [load_controller(name, task, shield="off") for name in ("nano", "nano-instructed")]
    config = task.scenarios.find_distribution(None, None).sample_config(FIRST_HELD_OUT_SEED, 0, "")
    steps = list(run_episodes(task.environment.create_simulator(), [config], controllers[0]))
    controllers[1].set_instruction("land on the left pad and save fuel")
    seconds = []
    for _ in range(REPEAT_COUNT):
        controllers[0].reset(pad=0)
        controllers[1].reset()
        for step in steps:
            seconds.append([measure_cpu_seconds(item.select_action, step.batch.observation[0]) for item in controllers])
    plain, instructed = 1e6 * np.median(seconds, axis=0)
    texts = [wording.text for wording in read_wordings("arcade-validation")]
    reading_seconds = [measure_cpu_seconds(lambda text: read_values(controllers[1], text), text) for text in texts]
    row = (
        f"{plain:.0f} µs",
        f"{instructed:.0f} µs (x{instructed / plain:.2f})",
        f"{1e3 * np.median(reading_seconds):.0f} ms",
    )
    print_table(("`nano`", "`nano-instructed`", "`set_instruction`"), [row])


if __name__ == "__main__":
    run_selected_benchmarks(measure_arcade, measure_manners, measure_drone, measure_pretraining, measure_latency)
