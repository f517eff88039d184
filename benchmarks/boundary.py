"""Tests the arcade shield at the boundary of what it accepts, on fault sequences that its check never simulates.

For a random map, position and action, bisection finds the most extreme velocity and tilt, the least fuel and the latest
time at which the check passes. From there the simulator runs that action and then the backup law alone.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from common import print_table
from guarantee import FIRST_SHIELD_SEED

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import Fault, make_rng
from lunar_pilot.core.records import Bools, Floats, Ints, ObservationBatch, PolicyOutput
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.shield.arcade import MIN_PAD_WIDTH, PAD_WIDTH_PER_NOISE, ArcadeBackup
from lunar_pilot.shield.arcade_backup import MIN_ENGINE_STRENGTH, MIN_TURN_STRENGTH
from lunar_pilot.shield.arcade_estimator import MAX_NOISE
from lunar_pilot.shield.recover import SAFE
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.maps import Map, Pad
from lunar_pilot.worlds.arcade.physics import CEILING, FUEL, RADIUS, SECONDS, TILT, TIME_LIMIT, VX, WIDTH
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, ArcadeEpisodeContext, ArcadeSimulator, Start

BATCH_SIZE = 200  # states
BATCH_COUNT = 100
REPLAY_COUNT = 5  # fault sequences per state
BISECTION_STEPS = 7
MIN_STRENGTHS = {"engine": MIN_ENGINE_STRENGTH, "turn": MIN_TURN_STRENGTH}


class BoundaryCase(NamedTuple):
    config: ArcadeEpisodeConfig
    action: int
    start_seconds: float  # the clock's value at the start


def sample_map(rng: np.random.Generator, pad_width: float, pad_centre: float, max_height: float) -> Map:
    """Return a one-pad map with cliffs and spikes of up to `max_height`, which can be directly beside the pad."""
    left = float(np.clip(pad_centre - pad_width / 2, 0, WIDTH - pad_width))
    pad = Pad(left=left, right=min(left + pad_width, WIDTH), height=rng.uniform(10, 230))
    points = {pad.left: pad.height, pad.right: pad.height}
    for x, direction in ((pad.left, -1), (pad.right, 1)):
        while 0 < x < WIDTH:
            x = float(np.clip(x + direction * rng.choice([0.1, 25, 60, 100]), 0, WIDTH))
            points[x] = rng.uniform(10, max_height)
    return Map(name="adversarial", points=tuple(sorted(points.items())), pads=(pad,))


def scale_strength(part: str, fraction: float) -> float:
    """Map `fraction` in [0, 1] to a strength in the declared range, with extra weight on both extremes."""
    return float(np.interp(fraction, (0.3, 0.75), (MIN_STRENGTHS[part], 1)))


def _sample_faults(rng: np.random.Generator) -> tuple[Fault, ...]:
    """Sample strengths that change up to four times, upwards too."""
    faults = []
    for part in MIN_STRENGTHS:
        intervals = rng.exponential(rng.choice([1, 5, 25]), rng.integers(5))
        times = (0.0, *intervals.cumsum().tolist())
        faults += [Fault(part=part, strength=scale_strength(part, rng.random()), at=time) for time in times]
    return tuple(faults)


def _sample_hover_config(seed: int) -> ArcadeEpisodeConfig:
    rng = make_rng("boundary", seed)
    noise = float(rng.choice([0, 0, 0, 1, MAX_NOISE]))
    pad_width = MIN_PAD_WIDTH + PAD_WIDTH_PER_NOISE * noise + rng.uniform(0, rng.choice([0, 3, 20, 100]))
    terrain = sample_map(rng, pad_width, rng.uniform(-50, WIDTH + 50), float(rng.choice([250, 250, 600])))
    pad = terrain.pads[0]
    offset = rng.normal() * rng.choice([pad.tolerance / 2, pad.tolerance * 2, 30, 300])
    x = float(np.clip(pad.centre + offset, RADIUS + 0.1, WIDTH - RADIUS - 0.1))
    y = terrain.get_height_under_hull(x) + RADIUS + 0.01 + rng.exponential(rng.choice([1, 5, 40, 40, 200]))
    start = Start(x=x, y=min(y, CEILING - 10), vy=-rng.random())
    return ArcadeEpisodeConfig(seed=seed, pad=0, map=terrain, start=start, noise=noise, delay=int(rng.integers(2)))


def _check_initial_states(
    backup: ArcadeBackup, contexts: Sequence[ArcadeEpisodeContext], states: Floats, actions: Ints
) -> Bools:
    """Return which `actions` pass the check, with `states` as the first observations of their episodes."""
    backup.estimator.reset(contexts)
    indices = np.arange(len(states))
    has_passed: Bools = backup.check_recoverability(ObservationBatch(indices, states), indices, actions) == SAFE
    return has_passed


def _bisect_states(check_states: Callable[[Floats], Bools], states: Floats, directions: Floats) -> Floats:
    """Move each of `states` as far along its direction as the check passes. Both have shape (batch_size, 7)."""
    for step in range(1, BISECTION_STEPS + 1):
        candidates = states + directions / 2**step
        states = np.where(check_states(candidates)[:, None], candidates, states)
    return states


def find_boundary_cases(seeds: range) -> list[BoundaryCase]:
    """Return REPLAY_COUNT cases for each of `seeds` whose hovering state passes the check."""
    rng = make_rng("boundary-batch", seeds.start)
    configs = [_sample_hover_config(seed) for seed in seeds]
    hover_states = np.array([[*config.start.model_dump().values(), config.fuel, 0.0] for config in configs])
    states = hover_states
    actions = rng.integers(physics.ACTION_COUNT, size=len(configs))
    backup = ArcadeBackup()
    contexts = [config.create_context() for config in configs]
    backup.reset(contexts)
    check_states = partial(_check_initial_states, backup, contexts, actions=actions)
    has_passed = check_states(states)

    directions = np.zeros((3, *states.shape))
    scales = rng.choice([0.1, 1, 1], (len(configs), 3)) * rng.choice([1, 2, 4], (len(configs), 1)) * (3, 3, 20)
    directions[0, :, VX : TILT + 1] = rng.normal(size=scales.shape) * scales
    directions[1, :, FUEL] = -physics.FUEL_CAPACITY
    directions[2, :, SECONDS] = TIME_LIMIT
    for direction in directions:
        states = _bisect_states(check_states, states, direction)

    cases = []
    for index in np.flatnonzero(has_passed):
        for replay in range(REPLAY_COUNT):
            config = copy.replace(configs[index], seed=REPLAY_COUNT * configs[index].seed + replay)
            # The true state is the one whose first noisy observation is the boundary state.
            sensor_error = ArcadeSimulator().reset([config])[0] - hover_states[index] if config.noise else 0.0
            start = Start(**dict(zip(Start.model_fields, states[index] - sensor_error, strict=False)))
            if start.y - RADIUS > config.map.get_height_under_hull(start.x):
                config = copy.replace(config, start=start, fuel=states[index, FUEL], faults=_sample_faults(rng))
                cases.append(BoundaryCase(config, int(actions[index]), states[index, SECONDS]))
    return cases


class FirstActionThenBackup(ArcadeBackup):
    def __init__(self, first_actions: Ints) -> None:
        super().__init__()
        self._remaining_actions = [first_actions]

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        backup_output = super().select_actions(batch)
        return PolicyOutput(self._remaining_actions.pop()) if self._remaining_actions else backup_output


def replay_cases(cases: Sequence[BoundaryCase]) -> list[tuple[BoundaryCase, str]]:
    """Return each case with its outcome."""
    simulator = ArcadeSimulator()
    controller = Controller(FirstActionThenBackup(np.array([case.action for case in cases])), NoShield(), None)
    for _ in run_episodes(simulator, [case.config for case in cases], controller):
        pass
    return [
        (case, "timeout" if case.start_seconds + result["seconds"] > TIME_LIMIT else result["outcome"])
        for case, result in zip(cases, simulator.get_episode_results(), strict=True)
    ]


def measure_boundary() -> None:
    counts: dict[tuple[float, int], Counter[str]] = {}
    for first_seed in range(FIRST_SHIELD_SEED, FIRST_SHIELD_SEED + BATCH_COUNT * BATCH_SIZE, BATCH_SIZE):
        for case, outcome in replay_cases(find_boundary_cases(range(first_seed, first_seed + BATCH_SIZE))):
            counts.setdefault((case.config.noise, case.config.delay), Counter())[outcome] += 1
    counts = dict(sorted(counts.items()))
    rows = [(noise, delay, outcomes.total(), dict(outcomes)) for (noise, delay), outcomes in counts.items()]
    print_table(("Noise", "Delay", "Replays", "Outcomes"), rows)


if __name__ == "__main__":
    measure_boundary()
