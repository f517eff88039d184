"""Recursive least squares (RLS), and the base class of every onboard state estimator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lunar_pilot.core.jit import clip, compile_kernel
from lunar_pilot.core.records import Floats, Ints, ObservationBatch, Transition


class ParameterPrior(NamedTuple):
    """What is known about one estimated parameter before an episode starts."""

    initial_value: float
    lower_bound: float
    upper_bound: float
    initial_variance: float
    # Forgetting inflates the variance of a parameter that no action excites, until one sample can destabilize it.
    max_variance: float = math.inf


_INITIAL_VALUE, _LOWER_BOUND, _UPPER_BOUND, _INITIAL_VARIANCE, _MAX_VARIANCE = range(len(ParameterPrior._fields))


@compile_kernel
def update_rls(
    parameters: Floats,
    covariance: Floats,
    regressors: Floats | tuple[float, ...],
    measurement: float,
    forgetting_factor: float,
) -> None:
    """Update an estimate in place from one sample of `measurement = regressors @ parameters + noise`.

    Args:
        parameters: Shape (parameter_count,). Pass a slice to update one independent group of parameters.
        covariance: Shape (parameter_count, parameter_count), relative to the noise variance.
        regressors: Length parameter_count.
        measurement: The measured value.
        forgetting_factor: In (0, 1]. It multiplies the weight of all earlier samples.
    """
    parameter_count = len(parameters)
    cross_covariance = np.zeros(parameter_count)
    innovation = measurement
    innovation_variance = forgetting_factor
    for row in range(parameter_count):
        for column in range(parameter_count):
            cross_covariance[row] += covariance[row, column] * regressors[column]
        innovation_variance += regressors[row] * cross_covariance[row]
        innovation -= regressors[row] * parameters[row]
    for row in range(parameter_count):
        parameters[row] += cross_covariance[row] * innovation / innovation_variance
        for column in range(parameter_count):
            reduction = cross_covariance[row] * cross_covariance[column] / innovation_variance
            covariance[row, column] = (covariance[row, column] - reduction) / forgetting_factor


@compile_kernel
def apply_parameter_bounds(parameters: Floats, covariance: Floats, priors: Floats) -> None:
    """Clip each parameter to its bounds and its variance to its maximum, in place.

    Args:
        parameters: Shape (parameter_count,).
        covariance: Shape (parameter_count, parameter_count). Correlations are preserved.
        priors: The matching rows of `StateEstimator.priors`, shape (parameter_count, 5).
    """
    for row in range(len(parameters)):
        parameters[row] = clip(parameters[row], priors[row, _LOWER_BOUND], priors[row, _UPPER_BOUND])
        if covariance[row, row] > priors[row, _MAX_VARIANCE]:
            scale = math.sqrt(priors[row, _MAX_VARIANCE] / covariance[row, row])
            for column in range(len(parameters)):
                covariance[row, column] *= scale
                covariance[column, row] *= scale


@compile_kernel
def update_rls_batch(
    parameters: Floats,
    covariances: Floats,
    priors: Floats,
    env_indices: Ints,
    regressors: Floats,
    measurements: Floats,
    forgetting_factor: float,
) -> None:
    """Update the selected episodes in place from one vector measurement each, then apply the bounds.

    Args:
        parameters: `StateEstimator.parameters`.
        covariances: `StateEstimator.covariances`.
        priors: `StateEstimator.priors`.
        env_indices: The episodes to update, shape (batch_size,).
        regressors: Shape (batch_size, measurement_size, parameter_count).
        measurements: Shape (batch_size, measurement_size).
        forgetting_factor: Applied once per call.
    """
    for batch_index, env_index in enumerate(env_indices):
        for component in range(measurements.shape[1]):
            update_rls(
                parameters[env_index],
                covariances[env_index],
                regressors[batch_index, component],
                measurements[batch_index, component],
                forgetting_factor if component == 0 else 1.0,
            )
        apply_parameter_bounds(parameters[env_index], covariances[env_index], priors)


class StateEstimator(ABC):
    """Estimates each episode's state and model parameters from observations and executed actions.

    Attributes:
        priors: One `ParameterPrior` per row, shape (parameter_count, 5).
        parameters: The current estimates, shape (episode_count, parameter_count).
        covariances: Shape (episode_count, parameter_count, parameter_count).
        observations: Each episode's latest observation, shape (episode_count, observation_size).
    """

    def __init__(self, priors: Sequence[ParameterPrior]) -> None:
        # Kernels are compiled on the assumption that no value is infinite, so infinite bounds become the largest float.
        self.priors = np.nan_to_num(np.array(priors, dtype=float).reshape(-1, len(ParameterPrior._fields)))

    def reset(self, contexts: Sequence[Any]) -> None:
        """Start one episode per context from the priors."""
        episode_count = len(contexts)
        self.parameters = np.tile(self.priors[:, _INITIAL_VALUE], (episode_count, 1))
        self.covariances = np.tile(np.diag(self.priors[:, _INITIAL_VARIANCE]), (episode_count, 1, 1))
        self.observations = np.empty((episode_count, 0))

    def estimate_state(self, batch: ObservationBatch) -> Floats:
        """Return one state estimate per episode in `batch`, shape (batch_size, estimate_size)."""
        if not self.observations.size:
            self.observations = np.zeros((len(self.parameters), batch.observation.shape[1]))
            self.initialize_states(batch)
        self.observations[batch.env_indices] = batch.observation
        return self.build_state_estimates(batch)

    def observe_transition(self, transition: Transition) -> None:
        """Learn from the executed actions. Does nothing before the first call to `estimate_state`."""
        if self.observations.size:
            self.update_estimates(transition)
            self.observations[transition.env_indices] = transition.observation

    def initialize_states(self, batch: ObservationBatch) -> None:
        """Handle the first observations after `reset`. Override this to start a state filter."""
        return

    def build_state_estimates(self, batch: ObservationBatch) -> Floats:
        """Return the value of `estimate_state`. By default each row is the observation followed by the parameters."""
        return np.hstack([batch.observation, self.parameters[batch.env_indices]])

    @abstractmethod
    def update_estimates(self, transition: Transition) -> None:
        """Update `parameters` and `covariances`. `observations` still holds the values from before the transition."""
