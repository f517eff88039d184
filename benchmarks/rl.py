"""The RL baselines. Usage: python benchmarks/rl.py [trained] [arcade] [plant] [race] [pixels] [shipped]"""

import tempfile
import time
from pathlib import Path
from typing import Any, override
from unittest import mock

import numpy as np
import torch
from common import (
    RUNS_DIRECTORY,
    evaluate_policy,
    format_landing_count,
    get_held_out_seeds,
    get_task_file,
    print_table,
    run_selected_benchmarks,
)
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from lunar_pilot import pipeline
from lunar_pilot.baselines.training import RETURN_WINDOW, EvaluationFunction, TrainingRun
from lunar_pilot.data.files import read_json
from lunar_pilot.pipeline.outputs import run_stage_if_missing

HELD_OUT_SEEDS = "100000-100499"
SOLVED_RETURN = 200
ZOO_TIMEOUT_FACTOR = 3  # times the CPU time of `train-rl ppo`
ZOO_CHECK_INTERVAL = 64  # vector steps
ZOO_ENV_COUNT = 16
# RL Baselines3 Zoo's settings for LunarLander.
ZOO_SETTINGS: dict[str, Any] = {
    "n_steps": 1024,
    "batch_size": 64,
    "gae_lambda": 0.98,
    "gamma": 0.999,
    "n_epochs": 4,
    "ent_coef": 0.01,
}


def train_policy(run_name: str, algorithm: str, **options: Any) -> Path:
    return run_stage_if_missing(pipeline.train_rl, RUNS_DIRECTORY / run_name, algorithm, **options)


def evaluate_trained() -> None:
    runs = [("gtrxl", "off-pad", 0)]
    runs += [(algorithm, "centred", seed) for algorithm in ("ppo", "dqn", "linear") for seed in range(3)]
    rows = []
    for algorithm, scenario, seed in runs:
        checkpoint = train_policy(f"{algorithm}-{seed}", algorithm, scenario=scenario, seed=seed, faults="1")
        report = evaluate_policy(
            f"{checkpoint.name}-fresh", checkpoint, scenario=scenario, shield="off", seeds=HELD_OUT_SEEDS, faults="1"
        )
        total = report["total"]
        step_count = f"{report['policy']['steps']:,}"
        rows.append((algorithm, scenario, seed, step_count, format_landing_count(total), f"{total['mean_return']:.1f}"))
    print_table(("Policy", "Start", "Seed", "Steps", "Strict passes", "Mean return"), rows)


def evaluate_arcade() -> None:
    rows = []
    for algorithm in ("dqn", "ppo"):
        checkpoint = train_policy(f"arcade-{algorithm}", algorithm, task="arcade")
        report = evaluate_policy(
            f"{checkpoint.name}-fresh", checkpoint, shield="off", seeds=get_held_out_seeds(300), faults="random"
        )
        rows.append((algorithm, f"{report['policy']['steps']:,}", format_landing_count(report["total"])))
    print_table(("Policy", "Steps", "Landed alone"), rows)


def evaluate_plant() -> None:
    rows = []
    for example_name, faults, algorithms in (("pendulum", "1", ("ppo", "dqn")), ("quadrotor", "random", ("ppo",))):
        task = get_task_file(example_name)
        policies: dict[str, str | Path] = {"teacher": "teacher"}
        policies |= {name: train_policy(f"{example_name}-{name}", name, task=task) for name in algorithms}
        for name, policy in policies.items():
            total = evaluate_policy(
                f"{example_name}-{name}-fresh", policy, task=task, shield="off", seeds="100000-100199", faults=faults
            )["total"]
            rows.append((f"`{example_name}`", f"`{name}`", format_landing_count(total), f"{total['mean_return']:.1f}"))
    print_table(("Plant", "Pilot", "Succeeded", "Mean return"), rows)


