import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from page_utils import DESKTOP
from playwright.sync_api import expect, sync_playwright

from lunar_pilot.runtime.registry import list_bundled_checkpoints

expect.set_options(timeout=60_000)

HIGH_MAP = """points = [[0, 400], [300, 520], [400, 520], [1000, 400]]

[[pads]]
left = 300
right = 400
height = 520
"""


@pytest.fixture(scope="module")
def chromium():
    executable = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("install Chromium, or set CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def open_page(chromium):
    """Return a function that opens a file or URL. No page may log an error, fetch anything, or overflow sideways."""
    pages = []
    errors = []

    def open_location(location, fragment="", viewport=DESKTOP, ready_selector=".episode"):
        url = location.resolve().as_uri() if isinstance(location, Path) else location
        allowed_prefixes = (url.rpartition("/")[0] if isinstance(location, Path) else url, "data:")
        page = chromium.new_page(viewport=viewport)
        pages.append(page)
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url))
        page.goto(url + fragment)
        page.wait_for_selector(ready_selector)
        return page

    yield open_location
    overflows = [page.evaluate("document.documentElement.scrollWidth > innerWidth") for page in pages]
    for page in pages:
        page.close()
    assert not errors
    assert not any(overflows)


@pytest.fixture(scope="session")
def lab_url(tmp_path_factory):
    """Run the real command, with a user's checkpoint and two of a user's maps."""
    directory = tmp_path_factory.mktemp("lab")
    checkpoint = shutil.copytree(list_bundled_checkpoints("arcade")["nano"], directory / "<b>mine")
    canyon_map = shutil.copyfile(Path(__file__).parents[2] / "examples/canyon.toml", directory / "<b>canyon.toml")
    high_map = directory / "high.toml"
    high_map.write_text(HIGH_MAP)
    arguments = ["lab", checkpoint, "--map", canyon_map, "--map", high_map, "--port", "0", "--backend", "torch"]
    command = [sys.executable, "-m", "lunar_pilot.pipeline", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        yield next(match[0] for line in server.stderr if (match := re.search(r"http://[\d.:]+", line)))
        server.send_signal(signal.SIGINT)
        assert server.stderr.read() == ""
        assert server.wait(10) == 0
