"""Selects the few scenarios that the shield checks at each step, so that passing them implies passing a large pool."""

import numpy as np

from lunar_pilot.core.records import Bools, Floats
from lunar_pilot.shield.plant.problem import (
    StateSamples,
    SynthesisProblem,
    select_scenarios,
    simulate_backup,
    worsen_faults,
)
from lunar_pilot.shield.plant.rollouts import RECOVERED, ClosedLoop, Scenarios, evaluate_backup_law
from lunar_pilot.shield.plant.terminal_set import TerminalDesign

POOL_SIZE = 192
MAX_ADDED_SCENARIOS = 32
RAY_COUNT = 256
RAY_ROUNDS = 4
RAY_LENGTH = 4.0  # in multiples of a sampled state's error
RAY_BISECTION_COUNT = 8
POOL_MARGIN_FRACTION = (
    0.5  # of the safe-set margin that the pool must keep; the rest covers what lies between its scenarios
)


def check_scenarios(
    problem: SynthesisProblem,
    loop: ClosedLoop,
    scenarios: Scenarios,
    horizon: int,
    samples: StateSamples,
    actions: Floats,
) -> Bools:
    """Return whether the law recovers after each row's action in each scenario, shape (row_count, scenario_count)."""
    scenario_count = len(scenarios.delays)
    repeated_samples = StateSamples(*(values.repeat(scenario_count, axis=0) for values in samples))
    repeated_actions = actions.repeat(scenario_count, axis=0)
    outcomes, _ = simulate_backup(
        problem, loop, scenarios, repeated_samples, (0, horizon), first_actions=repeated_actions
    )
    return np.asarray(outcomes == RECOVERED).reshape(-1, scenario_count)


def _find_boundary_samples(
    problem: SynthesisProblem, design: TerminalDesign, scenarios: Scenarios, rays: StateSamples, actions: Floats
) -> tuple[StateSamples, Bools]:
    """Scale each ray's error to the edge of what `scenarios` accept. Also returns which rays have an accepted state."""
    loop = design.loop
    _, errors = evaluate_backup_law(loop, *rays)

    def create_samples(lengths: Floats) -> StateSamples:
        scaled_errors = loop.terminal_center + lengths[:, None] * (errors - loop.terminal_center)
        states = design.candidate.point.create_samples(problem, scaled_errors, rays.states).states
        return StateSamples(states, rays.queues)

    lengths = np.zeros(len(actions))
    for bisection in range(1, RAY_BISECTION_COUNT + 1):
        trial_lengths = lengths + RAY_LENGTH / 2**bisection
        samples = create_samples(trial_lengths)
        has_passed = check_scenarios(problem, loop, scenarios, design.horizon, samples, actions).all(axis=1)
        lengths = np.where(has_passed & (problem.model.compute_margins(samples.states) >= 0), trial_lengths, lengths)
    return create_samples(lengths), lengths > 0


def choose_checked_scenarios(problem: SynthesisProblem, design: TerminalDesign) -> Scenarios:
    """Start from the required scenarios, and greedily add the one that fails most at the accepted set's edge."""
    pool = problem.sample_scenarios(POOL_SIZE // (1 if problem.scale_count(2) > 1 else 4), design.settling_steps)
    checked_pool = worsen_faults(pool)
    pool_loop = design.loop._replace(
        margins=POOL_MARGIN_FRACTION * design.loop.margins,
        margin_offsets=POOL_MARGIN_FRACTION * design.loop.margin_offsets,
    )
    indices = list(range(problem.count_required_scenarios()))
    max_count = len(indices) + MAX_ADDED_SCENARIOS
    for _ in range(RAY_ROUNDS):
        rays = design.candidate.point.sample_states(problem, problem.scale_count(RAY_COUNT))
        actions = problem.sample_actions(len(rays.states))
        while len(actions) and len(indices) < max_count:
            checked = select_scenarios(checked_pool, indices)
            samples, is_accepted = _find_boundary_samples(problem, design, checked, rays, actions)
            has_failed = ~check_scenarios(problem, pool_loop, pool, 2 * design.horizon, samples, actions)
            has_failed[~is_accepted] = False
            has_failed[:, indices] = False
            is_uncovered = has_failed.any(axis=1)
            if is_uncovered.any():
                indices.append(int(has_failed.sum(axis=0).argmax()))
            rays = StateSamples(*(values[is_uncovered] for values in rays))
            actions = actions[is_uncovered]
    return select_scenarios(checked_pool, indices)
