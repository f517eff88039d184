"""The options that choose and tune a teacher. Datasets and checkpoints store them under these names."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from lunar_pilot.core.validation import STRICT

NameOrPath = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value), Field(min_length=1)
]


@dataclass(frozen=True, kw_only=True, config=STRICT)
class TeacherOptions:
    teacher: Annotated[
        NameOrPath | None,
        Field(description="A controller or an RL policy that labels states. Default: the student's, or mpc."),
    ] = None
    horizon: Annotated[int | None, Field(description="Steps that an MPC teacher looks ahead.", ge=1, le=200)] = None
    beam: Annotated[int | None, Field(description="Plans that it keeps in each beam.", ge=1, le=1024)] = None
    switching: Annotated[float | None, Field(description="Its cost for changing the action.", ge=0, le=1e6)] = None
