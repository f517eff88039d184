"""LunarLander-v3. Usage: python benchmarks/lunar_lander.py [teachers] [qp] [shield] [speed]"""

import time
from typing import Any

import gymnasium
import numpy as np
from common import FIRST_HELD_OUT_SEED, evaluate_policy, format_landing_count, print_table, run_selected_benchmarks

from lunar_pilot.core.episode import Fault
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.runtime.registry import create_scripted_policy
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.worlds.gym.conditions import STEP_SECONDS, GymEpisodeConfig

FAULT_OPTIONS: dict[str, dict[str, Any]] = {
    "No fault": {"faults": "1"},
    "x0.7 at 2 s": {"faults": "0.7"},
    "x0.7 at 1-5 s": {"faults": "0.7", "fault_at": "1-5"},
    "x0.7 at 0-1 s": {"faults": "0.7", "fault_at": "0-1"},
}
TIMED_EPISODE_COUNTS = {"mpc": 100, "mpc-published": 10, "qp": 30, "qp-published": 2}
RECOVERY_SEED = 235  # needs the longest recovery plan of the development seeds
AIRBORNE_STEP_COUNT = 40  # Gymnasium's step is cheapest before any contact


def build_row(policy: str, seeds: str, fault_columns: slice) -> list[str]:
    cells = [""] * len(FAULT_OPTIONS)
    for column, options in list(enumerate(FAULT_OPTIONS.values()))[fault_columns]:
        run_name = f"gym-{policy}-off-{seeds}-{column}"
        total = evaluate_policy(run_name, policy, task="gym", shield="off", seeds=seeds, **options)["total"]
        cells[column] = f"{format_landing_count(total)}; {total['mean_return']:.0f}"
    return [policy, seeds, *cells]


def print_rows(rows: list[list[str]]) -> None:
    print_table(("Passes; mean return", "Seeds", *FAULT_OPTIONS), rows)


def evaluate_teachers() -> None:
    published_rows = [build_row(policy, "200-249", slice(2)) for policy in ("mpc-published", "mpc-fixed", "mpc")]
    print_rows([*published_rows, build_row("mpc", "100000-100999", slice(None))])


def evaluate_qp() -> None:
    published_rows = [build_row(policy, "300-319", slice(2)) for policy in ("qp-published", "qp-fixed", "qp")]
    print_rows([*published_rows, build_row("qp", "100000-100499", slice(1, 2))])


def evaluate_shield() -> None:
    """Run efficient and bad pilots under `recover`."""
    runs = [(policy, "x0.7 at 2 s", 500) for policy in ("mpc", "nano", "ppo", "gtrxl", "dqn", "linear")]
    runs += [("nano", "No fault", 200), ("nano", "x0.7 at 0-1 s", 200)]
    runs += [("random", "x0.7 at 1-5 s", 500), ("worst", "x0.7 at 1-5 s", 200)]
    rows = []
    for index, (policy, condition, episode_count) in enumerate(runs):
        options = FAULT_OPTIONS[condition] | {
            "seeds": f"{FIRST_HELD_OUT_SEED}-{FIRST_HELD_OUT_SEED + episode_count - 1}"
        }
        total = evaluate_policy(f"gym-recover-{index}", policy, task="gym", shield="recover", **options)["total"]
        cells = format_landing_count(total), f"{total['veto_rate']:.1%}", f"{total['mean_fuel_used']:.1f}"
        rows.append((f"`{policy}`", condition, *cells))
    print_table(("Pilot", "Condition", "Strict passes", "Vetoed", "Fuel"), rows)


def time_episode(policy_name: str, seed: int) -> tuple[list[float], list[float]]:
    """Return the thread CPU seconds of each plan, and of Gymnasium's own steps with the first actions."""
    task = find_task("gym")
    config = GymEpisodeConfig(seed=seed, faults=(Fault(strength=0.7, at=2),))
    simulator = task.environment.create_simulator()
    policy = create_scripted_policy(task, policy_name)
    policy.reset([config.create_context()])
    env_indices = np.zeros(1, dtype=np.int64)
    observations = simulator.reset([config])
    plan_seconds = []
    actions = []
    while True:
        start_time = time.thread_time()
        output = policy.select_actions(ObservationBatch(env_indices, observations))
        plan_seconds.append(time.thread_time() - start_time)
        actions.append(int(output.action[0]))
        transition = simulator.step(env_indices, output.action)
        policy.observe_transition(transition)
        observations = transition.observation
        if transition.done[0]:
            break

    env = gymnasium.make("LunarLander-v3")
    env.reset(seed=seed)
    step_seconds = []
    for action in actions[:AIRBORNE_STEP_COUNT]:
        start_time = time.thread_time()
        env.step(action)
        step_seconds.append(time.thread_time() - start_time)
    return plan_seconds, step_seconds


def measure_speed() -> None:
    rows = []
    for policy_name, episode_count in TIMED_EPISODE_COUNTS.items():
        time_episode(policy_name, seed=0)  # loads the kernels
        seeds = [RECOVERY_SEED, *range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + episode_count)]
        timings = [time_episode(policy_name, seed) for seed in seeds]
        plan_seconds, step_seconds = map(np.concatenate, zip(*timings, strict=True))
        median_plan = np.median(plan_seconds)
        median_step = np.median(step_seconds)
        rows.append(
            (
                f"`{policy_name}`",
                f"{median_plan * 1e3:.3f} ms",
                f"{median_plan / median_step:.1f} x {median_step * 1e6:.0f} us",
                f"{plan_seconds.max() * 1e3:.1f} ms",
                f"{np.sum(plan_seconds > STEP_SECONDS)} of {len(plan_seconds):,}",
            )
        )
    print_table(("Pilot", "Median plan", "In Gymnasium steps", "Worst", "Over 20 ms"), rows)


if __name__ == "__main__":
    run_selected_benchmarks(evaluate_teachers, evaluate_qp, evaluate_shield, measure_speed)
