"""The arcade shield's state estimate, with bounds on its error.

The filters use kinematics alone and no actuator strength, so a fault cannot bias them.
"""

import math
from collections.abc import Sequence

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Floats, Ints, ObservationBatch, Transition
from lunar_pilot.teachers.arcade.model import DISPLACEMENT_FACTOR
from lunar_pilot.teachers.estimation import StateEstimator
from lunar_pilot.worlds.arcade.physics import GRAVITY, NOOP_ACTION, RATED_THRUST, STEP_SECONDS, TILT, VX, VY, X, Y
from lunar_pilot.worlds.arcade.simulator import SENSOR_SIGMA, ArcadeEpisodeContext

MAX_NOISE = 2.0  # the largest declared multiple of SENSOR_SIGMA
ERROR_SIGMA_COUNT = 4.5  # standard deviations in an error bound

# Columns of a state estimate, after the seven of an observation.
PENDING_ACTION, POSITION_ERROR, VX_ERROR, VY_ERROR, TILT_ERROR, ESTIMATE_SIZE = range(7, 13)
# Columns of a filter state, after X, Y and VX. The variances are for noise = 1, since no gain depends on the noise.
POSITION_VARIANCE, VX_VARIANCE, FILTER_SIZE = range(VX + 1, VX + 4)

POSITION_SENSOR_VARIANCE = SENSOR_SIGMA[X] ** 2  # m^2
VELOCITY_SENSOR_VARIANCE = SENSOR_SIGMA[VX] ** 2  # (m/s)^2
POSITION_PROCESS_VARIANCE = VELOCITY_SENSOR_VARIANCE * STEP_SECONDS**2  # m^2
STEADY_POSITION_SIGMA = (POSITION_SENSOR_VARIANCE * POSITION_PROCESS_VARIANCE) ** 0.25  # m
MEAN_VELOCITY_WEIGHT = DISPLACEMENT_FACTOR / STEP_SECONDS**2  # of a step's final value in its mean over the substeps
# The variance that the tilt sensor adds to the predicted vx in one upright step at full thrust, in (m/s)^2.
THRUST_DIRECTION_VARIANCE = (math.radians(SENSOR_SIGMA[TILT]) * RATED_THRUST * STEP_SECONDS) ** 2
MAX_FILTERED_TILT = 60.0  # degrees, beyond which vx is used as measured


@compile_inline
def _compute_step_mean(previous_observation: Floats, observation: Floats, column: int) -> float:
    previous_value = previous_observation[column]
    return float(previous_value + MEAN_VELOCITY_WEIGHT * (observation[column] - previous_value))


@compile_inline
def _update_position(filter_state: Floats, previous_observation: Floats, observation: Floats) -> None:
    variance = filter_state[POSITION_VARIANCE] + POSITION_PROCESS_VARIANCE
    gain = variance / (variance + POSITION_SENSOR_VARIANCE)
    for axis in (X, Y):
        position = filter_state[axis] + STEP_SECONDS * _compute_step_mean(previous_observation, observation, VX + axis)
        filter_state[axis] = position + gain * (observation[axis] - position)
    filter_state[POSITION_VARIANCE] = gain * POSITION_SENSOR_VARIANCE


@compile_inline
def _update_vx(filter_state: Floats, previous_observation: Floats, observation: Floats) -> None:
    """Thrust of any strength changes vx by tan(tilt) times what it adds to vy, which is measured."""
    slope = math.tan(math.radians(_compute_step_mean(previous_observation, observation, TILT)))
    vx = filter_state[VX] + slope * (observation[VY] - previous_observation[VY] + GRAVITY * STEP_SECONDS)
    variance = filter_state[VX_VARIANCE] + THRUST_DIRECTION_VARIANCE * (1 + slope**2)
    variance += 2 * VELOCITY_SENSOR_VARIANCE * slope**2
    is_upright = max(abs(previous_observation[TILT]), abs(observation[TILT])) < MAX_FILTERED_TILT
    gain = variance / (variance + VELOCITY_SENSOR_VARIANCE) if is_upright else 1.0
    filter_state[VX] = observation[VX] + (1 - gain) * (vx - observation[VX])
    filter_state[VX_VARIANCE] = gain * VELOCITY_SENSOR_VARIANCE


@compile_kernel
def _update_filters(
    filter_states: Floats, env_indices: Ints, previous_observations: Floats, observations: Floats
) -> None:
    for batch_index, env_index in enumerate(env_indices):
        _update_position(filter_states[env_index], previous_observations[env_index], observations[batch_index])
        _update_vx(filter_states[env_index], previous_observations[env_index], observations[batch_index])


class BoundedErrorEstimator(StateEstimator):
    """Kalman filters for x, y and vx, with vy and tilt as measured. Estimates have ESTIMATE_SIZE columns."""

    def __init__(self) -> None:
        super().__init__([])

    def reset(self, contexts: Sequence[ArcadeEpisodeContext]) -> None:
        super().reset(contexts)
        self._error_scales = ERROR_SIGMA_COUNT * np.minimum([context.noise for context in contexts], MAX_NOISE)
        self._has_noise = bool(self._error_scales.any())
        self._filter_states = np.zeros((len(contexts), FILTER_SIZE))
        self._filter_states[:, POSITION_VARIANCE:] = POSITION_SENSOR_VARIANCE, VELOCITY_SENSOR_VARIANCE
        self._pending_actions = np.full(len(contexts), NOOP_ACTION)

    def initialize_states(self, batch: ObservationBatch) -> None:
        self._filter_states[batch.env_indices, :POSITION_VARIANCE] = batch.observation[:, :POSITION_VARIANCE]

    def build_state_estimates(self, batch: ObservationBatch) -> Floats:
        env_indices = batch.env_indices
        estimates = np.zeros((len(env_indices), ESTIMATE_SIZE))
        estimates[:, :PENDING_ACTION] = batch.observation
        estimates[:, PENDING_ACTION] = self._pending_actions[env_indices]
        if self._has_noise:
            scales = self._error_scales[env_indices, None]
            filtered_values, variances = np.hsplit(self._filter_states[env_indices], [POSITION_VARIANCE])
            np.copyto(estimates[:, :POSITION_VARIANCE], filtered_values, where=scales > 0)
            estimates[:, [POSITION_ERROR, VX_ERROR]] = scales * np.sqrt(variances)
            estimates[:, [VY_ERROR, TILT_ERROR]] = scales * SENSOR_SIGMA[[VY, TILT]]
        return estimates

    def update_estimates(self, transition: Transition) -> None:
        self._pending_actions[transition.env_indices] = transition.action
        if self._has_noise:
            _update_filters(self._filter_states, transition.env_indices, self.observations, transition.observation)
