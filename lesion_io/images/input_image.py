"""An input image, given as a path, bytes, an open file, a PIL image or an array."""

import hashlib
import io
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from lesion_io.errors import UserError, wrap_read_errors
from lesion_io.filesystem import get_stat_signature
from lesion_io.images import decoding, dicom, formats, identity
from lesion_io.images.dicom import PixelGeometry
from lesion_io.images.limits import check_pixel_count

ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray
FractionalBox = tuple[float, float, float, float]
# A JPEG decodes faster at 1/2, 1/4 or 1/8 scale, so a region may be upsampled from this fraction of its size.
MIN_DECODE_SCALE = 0.8


class InputImage:
    """Reads a path once, on first use. Any other source is copied immediately, so the caller may reuse it.

    Args:
        source: The image.
        name: Overrides the name that `source` has.

    Attributes:
        name: The `name` argument, or else the path, or the name of the open file or zip member. May be empty.
        path: The image's file, if `source` is a path.
        stat_signature: That of `path`. It is empty if there is no such file.
    """

    def __init__(self, source: ImageLike, *, name: str = "") -> None:
        self.name, self.stat_signature = name, ""
        self.path: Path | None = None
        self._checksum = self._identity = ""
        self._content: bytes | Image.Image | np.ndarray | None = None
        self._loaded_image: Image.Image | None = None  # Passed from compute_identity to decode_resized.
        self._was_decoded = False
        self._pixel_geometry: PixelGeometry | None = None
        if isinstance(source, str | os.PathLike):
            self.path = Path(source).expanduser()
            self.name, self.stat_signature = name or str(self.path), get_stat_signature(self.path)
        elif isinstance(source, bytes | bytearray | memoryview):
            self._content = bytes(source)
        elif hasattr(source, "read"):
            self.name = name or _get_file_name(source)
            self._content = self._read_file(source)
        elif isinstance(source, Image.Image):
            with wrap_read_errors(str(self)):
                check_pixel_count(*source.size)
                self._content = decoding.convert_to_oriented_srgb(source.copy())
        else:
            array = _validate_array(np.asarray(source))
            with wrap_read_errors(str(self)):
                check_pixel_count(*array.shape[:2])
            self._content = array.copy()  # Converting it to a PIL image takes several times as long.

    def __str__(self) -> str:
        return str(self.path or self.name or "The image")

    def read_content(self) -> bytes | Image.Image:
        """Returns the bytes of the file, or the EXIF-transposed image if the source was pixels."""
        content = self._load_source()
        if isinstance(content, np.ndarray):
            self._content = content = decoding.convert_to_oriented_srgb(Image.fromarray(content))
        return content

    def read_pixel_count(self) -> int:
        """Returns the width times the height, without decoding any pixel."""
        content = self._load_source()
        if not isinstance(content, bytes):
            return math.prod(self.read_shape())
        with wrap_read_errors(str(self)):
            return formats.read_pixel_count(content)

    def read_shape(self) -> tuple[int, int]:
        """Returns the height and width of the EXIF-transposed image. Some formats must be decoded for it."""
        content = self._load_source()
        if isinstance(content, np.ndarray):
            return content.shape[0], content.shape[1]
        if isinstance(content, Image.Image):
            return content.height, content.width
        with wrap_read_errors(str(self)):
            return formats.get_oriented_shape(self._loaded_image or formats.open_image(content))

    def read_pixel_geometry(self) -> PixelGeometry:
        """Returns the pixel size that the file states. Only DICOM has one: DPI describes a print, not skin."""
        content = self._load_source()
        if not self._pixel_geometry and isinstance(content, bytes) and dicom.is_dicom(content):
            with wrap_read_errors(str(self)):
                self._pixel_geometry = dicom.read_pixel_geometry(content)
        return self._pixel_geometry or PixelGeometry()

    def compute_checksum(self) -> str:
        """Returns the SHA-256 of the content, which changes with the metadata but not with the name."""
        if not self._checksum:
            content = self.read_content()
            data = content if isinstance(content, bytes) else f"{content.size}".encode() + content.tobytes()
            self._checksum = hashlib.sha256(data).hexdigest()
        return self._checksum

    def compute_identity(self) -> str:
        """Returns a SHA-256 of the pixel data and orientation, which ignores all other metadata.

        This decodes any format but JPEG. The first `decode_resized` call reuses that work and frees it.
        """
        if not self._identity:
            content = self.read_content()
            with wrap_read_errors(str(self)):
                if isinstance(content, Image.Image):
                    self._identity = identity.compute_identity(content)
                else:
                    image = formats.open_image(content)
                    self._identity = identity.compute_identity(image)
                    self._loaded_image = None if self._was_decoded else image
        return self._identity

    def decode_resized(self, size: int) -> tuple[np.ndarray, tuple[int, int]]:
        """Returns the EXIF-transposed image as uint8 [size, size, 3], and its original height and width."""
        content = self.read_content()
        if isinstance(content, Image.Image):
            return decoding.resize_image(content, size=size), (content.height, content.width)
        image, self._loaded_image, self._was_decoded = self._loaded_image, None, True
        with wrap_read_errors(str(self)):
            (pixels,), shape, _ = decoding.decode_at_sizes(content, [size], image=image)
        return pixels, shape

    def decode_region(
        self, box: FractionalBox, size: tuple[int, int], *, max_supersampling: int | None = None
    ) -> Image.Image:
        """Returns a region of the EXIF-transposed image as sRGB, without metadata.

        Args:
            box: Left, top, right and bottom, as fractions of the image's width and height.
            size: The width and height of the result.
            max_supersampling: If the source was pixels, reads at most this many of them per output pixel on
                each axis, and rounds `box` to whole pixels. That is faster, but adds slight aliasing.
        """
        source = self._load_source()
        if max_supersampling and not isinstance(source, bytes):
            sample_size = max_supersampling * size[0], max_supersampling * size[1]
            image: bytes | Image.Image = _sample_region(source, self.read_shape(), box, sample_size)
            left, top, right, bottom = 0.0, 0.0, 1.0, 1.0
        else:
            (left, top, right, bottom), image = box, self.read_content()
        with wrap_read_errors(str(self)):
            if isinstance(image, bytes):
                image = formats.open_image(image)
                scale = max(size[0] / (right - left), size[1] / (bottom - top)) / max(image.size)
                width, height = (max(1, int(MIN_DECODE_SCALE * length * scale)) for length in image.size)
                image.draft("RGB", (width, height))
                formats.apply_exif_transpose(image)
                if image.mode != "RGB":
                    image = decoding.convert_to_oriented_srgb(image)
            width, height = image.size
            pixel_box = left * width, top * height, right * width, bottom * height
            # An ICC profile is cheaper to apply after resizing.
            region = decoding.convert_to_oriented_srgb(
                image.resize(size, Image.Resampling.BILINEAR, pixel_box, reducing_gap=2)
            )
        region.info.clear()  # Metadata may identify a patient.
        return region

    def _load_source(self) -> bytes | Image.Image | np.ndarray:
        if self._content is None:
            assert self.path
            with wrap_read_errors(self.path):
                self._content = self.path.read_bytes()
        return self._content

    def _read_file(self, file: Any) -> bytes:
        if isinstance(file, io.TextIOBase):
            raise UserError(f'{self} is open in text mode. Open it with "rb".')
        with wrap_read_errors(str(self)):
            if hasattr(file, "seekable") and file.seekable():
                file.seek(0)  # As Pillow does: a buffer that was just written is positioned at its end.
            return file.read()


