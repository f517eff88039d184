"""Atomic file writes, and stored records that carry a format version."""

import gc
import hashlib
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import Record, translate_validation_errors

RENAME_RETRY_DELAYS_SECONDS = (0.0, 0.1, 0.4, 1.5)


class VersionedRecord(Record, frozen=True):
    """A stored record. A subclass's defaults name its format, and the newest version that this program reads."""

    format: str
    format_version: int


def rename_path(source: Path, target: Path) -> Path:
    """Rename a file or directory to `target`, and return `target`.

    Windows refuses while a file in `source` is open. That may be a memory map that awaits garbage collection, or a
    virus scanner's handle, so the rename is retried.
    """
    for delay_seconds in RENAME_RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            return source.replace(target)
        gc.collect()
        time.sleep(delay_seconds)
    return source.replace(target)


def remove_path(path: Path) -> None:
    """Delete a file or directory, if it exists.

    A directory is renamed first, because a resumed run would take a partly deleted one for finished work.
    """
    deletion_path = path.with_name(f".removed-{path.name}")
    shutil.rmtree(deletion_path, ignore_errors=True)
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(rename_path(path, deletion_path))
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` only if the block finishes."""
    temporary_path = path.with_name(f".draft-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(temporary_path)
    try:
        yield temporary_path
        rename_path(temporary_path, path)
    finally:
        remove_path(temporary_path)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as JSON. NaN and infinity raise ValueError."""
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> Any:
    """Return the parsed content of `path`, or raise InputError."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except ValueError:
        raise InputError(f"{path} is cut off or is not JSON") from None


def read_versioned_json(path: Path, format_name: str, max_version: int) -> dict[str, Any]:
    """Read a JSON object, and check its format.

    Args:
        path: The file.
        format_name: The expected value of its key `format`.
        max_version: The highest accepted value of its key `format_version`.
    """
    if not path.is_file():
        raise InputError(f"{path.parent} is not a {format_name}: it has no {path.name}")
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != format_name:
        raise InputError(f"{path.parent} is not a {format_name}: its {path.name} was written by something else")
    version = content.get("format_version")
    if isinstance(version, int) and version > max_version:
        raise InputError(f"{path} has format version {version}, and this program reads up to {max_version}: upgrade it")
    return content


def read_versioned_record[R: VersionedRecord](path: Path, record_type: type[R]) -> R:
    """Read and validate the `record_type` that is stored at `path`."""
    fields = record_type.model_fields
    content = read_versioned_json(path, fields["format"].default, fields["format_version"].default)
    with translate_validation_errors(path):
        return record_type.model_validate(content)


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
