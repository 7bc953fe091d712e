"""What predictions.csv and lesions.csv keep of users' edits, and when they are appended to or rewritten."""

import codecs
import csv
import io
import shutil
from pathlib import Path

import pytest

from lesion_io.errors import DataError, UserError
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from tests.helpers.commands import read_rows
from tests.helpers.fake_predictor import FakePredictor, read_verified_rows, save_image
from tests.prediction_store.helpers import (
    OUTPUT,
    TABLE,
    add_column,
    read_cells,
    read_coco,
    read_files,
    run_predict,
    save_three_images,
    write_cells,
)

pytestmark = pytest.mark.usefixtures("in_process")


def save_as_spreadsheet(path, delimiter, encoding):
    """Sorts the rows, adds a column, and formats numbers and booleans as a spreadsheet does."""
    rows = sorted(read_rows(path), key=lambda row: row["file"], reverse=True)
    writer = csv.DictWriter(text := io.StringIO(), ["note", *rows[0]], delimiter=delimiter)
    writer.writeheader()
    for row in rows:
        cells = {"review": row["review"].upper(), "confidence": row["confidence"].replace(".", ",")}
        writer.writerow(row | cells | {"note": f"seen; {row['width']}, {row['area']}"})
    path.write_bytes(text.getvalue().encode(encoding))
    return {f"seen; {row['width']}, {row['area']}" for row in rows}


