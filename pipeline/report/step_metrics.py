"""The figures that only the step table can give. It is read one row group at a time, so memory stays bounded."""

from collections import Counter

import numpy as np
import pyarrow as pa

from lunar_pilot.core.actions import ContinuousCodec, are_equal, is_valid
from lunar_pilot.core.records import Actions, Bools, FeatureMap, Ints
from lunar_pilot.data.records import get_column, get_optional_column, get_struct_columns
from lunar_pilot.pipeline.repetition import RepetitionCounter, find_switches
from lunar_pilot.pipeline.report.schema import (
    ActuatorRow,
    DiagnosticSummary,
    FaultWindowRow,
    PhaseRow,
    TeacherComparison,
)
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.calibration import ReliabilityHistogram
from lunar_pilot.tasks.task import Task

STEP_COLUMNS = [
    "flight",
    "step",
    "fields",
    "teacher",
    "proposed",
    "executed",
    "source",
    "reason",
    "regret",
    "probabilities",
    "diagnostics",
]
FAULT_WINDOW_STEPS = 5
FAULT_WINDOW_EDGES = np.arange(-25, 51, FAULT_WINDOW_STEPS)  # steps since the fault began
STEP_TOLERANCE = 1e-6  # so that a fault at 10 s counts as beginning at step 50 of 0.2 s
COLLAPSE_THRESHOLD = 0.95  # the fraction of a student's answers to one question that are the same


class _ActuatorStatistics:
    """Running statistics of continuous proposals. Each array has shape (actuator_count,)."""

    def __init__(self, codec: ContinuousCodec) -> None:
        self._codec = codec
        self._proposal_count = 0
        self._error_count = 0
        self._sums = np.zeros(codec.action_shape)
        self._minima = np.full(codec.action_shape, np.inf)
        self._maxima = np.full(codec.action_shape, -np.inf)
        self._squared_errors = np.zeros(codec.action_shape)

    def add_proposals(self, proposed: Actions) -> None:
        self._proposal_count += len(proposed)
        self._sums += proposed.sum(axis=0)
        self._minima = np.minimum(self._minima, proposed.min(axis=0, initial=np.inf))
        self._maxima = np.maximum(self._maxima, proposed.max(axis=0, initial=-np.inf))

    def add_errors(self, errors: Actions) -> None:
        self._error_count += len(errors)
        self._squared_errors += (errors**2).sum(axis=0)

    def build_rows(self) -> list[ActuatorRow]:
        count = self._proposal_count
        rms_errors = np.sqrt(self._squared_errors / max(1, self._error_count))
        return [
            {
                "name": actuator.name,
                "unit": actuator.unit,
                "mean": float(self._sums[index] / count) if count else None,
                "min": float(self._minima[index]) if count else None,
                "max": float(self._maxima[index]) if count else None,
                "rms_error": float(rms_errors[index]) if self._error_count else None,
            }
            for index, actuator in enumerate(self._codec.actuators)
        ]


