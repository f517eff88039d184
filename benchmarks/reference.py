"""The published arcade lander and its beam search in plain NumPy, written for clarity and not for speed.

It is the baseline for speed ratios and the tests' independent oracle, so it shares no code or constants with the
package. The protocol is from mraad/lunar-mpc-laya.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

GRAVITY = 1.62  # m/s^2
THRUST = 5.0  # m/s^2
TURN_RATE = 30.0  # degrees/s
RADIUS = 8.0  # m
SUBSTEP_SECONDS = 0.02
SUBSTEP_COUNT = 10  # per step
TIME_LIMIT = 180.0  # s
# The turn direction and the throttle of each action.
TURN = np.array([action // 3 - 1 for action in range(9)], dtype=float)
THROTTLE = np.array([action % 3 / 2 for action in range(9)])


@dataclass(frozen=True)
class Map:
    xs: tuple[float, ...]
    ys: tuple[float, ...]
    pads: tuple[tuple[float, float, float], ...]  # left edge, right edge, height

    def get_height_under_hull(self, x: np.ndarray) -> np.ndarray:
        """Return the maximum terrain height within one hull radius of each x."""
        edge_height = np.maximum(np.interp(x - RADIUS, self.xs, self.ys), np.interp(x + RADIUS, self.xs, self.ys))
        is_covered = np.abs(np.subtract.outer(x, self.xs)) <= RADIUS
        return np.asarray(np.maximum(edge_height, (is_covered * np.array(self.ys)).max(axis=-1)))


MAPS = {
    "classic": Map(
        (0, 80, 150, 240, 300, 370, 440, 560, 640, 720, 775, 825, 900, 1000),
        (85, 120, 30, 30, 105, 70, 20, 20, 100, 55, 40, 40, 130, 90),
        ((150, 240, 30), (440, 560, 20), (775, 825, 40)),
    ),
    "ridges": Map(
        (0, 60, 120, 210, 270, 330, 380, 430, 550, 600, 680, 780, 830, 900, 1000),
        (45, 70, 140, 140, 45, 25, 40, 70, 70, 30, 40, 210, 210, 80, 60),
        ((120, 210, 140), (430, 550, 70), (780, 830, 210)),
    ),
}


@dataclass
class LanderState:
    x: float
    y: float
    vx: float
    vy: float
    tilt: float  # degrees, positive towards +x
    fuel: float = 100.0
    substep_count: int = 0
    outcome: str = "flying"  # as published, "landed" is a soft landing on any pad


def sample_start(terrain: Map, seed: int, pad: int) -> LanderState:
    """Return the published start: three draws from Python's generator, in this order."""
    rng = random.Random(seed)
    offset = rng.uniform(-100, 100)
    vx = rng.uniform(-8, 8)
    tilt = rng.uniform(-12, 12)
    left, right, _ = terrain.pads[pad]
    return LanderState((left + right) / 2 + offset, 450.0, vx, -8.0, tilt)


def classify_state(terrain: Map, state: LanderState) -> str:
    if not RADIUS <= state.x <= 1000 - RADIUS or state.y > 750:
        return "out_of_bounds"
    if state.y - RADIUS <= terrain.get_height_under_hull(np.array(state.x)):
        is_on_pad = any(left + RADIUS <= state.x <= right - RADIUS for left, right, _ in terrain.pads)
        is_soft = abs(state.vx) <= 2 and -3 <= state.vy <= 0 and abs(state.tilt) <= 8
        return "landed" if is_on_pad and is_soft else "crashed"
    return "timeout" if state.substep_count >= round(TIME_LIMIT / SUBSTEP_SECONDS) else "flying"


def step_lander(terrain: Map, state: LanderState, action: int, engine_strength: float = 1.0) -> None:
    """Apply `action` for one step, with the main engine at the fraction `engine_strength` of its rated thrust."""
    turn = float(TURN[action])
    throttle = float(THROTTLE[action])
    requested_fuel = (0.65 * throttle + 0.04 * abs(turn)) * SUBSTEP_SECONDS
    for _ in range(SUBSTEP_COUNT):
        if state.outcome != "flying":
            return
        burned_fuel = min(requested_fuel, state.fuel)
        fuel_fraction = burned_fuel / requested_fuel if requested_fuel else 1.0
        state.fuel -= burned_fuel
        state.tilt = (state.tilt + fuel_fraction * turn * TURN_RATE * SUBSTEP_SECONDS + 180) % 360 - 180
        acceleration = fuel_fraction * throttle * engine_strength * THRUST
        state.vx += SUBSTEP_SECONDS * acceleration * math.sin(math.radians(state.tilt))
        state.vy += SUBSTEP_SECONDS * (acceleration * math.cos(math.radians(state.tilt)) - GRAVITY)
        state.x += SUBSTEP_SECONDS * state.vx
        state.y += SUBSTEP_SECONDS * state.vy
        state.substep_count += 1
        state.outcome = classify_state(terrain, state)


