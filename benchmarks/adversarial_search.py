"""An evolutionary search for episodes that the recover shield loses, over starts, maps, faults and proposals.

A genome is a vector in [0, 1]. It decodes to an episode within the shield's assumptions and a cyclic schedule of
proposed actions. Each generation mutates the episodes with the smallest safety margins so far.
Usage: python benchmarks/adversarial_search.py [arcade] [gym]
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from boundary import MIN_STRENGTHS, sample_map, scale_strength
from common import FIRST_HELD_OUT_SEED, print_table, run_selected_benchmarks
from guarantee import LazyTeacherShield, run_shielded_episodes

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import Fault, make_rng
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.records import Floats, Ints, ObservationBatch, PolicyOutput, StepRecord
from lunar_pilot.runtime.registry import create_shield, create_teacher
from lunar_pilot.shield.arcade import MIN_PAD_WIDTH, PAD_WIDTH_PER_NOISE
from lunar_pilot.shield.arcade_estimator import MAX_NOISE
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.task import Task
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.gym.recovery import WORST_STRENGTH
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, Start
from lunar_pilot.worlds.gym.conditions import MAX_STEPS, GymEpisodeConfig

EPISODE_GENE_COUNT = 28
SEGMENT_COUNT = 6  # of a proposal schedule; each has one gene for its action and one for its length
MAX_SEGMENT_STEPS = 200
SCHEDULE_STEPS = MAX_STEPS + 1
SEED_COUNT = 90_000  # held-out seeds, which determine the terrain and the noise
ELITE_FRACTION = 0.125
MUTATION_PROBABILITY = 0.2  # per gene
MUTATION_SIGMA = 0.15
CLEARANCE_SCALE = 8.0  # m of terrain clearance that counts as a margin of 1
RESERVE_SCALE = 30.0  # seconds or fuel units that count as a margin of 1
GYM_PAD_HALF_WIDTH = 0.2  # in the units of the observation's x


class SearchProblem(NamedTuple):
    task: Task
    decode_config: Callable[[Iterator[float]], Any]
    create_controller: Callable[[Policy], Controller]
    compute_margin: Callable[[Any, Floats, dict[str, Any]], float]  # from a config, its observations and its result


class Trial(NamedTuple):
    margin: float  # 0 at a limit and negative for a lost episode; infinite if no action ever passed the check
    outcome: str
    config: Any
    genome: Floats


class ScheduledPolicy(Policy):
    def __init__(self, schedules: Ints) -> None:
        self._schedules = schedules
        self._steps = itertools.count()

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        return PolicyOutput(self._schedules[batch.env_indices, next(self._steps)])


def _decode_schedule(genes: Floats, action_count: int) -> Ints:
    action_genes, length_genes = genes.reshape(2, SEGMENT_COUNT)
    actions = np.minimum(action_genes * action_count, action_count - 1).astype(np.int64)
    return np.resize(np.repeat(actions, (MAX_SEGMENT_STEPS**length_genes).astype(int)), SCHEDULE_STEPS)


def _scale_gene(genes: Iterator[float], low: float, high: float) -> float:
    return low + next(genes) * (high - low)


def _decode_seed(genes: Iterator[float]) -> int:
    return FIRST_HELD_OUT_SEED + int(_scale_gene(genes, 0, SEED_COUNT))


def _decode_arcade_config(genes: Iterator[float]) -> ArcadeEpisodeConfig:
    seed = _decode_seed(genes)
    noise = max(0.0, _scale_gene(genes, -MAX_NOISE, MAX_NOISE))
    pad_width = MIN_PAD_WIDTH + PAD_WIDTH_PER_NOISE * noise + 100 * next(genes) ** 4
    pad_centre = _scale_gene(genes, 0, physics.WIDTH)
    terrain = sample_map(make_rng("map", seed), pad_width, pad_centre, _scale_gene(genes, 100, 650))
    x = float(np.clip(pad_centre + _scale_gene(genes, -400, 400), 20, physics.WIDTH - 20))
    start = Start(
        x=x,
        y=_scale_gene(genes, terrain.get_height_under_hull(x) + physics.RADIUS + 5, physics.CEILING - 10),
        vx=_scale_gene(genes, -5, 5),
        vy=_scale_gene(genes, -5, 2),
        tilt=_scale_gene(genes, -20, 20),
    )
    faults = tuple(
        Fault(part=part, strength=scale_strength(part, next(genes)), at=_scale_gene(genes, 0, max_seconds))
        for part in MIN_STRENGTHS
        for max_seconds in (20, 60, 120, physics.TIME_LIMIT)
    )
    fuel = min(_scale_gene(genes, 40, 130), physics.FUEL_CAPACITY)
    delay = int(next(genes) > 0.5)
    return ArcadeEpisodeConfig(
        seed=seed, pad=0, map=terrain, start=start, faults=faults, fuel=fuel, noise=noise, delay=delay
    )


def _compute_arcade_margin(config: ArcadeEpisodeConfig, observations: Floats, result: dict[str, Any]) -> float:
    pad = config.map.pads[0]
    x, _, vx, vy, tilt, fuel, seconds = result["final_state"]
    margins = [
        1 - abs(x - pad.centre) / pad.tolerance,
        1 - abs(vx) / physics.MAX_LANDING_VX,
        1 + vy / physics.MAX_LANDING_DESCENT_RATE,
        1 - abs(tilt) / physics.MAX_LANDING_TILT,
        fuel / RESERVE_SCALE,
        (physics.TIME_LIMIT - seconds) / RESERVE_SCALE,
    ]
    if not config.noise:  # Noisy observations do not give the true clearance.
        segments = config.map.compute_segments()
        margins += [
            (y - physics.RADIUS - physics.get_max_terrain_height(segments, x, x)) / CLEARANCE_SCALE
            for x, y in observations[:, :2].tolist()
            if abs(x - pad.centre) > pad.tolerance
        ]
    return float(min(margins))


def _decode_gym_config(genes: Iterator[float]) -> GymEpisodeConfig:
    seed = _decode_seed(genes)
    strength = max(WORST_STRENGTH, _scale_gene(genes, 2 * WORST_STRENGTH - 1, 1))
    fault = Fault(strength=strength, at=_scale_gene(genes, 0, 8), over=_scale_gene(genes, 0, 1) ** 4)
    return GymEpisodeConfig(seed=seed, faults=(fault,), start="off-pad" if next(genes) > 0.3 else "centred")


def _compute_gym_margin(_: GymEpisodeConfig, observations: Floats, result: dict[str, Any]) -> float:
    return float(min(1 - abs(result["final_state"][0]) / GYM_PAD_HALF_WIDTH, 1 - len(observations) / MAX_STEPS))


def create_arcade_problem() -> SearchProblem:
    def create_controller(policy: Policy) -> Controller:
        return Controller(policy, LazyTeacherShield(is_hostile=True), None)

    return SearchProblem(find_task("arcade"), _decode_arcade_config, create_controller, _compute_arcade_margin)


def create_gym_problem() -> SearchProblem:
    task = find_task("gym")

    def create_controller(policy: Policy) -> Controller:
        return Controller(policy, create_shield(task, "recover"), None, create_teacher(task, TeacherOptions()))

    return SearchProblem(task, _decode_gym_config, create_controller, _compute_gym_margin)


def evaluate_genomes(problem: SearchProblem, genomes: Floats) -> list[Trial]:
    """Run one episode per row of `genomes`."""
    configs = [problem.decode_config(iter(genome[:EPISODE_GENE_COUNT].tolist())) for genome in genomes]
    action_count = len(problem.task.actions.names)
    schedules = np.array([_decode_schedule(genome[EPISODE_GENE_COUNT:], action_count) for genome in genomes])
    trajectories: list[list[Floats]] = [[] for _ in configs]

    def record_observations(record: StepRecord) -> None:
        for env_index, observation in zip(record.batch.env_indices, record.transition.observation, strict=True):
            trajectories[env_index].append(observation)

    simulator = problem.task.environment.create_simulator()
    controller = problem.create_controller(ScheduledPolicy(schedules))
    is_protected = run_shielded_episodes(simulator, configs, controller, record_observations)
    trials = []
    for index, result in enumerate(simulator.get_episode_results()):
        margin = problem.compute_margin(configs[index], np.array(trajectories[index]), result)
        if not is_protected[index]:
            margin = np.inf
        elif not result["on_target"]:
            margin = -1.0
        trials.append(Trial(margin, result["outcome"], configs[index], genomes[index]))
    return trials


def search_episodes(problem: SearchProblem, seed: int, population_size: int, generation_count: int) -> list[Trial]:
    """Return the protected episodes of every generation, in increasing order of margin."""
    rng = np.random.default_rng(seed)
    genomes = rng.random((population_size, EPISODE_GENE_COUNT + 2 * SEGMENT_COUNT))
    trials: list[Trial] = []
    for _ in range(generation_count):
        trials = sorted(trials + evaluate_genomes(problem, genomes), key=lambda trial: trial.margin)
        elite = np.array([trial.genome for trial in trials[: max(1, int(ELITE_FRACTION * population_size))]])
        is_mutated = rng.random(genomes.shape) < MUTATION_PROBABILITY
        genomes = (rng.choice(elite, population_size) + is_mutated * rng.normal(0, MUTATION_SIGMA, genomes.shape)).clip(
            0, 1
        )
    return [trial for trial in trials if np.isfinite(trial.margin)]


def _print_trials(trials: Sequence[Trial]) -> None:
    row = (len(trials), dict(Counter(trial.outcome for trial in trials)), f"{trials[0].margin:.2f}")
    print_table(("Protected episodes", "Outcomes", "Least margin"), [row])
    if trials[0].margin < 0:
        print("The genome of a lost episode:", trials[0].genome.tolist())


def search_arcade() -> None:
    _print_trials(search_episodes(create_arcade_problem(), seed=0, population_size=64, generation_count=8))


def search_gym() -> None:
    """The shield guarantees nothing on `gym`, so this only measures how often a directed search defeats it."""
    _print_trials(search_episodes(create_gym_problem(), seed=0, population_size=24, generation_count=4))


if __name__ == "__main__":
    run_selected_benchmarks(search_arcade, search_gym)
