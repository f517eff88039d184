"""The kinds of option, and the groups of them that several stages take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf
from pydantic.dataclasses import dataclass

from lunar_pilot.core.validation import STRICT, Name
from lunar_pilot.pipeline.option_parsers import (
    join_list_option,
    parse_fault_strengths,
    parse_seed_ranges,
    parse_time_range,
    parse_times,
)
from lunar_pilot.runtime.references import PolicyList, PolicyObject
from lunar_pilot.tasks.plant.definition import Plant
from lunar_pilot.tasks.teacher_options import NameOrPath, TeacherOptions


def validate_with(parse: Any) -> AfterValidator:
    return AfterValidator(lambda text: parse(text) and text)


def _require_name_or_path(value: Any) -> Any:
    if not isinstance(value, str | Path | Plant) or not str(value).strip():
        raise ValueError("it is empty" if isinstance(value, str) else f"it must be a name or a path, not {value!r}")
    return value


def wrap_policy_object(value: Any) -> Any:
    """Leave a name or a path as it is, and wrap a policy object so that it is recorded by name."""
    if isinstance(value, PolicyObject):
        return value
    is_policy = callable(value) or any(hasattr(value, name) for name in ("select_actions", "policy", "act", "predict"))
    return PolicyObject(value) if is_policy else _require_name_or_path(value)


def parse_policy_list(value: Any) -> PolicyList:
    """Accept names with commas between, a sequence of names and policy objects, or a mapping of those by label."""
    if isinstance(value, PolicyList):
        return value
    if isinstance(value, Mapping):
        return PolicyList(tuple(map(wrap_policy_object, value.values())), tuple(map(str, value)))
    references: list[str | Path | PolicyObject] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        references += join_list_option(item).split(",") if isinstance(item, str) else [wrap_policy_object(item)]
    return PolicyList(tuple(references), (None,) * len(references))


def describe_option(text: str, **limits: Any) -> Any:
    return Field(description=text, **limits)


PathOption = Annotated[str | Path, BeforeValidator(_require_name_or_path)]  # a Path is never taken for a pilot's name
PolicyReference = Annotated[str | Path | InstanceOf[PolicyObject], BeforeValidator(wrap_policy_object)]
PolicyListOption = Annotated[InstanceOf[PolicyList], BeforeValidator(parse_policy_list)]
TaskReference = Annotated[
    str | InstanceOf[Plant],
    BeforeValidator(lambda value: str(value) if isinstance(value, Path) else _require_name_or_path(value)),
]
ListOption = Annotated[str, BeforeValidator(join_list_option)]
Seed = Annotated[int, describe_option("Selects the training episodes and the initial weights.", ge=0, le=1_000_000)]
Seeds = Annotated[
    Annotated[ListOption, validate_with(parse_seed_ranges)] | None,
    describe_option("Such as 3000-3009,42. Default: the task's; on the landers, the published ones."),
]
Faults = Annotated[
    Annotated[ListOption, validate_with(parse_fault_strengths)] | None,
    describe_option("Fractions of actuator strength left, such as 1,0.7,0.4, or random."),
]
TaskName = Annotated[TaskReference, describe_option("arcade, gym, or your own: file.py or module:name.")]
OptionalTask = Annotated[
    TaskReference | None, describe_option("arcade, gym, or your file.py. Default: the pilot's, if that is built in.")
]
ShieldName = Annotated[
    Name[Literal["off", "disagree", "cost", "recover"]] | None,
    describe_option("The veto rule. Default: recover, if the task has it."),
]
InstructionText = Annotated[
    NameOrPath | None, describe_option("A sentence for the pilot to follow, or several with | between.")
]
InstructionTimes = Annotated[
    Annotated[ListOption, validate_with(parse_times)] | None,
    describe_option("When each sentence is given, in seconds, such as 0,4.5. Default: 0."),
]
SaveEvery = Annotated[float, describe_option("Seconds between the saves that a stopped run resumes from.", ge=0)]
TemplateCheck = Annotated[
    NameOrPath | None, describe_option("Refuse a checkpoint that was not trained on this template.")
]


@dataclass(frozen=True, kw_only=True, config=STRICT)
class CommandOptions:
    command: ClassVar[str]


@dataclass(frozen=True, kw_only=True, config=STRICT)
class OutputOptions(CommandOptions):
    out: Annotated[PathOption, describe_option("The directory to write. It appears only when it is complete.")]
    overwrite: Annotated[bool, describe_option("Replace an earlier run's output, or discard an unfinished one.")] = (
        False
    )


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ScenarioOptions:
    scenario: Annotated[
        ListOption | None, describe_option("Scenarios, by name or as TOML files, with commas between.")
    ] = None
    map: Annotated[NameOrPath | None, describe_option("classic, ridges, random, or a TOML file.")] = None
    faults: Faults = None
    fault_at: Annotated[
        Annotated[ListOption, validate_with(parse_time_range)] | None,
        describe_option("When, in seconds, or a range such as 0-60. Default: the task's."),
    ] = None


@dataclass(frozen=True, kw_only=True, config=STRICT)
class WorkerOptions:
    workers: Annotated[
        int | None, describe_option("Worker processes, each on one core. Default: all.", ge=1, le=4096)
    ] = None
    ray: Annotated[NameOrPath | None, describe_option("Run episodes on the Ray cluster at this address, or auto.")] = (
        None
    )


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RolloutOptions(WorkerOptions, ScenarioOptions, TeacherOptions):
    pass


@dataclass(frozen=True, kw_only=True, config=STRICT)
class DeviceOptions:
    backend: Annotated[
        Name[Literal["auto", "torch", "mlx"]], describe_option("auto is MLX on Apple silicon, else torch.")
    ] = "auto"
    device: Annotated[Name[str], describe_option("auto, cpu, cuda, cuda:N, mps, or gpu.")] = "auto"


@dataclass(frozen=True, kw_only=True, config=STRICT)
class TrainingOptions(DeviceOptions):
    """Options left as None take the default for the kind of base."""

    tune: Annotated[Name[Literal["full", "top", "lora"]] | None, describe_option("Which weights to train.")] = None
    steps: Annotated[int | None, describe_option("Updates to make (in each round, for dagger).", ge=1, le=10**8)] = None
    epochs: Annotated[float | None, describe_option("Passes over the data, in place of --steps.", gt=0, le=10_000)] = (
        None
    )
    batch: Annotated[int | None, describe_option("States in one update, over all processes.", ge=1, le=2**20)] = None
    accumulate: Annotated[int, describe_option("Split each update into this many passes, to save memory.", ge=1)] = 1
    learning_rate: Annotated[float | None, describe_option("The schedule's peak.", gt=0)] = None
    optimizer: Annotated[
        Name[Literal["muon", "adamw", "shampoo"]] | None,
        describe_option("For the layers' matrices. shampoo needs nano or LoRA. AdamW takes the other weights."),
    ] = None
    warmup_layers: Annotated[
        int | None,
        describe_option("Run only this many of a pretrained base's layers until the last steps. 0 runs all.", ge=0),
    ] = None
    extra_data: Annotated[
        ListOption | None,
        describe_option("More datasets to train on. A dagger output stands for its rounds' datasets."),
    ] = None
    softness: Annotated[
        float | None, describe_option("Label temperature, as a fraction of mean regret. 0 is hard.", ge=0)
    ] = None
    precision: Annotated[Name[Literal["auto", "fp32", "bf16"]], describe_option("auto is bf16 where it is native.")] = (
        "auto"
    )
    compile: Annotated[bool | None, describe_option("Compile each layer. Default: for pretrained bases on CUDA.")] = (
        None
    )
    track: Annotated[ListOption | None, describe_option("accelerate's trackers to log to, such as tensorboard.")] = None
    save_every: SaveEvery = 60.0
    seed: Seed = 0