def _get_file_name(file: object) -> str:
    name = getattr(file, "name", None)  # It is an integer for a file opened by descriptor.
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) and name != "<stdin>" else ""


def _sample_region(
    source: Image.Image | np.ndarray, shape: tuple[int, int], box: FractionalBox, max_size: tuple[int, int]
) -> Image.Image:
    """Crops `box` from `source`, and reduces it to at most `max_size` by nearest neighbor."""
    left, top, right, bottom = np.rint(np.multiply(box, shape[::-1] * 2)).astype(int).tolist()
    size = min(right - left, max_size[0]), min(bottom - top, max_size[1])
    if isinstance(source, Image.Image):
        return source.resize(size, Image.Resampling.NEAREST, (left, top, right, bottom))
    columns, rows = (
        ((np.arange(count) + 0.5) * length / count).astype(int)
        for length, count in zip((right - left, bottom - top), size, strict=True)
    )
    return Image.fromarray(source[top + rows, left:right].take(columns, axis=1))


def _validate_array(array: np.ndarray) -> np.ndarray:
    """Returns `array` as uint8 [height, width] or [height, width, 3 or 4]."""
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if not array.size or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise UserError(
            f"An image array must be [height, width, 3] or [height, width], not {list(array.shape)}."
        )
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.round(255 * array).astype(np.uint8)
    if array.dtype != np.uint8:
        raise UserError(
            "An image array must be uint8, or floats from 0 to 1, "
            f"not {array.dtype} from {array.min()} to {array.max()}."
        )
    return array