class StopWhenSolved(BaseCallback):
    """Stops when the mean of the last RETURN_WINDOW returns reaches SOLVED_RETURN, or at a process-time deadline."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline = deadline
        self.mean_return = -np.inf

    @override
    def _on_step(self) -> bool:
        episode_infos = self.model.ep_info_buffer or ()
        if self.n_calls % ZOO_CHECK_INTERVAL == 0 and len(episode_infos) == RETURN_WINDOW:
            self.mean_return = float(np.mean([info["r"] for info in episode_infos]))
        return self.mean_return < SOLVED_RETURN and time.process_time() < self._deadline


class TaskSolved(Exception):
    """Its argument is the number of steps taken."""


def count_steps_until_solved() -> int:
    record_point = TrainingRun.record_point

    def record_point_and_stop(run: TrainingRun, evaluate: EvaluationFunction | None) -> None:
        record_point(run, evaluate)
        if run.curve[-1].get("return", 0) >= SOLVED_RETURN:
            raise TaskSolved(run.trainer.step_count)

    with mock.patch.object(TrainingRun, "record_point", record_point_and_stop), tempfile.TemporaryDirectory() as root:
        try:
            pipeline.train_rl("ppo", scenario="centred", faults="1", out=Path(root, "ppo"))
        except TaskSolved as solved:
            return int(solved.args[0])
    raise SystemExit(f"ppo never reached a return of {SOLVED_RETURN}")


def run_race() -> None:
    """Compare CPU seconds on one thread. Those of `train-rl` include its validation episodes."""
    torch.set_num_threads(1)
    start_time = time.process_time()
    step_count = count_steps_until_solved()
    seconds = time.process_time() - start_time

    start_time = time.process_time()
    vec_env = make_vec_env("LunarLander-v3", ZOO_ENV_COUNT, seed=1_000_000)
    zoo_model = PPO("MlpPolicy", vec_env, seed=0, device="cpu", **ZOO_SETTINGS)
    callback = StopWhenSolved(deadline=start_time + ZOO_TIMEOUT_FACTOR * seconds)
    zoo_model.learn(5_000_000, callback)
    zoo_cells = (
        f"{time.process_time() - start_time:.0f} s",
        f"{zoo_model.num_timesteps:,}",
        f"{callback.mean_return:.0f}",
    )
    rows = [
        ("`train-rl ppo`", f"{seconds:.0f} s", f"{step_count:,}", SOLVED_RETURN),
        ("Stable-Baselines3, zoo settings", *zoo_cells),
    ]
    print_table(("Trainer", "Time", "Steps", "Mean return reached"), rows)


def train_pixels() -> None:
    """Train for the default number of steps on a GPU, and for a twentieth of them on a CPU."""
    options: dict[str, Any] = {} if torch.cuda.is_available() else {"steps": 49_152, "validation_flights": 2}
    checkpoint = train_policy("pixels", "gtrxl", pixels=True, scenario="centred", faults="1", **options)
    curve = [point for point in read_json(checkpoint / "training.json")["curve"] if "return" in point]
    points = [curve[round(fraction * (len(curve) - 1))] for fraction in (0.1, 0.25, 0.5, 0.75, 1)]
    print_table(
        ("Steps", *(f"{point['step']:,}" for point in points)),
        [("Mean return", *(f"{point['return']:.0f}" for point in points))],
    )


def print_comparison(run_name: str, policies: str, **options: Any) -> None:
    directory = run_stage_if_missing(pipeline.compare, RUNS_DIRECTORY / run_name, policies, **options)
    report_rows = read_json(directory / "report.json")["rows"]
    unshielded_rows = [row for row in report_rows if row["shield"] == "off"]
    shielded_rows = [row for row in report_rows if row["shield"] != "off"]
    rows = []
    for unshielded, shielded in zip(unshielded_rows, shielded_rows, strict=True):
        returns = unshielded["return"]
        rows.append(
            (
                f"`{unshielded['pilot']}`",
                format_landing_count(unshielded),
                format_landing_count(shielded),
                f"{shielded['veto_rate']:.1%}",
                *(f"{returns[key]:.0f}" if returns else "" for key in ("mean", "worst_5_percent")),
                f"{unshielded['mean_fuel_used'] or float('nan'):.1f}",
                f"{unshielded['latency']['pilot']['median_ms']:.2f} ms",
            )
        )
    print_table(("Pilot", "Alone", "Under `recover`", "Vetoed", "Mean return", "Worst 5%", "Fuel", "Decision"), rows)


def compare_shipped() -> None:
    gym_policies = "mpc,qp,nano,gtrxl,ppo,dqn,linear"
    print_comparison("compare-gym", gym_policies, task="gym", faults="0.7", seeds=HELD_OUT_SEEDS, sweep=10)
    arcade_policies = "mpc,mpc-published,mpc-fixed,feedback,nano"
    print_comparison("compare-arcade", arcade_policies, faults="random", seeds=get_held_out_seeds(300))


if __name__ == "__main__":
    run_selected_benchmarks(evaluate_trained, evaluate_arcade, evaluate_plant, run_race, train_pixels, compare_shipped)
