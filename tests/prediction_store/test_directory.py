"""What a prediction directory keeps through reruns, corrections, and changes to its images and masks."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from lesion_io.errors import DataError, UserError
from mcan_jax.prediction_store import consistency_check
from mcan_jax.prediction_store.bulk_prediction import predict_all
from mcan_jax.prediction_store.image_matching import ImageMatcher
from mcan_jax.prediction_store.prediction_directory import MaskChangedError, PredictionDirectory
from mcan_jax.prediction_store.reviewed_pairs import list_reviewed_pairs
from tests.helpers.commands import read_rows
from tests.helpers.fake_predictor import FakePredictor, read_verified_rows, save_image
from tests.prediction_store.helpers import (
    OUTPUT,
    TABLE,
    add_column,
    paint_mask,
    read_coco,
    read_files,
    run_predict,
    save_three_images,
)

pytestmark = pytest.mark.usefixtures("in_process")


def read_column(column):
    return [row[column] for row in read_verified_rows(OUTPUT).values()]


def accept_mask(name):
    directory = PredictionDirectory(OUTPUT)
    return directory.accept(name, expected_checksum=directory.get_record(name).mask_checksum)


def test_two_patients_images_with_one_name_keep_separate_masks(monkeypatch, tmp_path):
    for _ in range(2):
        for seed, patient in enumerate(("ann", "bob")):
            monkeypatch.chdir(save_image(tmp_path / patient / "IMG_0001.jpg", seed).parent)
            summary, _ = run_predict(".", output=tmp_path / "out")
    first, second = read_verified_rows(tmp_path / "out").values()
    assert first["mask"] == "IMG_0001_segmentation.png" and first["area"] != second["area"]
    assert (summary.written, summary.kept) == (0, 1) and f"{second['mask']} for IMG_0001.jpg" in str(summary)
    assert first["image_status"] == second["image_status"] == "present"


def test_name_conflicts_in_one_command_and_a_reused_path_keep_separate_masks():
    save_image("images/SAME.jpg", 0), save_image("images/same.png", 1)
    assert run_predict()[0].check().written == 2
    save_image("images/SAME.jpg", 2)
    assert run_predict()[0].written == 1
    assert len(set(read_column("area"))) == 3
    assert read_column("image_status") == ["changed", "present", "present"]


def test_rerun_makes_only_missing_or_outdated_outputs():
    save_three_images()
    assert run_predict()[1] == 3
    before = read_files()
    assert run_predict()[1] == run_predict(Path("images").absolute())[1] == 0 and read_files() == before
    (OUTPUT / "b_segmentation.png").unlink()
    assert run_predict()[1] == 1
    assert run_predict(save="overlays,crops,labelme,coco", mm_per_pixel=0.1)[1] == 0
    Path("images").rename("moved")
    assert run_predict("moved")[1] == 0
    assert all(file.startswith("moved/") for file in read_column("file"))
    assert "../moved/a.png" in (OUTPUT / "a.json").read_text()

    before = read_files()
    assert run_predict("moved", threshold=0.7)[1] == 3 and len(read_verified_rows(OUTPUT)) == 3
    unchanged = {path.name for path, content in read_files().items() if content == before[path]}
    assert unchanged <= {"lock", "export.lock"}


@pytest.mark.parametrize("rerun_on", ["images", "images/more"])
def test_temporarily_missing_masks_keep_their_records(rerun_on):
    save_three_images()
    run_predict()
    accept_mask("a"), PredictionDirectory(OUTPUT).set_scale("a", 0.5), paint_mask(OUTPUT / "b_segmentation.png")
    add_column("note", ["first", "second", "third"])
    run_predict()
    before = read_verified_rows(OUTPUT)

    for name in "ab":
        (OUTPUT / f"{name}_segmentation.png").rename(f"{name}.away")
    run_predict(rerun_on, threshold=0.7)[0].check()
    assert len(read_verified_rows(OUTPUT)) == (3 if rerun_on == "images" else 1)
    for name in "ab":
        Path(f"{name}.away").replace(OUTPUT / f"{name}_segmentation.png")
    run_predict()[0].check()
    assert read_verified_rows(OUTPUT) == before
    assert read_column("status") == ["accepted", "corrected", "predicted"]


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA", "P"])
@pytest.mark.parametrize("rerun_on", ["images", "images/b.png"])
def test_corrected_mask_is_kept_measured_and_rendered(mode, rerun_on):
    save_three_images()
    run_predict(save="overlays")
    corrected = paint_mask(OUTPUT / "a_segmentation.png", mode)
    run_predict(rerun_on, threshold=0.7)[0].check()
    assert (OUTPUT / "a_segmentation.png").read_bytes() == corrected
    assert read_column("status") == ["corrected", "predicted", "predicted"]
    assert Image.open(OUTPUT / "a_overlay.png").getpixel((10, 9)) == (0, 255, 128)


def test_mask_that_was_only_saved_again_is_neither_corrected_nor_ground_truth():
    save_three_images()
    run_predict()
    Image.open(OUTPUT / "a_segmentation.png").convert("L").save(OUTPUT / "a_segmentation.png")
    paint_mask(OUTPUT / "b_segmentation.png")
    before = read_files()
    assert [image.id for image, _ in list_reviewed_pairs(OUTPUT, [])] == ["b"] and read_files() == before
    assert run_predict()[0].corrected == 1 and run_predict(threshold=0.7)[0].check().written == 2


def test_moved_and_renamed_images_keep_one_row_with_all_their_data():
    save_three_images()
    run_predict(save="overlays,coco,labelme")
    PredictionDirectory(OUTPUT).set_scale("a", 0.5)
    add_column("note", ["first", "second", "third"])
    corrected = paint_mask(OUTPUT / "a_segmentation.png")
    Path("images/a.png").rename("images/arm.png"), Path("images/b.png").rename("images/more/b.png")
    assert run_predict()[1] == 0 and (OUTPUT / "arm_segmentation.png").read_bytes() == corrected
    files = ["arm.png", "more/b.png", "more/é.png"]
    assert read_column("file") == [f"images/{file}" for file in files]
    assert [image["file_name"] for image in read_coco()["images"]] == files
    assert (read_column("note"), read_column("mm_per_pixel")) == (["first", "second", "third"], ["0.5", "", ""])
    assert sorted(path.name for path in OUTPUT.glob("[ab]*")) == [
        "arm.json",
        "arm_overlay.png",
        "arm_segmentation.png",
    ]

    corrected_again = paint_mask(OUTPUT / "arm_segmentation.png", box=(70, 60, 90, 70))
    Path("images/arm.png").rename("images/a.png")
    assert run_predict()[1] == 0 and (OUTPUT / "a_segmentation.png").read_bytes() == corrected_again
    assert len(read_verified_rows(OUTPUT)) == 3


def test_images_that_swap_names_keep_their_own_masks():
    save_three_images()
    run_predict()
    areas = read_column("area")
    for source, destination in ("at", "ba", "tb"):
        Path(f"images/{source}.png").rename(f"images/{destination}.png")
    assert run_predict()[1] == 0 and read_column("area") == areas
    assert read_column("file")[:2] == ["images/b.png", "images/a.png"]


def test_copy_has_its_own_row_until_the_original_is_deleted():
    save_image("images/a.png")
    run_predict()
    first_correction = paint_mask(OUTPUT / "a_segmentation.png")
    add_column("note", ["kept"])
    run_predict()
    shutil.copy("images/a.png", "images/copy.png")
    assert run_predict()[1] == 0 and read_column("status") == ["corrected", "corrected"]
    second_correction = paint_mask(OUTPUT / "copy_segmentation.png", box=(70, 60, 90, 70))
    Path("images/a.png").unlink()
    run_predict()
    assert (read_column("file"), read_column("note")) == (["images/copy.png"], ["kept"])
    assert (OUTPUT / "copy_segmentation.png").read_bytes() == second_correction
    assert list(read_files(OUTPUT / ".mcan/superseded").values()) == [first_correction]


def test_file_reached_through_two_input_directories_has_one_row():
    save_three_images()
    run_predict("images/more")
    summary, call_count = run_predict("images", "images/more")
    assert (call_count, summary.renamed, len(read_verified_rows(OUTPUT))) == (2, {}, 3)


def test_metadata_edit_keeps_the_correction_but_a_rotation_is_another_image():
    path = save_image("images/a.jpg")
    run_predict()
    paint_mask(OUTPUT / "a_segmentation.png")
    content = path.read_bytes()
    path.write_bytes(content[:2] + b"\xff\xfe\x00\x06note" + content[2:])
    assert run_predict()[1] == 0 and read_column("status") == ["corrected"]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    save_image(path, exif=exif)
    assert run_predict()[1] == 1 and read_column("image_status") == ["changed", "present"]


def test_missing_and_changed_images_are_marked_and_left_out_of_coco_until_restored():
    save_three_images()
    run_predict(save="coco")
    before = TABLE.read_bytes()
    Path("images/a.png").rename("a.away")
    save_image("images/b.png", 9)
    run_predict("images/more")
    assert read_column("image_status") == ["missing", "changed", "present"]
    assert [image["file_name"] for image in read_coco()["images"]] == ["more/é.png"]
    directory = PredictionDirectory(OUTPUT)
    with pytest.raises(DataError, match=r"a\.png is missing"):
        directory.open_image(directory.get_record("a"))

    Path("a.away").rename("images/a.png"), save_image("images/b.png", 1)
    run_predict("images/more")
    assert TABLE.read_bytes() == before and len(read_coco()["annotations"]) == 3


def test_save_marks_the_image_that_it_replaces():
    for seed in range(2):
        FakePredictor().predict(save_image("frame.png", seed)).save(OUTPUT)
    assert read_column("image_status") == ["changed", "present"]


def test_moved_prediction_directory_finds_its_images():
    save_three_images()
    run_predict()
    Path("archive").mkdir()
    directory = PredictionDirectory(OUTPUT.rename("archive/out"))
    assert not directory.refresh()
    assert all(directory.open_image(record).path.samefile(record.file) for record in directory.list_records())


def test_commands_check_other_inputs_records_in_rotation(monkeypatch):
    monkeypatch.setattr(consistency_check, "MIN_ROTATING_CHECKS", 2)
    monkeypatch.setattr(consistency_check, "ROTATING_CHECKS_PER_INPUT", 0)
    for seed in range(5):
        save_image(f"images/{seed}.png", seed)
    run_predict()
    shutil.rmtree("images")
    save_image("other.png", 9)
    missing_counts = []
    for _ in range(3):
        run_predict("other.png")
        missing_counts.append(read_column("image_status").count("missing"))
    assert missing_counts == [2, 3, 5]


def test_corrupt_or_resized_mask_is_reported_and_left():
    save_three_images()
    run_predict()
    Image.open(OUTPUT / "a_segmentation.png").resize((48, 36)).save(OUTPUT / "a_segmentation.png")
    (OUTPUT / "b_segmentation.png").write_bytes(b"")
    first, second = run_predict(threshold=0.7)[0].problems
    assert "is 48×36, but its image is 96×72" in first and "b_segmentation.png cannot be read" in second
    assert [(row["status"], row["area"]) for row in read_rows(TABLE)][:2] == [("unreadable", "")] * 2
    (OUTPUT / "a_segmentation.png").unlink(), (OUTPUT / "b_segmentation.png").unlink()
    assert run_predict(threshold=0.7)[0].check().written == 2 and len(read_verified_rows(OUTPUT)) == 3


def test_masks_own_outputs_and_a_symlink_loop_are_not_inputs():
    case = Path("images/PH2 Dataset images/IMD002")
    for name in ("Dermoscopic_Image/IMD002.bmp", "lesion/IMD002_lesion.bmp", "lesion/IMD002_lesion.jpg"):
        save_image(case / f"IMD002_{name}")
    save_image(case / "IMD002_roi/IMD002_R1_Label4.bmp")
    save_image("images/arm.jpg", 1), save_image("images/arm_crop.png", 2), save_image("images/Masks/arm.png")
    run_predict(save_image("elsewhere.png", 3), output=Path("images/out"), save="overlays,crops,probability")
    paint_mask("images/out/elsewhere_segmentation.png")
    Path("images/loop.jpg").symlink_to("loop.jpg")
    summary, call_count = run_predict("images", "images/loop.jpg", output=Path("images/out"))
    assert call_count == 3 and ["loop.jpg" in problem for problem in summary.problems] == [True]


def test_output_that_is_a_file_and_accepting_a_missing_mask_are_refused():
    run_predict(save_image("a.png"))
    with pytest.raises(UserError, match="is a file"):
        run_predict("a.png", output=Path("a.png/out"))
    (OUTPUT / "a_segmentation.png").unlink()
    with pytest.raises(UserError, match="is missing"):
        accept_mask("a")


def test_archives_in_an_input_directory_are_reported(caplog):
    Path("images").mkdir()
    zipfile.ZipFile("images/visit.zip", "w").close()
    with pytest.raises(UserError, match=r"no images.*visit\.zip"):
        run_predict()
    assert not OUTPUT.exists()
    save_image("images/a.png")
    assert run_predict()[0].check().written == 1 and "visit.zip" in caplog.text


def test_reviewer_accepts_corrects_and_sets_a_scale():
    save_three_images()
    directory, other_tab = PredictionDirectory(OUTPUT), PredictionDirectory(OUTPUT)
    predictions = [FakePredictor().predict(f"images/{name}.png") for name in "ab"]
    first, second = (directory.add_prediction(each, save=["crops"]) for each in predictions)
    assert directory.open_image(first).path.samefile("images/a.png")
    directory.accept("a", expected_checksum=first.mask_checksum)
    directory.correct(second.id, np.zeros((72, 96), bool), expected_checksum=second.mask_checksum)
    directory.set_scale("a", 0.5)
    with pytest.raises(MaskChangedError):
        other_tab.correct("b", np.ones((72, 96), bool), expected_checksum=second.mask_checksum)
    with pytest.raises(UserError, match="outside the prediction directory"):
        directory.add_prediction(FakePredictor().predict("images/more/é.png"), name="../a")
    with pytest.raises(UserError, match="has no record 'c'"):
        directory.set_scale("c", 1)

    assert run_predict(threshold=0.7, mm_per_pixel=0.1)[1] == 1
    accepted, corrected, predicted = read_verified_rows(OUTPUT).values()
    assert (accepted["status"], float(accepted["area_mm2"])) == ("accepted", first.measures.area / 4)
    assert (corrected["status"], corrected["area"]) == ("no_lesion", "0") and corrected[
        "crop_source"
    ] == "center"
    assert float(predicted["area_mm2"]) == pytest.approx(int(predicted["area"]) / 100)
    assert [record.name for record in other_tab.list_records()] == ["a", "b", "more/é"]
    assert not other_tab.load_mask("b")[1].any()


def test_correction_made_while_the_model_runs_is_kept():
    save_three_images()
    run_predict()
    predictor, corrected = FakePredictor(0.7), []
    original_predict = predictor.predict

    def paint_and_predict(image):
        if image.path.stem == "a":
            corrected.append(paint_mask(OUTPUT / "a_segmentation.png"))
        return original_predict(image)

    predictor.predict = paint_and_predict
    assert predict_all(predictor, [Path("images")], OUTPUT).corrected == 1
    assert [(OUTPUT / "a_segmentation.png").read_bytes()] == corrected and len(read_verified_rows(OUTPUT)) == 3


def test_images_without_a_path_get_the_given_name_or_their_zip_members():
    predictor, contents = FakePredictor(), [save_image("a.jpg", seed).read_bytes() for seed in range(4)]
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.writestr("visit/arm.jpg", contents[1]), archive.writestr("../leg.jpg", contents[2])
        for _ in range(2):
            predictor.predict(contents[0], name="ISIC_0000001").save(OUTPUT)
            for member in archive.namelist():
                predictor.predict(archive.open(member)).save(OUTPUT)
            predictor.predict(contents[3]).save(OUTPUT)
    assert read_column("file") == ["ISIC_0000001", "visit/arm.jpg", "../leg.jpg", ""]
    assert read_column("mask") == [
        f"{name}_segmentation.png" for name in ("ISIC_0000001", "visit/arm", "leg", "photo")
    ]
    assert not PredictionDirectory(OUTPUT).refresh() and read_column("image_status") == [""] * 4


def test_save_replaces_a_different_mask_of_the_same_model_unless_it_is_reviewed():
    path, predictor = save_image("a.png"), FakePredictor()
    predictor.predict(path).save(OUTPUT)
    predictor.ensemble.threshold = 0.7  # As a prompt would, this changes the mask and not the model's checksum.
    area = str(predictor.predict(path).measures.area)
    predictor.predict(path).save(OUTPUT)
    accept_mask("a")
    FakePredictor().predict(path).save(OUTPUT)
    assert read_column("area") == [area]


def test_change_feed_has_only_what_changed():
    directory = PredictionDirectory(OUTPUT, defer_exports=True)
    empty = directory.list_changes()
    assert empty.is_reset and not empty.records and not OUTPUT.exists()
    save_three_images()
    run_predict()
    first = directory.list_changes(empty.version)
    assert sorted(record.name for record in first.records) == ["a", "b", "more/é"]
    assert directory.list_changes(first.version) == (first.version, [], [], False, False)

    before = TABLE.read_bytes()
    directory.set_scale("a", 0.5)
    (OUTPUT / "b_segmentation.png").unlink()
    directory.refresh()
    second = directory.list_changes(first.version)
    assert [(record.name, record.has_mask) for record in second.records] == [("a", True), ("b", False)]
    assert TABLE.read_bytes() == before
    directory.export()
    assert read_column("mm_per_pixel") == ["0.5", ""]


@pytest.mark.parametrize(
    "renames",
    [
        {"images/more": "images/new", "out/more": "out/new"},
        {"images/more/é.png": "images/new.png", "out/more/é_segmentation.png": "out/new_segmentation.png"},
    ],
)
@pytest.mark.parametrize("is_edit_recorded", [True, False])
def test_mask_that_is_renamed_with_its_image_keeps_its_correction(renames, is_edit_recorded):
    save_three_images()
    run_predict(save="overlays,labelme")
    corrected = paint_mask(OUTPUT / "more/é_segmentation.png")
    if is_edit_recorded:
        run_predict()
    for source, destination in renames.items():
        Path(source).rename(destination)
    assert run_predict()[1] == 0 and read_column("status") == ["predicted", "predicted", "corrected"]
    name = read_column("mask")[2].removesuffix("_segmentation.png")
    assert (OUTPUT / f"{name}_segmentation.png").read_bytes() == corrected
    assert Image.open(OUTPUT / f"{name}_overlay.png").getpixel((10, 9)) == (0, 255, 128)
    assert "images/new" in (OUTPUT / f"{name}.json").read_text() and not list(OUTPUT.glob("more/*"))


@pytest.mark.parametrize("is_open_file_first", [True, False])
def test_open_file_and_its_path_have_one_row(is_open_file_first):
    with save_image("images/a.png").open("rb") as file:
        sources = [file, Path("images/a.png").absolute()]
        for source in sources if is_open_file_first else reversed(sources):
            FakePredictor().predict(source).save(OUTPUT)
    assert (read_column("mask"), read_column("image_status")) == (["a_segmentation.png"], ["present"])


def test_name_that_the_file_system_refuses_blocks_no_other_image():
    long_name = "b" * 245
    for seed, name in enumerate(("a", f"more/{long_name}", "z")):
        save_image(f"images/{name}.png", seed)
    assert [long_name in problem for problem in run_predict()[0].problems] == [True]
    with pytest.raises(OSError, match="too long"):
        FakePredictor().predict(Image.new("RGB", (9, 9)), name=f"new/{long_name}").save(OUTPUT)
    run_predict(save_image("c.png", 3))[0].check()
    assert read_column("file") == ["images/a.png", "images/z.png", "c.png"]


def test_a_name_cannot_create_a_directory_in_place_of_an_export():
    FakePredictor().predict(save_image("a.jpg", 0).read_bytes(), name="predictions.csv/arm").save(OUTPUT)
    assert read_column("mask") == ["arm_segmentation.png"]


@pytest.mark.parametrize("is_name_shared", [False, True])
def test_record_that_another_command_adds_during_planning_is_reused(monkeypatch, is_name_shared):
    image = save_image("a/0.png", seed=1)
    if is_name_shared:
        predict_all(FakePredictor(), [save_image("b/0.png", seed=2)], OUTPUT)
    list_free_names = ImageMatcher.list_free_names

    def list_after_other_command(*arguments):
        monkeypatch.setattr(ImageMatcher, "list_free_names", list_free_names)
        predict_all(FakePredictor(), [image], OUTPUT)
        return list_free_names(*arguments)

    monkeypatch.setattr(ImageMatcher, "list_free_names", list_after_other_command)
    summary = predict_all(FakePredictor(), [image], OUTPUT).check()
    assert (summary.written, summary.kept) == (0, 1)
    assert len(read_verified_rows(OUTPUT)) == 1 + is_name_shared
