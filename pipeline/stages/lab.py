"""`lab`: serve the live page, or write the one that needs no server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from lunar_pilot.core.errors import InputError, require_extra
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.files import read_json, write_bytes, write_json
from lunar_pilot.lab.live import SceneRequest
from lunar_pilot.lab.static import SPACE_CARD, render_static_page
from lunar_pilot.pipeline.lab_catalog import SEEDED_MAP_NAMES, TaskCatalog, build_catalogs
from lunar_pilot.pipeline.options import LabOptions, StaticOptions
from lunar_pilot.pipeline.outputs import OPTIONS_FILE, define_stage, open_output_directory
from lunar_pilot.runtime.registry import find_student_checkpoint
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.tasks.registry import find_task

STATIC_TASK_NAME = "arcade"  # the one whose simulator and MPC also exist in JavaScript
STATIC_STUDENT_NAME = "nano"


def _collect_static_students(catalogs: dict[str, TaskCatalog]) -> dict[str, Checkpoint]:
    students = {}
    for task_name, catalog in catalogs.items():
        for name, checkpoint in catalog.user_checkpoints.items():
            if task_name != STATIC_TASK_NAME or not isinstance(checkpoint, Checkpoint):
                raise InputError(f"the static page runs nano and mlp students of {STATIC_TASK_NAME}, not {name}")
            students[name] = checkpoint
    return students | {STATIC_STUDENT_NAME: find_student_checkpoint(find_task(STATIC_TASK_NAME), STATIC_STUDENT_NAME)}


def _write_static_page(catalogs: dict[str, TaskCatalog], output_directory: Path, overwrite: bool) -> None:
    catalog = catalogs[STATIC_TASK_NAME]
    map_names = [name for name in catalog.maps if name and name not in SEEDED_MAP_NAMES]
    scenes = {name: catalog.build_scene(SceneRequest(task=STATIC_TASK_NAME, map=name)) for name in map_names}
    page = render_static_page(catalog.describe_options(), scenes, _collect_static_students(catalogs))
    try:
        with open_output_directory(StaticOptions(out=output_directory, overwrite=overwrite), {}) as directory:
            write_bytes(directory / "index.html", page.encode())
            write_bytes(directory / "README.md", SPACE_CARD.encode())
            # The whole directory is meant to be uploaded, so its options file must not name a local path.
            write_json(directory / OPTIONS_FILE, read_json(directory / OPTIONS_FILE) | {"options": {}})
    except InputError as error:
        raise InputError(str(error).replace("another --out", "another --static")) from None
    log_info(f"Wrote {output_directory}. Open {output_directory / 'index.html'}")


def _serve_live_page(catalogs: dict[str, TaskCatalog], port: int) -> None:
    with require_extra("lab"):
        from lunar_pilot.lab.server import LabServer

    log_info("Loading the pilots.")
    with ThreadPoolExecutor(max_workers=1) as executor:
        for catalog in catalogs.values():
            executor.submit(catalog.warm_up).result()
        server = LabServer(catalogs, executor)
        with suppress(KeyboardInterrupt):
            asyncio.run(server.serve_forever(port, lambda url: log_info(f"The lab is at {url} (Ctrl-C stops it).")))


@define_stage(LabOptions)
def lab(options: LabOptions) -> Path | None:
    catalogs = build_catalogs(options)
    if not options.static:
        _serve_live_page(catalogs, options.port)
        return None
    _write_static_page(catalogs, Path(options.static), options.overwrite)
    return Path(options.static)
