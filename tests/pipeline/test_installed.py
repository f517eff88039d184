import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import matplotlib
import pytest
from packaging.requirements import Requirement

from lunar_pilot.core.jit import get_cache_directory
from lunar_pilot.data.files import read_json

REPOSITORY_ROOT = Path(__file__).parents[2]
OFFLINE_SCRIPT = """
import socket, sys
def reject_connection(*_):
    raise AssertionError("the command tried to use the network")
socket.socket.connect = socket.getaddrinfo = reject_connection
from lunar_pilot.pipeline import cli
assert cli.__file__.startswith(sys.argv.pop(1))
cli.run_process()
"""
# No context runs. benchmarks/demo.py runs the whole command.
SHORTER_DEMO_SCRIPT = """
from lunar_pilot.tasks.arcade import TASK
TASK.defaults.demo["shield-eval"]["context"] = 0
"""
LIBRARY_NOISE = re.compile(r"nanobind|swig|pygame|\wWarning|\.py:\d|Exception ignored", re.IGNORECASE)


class Installation(NamedTuple):
    site_directory: Path
    wheel_path: Path
    clone_directory: Path


def run_process(*arguments, check=True, **options):
    result = subprocess.run(list(map(str, arguments)), text=True, capture_output=True, **options)
    assert not (check and result.returncode), result.stderr
    return result


def collect_dependencies(distribution, extras=(), collected=None):
    """Return the installed distributions that pip would install with `distribution`, by name and extras."""
    collected = {} if collected is None else collected
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        key = (requirement.name, *requirement.extras)
        if key not in collected and (not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))):
            collected[key] = metadata.distribution(requirement.name)
            assert requirement.specifier.contains(collected[key].version, prereleases=True), requirement
            collect_dependencies(collected[key], requirement.extras, collected)
    return collected


def create_minimal_environment(directory, distribution):
    """Create a venv that links to the declared dependencies and nothing else, and return its interpreter."""
    run_process(sys.executable, "-m", "venv", "--without-pip", directory)
    site_directory = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    dependencies = collect_dependencies(distribution).values()
    top_level_paths = {
        dependency.locate_file(name)
        for dependency in dependencies
        for name in {line.partition(",")[0].partition("/")[0] for line in dependency.read_text("RECORD").splitlines()}
        if name not in ("..", "__pycache__")
    }
    for path in top_level_paths:
        (site_directory / path.name).symlink_to(path)
    return directory / "bin/python"


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """A read-only installation of a wheel that pip builds from a git URL of the working tree."""
    directory = tmp_path_factory.mktemp("installed")
    clone_directory = directory / "clone"
    site_directory = directory / "site"
    listing = run_process("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY_ROOT)
    for name in listing.stdout.splitlines():
        if (REPOSITORY_ROOT / name).exists():
            (clone_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(REPOSITORY_ROOT / name, clone_directory / name)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy"]):
        run_process("git", "-c", "core.compression=0", *arguments, cwd=clone_directory)
    pip = sys.executable, "-m", "pip"
    git_url = f"git+{clone_directory.as_uri()}"
    run_process(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", git_url, cwd=directory)
    (wheel_path,) = directory.glob("*.whl")
    run_process(*pip, "install", "--no-index", "--no-deps", "--no-compile", "--target", site_directory, wheel_path)
    for path in site_directory.rglob("*"):
        path.chmod(0o555)
    yield Installation(site_directory, wheel_path, clone_directory)
    for path in site_directory.rglob("*"):
        path.chmod(0o755)


def test_wheel_has_every_source_file_and_one_top_level_package(installation):
    names = zipfile.ZipFile(installation.wheel_path).namelist()
    packaged_names = {name.removeprefix("lunar_pilot/") for name in names if name.startswith("lunar_pilot/")}
    packages = [path.parent.name for path in REPOSITORY_ROOT.glob("*/py.typed")]
    listing = run_process("git", "ls-files", *packages, cwd=installation.clone_directory)
    assert packaged_names == set(listing.stdout.splitlines())
    assert len({name.split("/")[0] for name in names}) == 2


def test_demo_lands_alone_from_a_read_only_install_without_extras_compiler_or_network(installation, tmp_path):
    site_directory = installation.site_directory
    installed_paths = sorted(site_directory.rglob("*"))
    python = create_minimal_environment(tmp_path / "venv", *metadata.distributions(path=[str(site_directory)]))
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    # Nothing else is inherited: no telemetry switch, and no compiler on the PATH.
    environment = {
        "PATH": str(python.parent),
        "HOME": str(home_directory),
        "PYTHONPATH": str(site_directory),
        "PYTHONDONTWRITEBYTECODE": "1",
        "NUMBA_CACHE_DIR": str(get_cache_directory()),
        "MPLCONFIGDIR": matplotlib.get_cachedir(),
        **{name: os.environ[name] for name in ("OMP_NUM_THREADS", "LD_LIBRARY_PATH") if name in os.environ},
    }

    def run_command(*arguments, check=True, setup_script=""):
        command = python, "-c", setup_script + OFFLINE_SCRIPT, site_directory, *arguments
        result = run_process(*command, check=check, cwd=tmp_path, env=environment)
        assert not LIBRARY_NOISE.search(result.stdout + result.stderr), result.stderr
        return result

    run_command("demo", "--out", "demo", setup_script=SHORTER_DEMO_SCRIPT)
    report = read_json(tmp_path / "demo/report.json")
    training_log = read_json(tmp_path / "demo/checkpoint/training.json")
    rounds = training_log["rounds"]
    assert report["alone"]
    assert [row["landed"] for row in report["rows"]] == [30, 30, 30]
    assert rounds[training_log["chosen"]]["veto_rate"] < rounds[0]["veto_rate"] / 2
    assert (tmp_path / "demo/dataset/manifest.json").exists()
    assert "90 of 90 flights landed alone" in (tmp_path / "demo/report.html").read_text()

    run_command("shield-eval", "ppo", "--seeds", "0", "--shield", "off", "--no-labels", "--out", "ppo")
    assert read_json(tmp_path / "ppo/report.json")["total"]["landed"] == 2
    failure = run_command("lab", check=False)
    assert failure.returncode
    assert 'pip install ".[lab]"' in failure.stderr
    assert not list(home_directory.iterdir())
    assert sorted(site_directory.rglob("*")) == installed_paths  # root ignores the file modes
