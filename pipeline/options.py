"""Each stage's options: one frozen, validated object. The command line and config files are read from these."""

import dataclasses
from typing import Annotated, ClassVar, Literal

from pydantic.dataclasses import dataclass

from lunar_pilot.core.validation import STRICT, Name
from lunar_pilot.pipeline.option_groups import (
    CommandOptions,
    DeviceOptions,
    Faults,
    InstructionText,
    InstructionTimes,
    ListOption,
    OptionalTask,
    OutputOptions,
    PathOption,
    PolicyListOption,
    PolicyReference,
    RolloutOptions,
    SaveEvery,
    ScenarioOptions,
    Seed,
    Seeds,
    ShieldName,
    TaskName,
    TaskReference,
    TemplateCheck,
    TrainingOptions,
    WorkerOptions,
    describe_option,
    validate_with,
)
from lunar_pilot.pipeline.option_parsers import (
    MAX_EPISODES,
    parse_bit_widths,
    parse_margins,
    parse_seed_ranges,
)
from lunar_pilot.tasks.teacher_options import NameOrPath

BaseName = Annotated[
    PathOption, describe_option("nano, mlp, laya, or the directory or Hub id of a Laya, encoder or causal model.")
]


@dataclass(frozen=True, kw_only=True, config=STRICT)
class CheckOptions(CommandOptions):
    """Say in seconds what would go wrong with a task: its teacher, seeding, model and timing."""

    command: ClassVar[str] = "check"
    task: TaskReference = dataclasses.field(kw_only=False)
    seeds: Annotated[
        Annotated[ListOption, validate_with(parse_seed_ranges)] | None,
        describe_option("The teacher's episodes, such as 0-49. Default: as many of 0-9 as take a few seconds."),
    ] = None


@dataclass(frozen=True, kw_only=True, config=STRICT)
class GenerateOptions(RolloutOptions, OutputOptions):
    """Fly the teacher through random faults, and write its labelled states as a dataset."""

    command: ClassVar[str] = "generate"
    task: TaskName = "arcade"
    flights: Annotated[int, describe_option("The number of episodes.", ge=1, le=MAX_EPISODES)] = 150
    template: Annotated[NameOrPath | None, describe_option("A template's name or TOML file. Default: estimate.")] = None
    pilot: Annotated[
        PolicyReference | None, describe_option("The policy that acts while the teacher labels. Default: the teacher.")
    ] = None
    explore: Annotated[
        float | None,
        describe_option("The fraction of actions replaced by random ones. Default: 0.3, or 0.03 on gym.", ge=0, le=1),
    ] = None
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True, config=STRICT)
class FinetuneOptions(TrainingOptions, OutputOptions):
    """Train a student on a dataset, and write a checkpoint."""

    command: ClassVar[str] = "finetune"
    dataset: PathOption = dataclasses.field(kw_only=False)
    base: BaseName = "nano"
    template: Annotated[
        NameOrPath | None, describe_option("Write the prompts anew with this one. Default: the dataset's.")
    ] = None
    width: Annotated[int, describe_option("The width of nano or mlp.", ge=32, le=1024, multiple_of=32)] = 64
    layers: Annotated[
        int | None, describe_option("Layers of nano (2) or mlp (3), or how many of an encoder's to keep.", ge=1, le=64)
    ] = None
    head_layers: Annotated[int, describe_option("Transformer layers in a fresh Laya head.", ge=0, le=8)] = 0
    tokens: Annotated[
        Name[Literal["phrases", "digits"]],
        describe_option("How a pretrained base reads numbers: one added token per phrase, or its own tokens."),
    ] = "phrases"


