"""Time and memory of each command, and of its Python function, on a small and a large input, with compiled kernels.

Usage: python benchmarks/commands.py [small_inputs] [large_inputs]

Times are CPU times of all processes. demo.py measures `demo`, controller.py `select_action`, instructions.py
`set_instruction`, and browsers.py the served `lab`. `reproduce` only calls the commands that are measured here.
"""

import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from common import (
    EXAMPLES_DIRECTORY,
    CommandCost,
    get_held_out_seeds,
    get_task_file,
    measure_command,
    print_table,
    run_selected_benchmarks,
)

from lunar_pilot import pipeline
from lunar_pilot.data.dataset import open_dataset

LARGE_EPISODE_COUNT = 512
LOG_FILE = "log.csv"


@dataclass(frozen=True)
class Invocation:
    """One command with its arguments. `input_size` describes them in the printed table."""

    command: str
    input_size: str
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"`{self.command}`, {self.input_size}"

    def build_options(self, output_path: Path) -> dict[str, Any]:
        match self.command:
            case "publish" | "check":
                return self.options
            case "replay":
                return self.options | {"out": output_path.with_suffix(".html"), "overwrite": True}
            case "lab":
                return self.options | {"static": output_path, "overwrite": True}
        return self.options | {"out": output_path, "overwrite": True}

    def measure_process(self, output_path: Path) -> CommandCost:
        flags = [_format_flag(name, value) for name, value in self.build_options(output_path).items()]
        return measure_command(self.command, *self.arguments, *flags)

    def time_function(self, output_path: Path) -> float:
        start_time = time.process_time()
        getattr(pipeline, self.command.replace("-", "_"))(*self.arguments, **self.build_options(output_path))
        return time.process_time() - start_time


