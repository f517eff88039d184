"""A task, in parts. Stages use only this description, so none of them depends on a particular plant."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from numpy.typing import NDArray

from lunar_pilot.core.actions import ActionCodec
from lunar_pilot.core.adapter import EnvironmentAdapter
from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import FeatureExtractor, Policy, Shield, VectorSimulator
from lunar_pilot.core.lazy import Lazy
from lunar_pilot.core.records import Floats
from lunar_pilot.core.validation import normalize_name, read_toml
from lunar_pilot.prompts.history import HistoryFeature
from lunar_pilot.prompts.template import Template
from lunar_pilot.shield.recover import BackupPolicy
from lunar_pilot.tasks.instructions import InstructionSpec
from lunar_pilot.tasks.rendering import RenderConfig, ReportConfig, TaskDescription, describe_actuators
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.mpc import MpcConfig
from lunar_pilot.worlds.faults import FaultRange, NamedFaultRange


class EpisodeDistribution(Protocol):
    """A validated record from which episode configurations are drawn."""

    @property
    def faults(self) -> tuple[NamedFaultRange, ...]: ...

    @property
    def pads(self) -> Sequence[Any]:
        """The targets. An evaluation runs each seed once per target."""

    @property
    def model_fields_set(self) -> set[str]: ...

    def sample_config(self, seed: int, target: Any, label: str, /) -> EpisodeConfig: ...

    def model_copy(self, *, update: Mapping[str, Any]) -> Self: ...

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class EnvironmentSpec:
    create_simulator: Callable[[], VectorSimulator]
    create_adapter: Callable[[], EnvironmentAdapter]
    step_seconds: float
    time_limit: Lazy[float] = Lazy()  # seconds
    max_batch_size: Lazy[int] = Lazy()  # the most episodes to step together; 1 if they share state
    # Why a seed does not fix an episode's start, or None if it does.
    describe_seeding_problem: Callable[[], str | None] = lambda: None
    success_label: str = "landed"  # the verb that reports use for a success
    parse_logged_action: Callable[[str], Any] = lambda _: None  # from a name or a value in a log; None if unknown


@dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    descriptions: Mapping[str, str]  # each feature's meaning and unit
    create_extractor: Callable[[], FeatureExtractor]
    get_templates: Callable[[], Mapping[str, Template]]  # the first is the default
    # The history that a plant's default template shows, as far as it is known without running an episode.
    define_history: Callable[[], Mapping[str, HistoryFeature]] = dict
    derived_names: tuple[str, ...] = ()  # of a plant's features that are not fields of its observation
    estimate_name: str | None = None  # the feature that holds the estimated actuator strength, in percent
    phases: Mapping[str, float] = field(default_factory=dict)  # each phase's lower bound, in descending order
    phase_feature: str | None = None  # the feature to which those bounds apply


@dataclass(frozen=True, kw_only=True)
class TeacherSpec:
    names: tuple[str, ...]  # of the task's own controllers; the first is the default teacher
    # Arguments: the name, its options, and whether to return a cost for each action if it can.
    create_teacher: Callable[[str, TeacherOptions, bool], Policy]
    names_with_costs: tuple[str, ...]
    near_tie: float = 0.1  # the regret below which two actions count as equally good
    adapt_user_policy: Callable[[Any], Policy] | None = None  # wraps anything that a Plant's `teacher` could be


@dataclass(frozen=True, kw_only=True)
class SafetySpec:
    create_backup: Callable[[], BackupPolicy] | None = None
    create_recover_shield: Callable[[], Shield] | None = None  # default: a RecoverShield on the backup policy
    create_adversary: Callable[[], Policy] | None = None  # the policy `worst`; default: one on the backup policy
    default_shield: str = "recover"
    cost_margins: tuple[float, ...] = (0.0, 0.1, 1.0, 5.0)  # for a report's sweep of the cost shield
    # A sentence that says which assumption of the recover shield an episode violates, or None if it violates none.
    describe_violated_assumption: Callable[[Any], str | None] = lambda _: None


@dataclass(frozen=True, kw_only=True)
class ScenarioSpec:
    find_distribution: Callable[[str | None, str | None], EpisodeDistribution]  # from --scenario and --map
    load_distribution: Callable[[Any], EpisodeDistribution]  # from the result of `model_dump`
    random_faults: Lazy[FaultRange | None] = Lazy()  # None if nothing can fail
    template_scenarios: Mapping[str, str] = field(default_factory=dict)  # for templates that need their own scenario
    # For `compare`, besides the actuator's strength: by quantity and value, the changes to the distribution.
    sweeps: Mapping[str, Mapping[float, dict[str, Any]]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TaskDefaults:
    """Values for the stages' options that a user leaves out."""

    seeds: str
    faults: str
    fault_at: Lazy[float] = Lazy()  # seconds
    explore: float  # the fraction of random actions in `generate`
    collect: Literal["shielded", "mixed"] = "shielded"  # DAgger's mode with a teacher that gives costs
    # A student matches the teacher only if its mean return is lower by at most this fraction. None: success suffices.
    return_tolerance: float | None = None
    demo: Lazy[Mapping[str, dict[str, Any]]] = Lazy()  # by stage, the options that `demo` changes
    nano_demo: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # further changes, if its base is `nano`
    template_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by template, for `generate`

    def get_demo_options(self, stage: str, base: str) -> dict[str, Any]:
        """Return the options of `stage` in a `demo` of `base`. Any base but `nano` keeps its own step count."""
        options = self.demo.get(stage, {})
        if base == "nano":
            return {**options, **self.nano_demo.get(stage, {})}
        return {name: value for name, value in options.items() if name != "steps"}


