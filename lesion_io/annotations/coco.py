"""Reads COCO JSON: one file with the polygons or run-length encodings of many images."""

import collections
import dataclasses
import functools
import json
from collections.abc import Collection, Sequence
from pathlib import PurePath, PureWindowsPath
from typing import Any

from PIL import Image

from lesion_io.annotations import documents
from lesion_io.annotations.rasterization import AnnotatedRegion, rasterize_regions
from lesion_io.errors import DataError, wrap_read_errors
from lesion_io.file_listing import SourceFile

FORMAT_NAME = "COCO JSON"
LabeledSegmentations = list[tuple[str, Any]]  # The category name and `segmentation` of each annotation.


@dataclasses.dataclass(frozen=True)
class CocoEntry:
    """An image that a COCO file lists."""

    document_path: PurePath
    image_name: PurePath
    mask: SourceFile
    is_annotated: bool  # Whether it has any annotation, of any category.


def read_entries(files: Sequence[SourceFile], *, lesion_value: str) -> list[CocoEntry]:
    """Returns the images listed in `files`, ignoring JSON that is not COCO. Masks are rasterized on read."""
    images = [(file, *image) for file in files for image in _parse_images(file)]
    if not images:
        return []
    label_counts = collections.Counter(label for *_, segmentations in images for label, _ in segmentations)
    lesion_labels = documents.select_lesion_labels(label_counts, lesion_value, files[0].path.parent)
    entries = []
    for file, name, image, segmentations in images:
        read = functools.partial(_render_mask, image, segmentations, lesion_labels)
        mask = SourceFile(file.path / name.name, file.stat_signature, read)
        entries.append(CocoEntry(file.path, name, mask, is_annotated=bool(segmentations)))
    return entries


def _parse_images(file: SourceFile) -> list[tuple[PurePath, dict[str, Any], LabeledSegmentations]]:
    """Returns the file name, `images` item and segmentations of each image in `file`."""
    with wrap_read_errors(file.path), documents.wrap_parse_errors(FORMAT_NAME):
        document = json.loads(file.read())
        if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
            return []
        names = {category["id"]: str(category["name"]) for category in document.get("categories", [])}
        by_image: dict[Any, LabeledSegmentations] = {image["id"]: [] for image in document["images"]}
        if len(by_image) < len(document["images"]):
            raise DataError("two of its images have the same id; export it again")
        for annotation in document["annotations"]:
            if annotation["image_id"] not in by_image:
                raise DataError("it has annotations of an image that it does not list; export it again")
            label = names.get(annotation["category_id"], str(annotation["category_id"]))
            by_image[annotation["image_id"]].append((label, annotation.get("segmentation")))
        return [(PureWindowsPath(each["file_name"]), each, by_image[each["id"]]) for each in document["images"]]


def _render_mask(
    image: dict[str, Any], segmentations: LabeledSegmentations, lesion_labels: Collection[str]
) -> bytes:
    """Returns the encoded mask. COCO instances may overlap, so only a background category erases a lesion."""
    with documents.wrap_parse_errors(FORMAT_NAME):
        shape = documents.validate_image_shape(image["height"], image["width"])
        regions = [
            _parse_segmentation(segmentation, shape)._replace(is_lesion=label in lesion_labels)
            for label, segmentation in segmentations
            if label in lesion_labels or (segmentation and documents.is_background_label(label))
        ]
        return documents.encode_mask(Image.fromarray(rasterize_regions(regions, shape)))


def _parse_segmentation(segmentation: Any, shape: tuple[int, int]) -> AnnotatedRegion:
    if isinstance(segmentation, dict):
        return AnnotatedRegion(run_lengths=_parse_run_lengths(segmentation, shape))
    if not segmentation or not any(segmentation):
        raise DataError("it has a bounding box with no segmentation; export it with segmentations")
    if not isinstance(segmentation[0], list):  # One polygon as [x, y, x, y, ...].
        if len(segmentation) < 6:
            raise DataError("it has a polygon with fewer than 3 points; export it again")
        return AnnotatedRegion([segmentation])
    is_point_list = all(len(item) == 2 for item in segmentation)  # One polygon as [[x, y], [x, y], ...].
    return AnnotatedRegion([segmentation] if is_point_list else segmentation)


def _parse_run_lengths(segmentation: dict[str, Any], shape: tuple[int, int]) -> list[int]:
    counts = segmentation["counts"]
    lengths = _decode_compressed_counts(counts) if isinstance(counts, str) else list(map(int, counts))
    if tuple(segmentation["size"]) != shape or sum(lengths) != shape[0] * shape[1] or min(lengths) < 0:
        raise DataError("its run lengths do not match the image size; export it again")
    return lengths


def _decode_compressed_counts(text: str) -> list[int]:
    """Decodes signed integers stored as five data bits and one continuation bit per character."""
    lengths: list[int] = []
    value, bit_count = 0, 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or bit_count > 32:
            raise DataError("its compressed run lengths are corrupt; export it again")
        value, bit_count = value | (code & 0b11111) << bit_count, bit_count + 5
        if code & 0b100000:
            continue
        if code & 0b10000:
            value -= 1 << bit_count
        # From the fourth run on, the stored value is the difference from the run two positions before.
        lengths.append(value + lengths[-2] if len(lengths) > 2 else value)
        value, bit_count = 0, 0
    return lengths
