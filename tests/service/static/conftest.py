import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browsers import QUIET


# One a module: while Playwright runs, its event loop keeps other tests from starting theirs.
@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    """A page that fails its test on a script's error, a breach of its policy or a request to another host."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(60_000)
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert [fault for fault in faults if not fault.startswith("Failed to load resource")] == []
    assert [url for url in urls if not url.startswith(("http://127.0.0.1:", "blob:", "data:"))] == []


@pytest.fixture
def visit(page, server):
    return lambda **view: page.goto(f"{server.url}/#{urlencode(view, doseq=True)}")


@pytest.fixture
def make(client, name):
    """Makes a session whose w starts at [1, 2], and falls by half of each gradient."""

    def create(suffix="", **settings):
        settings = {"optimizer": {"name": "sgd", "lr": 0.5}, "parameters": {"w": [1, 2]}} | settings
        return client.create(f"{name}:{suffix}", **settings)

    return create
