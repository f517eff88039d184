"""Which episodes a stage runs: distributions, faults, seeds and targets."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lunar_pilot.core.episode import DEFAULT_PART, EpisodeConfig, make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.pipeline.option_groups import ScenarioOptions
from lunar_pilot.pipeline.option_parsers import MAX_EPISODES, parse_fault_strengths, parse_seed_ranges, parse_time_range
from lunar_pilot.prompts.template import Template
from lunar_pilot.tasks.task import EpisodeDistribution, Task
from lunar_pilot.worlds.faults import FaultRange

VALIDATION_SEEDS = 2000  # the first of them
TRAINING_SEEDS = 1_000_000
BLOCKS_PER_SEED = 1001  # one for `generate`, and one for each possible DAgger round

type Distributions = Mapping[str, EpisodeDistribution]  # by label


def get_first_training_seed(seed: int, round_index: int = 0) -> int:
    """Return the start of the block of episode seeds that belongs to one --seed and one DAgger round."""
    return TRAINING_SEEDS + (seed * BLOCKS_PER_SEED + round_index) * MAX_EPISODES


class EpisodeSpec(NamedTuple):
    label: str
    seed: int
    target: Any


@dataclass(frozen=True)
class EpisodeSet:
    """Configurations are sampled a batch at a time, since each may hold a whole map."""

    distributions: Distributions
    specs: Sequence[EpisodeSpec]

    def __len__(self) -> int:
        return len(self.specs)

    def sample_configs(self, indices: slice = slice(None)) -> list[EpisodeConfig]:
        specs = self.specs[indices]
        return [self.distributions[label].sample_config(seed, target, label) for label, seed, target in specs]

    def get_slice(self, first_index: int, count: int) -> EpisodeSet:
        return EpisodeSet(self.distributions, self.specs[first_index : first_index + count])

    def get_subset(self, count: int) -> EpisodeSet:
        """Return at most `count` episodes, from the first seeds, so that distributions and targets stay balanced."""
        return EpisodeSet(self.distributions, sorted(self.specs, key=lambda spec: spec.seed)[:count])


def describe_distributions(distributions: Distributions) -> dict[str, dict[str, Any]]:
    return {label: distribution.model_dump(mode="json") for label, distribution in distributions.items()}


def compute_fingerprint(task: Task, distributions: Distributions) -> str:
    """Identify the task and the episodes, so that a run is not resumed on others."""
    return hashlib.sha256(json.dumps(describe_distributions(distributions)).encode()).hexdigest() + task.fingerprint


def list_source_files(options: ScenarioOptions) -> list[Path]:
    """Return the scenario, map and task files that `options` names."""
    names = (*(options.scenario or "").split(","), options.map, str(getattr(options, "task", "")))
    return [Path(name) for name in names if name and Path(name).is_file()]


def build_fault_ranges(task: Task, strengths: str, fault_at: str | None) -> dict[str, tuple[FaultRange, ...]]:
    """Parse the options --faults (`strengths`) and --fault-at. Returns each variant's faults, by its label."""
    time_range = parse_time_range(fault_at) if fault_at else None
    if time_range and time_range[1] >= (time_limit := task.environment.time_limit):
        raise InputError(
            f"fault_at: an episode ends by {time_limit:g} s, so a fault at {time_range[1]:g} s never comes"
        )
    variants: dict[str, tuple[FaultRange, ...]] = {}
    for strength in parse_fault_strengths(strengths):
        if strength is None and (random_faults := task.scenarios.random_faults):
            variants["random faults"] = (random_faults.model_copy(update={"at": time_range or random_faults.at}),)
        elif strength is None or strength == 1:
            variants["no fault"] = ()
        else:
            onset = time_range or (task.defaults.fault_at, task.defaults.fault_at)
            label = f"x{strength:.10g} at {fault_at or f'{onset[0]:g}'} s"
            variants[label] = (FaultRange(strength=(strength, strength), at=onset),)
    return variants


def _resolve_scenario(task: Task, options: ScenarioOptions, name: str | None, default_faults: str) -> Distributions:
    base = task.scenarios.find_distribution(name, options.map)
    label_parts = [Path(part).stem for part in (name, options.map) if part]
    if "faults" in base.model_fields_set and not options.faults:
        if options.fault_at:
            raise InputError(f"{name} sets its own faults, so --fault-at needs --faults as well")
        return {", ".join(label_parts): base}
    other_faults = tuple(fault for fault in base.faults if fault.part != DEFAULT_PART)
    return {
        ", ".join([*label_parts, label]): base.model_copy(update={"faults": other_faults + faults})
        for label, faults in build_fault_ranges(task, options.faults or default_faults, options.fault_at).items()
    }


def resolve_distributions(
    task: Task, options: ScenarioOptions, default_faults: str, template: Template | None
) -> dict[str, EpisodeDistribution]:
    """Combine each scenario with each fault. --faults replaces a scenario's own faults of the main actuator.

    Args:
        task: Supplies the scenarios.
        options: --scenario, --map, --faults and --fault-at.
        default_faults: Used if neither --faults nor the scenario gives any.
        template: The student's, which may need a scenario of its own.
    Returns:
        The distributions, by the label of their report row.
    """
    distributions: dict[str, EpisodeDistribution] = {}
    scenario = options.scenario or task.scenarios.template_scenarios.get(template.name if template else "")
    names: Sequence[str | None] = scenario.split(",") if scenario else [None]
    for name in names:
        variants = _resolve_scenario(task, options, name, default_faults)
        if distributions.keys() & variants.keys():
            raise InputError(f"two scenarios are both called {Path(name or '').stem!r}")
        distributions |= variants
    has_faults = options.fault_at or any(distribution.faults for distribution in distributions.values())
    if has_faults and not task.scenarios.random_faults:
        raise InputError(f"{task.name} has no faults to inject: give the Plant a `fault(env, strength)`")
    return distributions


def build_evaluation_set(distributions: Distributions, seeds: str, target: int | None = None) -> EpisodeSet:
    """Combine every seed in the text `seeds` with every distribution, and with `target` or else every target."""
    seed_ranges = parse_seed_ranges(seeds)
    if target is not None and any(target not in distribution.pads for distribution in distributions.values()):
        raise InputError(f"pad: there is no pad {target}; they are counted from 0")
    targets = {label: value.pads if target is None else [target] for label, value in distributions.items()}
    if (episode_count := sum(map(len, seed_ranges)) * sum(map(len, targets.values()))) > MAX_EPISODES:
        raise InputError(f"that is {episode_count:,} flights, over the limit of {MAX_EPISODES:,}")
    specs = [
        EpisodeSpec(label, seed, episode_target)
        for label in distributions
        for seed_range in seed_ranges
        for seed in seed_range
        for episode_target in targets[label]
    ]
    return EpisodeSet(distributions, specs)


def build_training_set(distributions: Distributions, first_seed: int, episode_count: int) -> EpisodeSet:
    """Give each episode its own seed, from `first_seed`, and draw its distribution and target."""
    labels = list(distributions)
    samples = make_rng("sorties", first_seed).random((episode_count, 2)).tolist()
    specs = []
    for seed, (label_sample, target_sample) in enumerate(samples, first_seed):
        label = labels[int(label_sample * len(labels))]
        targets = distributions[label].pads
        specs.append(EpisodeSpec(label, seed, targets[int(target_sample * len(targets))]))
    return EpisodeSet(distributions, specs)
