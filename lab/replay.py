"""Recorded episodes, prepared for the viewer."""

import base64
import gzip
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from lunar_pilot.core.episode import EpisodeConfig
from lunar_pilot.core.records import ObservationBatch, Transition
from lunar_pilot.data.records import get_column, get_struct_columns
from lunar_pilot.data.runs import EvaluationRun
from lunar_pilot.lab import frames
from lunar_pilot.lab.pages import render_page
from lunar_pilot.tasks.rendering import RenderConfig, TaskDescription

MIN_FORECAST_INTERVAL_SECONDS = 0.1
EPISODE_BATCH_SIZE = 128
GZIP_LEVEL = 6


class ReplayEpisode(frames.EpisodeHeader, frames.EpisodeEnding):
    index: int
    label: str
    steps: frames.StepColumns
    setpoints: dict[str, str]  # the setpoint feature, by the feature that tracks it


class CompressedEpisode(TypedDict):
    """The picker's entry. The page decompresses `payload`, a ReplayEpisode, only when it is selected."""

    index: int
    label: str
    policy_label: str
    outcome: str
    succeeded: bool
    payload: str


def rank_worst_first(run: EvaluationRun) -> list[int]:
    """Return every episode's index, failures first.

    Within failures and within successes, the lowest return comes first. If the task has no returns, the most vetoed
    and then the slowest do, taking the conditions in turn.
    """
    columns = ["flight", "condition", "on_target", "return", "vetoes", "seconds"]
    episodes = run.read_table("flights", columns=columns)
    if not episodes["return"].null_count:
        return list(episodes.sort_by([("on_target", "ascending"), ("return", "ascending")])["flight"].to_pylist())
    sort_keys = [("on_target", "ascending"), ("vetoes", "descending"), ("seconds", "descending")]
    condition_counts: Counter[str] = Counter()
    ranks = []
    for episode in episodes.sort_by(sort_keys).to_pylist():
        condition_counts[episode["condition"]] += 1
        ranks.append((episode["on_target"], condition_counts[episode["condition"]], episode["flight"]))
    return [episode_index for *_, episode_index in sorted(ranks)]


def _parse_config(task: TaskDescription, config_json: str) -> EpisodeConfig:
    if task.render:
        return task.render.parse_config(config_json)
    return EpisodeConfig.model_validate_json(config_json, extra="allow")


