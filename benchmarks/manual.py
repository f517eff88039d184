"""Run the manual's code blocks as they are written, in the order of the README's links, in one directory.

Usage: python benchmarks/manual.py [--slow] [PAGE...]

A block's info string says how it runs:

- `sh` runs in bash, and `python` in a namespace that the page's blocks share.
- `file=NAME` writes the block to that file.
- `slow` runs only with `--slow`.
- `external` needs other hardware, a server or an installation, and does not run.
"""

import argparse
import contextlib
import hashlib
import runpy
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import EXAMPLES_DIRECTORY, RUNS_DIRECTORY, print_table
from markdown_it import MarkdownIt

REPOSITORY_ROOT = Path(__file__).parents[1]
EXECUTABLE_LANGUAGES = ("sh", "python")


@dataclass(frozen=True)
class CodeBlock:
    page: Path
    line_number: int
    language: str
    flags: frozenset[str]
    file_name: str | None
    source: str


def read_code_blocks(page: Path) -> Iterator[CodeBlock]:
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence" and token.map:
            language, *flags = token.info.split() or [""]
            file_name = next((flag.removeprefix("file=") for flag in flags if flag.startswith("file=")), None)
            yield CodeBlock(page, token.map[0] + 1, language, frozenset(flags), file_name, token.content)


def read_link_targets(page: Path) -> Iterator[str]:
    for token in MarkdownIt().enable("table").parse(page.read_text()):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                yield str(child.attrs.get("href") or child.attrs["src"])


def list_manual_pages() -> list[Path]:
    """Return the README, and then the pages in the order of its table of contents, which has their last links."""
    readme = REPOSITORY_ROOT / "README.md"
    targets = [target for target in read_link_targets(readme) if target.endswith(".md")]
    ordered_targets = reversed(dict.fromkeys(reversed(targets)))
    return [readme, *(REPOSITORY_ROOT / target for target in ordered_targets)]


def run_block(block: CodeBlock, namespace: dict[str, Any]) -> None:
    """Run `block` in the working directory. A shell block that has finished there, on any page, is skipped."""
    digest = hashlib.sha256(block.source.encode()).hexdigest()[:16]
    script = Path(".blocks", f"{digest}.{block.language}")
    if block.file_name:
        Path(block.file_name).write_text(block.source)
    elif block.language == "python":
        script.write_text(block.source)
        namespace |= runpy.run_path(str(script), namespace, "manual")
    elif not script.exists():
        subprocess.run(["bash", "-euo", "pipefail", "-c", block.source], check=True, stdout=sys.stderr)
        script.write_text(block.source)


def run_page(page: Path, skipped_flags: set[str]) -> tuple[str, int, int, str]:
    """Return the page's name, the numbers of blocks that ran and that were skipped, and the time."""
    start_time = time.perf_counter()
    blocks = [block for block in read_code_blocks(page) if block.file_name or block.language in EXECUTABLE_LANGUAGES]
    selected_blocks = [block for block in blocks if not block.flags & skipped_flags]
    namespace: dict[str, Any] = {}
    for block in selected_blocks:
        print(f"{page.name}:{block.line_number}", file=sys.stderr, flush=True)
        run_block(block, namespace)
    seconds = time.perf_counter() - start_time
    return page.name, len(selected_blocks), len(blocks) - len(selected_blocks), f"{seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slow", action="store_true")
    parser.add_argument("pages", nargs="*", type=Path)
    arguments = parser.parse_args()
    pages = [page.resolve() for page in arguments.pages] or list_manual_pages()
    directory = RUNS_DIRECTORY.resolve() / "manual"
    (directory / ".blocks").mkdir(parents=True, exist_ok=True)
    if not (directory / "examples").exists():
        (directory / "examples").symlink_to(EXAMPLES_DIRECTORY)
    sys.path.insert(0, str(directory))
    skipped_flags = {"external"} if arguments.slow else {"external", "slow"}
    with contextlib.chdir(directory):
        rows = [run_page(page, skipped_flags) for page in pages]
    print_table(("Page", "Blocks that ran", "Skipped", "Time"), [row for row in rows if row[1] or row[2]])


if __name__ == "__main__":
    main()
