"""Translates a user's Python function, with the helpers and constants that it reads, for numba.

numba freezes every global at compile time. The translator records each value that it hands to numba, so that
`FunctionTranslator.is_stale` can tell when the machine code no longer matches the Python function.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from numbers import Integral, Number, Real
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import overload

LIBRARY_PACKAGES = sys.stdlib_module_names | {"numba", "numpy", "scipy"}


@overload(np.clip, strict=False)  # type: ignore[untyped-decorator]
def _overload_scalar_clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """numba implements `np.clip` for arrays only."""
    if not isinstance(a, numba.types.Number):
        return None
    if isinstance(a_min, numba.types.NoneType):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if isinstance(a_max, numba.types.NoneType):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


@overload(np.concatenate, strict=False)  # type: ignore[untyped-decorator]
@overload(np.hstack, strict=False)  # type: ignore[untyped-decorator]
def _overload_list_concatenation(arrays: Any) -> Any:
    """numba concatenates tuples of arrays only."""
    if isinstance(arrays, numba.types.List) and getattr(arrays.dtype, "ndim", None) == 1:
        return lambda arrays: np.array([value for array in arrays for value in array])
    return None


@overload(float, strict=False)  # type: ignore[untyped-decorator]
def _overload_float_of_bool(value: Any) -> Any:
    return (lambda value: 1.0 if value else 0.0) if isinstance(value, numba.types.Boolean) else None


@overload(all, strict=False)  # type: ignore[untyped-decorator]
def _overload_all(values: Any) -> Any:
    return lambda values: np.asarray(values).all()


@overload(any, strict=False)  # type: ignore[untyped-decorator]
def _overload_any(values: Any) -> Any:
    return lambda values: np.asarray(values).any()


def _convert_tuple_to_array(value: Any) -> Any:
    return np.array(value) if isinstance(value, tuple) else value


@overload(_convert_tuple_to_array, strict=False)  # type: ignore[untyped-decorator]
def _overload_convert_tuple_to_array(value: Any) -> Any:
    is_float_tuple = isinstance(value, numba.types.UniTuple) and isinstance(value.dtype, numba.types.Float)
    return (lambda value: np.array(value)) if is_float_tuple else (lambda value: value)


def compile_function(function: Any) -> Any:
    """Compile a part of a model. It keeps IEEE arithmetic, so that it gives Python's results and can detect NaN."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, boundscheck=True, error_model="numpy", **options)


