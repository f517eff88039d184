"""Training curves, sent to accelerate's trackers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import lookup_by_name, normalize_name
from lunar_pilot.students.backends.torch.accelerator import create_accelerator
from lunar_pilot.students.training import CurvePoint


@contextmanager
def open_trackers(names: Sequence[str], log_directory: Path, device: str) -> Iterator[Callable[[CurvePoint], None]]:
    """Yield a function that logs one point to every tracker. Raises InputError if one is unknown or not installed."""
    names = [normalize_name(name) for name in names]
    for name in names:
        lookup_by_name("tracker", name, LOGGER_TYPE_TO_CLASS)
        if name not in map(str, get_available_trackers()):  # accelerate would skip it silently
            raise InputError(f"the tracker {name} is not installed: run `pip install {name}`")
    accelerator = create_accelerator(device, log_with=names, project_dir=log_directory)
    accelerator.init_trackers("lunar-pilot")

    def log_point(point: CurvePoint) -> None:
        accelerator.log({name: value for name, value in point.items() if name != "step"}, step=point["step"])

    try:
        yield log_point
    finally:
        # `end_training` would also destroy the process group.
        for tracker in accelerator.trackers:
            tracker.finish()
