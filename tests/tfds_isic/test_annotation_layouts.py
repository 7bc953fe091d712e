"""Sources with YOLO labels, unannotated images, wildcard patterns, archives and unsupported formats."""

import json
import shutil

import pytest

from lesion_io.errors import DataError
from lesion_io.file_listing import SourceFile
from lesion_io.masks.mask_reader import MaskReader
from tests.helpers import sources
from tfds_isic import Ham10000, Isic2018, LesionFolder, Reading
from tfds_isic.builders import isic
from tfds_isic.metadata.diagnoses import find_diagnoses

YOLO_LINE = "0 0.2 0.1667 0.5 0.1667 0.5 0.5 0.2 0.5\n"
BOX_AREA = 120


def write_files(source, files):
    """Writes the given text, or an image where it is None."""
    for name, text in files.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        sources.make_pair(0)[0].save(source / name) if text is None else (source / name).write_text(text)
    return source


def list_pairs(source, **reading):
    manifest = LesionFolder(reading=Reading(**reading)).list_pairs(source)
    assert not manifest.unpaired and not manifest.ambiguous
    return manifest


def compute_mask_areas(manifest):
    return {pair.id: MaskReader([pair.mask]).read(pair.mask).to_array().sum() for pair in manifest.pairs}


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/{split}/{id}.jpg", "labels/{split}/{id}.txt"),
        ("{split}/images/{id}.jpg", "{split}/labels/{id}.txt"),
        ("{split}/{id}.jpg", "{split}/{id}.txt"),
        ("images/{id}.jpg", "labels/{id}.txt"),
    ],
)
def test_yolo_layouts_keep_their_splits(image, label, tmp_path):
    for split in ("train", "val", "test"):
        fields = {"split": split, "id": f"{split}.1"}
        files = {image.format(**fields): None, label.format(**fields): YOLO_LINE + "1 0 0 1 0 1 1"}
        write_files(tmp_path, files | {f"{split}.txt": f"./{image.format(**fields)}\n"})
    write_files(tmp_path, {"data.yaml": "names: [mole, ruler]"})
    manifest = list_pairs(tmp_path, lesion_value="mole")
    assert {split: [pair.id for pair in pairs] for split, pairs in manifest.splits.items()} == {
        split: [f"{split}.1"] for split in ("train", "val", "test")
    }
    by_patterns = list_pairs(tmp_path, images=image, masks=label, lesion_value="0")
    assert (
        list(compute_mask_areas(manifest).values())
        == list(compute_mask_areas(by_patterns).values())
        == [BOX_AREA] * 3
    )


def test_yolo_empty_label_file_is_lesion_free_except_from_label_studio(tmp_path):
    files = dict.fromkeys(["images/a.jpg", "images/empty.jpg", "images/missing.jpg"])
    write_files(
        tmp_path, files | {"labels/a.txt": YOLO_LINE, "labels/empty.txt": "", "labels/classes.txt": "mole"}
    )
    assert compute_mask_areas(list_pairs(tmp_path)) == {"a": BOX_AREA, "empty": 0}
    write_files(tmp_path, {"notes.json": '{"info": {"contributor": "Label Studio"}}'})
    assert compute_mask_areas(list_pairs(tmp_path)) == {"a": BOX_AREA}
    assert compute_mask_areas(list_pairs(tmp_path, unannotated="empty")) == {
        "a": BOX_AREA,
        "empty": 0,
        "missing": 0,
    }


def test_unannotated_coco_images_are_skipped_unless_declared_empty(tmp_path):
    images = [{"id": id, "file_name": f"{id}.jpg", "width": 40, "height": 30} for id in "ab"]
    annotations = [{"image_id": "a", "category_id": 1, "segmentation": [[8, 5, 20, 5, 20, 15, 8, 15]]}]
    document = json.dumps({"images": images, "annotations": annotations})
    write_files(tmp_path, {"images/a.jpg": None, "images/b.jpg": None, "result.json": document})
    manifest = list_pairs(tmp_path)
    assert compute_mask_areas(manifest) == {"a": BOX_AREA}
    assert "no annotation, such as b.jpg" in manifest.notes[0] and "data.unannotated=empty" in manifest.notes[0]
    assert compute_mask_areas(list_pairs(tmp_path, unannotated="empty")) == {"a": BOX_AREA, "b": 0}


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{id}.JPG", "segs/{id}_*.png"),
        ("images/{id}.JPG", "segs/*_{id}_*.png"),
        ("images/{id}.JPG", "segs/{id}*.png"),
        ("{id}.png", "{id}_*.png"),
        ("images/{id}_*.jpg", "segs/{id}.png"),
    ],
)
def test_wildcard_next_to_id_resolves_to_longest_known_id(images, masks, tmp_path):
    ids = ["ISIC_1", "ISIC_10", "ISIC_1_b" if "/" in masks else "ISIC_2_b"]
    names = {id: [each.format(id=id).replace("*", "A0_T1") for each in (images, masks)] for id in ids}
    write_files(tmp_path, {name: None for pair in names.values() for name in pair})
    pairs = list_pairs(tmp_path, images=images, masks=masks).pairs
    assert {
        pair.id: [str(file.path.relative_to(tmp_path)) for file in (pair.image, pair.mask)] for pair in pairs
    } == names


