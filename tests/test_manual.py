"""Quick checks of the manual. benchmarks/manual.py runs its code blocks."""

import dataclasses
import re
import runpy
import shlex

import pytest
from manual import REPOSITORY_ROOT, list_manual_pages, read_code_blocks, read_link_targets

from lunar_pilot import pipeline
from lunar_pilot.pipeline.cli import STAGES, create_command_group

PAGES = list_manual_pages()


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_readme_lists_every_page():
    assert set((REPOSITORY_ROOT / "docs").glob("*.md")) <= set(PAGES)


def test_every_link_has_its_file_and_heading():
    broken_links = []
    for page in PAGES:
        for target in read_link_targets(page):
            file_name, _, anchor = target.partition("#")
            path = page.parent / file_name if file_name else page
            if "://" not in target and not (path.exists() and (not anchor or anchor in list_anchors(path))):
                broken_links.append(f"{page.name}: {target}")
    assert broken_links == []


def test_generated_pages_match_the_source():
    build_pages = runpy.run_path(str(REPOSITORY_ROOT / "docs/build_reference.py"))["build_pages"]
    for path, expected in build_pages().items():
        assert path.read_text() == expected, "run `make docs`"


def test_every_command_has_a_function():
    assert {name.replace("-", "_") for name in create_command_group().commands} == {
        name for name in pipeline.__all__ if name.islower()
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_command_has_valid_options(page):
    commands = create_command_group().commands
    options_types = {stage.command: stage for stage in STAGES}
    scripts = [block.source for block in read_code_blocks(page) if block.language == "sh"]
    for line in "".join(scripts).replace("\\\n", " ").splitlines():
        if line.startswith("lunar-pilot "):
            name, *arguments = shlex.split(line, comments=True)[1:]
            flags = commands[name].make_context(name, arguments).params
            values = {key: value for key, value in flags.items() if value not in (None, ()) and key != "config"}
            assert dataclasses.is_dataclass(options_types[name](**values))
