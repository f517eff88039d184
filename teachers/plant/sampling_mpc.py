"""MPC for continuous actions on a user's model: the cross-entropy method (CEM), then a quasi-Newton refinement.

CEM finds the best basin, and handles the discontinuous penalty outside the safe set. Its result has sampling noise,
which a student would have to average away, so projected BFGS on finite differences then converges within that basin.
That needs a smooth constraint, and `safe` may return only a truth value: see `_measure_violation`.

The samples are a fixed table and there is no warm start. An action is therefore a function of the state estimate
alone: it does not depend on the batch, on the thread count, or on the policy that reached the state.
"""

import math
from typing import NamedTuple

import numpy as np

from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.jit import clip, compile_inline, compile_kernel, run_in_threads
from lunar_pilot.core.records import Floats, ObservationBatch, PolicyOutput
from lunar_pilot.teachers.mpc import EstimatorMixin
from lunar_pilot.teachers.plant.estimator import PlantEstimator
from lunar_pilot.teachers.plant.model import UNSAFE_STEP_COST, PlantModel
from lunar_pilot.teachers.plant.native import call_native

# A plan is each actuator's value at a few knots, scaled to [-1, 1], and is linear between knots. Only the first
# action is executed, so the knots are densest at the start.
MAX_KNOT_COUNT = 6
KNOT_SPACING_EXPONENT = 3

CEM_ITERATION_COUNT = 4
CEM_SAMPLE_COUNT = 32
CEM_ELITE_COUNT = 6
INITIAL_STD = 0.8
STD_SMOOTHING = 0.3  # the weight of the previous iteration's standard deviation

BASE_BFGS_ITERATIONS = 12
BFGS_ITERATIONS_PER_VARIABLE = 2
FINITE_DIFFERENCE_STEP = 1e-6
FIRST_STEP_LENGTH = 0.2
MAX_LINE_SEARCH_STEPS = 14
LINE_SEARCH_FACTOR = 3.0
CONVERGED_STEP_LENGTH = 1e-5

# The refinement keeps plans away from the safe set's boundary by up to this fraction of the distance to the anchor.
BOUNDARY_MARGIN = 0.02
# Multiples of the unconstrained plan's cost. One BFGS run at the last weight can stop early, which makes the actions
# chatter along an active constraint, so that weight has two.
PENALTY_WEIGHTS = (0.01, 0.3, 10.0, 10.0)
MAX_PENALTY_WEIGHT = 1000.0  # for a plan that is still unsafe after those
BISECTION_COUNT = 30
NO_SAFE_FUNCTION = 0


class _Problem(NamedTuple):
    """One state's optimization problem, with its scratch arrays."""

    stage_address: int
    safe_address: int  # or NO_SAFE_FUNCTION
    anchor_state: Floats  # (field_count,): a state inside the safe set
    initial_state: Floats  # (field_count,)
    strengths: Floats  # (fault_count,)
    knot_positions: Floats  # (horizon,): each step's fractional knot index
    action_low: Floats  # (actuator_count,)
    action_high: Floats
    state: Floats
    probe_state: Floats
    action: Floats
    has_failed: Floats  # (1,): set to 1 if the user's model raises


@compile_kernel
def _write_action(problem: _Problem, plan: Floats, step_index: int) -> None:
    actuator_count = len(problem.action)
    position = problem.knot_positions[step_index]
    offset = int(position) * actuator_count
    next_offset = math.ceil(position) * actuator_count
    for actuator in range(actuator_count):
        value = plan[offset + actuator] + position % 1 * (plan[next_offset + actuator] - plan[offset + actuator])
        low = problem.action_low[actuator]
        high = problem.action_high[actuator]
        problem.action[actuator] = clip(low + (high - low) * (value + 1) / 2, low, high)


@compile_inline
def _is_safe_on_ray(problem: _Problem, fraction: float) -> bool:
    probe_state = problem.probe_state
    for index in range(len(probe_state)):
        anchor = problem.anchor_state[index]
        probe_state[index] = anchor + fraction * (1 + BOUNDARY_MARGIN) * (problem.state[index] - anchor)
    return call_native(problem.safe_address, probe_state, problem.action, problem.strengths, probe_state) >= 0


