"""LunarLander-v3 for `rl-finetune`'s exploration: Gymnasium's Box2D world, stepped with less overhead.

Validation and evaluation never use this module. They call Gymnasium's own `step`.
"""

import math
from collections.abc import Sequence
from typing import override

import numpy as np
from gymnasium.envs.box2d import lunar_lander
from gymnasium.envs.box2d.lunar_lander import FPS, SCALE

from lunar_pilot.core.records import Floats, Ints, Transition
from lunar_pilot.worlds.gym.conditions import MAX_STEPS, STEP_SECONDS, GymEpisodeConfig
from lunar_pilot.worlds.gym.world import (
    COAST_ACTION,
    FOOT_DEPTH,
    FUEL_COSTS,
    MAIN_ACTION,
    GymSimulator,
    LunarLanderEpisode,
)

VELOCITY_ITERATIONS = 180  # Gymnasium's
AIRBORNE_VELOCITY_ITERATIONS = 24  # with no ground contact, the two leg joints nearly converge in this many
POSITION_ITERATIONS = 60
HALF_WIDTH = lunar_lander.VIEWPORT_W / SCALE / 2  # m
HALF_HEIGHT = lunar_lander.VIEWPORT_H / SCALE / 2  # m
SIDE_ENGINE_LEVER = 17 / SCALE  # m, a literal in Gymnasium's `step`
SLEEP_STEPS = 25  # at rest, after which Box2D puts a body to sleep

DISTANCE_COST = 100.0  # the reward that Gymnasium subtracts per unit of observed distance from the pad's centre
MAX_PENALIZED_OFFSET = 0.2  # the pad's edge, in observed units. An episode that ends beyond it fails anyway.
STEP_COST = 0.1  # without it, a policy that explores never lets the body fall asleep
# Near misses are far more common than failures, so their costs teach a margin in far fewer episodes.
HULL_DEPTH = 10 / SCALE  # m from the hull's origin to its base
HULL_REACH = 17 / SCALE  # m to each side
MIN_HULL_CLEARANCE = 0.13  # m above the pad, half of that at rest
CLEARANCE_COST = 4.0  # per step, with no clearance left
EDGE_MARGIN = 0.15  # observed units from the screen's edge
EDGE_COST = 0.7  # per step, at the edge


def compute_near_miss_costs(observations: Floats) -> Floats:
    """Return the cost of a hull that nearly hits the pad or leaves the screen. `observations` is (batch_size, 8)."""
    distances = np.abs(observations[:, 0])
    tilts = observations[:, 4]
    hull_depths = HULL_DEPTH * np.cos(tilts) + HULL_REACH * np.abs(np.sin(tilts))
    clearances = observations[:, 1] * HALF_HEIGHT + FOOT_DEPTH - hull_depths
    clearance_deficits = np.clip(1 - clearances / MIN_HULL_CLEARANCE, 0, 1) * (distances < MAX_PENALIZED_OFFSET)
    edge_deficits = np.maximum(0, 1 - (1 - distances) / EDGE_MARGIN)
    costs: Floats = CLEARANCE_COST * clearance_deficits + EDGE_COST * edge_deficits
    return costs


