"""The one exception that users are meant to read."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """An error that the user can correct. The command line prints its message as one line."""


@contextmanager
def require_extra(extra_name: str) -> Iterator[None]:
    """Convert an ImportError in the block to an InputError that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f'this needs the extra {extra_name} ({error}): run `pip install ".[{extra_name}]"` in the clone'
        ) from None


@contextmanager
def wrap_user_errors(description: str) -> Iterator[None]:
    """Convert an exception from a user's code to an InputError with the last line of theirs that ran.

    Args:
        description: Names that code in the message, such as "the teacher".
    """
    try:
        yield
    except InputError, MemoryError:
        raise
    except (Exception, SystemExit) as error:
        library_prefixes = *map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1]), "<"
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
        location = f" at {Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno}" if user_frames else ""
        raise InputError(f"{description} raised {type(error).__name__}{location}: {error}") from error
