import signal
import threading

import numpy as np
import osqp
import pytest
from scipy import sparse

from lunar_pilot.teachers.interrupts import forward_osqp_interrupts


@pytest.fixture
def endless_solver():
    """A solver whose tolerance is unreachable, and which receives SIGINT during its first solve."""
    matrix = np.random.default_rng(0).normal(size=(30, 30))
    bounds = np.ones(30)
    solver = osqp.OSQP()
    settings = {"eps_abs": 1e-300, "eps_rel": 0, "max_iter": 10**9, "time_limit": 0.5, "verbose": False}
    solver.setup(sparse.csc_matrix(matrix @ matrix.T), bounds, sparse.csc_matrix(matrix), -bounds, bounds, **settings)
    forward_osqp_interrupts()
    forward_osqp_interrupts()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    solver.start_timer = timer.start
    yield solver
    timer.join()
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("raise_error", [False, True])
def test_sigint_during_a_solve_raises_keyboard_interrupt(endless_solver, raise_error):
    with pytest.raises(KeyboardInterrupt):
        endless_solver.start_timer()
        endless_solver.solve(raise_error=raise_error)


def test_a_solve_continues_if_the_signal_handler_returns(endless_solver):
    received_signals = []
    signal.signal(signal.SIGINT, lambda signal_number, _: received_signals.append(signal_number))
    endless_solver.start_timer()
    assert endless_solver.solve(raise_error=False).info.status_val == osqp.SolverStatus.OSQP_TIME_LIMIT_REACHED
    assert received_signals == [signal.SIGINT]
