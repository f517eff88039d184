"""The braking law: LunarLander-v3's second backup, for descents that are too fast for the conservative law.

That law levels and centres the lander before a slow touchdown. This one flies straight at the pad and touches down
tilted, where one leg meets the ground first and the legs absorb a faster descent.

It is only simulated, and with fractional duties. That makes its margin smooth, so the margins of two first actions can
be compared. The lander follows it by executing an action that keeps that margin large.
"""

import math

from lunar_pilot.core.jit import clip, compile_inline, compile_kernel
from lunar_pilot.teachers.gym.backup import SCREEN_HALF_WIDTH, is_below_terrain
from lunar_pilot.teachers.gym.estimator import RATED_ACCELERATION
from lunar_pilot.teachers.gym.model import (
    DynamicsParameters,
    State,
    Y,
    decode_action,
    predict_state,
    replace_main_acceleration,
)
from lunar_pilot.worlds.gym.conditions import CEILING

# The law's gains, which CMA-ES chose to land the most validation states of the RL policies.
MIN_REMAINING_SECONDS = 0.66
DESCENT_RATE_BIAS = 2.15  # m/s, added to the descent rate from which the remaining time is estimated
OFFSET_GAIN = 0.22  # rad of reference tilt per m/s^2
VELOCITY_GAIN = 0.23  # rad of reference tilt per m/s^2
MAX_REFERENCE_TILT = 0.51  # rad
TILT_GAIN = 1.43  # 1/s: reference spin per rad of tilt error
SPIN_GAIN = 2.23  # side duty per rad/s of spin error
FUNNEL_HALF_WIDTH = 1.0  # m
FUNNEL_SLOPE = 0.33  # m of height per m of offset
LOOKAHEAD_SECONDS = 0.86  # of horizontal drift, when measuring the height above the funnel
FINAL_DESCENT_RATE = 0.4  # m/s
DESCENT_GAIN = 0.56  # 1/s: reference descent rate per m of height above the funnel
HOVER_DUTY = 0.85
MAIN_GAIN = 0.76  # main duty per m/s of excess descent rate
BRAKING_PRIORITY = 0.75  # side duty that is given up per m/s of excess descent rate

MAX_ROLLOUT_STEPS = 400
MAX_AIRBORNE_TILT = 1.0  # rad
MAX_OFFSET_PER_HEIGHT = 1.4  # m/m, which keeps the lander above the steepest hills
FINAL_BRAKING_ALTITUDE = 3.0  # m
# The strengths that allow for thrust noise on a x0.7 engine. The noise averages over more steps from higher up.
FINAL_STRENGTH = 0.655
UPPER_STRENGTH = 0.66

# Measured by dropping Box2D's lander with a x0.7 engine firing. The descent rate at which the hull strikes the ground
# grows with the tilt, and hardly depends on the horizontal velocity or the spin.
MAX_LEVEL_DESCENT_RATE = 2.15  # m/s
DESCENT_RATE_PER_TILT = 1.8  # m/s per rad
FOOT_DROP_PER_TILT = 0.55  # m/rad, by which the lower foot meets the ground earlier
SLIDING_SECONDS = 0.55  # of the touchdown vx, which the legs slide before they stop
PIVOT_SHIFT_PER_TILT = 0.65  # m/rad, by which the hull moves as it falls level
MAX_TOUCHDOWN_TILT = 0.5  # rad
MAX_TOUCHDOWN_VX = 2.5  # m/s
MAX_TOUCHDOWN_OFFSET = 1.5  # m
MAX_REST_OFFSET = 1.15  # m
# A margin is in m/s of descent rate. These convert the other limits to that unit.
OFFSET_WEIGHT = 2.0  # per m
TILT_WEIGHT = 5.0  # per rad
LATERAL_RESERVE_PER_HEIGHT = 0.05  # 1/s, because noise also turns the lander, and more so in a longer descent
MARGIN_SMOOTHING = 0.4  # m/s
MARGIN_OFFSET = 0.1  # m/s, about what the smoothing subtracts in a typical descent
NO_TOUCHDOWN_MARGIN = -10.0


