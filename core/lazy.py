"""A dataclass field whose value may be expensive to compute."""

from collections.abc import Callable
from typing import Any


class Lazy[T]:
    """A required field that takes a value, or a function that is called on each read and caches its own result."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            raise AttributeError(self._name)  # tells `dataclass` that the field has no default
        value = vars(instance)[self._name]
        return value() if callable(value) else value  # type: ignore[no-any-return]

    def __set__(self, instance: Any, value: T | Callable[[], T]) -> None:
        vars(instance)[self._name] = value
