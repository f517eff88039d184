"""Finds equilibria deep inside the safe set, about which a backup law can be designed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lunar_pilot.core.jit import compile_kernel
from lunar_pilot.core.records import Bools, Floats, Ints
from lunar_pilot.shield.plant.problem import StateSamples, SynthesisProblem
from lunar_pilot.shield.plant.rollouts import ClosedLoop, copy_values, evaluate_backup_law
from lunar_pilot.teachers.plant.model import PlantModel
from lunar_pilot.teachers.plant.native import call_native

MAX_EXTENT = 100.0  # in spreads; a field that is safe this far out counts as unbounded
MAX_SCALE = 10.0  # in spreads
MAX_HOLD_STEPS = 512
MAX_KNOT_COUNT = 2048
EXOGENOUS_KNOT_COUNT = 17
APPROACH_KNOT_COUNT = 64  # on the way from the nearest sample to the first knot
EPISODE_TRAVEL_FACTOR = 1.5  # a running field is covered for this multiple of an episode's mean travel
INITIAL_RANGE_PADDING = 0.1  # and from this fraction of its sampled initial range before that range
MIN_SINGULAR_VALUE_RATIO = 0.05  # weaker directions in the effects of discrete actions get no input
RANDOM_GUESS_COUNT = 3
OBSTACLE_SAMPLE_COUNT = 4096
# Least-squares weights of an equilibrium, all on quantities divided by their scales.
EQUILIBRIUM_WEIGHT = 1e3
UNCONSTRAINED_FIELD_WEIGHT = 0.1  # relative to a constrained field's distance from its guess
INPUT_WEIGHT = 0.3
DIFFERENCE_STEP = 1e-3  # in scales
GAUSS_NEWTON_STEPS = 12


@dataclass(frozen=True)
class InputSpace:
    """Actions as vectors on which a linear law can act.

    Attributes:
        action_inputs: Each discrete action's input, shape (action_count, input_size). No rows for continuous actions.
        bounds: The low and high input, shape (2, input_size).
    """

    action_inputs: Floats
    bounds: Floats

    @cached_property
    def scales(self) -> Floats:
        return np.maximum(np.ptp(self.bounds, axis=0) / 2, 1e-12)

    def predict_states(self, problem: SynthesisProblem, states: Floats, inputs: Floats) -> Floats:
        """Apply `step` at the nominal strengths. An input between discrete actions mixes their next states."""
        model = problem.model
        if model.spec.is_continuous:
            return model.predict_states(states, inputs, problem.nominal_strengths)
        weights = 1 / len(self.action_inputs) + inputs @ np.linalg.pinv(self.action_inputs)
        next_states = np.zeros_like(states)
        for action, action_weights in zip(model.action_table, weights.T, strict=True):
            next_states += action_weights[:, None] * model.predict_states(states, action, problem.nominal_strengths)
        return next_states


def build_input_space(problem: SynthesisProblem, state: Floats) -> InputSpace:
    """Discrete actions are embedded by their effects on `state`, so that their order and values do not matter."""
    model = problem.model
    spec = model.spec
    if spec.is_continuous:
        return InputSpace(np.empty((0, model.action_size)), np.array([spec.action_low, spec.action_high], float))
    if spec.backup:
        values = spec.action_low + model.action_table if spec.action_values is None else spec.action_values
        action_inputs = np.array(values, float).reshape(len(values), -1)
    else:
        states = np.tile(state, (len(model.action_table), 1))
        next_states = model.predict_states(states, model.action_table, problem.nominal_strengths)
        effects = np.nan_to_num(next_states - states) / problem.roles.spreads * problem.roles.is_relevant
        directions, singular_values, _ = np.linalg.svd(effects - effects.mean(axis=0), full_matrices=False)
        input_size = max(1, int((singular_values > MIN_SINGULAR_VALUE_RATIO * singular_values[0]).sum()))
        action_inputs = np.ascontiguousarray(directions[:, :input_size])
    return InputSpace(action_inputs, np.array([action_inputs.min(axis=0), action_inputs.max(axis=0)]))


@dataclass(frozen=True)
class OperatingPoint:
    """A reference for the backup law: one state and input, or a table of them along a scheduling field.

    Attributes:
        input_space: The meaning of its inputs.
        is_regulated: Whether the backup law must hold each field near its reference, shape (field_count,).
        scales: The size of a large error in each field, shape (field_count,).
        free_ranges: The low and high value for which each other field is covered, shape (2, field_count).
        schedule_field: The index of the scheduling field; 0 if there is none.
        knots: Its evenly spaced values, shape (knot_count,).
        references: A state and then an input at each knot, shape (knot_count, field_count + input_size).
        has_obstacles: Whether some lines from the reference to safe states leave the safe set.
    """

    input_space: InputSpace
    is_regulated: Bools
    scales: Floats
    free_ranges: Floats
    schedule_field: int
    knots: Floats
    references: Floats
    has_obstacles: bool = False

    def create_loop(self, problem: SynthesisProblem) -> ClosedLoop:
        """Return the loop with the user's backup, or else with the constant reference input, and no terminal set."""
        model = problem.model
        input_size = len(self.input_space.scales)
        error_size = len(self.scales) + model.spec.delay_steps * input_size
        is_offset = self.is_regulated & problem.roles.is_constrained & self.has_obstacles
        offsets = np.diag(problem.safe_set_margin * self.scales)[is_offset]
        return ClosedLoop(
            **get_addresses(model),
            backup_strengths=problem.nominal_strengths,
            action_table=np.empty((0, model.action_size)) if model.spec.is_continuous else model.action_table,
            action_inputs=self.input_space.action_inputs,
            input_bounds=self.input_space.bounds,
            references=self.references,
            schedule_field=self.schedule_field,
            schedule_start=float(self.knots[0]),
            schedule_rate=float(1 / (self.knots[1] - self.knots[0])) if len(self.knots) > 1 else 0.0,
            gain=np.zeros((input_size, error_size)),
            error_limits=np.full(error_size, np.finfo(float).max),
            margins=np.where(self.is_regulated, problem.safe_set_margin, 0.0),
            margin_offsets=np.vstack([offsets, -offsets]),
            field_limits=problem.roles.limits,
            jump_fields=problem.jump_fields,
            terminal_center=np.zeros(error_size),
            terminal_factor=np.zeros((0, error_size)),
        )

    def get_error_scales(self, problem: SynthesisProblem) -> Floats:
        """Return the scale of each entry of an error, with 0 for fields that are not regulated."""
        queue_scales = np.tile(self.input_space.scales, problem.model.spec.delay_steps)
        return np.concatenate([self.scales * self.is_regulated, queue_scales])

    def create_samples(self, problem: SynthesisProblem, errors: Floats, free_values: Floats) -> StateSamples:
        """Return the states and queues that have `errors`. Fields that are not regulated come from `free_values`."""
        row_count, field_count = free_values.shape
        order = slice(None, None, -1 if self.knots[-1] < self.knots[0] else 1)
        positions = free_values[:, self.schedule_field]
        references = np.column_stack(
            [np.interp(positions, self.knots[order], column[order]) for column in self.references.T]
        )
        states = np.where(self.is_regulated, references[:, :field_count] + errors[:, :field_count], free_values)
        states = states.clip(*problem.roles.limits)
        queue_shape = row_count, problem.model.spec.delay_steps, len(self.input_space.scales)
        inputs = references[:, None, field_count:] + errors[:, field_count:].reshape(queue_shape)
        if problem.model.spec.is_continuous:
            return StateSamples(states, inputs.clip(*self.input_space.bounds))
        action_inputs = self.input_space.action_inputs
        nearest_indices = ((action_inputs**2).sum(axis=1) - 2 * inputs @ action_inputs.T).argmin(axis=2)
        return StateSamples(states, problem.model.action_table[nearest_indices])

    def sample_free_values(self, problem: SynthesisProblem, count: int) -> Floats:
        return problem.rng.uniform(self.free_ranges[0], self.free_ranges[1], (count, len(self.scales)))

    def sample_states(self, problem: SynthesisProblem, count: int) -> StateSamples:
        """Draw about `count` safe states: the environment's own, and others with a few fields moved across the set."""
        rng = problem.rng
        visited = rng.choice(problem.samples.states, count)
        visited[: count // 4] = rng.choice(problem.initial_states, count // 4)
        queues = problem.sample_actions(count, problem.model.spec.delay_steps)
        _, errors = evaluate_backup_law(self.create_loop(problem), visited, queues)
        is_moved = rng.random(visited.shape) < 1.5 / max(int(self.is_regulated.sum()), 1)
        is_moved[rng.random(count) < 0.4] = False
        field_errors = errors[:, : len(self.scales)]
        field_errors[is_moved] = (self.scales * rng.uniform(-1, 1, visited.shape))[is_moved]
        states = self.create_samples(problem, errors, visited).states
        is_safe = problem.model.compute_margins(states) >= 0
        return StateSamples(states[is_safe], queues[is_safe])

    def linearize_model(self, problem: SynthesisProblem) -> tuple[Floats, Floats]:
        """Return the matrices A and B at the middle knot, for states and inputs that are divided by their scales."""
        field_count = len(self.scales)
        variables = np.arange(self.references.shape[1])
        jacobian = _compute_jacobians(problem, self, self.references[None, len(self.knots) // 2], variables)[0]
        return jacobian[:, :field_count], jacobian[:, field_count:]


def get_addresses(model: PlantModel) -> dict[str, Any]:
    """Return the fields of a `ClosedLoop` that are valid only in this process."""
    return {
        "step_address": model.get_function("step").address,
        "safe_address": model.get_function("safe").address,
        "backup_address": model.get_function("backup").address if model.spec.backup else 0,
    }


def get_max_hold_steps(problem: SynthesisProblem) -> int:
    """Return the longest settling time that the synthesis looks for."""
    return int(np.clip(problem.model.spec.max_episode_steps, 32, MAX_HOLD_STEPS))


@compile_kernel
def _measure_extent(safe_address: int, state: Floats, field: int, step: float) -> float:
    """Return how many times `step` can be added to `field` with the state staying safe, up to MAX_EXTENT."""
    probe = state.copy()
    safe_count = 0.0
    unsafe_count = MAX_EXTENT
    while unsafe_count - safe_count > 1e-3 * safe_count + 1e-6:
        count = min(1.2 * safe_count + 0.01, (safe_count + unsafe_count) / 2)
        probe[field] = state[field] + count * step
        if call_native(safe_address, probe, probe, probe, probe) >= 0:
            safe_count = count
        else:
            unsafe_count = count
    return MAX_EXTENT if unsafe_count == MAX_EXTENT else safe_count


@compile_kernel
def _center_states(
    safe_address: int, start: Floats, fields: Ints, spreads: Floats, schedule_field: int, knots: Floats
) -> tuple[Floats, Floats]:
    """Move `fields` to the middle of the safe set at each knot, starting from the previous knot's result.

    Returns:
        The states, and each field's distance to the nearer boundary. Both have shape (knot_count, field_count).
    """
    state = start.copy()
    states = np.empty((len(knots), len(start)))
    clearances = np.zeros((len(knots), len(start)))
    for knot in range(len(knots)):
        state[schedule_field] = knots[knot]
        for _ in range(4 if knot == 0 else 1):
            for field in fields:
                below = _measure_extent(safe_address, state, field, -spreads[field])
                above = _measure_extent(safe_address, state, field, spreads[field])
                shift = (above - below) / 2
                if max(below, above) == MAX_EXTENT:  # With one boundary, keep one spread away from it.
                    shift = max(1 - below, 0.0) - max(1 - above, 0.0)
                state[field] += shift * spreads[field]
                clearances[knot, field] = min(below + shift, above - shift) * spreads[field]
        copy_values(state, states[knot])
    return states, clearances


def _compute_jacobians(problem: SynthesisProblem, point: OperatingPoint, references: Floats, variables: Ints) -> Floats:
    """Differentiate the next state by `variables`, in scaled units. Shape (knot_count, field_count, variable_count)."""
    field_count = len(point.scales)
    steps = DIFFERENCE_STEP * np.diag(np.concatenate([point.scales, point.input_space.scales]))[variables]
    probes = (references[:, None] + np.array([steps, -steps])[:, None]).reshape(-1, references.shape[1])
    next_states = point.input_space.predict_states(problem, probes[:, :field_count], probes[:, field_count:])
    above, below = next_states.reshape(2, len(references), len(variables), field_count)
    return np.nan_to_num((above - below) / (2 * DIFFERENCE_STEP * point.scales)).transpose(0, 2, 1)


def _solve_equilibria(problem: SynthesisProblem, guess: OperatingPoint) -> OperatingPoint:
    """Move each reference to the nearest equilibrium by Gauss-Newton. A scheduled one must follow its table."""
    field_count = len(guess.scales)
    input_space = guess.input_space
    fields = np.flatnonzero(guess.is_regulated)
    variables = np.concatenate([fields, field_count + np.arange(len(input_space.scales))])
    scales = np.concatenate([guess.scales, input_space.scales])[variables]
    field_weights = np.where(problem.roles.is_constrained[fields], 1.0, UNCONSTRAINED_FIELD_WEIGHT)
    prior_weights = np.concatenate([field_weights, np.full(len(input_space.scales), INPUT_WEIGHT)]) ** 2
    references = guess.references.copy()
    changes = np.zeros((len(references), len(fields)))
    for iteration in range(GAUSS_NEWTON_STEPS):
        states = references[:, :field_count]
        next_states = input_space.predict_states(problem, states, references[:, field_count:])
        # Updating the table's slope at every iteration would amplify its rounding errors.
        if len(references) > 1 and iteration % (GAUSS_NEWTON_STEPS // 3) == 0:
            travel = (next_states - states)[:, [guess.schedule_field]]
            changes = np.nan_to_num(travel) * np.gradient(states[:, fields], guess.knots, axis=0)
        residuals = np.nan_to_num((next_states - states)[:, fields] - changes) / guess.scales[fields]
        jacobians = _compute_jacobians(problem, guess, references, variables)[:, fields]
        jacobians -= np.eye(len(fields), len(variables))
        weighted = EQUILIBRIUM_WEIGHT**2 * jacobians.transpose(0, 2, 1)
        offsets = (references - guess.references)[:, variables] / scales
        gradients = weighted @ residuals[..., None] + (prior_weights * offsets)[..., None]
        updates = np.linalg.solve(weighted @ jacobians + np.diag(prior_weights), gradients)[..., 0]
        updates /= np.maximum(1, 2 * np.abs(updates).max(axis=1, keepdims=True))
        references[:, variables] -= updates * scales
        references[:, field_count:] = references[:, field_count:].clip(*input_space.bounds)
    return replace(guess, references=references)


def _get_free_ranges(problem: SynthesisProblem) -> Floats:
    """Extend the sampled range of each running field by the distance that an episode can cover."""
    travel = EPISODE_TRAVEL_FACTOR * problem.model.spec.max_episode_steps * problem.roles.running_rates
    padding = INITIAL_RANGE_PADDING * np.ptp(problem.initial_states, axis=0) * np.sign(travel)
    states = np.vstack([problem.field_ranges, problem.initial_states - padding, problem.initial_states + travel])
    return np.array([states.min(axis=0), states.max(axis=0)])


def _list_knots(problem: SynthesisProblem, field: int, free_ranges: Floats) -> Floats:
    """Return a scheduling field's knots. Those of a running field extend past its range, for rollouts from its end."""
    rate = problem.roles.running_rates[field]
    if not rate:
        return np.linspace(free_ranges[0, field], free_ranges[1, field], EXOGENOUS_KNOT_COUNT)
    first, last = free_ranges[:, field] if rate > 0 else free_ranges[::-1, field]
    last += 4 * rate * get_max_hold_steps(problem)
    return np.linspace(first, last, int(np.clip((last - first) / rate, 2, problem.scale_count(MAX_KNOT_COUNT))))


def _detect_obstacles(problem: SynthesisProblem, point: OperatingPoint) -> bool:
    """Return whether a state between a sampled safe one and the reference is unsafe."""
    states, queues = point.sample_states(problem, problem.scale_count(OBSTACLE_SAMPLE_COUNT))
    _, errors = evaluate_backup_law(point.create_loop(problem), states, queues)
    inner_states = point.create_samples(problem, errors * problem.rng.random((len(errors), 1)), states).states
    return bool((problem.model.compute_margins(inner_states) < 0).any())


def _center_operating_point(
    problem: SynthesisProblem, is_regulated: Bools, schedule_field: int | None
) -> OperatingPoint:
    """Return the middle of the safe set with the middle input. It need not be an equilibrium."""
    roles = problem.roles
    states = problem.samples.states
    free_ranges = _get_free_ranges(problem)
    fields = np.flatnonzero(is_regulated & roles.is_constrained)
    safe_address = problem.model.get_function("safe").address
    if schedule_field is None:
        start = states[(np.abs(states - np.median(states, axis=0)) / roles.spreads).sum(axis=1).argmin()]
        knots = start[:1].copy()
    else:
        knots = _list_knots(problem, schedule_field, free_ranges)
        start = states[np.abs(states[:, schedule_field] - knots[0]).argmin()]
        approach = np.linspace(start[schedule_field], knots[0], APPROACH_KNOT_COUNT)
        start = _center_states(safe_address, start, fields, roles.spreads, schedule_field, approach)[0][-1]
    centers, clearances = _center_states(safe_address, start, fields, roles.spreads, schedule_field or 0, knots)
    clearance = np.median(clearances, axis=0)
    scales = np.where(clearance > 0, np.minimum(clearance, MAX_SCALE * roles.spreads), roles.spreads)
    input_space = build_input_space(problem, centers[len(knots) // 2])
    references = np.hstack([centers, np.tile(input_space.bounds.mean(axis=0), (len(knots), 1))])
    point = OperatingPoint(input_space, is_regulated, scales, free_ranges, schedule_field or 0, knots, references)
    return replace(point, has_obstacles=_detect_obstacles(problem, point))


def iterate_centers(problem: SynthesisProblem) -> Iterator[OperatingPoint]:
    """Yield the middle of the safe set for each plausible choice of regulated and scheduling fields."""
    roles = problem.roles
    is_running = roles.is_relevant & (roles.running_rates != 0)
    is_controlled = roles.is_relevant & ~roles.is_exogenous
    moves_safe_set = roles.is_exogenous & roles.is_constrained & (np.ptp(problem.field_ranges, axis=0) > 0)
    if (is_controlled & ~is_running).any():
        yield _center_operating_point(problem, is_controlled & ~is_running, None)
        for field in np.flatnonzero(is_running | moves_safe_set).tolist():
            yield _center_operating_point(problem, is_controlled & ~is_running, field)
    if is_running.any():  # It may be a distance to an obstacle, which the backup law must stop.
        yield _center_operating_point(problem, is_controlled, None)


def iterate_equilibria(problem: SynthesisProblem, center: OperatingPoint) -> Iterator[OperatingPoint]:
    """Yield distinct safe equilibria near `center` and, without a schedule, near sampled states."""
    field_count = len(center.scales)
    guesses = [center]
    if len(center.knots) == 1:
        random_states = problem.rng.choice(problem.samples.states, RANDOM_GUESS_COUNT)
        for state in (np.median(problem.samples.states, axis=0), *random_states):
            references = center.references.copy()
            references[0, :field_count] = np.where(center.is_regulated, state, references[0, :field_count])
            guesses.append(replace(center, references=references))
    found_states: list[Floats] = []
    for guess in guesses:
        point = _solve_equilibria(problem, guess)
        states = point.references[:, :field_count]
        is_new = all(np.abs((states - found) / center.scales).max() > 0.1 for found in found_states)
        if is_new and problem.model.compute_margins(states)[0] >= 0:
            found_states.append(states)
            yield point
