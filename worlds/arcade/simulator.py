"""A batch of arcade episodes, with their hidden faults, sensor noise and action delay."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from lunar_pilot.core.episode import EpisodeConfig, EpisodeContext, make_rng
from lunar_pilot.core.records import Floats, Ints, Transition
from lunar_pilot.core.validation import Record
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.maps import Map, Pad, stack_terrain_segments

Objective = Literal["quick", "thrifty"]
# The standard deviation of each observation column at noise = 1: m, m, m/s, m/s and degrees.
SENSOR_SIGMA = np.array([0.5, 0.5, 0.1, 0.1, 0.5, 0.0, 0.0])


class Start(Record, frozen=True):
    x: float
    y: float
    vx: float = Field(default=0.0, ge=-100, le=100)
    vy: float = Field(default=0.0, ge=-100, le=100)
    tilt: float = Field(default=0.0, ge=-180, le=180)


@dataclass(frozen=True)
class ArcadeEpisodeContext(EpisodeContext):
    """The map, the target, and the ratings of the lander's sensors and actuators."""

    map: Map
    target: Pad
    noise: float  # a multiple of SENSOR_SIGMA
    delay: int  # steps
    objective: Objective | None
    instructions: tuple[str, ...]  # paraphrases of one instruction, used in rotation


class ArcadeEpisodeConfig(EpisodeConfig, frozen=True):
    pad: int
    map: Map
    start: Start
    fuel: float = physics.FUEL_CAPACITY
    noise: float = 0.0  # a multiple of SENSOR_SIGMA
    delay: int = 0  # steps from an action to its effect: 0 or 1
    manner: Objective | None = None
    order: str | None = None  # the instruction: the pad and the objective in plain language
    rewordings: tuple[str, ...] = ()  # its paraphrases, one for each step after the first, in rotation

    @property
    def target_index(self) -> int:
        return self.pad

    def create_context(self) -> ArcadeEpisodeContext:
        return ArcadeEpisodeContext(
            policy_seed=super().create_context().policy_seed,
            instruction_schedule=self.instructions,
            map=self.map,
            target=self.map.pads[self.pad],
            noise=self.noise,
            delay=self.delay,
            objective=self.manner,
            instructions=(self.order or "", *self.rewordings),
        )


def _compute_strength_schedule(config: EpisodeConfig) -> list[Floats]:
    times = np.arange(physics.MAX_SUBSTEPS // physics.SUBSTEP_COUNT + 1, dtype=float) * physics.STEP_SECONDS
    return [config.compute_strengths(part, times) for part in physics.FAULT_PARTS]


def _stack_pad_edges(maps: Sequence[Map]) -> Floats:
    edges = np.zeros((len(maps), max(len(terrain.pads) for terrain in maps), 2))
    for index, terrain in enumerate(maps):
        edges[index, : len(terrain.pads)] = [(pad.left, pad.right) for pad in terrain.pads]
    return edges


class ArcadeSimulator:
    """Observations are [x, y, vx, vy, tilt, fuel, seconds]. Faults take effect at the start of a step."""

    def reset(self, configs: Sequence[ArcadeEpisodeConfig]) -> Floats:
        """Start one episode per configuration, and return the observations, shape (len(configs), 7)."""
        maps = [config.map for config in configs]
        self._configs = configs
        self._states = np.array([[*config.start.model_dump().values(), config.fuel, 0.0] for config in configs])
        self._outcomes = np.full(len(configs), physics.FLYING)
        self._strengths = np.array([_compute_strength_schedule(config) for config in configs])
        self._terrains = stack_terrain_segments(maps)
        self._pad_edges = _stack_pad_edges(maps)
        self._target_indices = np.array([config.pad for config in configs])
        self._noise_scales = np.array([config.noise for config in configs])
        self._sensor_rngs = [make_rng("sensors", config.seed, config.pad) for config in configs]
        self._is_delayed = np.array([config.delay > 0 for config in configs])
        self._pending_actions = np.full(len(configs), physics.NOOP_ACTION)
        return self._measure_states(np.arange(len(configs)))

    def step(self, env_indices: Ints, actions: Ints) -> Transition:
        """Advance the episodes `env_indices` by one step. Both arguments have shape (batch_size,)."""
        if actions.min() < 0 or actions.max() >= physics.ACTION_COUNT:
            raise ValueError(f"actions must be from 0 to {physics.ACTION_COUNT - 1}, not {actions.tolist()}")
        applied_actions = np.where(self._is_delayed[env_indices], self._pending_actions[env_indices], actions)
        self._pending_actions[env_indices] = actions
        physics.step_physics(
            self._states,
            self._outcomes,
            env_indices,
            applied_actions,
            self._strengths,
            self._terrains,
            self._pad_edges,
            self._target_indices,
        )
        done = self._outcomes[env_indices] != physics.FLYING
        return Transition(env_indices, actions, self._measure_states(env_indices), done)

    def update_faults(self, env_index: int, config: EpisodeConfig) -> None:
        """Replace the faults of the running episode `env_index` with those of `config`."""
        self._strengths[env_index] = _compute_strength_schedule(config)

    def update_target(self, env_index: int, config: ArcadeEpisodeConfig) -> None:
        """Score the running episode `env_index` on the pad of `config`."""
        self._target_indices[env_index] = config.pad

    def get_episode_results(self) -> list[dict[str, Any]]:
        return [
            {
                "outcome": physics.OUTCOME_NAMES[outcome],
                "on_target": bool(outcome == physics.LANDED),
                "seconds": state[physics.SECONDS],
                "fuel_used": config.fuel - state[physics.FUEL],
                "return": None,
                "final_state": state.tolist(),
            }
            for config, state, outcome in zip(self._configs, self._states, self._outcomes, strict=True)
        ]

    def _measure_states(self, env_indices: Ints) -> Floats:
        observations = self._states[env_indices]
        for batch_index in np.flatnonzero(self._noise_scales[env_indices]):
            env_index = env_indices[batch_index]
            samples = self._sensor_rngs[env_index].standard_normal(len(SENSOR_SIGMA))
            observations[batch_index] += samples * SENSOR_SIGMA * self._noise_scales[env_index]
        return observations
