"""Frozen, validated records, and the TOML files that users write them in."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from lunar_pilot.core.errors import InputError

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)
UNKNOWN_KEY_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")


class Record(BaseModel, frozen=True):
    """Rejects unknown keys and numbers that are not finite."""

    model_config = STRICT


def normalize_name(name: Any) -> Any:
    """Lower-case and strip a string. Any other value is returned unchanged."""
    return name.strip().lower() if isinstance(name, str) else name


# Not a `type` statement, because the command line inspects the annotations that use it.
_Value = TypeVar("_Value")
Name = Annotated[_Value, BeforeValidator(normalize_name)]


def lookup_by_name[Value](kind: str, name: str, choices: Mapping[str, Value]) -> Value:
    """Return `choices[name]` ignoring case, or raise an InputError that calls `name` an unknown `kind`."""
    if normalize_name(name) not in choices:
        raise InputError(f"unknown {kind} {name!r}: choose from {', '.join(choices)}")
    return choices[normalize_name(name)]


@contextmanager
def translate_validation_errors(source: object = "") -> Iterator[None]:
    """Convert a ValidationError to a one-line InputError that names `source` and the key. Lists count from 1."""
    try:
        yield
    except ValidationError as error:
        # A misspelt key also leaves one missing, and the misspelling is the cause.
        details = min(error.errors(), key=lambda details: details["type"] not in UNKNOWN_KEY_ERRORS)
        location = " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in details["loc"])
        if details["type"] in UNKNOWN_KEY_ERRORS:
            reason = "unknown key"
        elif details["type"] == "value_error":
            reason = str(details["ctx"]["error"])
        elif isinstance(details["input"], str | int | float) and location:
            reason = f"{details['msg'].lower()}, not {details['input']!r}"
        else:
            reason = details["msg"].lower()
        raise InputError(": ".join(filter(None, (str(source), location, reason)))) from None


def read_toml(path: Path) -> dict[str, Any]:
    """Read `path`, with keys in lower case, underscores for their hyphens, and strings stripped."""
    try:
        tables: dict[str, Any] = _normalize_toml(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    return tables


def _normalize_toml(value: Any) -> Any:
    if isinstance(value, list):
        return [_normalize_toml(item) for item in value]
    if not isinstance(value, dict):
        return value.strip() if isinstance(value, str) else value
    table = {}
    for key, item in value.items():
        normalized_key = normalize_name(key).replace("-", "_")
        if normalized_key in table:
            raise ValueError(f"{normalized_key} is set twice")
        table[normalized_key] = _normalize_toml(item)
    return table
