"""Decodes a mask file and computes the histogram from which `mask_encoding` infers the lesion value."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from lesion_io.errors import DataError
from lesion_io.images import formats, signed_png

# Red, green and blue. A gray level, a label or a palette index is repeated three times.
PixelValue = tuple[float, ...]
MAX_LABELS = 8  # A file with more values is antialiased, lossy, or a probability map.
MIN_FILL_FRACTION = 0.005  # Blur and compression leave smaller flat regions by chance.
SHADE_TOLERANCE = 0.2  # In such a file, values closer than this fraction of its range are one class.
COMPRESSION_NOISE = 8
LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")


@dataclasses.dataclass(frozen=True)
class DecodedMask:
    """An EXIF-transposed mask file, before binarization."""

    pixels: np.ndarray  # [height, width] of numbers, or of RGB colors packed into uint32.
    is_color: bool
    is_lossy: bool
    palette: np.ndarray | None  # The colors, if `pixels` are palette indices.
    is_model_output: bool
    has_known_orientation: bool  # It has its own EXIF orientation, or derives from a prediction.
    gray_png: Image.Image | None  # The image, if a prepared dataset can store its file unchanged.

    def is_black_and_white(self) -> bool:
        if self.pixels.dtype != np.uint8 or self.palette is not None:
            return False
        signed = self.pixels.view(np.int8)  # 255 becomes -1. A histogram takes ten times as long.
        return bool(signed.min() >= -1 and signed.max() <= 0)

    def unpack_values(self, pixels: np.ndarray) -> np.ndarray:
        """Converts a 1-D selection of `self.pixels` to float [count, 3]."""
        if self.is_color:
            return np.ascontiguousarray(pixels)[:, None].view(np.uint8)[:, :3].astype(float)
        return np.repeat(pixels[:, None].astype(float), 3, axis=1)

    def is_soft(self, value_count: int) -> bool:
        """Returns whether its values only approximate the labels, given its number of distinct values."""
        return self.is_lossy or value_count > MAX_LABELS


@dataclasses.dataclass(frozen=True)
class MaskHistogram:
    """The statistics of one mask file from which the encoding is inferred."""

    fractions: dict[PixelValue, float]  # The fraction of the pixels for each of the most frequent values.
    fill_values: list[PixelValue]  # The values that fill a region, unlike those of a contour or a soft edge.
    spot_value: PixelValue | None  # The value of a region that is smaller than MIN_FILL_FRACTION.
    corner_values: list[PixelValue]
    min_value: float
    max_value: float
    is_color: bool
    is_lossy: bool
    is_soft: bool
    has_non_integers: bool
    has_blurred_labels: bool
    has_flat_colors: bool  # False for a natural image.
    palette: dict[PixelValue, PixelValue]  # The color of each index in use.


def decode_mask(encoded: bytes, *, by_index: bool = True) -> DecodedMask:
    """Decodes a mask file. A palette image gives its indices if `by_index`, and otherwise its colors."""
    image = formats.open_image(encoded, is_mask=True)
    is_lossy, is_png = _is_lossy(image, encoded), image.format == "PNG"
    is_transposed, is_model_output = formats.get_orientation(image) != 1, signed_png.has_valid_signature(image)
    if is_transposed:
        formats.apply_exif_transpose(image)
    is_gray = image.mode in ("1", "L") and not image.has_transparency_data
    palette, is_color = None, False
    if image.mode == "P" and by_index:
        pixels, palette = np.asarray(image), np.zeros((256, 3))
        colors = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(colors)] = colors
    elif is_gray:
        pixels = np.asarray(image if image.mode == "L" else image.convert("L"))
    elif image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if not np.isfinite(pixels).all():
            raise DataError("some of its values are not finite; save it without NaN or infinity")
    else:
        pixels, is_color = _select_mask_channels(np.array(image.convert("RGBA")))
    return DecodedMask(
        pixels,
        is_color=is_color,
        is_lossy=is_lossy,
        palette=palette,
        is_model_output=is_model_output,
        has_known_orientation=is_transposed or signed_png.SIGNATURE_KEY in image.info,
        gray_png=image if is_png and is_gray and image.mode == "L" and not is_transposed else None,
    )


def _is_lossy(image: Image.Image, encoded: bytes) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in encoded  # The chunk type of lossless WebP.
    return image.format in LOSSY_FORMATS


def _select_mask_channels(rgba: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns the alpha, gray or packed RGB values that carry the mask, and whether they are RGB."""
    alpha, packed = rgba[..., 3].copy(), rgba.view(np.uint32)[..., 0]
    rgba[..., 3] = 0
    if alpha.min() < alpha.max() or not alpha.any():
        areas = np.sort(_count_values(packed[(alpha == alpha.max()) & _find_flat_pixels(packed)])[1])[::-1]
        opaque_count = np.count_nonzero(alpha == alpha.max())
        has_several_fills = len(areas) > 1 and areas[1] > MIN_FILL_FRACTION * opaque_count
        if not has_several_fills or areas[:MAX_LABELS].sum() < opaque_count / 2:
            return alpha, False  # One brush color on a transparent layer, or a cutout of the image.
        packed[alpha < alpha.max() / 2] = 0
    red, green, blue = rgba[..., 0], rgba[..., 1], rgba[..., 2]
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red.copy(), False
    return packed, True


