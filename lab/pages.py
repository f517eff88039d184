"""The viewer as one HTML file. An import map holds each ES module as a data URL, so there is no build step."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from lunar_pilot.lab.explanations import ACTION_SOURCES, FAILURE_OUTCOMES, VETO_REASONS

WEB_DIRECTORY = Path(__file__).parent / "web"
RELATIVE_IMPORT = re.compile(r'from "\./([\w-]+\.js)"')
# Points about the lander's centre, in units of its size, with y upwards.
LANDER_OUTLINE: dict[str, list[Any]] = {
    "hull": [(-0.75, -0.5), (-0.75, 0.3), (-0.4, 0.85), (0.4, 0.85), (0.75, 0.3), (0.75, -0.5)],
    "window": [(-0.3, 0.15), (-0.2, 0.55), (0.2, 0.55), (0.3, 0.15)],
    "legs": [[(0.55 * side, -0.4), (0.95 * side, -1), (1.15 * side, -1)] for side in (-1, 1)],
}


def _build_import_map(entry_module: str) -> dict[str, str]:
    """Return the data URL of `entry_module` and of each module that it imports, by file name."""
    data_urls: dict[str, str] = {}
    pending_modules = [entry_module]
    while pending_modules:
        if (name := pending_modules.pop()) in data_urls:
            continue
        source = (WEB_DIRECTORY / name).read_text(encoding="utf-8")
        pending_modules += RELATIVE_IMPORT.findall(source)
        # A relative import can't be resolved against a data URL, so modules import each other by bare name.
        encoded_source = base64.b64encode(RELATIVE_IMPORT.sub(r'from "\1"', source).encode()).decode()
        data_urls[name] = f"data:text/javascript;base64,{encoded_source}"
    return data_urls


def render_page(entry_module: str, title: str, page_data: Mapping[str, Any]) -> str:
    """Return the HTML of a page that runs `entry_module` from web/. Its `readPageData()` returns `page_data`."""
    environment = Environment(loader=FileSystemLoader(WEB_DIRECTORY), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # the default also sorts the keys
    explanations = {"reasons": VETO_REASONS, "sources": ACTION_SOURCES, "outcomes": FAILURE_OUTCOMES}
    return environment.get_template("page.html.jinja").render(
        entry_module=entry_module,
        title=title,
        page_data={**page_data, "outline": LANDER_OUTLINE, "explanations": explanations},
        import_map=_build_import_map(entry_module),
    )
