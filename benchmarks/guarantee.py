"""The recover shield's guarantee on `arcade`, on held-out random maps with pads from 17 m wide.

Usage: python benchmarks/guarantee.py [teacher] [shield]
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from common import FIRST_HELD_OUT_SEED, RUNS_DIRECTORY, print_table, run_selected_benchmarks

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import EpisodeConfig, EpisodeContext, EpisodeRngs, make_rng
from lunar_pilot.core.interfaces import Policy, VectorSimulator
from lunar_pilot.core.records import Bools, Ints, ObservationBatch, PolicyOutput, ShieldOutput, StepRecord, Transition
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.runtime.registry import create_scripted_policy
from lunar_pilot.shield.arcade import MIN_PAD_WIDTH, PAD_WIDTH_PER_NOISE, ArcadeBackup
from lunar_pilot.shield.recover import RecoverShield
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.tasks.arcade import TASK
from lunar_pilot.teachers.arcade.mpc import MPC_CONFIGS, ArcadeMpc
from lunar_pilot.worlds.arcade.distribution import ArcadeDistribution
from lunar_pilot.worlds.arcade.maps import RANDOM_PAD_COUNT, generate_random_map
from lunar_pilot.worlds.arcade.physics import ACTION_COUNT
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, ArcadeSimulator
from lunar_pilot.worlds.faults import FaultRange

# The regression tests hold episodes from the first 20,000 held-out seeds, so the shield is measured on the next ones.
FIRST_SHIELD_SEED = FIRST_HELD_OUT_SEED + 20_000
TEACHER_BATCH_COUNT = 8
BATCH_SIZE = 250
CONSTANT_POLICY_NAMES = tuple(f"constant:{action}" for action in range(ACTION_COUNT))
CHEAP_POLICY_NAMES = (*["random", "held"] * 3, *CONSTANT_POLICY_NAMES)
# One policy per batch. `worst` checks up to nine actions per step, so it gets only one batch.
POLICY_NAMES = (*CHEAP_POLICY_NAMES, "worst", *CHEAP_POLICY_NAMES * 4, *["random", "held"] * 2)
HELPFUL_TEACHER_BATCH_COUNT = 16  # the teacher is hostile in later batches
EXTRA_PAD_WIDTHS = (0.0, 3.0, 20.0, 100.0)  # m; a map's pads exceed the minimum width by up to one of these
HELD_ACTION_SWITCH_PROBABILITY = 0.1  # per step

ENGINE_FAULTS = (
    FaultRange(strength=(0.4, 1.0), at=(0.0, 60.0), chance=0.8),
    FaultRange(strength=(0.4, 0.4), at=(0.0, 170.0), chance=0.4),
)
TURN_FAULTS = (
    FaultRange(part="turn", strength=(0.3, 1.0), at=(0.0, 60.0)),
    FaultRange(part="turn", strength=(0.3, 0.3), at=(0.0, 170.0), chance=0.5),
)
# Keys of ArcadeDistribution. Each seed gets one entry, in rotation.
CONDITIONS: Sequence[tuple[str, dict[str, Any]]] = (
    *[("engine", {"faults": ENGINE_FAULTS})] * 3,
    ("engine, turn", {"faults": ENGINE_FAULTS + TURN_FAULTS}),
    ("engine, turn, delay", {"faults": ENGINE_FAULTS + TURN_FAULTS, "delay": 1}),
    ("engine, noise 1", {"faults": ENGINE_FAULTS, "noise": 1}),
    ("engine, turn, delay, noise 2", {"faults": ENGINE_FAULTS + TURN_FAULTS, "delay": 1, "noise": 2}),
)


def sample_config(seed: int) -> ArcadeEpisodeConfig:
    """Return an episode within the shield's assumptions, on a random map."""
    rng = make_rng("guarantee", seed)
    label, options = CONDITIONS[seed % len(CONDITIONS)]
    min_width = MIN_PAD_WIDTH + PAD_WIDTH_PER_NOISE * options.get("noise", 0)
    extra_widths = rng.uniform(0, rng.choice(EXTRA_PAD_WIDTHS), RANDOM_PAD_COUNT)
    terrain = generate_random_map(seed, np.minimum(min_width + extra_widths, 120).tolist())
    distribution = ArcadeDistribution(map=terrain, start=("published", "anywhere")[seed % 2], **options)
    return distribution.sample_config(seed, int(rng.integers(RANDOM_PAD_COUNT)), label)


class HeldRandomPolicy(Policy):
    """Holds each random action for a geometrically distributed number of steps."""

    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        self._rngs = EpisodeRngs("random", contexts)
        self._actions = np.array([context.policy_seed % ACTION_COUNT for context in contexts])

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        samples = self._rngs.sample_uniform(batch.env_indices) / HELD_ACTION_SWITCH_PROBABILITY
        self._actions[batch.env_indices[samples < 1]] = ACTION_COUNT * samples[samples < 1]
        return PolicyOutput(self._actions[batch.env_indices])


