"""Debian's Chromium, headless and offline."""

import shutil
from contextlib import contextmanager
from datetime import datetime

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def launched():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@contextmanager
def opened(path):
    with launched() as browser, opened_in(browser, path) as page:
        yield page


@contextmanager
def opened_in(browser, path, expects_errors=False, width=1200):
    """An error in the page, or a request for anything else, fails the test."""
    with browser.new_page(offline=True, viewport={"width": width, "height": 900}) as page:
        troubles = []
        page.on("pageerror", troubles.append)
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and troubles.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert bool(troubles) == expects_errors, troubles


def drawn(page, chart):
    return page.locator(f"#{chart} .chart").evaluate("plot => plot.data")


def zoomed(page, chart):
    """The ends of its x axis, as numbers or Unix seconds, once it marks a moment."""
    page.locator(f"#{chart} .shapelayer path").first.wait_for(state="attached")
    ends = page.locator(f"#{chart} .chart").evaluate("plot => plot.layout.xaxis.range")
    return [datetime.fromisoformat(end).timestamp() if isinstance(end, str) else end for end in ends]


def rows_of(page, table):
    """The first line of each cell that is in view."""
    return page.locator(f"#{table} tbody tr:visible").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.split('\\n')[0]))"
    )
