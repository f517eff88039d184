"""The state file from which an unfinished run resumes: one line that names the versions, and then a pickle."""

import io
import pickle
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle

from lunar_pilot.baselines.rewards import EnvFactory
from lunar_pilot.core.errors import InputError
from lunar_pilot.data.files import write_bytes

STATE_FORMAT_VERSION = 2  # increment it when a pickled class or attribute of this package changes
PICKLED_DISTRIBUTIONS = ("lunar-pilot", "stable-baselines3", "torch", "cma")
HEADER_PREFIX = b"train-rl state: "


def _describe_versions() -> bytes:
    versions = [f"{name} {version(name)}" for name in PICKLED_DISTRIBUTIONS]
    return ", ".join([f"format {STATE_FORMAT_VERSION}", *versions]).encode()


def save_state(path: Path, state: object, create_env: EnvFactory | None = None) -> None:
    """Write `state` to `path`. References to `create_env` are omitted, because a user's plant may not pickle."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            return "create_env" if create_env and value is create_env else None

    buffer = io.BytesIO()
    buffer.write(HEADER_PREFIX + _describe_versions() + b"\n")
    Pickler(buffer).dump(state)
    write_bytes(path, buffer.getvalue())


def load_state(path: Path, create_env: EnvFactory | None = None) -> Any:
    """Return what `save_state` wrote, with `create_env` restored. Raise InputError if another version wrote it."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, persistent_id: object) -> EnvFactory | None:
            return create_env

    with path.open("rb") as file:
        header = file.readline().rstrip()
        if header != HEADER_PREFIX + _describe_versions():
            has_versions = header.startswith(HEADER_PREFIX)
            saved_versions = header.removeprefix(HEADER_PREFIX).decode(errors="replace") if has_versions else "format 1"
            raise InputError(
                f"this unfinished run was saved by another version ({saved_versions}), and this one"
                f" ({_describe_versions().decode()}) cannot resume it: finish it with that version, or delete {path}"
                " to train from the start"
            )
        try:
            return Unpickler(file).load()
        except pickle.UnpicklingError, EOFError:
            raise InputError(f"{path} is truncated or corrupt: delete it to train from the start") from None