@compile_inline
def _measure_violation(problem: _Problem) -> float:
    """Return how far `problem.state` is beyond the margin, relative to the boundary's distance from the anchor.

    For a convex safe set this is continuous in the state, and it does not depend on the units of the fields.
    """
    if problem.safe_address == NO_SAFE_FUNCTION or _is_safe_on_ray(problem, 1.0):
        return 0.0
    safe_fraction = 0.0
    interval = 1.0
    for _ in range(BISECTION_COUNT):
        interval /= 2
        if _is_safe_on_ray(problem, safe_fraction + interval):
            safe_fraction += interval
    return 1 / (safe_fraction + interval) - 1


@compile_kernel
def _evaluate_plan(problem: _Problem, plan: Floats, penalty_weight: float) -> tuple[int, float]:
    """Return the number of unsafe steps, and the user's cost plus `penalty_weight` times the squared violations."""
    unsafe_count = 0
    cost = 0.0
    for index in range(len(problem.state)):
        problem.state[index] = problem.initial_state[index]
    for step_index in range(len(problem.knot_positions)):
        if problem.has_failed[0]:
            break
        _write_action(problem, plan, step_index)
        step_cost = call_native(problem.stage_address, problem.state, problem.action, problem.strengths, problem.state)
        problem.has_failed[0] = step_cost < 0
        is_unsafe = step_cost >= UNSAFE_STEP_COST
        unsafe_count += is_unsafe
        cost += step_cost - is_unsafe * UNSAFE_STEP_COST
        if penalty_weight:
            cost += penalty_weight * _measure_violation(problem) ** 2
    return unsafe_count, cost


@compile_kernel
def _run_cem(problem: _Problem, noise: Floats) -> Floats:
    """Return the best plan that CEM samples. `noise` has shape (iteration_count, sample_count, variable_count)."""
    iteration_count, sample_count, variable_count = noise.shape
    mean = np.zeros(variable_count)
    std = np.full(variable_count, INITIAL_STD)
    samples = np.empty((sample_count, variable_count))
    scores = np.empty(sample_count)
    best_plan = mean.copy()
    best_score = 0.0
    for iteration in range(iteration_count):
        for sample in range(sample_count):
            for index in range(variable_count):
                samples[sample, index] = clip(mean[index] + std[index] * noise[iteration, sample, index], -1.0, 1.0)
            unsafe_count, cost = _evaluate_plan(problem, samples[sample], 0.0)
            scores[sample] = unsafe_count * UNSAFE_STEP_COST + cost
        elites = np.argsort(scores)[:CEM_ELITE_COUNT]
        if iteration == 0 or scores[elites[0]] < best_score:
            best_plan = samples[elites[0]].copy()
            best_score = scores[elites[0]]
        for index in range(variable_count):
            total = 0.0
            square_total = 0.0
            for elite in elites:
                total += samples[elite, index]
                square_total += samples[elite, index] ** 2
            mean[index] = total / CEM_ELITE_COUNT
            elite_std = math.sqrt(max(0.0, square_total / CEM_ELITE_COUNT - mean[index] ** 2))
            std[index] = STD_SMOOTHING * std[index] + (1 - STD_SMOOTHING) * elite_std
    return best_plan


@compile_kernel
def _compute_gradient(problem: _Problem, plan: Floats, cost: float, penalty_weight: float) -> Floats:
    gradient = np.empty(len(plan))
    for index, value in enumerate(plan):
        difference = -FINITE_DIFFERENCE_STEP if value > 0 else FINITE_DIFFERENCE_STEP  # stays within the bounds
        plan[index] = value + difference
        gradient[index] = (_evaluate_plan(problem, plan, penalty_weight)[1] - cost) / difference
        plan[index] = value
    return gradient


@compile_kernel
def _compute_dot_product(first: Floats, second: Floats) -> float:
    """`np.dot` would call BLAS, whose rounding can depend on its thread count."""
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@compile_kernel
def _update_inverse_hessian(inverse_hessian: Floats, plan_change: Floats, gradient_change: Floats) -> None:
    """Apply the BFGS update in place, unless the curvature along `plan_change` is not positive."""
    curvature = _compute_dot_product(plan_change, gradient_change)
    if curvature <= 0:
        return
    product = np.array([_compute_dot_product(row, gradient_change) for row in inverse_hessian])
    scale = 1 + _compute_dot_product(gradient_change, product) / curvature
    for row in range(len(product)):
        for column in range(len(product)):
            cross_term = product[row] * plan_change[column] + plan_change[row] * product[column]
            inverse_hessian[row, column] += (scale * plan_change[row] * plan_change[column] - cross_term) / curvature


