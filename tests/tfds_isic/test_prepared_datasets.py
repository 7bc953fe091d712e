"""The names of prepared datasets, and when one is reused."""

import json
import shutil
from pathlib import Path, PurePath

import numpy as np
import pytest
from PIL import ExifTags, Image

from lesion_io.errors import DataError
from lesion_io.file_listing import SourceFile
from lesion_io.images import decoding
from tests.helpers import sources
from tfds_isic import LesionFolder, Reading, Splitting, SyntheticLesions, prepared_datasets, signatures
from tfds_isic.manifest import ImageMaskPair, Manifest


def prepare(source, **reading):
    builder = LesionFolder(source=source, image_size=32, reading=Reading(**reading))
    builder.download_and_prepare()
    return builder


def convert_to_release_0_3_0(builder):
    """Removes what release 0.3.0 did not store."""
    directory = Path(builder.data_dir)
    (directory / prepared_datasets.SIGNATURES_NAME).unlink()
    metadata = json.loads((directory / "metadata.json").read_text())
    del metadata["reader_version"]
    (directory / "metadata.json").write_text(json.dumps(metadata))


def set_orientation(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(path).save(path, exif=exif)


def get_native_mask(builder, id):
    (example,) = (example for example in builder.as_data_source("all") if example["id"].decode() == id)
    return example["native_mask"][..., 0] > 0


@pytest.mark.parametrize(
    ("options", "expected_hash"),
    [
        ({}, "4c7794832952"),
        ({"splitting": Splitting(group_duplicates=False)}, "fd08d6ede5f7"),
        ({"splitting": Splitting(folds=3, fold=2, duplicate_search="upright")}, "3d4292c1bcef"),
        ({"splitting": Splitting(groups="groups.csv")}, "65112f43d93e"),
        ({"reading": Reading(images="é/{id}.jpg", masks="it's\\{id}.png", lesion_value="1+2")}, "b1521a03e3f6"),
    ],
)
def test_names_equal_those_of_release_0_3_0(options, expected_hash, tmp_path, monkeypatch):
    pairs = [
        ImageMaskPair(id, SourceFile(PurePath(id), "10 1 2", bytes), SourceFile(PurePath(id), "20 3 4", bytes))
        for id in ("a", "café", "it's")
    ]
    monkeypatch.setattr(LesionFolder, "list_pairs", lambda *_: Manifest({"train": pairs}, ("val",)))
    monkeypatch.chdir(tmp_path)
    Path("groups.csv").write_text("id,patient\na,1\ncafé,1\nit's,2\n", encoding="utf-8")
    builder = LesionFolder(source=tmp_path, image_size=32, **options)
    assert builder.builder_config.name == f"folder_32_array_record_{expected_hash}"


def test_synthetic_name_equals_that_of_release_0_3_0():
    builder = SyntheticLesions(config="small", image_size=64)
    assert builder.builder_config.name == "small_64_array_record_cedc69c50243"


@pytest.mark.parametrize("is_from_0_3_0", [False, True])
@pytest.mark.parametrize("has_splits", [False, True])
def test_chmod_reuses_prepared_dataset(has_splits, is_from_0_3_0, tmp_path, data_dir, monkeypatch):
    source = (
        sources.write_split_source(tmp_path / "a")
        if has_splits
        else sources.write_flat_source(tmp_path / "a", range(6))
    )
    first = prepare(source)
    if is_from_0_3_0:
        convert_to_release_0_3_0(first)
    for path in source.rglob("*.png"):
        path.chmod(0o400)
    second = prepare(source)
    assert second.data_dir == first.data_dir and len(list(data_dir.glob("lesion_folder/folder_*"))) == 1
    assert len(second.as_data_source("train")) == len(first.as_data_source("train"))

    monkeypatch.delattr(signatures, "compute_content_digest")
    monkeypatch.delattr(decoding, "decode_at_sizes")
    assert prepare(source).data_dir == prepare(None).data_dir == first.data_dir


def test_dataset_of_0_3_0_with_guessed_orientation_is_not_reused(tmp_path, monkeypatch):
    source = sources.write_split_source(tmp_path / "data", 2, 1, 0)
    set_orientation(source / "train/images/case0.png", 3)
    with monkeypatch.context() as patch:
        patch.setattr("lesion_io.images.rotation.is_shape_preserving", lambda *_: False)
        convert_to_release_0_3_0(prepare(source))
    with pytest.raises(DataError, match="mask_orientation"):
        prepare(source)


def test_new_annotation_version_prepares_again_only_if_masks_change(tmp_path, monkeypatch):
    source = sources.write_flat_source(tmp_path / "data", range(3))
    shapes = [
        {"label": "lesion", "points": [[8, 5], [19, 5], [19, 14]]},
        {"label": "marker", "points": [[0, 0], [12, 0], [12, 29]]},
    ]
    for path in list(source.glob("masks/*")):
        path.with_suffix(".json").write_text(
            json.dumps({"imageHeight": 30, "imageWidth": 40, "shapes": shapes})
        )
        path.unlink()
    first = prepare(source, lesion_value="lesion")
    monkeypatch.setattr(signatures, "ANNOTATION_VERSION", 100)
    assert prepare(source, lesion_value="lesion").data_dir == first.data_dir
    monkeypatch.setattr(signatures, "ANNOTATION_VERSION", 101)
    monkeypatch.setattr(
        "lesion_io.annotations.labelme._draw_shape", lambda mask, *_, **__: mask.paste(255, (5, 5, 15, 15))
    )
    assert prepare(source, lesion_value="lesion").data_dir != first.data_dir


def test_dataset_of_older_reader_is_used_only_if_source_is_deleted(tmp_path, monkeypatch):
    source = sources.write_split_source(tmp_path / "data", 2, 1, 0)
    with monkeypatch.context() as patch:
        patch.setattr(signatures, "READER_VERSION", 1)
        old = prepare(source)
    new = prepare(None)
    assert new.data_dir != old.data_dir and new.info.metadata["digest"] == old.info.metadata["digest"]
    shutil.rmtree(source)
    shutil.rmtree(new.data_dir)
    assert prepare(None).data_dir == old.data_dir


@pytest.mark.parametrize("text", ['{"source": "/da', "[]", "{}"])
def test_corrupt_record_is_rewritten(text, tmp_path):
    source = sources.write_split_source(tmp_path / "data", 2, 1, 0)
    record = Path(prepare(source).data_dir, "copy.json")
    record.write_text(text)
    assert len(prepare(source).as_data_source("all")) == 3
    assert json.loads(record.read_text())["source"] == str(source)


@pytest.mark.parametrize(
    ("orientation", "shape", "transpose"),
    [
        (2, (30, 40), np.fliplr),
        (3, (30, 40), np.flip),
        (4, (30, 40), np.flipud),
        (6, (30, 30), lambda mask: np.rot90(mask, -1)),
    ],
)
def test_ambiguous_exif_orientation_requires_mask_orientation(orientation, shape, transpose, tmp_path):
    source = sources.write_split_source(tmp_path / "data", 2, 1, 0)
    sources.write_pair(source / "train/images/case0.png", source / "train/masks/case0.png", 0, shape)
    set_orientation(source / "train/images/case0.png", orientation)
    with pytest.raises(
        DataError, match=r"(?s)case0\.png is rotated or mirrored.*data\.mask_orientation=stored"
    ):
        prepare(source)
    displayed, stored = (prepare(source, mask_orientation=value) for value in ("displayed", "stored"))
    mask = np.asarray(sources.make_pair(0, shape)[1])
    np.testing.assert_array_equal(get_native_mask(displayed, "case0"), mask)
    np.testing.assert_array_equal(get_native_mask(stored, "case0"), transpose(mask))
    np.testing.assert_array_equal(get_native_mask(stored, "case1"), sources.make_pair(1)[1])
    assert displayed.info.metadata["digest"] != stored.info.metadata["digest"]


def test_stored_mask_orientation_applies_to_90_degree_rotation(tmp_path):
    source = sources.write_split_source(tmp_path / "data", 2, 1, 0)
    set_orientation(source / "train/images/case0.png", 8)
    with pytest.raises(DataError, match=r"(?s)40×30, but its image is 30×40.*data\.mask_orientation=stored"):
        prepare(source)
    mask = get_native_mask(prepare(source, mask_orientation="stored"), "case0")
    np.testing.assert_array_equal(mask, np.rot90(sources.make_pair(0)[1]))
