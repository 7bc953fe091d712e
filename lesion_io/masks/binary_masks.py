"""Resizing, encoding and checksums of binary masks."""

import io
import zlib

import numpy as np
from PIL import Image


def to_pil_image(mask: np.ndarray) -> Image.Image:
    """Converts a bool mask to a grayscale image of 0 and 255."""
    return Image.fromarray(mask.view(np.uint8) * np.uint8(255))


def resize_mask(mask_image: Image.Image, *, size: int) -> np.ndarray:
    """Resizes a 0/255 image bilinearly, like the input image, and thresholds it to bool [size, size]."""
    return np.asarray(mask_image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=3)) > 127


def is_likely_inverted(mask: np.ndarray) -> bool:
    """Returns whether over 90% of the border of `mask` is foreground, and less of its interior."""
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return bool(border.mean() > 0.9 and mask.mean() < border.mean())


def compute_mask_checksum(mask: np.ndarray) -> str:
    """Returns "WIDTHxHEIGHT-CRC32" for a bool mask. The format is stored in per_image.csv."""
    return f"{mask.shape[1]}x{mask.shape[0]}-{zlib.crc32(np.packbits(mask).data):08x}"


def encode_stored_mask(mask_image: Image.Image) -> bytes:
    """Encodes a 0/255 image as the PNG that a prepared dataset stores."""
    buffer = io.BytesIO()
    mask_image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def decode_stored_mask(encoded: bytes) -> np.ndarray:
    """Decodes a PNG from `encode_stored_mask` to bool [height, width]."""
    return np.asarray(Image.open(io.BytesIO(encoded))) > 0


def read_stored_shape(encoded: bytes) -> tuple[int, int]:
    """Returns the height and width of a PNG from `encode_stored_mask`, without decoding it."""
    width, height = Image.open(io.BytesIO(encoded)).size
    return height, width
