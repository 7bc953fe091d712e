"""The review's routes, and their effects on disk. test_review_page.py tests the page."""

import io
import json
import os
import shutil
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mcan_jax.prediction_store.bulk_prediction import predict_all
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from mcan_jax.server.review import export_worker, image_repository
from mcan_jax.server.review.upload_files import select_image_paths
from tests.helpers.commands import read_rows
from tests.helpers.fake_predictor import create_image, read_verified_rows, save_image
from tests.helpers.servers import (
    SQUARE,
    create_predictor,
    create_two_lesion_image,
    encode_png,
    read_saved_mask,
    run_review,
    wait_for_row,
    wait_until,
)

TABLE = Path("predictions/predictions.csv")


@pytest.fixture(autouse=True)
def input_images(in_process):
    for seed, name in enumerate("abc"):
        save_image(f"images/{name}.png", seed)


@pytest.fixture
def no_background_export(monkeypatch):
    monkeypatch.setattr(export_worker, "MIN_INTERVAL_SECONDS", 600)


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def predict_images(gray_threshold=128):
    return predict_all(create_predictor(gray_threshold), [Path("images")], Path("predictions")).check()


def test_review_matches_predict_mode_and_keeps_another_models_masks():
    with run_review("images") as client:
        client.get_state()
    assert predict_images().written == 0
    predict_images(gray_threshold=100)
    original_mask = read_saved_mask("a")
    with run_review("images") as client:
        client.get_state()
    assert np.array_equal(read_saved_mask("a"), original_mask)
    with run_review("images", model="other") as client:
        client.get_state()
    assert read_saved_mask("a").sum() > original_mask.sum()


def test_undoing_a_correction_restores_the_predicted_file():
    with run_review("images") as client:
        image, path = client.get_images()["a"], Path("predictions/a_segmentation.png")
        content, row = path.read_bytes(), wait_for_row("a")
        initial_shape = {"kind": "saved", "runs": client.get(f"/api/images/{image['id']}").json()["runs"]}
        corrected = client.post_edit(image, "correct", shapes=[SQUARE]).json()
        assert wait_for_row("a", status="corrected")["area"] == "400"
        undone = client.post_edit(corrected, "correct", shapes=[initial_shape]).json()
        assert (path.read_bytes(), wait_for_row("a", status="predicted")) == (content, row)
        client.post_edit(undone, "accept")
        assert wait_for_row("a", status="accepted") and path.read_bytes() == content


def test_stale_edits_and_predictions_do_not_overwrite_a_correction():
    with run_review("images") as client:
        a, b, _ = client.get_images().values()
        assert client.post_edit(a, "correct", shapes=[SQUARE]).ok
        assert client.post_edit(a, "correct", shapes=[SQUARE]).ok  # A retry after a lost response.
        assert client.post_edit(a, "correct", shapes=[]).status_code == 409
        assert client.post_edit(a, "accept").status_code == 409
        predict_images(gray_threshold=100)
        assert read_saved_mask("a").sum() == 400
        assert client.post_edit(b, "accept").status_code == 409  # The new mask has not been displayed.
        assert client.get_images()["b"]["checksum"] != b["checksum"]


def test_edits_and_polls_neither_list_all_records_nor_export(no_background_export, monkeypatch):
    predict_images()
    table_before = TABLE.read_bytes()
    with run_review("images") as client, monkeypatch.context() as patch:
        cursor, image = client.get_state()["cursor"], client.get_images()["a"]
        patch.setattr(PredictionDirectory, "list_records", None)  # Any call raises TypeError.
        assert client.get_state(cursor)["changes"]["images"] == []
        assert client.post_edit(image, "correct", shapes=[SQUARE]).ok
        assert client.post("/api/images", files={"file": ("d.png", encode_png(create_image(9)))}).ok
        changes = client.get_state(cursor)["changes"]
        assert not changes["isSnapshot"] and sorted(image["name"] for image in changes["images"]) == ["a", "d"]
        assert TABLE.read_bytes() == table_before
    rows = read_verified_rows("predictions")  # Exported at shutdown.
    assert len(rows) == 4 and rows["a_segmentation.png"]["status"] == "corrected"


def test_cursor_of_another_session_returns_a_snapshot():
    with run_review("images") as client:
        cursor = client.get_state()["cursor"]
    with run_review() as client:
        changes = client.get_state(cursor)["changes"]
    assert (changes["isSnapshot"], changes["images"], len(changes["hiddenRecordIds"])) == (True, [], 3)


