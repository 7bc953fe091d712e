"""Preparation with each builder."""

import io
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import tfds_isic
from lesion_io.errors import DataError
from lesion_io.images import decoding, synthetic_images
from mcan_jax.data import duplicates
from mcan_jax.data.loading import prepare_dataset
from tests.helpers import sources
from tfds_isic.builders import isic, tfds_internals


def prepare(name, source="", image_size=32):
    return prepare_dataset(name, str(source), image_size)


def get_ids(dataset, split):
    return sorted(example["id"].decode() for example in dataset.get_split(split))


def decode_native_mask(example):
    return np.asarray(Image.open(io.BytesIO(example["native_mask"]))) > 0


@pytest.fixture
def isic2017(tmp_path):
    numbers = {"train": [0, 7, 12], "val": [20, 21], "test": [30, 31, 32, 33]}
    return sources.write_isic(tmp_path / "isic", isic.ARCHIVES_2017, numbers)


def test_isic_2017_directories_and_zips_give_same_digest(isic2017, tmp_path):
    unpacked, zipped = (
        prepare("isic2017", isic2017),
        prepare("isic2017", sources.zip_directories(isic2017, tmp_path)),
    )
    assert unpacked.digest == zipped.digest
    assert get_ids(zipped, "train") == ["ISIC_0000000", "ISIC_0000007", "ISIC_0000012"]
    assert zipped.describe_split("test") == "ISIC 2017, test, 4 of 600 images"
    assert zipped.describe_count("all") == "9 of 2750 images"


def test_real_isic_2017_sample_keeps_native_masks(assets, tmp_path):
    sample = assets / "data/isic2017_native_sample"
    unpacked, zipped = (
        prepare("isic2017", sample),
        prepare("isic2017", sources.zip_directories(sample, tmp_path)),
    )
    assert unpacked.digest == zipped.digest
    assert [unpacked.count_examples(split) for split in unpacked.splits] == [16, 20, 4]
    for example in unpacked.get_split("test"):
        (path,) = sample.glob(f"*/{example['id'].decode()}_segmentation.png")
        np.testing.assert_array_equal(decode_native_mask(example), np.asarray(Image.open(path)) > 0)


def test_official_dataset_pairs_by_id_and_reports_unpaired_files(isic2017, caplog):
    (isic2017 / "ISIC-2017_Training_Part1_GroundTruth/ISIC_0000000_segmentation.png").unlink()
    dataset = prepare("isic2017", isic2017)
    assert "ISIC_0000000.jpg has no mask" in caplog.text
    assert dataset.describe_count("train") == "2 of 2000 images"
    for example in dataset.get_split("all"):
        np.testing.assert_array_equal(decode_native_mask(example), sources.make_pair(int(example["id"][5:]))[1])


def test_tfds_reads_prepared_dataset_after_source_is_deleted(isic2017, data_dir):
    prepare("isic2017", isic2017)
    assert len(tfds.data_source("isic2017", split="train")) == 3
    shutil.rmtree(isic2017)
    example = tfds.data_source("isic2017", split="val", data_dir=data_dir)[0]
    shapes = {name: example[name].shape for name in ("image", "mask", "native_mask")}
    assert shapes == {"image": (32, 32, 3), "mask": (32, 32), "native_mask": (30, 40, 1)}


def test_tfds_prepares_from_manual_dir(isic2017):
    builder = tfds.builder("isic2017")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=isic2017))
    assert builder.info.splits["test"].num_examples == 4
    assert pickle.loads(pickle.dumps(builder)).data_dir == builder.data_dir


def test_isic_2018_official_and_paper_splits(tmp_path):
    numbers = {"train": [5, 13818, 13819, 14623, 14624, 16072], "val": [12255], "test": [12169, 36347]}
    source = sources.write_isic(tmp_path / "isic", isic.ARCHIVES_2018, numbers)
    official, paper = prepare("isic2018", source), prepare("isic2018_paper", source)
    assert official.describe_count("test") == "2 of 1000 images"
    assert get_ids(paper, "val") == ["ISIC_0013819", "ISIC_0014623"]
    assert get_ids(paper, "test") == ["ISIC_0014624", "ISIC_0016072"]
    assert paper.describe_count("train") == "2 of 1815 images"


def test_7_3_protocol_resplits_train_and_val_and_labels_results(tmp_path):
    numbers = {"train": list(range(17)), "val": [20, 21, 22], "test": [30, 31]}
    source = sources.write_isic(tmp_path / "isic", isic.ARCHIVES_2017, numbers)
    official, resplit = prepare("isic2017", source), prepare("isic2017_paper", source)
    assert resplit.describe_split("val") == "ISIC 2017 (7:3 protocol), val, 6 of 645 images"
    assert sorted(get_ids(resplit, "train") + get_ids(resplit, "val")) == get_ids(official, "train") + get_ids(
        official, "val"
    )
    assert get_ids(resplit, "test") == get_ids(official, "test")