def compute_histogram(mask: DecodedMask) -> MaskHistogram:
    """Counts the values of `mask`, and finds those that fill regions."""
    pixels = mask.pixels
    has_non_integers = pixels.dtype.kind == "f" and bool((pixels % 1).any())
    distinct, counts = _count_values(pixels.round(2) if has_non_integers else pixels)
    values, fractions = mask.unpack_values(distinct), counts / pixels.size
    is_soft = has_non_integers or mask.is_soft(len(values))
    flat_values, areas = _count_values(pixels[_find_flat_pixels(pixels)])
    fill_values, spot_value, has_flat_colors = mask.unpack_values(flat_values), None, True
    if is_soft:
        tolerance = max(
            SHADE_TOLERANCE * np.ptp(values, axis=0).max(), COMPRESSION_NOISE if mask.is_lossy else 0
        )
        large_fill_values = fill_values[areas >= MIN_FILL_FRACTION * pixels.size]
        fill_values = merge_shades(np.vstack([values[:1], large_fill_values]), tolerance)
        spot_value = _find_spot_value(mask, values, tolerance) if len(fill_values) == 1 else None
        labels = np.vstack([fill_values, spot_value]) if spot_value else fill_values
        is_near_label = compute_distances(values, labels).min(1) <= tolerance
        has_flat_colors = fractions[0] > 0.1 and fractions[is_near_label].sum() > 0.7
    inset = min(1, min(pixels.shape) - 1)  # Some tools draw a one-pixel border.
    corners = pixels[np.ix_([inset, -1 - inset], [inset, -1 - inset])].ravel()
    palette = [] if mask.palette is None else mask.palette[distinct]
    return MaskHistogram(
        fractions=dict(zip(to_pixel_values(values[:MAX_LABELS]), fractions.tolist(), strict=False)),
        fill_values=to_pixel_values(fill_values),
        spot_value=spot_value,
        corner_values=to_pixel_values(mask.unpack_values(corners)),
        min_value=values.min(),
        max_value=values.max(),
        is_color=mask.is_color,
        is_lossy=mask.is_lossy,
        is_soft=is_soft,
        has_non_integers=has_non_integers,
        has_blurred_labels=is_soft and _has_blurred_labels(mask),
        has_flat_colors=bool(has_flat_colors),
        palette=dict(zip(to_pixel_values(values), to_pixel_values(palette), strict=True))
        if len(palette)
        else {},
    )


