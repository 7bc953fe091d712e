"""The PAD-UFES-20 builder, on mock images with the real ids."""

import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

from lesion_io.errors import DataError
from lesion_io.masks.mask_reader import MaskReader
from mcan_jax.config.loading import load_config
from mcan_jax.evaluation.dataset_loading import load_dataset
from mcan_jax.training.targets import measure_mask_levels
from tests.helpers import sources
from tfds_isic import PadUfes, Splitting
from tfds_isic.builders.pad_ufes import load_polygons

LABELED_IDS = sorted(load_polygons())[:24]


def get_patient(id):
    return id.split("_")[1]


def write_official_layout(source):
    for number, id in enumerate([*LABELED_IDS, "PAT_9999_1_1"]):
        path = source / f"images/imgs_part_{1 + number % 3}/{id}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        sources.make_pair(number, (60, 80))[0].convert("RGBA").save(path)
    (source / "metadata.csv").write_text("patient_id,lesion_id,img_id\n")
    return source


def write_user_val(source, ids):
    for number, id in enumerate(ids):
        sources.write_pair(source / f"val/images/{id}.jpg", source / f"val/masks/{id}.png", 100 + number)


def prepare_ids(source, **splitting):
    builder = PadUfes(source=source, image_size=32, splitting=Splitting(**splitting))
    builder.download_and_prepare()
    splits = builder.info.splits
    return builder.title, {
        split: {each["id"].decode() for each in builder.as_data_source(split)} for split in splits
    }


def test_polygons_cover_no_held_out_patient():
    polygons = load_polygons()
    assert len(polygons) == 928
    assert min(zlib.crc32(get_patient(id).encode()) % 10 for id in polygons) == 4


def test_official_layout_is_split_by_patient_and_labeled(tmp_path, caplog):
    source = write_official_layout(tmp_path / "pad")
    zipped = source / "images/imgs_part_2"
    shutil.make_archive(zipped, "zip", zipped.parent, zipped.name)
    shutil.rmtree(zipped)
    title, ids = prepare_ids(source)
    assert title == "PAD-UFES-20 (model-labelled masks)" and "CC BY 4.0" in caplog.text
    assert ids.keys() == {"train", "val"} and sorted(ids["train"] | ids["val"]) == LABELED_IDS
    assert set(map(get_patient, ids["train"])).isdisjoint(map(get_patient, ids["val"]))


@pytest.mark.parametrize("folds", [0, 3])
def test_user_val_patients_are_never_trained_on(folds, tmp_path):
    source, patient = write_official_layout(tmp_path / "pad"), get_patient(LABELED_IDS[0])
    val_ids = {f"PAT_{patient}_7_7", "PAT_9998_1_1"}
    write_user_val(source, val_ids)
    title, ids = prepare_ids(source, folds=folds)
    expected = {id for id in LABELED_IDS if get_patient(id) != patient}
    if folds:
        assert title == "PAD-UFES-20 (model-labelled masks)" and set().union(*ids.values()) == expected
    else:
        assert title == "PAD-UFES-20 (model-labelled train masks)" and ids == {
            "train": expected,
            "val": val_ids,
        }


def test_model_labeled_masks_get_level_zero_and_do_not_shift_other_levels(tmp_path):
    overrides = {"data.image_size": 32}
    alone = load_dataset(load_config("mcan:synthetic_small", overrides).data)
    overrides["data.also"] = f"pad_ufes:{write_official_layout(tmp_path / 'pad')}"
    combined = load_dataset(load_config("mcan:synthetic_small", overrides).data)
    expected, actual = measure_mask_levels(alone), measure_mask_levels(combined)
    assert expected.any() and len(actual) > len(expected)
    np.testing.assert_array_equal(actual, np.pad(expected, (0, len(actual) - len(expected))))


def test_source_without_labeled_images_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"none of the 928 model-labelled images.*data\.mendeley\.com"):
        PadUfes(source=tmp_path)
    with pytest.raises(DataError, match="PAD-UFES-20 is not in"):
        PadUfes().download_and_prepare()


def test_real_images_get_the_reference_masks(assets):
    source = assets / "data/pad_ufes"
    splits = PadUfes().list_pairs(source).splits
    assert {split: len(pairs) for split, pairs in splits.items()} == {"train": 928, "val": 263}
    for pair in splits["train"][::50]:
        assert pair.image.path.parent == source / "train/images"
        actual = MaskReader([pair.mask]).read(pair.mask).to_array()
        expected = np.asarray(Image.open(source / f"train/masks/{pair.id}.png").convert("L")) > 127
        assert (actual & expected).sum() / (actual | expected).sum() > 0.95
