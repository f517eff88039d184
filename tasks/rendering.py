"""What reports, replays and the live lab need to know about a task."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, MultiDiscreteCodec
from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.interfaces import EpisodeComponent
from lunar_pilot.core.records import FeatureMap, Floats, ObservationBatch
from lunar_pilot.teachers.estimation import StateEstimator

type SafeLimits = Mapping[str, Sequence[float | None]]  # by feature: (low, high), with None for no limit


class SceneJson(TypedDict):
    ground: list[list[float]]
    pads: list[list[float]]
    target: int
    ceiling: float


@dataclass(frozen=True)
class Scene:
    """The terrain of one lander episode, in metres."""

    ground: Floats  # shape (point_count, 2)
    pads: Floats  # shape (pad_count, 3): left, right, height
    target: int
    ceiling: float

    def to_json(self) -> SceneJson:
        return {
            "ground": self.ground.round(3).tolist(),
            "pads": self.pads.round(3).tolist(),
            "target": self.target,
            "ceiling": self.ceiling,
        }


class LanderState(NamedTuple):
    """A lander as it is drawn, in metres and seconds. `y` is the height of its feet."""

    x: float
    y: float
    vx: float
    vy: float
    tilt: float  # degrees, positive to the right


class LandingLimit(NamedTuple):
    quantity: str  # a field of LanderState
    label: str
    maximum: float  # of its magnitude at touchdown
    unit: str


class Forecaster(EpisodeComponent, Protocol):
    @property
    def estimator(self) -> StateEstimator: ...

    def predict_trajectories(self, batch: ObservationBatch, /) -> Floats:
        """Return the positions along the MPC's best plan, shape (batch_size, point_count, 2)."""


@dataclass(frozen=True, kw_only=True)
class RenderConfig:
    """How a lander is drawn, and how the live lab starts one."""

    parse_config: Callable[[str], EpisodeConfig]  # from the `scenario` column
    build_scene: Callable[[Any], Scene]  # from an episode configuration
    compute_states: Callable[[Floats], Floats]  # from observations to LanderState rows, shape (batch_size, 5)
    create_forecaster: Callable[[], Forecaster]
    size: float  # metres from the lander's centre down to its feet
    flames: Sequence[tuple[float, float]]  # for each action: its turn to the right, and its throttle
    readouts: Mapping[str, str]  # the features that are shown below the scene, and their labels
    landing_limits: Sequence[LandingLimit] = ()
    default_start: LanderState
    build_start: Callable[[LanderState], Any]  # returns an episode configuration's `start`
    map_names: Sequence[str | None] = (None,)  # the built-in maps; None if the seed alone makes the terrain
    load_map: Callable[[str], Any] | None = None  # from a map file to a distribution whose start is always valid


@dataclass(frozen=True, kw_only=True)
class ResultMetric:
    """A figure that only some tasks have. Reports show it for each condition."""

    key: str  # in report.json
    label: str
    note: str
    number_format: str = "%d"
    compute: Callable[[Mapping[str, NDArray[Any]]], float | None]  # from the columns of flights.parquet


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """A task's own wording and figures."""

    success_rule: str = "A flight succeeds if it passes the plant's success test."
    failure_labels: Mapping[str, str] = field(default_factory=dict)  # by outcome; default: the outcome's own words
    target_label: str | None = None  # what a target is called, if there are several
    strength_label: str = "fraction of the actuator's strength left"
    result_metrics: Sequence[ResultMetric] = ()
    estimates: Mapping[str, str] = field(default_factory=dict)  # by fault part, the feature that estimates it, in %
    setpoints: Sequence[str] = ()  # the features that are setpoints
    get_safe_limits: Callable[[], SafeLimits] = dict


@dataclass(frozen=True)
class ActuatorDescription:
    """One entry of a vector action."""

    name: str
    unit: str = ""
    choices: Sequence[str] | None = None  # of a MultiDiscrete part


def describe_actuators(codec: ActionCodec) -> list[ActuatorDescription]:
    """Describe each entry of the codec's actions. A discrete action is one index, and has none."""
    if isinstance(codec, ContinuousCodec):
        return [ActuatorDescription(actuator.name, actuator.unit) for actuator in codec.actuators]
    if isinstance(codec, MultiDiscreteCodec):
        return [
            ActuatorDescription(name, "", names) for name, names in zip(codec.names, codec.option_names, strict=True)
        ]
    return []


@dataclass(frozen=True, kw_only=True)
class TaskDescription:
    """A task as pages show it. A report stores it, so a run can be replayed without running the task's code."""

    name: str
    action_names: Sequence[str]  # of each discrete action, or of each actuator
    actuators: Sequence[ActuatorDescription]
    step_seconds: float
    features: Mapping[str, str]  # the meaning and unit of each feature that is plotted
    success_label: str
    report: ReportConfig
    render: RenderConfig | None = None

    def build_subject(self) -> dict[str, Any]:
        """Return the `subject` entry of report.json."""
        return {
            "name": self.name,
            "actions": self.action_names,
            "period": self.step_seconds,
            "fields": self.features,
            "success": self.success_label,
            "actuators": [asdict(actuator) for actuator in self.actuators],
            "estimates": self.report.estimates,
            "setpoints": self.report.setpoints,
            "limits": self.report.get_safe_limits(),
        }

    @classmethod
    def parse_subject(cls, subject: Mapping[str, Any]) -> Self:
        """Invert `build_subject`. Format 1 lacks its last four keys, and has at most one `estimate`."""
        format_1_estimates = {"engine": subject["estimate"]} if subject.get("estimate") else {}
        return cls(
            name=subject["name"],
            action_names=subject["actions"],
            actuators=[ActuatorDescription(**actuator) for actuator in subject.get("actuators", ())],
            step_seconds=subject["period"],
            features=subject["fields"],
            success_label=subject["success"],
            report=ReportConfig(
                estimates=subject.get("estimates", format_1_estimates),
                setpoints=subject.get("setpoints", ()),
                get_safe_limits=lambda: subject.get("limits", {}),
            ),
        )

    def describe_outcome(self, outcome: str, succeeded: bool) -> str:
        """Word a value of the `outcome` column."""
        return self.success_label if succeeded else self.report.failure_labels.get(outcome, outcome.replace("_", " "))

    def list_choice_names(self) -> list[str]:
        """Name each discrete action, or each choice of each MultiDiscrete part."""
        if not self.actuators:
            return [f"{index}: {name}" for index, name in enumerate(self.action_names)]
        return [f"{actuator.name}: {choice}" for actuator in self.actuators for choice in actuator.choices or ()]

    def match_setpoints(self, features: FeatureMap) -> dict[str, str]:
        """Decide on which feature's plot each setpoint is drawn.

        That is a feature with the setpoint's unit. One whose name is part of the setpoint's is preferred, and then
        the one that stays nearest to it. A setpoint with no such feature is left out.

        Args:
            features: One episode's features, each of shape (step_count,).
        Returns:
            The setpoint's name, by the tracked feature's.
        """
        matches: dict[str, str] = {}
        for setpoint in self.report.setpoints:
            setpoint_words = set(re.split(r"[\W_]+", setpoint))
            candidates = [
                (
                    not setpoint_words.issuperset(re.split(r"[\W_]+", name)),
                    float(np.abs(values - features[setpoint]).mean()),
                    name,
                )
                for name, values in features.items()
                if self.features.get(name) == self.features[setpoint] and name not in (*self.report.setpoints, *matches)
            ]
            if candidates:
                matches[min(candidates)[-1]] = setpoint
        return matches
