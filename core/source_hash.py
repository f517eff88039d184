"""A cache key for compiled code: the hash of a module's source and of the project modules that it imports."""

import hashlib
import re
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A pattern takes a fraction of the time of `ast.parse`. The linter forbids relative imports, which it would miss.
IMPORT_PATTERN = re.compile(r"^[ \t]*(?:from|import) lunar_pilot([\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


@cache
def _read_module(path: Path) -> tuple[str, tuple[Path, ...]]:
    """Return the source at `path`, and the files of the project modules that it imports directly."""
    source = path.read_text(encoding="utf-8")
    candidates = []
    for dotted_name, imported_names in IMPORT_PATTERN.findall(re.sub(r"#.*", "", source)):
        module_path = PACKAGE_DIRECTORY.joinpath(*dotted_name.split("."))
        candidates += [module_path.with_suffix(".py"), module_path / "__init__.py"]
        if module_path.is_dir():
            for name in re.findall(r"\w+", imported_names):
                candidates += [module_path / f"{name}.py", module_path / name / "__init__.py"]
    return source, tuple(filter(Path.is_file, candidates))


@cache
def hash_module_sources(path: Path) -> str:
    """Return a hex digest of the module at `path` and of every project module that it imports, transitively."""
    module_paths = [path]
    digest = hashlib.sha256()
    for module_path in module_paths:  # Breadth-first: the list grows during iteration.
        source, imported_paths = _read_module(module_path)
        digest.update(f"{module_path.parent.name}/{module_path.name}\0{source}\0".encode())
        module_paths += [imported for imported in dict.fromkeys(imported_paths) if imported not in module_paths]
    return digest.hexdigest()[:16]
