"""DICOM colors, pixel spacing and non-image objects."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from pydicom import uid

from lesion_io.errors import DataError
from lesion_io.images import decoding, formats
from lesion_io.images.input_image import InputImage
from lesion_io.masks import mask_values
from tests.helpers.sources import encode_image
from tests.lesion_io.samples import BGR_PROFILE, GRAY_PIXELS, IMAGE, PIXELS, encode_dicom

# Unlike IMAGE, it has saturated colors and no noise, so JPEG preserves it and a wrong color space shows.
GRADIENT = Image.fromarray(np.uint8([[(220, 90, 60), (60, 110, 200)]])).resize(
    (80, 60), Image.Resampling.BILINEAR
)
COLORS = np.random.default_rng(0).integers(0, 256, (256, 3)).astype(np.uint16)


def decode_full_size(encoded):
    return np.asarray(decoding.convert_to_oriented_srgb(formats.open_image(encoded)), int)


def encode_jpeg(*, strip_marker=False, component_ids=None, **options):
    """Encodes GRADIENT. `strip_marker` removes the JFIF or Adobe segment that states the color space."""
    jpeg = bytearray(encode_image(GRADIENT, "JPEG", quality=98, **options))
    if strip_marker:
        del jpeg[2 : 4 + int.from_bytes(jpeg[4:6])]
    if component_ids:
        frame_offset, scan_offset = jpeg.index(b"\xff\xc0") + 10, jpeg.index(b"\xff\xda") + 5
        jpeg[frame_offset : frame_offset + 9 : 3] = jpeg[scan_offset : scan_offset + 6 : 2] = component_ids
    return bytes(jpeg)


def encode_palette_dicom(indices, table, *, entry_bits, first_value=0, **options):
    for name, channel in zip(("Red", "Green", "Blue"), table.T, strict=True):
        options[f"{name}PaletteColorLookupTableDescriptor"] = [len(table), first_value, entry_bits]
        options[f"{name}PaletteColorLookupTableData"] = channel.tobytes()
    return encode_dicom(indices, "PALETTE COLOR", 8 * indices.itemsize, **options)


def test_dicom_decodes_to_its_pixels_without_metadata():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "Jane Doe"
    jpeg, jpeg_2000 = encode_image(IMAGE, "JPEG", exif=exif), encode_image(IMAGE, "JPEG2000", no_jp2=True)
    transformed_jpeg_2000 = encode_image(IMAGE, "JPEG2000", no_jp2=True, mct=1)
    cases = [
        (encode_dicom(), PIXELS),
        (encode_dicom(syntax=uid.RLELossless), PIXELS),
        (encode_dicom(PlanarConfiguration=1, PixelData=PIXELS.transpose(2, 0, 1).tobytes()), PIXELS),
        (encode_dicom(syntax=uid.JPEG2000Lossless, frame=jpeg_2000), PIXELS),
        (
            encode_dicom(photometric="YBR_FULL", syntax=uid.JPEG2000Lossless, frame=transformed_jpeg_2000),
            PIXELS,
        ),
        (encode_dicom(PIXELS * np.uint16(16), bit_depth=12), PIXELS),
        (encode_dicom(PIXELS * np.uint16(257), bit_depth=16), PIXELS),
        (encode_dicom(PIXELS.astype(np.uint16), bit_depth=16), PIXELS),
        (encode_dicom(PIXELS[..., ::-1].copy(), ICCProfile=BGR_PROFILE), PIXELS),
        (encode_dicom(GRAY_PIXELS, "MONOCHROME2"), GRAY_PIXELS),
        (encode_dicom(255 - GRAY_PIXELS, "MONOCHROME1"), GRAY_PIXELS),
        (
            encode_dicom(photometric="YBR_FULL", syntax=uid.JPEGBaseline8Bit, frame=jpeg),
            np.asarray(Image.open(io.BytesIO(jpeg))),
        ),
    ]
    for encoded, expected in cases:
        image = decoding.convert_to_oriented_srgb(formats.open_image(encoded))
        assert np.abs(np.asarray(image, int) - Image.fromarray(expected).convert("RGB")).max() <= 1
        assert not image.info and not image.getexif()
        assert decoding.decode_image(encoded, size=16)[1] == (60, 80)


@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit])
@pytest.mark.parametrize(
    ("photometric", "options"),
    [
        ("RGB", {"subsampling": "4:2:0", "strip_marker": True}),
        ("RGB", {"subsampling": "4:2:2", "strip_marker": True}),
        ("RGB", {"subsampling": "4:2:0", "strip_marker": True, "component_ids": b"RGB"}),
        ("RGB", {"subsampling": "4:4:4"}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"keep_rgb": True, "strip_marker": True}),
        ("RGB", {"keep_rgb": True, "strip_marker": True, "component_ids": b"\1\2\3"}),
        ("YBR_FULL", {"subsampling": "4:4:4", "strip_marker": True}),
        ("YBR_FULL_422", {"subsampling": "4:2:2"}),
        ("YBR_FULL_422", {"keep_rgb": True}),
        ("YBR_FULL_422", {"keep_rgb": True, "strip_marker": True, "component_ids": b"rgb"}),
    ],
    ids=str,
)
def test_jpeg_color_space_comes_from_the_stream_before_the_header(syntax, photometric, options):
    encoded = encode_dicom(syntax=syntax, frame=encode_jpeg(**options), PhotometricInterpretation=photometric)
    assert np.abs(decode_full_size(encoded) - GRADIENT).mean() < 2
    assert (
        np.abs(
            decoding.decode_image(encoded, size=8)[0] - decoding.resize_image(GRADIENT, size=8).astype(int)
        ).mean()
        < 4
    )


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (COLORS * 257, {"entry_bits": 16}),
        (COLORS * 256, {"entry_bits": 16}),
        (COLORS, {"entry_bits": 16}),
        (COLORS, {"entry_bits": 8}),
        (COLORS * 257, {"entry_bits": 8}),
        (COLORS.astype(np.uint8), {"entry_bits": 8}),
        ((COLORS * 256 + 7).astype(">u2"), {"entry_bits": 16, "syntax": uid.ExplicitVRBigEndian}),
    ],
    ids=["scaled", "high byte", "low byte", "padded", "wrong descriptor", "packed", "big-endian"],
)
def test_palette_colors_do_not_depend_on_entry_layout(table, options):
    actual = decode_full_size(encode_palette_dicom(GRAY_PIXELS, table, **options))
    np.testing.assert_array_equal(actual, COLORS[GRAY_PIXELS])


def test_palette_with_16_bit_indices_and_offset_is_clamped():
    table = np.random.default_rng(1).integers(0, 256, (600, 3), np.uint8)
    indices = GRAY_PIXELS * np.uint16(4)
    actual = decode_full_size(encode_palette_dicom(indices, table, entry_bits=8, first_value=200))
    np.testing.assert_array_equal(actual, table[(indices.astype(int) - 200).clip(0, 599)])


def test_segmented_palette_is_expanded():
    attributes = {}
    for name, channel in zip(("Red", "Green", "Blue"), COLORS.T * 257, strict=True):
        attributes[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        attributes[f"Segmented{name}PaletteColorLookupTableData"] = np.array(
            [0, 256, *channel], "<u2"
        ).tobytes()
    actual = decode_full_size(encode_dicom(GRAY_PIXELS, "PALETTE COLOR", **attributes))
    np.testing.assert_array_equal(actual, COLORS[GRAY_PIXELS])


@pytest.mark.parametrize(
    "attributes",
    [
        {"PixelSpacingCalibrationType": "FIDUCIAL"},
        {"PixelSpacingCalibrationType": "GEOMETRY", "ImagerPixelSpacing": [0.02, 0.01]},
        {"ImagerPixelSpacing": [0.004, 0.002]},
        {"NominalScannedPixelSpacing": [0.1, 0.05]},
    ],
    ids=str,
)
def test_calibrated_spacing_is_used(attributes):
    image = InputImage(encode_dicom(PixelSpacing=[0.02, 0.01], **attributes))
    assert image.read_pixel_geometry() == ((0.02, 0.01), 2, "")
    assert image.read_pixel_geometry().spacing == (0.02, 0.01)


@pytest.mark.parametrize(
    ("spacing", "attributes", "aspect_ratio", "cause"),
    [
        ([1, 1], {}, 1, "placeholder"),
        ([1, 1], {"ImagerPixelSpacing": [0.002, 0.002]}, 1, "placeholder"),
        ([1, 1], {"PixelAspectRatio": [4, 2]}, 2, "placeholder"),
        ([0.02, 0.01], {}, 2, "no Pixel Spacing Calibration Type"),
        ([0.02, 0.01], {"PixelSpacingCalibrationType": ""}, 2, "no Pixel Spacing Calibration Type"),
        ([0.002, 0.002], {"ImagerPixelSpacing": [0.002, 0.002]}, 1, "sensor"),
        ([0.0847, 0.0847], {"NominalScannedPixelSpacing": [0.084667, 0.084667]}, 1, "sensor"),
    ],
    ids=str,
)
def test_uncalibrated_spacing_gives_aspect_ratio_and_warning(spacing, attributes, aspect_ratio, cause):
    geometry = InputImage(encode_dicom(PixelSpacing=spacing, **attributes)).read_pixel_geometry()
    assert geometry.spacing is None and geometry.aspect_ratio == aspect_ratio and cause in geometry.warning


@pytest.mark.parametrize("spacing", [[0, 0], 0.5, "", [-1, 1]], ids=str)
def test_invalid_spacing_is_ignored(spacing):
    encoded = encode_dicom(PixelSpacing=spacing, PixelSpacingCalibrationType="FIDUCIAL")
    assert InputImage(encoded).read_pixel_geometry() == (None, 1, "")


def test_sensor_spacing_and_dpi_give_no_scale():
    assert InputImage(encode_dicom(ImagerPixelSpacing=[0.1, 0.1])).read_pixel_geometry().spacing is None
    assert InputImage(encode_image(IMAGE, dpi=(300, 300))).read_pixel_geometry().spacing is None


@pytest.mark.parametrize(
    ("attributes", "object_type"),
    [
        ({"SOPClassUID": uid.SegmentationStorage}, "Segmentation"),
        ({"SOPClassUID": uid.SegmentationStorage, "NumberOfFrames": 3}, "Segmentation"),
        ({"SOPClassUID": "1.2.3.4", "Modality": "SEG"}, "Segmentation"),
        ({"SOPClassUID": uid.ParametricMapStorage}, "Parametric Map"),
        ({"SOPClassUID": uid.RTDoseStorage}, "RT Dose"),
        ({"SOPClassUID": uid.EncapsulatedPDFStorage}, "Encapsulated PDF"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "DOC"}, "Document"),
    ],
)
def test_non_image_object_is_rejected(attributes, object_type):
    image = InputImage(encode_dicom(GRAY_PIXELS, "MONOCHROME2", **attributes))
    for read in (image.read_pixel_count, image.compute_identity, lambda: image.decode_resized(16)):
        with pytest.raises(DataError, match=f"DICOM {object_type} object, not an image"):
            read()


@pytest.mark.parametrize("sop_class", [uid.DermoscopicPhotographyImageStorage, "1.2.3.4"])
def test_dermoscopic_and_private_classes_are_images(sop_class):
    np.testing.assert_array_equal(decode_full_size(encode_dicom(SOPClassUID=sop_class)), PIXELS)


def test_single_frame_segmentation_is_a_valid_mask():
    mask = GRAY_PIXELS < 128
    attributes = {"SOPClassUID": uid.SegmentationStorage, "BitsAllocated": 1, "BitsStored": 1, "HighBit": 0}
    packed = np.packbits(mask, bitorder="little").tobytes()
    encoded = encode_dicom(GRAY_PIXELS, "MONOCHROME2", PixelData=packed, **attributes)
    np.testing.assert_array_equal(mask_values.decode_mask(encoded).pixels, mask)
