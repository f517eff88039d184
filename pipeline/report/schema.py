"""The records in report.json. Their keys are a stored format, described in docs/formats.md."""

from typing import Any, NotRequired, TypedDict


class EpisodeCounts(TypedDict):
    """What a set of episodes shows by itself. A task's `ResultMetric`s add keys to a report's rows and total."""

    flights: int
    landed: int  # successes
    landed_interval: list[float]
    outcomes: dict[str, int]
    failures: dict[str, int]  # the outcomes of the episodes that did not succeed
    violations: int | None  # episodes that left the safe set; None if the task has none
    violation_upper_bound: float | None
    min_margin: float | None
    faults_scheduled: int
    faults_occurred: int  # episodes that lasted until their fault began
    decisions: int
    vetoes: int
    veto_rate: float
    veto_interval: list[float]
    unprotected: int
    lost_after_accepted: int
    mean_seconds: float
    mean_return: float | None


class TeacherComparison(TypedDict):
    """Over the steps that the teacher labelled. A value is None if there is no teacher, or it gives no costs."""

    agreement: float | None
    mean_regret: float | None
    costly_rate: float | None
    unlabelled: int


class Totals(EpisodeCounts, TeacherComparison):
    pass


class PolicyInfo(TypedDict):
    pilot: str
    shield: str
    margin: float | None


class ConditionRow(PolicyInfo, Totals):
    condition: str
    fault: float | None  # the strength left, if it is the same in every episode


class FlagCounts(TypedDict):
    """A step is flagged if it was vetoed or, with no shield, if its regret is over the task's near tie."""

    decisions: int
    flagged: int


class PhaseRow(FlagCounts):
    phase: str


class FaultWindowRow(FlagCounts):
    from_seconds: float


class ActuatorRow(TypedDict):
    """A continuous actuator's proposed values."""

    name: str
    unit: str
    mean: float | None
    min: float | None
    max: float | None
    rms_error: float | None  # against the teacher


class DiagnosticSummary(TypedDict):
    total: float
    most: float


class AssumptionCheck(TypedDict):
    flights_outside: int
    violated: dict[str, int]  # the number of episodes, by the sentence that describes the violated assumption


class RunSummary(TypedDict):
    rows: list[ConditionRow]
    total: Totals
    warnings: list[str]
    assumptions: AssumptionCheck | None  # of the recover shield, if it was used
    near_tie: float
    reasons: dict[str, int]
    replaced_by: dict[str, int]
    by_phase: list[PhaseRow]
    around_fault: list[FaultWindowRow]
    choices: dict[str, list[int]]  # for "pilot" and "teacher": how often each discrete choice was made
    actuators: list[ActuatorRow]
    clipped: dict[str, int]  # by feature: the values outside the range of the student's prompt
    diagnostics: dict[str, DiagnosticSummary]
    calibration: Any  # students/calibration.py's summary, or None
    lost: list[dict[str, Any]]  # the first failed rows of flights.parquet


class PairedDifference(TypedDict):
    mean: float
    interval: list[float] | None


class ReturnSummary(TypedDict):
    mean: float
    quantiles: dict[str, float]
    worst_5_percent: float


class SuccessCount(TypedDict):
    landed: int
    flights: int


class SweepPoint(SuccessCount):
    quantity: str
    value: float


class MeanAndMax(TypedDict):
    mean: float
    most: float


# The functional form is needed because `return` is a keyword.
_ReturnEntry = TypedDict("_ReturnEntry", {"return": ReturnSummary | None})
_ReturnDifference = TypedDict("_ReturnDifference", {"return": NotRequired[PairedDifference]})


class ComparisonRow(Totals, _ReturnEntry):
    """One policy under one shield."""

    pilot: str
    shield: str
    page: str
    alone: bool
    sees: str | None
    by_condition: dict[str, SuccessCount]
    training: dict[str, Any] | None  # the checkpoint's provenance
    slack: MeanAndMax | None
    allocation_error: MeanAndMax | None
    latency: dict[str, dict[str, float]]
    deadline: dict[str, int]


class PolicyPair(_ReturnDifference):
    """The first policy's results minus the second's."""

    shield: str
    first: str
    second: str
    pass_rate: PairedDifference


class RankingEntry(TypedDict):
    pilot: str
    rank: int  # tied policies share one


class ComparisonReport(TypedDict):
    format: str
    format_version: int
    task: str
    seeds: str
    conditions: list[str]
    deadline_ms: float
    command: str
    headline: str
    verdict: str
    ranking: dict[str, list[RankingEntry]]  # by shield, best first
    assumptions: AssumptionCheck | None
    rows: list[ComparisonRow]
    differences: list[PolicyPair]
    curves: dict[str, list[SweepPoint]]
