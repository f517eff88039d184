"""Fits a terminal set to a backup law: an ellipsoid from which the law stays safe and to which it returns.

The states that a stable loop passes through have a covariance that solves its Lyapunov equation, so their ellipsoid
is nearly invariant. That needs no linear model, and so serves a user's law and discrete actions too.
"""

from dataclasses import dataclass

import numpy as np

from lunar_pilot.core.records import Bools, Floats, Ints
from lunar_pilot.shield.plant.backup_search import BackupCandidate
from lunar_pilot.shield.plant.operating_points import get_max_hold_steps
from lunar_pilot.shield.plant.problem import StateSamples, SynthesisProblem, simulate_backup, worsen_faults
from lunar_pilot.shield.plant.rollouts import (
    LEFT_SAFE_SET,
    RECOVERED,
    TERMINAL_MARGIN_FACTOR,
    ClosedLoop,
    evaluate_backup_law,
)

SCENARIO_COUNT = 512
SHAPE_SAMPLE_COUNT = 768
MIN_SETTLING_STEPS = 16
SETTLED_FRACTION = 0.1  # of the initial excess spread that remains when the loop counts as settled
HORIZON_FACTOR = 3  # a recovery may take this many settling times
STEADY_STATE_WEIGHTS = (0.1, 1.0, 10.0, 1000.0)  # of the steady-state covariance, against that of the transients
COVARIANCE_RIDGE = 1e-5  # in squared scales
SEARCH_SAMPLE_COUNT = 1024
DESCENT_ROUNDS = 16
DESCENT_PARENT_COUNT = 32
DESCENT_SAMPLE_COUNT = 192
MAX_AXIS_LENGTH = 2.0  # in multiples of the distance to a corner of the box of scales
BOUNDARY_BISECTION_COUNT = 8
RADIUS_FACTOR = 0.85  # the terminal set's radius, as a fraction of that of the innermost counterexample
VERIFICATION_SAMPLE_COUNT = 4096
VERIFICATION_ROUNDS = 4
REST_TOLERANCE = 1e-5  # in scales, over REST_STEPS
REST_STEPS = 8


@dataclass(frozen=True)
class TerminalDesign:
    """A backup law with a terminal set that it holds.

    Attributes:
        candidate: The law and its operating point.
        loop: The candidate's loop with the terminal set.
        settling_steps: How long the law takes to settle from most states.
    """

    candidate: BackupCandidate
    loop: ClosedLoop
    settling_steps: int

    @property
    def horizon(self) -> int:
        return HORIZON_FACTOR * self.settling_steps


@dataclass(frozen=True)
class _Ellipsoid:
    """Its level sets are |whitening @ (error - center)| = level. `axes` inverts `whitening`."""

    center: Floats
    axes: Floats
    whitening: Floats

    def compute_levels(self, errors: Floats) -> Floats:
        return np.asarray(np.linalg.norm((errors - self.center) @ self.whitening.T, axis=1))


def _create_ellipsoid(center: Floats, entries: Ints, scales: Floats, scaled_covariance: Floats) -> _Ellipsoid:
    """Return an ellipsoid in the error's `entries`, which `scaled_covariance` describes in units of `scales`."""
    cholesky_factor = np.linalg.cholesky(scaled_covariance)
    axes = np.zeros((len(center), len(entries)))
    axes[entries] = scales[:, None] * cholesky_factor
    whitening = np.zeros((len(entries), len(center)))
    whitening[:, entries] = np.linalg.inv(cholesky_factor) / scales
    return _Ellipsoid(center, axes, whitening)


