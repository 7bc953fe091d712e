"""A synthetic image, ICC profiles and a DICOM writer for the tests of this package."""

import io
from pathlib import Path

import numpy as np
import pydicom
from PIL import ImageCms
from pydicom import uid

from tests.helpers import sources

IMAGE = sources.make_pair(0, (60, 80))[0]
PIXELS, GRAY_PIXELS = np.asarray(IMAGE), np.asarray(IMAGE.convert("L"))
# 96×64 of skin color with a brown top left quadrant, tagged for a clockwise rotation. pillow-heif wrote it.
HEIC_PATH = Path(__file__).parents[1] / "images/sideways.heic"
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with the red and blue primaries swapped.
BGR_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def encode_dicom(pixels=PIXELS, photometric="RGB", bit_depth=8, *, syntax=None, frame=None, **attributes):
    """Returns a DICOM file. `frame` is pixel data that is already compressed in the transfer `syntax`."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.PatientName = uid.VLPhotographicImageStorage, "Doe^Jane"
    dataset.set_pixel_data(pixels, photometric, bit_depth)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    if frame:
        dataset.PixelData = pydicom.encaps.encapsulate([frame])
        dataset["PixelData"].VR = "OB"
    dataset.update(attributes)
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, dataset, enforce_file_format=True)
    return buffer.getvalue()
