"""Seeding for an environment that draws from `numpy.random` or `random`, and not from its own `np_random`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def get_global_state() -> tuple[Any, Any]:
    """Return the state of both global generators, in a form that can be compared."""
    algorithm, keys, *rest = np.random.get_state()
    return (algorithm, np.asarray(keys).tobytes(), *rest), random.getstate()


def _set_global_state(state: tuple[Any, Any]) -> None:
    (algorithm, keys, position, has_gaussian, gaussian), python_state = state
    np.random.set_state((algorithm, np.frombuffer(keys, np.uint32), position, has_gaussian, gaussian))
    random.setstate(python_state)


def seed_global_rngs(seed: int) -> None:
    np.random.seed(seed % 2**32)
    random.seed(seed)


class GlobalRngStream:
    """One episode's own state of the global generators."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._state: tuple[Any, Any] | None = None

    @contextmanager
    def activate_state(self) -> Iterator[None]:
        """Continue this stream inside a block, and leave the caller's state as it was."""
        outer_state = get_global_state()
        if self._state is None:
            seed_global_rngs(self._seed)
        else:
            _set_global_state(self._state)
        try:
            yield
        finally:
            self._state = get_global_state()
            _set_global_state(outer_state)