@compile_inline
def _compute_duties(state: State) -> tuple[float, float]:
    """Return the main and the side duty, whose magnitudes sum to at most 1."""
    x, y, vx, vy, tilt, spin = state
    remaining_seconds = MIN_REMAINING_SECONDS + 2 * max(y, 0.0) / (max(-vy, 0.0) + DESCENT_RATE_BIAS)
    reference_tilt = (OFFSET_GAIN * x / remaining_seconds + VELOCITY_GAIN * vx) / remaining_seconds
    spin_error = spin + TILT_GAIN * (tilt - clip(reference_tilt, -MAX_REFERENCE_TILT, MAX_REFERENCE_TILT))
    clearance = y - FUNNEL_SLOPE * max(0.0, abs(x + LOOKAHEAD_SECONDS * vx) - FUNNEL_HALF_WIDTH)
    excess_descent_rate = -vy - FINAL_DESCENT_RATE - DESCENT_GAIN * clearance
    max_side_duty = clip(1 - BRAKING_PRIORITY * excess_descent_rate, 0.0, 1.0)
    side_duty = clip(SPIN_GAIN * spin_error, -max_side_duty, max_side_duty)
    return clip(HOVER_DUTY + MAIN_GAIN * excess_descent_rate, 0.0, 1 - abs(side_duty)), side_duty


@compile_inline
def compute_action_duty(state: State, action: int) -> float:
    """Return the fraction of steps in which the law would execute `action` in `state`."""
    main_duty, side_duty = _compute_duties(state)
    is_main, side_sign = decode_action(action)
    if is_main:
        return main_duty
    return max(0.0, side_sign * side_duty) if side_sign else 1 - main_duty - abs(side_duty)


@compile_inline
def _compute_airborne_margin(state: State) -> float:
    x, y, _, _, tilt, _ = state
    max_offset = min(SCREEN_HALF_WIDTH, MAX_TOUCHDOWN_OFFSET + MAX_OFFSET_PER_HEIGHT * y)
    return min(OFFSET_WEIGHT * min(max_offset - abs(x), CEILING - y), TILT_WEIGHT * (MAX_AIRBORNE_TILT - abs(tilt)))


@compile_inline
def _compute_touchdown_margin(state: State) -> float:
    x, _, vx, _, tilt, _ = state
    rest_offset = x + SLIDING_SECONDS * vx - PIVOT_SHIFT_PER_TILT * tilt
    return min(
        OFFSET_WEIGHT * min(MAX_REST_OFFSET - abs(rest_offset), MAX_TOUCHDOWN_OFFSET - abs(x)),
        TILT_WEIGHT * (MAX_TOUCHDOWN_TILT - abs(tilt)),
        MAX_TOUCHDOWN_VX - abs(vx),
    )


@compile_inline
def _combine_margins(first: float, second: float) -> float:
    """Return a smooth minimum. Two thin margins are riskier than one, and neither should be spent on the other."""
    excess = abs(first - second) / MARGIN_SMOOTHING
    return min(first, second) - MARGIN_SMOOTHING * math.log1p(math.exp(-excess)) + MARGIN_OFFSET


@compile_kernel
def compute_braking_margin(state: State, dynamics: DynamicsParameters, action: int, max_steps: int) -> float:
    """Simulate `action` and then the braking law, with the weakest engine.

    Args:
        state: An airborne state.
        dynamics: As estimated. Its main engine is not used.
        action: The first step's.
        max_steps: A rollout that needs more steps has NO_TOUCHDOWN_MARGIN.
    Returns:
        The least distance to any limit, in m/s. It is negative if a limit is exceeded.
    """
    lateral_reserve = LATERAL_RESERVE_PER_HEIGHT * state[Y]
    lateral_margin = -NO_TOUCHDOWN_MARGIN
    main_duty, side_duty = decode_action(action)
    for _ in range(min(max_steps, MAX_ROLLOUT_STEPS)):
        strength = FINAL_STRENGTH if state[Y] < FINAL_BRAKING_ALTITUDE else UPPER_STRENGTH
        weak_dynamics = replace_main_acceleration(dynamics, RATED_ACCELERATION * strength)
        state = predict_state(state, main_duty, side_duty, weak_dynamics)
        lateral_margin = min(lateral_margin, _compute_airborne_margin(state))
        x, y, vx, vy, tilt, spin = state
        absorbing_tilt = min(abs(tilt), MAX_TOUCHDOWN_TILT)
        if is_below_terrain((x, y - FOOT_DROP_PER_TILT * absorbing_tilt, vx, vy, tilt, spin)):
            lateral_margin = min(lateral_margin, _compute_touchdown_margin(state))
            max_descent_rate = MAX_LEVEL_DESCENT_RATE + DESCENT_RATE_PER_TILT * absorbing_tilt
            return _combine_margins(lateral_margin - lateral_reserve, vy + max_descent_rate)
        main_duty, side_duty = _compute_duties(state)
    return NO_TOUCHDOWN_MARGIN