class StepMetricsAccumulator:
    def __init__(self, task: Task, episodes: pa.Table, template: Template | None, is_shielded: bool) -> None:
        """`episodes` is the run's episode table, and `template` is the policy's, if it is a student."""
        self._task = task
        self._codec = task.actions
        self._template = template
        self._is_shielded = is_shielded
        self._fault_steps = get_column(episodes, "fault_at") / task.environment.step_seconds
        sum_names = ("labelled", "unlabelled", "agreed", "with_regret", "regret", "costly")
        self._episode_sums = {name: np.zeros(len(episodes)) for name in sum_names}
        # In both of these, row 0 counts steps and row 1 counts flagged steps.
        self._phase_counts = np.zeros((2, len(task.features.phases) or 1), dtype=np.int64)
        self._window_counts = np.zeros((2, len(FAULT_WINDOW_EDGES) + 1), dtype=np.int64)
        self._actuators = _ActuatorStatistics(self._codec) if isinstance(self._codec, ContinuousCodec) else None
        choice_count = 0 if self._actuators else sum(self._choice_group_sizes)
        self.choice_counts = {role: np.zeros(choice_count, dtype=np.int64) for role in ("pilot", "teacher")}
        self.reasons: Counter[str] = Counter()
        self.sources: Counter[str] = Counter()
        self.clipped_counts: Counter[str] = Counter()
        self.reliability = ReliabilityHistogram()
        self.repetitions = RepetitionCounter(self._codec)
        self.diagnostics: dict[str, DiagnosticSummary] = {}

    @property
    def _choice_group_sizes(self) -> tuple[int, ...]:
        return (len(self._codec.names),) if self._codec.is_discrete else self._codec.option_counts

    def add_steps(self, steps: pa.Table) -> None:
        """Count `steps`, which has the STEP_COLUMNS."""
        episode_indices = get_column(steps, "flight")
        proposed = get_column(steps, "proposed")
        is_flagged = ~are_equal(proposed, get_column(steps, "executed"))
        self.reasons.update(steps["reason"].filter(is_flagged).drop_null().to_pylist())
        self.sources.update(steps["source"].filter(is_flagged).to_pylist())
        self._count_choices("pilot", proposed[is_valid(proposed)])
        if self._actuators:
            self._actuators.add_proposals(proposed[is_valid(proposed)])
        if (teacher := get_optional_column(steps, "teacher")) is not None:
            is_costly = self._compare_with_teacher(steps, episode_indices, proposed, teacher)
            if is_costly is not None and not self._is_shielded:
                is_flagged = is_costly
            if self._template and self._template.history:
                switch_indices = find_switches(self._codec, steps)
                self.repetitions.add_switches(steps, switch_indices, proposed[switch_indices])

        features = get_struct_columns(steps) if self._template or self._task.features.phases else {}
        if self._template:
            for name, is_clipped in self._template.find_clipped_values(features).items():
                self.clipped_counts[name] += int(is_clipped.sum())
        self._count_flags(is_flagged, features, get_column(steps, "step") - self._fault_steps[episode_indices])
        if not pa.types.is_null(steps["diagnostics"].type):
            self._add_diagnostics(get_struct_columns(steps, "diagnostics"))

    def _count_choices(self, role: str, actions: Actions) -> None:
        if not self._actuators:
            group_starts = np.cumsum((0, *self._choice_group_sizes[:-1]))
            counts = self.choice_counts[role]
            counts += np.bincount((actions + group_starts).ravel(), minlength=len(counts))

    def _compare_with_teacher(
        self, steps: pa.Table, episode_indices: Ints, proposed: Actions, teacher: Actions
    ) -> Bools | None:
        """Returns which steps have regret over the near tie, or None if the teacher gives no costs."""
        is_labelled = is_valid(teacher)
        is_comparable = is_labelled & is_valid(proposed)
        self._count_choices("teacher", teacher[is_labelled])
        addends = {
            "labelled": is_labelled,
            "unlabelled": ~is_labelled,
            "agreed": is_comparable & ~self._codec.actions_differ(proposed, teacher),
        }
        if self._actuators:
            self._actuators.add_errors((proposed - teacher)[is_comparable])
        elif self._template and is_comparable.any():
            student_codec = self._template.codec
            answers = student_codec.split_probabilities(get_column(steps, "probabilities")[is_comparable])
            self.reliability.add_answers(answers, student_codec.get_option_indices(teacher[is_comparable]))

        if (regret := get_optional_column(steps, "regret")) is not None:
            addends["with_regret"] = is_comparable
            addends["regret"] = np.where(is_comparable, np.nan_to_num(regret), 0)
            addends["costly"] = is_labelled & ~(regret <= self._task.teachers.near_tie)
        for name, values in addends.items():
            np.add.at(self._episode_sums[name], episode_indices, values.astype(float))
        return addends.get("costly")

    def _count_flags(self, is_flagged: Bools, features: FeatureMap, steps_since_fault: np.ndarray) -> None:
        window_indices = np.digitize(np.nan_to_num(steps_since_fault + STEP_TOLERANCE, nan=-np.inf), FAULT_WINDOW_EDGES)
        phase_indices = np.zeros_like(window_indices)
        if phase_feature := self._task.features.phase_feature:
            phase_indices = np.digitize(features[phase_feature], list(self._task.features.phases.values()))
        for counts, bin_indices in ((self._phase_counts, phase_indices), (self._window_counts, window_indices)):
            counts[0] += np.bincount(bin_indices, minlength=counts.shape[1])
            counts[1] += np.bincount(bin_indices[is_flagged], minlength=counts.shape[1])

    def _add_diagnostics(self, diagnostics: FeatureMap) -> None:
        for name, values in diagnostics.items():
            if values.ndim == 1 and values.dtype != object:
                summary = self.diagnostics.setdefault(name, {"total": 0.0, "most": -np.inf})
                summary["total"] += float(values.sum())
                summary["most"] = max(summary["most"], float(values.max()))

    def compare_with_teacher(self, episode_mask: Bools) -> TeacherComparison:
        """Summarize the episodes that `episode_mask`, of shape (episode_count,), selects."""
        sums = {name: float(values[episode_mask].sum()) for name, values in self._episode_sums.items()}
        return {
            "agreement": sums["agreed"] / sums["labelled"] if sums["labelled"] else None,
            "mean_regret": sums["regret"] / sums["with_regret"] if sums["with_regret"] else None,
            "costly_rate": sums["costly"] / sums["labelled"] if sums["with_regret"] else None,
            "unlabelled": int(sums["unlabelled"]),
        }

    def build_phase_rows(self) -> list[PhaseRow]:
        rows = zip(self._task.features.phases or ["all"], *self._phase_counts.tolist(), strict=True)
        return [{"phase": name, "decisions": count, "flagged": flagged} for name, count, flagged in rows if count]

    def build_fault_window_rows(self) -> list[FaultWindowRow]:
        start_times = (FAULT_WINDOW_EDGES[:-1] * self._task.environment.step_seconds).tolist()
        rows = zip(start_times, *self._window_counts[:, 1:-1].tolist(), strict=True)
        return [
            {"from_seconds": time, "decisions": count, "flagged": flagged} for time, count, flagged in rows if count
        ]

    def build_actuator_rows(self) -> list[ActuatorRow]:
        return self._actuators.build_rows() if self._actuators else []

    def describe_collapses(self) -> list[str]:
        """Return a warning for each question to which a student nearly always gives the same answer."""
        if not self._template or not self.choice_counts["pilot"].any():
            return []
        counts = np.array([self.choice_counts["pilot"], self.choice_counts["teacher"]])
        groups = zip(self._template.questions.items(), self._template.codec.split_probabilities(counts), strict=True)
        warnings = []
        for (name, question), group_counts in groups:
            student_rates, teacher_rates = group_counts / np.maximum(1, group_counts.sum(axis=1, keepdims=True))
            option_index = student_rates.argmax()
            rate = student_rates[option_index]
            # A steady teacher also repeats itself, so the student must vary less than half as often.
            if rate >= COLLAPSE_THRESHOLD and 1 - rate < (1 - teacher_rates[option_index]) / 2:
                option = question.criteria[option_index]
                warnings.append(f"the student has collapsed: it answers {option!r} to {rate:.0%} of {name!r} questions")
        return warnings