@pytest.mark.parametrize("has_database", [True, False])
@pytest.mark.parametrize("dialect", [(",", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16")])
def test_table_saved_by_a_spreadsheet_loses_nothing(dialect, has_database):
    save_three_images()
    run_predict(mm_per_pixel=0.5)
    before = read_verified_rows(OUTPUT)
    notes = save_as_spreadsheet(TABLE, *dialect)
    if not has_database:
        shutil.rmtree(OUTPUT / ".mcan")
    run_predict(save_image("new.png", 5))[0].check()
    after = read_verified_rows(OUTPUT)
    assert {after[mask].pop("note") for mask in before} == notes
    assert {mask: after[mask] for mask in before} == before
    run_predict(threshold=0.7)[0].check()
    assert {row["note"] for row in read_verified_rows(OUTPUT).values()} == notes | {""}


def test_user_columns_and_rows_come_back_as_typed():
    save_three_images()
    run_predict()
    add_column("change", ["-1.5", "=A1", "'-2"])
    add_column("change", ["007", " two\nlines ", "Müller"])
    add_column("status", ["mine", "", "+1"])
    add_column("", ["", "no heading", ""])
    add_column("empty", [""] * 3)
    rows = read_cells()
    rows += [["total", *[""] * (len(rows[0]) - 2), "=SUM(G2:G4)"], rows[1]]
    write_cells(rows, encoding="cp1252", delimiter=";")
    for threshold in (0.7, 0.5):
        run_predict(threshold=threshold)[0].check()
    assert read_cells() == rows and TABLE.read_bytes().startswith(codecs.BOM_UTF8)


def test_user_deletes_a_cell_a_column_and_a_row():
    save_three_images()
    run_predict()
    add_column("kept", ["1", "2", "3"]), add_column("deleted", ["x", "y", "z"])
    run_predict()
    header, first, _, third = (row[:-1] for row in read_cells())
    write_cells([header, [*first[:-1], ""], third])
    run_predict()
    assert [row[-1] for row in read_cells()] == ["kept", "", "2", "3"]


def test_spreadsheet_that_was_open_during_a_rename_still_matches_its_rows():
    save_three_images()
    run_predict()
    open_table = TABLE.read_bytes()
    Path("images/a.png").rename("images/arm.png")
    run_predict()
    save_image("images/a.jpg", 7)
    run_predict()
    TABLE.write_bytes(open_table)
    add_column("note", ["first", "second", "third"])
    run_predict()
    notes = {row["file"]: row["note"] for row in read_verified_rows(OUTPUT).values()}
    assert (len(notes), notes["images/arm.png"], notes["images/a.jpg"]) == (4, "first", "")


def test_file_names_stay_text_and_a_first_accent_adds_a_byte_order_mark():
    predictor = FakePredictor()
    predictor.predict(save_image("a;=1+1;b.jpg")).save(OUTPUT)
    for name in ("predictions.csv", "lesions.csv"):
        content = (OUTPUT / name).read_text()
        assert content.startswith("file,") and ";=" not in content
    predictor.predict(save_image("Müller.jpg", 1)).save(OUTPUT)
    add_column("note", ["first", "second"])
    PredictionDirectory(OUTPUT).export()
    assert [row["note"] for row in read_rows(TABLE)] == ["first", "second"]
    assert all(path.read_bytes().startswith(codecs.BOM_UTF8) for path in OUTPUT.glob("*.csv"))


def test_deleted_tables_are_written_again():
    save_three_images()
    run_predict()
    before = {path: path.read_bytes() for path in OUTPUT.glob("*.*") if path.is_file()}
    TABLE.unlink(), (OUTPUT / "lesions.csv").unlink()
    assert run_predict("images/a.png")[1] == 0 and before.items() <= read_files().items()


def test_edited_lesion_table_is_kept_under_another_name(caplog):
    save_three_images()
    run_predict()
    original = (path := OUTPUT / "lesions.csv").read_bytes()
    add_column("diagnosis", ["naevus"] * 3, path)
    edited = path.read_bytes()
    run_predict()
    assert (path.read_bytes(), (OUTPUT / "lesions.edited.csv").read_bytes()) == (original, edited)
    assert "lesions.edited.csv" in caplog.text


def test_unrelated_or_malformed_table_is_refused_and_left():
    save_three_images()
    run_predict()
    malformed = TABLE.read_text().replace("images/a.png", '"images/a.png').encode()
    for content, error, message in (
        (b"id,age\n1,2\n", UserError, "no `file`"),
        (malformed, DataError, "line 2"),
    ):
        TABLE.write_bytes(content)
        with pytest.raises(error, match=message):
            run_predict(threshold=0.7)
        assert TABLE.read_bytes() == content


def test_save_appends_what_a_rewrite_would_write():
    predictor, paths = FakePredictor(), [TABLE, OUTPUT / "lesions.csv", OUTPUT / "predictions.coco.json"]
    predictor.predict(save_image("0.png")).save(OUTPUT, save="coco")
    shutil.copytree(OUTPUT, "copy"), shutil.rmtree(OUTPUT), Path("copy").rename(OUTPUT)
    predictor.predict("0.png").save(OUTPUT)
    with paths[0].open("rb") as table, paths[1].open("rb") as lesions, paths[2].open("rb") as coco:
        for seed in range(1, 4):
            predictor.predict(save_image(f"{seed}.png", seed)).save(OUTPUT)
        appended = [file.read() for file in (table, lesions, coco)]  # An open file does not see a replacement.
    assert appended == [path.read_bytes() for path in paths]
    document = read_coco()
    for path in paths:
        path.unlink()
    PredictionDirectory(OUTPUT).export(create_coco=True)
    assert appended[:2] == [path.read_bytes() for path in paths[:2]]
    assert all(
        document[key] == read_coco()[key] and len(document[key]) == 4 for key in ("images", "annotations")
    )


def test_row_that_a_kill_cut_short_is_not_taken_for_a_users_row():
    run_predict(save_image("a.png"))
    PredictionDirectory(OUTPUT, defer_exports=True).add_prediction(
        FakePredictor().predict(save_image("b.png", 1))
    )
    TABLE.write_bytes(TABLE.read_bytes() + b"b.png,b_segm")
    run_predict("a.png")
    assert list(read_verified_rows(OUTPUT)) == ["a_segmentation.png", "b_segmentation.png"]


def test_outdated_spreadsheet_gives_no_cells_to_a_new_image_at_a_former_path():
    run_predict(save_image("images/a.png"))
    open_table = TABLE.read_bytes()
    Path("images/a.png").rename("images/arm.png")
    run_predict()
    run_predict(save_image("images/a.png", 7))
    TABLE.write_bytes(open_table)
    add_column("diagnosis", ["melanoma"])
    run_predict()
    diagnoses = {row["file"]: row["diagnosis"] for row in read_rows(TABLE)}
    assert diagnoses == {"images/arm.png": "melanoma", "images/a.png": ""}


@pytest.mark.parametrize(("cells", "expected"), [(["B", "C"], "A"), (["x", "y"], "")])
def test_hidden_row_keeps_its_cell_if_its_column_is_renamed_but_not_if_replaced(cells, expected):
    save_three_images()
    run_predict()
    add_column("note", ["A", "B", "C"])
    (OUTPUT / "a_segmentation.png").rename("a.away")
    PredictionDirectory(OUTPUT).refresh()
    write_cells([row[:-1] for row in read_cells()])
    add_column("comment", cells)
    PredictionDirectory(OUTPUT).refresh()
    Path("a.away").rename(OUTPUT / "a_segmentation.png")
    run_predict()
    assert [row[-1] for row in read_cells()] == ["comment", expected, *cells]


def test_table_without_one_of_our_columns_is_not_taken_for_an_earlier_releases():
    run_predict(save_image("a.png"))
    PredictionDirectory(OUTPUT).set_scale("a", 0.5)
    before = read_cells()
    write_cells([row[:-1] for row in before])
    shutil.rmtree(OUTPUT / ".mcan")
    run_predict("a.png")
    assert read_cells() == before


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_title_above_the_header_is_kept_as_a_user_row(delimiter):
    run_predict(save_image("a.png"))
    rows = read_cells()
    title = ["Study 1", *[""] * (len(rows[0]) - 1)]
    write_cells([title, *rows], delimiter=delimiter)
    run_predict("a.png")
    assert read_cells() == [*rows, title]
