"""Directories named by a path or by a Hugging Face Hub id."""

import glob
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from lunar_pilot.core.errors import InputError

HUB_ID_PATTERN = re.compile(r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?")
# Data only: no downloaded file is executed or unpickled.
DOWNLOAD_PATTERNS = ("*.json", "*.safetensors", "*.parquet", "*.txt", "*.model")
# A repository's other subdirectories may hold further checkpoints of several gigabytes each.
DOWNLOAD_SUBDIRECTORIES = ("actor", "adapter", "checkpoint", "data", "encoder", "reader", "tokenizer")
PROGRESS_DELAY_SECONDS = 2


def is_hub_id(name: str) -> bool:
    """Return whether `name` is a Hub id. `runs/typo` is a mistyped path if the directory `runs` exists."""
    return HUB_ID_PATTERN.fullmatch(name) is not None and not Path(name).parent.exists()


def disable_hub_telemetry() -> None:
    """Turn off the client's telemetry, even if it was imported before this package set its environment variable."""
    from huggingface_hub import constants

    if os.environ.get("HF_HUB_DISABLE_TELEMETRY", "1") == "1":
        constants.HF_HUB_DISABLE_TELEMETRY = True


def describe_hub_error(error: Exception) -> str:
    """Return the first line of the underlying cause of a client error."""
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def _download_snapshot(repo_id: str, revision: str | None, repo_type: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        """Appears only if the download takes a while, and is cleared afterwards."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs |= {"delay": PROGRESS_DELAY_SECONDS, "leave": False}
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    # `*` also matches `/` in these patterns, so the top level and the subdirectories need a call each.
    download = partial(snapshot_download, repo_id, repo_type=repo_type, tqdm_class=DelayedProgressBar)
    directory = Path(download(revision=revision, allow_patterns=list(DOWNLOAD_PATTERNS), ignore_patterns="*/*"))
    nested_patterns = [f"{name}/{pattern}" for name in DOWNLOAD_SUBDIRECTORIES for pattern in DOWNLOAD_PATTERNS]
    # The client warns if no file matches, so the second call names the files of the first again.
    top_level_names = [glob.escape(path.name) for path in directory.iterdir() if path.is_file()]
    commit_hash = directory.name
    return Path(download(revision=commit_hash, allow_patterns=top_level_names + nested_patterns))


def resolve_directory(name: str, repo_type: str = "model") -> Path:
    """Return a local directory, downloading it to the Hub's cache if necessary.

    Args:
        name: A path, `owner/name` or `owner/name@revision`.
        repo_type: `model` or `dataset`.
    """
    if Path(name).is_dir():
        return Path(name)
    match = HUB_ID_PATTERN.fullmatch(name)
    if not (match and is_hub_id(name)):
        raise InputError(f"{name} is not a directory" if Path(name).exists() else f"there is no directory {name}")

    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # httpx2 from version 2 of the client

    disable_hub_telemetry()
    try:
        return _download_snapshot(match["repo_id"], match["revision"], repo_type)
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise InputError(
            f"there is no directory {name}, and it won't download from the Hub ({describe_hub_error(error)}): check the"
            " name and the connection, run `hf auth login` if it is private, or give a local copy"
        ) from None
