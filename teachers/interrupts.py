"""Restores Ctrl-C during OSQP solves.

OSQP replaces the SIGINT handler while it solves, and consumes the signal. The caller would see a failed solve, or a
normal one if the signal arrived during the last iteration, and continue.
"""

import ctypes
import functools
import signal
import sys
from collections.abc import Callable
from typing import Any


def forward_osqp_interrupts() -> None:
    """Make every later `osqp.OSQP.solve` in this process pass a consumed SIGINT on to Python's handler.

    This also covers users' teachers and libraries that call OSQP, such as CVXPY. It does nothing until `osqp` has been
    imported, and repeated calls have no further effect.
    """
    if osqp := sys.modules.get("osqp"):
        _wrap_solve_method(osqp.OSQP, osqp.SolverStatus.OSQP_SIGINT)


@functools.cache
def _load_interrupt_flag_getter(extension_path: str) -> Callable[[], int]:
    """Return OSQP's C function that reports a consumed SIGINT. Windows builds do not export it."""
    return getattr(ctypes.CDLL(extension_path), "osqp_is_interrupted", lambda: 0)


@functools.cache
def _wrap_solve_method(solver_class: Any, interrupted_status: int) -> None:
    original_solve = solver_class.solve

    @functools.wraps(original_solve)
    def solve_problem(solver: Any, *args: Any, **kwargs: Any) -> Any:
        is_interrupted = _load_interrupt_flag_getter(solver.ext.__file__)
        while True:
            try:
                result = original_solve(solver, *args, **kwargs)
            except sys.modules["osqp"].OSQPException as error:  # raise_error=True
                if error != interrupted_status:
                    raise
                result = None
            was_aborted = result is None or result.info.status_val == interrupted_status
            if was_aborted or is_interrupted():
                # The default handler raises KeyboardInterrupt. If the signal is ignored, an aborted solve is repeated.
                signal.raise_signal(signal.SIGINT)
            if not was_aborted:
                return result

    solver_class.solve = solve_problem
