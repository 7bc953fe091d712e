"""The gallery, uploads and downloads in Chromium, and their effects on disk."""

import csv
import io
import json
import zipfile
from pathlib import Path

import pytest

from mcan_jax.prediction_store import change_feed, record_queries
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from mcan_jax.prediction_store.record_store import RecordStore
from mcan_jax.server.review.prediction_worker import PredictionWorker
from tests.helpers.editor_page import expect, read_statuses, wait_for_state
from tests.helpers.fake_predictor import save_image
from tests.helpers.servers import SQUARE, read_saved_mask, run_review, wait_for_row

pytestmark = pytest.mark.slow
UPLOAD_DIRECTORY = Path("predictions/added-photos")
COPY_COUNT = 300


def add_record_copies(name):
    """Adds records "mole 0", "mole 1" and so on, which share the image and the mask of `name`."""
    original = PredictionDirectory("predictions").get_record(name)
    with RecordStore(Path("predictions")).database.write() as connection:
        revision = record_queries.increment_revision(connection)
        for index in range(COPY_COUNT):
            record = original._replace(id=0, name=f"mole {index}")
            Path("predictions", record.mask).hardlink_to(Path("predictions", original.mask))
            record_queries.save_record(connection, record, revision)


def get_tile(page, name):
    return page.locator(".tile").filter(has=page.get_by_title(name, exact=True))


def click_filter(page, name):
    page.locator("#filters").get_by_role("button", name=name).click()


def read_scroll_top(page):
    return page.locator("main").evaluate("(main) => main.scrollTop")


def list_uploads():
    return sorted(path.name for path in UPLOAD_DIRECTORY.iterdir())


def drop_paths(page, *paths):
    """Drops real files and directories, which a script in the page cannot create."""
    data = {"items": [], "files": [str(Path(path).absolute()) for path in paths], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 200, "y": 200, "data": data})


def test_long_gallery_is_searched_and_sorted_and_keeps_its_position_and_focus(open_page, monkeypatch):
    monkeypatch.setattr(change_feed, "FIRST_PAGE_SIZE", 20)
    monkeypatch.setattr(change_feed, "PAGE_SIZE", 150)
    save_image("images/Müller arm.png", 7)
    with run_review("images") as client:
        client.get_state()
        add_record_copies("a")
        page = open_page(client, path="/#gallery")
        names, focused_name = page.locator(".tile strong"), page.locator(".tile:focus-within strong")
        expect(page.locator("#result-count")).to_have_text(f"{COPY_COUNT + 4} images")
        assert names.count() < 40
        page.keyboard.press("Control+f")
        page.keyboard.type("ARM muller.png")
        expect(names).to_have_text(["Müller arm"])
        page.get_by_label("Search by name").fill("mole")
        page.get_by_label("Order").select_option("Last added first")
        expect(names.first).to_have_text(f"mole {COPY_COUNT - 1}")
        page.get_by_label("Order").select_option("By name")
        click_filter(page, "To review")

        get_tile(page, "mole 0").get_by_role("link").focus()
        for key in ["ArrowDown"] * 12 + ["Tab"] * 2 * 14:  # A row has 4 tiles, and a tile has 2 tab stops.
            page.keyboard.press(key)
        expect(focused_name).to_have_text("mole 62")
        expect(focused_name).to_be_in_viewport()
        scroll_top = read_scroll_top(page)
        page.keyboard.press("Enter")
        wait_for_state(page, "ready")
        page.keyboard.press("n")
        expect(page.locator("#name")).to_have_text("mole 0")
        page.keyboard.press("g")
        for _ in range(2):
            expect(page.locator("#result-count")).to_have_text(f"{COPY_COUNT - 1} images")
            expect(get_tile(page, "mole 63")).to_be_in_viewport()
            assert read_scroll_top(page) == scroll_top
            page.reload()
        click_filter(page, "No lesion")
        expect(names).to_have_text(["mole 62"])
        assert wait_for_row("mole 62", status="no_lesion") and not read_saved_mask("mole 62").any()


def test_removed_image_keeps_its_file_and_its_correction(open_page):
    with run_review("images") as client:
        client.post_edit(client.get_images()["a"], "correct", shapes=[SQUARE])
        page = open_page(client, path="/#gallery")
        page.get_by_label("Order").select_option("By name")
        page.get_by_label("Remove a").dblclick(delay=200)
        expect(page.locator(".tile strong")).to_have_text(["b", "c"])
        expect(page.locator(".tile:focus-within strong")).to_have_text("b")
    assert read_statuses() == {"b": "predicted", "c": "predicted"}
    assert Path("images/a.png").exists() and not Path("predictions/a_segmentation.png").exists()
    with run_review("images") as client:
        client.get_state()
        page = open_page(client, path="/#gallery")
        expect(page.locator(".tile")).to_have_count(2)
        click_filter(page, "Removed")
        page.get_by_label("Restore a").click()
        assert wait_for_row("a", status="corrected", area="400")


