"""`publish`: upload a dataset or a checkpoint, with a generated card, to the Hugging Face Hub."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from huggingface_hub import EvalResult, ModelCardData

from lunar_pilot.baselines.checkpoint import RlCheckpoint
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.cards import get_default_license, render_card
from lunar_pilot.data.checkpoints import METADATA_FILE, TRAINING_LOG_FILE, WEIGHTS_FILE
from lunar_pilot.data.dataset import MANIFEST_FILE, is_dataset, open_dataset, render_dataset_card
from lunar_pilot.data.hub import HUB_ID_PATTERN, is_hub_id
from lunar_pilot.data.repack import limit_shard_count
from lunar_pilot.data.runs import open_run
from lunar_pilot.data.upload import CARD_FILE, UploadFiles, check_no_secrets, read_upload_file, upload_files
from lunar_pilot.pipeline.options import PublishOptions
from lunar_pilot.pipeline.outputs import define_stage
from lunar_pilot.pipeline.rl.actor import ACTOR_SUBDIRECTORY, find_actor
from lunar_pilot.runtime import registry
from lunar_pilot.tasks.registry import BUILT_IN_TASKS, find_task

FROM_SCRATCH_BASES = ("nano", "mlp")


class PublishResult(TypedDict):
    repo: str
    kind: str  # `model` or `dataset`
    files: dict[str, int]  # each file's size in bytes
    card: str
    revision: str | None  # None after a dry run


def _get_license(options: PublishOptions) -> str | None:
    return options.license and options.license.lower()  # The Hub's ids are in lower case.


def _collect_dataset_files(options: PublishOptions, temporary_directory: Path) -> UploadFiles:
    if options.report:
        raise InputError("--report is for checkpoints")
    original = open_dataset(options.folder)
    dataset = limit_shard_count(original, temporary_directory)
    shard_names = [f"data/{name}" for shards in dataset.manifest.splits.values() for name in shards]
    return {
        CARD_FILE: render_dataset_card(original, _get_license(options)).encode(),
        "flights.parquet": original.directory / "flights.parquet",
        **{name: dataset.directory / name for name in (MANIFEST_FILE, *shard_names)},
    }


def _load_reports(options: PublishOptions, checkpoint: registry.AnyCheckpoint) -> list[dict[str, Any]]:
    """Return the reports for the card. Each must have been measured on the checkpoint's exact weights."""
    if not options.report:
        demo_evaluation = checkpoint.directory.parent / "evaluation"
        reports = [open_run(demo_evaluation).report] if (demo_evaluation / "report.json").exists() else []
        return [report for report in reports if report.get("weights") == checkpoint.fingerprint]
    reports = []
    for directory in options.report.split(","):
        reports.append(open_run(Path(directory)).report)
        if reports[-1].get("weights") != checkpoint.fingerprint:
            raise InputError(f"{directory} was not flown by this checkpoint, so its results can't go on the card")
    return reports


def _build_eval_results(report: dict[str, Any]) -> Iterator[EvalResult]:
    """Yield a report's metrics as entries of the card's `model-index`."""
    assistance = "alone" if report["alone"] else f"shield {report['shield']}" + (", hinted" if report["hint"] else "")
    for row in report["rows"]:
        metrics = {
            "success_rate": row["landed"] / row["flights"],
            "veto_rate": None if report["shield"] == "off" else row["veto_rate"],
            "mean_reward": row["mean_return"],
        }
        for metric_type, value in metrics.items():
            if value is not None:
                yield EvalResult(
                    task_type="reinforcement-learning",
                    # The Hub accepts only the characters of a dataset id here.
                    dataset_type=re.sub(r"[^\w.-]+", "-", report["task"], flags=re.ASCII),
                    dataset_name=f"{report['task']}, {row['condition']}, seeds {report['seeds']}, {assistance}",
                    dataset_config=f"{row['condition']}, {report['seeds']}, {assistance}",
                    metric_type=metric_type,
                    metric_value=round(value, 6),
                )


def _collect_checkpoint_files(options: PublishOptions) -> UploadFiles:
    checkpoint = registry.find_checkpoint(find_task(BUILT_IN_TASKS[0]), options.folder)
    file_names = [METADATA_FILE, WEIGHTS_FILE, TRAINING_LOG_FILE]
    pretrained_base = None
    if not isinstance(checkpoint, RlCheckpoint):
        file_names = [*checkpoint.list_files(), TRAINING_LOG_FILE]
        if actor := find_actor(checkpoint):
            file_names += [f"{ACTOR_SUBDIRECTORY}/{name}" for name in actor.list_files()]
        if checkpoint.metadata.provenance.base not in FROM_SCRATCH_BASES:
            pretrained_base = checkpoint.metadata.provenance.base
    reports = _load_reports(options, checkpoint)
    card_data = ModelCardData(
        license=_get_license(options) or get_default_license(checkpoint.metadata.task, not pretrained_base),
        library_name="lunar-pilot",
        tags=["control", "reinforcement-learning" if isinstance(checkpoint, RlCheckpoint) else "imitation-learning"],
        # The Hub accepts no `@revision` here. The card's text keeps it.
        base_model=pretrained_base.partition("@")[0] if pretrained_base and is_hub_id(pretrained_base) else None,
        model_name=options.repo.rpartition("/")[2],
        eval_results=[result for report in reports for result in _build_eval_results(report)] or None,
    )
    card = render_card(
        "model",
        card_data.to_dict(),
        checkpoint=checkpoint.metadata,
        is_student=not isinstance(checkpoint, RlCheckpoint),
        from_scratch=not pretrained_base,
        reports=reports,
    )
    paths = {name: checkpoint.directory / name for name in file_names}
    return {CARD_FILE: card.encode(), **{name: path for name, path in paths.items() if path.exists()}}


def _publish_files(options: PublishOptions, repo_type: str, files: UploadFiles) -> PublishResult:
    check_no_secrets(files)
    sizes = {name: len(item) if isinstance(item, bytes) else item.stat().st_size for name, item in files.items()}
    card = read_upload_file(files[CARD_FILE]).decode()
    revision = None
    if options.dry_run:
        log_info("\n".join([card, *(f"{size:>13,}  {name}" for name, size in sizes.items())]))
        log_info(f"Nothing was sent to the {'public' if options.public else 'private'} {repo_type} {options.repo}.")
    else:
        message = f"Upload a {repo_type} with lunar-pilot"
        revision, is_private = upload_files(files, options.repo, repo_type, options.public, message)
        log_info(f"Published {options.repo}@{revision}, which is {'private' if is_private else 'public'}.")
    return PublishResult(repo=options.repo, kind=repo_type, files=sizes, card=card, revision=revision)


@define_stage(PublishOptions)
def publish(options: PublishOptions) -> PublishResult:
    match = HUB_ID_PATTERN.fullmatch(options.repo)
    if not match or match["revision"]:
        raise InputError(f"repo: {options.repo!r} is not of the form owner/name")
    if not is_dataset(options.folder):
        return _publish_files(options, "model", _collect_checkpoint_files(options))
    with tempfile.TemporaryDirectory() as temporary_directory:
        return _publish_files(options, "dataset", _collect_dataset_files(options, Path(temporary_directory)))
