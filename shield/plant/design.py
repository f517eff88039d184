"""Designs a plant's shield from its model and its measured error, or refuses to."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats
from lunar_pilot.shield.plant.backup_search import iterate_backup_candidates
from lunar_pilot.shield.plant.fields import classify_fields
from lunar_pilot.shield.plant.model_error import ModelError, measure_model_error
from lunar_pilot.shield.plant.operating_points import get_addresses
from lunar_pilot.shield.plant.problem import StateSamples, SynthesisProblem, worsen_faults
from lunar_pilot.shield.plant.rollouts import ClosedLoop, Scenarios, evaluate_backup_law
from lunar_pilot.shield.plant.scenario_selection import check_scenarios, choose_checked_scenarios
from lunar_pilot.shield.plant.terminal_set import TerminalDesign, fit_terminal_set
from lunar_pilot.teachers.plant.model import PlantModel
from lunar_pilot.teachers.plant.spec import TransitionSamples
from lunar_pilot.worlds.plant_distribution import PlantEpisodeConfig

ERROR_SAFETY_FACTOR = 1.25  # the bounds on the model error, as a multiple of the largest that was measured
MAX_CANDIDATE_COUNT = 6
SUFFICIENT_COVERAGE = 0.9  # the search stops at the first law that recovers this fraction of the initial states
MAX_COVERAGE_LOSS = 0.5  # the fraction of the exact model's coverage that the model error may cost
STRENGTH_TOLERANCE = 1e-6  # `--faults` is written to six decimals
COVERAGE_SAMPLE_COUNT = 64
COVERAGE_SCENARIO_COUNT = 16


@dataclass(frozen=True)
class ShieldDesign:
    """Everything that the shield needs at run time.

    Attributes:
        loop: The backup law and its terminal set.
        scenarios: Those that every action is checked in.
        horizon: The most steps that a recovery may take.
        backup_description: A noun phrase for the law.
        error_scales: The size of a large error in each regulated field, and 0 for others. Shape (field_count,).
        min_delay_steps: Every delay from this to the declared one is covered.
        initial_coverage: The fraction of the sampled initial states from which the law recovers.
        model_error: What the margins were set from.
    """

    loop: ClosedLoop
    scenarios: Scenarios
    horizon: int
    backup_description: str
    error_scales: Floats
    min_delay_steps: int
    initial_coverage: float
    model_error: ModelError

    def format_summary(self) -> str:
        """Return one sentence for `lunar-pilot check`."""
        names = [name for name, scale in zip(self.model_error.field_names, self.error_scales, strict=True) if scale]
        return (
            f"the backup is {self.backup_description}, which holds {', '.join(names)} and recovers from"
            f" {self.initial_coverage:.0%} of the sampled initial states; each action is checked in"
            f" {len(self.scenarios.delays)} scenarios"
        )


def _build_problem(model: PlantModel, samples: TransitionSamples, model_error: ModelError) -> SynthesisProblem:
    is_safe = model.compute_margins(samples.states) >= 0
    samples = TransitionSamples(**{name: values[is_safe] for name, values in vars(samples).items()})
    rng = make_rng("shield")
    roles = classify_fields(model, samples, rng)
    can_jump = model_error.max_errors > 0
    can_jump[list(model.spec.setpoint_bounds)] = True
    can_jump &= roles.is_exogenous & ~roles.is_constrained
    error_factors = ERROR_SAFETY_FACTOR * (roles.is_relevant & ~can_jump)
    return SynthesisProblem(
        model=model,
        samples=samples,
        roles=roles,
        step_error_bounds=error_factors * model_error.max_errors,
        drift_bounds=error_factors * model_error.max_drifts,
        jump_fields=np.flatnonzero(can_jump & roles.is_relevant),
        min_delay_steps=0,
        rng=rng,
    )


def _measure_initial_coverage(problem: SynthesisProblem, design: TerminalDesign) -> float:
    states = problem.initial_states[:COVERAGE_SAMPLE_COUNT]
    queues = np.empty((len(states), problem.model.spec.delay_steps, problem.model.action_size))
    queues[:] = problem.model.spec.noop_action
    actions, _ = evaluate_backup_law(design.loop, states, queues)
    scenarios = worsen_faults(problem.sample_scenarios(COVERAGE_SCENARIO_COUNT, design.settling_steps))
    has_passed = check_scenarios(problem, design.loop, scenarios, design.horizon, StateSamples(states, queues), actions)
    return float(has_passed.all(axis=1).mean())


def _find_best_backup(problem: SynthesisProblem) -> tuple[TerminalDesign | None, float]:
    """Return the law with a terminal set that covers the most initial states, and that fraction."""
    best_design = None
    best_coverage = 0.0
    has_fallback = problem.min_delay_steps < problem.model.spec.delay_steps
    for candidate in islice(iterate_backup_candidates(problem), 1 if has_fallback else MAX_CANDIDATE_COUNT):
        if design := fit_terminal_set(problem, candidate):
            coverage = _measure_initial_coverage(problem, design)
            if best_design is None or coverage > best_coverage:
                best_design = design
                best_coverage = coverage
        if best_coverage >= SUFFICIENT_COVERAGE:
            break
    return best_design, best_coverage


def _create_model_error(model_error: ModelError, field: int, consequence: str) -> InputError:
    return InputError(
        f"the model is too wrong for the recover shield: `step` differs from the environment in"
        f" {model_error.describe_field(field)}, {consequence}. Correct `step`, or use --shield off"
    )


def _create_synthesis_error(model: PlantModel) -> InputError:
    spec = model.spec
    subject = "`backup` does not keep" if spec.backup else "no backup law was found that keeps"
    advice = "Improve `backup`" if spec.backup else "Give the Plant a `backup`"
    return InputError(
        f"the recover shield has no terminal set: {subject} the plant in the safe set with"
        f" worst={spec.worst_strengths.tolist()}, noise={spec.noise_std.tolist()} and delay={spec.delay_steps}."
        f" {advice}, widen `safe`, declare milder bounds, or use --shield off"
    )


def design_shield(model: PlantModel, samples: TransitionSamples) -> ShieldDesign:
    """Find a backup law, its terminal set and the scenarios to check. The same inputs give the same design.

    Raises:
        InputError: The model is too wrong, or no law holds the plant in the safe set.
    """
    model_error = measure_model_error(model, samples)
    problem = _build_problem(model, samples, model_error)
    scaled_errors = problem.scaled_errors
    # An exogenous field's changes are all error, by definition.
    relative_errors = model_error.relative_errors * (scaled_errors > 0) * ~problem.roles.is_exogenous
    if relative_errors.max() > 1:
        raise _create_model_error(
            model_error, int(relative_errors.argmax()), "which is worse than predicting no change"
        )

    design, coverage = _find_best_backup(problem)
    if coverage < SUFFICIENT_COVERAGE and model.spec.delay_steps:  # Covering shorter delays too is only a preference.
        fixed_delay_problem = replace(problem, min_delay_steps=model.spec.delay_steps)
        fixed_delay_design, fixed_delay_coverage = _find_best_backup(fixed_delay_problem)
        if design is None or fixed_delay_coverage > coverage:
            problem, design, coverage = fixed_delay_problem, fixed_delay_design, fixed_delay_coverage
    if coverage < 1 - MAX_COVERAGE_LOSS and scaled_errors.any():
        no_errors = np.zeros_like(scaled_errors)
        exact_design, exact_coverage = _find_best_backup(
            replace(problem, step_error_bounds=no_errors, drift_bounds=no_errors)
        )
        if exact_design and (design is None or coverage < (1 - MAX_COVERAGE_LOSS) * exact_coverage):
            consequence = "and the margins for that leave the backup law too little of the safe set"
            raise _create_model_error(model_error, int(scaled_errors.argmax()), consequence)
    if design is None:
        raise _create_synthesis_error(model)

    point = design.candidate.point
    return ShieldDesign(
        loop=design.loop,
        scenarios=choose_checked_scenarios(problem, design),
        horizon=design.horizon,
        backup_description=design.candidate.description,
        error_scales=point.scales * point.is_regulated,
        min_delay_steps=problem.min_delay_steps,
        initial_coverage=coverage,
        model_error=model_error,
    )


class ShieldDesigner:
    """Designs one plant's shield on first use, and again after its model has changed. Its shields share it."""

    def __init__(self, model: PlantModel, sample_transitions: Callable[[], TransitionSamples]) -> None:
        self.model = model
        self._sample_transitions = sample_transitions
        self._design: ShieldDesign | None = None
        self._model_revision = model.revision
        self._has_valid_addresses = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets the samples, and not the environment and teacher that made them."""
        samples = self._sample_transitions()
        return vars(self) | {"_has_valid_addresses": False, "_sample_transitions": partial(copy.copy, samples)}

    def get_design(self) -> ShieldDesign:
        """Return the design for the model as last refreshed, or raise InputError as `design_shield` does."""
        model = self.model
        if self._design is None or self._model_revision != model.revision:
            samples = self._sample_transitions()
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                self._design = design_shield(model, samples)  # Its probes reach states at which the model overflows.
            self._model_revision = model.revision
        elif not self._has_valid_addresses:
            self._design = replace(self._design, loop=self._design.loop._replace(**get_addresses(model)))
        self._has_valid_addresses = True
        return self._design

    def describe_violated_assumption(self, config: PlantEpisodeConfig) -> str | None:
        """Return a sentence on the shield's assumptions that the episode violates, or None if it violates none."""
        spec = self.model.spec
        violations = {}
        for name, worst in zip(spec.fault_names, spec.worst_strengths.tolist(), strict=True):
            subject = f"{name} strength" if spec.has_named_faults else "actuator strength"
            violations[f"{subject} of at least x{worst:g}"] = config.get_min_strength(name) < worst - STRENGTH_TOLERANCE
        violations["no more than the declared sensor noise"] = config.noise > 1
        violations[f"a delay of at most {spec.delay_steps} step(s)"] = config.delay > spec.delay_steps
        min_delay_steps = self._design.min_delay_steps if self._design else 0
        violations[f"a delay of at least {min_delay_steps} step(s)"] = config.delay < min_delay_steps
        assumptions = [assumption for assumption, is_violated in violations.items() if is_violated]
        return f"The recover shield assumes {', and '.join(assumptions)}." if assumptions else None
