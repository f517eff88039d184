"""A report's plots, as SVG. Lines and markers differ in shape as well as in color."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Concatenate, cast

import matplotlib
import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from lunar_pilot.core.actions import are_equal
from lunar_pilot.data.records import get_column, get_struct_columns
from lunar_pilot.pipeline.report.schema import FaultWindowRow, ReturnSummary, SweepPoint
from lunar_pilot.tasks.rendering import RenderConfig, TaskDescription

INK = "#1d2433"
BLUE = "#2563a8"
RED = "#c8402f"
GREY = "#aab1bd"
GOLD = "#c98a0b"
GREEN = "#2e8b62"
TERRAIN = "#d9dde4"
SERIES_COLORS = (BLUE, RED, GOLD, INK, GREEN, "#8456b0")
SERIES_MARKERS = "os^vDPh"

FIGURE_WIDTH_INCHES = 4.4
FIGURE_HEIGHT_INCHES = 3.0
LANE_HEIGHT_INCHES = 0.45
LANE_FILL = 0.76  # the fraction of a lane's height that its values span
MAX_FEATURE_LANES = 12
MAX_ACTUATOR_LANES = 6
MAX_LANE_LABEL_LENGTH = 20
FULL_RATE_AXIS = 1.05
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lunar-pilot",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
    # Fitting the margins doubles a plot's time, so only plots with labels of unbounded length do it.
    "figure.subplot.left": 0.18,
    "figure.subplot.right": 0.96,
    "figure.subplot.bottom": 0.16,
    "figure.subplot.top": 0.96,
}

type Row = Mapping[str, Any]


def render_plot[**P](plot: Callable[Concatenate[Axes, P], None], *args: P.args, **kwargs: P.kwargs) -> str:
    """Call `plot(axes, ...)`, and return the figure as a data URL, so that a page needs no other file."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(FIGURE_WIDTH_INCHES, FIGURE_HEIGHT_INCHES))
        plot(figure.add_subplot(), *args, **kwargs)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _get_figure(axes: Axes) -> Figure:
    return cast(Figure, axes.figure)


