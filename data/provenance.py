"""The record of a teacher that datasets and checkpoints store."""

from typing import TypedDict


class TeacherProvenance(TypedDict, total=False):
    """The options of the teacher that labelled the data. It is empty for an imported log."""

    teacher: str | None  # a name, a Hub id, or "./" and a directory's name
    horizon: int | None
    beam: int | None
    switching: float | None