def test_reload_during_uploads_warns_and_lists_the_unsent_files(open_page):
    Path("bad.jpg").write_bytes(b"bad")
    with run_review() as client:
        page, dialog_types = open_page(client, path="/#gallery"), []
        page.on("dialog", lambda dialog: dialog_types.append(dialog.type))
        page.get_by_text("Drop images").click()  # A page may warn only after a user's input.
        page.locator("#file-picker").set_input_files(["images/a.png", "bad.jpg"])
        expect(page.locator("#notifications")).to_contain_text("Added 1 image. Could not be used: 1.")
        page.route("**/api/images?*", lambda route: None)
        page.locator("#file-picker").set_input_files(["images/b.png", "images/c.png"])
        expect(page.locator("#progress-text")).to_contain_text("adding 2…")
        page.reload()
        page.unroute_all(behavior="ignoreErrors")
        errors = page.locator("#file-errors li")
        expect(errors).to_contain_text(["bad.jpg: The image", "b.png: The page was left", "c.png: The page"])
        assert dialog_types == ["beforeunload"]

        page.locator("#file-picker").set_input_files([f"images/{name}.png" for name in "abc"])
        expect(page.locator("#notifications")).to_have_text("Added 2 images. Already here: 1.")
        get_tile(page, "a").click()
        expect(page.locator("#unusable-files")).to_have_text("1 file could not be used")
    assert list_uploads() == ["a.png", "b.png", "c.png"] and len(read_statuses()) == 3


def test_image_added_while_the_server_is_down_is_sent_after_its_restart(open_page):
    with run_review() as client:
        page = open_page(client)
        expect(page.locator("#welcome")).to_be_visible()
    page.locator("#file-picker").set_input_files("images/a.png")
    expect(page.locator("#error-banner")).to_contain_text("1 file will be added then")
    with run_review(port=client.port):
        expect(page.locator("#name")).to_have_text("a")
    assert (UPLOAD_DIRECTORY / "a.png").read_bytes() == Path("images/a.png").read_bytes()


def test_dropped_directory_adds_each_new_image_once_under_its_own_name(open_page):
    long_name = f"left {'x' * 200} 0042"
    for seed, name in enumerate(['Dr. "A" 1.5 cm', long_name, "d", "d_mask", "masks/d"], start=10):
        save_image(f"visit/{name}.png", seed)
    Path("visit/notes.txt").write_text("Not an image")
    for source, name in (("images/a.png", "known"), ("visit/d.png", "d_copy")):
        Path(f"visit/{name}.png").write_bytes(Path(source).read_bytes())
    with run_review("images") as client:
        client.get_state()
        page = open_page(client, path="/#gallery")
        expect(page.locator(".tile")).to_have_count(3)
        drop_paths(page, "visit")
        expected = "Added 3 images. Already here: 2. Masks and other files left out: 3."
        expect(page.locator("#notifications")).to_have_text(expected)
        page.set_viewport_size({"width": 320, "height": 640})
        page.get_by_label("Search by name").fill("left")
        expect(page.locator(".tile strong span").last).to_be_in_viewport(ratio=1)
        assert page.locator("main").evaluate("(main) => main.scrollWidth") == 320
    quoted, copied, shortened = list_uploads()
    assert quoted == 'visit_Dr. "A" 1.5 cm.png' and copied in ("visit_d.png", "visit_d_copy.png")
    assert shortened.startswith("visit_left x") and shortened.endswith("x 0042.png") and "x…x" in shortened
    assert len(read_statuses()) == 6


def test_downloads_warn_during_prediction_and_can_be_limited_to_reviewed_images(open_page, monkeypatch):
    def download_file(title):
        with page.expect_download() as download:
            page.locator("#downloads").get_by_text(title, exact=True).click()
        return Path(download.value.path()).read_bytes()

    with run_review("images") as client:
        client.post_edit(client.get_images()["b"], "correct", shapes=[])
        page = open_page(client, path="/#gallery")
        page.get_by_role("button", name="Download").click()
        with monkeypatch.context() as patch:
            patch.setattr(PredictionWorker, "pending_count", 7)
            expect(page.locator("#download-warning")).to_contain_text("still running, with 7 images to go")
        expect(page.locator("#download-warning")).to_be_hidden()
        assert download_file("Table") == Path("predictions/predictions.csv").read_bytes()
        page.get_by_label("Only reviewed images").check()
        rows = csv.DictReader(io.StringIO(download_file("Table").decode()))
        assert [(row["mask"], row["status"]) for row in rows] == [("b_segmentation.png", "no_lesion")]
        assert len(download_file("Lesions").splitlines()) == 1
        assert [image["status"] for image in json.loads(download_file("COCO"))["images"]] == ["no_lesion"]
        assert zipfile.ZipFile(io.BytesIO(download_file("Masks"))).namelist()[2:] == ["b_segmentation.png"]