@compile_kernel
def _move_plan(plan: Floats, direction: Floats, step_size: float) -> Floats:
    moved_plan = np.empty(len(plan))
    for index in range(len(plan)):
        moved_plan[index] = clip(plan[index] + step_size * direction[index], -1.0, 1.0)
    return moved_plan


@compile_kernel
def _search_line(
    problem: _Problem, plan: Floats, direction: Floats, cost: float, penalty_weight: float
) -> tuple[float, float]:
    """Return the step size that about minimizes the cost along `direction`, and that cost. It is 0 if none is lower.

    The search brackets the minimum and fits a parabola, so on a quadratic cost BFGS ends in one iteration per variable.
    """
    # Each point is (step size, cost). The minimum is between `lower` and `upper`.
    lower = best = upper = (0.0, cost)
    step_size = 1.0
    for _ in range(MAX_LINE_SEARCH_STEPS):
        point = (step_size, _evaluate_plan(problem, _move_plan(plan, direction, step_size), penalty_weight)[1])
        if point[1] < best[1]:
            lower = best
            best = point
        else:
            upper = point
        if 0 < best[0] < upper[0]:
            break
        step_size *= 1 / LINE_SEARCH_FACTOR if upper[0] else LINE_SEARCH_FACTOR
    else:
        return best

    left_slope = (best[1] - lower[1]) / (best[0] - lower[0])
    right_slope = (upper[1] - best[1]) / (upper[0] - best[0])
    step_size = (lower[0] + best[0] - left_slope * (upper[0] - lower[0]) / (right_slope - left_slope)) / 2
    point = (step_size, _evaluate_plan(problem, _move_plan(plan, direction, step_size), penalty_weight)[1])
    return point if point[1] < best[1] else best


@compile_kernel
def _create_inverse_hessian(problem: _Problem, plan: Floats) -> Floats:
    """Return a multiple of the identity that makes the first step from `plan` FIRST_STEP_LENGTH long."""
    gradient = _compute_gradient(problem, plan, _evaluate_plan(problem, plan, 0.0)[1], 0.0)
    gradient_norm = math.sqrt(_compute_dot_product(gradient, gradient))
    return np.eye(len(plan)) * FIRST_STEP_LENGTH / (gradient_norm or 1.0)


@compile_kernel
def _run_bfgs(problem: _Problem, plan: Floats, inverse_hessian: Floats, penalty_weight: float) -> Floats:
    """Return the local minimum that projected BFGS reaches from `plan`. It updates `inverse_hessian` in place."""
    _, cost = _evaluate_plan(problem, plan, penalty_weight)
    gradient = _compute_gradient(problem, plan, cost, penalty_weight)
    for _ in range(BASE_BFGS_ITERATIONS + BFGS_ITERATIONS_PER_VARIABLE * len(plan)):
        is_free = (np.abs(plan) < 1) | (plan * gradient > 0)
        free_gradient = gradient * is_free
        direction = np.array([-_compute_dot_product(row, free_gradient) for row in inverse_hessian]) * is_free
        step_size, cost = _search_line(problem, plan, direction, cost, penalty_weight)
        next_plan = _move_plan(plan, direction, step_size)
        plan_change = next_plan - plan
        plan = next_plan
        if np.abs(plan_change).max() < CONVERGED_STEP_LENGTH:
            break
        next_gradient = _compute_gradient(problem, plan, cost, penalty_weight)
        _update_inverse_hessian(inverse_hessian, plan_change, (next_gradient - gradient) * is_free)
        gradient = next_gradient
    return plan


