"""Converts the model's output for a click or a box into a local edit of the current mask.

A click changes only the connected region around it in which the model disagrees with the mask. So a positive
click never removes, a negative click never adds, and other lesions and earlier corrections are kept.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from mcan_jax.geometry.components import Box
from mcan_jax.geometry.rasterization import trace_contours
from mcan_jax.geometry.region_properties import pad_box
from mcan_jax.inference.level_contours import LevelContours
from mcan_jax.inference.prompts import Prompt, parse_prompt
from mcan_jax.server.review.shapes import EditShape, PolygonShape, StrokeShape, sample_shapes

OVERVIEW_SIZE = 384  # Grid cells along the image's longer side, on which the mask's lesions are located.
LESION_GRID_SHAPE = (192, 192)
OVERLAP_CELL_COUNT = 2  # An edit extends this far past its region, so that it leaves no seam at full size.
MAX_PREVIOUS_CLICKS = 4  # Training simulates up to five clicks.
# These margins are fractions of a box's longer side.
CLICK_CONTEXT_MARGIN = 0.25  # Clicks within it of a lesion's bounding box refer to that lesion.
BOX_TOLERANCE = 0.1  # A lesion may extend this far outside a box, and still be replaced by it.
# A negative click removes one of several lesions if it is within this fraction of its radius from its centroid.
CENTER_RADIUS_FRACTION = 0.25
MIN_CENTER_RADIUS_CELLS = 2
MIN_OTHER_AREA_FRACTION = 0.01  # Of the clicked lesion's area. Less is a fragment that an earlier edit left.
EIGHT_CONNECTIVITY = np.ones((3, 3), bool)


class Click(NamedTuple):
    x: int
    y: int
    is_positive: bool


class MaskOverview:
    """The connected components of the mask that `shapes` draw, on a coarse grid that includes `click`."""

    def __init__(self, shapes: Sequence[EditShape], click: Click, *, image_shape: tuple[int, int]) -> None:
        self._image_shape, self._window = image_shape, (0, 0, image_shape[1], image_shape[0])
        scale = min(1, OVERVIEW_SIZE / max(image_shape))
        mask = sample_shapes(shapes, self._window, tuple(math.ceil(scale * size) for size in image_shape))
        self._click, self._cell = click, _locate_cell(click, self._window, mask.shape)
        mask[self._cell] |= not click.is_positive  # The clicked component may be smaller than a cell.
        self._labels, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
        self._boxes = [self._convert_to_box(*slices) for slices in ndimage.find_objects(self._labels)]

    def get_clicked_box(self) -> Box:
        """Returns the bounding box of the component under a negative click."""
        return self._boxes[int(self._labels[self._cell]) - 1]

    def is_click_central(self) -> bool:
        """Returns whether a negative click is near the centroid of its component."""
        cells = np.argwhere(self._labels == self._labels[self._cell])
        radius = max(CENTER_RADIUS_FRACTION * math.sqrt(len(cells) / math.pi), MIN_CENTER_RADIUS_CELLS)
        return math.dist(cells.mean(0), self._cell) <= radius

    def has_other_lesions(self) -> bool:
        """Returns whether the mask has a lesion besides the component under a negative click."""
        clicked_area = np.count_nonzero(self._labels == self._labels[self._cell])
        return bool(np.count_nonzero(self._labels) - clicked_area >= MIN_OTHER_AREA_FRACTION * clicked_area)

    def select_related_clicks(self, clicks: Sequence[Click]) -> list[Click]:
        """Returns those of `clicks` that refer to the clicked lesion, and that the mask still obeys."""
        boxes = self._boxes if self._click.is_positive else [self.get_clicked_box()]
        margin = CLICK_CONTEXT_MARGIN if self._click.is_positive else 0
        padded_boxes = [pad_box(box, margin, self._image_shape) for box in boxes]
        nearby_boxes = [box for box in padded_boxes if _contains_click(box, self._click)]
        return [
            click
            for click in clicks
            if click[:2] != self._click[:2] and any(_contains_click(box, click) for box in nearby_boxes)
            if bool(self._labels[_locate_cell(click, self._window, self._labels.shape)]) == click.is_positive
        ][-MAX_PREVIOUS_CLICKS:]

    def _convert_to_box(self, rows: slice, columns: slice) -> Box:
        """Pads by one cell, which the grid may have missed."""
        corners = np.array([[columns.start - 1, rows.start - 1], [columns.stop + 1, rows.stop + 1]])
        pixels = corners * np.divide(self._image_shape, self._labels.shape)[::-1]
        left, top, right, bottom = pixels.round().clip(0, self._window[2:]).astype(int).ravel().tolist()
        return left, top, right, bottom


def compute_click_edit(
    shapes: Sequence[EditShape],
    clicks: Sequence[Click],
    *,
    image_shape: tuple[int, int],
    run_model: Callable[[Prompt | None], LevelContours],
) -> list[np.ndarray]:
    """Returns the contours of the region that the last of `clicks` adds or, if it is negative, removes.

    Args:
        shapes: The current mask.
        clicks: The clicks on this image so far. The mask already reflects all but the last.
        image_shape: The image's height and width.
        run_model: Runs the model on the image with a prompt.

    Returns:
        No contour if the mask already has the click's label at its position.
    """
    click = clicks[-1]
    if sample_shapes(shapes, (click.x, click.y, click.x + 1, click.y + 1), (1, 1)).item() == click.is_positive:
        return []
    overview = MaskOverview(shapes, click, image_shape=image_shape)
    box = None if click.is_positive else overview.get_clicked_box()
    # The centroid of a mask that is much too wide may be skin, so the only lesion is trimmed, not removed.
    if box and overview.is_click_central() and overview.has_other_lesions():
        window = pad_box(box, BOX_TOLERANCE, image_shape)
        return _trace_clicked_region(shapes, click, window, np.ones(LESION_GRID_SHAPE), threshold=0.5)

    points = np.array([*overview.select_related_clicks(clicks[:-1]), click], int)
    output = run_model(parse_prompt(points[:, :2], points[:, 2], box, shape=image_shape))
    probability, threshold = output.compute_probability(), output.threshold
    if not click.is_positive:
        probability, threshold = 1 - probability, 1 - threshold
    is_protected = _sample_opposing_drawings(shapes, click, output.viewport, probability.shape)
    return _trace_clicked_region(
        shapes, click, output.viewport, np.where(is_protected, 0, probability), threshold=threshold
    )


def trace_replaced_lesions(
    shapes: Sequence[EditShape], box: Box, output: LevelContours, *, image_shape: tuple[int, int]
) -> list[np.ndarray]:
    """Returns contours around the lesions that `output` outlines again: they overlap it, and lie in `box`."""
    is_outlined = output.compute_probability() >= output.threshold
    window, grid_shape = output.viewport, is_outlined.shape
    mask = sample_shapes(shapes, window, grid_shape)
    labels, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    left, top, right, bottom = pad_box(box, BOX_TOLERANCE, image_shape)
    x = window[0] + (np.arange(grid_shape[1]) + 0.5) * (window[2] - window[0]) / grid_shape[1]
    y = window[1] + (np.arange(grid_shape[0]) + 0.5) * (window[3] - window[1]) / grid_shape[0]
    is_in_box = np.outer((top <= y) & (y < bottom), (left <= x) & (x < right))
    region = np.isin(labels, np.setdiff1d(labels[mask & is_outlined], labels[~is_in_box]))
    return trace_contours(_expand_region(region, mask).astype(float), window, threshold=0.5)


def _trace_clicked_region(
    shapes: Sequence[EditShape], click: Click, window: Box, probability: np.ndarray, *, threshold: float
) -> list[np.ndarray]:
    """Traces the changed region that contains `click`. `probability` is that of the click's label."""
    mask = sample_shapes(shapes, window, probability.shape)
    is_changed = (probability >= threshold) & (mask != click.is_positive)
    cell = _locate_cell(click, window, probability.shape)
    is_changed[cell] = True  # The click may be closer to the border than the grid resolves.
    labels, _ = ndimage.label(is_changed, EIGHT_CONNECTIVITY)
    is_editable = _expand_region(labels == labels[cell], is_changed)
    return trace_contours(np.where(is_editable, probability, 0), window, threshold=threshold)


