"""Error handling, size limits and label selection shared by the annotation readers."""

import contextlib
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image

from lesion_io.errors import AmbiguousMasksError, DataError, format_bullet_list, wrap_read_errors
from lesion_io.file_listing import SourceFile
from lesion_io.images.decoding import decode_at_sizes
from lesion_io.images.limits import check_pixel_count

MAX_IMAGE_SIZE = 2**16 - 1
# Limits per image. Rasterization time is proportional to the shape count and the total perimeter in pixels.
MAX_SHAPE_COUNT = 1000
MAX_PERIMETER = 10**7
BACKGROUND_LABELS = ("background", "_background_", "__ignore__")


@contextlib.contextmanager
def wrap_parse_errors(format_name: str) -> Iterator[None]:
    """Converts any exception caused by a malformed document into a DataError that names `format_name`."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise DataError(f"it is not valid JSON (line {error.lineno}); export it again") from None
    except KeyError as error:
        raise DataError(f"it lacks the key {error}, which {format_name} requires; export it again") from None
    except ArithmeticError, AttributeError, IndexError, RecursionError, TypeError, ValueError:
        raise DataError(f"it does not have the structure of {format_name}; export it again") from None


def validate_image_shape(height: Any, width: Any) -> tuple[int, int]:
    """Returns a declared `height` and `width` as integers, after checking them against the size limits."""
    height, width = int(height), int(width)
    check_pixel_count(width, height)
    if not (0 < height <= MAX_IMAGE_SIZE and 0 < width <= MAX_IMAGE_SIZE):
        raise DataError(
            f"it declares a size of {width}×{height}, but width and height must be from 1 to {MAX_IMAGE_SIZE}"
        )
    return height, width


def read_image_shape(image: SourceFile) -> tuple[int, int]:
    """Returns the height and width of the EXIF-transposed `image`, for annotations in relative coordinates."""
    with wrap_read_errors(image.path):
        return decode_at_sizes(image.read(), [])[1]


def parse_polygons(polygons: list[Any], shape: tuple[int, int]) -> list[np.ndarray]:
    """Returns each polygon's vertices as float [count, 2] of x and y, after checking them against `shape`."""
    parsed = [np.array(polygon, float).reshape(-1, 2) for polygon in polygons]
    if not all((np.abs(vertices) <= 4 * max(shape)).all() for vertices in parsed):
        raise DataError("one of its points is far outside the image")
    if sum(np.abs(vertices - np.roll(vertices, 1, axis=0)).sum() for vertices in parsed) > MAX_PERIMETER:
        raise DataError(f"the total perimeter of its polygons is over the limit of {MAX_PERIMETER:,} pixels")
    return parsed


def is_background_label(label: str) -> bool:
    return label.strip().lower() in BACKGROUND_LABELS


def select_lesion_labels(counts: Mapping[str, int], lesion_value: str, directory: PurePath) -> set[str]:
    """Returns the labels that `lesion_value` names or, if it is empty, the only foreground label in `counts`.

    Raises:
        AmbiguousMasksError: If a named label is unused, or several are used and none is named.
    """
    if lesion_value:
        labels = {lesion_value} if lesion_value in counts else set(map(str.strip, lesion_value.split("+")))
        if labels <= counts.keys():
            return labels
        cause = f"no shape has the label '{min(labels - counts.keys())}'"
    else:
        labels = {label for label in counts if not is_background_label(label)}
        if len(labels) <= 1:
            return labels
        cause = f"they have {len(labels)} labels"
    total = sum(counts.values())
    raise AmbiguousMasksError(
        f"Cannot determine which shapes in {directory} are lesions: {cause}. Their labels are:"
        + format_bullet_list([f"{label}: {count} of {total} shapes" for label, count in counts.items()])
        + "\nSet the lesion label with --config.data.lesion_value=LABEL. Join several with +."
    )


def encode_mask(mask: Image.Image) -> bytes:
    """Encodes `mask` without compression, so that a dataset's digest does not depend on a library version."""
    buffer = io.BytesIO()
    mask.save(buffer, "PPM")
    return buffer.getvalue()