class TrainingEpisode(LunarLanderEpisode):
    """Computes no shaping reward, so its `episode_return` means nothing. A windy episode uses Gymnasium's `step`."""

    def __init__(self, config: GymEpisodeConfig, airborne_iterations: int) -> None:
        super().__init__(config)
        self.coast_step_count = 0  # since an engine last fired
        self._airborne_iterations = airborne_iterations
        self._rest_height = self.env.helipad_y + lunar_lander.LEG_DOWN / SCALE
        self._pose = (*self.env.lander.position, self.env.lander.angle)
        if not self.env.enable_wind:
            self._dispersions = self.env.np_random.uniform(-1, 1, (MAX_STEPS, 2)) / SCALE

    def _fire_engine(self, action: int) -> None:
        x, y, angle = self._pose
        sin = math.sin(angle)
        cos = math.cos(angle)
        axial, lateral = self._dispersions[self.step_count].tolist()
        if action == MAIN_ACTION:
            axial = lunar_lander.MAIN_ENGINE_Y_LOCATION / SCALE + 2 * axial
            power = lunar_lander.MAIN_ENGINE_POWER * self._main_strengths.item(self.step_count)
        else:
            lateral = 3 * lateral + (action - MAIN_ACTION) * lunar_lander.SIDE_ENGINE_AWAY / SCALE
            power = lunar_lander.SIDE_ENGINE_POWER * self._side_strengths.item(self.step_count)
            x -= sin * SIDE_ENGINE_LEVER
            y += cos * lunar_lander.SIDE_ENGINE_HEIGHT / SCALE
        offset_x = sin * axial - cos * lateral
        offset_y = -cos * axial - sin * lateral
        self._impulse.apply_unscaled((-offset_x * power, -offset_y * power), (x + offset_x, y + offset_y), True)

    @override
    def step(self, action: int) -> float:
        self.coast_step_count = self.coast_step_count + 1 if action == COAST_ACTION else 0
        env = self.env
        if env.enable_wind:
            return super().step(action)
        if action != COAST_ACTION:
            self._fire_engine(action)
        is_near_ground = env.world.contactCount > 0  # counts overlapping bounding boxes, so it precedes a touch
        iterations = VELOCITY_ITERATIONS if is_near_ground else self._airborne_iterations
        env.world.Step(STEP_SECONDS, iterations, POSITION_ITERATIONS)

        hull = env.lander
        position = hull.position
        velocity = hull.linearVelocity
        x, y, angle = self._pose = position.x, position.y, hull.angle
        self.observation = (
            x / HALF_WIDTH - 1,
            (y - self._rest_height) / HALF_HEIGHT,
            velocity.x * HALF_WIDTH / FPS,
            velocity.y * HALF_HEIGHT / FPS,
            angle,
            20 * hull.angularVelocity / FPS,
            env.legs[0].ground_contact,
            env.legs[1].ground_contact,
        )
        self.step_count += 1
        self.terminated = env.game_over or not 0 < x < 2 * HALF_WIDTH or (is_near_ground and not hull.awake)
        self.truncated = self.step_count >= MAX_STEPS
        return 0.0


class GymTrainingSimulator(GymSimulator):
    """With `airborne_iterations` at VELOCITY_ITERATIONS, its trajectories are those of `GymSimulator`.

    Its reward is Gymnasium's without the shaping potential, whose differences sum to a constant minus the final
    distance from the pad's centre. They are ten times a step's fuel cost, so a critic's error on them would hide it.
    """

    _episodes: list[TrainingEpisode]  # type: ignore[assignment]

    def __init__(self, airborne_iterations: int = AIRBORNE_VELOCITY_ITERATIONS) -> None:
        self._airborne_iterations = airborne_iterations

    @override
    def reset(self, configs: Sequence[GymEpisodeConfig]) -> Floats:
        self._episodes = [TrainingEpisode(config, self._airborne_iterations) for config in configs]
        return np.array([episode.observation for episode in self._episodes], dtype=float)

    @override
    def step(self, env_indices: Ints, actions: Ints) -> Transition:
        transition = super().step(env_indices, actions)
        final_offsets = np.minimum(np.abs(transition.observation[:, 0]), MAX_PENALIZED_OFFSET) * transition.done
        rewards = -np.take(FUEL_COSTS, actions) - DISTANCE_COST * final_offsets - STEP_COST
        rewards -= compute_near_miss_costs(transition.observation)
        return Transition(env_indices, actions, transition.observation, transition.done, rewards)

    def get_hidden_states(self, env_indices: Ints) -> Floats:
        """Return how long each lander has coasted, relative to the time to fall asleep, shape (batch_size, 1)."""
        coast_steps = [self._episodes[env_index].coast_step_count for env_index in env_indices.tolist()]
        hidden_states: Floats = np.minimum(np.array(coast_steps) / SLEEP_STEPS, 2.0)[:, None]
        return hidden_states
