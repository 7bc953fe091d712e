"""Crops: their geometry, and their files in a prediction directory."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lesion_io.errors import UserError
from lesion_io.images.input_image import InputImage
from mcan_jax.geometry.crops import CropOptions, crop_box
from tests.helpers.fake_predictor import FakePredictor, read_verified_rows, save_image
from tests.prediction_store.helpers import OUTPUT, paint_mask, read_files, run_predict

pytestmark = pytest.mark.usefixtures("in_process")
PIXELS = np.random.default_rng(0).integers(1, 256, (60, 100, 3), np.uint8)
JPEG_OPTIONS = CropOptions(size=32, format="jpeg")


def crop_pixels(box, **options):
    return np.asarray(crop_box(InputImage(PIXELS), box, PIXELS.shape[:2], CropOptions(**options)))


def read_crop_sizes():
    return {path.name: Image.open(path).size for path in OUTPUT.glob("*_crop.*")}


@pytest.mark.parametrize(
    ("box", "margin", "expected_box"),
    [
        ((40, 25, 60, 35), 0.25, (35, 15, 65, 45)),
        ((90, 0, 100, 20), 0.25, (70, 0, 100, 30)),  # Shifted into the image.
        ((30, 20, 80, 40), 1e308, (25, 0, 85, 60)),  # With a smaller margin.
        (None, 0.25, (20, 0, 80, 60)),
    ],
)
def test_square_crop_has_the_images_own_pixels(box, margin, expected_box):
    left, top, right, bottom = expected_box
    np.testing.assert_array_equal(crop_pixels(box, margin=margin, square=True), PIXELS[top:bottom, left:right])


def test_lesion_longer_than_the_shorter_side_is_padded_and_not_cut():
    expected = np.pad(PIXELS[:, 10:90], ((10, 10), (0, 0), (0, 0)))
    np.testing.assert_array_equal(crop_pixels((10, 20, 90, 40), square=True), expected)


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0, 0, 100, 1), (40, 25, 60, 35), None])
@pytest.mark.parametrize("size", [1, 33, 600])
def test_size_is_exact(box, size):
    assert crop_pixels(box, size=size).shape == (size, size, 3)


@pytest.mark.parametrize(
    "options",
    [{"margin": -1}, {"margin": np.nan}, {"size": 0}, {"size": (2, 2)}, {"size": 10**5}, {"format": "gif"}],
)
def test_invalid_option_is_named(options):
    with pytest.raises(UserError, match=f"crop's {next(iter(options))}"):
        CropOptions(**options)


def test_empty_mask_gets_the_center_crop_and_the_table_says_so():
    save_image("images/a.png")
    Image.new("RGB", (100, 60), "white").save("images/empty.png")
    run_predict()
    assert [row["crop_source"] for row in read_verified_rows(OUTPUT).values()] == ["", ""]
    run_predict(save="crops")
    assert [row["crop_source"] for row in read_verified_rows(OUTPUT).values()] == ["lesion", "center"]
    assert read_crop_sizes()["empty_crop.png"] == (60, 60)

    result = FakePredictor().predict("images/empty.png")
    assert result.crop() is None and result.crop(size=24).size == (24, 24) and result.crop_source == "center"
    paint_mask(OUTPUT / "empty_segmentation.png")
    run_predict()
    assert read_verified_rows(OUTPUT)["empty_segmentation.png"]["crop_source"] == "lesion"


def test_changed_options_replace_crops_without_predicting_again():
    path = save_image("images/a.png")
    run_predict(crop=CropOptions(size=16))
    for options, expected in ((JPEG_OPTIONS, "a_crop.jpg"), (CropOptions(size=48), "a_crop.png")):
        summary, call_count = run_predict(crop=options)
        assert not summary.problems and not call_count
        assert read_crop_sizes() == {expected: (options.size, options.size)}
        assert (OUTPUT / expected).read_bytes() == FakePredictor().predict(path).encode_crop(options)
    files = read_files()
    run_predict(crop=CropOptions(size=48))
    assert all(content == path.read_bytes() for path, content in files.items() if path.parent == OUTPUT)
    run_predict(save="crops")
    assert (OUTPUT / "a_crop.png").read_bytes() == FakePredictor().predict(path).encode_crop()


def test_crop_keeps_its_options_through_a_correction_and_a_rename():
    path = save_image("images/a.png")
    result = FakePredictor().predict(path)
    result.save(OUTPUT, crop=JPEG_OPTIONS)
    paint_mask(OUTPUT / "a_segmentation.png")
    path.rename("images/b.png")
    run_predict()
    assert read_crop_sizes() == {"b_crop.jpg": (32, 32)}
    assert (OUTPUT / "b_crop.jpg").read_bytes() != result.encode_crop(JPEG_OPTIONS)


def test_crop_of_the_other_format_is_removed_after_the_database_is_lost():
    save_image("images/a.png")
    run_predict(crop=JPEG_OPTIONS)
    shutil.rmtree(OUTPUT / ".mcan")
    run_predict(save="crops")
    assert list(read_crop_sizes()) == ["a_crop.png"]


def test_jpeg_crop_is_not_an_input_and_an_edited_one_is_not_overwritten():
    save_image("images/a.png")
    for _ in range(2):
        run_predict(output=Path("images"), crop=JPEG_OPTIONS)
    assert list(read_verified_rows("images")) == ["a_segmentation.png"]

    path = Path("images/a_crop.jpg")
    Image.open(io.BytesIO(path.read_bytes())).rotate(90).save(path)  # Pillow keeps the comment.
    edited = path.read_bytes()
    summary, _ = run_predict(output=Path("images"), crop=CropOptions(size=8, format="JPG"))
    assert "Cannot overwrite" in summary.problems[0] and path.read_bytes() == edited
