"""Decoding of images in every orientation, mode and bit depth."""

import functools
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from lesion_io.errors import DataError
from lesion_io.images import formats, rotation
from lesion_io.images.decoding import decode_image
from lesion_io.masks import mask_values
from tests.helpers import sources
from tests.helpers.sources import encode_16_bit_png, encode_image

IMAGE, MASK = sources.make_pair(0, (60, 80))
GRAY_MASK = MASK.convert("L")


def decode_pixels(encoded):
    return decode_image(encoded, size=16)[0]


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied(format):
    pixels, shape = decode_image(
        encode_image(IMAGE.rotate(90, expand=True), format, exif=make_exif(6)), size=16
    )
    assert shape == (60, 80)
    assert np.abs(pixels - decode_pixels(encode_image(IMAGE)).astype(int)).mean() < 5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_apply_orientation_matches_exif_transpose(orientation):
    expected = formats.open_image(encode_image(GRAY_MASK, exif=make_exif(orientation)))
    formats.apply_exif_transpose(expected)
    np.testing.assert_array_equal(rotation.apply_orientation(GRAY_MASK, orientation), expected)
    assert rotation.is_shape_preserving(orientation, (60, 80)) == (orientation in (2, 3, 4))
    assert rotation.is_shape_preserving(orientation, (60, 60)) == (orientation != 1)


def test_exif_tag_of_wrong_type_is_ignored():
    orientation_tag = struct.pack("<HHII", 0x112, 3, 1, 6)
    resolution_tag = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")  # ASCII instead of RATIONAL.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_tag + resolution_tag + bytes(4)
    assert decode_image(encode_image(IMAGE, "JPEG", exif=exif), size=16)[1] == (80, 60)


def test_all_pixel_modes_decode_to_same_pixels():
    gray = IMAGE.convert("L")
    expected = decode_pixels(encode_image(gray.convert("RGB")))
    images = [gray, *(np.asarray(gray) * np.uint16(factor) for factor in (1, 257))]
    images += map(gray.convert, ("RGBA", "LA", "P"))
    files = [*map(encode_image, images), encode_image(gray.convert("CMYK"), "TIFF"), encode_image(gray, "BMP")]
    for encoded in files:
        np.testing.assert_array_equal(decode_pixels(encoded), expected)


@pytest.mark.parametrize("factor", [1, 257])
def test_16_bit_color_matches_8_bit(factor):
    actual = decode_pixels(encode_16_bit_png(np.asarray(IMAGE) * np.uint16(factor)))
    np.testing.assert_array_equal(actual, decode_pixels(encode_image(IMAGE)))


@pytest.mark.parametrize("factor", [4, 16, 64])
def test_unknown_value_range_is_rejected(factor):
    samples = np.asarray(IMAGE) * np.uint16(factor)
    for encoded in (encode_image(samples[..., 0]), encode_16_bit_png(samples)):
        with pytest.raises(DataError, match="range is unknown"):
            decode_pixels(encoded)


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_multi_frame_file_is_rejected(format):
    with pytest.raises(DataError, match="several frames"):
        decode_pixels(encode_image(IMAGE, format, save_all=True, append_images=[IMAGE.rotate(180)]))


def test_mpo_decodes_to_primary_frame():
    encoded = encode_image(IMAGE, "MPO", save_all=True, append_images=[GRAY_MASK.convert("RGB")])
    np.testing.assert_array_equal(decode_pixels(encoded), decode_pixels(encode_image(IMAGE, "JPEG")))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [12_500, 60_000])
def test_oversized_image_is_rejected_from_its_header(size):
    encoded = bytearray(encode_image(GRAY_MASK, "BMP"))
    encoded[18:26] = struct.pack("<ii", size, size)
    for read in (mask_values.decode_mask, functools.partial(decode_image, size=16), formats.read_pixel_count):
        with pytest.raises(DataError, match="limit of 150 megapixels"):
            read(bytes(encoded))
