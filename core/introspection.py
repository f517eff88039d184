"""Finding the modules, variables and objects that a user's code refers to."""

import ast
import dis
import importlib.util
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
UNBOUND = object()  # the value of a variable that has not been assigned
# Class attributes that the interpreter or the standard library maintains.
_INTERNAL_ATTRIBUTES = frozenset({"_abc_impl", "_value2member_map_", "_hashable_values_"})


def is_user_path(path: str | Path) -> bool:
    """Return whether a source file is outside the standard library and the installed packages."""
    return not str(path).startswith(LIBRARY_DIRECTORIES) and "site-packages" not in Path(path).parts


def is_user_module(name: str | None) -> bool:
    """Return whether the module `name` is a user's own. Code that was run with `exec` counts as a user's."""
    package = (name or "").partition(".")[0]
    if package == "lunar_pilot" or package in sys.stdlib_module_names:
        return False
    module = sys.modules.get(name or "")
    if name == "__main__" or (module is None and package not in sys.modules):
        return True
    path = getattr(module or sys.modules[package], "__file__", None)
    if path is None:  # a namespace package has only directories
        return any(map(is_user_path, getattr(module, "__path__", ())))
    return path.endswith((".py", ".PY")) and is_user_path(path)


def is_user_code(value: Any) -> bool:
    """Return whether a function, class or module is a user's own."""
    if isinstance(value, FunctionType):
        return is_user_module(value.__globals__.get("__name__"))
    return is_user_module(value.__name__ if isinstance(value, ModuleType) else value.__module__)


@dataclass(frozen=True, eq=False)
class Variable:
    """A global or closure variable that a function reads or assigns."""

    name: str
    scope: dict[str, Any] | CellType
    is_assigned: bool

    def get_value(self) -> Any:
        if isinstance(self.scope, dict):
            return self.scope.get(self.name, UNBOUND)
        try:
            return self.scope.cell_contents
        except ValueError:
            return UNBOUND

    def set_value(self, value: Any) -> None:
        if isinstance(self.scope, CellType):
            self.scope.cell_contents = value
        elif value is UNBOUND:
            self.scope.pop(self.name, None)
        else:
            self.scope[self.name] = value


@dataclass(frozen=True)
class _NameUsage:
    variables: frozenset[str]  # without those that are only appended to, such as a log of solve times
    attributes: frozenset[str]
    assigned: frozenset[str]
    imports: frozenset[str]


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


@cache
def _analyze_names(code: CodeType) -> _NameUsage:
    variables, attributes, assigned, imports = (set[str]() for _ in range(4))
    for nested_code in _iter_code_objects(code):
        for instruction, next_instruction in pairwise(dis.get_instructions(nested_code)):
            operation, _, scope = instruction.opname.partition("_")
            name = instruction.argval
            if operation == "STORE" and scope in ("GLOBAL", "DEREF", "ATTR"):
                assigned.add(name)
            if scope == "ATTR" or instruction.opname == "IMPORT_FROM":
                attributes.add(name)
            elif instruction.opname == "IMPORT_NAME":
                imports.add(name)
            elif scope in ("GLOBAL", "DEREF", "NAME") and next_instruction.argval != "append":
                variables.add(name)
    imports |= {f"{module}.{attribute}" for module in imports for attribute in attributes}
    return _NameUsage(*map(frozenset, (variables, attributes, assigned, imports)))


def list_variables(function: FunctionType) -> list[Variable]:
    """List the global and closure variables that `function` uses, with those that it uses from users' modules."""
    usage = _analyze_names(function.__code__)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    variables = [
        Variable(name, cells.get(name, function.__globals__), name in usage.assigned)
        for name in sorted(usage.variables)
        if not name.startswith("__")
    ]
    visited_modules = set()
    for variable in variables:  # grows during the loop
        module = variable.get_value()
        if isinstance(module, ModuleType) and module not in visited_modules and is_user_code(module):
            visited_modules.add(module)
            names = sorted(usage.attributes & vars(module).keys())
            variables += [Variable(name, vars(module), name in usage.assigned) for name in names]
    return variables


def list_local_imports(function: FunctionType) -> list[str]:
    """List the names of the modules that `function` may import when it is called."""
    return sorted(_analyze_names(function.__code__).imports)


def get_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that are stored in an instance or a class, with those in `__slots__`."""
    if isinstance(value, type):
        return {
            name: attribute
            for name, attribute in vars(value).items()
            if name not in _INTERNAL_ATTRIBUTES and (not name.startswith("__") or inspect.isfunction(attribute))
        }
    state: Any = None
    with suppress(TypeError):
        state = object.__getstate__(value)
    if isinstance(state, tuple):
        return {**(state[0] or {}), **state[1]}
    return dict(state or getattr(value, "__dict__", {}))


def list_references(value: Any) -> list[tuple[Any, Any]]:
    """List the objects on which the behaviour of `value` depends, as (label, object) pairs.

    The functions and classes of libraries, and all modules, have no references.
    """
    if isinstance(value, type):
        return [*enumerate(value.__bases__), *get_attributes(value).items()] if is_user_code(value) else []
    if isinstance(value, ModuleType):
        return []
    if isinstance(value, FunctionType):
        references = list(vars(value).items())  # has `__wrapped__` if a decorator made the function
        if is_user_code(value):
            references += [("defaults", value.__defaults__), ("keyword defaults", value.__kwdefaults__)]
            references += [(variable.name, variable.get_value()) for variable in list_variables(value)]
        return references
    match value:
        case MethodType():
            return [("function", value.__func__), ("instance", value.__self__)]
        case partial():
            return [("function", value.func), ("arguments", value.args), ("keywords", value.keywords)]
        case property():
            return [("getter", value.fget), ("setter", value.fset)]
        case cached_property():
            return [("getter", value.func)]
        case staticmethod() | classmethod():
            return [("function", value.__func__)]
        case Mapping():
            return list(value.items())
        case list() | tuple() | deque() | set() | frozenset():
            return list(enumerate(value))
    attributes = get_attributes(value)
    for name in ("py_func", "__wrapped__"):  # numba's dispatchers and functools' caches
        if name in attributes:
            return [("function", attributes[name])]
    return [("class", type(value)), *attributes.items()]


def _find_source_file(name: str, directory: Path | None) -> Path | None:
    """Find a user's module without importing it, in `directory` if given and otherwise as `import` would."""
    package, *submodules = name.split(".")
    if directory is None:
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package) if package and package != "lunar_pilot" else None
            if spec and spec.submodule_search_locations:
                directory = Path(next(iter(spec.submodule_search_locations))).parent
            elif spec and spec.has_location and spec.origin:
                directory = Path(spec.origin).parent
    if directory is None or not is_user_path(directory):
        return None
    stem = directory.joinpath(package, *submodules)
    return next((path for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if path.is_file()), None)


def _iter_imported_files(path: Path) -> Iterator[Path | None]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError, ValueError:
        return
    for node in ast.walk(tree):
        directory = None
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
            directory = path.parents[min(node.level, len(path.parents)) - 1] if node.level else None
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from (_find_source_file(".".join(parts[: index + 1]), directory) for index in range(len(parts)))


def list_source_files(paths: Iterable[Path] = (), module_names: Iterable[str] = ()) -> list[Path]:
    """List these files and modules, and the users' modules that they import, directly or not."""
    source_files = [*paths, *filter(None, (_find_source_file(name, None) for name in module_names))]
    for path in source_files:  # grows during the loop
        imported_files = dict.fromkeys(filter(None, _iter_imported_files(path)))
        source_files += [imported for imported in imported_files if imported not in source_files]
    return source_files
