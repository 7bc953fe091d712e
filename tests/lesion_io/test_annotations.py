"""COCO, labelme and YOLO annotations, valid and corrupt."""

import base64
import copy
import json
import os
import random
from pathlib import PurePath

import numpy as np
import pytest
from PIL import Image, ImageDraw

from lesion_io.annotations import coco
from lesion_io.annotations.labelme import LabelmeReader
from lesion_io.annotations.rasterization import AnnotatedRegion, rasterize_regions
from lesion_io.annotations.yolo import YoloReader
from lesion_io.errors import DataError
from lesion_io.file_listing import SourceFile
from lesion_io.masks.binary_masks import decode_stored_mask
from lesion_io.masks.mask_reader import MaskReader
from mcan_jax.data.loading import prepare_dataset
from tests.helpers import sources

BOX = np.zeros((30, 40), bool)
BOX[5:15, 8:20] = True
POLYGON = [[8, 5, 20, 5, 20, 15, 8, 15]]
RUN_LENGTHS = {"size": [30, 40], "counts": [245, *[10, 20] * 11, 10, 615]}
COMPRESSED = {"size": [30, 40], "counts": "e7:d0000000000000000000000cb0"}  # BOX, as pycocotools encodes it.
SHAPES = [
    {"label": "lesion", "points": [[8, 5], [19, 5], [19, 14], [8, 14]]},
    {"label": "lesion", "shape_type": "rectangle", "points": [[19, 14], [8, 5]]},
    {
        "label": "lesion",
        "shape_type": "mask",
        "points": [[8, 5], [19, 14]],
        "mask": base64.b64encode(sources.encode_image(np.ones((10, 12), np.uint8))).decode(),
    },
]
CIRCLE = {"label": "lesion", "shape_type": "circle", "points": [[20, 15], [20, 25]]}


def make_coco_document(*segmentations, categories=None):
    labeled = zip(segmentations, categories or [1] * len(segmentations), strict=True)
    return {
        "images": [{"id": 7, "file_name": "case0.png", "width": 40, "height": 30}],
        "annotations": [{"image_id": 7, "category_id": id, "segmentation": each} for each, id in labeled],
        "categories": [{"id": 0, "name": "unused"}, {"id": 1, "name": "mole"}, {"id": 2, "name": "ruler"}],
    }


def make_labelme_document(*shapes):
    return {"imageHeight": 30, "imageWidth": 40, "shapes": list(shapes)}


def to_source_file(document):
    encoded = document if isinstance(document, bytes) else json.dumps(document).encode()
    return SourceFile(PurePath("notes/case0.json"), "", lambda: encoded)


def read_coco(document, value=""):
    masks = [entry.mask for entry in coco.read_entries([to_source_file(document)], lesion_value=value)]
    return [MaskReader([mask]).read(mask).to_array() for mask in masks]


def read_labelme(document, value=""):
    file = to_source_file(document)
    mask = LabelmeReader([file], lesion_value=value).to_mask_file(file)
    return [MaskReader([mask]).read(mask).to_array()]


@pytest.mark.parametrize("segmentations", [[POLYGON], [RUN_LENGTHS], [COMPRESSED], [POLYGON * 2, COMPRESSED]])
def test_coco_segmentation_encodings_give_same_mask(segmentations):
    np.testing.assert_array_equal(read_coco(make_coco_document(*segmentations)), [BOX])


def test_coco_keyhole_polygon_and_out_of_bounds_polygon():
    ring = [8, 5, 20, 5, 20, 15, 8, 15, 8, 5, 10, 7, 10, 9, 13, 9, 13, 7, 10, 7]
    expected = BOX.copy()
    expected[7:9, 10:13] = False
    np.testing.assert_array_equal(read_coco(make_coco_document([ring])), [expected])
    assert read_coco(make_coco_document([[-9, -9, 50, -9, 50, 50, -9, 50]]))[0].all()
    assert not read_coco(make_coco_document())[0].any()


def test_polygons_contain_pixels_whose_centers_are_inside():
    from matplotlib.path import Path

    generator = np.random.default_rng(0)
    centers = np.stack(np.meshgrid(np.arange(40), np.arange(30)), -1).reshape(-1, 2) + 0.5
    for _ in range(50):
        polygons = generator.uniform(-5, 45, (2, generator.integers(3, 12), 2))
        inside = [Path(polygon).contains_points(centers).reshape(30, 40) for polygon in polygons]
        np.testing.assert_array_equal(
            rasterize_regions([AnnotatedRegion(polygons)], (30, 40)), np.any(inside, 0)
        )


@pytest.mark.parametrize("shape", SHAPES)
def test_labelme_shape_types_give_same_mask(shape):
    np.testing.assert_array_equal(read_labelme(make_labelme_document(shape)), [BOX])


def test_labelme_circles_and_background_holes():
    assert read_labelme(make_labelme_document(CIRCLE))[0].sum() == pytest.approx(np.pi * 10.5**2, rel=0.02)
    assert not read_labelme(make_labelme_document(SHAPES[0], SHAPES[1] | {"label": "_background_"}))[0].any()


