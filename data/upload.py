"""Uploads to the Hub. Each is one commit, so a repository is never partly updated."""

from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # httpx2 from version 2 of the client

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.hub import describe_hub_error, disable_hub_telemetry

type UploadFiles = Mapping[str, Path | bytes]  # content by path in the repository

CARD_FILE = "README.md"
# Such files from an earlier upload would be read as part of a later one, so they are deleted.
REPLACED_FILE_PATTERNS = ("data/train-*.parquet", "data/validation-*.parquet", "training.safetensors")


class UploadResult(NamedTuple):
    commit_hash: str
    is_private: bool


def read_upload_file(content: Path | bytes) -> bytes:
    """Return the bytes of one value of an UploadFiles mapping."""
    return content if isinstance(content, bytes) else content.read_bytes()


def check_no_secrets(files: UploadFiles) -> None:
    """Raise InputError if a text file contains the user's home directory or Hub token."""
    secrets = {"your home directory": f"{Path.home()}/" if Path.home().name else None, "your token": get_token()}
    for name, content in files.items():
        if name.endswith((".md", ".json")):
            text = read_upload_file(content)
            for description, secret in secrets.items():
                if secret and secret.encode() in text:
                    raise InputError(f"{name} contains {description}, so nothing was sent: remove it from that file")


def _validate_card(card: str, repo_type: str) -> None:
    try:
        RepoCard(card).validate(repo_type)
    except ValueError as error:
        advice = ": give one of the Hub's license ids in --license" if "license" in str(error) else ""
        raise InputError(f"the Hub rejected the card's metadata ({error}), so nothing was sent{advice}") from None


def _commit_files(files: UploadFiles, repo_id: str, repo_type: str, public: bool, message: str) -> UploadResult:
    api = HfApi()
    # `private` is ignored for a repository that exists.
    api.create_repo(repo_id, repo_type=repo_type, private=not public, exist_ok=True)
    repo_info = api.repo_info(repo_id, repo_type=repo_type)
    if not (repo_info.private or public):
        raise InputError(f"{repo_id} is already public, so nothing was sent: add --public, or choose another name")
    deletions = [
        CommitOperationDelete(name)
        for name in api.list_repo_files(repo_id, repo_type=repo_type)
        if name not in files and any(fnmatch(name, pattern) for pattern in REPLACED_FILE_PATTERNS)
    ]
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    commit = api.create_commit(repo_id, [*additions, *deletions], commit_message=message, repo_type=repo_type)
    return UploadResult(commit.oid, bool(repo_info.private))


def upload_files(files: UploadFiles, repo_id: str, repo_type: str, public: bool, message: str) -> UploadResult:
    """Upload `files` in one commit. The card is validated first, so a rejected one leaves no empty repository.

    Args:
        files: The content, which includes CARD_FILE.
        repo_id: `owner/name`. The repository is created if it doesn't exist.
        repo_type: `model` or `dataset`.
        public: Whether the repository may be public.
        message: The commit message.
    """
    if not get_token():
        raise InputError("there is no Hub token: run `hf auth login`, or set HF_TOKEN to one that can write")
    disable_hub_telemetry()
    try:
        _validate_card(read_upload_file(files[CARD_FILE]).decode(), repo_type)
        return _commit_files(files, repo_id, repo_type, public, message)
    except InputError:
        raise
    except HfHubHTTPError as error:
        status_code = error.response.status_code
        cause = f"{status_code} {error.server_message or error.response.reason_phrase}"
        advice = "check that your token can write there" if status_code in (401, 403) else "try again"
        raise InputError(f"the Hub refused {repo_id} ({cause}): {advice}") from None
    except (httpx.HTTPError, OSError, RuntimeError) as error:
        cause = describe_hub_error(error)
        raise InputError(
            f"the upload to {repo_id} was interrupted ({cause}): check the connection, and retry"
        ) from None
    except ValueError as error:
        raise InputError(f"the upload to {repo_id} is invalid: {error}") from None
