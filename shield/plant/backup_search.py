"""Proposes backup laws: saturated LQR laws whose weights are searched by simulation, and constant actions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np
from scipy import linalg

from lunar_pilot.core.records import Floats
from lunar_pilot.shield.plant.operating_points import (
    OperatingPoint,
    get_max_hold_steps,
    iterate_centers,
    iterate_equilibria,
)
from lunar_pilot.shield.plant.problem import SynthesisProblem, simulate_backup, worsen_faults
from lunar_pilot.shield.plant.rollouts import LEFT_SAFE_SET, ClosedLoop

DISCOUNT = 0.9995  # lets the Riccati equation ignore modes that no input can move, such as a setpoint
SAMPLE_COUNT = 384
MIN_SEARCH_STEPS = 40
MAX_SEARCH_STEPS = 300
LENGTH_COUNT = 3  # each is half of the one before
CONVERGENCE_WEIGHT = 0.4  # what a recovery loses from its score of 1 by ending a whole scale from the reference
SCHEDULE_PENALTY = 0.05  # off a law's score, because a table of references ends and a constant one does not
INITIAL_LOG_STD = 1.5
POPULATION_SIZE = 24
ELITE_COUNT = 6
GENERATION_COUNT = 10
MAX_CONSTANT_ACTIONS = 16


@dataclass(frozen=True)
class BackupCandidate:
    point: OperatingPoint
    loop: ClosedLoop
    description: str


class _LqrFamily:
    """The laws about one operating point.

    A parameter vector holds the logarithms of the regulated fields' weights, of their error limits and of the inputs'
    weights, all in scaled units, and then a number that selects the delay which the law compensates.
    """

    def __init__(self, problem: SynthesisProblem, point: OperatingPoint) -> None:
        self.point = point
        self._problem = problem
        self._loop = point.create_loop(problem)
        self._fields = np.flatnonzero(point.is_regulated)
        state_matrix, self._input_matrix = point.linearize_model(problem)
        # Exogenous fields stay in the model, and so get feedforward gains.
        is_modelled = point.is_regulated | problem.roles.is_exogenous
        is_modelled[point.schedule_field] &= len(point.knots) == 1
        self._state_matrix = state_matrix * np.outer(is_modelled, is_modelled)
        self._input_matrix *= is_modelled[:, None]
        self.parameter_count = 2 * len(self._fields) + self._input_matrix.shape[1] + 1

    def _compute_scaled_gain(self, parameters: Floats) -> Floats:
        field_count, input_size = self._input_matrix.shape
        state_weights = np.zeros(field_count)
        state_weights[self._fields] = np.exp(parameters[: len(self._fields)])
        input_cost = np.diag(np.exp(parameters[-1 - input_size : -1]))
        state_matrix = DISCOUNT * self._state_matrix
        input_matrix = DISCOUNT * self._input_matrix
        value_matrix = linalg.solve_discrete_are(state_matrix, input_matrix, np.diag(state_weights), input_cost)
        weighted = input_matrix.T @ value_matrix
        return np.linalg.solve(input_cost + weighted @ input_matrix, weighted @ state_matrix)

    def count_settling_steps(self) -> int:
        """Return about four time constants of the slowest mode under unit weights."""
        try:
            closed_loop = self._state_matrix - self._input_matrix @ self._compute_scaled_gain(
                np.zeros(self.parameter_count)
            )
        except np.linalg.LinAlgError, ValueError:
            return MIN_SEARCH_STEPS
        moduli = np.abs(np.linalg.eigvals(closed_loop[np.ix_(self._fields, self._fields)]))
        return int(np.clip(4 / (1 - moduli[moduli < DISCOUNT].max(initial=0)), MIN_SEARCH_STEPS, MAX_SEARCH_STEPS))

    def create_loop(self, parameters: Floats) -> ClosedLoop | None:
        """Return the loop with these parameters, or None if their Riccati equation has no solution."""
        try:
            gain = self._compute_scaled_gain(parameters)
        except np.linalg.LinAlgError, ValueError:
            return None
        max_delay = self._problem.model.spec.delay_steps
        delay = np.clip(round(max_delay * (1 + parameters[-1] / 4)), self._problem.min_delay_steps, max_delay)
        # The law acts on the state that the linear model predicts once the queued actions have taken effect.
        queue_gains = [np.zeros((len(gain), len(gain)))] * max_delay
        for age in range(delay):
            queue_gains[age] = gain @ self._input_matrix
            gain = gain @ self._state_matrix
        scales = self.point.scales
        input_scales = self.point.input_space.scales
        error_scales = np.concatenate([scales, *[input_scales] * max_delay])
        error_limits = self._loop.error_limits.copy()
        log_limits = parameters[len(self._fields) : 2 * len(self._fields)]
        error_limits[self._fields] = scales[self._fields] * np.exp(log_limits / 2 + 0.5)
        gain = input_scales[:, None] * np.hstack([gain, *queue_gains]) / error_scales
        return self._loop._replace(gain=np.ascontiguousarray(gain), error_limits=error_limits)


class _LawScorer:
    """Scores every law on the same states and scenarios, by how many it keeps safe and how well it converges."""

    def __init__(self, problem: SynthesisProblem, point: OperatingPoint, step_count: int) -> None:
        self._problem = problem
        step_count = min(step_count, get_max_hold_steps(problem))
        self._samples = point.sample_states(problem, problem.scale_count(SAMPLE_COUNT))
        self._scenarios = worsen_faults(problem.sample_scenarios(len(self._samples.states), step_count // 3))
        # Rollouts of several lengths reward fast convergence, which shortens the rollouts at run time.
        self._step_counts = step_count >> problem.rng.integers(LENGTH_COUNT, size=len(self._samples.states))

    def compute_score(self, point: OperatingPoint, loop: ClosedLoop | None) -> float:
        if loop is None:
            return -1.0
        step_range = self._step_counts, self._step_counts
        outcomes, errors = simulate_backup(self._problem, loop, self._scenarios, self._samples, step_range)
        fields = np.flatnonzero(point.is_regulated)
        distances = np.linalg.norm(errors[outcomes != LEFT_SAFE_SET][:, fields] / point.scales[fields], axis=1)
        return float((1 - CONVERGENCE_WEIGHT * np.tanh(distances)).sum() / max(len(outcomes), 1))


def _search_parameters(
    problem: SynthesisProblem, family: _LqrFamily, scorer: _LawScorer, generation_count: int
) -> tuple[float, Floats]:
    """Maximize the score by the cross-entropy method. Returns the best score and its parameters."""
    elites = np.zeros((1, family.parameter_count))
    elite_scores = np.array([scorer.compute_score(family.point, family.create_loop(elites[0]))])
    stds = np.full(family.parameter_count, INITIAL_LOG_STD)
    for _ in range(generation_count):
        population = problem.rng.normal(elites.mean(axis=0), stds, (POPULATION_SIZE, family.parameter_count))
        scores = [scorer.compute_score(family.point, family.create_loop(parameters)) for parameters in population]
        all_scores = np.concatenate([elite_scores, scores])
        best_indices = np.argsort(-all_scores, kind="stable")[:ELITE_COUNT]
        elites = np.vstack([elites, population])[best_indices]
        elite_scores = all_scores[best_indices]
        stds = 0.7 * stds + 0.3 * elites.std(axis=0)
    return float(elite_scores[0]), elites[0]


def _iterate_constant_laws(problem: SynthesisProblem, center: OperatingPoint) -> Iterator[BackupCandidate]:
    """Yield each discrete action, or each combination of the actuators' low, middle and high values."""
    low, high = center.input_space.bounds
    corners = product(*np.column_stack([low, (low + high) / 2, high]))
    inputs = corners if problem.model.spec.is_continuous else center.input_space.action_inputs
    for constant_input in islice(inputs, MAX_CONSTANT_ACTIONS):
        references = center.references.copy()
        references[:, len(center.scales) :] = constant_input
        point = replace(center, references=references)
        yield BackupCandidate(point, point.create_loop(problem), "a constant action")


