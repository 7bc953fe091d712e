"""Reads YOLO segmentation labels: one text file per image, with a class index and a polygon on each line."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from lesion_io.annotations import documents
from lesion_io.annotations.rasterization import AnnotatedRegion, rasterize_regions
from lesion_io.errors import DataError, wrap_read_errors
from lesion_io.file_listing import SourceFile

FORMAT_NAME = "YOLO segmentation labels"
# Coordinates are normalized to [0, 1], but tools let a vertex overshoot the image.
MIN_COORDINATE, MAX_COORDINATE = -0.5, 1.5


class YoloReader:
    """Reads a source's YOLO label files.

    Args:
        files: All label files of the source.
        class_names: The name of each class index. A class without a name is labeled with its index.
        lesion_value: The names or indices of the lesion classes, joined with +. Optional if one is in use.
    """

    def __init__(
        self, files: Sequence[SourceFile], *, class_names: Mapping[int, str], lesion_value: str
    ) -> None:
        self._files, self._class_names, self._lock = files, class_names, threading.Lock()
        self._lesion_value = "+".join(map(self._resolve_label, lesion_value.split("+")))

    def to_mask_file(self, file: SourceFile, image: SourceFile) -> SourceFile:
        """Returns a copy of `file` whose `read` returns the encoded mask, at the size of `image`."""
        signature = f"{file.stat_signature} {sorted(self._class_names.items())}"
        read = functools.partial(self._render_mask, file, image)
        return dataclasses.replace(file, stat_signature=signature, read=read)

    def _resolve_label(self, text: str) -> str:
        is_index = text.strip().isdecimal() and text.strip() not in self._class_names.values()
        return self._class_names.get(int(text), text) if is_index else text

    def _render_mask(self, file: SourceFile, image: SourceFile) -> bytes:
        with self._lock:
            labels = documents.select_lesion_labels(self._label_counts, self._lesion_value, file.path.parent)
        height, width = documents.read_image_shape(image)
        regions = [
            AnnotatedRegion([_parse_polygon(values) * (width, height)], is_lesion=label in labels)
            for label, values in self._parse_lines(file)
            if label in labels or documents.is_background_label(label)
        ]
        return documents.encode_mask(Image.fromarray(rasterize_regions(regions, (height, width))))

    def _parse_lines(self, file: SourceFile) -> list[tuple[str, np.ndarray]]:
        """Returns the label and the remaining values of each non-empty line."""
        with documents.wrap_parse_errors(FORMAT_NAME):
            lines = filter(str.strip, file.read().decode("utf-8-sig").splitlines())
            rows = [np.array(line.split(), float) for line in lines]
            if not all(row[0].is_integer() for row in rows):
                raise DataError("a line does not start with a class index; export it again")
            return [(self._class_names.get(int(row[0]), str(int(row[0]))), row[1:]) for row in rows]

    @functools.cached_property
    def _label_counts(self) -> collections.Counter[str]:
        counts = collections.Counter[str]()
        for file in self._files:
            with contextlib.suppress(DataError), wrap_read_errors(file.path):  # Reported when its mask is read.
                counts.update(label for label, _ in self._parse_lines(file))
        return counts


def _parse_polygon(values: np.ndarray) -> np.ndarray:
    """Returns the normalized vertices as float [count, 2] of x and y."""
    if len(values) in (4, 5):  # The fifth value is a confidence.
        raise DataError("it has YOLO bounding boxes, not polygons; export it in the YOLO segmentation format")
    if len(values) < 6 or len(values) % 2:
        raise DataError(f"a line has {len(values)} coordinates, but a YOLO polygon has 3 or more x y pairs")
    if not ((values >= MIN_COORDINATE) & (values <= MAX_COORDINATE)).all():
        raise DataError("its coordinates are not normalized; YOLO polygons use fractions of the image size")
    return values.reshape(-1, 2)
