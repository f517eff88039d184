"""Predicts whether one of LunarLander-v3's two backup laws would land, using the model's mean thrust.

Real thrust varies by up to 50% at every step and the terrain is not observed, so the result is not a guarantee.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np

from lunar_pilot.core.episode import EpisodeContext
from lunar_pilot.core.jit import compile_inline, compile_kernel, run_in_threads
from lunar_pilot.core.records import NO_ACTION, Floats, Ints, ObservationBatch, PolicyOutput, Transition
from lunar_pilot.shield.gym_braking import (
    FINAL_BRAKING_ALTITUDE,
    NO_TOUCHDOWN_MARGIN,
    compute_action_duty,
    compute_braking_margin,
)
from lunar_pilot.shield.recover import BackupPolicy
from lunar_pilot.teachers.gym.backup import (
    PAD_TOLERANCE,
    SCREEN_HALF_WIDTH,
    is_below_terrain,
    is_on_ground,
    select_airborne_action,
    select_backup_actions,
    select_ground_action,
)
from lunar_pilot.teachers.gym.estimator import (
    DISTURBANCE_X,
    RATED_ACCELERATION,
    GymStateEstimator,
    get_dynamics,
    get_state,
)
from lunar_pilot.teachers.gym.model import (
    COAST,
    LEFT,
    MAIN,
    OBSERVATION_SCALE,
    RIGHT,
    TILT,
    VX,
    VY,
    State,
    X,
    Y,
    decode_action,
    predict_state,
    replace_main_acceleration,
)
from lunar_pilot.teachers.gym.recovery import WORST_STRENGTH
from lunar_pilot.teachers.mpc import EstimatorMixin
from lunar_pilot.worlds.gym.conditions import CEILING, DEFAULT_GRAVITY, MAX_STEPS, GymEpisodeConfig

VIOLATION_NAMES = ("safe", "terrain", "hard_landing", "off_screen", "time", "waking", "swerving")
SAFE, TERRAIN, HARD_LANDING, OFF_SCREEN, TIMEOUT, WAKING, SWERVING = range(len(VIOLATION_NAMES))


class SafetyLimits(NamedTuple):
    """Limits on the conservative law's trajectory. It can land from faster states, but not reliably under noise."""

    min_strength: float  # of the main engine, below FINAL_BRAKING_ALTITUDE
    min_upper_strength: float  # above it, where the thrust noise averages over more steps
    touchdown_offset: float  # m
    touchdown_vx: float  # m/s
    touchdown_descent_rate: float  # m/s
    touchdown_tilt: float  # rad
    offset_per_height: float  # m/m, added to touchdown_offset
    vx_per_height: float  # 1/s, added to touchdown_vx
    max_tilt: float  # rad
    braking: float  # m/s^2, which limits the descent rate towards the pad
    reserved_steps: float  # for the body to fall asleep, and for a descent that is slower than predicted


