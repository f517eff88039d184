"""Utilities that the benchmarks share."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lunar_pilot import pipeline
from lunar_pilot.data.runs import open_run
from lunar_pilot.pipeline.outputs import run_stage_if_missing

# Finished runs are kept here, so an interrupted benchmark resumes. Delete the directory to measure again.
RUNS_DIRECTORY = Path(os.environ.get("BENCHMARK_RUNS", "runs/benchmarks"))
EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
FIRST_HELD_OUT_SEED = 100_000
ARCADE_PAD_COUNT = 3
MAX_POLL_INTERVAL_SECONDS = 1.0


class CommandCost(NamedTuple):
    seconds: float
    peak_gigabytes: float
    cpu_seconds: float  # of all its processes. Unlike `seconds`, it changes little on a busy machine.


def get_task_file(example_name: str) -> str:
    return str(EXAMPLES_DIRECTORY / f"{example_name}.py")


def get_held_out_seeds(episode_count: int, /) -> str:
    """Return a `--seeds` range that nothing was trained or tuned on. On `arcade` it gives `episode_count` episodes."""
    return f"{FIRST_HELD_OUT_SEED}-{FIRST_HELD_OUT_SEED + episode_count // ARCADE_PAD_COUNT - 1}"


def evaluate_policy(run_name: str, policy: str | Path, /, **options: Any) -> dict[str, Any]:
    """Run `shield-eval` into `RUNS_DIRECTORY / run_name` unless that exists, and return its report."""
    options = {"context": 0, "labels": options.get("shield") != "off"} | options
    return open_run(run_stage_if_missing(pipeline.shield_eval, RUNS_DIRECTORY / run_name, policy, **options)).report


def format_landing_count(counts: Mapping[str, Any]) -> str:
    """Format a report's row or total as `landed/flights`."""
    return f"{counts['landed']:,}/{counts['flights']:,}"


def _measure_memory(process: psutil.Process) -> int:
    """Return the bytes that a process and its descendants use. Shared pages count once, where the OS reports them."""
    total_bytes = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            memory_info = member.memory_full_info()
            total_bytes += getattr(memory_info, "pss", memory_info.rss)
    return total_bytes


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure_command(*arguments: object, environment: dict[str, str] | None = None) -> CommandCost:
    """Run `lunar-pilot ARGUMENTS` in a new process, with `environment` added to this one's."""
    command = [sys.executable, "-m", "lunar_pilot.pipeline", *map(str, arguments)]
    start_time = time.perf_counter()
    start_cpu_seconds = _get_child_cpu_seconds()
    process = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | (environment or {}))
    monitored_process = psutil.Process(process.pid)
    # Joining a thread returns as soon as the process exits, which `wait` with a timeout doesn't.
    waiter = threading.Thread(target=process.wait)
    waiter.start()
    seconds = 0.0
    peak_bytes = 0
    while waiter.is_alive():
        waiter.join(min(MAX_POLL_INTERVAL_SECONDS, 0.1 + seconds / 10))
        seconds = time.perf_counter() - start_time
        peak_bytes = max(peak_bytes, _measure_memory(monitored_process))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return CommandCost(seconds, peak_bytes / 1e9, _get_child_cpu_seconds() - start_cpu_seconds)


def run_selected_benchmarks(*benchmarks: Callable[[], None]) -> None:
    """Run the benchmarks that the command line names, or all of them. A name may omit the function's leading verb."""
    requested_names = set(sys.argv[1:])
    names = {benchmark: {benchmark.__name__, benchmark.__name__.split("_", 1)[-1]} for benchmark in benchmarks}
    if unknown_names := requested_names.difference(*names.values()):
        choices = ", ".join(benchmark.__name__ for benchmark in benchmarks)
        raise SystemExit(f"unknown benchmark {min(unknown_names)}: choose from {choices}")
    for benchmark in benchmarks:
        if not requested_names or requested_names & names[benchmark]:
            benchmark()


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], /) -> None:
    """Print a Markdown table."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
