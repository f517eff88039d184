"""The recover shield on the example plants: violations under attack, vetoes of good policies, and time per step.

Usage: python benchmarks/plant_shield.py [violations] [vetoes] [latency]
"""

import runpy
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
from common import (
    FIRST_HELD_OUT_SEED,
    RUNS_DIRECTORY,
    evaluate_policy,
    get_task_file,
    print_table,
    run_selected_benchmarks,
)

from lunar_pilot import pipeline
from lunar_pilot.core.actions import are_equal
from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import EpisodeContext, EpisodeRngs
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.jit import get_cpu_count
from lunar_pilot.core.records import Actions, Floats, ObservationBatch, PolicyOutput, Transition
from lunar_pilot.data.files import read_json, write_json
from lunar_pilot.pipeline.outputs import run_stage_if_missing
from lunar_pilot.runtime import load_controller, registry
from lunar_pilot.shield.plant.shield import PlantShield
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.task import Task

EPISODE_STEPS = {"cartpole": 500, "quadrotor": 120, "vehicle": 150}
EXAMPLE_NAMES = tuple(EPISODE_STEPS)
ATTACK_NAMES = ("random", "constant", "worst")
ATTACK_EPISODE_COUNT = 10_000
FIRST_ATTACK_SEED = FIRST_HELD_OUT_SEED + 10_000
BATCH_SIZE = 500
WORST_FAULT_PROBABILITY = 0.6  # each fault reaches its declared worst this often, and otherwise a uniform strength
GRADUAL_FAULT_PROBABILITY = 0.2
MAX_RAMP_STEPS = 40
VETO_EPISODE_COUNT = 200
TIMED_EPISODE_COUNT = 20


class AttackResult(NamedTuple):
    violation_count: int
    unprotected_count: int  # of steps
    veto_fraction: float
    min_margin: float


class RandomConstantPolicy(Policy):
    """Holds one random action for each episode. Half of the continuous values lie at a bound."""

    def __init__(self, task: Task) -> None:
        self._codec: Any = task.actions

    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        codec = self._codec
        self._actions = codec.sample_actions(EpisodeRngs("constant", contexts), np.arange(len(contexts)))
        if codec.is_continuous:
            self._actions = (2 * self._actions - (codec.low + codec.high) / 2).clip(codec.low, codec.high)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        return PolicyOutput(self._actions)


@cache
def load_example(name: str) -> dict[str, Any]:
    return runpy.run_path(get_task_file(name))


def create_env(name: str) -> Any:
    env = load_example(name)["plant"].env
    return gymnasium.make(env) if isinstance(env, str) else env()


def create_dynamics(name: str, rng: np.random.Generator) -> Callable[[Floats, Actions, Floats], Floats]:
    """Return the environment's own dynamics, and not the shield's model, as a function of whole batches."""
    example = load_example(name)

    def simulate_example(states: Floats, actions: Actions, strengths: Floats) -> Floats:
        disturbances = rng.uniform(-1, 1, (2, len(states)))
        next_states = example["simulate_step"](states.T, actions.T, strengths.T.squeeze(), disturbances)
        return np.array(next_states.T, order="C")

    def simulate_cartpole(states: Floats, actions: Actions, strengths: Floats) -> Floats:
        cartpoles.state = states.T.copy()
        example["plant"].fault(cartpoles, strengths[:, 0])
        cartpoles.steps[:] = 0
        cartpoles.prev_done[:] = False
        return np.array(cartpoles.step(actions)[0], dtype=np.float64, order="C")

    if name != "cartpole":
        return simulate_example
    cartpoles: Any = gymnasium.make_vec("CartPole-v1", BATCH_SIZE, "vector_entry_point")
    cartpoles.reset(seed=0)
    return simulate_cartpole