def _expand_region(region: np.ndarray, all_regions: np.ndarray) -> np.ndarray:
    """Dilates `region` by OVERLAP_CELL_COUNT, without entering the rest of `all_regions`."""
    dilated = ndimage.binary_dilation(region, EIGHT_CONNECTIVITY, OVERLAP_CELL_COUNT)
    return region | (dilated & ~all_regions)


def _sample_opposing_drawings(
    shapes: Sequence[EditShape], click: Click, window: Box, grid_shape: tuple[int, ...]
) -> np.ndarray:
    """Returns where strokes and polygons have set the other label, unless `click` itself is there."""
    drawings = [
        shape.model_copy(update={"is_foreground": True})
        for shape in shapes
        if isinstance(shape, StrokeShape | PolygonShape) and shape.is_foreground != click.is_positive
    ]
    is_drawn = sample_shapes(drawings, window, grid_shape)
    return is_drawn & ~is_drawn[_locate_cell(click, window, grid_shape)]


def _locate_cell(click: Click, window: Box, grid_shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the row and column of `click` on a grid that covers `window`."""
    left, top, right, bottom = window
    row, column = (click.y + 0.5 - top) / (bottom - top), (click.x + 0.5 - left) / (right - left)
    return int(row * grid_shape[0]), int(column * grid_shape[1])


def _contains_click(box: Box, click: Click) -> bool:
    return box[0] <= click.x < box[2] and box[1] <= click.y < box[3]
