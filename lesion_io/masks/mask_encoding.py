"""Infers which pixel values mean lesion in a set of masks, from the histograms of all its files.

1. The background is black, or the darkest of several grays, or else the color in the corners.
2. Next to a label of 1, or as a thin line, 255 is the void label. It counts as background.
3. The one remaining value is the lesion. If several remain, the user must set `lesion_value`.
"""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from PIL import ImageColor

from lesion_io.masks import mask_values
from lesion_io.masks.mask_values import (
    COMPRESSION_NOISE,
    SHADE_TOLERANCE,
    DecodedMask,
    MaskHistogram,
    PixelValue,
    compute_distances,
    to_pixel_values,
)

BLACK, ONE, WHITE, WHITE_16_BIT = ((float(level),) * 3 for level in (0, 1, 255, 2**16 - 1))
VOC_VOID = (224.0, 224.0, 192.0)  # The color of index 255 in Pascal VOC's palette.
MIN_CORNER_FRACTION = 0.75
# Each full-scale value of probability maps, and the minimum that the largest value must reach to imply it.
PROBABILITY_SCALES = {100: 95, 255: 0.6 * 255, 2**16 - 1: 0.6 * 2**16}


class AmbiguousEncodingError(Exception):
    """The pixel values do not determine which of them is lesion. The message gives the cause."""


@dataclasses.dataclass(frozen=True)
class LabelEncoding:
    """Assigns each pixel to the nearest of these values."""

    lesion_values: Sequence[PixelValue]
    background_values: Sequence[PixelValue]

    def binarize(self, mask: DecodedMask) -> np.ndarray:
        return mask_values.select_pixels(mask, lambda values: self._classify_values(values, mask))

    def _classify_values(self, values: np.ndarray, mask: DecodedMask) -> np.ndarray:
        # If 0/1 files are mixed with 0/255 files, a 1 in an antialiased edge is not lesion.
        contrast = compute_distances(self.lesion_values, self.background_values).min(1)
        high_contrast_values = np.array(self.lesion_values)[contrast >= SHADE_TOLERANCE * contrast.max()]
        background_distances = compute_distances(values, self.background_values).min(1)
        is_lesion = compute_distances(values, high_contrast_values).min(1) < background_distances
        if mask.is_soft(len(values)):
            return is_lesion
        return is_lesion | (compute_distances(values, self.lesion_values).min(1) == 0)


@dataclasses.dataclass(frozen=True)
class ProbabilityEncoding:
    """Thresholds at half of `full_scale`, the value that means a probability of 1."""

    full_scale: float

    def binarize(self, mask: DecodedMask) -> np.ndarray:
        return mask.pixels >= self.full_scale / 2


MaskEncoding = LabelEncoding | ProbabilityEncoding


def infer_encoding(
    histograms: Sequence[MaskHistogram], *, lesion_value: str, are_predictions: bool
) -> MaskEncoding:
    """Infers the mask encoding from `histograms`. A non-empty `lesion_value` overrides it."""
    lesion_values = _parse_values(lesion_value, histograms)
    are_probabilities = _are_probabilities(histograms, are_predictions=are_predictions)
    blurred_count = sum(histogram.has_blurred_labels for histogram in histograms)
    # A probability map looks like blurred labels if the model found nothing.
    if not lesion_values and blurred_count > (len(histograms) / 2 if are_probabilities else 0):
        raise AmbiguousEncodingError(
            "compression or resizing has blurred labels such as 0 and 1; save them as PNG"
        )
    if are_probabilities:
        return _infer_probability_encoding(histograms, lesion_values)
    classes = _find_classes(histograms)
    if lesion_values:
        return _build_label_encoding(histograms, classes, lesion_values)
    return _infer_label_encoding(histograms, classes)


def is_white_on_black(encoding: MaskEncoding) -> bool:
    """Returns whether `encoding` reads 255 as lesion, as a black-and-white file is read on its own."""
    if isinstance(encoding, ProbabilityEncoding):
        return encoding.full_scale <= 255
    lesion_distance = compute_distances(WHITE, encoding.lesion_values).min()
    return bool(lesion_distance < compute_distances(WHITE, encoding.background_values).min())


def are_indices_labels(histograms: Sequence[MaskHistogram], *, lesion_value: str) -> bool:
    """Returns whether palette indices are the labels. Otherwise the colors are, in an arbitrary order."""
    indexed = [histogram for histogram in histograms if histogram.palette]
    entries = {entry for histogram in indexed for entry in histogram.palette.items()}
    colors = {color for _, color in entries}
    if any(histogram.is_soft for histogram in indexed) or any(histogram.is_color for histogram in histograms):
        return False
    if all(map(_is_gray, colors)) and (lesion_value or len(colors) > 2 or len(indexed) < len(histograms)):
        return False
    if lesion_value:
        return re.fullmatch(r"[\d+ ]+|\d+,\d+", lesion_value) is not None
    corners = [corner for histogram in indexed for corner in histogram.corner_values]
    return len(entries) == len(colors) and corners.count(BLACK) >= MIN_CORNER_FRACTION * len(corners)


