"""Short experiments that find how a user's environment treats seeds, and what state its episodes share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lunar_pilot.core.records import Actions, Floats
from lunar_pilot.worlds.global_rng import GlobalRngStream, get_global_state, seed_global_rngs

PROBE_STEP_COUNT = 16


@dataclass(frozen=True)
class EnvTraits:
    """What the simulator must allow for, so that its result equals a plain loop's."""

    uses_global_rng: bool = False
    is_singleton: bool = False  # the factory returns the same environment each time
    carries_state: bool = False  # an episode's start depends on the instance's earlier episodes
    ignores_seed: bool = False  # two new instances start differently from one seed
    has_shared_state: bool = False  # instances affect each other, as through a global or a class attribute
    is_deterministic: bool = True  # a seed and a sequence of actions always give the same observations

    @property
    def needs_one_instance(self) -> bool:
        return self.is_singleton or self.carries_state

    @property
    def is_sequential(self) -> bool:
        """Whether episodes must run one after another."""
        return self.needs_one_instance or self.ignores_seed or self.has_shared_state

    @property
    def seeding_problem(self) -> str | None:
        """Why one seed does not always give the same start, or None if it does."""
        if self.ignores_seed:
            return (
                "the environment's reset(seed=0) gives a different start each time: call super().reset(seed=seed),"
                " and draw from self.np_random"
            )
        if self.carries_state:
            return (
                "the environment's reset(seed=0) gives a start that depends on earlier episodes: draw from"
                " self.np_random, and freeze any wrapper's running statistics"
            )
        return None


class _Trace:
    """The observations and rewards of one short episode, with the global generators seeded."""

    def __init__(self, get_env: Callable[[], Any], flatten: Callable[[Any], Floats], seed: int) -> None:
        self._flatten = flatten
        self._stream = GlobalRngStream(seed)
        self._is_done = False
        with self._stream.activate_state():
            seeded_state = get_global_state()
            self.env = get_env()
            self.uses_global_rng = get_global_state() != seeded_state
            seed_global_rngs(seed)
            self.values = [flatten(self.env.reset(seed=seed)[0])]
            self.uses_global_rng |= get_global_state() != seeded_state

    def step(self, env_action: Any) -> None:
        if self._is_done:
            return
        with self._stream.activate_state():
            rng_state = get_global_state()
            observation, reward, terminated, truncated, _ = self.env.step(env_action)
            self.uses_global_rng |= get_global_state() != rng_state
        self.values.append(np.append(self._flatten(observation), reward))
        self._is_done = terminated or truncated

    def has_same_start(self, other: _Trace) -> bool:
        return np.array_equal(self.values[0], other.values[0])

    def has_same_values(self, other: _Trace) -> bool:
        return np.array_equal(np.concatenate(self.values), np.concatenate(other.values))


def probe_env(
    create_env: Callable[[], Any],
    flatten: Callable[[Any], Floats],
    actions: Actions,
    to_env_action: Callable[[Any], Any],
) -> EnvTraits:
    """Repeat seed 0 on a new instance, on a used one, and interleaved with another episode.

    Args:
        create_env: Returns an environment.
        flatten: Converts an observation to an array.
        actions: The codec actions of each probe episode, shape (step_count, *action_shape).
        to_env_action: Converts one of them.
    """

    def run_trace(get_env: Callable[[], Any]) -> _Trace:
        trace = _Trace(get_env, flatten, seed=0)
        for action in actions:
            trace.step(to_env_action(action))
        return trace

    first = run_trace(create_env)
    reused = run_trace(lambda: first.env)
    second = run_trace(create_env)
    is_singleton = second.env.unwrapped is first.env.unwrapped
    is_deterministic = first.has_same_values(second)
    has_shared_state = False
    if not is_singleton:
        interleaved = _Trace(lambda: second.env, flatten, seed=0)
        other = _Trace(lambda: first.env, flatten, seed=1)
        for action, other_action in zip(actions, actions[::-1], strict=True):
            other.step(to_env_action(other_action))
            interleaved.step(to_env_action(action))
        has_shared_state = is_deterministic and not interleaved.has_same_values(reused)
        first.env.close()
        second.env.close()
    ignores_seed = not first.has_same_start(second)
    return EnvTraits(
        uses_global_rng=first.uses_global_rng,
        is_singleton=is_singleton,
        carries_state=not ignores_seed and not first.has_same_start(reused),
        ignores_seed=ignores_seed,
        has_shared_state=has_shared_state,
        is_deterministic=is_deterministic,
    )
