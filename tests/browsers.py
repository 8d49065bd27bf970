"""Opens pages in headless Chromium, with the network off."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from conftest import missing
from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def visiting(browser):
    problems, context = [], browser.new_context(offline=True, viewport={"width": 800, "height": 900})

    def open_page(folder, dark=False):
        page = context.new_page()
        page.emulate_media(color_scheme="dark" if dark else "light")
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request",
            lambda request: (
                request.url.endswith("dashboard.html") or request.url[:5] == "data:" or problems.append(request.url)
            ),
        )
        page.goto(Path(folder, "dashboard.html").resolve().as_uri())
        page.wait_for_function("[...document.querySelectorAll('.plot')].every(plot => plot.querySelector('.main-svg'))")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth") and not page.locator("img").count()
        return page

    yield open_page
    context.close()
    assert problems == []
