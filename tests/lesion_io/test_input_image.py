"""The name, size and identity of an InputImage."""

import hashlib
import io
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, PngImagePlugin
from pydicom import uid

from lesion_io.errors import DataError
from lesion_io.images import formats, identity
from lesion_io.images.input_image import InputImage
from tests.helpers.sources import encode_16_bit_png, encode_image
from tests.lesion_io.samples import HEIC_PATH, IMAGE, PIXELS, SRGB_PROFILE, encode_dicom

JPEG = encode_image(IMAGE, "JPEG")


def make_exif(**tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif


def compute_identity(source):
    return InputImage(source).compute_identity()


def test_name_comes_from_argument_path_file_or_zip_member(tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(JPEG)
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.writestr("scans/b.jpg", JPEG)
        with archive.open("scans/b.jpg") as member:
            assert (image := InputImage(member)).name == "scans/b.jpg" and image.path is None
    with path.open("rb") as file, open(file.fileno(), "rb", closefd=False) as unnamed_file:
        assert InputImage(file).name == InputImage(path).name == str(path)
        assert InputImage(unnamed_file).name == InputImage(JPEG).name == InputImage(PIXELS).name == ""
        assert {InputImage(source, name="c").name for source in (file, path, JPEG, PIXELS)} == {"c"}
    with pytest.raises(DataError, match=r"^case7 cannot be read"):
        InputImage(b"text", name="case7").read_pixel_count()


def test_pixel_count_decodes_nothing(monkeypatch):
    files = [encode_image(IMAGE, format) for format in ("JPEG", "PNG", "TIFF", "WEBP", "AVIF")]
    files += [encode_16_bit_png(PIXELS * np.uint16(257)), encode_dicom()[:-500]]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("The image was decoded."))
    assert {InputImage(source).read_pixel_count() for source in (*files, PIXELS)} == {60 * 80}
    assert InputImage(HEIC_PATH).read_pixel_count() == 96 * 64


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_shape_and_pixels_do_not_depend_on_call_order(format):
    encoded = encode_image(IMAGE, format, exif=make_exif(Orientation=6))
    expected_pixels, expected_shape = InputImage(encoded).decode_resized(16)
    image = InputImage(encoded)
    assert image.read_shape() == expected_shape == (80, 60)
    image.compute_identity()
    assert image.read_shape() == expected_shape
    for _ in range(2):
        pixels, shape = image.decode_resized(16)
        assert shape == expected_shape
        np.testing.assert_array_equal(pixels, expected_pixels)


def test_prediction_reuses_the_decoding_of_the_identity(monkeypatch):
    calls, open_header = [], formats._open_header
    monkeypatch.setattr(formats, "_open_header", lambda encoded: calls.append(1) or open_header(encoded))
    image = InputImage(encode_image(IMAGE))
    image.compute_identity()
    image.decode_resized(16)
    assert len(calls) == 1


def test_jpeg_identity_ignores_metadata_without_decoding(monkeypatch):
    thumbnail = encode_image(IMAGE.resize((8, 8)), "JPEG")
    variants = [
        encode_image(IMAGE, "JPEG", comment="Reviewed"),
        encode_image(IMAGE, "JPEG", comment=thumbnail),
        encode_image(IMAGE, "JPEG", exif=make_exif(Artist="A", Orientation=1), xmp=b"<x/>", dpi=(300, 300)),
        encode_image(IMAGE, "JPEG", icc_profile=SRGB_PROFILE),
        encode_image(IMAGE, "MPO", save_all=True, append_images=[IMAGE.rotate(180)]),
        JPEG[:-2] + b"\xff\xfe\x00\x04ok" + JPEG[-2:],
        JPEG + b"trailer",
        encode_dicom(photometric="YBR_FULL", syntax=uid.JPEGBaseline8Bit, frame=JPEG),
    ]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("The image was decoded."))
    assert list(map(compute_identity, variants)) == [compute_identity(JPEG)] * len(variants)
    assert InputImage(variants[0]).compute_checksum() == hashlib.sha256(variants[0]).hexdigest()


def test_lossless_identity_depends_only_on_pixels(monkeypatch):
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", "Reviewed")
    variants = [
        encode_image(IMAGE, pnginfo=text, compress_level=1),
        encode_image(IMAGE.convert("RGBA")),
        encode_image(IMAGE, "TIFF", description="Reviewed"),
        encode_dicom(),
        encode_dicom(PatientName="Anonymous", syntax=uid.RLELossless),
        PIXELS,
    ]
    expected = compute_identity(encode_image(IMAGE))
    monkeypatch.setattr(identity, "STRIP_PIXELS", 600)
    assert set(map(compute_identity, variants)) == {expected}


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("TIFF", {}), ("AVIF", {})],
)
def test_identity_changes_with_pixels_or_orientation(format, options):
    edited = IMAGE.copy()
    edited.paste((255, 0, 0), (76, 56, 80, 60))
    files = [encode_image(image, format, **options) for image in (IMAGE, edited)]
    files += [encode_image(IMAGE, format, exif=make_exif(Orientation=value), **options) for value in (3, 6)]
    assert len(set(map(compute_identity, files))) == len(files)


def test_identity_matches_its_stored_definition():
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    assert compute_identity(encode_image(pixels)) == hashlib.sha256(b"(2, 2) 1" + pixels.tobytes()).hexdigest()
    tables = [[2] * 64]
    jpeg = encode_image(IMAGE.convert("L"), "JPEG", qtables=tables)
    scan_data = jpeg[jpeg.index(b"\xff\xda") + 2 : -2]
    assert compute_identity(jpeg) == hashlib.sha256(f"(80, 60) 1 {tables}".encode() + scan_data).hexdigest()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_array_is_copied_and_reads_like_a_pil_image(mode):
    array, expected = np.array(IMAGE.convert(mode)), InputImage(IMAGE.convert(mode))
    image = InputImage(array)
    array[:] = 0
    assert image.read_shape() == (60, 80) and image.compute_checksum() == expected.compute_checksum()


def test_subsampled_region_approximates_the_exact_one():
    smooth, box = IMAGE.resize((1600, 1200), Image.Resampling.BILINEAR), (0.1, 0.2, 0.8, 1)
    expected = np.asarray(InputImage(smooth).decode_region(box, (40, 30)), int)
    for source in (smooth, np.asarray(smooth)):
        assert (
            np.abs(InputImage(source).decode_region(box, (40, 30), max_supersampling=4) - expected).mean() < 2
        )
    small, box = InputImage(PIXELS), (0, 0, 1, 1)
    assert small.decode_region(box, (40, 30), max_supersampling=4) == small.decode_region(box, (40, 30))
