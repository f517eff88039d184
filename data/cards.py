"""Hub cards. A user's text goes inside <pre>, escaped, where neither Markdown nor HTML interprets it."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

DATASETS_DTYPE_BY_ARROW_NAME = {"double": "float64", "float": "float32"}
MIT_LICENSED_TASKS = ("arcade", "gym")


def get_default_license(task_name: str, from_scratch: bool = True) -> str:
    """Return a Hub license id. The terms of a pretrained base, or of a user's plant, are unknown."""
    return "mit" if from_scratch and task_name in MIT_LICENSED_TASKS else "unknown"


def _describe_type(arrow_type: pa.DataType) -> dict[str, Any]:
    if pa.types.is_struct(arrow_type):
        return {"struct": describe_features(arrow_type)}
    if pa.types.is_list(arrow_type):
        return {"list": _describe_type(arrow_type.value_type)["dtype"]}
    return {"dtype": DATASETS_DTYPE_BY_ARROW_NAME.get(str(arrow_type), str(arrow_type))}


def describe_features(fields: Iterable[pa.Field]) -> list[dict[str, Any]]:
    """Convert an Arrow schema to the `features` of a card's metadata, which the Hub's viewer and `datasets` read."""
    return [{"name": field.name, **_describe_type(field.type)} for field in fields]


def render_card(repo_type: str, metadata: Mapping[str, Any], /, **variables: Any) -> str:
    """Return the text of a README.

    Args:
        repo_type: `model` or `dataset`, which selects the Jinja template.
        metadata: The YAML front matter, which includes `license`.
        variables: The template's variables.
    """
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    environment.filters["thousands"] = "{:,}".format
    body = environment.get_template(f"{repo_type}_card.md.jinja").render(variables, license=metadata["license"])
    return f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False)}---\n\n{body}\n"
