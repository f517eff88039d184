"""Reports as single HTML files that open offline. All text that comes from a user is escaped."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lunar_pilot.data.files import write_bytes
from lunar_pilot.data.records import get_column
from lunar_pilot.data.runs import EvaluationRun
from lunar_pilot.lab.explanations import ACTION_SOURCES, SHIELD_DESCRIPTIONS, VETO_REASONS
from lunar_pilot.lab.replay import rank_worst_first, render_replay_page
from lunar_pilot.pipeline.report import plots
from lunar_pilot.pipeline.report.metrics import describe_assumption_check
from lunar_pilot.pipeline.report.ranking import is_significant
from lunar_pilot.pipeline.report.schema import ComparisonReport
from lunar_pilot.pipeline.report.step_metrics import FAULT_WINDOW_STEPS
from lunar_pilot.tasks.rendering import ResultMetric, TaskDescription
from lunar_pilot.tasks.task import Task

REPORT_PAGE = "report.html"
WORST_EPISODES_PAGE = "worst.html"  # the replay that a report links to
PLOTTED_EPISODE_COUNT = 6
MISSING_VALUE = "\N{EN DASH}"
MIN_SHOWN_RATE = 1e-4
FAULT_LABEL = re.compile(r"(?P<text>x(?P<strength>[\d.]+) at (?P<time>\S+) s)")  # as pipeline/episodes.py writes it

type Row = Mapping[str, Any]


def _format_percent(rate: float | None) -> str:
    """Never rounds a few failures up to 100%, or a few vetoes down to 0%."""
    if rate is None:
        return MISSING_VALUE
    if rate in (0, 1):
        return f"{rate:.0%}"
    if min(rate, 1 - rate) < MIN_SHOWN_RATE:
        return "<0.01%" if rate < 0.5 else ">99.99%"
    return f"{rate:.1%}" if 0.01 <= rate <= 0.99 else f"{rate:.2%}"


def _format_number(value: float | None, number_format: str | None = None) -> str:
    """By default with one decimal, or with three significant digits below 10."""
    if value is None:
        return MISSING_VALUE
    return (number_format or ("%.1f" if abs(value) >= 10 else "%.3g")) % value


def _find_fault_label(conditions: Iterable[str]) -> dict[str, str] | None:
    return next((match.groupdict() for condition in conditions if (match := FAULT_LABEL.search(condition))), None)


def _select_nonempty(metrics: Iterable[ResultMetric], rows: Sequence[Row]) -> list[ResultMetric]:
    return [metric for metric in metrics if any(row[metric.key] for row in rows)]


@cache
def _create_environment() -> Environment:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "percent": _format_percent,
        "number": _format_number,
        "count": "{:,}".format,
        "find_fault_label": _find_fault_label,
        "select_nonempty": _select_nonempty,
    }
    environment.tests["significant"] = is_significant
    environment.globals |= {
        "veto_reasons": VETO_REASONS,
        "action_sources": ACTION_SOURCES,
        "shield_descriptions": SHIELD_DESCRIPTIONS,
    }
    return environment


def write_page(path: Path, template_name: str, **variables: Any) -> None:
    """Render `template_name`.html.jinja from this package with `variables`, and write it to `path`."""
    write_bytes(path, _create_environment().get_template(f"{template_name}.html.jinja").render(variables).encode())


def _render_training_plots(training_log: Row | None) -> dict[str, str]:
    images = {}
    if training_log and training_log["curve"]:
        images["curves"] = plots.render_plot(plots.plot_loss_curves, training_log["curve"])
    if training_log and training_log["rounds"]:
        images["rounds"] = plots.render_plot(plots.plot_rounds, training_log["rounds"], training_log["chosen"])
    return images


def write_training_page(path: Path, training_log: Row, commands: Sequence[str]) -> None:
    """Write the report of `finetune` or `dagger`. `training_log` is the content of training.json."""
    write_page(
        path, "training", training_log=training_log, commands=commands, images=_render_training_plots(training_log)
    )


def _plot_episodes(task: TaskDescription, run: EvaluationRun, indices: Sequence[int]) -> list[tuple[Row, str]]:
    """Return each episode's row of the episode table, with its plot."""
    episodes = {episode["flight"]: episode for episode in run.read_table("flights", indices).to_pylist()}
    steps = run.read_table("decisions", indices, ["flight", "observation", "fields", "proposed", "executed"])
    plotted: list[tuple[Row, str]] = []
    for index in indices:
        episode_steps = steps.filter(get_column(steps, "flight") == index)
        plotted.append((episodes[index], plots.render_plot(plots.plot_episode, task, episodes[index], episode_steps)))
    return plotted


