"""The limits on pixel count, frame count and value range that apply to every image format."""

import numpy as np

from lesion_io.errors import DataError

MAX_PIXELS = 150_000_000
TOO_LARGE_MESSAGE = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels; save a smaller copy"
MULTI_FRAME_MESSAGE = "it has several frames or pages; save one of them as a separate file"


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(TOO_LARGE_MESSAGE)


def check_value_range(min_value: int, max_value: int) -> None:
    """Rejects 16-bit samples that span neither 8 nor 16 bits, since their depth may be 10, 12 or 14."""
    if min_value < 0 or not (max_value < 2**8 or 2**14 <= max_value < 2**16):
        raise DataError(f"its maximum value is about {max_value}, so its range is unknown; save it with 8 bits")


def convert_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Converts integer `samples` of unstated depth to 8 bits, if `check_value_range` accepts them."""
    max_value = int(samples.max())
    check_value_range(int(samples.min()), max_value)
    return (samples if max_value < 2**8 else samples >> 8).astype(np.uint8)
