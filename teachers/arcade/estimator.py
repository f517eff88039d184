"""The onboard estimator of the lander's state, thrust and turn rate, from observations and executed actions."""

from collections.abc import Sequence

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Bools, Floats, Ints, ObservationBatch, Transition
from lunar_pilot.teachers.arcade.model import compute_rotation_integrals, make_kinematic_state, predict_step
from lunar_pilot.teachers.estimation import ParameterPrior, StateEstimator, apply_parameter_bounds, update_rls
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.physics import (
    FUEL,
    GRAVITY,
    SECONDS,
    STEP_SECONDS,
    TILT,
    VX,
    VY,
    X,
    Y,
    decode_action,
    wrap_degrees,
)
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeContext

# Columns of a state estimate, after the seven of an observation.
THRUST, TURN_RATE, LAST_ACTION = range(7, 10)
# Indices of the RLS parameters. They are independent, so each has its own update.
THRUST_PARAMETER, TURN_RATE_PARAMETER = range(2)
# Columns of an episode's filter settings. A forgetting factor of 0 disables RLS.
FORGETTING_FACTOR, FILTER_GAIN, DELAY = range(3)

SLOW_FORGETTING_FACTOR = 0.97  # the published value, also used with noisy sensors
FAST_FORGETTING_FACTOR = 0.7  # for exact sensors
NOISY_FILTER_GAIN = 0.3  # the fraction of the innovation that corrects the state, with noisy sensors
INITIAL_VARIANCE = 4.0
THRUST_RANGE = (1.0, 10.0)  # m/s^2
TURN_RATE_RANGE = (1.0, physics.RATED_TURN_RATE)  # degrees/s


@compile_kernel
def _propagate_state(estimate: Floats, action: int) -> None:
    """Advance `estimate` in place by one step of `action`."""
    turn, throttle = decode_action(action)
    state = make_kinematic_state(estimate[X], estimate[Y], estimate[VX], estimate[VY], estimate[TILT])
    state = predict_step(state, turn, throttle * estimate[THRUST], compute_rotation_integrals(estimate[TURN_RATE]))
    estimate[X], estimate[Y], estimate[VX], estimate[VY], estimate[TILT] = state[:5]
    estimate[FUEL] -= physics.compute_burn_rate(turn, throttle) * STEP_SECONDS
    estimate[SECONDS] += STEP_SECONDS


@compile_inline
def _correct_state(estimate: Floats, observation: Floats, gain: float) -> None:
    """Move `estimate` towards `observation` by `gain` times the innovation. Fuel and time are measured exactly."""
    for column in range(len(observation)):
        innovation = observation[column] - estimate[column]
        if column == TILT:
            innovation = wrap_degrees(innovation)
        estimate[column] = observation[column] - (1 - gain) * innovation * (column < FUEL)


@compile_kernel
def _update_parameter(
    parameters: Floats, covariance: Floats, index: int, regressor: float, measurement: float, forgetting_factor: float
) -> None:
    group = slice(index, index + 1)
    update_rls(parameters[group], covariance[group, group], (regressor,), measurement, forgetting_factor)


@compile_inline
def _update_thrust(
    parameters: Floats, covariance: Floats, previous: Floats, current: Floats, action: int, forgetting_factor: float
) -> None:
    """Update the thrust from the acceleration between the observations `previous` and `current`, on both axes."""
    turn, throttle = decode_action(action)
    rotation = compute_rotation_integrals(parameters[TURN_RATE_PARAMETER])
    unit_response = predict_step(make_kinematic_state(0.0, 0.0, 0.0, 0.0, previous[TILT]), turn, throttle, rotation)
    for column, unit_velocity, gravity in ((VX, unit_response.vx, 0.0), (VY, unit_response.vy, GRAVITY)):
        regressor = unit_velocity / STEP_SECONDS + gravity
        measured_acceleration = (current[column] - previous[column]) / STEP_SECONDS + gravity
        _update_parameter(parameters, covariance, THRUST_PARAMETER, regressor, measured_acceleration, forgetting_factor)


