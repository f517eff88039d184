"""Loading the `Plant` that `--task` names. Only an option that the user typed is ever loaded."""

import hashlib
import importlib
import sys
from copy import replace
from functools import lru_cache
from pathlib import Path
from types import ModuleType

from lunar_pilot.core.errors import InputError, wrap_user_errors
from lunar_pilot.core.introspection import is_user_module, list_source_files
from lunar_pilot.tasks.plant.definition import Plant

_added_directories: list[str] = []  # the entries of sys.path that task files needed
_imported_modules: set[str] = set()  # the users' modules that task files imported


def _add_import_directory(directory: Path) -> None:
    """Let a task file import its neighbours. They hide no library, and come before those of other task files."""
    entry = str(directory.resolve())
    if entry in sys.path and entry not in _added_directories:
        return
    _added_directories[:] = dict.fromkeys([entry, *_added_directories])
    sys.path[:] = [*(path for path in sys.path if path not in _added_directories), *_added_directories]
    importlib.invalidate_caches()


def _hash_sources(paths: list[Path]) -> bytes:
    return b"".join(sorted(hashlib.sha256(path.read_bytes()).digest() for path in paths))


def _list_own_imports(path: Path) -> list[Path]:
    """List a task file and its imports. A module of another task file must not hide one of the same name."""
    hidden_modules = {name: sys.modules.pop(name) for name in _imported_modules & sys.modules.keys()}
    try:
        return list_source_files([path])
    finally:
        sys.modules.update(hidden_modules)


@lru_cache(maxsize=16)
def _execute_file(path: Path, source_digest: bytes) -> ModuleType:
    """Run a task file, with fresh imports of the user's modules. `source_digest` is part of the cache key."""
    for name in _imported_modules:
        sys.modules.pop(name, None)
    _imported_modules.clear()
    module = ModuleType(f"lunar_pilot_plant_{hashlib.sha256(bytes(path) + source_digest).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    previous_names = set(sys.modules)
    # A .pyc file records the source's time in whole seconds, so it can hide a quick edit.
    previous_setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        with wrap_user_errors(path.name):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.dont_write_bytecode = previous_setting
        _imported_modules.update(filter(is_user_module, sys.modules.keys() - previous_names))
    return module


def _load_module(location: str) -> tuple[ModuleType, str, bytes]:
    """Return the module at `location`, its short name, and a digest of its source and its imports."""
    if location.lower().endswith(".py"):
        path = Path(location).resolve()
        if not path.is_file():
            raise InputError(f"there is no task file {location}")
        _add_import_directory(path.parent)
        source_digest = _hash_sources(_list_own_imports(path))
        return _execute_file(path, source_digest), Path(location).stem, source_digest
    _add_import_directory(Path.cwd())
    with wrap_user_errors(f"importing {location}"):
        module = importlib.import_module(location)
    paths = [Path(module.__file__)] if getattr(module, "__file__", None) and module.__file__ else []
    return module, location.rpartition(".")[2], _hash_sources(list_source_files(paths))


def load_plant(reference: str) -> tuple[Plant, bytes]:
    """Load a plant from `file.py`, `file.py:name` or `module:name`.

    Returns:
        The plant, with a name, and a digest of its source file and of the user's modules that the file imports.
    """
    location, _, variable_name = (reference, "", "") if reference.lower().endswith(".py") else reference.rpartition(":")
    module, module_name, source_digest = _load_module(location)
    plants = {name: value for name, value in vars(module).items() if isinstance(value, Plant)}
    if variable_name not in plants and (variable_name or len(plants) != 1):
        remedy = f"add :{' or :'.join(plants)}" if plants else "set `plant = Plant(...)` in it"
        problem = f"no Plant {variable_name}".strip() if variable_name or not plants else "more than one Plant"
        raise InputError(f"{location} has {problem}: {remedy}")
    plant = plants[variable_name] if variable_name else next(iter(plants.values()))
    default_name = module_name if len(plants) == 1 else variable_name
    return replace(plant, name=plant.name or default_name), source_digest