def test_paper_split_boundaries_match_official_ids(assets):
    official = sorted((assets / "data/id_lists/ISIC2018_train.txt").read_text().split())
    assert (official[1815], official[1815 + 259]) == (isic.PAPER_FIRST_VAL_ID, isic.PAPER_FIRST_TEST_ID)


def test_ph2_has_a_fixed_split(tmp_path, data_dir):
    with pytest.raises(DataError, match=r"downloads/manual.*Register at"):
        prepare("ph2")
    source = sources.write_ph2(data_dir / "downloads/manual", range(400, 0, -2))
    dataset = prepare("ph2")
    assert [dataset.describe_count(split) for split in dataset.splits] == [
        "140 images",
        "20 images",
        "40 images",
    ]
    assert get_ids(dataset, "val")[:3] == ["IMD018", "IMD026", "IMD032"]
    assert prepare("ph2", shutil.copytree(source, tmp_path / "copy")).digest == dataset.digest
    for example in dataset.get_split("val"):
        np.testing.assert_array_equal(decode_native_mask(example), sources.make_pair(int(example["id"][3:]))[1])


def test_flat_source_is_split_reproducibly(tmp_path):
    first = prepare("folder", sources.write_flat_source(tmp_path / "a", range(20)))
    second = prepare("folder", sources.write_flat_source(tmp_path / "b", reversed(range(20))))
    assert [first.count_examples(split) for split in first.splits] == [14, 2, 4]
    assert len(set(get_ids(first, "all"))) == 20
    assert all(get_ids(first, split) == get_ids(second, split) for split in first.splits)


def test_missing_val_split_is_generated_from_train(tmp_path):
    dataset = prepare("folder", sources.write_split_source(tmp_path / "data", train=10, val=0, test=5))
    assert [dataset.count_examples(split) for split in dataset.splits] == [9, 1, 5]


def test_splits_nested_in_images_and_masks_are_preserved(tmp_path):
    for number, split in enumerate(["train", "train", "val", "test", "test"]):
        sources.write_pair(
            *(tmp_path / f"data/{kind}/{split}/{number}.png" for kind in ("images", "masks")), number
        )
    dataset = prepare("folder", tmp_path / "data")
    assert [get_ids(dataset, split) for split in dataset.splits] == [["0", "1"], ["2"], ["3", "4"]]


def test_nonstandard_split_name_is_rejected(tmp_path):
    sources.write_flat_source(sources.write_split_source(tmp_path / "data") / "holdout", [50])
    with pytest.raises(DataError, match="holdout is not named after a split"):
        prepare("folder", tmp_path / "data")


def test_record_follows_moved_source(tmp_path):
    prepare("folder", sources.write_split_source(tmp_path / "first"))
    prepare("folder", (tmp_path / "first").rename(tmp_path / "second"))
    sources.write_flat_source(tmp_path / "second/train", [50])
    assert len(tfds.data_source("lesion_folder", split="train")) == 9


def test_concurrent_builders_prepare_one_dataset(tmp_path):
    source = sources.write_split_source(tmp_path / "data")
    first, second = (tfds_isic.LesionFolder(source=source, image_size=32) for _ in range(2))
    first.download_and_prepare()
    second.download_and_prepare()
    assert second.info.metadata["digest"] == first.info.metadata["digest"]


def test_incomplete_ph2_is_labeled_incomplete(tmp_path):
    label = prepare("ph2", sources.write_ph2(tmp_path, range(20))).describe_split("test")
    assert label == "PH2 (incomplete, so not in the fixed split), test, 4 of 40 images"


def test_file_name_variants_are_paired(tmp_path):
    directory = tmp_path / "my data"
    names = {
        "a b.c.JPG": "a b.c_Mask.PNG",
        "caf\u00e9.png": "cafe\u0301_segmentation.png",
        "x_lesion.tif": "x_lesion.bmp",
    }
    for number, (image, mask) in enumerate(names.items()):
        sources.write_pair(directory / "Train/Images" / image, directory / "Train/masks" / mask, number)
    sources.write_flat_source(directory / "validation", [9])
    for hidden_name in (".DS_Store", "._a b.c.JPG", "Thumbs.db"):
        (directory / "Train/Images" / hidden_name).write_bytes(b"\0")
    dataset = prepare("folder", directory)
    assert dataset.splits == ["train", "val"]
    assert get_ids(dataset, "train") == ["a b.c", "caf\u00e9", "x_lesion"]