@dataclass(frozen=True)
class RlTaskConfig:
    algorithms: tuple[str, ...]
    create_env: Callable[..., Any]  # a Gymnasium environment, from a list of distributions
    preprocess_observations: Callable[[Floats, Sequence[Any]], NDArray[Any]]  # from the simulator's to that one's
    field_units: Mapping[str, str] | None = None  # of a user's plant, in the order of its observation
    is_sequential: Callable[[], bool] = lambda: False  # whether the environment runs only one episode at a time


@dataclass(frozen=True)
class Finding:
    """One line of `lunar-pilot check`."""

    topic: str
    text: str
    is_problem: bool = False


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    environment: EnvironmentSpec
    actions: ActionCodec
    features: FeatureSpec
    teachers: TeacherSpec
    safety: SafetySpec
    scenarios: ScenarioSpec
    defaults: TaskDefaults
    report: ReportConfig = field(default_factory=ReportConfig)
    render: RenderConfig | None = None
    rl: RlTaskConfig | None = None
    instructions: InstructionSpec | None = None  # None if the task has no wordings
    checks: Mapping[str, Callable[[], Iterable[Finding]]] = field(default_factory=dict)  # for `check`, by topic
    is_user_defined: bool = False  # whether it is a user's `Plant`, and not a built-in task
    fingerprint: str = ""  # of a user-defined task, which can change

    @property
    def description(self) -> TaskDescription:
        main_estimate = {"engine": self.features.estimate_name} if self.features.estimate_name else {}
        derived_names = self.features.derived_names
        return TaskDescription(
            name=self.name,
            action_names=self.actions.names,
            actuators=describe_actuators(self.actions),
            step_seconds=self.environment.step_seconds,
            features={name: text for name, text in self.features.descriptions.items() if name not in derived_names},
            success_label=self.environment.success_label,
            report=replace(self.report, estimates=self.report.estimates or main_estimate),
            render=self.render,
        )


def override_mpc_config(config: MpcConfig, options: TeacherOptions) -> MpcConfig:
    """Return `config` with the search parameters that `options` sets."""
    overrides = {name: value for name, value in vars(options).items() if name != "teacher" and value is not None}
    return replace(config, **overrides)


def read_scenario_table(name: str, built_in_scenarios: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the settings of the built-in scenario `name`, or those in the TOML file `name`."""
    if normalize_name(name) in built_in_scenarios:
        return dict(built_in_scenarios[normalize_name(name)])
    if not Path(name).is_file():
        choices = f", or one of {', '.join(built_in_scenarios)}" if built_in_scenarios else ""
        raise InputError(f"unknown scenario {name!r}: give a TOML file{choices}")
    return read_toml(Path(name))