@pytest.mark.parametrize(
    ("read", "document"),
    [
        (read_coco, make_coco_document(POLYGON, [[0, 0, 3, 0, 3, 30]], categories=[1, 2])),
        (read_labelme, make_labelme_document(CIRCLE | {"label": "ruler"}, SHAPES[0] | {"label": "mole"})),
    ],
)
def test_several_labels_require_lesion_value(read, document):
    for value in ("", "naevus"):
        with pytest.raises(DataError, match=r"(?s)(?=.*ruler).*mole: 1 of 2 shapes.*data\.lesion_value"):
            read(document, value)
    np.testing.assert_array_equal(read(document, "mole"), [BOX])
    assert read(document, "mole+ruler")[0].sum() > BOX.sum()


HUGE_IMAGES = [{"id": 7, "file_name": "a.png", "width": 20_000, "height": 20_000}]


@pytest.mark.parametrize(
    ("read", "document", "message"),
    [
        (read_coco, make_coco_document(POLYGON) | {"images": HUGE_IMAGES}, "limit of 150 megapixels"),
        (read_coco, make_coco_document({"size": [10**6] * 2, "counts": [10**12]}), "do not match"),
        (read_coco, make_coco_document([]), "box with no segmentation"),
        (read_coco, make_coco_document([[-160, 0, 160, 160] * 20_000]), "over the limit"),
        (read_coco, b'{"images": [', "not valid JSON"),
        (read_labelme, {"imageHeight": 10**5, "imageWidth": 10**5, "shapes": []}, "limit of 150 megapixels"),
        (read_labelme, make_labelme_document(CIRCLE | {"points": [[0, 0], [1e12, 0]]}), "far outside"),
        (read_labelme, make_labelme_document(CIRCLE | {"shape_type": "line"}), "encloses no area"),
        (read_labelme, b"[" * 10**5, "does not have the structure"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_annotation_error_names_file_and_cause(read, document, message):
    with pytest.raises(DataError, match=f"case0.json.*{message}"):
        read(document)


@pytest.mark.parametrize("directory", ["masks", "images"])
def test_labelme_files_are_prepared(directory, tmp_path):
    source = sources.write_flat_source(tmp_path / "data", range(3))
    for number in range(3):
        (source / f"masks/case{number}.png").unlink()
        document = make_labelme_document(CIRCLE | {"label": "ruler"}, SHAPES[0])
        (source / directory / f"case{number}.json").write_text(json.dumps(document), encoding="utf-8-sig")
    if directory == "images":
        (source / "masks").rmdir()
    with pytest.raises(DataError, match="they have 2 labels"):
        prepare_dataset("folder", str(source), 32)
    examples = prepare_dataset("folder", str(source), 32, lesion_value="lesion").get_split("all")
    np.testing.assert_array_equal([decode_stored_mask(each["native_mask"]) for each in examples], [BOX] * 3)


FUZZ_VALUES = [None, True, -1, 0, 3, 0.5, 900, 10**9, 10**400, 1e308, float("nan"), float("inf"), "", "o" * 99]
FUZZ_VALUES += ["x.npy", "\ud800", "circle", "mask", [], {}, [[]], [None], [[1, 2]], [1, 2, 3], {"counts": ""}]


def iterate_keys(node):
    """Yields each container in a document with each of its keys."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from iterate_keys(node[key])


def mutate_document(document, generator):
    document = copy.deepcopy(document)
    for _ in range(generator.randint(1, 3)):
        node, key = generator.choice(list(iterate_keys(document)) or [([0], 0)])
        if generator.random() < 0.2:
            del node[key]
        else:
            node[key] = copy.deepcopy(generator.choice(FUZZ_VALUES))
    encoded = bytearray(json.dumps(document).encode())
    if generator.random() < 0.3:
        encoded[generator.randrange(len(encoded))] = generator.randrange(256)
    return bytes(encoded)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("read", "document"),
    [
        (read_coco, make_coco_document(POLYGON, RUN_LENGTHS, COMPRESSED)),
        (read_labelme, make_labelme_document(*SHAPES, CIRCLE)),
    ],
)
def test_corrupt_document_gives_mask_or_data_error(read, document):
    outcomes = set()
    for seed in range(int(os.environ.get("MCAN_FUZZ_ROUNDS", 500))):
        try:
            assert all(
                mask.dtype == bool and mask.ndim == 2
                for mask in read(mutate_document(document, random.Random(seed)))
            )
            outcomes.add("mask")
        except DataError as raised:
            assert "notes" in str(raised)
            outcomes.add("message")
    assert outcomes == {"mask", "message"}


@pytest.mark.parametrize("segmentation", [POLYGON[0], np.reshape(POLYGON, (4, 2)).tolist()])
def test_coco_accepts_flat_polygon_and_point_list(segmentation):
    np.testing.assert_array_equal(read_coco(make_coco_document(segmentation)), [BOX])


@pytest.mark.parametrize("name", ["background", "Background", "_background_"])
def test_coco_background_erases_only_preceding_shapes(name):
    hole, island, full_image = (
        [[10, 7, 14, 7, 14, 11, 10, 11]],
        [[11, 8, 12, 8, 12, 9, 11, 9]],
        [[0, 0, 40, 0, 40, 30, 0, 30]],
    )
    document = make_coco_document(full_image, RUN_LENGTHS, hole, island, categories=[2, 1, 2, 1])
    document["categories"][2]["name"] = name
    expected = BOX.copy()
    expected[7:11, 10:14] = False
    expected[8, 11] = True
    np.testing.assert_array_equal(read_coco(document), [expected])


def test_coco_instances_of_other_categories_may_overlap_the_lesion():
    document = make_coco_document(POLYGON, POLYGON, categories=[1, 2])
    np.testing.assert_array_equal(read_coco(document, "mole"), [BOX])


@pytest.mark.parametrize(
    ("shape_type", "points", "draw_expected"),
    [
        ("polygon", [[0, 0], [12, 0], [12, 29]], lambda draw: draw.polygon([0, 0, 12, 0, 12, 29], fill=0)),
        ("point", [[10, 9]], lambda draw: draw.ellipse([5, 4, 15, 14], fill=0)),
        ("line", [[0, 3], [39, 6]], lambda draw: draw.line([0, 3, 39, 6], fill=0, width=10)),
        (
            "linestrip",
            [[0, 0], [12, 8], [0, 29]],
            lambda draw: draw.line([(0, 0), (12, 8), (0, 29)], fill=0, width=10, joint="curve"),
        ),
    ],
)
def test_labelme_later_shape_of_any_label_erases_the_lesion(shape_type, points, draw_expected):
    marker = {"label": "marker", "shape_type": shape_type, "points": points}
    expected = Image.fromarray(BOX.astype(np.uint8))
    draw_expected(ImageDraw.Draw(expected))
    assert 0 < np.sum(expected) < BOX.sum()
    np.testing.assert_array_equal(read_labelme(make_labelme_document(SHAPES[0], marker), "lesion"), [expected])
    np.testing.assert_array_equal(read_labelme(make_labelme_document(marker, SHAPES[0]), "lesion"), [BOX])


@pytest.mark.parametrize(
    ("points", "rows", "columns"),
    [
        ([[7.6, 4.6], [18.6, 13.6]], slice(5, 15), slice(8, 20)),
        ([[8, 5], [10, 6]], slice(5, 7), slice(8, 11)),
        ([[-2.6, -2.4], [8.4, 6.6]], slice(0, 8), slice(0, 9)),
    ],
)
def test_labelme_bitmap_is_rounded_to_its_box_and_cropped(points, rows, columns):
    expected = np.zeros_like(BOX)
    expected[rows, columns] = True
    np.testing.assert_array_equal(
        read_labelme(make_labelme_document(SHAPES[2] | {"points": points})), [expected]
    )


YOLO_BOX = "0.2 0.1667 0.5 0.1667 0.5 0.5 0.2 0.5"


def read_yolo(text, value="", class_names=None):
    file = SourceFile(PurePath("labels/case0.txt"), "", text.encode)
    image = SourceFile(PurePath("images/case0.png"), "", lambda: sources.encode_image(sources.make_pair(0)[0]))
    mask = YoloReader([file], class_names=class_names or {}, lesion_value=value).to_mask_file(file, image)
    return MaskReader([mask]).read(mask).to_array()


@pytest.mark.parametrize("text", [f"0 {YOLO_BOX}", f"\ufeff3.0\t{YOLO_BOX} \r\n\r\n3 {YOLO_BOX}\r\n"])
def test_yolo_polygons_are_scaled_to_the_image(text):
    np.testing.assert_array_equal(read_yolo(text), BOX)


@pytest.mark.parametrize("value", ["mole", "1"])
def test_yolo_lesion_class_is_selected_by_name_or_index(value):
    text, class_names = f"1 {YOLO_BOX}\n0 0 0 1 0 1 1", {0: "ruler", 1: "mole"}
    with pytest.raises(DataError, match=r"(?s)mole: 1 of 2 shapes.*ruler"):
        read_yolo(text, "", class_names)
    np.testing.assert_array_equal(read_yolo(text, value, class_names), BOX)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0.5 0.5 0.2 0.2", "bounding boxes, not polygons"),
        (f"0 {YOLO_BOX} 0.9", "9 coordinates"),
        ("0 8 5 20 5 20 15", "not normalized"),
        ("0 nan 0 1 0 1 1", "not normalized"),
        (YOLO_BOX, "class index"),
        (f"mole {YOLO_BOX}", "structure of YOLO"),
    ],
)
def test_invalid_yolo_line_is_rejected(text, message):
    with pytest.raises(DataError, match=rf"case0\.txt.*{message}"):
        read_yolo(text)
