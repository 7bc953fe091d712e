"""Directories that earlier releases wrote, and databases that are corrupt, deleted or too new."""

import contextlib
import json
import shutil
import sqlite3
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lesion_io.errors import UserError
from lesion_io.masks.binary_masks import compute_mask_checksum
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
    save_dicom,
    save_three_images,
)

pytestmark = pytest.mark.usefixtures("in_process")
COLUMNS_OF_0_2 = "file,mask,confidence,review,width,height,area,diameter,left,top,right,bottom,irregularity"


def extract_sample(release):
    with zipfile.ZipFile(Path(__file__).parents[1] / f"stored/predictions_{release}.zip") as archive:
        archive.extractall()
    return Path("predictions")


@pytest.fixture
def directory_0_2():
    """Release 0.2.0 wrote it with --input=photos --overlays, for three synthetic images."""
    return extract_sample("0.2.0")


@pytest.fixture
def directory_0_3():
    """Release 0.3.0 wrote it with FakePredictor, for synthetic images whose names say what was done to them.

    It has COCO and labelme files and two user columns. A shared scale is set for 96×72, and calibrated.dcm was
    given a scale of 1.5 over its own. old_name.jpg was corrected and then renamed to new_name.jpg, which gave
    it a second row.
    """
    return extract_sample("0.3.0")


def read_rows_by_name(directory):
    return {Path(row["file"]).stem: row for row in read_verified_rows(directory).values()}


