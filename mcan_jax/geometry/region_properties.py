"""Size and shape of lesions, in pixels and, if the pixel spacing is known, in millimeters."""

import math
import numbers
from typing import NamedTuple

import numpy as np

from lesion_io.errors import UserError
from mcan_jax.geometry.components import Box, Component, compute_bounding_box, find_lesions

Spacing = tuple[float, float]  # Millimeters between rows, and between columns.
UNIT_SPACING = (1.0, 1.0)
FERET_ANGLES = np.radians(np.arange(0, 180, 0.5))
REFLECTION_ANGLES = np.radians(np.arange(0, 90, 2))
ASYMMETRY_SAMPLE_COUNT = 3000  # A larger lesion is subsampled to about this many pixels.
MAX_DIAGONAL_STEP = 16  # In pixels.


class RegionProperties(NamedTuple):
    """Measurements of a lesion or a mask. For an empty mask, only the areas are set."""

    area: int = 0
    diameter: float | None = None  # The distance between the centers of the two farthest pixels, plus one.
    left: int | None = None  # The bounding box. As in Pillow, `right` and `bottom` are exclusive.
    top: int | None = None
    right: int | None = None
    bottom: int | None = None
    irregularity: float | None = None  # perimeter² / (4π area), which is 1 for a disc.
    asymmetry: float | None = None  # The fraction outside its own reflection, which is 0 for an ellipse.
    area_mm2: float | None = None
    diameter_mm: float | None = None


def make_square_spacing(mm_per_pixel: float | None) -> Spacing | None:
    """Validates a user's `mm_per_pixel`, and returns it as the spacing of square pixels."""
    if mm_per_pixel is None:
        return None
    if not (isinstance(mm_per_pixel, numbers.Real) and 0 < mm_per_pixel < math.inf):
        raise UserError(f"The millimetres per pixel must be above 0, such as 0.01, not {mm_per_pixel!r}.")
    return float(mm_per_pixel), float(mm_per_pixel)


def pad_box(box: Box, margin: float, shape: tuple[int, ...]) -> Box:
    """Pads each edge of `box` by `margin` times its longer side, and clips it to an image of `shape`."""
    (left, top, right, bottom), (height, width) = box, shape
    padding = round(margin * max(right - left, bottom - top))
    return (
        max(left - padding, 0),
        max(top - padding, 0),
        min(right + padding, width),
        min(bottom + padding, height),
    )


def compute_region_properties(mask: np.ndarray, spacing: Spacing | None = None) -> RegionProperties:
    """Measures a mask.

    Args:
        mask: bool [height, width].
        spacing: Millimeters between rows and between columns. If None, the millimeter fields are None.

    Returns:
        The area and bounding box of the whole mask, with the diameter and shape of its largest lesion.

    Example:
        >>> compute_region_properties(np.ones((30, 40), bool), spacing=(0.1, 0.1)).area_mm2
        12.0
    """
    if not (box := compute_bounding_box(mask)):
        return RegionProperties(area_mm2=0.0 if spacing else None)
    left, top, right, bottom = box
    cropped = mask[top:bottom, left:right]
    area, largest = int(np.count_nonzero(cropped)), find_lesions(cropped)[0]
    return compute_component_properties(largest, spacing)._replace(
        area=area, left=left, top=top, right=right, bottom=bottom, area_mm2=_convert_area(area, spacing)
    )


def compute_lesion_properties(mask: np.ndarray, spacing: Spacing | None = None) -> list[RegionProperties]:
    """Measures each lesion that `find_lesions` finds in `mask`, largest first."""
    return [compute_component_properties(lesion, spacing) for lesion in find_lesions(mask)]


def compute_component_properties(component: Component, spacing: Spacing | None = None) -> RegionProperties:
    """Measures one component. Irregularity and asymmetry describe its physical shape under `spacing`."""
    padded_mask, area = np.pad(component.local_mask, 1), component.area
    aspect_ratio = spacing[0] / spacing[1] if spacing else 1.0
    irregularity = compute_perimeter(padded_mask, aspect_ratio) ** 2 / (4 * math.pi * area * aspect_ratio)
    properties = RegionProperties(
        area,
        round(_compute_diameter(padded_mask), 1),
        *component.box,
        round(irregularity, 3),
        round(_compute_asymmetry(padded_mask, area, aspect_ratio), 3),
    )
    if not spacing:
        return properties
    if aspect_ratio == 1:
        return apply_scale(properties, spacing[0])
    diameter_mm = _round_significant(_compute_diameter(padded_mask, spacing))
    return properties._replace(area_mm2=_convert_area(area, spacing), diameter_mm=diameter_mm)


def apply_scale(properties: RegionProperties, mm_per_pixel: float) -> RegionProperties:
    """Sets the millimeter fields of `properties` for square pixels, which does not require the mask."""
    diameter = properties.diameter
    return properties._replace(
        area_mm2=_convert_area(properties.area, (mm_per_pixel, mm_per_pixel)),
        diameter_mm=None if diameter is None else _round_significant(diameter * mm_per_pixel),
    )


