"""The directory layouts of annotation tools and published datasets."""

import json
import shutil

import pytest

from lesion_io.errors import DataError
from mcan_jax.data.loading import prepare_dataset
from tests.helpers import sources
from tfds_isic import Ham10000, Isic2016, LesionFolder, Reading
from tfds_isic.builders import isic

SPLITS = ["train", "train", "val", "test"]
EXPECTED_IDS = {"train": ["c0", "c1"], "val": ["c2"], "test": ["c3"]}


def write_source(source, image, mask, names=None):
    for number, split in enumerate(SPLITS):
        fields = {"id": f"c{number}", "split": (names or {}).get(split, split)}
        sources.write_pair(source / image.format(**fields), source / mask.format(**fields), number)
    return source


def list_ids(source, **reading):
    """Returns the ids of each split, and asserts that every file is in exactly one pair."""
    manifest = LesionFolder(reading=Reading(**reading)).list_pairs(source)
    assert not manifest.unpaired and not manifest.ambiguous
    return {split: sorted(pair.id for pair in pairs) for split, pairs in manifest.splits.items()}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/{id}.jpg", "{split}/{id}_mask.png"),
        ("images/{split}/{id}.jpg", "labels/{split}/{id}.png"),
        ("{split}/images/{id}.jpg", "{split}/labels/{id}.png"),
        ("img_dir/{split}/{id}.jpg", "ann_dir/{split}/{id}.png"),
        ("images/{split}/{id}.jpg", "annotations/{split}/{id}.png"),
        ("{split}x/{id}.jpg", "{split}y/{id}_segmentation.png"),
        ("{split}x/X_{id}.bmp", "{split}y/Y_{id}.bmp"),
    ],
)
def test_layouts_with_predefined_splits(image, mask, tmp_path):
    assert list_ids(write_source(tmp_path, image, mask, {"val": "validation"})) == EXPECTED_IDS


def test_pascal_voc_with_and_without_lists(tmp_path):
    for directory in ("SegmentationClassPNG", "SegmentationObject"):
        write_source(tmp_path, "JPEGImages/{id}.jpg", directory + "/{id}.png")
    for directory, name in (("SegmentationClass", "c0.npy"), ("ImageSets/Segmentation", "default.txt")):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / name).write_text("c0")
    assert sum(map(len, list_ids(tmp_path).values())) == 4
    for split, ids in EXPECTED_IDS.items():
        (tmp_path / f"ImageSets/Segmentation/{split.title()}.txt").write_text("\r\n".join(ids))
    shutil.copy(tmp_path / "JPEGImages/c0.jpg", tmp_path / "JPEGImages/unlisted.jpg")
    assert list_ids(tmp_path) == EXPECTED_IDS


def test_nnunet_with_and_without_test_labels(tmp_path):
    write_source(
        tmp_path,
        "images{split}/{id}_0000.png",
        "labels{split}/{id}.png",
        {"train": "Tr", "val": "Tr", "test": "Ts"},
    )
    splits = list_ids(tmp_path)
    assert sorted(splits["train"] + splits["val"]) == ["c0", "c1", "c2"] and splits["test"] == ["c3"]
    shutil.rmtree(tmp_path / "labelsTs")
    assert list_ids(tmp_path).keys() == {"train", "val"}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("scans/{split}/{id}.jpg", "ground_truth/{split}-{id} (final).png"),
        ("{split}_set/{id}/photo.jpg", "{split}_set/{id}/{id}.png"),
        ("{split}_{id}.png", "{split}_{id}_gt.png"),
    ],
)
def test_custom_layout_requires_patterns(image, mask, tmp_path):
    with pytest.raises(DataError, match=r"data\.images='scans/\{id\}\.jpg' --config\.data\.masks"):
        list_ids(write_source(tmp_path, image, mask))
    assert list_ids(tmp_path, images=image, masks=mask) == EXPECTED_IDS


def test_preparation_uses_patterns_and_rejects_invalid_ones(tmp_path):
    source = str(write_source(tmp_path / "data", "scans/{split}/{id}.JPG", "ground_truth/{id}.png"))
    assert (
        prepare_dataset(
            "folder", source, 32, images="scans/**/{id}.*", masks="ground_truth/{id}.png"
        ).count_examples("all")
        == 4
    )
    with pytest.raises(DataError, match=r"matches the pattern scans/\{id\}"):
        prepare_dataset("folder", source, 32, images="scans/{id}.jpg", masks="ground_truth/{id}.png")
    with pytest.raises(DataError, match="must both contain"):
        prepare_dataset("folder", source, 32, images="scans/*/{id}.jpg")


def test_directories_named_like_splits_are_not_merged(tmp_path):
    with pytest.raises(DataError, match="give patterns"):
        list_ids(write_source(tmp_path, "{split}_set/{id}.jpg", "{split}_set/{id}_mask.png"))