def test_symlinks_and_relative_paths_give_same_digest(tmp_path, monkeypatch):
    original = sources.write_split_source(tmp_path / "original")
    (tmp_path / "data/train").mkdir(parents=True)
    for part in ("train/images", "train/masks", "val", "test"):
        (tmp_path / "data" / part).symlink_to(original / part)
    (original / "train/images/again").symlink_to(".")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(original / "val")
    assert prepare("folder", "~/data").digest == prepare("folder", "..").digest


def test_incomplete_preparation_is_removed(tmp_path, data_dir):
    incomplete = data_dir / "lesion_folder/folder_32_array_record_0/incomplete.ABC_1.0.0"
    incomplete.mkdir(parents=True)
    assert prepare("folder", sources.write_split_source(tmp_path / "data")).count_examples("all") == 16
    assert not incomplete.exists()


def test_only_modified_sources_are_prepared_again(tmp_path, monkeypatch):
    directory = sources.write_split_source(tmp_path / "data")
    path = directory / "train/masks/case0.png"
    path.unlink()
    path = path.with_suffix(".bmp")  # Every BMP of one shape has the same length.
    sources.make_pair(0)[1].save(path)
    first, stat = prepare("folder", directory), path.stat()

    sources.make_pair(1)[1].save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = prepare("folder", directory)
    assert second.digest != first.digest

    monkeypatch.setattr(decoding, "decode_at_sizes", None)
    assert prepare("folder", directory).directory == second.directory


def test_all_errors_are_reported_together(tmp_path, data_dir):
    directory = sources.write_split_source(tmp_path / "data")
    (directory / "train/masks/case0.png").unlink()
    (directory / "train/images/case1.png").unlink()
    shutil.copy(directory / "train/images/case2.png", directory / "train/images/case2.jpg")
    sources.make_pair(0, (20, 20))[1].save(directory / "val/masks/case100.png")
    truncated = directory / "test/images/case200.png"
    truncated.write_bytes(truncated.read_bytes()[:200])
    with pytest.raises(DataError) as raised:
        prepare("folder", directory)
    for message in (
        "case0.png has no mask",
        "case1.png has no image",
        "the same id",
        "is 20×20",
        "200.png cannot",
    ):
        assert message in str(raised.value)
    assert not list(data_dir.rglob("*.array_record*"))


@pytest.mark.parametrize(("change", "message"), [(np.invert, "look inverted"), (np.zeros_like, "all empty")])
def test_inverted_or_empty_train_masks_are_rejected(change, message, tmp_path):
    directory = sources.write_split_source(tmp_path / "data")
    for path in directory.glob("*/masks/*"):
        Image.fromarray(change(np.asarray(Image.open(path)))).save(path)
    with pytest.raises(DataError, match=message):
        prepare("folder", directory)


def test_minority_of_inverted_masks_logs_warning(tmp_path, caplog):
    path = sources.write_split_source(tmp_path / "data") / "train/masks/case3.png"
    Image.fromarray(np.invert(Image.open(path))).save(path)
    prepare("folder", tmp_path / "data")
    assert "may be inverted, with dark for lesion:\n  - case3" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("folder", "has no images/"), ("isic2018", "Training_Input.zip")]
)
def test_wrong_source_error_describes_layout(name, message, tmp_path):
    with pytest.raises(DataError, match=message):
        prepare(name, tmp_path)


def test_synthetic_images_are_seeded_and_have_dark_lesions():
    for seed in range(8):
        image, mask = map(np.asarray, synthetic_images.generate_sample(np.random.default_rng(seed)))
        np.testing.assert_array_equal(image, synthetic_images.generate_sample(np.random.default_rng(seed))[0])
        assert 0.01 < mask.mean() < 0.7
        assert np.median(image[mask]) < np.percentile(image[~mask], 75)


def test_synthetic_dataset_is_labeled_and_has_no_duplicates():
    dataset = prepare("synthetic_small")
    assert dataset.describe_split("test") == "synthetic lesions, test, 20 images"
    assert duplicates.find_cross_split_duplicates(dataset) == []


def test_spilling_to_disk_preserves_example_order(tmp_path, monkeypatch):
    source = sources.write_split_source(tmp_path / "data", train=30)

    def prepare_records(directory):
        builder = tfds_isic.LesionFolder(source=source, image_size=32, data_dir=tmp_path / directory)
        builder.download_and_prepare()
        assert not list(Path(builder.data_dir).glob("*.tmp"))
        return list(builder.as_data_source("train", deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES))

    def get_ids(records):
        return [re.search(rb"case\d+", record)[0] for record in records]

    in_memory = prepare_records("in_memory")
    monkeypatch.setattr(tfds_internals, "MAX_BYTES_IN_MEMORY", 10_000)
    assert get_ids(prepare_records("spilled")) == get_ids(in_memory) and len(in_memory) == 30