def test_mask_pattern_selects_one_annotator(tmp_path):
    names = ["images/a.jpg", "images/b.jpg", "segs/a_A0_x.png", "segs/b_A0_y.png", "segs/a_A1_z.png"]
    write_files(tmp_path, dict.fromkeys(names))
    manifest = list_pairs(tmp_path, images="images/{id}.jpg", masks="segs/{id}_A1_*.png")
    assert [pair.id for pair in manifest.pairs] == ["a"] and "Skipping 1 images" in manifest.notes[0]
    with pytest.raises(DataError, match=r"a_A0_x\.png and .*a_A1_z\.png have the same id.*Narrow data\.masks"):
        list_pairs(tmp_path, images="images/{id}.jpg", masks="segs/{id}_*.png")


SUPERVISELY = json.dumps({"size": {"height": 30, "width": 40}, "objects": []})
RESULT_LIST = json.dumps([{"image_id": "a", "score": 0.9, "segmentation": {}}])


@pytest.mark.parametrize(
    ("files", "reading", "format_name"),
    [
        ({"train/img/a.jpg": None, "train/ann/a.jpg.json": SUPERVISELY}, {}, "Supervisely"),
        ({"ds0/img/a.jpg": None, "ds0/ann/a.jpg.json": SUPERVISELY}, {}, "Supervisely"),
        (
            {"img/a.jpg": None, "ann/a.jpg.json": SUPERVISELY},
            {"images": "img/{id}.jpg", "masks": "ann/{id}.jpg.json"},
            "Supervisely",
        ),
        ({"images/a.jpg": None, "train.csv": "ImageId,EncodedPixels\na.jpg,1 2"}, {}, "run-length"),
        ({"images/a.jpg": None, "m.csv": "id;mask\na;1 2 31 2 61 2"}, {"masks": "m.csv"}, "run-length"),
        ({"images/a.jpg": None, "results.json": RESULT_LIST}, {}, "COCO result list"),
        ({"images/a.jpg": None, "results.json": RESULT_LIST}, {"masks": "results.json"}, "COCO result list"),
    ],
)
def test_unsupported_format_is_named(files, reading, format_name, tmp_path):
    with pytest.raises(DataError, match=f"{format_name}.*not supported"):
        list_pairs(write_files(tmp_path, files), **reading)


def test_archives_in_source_are_reported(tmp_path):
    write_files(sources.write_flat_source(tmp_path, range(3)), {"images/batch2.tar.gz": ""})
    assert "batch2.tar.gz. Extract them" in list_pairs(tmp_path).notes[0]
    shutil.rmtree(tmp_path / "masks")
    for builder in (LesionFolder, Isic2018, Ham10000):
        with pytest.raises(DataError, match=r"batch2\.tar\.gz\. Extract them"):
            builder(source=tmp_path)


def test_kaggle_ham10000_has_diagnoses_and_names_its_missing_table(tmp_path):
    source = write_files(
        tmp_path / "ham", {"GroundTruth.csv": "image,MEL,NV,BCC\na,1.0,0.0,0.0\nb,0,0,1\nc,0,0,0"}
    )
    assert find_diagnoses("abcd", [source]) == {"a": "melanoma", "b": "basal cell carcinoma", "c": ""}
    with pytest.raises(DataError, match=r"Kaggle.*HAM10000_metadata.*mcan:folder"):
        Ham10000(source=source)
    assert "mcan:ham10000" in list_pairs(sources.write_flat_source(source, range(3))).notes[0]
    write_files(source, {"GroundTruth.csv": "image,area\na,1"})
    assert find_diagnoses("a", [source]) == {}


def test_isic_2018_training_directories_alone_name_the_paper_split(tmp_path, caplog):
    builder = Isic2018(
        source=sources.write_isic(tmp_path / "isic", isic.ARCHIVES_2018, {"train": [1]}), image_size=32
    )
    builder.download_and_prepare()
    assert "mcan:isic2018_paper" in caplog.text and "mcan:isic2018_paper" in builder.describe_missing_split(
        "val"
    )


def test_prediction_directory_is_listed_by_injected_function(tmp_path):
    source = sources.write_flat_source(tmp_path / "predictions", range(2))
    (source / ".mcan").mkdir()
    with pytest.raises(DataError, match=r"prediction directory.*--mode=prepare"):
        LesionFolder(source=source)
    pair = tuple(SourceFile.from_path(source / name / "case1.png") for name in ("images", "masks"))
    builder = LesionFolder(list_reviewed_pairs=lambda directory, notes: [pair])
    assert [(each.image, each.mask) for each in builder.list_pairs(source).pairs] == [pair]
