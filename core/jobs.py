"""What a worker process runs, whether it is local or on a Ray cluster."""

import pickle
from functools import lru_cache
from typing import Any

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.jit import limit_to_one_thread

MAX_ATTEMPTS = 4  # per job, if its worker dies
WORKER_DIED_MESSAGE = f"a worker died {MAX_ATTEMPTS} times on one batch, possibly out of memory: reduce --workers"


@lru_cache(maxsize=1)
def _deserialize_function(serialized_function: bytes) -> Any:
    return pickle.loads(serialized_function)


def run_job(serialized_function: bytes, job: Any) -> Any:
    """Apply a pickled function to `job`, on one thread.

    Args:
        serialized_function: The pickled function. A worker deserializes it once.
        job: The function's argument, or None to deserialize the function without calling it.

    Returns:
        The result, or the InputError that was raised. An executor would wrap a raised error in its own type.
    """
    try:
        function = _deserialize_function(serialized_function)
        with limit_to_one_thread():
            return None if job is None else function(job)
    except InputError as error:
        return error