def edit_json(path, edit):
    edit(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def test_0_2_directory_is_migrated_without_loss(directory_0_2):
    before, old_rows = read_files(directory_0_2), read_verified_rows(directory_0_2)
    run_predict(save_image("new.png"), output=directory_0_2)[0].check()
    rows = read_verified_rows(directory_0_2)
    assert (directory_0_2 / "predictions.csv").read_text().startswith(COLUMNS_OF_0_2 + ",")
    assert len(old_rows) == 3 and all(row.items() <= rows[mask].items() for mask, row in old_rows.items())
    assert all(path.read_bytes() == content for path, content in before.items() if path.suffix == ".png")


def test_user_column_whose_heading_a_later_release_took_is_renamed(directory_0_2):
    add_column("status", ["accepted"] * 3, directory_0_2 / "predictions.csv")
    run_predict("photos", output=directory_0_2)[0].check()
    cells = {(row["status"], row["your status"]) for row in read_verified_rows(directory_0_2).values()}
    assert cells == {("predicted", "accepted")}


@pytest.mark.parametrize("is_moved_first", [False, True])
def test_0_2_corrections_are_kept_and_other_masks_are_predicted_again(directory_0_2, is_moved_first):
    corrected = paint_mask(directory_0_2 / "a_segmentation.png")
    overlay = (directory_0_2 / "a_overlay.png").read_bytes()
    if not is_moved_first:
        run_predict(save_image("other/a.jpg", size=Image.open("photos/a.jpg").size), output=directory_0_2)[
            0
        ].check()
    Path("photos").rename("moved")
    summary, call_count = run_predict("moved", output=directory_0_2)
    assert (call_count, summary.corrected, summary.renamed) == (2, 1, {})
    assert len(read_verified_rows(directory_0_2)) == 4 - is_moved_first
    assert (directory_0_2 / "a_segmentation.png").read_bytes() == corrected
    assert is_moved_first or (directory_0_2 / "a_overlay.png").read_bytes() != overlay


def test_0_3_directory_is_migrated_without_loss(directory_0_3):
    before, old_rows = read_files(directory_0_3), read_rows_by_name(directory_0_3)
    assert run_predict("images", "other", output=directory_0_3)[1] == 0
    rows = read_rows_by_name(directory_0_3)
    assert rows.keys() == old_rows.keys() - {"old_name"}
    assert {name: (row["status"], row["mm_per_pixel"], row["scale_source"]) for name, row in rows.items()} == {
        "accepted": ("accepted", "0.1", "shared"),
        "corrected": ("corrected", "0.5", "manual"),
        "new_name": ("corrected", "0.1", "shared"),
        "Müller": ("predicted", "0.1", "shared"),
        "command": ("predicted", "0.3", "command"),
        "calibrated": ("predicted", "0.2", "dicom"),
        "placeholder": ("predicted", "", ""),
    }
    for name in ("accepted", "Müller", "command"):
        old_row = old_rows[name] | {"change": old_rows[name]["change"].lstrip("'"), "lesion_count": "1"}
        assert old_row.items() <= rows[name].items()
    assert rows["new_name"]["change"] == old_rows["old_name"]["change"].lstrip("'")
    assert {row["your lesion_count"] for row in rows.values()} == {"mine"}
    assert len(read_coco(directory_0_3)["images"]) == len(rows)
    unchanged = [
        path for path in before if path.suffix == ".png" or path.name in ("review.json", "accepted.json")
    ]
    assert all(path.read_bytes() == before[path] for path in unchanged if "old_name" not in path.name)


def test_0_3_directory_is_a_data_source_without_being_changed(directory_0_3):
    before, notes = read_files(directory_0_3), []
    pairs = list_reviewed_pairs(directory_0_3, notes)
    assert [image.id for image, _ in pairs] == ["accepted", "corrected", "new_name"]
    assert "old_name.jpg" in notes[0] and read_files(directory_0_3) == before
    with pytest.raises(OSError, match="read-only"):
        PredictionDirectory(directory_0_3, read_only=True).set_scale("accepted", 1)


@pytest.mark.parametrize("has_records", [True, False])
def test_reviewed_empty_mask_of_0_3_becomes_no_lesion(directory_0_3, has_records):
    names = ("accepted", "corrected")
    for name in names:
        Image.new("1", (96, 72)).save(directory_0_3 / f"{name}_segmentation.png")

    def update_checksums(document):
        for record in document["records"]:
            if record["name"] in names:
                record["mask_checksum"] = compute_mask_checksum(np.zeros((72, 96), bool)).replace("-", " ")

    edit_json(directory_0_3 / ".mcan/records.json", update_checksums)
    if not has_records:
        (directory_0_3 / ".mcan/records.json").unlink()
    PredictionDirectory(directory_0_3)
    rows = read_rows_by_name(directory_0_3)
    assert [rows[name]["status"] for name in (*names, "command")] == ["no_lesion", "no_lesion", "predicted"]


def test_0_3_commit_that_a_kill_interrupted_is_finished(directory_0_3):
    def edit_pending(document):
        for record in document["records"]:
            record["confidence"] = 0.25
            if record["name"] != "command":
                record["mask_file_checksum"] = "a mask that was never written"

    edit_json(
        Path(shutil.copy("predictions/.mcan/records.json", "predictions/.mcan/pending.json")), edit_pending
    )
    records = PredictionDirectory(directory_0_3).list_records()
    assert [record.name for record in records if record.confidence == 0.25] == ["command"]


@pytest.mark.parametrize("has_second_camera", [False, True])
def test_0_3_scale_for_all_sizes_measures_nothing_if_it_reached_several(
    directory_0_3, has_second_camera, caplog
):
    def apply_scale(document):
        for record in document["records"]:
            if record["name"] in ("calibrated", "command" if has_second_camera else ""):
                record["spacing"] = [0.1, 0.1]

    edit_json(directory_0_3 / ".mcan/records.json", apply_scale)
    edit_json(directory_0_3 / ".mcan/review.json", lambda document: document.update(scales={"any": 0.1}))
    directory = PredictionDirectory(directory_0_3)
    rows = read_rows_by_name(directory_0_3)
    assert (rows["calibrated"]["mm_per_pixel"], rows["corrected"]["mm_per_pixel"]) == ("0.2", "0.5")
    if has_second_camera:
        cells = {
            (rows[name]["mm_per_pixel"], rows[name]["scale_source"], rows[name]["area_mm2"])
            for name in ("accepted", "command")
        }
        assert cells == {("0.1", "unconfirmed", "")} and "images of 2 sizes" in caplog.text
        assert directory.set_shared_scale("accepted", 0.1).scale == (0.1, "shared")
    else:
        assert rows["accepted"]["scale_source"] == "shared" and not caplog.text


def test_corrupt_0_3_records_are_rebuilt_from_the_table(directory_0_3):
    (directory_0_3 / ".mcan/records.json").write_text("{")
    PredictionDirectory(directory_0_3)
    rows = read_rows_by_name(directory_0_3)
    assert [rows[name]["status"] for name in ("accepted", "corrected")] == ["accepted", "corrected"]
    assert float(rows["corrected"]["mm_per_pixel"]) == pytest.approx(0.5, rel=1e-4)
    assert rows["placeholder"]["area_mm2"] == ""


CORRUPTIONS = {
    "overwritten": lambda content: b"not a database" * 100,
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed pages": lambda content: content[:16384] + bytes(len(content) - 16384),
}


@pytest.mark.parametrize(
    ("corruption", "also_deleted"),
    [*((name, None) for name in CORRUPTIONS), ("empty", ".mcan/backup.sqlite"), ("empty", "predictions.csv")],
)
def test_corrupt_database_is_rebuilt_with_all_work(corruption, also_deleted, caplog):
    save_three_images(), save_dicom("images/scan.dcm", [0.1, 0.2], 3)
    run_predict(save="coco")
    directory = PredictionDirectory(OUTPUT)
    directory.accept("a", expected_checksum=directory.set_scale("a", 0.5).mask_checksum)
    directory.set_shared_scale("b", 0.1)
    paint_mask(OUTPUT / "b_segmentation.png"), add_column("note", ["-1", "", "é", "4"])
    run_predict()
    if also_deleted != "predictions.csv":  # The backup lacks a record that was only appended.
        FakePredictor().predict(save_image("images/z.png", 4), mm_per_pixel=0.3).save(OUTPUT)
    before = read_verified_rows(OUTPUT)

    DATABASE.write_bytes(CORRUPTIONS[corruption](DATABASE.read_bytes()))
    if also_deleted:
        (OUTPUT / also_deleted).unlink()
    run_predict()[0].check()
    assert read_verified_rows(OUTPUT) == before and len(read_coco()["images"]) == len(before)
    assert "rebuilt" in caplog.text and "elete" not in caplog.text
    assert directory.get_record("b").status == "corrected"  # An object from before the rebuild still works.


def test_newer_schema_is_refused_and_left():
    run_predict(save_image("a.png"))
    with contextlib.closing(sqlite3.connect(DATABASE)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        connection.execute("PRAGMA user_version = 2")
    before = read_files()
    with pytest.raises(UserError, match="newer release"):
        run_predict("a.png", threshold=0.7)
    assert read_files() == before


def test_database_with_a_corrupt_column_name_is_rebuilt():
    run_predict(save_image("a.png"), mm_per_pixel=0.5)
    before = read_verified_rows(OUTPUT)
    DATABASE.write_bytes(DATABASE.read_bytes().replace(b"predicted_review INT", b"predicted_reviex INT"))
    run_predict("a.png")[0].check()
    assert read_verified_rows(OUTPUT) == before


def test_mask_that_was_unreadable_during_a_rebuild_gets_its_status_back():
    run_predict(save_image("a.png"))
    paint_mask(mask_path := OUTPUT / "a_segmentation.png")
    run_predict("a.png")
    before = read_verified_rows(OUTPUT)
    mask_path.symlink_to(mask_path.rename("a.away").absolute())
    DATABASE.unlink()
    assert PredictionDirectory(OUTPUT).get_record("a").status == "unreadable"
    Path("a.away").replace(mask_path)
    run_predict("a.png")[0].check()
    assert read_verified_rows(OUTPUT) == before