def describe_values(histograms: Sequence[MaskHistogram]) -> list[str]:
    """Returns a line for each of the most frequent values, with its fraction of the pixels."""
    fractions = collections.defaultdict[PixelValue, float](float)
    file_counts = collections.Counter[PixelValue]()
    for histogram in histograms:
        file_counts.update(histogram.fractions.keys())
        for value, fraction in histogram.fractions.items():
            fractions[value] += fraction / len(histograms)
    return [
        f"{format_value(value)}: {100 * fractions[value]:.3g}% of the pixels, "
        f"in {file_counts[value]} of {len(histograms)} files"
        for value in sorted(fractions, key=fractions.__getitem__, reverse=True)[: mask_values.MAX_LABELS]
    ]


def format_value(value: PixelValue) -> str:
    """Formats `value` in the syntax of `lesion_value`: a number, or a hex color."""
    return f"{value[0]:g}" if _is_gray(value) else "#" + bytes(map(round, value)).hex()


def _parse_values(text: str, histograms: Sequence[MaskHistogram]) -> list[PixelValue]:
    """Parses numbers and colors, such as 1, 1+2, #fa3253, red or 250,50,83."""
    if any(histogram.is_color for histogram in histograms):
        text = re.sub(r"\(?(\d+), *(\d+), *(\d+)\)?", r"rgb(\1,\2,\3)", text.replace("rgb", ""))
    values: list[PixelValue] = []
    for token in re.findall(r"rgb\(.*?\)|[^+,\s]+", text):
        try:
            is_number = re.fullmatch(r"\d+\.?\d*", token)
            values.append((float(token),) * 3 if is_number else ImageColor.getrgb(token)[:3])
        except ValueError:
            raise AmbiguousEncodingError(f"'{token}' is neither a number nor a color") from None
    return values


def _are_probabilities(histograms: Sequence[MaskHistogram], *, are_predictions: bool) -> bool:
    if any(histogram.is_color or histogram.palette for histogram in histograms):
        return False
    if any(histogram.has_non_integers for histogram in histograms):
        return True
    soft_histograms = [histogram for histogram in histograms if histogram.is_soft]
    if not are_predictions or not soft_histograms:
        return False
    if all(histogram.is_lossy and histogram.has_flat_colors for histogram in soft_histograms):
        # Compression gives every mask many gray levels, so a dim one is more likely a 0/128 mask.
        return max(map(max, _find_classes(histograms))) >= PROBABILITY_SCALES[255]
    return True


def _infer_probability_encoding(
    histograms: Sequence[MaskHistogram], lesion_values: Sequence[PixelValue]
) -> MaskEncoding:
    min_value, max_value = _get_value_range(histograms)
    range_text = f"they range from {min_value:g} to {max_value:g}"
    if min_value < 0:
        raise AmbiguousEncodingError(f"{range_text}, as logits do; save probabilities instead")
    if lesion_values == [BLACK]:
        return LabelEncoding(lesion_values, [(max_value,) * 3])
    if lesion_values:
        return ProbabilityEncoding(lesion_values[0][0])
    if max_value <= 1:
        return ProbabilityEncoding(1)
    for full_scale, lower_bound in PROBABILITY_SCALES.items():
        if lower_bound <= max_value <= full_scale:
            return ProbabilityEncoding(full_scale)
    raise AmbiguousEncodingError(
        f"{range_text}, so if they are probabilities, their full-scale value is unknown"
    )


def _get_value_range(histograms: Sequence[MaskHistogram]) -> tuple[float, float]:
    min_value = min(histogram.min_value for histogram in histograms)
    return min_value, max(histogram.max_value for histogram in histograms)


def _find_classes(histograms: Sequence[MaskHistogram]) -> list[PixelValue]:
    """Returns one value per class. The shades of a class in soft files are merged."""
    exact_fills = {
        value for histogram in histograms if not histogram.is_soft for value in histogram.fill_values
    }
    soft_fills = collections.Counter(
        value for histogram in histograms if histogram.is_soft for value in histogram.fill_values
    )
    classes = _extend_classes(sorted(exact_fills), [value for value, _ in soft_fills.most_common()], histograms)
    if len(classes) < 2:  # The lesions are too small to count as fills.
        spot_values = [histogram.spot_value for histogram in histograms if histogram.spot_value]
        classes = _extend_classes(classes, spot_values, histograms)
    if len(classes) < 2:
        classes = sorted({*classes, *_get_exact_values(histograms)})
    return classes


def _extend_classes(
    classes: list[PixelValue], candidates: list[PixelValue], histograms: Sequence[MaskHistogram]
) -> list[PixelValue]:
    """Returns `classes` and those `candidates` that are not a shade of an earlier value."""
    min_value, max_value = _get_value_range(histograms)
    tolerance = max(SHADE_TOLERANCE * (max_value - min_value), COMPRESSION_NOISE)
    distinct = to_pixel_values(mask_values.merge_shades(classes + candidates, tolerance))
    return classes + [value for value in distinct if value not in classes]