@compile_kernel
def _update_estimates(
    estimates: Floats,
    parameters: Floats,
    covariances: Floats,
    priors: Floats,
    settings: Floats,
    previous_observations: Floats,
    env_indices: Ints,
    actions: Ints,
    observations: Floats,
    done: Bools,
    estimates_turn_rate: bool,
) -> None:
    for batch_index, env_index in enumerate(env_indices):
        estimate = estimates[env_index]
        values = parameters[env_index]
        covariance = covariances[env_index]
        previous = previous_observations[env_index]
        current = observations[batch_index]
        forgetting_factor = settings[env_index, FORGETTING_FACTOR]
        action = int(estimate[LAST_ACTION]) if settings[env_index, DELAY] else actions[batch_index]
        turn, throttle = decode_action(action)
        # A step that ends early, by termination or an empty tank, does not measure the actuators.
        if forgetting_factor and not done[batch_index] and current[FUEL] > 0:
            if turn and estimates_turn_rate:
                measured_rate = wrap_degrees(current[TILT] - previous[TILT]) / STEP_SECONDS
                _update_parameter(values, covariance, TURN_RATE_PARAMETER, turn, measured_rate, forgetting_factor)
                apply_parameter_bounds(values, covariance, priors)
            if throttle:
                _update_thrust(values, covariance, previous, current, action, forgetting_factor)
                apply_parameter_bounds(values, covariance, priors)
        estimate[THRUST] = values[THRUST_PARAMETER]
        estimate[TURN_RATE] = values[TURN_RATE_PARAMETER]
        _propagate_state(estimate, action)
        _correct_state(estimate, current, settings[env_index, FILTER_GAIN])
        estimate[LAST_ACTION] = actions[batch_index]


@compile_kernel
def _apply_pending_actions(estimates: Floats, delays: Floats) -> None:
    for index in range(len(estimates)):
        if delays[index]:
            _propagate_state(estimates[index], int(estimates[index, LAST_ACTION]))


class ArcadeStateEstimator(StateEstimator):
    """Its state estimates are for the time at which the next action takes effect, shape (batch_size, 10).

    Args:
        published: Estimate only the thrust, with slow forgetting, and ignore sensor noise and delay.
        adaptive: With `published`, False keeps the thrust at its rated value.
    """

    def __init__(self, *, published: bool = False, adaptive: bool = True) -> None:
        thrust_prior = ParameterPrior(physics.RATED_THRUST, *THRUST_RANGE, INITIAL_VARIANCE)
        turn_rate_prior = ParameterPrior(physics.RATED_TURN_RATE, *TURN_RATE_RANGE, INITIAL_VARIANCE)
        super().__init__([thrust_prior, turn_rate_prior])
        self._is_published = published
        self._is_adaptive = adaptive

    def reset(self, contexts: Sequence[ArcadeEpisodeContext]) -> None:
        super().reset(contexts)
        self._estimates = np.zeros((len(contexts), LAST_ACTION + 1))
        self._estimates[:, THRUST:LAST_ACTION] = self.parameters
        self._estimates[:, LAST_ACTION] = physics.NOOP_ACTION
        self._settings = np.array([self._choose_settings(context) for context in contexts])

    def _choose_settings(self, context: ArcadeEpisodeContext) -> tuple[float, float, int]:
        if self._is_published:
            return SLOW_FORGETTING_FACTOR if self._is_adaptive else 0.0, 1.0, 0
        if context.noise:
            return SLOW_FORGETTING_FACTOR, NOISY_FILTER_GAIN, context.delay
        return FAST_FORGETTING_FACTOR, 1.0, context.delay

    def initialize_states(self, batch: ObservationBatch) -> None:
        self._estimates[batch.env_indices, :THRUST] = batch.observation

    def build_state_estimates(self, batch: ObservationBatch) -> Floats:
        estimates = self._estimates[batch.env_indices]
        _apply_pending_actions(estimates, self._settings[batch.env_indices, DELAY])
        return estimates

    def update_estimates(self, transition: Transition) -> None:
        _update_estimates(
            self._estimates,
            self.parameters,
            self.covariances,
            self.priors,
            self._settings,
            self.observations,
            transition.env_indices,
            transition.action,
            transition.observation,
            transition.done,
            not self._is_published,
        )