class _TerminalSetFitter:
    def __init__(self, problem: SynthesisProblem, candidate: BackupCandidate) -> None:
        self._problem = problem
        self._candidate = candidate
        self._point = candidate.point
        self._loop = candidate.loop
        error_scales = self._point.get_error_scales(problem)
        self._entries = np.flatnonzero(error_scales)
        self._scales = error_scales[self._entries]
        self._samples = self._point.sample_states(problem, problem.scale_count(SHAPE_SAMPLE_COUNT))
        self._scenarios = worsen_faults(problem.sample_scenarios(SCENARIO_COUNT, MIN_SETTLING_STEPS // 2))
        self._settling_steps = self._measure_settling_steps()
        self._scenarios = worsen_faults(problem.sample_scenarios(SCENARIO_COUNT, self._settling_steps))

    def _simulate(self, samples: StateSamples, steps: int | Ints, indices: Ints | None = None) -> tuple[Bools, Floats]:
        """Run the law for exactly `steps` steps. Returns whether each row stayed safe, and its last error."""
        outcomes, errors = simulate_backup(
            self._problem, self._loop, self._scenarios, samples, (steps, steps), scenario_indices=indices
        )
        return outcomes != LEFT_SAFE_SET, errors

    def _measure_settling_steps(self) -> int:
        """Return the first of a doubling sequence of step counts at which the states' spread is near its limit."""
        samples = StateSamples(*(values[::4].copy() for values in self._samples))
        max_steps = get_max_hold_steps(self._problem)
        step_counts = [1, *(MIN_SETTLING_STEPS << np.arange((max_steps // MIN_SETTLING_STEPS).bit_length())).tolist()]
        is_safe, _ = self._simulate(samples, step_counts[-1])
        if not is_safe.any():
            return MIN_SETTLING_STEPS
        fields = np.flatnonzero(self._point.is_regulated)
        spreads = []
        for step_count in step_counts:
            errors = self._simulate(samples, step_count)[1][is_safe][:, fields] / self._point.scales[fields]
            spreads.append(np.linalg.norm(errors.std(axis=0)))
        is_settled = np.array(spreads[1:]) <= spreads[-1] + SETTLED_FRACTION * abs(spreads[0] - spreads[-1])
        return int(step_counts[1 + is_settled.argmax()])

    def _list_shapes(self) -> list[_Ellipsoid]:
        is_safe, steady_errors = self._simulate(self._samples, 2 * self._settling_steps)
        if is_safe.sum() < 2:
            return []
        transient_steps = np.rint(self._settling_steps ** self._problem.rng.random(len(is_safe))).astype(np.int64)
        _, transient_errors = self._simulate(self._samples, transient_steps)
        center = np.zeros(steady_errors.shape[1])
        center[self._entries] = np.quantile(steady_errors[is_safe][:, self._entries], [0.02, 0.98], axis=0).mean(axis=0)
        transient, steady = (
            (errors[is_safe] - center)[:, self._entries] / self._scales for errors in (transient_errors, steady_errors)
        )
        shapes = []
        for weight in STEADY_STATE_WEIGHTS:
            covariance = (transient.T @ transient + weight * steady.T @ steady) / (len(steady) * (1 + weight))
            covariance += COVARIANCE_RIDGE * np.eye(len(covariance))
            shapes.append(_create_ellipsoid(center, self._entries, self._scales, covariance))
        return shapes

    def _bound_axes(self, shape: _Ellipsoid, radius: float) -> _Ellipsoid:
        """Return `shape` at `radius` as a unit ellipsoid. An axis far beyond the safe set could not be sampled well."""
        whitening = shape.whitening[:, self._entries] * self._scales / radius
        precision = whitening.T @ whitening + np.eye(len(whitening)) / (len(whitening) * MAX_AXIS_LENGTH**2)
        return _create_ellipsoid(shape.center, self._entries, self._scales, np.linalg.inv(precision))

    def _pull_into_safe_set(self, shape: _Ellipsoid, vectors: Floats, free_values: Floats) -> Floats:
        """Shorten each vector whose state lacks the margin to about the boundary, where failures are likeliest."""
        rows = np.flatnonzero(np.isinf(self._create_samples(shape, vectors, free_values)[1]))
        fractions = np.zeros((len(rows), 1))
        for bisection in range(1, BOUNDARY_BISECTION_COUNT + 1):
            trial_fractions = fractions + 0.5**bisection
            _, levels = self._create_samples(shape, trial_fractions * vectors[rows], free_values[rows])
            fractions = np.where(np.isfinite(levels)[:, None], trial_fractions, fractions)
        pulled_vectors = vectors.copy()
        pulled_vectors[rows] *= fractions
        return pulled_vectors

    def _create_samples(self, shape: _Ellipsoid, vectors: Floats, free_values: Floats) -> tuple[StateSamples, Floats]:
        """Return the samples at these whitened errors, and their levels: infinite for one that lacks the margin."""
        samples = self._point.create_samples(self._problem, shape.center + vectors @ shape.axes.T, free_values)
        _, errors = evaluate_backup_law(self._loop, *samples)
        displacements = TERMINAL_MARGIN_FACTOR * self._loop.margins * errors[:, : free_values.shape[1]]
        offsets: tuple[float | Floats, ...] = 0, displacements, *TERMINAL_MARGIN_FACTOR * self._loop.margin_offsets
        probes = [(samples.states + offset).clip(*self._loop.field_limits) for offset in offsets]
        has_margin = np.all([self._problem.model.compute_margins(probe) >= 0 for probe in probes], axis=0)
        return samples, np.where(has_margin, shape.compute_levels(errors), np.inf)

    def _sample_vectors(self, radii: Floats) -> Floats:
        directions = self._problem.rng.normal(size=(len(radii), len(self._entries)))
        return np.asarray(directions * (radii / np.linalg.norm(directions, axis=1))[:, None])

    def _find_lowest_failure(self, shape: _Ellipsoid, vectors: Floats, free_values: Floats, indices: Ints) -> float:
        """Search from these starts for the lowest level at which the law leaves the safe set; infinite if none does."""
        problem = self._problem
        rng = problem.rng
        child_count = problem.scale_count(DESCENT_SAMPLE_COUNT)
        lowest_level = np.inf
        for _ in range(DESCENT_ROUNDS):
            samples, levels = self._create_samples(shape, vectors, free_values)
            is_safe, _ = self._simulate(samples, self._settling_steps * 3 // 2, indices)
            failed_rows = np.flatnonzero(~is_safe & np.isfinite(levels))
            if not len(failed_rows):
                break
            parents = failed_rows[np.argsort(levels[failed_rows], kind="stable")[:DESCENT_PARENT_COUNT]]
            lowest_level = min(lowest_level, levels[parents[0]])
            rows = np.concatenate([parents, rng.choice(parents, child_count)])
            is_child = np.arange(len(rows)) >= len(parents)
            radii = np.linalg.norm(vectors[rows], axis=1)
            mutations = self._sample_vectors(radii * rng.uniform(0, 0.5, len(rows)) * is_child)
            vectors = (vectors[rows] + mutations) * (1 - rng.uniform(0, 0.5, (len(rows), 1)) ** 2 * is_child[:, None])
            is_redrawn = is_child & (rng.random(len(rows)) < 0.3)
            indices = np.where(is_redrawn, rng.integers(SCENARIO_COUNT, size=len(rows)), indices[rows])
            is_redrawn = is_child & (rng.random(len(rows)) < 0.2)
            redrawn_values = self._point.sample_free_values(problem, len(rows))
            free_values = np.where(is_redrawn[:, None], redrawn_values, free_values[rows])
        return float(lowest_level)

    def _sample_starts(self, radii: Floats) -> tuple[Floats, Floats, Ints]:
        free_values = self._point.sample_free_values(self._problem, len(radii))
        return self._sample_vectors(radii), free_values, self._problem.rng.integers(SCENARIO_COUNT, size=len(radii))

    def _is_at_rest(self, samples: StateSamples, indices: Ints) -> bool:
        """Return whether every row stops moving, as under a law that brakes to a halt wherever it is."""
        step_count = (1 + HORIZON_FACTOR) * self._settling_steps
        _, errors = self._simulate(samples, step_count, indices)
        _, later_errors = self._simulate(samples, step_count + REST_STEPS, indices)
        return bool((np.abs(later_errors - errors)[:, self._entries] <= REST_TOLERANCE * self._scales).all())

    def _verify(self, shape: _Ellipsoid) -> TerminalDesign | None:
        """Shrink the set until the law is safe from new samples of it, and require that it returns from them all."""
        problem = self._problem
        sample_count = problem.scale_count(VERIFICATION_SAMPLE_COUNT)
        radius = 1.0
        for _ in range(VERIFICATION_ROUNDS):
            loop = self._loop._replace(terminal_center=shape.center, terminal_factor=shape.whitening / radius)
            design = TerminalDesign(self._candidate, loop, self._settling_steps)
            radii = radius * problem.rng.uniform(0, 3, sample_count).clip(max=1 - 1e-9)
            vectors, free_values, indices = self._sample_starts(radii)
            vectors = self._pull_into_safe_set(shape, vectors, free_values)
            samples, levels = self._create_samples(shape, vectors, free_values)
            step_range = self._settling_steps, self._settling_steps + design.horizon
            outcomes, _ = simulate_backup(problem, loop, self._scenarios, samples, step_range, scenario_indices=indices)
            is_inside = levels <= radius
            has_failed = is_inside & (outcomes == LEFT_SAFE_SET)
            if not has_failed.any():
                is_absent = is_inside & (outcomes != RECOVERED)
                absent_samples = StateSamples(*(values[is_absent] for values in samples))
                holds = is_absent.sum() < is_inside.sum() / 2 and self._is_at_rest(absent_samples, indices[is_absent])
                return design if holds else None
            failures = vectors[has_failed], free_values[has_failed], indices[has_failed]
            radius = RADIUS_FACTOR * min(levels[has_failed].min(), self._find_lowest_failure(shape, *failures))
        return None

    def fit_design(self) -> TerminalDesign | None:
        _, sample_errors = evaluate_backup_law(self._loop, *self._samples)
        sized_shapes = []
        for shape in self._list_shapes():
            levels = shape.compute_levels(sample_errors)
            radii = levels.max() * 100 ** -self._problem.rng.random(self._problem.scale_count(SEARCH_SAMPLE_COUNT))
            radius = min(levels.max(), RADIUS_FACTOR * self._find_lowest_failure(shape, *self._sample_starts(radii)))
            log_volume = len(self._entries) * np.log(radius) + np.linalg.slogdet(shape.axes[self._entries])[1]
            sized_shapes.append(((levels <= radius).sum(), log_volume, shape, radius))
        sized_shapes.sort(key=lambda sized_shape: sized_shape[:2], reverse=True)
        designs = (self._verify(self._bound_axes(shape, radius)) for _, _, shape, radius in sized_shapes)
        return next((design for design in designs if design), None)


def fit_terminal_set(problem: SynthesisProblem, candidate: BackupCandidate) -> TerminalDesign | None:
    """Return the largest terminal set found for `candidate`, or None if the law holds none under the uncertainty."""
    return _TerminalSetFitter(problem, candidate).fit_design()
