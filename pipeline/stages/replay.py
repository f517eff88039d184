"""`replay`: a run's episodes as an HTML page or a GIF."""

import os
from pathlib import Path
from urllib.parse import quote

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.files import write_bytes
from lunar_pilot.data.runs import EvaluationRun, open_run
from lunar_pilot.lab.gif import render_gif
from lunar_pilot.lab.replay import load_episodes, match_episodes, rank_worst_first, render_replay_page
from lunar_pilot.pipeline.option_parsers import parse_seed_ranges
from lunar_pilot.pipeline.options import ReplayOptions
from lunar_pilot.pipeline.outputs import define_stage
from lunar_pilot.tasks.registry import BUILT_IN_TASKS, find_task
from lunar_pilot.tasks.rendering import TaskDescription

DEFAULT_EPISODE_COUNT = 100
MAX_EPISODE_COUNT = 2000
MAX_LISTED_OMISSIONS = 10


def _describe_task(run: EvaluationRun) -> TaskDescription:
    """A user's task is read from the report, so none of its code runs."""
    if run.report["task"] in BUILT_IN_TASKS:
        return find_task(run.report["task"]).description
    return TaskDescription.parse_subject(run.report["subject"])


def _resolve_output_path(options: ReplayOptions) -> Path:
    suffix = ".gif" if options.gif else ".html"
    output_path = Path(options.out or Path(options.run, f"replay{suffix}"))
    if output_path.suffix.lower() != suffix or output_path.is_dir():
        raise InputError(f"--out must name a {suffix} file, not {output_path}")
    if output_path.exists() and not options.overwrite:
        raise InputError(f"{output_path} exists: choose another --out, or add --overwrite")
    return output_path


def _select_episodes(run: EvaluationRun, options: ReplayOptions) -> list[int]:
    episode_count = run.report["total"]["flights"]
    if not options.flights:
        if options.gif:
            return rank_worst_first(run)[:1]
        if episode_count > DEFAULT_EPISODE_COUNT:
            log_info(
                f"These are the worst {DEFAULT_EPISODE_COUNT} of {episode_count:,} flights. --flights selects others."
            )
        return sorted(rank_worst_first(run)[:DEFAULT_EPISODE_COUNT])
    indices = [index for index_range in parse_seed_ranges(options.flights) for index in index_range]
    if max(indices) >= episode_count:
        raise InputError(f"flights: there is no flight {max(indices)}; this run has 0 to {episode_count - 1}")
    if len(indices) > MAX_EPISODE_COUNT:
        raise InputError(f"flights: {len(indices):,} is over the limit of {MAX_EPISODE_COUNT:,} in one page")
    return indices


def _describe_omissions(indices: list[int], matches: dict[int, int], unmatched_second_count: int) -> str:
    """Say which episodes a side-by-side replay leaves out, because only one of the runs has them."""
    sentences = []
    if omitted := [index for index in indices if index not in matches]:
        listed = ", ".join(map(str, omitted[:MAX_LISTED_OMISSIONS])) + ", ..." * (len(omitted) > MAX_LISTED_OMISSIONS)
        sentences.append(
            f"Left out, because the second run lacks them: {len(omitted):,} of the first run's flights ({listed})."
        )
    if unmatched_second_count:
        sentences.append(
            f"Left out, because the first run lacks them: {unmatched_second_count:,} of the second run's flights."
        )
    return " ".join(sentences)


def _render_side_by_side(
    task: TaskDescription, run: EvaluationRun, indices: list[int], second_run: EvaluationRun, report_url: str
) -> str:
    if second_run.report["task"] != task.name:
        raise InputError(f"{second_run.directory} is of another task: {second_run.report['task']}, not {task.name}")
    matches = match_episodes(task, run, indices, second_run)
    if not matches:
        raise InputError(f"{second_run.directory} has none of these flights: use the same task, seeds and faults")
    shows_whole_run = len(indices) == run.report["total"]["flights"]
    unmatched_second_count = second_run.report["total"]["flights"] - len(matches) if shows_whole_run else 0
    if notice := _describe_omissions(indices, matches, unmatched_second_count):
        log_info(notice)
    return render_replay_page(task, [run, second_run], [list(matches), list(matches.values())], report_url, notice)


@define_stage(ReplayOptions)
def replay(options: ReplayOptions) -> Path:
    run = open_run(Path(options.run))
    task = _describe_task(run)
    output_path = _resolve_output_path(options)
    if options.gif and options.beside:
        raise InputError("an animation shows one pilot, so leave out --beside")
    if options.gif and not task.render:
        raise InputError(f"--gif needs a task with a scene, and {task.name} has none")
    indices = _select_episodes(run, options)
    report_path = Path(os.path.relpath(run.directory.resolve() / "report.html", output_path.resolve().parent))
    report_url = quote(report_path.as_posix())

    if options.gif:
        content = render_gif(task, next(load_episodes(task, run, indices[:1])), run.report["pilot"])
    elif options.beside:
        content = _render_side_by_side(task, run, indices, open_run(Path(options.beside)), report_url).encode()
    else:
        content = render_replay_page(task, [run], [indices], report_url).encode()
    write_bytes(output_path, content)
    log_info(f"Wrote {output_path}")
    return output_path
