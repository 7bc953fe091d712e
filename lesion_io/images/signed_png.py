"""PNG files signed with a checksum of their pixels.

Ground truth and predictions have the same file names. The signature tells a model's output from a mask that a
person drew or corrected.
"""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from lesion_io.errors import DECODE_ERRORS, DataError
from lesion_io.images import formats

SIGNATURE_KEY = "mcan-jax prediction"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
UP_FILTER = 2
GRAY_COLOR_TYPE, RGB_COLOR_TYPE = 0, 2


def encode_signed_png(image: Image.Image | np.ndarray) -> bytes:
    """Encodes a bool mask, or a gray or RGB image, with the signature as its only metadata."""
    array = np.asarray(image)
    (height, width), is_mask, is_rgb = array.shape[:2], array.dtype == bool, array.ndim == 3
    pixels = np.packbits(array, axis=1) if is_mask else array.reshape(height, -1)
    # Pillow spends most of its time trying every filter on every row. "Up" alone compresses nearly as well.
    rows = np.full((height, 1 + pixels.shape[1]), UP_FILTER, np.uint8)
    rows[:, 1:] = pixels
    rows[1:, 1:] -= pixels[:-1]
    compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY if is_rgb else zlib.Z_RLE)
    compressed = compressor.compress(rows.data) + compressor.flush()
    bit_depth, color_type = 1 if is_mask else 8, RGB_COLOR_TYPE if is_rgb else GRAY_COLOR_TYPE
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    text_chunks = [(chunk_type, data) for chunk_type, data, _ in create_signature(pixels).chunks]
    buffer = io.BytesIO()
    buffer.write(PNG_MAGIC)
    for chunk_type, data in ((b"IHDR", header), *text_chunks, (b"IDAT", compressed), (b"IEND", b"")):
        PngImagePlugin.putchunk(buffer, chunk_type, data)
    return buffer.getvalue()


def create_signature(image: Image.Image | np.ndarray) -> PngImagePlugin.PngInfo:
    """Returns the text chunk with the checksum of `image`, for Pillow's `pnginfo` argument.

    Args:
        image: The image exactly as it will be saved, or the bytes of its rows as an array.

    Example:
        >>> image.save("mask.png", pnginfo=create_signature(image))
        >>> has_valid_signature(Image.open("mask.png"))
        True
    """
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(SIGNATURE_KEY, _compute_checksum(image))
    return metadata


def has_valid_signature(image: Image.Image) -> bool:
    """Returns whether an opened file has a signature that matches its pixels."""
    return SIGNATURE_KEY in image.info and image.info[SIGNATURE_KEY] == _compute_checksum(image)


def is_unmodified_png(content: bytes) -> bool:
    """Returns whether `content` decodes, and has a signature that matches its pixels."""
    try:
        return has_valid_signature(formats.open_image(content))
    except (DataError, *DECODE_ERRORS):
        return False


def is_signed(path: Path) -> bool:
    """Returns whether the file at `path` has a signature, valid or not. It reads only the first bytes."""
    try:
        with path.open("rb") as file:
            return SIGNATURE_KEY.encode() in file.read(256)
    except OSError:
        return False


def _compute_checksum(image: Image.Image | np.ndarray) -> str:
    return f"{zlib.crc32(image.tobytes()):08x}"
