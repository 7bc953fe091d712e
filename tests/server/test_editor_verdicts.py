"""Slips in the editor must not give a verdict. Drives the page in Chromium, and checks the files on disk."""

import numpy as np
import pytest
from PIL import Image

from tests.helpers.editor_page import (
    TRIANGLE,
    click_points,
    drag_mouse,
    expect,
    hold_requests,
    measure_ruler,
    pause_timers,
    read_statuses,
    wait_for_saved_mask,
    wait_for_state,
)
from tests.helpers.servers import create_two_lesion_image, read_saved_mask, run_review, wait_for_row

pytestmark = pytest.mark.slow


def hold_enter(page):
    page.keyboard.down("Enter")
    wait_for_state(page, "ready")
    page.keyboard.down("Enter")  # An auto-repeat.
    page.keyboard.up("Enter")


def hold_enter_on_focused_button(page):
    page.locator("#no-lesion").focus()
    page.keyboard.down("Enter")
    wait_for_state(page, "ready")
    page.locator("#no-lesion").focus()
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")


def press_enter_twice(page):
    with pause_timers(page):
        page.keyboard.press("Enter")
        wait_for_state(page, "opening")
        page.keyboard.press("Enter")


def double_click_slowly(page, selector):
    """The second click comes when the next image is ready, as with a long double-click interval."""
    page.locator(selector).click()
    wait_for_state(page, "ready")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)


@pytest.mark.parametrize(
    ("repeat_verdict", "expected_status"),
    [
        pytest.param(lambda page: page.locator("#no-lesion").dblclick(), "no_lesion", id="double_click"),
        pytest.param(lambda page: double_click_slowly(page, "#accept"), "accepted", id="slow_double_click"),
        (hold_enter, "accepted"),
        (hold_enter_on_focused_button, "no_lesion"),
        (press_enter_twice, "accepted"),
    ],
)
def test_repeated_verdict_judges_one_image(open_page, repeat_verdict, expected_status):
    with run_review("images") as client:
        page = open_page(client, "a")
        repeat_verdict(page)
        wait_for_state(page, "ready")
        expect(page.locator("#progress-text")).to_have_text("2 of 3 left to review")
    assert read_statuses() == {"a": expected_status, "b": "predicted", "c": "predicted"}
    assert read_saved_mask("b").any() and read_saved_mask("c").any()


def test_skip_after_an_edit_leaves_the_image_unreviewed_and_keeps_the_edit(open_page):
    with run_review("images") as client:
        page, predicted = open_page(client, "a"), read_saved_mask("a")
        page.keyboard.press("ArrowLeft")
        tighter = wait_for_saved_mask(page, "a")
        assert tighter.sum() < predicted.sum() and wait_for_row("a", status="corrected")
        page.keyboard.press("s")
        assert wait_for_row("a", status="predicted") and np.array_equal(read_saved_mask("a"), predicted)
        expect(page.locator("#progress-text")).to_have_text("3 of 3 left to review")

        page.close()
        page = open_page(client, "a")
        page.get_by_role("button", name="Apply my changes").click()
        assert np.array_equal(wait_for_saved_mask(page, "a"), tighter)
        expect(page.locator("#unapplied-edits")).to_be_hidden()