def _format_flag(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _format_cost(cost: CommandCost) -> str:
    return f"{cost.cpu_seconds:.1f} s, {cost.peak_gigabytes:.2f} GB"


def _get_output_path(directory: Path, index: int) -> Path:
    return directory / f"output-{index}"


def _count_states(dataset: Path) -> int:
    manifest = open_dataset(dataset).manifest
    return sum(map(manifest.count_rows, manifest.splits))


def _write_csv_log(dataset: Path, path: Path) -> None:
    frame = pq.read_table(dataset / "data", columns=["flight", "teacher", "fields"]).flatten().to_pandas()
    field_columns = [f"fields.{name}" for name in ("altitude", "offset", "vx", "vy", "tilt")]
    frame[["flight", "teacher", *field_columns]].rename(columns={"teacher": "action"}).to_csv(path, index=False)


def _prepare_small_inputs(directory: Path) -> list[Invocation]:
    one_seed: dict[str, Any] = {"seeds": "100000", "faults": "0.4"}
    dataset = pipeline.generate(flights=3, out=directory / "dataset")
    student = pipeline.finetune(dataset, steps=10, out=directory / "student")
    pipeline.shield_eval("mpc", **one_seed, pad=1, out=directory / "run")
    dagger_options = {"data": dataset, "rounds": 1, "steps": 10, "flights": 1, "validation_flights": 1}
    rl_options = {"env_steps": 1000, "rounds": 1, "passes": 1, "ppo_flights": 2, "flights": 2, "validation_flights": 1}
    return [
        Invocation("check", "`pendulum.py`, 1 flight", (get_task_file("pendulum"),), {"seeds": "0"}),
        Invocation("generate", "1 flight", (), {"flights": 1}),
        Invocation("finetune", "10 steps", (dataset,), {"steps": 10}),
        Invocation("dagger", "1 flight and 10 steps", (student,), dagger_options),
        Invocation("shield-eval", "`mpc`, 1 flight", ("mpc",), {**one_seed, "pad": 1}),
        Invocation("shield-eval", "`nano`, 1 flight", ("nano",), {**one_seed, "pad": 1}),
        Invocation("compare", "2 pilots, 3 flights", ("nano,mpc",), {**one_seed, "sweep": 0}),
        Invocation("rl-finetune", "1,000 PPO steps, 10 to distil", (student,), {**rl_options, "steps": 10}),
        Invocation("train-rl", "`ppo`, 8,192 steps", ("ppo",), {"steps": 8192, "validation_flights": 1}),
        Invocation("replay", "1 flight", (directory / "run",)),
        Invocation("lab", "`--static`"),
        Invocation("import-logs", "60 rows", (EXAMPLES_DIRECTORY / "pendulum.csv",)),
        Invocation("export", "3 flights as JSONL", (dataset,)),
        Invocation("export", "`nano` as ONNX", (student,), {"format": "onnx"}),
        Invocation("export", "`nano` as C", (student,), {"format": "c"}),
        Invocation("publish", "`--dry-run`", (student, "owner/name"), {"dry_run": True}),
    ]


def _prepare_large_inputs(directory: Path) -> list[Invocation]:
    """The first three invocations write the inputs of later ones."""
    dataset, student, run = (_get_output_path(directory, index) for index in range(3))
    unshielded_options = {
        "shield": "off",
        "labels": False,
        "context": 0,
        "seeds": get_held_out_seeds(900),
        "faults": "random",
    }
    rl_options = {"env_steps": 50_000, "rounds": 1, "passes": 1, "flights": 30, "validation_flights": 30, "steps": 50}
    return [
        Invocation("generate", f"{LARGE_EPISODE_COUNT} flights", (), {"flights": LARGE_EPISODE_COUNT}),
        Invocation("finetune", "200 steps on those", (dataset,), {"steps": 200}),
        Invocation("shield-eval", "`nano`, 900 flights, no shield or teacher", ("nano",), unshielded_options),
        Invocation("dagger", "one round of 100 steps", (student,), {"data": dataset, "rounds": 1, "steps": 100}),
        Invocation("shield-eval", "`mpc` on `gym`, 100 flights", ("mpc",), {"task": "gym", "seeds": "100000-100049"}),
        Invocation("compare", "2 pilots, 90 flights", ("nano,feedback",)),
        Invocation("rl-finetune", "50,000 PPO steps", (student,), rl_options),
        Invocation("train-rl", "`ppo`, 50,000 steps", ("ppo",), {"steps": 50_000}),
        Invocation("check", "`vehicle.py`", (get_task_file("vehicle"),)),
        Invocation("replay", "100 flights", (run,)),
        Invocation("import-logs", f"{LARGE_EPISODE_COUNT} flights of CSV", (directory / LOG_FILE,)),
        Invocation("export", f"{LARGE_EPISODE_COUNT} flights as JSONL", (dataset,)),
    ]


def measure_small_inputs() -> None:
    """Call each function twice, to compile its kernels and then to time it, and run its command once."""
    rows = [("`--help`", _format_cost(measure_command("--help")), "")]
    with tempfile.TemporaryDirectory() as directory:
        for index, invocation in enumerate(_prepare_small_inputs(Path(directory))):
            output_path = _get_output_path(Path(directory), index)
            function_seconds = min(invocation.time_function(output_path) for _ in range(2))
            process_cost = invocation.measure_process(output_path)
            rows.append((invocation.label, _format_cost(process_cost), f"{function_seconds:.2f} s"))
            print(*rows[-1], file=sys.stderr)
    print_table(("Small input", "Command", "Function"), rows)


def measure_large_inputs() -> None:
    """Print one run as a process. A function saves only the start-up time, which the small inputs show."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for index, invocation in enumerate(_prepare_large_inputs(Path(directory))):
            output_path = _get_output_path(Path(directory), index)
            cost = invocation.measure_process(output_path)
            label = invocation.label
            if invocation.command == "generate":
                label += f" ({_count_states(output_path):,} states)"
                _write_csv_log(output_path, Path(directory, LOG_FILE))
            rows.append((label, _format_cost(cost)))
            print(*rows[-1], file=sys.stderr)
    print_table(("Large input", "Command"), rows)


if __name__ == "__main__":
    run_selected_benchmarks(measure_small_inputs, measure_large_inputs)
