"""The browser, for the tests of the review page."""

import shutil

import pytest

from tests.helpers.fake_predictor import save_image


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser, in_process):
    """A function that opens a tab. The test fails on an uncaught error, or a request to another host."""
    for seed, name in enumerate("abc"):
        save_image(f"images/{name}.png", seed, (400, 300))
    errors = []
    with browser.new_context(viewport={"width": 1000, "height": 620}) as context:
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or errors.append(sent.url))

        def open_tab(client, name=None, path="/"):
            page = context.new_page()
            page.on("dialog", lambda dialog: dialog.accept())
            page.goto(client.url + (f"/#image/{client.get_images()[name]['id']}" if name else path))
            if name:
                page.locator("#editor[data-state=ready]").wait_for()
            return page

        yield open_tab
    assert not errors
