"""Uses each of the editor's tools in Chromium, and checks the files on disk."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers.editor_page import (
    TRIANGLE,
    click_points,
    drag_mouse,
    expect,
    hold_requests,
    to_screen_coordinates,
    wait_for_saved_mask,
)
from tests.helpers.servers import create_two_lesion_image, read_saved_mask, run_review, wait_for_row

pytestmark = pytest.mark.slow


def test_each_tool_changes_the_saved_mask_and_undo_restores_it(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
        predicted = read_saved_mask("a")
        page.locator("#slider").fill("2")
        wider = wait_for_saved_mask(page, "a")
        assert (wider >= predicted).all() and wider.sum() > predicted.sum()
        expect(page.locator("#area")).to_have_text(f"{wider.sum():,} pixels")

        page.keyboard.press("b")
        drag_mouse(page, (30, 30), (90, 30))
        page.keyboard.press("e")
        click_points(page, (60, 30))
        page.keyboard.press("p")
        click_points(page, (10, 250), (60, 250), (60, 290), (10, 290), (10, 250))
        page.keyboard.press("ArrowLeft")  # The slider must keep the drawn shapes.
        mask = wait_for_saved_mask(page, "a")
        assert mask[30, 30] and mask[30, 90] and not mask[30, 60] and mask[252:288, 12:58].all()
        assert wait_for_row("a", status="corrected", area=str(mask.sum()))

        for _ in range(5):
            page.keyboard.press("Control+z")
        assert np.array_equal(wait_for_saved_mask(page, "a"), predicted) and wait_for_row(
            "a", status="predicted"
        )
        page.keyboard.press("Control+y")
        assert np.array_equal(wait_for_saved_mask(page, "a"), wider)
        page.keyboard.press("h")
        expect(page.locator("#mask-layer")).to_be_hidden()


def test_box_adds_a_second_lesion_and_the_brush_follows_zoom_and_pan(open_page):
    pixels = np.full((1500, 2000, 3), 220, np.uint8)
    pixels[200:800, 200:800] = pixels[1050:1250, 1450:1650] = 40
    Image.fromarray(pixels).save("images/two.jpg")
    with run_review("images") as client:
        page = open_page(client, "two")
        assert not read_saved_mask("two")[1150, 1550]
        expect(page.locator("#lesion-count")).to_have_text("2")
        page.keyboard.press("x")
        drag_mouse(page, (1700, 1300), (1400, 1000))
        expect(page.locator("#status")).to_have_text("Corrected")
        mask = wait_for_saved_mask(page, "two")
        assert mask[500, 500] and mask[1000:, 1400:].sum() == pytest.approx(200**2, rel=0.1)

        page.mouse.move(*to_screen_coordinates(page, 1200, 700))
        with page.expect_response(re.compile("/jpeg$")):  # The full-resolution image.
            page.mouse.wheel(0, -1200)
        page.keyboard.press("v")
        drag_mouse(page, (1200, 700), (1220, 690))
        page.keyboard.press("b")
        click_points(page, (1210, 705))
        assert np.argwhere(wait_for_saved_mask(page, "two") & ~mask).mean(0) == pytest.approx(
            (705, 1210), abs=1
        )


def test_clicks_add_and_remove_and_each_lesion_is_measured(open_page):
    image = create_two_lesion_image()
    image.paste((40, 40, 40), (220, 20, 250, 50))
    image.save("images/spots.png")
    with run_review("images") as client:
        page, first_lesion = open_page(client, "spots"), read_saved_mask("spots")
        expect(page.locator("#lesion-note")).to_contain_text("Lesions 2, 3 are not outlined")
        page.keyboard.press("c")
        with hold_requests(page, "**/click"):  # The second click is queued behind the first.
            click_points(page, (310, 210), (235, 35))
        mask = wait_for_saved_mask(page, "spots")
        assert (mask >= first_lesion).all() and mask[35, 235]
        assert mask[170:, 270:].sum() == pytest.approx(60**2, rel=0.1)

        page.mouse.click(*to_screen_coordinates(page, 235, 35), button="right")
        mask = wait_for_saved_mask(page, "spots")
        assert not mask[:100, 200:].any()
        areas = [f"{area:,}" for area in (first_lesion.sum(), mask.sum() - first_lesion.sum())]
        expect(page.locator("#lesion-table tbody td:nth-child(3)")).to_have_text(areas)
        expect(page.locator("#lesion-note")).to_be_empty()

        page.keyboard.down("Shift")
        click_points(page, (310, 210))
        assert np.array_equal(wait_for_saved_mask(page, "spots"), first_lesion)


def test_click_tool_reports_a_model_without_point_support(open_page):
    with run_review("images", model="bundled") as client:
        page = open_page(client, "a")
        page.keyboard.press("c")
        expect(page.locator("#hint")).to_contain_text("This model cannot follow clicks. Use Box")
        click_points(page, (30, 30))
        expect(page.locator("#notifications")).to_contain_text("cannot follow clicks")
        assert not wait_for_saved_mask(page, "a")[30, 30]
        response = client.post_edit(client.get_images()["a"], "click", shapes=[], clicks=[[30, 30, True]])
        assert response.status_code == 400 and "not trained with clicks" in response.text


def test_undo_removes_a_polygon_vertex_and_keys_pan(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
        page.keyboard.press("b")
        click_points(page, (30, 270))
        page.keyboard.press("p")
        click_points(page, *TRIANGLE[:2], (70, 70))
        page.keyboard.press("Control+z")
        click_points(page, TRIANGLE[2], TRIANGLE[0])
        mask = wait_for_saved_mask(page, "a")
        assert mask[270, 30] and mask[20, 20] and not mask[60, 60]

        page.keyboard.press("+")
        x, y = to_screen_coordinates(page, 0, 0)
        page.keyboard.press("Shift+ArrowRight")
        page.keyboard.press("Shift+ArrowUp")
        assert to_screen_coordinates(page, 0, 0) == pytest.approx([x - 60, y + 60])
        assert np.array_equal(wait_for_saved_mask(page, "a"), mask)


def test_narrow_editor_shows_the_verdicts_and_the_unusable_file_count(open_page):
    name = "a_very_long_name_" * 8
    create_two_lesion_image().save(f"images/{name}.png")
    Path("images/bad.jpg").write_bytes(b"bad")
    with run_review("images") as client:
        page = open_page(client, name)
        expect(page.locator("#unusable-files")).to_have_text("1 file could not be used")
        for width, height in ((375, 667), (320, 568)):
            page.set_viewport_size({"width": width, "height": height})
            for key in "cpb":
                page.keyboard.press(key)
                script = "(elements) => elements.filter((each) => each.scrollWidth > each.clientWidth).length"
                assert not page.locator("html, main, #editor, #editor > *").evaluate_all(script)
            for selector in ("#accept", "#no-lesion", "#skip", "#previous", "#viewport"):
                expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
        page.locator("#accept").click()
        assert wait_for_row(name, status="accepted")