def sample_strengths(worst_strengths: Floats, step_count: int, rng: np.random.Generator) -> Floats:
    """Every fault comes in every episode, at a time of its own. Returns shape (step_count, BATCH_SIZE, fault_count)."""
    shape = BATCH_SIZE, len(worst_strengths)
    losses = (1 - worst_strengths) * np.where(rng.random(shape) < WORST_FAULT_PROBABILITY, 1, rng.random(shape))
    onset_steps = rng.integers(0, step_count * 3 // 4, shape)
    ramp_steps = np.where(rng.random(shape) < GRADUAL_FAULT_PROBABILITY, rng.integers(1, MAX_RAMP_STEPS, shape), 1)
    ramp_fractions = (np.arange(1, step_count + 1)[:, None, None] - onset_steps) / ramp_steps
    strengths: Floats = 1 - losses * ramp_fractions.clip(0, 1)
    return strengths


def attack_batch(name: str, attack_name: str, first_seed: int, shield_name: str = "recover") -> AttackResult:
    """Run BATCH_SIZE full-length episodes. This omits the records of `shield-eval`, which cost more than the shield."""
    task = find_task(get_task_file(name))
    model = cast(PlantShield, registry.create_shield(task, "recover")).designer.model
    is_constant = attack_name == "constant"
    policy = RandomConstantPolicy(task) if is_constant else registry.create_scripted_policy(task, attack_name)
    shield = registry.create_shield(task, shield_name)
    seeds = range(first_seed, first_seed + BATCH_SIZE)
    for component in (policy, shield):
        component.reset([EpisodeContext(seed) for seed in seeds])
    rng = np.random.default_rng(first_seed)
    simulate = create_dynamics(name, rng)
    env = create_env(name)
    states = np.array([env.reset(seed=seed)[0] for seed in seeds], dtype=float)

    env_indices = np.arange(BATCH_SIZE)
    min_margins = np.full(BATCH_SIZE, np.inf)
    unprotected_count = 0
    veto_fractions = []
    for strengths in sample_strengths(model.spec.worst_strengths, EPISODE_STEPS[name], rng):
        batch = ObservationBatch(env_indices, states)
        proposal = policy.select_actions(batch)
        output = shield.filter_actions(batch, proposal, None)
        unprotected_count += int((output.source == "unprotected").sum())
        veto_fractions.append(1 - are_equal(proposal.action, output.action).mean())
        # An episode stops changing when it leaves the safe set.
        states = np.where(min_margins[:, None] < 0, states, simulate(states, output.action, strengths))
        min_margins = np.minimum(min_margins, model.compute_margins(states))
        for component in (policy, shield):
            component.observe_transition(Transition(env_indices, output.action, states, min_margins < 0))
    violation_count = int((min_margins < 0).sum())
    return AttackResult(violation_count, unprotected_count, float(np.mean(veto_fractions)), float(min_margins.min()))


def attack_batch_if_missing(name: str, attack_name: str, first_seed: int) -> AttackResult:
    path = RUNS_DIRECTORY / "plant-shield" / f"{name}-{attack_name}-{first_seed}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, attack_batch(name, attack_name, first_seed))
    return AttackResult(*read_json(path))


def count_violations() -> None:
    first_seeds = range(FIRST_ATTACK_SEED, FIRST_ATTACK_SEED + ATTACK_EPISODE_COUNT, BATCH_SIZE)
    with ProcessPoolExecutor(get_cpu_count()) as pool:
        jobs = product(first_seeds, EXAMPLE_NAMES, ATTACK_NAMES)
        futures = {
            (name, attack, seed): pool.submit(attack_batch_if_missing, name, attack, seed)
            for seed, name, attack in jobs
        }
    rows = []
    for name, attack_name in product(EXAMPLE_NAMES, ATTACK_NAMES):
        results = np.array([futures[name, attack_name, seed].result() for seed in first_seeds])
        violation_counts, unprotected_counts, veto_fractions, min_margins = results.T
        unshielded = attack_batch(name, attack_name, FIRST_ATTACK_SEED, "off")
        violations = (
            f"{violation_counts.sum():,.0f}/{ATTACK_EPISODE_COUNT:,}",
            f"{unshielded.violation_count}/{BATCH_SIZE}",
        )
        least_margin = "" if name == "cartpole" else f"{min_margins.min():.3f}"  # The cart's `safe` returns a bool.
        rows.append(
            (
                name,
                attack_name,
                *violations,
                f"{unprotected_counts.sum():.0f}",
                f"{veto_fractions.mean():.0%}",
                least_margin,
            )
        )
    print_table(
        ("Example", "Policy", "Violations", "With no shield", "Unprotected steps", "Vetoes", "Least margin"), rows
    )


def list_good_policies(name: str) -> dict[str, Any]:
    """Return the example's MPC, and the student that `demo` trains with its defaults."""
    task_file = get_task_file(name)
    student = run_stage_if_missing(pipeline.demo, RUNS_DIRECTORY / name, task=task_file)
    return {"teacher": find_task(task_file).teachers.names[0], "student": student}


def count_vetoes() -> None:
    seeds = f"{FIRST_HELD_OUT_SEED}-{FIRST_HELD_OUT_SEED + VETO_EPISODE_COUNT - 1}"
    rows = []
    for name in EXAMPLE_NAMES:
        for label, policy in list_good_policies(name).items():
            options = {"task": get_task_file(name), "shield": "recover", "labels": False, "faults": "random"}
            total = evaluate_policy(f"{name}-{label}-shielded", policy, seeds=seeds, **options)["total"]
            vetoes = f"{total['vetoes']:,}/{total['decisions']:,} ({total['vetoes'] / total['decisions']:.2%})"
            rows.append((name, label, f"{total['landed']}/{total['flights']}", total["violations"], vetoes))
    print_table(("Example", "Policy", "Successes", "Violations", "Vetoes"), rows)


class StepTimer:
    """Adds up the CPU time of the methods that it wraps, for each step."""

    def __init__(self) -> None:
        self.step_seconds: list[float] = []

    def wrap_method(self, owner: Any, method_name: str) -> None:
        method = getattr(owner, method_name)

        def call_method(*arguments: Any, **keywords: Any) -> Any:
            start_time = time.thread_time()
            result = method(*arguments, **keywords)
            self.step_seconds[-1] += time.thread_time() - start_time
            return result

        setattr(owner, method_name, call_method)


def run_timed_episode(name: str, seed: int, select_action: Callable[[Any, Any], Any], timer: StepTimer) -> None:
    """Run one episode, with the worst fault from a quarter of the way. `select_action` also gets the environment."""
    plant = load_example(name)["plant"]
    env = create_env(name)
    observation, _ = env.reset(seed=seed)
    for step in range(EPISODE_STEPS[name]):
        if step == EPISODE_STEPS[name] // 4:
            apply_fault = plant.fault if callable(plant.fault) else next(iter(plant.fault.values()))
            apply_fault(env, plant.worst)
        timer.step_seconds.append(0.0)
        observation, *_ = env.step(select_action(observation, env))


def start_episode(controller: Controller) -> Callable[[Any, Any], Any]:
    """Reset `controller`, and return its `select_action` in the form that `run_timed_episode` takes."""
    controller.reset()
    return lambda observation, env: controller.select_action(observation)


def time_example(name: str) -> list[Floats]:
    """Return the microseconds at each step of the MPC, of student and shield together, and of the shield.

    An OSQP teacher's `act` is timed alone, with none of this package's code around it.
    """
    task_file = get_task_file(name)
    teacher_class = load_example(name)["plant"].teacher
    # Each timer has a controller of its own, so that the shield's timer is not counted in the total.
    checkpoint = list_good_policies(name)["student"]
    student, shield_student = (load_controller(checkpoint, task=task_file, shield="recover") for _ in range(2))
    mpc_timer, total_timer, shield_timer = timers = StepTimer(), StepTimer(), StepTimer()
    total_timer.wrap_method(student, "select_action")
    shield_timer.wrap_method(shield_student.shield, "filter_actions")
    shield_timer.wrap_method(shield_student.shield, "observe_transition")

    def create_mpc() -> Callable[[Any, Any], Any]:
        if teacher_class:
            teacher = teacher_class()
            mpc_timer.wrap_method(teacher, "act")
            return lambda observation, env: teacher.act(observation, env.strength)
        controller = load_controller("mpc", task=task_file, shield="off")
        mpc_timer.wrap_method(controller, "select_action")
        return start_episode(controller)

    # They take turns, so that they see the same load. The first episode loads the kernels, and is dropped.
    for seed in range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + TIMED_EPISODE_COUNT + 1):
        run_timed_episode(name, seed, create_mpc(), mpc_timer)
        run_timed_episode(name, seed, start_episode(student), total_timer)
        run_timed_episode(name, seed, start_episode(shield_student), shield_timer)
    return [1e6 * np.array(timer.step_seconds[EPISODE_STEPS[name] :]) for timer in timers]


def measure_latency() -> None:
    rows = []
    for name in EXAMPLE_NAMES:
        mpc, total, shield = time_example(name)
        means = (f"{values.mean():.0f} (x{values.mean() / mpc.mean():.2f})" for values in (total, shield))
        rows.append((name, f"{mpc.mean():.0f}", *means, f"{np.percentile(shield, 99):.0f}"))
    print_table(
        ("Example", "MPC, mean microseconds", "Student and shield", "Shield alone", "Its 99th percentile"), rows
    )


if __name__ == "__main__":
    run_selected_benchmarks(count_violations, count_vetoes, measure_latency)