def iterate_backup_candidates(problem: SynthesisProblem) -> Iterator[BackupCandidate]:
    """Yield backup laws, the most promising first. With a user's `backup`, only the reference differs."""
    centers = list(iterate_centers(problem))
    if problem.model.spec.backup:
        for center in centers:
            yield BackupCandidate(center, center.create_loop(problem), "the plant's `backup`")
        return
    if not centers:
        return
    families = [_LqrFamily(problem, point) for center in centers for point in iterate_equilibria(problem, center)]
    step_count = min((family.count_settling_steps() for family in families), default=MAX_SEARCH_STEPS)
    scorer = _LawScorer(problem, centers[0], step_count)

    def compute_rank_score(family: _LqrFamily) -> float:
        score, _ = _search_parameters(problem, family, scorer, generation_count=1)
        return score - SCHEDULE_PENALTY * (len(family.point.knots) > 1)

    families.sort(key=compute_rank_score, reverse=True)
    constants = [candidate for center in centers for candidate in _iterate_constant_laws(problem, center)]
    constants.sort(key=lambda candidate: -scorer.compute_score(candidate.point, candidate.loop))
    for rank in range(max(len(families), len(constants))):
        for family in families[rank : rank + 1]:
            _, parameters = _search_parameters(problem, family, scorer, GENERATION_COUNT)
            if loop := family.create_loop(parameters):
                yield BackupCandidate(family.point, loop, "a saturated LQR law")
        yield from constants[rank : rank + 1]
