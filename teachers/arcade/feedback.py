"""The published feedback law. It assumes the rated thrust, so it fails with a weak engine."""

from collections.abc import Sequence

import numpy as np

from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.records import ObservationBatch, PolicyOutput
from lunar_pilot.worlds.arcade.physics import GRAVITY, RADIUS, RATED_THRUST
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeContext

OFFSET_GAIN = 0.15  # 1/s
MAX_VX = 10.0  # m/s
VX_GAIN = 0.65  # 1/s
MAX_AX = 1.8  # m/s^2

ALTITUDE_GAIN = 0.12  # 1/s
MIN_DESCENT_RATE = 0.7  # m/s
MAX_DESCENT_RATE = 12.0  # m/s
VY_GAIN = 0.8  # 1/s
MIN_AY = 0.8  # m/s^2, for computing the tilt

# Further than DETOUR_OFFSET from the pad, the law climbs to DETOUR_ALTITUDE.
DETOUR_OFFSET = 35.0  # m
DETOUR_ALTITUDE = 120.0  # m
DETOUR_GAIN = 0.15  # 1/s

MAX_TILT = 30.0  # degrees
TILT_DEAD_BAND = 3.0  # degrees
MIN_COS_TILT = 0.5


class FeedbackLaw(Policy):
    def reset(self, contexts: Sequence[ArcadeEpisodeContext]) -> None:
        self._targets = np.array([(context.target.centre, context.target.height) for context in contexts])

    def update_contexts(self, contexts: Sequence[ArcadeEpisodeContext]) -> None:
        self.reset(contexts)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        x, y, vx, vy, tilt = batch.observation.T[:5]
        pad_centre, pad_height = self._targets[batch.env_indices].T
        x_error = pad_centre - x
        altitude = y - RADIUS - pad_height

        reference_vx = np.clip(OFFSET_GAIN * x_error, -MAX_VX, MAX_VX)
        reference_ax = np.clip(VX_GAIN * (reference_vx - vx), -MAX_AX, MAX_AX)
        reference_vy = np.clip(-ALTITUDE_GAIN * altitude, -MAX_DESCENT_RATE, -MIN_DESCENT_RATE)
        needs_detour = (np.abs(x_error) > DETOUR_OFFSET) & (altitude < DETOUR_ALTITUDE)
        detour_vy = np.maximum(reference_vy, DETOUR_GAIN * (DETOUR_ALTITUDE - altitude))
        reference_ay = GRAVITY + VY_GAIN * (np.where(needs_detour, detour_vy, reference_vy) - vy)

        reference_tilt = np.degrees(np.arctan2(reference_ax, np.maximum(MIN_AY, reference_ay)))
        tilt_error = np.clip(reference_tilt, -MAX_TILT, MAX_TILT) - tilt
        turn = np.sign(tilt_error) * (np.abs(tilt_error) > TILT_DEAD_BAND)
        throttle = reference_ay / (RATED_THRUST * np.maximum(MIN_COS_TILT, np.cos(np.radians(tilt))))
        return PolicyOutput((3 * (turn + 1) + np.rint(2 * np.clip(throttle, 0, 1))).astype(np.int64))