def _get_exact_values(histograms: Sequence[MaskHistogram]) -> set[PixelValue]:
    return {value for histogram in histograms if not histogram.is_soft for value in histogram.fractions}


def _infer_label_encoding(histograms: Sequence[MaskHistogram], classes: list[PixelValue]) -> LabelEncoding:
    if len(classes) == 1:
        return _infer_uniform_encoding(histograms, classes[0])
    background = _infer_background(histograms, classes)
    foreground = [value for value in classes if value != background]
    void_values = [
        value for value in (WHITE, VOC_VOID) if value != background and _is_void(value, histograms, foreground)
    ]
    lesion_values = [value for value in foreground if value not in void_values]
    # Black-and-white files may be mixed with those of one other tool.
    do_cooccur = any(len(set(lesion_values) & set(histogram.fill_values)) > 1 for histogram in histograms)
    if len(lesion_values) > 1 and (len(set(lesion_values) - {WHITE, WHITE_16_BIT}) > 1 or do_cooccur):
        raise AmbiguousEncodingError(f"they have {len(classes)} classes, but a binary mask has 2")
    for value in _get_exact_values(histograms) - {background, *lesion_values, *void_values}:
        if not any(_is_blend(value, background, lesion_value) for lesion_value in lesion_values):
            raise AmbiguousEncodingError(f"they contain {format_value(value)} besides background and lesion")
    return LabelEncoding(lesion_values, [background, *void_values])


def _infer_uniform_encoding(histograms: Sequence[MaskHistogram], value: PixelValue) -> LabelEncoding:
    """Infers the encoding of masks with the single class `value`: all background, or all lesion."""
    if any(len(histogram.fractions) > 1 for histogram in histograms):
        raise AmbiguousEncodingError("only one of their values fills a region")
    if value == ONE and not any(histogram.is_lossy for histogram in histograms):
        return LabelEncoding([ONE], [BLACK])
    if max(value) < COMPRESSION_NOISE or min(value) > 255 - COMPRESSION_NOISE:
        return LabelEncoding([WHITE], [BLACK])
    raise AmbiguousEncodingError("all their pixels have the same color")


def _infer_background(histograms: Sequence[MaskHistogram], classes: list[PixelValue]) -> PixelValue:
    darkest = min(classes, key=max)
    if max(darkest) < COMPRESSION_NOISE or all(map(_is_gray, classes)):
        return darkest
    corners = [corner for histogram in histograms for corner in histogram.corner_values]
    votes = np.bincount(compute_distances(corners, classes).argmin(1))
    if votes.max() < MIN_CORNER_FRACTION * len(corners):
        raise AmbiguousEncodingError("no color is black or fills the corners, as the background would")
    return classes[votes.argmax()]


def _is_void(value: PixelValue, histograms: Sequence[MaskHistogram], foreground: Sequence[PixelValue]) -> bool:
    """Returns whether `value` marks the pixels that an annotator left unlabeled."""
    containing = [
        histogram for histogram in histograms if value in histogram.fractions and not histogram.is_soft
    ]
    if not containing or list(foreground) == [value]:
        return False
    is_line = not any(value in histogram.fill_values for histogram in containing) and value not in foreground
    occurs_with_one = ONE in foreground and any(ONE in histogram.fractions for histogram in containing)
    is_distinct_line = is_line and compute_distances(value, foreground).min() > COMPRESSION_NOISE
    return value == VOC_VOID or occurs_with_one or is_distinct_line


def _is_blend(value: PixelValue, background: PixelValue, lesion: PixelValue) -> bool:
    """Returns whether an antialiased edge between `background` and `lesion` could have `value`."""
    margin = compute_distances(background, lesion).item() // 16
    lower_bound, upper_bound = np.minimum(background, lesion) - margin, np.maximum(background, lesion) + margin
    return bool(np.all((lower_bound <= value) & (value <= upper_bound)))


def _build_label_encoding(
    histograms: Sequence[MaskHistogram], classes: list[PixelValue], lesion_values: list[PixelValue]
) -> LabelEncoding:
    """Returns the encoding with the user's `lesion_values`, in which every other class is background."""
    exact_values = _get_exact_values(histograms)
    tolerance = COMPRESSION_NOISE if any(histogram.is_soft for histogram in histograms) else 0
    actual_values = [*classes, *(value for histogram in histograms for value in histogram.fractions)]
    for value in lesion_values:
        if compute_distances(value, actual_values).min() > tolerance:
            raise AmbiguousEncodingError(f"none of them contains {format_value(value)}")
    # The class nearest to a lesion value may be that value, shifted by compression.
    nearest = {classes[compute_distances(value, classes).argmin()] for value in lesion_values}
    shifted = {
        value
        for value in nearest - {BLACK} - exact_values
        if compute_distances(value, lesion_values).min() <= tolerance
    }
    background_values = sorted({*classes, *exact_values} - {*lesion_values, *shifted})
    return LabelEncoding(lesion_values, background_values or [WHITE if BLACK in lesion_values else BLACK])


def _is_gray(value: PixelValue) -> bool:
    return min(value) == max(value)
