"""The status no_lesion, the removal of images, and the paged listing of records."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lesion_io.errors import UserError
from mcan_jax.prediction_store import change_feed
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from mcan_jax.prediction_store.reviewed_pairs import list_reviewed_pairs
from tests.helpers.fake_predictor import FakePredictor, read_verified_rows, save_image
from tests.prediction_store.helpers import (
    DATABASE,
    OUTPUT,
    add_column,
    paint_mask,
    read_coco,
    read_files,
    run_predict,
    save_three_images,
)

pytestmark = pytest.mark.usefixtures("in_process")
EMPTY_MASK = np.zeros((72, 96), bool)


def read_statuses():
    return [row["status"] for row in read_verified_rows(OUTPUT).values()]


def read_outputs():
    return {path: content for path, content in read_files().items() if ".mcan" not in path.parts}


def test_reviewed_empty_mask_is_no_lesion_in_every_output_and_after_a_rebuild():
    save_image("images/a.png")
    for name, gray in (("b", 250), ("c", 251)):
        Image.new("RGB", (96, 72), (gray,) * 3).save(f"images/{name}.png")
    run_predict(save="coco")
    directory = PredictionDirectory(OUTPUT)
    outlined, empty, _ = directory.list_records()
    directory.correct("a", EMPTY_MASK, expected_checksum=outlined.mask_checksum)
    directory.accept("b", expected_checksum=empty.mask_checksum)
    expected = ["no_lesion", "no_lesion", "predicted"]
    assert read_statuses() == [image["status"] for image in read_coco()["images"]] == expected
    assert [image.id for image, _ in list_reviewed_pairs(OUTPUT, [])] == ["a", "b"]
    assert [record.is_corrected for record in directory.list_records()] == [True, False, False]

    shutil.rmtree(OUTPUT / ".mcan")
    assert run_predict(threshold=0.7)[1] == 1 and read_statuses() == expected
    assert [record.is_corrected for record in directory.list_records()] == [True, False, False]
    run_predict(shutil.copyfile("images/a.png", "copy.png"))
    assert directory.get_record("copy").status == "no_lesion"
    assert directory.correct("b", EMPTY_MASK, expected_checksum="", accept=False).status == "predicted"


def test_mask_that_an_image_editor_empties_is_no_lesion_until_it_is_painted():
    run_predict(save_image("images/a.png"))
    Image.fromarray(EMPTY_MASK).save(OUTPUT / "a_segmentation.png")
    assert run_predict()[1] == 0 and read_statuses() == ["no_lesion"]
    paint_mask(OUTPUT / "a_segmentation.png")
    assert run_predict()[1] == 0 and read_statuses() == ["corrected"]


def test_removed_image_stays_removed_and_is_restored_with_all_its_work():
    save_three_images()
    run_predict(save="coco,crops,labelme")
    paint_mask(OUTPUT / "a_segmentation.png")
    add_column("note", ["x", "y", "z"])
    directory = PredictionDirectory(OUTPUT)
    directory.set_scale("a", 0.5)
    outputs, images = read_outputs(), read_files(Path("images"))
    record = directory.remove_image("a")
    assert directory.remove_image(record.id) == record  # A retry.

    DATABASE.unlink()
    summary, call_count = run_predict(save="coco,crops,labelme")
    assert (call_count, summary.kept, summary.problems) == (0, 2, [])
    assert len(read_statuses()) == len(read_coco()["images"]) == 2 and not list(OUTPUT.glob("a[._]*"))
    assert read_files(Path("images")) == images
    assert directory.restore_image(record.id).status == "corrected" and read_outputs() == outputs


def test_removed_image_follows_a_move_and_yields_its_name():
    run_predict(save_image("images/a.png"))
    corrected = paint_mask(OUTPUT / "a_segmentation.png")
    record = PredictionDirectory(OUTPUT).remove_image("a")
    Path("images/a.png").rename("moved.png")
    assert run_predict("moved.png", save_image("other/a.png", 1))[1] == 1
    assert list(read_verified_rows(OUTPUT)) == ["a_segmentation.png"]
    path = FakePredictor().predict("moved.png").save(OUTPUT)  # Saving it explicitly restores it.
    assert path.name == f"a-{record.image_checksum[:8]}_segmentation.png" and path.read_bytes() == corrected
    assert read_statuses() == ["corrected", "predicted"]


def test_restoring_never_overwrites_a_users_file():
    run_predict(save_image("images/a.png"))
    directory = PredictionDirectory(OUTPUT)
    record = directory.remove_image("a")
    for name in ("a", f"a-{record.image_checksum[:8]}"):
        (OUTPUT / f"{name}_segmentation.png").write_text("mine")
    with pytest.raises(UserError, match=r"a_segmentation\.png is taken"):
        directory.restore_image(record.id)
    assert directory.get_record(record.id) == record


def test_full_listing_has_pages_by_confidence_and_misses_no_concurrent_change(monkeypatch):
    monkeypatch.setattr(change_feed, "FIRST_PAGE_SIZE", 1)
    monkeypatch.setattr(change_feed, "PAGE_SIZE", 2)
    for index in range(5):
        save_image(f"images/{index}.png", index % 3)  # Some confidences are equal.
    run_predict()
    directory = PredictionDirectory(OUTPUT)
    changes = directory.list_changes()
    (first,) = records = list(changes.records)
    directory.set_scale(first.id, 0.5)
    while changes.has_more:
        changes = directory.list_changes(changes.version)
        assert not changes.is_reset
        records += changes.records
    expected = sorted(directory.list_records(), key=lambda record: record.confidence)
    assert [record.id for record in records] == [record.id for record in expected]
    assert directory.list_changes(changes.version).records == [directory.get_record(first.id)]