def test_skip_keeps_a_correction_from_an_earlier_visit(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
        page.keyboard.press("ArrowLeft")
        tighter = wait_for_saved_mask(page, "a")
        page.keyboard.press("g")
        page.locator(".tile a[title=a]").click()
        wait_for_state(page, "ready")
        page.keyboard.press("s")
        page.keyboard.press("Backspace")
        wait_for_state(page, "ready")
        assert np.array_equal(wait_for_saved_mask(page, "a"), tighter)
    assert read_statuses()["a"] == "corrected"


def test_undo_takes_back_a_verdict(open_page):
    with run_review("images") as client:
        page, predicted = open_page(client, "a"), read_saved_mask("a")
        for key, status, label in (("n", "no_lesion", "No lesion"), ("Enter", "accepted", "Accepted")):
            page.keyboard.press(key)
            page.keyboard.press("Backspace")
            expect(page.locator("#status")).to_have_text(label)
            assert wait_for_row("a", status=status)
            page.keyboard.press("Control+z")
            assert np.array_equal(wait_for_saved_mask(page, "a"), predicted)
            assert wait_for_row("a", status="predicted")
            wait_for_state(page, "ready")


def test_undo_takes_back_the_acceptance_of_an_empty_mask(open_page):
    Image.new("RGB", (400, 300), "white").save("images/blank.png")
    with run_review("images") as client:
        page = open_page(client, "blank")
        page.keyboard.press("Enter")
        assert wait_for_row("blank", status="no_lesion")
        page.keyboard.press("Backspace")
        expect(page.locator("#status")).to_have_text("No lesion")
        page.keyboard.press("Control+z")
        assert wait_for_row("blank", status="predicted")


def test_second_enter_in_the_scale_dialog_does_not_accept(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
        measure_ruler(page, "5")
        with pause_timers(page):
            page.keyboard.press("Enter")
            page.keyboard.press("Enter")
        expect(page.locator("#scale-note")).to_contain_text("set for this image")
        expect(page.locator("#name")).to_have_text("a")
    assert set(read_statuses().values()) == {"predicted"}


def test_enter_does_not_accept_while_slider_steps_wait_for_the_model(open_page):
    with run_review("images") as client:
        client.get_state()  # Waits for the predictions.
        page, predicted = open_page(client, path="/#gallery"), read_saved_mask("a")
        with hold_requests(page, "**/level-contours"):
            page.goto(f"{client.url}/#image/{client.get_images()['a']['id']}")
            wait_for_state(page, "ready")
            for key in ("ArrowLeft", "ArrowLeft", "ArrowLeft", "Enter"):
                page.keyboard.press(key)
            expect(page.locator("#notifications")).to_contain_text("about to change")
            assert client.get_images()["a"]["status"] == "predicted"
        assert wait_for_saved_mask(page, "a").sum() < predicted.sum()
        expect(page.locator("#slider")).to_have_value("-0.75")
    assert read_statuses() == {"a": "corrected", "b": "predicted", "c": "predicted"}


def test_open_polygon_is_finished_by_accept_or_another_tool(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
        for selector, offset in (("#accept", 0), ("#tools [data-tool=move]", 200)):
            page.keyboard.press("p")
            first, second, third = ((x, y + offset) for x, y in TRIANGLE)
            click_points(page, first, second)
            page.locator(selector).click()
            expect(page.locator("#notifications")).to_contain_text("needs three corners")
            click_points(page, third)
            page.locator(selector).click()
            assert wait_for_saved_mask(page, "a")[20 + offset, 20]
            expect(page.locator("#name")).to_have_text("a")
    assert read_statuses() == {"a": "corrected", "b": "predicted", "c": "predicted"}


def test_pending_box_survives_accept_and_another_tool_but_not_leaving(open_page):
    create_two_lesion_image().save("images/two.png")
    with run_review("images") as client:
        page = open_page(client, "two")
        page.keyboard.press("x")
        with hold_requests(page, "**/box"):
            drag_mouse(page, (260, 160), (360, 260))
            page.locator("#accept").click(force=True)
            page.get_by_role("button", name="Move").click()
            expect(page.locator("#viewport-message")).to_contain_text("Outlining")
            assert client.get_images()["two"]["status"] == "predicted"
        assert wait_for_saved_mask(page, "two")[[100, 210], [100, 310]].all()

        page.keyboard.press("Control+z")
        page.keyboard.press("x")
        with hold_requests(page, "**/box"):
            drag_mouse(page, (260, 160), (360, 260))
            page.keyboard.press("s")
            expect(page.locator("#notifications")).to_contain_text("change to two was cancelled")
        wait_for_state(page, "ready")
    assert set(read_statuses().values()) == {"predicted"}


def test_enter_accepts_after_a_dialog_closes(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
        page.get_by_role("button", name="Keyboard shortcuts").click()
        page.keyboard.press("Escape")
        page.keyboard.press("Enter")
        assert wait_for_row("a", status="accepted")
        expect(page.locator("#shortcuts")).to_be_hidden()
