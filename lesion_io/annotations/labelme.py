"""Reads labelme JSON: one file of shapes per image, rasterized as in labelme's own export."""

import base64
import collections
import contextlib
import dataclasses
import functools
import json
import math
import threading
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from lesion_io.annotations import documents
from lesion_io.errors import DataError, wrap_read_errors
from lesion_io.file_listing import SourceFile
from lesion_io.images.formats import open_image

FORMAT_NAME = "labelme JSON"
MAX_POINT_COUNT = 100_000  # Per image.
STROKE_TYPES = ("line", "linestrip", "point")
LINE_WIDTH, POINT_RADIUS = 10, 5  # In pixels, as in labelme's export.


class LabelmeReader:
    """Reads a source's labelme `files`. They may embed their images, so parsing waits for the first read."""

    def __init__(self, files: Sequence[SourceFile], *, lesion_value: str) -> None:
        self._files, self._lesion_value, self._lock = files, lesion_value, threading.Lock()

    def to_mask_file(self, file: SourceFile) -> SourceFile:
        """Returns a copy of `file` whose `read` returns the encoded mask."""
        return dataclasses.replace(file, read=functools.partial(self._render_mask, file))

    def _render_mask(self, file: SourceFile) -> bytes:
        with self._lock:
            labels = documents.select_lesion_labels(self._label_counts, self._lesion_value, file.path.parent)
        with documents.wrap_parse_errors(FORMAT_NAME):
            return documents.encode_mask(_rasterize_document(json.loads(file.read()), labels))

    @functools.cached_property
    def _label_counts(self) -> collections.Counter[str]:
        counts = collections.Counter[str]()
        for file in self._files:
            with (
                contextlib.suppress(DataError),  # A corrupt file is reported when its mask is read.
                wrap_read_errors(file.path),
                documents.wrap_parse_errors(FORMAT_NAME),
            ):
                counts.update([str(shape["label"]) for shape in json.loads(file.read())["shapes"]])
        return counts


def _rasterize_document(document: dict[str, Any], lesion_labels: Collection[str]) -> Image.Image:
    """Returns the mask in mode 1. Shapes are drawn in order, so any other label erases an earlier lesion."""
    height, width = documents.validate_image_shape(document["imageHeight"], document["imageWidth"])
    shapes = document["shapes"]
    point_count = sum(len(shape["points"]) for shape in shapes)
    if len(shapes) > documents.MAX_SHAPE_COUNT or point_count > MAX_POINT_COUNT:
        raise DataError(
            f"it is over the limit of {documents.MAX_SHAPE_COUNT:,} shapes or {MAX_POINT_COUNT:,} points"
        )
    lesion_types = {shape.get("shape_type") for shape in shapes if str(shape["label"]) in lesion_labels}
    if lesion_types and lesion_types <= set(STROKE_TYPES):
        raise DataError(f"its lesion of type '{min(lesion_types)}' encloses no area; draw it as a polygon")
    polygons = documents.parse_polygons([shape["points"] for shape in shapes], (height, width))
    mask, has_lesion = Image.new("1", (width, height)), False
    for shape, points in zip(shapes, polygons, strict=True):
        is_lesion = str(shape["label"]) in lesion_labels
        if has_lesion := has_lesion or is_lesion:  # Before the first lesion there is nothing to erase.
            _draw_shape(mask, shape, points, value=255 if is_lesion else 0)
    return mask


def _draw_shape(mask: Image.Image, shape: dict[str, Any], points: np.ndarray, *, value: int) -> None:
    draw = ImageDraw.Draw(mask)
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            draw.polygon(points.ravel().tolist(), fill=value, outline=value)
        case "rectangle":
            draw.rectangle([*points.min(0), *points.max(0)], fill=value, outline=value)
        case "circle":
            center, point_on_circle = points
            radius = math.dist(center, point_on_circle)
            draw.ellipse([*(center - radius), *(center + radius)], fill=value, outline=value)
        case "point":
            (center,) = points
            draw.ellipse([*(center - POINT_RADIUS), *(center + POINT_RADIUS)], fill=value, outline=value)
        case "line" | "linestrip":
            draw.line(list(map(tuple, points.tolist())), fill=value, width=LINE_WIDTH, joint="curve")
        case "mask":
            _paste_bitmap(mask, base64.b64decode(shape["mask"]), points, value=value)
        case shape_type:
            raise DataError(f"it has a shape of the unsupported type '{shape_type}'; draw it as a polygon")


def _paste_bitmap(mask: Image.Image, encoded: bytes, box: np.ndarray, *, value: int) -> None:
    """Sets the bitmap's nonzero pixels to `value`. As in labelme, only a `box` of integers crops the bitmap."""
    image = open_image(encoded)
    bitmap = np.asarray(image if len(image.getbands()) == 1 else image.convert("L")) != 0
    (left, top), (right, bottom) = (map(round, corner) for corner in (box.min(0), box.max(0)))
    if (box == box.round()).all():
        bitmap = bitmap[: bottom - top + 1, : right - left + 1]
    mask.paste(value, (left, top), Image.fromarray(bitmap))
