"""Crops a lesion from its image, for example as input to a classifier. Every interface uses this module."""

import dataclasses
import json
import math
import numbers
from typing import Any

import numpy as np
from PIL import Image

from lesion_io.errors import UserError
from lesion_io.images.input_image import InputImage
from lesion_io.images.signed_jpeg import encode_signed_jpeg
from lesion_io.images.signed_png import encode_signed_png
from mcan_jax.geometry.components import Box, compute_bounding_box, normalize_box
from mcan_jax.geometry.region_properties import pad_box

DEFAULT_MARGIN, DEFAULT_LONGEST_SIDE = 0.15, 512
MAX_FIXED_SIZE = 4096
ENCODERS = {"png": encode_signed_png, "jpeg": encode_signed_jpeg}
CROP_SOURCE_COLUMN = "crop_source"


@dataclasses.dataclass(frozen=True)
class CropOptions:
    """The geometry and file format of a crop.

    Attributes:
        margin: The padding on each edge of the bounding box, as a fraction of its longer side.
        square: Whether to extend the box to a square. It is shifted and its margin is reduced to fit in the
            image. A lesion that is longer than the image's shorter side is padded with black.
        size: The exact width and height of the crop in pixels. It implies `square`.
        longest_side: Without `size`, a larger crop is downscaled to this. None keeps the image's resolution.
        format: "png" or "jpeg".

    Raises:
        UserError: If a value is out of range.

    Example:
        >>> model.predict("lesion.jpg").save("predictions", crop=CropOptions(size=224, format="jpeg"))
    """

    margin: float = DEFAULT_MARGIN
    square: bool = False
    size: int | None = None
    longest_side: int | None = DEFAULT_LONGEST_SIDE
    format: str = "png"

    def __post_init__(self) -> None:
        margin, size, longest_side = self.margin, self.size, self.longest_side
        if not (isinstance(margin, numbers.Real) and 0 <= margin < math.inf):
            raise UserError(f"A crop's margin must be 0 or more, such as {DEFAULT_MARGIN}, not {margin!r}.")
        if size is not None and not (isinstance(size, numbers.Integral) and 1 <= size <= MAX_FIXED_SIZE):
            raise UserError(f"A crop's size must be one integer from 1 to {MAX_FIXED_SIZE}, not {size!r}.")
        if longest_side and not (isinstance(longest_side, numbers.Real) and 1 <= longest_side < math.inf):
            raise UserError(f"A crop's longest_side must be 1 or more, or None, not {longest_side!r}.")
        file_format = str(self.format).lower().replace("jpg", "jpeg")
        if file_format not in ENCODERS:
            raise UserError(f"A crop's format must be {' or '.join(ENCODERS)}, not {self.format!r}.")
        # Options that give the same crop must compare equal, also after a round trip through JSON.
        vars(self).update(
            margin=float(margin),
            square=bool(self.square or size),
            size=size and int(size),
            longest_side=int(longest_side) if longest_side else None,
            format=file_format,
        )

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> CropOptions:
        """Inverts `to_json`. An empty `text` gives the defaults."""
        return cls(**json.loads(text or "{}"))


DEFAULT_CROP_OPTIONS = CropOptions()


def create_crop_options(**fields: Any) -> CropOptions | None:
    """Returns options from those `fields` that are not None, or None if there are no such fields."""
    given_fields = {name: value for name, value in fields.items() if value is not None}
    return CropOptions(**given_fields) if given_fields else None


def get_crop_source(*, is_mask_empty: bool) -> str:
    """Returns the value of `CROP_SOURCE_COLUMN`."""
    return "center" if is_mask_empty else "lesion"


def encode_crop(image: InputImage, mask: np.ndarray, options: CropOptions) -> bytes:
    """Returns the signed file of the crop around `mask`, or of the center crop if `mask` is empty."""
    return ENCODERS[options.format](crop_box(image, compute_bounding_box(mask), mask.shape, options))


def crop_box(image: InputImage, box: Box | None, shape: tuple[int, ...], options: CropOptions) -> Image.Image:
    """Crops `box` from an `image` of `shape`. If `box` is None, crops the largest centered square."""
    if not box:
        region = _compute_square_box((0, 0, shape[1], shape[0]), min(shape), shape)
    elif options.square:
        box_side = max(box[2] - box[0], box[3] - box[1])
        padded_side = box_side + 2 * round(min(options.margin * box_side, min(shape)))
        region = _compute_square_box(box, max(box_side, min(padded_side, *shape)), shape)
    else:
        region = pad_box(box, min(options.margin, max(shape)), shape)

    width, height = region[2] - region[0], region[3] - region[1]
    side = max(width, height)
    output_side = options.size or min(side, options.longest_side or side)
    size = max(1, round(output_side * width / side)), max(1, round(output_side * height / side))
    crop = image.decode_region(normalize_box(region, shape), size)
    if not options.square or crop.width == crop.height:
        return crop
    padded_crop = Image.new("RGB", (output_side, output_side))
    padded_crop.paste(crop, ((output_side - crop.width) // 2, (output_side - crop.height) // 2))
    return padded_crop


def _compute_square_box(box: Box, side: int, shape: tuple[int, ...]) -> Box:
    """Centers a square of `side` pixels on `box`, then shifts and clips it to an image of `shape`."""
    width, height = min(side, shape[1]), min(side, shape[0])
    left = min(max((box[0] + box[2] - width) // 2, 0), shape[1] - width)
    top = min(max((box[1] + box[3] - height) // 2, 0), shape[0] - height)
    return left, top, left + width, top + height
