"""EXIF orientations: their effect on an image's shape, and on a mask that was drawn on its stored pixels.

Annotation tools differ in whether they apply the tag. If it only mirrors the image or rotates it by 180°, the
mask has the right size either way.
"""

import numpy as np
from PIL import ExifTags, Image, ImageOps

AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)


def is_shape_preserving(orientation: int, shape: tuple[int, int]) -> bool:
    """Returns whether `orientation` moves the pixels of an image, but leaves its `shape` unchanged."""
    return orientation != 1 and (orientation not in AXIS_SWAPPING_ORIENTATIONS or shape[0] == shape[1])


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Returns a copy of `image`, transposed as the EXIF `orientation` prescribes."""
    tagged = Image.fromarray(np.asarray(image))
    tagged.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(tagged)