def _format_rate_axis(axes: Axes, label: str, top: float | None = None) -> None:
    axes.set_ylabel(label)
    axes.set_ylim(0, top or max(0.01, 1.1 * axes.get_ylim()[1]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


@dataclass(frozen=True)
class _Lane:
    """One time series of an episode. Arrays have shape (step_count,)."""

    name: str
    values: NDArray[Any]
    setpoint: NDArray[Any] | None = None
    limits: Sequence[float] = ()
    is_actuator: bool = False


def _build_lanes(task: TaskDescription, steps: pa.Table) -> list[_Lane]:
    features = get_struct_columns(steps)
    setpoints = task.match_setpoints(features)
    limits = task.report.get_safe_limits()
    hidden_names = {*setpoints.values(), *task.report.estimates.values()}
    names = [name for name in task.features if name not in hidden_names]
    # If there are too many, those with a setpoint or a limit are kept.
    kept_names = sorted(names, key=lambda name: name not in setpoints and name not in limits)[:MAX_FEATURE_LANES]
    lanes = [
        _Lane(
            name,
            features[name],
            features[setpoints[name]] if name in setpoints else None,
            [limit for limit in limits.get(name, ()) if limit is not None],
        )
        for name in names
        if name in kept_names
    ]
    actuator_names = [actuator.name for actuator in task.actuators] or ["action"]
    actuators = zip(actuator_names, get_column(steps, "executed").reshape(len(steps), -1).T, strict=True)
    return lanes + [_Lane(name, values, is_actuator=True) for name, values in actuators][:MAX_ACTUATOR_LANES]


def _find_vetoes(steps: pa.Table) -> NDArray[np.bool_]:
    return ~are_equal(get_column(steps, "proposed"), get_column(steps, "executed"))


def _format_range(low: float, high: float) -> str:
    """Use three significant digits, or as many more as it takes to tell the ends apart."""
    digit_count = next((count for count in range(3, 7) if f"{low:.{count}g}" != f"{high:.{count}g}"), 3)
    return f"{low:.{digit_count}g} to {high:.{digit_count}g}"


def _plot_time_series(axes: Axes, task: TaskDescription, episode: Row, steps: pa.Table) -> None:
    """Draw each feature and actuator in a lane of one Axes, which is several times faster than subplots."""
    lanes = _build_lanes(task, steps)
    times = np.arange(len(steps)) * task.step_seconds
    is_vetoed = _find_vetoes(steps)
    labels = []
    for lane_index, lane in enumerate(lanes):
        all_values = np.concatenate([lane.values, lane.limits, () if lane.setpoint is None else lane.setpoint])
        low = all_values.min()
        high = all_values.max()
        scale = LANE_FILL / (high - low or 1)
        offset = -lane_index - scale * (low + high) / 2
        for limit in lane.limits:
            axes.axhline(offset + scale * limit, color=RED, linestyle="--", linewidth=0.7)
        if lane.setpoint is not None:
            axes.plot(times, offset + scale * lane.setpoint, color=GREEN, linestyle=":", linewidth=1.3)
        heights = offset + scale * lane.values
        axes.plot(times, heights, color=GOLD if lane.is_actuator else BLUE, linewidth=0.9)
        if lane.is_actuator and is_vetoed.any():
            axes.plot(times[is_vetoed], heights[is_vetoed], "x", color=RED, markersize=3, markeredgewidth=0.6)
        labels.append(f"{lane.name[:MAX_LANE_LABEL_LENGTH]}\n{_format_range(low, high)}")
    axes.set_yticks(-np.arange(len(lanes)), labels, fontsize=7)
    if episode["fault_at"] is not None and episode["fault_at"] < episode["seconds"]:
        axes.axvline(episode["fault_at"], color=INK, linestyle=":", linewidth=1)
    axes.set(xlabel="seconds", ylim=(0.5 - len(lanes), 0.5))
    figure_height = max(FIGURE_HEIGHT_INCHES, LANE_HEIGHT_INCHES * (len(lanes) + 1))
    _get_figure(axes).set_figheight(figure_height)
    _get_figure(axes).subplots_adjust(left=0.28, bottom=LANE_HEIGHT_INCHES / figure_height, top=0.99)


def _plot_trajectory(axes: Axes, task: TaskDescription, render: RenderConfig, episode: Row, steps: pa.Table) -> None:
    scene = render.build_scene(render.parse_config(episode["scenario"]))
    path = render.compute_states(np.vstack([get_column(steps, "observation"), episode["final_state"]]))[:, :2]
    bottom = min(0.0, scene.ground[:, 1].min())
    axes.fill_between(scene.ground[:, 0], scene.ground[:, 1], bottom, color=TERRAIN, linewidth=0)
    for target_index, (left, right, height) in enumerate(scene.pads):
        color = INK if target_index == scene.target else GREY
        axes.plot((left, right), (height, height), color=color, linewidth=3, solid_capstyle="butt")
    axes.plot(*path.T, color=BLUE, linewidth=1.3)
    if (is_vetoed := _find_vetoes(steps)).any():
        axes.plot(*path[:-1][is_vetoed].T, "x", color=RED, markersize=3.5, markeredgewidth=0.8, label="veto")
    if episode["fault_at"] is not None and (fault_step := round(episode["fault_at"] / task.step_seconds)) < len(steps):
        axes.plot(*path[fault_step], "v", color=GOLD, markersize=8, label="fault")
    marker, color = ("o", BLUE) if episode["landed"] else ("X", INK)
    outcome = task.describe_outcome(episode["outcome"], episode["landed"])
    axes.plot(*path[-1], marker, color=color, markersize=7, label=outcome)
    axes.set(xlim=scene.ground[[0, -1], 0], ylim=(bottom, None), xlabel="x (m)", ylabel="y (m)")
    axes.legend(loc="upper left" if path[:, 0].mean() > scene.ground[:, 0].mean() else "upper right")


def plot_episode(axes: Axes, task: TaskDescription, episode: Row, steps: pa.Table) -> None:
    """Plot one row of the episode table, given its `steps`: in the task's scene, or else as time series."""
    if task.render:
        _plot_trajectory(axes, task, task.render, episode, steps)
    else:
        _plot_time_series(axes, task, episode, steps)


def _plot_successes_and_vetoes(axes: Axes, x_values: Sequence[Any], rows: Sequence[Row], veto_label: str) -> None:
    axes.plot(x_values, [row["landed"] / row["flights"] for row in rows], "o-", color=BLUE)
    _format_rate_axis(axes, "success (circles)", FULL_RATE_AXIS)
    _get_figure(axes).subplots_adjust(right=0.82)
    veto_axes = axes.twinx()
    veto_axes.spines.right.set_visible(True)
    if rows[0]["veto_rate"] is None:  # DAgger's rounds on continuous actions are scored by return
        veto_axes.plot(x_values, [row["mean_return"] for row in rows], "x--", color=RED)
        veto_axes.set_ylabel("mean return (crosses)")
        return
    veto_axes.plot(x_values, [row["veto_rate"] for row in rows], "x--", color=RED)
    _format_rate_axis(veto_axes, f"{veto_label} (crosses)")


def plot_margin_sweep(axes: Axes, rows: Sequence[Row]) -> None:
    _plot_successes_and_vetoes(axes, [f"{row['margin']:g}" for row in rows], rows, "vetoed")
    axes.set_xlabel("the cost shield's margin")


def plot_rounds(axes: Axes, rows: Sequence[Row], best_round: int) -> None:
    _plot_successes_and_vetoes(axes, [row["round"] for row in rows], rows, "would be vetoed")
    axes.axvline(best_round, color=GREY, linestyle=":")
    axes.set_xlabel("DAgger round (dotted: the one kept)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_fault_windows(axes: Axes, rows: Sequence[FaultWindowRow], window_seconds: float, flag_label: str) -> None:
    flag_rates = [row["flagged"] / row["decisions"] for row in rows]
    axes.bar([row["from_seconds"] for row in rows], flag_rates, 0.9 * window_seconds, align="edge", color=RED)
    axes.axvline(0, color=INK, linestyle=":")
    axes.set_xlabel("seconds since the fault began")
    _format_rate_axis(axes, flag_label)


def plot_reliability(axes: Axes, bins: Row, reference_name: str = "teacher") -> None:
    axes.plot((0, 1), (0, 1), color=GREY, linestyle=":")
    axes.plot(bins["confidence"], bins["agreement"], color=BLUE, linewidth=0.8)
    marker_areas = 4 + 300 * np.divide(bins["answers"], sum(bins["answers"]))
    axes.scatter(bins["confidence"], bins["agreement"], marker_areas, BLUE)
    axes.set(xlim=(0, 1.03), xlabel="confidence (area: number of answers)")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _format_rate_axis(axes, f"gave the {reference_name}'s answer", FULL_RATE_AXIS)


def _plot_logged_values(axes: Axes, points: Sequence[Row], key: str, line_format: str = "-", **style: Any) -> None:
    """Plot `key` against the step, for the points of a training log that have it."""
    if logged := [point for point in points if key in point]:
        axes.plot(
            [point["step"] for point in logged], [point[key] for point in logged], line_format, markersize=3, **style
        )


def plot_loss_curves(axes: Axes, points: Sequence[Row]) -> None:
    _plot_logged_values(axes, points, "loss", color=BLUE, linewidth=0.8, label="training")
    _plot_logged_values(axes, points, "validation_loss", "s--", color=GOLD, label="held-out flights")
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.legend()


def _format_environment_step_axis(axes: Axes, best_step: int) -> None:
    axes.axvline(best_step, color=GREY, linestyle=":")
    axes.set_xlabel("steps of the environment")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def plot_training_returns(axes: Axes, points: Sequence[Row], best_step: int) -> None:
    _plot_logged_values(axes, points, "return", color=BLUE, linewidth=1, label="last 100 training episodes")
    _plot_logged_values(axes, points, "validation_return", "s--", color=GOLD, label="validation flights")
    _format_environment_step_axis(axes, best_step)
    axes.set_ylabel("mean return")
    axes.legend()


def plot_validation_successes(axes: Axes, points: Sequence[Row], best_step: int) -> None:
    _plot_logged_values(axes, points, "validation_landed", "s--", color=GOLD)
    _format_environment_step_axis(axes, best_step)
    _format_rate_axis(axes, "success", FULL_RATE_AXIS)


def plot_robustness(axes: Axes, curves: Mapping[str, Sequence[SweepPoint]], quantity: str) -> None:
    """Plot each policy's success rate against `quantity`. Each curve is thinner than the last, so ties stay visible."""
    _get_figure(axes).set_layout_engine("tight")
    line_widths = np.linspace(min(1.0 + 1.8 * (len(curves) - 1), 8.0), 1.0, len(curves))
    styles = zip(curves.items(), line_widths, cycle(SERIES_COLORS), cycle(SERIES_MARKERS), strict=False)
    for (policy_name, all_points), line_width, color, marker in styles:
        points = [point for point in all_points if point["quantity"] == quantity]
        axes.plot(
            [point["value"] for point in points],
            [point["landed"] / point["flights"] for point in points],
            color=color,
            linewidth=line_width,
            marker=marker,
            markersize=2 + 1.6 * line_width,
            clip_on=False,
            label=f" {policy_name}",  # matplotlib hides a label that starts with an underscore
        )
    axes.set_xlabel(textwrap.fill(quantity, 40))
    _format_rate_axis(axes, "success", FULL_RATE_AXIS)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8, labelspacing=1)


def plot_return_distributions(axes: Axes, returns: Mapping[str, ReturnSummary]) -> None:
    """Draw a box for each policy in `returns`, the first at the top."""
    _get_figure(axes).set_layout_engine("tight")
    box_quantiles = {"whislo": "0.05", "q1": "0.25", "med": "0.5", "q3": "0.75", "whishi": "0.95"}
    boxes = [
        {
            "label": policy_name,
            "fliers": [summary["worst_5_percent"]],
            **{key: summary["quantiles"][quantile] for key, quantile in box_quantiles.items()},
        }
        for policy_name, summary in returns.items()
    ]
    flier_style = {"marker": "x", "markeredgecolor": RED}
    axes.bxp(boxes[::-1], orientation="horizontal", flierprops=flier_style, medianprops={"color": BLUE})
    axes.set_xlabel("return")
