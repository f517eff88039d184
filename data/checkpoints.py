"""The files that every kind of checkpoint has: safetensors weights, metadata and a training log."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.files import VersionedRecord, compute_sha256, read_json
from lunar_pilot.data.hub import resolve_directory

METADATA_FILE = "pilot.json"
WEIGHTS_FILE = "model.safetensors"
TRAINING_LOG_FILE = "training.json"


class CheckpointMetadata(VersionedRecord, frozen=True):
    """The keys of METADATA_FILE that all kinds share."""

    format: str = "lunar-pilot checkpoint"
    format_version: int = 1
    kind: str
    task: str


def resolve_checkpoint_directory(name: str | Path) -> Path:
    """Return the directory of a checkpoint. `name` is its path, a Hub id, or a run that has a `checkpoint/`."""
    directory = resolve_directory(str(name))
    if not (directory / METADATA_FILE).exists() and (directory / "checkpoint" / METADATA_FILE).exists():
        return directory / "checkpoint"
    return directory


def check_weights(path: Path) -> None:
    """Raise InputError unless `path` is a complete safetensors file."""
    try:
        with safe_open(path, "numpy"):
            return
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except SafetensorError:
        raise InputError(f"{path} is cut off or is not a safetensors file") from None


def read_training_log(directory: Path) -> dict[str, Any]:
    """Return a checkpoint's training curves, and the DAgger rounds from which it was selected."""
    path = directory / TRAINING_LOG_FILE
    return dict(read_json(path)) if path.exists() else {"curve": [], "rounds": []}


def compute_checkpoint_fingerprint(directory: Path) -> str:
    """Return a string that identifies a checkpoint's weights and metadata."""
    return compute_sha256(directory / WEIGHTS_FILE) + compute_sha256(directory / METADATA_FILE)
