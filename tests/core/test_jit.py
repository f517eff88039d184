import os
import shutil
import subprocess
import sys
from pathlib import Path

import loky
import numba
import pytest

from lunar_pilot.core import jit, source_hash

SOURCES = {
    "worlds/__init__.py": "",
    "worlds/values.py": "GRAVITY = 2.0\n",
    "worlds/unrelated.py": "NAME = 'first'\n",
    "worlds/derived.py": "from lunar_pilot.worlds import (  # (a module)\n    values,\n)\nSCALE = values.GRAVITY\n",
    "worlds/kernel.py": (
        "from lunar_pilot.core.jit import compile_kernel\n"
        "from lunar_pilot.worlds.derived import SCALE\n"
        "@compile_kernel\n"
        "def scale_value(value):\n"
        "    return SCALE * value\n"
    ),
}
SCRIPT = """
from lunar_pilot.worlds.kernel import scale_value
print(scale_value(1.0), sum(scale_value.stats.cache_hits.values()))
"""


def test_kernel_is_recompiled_only_after_an_edit_to_a_module_that_it_imports(tmp_path):
    package = tmp_path / "first/lunar_pilot"
    shutil.copytree(Path(jit.__file__).parent, package / "core")
    (package / "worlds").mkdir()
    (package / "__init__.py").touch()
    for name, source in SOURCES.items():
        (package / name).write_text(source)

    def run_kernel():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        output = subprocess.check_output(
            [sys.executable, "-Bc", SCRIPT], cwd=package.parent, env=environment, text=True
        )
        value, cache_hit_count = output.split()
        return float(value), int(cache_hit_count)

    assert run_kernel() == (2.0, 0)
    package = package.parent.rename(tmp_path / "second") / "lunar_pilot"
    (package / "worlds/unrelated.py").write_text("NAME = 'second'\n")
    assert run_kernel() == (2.0, 1)
    (package / "worlds/values.py").write_text("GRAVITY = 3.0\n")
    assert run_kernel() == (3.0, 0)


@pytest.mark.parametrize(
    "statement",
    [
        "import lunar_pilot.worlds.constants",
        "import lunar_pilot.worlds.constants as constants",
        "from lunar_pilot.worlds import constants as alias",
        "def get_gravity():\n    from lunar_pilot.worlds.constants import GRAVITY",
    ],
)
def test_source_hash_follows_each_form_of_import(statement, tmp_path, monkeypatch):
    digests = set()
    for gravity in (2, 3):
        directory = tmp_path / str(gravity) / "worlds"
        directory.mkdir(parents=True)
        (directory / "kernel.py").write_text(statement)
        (directory / "constants.py").write_text(f"import lunar_pilot.worlds.kernel\nGRAVITY = {gravity}")
        monkeypatch.setattr(source_hash, "PACKAGE_DIRECTORY", directory.parent)
        digests.add(source_hash.hash_module_sources(directory / "kernel.py"))
    assert len(digests) == 2


def test_kernel_runs_without_a_writable_cache_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(jit, "get_cache_directory", lambda: tmp_path / "file/cache")
    assert jit.compile_kernel(lambda value: value + 1)(1) == 2


@pytest.mark.parametrize(("quota", "thread_limit", "expected"), [(3, 64, 3), (64, 2, 2)])
def test_cpu_count_respects_the_container_quota_and_the_thread_limit(quota, thread_limit, expected, monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: quota)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", thread_limit)
    monkeypatch.setattr(jit, "_get_system_cpu_count", jit._get_system_cpu_count.__wrapped__)
    assert jit.get_cpu_count() == expected
