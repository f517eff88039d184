"""Jobs on a Ray cluster. Functions and results go through Ray's object store, so nodes need no shared files."""

import io
import pickle
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import cloudpickle
import psutil

from lunar_pilot.core.errors import InputError, require_extra
from lunar_pilot.core.jobs import MAX_ATTEMPTS, WORKER_DIED_MESSAGE, run_job

with require_extra("ray"):
    import ray

CONNECT_TIMEOUT_SECONDS = 5
# Ray leaves a node's GPUs visible to a task that reserves none.
WORKER_RUNTIME_ENV = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}


class CpuPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles torch tensors and devices as CPU ones, because a Ray worker has no GPU."""

    def reducer_override(self, value: Any) -> Any:
        if torch := sys.modules.get("torch"):
            if isinstance(value, torch.device):
                return torch.device, ("cpu",)
            # A Parameter is pickled through its data, which is a plain tensor.
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter) and not value.is_cpu:
                return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def serialize_for_cpu(value: object) -> bytes:
    """Pickle `value` for a process without a GPU."""
    buffer = io.BytesIO()
    CpuPickler(buffer).dump(value)
    return buffer.getvalue()


def check_ray_address(address: str) -> None:
    """Fail quickly where `ray.init(address)` would retry for minutes or, given `local`, start a cluster."""
    if address == "auto":
        return
    url = urlsplit(address if "://" in address else f"//{address}")
    if not (url.hostname and url.port):
        raise ValueError("expected auto, host:port or ray://host:port")
    socket.create_connection((url.hostname, url.port), timeout=CONNECT_TIMEOUT_SECONDS).close()
    if not url.scheme and not any(process.info["name"].startswith("raylet") for process in _list_processes()):
        raise InputError(
            f"--ray {address} works only on a node of the cluster, and Ray is not running on this machine:"
            f" use --ray ray://{url.hostname}:10001, or join with `ray start --address {address}`"
        )


def _list_processes() -> Iterator[psutil.Process]:
    return psutil.process_iter(["name"], ad_value="")


def _connect_to_cluster(address: str) -> None:
    try:
        check_ray_address(address)
        ray.init(address, logging_level="ERROR", log_to_driver=False)
    except InputError:
        raise
    except ray.exceptions.AuthenticationError:
        raise InputError(
            f"Ray at {address} needs its authentication token: set RAY_AUTH_TOKEN, or copy ~/.ray/auth_token from the"
            " head node. If the cluster was started with RAY_AUTH_MODE=disabled, set that here too"
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"can't reach Ray at {address} ({error}): start it with `ray start --head --disable-usage-stats`"
        ) from None


def map_on_ray[Job](
    function: Callable[[Job], Any], jobs: Sequence[Job], address: str, worker_count: int | None
) -> Iterator[tuple[int, Any]]:
    """Run `function` on each job as a Ray task.

    Args:
        function: A function that cloudpickle can serialize.
        jobs: Its arguments.
        address: The cluster's address. It is ignored if this process is already connected.
        worker_count: The maximum number of concurrent tasks. Default: the cluster's CPU count.

    Yields:
        `(job_index, result)` in order of completion, where `result` is as `run_job` returns it.
    """
    try:
        serialized_function = serialize_for_cpu(function)
    except Exception as error:  # A user's object may raise any exception type from its pickling hooks.
        raise InputError(f"the task or pilot can't be sent to Ray: {error}") from None
    if not ray.is_initialized():
        _connect_to_cluster(address)
    function_reference = ray.put(serialized_function)
    task = ray.remote(max_retries=MAX_ATTEMPTS - 1, runtime_env=WORKER_RUNTIME_ENV)(run_job)
    pending_jobs = enumerate(jobs)
    job_index_by_reference: dict[Any, int] = {}
    try:
        for _ in jobs:
            # The limit bounds the results that wait in the object store, and follows a cluster that is resized.
            task_limit = worker_count or max(1, int(ray.cluster_resources().get("CPU", 1)))
            for job_index, job in islice(pending_jobs, max(0, task_limit - len(job_index_by_reference))):
                job_index_by_reference[task.remote(function_reference, job)] = job_index
            (reference,), _ = ray.wait(list(job_index_by_reference))
            yield job_index_by_reference.pop(reference), ray.get(reference)
    except ray.exceptions.WorkerCrashedError:
        raise InputError(WORKER_DIED_MESSAGE) from None
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"a Ray worker failed ({cause}): every node needs the same installation") from None
    finally:
        for reference in job_index_by_reference:
            ray.cancel(reference)
