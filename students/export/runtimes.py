"""Runs exported files as their user would: ONNX with ONNX Runtime, and C with the machine's compiler."""

import io
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.errors import InputError

FLOAT32_FORMAT = "%.9g"  # enough digits to recover any float32


def open_onnx_session(path: Path) -> Any:
    """Return a single-threaded `onnxruntime.InferenceSession` for the model at `path`."""
    import onnxruntime  # only after lunar_pilot.core, whose import turns its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])


def run_onnx_model(path: Path, features: NDArray[np.float32]) -> NDArray[Any]:
    """Return the `action` of the model at `path`, for `features` of shape (batch_size, feature_count)."""
    return np.asarray(open_onnx_session(path).run(["action"], {"features": features})[0])


def find_c_compiler() -> list[str] | None:
    """Return the command in the environment variable CC, or else `cc`. Returns None if it is not installed."""
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    return command if shutil.which(command[0]) else None


def _run_command(command: Sequence[str | Path], description: str, standard_input: str = "") -> str:
    try:
        return subprocess.run(command, input=standard_input, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        cause = " ".join(str(getattr(error, "stderr", None) or error).split())
        raise InputError(f"{description} failed: {cause:.300}. Set CC to a C99 compiler for this machine") from None


def run_c_model(
    compiler: Sequence[str],
    directory: Path,
    features: NDArray[np.float32],
    file_names: Sequence[str] = ("example.c", "model.c"),
) -> NDArray[np.float64]:
    """Compile an example program in `directory`, and run it.

    Args:
        compiler: The compiler's command, with any extra flags.
        directory: The exported sources. Nothing is written there.
        features: The rows of its standard input, shape (batch_size, feature_count).
        file_names: The program's source files.
    Returns:
        The rows that it prints, which by default are the actions, shape (batch_size, action_size).
    """
    rows = io.StringIO()
    np.savetxt(rows, features, FLOAT32_FORMAT)
    sources = [(directory / name).absolute() for name in file_names]
    with tempfile.TemporaryDirectory() as build_directory:
        executable = Path(build_directory, "example.exe")
        _run_command([*compiler, *sources, "-lm", "-o", executable], f"compiling with {compiler[0]}")
        output = _run_command([executable], f"the program that {compiler[0]} built", rows.getvalue())
    return np.loadtxt(io.StringIO(output), ndmin=2)