# The hull strikes the ground from a descent rate of about 2.3 m/s. From any height, these strengths and this
# `touchdown_descent_rate` keep over two standard deviations of the thrust noise below that.
NOMINAL_LIMITS = SafetyLimits(
    min_strength=0.645,
    min_upper_strength=0.665,
    touchdown_offset=1.15,
    touchdown_vx=1.25,
    touchdown_descent_rate=1.85,
    touchdown_tilt=0.25,
    offset_per_height=1.6,
    vx_per_height=1.2,
    max_tilt=1.0,
    braking=2.0,
    reserved_steps=250,
)
STRICT_LIMITS = SafetyLimits(
    min_strength=0.63,
    min_upper_strength=0.64,
    touchdown_offset=0.5,
    touchdown_vx=0.6,
    touchdown_descent_rate=1.4,
    touchdown_tilt=0.15,
    offset_per_height=1.0,
    vx_per_height=0.6,
    max_tilt=0.6,
    braking=0.3,
    reserved_steps=450,
)
# A policy that is vetoed often stays on the boundary of the accepted set, where noise can cause a crash. So the limits
# move from NOMINAL_LIMITS to STRICT_LIMITS as an episode's weighted veto count crosses this range.
TIGHTENING_VETO_RANGE = (30, 75)
# The braking law's margin must reach STRICT_BRAKING_MARGIN over this earlier range, which in effect disables that law.
BRAKING_VETO_RANGE = (15, 40)
STRICT_BRAKING_MARGIN = 2.0  # m/s
FINAL_BRAKING_VETO_WEIGHT = 0.15  # below FINAL_BRAKING_ALTITUDE, where an efficient descent meets the boundary too
# Where no action passes, each is scored by its braking margin. These are added, in m/s, because margins are often
# nearly tied: the first times the law's own duty of the action, and the second for the proposed action.
DUTY_WEIGHTS = (0.5, 1.0, 0.5, 1.0)
PROPOSAL_BONUS = 0.1
# With less than these margins the teacher's rescue does better than the braking law, which is rare near the ground.
MIN_BRAKING_MARGIN = -0.3  # m/s
MIN_COMMITTED_MARGIN = -3.0  # m/s, below COMMITTED_ALTITUDE
COMMITTED_ALTITUDE = 4.5  # m
MIN_BRAKING_DESCENT_RATE = 1.5  # m/s. From a slower state the braking law can hover beside the pad.
BRAKING_RESERVED_STEPS = 150  # for the body to fall asleep
FAULT_STEPS = (0, MAX_STEPS, 25)  # one rollout each, in which the engine drops to its minimum at that step
SLIDING_SECONDS = 0.3  # of the touchdown vx, which the legs slide before they stop
SETTLING_DESCENT_RATE = 0.1  # m/s; above it the legs are still compressing, so a firing does not delay the rest
# With this much time left, a lander that will stop this near the pad's centre may also nudge itself with a side engine.
MIN_NUDGING_STEPS = 650
MAX_NUDGING_OFFSET = 0.8  # m


def describe_violated_assumption(config: GymEpisodeConfig) -> str | None:
    """Return a sentence on the shield's assumptions that the episode violates, or None if it violates none."""
    violations = {
        f"a main engine of at least x{WORST_STRENGTH:g}": config.get_min_strength("engine") < WORST_STRENGTH,
        "side engines at full strength": config.get_min_strength("turn") < 1,
        f"gravity of {DEFAULT_GRAVITY:g} m/s²": config.gravity != DEFAULT_GRAVITY,
        "no wind or turbulence": bool(config.wind or config.turbulence),
    }
    assumptions = [assumption for assumption, is_violated in violations.items() if is_violated]
    return f"The recover shield assumes {', and '.join(assumptions)}." if assumptions else None


@compile_inline
def _check_limits(state: State, limits: SafetyLimits) -> int:
    """Return the code of the first limit that `state` violates, or SAFE."""
    x, y, vx, vy, tilt, _ = state
    if abs(x) > SCREEN_HALF_WIDTH or y > CEILING:
        return OFF_SCREEN
    if abs(x) > limits.touchdown_offset + limits.offset_per_height * y:
        return TERRAIN
    if abs(vx) > limits.touchdown_vx + limits.vx_per_height * y or abs(tilt) > limits.max_tilt:
        return SWERVING
    if -vy > limits.touchdown_descent_rate + math.sqrt(2 * limits.braking * max(0.0, y)):
        return HARD_LANDING
    return SAFE


@compile_inline
def _check_touchdown(state: State, limits: SafetyLimits) -> int:
    if abs(state[X] + SLIDING_SECONDS * state[VX]) > PAD_TOLERANCE:
        return TERRAIN
    is_soft = -state[VY] <= limits.touchdown_descent_rate and abs(state[TILT]) <= limits.touchdown_tilt
    return SAFE if is_soft else HARD_LANDING


