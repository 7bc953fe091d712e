"""Traces a mask's contours as simplified polygons."""

import contourpy
import numpy as np
from PIL import Image

from mcan_jax.geometry.components import compute_bounding_box
from mcan_jax.geometry.region_properties import compute_perimeter

# A contour error of d pixels changes a fraction d / thickness of the area, where thickness = area / perimeter.
# The grid step and the tolerance are fractions of the thickness, so the relative error is equal for all masks.
RELATIVE_GRID_STEP, RELATIVE_TOLERANCE = 1 / 60, 1 / 150
MIN_TOLERANCE = 0.01  # In pixels.


def trace_polygons(mask: np.ndarray, origin: tuple[int, int] = (0, 0)) -> list[np.ndarray]:
    """Traces each component of a mask in COCO's convention: pixel (0, 0) covers the square from 0 to 1.

    Args:
        mask: bool [height, width].
        origin: The x and y of the mask's first pixel, if it is a crop of a larger image.

    Returns:
        For each component, largest first, its vertices as float [count, 2] of x and y. A hole is joined to
        its exterior ring by a zero-width bridge.

    Example:
        >>> len(trace_polygons(np.ones((30, 40), bool)))
        1
    """
    return [np.round(vertices + 0.5 + origin, 2) for vertices in _trace_contours(mask, inset=0)]


def trace_pixel_polygons(mask: np.ndarray, origin: tuple[int, int] = (0, 0)) -> list[np.ndarray]:
    """Traces in labelme's convention: a vertex is a pixel index, and boundary pixels belong to the lesion."""
    return [np.rint(vertices + origin) for vertices in _trace_contours(mask, inset=0.499)]


def _trace_contours(mask: np.ndarray, *, inset: float) -> list[np.ndarray]:
    """Returns polygons that lie `inset` pixels inside the boundary, with pixel centers at integers."""
    if not (box := compute_bounding_box(mask)):
        return []
    left, top, right, bottom = box
    padded_mask = np.pad(mask[top:bottom, left:right], 1)
    thickness = np.count_nonzero(padded_mask) / compute_perimeter(padded_mask)
    step = max(1, int(RELATIVE_GRID_STEP * thickness))
    coverage = _compute_coverage(padded_mask[1:-1, 1:-1], step)
    generator = contourpy.contour_generator(z=coverage, fill_type=contourpy.FillType.OuterOffset)
    tolerance = max(MIN_TOLERANCE, RELATIVE_TOLERANCE * thickness)

    polygons = []
    for points, offsets in zip(*generator.filled(0.5 + inset / step, 2), strict=True):
        # `coverage` has one cell of padding, and a cell's center is the center of its pixels.
        points = (np.asarray(points) - 0.5) * step - 0.5 + (left, top)
        points = points.clip(inset - 0.5, np.array(mask.shape[::-1]) - 0.5 - inset)
        rings = np.split(points, np.asarray(offsets)[1:-1])
        exterior, *holes = (_simplify_ring(ring, tolerance) for ring in rings)
        polygons.append(_bridge_holes(exterior, holes))
    return sorted(polygons, key=_compute_area, reverse=True)


def _compute_coverage(mask: np.ndarray, step: int) -> np.ndarray:
    """Returns the foreground fraction of each cell of `step` × `step` pixels, padded by one empty cell."""
    aligned_mask = np.pad(mask, [(0, -size % step) for size in mask.shape])
    cells = Image.fromarray(aligned_mask.view(np.uint8) * np.uint8(255)).reduce(step)
    return np.pad(np.asarray(cells), 1) / 255


def _simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Applies the Douglas-Peucker algorithm to a closed `ring`, keeping at least four vertices."""
    points = ring[:, 0] + 1j * ring[:, 1]
    is_kept = np.zeros(len(ring), bool)
    is_kept[np.linspace(0, len(ring) - 1, 5).astype(int)] = True
    while True:  # Each iteration splits every segment that is not yet within `tolerance`.
        vertices, segments = np.flatnonzero(is_kept), np.cumsum(is_kept[:-1]) - 1
        offsets, chords = points[:-1] - points[vertices][segments], np.diff(points[vertices])[segments]
        projections = np.divide(offsets, chords, out=np.zeros_like(offsets), where=chords != 0).real.clip(0, 1)
        distances = np.abs(offsets - projections * chords)
        max_distances = np.maximum.reduceat(distances, vertices[:-1])[segments]
        farthest = np.flatnonzero((distances == max_distances) & (distances > tolerance))
        if not len(farthest):
            return ring[vertices[:-1]]
        is_kept[farthest[np.diff(segments[farthest], prepend=-1) > 0]] = True  # The first of any ties.


def _bridge_holes(exterior: np.ndarray, holes: list[np.ndarray]) -> np.ndarray:
    """Merges each of `holes` into `exterior`, by a zero-width bridge from the nearest vertex."""
    # In left-to-right order, a bridge ends at an earlier hole instead of crossing it.
    for hole in sorted(holes, key=lambda hole: hole[:, 0].min()):
        hole = np.roll(hole, -hole[:, 0].argmin(), axis=0)
        nearest_index = int(np.linalg.norm(exterior - hole[0], axis=1).argmin())
        exterior = np.concatenate([exterior[: nearest_index + 1], hole, hole[:1], exterior[nearest_index:]])
    return exterior


def _compute_area(vertices: np.ndarray) -> float:
    x, y = vertices.T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2