def test_failed_export_is_reported_and_retried(monkeypatch):
    def raise_permission_error(directory):
        raise PermissionError("predictions.csv is locked")

    with run_review("images") as client:
        image = client.get_images()["a"]
        with monkeypatch.context() as patch:
            patch.setattr(PredictionDirectory, "export", raise_permission_error)
            assert "is locked" in wait_until(lambda: client.get_state()["errors"])[0]
            assert client.post_edit(image, "accept").ok
            assert b"accepted" in client.get("/download/table").content
        wait_for_row("a", status="accepted")
        wait_until(lambda: not client.get_state()["errors"])


def test_uploads_stay_in_the_output_directory_under_any_name():
    names = ["../../up.png", "/top.png", "C:\\x\\same.png", "same.png", "..", "é" * 200 + ".png", "a<b>.png"]
    with run_review() as client:
        for seed, name in enumerate(names):
            for _ in range(2):
                assert client.post("/api/images", files={"file": (name, encode_png(create_image(seed)))}).ok
        assert client.post("/api/images", files={"file": ("bad.jpg", b"bad")}).status_code == 422
    assert list_names(".") == ["images", "predictions"]
    assert len(list_names("predictions/added-photos")) == len(read_verified_rows("predictions")) == len(names)
    with run_review() as client:
        assert len(client.get_images()) == len(names)


def test_images_outside_the_inputs_are_unreachable():
    predict_images()
    with run_review("images") as client:
        image = client.get_images()["a"]
    save_image("others/d.png", 7)
    with run_review("others") as client:
        assert list(client.get_images()) == ["d"]
        assert len(client.get_state()["changes"]["hiddenRecordIds"]) == 3
        for image_id in (image["id"], "..%2Fa", "9" * 30):
            assert client.get(f"/api/images/{image_id}/jpeg").status_code == 404
        assert client.get("/page/..%2Fapp.py").status_code == 404
        assert client.post_edit(image, "accept").status_code == 404


def test_image_id_is_invalid_in_another_prediction_directory():
    with run_review("images/a.png") as client:
        image = client.get_images()["a"]
    shutil.rmtree("predictions")
    with run_review("images/b.png") as client:
        client.get_state()
        assert client.post_edit(image, "correct", shapes=[SQUARE]).status_code == 404


@pytest.mark.parametrize("link_input", [os.symlink, shutil.copyfile])
def test_link_or_copy_of_an_image_outside_the_inputs_is_visible(link_input):
    predict_images()
    Path("others").mkdir()
    link_input(Path("images/a.png").absolute(), "others/a.png")
    with run_review("others") as client:
        (image,) = client.get_images().values()
        assert client.get(f"/api/images/{image['id']}/jpeg").ok


def test_moved_and_renamed_images_keep_their_correction_and_scale():
    with run_review("images") as client:
        image = client.get_images()["a"]
        client.post_edit(image, "correct", shapes=[SQUARE])
        client.post_edit(image, "set-scale", pixels=10, millimeters=5, scope="image")
    Path("images").rename("moved")
    Path("moved/a.png").rename("moved/renamed.png")
    with run_review("moved") as client:
        images = client.get_images()
        assert list(images) == ["b", "c", "renamed"] and not client.get_state()["changes"]["hiddenRecordIds"]
        assert [images["renamed"][field] for field in ("id", "status", "mmPerPixel")] == [
            image["id"],
            "corrected",
            0.5,
        ]
    assert len(read_verified_rows("predictions")) == 3 and read_saved_mask("renamed").sum() == 400


@pytest.mark.parametrize(
    ("change_file", "image_status"), [(Path.unlink, "missing"), (lambda path: save_image(path, 9), "changed")]
)
def test_image_that_changes_during_a_review_is_hidden_and_marked(change_file, image_status):
    with run_review("images") as client:
        image, cursor = client.get_images()["a"], client.get_state()["cursor"]
        change_file(Path("images/a.png"))
        assert client.get(f"/api/images/{image['id']}/jpeg").status_code == 422
        assert len(client.get_state(cursor)["changes"]["hiddenRecordIds"]) == 1
        assert client.post_edit(image, "accept").status_code == 404
        assert len(client.get("/download/coco").json()["images"]) == 2
        assert wait_for_row("a", image_status=image_status)


def test_briefly_missing_image_becomes_visible_again():
    with run_review("images") as client:
        image = client.get_images()["a"]
        Path("images").rename("unmounted")
        assert client.get(f"/api/images/{image['id']}/thumbnail").status_code == 422
        assert "a" not in client.get_images()
        Path("unmounted").rename("images")
        assert client.get_images()["a"] == image


def test_briefly_missing_mask_becomes_visible_again():
    with run_review("images") as client:
        image, path = client.get_images()["a"], Path("predictions/a_segmentation.png")
        cursor = client.get_state()["cursor"]
        path.rename("moved.png")
        assert not client.get(f"/api/images/{image['id']}").ok
        state = client.get_state(cursor)
        assert len(state["changes"]["deletedRecordIds"]) == 1
        Path("moved.png").rename(path)
        assert client.get_state(state["cursor"])["changes"]["images"] == [image]


