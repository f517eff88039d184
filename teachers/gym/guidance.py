"""The reference velocities and tilt that LunarLander-v3's controllers track."""

import math
from typing import NamedTuple

from lunar_pilot.core.jit import clip, compile_inline
from lunar_pilot.teachers.gym.model import GRAVITY, State

MIN_BRAKING = 0.2  # m/s^2
TOUCHDOWN_TILT_LIMIT = 0.03  # rad


class GuidanceConfig(NamedTuple):
    """The terrain is not observed, so the lander descends through a funnel above the pad."""

    funnel_half_width: float  # m, at the bottom
    funnel_slope: float  # m of height per m of offset
    lookahead_seconds: float  # of horizontal drift, when testing whether the lander is inside the funnel
    offset_gain: float  # 1/s: reference vx per m of offset
    max_horizontal_speed: float  # m/s
    tilt_gain: float  # rad per m/s of vx error
    max_tilt: float  # rad
    max_tilt_per_height: float  # rad/m, which levels the lander near the ground
    overspeed_tilt_gain: float  # rad added to max_tilt per m/s of vx error beyond max_horizontal_speed
    descent_gain: float  # 1/s: descent rate per m of height above the funnel
    max_descent_rate: float  # m/s
    max_climb_rate: float  # m/s
    touchdown_descent_rate: float  # m/s
    braking_thrust_fraction: float  # of the estimated thrust
    max_braking: float  # m/s^2
    wind_feedforward: float  # 1 tilts into the estimated wind, and 0 ignores it


PUBLISHED_GUIDANCE = GuidanceConfig(
    funnel_half_width=1.0,
    funnel_slope=0.5,
    lookahead_seconds=0.0,
    offset_gain=0.7,
    max_horizontal_speed=3.0,
    tilt_gain=0.16,
    max_tilt=0.5,
    max_tilt_per_height=1e6,
    overspeed_tilt_gain=0.0,
    descent_gain=0.8,
    max_descent_rate=2.5,
    max_climb_rate=1.0,
    touchdown_descent_rate=0.4,
    braking_thrust_fraction=0.7,
    max_braking=100.0,
    wind_feedforward=0.0,
)
# Feasible with a x0.7 engine, which leaves only a fifth of the steps for the side engines.
CONSERVATIVE_GUIDANCE = GuidanceConfig(
    funnel_half_width=0.2,
    funnel_slope=0.77,
    lookahead_seconds=0.2,
    offset_gain=0.56,
    max_horizontal_speed=1.94,
    tilt_gain=0.14,
    max_tilt=0.175,
    max_tilt_per_height=0.32,
    overspeed_tilt_gain=0.074,
    descent_gain=1.1,
    max_descent_rate=2.3,
    max_climb_rate=0.33,
    touchdown_descent_rate=0.8,
    braking_thrust_fraction=0.92,
    max_braking=0.75,
    wind_feedforward=1.0,
)


@compile_inline
def _compute_reference_vy(state: State, main_acceleration: float, config: GuidanceConfig) -> float:
    x, y, vx, _, _, _ = state
    distance_outside = abs(x + config.lookahead_seconds * vx) - config.funnel_half_width
    clearance = y - config.funnel_slope * max(0.0, distance_outside)
    reference_vy = clip(-config.descent_gain * clearance, -config.max_descent_rate, config.max_climb_rate)
    braking = clip(config.braking_thrust_fraction * main_acceleration - GRAVITY, MIN_BRAKING, config.max_braking)
    reference_vy = max(reference_vy, -math.sqrt(2 * braking * max(0.0, clearance)))
    return min(reference_vy, -config.touchdown_descent_rate) if distance_outside < 0 else reference_vy


@compile_inline
def _compute_reference_tilt(y: float, vx_error: float, disturbance_x: float, config: GuidanceConfig) -> float:
    reference_tilt = config.tilt_gain * vx_error + config.wind_feedforward * disturbance_x / GRAVITY
    max_tilt = config.max_tilt + config.overspeed_tilt_gain * max(0.0, abs(vx_error) - config.max_horizontal_speed)
    max_tilt = min(max_tilt, TOUCHDOWN_TILT_LIMIT + config.max_tilt_per_height * abs(y))
    return clip(reference_tilt, -max_tilt, max_tilt)


@compile_inline
def compute_references(
    state: State, main_acceleration: float, disturbance_x: float, config: GuidanceConfig
) -> tuple[float, float, float]:
    """Return the reference vx, vy and tilt.

    Args:
        state: The lander's state.
        main_acceleration: The main engine's acceleration in m/s^2, which limits the descent rate.
        disturbance_x: The wind's acceleration in m/s^2.
        config: The funnel and the gains.
    """
    x, y, vx, _, _, _ = state
    reference_vx = clip(-config.offset_gain * x, -config.max_horizontal_speed, config.max_horizontal_speed)
    reference_vy = _compute_reference_vy(state, main_acceleration, config)
    return reference_vx, reference_vy, _compute_reference_tilt(y, vx - reference_vx, disturbance_x, config)
