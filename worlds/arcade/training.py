"""The arcade simulator for `rl-finetune`'s exploration, which needs a reward that the game does not have."""

import math
from typing import override

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Bools, Floats, Ints, Transition
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.physics import FUEL, RADIUS, TILT, VX, VY, X, Y
from lunar_pilot.worlds.arcade.simulator import ArcadeSimulator

# Near misses are far more common than failures, so their costs teach a margin in far fewer episodes.
# All costs are in fuel units.
TOUCHDOWN_COST = 8.0  # for each of the four landing limits that is just reached
TOUCHDOWN_EXPONENT = 3  # of the fraction of a limit that is used
BRAKING_DECELERATION = 0.32  # m/s^2, a little less than a x0.4 engine gives
TOUCHDOWN_RATE = 1.8  # m/s
OVERSPEED_COST = 0.15  # per step, and per m/s above the descent rate from which that deceleration reaches it
MAX_PENALIZED_OVERSPEED = 4.0  # m/s
MIN_CLEARANCE = 20.0  # m above the ground outside the target pad
CLEARANCE_COST = 0.5  # per step, with no clearance left


@compile_inline
def _compute_limit_cost(value: float, limit: float) -> float:
    return TOUCHDOWN_COST * min(1.0, abs(value) / limit) ** TOUCHDOWN_EXPONENT


@compile_kernel
def compute_near_miss_costs(
    lander_states: Floats, env_indices: Ints, done: Bools, terrains: Floats, target_edges: Floats
) -> Floats:
    """Compute the cost of a fast descent, of low flight, and of a touchdown that is near its limits.

    Args:
        lander_states: After the step, shape (episode_count, 7).
        env_indices: The episodes that made the step, shape (batch_size,).
        done: Whether it ended them, shape (batch_size,).
        terrains: Terrain segments, shape (episode_count, segment_count, 4).
        target_edges: The left and right edge of the target pad, shape (batch_size, 2).
    Returns:
        Shape (batch_size,).
    """
    costs = np.zeros(len(env_indices))
    for batch_index, env_index in enumerate(env_indices):
        state = lander_states[env_index]
        left, right = target_edges[batch_index]
        offset = state[X] - (left + right) / 2
        tolerance = (right - left) / 2 - RADIUS
        ground_height = physics.get_max_terrain_height(terrains[env_index], state[X], state[X])
        clearance = max(0.0, state[Y] - RADIUS - ground_height)
        overspeed = -state[VY] - math.sqrt(TOUCHDOWN_RATE**2 + 2 * BRAKING_DECELERATION * clearance)
        cost = OVERSPEED_COST * min(max(0.0, overspeed), MAX_PENALIZED_OVERSPEED)
        if abs(offset) > tolerance:
            cost += CLEARANCE_COST * max(0.0, 1 - clearance / MIN_CLEARANCE)
        if done[batch_index]:
            cost += _compute_limit_cost(offset, max(tolerance, 1.0))
            cost += _compute_limit_cost(state[VX], physics.MAX_LANDING_VX)
            cost += _compute_limit_cost(state[VY], physics.MAX_LANDING_DESCENT_RATE)
            cost += _compute_limit_cost(state[TILT], physics.MAX_LANDING_TILT)
        costs[batch_index] = cost
    return costs


class ArcadeTrainingSimulator(ArcadeSimulator):
    """The reward is minus the fuel burned in the step, and minus `compute_near_miss_costs`."""

    @override
    def step(self, env_indices: Ints, actions: Ints) -> Transition:
        previous_fuel = self._states[env_indices, FUEL]
        transition = super().step(env_indices, actions)
        target_edges = self._pad_edges[env_indices, self._target_indices[env_indices]]
        costs = compute_near_miss_costs(self._states, env_indices, transition.done, self._terrains, target_edges)
        rewards = self._states[env_indices, FUEL] - previous_fuel - costs
        return Transition(env_indices, actions, transition.observation, transition.done, rewards)

    def get_hidden_states(self, env_indices: Ints) -> Floats:
        """Return the position on the map, the fuel, the sensor noise and the delay, shape (batch_size, 5)."""
        states = self._states[env_indices]
        return np.column_stack(
            [
                states[:, X] / physics.WIDTH,
                states[:, Y] / physics.CEILING,
                states[:, FUEL] / physics.FUEL_CAPACITY,
                self._noise_scales[env_indices],
                self._is_delayed[env_indices],
            ]
        )
