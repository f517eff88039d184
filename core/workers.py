"""Independent jobs, run in this process, on local worker processes, or on a Ray cluster."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from queue import Empty, Queue, ShutDown, SimpleQueue
from threading import Event, Thread
from typing import Any

import cloudpickle

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.jit import LOKY_WORKER_OPTIONS, get_cpu_count, limit_to_one_thread
from lunar_pilot.core.jobs import MAX_ATTEMPTS, WORKER_DIED_MESSAGE, run_job
from lunar_pilot.core.progress import log_once

WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1"}


class LocalWorkers:
    """loky processes that apply one function to jobs. A job is retried if its process dies."""

    def __init__(self, serialized_function: bytes, process_count: int) -> None:
        self._serialized_function = serialized_function
        self._process_count = process_count
        self._stopped = Event()
        self._executor = self._get_executor()

    def _get_executor(self) -> Any:
        import loky

        return loky.get_reusable_executor(self._process_count, env=WORKER_ENVIRONMENT, **LOKY_WORKER_OPTIONS)

    def run_job(self, job: Any) -> Any:
        """Block until a process has run `job`, and return the result."""
        from loky import BrokenProcessPool

        for _ in range(MAX_ATTEMPTS):
            with suppress(BrokenProcessPool):
                return self._executor.submit(run_job, self._serialized_function, job).result()
            if not self._stopped.is_set():
                self._executor = self._get_executor()
        raise InputError(WORKER_DIED_MESSAGE)

    def kill_processes(self) -> None:
        self._stopped.set()
        self._executor.shutdown(kill_workers=True)


def _map_locally[Job](
    serialized_function: bytes, jobs: Sequence[Job], local_function: Callable[[Job], Any], worker_count: int
) -> Generator[tuple[int, Any]]:
    """Share `jobs` between this process and `worker_count - 1` others.

    An executor's own queue can't do this: it leaves the calling process idle, and assigns jobs to processes that are
    still starting. Here a process takes a job only when it is ready, so a short run never waits for a start-up.
    """
    workers = LocalWorkers(serialized_function, worker_count - 1)
    pending_jobs = Queue[tuple[int, Job]]()
    results = SimpleQueue[tuple[int, Any]]()
    for indexed_job in enumerate(jobs):
        pending_jobs.put(indexed_job)

    def dispatch_jobs() -> None:
        try:
            startup_error = workers.run_job(None)
        except Exception as error:
            startup_error = error
        if startup_error:
            return  # The calling process runs the jobs that remain.
        with suppress(Empty, ShutDown):
            while True:
                job_index, job = pending_jobs.get_nowait()
                try:
                    results.put((job_index, workers.run_job(job)))
                except Exception as error:
                    results.put((job_index, error))
                    return

    def get_next_result() -> tuple[int, Any]:
        if not results.empty():
            return results.get()
        try:
            job_index, job = pending_jobs.get_nowait()
        except Empty:
            return results.get()
        with limit_to_one_thread():
            return job_index, local_function(job)

    for _ in range(worker_count - 1):
        Thread(target=dispatch_jobs, daemon=True).start()
    try:
        for _ in jobs:
            yield get_next_result()
    except BaseException:
        pending_jobs.shutdown(immediate=True)
        workers.kill_processes()
        raise


@dataclass(frozen=True)
class WorkerPool:
    """Where jobs run.

    Attributes:
        worker_count: The number of single-threaded processes. Default: one per CPU.
        ray_address: A Ray cluster to use in place of local processes.
    """

    worker_count: int | None = None
    ray_address: str | None = None

    def map[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job], local_function: Callable[[Job], Result]
    ) -> Iterator[tuple[int, Result]]:
        """Apply `function` to each job.

        Args:
            function: What other processes run. It is serialized with cloudpickle.
            jobs: Its arguments, none of which is None.
            local_function: The equivalent that this process runs, which may also update a progress bar.

        Yields:
            `(job_index, result)`, in order of completion.
        """
        with closing(self._schedule_jobs(function, jobs, local_function)) as results:
            for job_index, result in results:
                if isinstance(result, Exception):
                    raise result
                yield job_index, result

    def _schedule_jobs[Job](
        self, function: Callable[[Job], Any], jobs: Sequence[Job], local_function: Callable[[Job], Any]
    ) -> Generator[tuple[int, Any]]:
        if self.ray_address and jobs:
            from lunar_pilot.core.ray_workers import map_on_ray

            yield from map_on_ray(function, jobs, self.ray_address, self.worker_count)
            return
        worker_count = min(self.worker_count or get_cpu_count(), len(jobs))
        if worker_count > 1 and (serialized_function := _try_serialize(function)):
            yield from _map_locally(serialized_function, jobs, local_function, worker_count)
            return
        for job_index, job in enumerate(jobs):
            with limit_to_one_thread() if self.worker_count == 1 else nullcontext():
                result = local_function(job)
            yield job_index, result


def _try_serialize(function: Callable[..., Any]) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:  # A user's object may raise any exception type from its pickling hooks, as CasADi's do.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        log_once(f"Running in one process, because the task or pilot can't be pickled: {cause}")
        return None
