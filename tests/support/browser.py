"""Debian's Chromium, headless and offline."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def opened(path, expects_errors=False):
    """An error in the page, or a request for anything else, fails the test."""
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, troubles = browser.new_page(offline=True, viewport={"width": 1200, "height": 900}), []
        page.on("pageerror", troubles.append)
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and troubles.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert bool(troubles) == expects_errors, troubles