def compute_perimeter(padded_mask: np.ndarray, aspect_ratio: float = 1.0) -> float:
    """Estimates the perimeter by Crofton's formula, from boundary crossings in four directions.

    Args:
        padded_mask: bool [height, width], with a border of background pixels.
        aspect_ratio: A pixel's height divided by its width.

    Returns:
        The perimeter in pixel widths.
    """
    # The diagonal is the grid step that is closest to 45° in physical space.
    row_step, column_step = (
        min(max(round(ratio), 1), MAX_DIAGONAL_STEP) for ratio in (1 / aspect_ratio, aspect_ratio)
    )
    mask = np.pad(padded_mask, max(row_step, column_step)) if row_step != column_step else padded_mask
    horizontal_count = np.count_nonzero(mask[:, 1:] != mask[:, :-1])
    vertical_count = np.count_nonzero(mask[1:] != mask[:-1])
    diagonal_count = sum(
        np.count_nonzero(view[row_step:, column_step:] != view[:-row_step, :-column_step])
        for view in (mask, mask[::-1])
    )
    # Each count is weighted by the distance between its lines, and by the range of angles that it represents.
    diagonal = complex(column_step, row_step * aspect_ratio)
    angle = math.atan2(diagonal.imag, diagonal.real)
    return float(
        horizontal_count * aspect_ratio * angle / 2
        + vertical_count * (math.pi / 2 - angle) / 2
        + diagonal_count * aspect_ratio / abs(diagonal) * math.pi / 8
    )


def _convert_area(pixel_count: int, spacing: Spacing | None) -> float | None:
    return _round_significant(pixel_count * spacing[0] * spacing[1]) if spacing else None


def _round_significant(value: float) -> float:
    return float(f"{value:.6g}")


def _compute_diameter(mask: np.ndarray, spacing: Spacing = UNIT_SPACING) -> float:
    """Returns the maximum Feret diameter. Only the first and last pixel of each row can determine it."""
    rows = np.flatnonzero(mask.any(1))
    first_columns, last_columns = mask.argmax(1)[rows], mask.shape[1] - 1 - mask[:, ::-1].argmax(1)[rows]
    is_candidate = np.concatenate([_find_hull_candidates(-first_columns), _find_hull_candidates(last_columns)])
    x, y = np.concatenate([first_columns, last_columns])[is_candidate], np.tile(rows, 2)[is_candidate]
    y_weights, x_weights = np.sin(FERET_ANGLES) * spacing[0], np.cos(FERET_ANGLES) * spacing[1]
    widths = np.ptp(np.outer(x_weights, x) + np.outer(y_weights, y), axis=1)
    index = widths.argmax()
    pixel_extent = math.hypot(y_weights[index], x_weights[index])
    return float(widths[index]) + pixel_extent


def _find_hull_candidates(extents: np.ndarray) -> np.ndarray:
    """Marks the `extents` that exceed all earlier or all later ones, as a vertex of the convex hull must."""

    def is_running_maximum(values: np.ndarray) -> np.ndarray:
        return np.diff(np.maximum.accumulate(values), prepend=-np.inf) > 0

    return is_running_maximum(extents) | is_running_maximum(extents[::-1])[::-1]


def _compute_asymmetry(padded_mask: np.ndarray, area: int, aspect_ratio: float) -> float:
    """Returns the fraction of the lesion that lies outside its reflection about an axis through its centroid.

    As in the ABCD rule, it is the mean over two perpendicular axes, at the rotation that minimizes it.
    """
    height, width = padded_mask.shape
    stride = max(1, math.isqrt(area // ASYMMETRY_SAMPLE_COUNT))
    # The sampling grid passes through the first lesion pixel, so that a thin line has samples too.
    row, column = (int(index) % stride for index in np.unravel_index(padded_mask.argmax(), (height, width)))
    rows, columns = np.nonzero(padded_mask[row::stride, column::stride])
    points = (column + stride * columns) + 1j * aspect_ratio * (row + stride * rows)
    centroid = points.mean()
    points -= centroid
    major_axis_angle = np.angle(np.sum(points**2)) / 2  # An elongated lesion needs this exact angle.
    angles = 2 * (major_axis_angle + REFLECTION_ANGLES[:, None])
    cosines, sines = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    x, y = points.real.astype(np.float32), points.imag.astype(np.float32)
    column_offsets = cosines * x + sines * y
    row_offsets = (sines / aspect_ratio) * x - (cosines / aspect_ratio) * y
    inside_counts = np.zeros(len(angles), int)
    for combine in (np.add, np.subtract):  # The reflection about the perpendicular axis has opposite offsets.
        rows = _round_to_index(combine(float(centroid.imag) / aspect_ratio, row_offsets), height)
        columns = _round_to_index(combine(float(centroid.real), column_offsets), width)
        inside_counts += padded_mask.take(rows * width + columns).sum(1, dtype=np.int32)
    return float(1 - inside_counts.max() / (2 * len(points)))


def _round_to_index(positions: np.ndarray, size: int) -> np.ndarray:
    """Overwrites `positions`. Those out of bounds are clipped to the mask's padding, which is background."""
    return np.rint(positions.clip(0, size - 1, out=positions), out=positions).astype(np.int32)
