"""The image and mask readers, as dataset preparation and evaluation use them."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from lesion_io import file_listing
from lesion_io.errors import DataError, UserError
from lesion_io.images import signed_png
from lesion_io.masks import binary_masks
from mcan_jax.data.loading import prepare_dataset
from mcan_jax.evaluation.mask_files import FileMaskSource
from tests.helpers import sources
from tests.helpers.sources import encode_image
from tests.lesion_io.samples import HEIC_PATH, IMAGE, encode_dicom


def prepare_source(source, **fields):
    return prepare_dataset("folder", str(source), 32, **fields)


def invert_masks(paths):
    for path in list(paths):
        Image.fromarray(np.invert(np.asarray(Image.open(path)))).save(path)


def read_native_masks(dataset):
    return {
        example["id"]: binary_masks.decode_stored_mask(example["native_mask"]).tobytes()
        for example in dataset.get_split("all")
    }


def test_preparation_reads_every_format(tmp_path, caplog):
    image_directory = sources.write_flat_source(tmp_path / "data/train", [0]) / "images"
    mask_directory = image_directory.with_name("masks")
    for name in ("case0.heic", "case0.dng", "stray.nef", "DICOMDIR"):
        (image_directory / name).write_bytes(encode_dicom())
    (image_directory / "README").write_text("Not an image")
    files = {"a.avif": encode_image(IMAGE, "AVIF"), "b.jfif": encode_image(IMAGE, "JPEG")}
    for name, encoded in (files | dict.fromkeys(("c.dcm", "IM0001", "1.2.840.7"), encode_dicom())).items():
        (image_directory / name).write_bytes(encoded)
        sources.make_pair(0, (60, 80))[1].save(mask_directory / f"{file_listing.get_stem(Path(name))}.png")
    shutil.copy(HEIC_PATH, image_directory / "d.HEIC")
    sources.make_pair(0, (96, 64))[1].save(mask_directory / "d.png")
    ids = {example["id"].decode() for example in prepare_source(tmp_path / "data").get_split("all")}
    assert ids == {"a", "b", "c", "d", "case0", "IM0001", "1.2.840.7"} and "stray.nef" in caplog.text


def test_mask_in_unsupported_format_is_not_reported_as_missing(tmp_path):
    mask_path = sources.write_flat_source(tmp_path / "data", range(3)) / "masks/case1.png"
    np.save(mask_path.with_suffix(".npy"), np.asarray(Image.open(mask_path)))
    mask_path.unlink()
    with pytest.raises(DataError, match=r"case1\.npy cannot be read: it is a NumPy array") as error:
        prepare_source(tmp_path / "data")
    assert "no mask" not in str(error.value)


def test_lesion_value_reaches_preparation_and_is_persisted(tmp_path):
    source = sources.write_split_source(tmp_path / "data", 2, 1, 1)
    expected = read_native_masks(prepare_source(source))
    invert_masks(source.glob("*/masks/*"))
    with pytest.raises(DataError, match=r"look inverted.*data\.lesion_value=0"):
        prepare_source(source)
    assert prepare_source(source, lesion_value="255").digest != prepare_source(source, lesion_value="0").digest
    assert read_native_masks(prepare_source(source, lesion_value="0")) == expected
    assert tfds.data_source("lesion_folder", split="val")[0]["mask"].mean() < 0.5


def test_inverted_predictions_are_rejected_unless_their_value_is_set(tmp_path):
    mask_directory = sources.write_flat_source(tmp_path, range(3)) / "masks"
    paths = sorted(mask_directory.iterdir())
    ids, ground_truths = [path.stem for path in paths], [path.read_bytes() for path in paths]
    batch = SimpleNamespace(ids=ids, masks=np.zeros((3, 32, 32)), native_masks=ground_truths)
    invert_masks(paths)
    with pytest.raises(UserError, match=r"look inverted.*data\.prediction_value=0"):
        list(FileMaskSource(mask_directory, ids)(batch))
    for actual, expected in zip(
        FileMaskSource(mask_directory, ids, value="0")(batch), ground_truths, strict=True
    ):
        np.testing.assert_array_equal(actual[0], binary_masks.decode_stored_mask(expected))


def test_unmodified_predictions_in_ground_truth_are_counted_and_overlays_skipped(tmp_path, caplog):
    source = sources.write_split_source(tmp_path / "data", 2, 1, 2)
    for name in ("train/masks/case0.png", "test/masks/case200.png", "test/masks/case201.png"):
        mask = Image.open(source / name).convert("1")
        signature = signed_png.create_signature(mask)
        if "201" in name:  # Corrected in an editor that keeps text chunks.
            mask.putpixel((0, 0), 255)
        mask.save(source / name, pnginfo=signature)
    IMAGE.save(source / "test/masks/case200_overlay.png")
    dataset = prepare_source(source)
    assert [dataset.get_model_labeled_ids(split) for split in ("val", "test")] == [[], ["case200"]]
    assert prepare_source(source).get_model_labeled_ids("all") == ["case0", "case200"]
    assert "2 of the 5 " in caplog.text


def test_self_referencing_symlink_is_listed_and_reported(tmp_path):
    source = sources.write_split_source(tmp_path / "data", 2, 1, 0)
    link = source / "train/images/case0.png"
    link.unlink()
    link.symlink_to(link.name)
    assert link in [Path(file.path) for file in file_listing.list_directory_images(source)]
    with pytest.raises(DataError, match=r"case0\.png cannot be read: Too many levels"):
        prepare_source(source)
