"""Sets, corrects and removes scales in Chromium, and checks the files on disk."""

import re

import numpy as np
import pydicom
import pytest

from tests.helpers.editor_page import click_points, expect, measure_ruler
from tests.helpers.fake_predictor import create_image
from tests.helpers.servers import read_saved_mask, run_review, wait_for_row, wait_until

pytestmark = pytest.mark.slow


def wait_for_scales(expected):
    """Waits until predictions.csv has `expected`: by name, None or (millimeters per 200 pixels, source)."""

    def read_scale(name):
        row = wait_for_row(name)
        return (
            (round(200 * float(row["mm_per_pixel"]), 1), row["scale_source"]) if row["scale_source"] else None
        )

    wait_until(lambda: {name: read_scale(name) for name in expected} == expected)


def test_shared_scale_is_set_corrected_undone_and_removed(open_page):
    with run_review("images") as client:
        client.post_edit(client.get_images()["c"], "set-scale", pixels=200, millimeters=7, scope="image")
        page = open_page(client, "a")
        measure_ruler(page, "2.5 mm")
        expect(page.locator("#scale-effect")).to_have_text("1 image will change.")
        page.get_by_role("button", name="Set scale").click()
        wait_for_scales({"a": (2.5, "manual"), "b": None})

        measure_ruler(page, "2,5")
        expect(page.get_by_label("This image", exact=True)).to_be_checked()
        page.get_by_label("All images of 400 × 300 pixels").check()
        expect(page.locator("#scale-effect")).to_contain_text("2 images will change. 1 image with a more")
        page.get_by_role("button", name="Set scale").click()
        expect(page.locator("#scale-note")).to_contain_text("shared by the images of this size")
        expect(page.locator("#diameter")).to_have_text(re.compile(r"\d mm$"))

        measure_ruler(page, "2 inches")
        page.keyboard.press("Enter")
        expect(page.locator("#current-scale")).to_contain_text("shared by the images of this size")
        expect(page.get_by_label("All images of")).to_be_checked()
        page.get_by_label("The two marks are").fill("1 cm")
        page.keyboard.press("Enter")
        wait_for_scales({"a": (10, "shared"), "b": (10, "shared"), "c": (7, "manual")})
        page.keyboard.press("Control+z")
        wait_for_scales({"a": (2.5, "shared"), "b": (2.5, "shared")})

        measure_ruler(page, "")
        page.get_by_role("button", name="Remove it from 2 images").click()
        wait_for_scales({"a": None, "b": None, "c": (7, "manual")})


def test_undo_restores_the_scale_and_keeps_the_mask(open_page):
    with run_review("images", mm_per_pixel=0.1) as client:
        page = open_page(client, "a")
        page.keyboard.press("b")
        click_points(page, (30, 30))
        measure_ruler(page, "5")
        page.keyboard.press("Enter")
        wait_for_scales({"a": (5, "manual")})
        page.keyboard.press("Control+z")
        expect(page.locator("#scale-note")).to_have_text(
            "1 mm is 10.0 pixels, from the command's --mm-per-pixel."
        )

        page.get_by_role("button", name="Remove the scale").click()
        page.get_by_role("button", name="Remove", exact=True).click()
        wait_for_scales({"a": None})
        page.keyboard.press("Control+z")
        wait_for_scales({"a": (20, "command")})
        assert read_saved_mask("a")[30, 30]

        measure_ruler(page, "5")
        page.get_by_label("All images of").check()
        expect(page.locator("#scale-effect")).to_contain_text("0 images will change")
        page.get_by_role("button", name="Set scale").click()
        expect(page.locator("#notifications")).to_contain_text("a keeps its own scale")


def test_second_mark_does_not_activate_the_dialog_and_no_control_covers_the_image(open_page):
    with run_review("images") as client:
        page = open_page(client, "a")
        measure_ruler(page, "5")
        button = page.get_by_role("button", name="Set scale").bounding_box()
        x, y = button["x"] + 10, button["y"] + 10
        page.keyboard.press("Escape")
        session = page.context.new_cdp_session(page)

        def tap_position(x, y):
            session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
            session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        for click_second_mark in (page.mouse.dblclick, tap_position):
            click_points(page, (20, 20))
            click_second_mark(x, y)
            expect(page.get_by_label("The two marks are")).to_be_focused()
            page.keyboard.press("Escape")

        page.mouse.wheel(0, -600)
        viewport = page.locator("#viewport").bounding_box()
        for offset in (230, 30):  # Along the bottom right corner.
            page.mouse.click(
                viewport["x"] + viewport["width"] - offset, viewport["y"] + viewport["height"] - 25
            )
        expect(page.locator("#scale-dialog")).to_be_visible()
    assert wait_for_row("a", scale_source="")


def test_vertical_ruler_accounts_for_the_pixel_aspect_ratio(open_page):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.PixelAspectRatio = pydicom.uid.VLPhotographicImageStorage, [2, 1]
    dataset.set_pixel_data(np.asarray(create_image(4, (400, 300))), "RGB", 8)
    dataset.save_as("images/scan.dcm", enforce_file_format=True, implicit_vr=False)
    with run_review("images") as client:
        page = open_page(client, "scan")
        page.keyboard.press("m")
        click_points(page, (30, 100), (30, 200))  # 100 pixel heights are 200 pixel widths.
        page.get_by_label("The two marks are").fill("5")
        page.keyboard.press("Enter")
        row = wait_for_row("scan", scale_source="manual")
        assert float(row["mm_per_pixel"]) == pytest.approx(5 / 200, rel=0.02)
