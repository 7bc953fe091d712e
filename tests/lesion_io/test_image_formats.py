"""Image files as phones and cameras save them."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image
from pydicom import uid

from lesion_io.errors import DataError, wrap_read_errors
from lesion_io.images import decoding
from tests.helpers.sources import encode_image
from tests.lesion_io.samples import BGR_PROFILE, HEIC_PATH, IMAGE, PIXELS, SRGB_PROFILE, encode_dicom


def decode_pixels(encoded, name="image"):
    with wrap_read_errors(name):
        return decoding.decode_image(encoded, size=16)[0].astype(int)


def set_size_to_169_megapixels(encoded):
    """Overwrites the size in the header of a HEIC or AVIF file."""
    offset = encoded.index(b"ispe") + 8
    return encoded[:offset] + struct.pack(">2I", 13_000, 13_000) + encoded[offset + 8 :]


def test_heic_orientation_is_applied():
    pixels, shape = decoding.decode_image(HEIC_PATH.read_bytes(), size=16)
    assert shape == (96, 64)
    np.testing.assert_allclose(pixels[[2, 2, 13], [13, 2, 13]], [(90, 50, 30), *[(200, 160, 140)] * 2], atol=6)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("encoded", "name", "message"),
    [
        (encode_dicom(Rows=60_000, Columns=60_000), "a.dcm", "limit of 150 megapixels"),
        (set_size_to_169_megapixels(HEIC_PATH.read_bytes()), "a.heic", "limit of 150 megapixels"),
        (set_size_to_169_megapixels(encode_image(IMAGE, "AVIF")), "a.avif", "limit of 150 megapixels"),
        (encode_dicom(np.stack([PIXELS] * 2)), "a.dcm", "several frames"),
        (encode_dicom(syntax=uid.JPEGLosslessSV1, frame=b"00"), "a.dcm", "needs a decoder|corrupt"),
        (encode_dicom()[:-500], "a.dcm", "DICOM data is corrupt"),
        (encode_dicom(PhotometricInterpretation="HSV"), "a.dcm", "Photometric Interpretation is not supported"),
        (
            encode_dicom(PIXELS[:8, :8], syntax=uid.JPEGBaseline8Bit, frame=encode_image(IMAGE, "JPEG")),
            "a.dcm",
            "header does not match its JPEG data",
        ),
        (HEIC_PATH.read_bytes()[:-60], "a.heic", "cannot be read"),
        (b"", "a.CR3", r"camera's RAW file \(.cr3\)"),
        (b"", "a.nii.gz", "medical volume"),
        (encode_image(IMAGE, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: 1}), "upload", "RAW file"),
        (b"\x93NUMPY", "upload", "NumPy array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_names_the_cause(encoded, name, message):
    with pytest.raises(DataError, match=message) as error:
        decode_pixels(encoded, name)
    assert "Doe" not in str(error.value)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_icc_profile_is_converted_to_srgb(mode):
    encoded = encode_image(Image.fromarray(PIXELS[..., ::-1]).convert(mode), icc_profile=BGR_PROFILE)
    assert np.abs(decode_pixels(encoded) - decode_pixels(encode_image(IMAGE))).max() <= 1


@pytest.mark.parametrize("profile", [SRGB_PROFILE, b"corrupt"], ids=["srgb", "corrupt"])
def test_srgb_or_corrupt_profile_has_no_effect(profile):
    actual = decode_pixels(encode_image(IMAGE, icc_profile=profile))
    np.testing.assert_array_equal(actual, decode_pixels(encode_image(IMAGE)))


def test_slow_modules_are_imported_lazily():
    script = """
import sys, lesion_io.errors
assert not {"numpy", "PIL.Image"} & sys.modules.keys()
import lesion_io.images.input_image, lesion_io.masks.mask_reader, lesion_io.duplicates.matching
assert not {"pydicom", "pillow_heif", "scipy", "jax", "mcan_jax", "tfds_isic"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
