"""The report of `rl-finetune`: the kept student beside its teacher and its starting point, on the same episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from lunar_pilot.data.files import write_json
from lunar_pilot.pipeline.report import plots
from lunar_pilot.pipeline.report.intervals import compute_wilson_interval
from lunar_pilot.pipeline.report.page import REPORT_PAGE, write_page
from lunar_pilot.pipeline.rl.scores import PolicyScore, compute_differences, list_kept_rounds
from lunar_pilot.tasks.task import Task

MAX_PLOTTED_POINTS = 60
CURVE_LABELS = {"reward": "reward per episode", "success_rate": "success", "veto_rate": "vetoed steps"}


def _plot_curve(axes: Axes, curve: Sequence[dict[str, Any]], key: str) -> None:
    """Plot the means of consecutive iterations, since one has too few episodes to show a trend."""
    points = np.array([(record["step"], record[key]) for record in curve])
    groups = np.array_split(points, min(len(points), MAX_PLOTTED_POINTS))
    axes.plot(*np.array([group.mean(axis=0) for group in groups]).T, color=plots.BLUE)
    axes.set(xlabel="steps of the environment", ylabel=CURVE_LABELS[key])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if key != "reward":
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _summarize_outcomes(outcomes: pa.Table) -> dict[str, Any]:
    score = PolicyScore.from_outcomes(outcomes)
    return score.model_dump() | {"landed_interval": compute_wilson_interval(score.landed, score.flights)}


def write_report(
    directory: Path, task: Task, round_outcomes: Sequence[pa.Table], teacher_outcomes: pa.Table | None, **entries: Any
) -> None:
    """Write report.json and report.html.

    Args:
        directory: The stage's output.
        task: The student's.
        round_outcomes: Each round's validation episodes. The first are the initial student's.
        teacher_outcomes: The teacher's on the same episodes, if the task has one.
        **entries: The report's `teacher`, `shield`, `ppo`, `curve` and `commands`.
    """
    kept_indices = list_kept_rounds([PolicyScore.from_outcomes(outcomes) for outcomes in round_outcomes])
    kept_outcomes = round_outcomes[kept_indices[-1]]
    baselines = {"initial": round_outcomes[0]} | ({} if teacher_outcomes is None else {"teacher": teacher_outcomes})
    report = {
        "format": "lunar-pilot rl-finetune report",
        "format_version": 1,
        "task": task.name,
        "chosen": kept_indices[-1],
        "rounds": [
            {"round": round_index, "kept": round_index in kept_indices, **_summarize_outcomes(outcomes)}
            for round_index, outcomes in enumerate(round_outcomes)
        ],
        "scores": {
            name: _summarize_outcomes(outcomes) for name, outcomes in ({"student": kept_outcomes} | baselines).items()
        },
        "differences": {name: compute_differences(kept_outcomes, outcomes) for name, outcomes in baselines.items()},
        **entries,
    }
    write_json(directory / "report.json", report)
    keys = [key for key in CURVE_LABELS if entries["curve"] and (key != "veto_rate" or entries["shield"] != "off")]
    images = {key: plots.render_plot(_plot_curve, entries["curve"], key) for key in keys}
    success_label = task.environment.success_label
    write_page(directory / REPORT_PAGE, "rl_finetune", report=report, images=images, success_label=success_label)
