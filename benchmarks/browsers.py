"""The viewer in Chromium: how soon a replay of 90 episodes opens, and whether four live episodes keep real time."""

import re
import shutil
import subprocess
import sys
import time

from common import RUNS_DIRECTORY, print_table
from playwright.sync_api import Browser, sync_playwright

from lunar_pilot import pipeline
from lunar_pilot.pipeline.outputs import run_stage_if_missing

LIVE_PAGE_COUNT = 4
MEASURED_SECONDS = 4.0  # less than the shortest live episode
READ_CLOCKS = "[performance.now() / 1000, parseFloat(document.querySelector('.clock').textContent)]"


def measure_replay_opening(browser: Browser) -> None:
    rows = []
    for task, seeds in (("arcade", "3000-3009"), ("gym", "200-244")):
        run_directory = RUNS_DIRECTORY / f"ninety-{task}"
        run_stage_if_missing(pipeline.shield_eval, run_directory, "nano", task=task, seeds=seeds, context=0)
        replay_path = pipeline.replay(run_directory, overwrite=True)
        page = browser.new_page()
        start_time = time.perf_counter()
        page.goto(replay_path.resolve().as_uri())
        page.wait_for_selector(".prompt")
        seconds = time.perf_counter() - start_time
        rows.append((f"`nano` on `{task}`", f"{replay_path.stat().st_size / 1e6:.1f} MB", f"{seconds:.2f} s"))
        page.close()
    print_table(("A replay of 90 flights", "Size", "Opens in"), rows)


def measure_live_speed(browser: Browser, lab_url: str) -> None:
    rows = []
    for task in ("arcade", "gym"):
        pages = [browser.new_page() for _ in range(LIVE_PAGE_COUNT)]
        for page in pages:
            page.goto(lab_url)
            page.select_option("[name=task]", task)
            page.select_option("[name=shield]", "recover")
        for page in pages:
            page.evaluate("document.querySelector('form').requestSubmit()")
        for page in pages:
            page.wait_for_selector(".prompt")
        start_clocks = [page.evaluate(READ_CLOCKS) for page in pages]
        time.sleep(MEASURED_SECONDS)
        speeds = []
        for page, (real_start, simulated_start) in zip(pages, start_clocks, strict=True):
            real_end, simulated_end = page.evaluate(READ_CLOCKS)
            speeds.append(f"{(simulated_end - simulated_start) / (real_end - real_start):.2f}")
        rows.append((f"`nano` under `recover` on `{task}`", *speeds))
        for page in pages:
            page.close()
    print_table(("Seconds flown in a real second", "Page 1", "2", "3", "4"), rows)


def main() -> None:
    command = [sys.executable, "-m", "lunar_pilot.pipeline", "lab", "--port", "0"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-quic", "--disable-gpu"]
        )
        measure_replay_opening(browser)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                lab_url = next(
                    match[0] for line in server.stderr or () if (match := re.search(r"http://[\d.:]+", line))
                )
                measure_live_speed(browser, lab_url)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
