"""Estimates the strength of each of a plant's actuators from its model and the executed actions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lunar_pilot.core.jit import compile_kernel
from lunar_pilot.core.kernel_arguments import KernelArguments
from lunar_pilot.core.records import Floats, Ints, ObservationBatch, Transition
from lunar_pilot.teachers.estimation import ParameterPrior, StateEstimator, update_rls_batch
from lunar_pilot.teachers.plant.model import PlantModel, to_action_rows
from lunar_pilot.teachers.plant.native import call_native

# The variance is relative to that of one measurement at full excitation.
STRENGTH_PRIOR = ParameterPrior(1.0, lower_bound=0.0, upper_bound=1.0, initial_variance=1e4, max_variance=1e4)
NOISY_STRENGTH_PRIOR = STRENGTH_PRIOR._replace(initial_variance=1.0, max_variance=1.0)
STRENGTH_PERTURBATION = 0.1  # for the finite difference of `step`
TARGET_STRENGTH_STD = 0.03  # under sensor noise, the averaging window grows until the estimate is this precise
WINDOW_STEP_RANGE = (5, 40)

# The observations, parameters, covariances, priors, field weights and forgetting factor.
type EstimatorArrays = tuple[Floats, Floats, Floats, Floats, Floats, float]


@compile_kernel
def _linearize_transitions(
    step_address: int,
    states: Floats,
    actions: Floats,
    strengths: Floats,
    next_states: Floats,
    field_weights: Floats,
    env_indices: Ints,
) -> tuple[Floats, Floats]:
    """Return `regressors` and `measurements` for `update_rls_batch`. Both are zero where `step` fails.

    `states` and `strengths` have one row per episode, and the other arrays one per entry of `env_indices`.
    """
    batch_size, field_count = next_states.shape
    regressors = np.zeros((batch_size, field_count, strengths.shape[1]))
    measurements = np.zeros((batch_size, field_count))
    predicted = np.empty(field_count)
    perturbed = np.empty(field_count)
    for row in range(batch_size):
        state = states[env_indices[row]].copy()
        estimates = strengths[env_indices[row]].copy()
        if call_native(step_address, state, actions[row], estimates, predicted) < 0:
            continue
        for field in range(field_count):
            measurements[row, field] = field_weights[field] * (next_states[row, field] - predicted[field])
        for fault, estimate in enumerate(estimates):
            change = -STRENGTH_PERTURBATION if estimate > 0.5 else STRENGTH_PERTURBATION
            estimates[fault] = estimate + change
            result = call_native(step_address, state, actions[row], estimates, perturbed)
            estimates[fault] = estimate
            for field in range(field_count if result >= 0 else 0):
                regressors[row, field, fault] = field_weights[field] * (perturbed[field] - predicted[field]) / change
                measurements[row, field] += regressors[row, field, fault] * estimate
    return regressors, measurements


@compile_kernel
def _store_observations(episode_observations: Floats, env_indices: Ints, observations: Floats) -> None:
    for row in range(len(env_indices)):
        for field in range(episode_observations.shape[1]):
            episode_observations[env_indices[row], field] = observations[row, field]


@compile_kernel
def _update_strengths(
    step_address: int, arguments: KernelArguments[EstimatorArrays], env_indices: Ints, actions: Floats, states: Floats
) -> None:
    """One compiled call, because for a single episode each call from Python costs more than the arithmetic."""
    observations, parameters, covariances, priors, field_weights, forgetting_factor = arguments.value
    regressors, measurements = _linearize_transitions(
        step_address, observations, actions, parameters, states, field_weights, env_indices
    )
    update_rls_batch(parameters, covariances, priors, env_indices, regressors, measurements, forgetting_factor)
    _store_observations(observations, env_indices, states)


@compile_kernel
def _build_estimates(
    episode_observations: Floats,
    parameters: Floats,
    strength_scale: float,
    env_indices: Ints,
    observations: Floats,
    estimates: Floats,
) -> None:
    _store_observations(episode_observations, env_indices, observations)
    field_count = episode_observations.shape[1]
    for row in range(len(env_indices)):
        for field in range(field_count):
            estimates[row, field] = observations[row, field]
        for fault in range(parameters.shape[1]):
            estimates[row, field_count + fault] = strength_scale * parameters[env_indices[row], fault]


class PlantEstimator(StateEstimator):
    """Recursive least squares on `step`, linearized at the current estimates.

    A state estimate is the observation, and then one strength for each of `spec.fault_names`. The strengths stay at
    1 if `step` does not take them.
    """

    def __init__(self, model: PlantModel, *, compensates_delay: bool = False) -> None:
        """With `compensates_delay`, the state is the one predicted for the step in which a new action takes effect."""
        prior = NOISY_STRENGTH_PRIOR if model.spec.noise_std.any() else STRENGTH_PRIOR
        super().__init__([prior] * len(model.spec.fault_names))
        self._model = model
        self._compensates_delay = compensates_delay

    @cached_property
    def _tuning(self) -> tuple[Floats, float]:
        """Each field's weight, scaled so that full excitation has norm 1, and the forgetting factor."""
        model = self._model
        spec = model.spec
        actions = np.array([spec.action_low, spec.action_high]) if spec.is_continuous else model.action_table
        states = np.tile(spec.example_state, (len(actions), 1))
        responses = model.predict_states(states, actions, 1.0) - model.predict_states(states, actions, 0.5)
        is_noisy = spec.noise_std.any()
        # A prediction error holds the noise of two observations.
        error_std = np.sqrt(2) * spec.noise_std.clip(min=spec.noise_std[spec.noise_std > 0].min()) if is_noisy else 1.0
        signal_to_noise = np.linalg.norm(2 * np.nan_to_num(responses) / error_std, axis=1).max() or 1.0
        window_steps = np.clip(is_noisy / (TARGET_STRENGTH_STD * signal_to_noise) ** 2, *WINDOW_STEP_RANGE)
        field_weights = np.ones(len(spec.field_names)) / (error_std * signal_to_noise)
        return field_weights, float(1 - 1 / window_steps)

    def reset(self, contexts: Sequence[Any]) -> None:
        super().reset(contexts)
        self._model.recompile_if_stale()
        spec = self._model.spec
        self._delays = np.array([getattr(context, "delay", spec.delay_steps) for context in contexts], dtype=np.int64)
        self._max_delay = int(self._delays.max(initial=0))
        # Entry j is the action of j + 1 steps ago.
        self._recent_actions = np.empty((len(contexts), self._max_delay + 1, self._model.action_size))
        self._recent_actions[:] = spec.noop_action
        self._kernel_arguments: KernelArguments[EstimatorArrays] | None = None

    def estimate_state(self, batch: ObservationBatch, strength_scale: float = 1.0) -> Floats:
        """Return shape (batch_size, field_count + fault_count), with the strengths multiplied by `strength_scale`."""
        env_indices = batch.env_indices
        states = batch.observation
        field_count = states.shape[1]
        if not self.observations.size:
            self.observations = np.zeros((len(self.parameters), field_count))
        estimates = np.empty((len(states), field_count + len(self.priors)))
        _build_estimates(self.observations, self.parameters, strength_scale, env_indices, states, estimates)
        if self._compensates_delay:
            for age in reversed(range(self._max_delay)):
                actions = self._recent_actions[env_indices, age]
                predicted = self._model.predict_states(states, actions, self.parameters[env_indices])
                is_pending = (age < self._delays[env_indices, None]) & np.isfinite(predicted)
                states = np.where(is_pending, predicted, states)
                estimates[:, :field_count] = states
        return estimates

    def _get_effective_actions(self, env_indices: Ints, actions: Floats) -> Floats:
        """Record `actions`, and return those that took effect in this step."""
        if not self._max_delay:
            return actions
        self._recent_actions[env_indices, 1:] = self._recent_actions[env_indices, :-1]
        self._recent_actions[env_indices, 0] = actions
        return self._recent_actions[env_indices, self._delays[env_indices]]

    def observe_transition(self, transition: Transition) -> None:
        if self.observations.size:
            self.update_estimates(transition)

    def update_estimates(self, transition: Transition) -> None:
        """Also stores the new observations, in the same compiled call."""
        env_indices = transition.env_indices
        actions = self._get_effective_actions(env_indices, to_action_rows(transition.action))
        if not self._model.is_adaptive:
            return
        if self._kernel_arguments is None:
            arrays = self.observations, self.parameters, self.covariances, self.priors
            self._kernel_arguments = KernelArguments((*arrays, *self._tuning))
        step = self._model.get_function("step")
        _update_strengths(step.address, self._kernel_arguments, env_indices, actions, transition.observation)
        step.raise_pending_interrupt()
