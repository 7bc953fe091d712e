"""A hash of an image that ignores its metadata. Prediction records store it, so it must not change."""

import hashlib
import io
import re

from PIL import Image, JpegImagePlugin

from lesion_io.errors import DataError
from lesion_io.images.formats import get_orientation

JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # The markers that start a segment with a length.
START_OF_SCAN = b"\xda"
JPEG_SCANS_END = re.compile(rb"\xff[\xd9\xfe\xe0-\xef]")  # End of image, or a comment or metadata segment.
STRIP_PIXELS = 2**20  # Hashing by strips avoids a second copy of a large image.
# These are lossy, so an edit changes whole blocks of pixels, and a sample of the rows detects it.
SAMPLED_FORMATS, SAMPLED_ROW_STRIDE = ("HEIF", "AVIF"), 4


def compute_identity(image: Image.Image) -> str:
    """Returns the SHA-256 of the size, EXIF orientation and pixel data of an image from `open_image`.

    A JPEG is hashed by its quantization tables and entropy-coded data, because decoding it at full size would
    cost several predictions. Any other image is loaded, and hashed by its pixels.
    """
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        assert isinstance(image.fp, io.BytesIO)
        tables = [list(table) for _, table in sorted(image.quantization.items())]
        digest = hashlib.sha256(f"{image.size} {get_orientation(image)} {tables}".encode())
        digest.update(_find_scan_data(image.fp.getvalue()))
        return digest.hexdigest()
    image.load()  # This also applies the orientation of a TIFF.
    digest = hashlib.sha256(f"{image.size} {get_orientation(image)}".encode())
    if image.format in SAMPLED_FORMATS:
        sample_size = image.width, max(1, image.height // SAMPLED_ROW_STRIDE)
        image = image.resize(sample_size, Image.Resampling.NEAREST)
    strip_height = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        strip.info.clear()
        # Optimizers reorder palettes and drop alpha, which prediction ignores.
        is_8_bit = not strip.mode.startswith(("I", "F"))
        digest.update((strip.convert("RGB") if is_8_bit and strip.mode != "RGB" else strip).tobytes())
    return digest.hexdigest()


def _find_scan_data(jpeg: bytes) -> memoryview:
    """Returns the bytes from the first scan to the end of the first image, which excludes any trailer."""
    offset = 0
    while marker := JPEG_MARKER.search(jpeg, offset):
        if marker[1] == START_OF_SCAN:
            end = JPEG_SCANS_END.search(jpeg, marker.end())
            return memoryview(jpeg)[marker.end() : end.start() if end else None]
        offset = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    raise DataError("its JPEG data has no scan; export it again")
