"""Polygons, crops, lesions and the other outputs, and the ways into and out of a prediction in Python."""

import dataclasses
import io
import itertools
import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from scipy import ndimage

import mcan_jax
from lesion_io.errors import DataError, UserError
from lesion_io.masks.mask_reader import MaskReader
from mcan_jax.geometry.components import find_lesions
from mcan_jax.geometry.polygons import trace_polygons
from mcan_jax.geometry.region_properties import compute_region_properties
from mcan_jax.prediction_store import coco_export
from mcan_jax.prediction_store.extra_files import encode_labelme
from mcan_jax.prediction_store.mask_analysis import trace_coco_polygons
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from tests.helpers.commands import read_rows
from tests.helpers.fake_predictor import FakePredictor, create_image, read_verified_rows, save_image
from tests.prediction_store.helpers import OUTPUT, read_coco, run_predict, save_dicom
from tfds_isic import LesionFolder

pytestmark = pytest.mark.usefixtures("in_process")
ALL_KINDS = "overlays,crops,probability,coco,labelme"
Y, X = np.mgrid[:900, :1000] - 449.5


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def rotate_grid(degrees):
    points = (X + 1j * Y) * np.exp(1j * math.radians(degrees))
    return points.real, points.imag


def generate_masks():
    """Yields masks from one pixel to the whole image, with holes, islands in holes, and specks."""
    radius = np.hypot(X, Y)
    yield from (radius < size for size in (1, 6, 40, 250, 440, 600, 2000))
    yield (radius < 400) & ((radius > 200) | (radius < 90))
    yield (radius < 440) & (np.hypot(abs(X) - 150, Y) > 60)
    yield np.ones((1, 1), bool)
    yield np.arange(63).reshape(7, 9) // 9 == 3
    for seed, sigma in enumerate((2, 5, 12, 25)):
        yield ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(150, 200)), sigma) > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pycocotools_rasterizes_the_polygons_to_the_mask():
    coco = pytest.importorskip("pycocotools.mask")

    def rasterize_polygons(polygons, shape):
        return coco.decode(coco.merge(coco.frPyObjects(polygons, *shape))) > 0

    for mask in generate_masks():
        polygons = [vertices.ravel().tolist() for vertices in trace_polygons(mask)]
        assert compute_iou(rasterize_polygons(polygons, mask.shape), mask) >= 0.99
        for lesion in find_lesions(mask):
            assert (
                compute_iou(rasterize_polygons(trace_coco_polygons(lesion), mask.shape), lesion.to_mask())
                >= 0.99
            )


def test_labelme_rasterizes_the_polygons_to_the_mask():
    for mask in generate_masks():
        rasterized = Image.new("1", mask.shape[::-1])
        for shape in json.loads(encode_labelme(mask, image_path="a.jpg"))["shapes"]:
            assert len(shape["points"]) > 2
            ImageDraw.Draw(rasterized).polygon(list(map(tuple, shape["points"])), outline=1, fill=1)
        assert compute_iou(np.asarray(rasterized), mask) >= 0.99


@pytest.mark.parametrize("degrees", [0, 17, 60])
def test_asymmetry_and_irregularity_of_known_shapes(degrees):
    x, y = rotate_grid(degrees)
    ellipse = compute_region_properties(np.hypot(x / 400, y / 100) < 1)
    square = compute_region_properties(np.maximum(abs(x), abs(y)) < 250)
    assert (ellipse.asymmetry, square.asymmetry) == pytest.approx((0, 0), abs=0.02)
    assert ellipse.irregularity == pytest.approx(1715.7**2 / (4 * math.pi**2 * 400 * 100), rel=0.05)
    assert square.irregularity == pytest.approx(4 / math.pi, rel=0.11)
    # A tall triangle equals its reflection about one axis, and overlaps the other one by two thirds.
    triangle = compute_region_properties((y < 400) & (abs(x) < (y + 400) / 8))
    assert triangle.asymmetry == pytest.approx((0 + 1 / 3) / 2, abs=0.02)


def test_millimeters_follow_the_spacing_and_are_never_guessed():
    disc = np.hypot(X, Y) < 200
    assert compute_region_properties(disc)[-2:] == (None, None)
    assert compute_region_properties(disc, (0.01, 0.01))[-2:] == pytest.approx((math.pi * 4, 4), rel=0.005)
    tall = np.hypot(X / 100, Y / 300) < 1
    assert compute_region_properties(tall, (0.01, 0.05))[-2:] == pytest.approx((math.pi * 15, 10), rel=0.005)


