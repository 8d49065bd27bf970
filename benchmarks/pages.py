"""The size of a run's page, and how long Chromium takes to draw it.

python benchmarks/pages.py DATA
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import sim

SLO = {"ttft_ms": 500, "tpot_ms": 40}
MILLION = {"num_prompts": 1_000_000, "request_rate": 400, "input_len": [20, 400], "output_len": [2, 12]}


def seconds_to_draw(browser, folder: Path) -> float:
    """Until the tables work and the first chart is drawn."""
    page = browser.new_page()
    time.sleep(1)  # for the tab's process to start
    start = time.perf_counter()
    page.goto((folder / "dashboard.html").as_uri())
    page.wait_for_selector(".main-svg")
    seconds = time.perf_counter() - start
    page.close()
    return seconds


def main(data: Path, scratch: Path) -> None:
    scenarios = {
        "one request": {"workload": {"num_prompts": 1}},
        "azure": {"workload": {"trace": str(data / "traces/azure_conv.csv")}},
        "a million requests": {"workload": MILLION, "cluster": {"replicas": 4}},
    }
    folders = [sim.run(own | {"mode": "timing", "slo": SLO}).save(scratch / name) for name, own in scenarios.items()]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        times = [min(seconds_to_draw(browser, folder) for _ in range(3)) for folder in folders]
    for folder, seconds in zip(folders, times):
        megabytes = (folder / "dashboard.html").stat().st_size / 1e6
        print(f"{folder.name}: {megabytes:.1f} MB, {seconds:.1f} s, {seconds / times[0]:.2f} times the smallest page's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary))
