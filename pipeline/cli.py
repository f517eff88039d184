"""The command line: one verb for each stage, with flags made from its options."""

import dataclasses
import gc
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import read_toml
from lunar_pilot.pipeline import options
from lunar_pilot.pipeline.option_groups import CommandOptions, OutputOptions
from lunar_pilot.pipeline.option_parsers import join_list_option
from lunar_pilot.pipeline.reader_options import TrainReaderOptions
from lunar_pilot.pipeline.rl.options import RlFinetuneOptions
from lunar_pilot.pipeline.startup import retain_freed_memory, skip_pandas_import

STAGES = (
    options.DemoOptions,
    options.CheckOptions,
    options.GenerateOptions,
    options.FinetuneOptions,
    options.DaggerOptions,
    RlFinetuneOptions,
    TrainReaderOptions,
    options.ShieldEvalOptions,
    options.TrainRlOptions,
    options.CompareOptions,
    options.ReplayOptions,
    options.LabOptions,
    options.ImportLogsOptions,
    options.ExportOptions,
    options.PublishOptions,
    options.ReproduceOptions,
)


def _unwrap_annotation(annotation: Any) -> Any:
    """Return the type under the validators and the `| None`."""
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def _is_list_option(annotation: Any) -> bool:
    return getattr(annotation, "func", None) is join_list_option or any(map(_is_list_option, get_args(annotation)))


def _join_repeats(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    """`--map a --map b` means `--map a,b`."""
    return ",".join(values) if values else None


def _create_parameter(field: dataclasses.Field[Any]) -> click.Parameter:
    """Values stay text, for the options object to check, so a flag and a config file get the same messages."""
    if field.name == "pilots":
        return click.Argument([field.name], nargs=-1, metavar="PILOT...")
    if not field.kw_only:
        return click.Argument([field.name], required=False, metavar=field.name.upper())
    value_type = _unwrap_annotation(field.type)
    flag = field.name.replace("_", "-")
    help_text = next(
        part.description for part in get_args(field.type) if isinstance(part, FieldInfo) and part.description
    )
    if value_type is bool:
        return click.Option([f"--{flag}/--no-{flag}"], default=None, help=help_text)
    if field.default is not None:
        help_text += " Required." if field.default is dataclasses.MISSING else f" Default: {field.default}."
    metavar = (
        "|".join(get_args(value_type))
        if get_origin(value_type) is Literal
        else {int: "N", float: "X"}.get(value_type, "TEXT")
    )
    if _is_list_option(field.type) and field.name != "fault_at":  # its two values are the ends of one range
        return click.Option([f"--{flag}"], metavar=metavar, help=help_text, multiple=True, callback=_join_repeats)
    return click.Option([f"--{flag}"], metavar=metavar, help=help_text)


def _create_command(stage: type[CommandOptions], on_imported: Callable[[], None]) -> click.Command:
    def run_stage(config: Path | None, **flags: Any) -> None:
        values = read_toml(config) if config else {}
        if unknown_keys := values.keys() - flags.keys():
            raise InputError(f"{config}: {min(unknown_keys)} is not an option of {stage.command}")
        values |= {name: value for name, value in flags.items() if value not in (None, ())}
        for field in fields:
            if field.default is dataclasses.MISSING and field.name not in values:
                raise InputError(f"{stage.command} needs {f'--{field.name}' if field.kw_only else field.name.upper()}")
        function = getattr(pipeline, stage.command.replace("-", "_"))
        on_imported()
        result = function(**values)
        if stage is options.CheckOptions:
            click.echo(result)
            if result.problem_count:
                sys.exit(1)
        if issubclass(stage, OutputOptions) and os.environ.get("RANK", "0") == "0":
            report_path = Path(values["out"]) / "report.html"
            click.echo(f"Wrote {values['out']}" + (f". Open {report_path}" if report_path.exists() else ""))

    own_fields = stage.__annotations__
    fields = sorted(dataclasses.fields(stage), key=lambda field: (field.name != "out", field.name not in own_fields))
    config = click.Option(["--config"], type=Path, metavar="FILE", help="A TOML file of options. Flags override it.")
    parameters = [*map(_create_parameter, fields), config]
    return click.Command(
        stage.command, callback=run_stage, params=parameters, help=stage.__doc__, short_help=stage.__doc__
    )


def _exit_with_error(message: str, status: int = 1) -> NoReturn:
    click.echo(f"lunar-pilot: {' '.join(message.split())}", err=True)
    sys.exit(status)


def create_command_group(on_imported: Callable[[], None] = lambda: None) -> click.Group:
    """Create the `lunar-pilot` command. It calls `on_imported` between importing a stage and running it."""
    group = click.Group(
        commands=[_create_command(stage, on_imported) for stage in STAGES],
        help="Distil a model-based controller into a text decision model, and keep a physics shield on it.",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    click.version_option(package_name="lunar-pilot")(group)
    return group


def main(arguments: list[str] | None = None, on_imported: Callable[[], None] = lambda: None) -> None:
    try:
        create_command_group(on_imported).main(arguments, "lunar-pilot", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as request:
        click.echo(request.format_message())
    except click.ClickException as error:
        _exit_with_error(error.format_message(), 2)
    except InputError as error:
        _exit_with_error(str(error), 2)
    except click.Abort:
        _exit_with_error("stopped. Run the same command to resume.", 130)
    except MemoryError:
        _exit_with_error("there is too little memory: close other programs, or choose a smaller model")
    except OSError as error:
        _exit_with_error(f"{error.strerror}: {error.filename}" if error.strerror and error.filename else str(error))


def run_process() -> None:
    """Run `main` in a process of its own. Imports make a million lasting objects, and searching those for garbage again
    and again, and once more on leaving, is a quarter of a short command's time.
    """

    def freeze_imports() -> None:
        skip_pandas_import()
        retain_freed_memory()
        gc.freeze()
        gc.set_threshold(100_000)

    gc.set_threshold(0)
    try:
        main(on_imported=freeze_imports)
    finally:
        # An extension that nanobind built, such as triton, prints each object that is still frozen at exit as a leak.
        if any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
            gc.unfreeze()
        else:
            gc.freeze()
