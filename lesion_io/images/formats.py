"""Opens image files of every supported format within the size limit, and applies their EXIF orientation."""

import contextlib
import functools
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from lesion_io.errors import DataError, format_unsupported_message
from lesion_io.images import dicom
from lesion_io.images.limits import MULTI_FRAME_MESSAGE, TOO_LARGE_MESSAGE, check_pixel_count, check_value_range
from lesion_io.images.rotation import AXIS_SWAPPING_ORIENTATIONS

# Phones add previews and depth maps to these, and mark one frame as the primary image.
FORMATS_WITH_PRIMARY_FRAME = ("MPO", "HEIF")
DECODER_BLOCK_BYTES = 2**23  # A decoding thread waits for the GIL after each block. Pillow's default is 64 KB.


def open_image(encoded: bytes, *, is_mask: bool = False) -> Image.Image:
    """Opens `encoded`, lazily where the format allows. Its size is checked before anything is decoded.

    Args:
        encoded: The bytes of the file.
        is_mask: Whether to accept a DICOM Segmentation object.
    """
    with _convert_size_error():
        image = dicom.open_dicom(encoded, is_mask=is_mask) if dicom.is_dicom(encoded) else _open_header(encoded)
        if image.format == "TIFF" and (_is_preview(image) or encoded[8:10] == b"CR"):
            raise DataError(format_unsupported_message("a camera's RAW file"))  # Pillow opens its thumbnail.
        if _has_multiple_frames(image):
            raise DataError(MULTI_FRAME_MESSAGE)
    if isinstance(image, ImageFile.ImageFile) and _is_16_bit_color(image):
        return _select_significant_bytes(image, encoded)
    return image


def read_pixel_count(encoded: bytes) -> int:
    """Returns the width times the height from the header of `encoded`, without decoding any pixel."""
    with _convert_size_error():
        width, height = dicom.read_size(encoded) if dicom.is_dicom(encoded) else _open_header(encoded).size
    return width * height


def get_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, from 1 (no transformation) to 8."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def get_oriented_shape(image: Image.Image) -> tuple[int, int]:
    """Returns the height and width that `image` has after `apply_exif_transpose`."""
    # Pillow reports the size of a TIFF with its orientation applied.
    is_swapped = get_orientation(image) in AXIS_SWAPPING_ORIENTATIONS and image.format != "TIFF"
    return (image.width, image.height) if is_swapped else (image.height, image.width)


def apply_exif_transpose(image: Image.Image) -> None:
    """Applies the EXIF orientation to `image` in place."""
    # Pillow caches the parsed tags. Without the raw ones it skips re-serializing, which a malformed tag breaks.
    image.getexif()
    for key in ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"):
        image.info.pop(key, None)
    ImageOps.exif_transpose(image, in_place=True)


@contextlib.contextmanager
def _convert_size_error() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:  # Pillow's own limit is slightly above MAX_PIXELS.
        raise DataError(TOO_LARGE_MESSAGE) from None


def _open_header(encoded: bytes) -> Image.Image:
    if encoded.startswith(b"\x93NUMPY"):
        raise DataError(format_unsupported_message("a NumPy array"))
    if encoded[4:8] == b"ftyp":
        _register_heif_opener()
    image = Image.open(io.BytesIO(encoded))
    check_pixel_count(*image.size)
    image.decodermaxblock = DECODER_BLOCK_BYTES
    return image


@functools.cache
def _register_heif_opener() -> None:
    import pillow_heif  # Slow to import, and rarely needed.

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _is_preview(tiff: Image.Image) -> bool:
    return tiff.getexif().get(ExifTags.Base.NewSubfileType) == 1


def _has_multiple_frames(image: Image.Image) -> bool:
    if image.format in FORMATS_WITH_PRIMARY_FRAME or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    image.seek(1)
    is_preview = _is_preview(image)
    image.seek(0)
    return not is_preview


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return False
    return _get_raw_mode(image.tile[0]).startswith(("RGB;16", "RGBA;16"))


def _select_significant_bytes(image: ImageFile.ImageFile, encoded: bytes) -> Image.Image:
    """Returns the high bytes of 16-bit color, as Pillow does, or the low bytes if all high bytes are 0."""
    high_bytes = Image.open(io.BytesIO(encoded))
    max_high_byte = int(np.asarray(high_bytes)[..., :3].max())
    check_value_range(0, max_high_byte << 8)
    if max_high_byte:
        return high_bytes
    bands, byte_order = _get_raw_mode(image.tile[0]).split(";16")
    swapped_mode = f"{bands};16{'L' if byte_order == 'B' else 'B'}"
    image.tile = [
        tile._replace(args=(swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode)
        for tile in image.tile
    ]
    return image


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    """Returns the pixel layout in the file, such as "RGB;16B"."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)