@dataclass(frozen=True, kw_only=True, config=STRICT)
class DaggerOptions(TrainingOptions, RolloutOptions, OutputOptions):
    """Fly the student, have the teacher relabel every state it visits, retrain, and keep the best round."""

    command: ClassVar[str] = "dagger"
    checkpoint: PolicyReference = dataclasses.field(kw_only=False)
    data: Annotated[PathOption, describe_option("The dataset to build on. Its conditions are the default ones.")]
    task: OptionalTask = None
    rounds: Annotated[
        int, describe_option("The number of rounds. With 0, only --max-rounds can start one.", ge=0, le=1000)
    ] = 4
    max_rounds: Annotated[
        int | None,
        describe_option(
            "Continue after --rounds, up to this many, until the student matches the teacher or stops improving.",
            ge=1,
            le=1000,
        ),
    ] = None
    flights: Annotated[int, describe_option("Episodes to collect in each round.", ge=1, le=MAX_EPISODES)] = 120
    screen: Annotated[
        int,
        describe_option(
            "Run the student alone on this many more episodes each round, and collect its worst among --flights.",
            ge=0,
            le=MAX_EPISODES,
        ),
    ] = 0
    collect: Annotated[
        Name[Literal["shielded", "alone", "mixed"]] | None,
        describe_option(
            "Under the cost shield, with none, or mixed with the teacher. Default: shielded for the landers' MPC."
        ),
    ] = None
    margins: Annotated[
        ListOption, validate_with(parse_margins), describe_option("The shield's margin by round. The last repeats.")
    ] = "5,25,100"
    mix: Annotated[
        float,
        describe_option(
            "The teacher's fraction of steps in round 1 when mixed. Round N has its Nth power.", ge=0, le=1
        ),
    ] = 0.5
    validation_flights: Annotated[int, describe_option("Episodes that score each round.", ge=1, le=1000)] = 60
    template: TemplateCheck = None


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ShieldEvalOptions(DeviceOptions, RolloutOptions, OutputOptions):
    """Fly any pilot, with or without a shield, and write a report."""

    command: ClassVar[str] = "shield-eval"
    pilot: PolicyReference = dataclasses.field(kw_only=False)
    task: OptionalTask = None
    shield: ShieldName = None
    margin: Annotated[
        float | None, describe_option("The extra cost that the cost shield allows. Default: 0.", ge=0)
    ] = None
    seeds: Seeds = None
    instruction: InstructionText = None
    instruction_at: InstructionTimes = None
    pad: Annotated[int | None, describe_option("Fly only to this pad, counted from 0. Default: each one.", ge=0)] = None
    hint: Annotated[
        Name[str] | None, describe_option("Whose choice a hinted prompt holds. Default: the teacher's.")
    ] = None
    template: TemplateCheck = None
    precision: Annotated[
        Name[Literal["auto", "fp32", "bf16"]], describe_option("For a pretrained student on torch.")
    ] = "fp32"
    labels: Annotated[bool, describe_option("Ask the teacher at each step. It can be skipped with the shield off.")] = (
        True
    )
    context: Annotated[
        int | None,
        describe_option(
            "Episodes to run again at other margins, and by baseline policies. Default: 18, if there are so many.",
            ge=0,
            le=MAX_EPISODES,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ExportOptions(OutputOptions):
    """Write a student as ONNX or C; or its quantised copies for MLX; or a dataset as Laya's JSONL."""

    command: ClassVar[str] = "export"
    source: PathOption = dataclasses.field(kw_only=False)
    format: Annotated[
        Name[Literal["onnx", "c"]] | None,
        describe_option("A nano or mlp student as a model from features to action. Default: quantised copies."),
    ] = None
    bits: Annotated[ListOption, validate_with(parse_bit_widths), describe_option("A copy is written for each.")] = (
        "8,6,4"
    )
    task: OptionalTask = None
    seeds: Seeds = None
    faults: Faults = None
    device: Annotated[Name[str], describe_option("auto, cpu or gpu.")] = "auto"


@dataclass(frozen=True, kw_only=True, config=STRICT)
class DemoOptions(WorkerOptions, DeviceOptions, OutputOptions):
    """The whole loop in one command: generate, finetune, dagger and shield-eval."""

    command: ClassVar[str] = "demo"
    task: TaskName = "arcade"
    base: BaseName = "nano"
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ReproduceOptions(OutputOptions):
    """Train and fly every row of the published arcade table, with our pilots beside it."""

    command: ClassVar[str] = "reproduce"
    seeds: Seeds = None
    effort: Annotated[
        float, describe_option("Scales the students' flights and steps, for a quick look.", gt=0, le=100)
    ] = 1.0


@dataclass(frozen=True, kw_only=True, config=STRICT)
class TrainRlOptions(ScenarioOptions, OutputOptions):
    """Train an RL baseline from scratch: gtrxl, ppo, dqn or linear."""

    command: ClassVar[str] = "train-rl"
    algorithm: Name[Literal["gtrxl", "ppo", "dqn", "linear"]] = dataclasses.field(kw_only=False)
    task: Annotated[TaskReference, describe_option("gym; or for ppo and dqn, arcade or a file with a Plant.")] = "gym"
    steps: Annotated[
        int | None, describe_option("Steps of the environment. Default: the algorithm's.", ge=1, le=10**9)
    ] = None
    learning_rate: Annotated[float | None, describe_option("At the start. For linear, the first step size.", gt=0)] = (
        None
    )
    preset: Annotated[Name[Literal["small", "published"]], describe_option("gtrxl's size and settings.")] = "small"
    pixels: Annotated[bool, describe_option("Give gtrxl rendered frames as well.")] = False
    validation_flights: Annotated[
        int | None, describe_option("Flights that choose the weights to keep.", ge=1, le=1000)
    ] = None
    device: Annotated[Name[str], describe_option("auto, cpu, cuda, cuda:N or mps.")] = "auto"
    save_every: SaveEvery = 60.0
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True, config=STRICT)
class CompareOptions(DeviceOptions, RolloutOptions, OutputOptions):
    """Fly several pilots on the same flights, alone and shielded, and write one report."""

    command: ClassVar[str] = "compare"
    pilots: PolicyListOption = dataclasses.field(kw_only=False)
    task: OptionalTask = None
    shield: ShieldName = None
    seeds: Seeds = None
    sweep: Annotated[
        int, describe_option("Flights at each point of the robustness curves. 0 skips them.", ge=0, le=10_000)
    ] = 30


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ImportLogsOptions(OutputOptions):
    """Make a dataset from a log of observations and actions, or a folder: CSV, JSON Lines, Parquet or Minari."""

    command: ClassVar[str] = "import-logs"
    logs: PathOption = dataclasses.field(kw_only=False)
    task: Annotated[TaskReference | None, describe_option("Your plant, if the student is to fly it.")] = None
    fields: Annotated[
        ListOption | None, describe_option("The observation's columns. Default: the task's, or all the rest.")
    ] = None
    action: Annotated[ListOption, describe_option("The action's columns.")] = "action"
    action_type: Annotated[
        Name[Literal["discrete", "continuous"]] | None,
        describe_option("How to read numeric actions, with no task. Default: discrete if few values occur."),
    ] = None
    episode: Annotated[
        NameOrPath | None, describe_option("The column that tells flights apart. Default: episode, run or the like.")
    ] = None
    history: Annotated[
        int | None,
        describe_option("Earlier steps to show in the prompt. Default: as the task does, or none.", ge=0, le=16),
    ] = None


@dataclass(frozen=True, kw_only=True, config=STRICT)
class PublishOptions(CommandOptions):
    """Upload a dataset or a checkpoint, with a generated card, to the Hugging Face Hub."""

    command: ClassVar[str] = "publish"
    folder: PathOption = dataclasses.field(kw_only=False)
    repo: NameOrPath = dataclasses.field(kw_only=False)
    public: Annotated[bool, describe_option("Let anyone see it. Without this, a public repository is refused.")] = False
    dry_run: Annotated[bool, describe_option("Show the card and the files, and send nothing.")] = False
    report: Annotated[
        ListOption | None, describe_option("shield-eval directories, whose results go on a checkpoint's card.")
    ] = None
    license: Annotated[Name[str] | None, describe_option("The Hub's id for it. Default: mit if all of it is ours.")] = (
        None
    )


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ReplayOptions(CommandOptions):
    """Write a run's flights as one HTML file that opens offline, or one of them as an animation."""

    command: ClassVar[str] = "replay"
    run: PathOption = dataclasses.field(kw_only=False)
    out: Annotated[
        PathOption | None, describe_option("The file to write. Default: replay.html or replay.gif, in RUN.")
    ] = None
    overwrite: Annotated[bool, describe_option("Replace that file.")] = False
    flights: Annotated[
        Annotated[ListOption, validate_with(parse_seed_ranges)] | None,
        describe_option("Their numbers, such as 0-8,42. Default: all, or the worst 100."),
    ] = None
    beside: Annotated[PathOption | None, describe_option("Another pilot's run, to show on the same starts.")] = None
    gif: Annotated[bool, describe_option("Make an animation of the first of those flights.")] = False


@dataclass(frozen=True, kw_only=True, config=STRICT)
class LabOptions(DeviceOptions, CommandOptions):
    """Serve the live lab on this machine, with the bundled pilots and any checkpoints that are named."""

    command: ClassVar[str] = "lab"
    pilots: ListOption | None = dataclasses.field(default=None, kw_only=False)
    port: Annotated[int, describe_option("On 127.0.0.1. 0 takes any that is free.", ge=0, le=65535)] = 8150
    map: Annotated[ListOption | None, describe_option("Map files to offer besides the built-in ones.")] = None
    static: Annotated[
        PathOption | None, describe_option("Write a page that needs no server to this directory, and stop.")
    ] = None
    overwrite: Annotated[bool, describe_option("Replace that directory.")] = False


@dataclass(frozen=True, kw_only=True, config=STRICT)
class StaticOptions(OutputOptions):
    command: ClassVar[str] = "lab --static"
