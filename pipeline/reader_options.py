"""The options of `train-reader`."""

import dataclasses
from typing import Annotated, ClassVar

from pydantic.dataclasses import dataclass

from lunar_pilot.core.validation import STRICT
from lunar_pilot.pipeline.option_groups import OptionalTask, OutputOptions, PathOption, describe_option


@dataclass(frozen=True, kw_only=True, config=STRICT)
class TrainReaderOptions(OutputOptions):
    """Teach a student to follow instructions in words: copy its checkpoint, and add a trained reader."""

    command: ClassVar[str] = "train-reader"
    checkpoint: PathOption = dataclasses.field(kw_only=False)
    task: OptionalTask = None
    encoder: Annotated[PathOption, describe_option("The frozen sentence encoder: a Hub id or a directory.")] = (
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    sentences: Annotated[
        int, describe_option("Training sentences to generate from the wordings.", ge=100, le=200_000)
    ] = 30_000
    seed: Annotated[int, describe_option("Selects the sentences and the initial weights.", ge=0, le=1_000_000)] = 0
