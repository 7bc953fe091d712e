"""Decodes images to EXIF-transposed sRGB and resizes them. Training and prediction share this code."""

import functools
import io
import itertools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageCms

from lesion_io.errors import DataError
from lesion_io.images.formats import apply_exif_transpose, get_orientation, get_oriented_shape, open_image
from lesion_io.images.limits import convert_to_uint8

# These decode at full size, and resize three times as fast after a box reduction. The other formats must keep
# their exact pixels, because the generated splits of stored runs depend on them.
BOX_REDUCED_FORMATS = ("HEIF", "AVIF", "DICOM")


def decode_image(encoded: bytes, *, size: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Decodes an image as a model input.

    Args:
        encoded: The bytes of a file in any supported format.
        size: The height and width to resize to.

    Returns:
        The EXIF-transposed sRGB image as uint8 [size, size, 3], and its original height and width.

    Example:
        >>> pixels, (height, width) = decode_image(Path("mole.heic").read_bytes(), size=256)
    """
    (pixels,), shape, _ = decode_at_sizes(encoded, [size])
    return pixels, shape


def decode_at_sizes(
    encoded: bytes, sizes: Sequence[int], *, image: Image.Image | None = None
) -> tuple[list[np.ndarray], tuple[int, int], int]:
    """Like `decode_image` for each of `sizes`, with one decoding per JPEG scale.

    Args:
        encoded: The bytes of a file in any supported format.
        sizes: The sizes to resize to.
        image: The result of `open_image(encoded)`, if the caller has it. It is modified.

    Returns:
        The pixels at each size, the original height and width, and the EXIF orientation.
    """
    image = image or open_image(encoded)
    shape, orientation = get_oriented_shape(image), get_orientation(image)
    reducing_gap = 3 if image.format in BOX_REDUCED_FORMATS else None
    outputs, images_by_scale, scale = [], {}, None
    for size in sizes:
        if scale:  # `draft` works only once on an opened JPEG.
            image = open_image(encoded)
        scale = image.draft("RGB", (size, size))  # A JPEG decodes much faster at 1/2, 1/4 or 1/8 scale.
        if scale not in images_by_scale:
            apply_exif_transpose(image)
            images_by_scale[scale] = image if image.mode == "RGB" else _convert_to_srgb(image)
        resized = images_by_scale[scale].resize(
            (size, size), Image.Resampling.BILINEAR, reducing_gap=reducing_gap
        )
        outputs.append(np.asarray(_convert_to_srgb(resized)))  # An RGB profile is cheaper to apply here.
    return outputs, shape, orientation


def convert_to_oriented_srgb(image: Image.Image) -> Image.Image:
    """Returns `image` EXIF-transposed and in 8-bit sRGB. It may modify `image`."""
    apply_exif_transpose(image)
    return _convert_to_srgb(image)


def resize_image(image: Image.Image, *, size: int) -> np.ndarray:
    """Resizes `image` bilinearly to an array of [size, size, channels]."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.pop("icc_profile", None)
    if image.mode == "F":
        raise DataError("its pixels are floating-point, with no known range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = Image.fromarray(convert_to_uint8(np.asarray(image)))  # convert() would clip.
    elif image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns if a palette with transparency is converted to RGB.
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        image = transform.apply(image)
        image.info.clear()
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from an ICC `profile`, or None if it is sRGB or invalid, which viewers ignore."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )  # NOCACHE makes it thread-safe.
    except ImageCms.PyCMSError:
        return None
    colors = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)
    test_image = Image.fromarray(colors).convert(mode)
    difference = np.asarray(transform.apply(test_image), int) - np.asarray(test_image.convert("RGB"))
    return transform if np.abs(difference).max() > 2 else None
