"""Work that a command, in a process of its own, can avoid."""

import ctypes
import platform
import sys

M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_THRESHOLD = -3
MAX_RETAINED_BYTES = 128 << 20
MAX_HEAP_BLOCK_BYTES = 32 << 20  # the most that glibc allows


class _PandasBlocker:
    """An import finder that reports pandas as missing."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def skip_pandas_import() -> None:
    """Keep pyarrow from importing pandas for its first array, which is a third of a short command's time.

    pyarrow imports it only to recognize a `Series`. It tries once, and again if `to_pandas` or `from_pandas` is called.
    """
    if "pandas" in sys.modules or not (pyarrow := sys.modules.get("pyarrow")):
        return
    blocker = _PandasBlocker()
    sys.meta_path.insert(0, blocker)
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(blocker)


def retain_freed_memory() -> None:
    """Keep glibc from returning a training step's memory to the kernel. Page faults are a sixth of `nano`'s step."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_HEAP_BLOCK_BYTES)
