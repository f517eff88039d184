import os
import pickle
import signal
import socket
import time
from pathlib import Path

import gymnasium
import pytest
import torch
from output_utils import read_outputs

from lunar_pilot import pipeline
from lunar_pilot.core import ray_workers
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.pipeline import Plant, collection


@pytest.fixture(scope="module")
def ray_address(tmp_path_factory):
    """A cluster on loopback. With a bootstrap file in its home directory, Ray queries no cloud metadata service."""
    import ray

    home_directory = tmp_path_factory.mktemp("home")
    (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")))
        patch.setenv("HOME", str(home_directory))
        patch.setenv("RAY_worker_niceness", "0")
        context = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    assert context.address_info["address"].startswith("127.0.0.1:")
    yield context.address_info["address"]
    ray.shutdown()


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(collection, "MAX_BATCH_SIZE", 4)


def test_ray_gives_the_same_rows_as_one_worker(ray_address, tmp_path):
    for name, options in (("local", {"workers": 1}), ("ray", {"ray": ray_address})):
        pipeline.generate(flights=6, out=tmp_path / name / "data", **options)
    assert read_outputs(tmp_path / "local") == read_outputs(tmp_path / "ray")
    assert (tmp_path / "local/data/manifest.json").read_text() == (tmp_path / "ray/data/manifest.json").read_text()


def test_compare_on_ray_equals_one_worker(ray_address, tmp_path):
    reports = [
        pipeline.compare(
            "nano,random", seeds="0", faults="1,0.4", shield="off", sweep=0, out=tmp_path / name, **options
        )
        for name, options in (("local", {"workers": 1}), ("ray", {"ray": ray_address}))
    ]
    assert [(row["pilot"], row["landed"]) for row in reports[1]["rows"]] == [("nano", 6), ("random", 0)]
    assert reports[0]["differences"] == reports[1]["differences"]
    assert read_outputs(tmp_path / "local/flights") == read_outputs(tmp_path / "ray/flights")


def test_dagger_on_ray_trains_the_same_weights_as_one_worker(ray_address, tmp_path):
    dataset = pipeline.generate(flights=3, workers=1, out=tmp_path / "data")
    student = pipeline.finetune(dataset, base="mlp", steps=2, out=tmp_path / "student")
    settings = {"data": dataset, "rounds": 1, "flights": 5, "validation_flights": 2, "steps": 2}
    for name, options in (("local", {"workers": 1}), ("ray", {"ray": ray_address})):
        pipeline.dagger(student, out=tmp_path / name, **settings, **options)
    for path in ("round-01/checkpoint/model.safetensors", "round-01/validation.json"):
        assert (tmp_path / "local" / path).read_bytes() == (tmp_path / "ray" / path).read_bytes()
    assert read_outputs(tmp_path / "local/round-01/dataset") == read_outputs(tmp_path / "ray/round-01/dataset")


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_worker_killed_during_an_episode_does_not_change_the_result(backend, request, tmp_path):
    parent_pid = os.getpid()
    killed_marker = tmp_path / "killed"
    retried_marker = tmp_path / "retried"

    def create_plant(waits_for_worker):
        def select_action(observation):
            if os.getpid() != parent_pid:
                if not killed_marker.exists() and abs(observation[3]) > 0.1:
                    killed_marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                if killed_marker.exists():
                    retried_marker.touch()
            # The parent would otherwise finish every job before its worker had started.
            elif waits_for_worker and list(tmp_path.glob("actual/*/options.json")):
                while not retried_marker.exists():
                    time.sleep(0.05)
            return int(observation[2] + observation[3] > 0)

        def create_env():
            return gymnasium.make("CartPole-v1", max_episode_steps=30)

        return Plant(create_env, teacher=select_action, fields=dict.fromkeys("xvaw", ""), actions=["left", "right"])

    options = {"workers": 2} if backend == "local" else {"ray": request.getfixturevalue("ray_address")}
    pipeline.generate(task=create_plant(False), flights=12, workers=1, out=tmp_path / "expected/data")
    pipeline.generate(task=create_plant(backend == "local"), flights=12, out=tmp_path / "actual/data", **options)
    assert killed_marker.exists()
    assert retried_marker.exists()
    assert read_outputs(tmp_path / "actual") == read_outputs(tmp_path / "expected")


def test_input_error_in_a_ray_worker_reaches_the_caller(ray_address):
    def reject_job(job):
        raise InputError(f"job {job} is invalid")

    with pytest.raises(InputError, match=r"^job 7 is invalid$"):
        list(WorkerPool(ray_address=ray_address).map(reject_job, [7], reject_job))


def test_ray_worker_has_no_gpu_and_no_usage_reporting(ray_address):
    def read_variable(name):
        return os.environ.get(name)

    names = ["CUDA_VISIBLE_DEVICES", "RAY_USAGE_STATS_ENABLED"]
    assert dict(WorkerPool(ray_address=ray_address).map(read_variable, names, read_variable)) == {0: "", 1: "0"}


def test_gpu_tensors_and_devices_are_sent_to_ray_as_cpu_ones():
    class MockGpuTensor(torch.Tensor):
        is_cpu = False

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    if torch.cuda.is_available():
        tensor = torch.nn.Parameter(torch.arange(3.0).cuda())
    else:
        tensor = torch.arange(3.0).as_subclass(MockGpuTensor)
    restored_tensor, restored_device = pickle.loads(ray_workers.serialize_for_cpu((tensor, torch.device("cuda:1"))))
    assert restored_tensor.is_cpu
    assert restored_tensor.tolist() == [0, 1, 2]
    assert restored_device == torch.device("cpu")


def test_ray_connection_errors_name_the_fix(monkeypatch):
    def reject_token(*_, **__):
        raise ray_workers.ray.exceptions.AuthenticationError("no token")

    monkeypatch.setattr(ray_workers.ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray_workers.ray, "init", reject_token)
    monkeypatch.setattr(ray_workers.psutil, "process_iter", lambda *_, **__: [])
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(InputError, match=r"only on a node of the cluster.* ray://127.0.0.1:10001"):
            list(WorkerPool(ray_address=address).map(abs, [1], abs))
        with pytest.raises(InputError, match="set RAY_AUTH_TOKEN"):
            list(WorkerPool(ray_address=f"ray://{address}").map(abs, [1], abs))


def test_function_that_cannot_be_pickled_runs_in_this_process():
    class Solver:
        def __reduce__(self):
            raise RuntimeError("symbols can't be pickled")

        def __call__(self, job):
            return 2 * job, os.getpid()

    assert dict(WorkerPool(2).map(Solver(), [3, 4], Solver())) == {0: (6, os.getpid()), 1: (8, os.getpid())}
