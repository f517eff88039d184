"""A stage's output directory: built as `OUT.partial`, resumed if interrupted, and overwritten only on request."""

import dataclasses
import functools
import inspect
import json
import os
import shlex
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from filelock import FileLock, Timeout

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.validation import translate_validation_errors
from lunar_pilot.data.files import read_json, remove_path, rename_path, write_json
from lunar_pilot.pipeline.option_groups import CommandOptions, OutputOptions
from lunar_pilot.students.distributed import DistributedState

OPTIONS_FILE = "options.json"
RUN_FORMAT = "lunar-pilot run"
WORK_SUBDIRECTORY = "work"  # for intermediate files, which are deleted when the stage finishes
# A partial directory that contains one of these has progress worth resuming.
RESUMABLE_FILE_PATTERNS = ("*.parquet", "state")
# These options are left out of the command that a card or a report shows.
UNPUBLISHED_OPTIONS = ("overwrite", "workers", "ray")
# These options don't affect the result, so a run may resume with other values.
RESUME_IGNORED_OPTIONS = (*UNPUBLISHED_OPTIONS, "out", "accumulate", "save_every", "track", "device", "compile")


class RunRecord(TypedDict):
    """The content of OPTIONS_FILE."""

    format: str
    format_version: int
    command: str
    options: dict[str, Any]
    inputs: Mapping[str, str]


def _build_signature(options_type: Any, return_type: str) -> inspect.Signature:
    """Build what `help` and notebooks show for a stage. It omits the annotations, which hold validators."""
    parameters = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default,
        )
        for field in sorted(dataclasses.fields(options_type), key=lambda field: bool(field.kw_only))
    ]
    return inspect.Signature(parameters, return_annotation=return_type)


def define_stage[**P, Options, Result](
    options_type: Callable[P, Options],
) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """Return a decorator that gives a function of an `options_type` object the signature of `options_type` itself."""

    def wrap_stage(run_stage: Callable[[Options], Result]) -> Callable[P, Result]:
        def validate_and_run(*args: P.args, **kwargs: P.kwargs) -> Result:
            with translate_validation_errors():
                options = options_type(*args, **kwargs)
            return run_stage(options)

        functools.update_wrapper(validate_and_run, options_type, assigned=("__doc__",), updated=())
        validate_and_run.__name__ = validate_and_run.__qualname__ = run_stage.__name__
        validate_and_run.__module__ = run_stage.__module__
        return_type = get_annotations(run_stage, format=Format.STRING)["return"]
        vars(validate_and_run)["__signature__"] = _build_signature(options_type, return_type)
        return validate_and_run

    return wrap_stage


def run_stage_if_missing(run_stage: Callable[..., Any], out: Path, /, *args: Any, **options: Any) -> Path:
    """Call `run_stage(*args, out=out, **options)` unless `out` exists from before an interruption. Return `out`."""
    if not out.exists():
        run_stage(*args, out=out, **options)
    return out


def redact_path(value: object) -> str:
    """Return `value` as text in which each local path is reduced to its last component."""
    text = str(value)
    if Path(text).name != text and os.path.lexists(text):
        return Path(text).resolve().name
    if "," in text:
        return ",".join(map(redact_path, text.split(",")))
    file_stem, separator, attribute_name = text.rpartition(".py:")
    return f"{redact_path(f'{file_stem}.py')}:{attribute_name}" if separator else text


def _make_relative(value: object) -> str:
    """Like `redact_path`, but keep the part of a path that is below the working directory."""
    parts = []
    for part in str(value).split(","):
        relative_part = part.removeprefix(f"{Path.cwd()}{os.sep}")
        parts.append(redact_path(part) if Path(relative_part).is_absolute() else relative_part)
    return ",".join(parts)


def format_command_line(options: CommandOptions, *, keep_relative_paths: bool = False) -> str:
    """Return the shell command that is equivalent to `options`, with local paths redacted.

    With `keep_relative_paths` the command runs again from the same working directory. A published card omits it.
    """
    format_value = _make_relative if keep_relative_paths else redact_path
    arguments = ["lunar-pilot", options.command]
    for field in sorted(dataclasses.fields(options), key=lambda field: (field.kw_only, field.name == "out")):
        value = getattr(options, field.name)
        flag = field.name.replace("_", "-")
        if value == field.default or field.name in UNPUBLISHED_OPTIONS:
            continue
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        if field.kw_only:
            arguments.append(f"--{flag}")
        arguments.append(Path(value).name if flag == "out" else format_value(value))
    return shlex.join(arguments)


def _is_run_directory(directory: Path) -> bool:
    try:
        return bool(read_json(directory / OPTIONS_FILE)["format"] == RUN_FORMAT)
    except InputError, KeyError, TypeError, OSError:
        return False


