"""No work in the editor is lost or damaged. Drives the page in Chromium, and checks the files on disk."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers.editor_page import (
    click_points,
    create_rectangle,
    drag_mouse,
    expect,
    hold_requests,
    pause_timers,
    to_screen_coordinates,
    wait_for_saved_mask,
    wait_for_state,
)
from tests.helpers.servers import read_saved_mask, run_review, wait_for_row

pytestmark = pytest.mark.slow


def test_box_over_part_of_another_lesion_keeps_that_lesion(open_page):
    pixels = np.full((300, 400, 3), 220, np.uint8)
    pixels[40:160, 40:160] = pixels[170:240, 170:240] = 40
    Image.fromarray(pixels).save("images/two.png")
    with run_review("images") as client:
        page, first_lesion = open_page(client, "two"), read_saved_mask("two")
        page.keyboard.press("x")
        drag_mouse(page, (130, 130), (260, 260))
        mask = wait_for_saved_mask(page, "two")
        assert (mask >= first_lesion).all() and (mask & ~first_lesion).sum() == pytest.approx(70**2, rel=0.1)


def test_edits_that_conflict_after_a_restart_are_listed_and_can_be_applied(open_page):
    with run_review("images") as client:
        first, second = open_page(client, "a"), open_page(client, "a")
        ids = {name: image["id"] for name, image in client.get_images().items()}
        script = "(id) => import('/page/editor/image-cache.js').then((cache) => cache.prefetchImage(id))"
        for page in (first, second):
            page.evaluate(script, ids["b"])  # So that b opens while the server is down.
    for page, point in ((first, (30, 30)), (second, (30, 270))):
        page.keyboard.press("b")
        for name in "ab":
            page.goto(f"{client.url}/#image/{ids[name]}")
            expect(page.locator("#name")).to_have_text(name)
            wait_for_state(page, "ready")
            click_points(page, point)
    second.route("**/correct", lambda route: route.abort())
    with run_review("images", port=client.port):
        assert wait_for_saved_mask(first, "b")[30, 30]
        second.unroute("**/correct")
        notices = second.locator("#unapplied-edits li")
        expect(notices).to_have_count(2)
        second.reload()
        for name in "ba":
            notice = notices.filter(has_text=f"change to {name} was not saved")
            assert not read_saved_mask(name)[270, 30]
            if name == "a":
                notice.get_by_role("link", name="Open").click()
            notice.get_by_role("button", name="Apply my changes").click()
            assert wait_for_saved_mask(second, name)[[30, 270], 30].all()
        expect(first.locator("#unapplied-edits")).to_be_hidden()


def test_error_banner_does_not_move_the_image_during_a_stroke(open_page):
    with run_review("images") as client:
        page, predicted = open_page(client, "a"), read_saved_mask("a")
        page.keyboard.press("b")
        start, end = (to_screen_coordinates(page, x, 40) for x in (20, 80))
        page.mouse.move(*start)
        page.mouse.down()
        page.route("**/api/state*", lambda route: route.abort())
        expect(page.locator("#error-banner")).to_be_visible()
        page.mouse.move(*end, steps=3)
        page.mouse.up()
        painted = np.argwhere(wait_for_saved_mask(page, "a") & ~predicted)
        assert (painted.min(0) + painted.max(0)) / 2 == pytest.approx((40, 50), abs=1.5)
        assert to_screen_coordinates(page, 20, 40) == pytest.approx(start)


def test_slider_moves_only_the_real_borders_of_a_reopened_correction(open_page):
    with run_review("images") as client:
        shapes = [create_rectangle(0, 200, 100, 300), create_rectangle(40, 240, 50, 250, is_foreground=False)]
        client.post_edit(client.get_images()["a"], "correct", shapes=shapes)
        page, corrected = open_page(client, "a"), read_saved_mask("a")
        for value, expected_size in (("2", 106), ("-2", 94)):
            page.locator("#slider").fill(value)
            mask = wait_for_saved_mask(page, "a")
            assert (mask[:, 0].sum(), mask[-1].sum()) == pytest.approx((expected_size,) * 2, abs=1)
            assert np.array_equal(mask[210:, :90], corrected[210:, :90])
        page.locator("#slider").fill("0")
        assert np.array_equal(wait_for_saved_mask(page, "a"), corrected)


def test_erased_part_does_not_grow_back_when_the_outline_is_widened(open_page):
    pixels = np.full((300, 400, 3), 220, np.uint8)
    pixels[80:220, 80:220] = pixels[140:160, 220:300] = 40  # A square with a tail.
    Image.fromarray(pixels).save("images/tail.png")
    with run_review("images") as client:
        page, predicted = open_page(client, "tail"), read_saved_mask("tail")
        page.keyboard.press("e")
        drag_mouse(page, (230, 150), (310, 150))
        erased = predicted & ~wait_for_saved_mask(page, "tail")
        page.locator("#slider").fill("3")
        mask = wait_for_saved_mask(page, "tail")
        assert erased[150, 225:295].all() and not mask[erased].any()
        assert mask[150, 72] and not mask[:, 240:].any()


def test_slider_returns_to_an_accepted_mask_of_another_model(open_page):
    with run_review("images") as client:
        client.post_edit(client.get_images()["a"], "accept")
    accepted, content = read_saved_mask("a"), Path("predictions/a_segmentation.png").read_bytes()
    with run_review("images", model="wider") as client:
        page = open_page(client, "a")
        page.keyboard.press("ArrowLeft")
        tighter = wait_for_saved_mask(page, "a")
        assert (tighter <= accepted).all() and tighter.sum() < accepted.sum()
        page.keyboard.press("ArrowRight")
        wait_for_saved_mask(page, "a")
        assert wait_for_row("a", status="accepted")
    assert Path("predictions/a_segmentation.png").read_bytes() == content


def test_unanswered_save_shows_the_error_banner_and_completes_later(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
        page.keyboard.press("b")
        with hold_requests(page, "**/correct"), pause_timers(page):
            click_points(page, (30, 30))
            page.clock.fast_forward(10_000)
            expect(page.locator("#error-banner")).to_contain_text("not saved yet")
            assert not read_saved_mask("a")[30, 30]
        assert wait_for_saved_mask(page, "a")[30, 30]
        expect(page.locator("#error-banner")).to_be_hidden()


def test_pending_edit_survives_a_server_restart_and_a_page_reload(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
    page.keyboard.press("b")
    click_points(page, (30, 30), (30, 270))
    expect(page.locator("#error-banner")).to_contain_text("not saved yet")
    page.route("**/correct", lambda route: route.abort())
    with run_review("images", port=client.port):
        page.reload()
        page.unroute("**/correct")
        expect(page.locator("#status")).to_have_text("Corrected")
        assert wait_for_saved_mask(page, "a")[[30, 270], 30].all()
        expect(page.locator("#error-banner")).to_be_hidden()


def test_stale_tab_does_not_overwrite_another_tabs_edit(open_page):
    with run_review("images") as client:
        first, second = open_page(client, "a"), open_page(client, "a")
        second.route("**/api/state*", lambda route: route.abort())  # Hides the first tab's edit from it.
        for page, point in ((first, (30, 30)), (second, (30, 270))):
            page.keyboard.press("b")
            click_points(page, point)
            mask = wait_for_saved_mask(page, "a")
        expect(second.locator("#unapplied-edits")).to_contain_text("changed elsewhere")
        assert mask[30, 30] and not mask[270, 30]

        expect(second.locator("#status")).to_have_text("Corrected")
        wait_for_state(second, "ready")
        click_points(second, (30, 270))
        mask = wait_for_saved_mask(second, "a")
        assert mask[[30, 270], 30].all()
        expect(first.locator("#area")).to_have_text(f"{mask.sum():,} pixels")
