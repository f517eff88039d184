"""Log messages and progress bars. Both go to standard error, and from the main process only."""

import logging
import os
import sys
from functools import cache
from typing import Any, override

from tqdm import tqdm

TERMINAL_REFRESH_SECONDS = 0.2
LOG_FILE_REFRESH_SECONDS = 20

logger = logging.getLogger("lunar_pilot")


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _DefaultHandler(logging.Handler):
    """Writes above any progress bar, unless the application has configured logging itself."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if not any(type(handler) in (logging.StreamHandler, logging.FileHandler) for handler in logging.root.handlers):
            tqdm.write(self.format(record), file=sys.stderr)


logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def log_info(message: str) -> None:
    """Log `message` to the logger `lunar_pilot`."""
    if _is_main_process():
        logger.info(message)


@cache
def log_once(message: str) -> None:
    """Like `log_info`, but each distinct `message` is logged once per process."""
    log_info(message)


def create_progress_bar(label: str, total: int, unit: str, done: int = 0) -> tqdm[Any]:
    """Create a bar that appears after a short delay, unless the logger's level is above INFO.

    Args:
        label: The text before the bar.
        total: The number of units of work.
        unit: Their name, in the plural.
        done: How many an earlier run finished.
    """
    refresh_seconds = TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS
    options: dict[str, Any] = {"leave": False, "delay": refresh_seconds, "mininterval": refresh_seconds}
    if not (_is_main_process() and logger.isEnabledFor(logging.INFO)):
        options["disable"] = True  # otherwise left to TQDM_DISABLE
    return tqdm(desc=label, total=total, initial=done, unit=f" {unit}", **options)
