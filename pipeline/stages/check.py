"""`check`: a few episodes of a task, to find what would go wrong before anything is trained."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.pipeline.episodes import build_evaluation_set, resolve_distributions
from lunar_pilot.pipeline.option_groups import ScenarioOptions
from lunar_pilot.pipeline.options import CheckOptions
from lunar_pilot.pipeline.outputs import define_stage
from lunar_pilot.runtime.loading import build_controller
from lunar_pilot.runtime.policies import load_policy
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.task import Finding, Task

DEFAULT_SEEDS = "0-9"
TIME_BUDGET_SECONDS = 5.0  # for each condition, unless the seeds are given
MIN_EPISODE_COUNT = 3
MIN_SUCCESS_RATE = 0.9
MAX_NO_ANSWER_RATE = 0.05
WARM_UP_STEPS = 3  # of the first episode, which load code and are not timed


@dataclass(frozen=True)
class CheckReport:
    task: str
    findings: tuple[Finding, ...]

    @property
    def problem_count(self) -> int:
        return sum(finding.is_problem for finding in self.findings)

    def __str__(self) -> str:
        width = max(len(finding.topic) for finding in self.findings)
        lines = [
            f"{'PROBLEM' if finding.is_problem else 'ok':7}  {finding.topic:{width}}  {finding.text}"
            for finding in self.findings
        ]
        summary = {0: "no problems", 1: "1 problem"}.get(self.problem_count, f"{self.problem_count} problems")
        return "\n".join([*lines, f"{self.task}: {summary}."])


@dataclass
class _TeacherRun:
    """The teacher's episodes under one condition."""

    results: list[dict[str, Any]] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)  # the time of each decision
    no_answer_count: int = 0

    def count_episodes(self, key: str) -> int:
        return sum(bool(result.get(key)) for result in self.results)


def _run_teacher(task: Task, configs: list[EpisodeConfig], time_budget: float) -> _TeacherRun:
    """Run one episode at a time, so that each decision is timed as it would be on the plant."""
    controller = build_controller(load_policy(task.teachers.names[0], task), "off").controller
    run = _TeacherRun()
    deadline = perf_counter() + time_budget
    for config in configs:
        simulator = task.environment.create_simulator()
        for step in run_episodes(simulator, [config], controller):
            run.step_seconds.append(step.seconds["pilot"])
            run.no_answer_count += not task.actions.is_valid(step.policy_output.action)[0]
        run.results += simulator.get_episode_results()
        if len(run.results) >= MIN_EPISODE_COUNT and perf_counter() > deadline:
            break
    return run


def _describe_successes(teacher_name: str, condition: str, run: _TeacherRun) -> Finding:
    episode_count = len(run.results)
    success_count = run.count_episodes("on_target")
    details = [f"{teacher_name} succeeded in {success_count} of {episode_count} episodes ({condition})"]
    if violation_count := run.count_episodes("violated"):
        details.append(f"it left the safe set in {violation_count}")
    if fault_count := run.count_episodes("fault_occurred"):
        details.append(f"the fault came in {fault_count}")
    is_problem = success_count < MIN_SUCCESS_RATE * episode_count
    if is_problem:
        details.append("its student will not do better")
    return Finding("teacher", "; ".join(details), is_problem)


def _check_teacher(task: Task, seeds: str | None) -> Iterator[Finding]:
    if not task.teachers.names:
        yield Finding("teacher", "none: import-logs and shield-eval work, and generate and dagger do not")
        return
    runs = []
    for condition, distribution in resolve_distributions(task, ScenarioOptions(), task.defaults.faults, None).items():
        configs = build_evaluation_set({condition: distribution}, seeds or DEFAULT_SEEDS).sample_configs()
        runs.append(_run_teacher(task, configs, np.inf if seeds else TIME_BUDGET_SECONDS))
        yield _describe_successes(task.teachers.names[0], condition, runs[-1])

    step_seconds = np.concatenate([run.step_seconds for run in runs])
    if no_answer_count := sum(run.no_answer_count for run in runs):
        text = f"no answer in {no_answer_count} of {len(step_seconds)} states, which are left unlabelled"
        yield Finding("solver", text, no_answer_count > MAX_NO_ANSWER_RATE * len(step_seconds))
    median, p99 = 1e3 * np.percentile(step_seconds[min(WARM_UP_STEPS, len(step_seconds) - 1) :], (50, 99))
    period = 1e3 * task.environment.step_seconds
    text = (
        f"the teacher takes {median:.3f} ms a decision (99th percentile {p99:.3f} ms), and the period is {period:g} ms"
    )
    if p99 > period:
        text += ": it can label data, and cannot run in real time or behind the shields disagree and cost"
    yield Finding("timing", text, bool(p99 > period))


@define_stage(CheckOptions)
def check(options: CheckOptions) -> CheckReport:
    task = find_task(options.task)
    findings = []
    # An error in one part is a finding, and the other parts still run.
    for topic, run_check in ({"teacher": lambda: _check_teacher(task, options.seeds)} | dict(task.checks)).items():
        try:
            for finding in run_check():
                findings.append(finding)
        except InputError as error:
            if str(error) not in (finding.text for finding in findings):
                findings.append(Finding(topic, str(error), is_problem=True))
    return CheckReport(task.name, tuple(findings))
