"""Preparation decodes an image once if possible, with the same pixels as decoding for each size."""

import io
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from lesion_io.images import decoding
from mcan_jax.data.loading import prepare_dataset
from tests.helpers import sources
from tfds_isic.builders import tfds_internals

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED_PRIMARIES = SRGB.replace(b"gXYZ", b"?XYZ").replace(b"bXYZ", b"gXYZ").replace(b"?XYZ", b"bXYZ")


def make_exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "AVIF"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decoding_at_several_sizes_equals_separate_decoding(format, mode):
    image = sources.make_pair(0, (130, 170))[0].convert(mode)
    encoded = sources.encode_image(image, format, exif=make_exif(6), icc_profile=SWAPPED_PRIMARIES, speed=10)
    sizes = [64, 16, 40, 128, 16]
    resized, shape, _ = decoding.decode_at_sizes(encoded, sizes)
    assert shape == (170, 130)
    for size, pixels in zip(sizes, resized, strict=True):
        np.testing.assert_array_equal(pixels, decoding.decode_image(encoded, size=size)[0])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_jpeg_and_png_resizing_is_stable_across_releases(format):
    encoded = sources.encode_image(sources.make_pair(0, (400, 500))[0], format)
    image = Image.open(io.BytesIO(encoded))
    image.draft("RGB", (8, 8))
    expected = image.resize((8, 8), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(decoding.decode_image(encoded, size=8)[0], expected)


def test_reducing_gap_gives_nearly_equal_pixels():
    encoded = sources.encode_image(sources.make_pair(0, (400, 500))[0], "AVIF", speed=10)
    expected = Image.open(io.BytesIO(encoded)).resize((32, 32), Image.Resampling.BILINEAR)
    assert np.abs(decoding.decode_image(encoded, size=32)[0].astype(int) - expected).mean() < 0.5


def test_exif_orientation_takes_precedence_over_xmp():
    image, options = sources.make_pair(0)[0], {"exif": make_exif(1), "icc_profile": SWAPPED_PRIMARIES}
    without_xmp = sources.encode_image(image, "JPEG", **options)
    with_xmp = sources.encode_image(image, "JPEG", xmp=b'<x tiff:Orientation="6"/>', **options)
    np.testing.assert_array_equal(
        decoding.decode_image(with_xmp, size=16)[0], decoding.decode_image(without_xmp, size=16)[0]
    )


@pytest.mark.parametrize("max_bytes", [tfds_internals.MAX_BYTES_IN_MEMORY, 10_000])
def test_duplicate_search_decodes_each_image_once(max_bytes, tmp_path, data_dir, monkeypatch):
    source = str(sources.write_flat_source(tmp_path / "data", range(12)))
    without_search = prepare_dataset("folder", source, 32, group_duplicates=False)
    expected = list(without_search.get_split("all"))
    shutil.rmtree(data_dir)  # Otherwise the identical dataset is reused.

    opened, open_image = [], decoding.open_image
    monkeypatch.setattr(decoding, "open_image", lambda encoded: opened.append(encoded) or open_image(encoded))
    monkeypatch.setattr(tfds_internals, "MAX_BYTES_IN_MEMORY", max_bytes)
    dataset = prepare_dataset("folder", source, 32)
    assert len(opened) == 12
    assert dataset.digest == without_search.digest
    np.testing.assert_equal(list(dataset.get_split("all")), expected)
