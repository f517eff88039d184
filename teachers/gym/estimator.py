"""The onboard estimator of LunarLander-v3's engine accelerations and wind."""

import math
from typing import override

import numpy as np

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Bools, Floats, Ints, ObservationBatch, Transition
from lunar_pilot.teachers.estimation import ParameterPrior, StateEstimator, apply_parameter_bounds, update_rls
from lunar_pilot.teachers.gym import model
from lunar_pilot.teachers.gym.model import SPIN, STATE_SIZE, TILT, VX, VY, DynamicsParameters, State, X, Y
from lunar_pilot.worlds.gym.conditions import STEP_SECONDS

# A state estimate is a State, the two leg contact flags, and then a DynamicsParameters.
LEFT_LEG, RIGHT_LEG, MAIN_ACCELERATION, SIDE_ACCELERATION, DISTURBANCE_X = range(STATE_SIZE, STATE_SIZE + 5)
OBSERVATION_SIZE = RIGHT_LEG + 1
ESTIMATE_SIZE = OBSERVATION_SIZE + len(DynamicsParameters._fields)
LINEAR_PARAMETER_COUNT = 4  # the remaining parameters are angular, and are estimated independently

RATED_ACCELERATION = 17.5  # m/s^2, of a healthy main engine
# Both tables are in the order of DynamicsParameters.
PUBLISHED_PRIORS = (
    ParameterPrior(18, 5, 35, initial_variance=4, max_variance=4),
    ParameterPrior(2.5, 0.3, 6, initial_variance=1, max_variance=1),
    ParameterPrior(0, -4, 4, initial_variance=1, max_variance=1),
    ParameterPrior(0, -4, 4, initial_variance=1, max_variance=1),
    ParameterPrior(5, 1, 10, initial_variance=1, max_variance=1),
    ParameterPrior(0, -2, 2, initial_variance=0.5, max_variance=0.5),
)
MEASURED_PRIORS = (
    ParameterPrior(RATED_ACCELERATION, 5, RATED_ACCELERATION, initial_variance=4, max_variance=4),
    ParameterPrior(2.42, 0.3, 3, initial_variance=0.01, max_variance=0.01),
    ParameterPrior(0, -5, 5, initial_variance=1, max_variance=1),
    ParameterPrior(0, -4, 9, initial_variance=0.02, max_variance=0.02),
    ParameterPrior(5.1, 1, 7, initial_variance=0.05, max_variance=0.05),
    ParameterPrior(0, -2.5, 2.5, initial_variance=0.1, max_variance=0.1),
)
PUBLISHED_FORGETTING_FACTOR = 0.99
FORGETTING_FACTOR = 0.985

# Standard deviations of the measured accelerations. The main engine's thrust varies by up to 50% from step to step.
MAIN_LINEAR_NOISE = 4.0  # m/s^2
MAIN_ANGULAR_NOISE = 1.2  # rad/s^2
SIDE_ANGULAR_NOISE = 0.8  # rad/s^2
BASELINE_NOISE = 0.4  # in both units

IMPACT_ACCELERATION = 60.0  # m/s^2 or rad/s^2. Only ground contact exceeds it.
MIN_SAMPLE_ALTITUDE = 0.15  # m. A foot can touch the pad while its contact flag is 0.


@compile_inline
def get_state(state_estimate: Floats) -> State:
    """Return the motion part of a state estimate."""
    return (
        state_estimate[X],
        state_estimate[Y],
        state_estimate[VX],
        state_estimate[VY],
        state_estimate[TILT],
        state_estimate[SPIN],
    )


@compile_inline
def get_dynamics(state_estimate: Floats) -> DynamicsParameters:
    """Return the model parameters of a state estimate."""
    values = state_estimate[OBSERVATION_SIZE:]
    return DynamicsParameters(values[0], values[1], values[2], values[3], values[4], values[5], values[6])


@compile_inline
def has_ground_contact(state_estimate: Floats) -> bool:
    """Return whether either leg's contact flag is set, in a state estimate or an observation."""
    return bool(state_estimate[LEFT_LEG] + state_estimate[RIGHT_LEG] > 0)


def get_ground_contacts(state_estimates: Floats) -> Bools:
    """Apply `has_ground_contact` to each row of `state_estimates`, shape (batch_size, ESTIMATE_SIZE)."""
    return state_estimates[:, LEFT_LEG] + state_estimates[:, RIGHT_LEG] > 0


@compile_inline
def _write_estimate(observation: Floats, parameters: Floats, published: bool, state_estimate: Floats) -> None:
    for column in range(OBSERVATION_SIZE):
        state_estimate[column] = observation[column] * (model.OBSERVATION_SCALE[column] if column <= SPIN else 1.0)
    center_of_mass_height = 0.0 if published else model.CENTER_OF_MASS_HEIGHT
    state_estimate[X] -= center_of_mass_height * math.sin(state_estimate[TILT])
    state_estimate[Y] += center_of_mass_height * (math.cos(state_estimate[TILT]) - 1)
    for column in range(len(parameters)):
        state_estimate[OBSERVATION_SIZE + column] = parameters[column]
    state_estimate[-1] = 0.0 if published else model.LEVER_GROWTH


