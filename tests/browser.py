"""Helpers that open an HTML file in an offline Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def open_page(path, directory=None):
    """Yield the Playwright page of `path`. Fails if it raises an error, opens a dialog or requests another URL.

    With `directory`, it may also open the files below that.
    """
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not executable:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    url = Path(path).resolve().as_uri()
    allowed_prefixes = (Path(directory or path).resolve().as_uri(), "data:")
    errors = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page(offline=True)
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url))
        page.goto(url)
        yield page
    assert errors == []


def get_card_titles(page):
    """Return the titles of the gallery cards that `page` shows."""
    return page.locator("figure b").all_text_contents()


def get_image_sizes(page):
    """Return the set of (width, height) of the decoded images in `page`."""
    script = "Promise.all([...document.images].map(x => x.decode().then(() => [x.naturalWidth, x.naturalHeight])))"
    return {tuple(size) for size in page.evaluate(script)}
