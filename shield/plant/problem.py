"""What every stage of the shield's synthesis works from, and the random states and scenarios that they test on."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np

from lunar_pilot.core.records import Floats, Ints
from lunar_pilot.shield.plant.fields import FieldRoles
from lunar_pilot.shield.plant.rollouts import NOISE_PERIOD, ClosedLoop, Scenarios, simulate_batch
from lunar_pilot.teachers.plant.model import PlantModel
from lunar_pilot.teachers.plant.spec import TransitionSamples

NOISE_BOUND_STDS = 3.0  # the simulator clips sensor noise here
INTERIOR_STRENGTH_PROBABILITY = 0.2  # that a scenario's strength lies between its two bounds
ONSET_STEPS = (1, 2, 3, 4, 5, 6, 8, 11, 16, 24)  # after the proposal takes effect
FAULT_MARGIN = 0.05  # a checked fault removes this much more than the declared one, as a fraction of its loss
# Fractions of the distance from the operating point to the boundary of the safe set, which rollouts keep clear.
UNCERTAIN_PLANT_MARGIN = 0.04
EXACT_PLANT_MARGIN = 0.004
NEGLIGIBLE_ERROR = 1e-4  # in spreads per step; float32 rounding is far below this
PYTHON_SAMPLE_DIVISOR = 8  # a model that runs in Python gets this many times fewer samples


class StateSamples(NamedTuple):
    states: Floats  # shape (sample_count, field_count)
    queues: Floats  # shape (sample_count, delay_steps, action_size)


@dataclass(frozen=True)
class SynthesisProblem:
    """A model, its measured error and its declared uncertainty.

    Attributes:
        model: The user's functions.
        samples: The environment's transitions that start in the safe set.
        roles: What each field does.
        step_error_bounds: The bound on one step's model error, shape (field_count,).
        drift_bounds: The bound on its mean over several steps, shape (field_count,).
        jump_fields: The exogenous fields that may jump to any value in their range.
        min_delay_steps: Every delay from this to `spec.delay_steps` is covered.
        rng: The one source of randomness, which makes the synthesis repeatable.
    """

    model: PlantModel
    samples: TransitionSamples
    roles: FieldRoles
    step_error_bounds: Floats
    drift_bounds: Floats
    jump_fields: Ints
    min_delay_steps: int
    rng: np.random.Generator

    @cached_property
    def nominal_strengths(self) -> Floats:
        """The middle of each fault's range. The backup law is tuned for these, and never reads an estimate."""
        return (1 + self.model.spec.worst_strengths) / 2

    @cached_property
    def scaled_errors(self) -> Floats:
        """Each field's error bound in spreads, or 0 where that is negligible."""
        scaled_errors = self.step_error_bounds / self.roles.spreads
        return np.where(scaled_errors > NEGLIGIBLE_ERROR, scaled_errors, 0.0)

    @cached_property
    def safe_set_margin(self) -> float:
        """The margin for what lies between the scenarios. With no uncertainty, there is nothing between them."""
        spec = self.model.spec
        has_declared_bounds = (spec.worst_strengths < 1).any() or spec.noise_std.any() or spec.delay_steps
        is_uncertain = has_declared_bounds or self.scaled_errors.any() or len(self.jump_fields)
        return UNCERTAIN_PLANT_MARGIN if is_uncertain else EXACT_PLANT_MARGIN

    @cached_property
    def field_ranges(self) -> Floats:
        """Each field's low and high value: as declared for a setpoint, else as sampled. Shape (2, field_count)."""
        ranges = np.array([self.samples.states.min(axis=0), self.samples.states.max(axis=0)])
        for field, bounds in self.model.spec.setpoint_bounds.items():
            ranges[:, field] = bounds
        return ranges

    @cached_property
    def initial_states(self) -> Floats:
        """The sampled first states of episodes, or all sampled states if none of those is safe."""
        is_initial = self.samples.step_indices == 0
        return self.samples.states[is_initial] if is_initial.any() else self.samples.states

    def scale_count(self, count: int) -> int:
        """Return the number of samples to use where a compiled model gets `count`."""
        is_compiled = all(self.model.get_function(name).is_compiled for name in ("step", "safe"))
        return count if is_compiled else max(1, count // PYTHON_SAMPLE_DIVISOR)

    def sample_actions(self, *shape: int) -> Floats:
        """Draw codec actions, shape (*shape, action_size). Half of the continuous values lie at a bound."""
        spec = self.model.spec
        if not spec.is_continuous:
            return self.model.action_table[self.rng.integers(len(self.model.action_table), size=shape)]
        fractions = self.rng.uniform(-0.5, 1.5, (*shape, self.model.action_size)).clip(0, 1)
        return np.asarray(spec.action_low + fractions * (spec.action_high - spec.action_low))

    def sample_scenarios(self, count: int, max_switch_step: int) -> Scenarios:
        """Draw scenarios at the bounds of the noise and the model error.

        Their faults are those of `_list_systematic_faults`, and then random ones.
        """
        rng = self.rng
        spec = self.model.spec
        fault_count = len(spec.fault_names)
        field_count = len(spec.field_names)
        count = max(count, self.count_required_scenarios())

        losses = rng.integers(2, size=(count, 2, fault_count)).astype(float)
        losses = np.where(rng.random(losses.shape) < INTERIOR_STRENGTH_PROBABILITY, rng.random(losses.shape), losses)
        switch_steps = np.rint(max_switch_step ** rng.random(count)).astype(np.int64)
        delays = rng.integers(self.min_delay_steps, spec.delay_steps + 3, count).clip(max=spec.delay_steps)
        systematic_losses, systematic_steps = self._list_systematic_faults(ONSET_STEPS)
        rows = slice(min(len(systematic_steps), max(count // 2, self.count_required_scenarios())))
        losses[rows] = systematic_losses[rows]
        switch_steps[rows] = systematic_steps[rows]
        delays[rows] = spec.delay_steps

        signs = rng.choice([-1.0, 1.0], (count, field_count))
        drift_signs = np.stack([signs, signs * rng.choice([-1, 1, 1], (count, 1))], axis=1)
        noise_bounds = NOISE_BOUND_STDS * spec.noise_std
        # Either the first observation's error persists, or each step has a new one.
        random_noise = rng.choice([-1.0, 1.0], (count, NOISE_PERIOD, field_count))
        noise_signs = np.where(rng.random((count, 1, 1)) < 0.5, -signs[:, None], random_noise)
        low, high = self.field_ranges
        return Scenarios(
            strengths=1 - losses * (1 - spec.worst_strengths),
            switch_steps=switch_steps,
            delays=delays,
            initial_offsets=signs * (noise_bounds + self.step_error_bounds - self.drift_bounds),
            drifts=drift_signs * self.drift_bounds,
            sensor_noise=noise_signs * noise_bounds,
            jump_steps=np.where(rng.random(count) < 0.75, switch_steps - 1, -1),
            jump_values=np.where(rng.random((count, field_count)) < 0.5, low, high),
        )

    def _list_systematic_faults(self, onset_steps: tuple[int, ...]) -> tuple[Floats, Ints]:
        """List the constant faults (all, each one, none), and then every worsening among them at each onset step.

        Returns:
            The fraction of each fault's worst loss in each phase, shape (count, 2, fault_count), and the switch steps.
        """
        spec = self.model.spec
        can_fail = spec.worst_strengths < 1
        corners = np.vstack([np.ones(len(can_fail)), np.eye(len(can_fail)), np.zeros(len(can_fail))]) * can_fail
        corners = np.unique(corners, axis=0)[::-1]
        worsenings = [(before, after) for before, after in permutations(corners, 2) if (before <= after).all()]
        phases = [(corner, corner) for corner in corners] + worsenings * len(onset_steps)
        switch_steps = np.repeat([1, *onset_steps], [len(corners)] + [len(worsenings)] * len(onset_steps))
        return np.array(phases), switch_steps + spec.delay_steps

    def count_required_scenarios(self) -> int:
        """Return how many of the first scenarios the shield always checks.

        They include a fault that comes one step after the proposal takes effect. That can be worse than one that is
        there already, which weakens a harmful proposal too.
        """
        return len(self._list_systematic_faults(ONSET_STEPS[:1])[0])


def worsen_faults(scenarios: Scenarios) -> Scenarios:
    """Add FAULT_MARGIN to every fault, to cover the strengths and onset times between those of the scenarios."""
    return scenarios._replace(strengths=(1 - (1 + FAULT_MARGIN) * (1 - scenarios.strengths)).clip(min=0))


def select_scenarios(scenarios: Scenarios, indices: Ints | list[int]) -> Scenarios:
    return Scenarios._make(values[indices] for values in scenarios)


def simulate_backup(
    problem: SynthesisProblem,
    loop: ClosedLoop,
    scenarios: Scenarios,
    samples: StateSamples,
    step_range: tuple[int | Ints, int | Ints],
    *,
    scenario_indices: Ints | None = None,
    first_actions: Floats | None = None,
) -> tuple[Ints, Floats]:
    """Call `simulate_batch`. `step_range` is `min_steps` and `max_steps`. By default, rows take scenarios in turn."""
    row_count = len(samples.states)
    step_ranges = np.empty((row_count, 2), np.int64)
    step_ranges[:, 0], step_ranges[:, 1] = step_range
    if scenario_indices is None:
        scenario_indices = np.arange(row_count) % len(scenarios.delays)
    if first_actions is None:
        first_actions = np.empty((0, problem.model.action_size))
    results = simulate_batch(loop, scenarios, scenario_indices, step_ranges, *samples, first_actions)
    problem.model.raise_pending_interrupt()
    return results