def test_unsupported_label_suffix_is_reported(tmp_path):
    for path in list(write_source(tmp_path, "images/{id}.jpg", "labels/{id}.png").glob("labels/*")):
        path.rename(path.with_suffix(".xml"))
    with pytest.raises(DataError, match=r"only \.xml files"):
        list_ids(tmp_path)


def write_coco(path, names):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"id": n, "file_name": name, "width": 40, "height": 30} for n, name in enumerate(names)]
    shapes = [
        {"image_id": n, "category_id": 1, "segmentation": [[5, 5, 20, 5, 20, 15, 5, 15]]}
        for n in range(len(names))
    ]
    path.write_text(json.dumps({"images": images, "annotations": shapes, "categories": []}))


@pytest.mark.parametrize(
    ("image", "document", "name"),
    [
        ("{split}/{id}.jpg", "{split}/_annotations.coco.json", "{id}.jpg"),
        ("images/{split}/{id}.jpg", "annotations/instances_{split}.json", "{id}.jpg"),
        ("{split}2017/{id}.jpg", "annotations/instances_{split}2017.json", "C:\\photos\\{id}.jpg"),
        ("images/{id}.jpg", "{split}.json", "images/{id}.jpg"),
    ],
)
def test_coco_layouts(image, document, name, tmp_path):
    source = write_source(tmp_path / "data", image, "../unused/{id}.png")
    for split, ids in EXPECTED_IDS.items():
        write_coco(source / document.format(split=split), [name.format(id=id) for id in ids])
    assert list_ids(source) == list_ids(source, masks=document.format(split="*")) == EXPECTED_IDS


def test_coco_disambiguates_equal_file_names_by_split(tmp_path):
    for number, split in enumerate(EXPECTED_IDS):
        sources.write_pair(tmp_path / f"data/{split}/1.png", tmp_path / "unused.png", number)
        write_coco(tmp_path / f"data/annotations/{split}.json", ["1.png"])
    dataset = prepare_dataset("folder", str(tmp_path / "data"), 32)
    assert len({example["image"].tobytes() for example in dataset.get_split("all")}) == 3


def test_published_dataset_error_names_its_builder(tmp_path):
    published = {
        "isic2017": sources.write_isic(tmp_path / "a", isic.ARCHIVES_2017, {"test": [1]}),
        "isic2018": sources.write_isic(tmp_path / "b", isic.ARCHIVES_2018, {"train": [1]}),
        "ph2": sources.write_ph2(tmp_path / "c", [1]),
    }
    for name, source in published.items():
        with pytest.raises(DataError, match=f"--config=mcan:{name} --config.data.source={source}"):
            list_ids(source)


def test_isic_2016_holds_out_a_tenth_of_train(tmp_path):
    source = sources.write_isic(tmp_path / "isic", isic.ARCHIVES_2016, {"train": range(10), "test": [20, 21]})
    for path in list(source.glob("*/*_segmentation.png")):
        path.rename(path.with_name(path.name.replace("_seg", "_Seg")))
    dataset = prepare_dataset("isic2016", str(sources.zip_directories(source, tmp_path)), 32)
    counts = [dataset.describe_count(split) for split in dataset.splits]
    assert counts == ["9 of 810 images", "1 of 90 images", "2 of 379 images"]
    assert sum(Isic2016.OFFICIAL_COUNTS["official"].values()) == 900 + 379


def write_ham10000(directory, count):
    rows = ["lesion_id,image_id,dx"]
    for number in range(count):
        id = f"ISIC_{number:07d}"
        mask = directory / f"HAM10000_segmentations_lesion_tschandl/{id}_segmentation.png"
        sources.write_pair(directory / f"HAM10000_images_part_{1 + number % 2}/{id}.jpg", mask, number)
        rows.append(f"HAM_{number // 3},{id},nv")
    (directory / "HAM10000_metadata").write_text("\n".join(rows))
    return directory


@pytest.mark.parametrize("folds", [0, 3])
def test_ham10000_keeps_each_lesion_in_one_split_and_logs_license(folds, tmp_path, caplog):
    source = write_ham10000(tmp_path / "ham", 30)
    shutil.make_archive(source / "HAM10000_images_part_2", "zip", source / "HAM10000_images_part_2")
    shutil.rmtree(source / "HAM10000_images_part_2")
    shutil.copytree(source / "HAM10000_images_part_1", source / "again")
    dataset = prepare_dataset("ham10000", str(source), 32, folds=folds, group_duplicates=False)
    lesions = [{int(example["id"][5:]) // 3 for example in dataset.get_split(split)} for split in EXPECTED_IDS]
    assert (
        sum(map(len, lesions)) == 10 and dataset.count_examples("all") == 30 and "CC BY-NC 4.0" in caplog.text
    )


def test_missing_ham10000_error_has_download_url():
    with pytest.raises(DataError, match=r"doi\.org.*non-commercial"):
        prepare_dataset("ham10000", "", 32)
    assert sum(Ham10000.OFFICIAL_COUNTS["fixed"].values()) == 10_015
