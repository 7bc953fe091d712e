"""Reads the pixels and pixel spacing of a DICOM file, and no attribute that could identify a patient."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, JpegImagePlugin

from lesion_io.errors import DataError
from lesion_io.images.limits import MULTI_FRAME_MESSAGE, check_pixel_count, convert_to_uint8

if TYPE_CHECKING:
    import pydicom

PixelSpacing = tuple[float, float]  # Millimeters between rows, and between columns.

HEADER_BYTES = 132
LOSSY_JPEG_SYNTAXES = ("1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51")  # Baseline and Extended.
JFIF_SEGMENT = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
PHOTOMETRIC_INTERPRETATIONS = (
    *("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"),
    *("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"),
)
NON_IMAGE_MODALITIES = {
    "SEG": "Segmentation",
    "SR": "Structured Report",
    "PR": "Presentation State",
    "KO": "Key Object Selection",
    "DOC": "Document",
}
UNCALIBRATED_WARNING = (
    "DICOM Pixel Spacing gives no millimeters, because it is not calibrated (PS3.3 section 10.7.1.1): {cause}. "
    "Give a measured scale with --mm-per-pixel, or on the review page."
)


class PixelGeometry(NamedTuple):
    """What a file states about the physical size of its pixels.

    Attributes:
        spacing: The spacing on the skin, if it is calibrated.
        aspect_ratio: The height of a pixel divided by its width, which needs no calibration.
        warning: Why a stated spacing was not used.
    """

    spacing: PixelSpacing | None = None
    aspect_ratio: float = 1.0
    warning: str = ""


def is_dicom(encoded: bytes) -> bool:
    """Returns whether `encoded` has the DICOM prefix. Its first `HEADER_BYTES` are enough."""
    return encoded[128:HEADER_BYTES] == b"DICM"


def open_dicom(encoded: bytes, *, is_mask: bool = False) -> Image.Image:
    """Returns the image, with no metadata but its ICC profile. Its size is checked before it is decoded.

    Args:
        encoded: The bytes of the file.
        is_mask: Whether to accept a Segmentation object.
    """
    with _parse_dataset(encoded) as dataset:
        _check_header(dataset, is_mask=is_mask)
        if "PixelData" not in dataset:
            raise DataError("it is a DICOM file with no pixel data")
        is_lossy_jpeg = dataset.file_meta.TransferSyntaxUID in LOSSY_JPEG_SYNTAXES
        if is_lossy_jpeg and dataset.SamplesPerPixel == 3 and dataset.BitsAllocated == 8:
            image = _open_color_jpeg(dataset)
        else:
            image = Image.fromarray(_decode_to_uint8(dataset))
            image.format = "DICOM"
        profile = dataset.get("ICCProfile") or image.info.get("icc_profile")
        image.info = {"icc_profile": profile} if profile else {}
        return image


def read_size(encoded: bytes) -> tuple[int, int]:
    """Returns the width and height from the header."""
    with _parse_dataset(encoded, stop_before_pixels=True) as dataset:
        _check_header(dataset, is_mask=False)
        return dataset.Columns, dataset.Rows


def read_non_image_type(path: Path) -> str:
    """Returns the type of the non-image object at `path`, or "" if it is an image or cannot be parsed."""
    with contextlib.suppress(DataError), _parse_dataset(path, stop_before_pixels=True) as dataset:
        return _get_non_image_type(dataset)
    return ""


def read_pixel_geometry(encoded: bytes) -> PixelGeometry:
    """Reads the pixel spacing according to DICOM PS3.3 section 10.7.1.1.

    Pixel Spacing is calibrated if the file has a Pixel Spacing Calibration Type, or if it differs from the
    spacing at the sensor. With neither attribute, the standard says that its calibration is unknown.
    """
    with _parse_dataset(encoded, stop_before_pixels=True) as dataset:
        spacing = _get_positive_pair(dataset, "PixelSpacing")
        imager_spacing = _get_positive_pair(dataset, "ImagerPixelSpacing")
        scanner_spacing = _get_positive_pair(dataset, "NominalScannedPixelSpacing")
        aspect_ratio = _get_positive_pair(dataset, "PixelAspectRatio")
        has_calibration_type = dataset.get("PixelSpacingCalibrationType") in ("GEOMETRY", "FIDUCIAL")
    sensor_spacings = [pair for pair in (imager_spacing, scanner_spacing) if pair]
    cause = _get_uncalibrated_cause(spacing, sensor_spacings) if spacing and not has_calibration_type else ""
    if spacing and not cause:
        return PixelGeometry(spacing, spacing[0] / spacing[1])
    height, width = aspect_ratio or imager_spacing or scanner_spacing or spacing or (1, 1)
    return PixelGeometry(None, height / width, cause and UNCALIBRATED_WARNING.format(cause=cause))


def _get_uncalibrated_cause(spacing: PixelSpacing, sensor_spacings: list[PixelSpacing]) -> str:
    """Returns why `spacing`, which has no calibration type, is uncalibrated, or "" if it is calibrated."""
    if spacing == (1, 1):
        return "it is the placeholder 1\\1"
    if not sensor_spacings:
        return "the file has no Pixel Spacing Calibration Type"
    # Writers round decimal strings differently.
    if any(np.allclose(spacing, sensor_spacing, rtol=0.01, atol=0) for sensor_spacing in sensor_spacings):
        return "it equals the spacing at the sensor"
    return ""


def _get_positive_pair(dataset: pydicom.Dataset, keyword: str) -> tuple[float, float] | None:
    with contextlib.suppress(TypeError, ValueError):
        first, second = map(float, dataset.get(keyword, ()))
        if 0 < first < math.inf and 0 < second < math.inf:
            return first, second
    return None


@contextlib.contextmanager
def _parse_dataset(source: bytes | Path, *, stop_before_pixels: bool = False) -> Iterator[pydicom.Dataset]:
    """Yields the dataset. pydicom parses attributes lazily, so errors in the `with` block are converted too."""
    import pydicom  # Slow to import, and rarely needed.

    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        yield pydicom.dcmread(file, stop_before_pixels=stop_before_pixels)
    except DataError, MemoryError, Image.DecompressionBombError:
        raise
    except Exception:  # pydicom raises many types, and its messages may quote patient data.
        raise DataError("its DICOM data is corrupt or unsupported; export it again, uncompressed") from None


def _get_non_image_type(dataset: pydicom.Dataset) -> str:
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    # The name of every standard image class contains "Image". An unregistered class has no type.
    if sop_class and sop_class.type == "SOP Class" and "Image" not in sop_class.name:
        return sop_class.name.removesuffix(" Storage")
    if dataset.get("BitsAllocated") == 1:
        return NON_IMAGE_MODALITIES["SEG"]  # A binary mask, saved as a Secondary Capture.
    return NON_IMAGE_MODALITIES.get(str(dataset.get("Modality")), "")


def _check_header(dataset: pydicom.Dataset, *, is_mask: bool) -> None:
    object_type = _get_non_image_type(dataset)
    if object_type and not (is_mask and object_type.endswith("Segmentation")):
        raise DataError(f"it is a DICOM {object_type} object, not an image; use the image that it refers to")
    if "Rows" not in dataset:
        raise DataError("it is a DICOM file with no pixel data")
    check_pixel_count(dataset.Columns, dataset.Rows)
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise DataError(MULTI_FRAME_MESSAGE)


def _open_color_jpeg(dataset: pydicom.Dataset) -> Image.Image:
    """Opens the embedded JPEG lazily, so that it can be decoded at a reduced scale like any other."""
    from pydicom import encaps

    frame = encaps.get_frame(dataset.PixelData, 0, number_of_frames=1)
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(frame))
    if image.mode != "RGB" or image.width * image.height > dataset.Columns * dataset.Rows:
        raise DataError("its DICOM header does not match its JPEG data; export it again")
    if not _is_ycbcr(image, dataset.PhotometricInterpretation):
        image.tile = [image.tile[0]._replace(args=("RGB", "RGB"))]  # The output mode, and the stream's.
    elif "jfif" not in image.info:  # Pillow cannot force YCbCr, but libjpeg assumes it for any JFIF file.
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(frame[:2] + JFIF_SEGMENT + frame[2:]))
    image.getexif().clear()  # DICOM viewers ignore the EXIF orientation.
    return image


def _is_ycbcr(jpeg: JpegImagePlugin.JpegImageFile, photometric_interpretation: str) -> bool:
    """Infers the color space of `jpeg`. DICOM headers often state the wrong one, so they are consulted last."""
    if len({component[1:3] for component in jpeg.layer}) > 1:  # Only chroma is ever subsampled.
        return True
    if "adobe_transform" in jpeg.info:
        return bool(jpeg.info["adobe_transform"])
    if bytes(component[0] for component in jpeg.layer).upper() == b"RGB":  # The component ids.
        return False
    return "jfif" in jpeg.info or photometric_interpretation != "RGB"


def _decode_to_uint8(dataset: pydicom.Dataset) -> np.ndarray:
    from pydicom import pixels, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    if not pixels.get_decoder(syntax).is_available:
        raise DataError(f"its DICOM compression, {syntax.name}, needs a decoder: pip install python-gdcm")
    if dataset.get("PixelRepresentation"):
        raise DataError("its DICOM samples are signed, as in a CT or MR scan; use a camera image")
    if dataset.PhotometricInterpretation not in PHOTOMETRIC_INTERPRETATIONS:
        raise DataError("its DICOM Photometric Interpretation is not supported; export it as RGB")
    if syntax in uid.JPEG2000TransferSyntaxes and _has_color_transform(dataset.PixelData):
        dataset.PhotometricInterpretation = "RGB"  # The decoder inverts it, so pydicom must not convert again.

    samples, bit_depth = dataset.pixel_array, dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return _read_palette(dataset)[samples]
    if bit_depth == 16:  # Writers also state 16 for data with fewer bits.
        samples = convert_to_uint8(samples)
    elif bit_depth > 8:
        samples = samples >> (bit_depth - 8)
    samples = samples.astype(np.uint8, copy=False)
    return 255 - samples if dataset.PhotometricInterpretation == "MONOCHROME1" else samples


def _has_color_transform(codestream: bytes) -> bool:
    """Returns the multiple component transformation flag in the COD segment of JPEG 2000 data."""
    size_offset = codestream.find(b"\xff\x4f\xff\x51") + 4
    size_segment_end = size_offset + int.from_bytes(codestream[size_offset : size_offset + 2])
    return codestream[codestream.index(b"\xff\x52", size_segment_end) + 8] == 1


def _read_palette(dataset: pydicom.Dataset) -> np.ndarray:
    """Returns the color of every possible stored value, as uint8 [2**BitsAllocated, 3]."""
    from pydicom import pixels

    entry_count, first_value, _ = dataset.RedPaletteColorLookupTableDescriptor
    entry_count = entry_count or 2**16
    if "RedPaletteColorLookupTableData" in dataset:
        # apply_color_lut ignores the byte order, and overflows on 8-bit tables with over 256 entries.
        channels = [dataset[f"{name}PaletteColorLookupTableData"].value for name in ("Red", "Green", "Blue")]
        word_type = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        words = np.array([np.frombuffer(channel, word_type) for channel in channels], "<u2")
        colors = (words if words.shape[1] >= entry_count else words.view(np.uint8))[:, :entry_count].T
    else:
        colors = pixels.apply_color_lut(np.arange(entry_count) + first_value, dataset)[:, :3]
    indices = np.arange(2 ** min(dataset.BitsAllocated, 16)) - first_value
    # The stated depth is unreliable: 8-bit colors are stored in either byte of 16-bit entries.
    return convert_to_uint8(colors)[indices.clip(0, entry_count - 1)]