def _is_library_name(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in LIBRARY_PACKAGES


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_global_names(constant)


def _take_snapshot(value: Any) -> Any:
    """Return a value that compares equal to a later snapshot exactly if `value` has not changed."""
    match value:
        case np.ndarray():
            return value.shape, value.dtype, value.tobytes()
        case list() | tuple():
            return tuple(map(_take_snapshot, value))
        case Mapping():
            return tuple((key, _take_snapshot(item)) for key, item in value.items())
        case Number() | str():
            return repr(value)  # NaN does not equal itself.
        case MethodType():
            return value  # Each attribute access creates a new, equal object.
        case _:
            return id(value)


class _AttributeProxy(ModuleType):
    """Presents an object to numba as a module, whose attributes numba resolves at compile time."""

    def __init__(self, read_attribute: Callable[[str], Any]) -> None:
        super().__init__(f"attribute_proxy_{id(self)}")
        self._read_attribute = read_attribute

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_numba")):
            raise AttributeError(name)
        value = self._read_attribute(name)
        setattr(self, name, value)
        return value


class FunctionTranslator:
    """Builds numba dispatchers from plain functions, without modifying the functions or their modules."""

    def __init__(self, *, returns_arrays: bool = False) -> None:
        """With `returns_arrays`, a function that returns a tuple of floats returns an array instead.

        That is slower, and lets numba type `state = integrate(state)`, where `state` starts as an array.
        """
        self._returns_arrays = returns_arrays
        # Both hold the original values, so that no `id` is reused.
        self._translations: dict[int, tuple[Any, Any]] = {}
        self._dependencies: list[tuple[Callable[[], Any], Any, Any]] = []

    def is_stale(self) -> bool:
        """Return whether any global, closure variable or attribute has changed since it was translated."""
        try:
            return any(_take_snapshot(read_value()) != snapshot for read_value, _, snapshot in self._dependencies)
        except AttributeError, KeyError:
            return True

    def translate_callable(self, function: Callable[..., Any]) -> Any:
        """Return a dispatcher for a function, a bound method, a `functools.partial` or a callable object."""
        translation = self._translate_value(function)
        return self._translate_value(function.__call__) if isinstance(translation, ModuleType) else translation  # type: ignore[operator]

    def _track_value(self, read_value: Callable[[], Any]) -> Any:
        value = read_value()
        self._dependencies.append((read_value, value, _take_snapshot(value)))
        return self._translate_value(value)

    def _translate_value(self, value: Any) -> Any:
        if id(value) in self._translations:
            return self._translations[id(value)][1]
        match value:
            case None | Number() | str() | Enum() | np.generic() | np.dtype():
                return value
            case np.ndarray():
                return np.array(value, order="C")
            case tuple() if hasattr(value, "_fields"):
                return type(value)(*map(self._translate_value, value))
            case list() | tuple():
                return self._translate_sequence(value)
            case Mapping():
                return self._translate_mapping(value)
            case MethodType():
                return self._bind_arguments(value, self.translate_callable(value.__func__), (value.__self__,), {})
            case partial():
                return self._bind_arguments(value, self.translate_callable(value.func), value.args, value.keywords)
            case numba.core.dispatcher.Dispatcher():
                return self._translate_value(value.py_func)  # The user's own dispatcher has frozen its globals too.
            case FunctionType() if not _is_library_name(value.__module__):
                dispatcher = self._translate_function(value)
                return self._bind_arguments(value, dispatcher, (), {}) if self._returns_arrays else dispatcher
            case ModuleType() if _is_library_name(value.__name__):
                return value
            case type() if issubclass(value, Enum | tuple):
                return value
        if callable(value) and _is_library_name(getattr(value, "__module__", None) or type(value).__module__):
            return value
        proxy = _AttributeProxy(lambda name: self._track_value(partial(getattr, value, name)))
        self._translations[id(value)] = value, proxy
        return proxy

    def _translate_sequence(self, values: list[Any] | tuple[Any, ...]) -> tuple[Any, ...]:
        """numba indexes a tuple with a variable only if all its items have one type."""
        if all(isinstance(item, Real) for item in values) and not all(isinstance(item, Integral) for item in values):
            return tuple(map(float, values))
        return tuple(map(self._translate_value, values))

    def _translate_mapping(self, mapping: Mapping[Any, Any]) -> Any:
        """Return a tuple for the keys 0 to n - 1, and a structured scalar for string keys with numeric values."""
        if set(mapping) == set(range(len(mapping))):
            return self._translate_sequence([mapping[index] for index in range(len(mapping))])
        arrays = {
            key: np.array(value)
            for key, value in mapping.items()
            if isinstance(key, str) and isinstance(value, Number | list | tuple | np.ndarray)
        }
        arrays = {key: array for key, array in arrays.items() if array.dtype.kind in "biuf"}
        dtype = np.dtype([(key, array.dtype, array.shape) for key, array in arrays.items()], align=True)
        return np.array([tuple(arrays.values())], dtype=dtype)[0]

    def _translate_function(self, function: FunctionType) -> Any:
        namespace: dict[str, Any] = {"__name__": function.__module__}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        clone = FunctionType(function.__code__, namespace, function.__name__, closure=cells)
        defaults = function.__defaults__ or ()
        clone.__defaults__ = tuple(
            self._track_value(partial(defaults.__getitem__, index)) for index in range(len(defaults))
        )
        clone.__kwdefaults__ = function.__kwdefaults__
        dispatcher = compile_function(clone)
        self._translations[id(function)] = function, dispatcher  # Before its globals, which may refer back to it.
        for name in set(_iterate_global_names(function.__code__)) & function.__globals__.keys():
            namespace[name] = self._track_value(partial(function.__globals__.__getitem__, name))
        for cell, original_cell in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._track_value(partial(getattr, original_cell, "cell_contents"))
        return dispatcher

    def _bind_arguments(
        self, bound: Callable[..., Any], dispatcher: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Any:
        """Return a dispatcher with the signature of `bound` that calls `dispatcher` with the fixed arguments."""
        namespace = {"_function": dispatcher, "_convert": _convert_tuple_to_array}
        parameters = []
        arguments = []
        for index in range(len(args)):
            namespace[f"_argument_{index}"] = self._track_value(partial(args.__getitem__, index))
            arguments.append(f"_argument_{index}")
        for name, parameter in inspect.signature(bound).parameters.items():
            if parameter.default is not parameter.empty:
                namespace[f"_default_{name}"] = self._track_value(partial(getattr, parameter, "default"))
            if name in keywords:
                arguments.append(f"{name}=_default_{name}")
            else:
                parameters.append(name if parameter.default is parameter.empty else f"{name}=_default_{name}")
                arguments.append(f"{name}={name}")
        # numba has no equivalent of `**keywords`. The source holds only parameter names, which are identifiers.
        call = f"_function({', '.join(arguments)})"
        source = f"lambda {', '.join(parameters)}: {f'_convert({call})' if self._returns_arrays else call}"
        bound_dispatcher = compile_function(eval(source, namespace))
        self._translations[id(bound)] = bound, bound_dispatcher
        return bound_dispatcher