@compile_kernel
def _refine_plan(problem: _Problem, sampled_plan: Floats) -> Floats:
    """Return a converged plan that has no more unsafe steps than `sampled_plan`, or else `sampled_plan`."""
    inverse_hessian = _create_inverse_hessian(problem, sampled_plan)
    plan = _run_bfgs(problem, sampled_plan, inverse_hessian, 0.0)
    _, unconstrained_cost = _evaluate_plan(problem, plan, 0.0)
    if _evaluate_plan(problem, plan, 1.0)[1] == unconstrained_cost:
        return plan

    # A large penalty is ill-conditioned, so it is approached in steps.
    for relative_weight in PENALTY_WEIGHTS:
        plan = _run_bfgs(problem, plan, inverse_hessian, relative_weight * unconstrained_cost)
    if _evaluate_plan(problem, plan, 0.0)[0]:
        plan = _run_bfgs(problem, plan, inverse_hessian, MAX_PENALTY_WEIGHT * unconstrained_cost)
    max_unsafe_count, sampled_cost = _evaluate_plan(problem, sampled_plan, 0.0)
    if _evaluate_plan(problem, plan, 0.0)[0] <= max_unsafe_count:
        return plan

    # The unconstrained optimum can be in another basin, such as on the other side of an obstacle.
    inverse_hessian = _create_inverse_hessian(problem, sampled_plan)
    plan = _run_bfgs(problem, sampled_plan, inverse_hessian, PENALTY_WEIGHTS[-1] * sampled_cost)
    return plan if _evaluate_plan(problem, plan, 0.0)[0] <= max_unsafe_count else sampled_plan


@compile_kernel
def _plan_actions(
    stage_address: int,
    safe_address: int,
    anchor_state: Floats,
    knot_positions: Floats,
    action_bounds: Floats,
    noise: Floats,
    states: Floats,
    strengths: Floats,
    actions: Floats,
) -> bool:
    """Write each state's best first action to `actions`. Return False if the user's model raised."""
    for row in range(len(states)):
        problem = _Problem(
            stage_address,
            safe_address,
            anchor_state,
            states[row],
            strengths[row],
            knot_positions,
            action_bounds[0],
            action_bounds[1],
            np.empty(states.shape[1]),
            np.empty(states.shape[1]),
            actions[row],
            np.zeros(1),
        )
        _write_action(problem, _refine_plan(problem, _run_cem(problem, noise)), 0)
        if problem.has_failed[0]:
            return False
    return True


def _compute_knot_positions(horizon: int) -> Floats:
    """Return each step's fractional knot index, shape (horizon,)."""
    knot_indices = np.arange(min(horizon, MAX_KNOT_COUNT))
    fractions = np.linspace(0, 1, len(knot_indices)) ** KNOT_SPACING_EXPONENT
    knot_steps = knot_indices + np.rint(fractions * (horizon - len(knot_indices)))
    return np.interp(np.arange(horizon), knot_steps, knot_indices)


def _sample_noise(knot_count: int, actuator_count: int) -> Floats:
    """Return antithetic samples that are correlated over time, shape (iterations, samples, variable_count)."""
    rng = make_rng("sampling_mpc")
    shape = (CEM_ITERATION_COUNT, CEM_SAMPLE_COUNT // 2)
    constant_noise = rng.standard_normal((*shape, 1, actuator_count))
    noise = (constant_noise + rng.standard_normal((*shape, knot_count, actuator_count))) / math.sqrt(2)
    return np.concatenate([noise, -noise], axis=1).reshape(CEM_ITERATION_COUNT, CEM_SAMPLE_COUNT, -1)


class SamplingMpc(EstimatorMixin):
    """Minimizes the sum of `cost` over `horizon` steps of `step`, with as few steps outside `safe` as it can find."""

    def __init__(self, model: PlantModel, horizon: int) -> None:
        super().__init__(PlantEstimator(model, compensates_delay=True))
        self._model = model
        self._action_bounds = np.array([model.spec.action_low, model.spec.action_high], dtype=float)
        self._knot_positions = _compute_knot_positions(horizon)
        self._noise = _sample_noise(min(horizon, MAX_KNOT_COUNT), model.action_size)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        """Return actions of shape (batch_size, actuator_count), within the actuators' bounds."""
        state_estimates = self.estimator.estimate_state(batch)
        states, strengths = map(np.ascontiguousarray, np.hsplit(state_estimates, [batch.observation.shape[1]]))
        actions = np.empty((len(states), self._model.action_size))
        spec = self._model.spec
        # Both functions compile here, before the threads start.
        self._model.get_function("stage")
        safe_address = self._model.get_function("safe").address if spec.safe else NO_SAFE_FUNCTION
        constants = (safe_address, spec.example_state, self._knot_positions, self._action_bounds, self._noise)

        def plan_slice(rows: slice) -> None:
            self._model.run_planner(
                lambda address: _plan_actions(address, *constants, states[rows], strengths[rows], actions[rows])
            )

        run_in_threads(plan_slice, len(states))
        self._model.raise_pending_interrupt()
        return PolicyOutput(actions)