def test_review_serves_existing_records_while_the_inputs_are_being_listed(monkeypatch):
    predict_images()
    may_list, list_images = threading.Event(), image_repository.list_images
    monkeypatch.setattr(image_repository, "LISTING_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(
        image_repository,
        "list_images",
        lambda *args, **kwargs: may_list.wait(60) and list_images(*args, **kwargs),
    )
    save_image("images/d.png", 3)
    with run_review("images") as client:
        state = client.get("/api/state").json()
        may_list.set()
        assert state["isBusy"] and len(state["changes"]["images"]) == 3
        assert len(client.get_images()) == 4


def test_upload_of_an_existing_image_adds_nothing_but_restores_a_removed_one():
    def upload_copy():
        return client.post("/api/images?name=copy.png", data=Path("images/a.png").read_bytes()).json()

    with run_review("images") as client:
        image = client.get_images()["a"]
        assert upload_copy() == image | {"isDuplicate": True}
        assert client.post_edit(image, "remove").ok and client.get_images()["a"]["isRemoved"]
        assert upload_copy() == image | {"isDuplicate": False}
    assert len(read_verified_rows("predictions")) == 3 and not Path("predictions/added-photos").exists()


def test_masks_and_other_files_of_a_dropped_directory_are_not_selected():
    images = ["d/a.jpg", "d/images/b.JPG", "d/1.2.840.7", "d/IM0001", "d/mole_crop.png", "notes.txt"]
    others = ["d/a_mask.png", "d/a_crop.png", "d/masks/b.png", "d/c_segmentation.png", "d/t.csv", "d/DICOMDIR"]
    assert select_image_paths(images + others) == [True] * len(images) + [False] * len(others)


def test_corrupt_changed_missing_and_non_utf8_files_do_not_stop_the_review():
    predict_images()
    Path("images/a.png").unlink()
    save_image("images/b.png", 9)
    save_image(os.fsdecode(b"images/caf\xe9.png"), 8)
    Path("images/bad.jpg").write_bytes(b"bad")
    Image.new("1", (5, 5)).save("predictions/c_segmentation.png")
    with run_review("images") as client:
        state, images = client.get_state(), client.get_images()
        assert (len(images), len(state["changes"]["hiddenRecordIds"]), len(state["errors"])) == (3, 2, 2)
        assert "is 5×5" in client.get(f"/api/images/{images['c']['id']}").json()["detail"]
        assert all(client.get(f"/api/images/{image['id']}/thumbnail").ok for image in images.values())
        assert client.get("/download/masks").ok and client.get("/download/coco").ok


def test_jpeg_is_exif_transposed_at_full_size_without_metadata():
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "A patient's name"
    save_image("images/rotated.jpg", exif=exif)
    with run_review("images") as client:
        content = client.get(f"/api/images/{client.get_images()['rotated']['id']}/jpeg").content
    assert Image.open(io.BytesIO(content)).size == (72, 96) and b"patient" not in content


def test_details_count_the_lesions_and_measure_the_largest():
    create_two_lesion_image().save("images/two.png")
    with run_review("images") as client:
        image = client.get_images()["two"]
        details = client.get(f"/api/images/{image['id']}").json()
        assert [lesion["isInMask"] for lesion in details["lesions"]] == [True, False]
        small_square = SQUARE | {"points": [[300, 200], [309, 200], [309, 209], [300, 209]]}
        details = client.post_edit(image, "correct", shapes=[SQUARE, small_square]).json()
    assert [(lesion["area"], lesion["isInMask"]) for lesion in details["lesions"]] == [(400, True), (100, True)]
    assert details["properties"]["area"] == 500
    assert details["properties"]["diameter"] == pytest.approx(20 * 2**0.5, abs=1.5)


def test_downloads_include_the_latest_correction(no_background_export):
    with run_review("images") as client:
        client.post_edit(client.get_images()["a"], "correct", shapes=[SQUARE])
        table, lesions, masks, coco = (
            client.get(f"/download/{kind}").content for kind in ("table", "lesions", "masks", "coco")
        )
    assert table == TABLE.read_bytes() and lesions == Path("predictions/lesions.csv").read_bytes()
    assert {row["status"]: row["area"] for row in read_rows(Path("predictions/lesions.csv"))}[
        "corrected"
    ] == "400"
    archive = zipfile.ZipFile(io.BytesIO(masks))
    assert len(archive.namelist()) == 5
    assert all(archive.read(name) == Path("predictions", name).read_bytes() for name in archive.namelist())
    assert [each["area"] for each in json.loads(coco)["annotations"] if each["status"] == "corrected"] == [400]