def match_episodes(
    task: TaskDescription, first_run: EvaluationRun, episode_indices: Sequence[int], second_run: EvaluationRun
) -> dict[int, int]:
    """Map each of `first_run`'s `episode_indices` to the episode of `second_run` with its configuration, if any."""
    key_columns = ["seed", "pad", "condition"]

    def get_key(episode: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(episode[name] for name in key_columns)

    second_episodes = second_run.read_table("flights", columns=["flight", *key_columns]).to_pylist()
    second_indices = {get_key(episode): episode["flight"] for episode in second_episodes}
    first_episodes = first_run.read_table("flights", episode_indices, ["flight", "scenario", *key_columns]).to_pylist()
    candidates = [
        (episode, second_indices[key]) for episode in first_episodes if (key := get_key(episode)) in second_indices
    ]
    if not candidates:
        return {}
    second_table = second_run.read_table("flights", [index for _, index in candidates], ["flight", "scenario"])
    # Configurations are compared parsed, because a later release writes the same one with more keys.
    second_configs = {row["flight"]: _parse_config(task, row["scenario"]) for row in second_table.to_pylist()}
    return {
        episode["flight"]: second_index
        for episode, second_index in candidates
        if _parse_config(task, episode["scenario"]) == second_configs[second_index]
    }


def _recompute_paths(
    render: RenderConfig, step_seconds: float, configs: Sequence[EpisodeConfig], steps: pa.Table
) -> list[list[int] | None]:
    """Return the MPC's predicted path for each row of `steps`, or None between forecasts.

    Plans are not stored. An MPC that is given the same observations and executed actions makes them again.
    """
    observations = get_column(steps, "observation")
    executed = get_column(steps, "executed").astype(np.int64)
    first_rows = np.flatnonzero(get_column(steps, "step") == 0)
    episode_lengths = np.diff(first_rows, append=len(steps))
    forecast_interval = max(1, round(MIN_FORECAST_INTERVAL_SECONDS / step_seconds))
    paths: list[list[int] | None] = [None] * len(steps)
    forecaster = render.create_forecaster()
    forecaster.reset([config.create_context() for config in configs])
    for step_index in range(episode_lengths.max()):
        env_indices = np.flatnonzero(episode_lengths > step_index)
        rows = first_rows[env_indices] + step_index
        batch = ObservationBatch(env_indices, observations[rows])
        if step_index % forecast_interval:
            forecaster.estimator.estimate_state(batch)
        else:
            batch_paths = frames.encode_paths(render, forecaster.predict_trajectories(batch), batch.observation)
            for row, path in zip(rows.tolist(), batch_paths, strict=True):
                paths[row] = path
        done = episode_lengths[env_indices] == step_index + 1
        forecaster.observe_transition(Transition(env_indices, executed[rows], observations[rows + ~done], done))
    return paths


def load_episodes(task: TaskDescription, run: EvaluationRun, episode_indices: Sequence[int]) -> Iterator[ReplayEpisode]:
    """Yield the selected episodes of `run` in ascending order of index, reading a bounded number at a time."""
    for batch_indices in batched(sorted(episode_indices), EPISODE_BATCH_SIZE, strict=False):
        records = run.read_table("flights", batch_indices).to_pylist()
        steps = run.read_table("decisions", batch_indices)
        configs = [_parse_config(task, record["scenario"]) for record in records]
        paths = _recompute_paths(task.render, task.step_seconds, configs, steps) if task.render else None
        first_row = 0
        for record, config in zip(records, configs, strict=True):
            episode_steps = steps.slice(first_row, record["decisions"])
            columns = frames.encode_steps(task, config, episode_steps)
            if paths:
                columns["path"] = paths[first_row : first_row + record["decisions"]]
            first_row += record["decisions"]
            target = f", {task.report.target_label} {record['pad']}" if task.report.target_label else ""
            yield {
                "index": record["flight"],
                "label": f"seed {record['seed']}{target}, {record['condition']}",
                "steps": columns,
                "setpoints": task.match_setpoints(get_struct_columns(episode_steps)) if task.report.setpoints else {},
                **frames.encode_header(task, config, run.report["shield"], run.report.get("sees")),
                **frames.encode_ending(task, record),
            }


def _compress_episode(episode: ReplayEpisode, policy_label: str) -> CompressedEpisode:
    episode_json = json.dumps(episode, separators=(",", ":"))
    return {
        "index": episode["index"],
        "label": episode["label"],
        "policy_label": policy_label,
        "outcome": episode["outcome"],
        "succeeded": episode["succeeded"],
        "payload": base64.b64encode(gzip.compress(episode_json.encode(), GZIP_LEVEL)).decode(),
    }


def _label_runs(runs: Sequence[EvaluationRun]) -> list[str]:
    """Return a distinct label for each run: its pilot, with its directory's name or its position if necessary."""
    policy_names = [str(run.report["pilot"]) for run in runs]
    if len(set(policy_names)) == len(runs):
        return policy_names
    suffixes = [run.directory.resolve().name for run in runs]
    if len(set(suffixes)) < len(runs):
        suffixes = [f"run {number}" for number in range(1, len(runs) + 1)]
    return [f"{name} ({suffix})" for name, suffix in zip(policy_names, suffixes, strict=True)]


def render_replay_page(
    task: TaskDescription,
    runs: Sequence[EvaluationRun],
    episode_indices: Sequence[Sequence[int]],
    report_url: str,
    notice: str = "",
) -> str:
    """Return the HTML of a replay.

    Args:
        task: The task of every run.
        runs: One run, or two to show side by side.
        episode_indices: For each run, the episodes to show. Those at the same position are shown together.
        report_url: The first run's report, relative to the page.
        notice: A sentence to show above the scene.
    """
    labels = _label_runs(runs)
    episodes_by_run = []
    for run, label, indices in zip(runs, labels, episode_indices, strict=True):
        compressed = {
            episode["index"]: _compress_episode(episode, label) for episode in load_episodes(task, run, indices)
        }
        episodes_by_run.append([compressed[index] for index in indices])
    page_data = {
        "task": frames.encode_task(task),
        "episode_groups": list(zip(*episodes_by_run, strict=True)),
        "report_url": report_url,
        "notice": notice,
    }
    return render_page("replay.js", f"{' and '.join(labels)} on {task.name}", page_data)
