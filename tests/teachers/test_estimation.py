import numpy as np
import pytest

from lunar_pilot.core.records import ObservationBatch, Transition
from lunar_pilot.teachers.estimation import ParameterPrior, StateEstimator, update_rls, update_rls_batch


@pytest.mark.parametrize("forgetting_factor", [1.0, 0.9])
@pytest.mark.parametrize("parameter_count", [1, 3])
def test_rls_equals_exponentially_weighted_least_squares(parameter_count, forgetting_factor):
    rng = np.random.default_rng(0)
    regressors = rng.normal(size=(50, parameter_count))
    measurements = rng.normal(size=50)
    parameters = np.zeros(parameter_count)
    covariance = 1e6 * np.eye(parameter_count)
    for sample in zip(regressors, measurements, strict=True):
        update_rls(parameters, covariance, *sample, forgetting_factor)
    weights = np.sqrt(forgetting_factor ** np.arange(50)[::-1])
    expected = np.linalg.lstsq(weights[:, None] * regressors, weights * measurements)[0]
    assert parameters == pytest.approx(expected, abs=1e-6)


class GainEstimator(StateEstimator):
    """For the plant `next_state = state + gains * action`."""

    def update_estimates(self, transition):
        regressors = transition.action[:, :, None] * np.eye(2)
        measurements = transition.observation - self.observations[transition.env_indices]
        estimates = (self.parameters, self.covariances, self.priors)
        update_rls_batch(*estimates, transition.env_indices, regressors, measurements, 0.5)


def test_estimates_are_per_episode_and_bounded():
    estimator = GainEstimator([ParameterPrior(1, 0.2, 1, initial_variance=1e8, max_variance=1e8)] * 2)
    estimator.reset([None] * 3)
    states = np.arange(6.0).reshape(3, 2)
    initial_batch = ObservationBatch(np.arange(3), states)
    assert estimator.estimate_state(initial_batch).tolist() == [[0, 1, 1, 1], [2, 3, 1, 1], [4, 5, 1, 1]]

    env_indices = np.array([0, 2])
    actions = np.array([[1.0, 2.0], [3.0, 0.0]])
    gains = np.array([[0.6, 0.1], [0.3, 0.5]])
    for _ in range(1100):  # without max_variance, the variance of the gain with no action would overflow
        states[env_indices] += gains * actions
        estimator.observe_transition(Transition(env_indices, actions, states[env_indices], np.zeros(2, bool)))
    assert estimator.parameters == pytest.approx(np.array([[0.6, 0.2], [1, 1], [0.3, 1]]))
    assert estimator.covariances[2, 1, 1] == pytest.approx(1e8)