def _has_blurred_labels(mask: DecodedMask) -> bool:
    """Returns whether a soft mask has labels within the noise: only those, or 1 inside a contour of 255."""
    pixels = mask.pixels
    if mask.is_color or mask.palette is not None:
        return False
    if mask.is_lossy and pixels.min() < pixels.max() < COMPRESSION_NOISE:
        return True
    rows = pixels[:: max(1, len(pixels) // 64)]
    is_bright, is_one = rows > 127, rows == 1
    is_inside = np.maximum.accumulate(is_bright, 1) & np.maximum.accumulate(is_bright[:, ::-1], 1)[:, ::-1]
    return bool(np.count_nonzero(is_one & is_inside) > max(np.count_nonzero(is_bright), is_one.sum() / 2))


def _find_spot_value(mask: DecodedMask, values: np.ndarray, tolerance: float) -> PixelValue | None:
    """Returns the most frequent value far from the background, `values[0]`, unless it forms only a line."""
    max_distance = compute_distances(values, values[:1]).max()
    if max_distance <= tolerance:
        return None
    region = select_pixels(
        mask, lambda distinct: compute_distances(distinct, values[:1])[:, 0] > max_distance / 2
    )
    interior = mask.pixels[region & _find_flat_pixels(region)]
    if len(interior) < np.count_nonzero(region) / 4:
        return None
    return to_pixel_values(mask.unpack_values(_count_values(interior)[0][:1]))[0]


def select_pixels(mask: DecodedMask, predicate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Returns bool [height, width]. `predicate` is called once, on the distinct values as [count, 3]."""
    run_values, run_lengths = _encode_runs(mask.pixels.ravel())
    distinct, inverse = np.unique(run_values, return_inverse=True)
    return np.repeat(predicate(mask.unpack_values(distinct))[inverse], run_lengths).reshape(mask.pixels.shape)


def compute_distances(values: ArrayLike, others: ArrayLike) -> np.ndarray:
    """Returns the pairwise RMS distances, [len(values), len(others)]. For grays that is the difference."""
    differences = np.reshape(values, (-1, 1, 3)) - np.reshape(others, (1, -1, 3))
    return np.sqrt(np.square(differences).mean(-1))


def merge_shades(values: ArrayLike, tolerance: float) -> np.ndarray:
    """Returns `values` without each one that is within `tolerance` of an earlier one that was kept."""
    kept, remaining = [], np.reshape(values, (-1, 3))
    while len(remaining):
        kept.append(remaining[0])
        remaining = remaining[compute_distances(remaining, remaining[0])[:, 0] > tolerance]
    return np.reshape(kept, (-1, 3))


def to_pixel_values(rows: ArrayLike) -> list[PixelValue]:
    return [tuple(row) for row in np.asarray(rows).tolist()]


def _count_values(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values of `pixels` and their counts, most frequent first."""
    run_values, run_lengths = _encode_runs(pixels.ravel())
    distinct, inverse = np.unique(run_values, return_inverse=True)
    counts = np.bincount(inverse, run_lengths)
    order = np.argsort(-counts, kind="stable")
    return distinct[order], counts[order]


def _encode_runs(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the value and length of each run. A mask has far fewer runs than pixels, so they sort faster."""
    is_start = np.ones(len(pixels), bool)
    is_start[1:] = pixels[1:] != pixels[:-1]
    starts = np.flatnonzero(is_start)
    return pixels[starts], np.diff(starts, append=len(pixels))


def _find_flat_pixels(pixels: np.ndarray) -> np.ndarray:
    """Returns where a pixel equals all of its four neighbors. That is false on the border."""
    is_flat, center = np.zeros(pixels.shape, bool), pixels[1:-1, 1:-1]
    is_flat[1:-1, 1:-1] = (center == pixels[:-2, 1:-1]) & (center == pixels[2:, 1:-1])
    is_flat[1:-1, 1:-1] &= (center == pixels[1:-1, :-2]) & (center == pixels[1:-1, 2:])
    return is_flat