class Teacher:
    """Beam search over the nine actions, with a recursive-least-squares estimate of the thrust."""

    def __init__(self, terrain: Map, pad: int, *, horizon: int = 15, beam_width: int = 32) -> None:
        self.terrain = terrain
        self.pad = terrain.pads[pad]
        self.horizon = horizon
        self.beam_width = beam_width
        self.thrust = THRUST
        self.variance = 4.0

    def search_plan(self, state: LanderState, first_action: int | None = None) -> tuple[int, float]:
        """Return the best plan's first action and its cost. `first_action` forces that action."""
        nodes = np.array([[state.x, state.y, state.vx, state.vy, state.tilt]])
        total_costs = np.zeros(1)
        has_ended = np.zeros(1, dtype=bool)
        first_actions = np.zeros(1, dtype=int)
        for depth in range(self.horizon):
            choices = np.arange(9) if depth or first_action is None else np.array([first_action])
            parents = np.repeat(np.arange(len(nodes)), len(choices))
            actions = np.tile(choices, len(nodes))
            nodes = self.predict_step(nodes[parents], actions)
            costs, is_terminal = self.compute_stage_costs(nodes, actions)
            total_costs = total_costs[parents] + np.where(has_ended[parents], 0.0, costs)
            best = np.argsort(total_costs, kind="stable")[: self.beam_width]
            nodes = nodes[best]
            total_costs = total_costs[best]
            has_ended = (has_ended[parents] | is_terminal)[best]
            first_actions = (first_actions[parents] if depth else actions)[best]
        return int(first_actions[0]), float(total_costs[0])

    def update_estimate(self, state: LanderState, action: int, next_state: LanderState) -> None:
        if not THROTTLE[action] or next_state.outcome != "flying" or next_state.fuel <= 0:
            return
        substeps = np.arange(1, SUBSTEP_COUNT + 1)
        tilts = np.radians(state.tilt + TURN[action] * TURN_RATE * SUBSTEP_SECONDS * substeps)
        step_seconds = SUBSTEP_SECONDS * SUBSTEP_COUNT
        for direction, measured_acceleration in (
            (np.sin(tilts).mean(), (next_state.vx - state.vx) / step_seconds),
            (np.cos(tilts).mean(), (next_state.vy - state.vy) / step_seconds + GRAVITY),
        ):
            regressor = THROTTLE[action] * direction
            self.variance /= 0.97 + self.variance * regressor**2
            self.thrust += self.variance * regressor * (measured_acceleration - regressor * self.thrust)
        self.thrust = min(10.0, max(1.0, self.thrust))

    def predict_step(self, nodes: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Advance `nodes`, shape (node_count, 5), by one step of `actions`, shape (node_count,)."""
        x, y, vx, vy, tilt = nodes.T
        rotation = TURN[actions] * TURN_RATE * SUBSTEP_SECONDS
        acceleration = THROTTLE[actions] * self.thrust
        for _ in range(SUBSTEP_COUNT):
            tilt = (tilt + rotation + 180) % 360 - 180
            tilt_radians = np.radians(tilt)
            vx = vx + SUBSTEP_SECONDS * acceleration * np.sin(tilt_radians)
            vy = vy + SUBSTEP_SECONDS * (acceleration * np.cos(tilt_radians) - GRAVITY)
            x = x + SUBSTEP_SECONDS * vx
            y = y + SUBSTEP_SECONDS * vy
        return np.column_stack((x, y, vx, vy, tilt))

    def compute_stage_costs(self, nodes: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's cost for one step, and whether its plan terminates. Both have shape (node_count,)."""
        x, y, vx, vy, tilt = nodes.T
        left, right, height = self.pad
        offset = x - (left + right) / 2
        altitude = np.maximum(0, y - RADIUS - height)
        clearance = y - RADIUS - self.terrain.get_height_under_hull(x)
        is_off_pad = np.abs(offset) > (right - left) / 2 - RADIUS

        reference_vx = np.clip(-0.15 * offset, -10, 10)
        reference_tilt = np.clip(12 * (reference_vx - vx), -30, 30)
        reference_vy = -np.clip(0.12 * altitude, 0.7, 12)
        reference_vy = np.where(is_off_pad, np.maximum(reference_vy, 0.15 * (120 - altitude)), reference_vy)
        deceleration = np.maximum(0.2, 0.7 * self.thrust * np.cos(np.radians(tilt)) - GRAVITY)
        reference_vy = np.maximum(reference_vy, -np.sqrt(2 * deceleration * np.maximum(0.05, altitude)))
        rate = 0.005 * offset**2 + 0.4 * (vx - reference_vx) ** 2 + 2 * (vy - reference_vy) ** 2
        rate += 0.02 * (tilt - reference_tilt) ** 2 + 0.05 * THROTTLE[actions]
        rate += 0.05 * is_off_pad * np.maximum(0, 40 - clearance) ** 2

        is_out_of_bounds = (x < RADIUS) | (x > 1000 - RADIUS) | (y > 750)
        is_landing = ~is_off_pad & (np.abs(vx) <= 2) & (vy >= -3) & (vy <= 0) & (np.abs(tilt) <= 8)
        is_terminal = is_out_of_bounds | (clearance <= 0)
        terminal_cost = 1000.0 * (is_out_of_bounds | ~is_landing)
        return np.where(is_terminal, terminal_cost, rate * SUBSTEP_SECONDS * SUBSTEP_COUNT), is_terminal