def _get_policy_title(report: Row) -> str:
    """`demo` and `dagger` save their student in a directory named "checkpoint", which says nothing about it."""
    if report["student"] and report["pilot"] == "checkpoint":
        return f"The {report['student']['base']} student"
    return f"“{report['pilot']}”"


def write_evaluation_page(
    directory: Path,
    report: Row,
    task: Task,
    training_log: Row | None,
    *,
    output_directory: Path | None = None,
    comparison: ComparisonReport | None = None,
    comparison_url: str = "comparison/",
) -> None:
    """Write report.html, and the replay of the worst episodes that it links to.

    Args:
        directory: Holds the run's two Parquet tables.
        report: The content of report.json.
        task: The task of the run.
        training_log: The content of the student's training.json, if the policy is one.
        output_directory: Where to write the two pages. Default: `directory`.
        comparison: A result of `compare`, whose ranking is shown below the headline.
        comparison_url: The directory of that comparison, relative to `output_directory`, with a final slash.
    """
    output_directory = output_directory or directory
    description = task.description
    run = EvaluationRun(directory, dict(report))
    worst_indices = rank_worst_first(run)[:PLOTTED_EPISODE_COUNT]
    replayed_indices = list(dict.fromkeys([*worst_indices, *(episode["flight"] for episode in report["lost"])]))
    replay_page = render_replay_page(description, [run], [replayed_indices], REPORT_PAGE)
    write_bytes(output_directory / WORST_EPISODES_PAGE, replay_page.encode())

    images = _render_training_plots(training_log)
    flag_label = f"regret over {task.teachers.near_tie:g}" if report["shield"] == "off" else "vetoed"
    sweep_rows = [row for row in report["context"] if row["shield"] == "cost" and row["pilot"] == report["pilot"]]
    if sweep_rows:
        images["sweep"] = plots.render_plot(plots.plot_margin_sweep, sorted(sweep_rows, key=lambda row: row["margin"]))
    if any(row["flagged"] for row in report["around_fault"]):
        window_seconds = FAULT_WINDOW_STEPS * description.step_seconds
        images["fault"] = plots.render_plot(
            plots.plot_fault_windows, report["around_fault"], window_seconds, flag_label
        )
    if report["calibration"]:
        reference_name = "actor" if "teacher_calibration" in report else "teacher"
        images["reliability"] = plots.render_plot(plots.plot_reliability, report["calibration"], reference_name)
    write_page(
        output_directory / REPORT_PAGE,
        "evaluation",
        report=report,
        task=description,
        policy_title=_get_policy_title(report),
        flag_label=flag_label,
        images=images,
        worst_episodes=_plot_episodes(description, run, worst_indices),
        replay_url=WORST_EPISODES_PAGE,
        stop_reason=training_log and training_log.get("stop_reason"),
        comparison=comparison,
        comparison_url=comparison_url,
    )


def write_comparison_page(directory: Path, report: ComparisonReport, task: Task) -> None:
    """Write the report.html of `compare`."""
    curves = report["curves"]
    quantities = dict.fromkeys(point["quantity"] for points in curves.values() for point in points)
    returns = {row["pilot"]: summary for row in report["rows"] if row["shield"] == "off" and (summary := row["return"])}
    write_page(
        directory / REPORT_PAGE,
        "compare",
        report=report,
        task=task.description,
        assumptions_warning=describe_assumption_check(report["assumptions"], report["rows"][0]["flights"]),
        robustness_images={name: plots.render_plot(plots.plot_robustness, curves, name) for name in quantities},
        return_image=plots.render_plot(plots.plot_return_distributions, returns) if returns else None,
    )