@compile_kernel
def _build_estimates(observations: Floats, parameters: Floats, env_indices: Ints, published: bool) -> Floats:
    state_estimates = np.empty((len(env_indices), ESTIMATE_SIZE))
    for batch_index, env_index in enumerate(env_indices):
        _write_estimate(observations[env_index], parameters[env_index], published, state_estimates[batch_index])
    return state_estimates


@compile_inline
def _is_free_flight(state_estimate: Floats, next_observation: Floats, accelerations: Floats, published: bool) -> bool:
    if has_ground_contact(state_estimate) or has_ground_contact(next_observation):
        return False
    if not published and state_estimate[Y] < MIN_SAMPLE_ALTITUDE:
        return False
    return bool(max(abs(accelerations[VX]), abs(accelerations[VY]), abs(accelerations[SPIN])) <= IMPACT_ACCELERATION)


@compile_kernel
def _update_parameter_group(
    parameters: Floats,
    covariance: Floats,
    priors: Floats,
    first_index: int,
    regressors: Floats,
    measurement: float,
    noise: float,
    published: bool,
) -> None:
    """Update the len(regressors) parameters from `first_index` on. The published estimator weights samples equally."""
    group = slice(first_index, first_index + len(regressors))
    noise = 1.0 if published else noise
    forgetting_factor = PUBLISHED_FORGETTING_FACTOR if published else FORGETTING_FACTOR
    update_rls(parameters[group], covariance[group, group], regressors / noise, measurement / noise, forgetting_factor)
    apply_parameter_bounds(parameters[group], covariance[group, group], priors[group])


@compile_kernel
def _update_parameters(
    parameters: Floats,
    covariances: Floats,
    priors: Floats,
    observations: Floats,
    env_indices: Ints,
    actions: Ints,
    next_observations: Floats,
    published: bool,
) -> None:
    state_estimate = np.empty(ESTIMATE_SIZE)
    for batch_index, env_index in enumerate(env_indices):
        _write_estimate(observations[env_index], parameters[env_index], published, state_estimate)
        next_observation = next_observations[batch_index]
        next_state = next_observation[:STATE_SIZE] * model.OBSERVATION_SCALE
        accelerations = (next_state - state_estimate[:STATE_SIZE]) / STEP_SECONDS
        if not _is_free_flight(state_estimate, next_observation, accelerations, published):
            continue

        main_duty, side_duty = model.decode_action(actions[batch_index])
        sin = math.sin(state_estimate[TILT])
        cos = math.cos(state_estimate[TILT])
        lever = 1 + get_dynamics(state_estimate).lever_growth * sin * sin
        linear_noise = MAIN_LINEAR_NOISE if main_duty else BASELINE_NOISE
        angular_noise = MAIN_ANGULAR_NOISE if main_duty else SIDE_ANGULAR_NOISE if side_duty else BASELINE_NOISE
        samples = (
            (0, np.array([-main_duty * sin, side_duty * cos, 1, 0]), accelerations[VX], linear_noise),
            (0, np.array([main_duty * cos, side_duty * sin, 0, 1]), accelerations[VY] + model.GRAVITY, linear_noise),
            (LINEAR_PARAMETER_COUNT, np.array([-side_duty * lever, 1]), accelerations[SPIN], angular_noise),
        )
        for sample in samples:
            _update_parameter_group(parameters[env_index], covariances[env_index], priors, *sample, published)


class GymStateEstimator(StateEstimator):
    """Produces state estimates of shape (batch_size, ESTIMATE_SIZE).

    Args:
        published: Use the published model and priors in place of the measured ones.
        adaptive: If False, the parameters keep their initial values.
    """

    def __init__(self, *, published: bool = False, adaptive: bool = True) -> None:
        super().__init__(PUBLISHED_PRIORS if published else MEASURED_PRIORS)
        self._published = published
        self._adaptive = adaptive

    @override
    def build_state_estimates(self, batch: ObservationBatch) -> Floats:
        if not np.isfinite(batch.observation).all():
            raise InputError("an observation is not finite, so the lander's state cannot be estimated")
        return _build_estimates(self.observations, self.parameters, batch.env_indices, self._published)

    @override
    def update_estimates(self, transition: Transition) -> None:
        if self._adaptive:
            _update_parameters(
                self.parameters,
                self.covariances,
                self.priors,
                self.observations,
                transition.env_indices,
                transition.action,
                transition.observation,
                self._published,
            )
