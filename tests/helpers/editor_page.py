"""Helpers for browser tests of the review page's editor."""

import contextlib
from pathlib import Path

import pytest

from tests.helpers.fake_predictor import read_verified_rows
from tests.helpers.servers import read_saved_mask

expect = pytest.importorskip("playwright.sync_api").expect
TRIANGLE = [(10, 10), (70, 10), (10, 70)]


def wait_for_state(page, state):
    expect(page.locator("#editor")).to_have_attribute("data-state", state)


def read_statuses():
    """Returns each image's status in predictions.csv, by name. The export is complete once the server stops."""
    return {Path(row["file"]).stem: row["status"] for row in read_verified_rows("predictions").values()}


def measure_ruler(page, length):
    """Clicks two marks 200 pixels apart, and types `length` into the scale dialog."""
    page.keyboard.press("m")
    click_points(page, (100, 280), (300, 280))
    page.get_by_label("The two marks are").fill(length)


@contextlib.contextmanager
def hold_requests(page, url_pattern):
    """Delays the requests that match `url_pattern` until the block ends, as a suspended server would."""
    routes, is_holding = [], True
    page.route(url_pattern, lambda route: routes.append(route) if is_holding else route.continue_())
    yield
    is_holding = False
    for route in routes:
        route.continue_()


@contextlib.contextmanager
def pause_timers(page):
    """No time passes for the page within the block, except through `page.clock`."""
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    yield
    page.clock.resume()


def to_screen_coordinates(page, x, y):
    script = """async ([x, y]) => {
        const { transform } = await import("/page/editor/viewport.js");
        const { left, top } = document.querySelector("#viewport").getBoundingClientRect();
        return [left + transform.x + x * transform.zoom, top + transform.y + y * transform.zoom];
    }"""
    return page.evaluate(script, [x, y])


def drag_mouse(page, start, end):
    page.mouse.move(*to_screen_coordinates(page, *start))
    page.mouse.down()
    page.mouse.move(*to_screen_coordinates(page, *end), steps=3)
    page.mouse.up()


def click_points(page, *points):
    for point in points:
        page.mouse.click(*to_screen_coordinates(page, *point))


def wait_for_saved_mask(page, name):
    expect(page.locator("#editor")).not_to_have_attribute("data-state", "waiting")
    expect(page.locator("#save-status")).not_to_have_text("Saving…")
    return read_saved_mask(name)


def create_rectangle(left, top, right, bottom, *, is_foreground=True):
    """Returns the shape of a box whose `right` and `bottom` are exclusive."""
    points = [(left, top), (right - 1, top), (right - 1, bottom - 1), (left, bottom - 1)]
    return {"kind": "polygon", "points": points, "is_foreground": is_foreground}