def _check_replaceable(out: Path, overwrite: bool, source_paths: Sequence[Path]) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir()) and out != Path.cwd()):
        return
    if not _is_run_directory(out):
        raise InputError(f"{out} exists and is not a lunar-pilot output, so it is never replaced: choose another --out")
    if not overwrite:
        raise InputError(f"{out} exists: choose another --out, or add --overwrite")
    if any(path.resolve().is_relative_to(out) for path in (*source_paths, Path.cwd())):
        raise InputError(f"{out} holds an input of this run, or the current directory: choose another --out")


def _get_resume_key(record: RunRecord) -> dict[str, Any]:
    """Return the entries of `record` that must be unchanged for a run to resume."""
    options = {name: value for name, value in record["options"].items() if name not in RESUME_IGNORED_OPTIONS}
    return {"command": record["command"], **options, "input files": record["inputs"]}


def _prepare_partial_directory(directory: Path, record: RunRecord, overwrite: bool) -> None:
    """Keep the unfinished run in `directory` if it matches `record`, or else start a new one."""
    if _is_run_directory(directory):
        previous_key = _get_resume_key(read_json(directory / OPTIONS_FILE))
        current_key = _get_resume_key(record)
        # An option that an earlier release didn't have counts as None.
        changed_names = [name for name in current_key | previous_key if previous_key.get(name) != current_key.get(name)]
        if not changed_names:
            log_info(f"Resuming from {directory}")
        elif overwrite:
            remove_path(directory)
        else:
            raise InputError(
                f"{directory} is an unfinished run with different {changed_names[0]}: repeat its command to resume it,"
                " or add --overwrite to discard it"
            )
    elif directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*"))):
        raise InputError(f"{directory} is in the way, and is not a lunar-pilot run: move it, or choose another --out")
    write_json(directory / OPTIONS_FILE, record)


def _commit_partial_directory(directory: Path, out: Path) -> None:
    """Rename `directory` to `out`. Deletions come last, so an interruption never leaves a partly deleted run."""
    deletion_paths = {
        directory / WORK_SUBDIRECTORY: out.with_name(f".work-{out.name}"),
        out: out.with_name(f".replaced-{out.name}"),
    }
    renames = {path: deletion_path for path, deletion_path in deletion_paths.items() if path.exists()}
    for deletion_path in renames.values():
        remove_path(deletion_path)
    for path, deletion_path in renames.items():
        rename_path(path, deletion_path)
    rename_path(directory, out)
    for deletion_path in deletion_paths.values():
        remove_path(deletion_path)


@contextmanager
def _lock_output(out: Path) -> Iterator[None]:
    lock_path = out.with_name(f".{out.name}.lock")
    lock = FileLock(lock_path, blocking=False)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing {out}: wait for it, or choose another --out") from None
    try:
        yield
    finally:
        try:
            # On POSIX an unlink after the release could delete the lock that the next run has just acquired.
            lock_path.unlink(missing_ok=True)
        except PermissionError:
            # Windows can't unlink an open file, which there also protects the next run's lock.
            lock.release()
            with suppress(OSError):
                lock_path.unlink()
        finally:
            lock.release()


@contextmanager
def open_output_directory(
    options: OutputOptions,
    input_fingerprints: Mapping[str, str],
    source_paths: Sequence[Path] = (),
    distributed_state: DistributedState | None = None,
) -> Iterator[Path]:
    """Yield `OUT.partial`, and rename it to `OUT` when the block ends. The block must leave no file in it open.

    Args:
        options: The stage's options, which are saved in the directory.
        input_fingerprints: By name, a digest of each input. A run resumes only if they are unchanged.
        source_paths: The paths that the stage reads, which `--overwrite` must not delete.
        distributed_state: The processes that run the stage together. Only the main one creates and renames.
    """
    distributed_state = distributed_state or DistributedState()
    out = Path(options.out).resolve()
    partial_directory = out.parent / f"{out.name}.partial"
    record = RunRecord(
        format=RUN_FORMAT,
        format_version=1,
        command=options.command,
        options=json.loads(json.dumps(vars(options), default=str)),
        inputs=input_fingerprints,
    )

    def begin_run() -> None:
        _check_replaceable(out, options.overwrite, source_paths)
        cleanup.enter_context(_lock_output(out))
        _prepare_partial_directory(partial_directory, record, options.overwrite)

    def commit_run() -> None:
        _check_replaceable(out, options.overwrite, source_paths)
        _commit_partial_directory(partial_directory, out)

    with ExitStack() as cleanup:
        distributed_state.run_on_main_process(begin_run)
        try:
            yield partial_directory
        except InputError, MemoryError:
            # A partial directory with no progress would only block the corrected command.
            has_progress = any(any(partial_directory.rglob(pattern)) for pattern in RESUMABLE_FILE_PATTERNS)
            if distributed_state.is_main_process and not has_progress:
                remove_path(partial_directory)
            raise
        distributed_state.run_on_main_process(commit_run)