@compile_inline
def _check_ground_action(state_estimate: Floats, action: int, max_steps: int, is_trusted: bool) -> int:
    x, _, vx, vy, _, _ = get_state(state_estimate)
    backup_action = select_ground_action(state_estimate)
    if backup_action != COAST:
        return SAFE if action == backup_action else WAKING
    can_nudge = is_trusted and max_steps > MIN_NUDGING_STEPS and abs(x + SLIDING_SECONDS * vx) < MAX_NUDGING_OFFSET
    is_settling = vy < -SETTLING_DESCENT_RATE
    return SAFE if action == COAST or is_settling or (can_nudge and action != MAIN) else WAKING


@compile_kernel
def _check_rollout(state_estimate: Floats, action: int, max_steps: int, fault_step: int, limits: SafetyLimits) -> int:
    """Simulate `action` and then the conservative law. Return the violation code."""
    state = get_state(state_estimate)
    estimated_dynamics = get_dynamics(state_estimate)
    for step_index in range(max_steps - int(limits.reserved_steps)):
        min_strength = limits.min_strength if state[Y] < FINAL_BRAKING_ALTITUDE else limits.min_upper_strength
        strength = 1.0 if step_index < fault_step else min_strength
        dynamics = replace_main_acceleration(estimated_dynamics, RATED_ACCELERATION * strength)
        main_duty, side_duty = decode_action(action)
        state = predict_state(state, main_duty, side_duty, dynamics)
        violation_code = _check_limits(state, limits)
        if violation_code != SAFE:
            return violation_code
        if is_below_terrain(state):
            return _check_touchdown(state, limits)
        action = select_airborne_action(state, dynamics.disturbance_x)
    return TIMEOUT


@compile_kernel
def _check_conservative_law(state_estimate: Floats, action: int, max_steps: int, limits: SafetyLimits) -> int:
    """Return the first violation code of any rollout."""
    for fault_step in FAULT_STEPS:
        violation_code = _check_rollout(state_estimate, action, max_steps, fault_step, limits)
        if violation_code != SAFE:
            return violation_code
    return SAFE


@compile_inline
def _compute_margin(state_estimate: Floats, action: int, max_steps: int) -> float:
    braking_steps = max_steps - BRAKING_RESERVED_STEPS
    return compute_braking_margin(get_state(state_estimate), get_dynamics(state_estimate), action, braking_steps)


@compile_kernel
def _select_braking_action(state_estimate: Floats, max_steps: int, preferred_action: int) -> int:
    """Return the braking law's action, or NO_ACTION where it does not apply. `preferred_action` may be NO_ACTION."""
    if is_on_ground(state_estimate) or -state_estimate[VY] < MIN_BRAKING_DESCENT_RATE:
        return NO_ACTION
    conservative_action = select_airborne_action(get_state(state_estimate), state_estimate[DISTURBANCE_X])
    if _check_conservative_law(state_estimate, conservative_action, max_steps, NOMINAL_LIMITS) == SAFE:
        return NO_ACTION
    best_action = NO_ACTION
    best_score = NO_TOUCHDOWN_MARGIN
    min_margin = MIN_COMMITTED_MARGIN if state_estimate[Y] < COMMITTED_ALTITUDE else MIN_BRAKING_MARGIN
    for action in (MAIN, COAST, LEFT, RIGHT):
        margin = _compute_margin(state_estimate, action, max_steps)
        score = margin + DUTY_WEIGHTS[action] * compute_action_duty(get_state(state_estimate), action)
        score += PROPOSAL_BONUS * (action == preferred_action)
        if margin > min_margin and score > best_score:
            best_action = action
            best_score = score
    return best_action


@compile_kernel
def _select_braking_actions(state_estimates: Floats, max_steps: int, preferred_actions: Ints) -> Ints:
    actions = np.empty_like(preferred_actions)
    for index, preferred_action in enumerate(preferred_actions):
        actions[index] = _select_braking_action(state_estimates[index], max_steps, preferred_action)
    return actions


