"""Compilation of numba kernels, and their execution on several threads."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs

from lunar_pilot.core.source_hash import hash_module_sources

# These flags let min and max compile to single vector instructions. They also make isnan return False.
FAST_MATH = {"contract", "nnan", "ninf", "nsz"}
# A smaller slice finishes in less time than it takes to wake a thread.
MIN_EPISODES_PER_THREAD = 8
# A loky worker leaves SIGINT to its parent, and exits after `timeout` idle seconds even if the parent was killed.
LOKY_WORKER_OPTIONS = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN), "timeout": 20}

_single_threaded = ContextVar("single_threaded", default=False)


def get_cache_directory() -> Path:
    """Return the directory for compiled code: NUMBA_CACHE_DIR if it is set, else the user's cache directory."""
    return Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("lunar-pilot"))


class KernelCacheLocator:
    """A numba cache locator, keyed by the source of a kernel's module and of every project module that it imports.

    numba's own locators miss an edit to an imported constant or function, although both are compiled into the kernel.
    The key holds no absolute path, so identical installations share their machine code.
    """

    def __init__(self, source_hash: str, line_number: int) -> None:
        self._source_hash = source_hash
        self._line_number = line_number

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_file: str) -> KernelCacheLocator | None:
        """Return the locator for `function`, or None if the cache directory is not writable."""
        with suppress(OSError):
            locator = cls(hash_module_sources(Path(source_file)), function.__code__.co_firstlineno)
            locator.ensure_cache_path()
            return locator
        return None

    def get_cache_path(self) -> str:
        return str(get_cache_directory() / "kernels" / self._source_hash)

    def ensure_cache_path(self) -> None:
        directory = Path(self.get_cache_path())
        directory.mkdir(parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK):
            raise PermissionError(f"{directory} is not writable")

    def get_source_stamp(self) -> str:
        return self._source_hash

    def get_disambiguator(self) -> str:
        return str(self._line_number)


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call, release the GIL while it runs, and cache the machine code on disk."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", fastmath=FAST_MATH)(function)
    previous_locators = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{KernelCacheLocator.__name__}"
    try:
        with suppress(RuntimeError):  # The cache directory is not writable, so each process compiles.
            dispatcher.enable_caching()
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = previous_locators
    return cast(F, dispatcher)


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` into each kernel that calls it. Use it for loop bodies and higher-order functions."""
    return cast(F, numba.njit(inline="always", error_model="numpy", fastmath=FAST_MATH)(function))


def compile_borrowing[F: Callable[..., Any]](function: F, *, is_inlined: bool = True) -> F:
    """Compile a part of a kernel without reference counting. It cannot allocate an array.

    For a function that takes tuples of arrays, counting their references costs several times its own work.
    """
    options = {"error_model": "numpy", "fastmath": FAST_MATH, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(_nrt=False, forceinline=is_inlined, **options)(function))


def compile_subroutine[F: Callable[..., Any]](function: F) -> F:
    """As `compile_borrowing`, for a function that is too large to inline at each of its calls."""
    return compile_borrowing(function, is_inlined=False)


@compile_inline
def clip(value: float, low: float, high: float) -> float:
    """Limit `value` to the interval [low, high]."""
    return min(max(value, low), high)


@cache
def _get_system_cpu_count() -> int:
    import loky

    return int(loky.cpu_count())


def get_cpu_count() -> int:
    """Return the CPU count, limited by the affinity mask, the container's CPU quota and NUMBA_NUM_THREADS."""
    return min(int(numba.config.NUMBA_NUM_THREADS), _get_system_cpu_count())


def limit_kernels_to_one_thread() -> AbstractContextManager[object]:
    """Make `run_in_threads` use only the calling thread. Other threads are not affected."""
    return _single_threaded.set(True)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run kernels, torch and tokenizers on one thread, for when other processes occupy the remaining CPUs."""
    with ExitStack() as cleanup:
        cleanup.enter_context(limit_kernels_to_one_thread())
        if torch := sys.modules.get("torch"):
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if "TOKENIZERS_PARALLELISM" not in os.environ:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            cleanup.callback(os.environ.pop, "TOKENIZERS_PARALLELISM", None)
        yield


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_cpu_count())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def run_in_threads(process_slice: Callable[[slice], None], item_count: int) -> None:
    """Split `range(item_count)` into at most one slice per CPU, and process the slices concurrently.

    It uses plain threads, because numba's parallel loops crash forked children and compile slowly.

    Args:
        process_slice: Called once for each slice. It should release the GIL.
        item_count: The number of items, usually episodes.
    """
    if item_count < 2 * MIN_EPISODES_PER_THREAD or _single_threaded.get():
        process_slice(slice(0, item_count))
        return
    thread_count = min(get_cpu_count(), item_count // MIN_EPISODES_PER_THREAD)
    boundaries = [item_count * index // thread_count for index in range(thread_count + 1)]
    first_slice, *other_slices = (slice(start, stop) for start, stop in pairwise(boundaries))
    futures = [_get_thread_pool().submit(process_slice, item_slice) for item_slice in other_slices]
    process_slice(first_slice)
    for future in futures:
        future.result()
