import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
LAYERS = [
    {"core"},
    {"worlds"},
    {"teachers", "prompts"},
    {"data"},
    {"students", "baselines", "shield"},
    {"tasks"},
    {"runtime"},
    {"lab"},
    {"pipeline"},
]


def test_every_package_is_declared_and_has_a_layer():
    setuptools_config = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = {path.parent.name for path in REPOSITORY_ROOT.glob("*/__init__.py")}
    assert setuptools_config["package-dir"] == {f"lunar_pilot.{name}": name for name in packages}
    assert packages == set.union(*LAYERS) == {path.parent.name for path in REPOSITORY_ROOT.glob("*/py.typed")}


def test_package_imports_only_from_lower_layers():
    for layer_index, layer in enumerate(LAYERS):
        lower_packages = set().union(*LAYERS[:layer_index])
        for package in layer:
            source = "".join(path.read_text() for path in (REPOSITORY_ROOT / package).rglob("*.py"))
            assert set(re.findall(r"(?:from|import) lunar_pilot\.(\w+)", source)) <= lower_packages | {package}


def test_help_and_generate_never_import_torch(tmp_path):
    script = f"""
import sys
from lunar_pilot.pipeline.cli import main
main(["--help"])
assert "numba" not in sys.modules
main(["generate", "--flights", "1", "--out", {str(tmp_path / "data")!r}])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_failed_command_prints_no_leak_report_from_a_nanobind_extension():
    pytest.importorskip("triton")
    script = "import gc, triton; gc.freeze(); from lunar_pilot.pipeline import cli; cli.run_process()"
    result = subprocess.run([sys.executable, "-c", script, "generate"], capture_output=True, text=True)
    assert result.stderr == "lunar-pilot: generate needs --out\n"