class LazyTeacherShield(RecoverShield):
    """The recover shield with the teacher `mpc`, which plans only after a veto.

    Args:
        is_hostile: Once an episode is protected, the teacher repeats the vetoed proposal, so the backup law handles
            every veto. The guarantee must not depend on the teacher.
    """

    def __init__(self, *, is_hostile: bool) -> None:
        super().__init__(ArcadeBackup())
        self._is_hostile = is_hostile
        self._teacher = ArcadeMpc(MPC_CONFIGS["mpc"])

    def reset(self, contexts: Sequence[Any]) -> None:
        super().reset(contexts)
        self._teacher.reset(contexts)

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None
    ) -> ShieldOutput:
        self._estimates = self._teacher.estimator.estimate_state(batch)
        return super().filter_actions(batch, policy_output, policy_output)

    def get_teacher_actions(self, batch: ObservationBatch, output: PolicyOutput | None, is_vetoed: Bools) -> Ints:
        actions = super().get_teacher_actions(batch, output, is_vetoed).copy()
        needs_plan = is_vetoed & ~(self._is_hostile & self._is_protected[batch.env_indices])
        env_indices = batch.env_indices[needs_plan]
        costs = self._teacher.compute_action_costs(self._estimates[needs_plan], env_indices, each_action=True)
        actions[needs_plan] = costs.argmin(axis=1)
        return actions

    def observe_transition(self, transition: Transition) -> None:
        super().observe_transition(transition)
        self._teacher.observe_transition(transition)


def run_shielded_episodes(
    simulator: VectorSimulator,
    configs: Sequence[EpisodeConfig],
    controller: Controller,
    callback: Callable[[StepRecord], None] = lambda _: None,
) -> Bools:
    """Run the episodes, and return whether any action passed the shield's check in each, shape (len(configs),)."""
    is_protected = np.zeros(len(configs), dtype=bool)
    for record in run_episodes(simulator, configs, controller):
        is_protected[record.batch.env_indices] |= record.shield_output.source != "unprotected"
        callback(record)
    return is_protected


def run_batch(policy_name: str, seeds: range, *, is_teacher_hostile: bool = False) -> list[tuple[int, str, bool, str]]:
    """Return the seed, condition, protection and outcome of each episode. The policy `mpc` runs unshielded."""
    configs = [sample_config(seed) for seed in seeds]
    if policy_name == "mpc":
        controller = Controller(ArcadeMpc(MPC_CONFIGS["mpc"]), NoShield(), None)
    else:
        policy = HeldRandomPolicy() if policy_name == "held" else create_scripted_policy(TASK, policy_name)
        controller = Controller(policy, LazyTeacherShield(is_hostile=is_teacher_hostile), None)
    simulator = ArcadeSimulator()
    is_protected = run_shielded_episodes(simulator, configs, controller)
    return [
        (config.seed, config.condition, protected, result["outcome"])
        for config, protected, result in zip(
            configs, is_protected.tolist(), simulator.get_episode_results(), strict=True
        )
    ]


def run_batches(policy_names: Sequence[str], start_seed: int) -> list[tuple[int, str, bool, str]]:
    """Run one batch per policy. Each batch is stored, so an interrupted benchmark resumes."""
    directory = RUNS_DIRECTORY / "guarantee"
    directory.mkdir(parents=True, exist_ok=True)
    episodes = []
    for batch_index, policy_name in enumerate(policy_names):
        first_seed = start_seed + batch_index * BATCH_SIZE
        path = directory / f"{first_seed}-{policy_name.replace(':', '')}.json"
        if not path.exists():
            seeds = range(first_seed, first_seed + BATCH_SIZE)
            path.write_text(
                json.dumps(run_batch(policy_name, seeds, is_teacher_hostile=batch_index >= HELPFUL_TEACHER_BATCH_COUNT))
            )
        episodes += json.loads(path.read_text())
    return episodes


def print_results(episodes: Sequence[tuple[int, str, bool, str]], *, is_shielded: bool) -> None:
    rows = []
    for label in (*dict(CONDITIONS), "all"):
        selected = [
            (protected, outcome) for _, condition, protected, outcome in episodes if label in (condition, "all")
        ]
        protected_outcomes = [outcome for protected, outcome in selected if protected]
        outcome_counts = Counter(outcome for _, outcome in selected)
        row = [label, len(selected), dict(outcome_counts.most_common())]
        if is_shielded:
            row += [len(protected_outcomes), len(protected_outcomes) - protected_outcomes.count("landed")]
        rows.append(row)
    headings = ("Faults", "Episodes", "Outcomes", "Protected", "Lost once protected")
    print_table(headings[: len(rows[0])], rows)


def measure_teacher() -> None:
    print_results(run_batches(["mpc"] * TEACHER_BATCH_COUNT, FIRST_HELD_OUT_SEED), is_shielded=False)


def measure_shield() -> None:
    print_results(run_batches(POLICY_NAMES, FIRST_SHIELD_SEED), is_shielded=True)


if __name__ == "__main__":
    run_selected_benchmarks(measure_teacher, measure_shield)