def test_every_output_is_exif_transposed_and_names_no_patient():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "Roe^Ann"})
    save_image("images/rotated.jpg", size=(2400, 1800), exif=exif, comment="Roe^Ann")
    save_dicom("images/1.2.840.7", [0.1, 0.2])
    Image.new("RGB", (30, 20), "white").save("images/clear.png")
    run_predict(save=ALL_KINDS)[0].check()

    assert not any(b"Roe" in path.read_bytes() for path in OUTPUT.rglob("*.*") if path.is_file())
    scan, clear, row = read_verified_rows(OUTPUT).values()
    assert float(scan["area_mm2"]) == pytest.approx(0.02 * int(scan["area"]))
    assert row["area_mm2"] == row["diameter_mm"] == "" and clear["area"] == clear["lesion_count"] == "0"
    assert Path("out/clear_crop.png").exists() and Path("out/1.2.840.7_crop.png").exists()

    result = FakePredictor().predict("images/rotated.jpg")
    assert result.mask.shape == (2400, 1800)
    assert compute_iou(np.asarray(Image.open("out/rotated_probability.png")) > 127, result.mask) > 0.99
    for name, image in (("overlay", result.overlay()), ("crop", result.crop())):
        np.testing.assert_array_equal(Image.open(f"out/rotated_{name}.png"), image)
    assert result.overlay().size == (768, 1024) and max(result.crop().size) == 512
    assert result.crop().convert("L").getpixel((result.crop().width // 2, result.crop().height // 2)) < 5
    labelme = json.loads(Path("out/rotated.json").read_text())
    assert [labelme[key] for key in ("imagePath", "imageHeight", "imageData")] == [
        "../images/rotated.jpg",
        2400,
        None,
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_file_loads_and_follows_the_directory():
    coco = pytest.importorskip("pycocotools.coco")
    save_image("images/more/a.png", 0), save_image("b.png", 1)
    run_predict(save="coco")
    run_predict("images", "b.png", threshold=0.7)
    loaded = coco.COCO("out/predictions.coco.json")
    assert [image["file_name"] for image in loaded.imgs.values()] == ["more/a.png", "b.png"]
    for annotation, (mask, row) in zip(loaded.anns.values(), read_verified_rows(OUTPUT).items(), strict=True):
        assert compute_iou(loaded.annToMask(annotation) > 0, np.asarray(Image.open(f"out/{mask}"))) >= 0.99
        assert annotation["area"] == int(row["area"]) and annotation["bbox"][0] == int(row["left"])


def test_coco_file_stays_valid_when_its_padding_runs_out(monkeypatch):
    monkeypatch.setattr(coco_export, "MIN_PADDING_BYTES", 100)
    for seed in range(6):
        FakePredictor().predict(save_image(f"{seed}.png", seed)).save(OUTPUT, save="coco")
        document = read_coco()
        assert [each["id"] for each in document["annotations"]] == [*range(1, seed + 2)]
        assert [each["image_id"] for each in document["annotations"]] == [
            each["id"] for each in document["images"]
        ]


def test_each_lesion_has_a_row_and_an_annotation_even_if_the_mask_excludes_it():
    pixels = np.full((64, 64, 3), 220, np.uint8)
    pixels[5:25, 5:25] = pixels[40:50, 40:50] = 0
    Image.fromarray(pixels).save("a.png")
    excluded = np.zeros((64, 64), np.float32)
    excluded[50:62, 2:14] = 1
    result = dataclasses.replace(
        FakePredictor().predict("a.png", mm_per_pixel=0.5), excluded_probability=excluded
    )
    result.save(OUTPUT, save="coco")

    def read_lesions():
        rows, annotations = read_rows(OUTPUT / "lesions.csv"), read_coco()["annotations"]
        (image_row,) = read_verified_rows(OUTPUT).values()
        assert (image_row["lesion_count"], image_row["diameter"]) == (str(len(rows)), rows[0]["diameter"])
        for row, annotation in zip(rows, annotations, strict=True):
            assert (annotation["area"], annotation["bbox"][0]) == (int(row["area"]), int(row["left"]))
            assert min(annotation["segmentation"][0][::2]) == int(row["left"])
        return [(row["lesion"], row["in_mask"], float(row["area_mm2"])) for row in rows]

    predicted_lesions = [("1", "true", 100), ("2", "false", 36), ("3", "true", 25)]
    assert read_lesions() == predicted_lesions
    directory = PredictionDirectory(OUTPUT)
    record = directory.correct("a", result.lesions[0].mask, expected_checksum="")
    assert read_lesions() == predicted_lesions[:1]
    directory.correct("a", result.mask, expected_checksum=record.mask_checksum, accept=False)
    assert read_lesions() == predicted_lesions


def test_files_that_a_user_edited_are_not_overwritten():
    save_image("images/a.png")
    run_predict(save=ALL_KINDS)
    edited = {path: path.read_text().replace('"lesion"', '"naevus"') for path in OUTPUT.glob("*.json")}
    for path, text in edited.items():
        path.write_text(text)
    summary, _ = run_predict(threshold=0.7, save=ALL_KINDS)
    assert (
        summary.written == 1 and ["Cannot overwrite" in problem for problem in summary.problems] == [True] * 2
    )
    assert all(path.read_text() == text for path, text in edited.items())
    with pytest.raises(UserError, match="no output crop to save"):
        run_predict(save="crop")


def test_crop_has_the_images_own_pixels_around_the_box():
    image = create_image()
    result = FakePredictor().predict(image)
    left, top, right, bottom = result.measures[2:6]
    np.testing.assert_array_equal(result.crop(0), image.crop((left, top, right, bottom)))
    margin = round(0.15 * max(right - left, bottom - top))
    np.testing.assert_array_equal(
        result.crop(), image.crop((left - margin, top - margin, right + margin, bottom + margin))
    )
    assert result.crop(9).size == image.size
    vertices = np.array(result.polygons[0])
    assert (*vertices.min(0), *vertices.max(0)) == (left, top, right, bottom)


def test_bytes_and_open_files_give_the_same_result_as_a_path():
    path, predictor = save_image("a.jpg"), FakePredictor()
    create_image().save(just_written := io.BytesIO(), "JPEG")
    with path.open("rb") as file:
        sources = (path.read_bytes(), bytearray(path.read_bytes()), file, just_written)
        results = [predictor.predict(source) for source in sources]
    for result in results:
        np.testing.assert_array_equal(result.overlay(), predictor.predict(path).overlay())
    with path.open() as text, pytest.raises(UserError, match='"rb"'):
        predictor.predict(text)


def test_predict_many_streams_in_order_and_continues_after_a_bad_image():
    def generate_frames():
        reused = np.empty((72, 96, 3), np.uint8)
        for seed in itertools.count():
            reused[:] = create_image(seed)
            yield b"no image" if seed == 2 else reused

    results = FakePredictor().predict_many(generate_frames(), mm_per_pixel=2)
    for seed in range(5):
        if seed == 2:
            with pytest.raises(DataError, match="cannot be read"):
                next(results)
        else:
            assert (
                next(results).measures.area_mm2 == 4 * FakePredictor().predict(create_image(seed)).measures.area
            )
    with pytest.raises(UserError, match="several images"):
        FakePredictor().predict_many("images")


def test_prediction_displays_and_saves_itself():
    first, second = (FakePredictor().predict(save_image(f"{seed}/IMG.png", seed)) for seed in range(2))
    np.testing.assert_array_equal(Image.open(io.BytesIO(first._repr_png_())), first.overlay())
    np.testing.assert_array_equal(Image.open(first.save("mask.png")), first.mask)
    for result in (first, second, FakePredictor().predict(create_image(3))):
        np.testing.assert_array_equal(Image.open(result.save("out", save=ALL_KINDS)), result.mask)
    assert len(read_verified_rows(OUTPUT)) == len(list(OUTPUT.glob("*_crop.png"))) == 3
    with pytest.raises(UserError, match="Cannot overwrite"):
        first.save("1/IMG.png")


def test_predictor_and_prediction_can_be_pickled():
    predictor = mcan_jax.load("bundled")
    assert pickle.loads(pickle.dumps(predictor)).ensemble.checksum == predictor.ensemble.checksum
    result = FakePredictor().predict(save_image("a.png"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).crop(), result.crop())


@pytest.mark.parametrize("kind", ["coco", "labelme"])
def test_exported_polygons_load_as_ground_truth(kind):
    masks = [mask for mask in generate_masks() if 0.01 < mask.mean() < 0.7 and mask.size > 100][2:8]
    directory, predictor = PredictionDirectory(OUTPUT), FakePredictor()
    for index, mask in enumerate(masks):
        path = save_image(f"data/images/{index}.jpg", index, size=mask.shape[::-1])
        record = directory.add_prediction(predictor.predict(path), save=[kind])
        directory.correct(record.name, mask, expected_checksum=record.mask_checksum)
    Path("data/annotations").mkdir()
    for path in OUTPUT.glob("*.json"):
        shutil.copy(path, "data/annotations")

    splits = LesionFolder(source="data").list_pairs(Path("data")).splits
    pairs = [pair for split in splits.values() for pair in split]
    assert len(pairs) == len(masks)
    reader = MaskReader([pair.mask for pair in pairs])
    for pair in pairs:
        expected = masks[int(pair.id)]
        if kind == "coco":  # It has one annotation for each lesion, and a speck is not a lesion.
            expected = np.any([lesion.to_mask() for lesion in find_lesions(expected)], axis=0)
        assert compute_iou(reader.read(pair.mask).to_array(), expected) >= 0.99
