"""Rasterizes polygons and run-length encodings by COCO's conventions: pixel (0, 0) covers 0 to 1."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lesion_io.annotations import documents
from lesion_io.errors import DataError

# int [count, 2]: the start and end index of each foreground run, in column-major pixel order.
Spans = np.ndarray


class AnnotatedRegion(NamedTuple):
    """The union of `polygons` and `run_lengths`, which is either lesion or background."""

    polygons: Sequence[Any] = ()  # Each is a sequence of x and y in pixels, flat or in pairs.
    run_lengths: Sequence[int] = ()  # Alternating background and foreground runs, in column-major order.
    is_lesion: bool = True


def rasterize_regions(regions: Sequence[AnnotatedRegion], shape: tuple[int, int]) -> np.ndarray:
    """Draws `regions` in order, so a background region erases earlier ones. Returns bool [height, width]."""
    polygons = iter(documents.parse_polygons([each for region in regions for each in region.polygons], shape))
    layers = [list(layer) for _, layer in itertools.groupby(regions, key=lambda region: region.is_lesion)]
    if len(layers) > documents.MAX_SHAPE_COUNT:
        raise DataError(f"it is over the limit of {documents.MAX_SHAPE_COUNT:,} alternating shapes")
    height, width = shape
    pixels = np.zeros(height * width, bool)
    for layer in layers:
        spans = [_compute_polygon_spans(next(polygons), shape) for region in layer for _ in region.polygons]
        spans += [_compute_run_spans(region.run_lengths) for region in layer]
        _fill_spans(pixels, np.concatenate(spans), value=layer[0].is_lesion)
    return pixels.reshape(width, height).T


def _compute_polygon_spans(vertices: np.ndarray, shape: tuple[int, int]) -> Spans:
    """Returns the pixels whose centers are inside the polygon, by the even-odd rule."""
    height, width = shape
    next_vertices = np.roll(vertices, -1, axis=0)
    # Orient every edge left to right, so that two coincident edges give exactly the same intersections.
    is_rightward = (vertices[:, 0] < next_vertices[:, 0])[:, None]
    x0, y0 = np.where(is_rightward, vertices, next_vertices).T
    x1, y1 = np.where(is_rightward, next_vertices, vertices).T
    start, stop = (np.floor(x + 0.5).clip(0, width).astype(int) for x in (x0, x1))
    counts = stop - start  # The number of column centers that each edge crosses.
    edge = np.repeat(np.arange(len(vertices)), counts)
    column = start[edge] + np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    y = y0[edge] + (column + 0.5 - x0[edge]) * (y1 - y0)[edge] / (x1 - x0)[edge]
    row = np.ceil(y - 0.5).clip(0, height).astype(int)
    return np.sort(column * height + row).reshape(-1, 2)


def _compute_run_spans(run_lengths: Sequence[int]) -> Spans:
    ends = np.cumsum(run_lengths, dtype=int)
    return ends[: len(ends) // 2 * 2].reshape(-1, 2)


def _fill_spans(pixels: np.ndarray, spans: Spans, *, value: bool) -> None:
    if not len(spans):
        return
    # The running maximum trims each span to the part that no previous span covers.
    bounds = np.maximum.accumulate(spans[np.argsort(spans[:, 0])].ravel())
    is_covered = np.repeat(np.arange(len(bounds) - 1) % 2 == 0, np.diff(bounds))
    pixels[bounds[0] : bounds[-1]][is_covered] = value