@compile_kernel
def _check_action(state_estimate: Floats, action: int, max_steps: int, row: Floats, min_margin: float) -> int:
    """Return SAFE if either law lands after `action`, and otherwise the conservative law's violation code.

    `row` holds the fields of a SafetyLimits, and `min_margin` is what the braking law must leave, in m/s.
    """
    if is_on_ground(state_estimate):
        return _check_ground_action(state_estimate, action, max_steps, min_margin < STRICT_BRAKING_MARGIN)
    limits = SafetyLimits(row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9], row[10])
    violation_code = _check_conservative_law(state_estimate, action, max_steps, limits)
    if violation_code == SAFE or _compute_margin(state_estimate, action, max_steps) >= min_margin:
        return SAFE
    return violation_code


@compile_kernel
def _check_actions(
    state_estimates: Floats, actions: Ints, max_steps: int, limits: Floats, min_margins: Floats, codes: Ints
) -> None:
    for index, action in enumerate(actions):
        codes[index] = _check_action(state_estimates[index], action, max_steps, limits[index], min_margins[index])


class GymBackupPolicy(EstimatorMixin, BackupPolicy):
    """The conservative law of `teachers.gym.backup` where it lands, and otherwise the braking law, with their check."""

    violation_names: Sequence[str] = VIOLATION_NAMES
    is_model_exact = False

    def __init__(self) -> None:
        super().__init__(GymStateEstimator())

    @override
    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        super().reset(contexts)
        self._remaining_steps = MAX_STEPS
        self._veto_counts = np.zeros(len(contexts))

    @override
    def record_vetoes(self, env_indices: Ints) -> None:
        altitudes = self.estimator.observations[env_indices, Y] * OBSERVATION_SCALE[Y]
        self._veto_counts[env_indices] += np.where(altitudes < FINAL_BRAKING_ALTITUDE, FINAL_BRAKING_VETO_WEIGHT, 1)

    @override
    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        state_estimates = self.estimator.estimate_state(batch)
        no_actions = np.full(len(state_estimates), NO_ACTION)
        actions = _select_braking_actions(state_estimates, self._remaining_steps, no_actions)
        return PolicyOutput(np.where(actions == NO_ACTION, select_backup_actions(state_estimates), actions))

    @override
    def select_unprotected_actions(
        self, batch: ObservationBatch, batch_indices: Ints, proposed_actions: Ints, teacher_actions: Ints
    ) -> Ints:
        """The teacher would level the lander, which wastes the height that a fast descent has left."""
        is_trusted = self._veto_counts[batch.env_indices[batch_indices]] < BRAKING_VETO_RANGE[0]
        state_estimates = self.estimator.estimate_state(batch)[batch_indices]
        preferred_actions = np.where(is_trusted, proposed_actions, NO_ACTION)
        actions = _select_braking_actions(state_estimates, self._remaining_steps, preferred_actions)
        return np.where(actions == NO_ACTION, teacher_actions, actions)

    @override
    def check_recoverability(self, batch: ObservationBatch, batch_indices: Ints, actions: Ints) -> Ints:
        veto_counts = self._veto_counts[batch.env_indices[batch_indices]]
        strictness = np.interp(veto_counts, TIGHTENING_VETO_RANGE, (0, 1))[:, None]
        limits = (1 - strictness) * NOMINAL_LIMITS + strictness * STRICT_LIMITS
        min_margins = np.interp(veto_counts, BRAKING_VETO_RANGE, (0, STRICT_BRAKING_MARGIN))
        state_estimates = self.estimator.estimate_state(batch)[batch_indices]
        codes = np.empty_like(batch_indices)

        def check_slice(part: slice) -> None:
            rows = limits[part], min_margins[part], codes[part]
            _check_actions(state_estimates[part], actions[part], self._remaining_steps, *rows)

        run_in_threads(check_slice, len(batch_indices))
        return codes

    @override
    def observe_transition(self, transition: Transition) -> None:
        super().observe_transition(transition)
        self._remaining_steps -= 1
