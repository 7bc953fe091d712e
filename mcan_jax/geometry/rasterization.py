"""Converts between masks and the shapes of an editor. Pixel (0, 0) covers the square from 0 to 1."""

import math
from collections.abc import Sequence
from typing import cast

import contourpy
import numpy as np
from PIL import Image, ImageDraw

from lesion_io.annotations.rasterization import AnnotatedRegion, rasterize_regions
from mcan_jax.geometry.components import Box, Component, find_runs

Point = tuple[float, float]  # x, y
PixelRun = tuple[int, int, int]  # Row, start column, exclusive end column.
BORDER_GRID_SIZE = 160  # Grid cells along the longer side of a component's bounding box.


def encode_runs(mask: np.ndarray) -> list[PixelRun]:
    """Returns the lossless run-length encoding of `mask`."""
    return cast(list[PixelRun], find_runs(mask).tolist())


def trace_borders(component: Component) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the outer borders of `component` and the contours of its holes, each as [vertex_count, 2].

    The image's edge is not a border, so a border that reaches it is an open polyline.
    """
    (left, top, right, bottom), (height, width) = component.box, component.image_shape
    cell_size = max(1, max(right - left, bottom - top) // BORDER_GRID_SIZE)
    coverage = np.asarray(Image.fromarray(component.local_mask).convert("L").reduce(cell_size))
    is_at_edge = np.array([[top == 0, bottom == height], [left == 0, right == width]], int)
    padded = np.pad(np.pad(coverage, is_at_edge, mode="edge"), 1 - is_at_edge)
    borders: list[np.ndarray] = []
    holes: list[np.ndarray] = []
    for line in contourpy.contour_generator(z=padded).lines(255 / 2):
        vertices = (np.asarray(line) - 0.5) * cell_size + (left, top)
        x, y = vertices.T
        is_hole = np.array_equal(vertices[0], vertices[-1]) and x[:-1] @ y[1:] < y[:-1] @ x[1:]  # Clockwise.
        (holes if is_hole else borders).append(vertices)
    return borders, holes


def trace_contours(values: np.ndarray, window: Box, *, threshold: float) -> list[np.ndarray]:
    """Returns the closed contours at `threshold` of a map that covers `window`, in image pixels."""
    # Edge padding extends a region to the window's edge, and zero padding closes its contour outside it.
    padded = np.pad(np.pad(values, 1, mode="edge"), 1)
    origin, end = np.array(window[:2]), np.array(window[2:])
    cell_size = (end - origin) / values.shape[::-1]
    lines = contourpy.contour_generator(z=padded).lines(threshold)
    return [((np.asarray(line) - 1.5) * cell_size + origin).clip(origin, end) for line in lines]


class MaskCanvas:
    """An initially empty mask. Each drawing method takes image coordinates, and overwrites what it covers.

    Args:
        window: The part of the image that the mask covers.
        scale: The mask's pixels per image pixel, at most 1.

    Example:
        >>> canvas = MaskCanvas((0, 0, 640, 480))
        >>> canvas.draw_polygon([(100, 100), (300, 100), (200, 300)], value=True)
        >>> canvas.draw_stroke([(200, 90), (200, 150)], radius=10, value=False)
        >>> canvas.to_mask().shape
        (480, 640)
    """

    def __init__(self, window: Box, *, scale: float = 1) -> None:
        self.window, self.scale = window, scale
        left, top, right, bottom = window
        self._image = Image.new("1", (math.ceil(scale * (right - left)), math.ceil(scale * (bottom - top))))
        self._draw = ImageDraw.Draw(self._image)

    def to_mask(self, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Returns bool [height, width]. With `shape`, it is resized to that by nearest neighbor."""
        image = self._image.resize((shape[1], shape[0]), Image.Resampling.NEAREST) if shape else self._image
        return np.asarray(image).view(np.uint8) > 0  # Pillow stores True as 255, and NumPy assumes 1.

    def draw_runs(self, runs: Sequence[PixelRun]) -> None:
        left, top, _, _ = self.window
        mask_rows = {int(top + (row + 0.5) / self.scale): row for row in range(self._image.height)}
        for image_row, start, end in runs:
            if (row := mask_rows.get(image_row)) is not None:
                first, stop = round((start - left) * self.scale), round((end - left) * self.scale)
                if first < stop:
                    self._draw.line([(first, row), (stop - 1, row)], fill=1)

    def draw_polygon(self, vertices: Sequence[Point], *, value: bool) -> None:
        self._draw.polygon((self._transform_points(vertices) // 1).ravel().tolist(), fill=int(value))

    def draw_contours(self, contours: Sequence[Sequence[Point]], *, value: bool) -> None:
        """Fills the pixels whose centers are inside `contours`, by the even-odd rule."""
        if not contours:
            return
        # Returning to the first vertex after each ring joins the rings with bridges of zero width.
        points = [point for ring in contours for point in (*ring, ring[0], contours[0][0])]
        vertices = self._transform_points(points).clip(0, self._image.size)
        origin = np.floor(vertices.min(0))
        width, height = np.ceil(vertices.max(0) - origin).astype(int).tolist()
        if width and height:
            # rasterize_regions is column-major, so swapping x and y gives a row-major array.
            stencil = rasterize_regions([AnnotatedRegion([np.fliplr(vertices - origin)])], (width, height)).T
            self._image.paste(int(value), (int(origin[0]), int(origin[1])), Image.fromarray(stencil))

    def draw_stroke(self, points: Sequence[Point], *, radius: float, value: bool) -> None:
        """Draws a polyline through `points`, with round caps and joins."""
        width, centers = max(round(2 * radius * self.scale), 1), self._transform_points(points)
        self._draw.line((centers // 1).ravel().tolist(), fill=int(value), width=width)
        for x, y in centers.tolist():
            left, top = round(x - width / 2), round(y - width / 2)
            self._draw.ellipse((left, top, left + width - 1, top + width - 1), fill=int(value))

    def draw_stencil(self, stencil: MaskCanvas, *, value: bool) -> None:
        """Fills the foreground of `stencil`, which has this canvas's `window` and `scale`."""
        self._image.paste(int(value), mask=stencil._image)

    def _transform_points(self, points: Sequence[Point]) -> np.ndarray:
        return (np.array(points, float) - self.window[:2]) * self.scale
