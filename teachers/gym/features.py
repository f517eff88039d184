"""The features that the gym task offers to prompts."""

from lunar_pilot.core.records import FeatureMap, ObservationBatch
from lunar_pilot.teachers.gym.estimator import (
    DISTURBANCE_X,
    LEFT_LEG,
    MAIN_ACCELERATION,
    RATED_ACCELERATION,
    RIGHT_LEG,
    GymStateEstimator,
)
from lunar_pilot.teachers.gym.model import OBSERVATION_SCALE, STATE_SIZE
from lunar_pilot.teachers.mpc import EstimatorMixin

# The first STATE_SIZE entries are in the order of the observation.
FEATURE_DESCRIPTIONS = {
    "offset": "m from the pad's centre, positive to its right",
    "altitude": "m above the height at which it rests on the pad",
    "vx": "m/s, positive to the right",
    "vy": "m/s, positive upwards",
    "tilt": "radians, positive to the left",
    "spin": "radians/s, positive to the left",
    "legs": "which legs touch: 0 neither, 1 the first, 2 the second, 3 both",
    "engine": "% of rated thrust, as estimated on board",
    "wind": "m/s^2 of sideways push, as estimated on board",
}


class GymFeatureExtractor(EstimatorMixin):
    def __init__(self) -> None:
        super().__init__(GymStateEstimator())

    def extract_features(self, batch: ObservationBatch) -> FeatureMap:
        """Return one array of shape (batch_size,) per entry of FEATURE_DESCRIPTIONS."""
        state_estimates = self.estimator.estimate_state(batch)
        states = batch.observation[:, :STATE_SIZE] * OBSERVATION_SCALE
        return {
            **dict(zip(FEATURE_DESCRIPTIONS, states.T, strict=False)),
            "legs": (batch.observation[:, LEFT_LEG] + 2 * batch.observation[:, RIGHT_LEG]).astype(int),
            "engine": 100 * state_estimates[:, MAIN_ACCELERATION] / RATED_ACCELERATION,
            "wind": state_estimates[:, DISTURBANCE_X],
        }
