"""Validates the point and box prompts that select or correct a lesion."""

from typing import Any, NamedTuple

import numpy as np

from lesion_io.errors import UserError
from mcan_jax.data.click_encoding import NEGATIVE, POSITIVE, accepts_clicks
from mcan_jax.geometry.components import Box
from mcan_jax.storage.model_file import TrainedModel

MAX_POINT_COUNT = 64


class Prompt(NamedTuple):
    """A validated prompt, in pixels of the EXIF-transposed image."""

    points: np.ndarray  # int [count, 2]: the column and row of each point. The count may be 0.
    labels: np.ndarray  # int [count]: POSITIVE or NEGATIVE.
    box: Box | None  # It lies within the image, and contains every positive point.

    @classmethod
    def from_box(cls, box: Box) -> Prompt:
        return cls(np.zeros((0, 2), int), np.zeros(0, int), box)


def check_point_support(trained: TrainedModel) -> None:
    """Raises UserError unless `trained` was trained with simulated clicks."""
    if not accepts_clicks(trained.config.model):
        raise UserError(
            f"This {trained.config.model.name} model was not trained with clicks, so it cannot take points. "
            "Use a box, which works with any model, or bundled-large, or train a model with model.clicks=True."
        )


def parse_prompt(points: Any, point_labels: Any, box: Any = None, *, shape: tuple[int, ...]) -> Prompt | None:
    """Validates the prompt arguments of `Predictor.predict` for an image of `shape`.

    Returns:
        None if there is neither a point nor a box.

    Raises:
        UserError: If an argument is malformed, lies outside the image, or contradicts another.
    """
    pixels = _parse_points(() if points is None else points, shape)
    labels = _parse_labels(point_labels, len(pixels))
    positive_pixels = pixels[labels == POSITIVE]
    if conflicts := {*map(tuple, positive_pixels.tolist())} & {
        *map(tuple, pixels[labels == NEGATIVE].tolist())
    }:
        raise UserError(
            f"The pixel {min(conflicts)} has both label 1 and label 0. Remove one of the two points."
        )
    if box is None:
        return Prompt(pixels, labels, None) if len(pixels) else None
    corners = np.concatenate([_parse_box(box, shape), positive_pixels, positive_pixels + 1])
    (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
    return Prompt(pixels, labels, (left, top, right, bottom))


def _parse_points(points: Any, shape: tuple[int, ...]) -> np.ndarray:
    coordinates, (height, width) = _to_finite_array(points), shape
    if coordinates is None or (coordinates.size and coordinates.shape[1:] != (2,)):
        raise UserError(f"points must be a list of (x, y) pairs, such as [(412, 305)], not {points!r:.80}.")
    coordinates = coordinates.reshape(-1, 2)
    if len(coordinates) > MAX_POINT_COUNT:
        raise UserError(f"A prompt can have at most {MAX_POINT_COUNT} points, not {len(coordinates)}.")
    for x, y in coordinates:
        if not (0 <= x < width and 0 <= y < height):
            raise UserError(
                f"The point ({x:g}, {y:g}) is outside the image, which is {width}×{height} pixels. "
                "Give x before y, in pixels of the image after its EXIF orientation is applied."
            )
    return coordinates.astype(int)


def _parse_labels(point_labels: Any, point_count: int) -> np.ndarray:
    if point_labels is None:
        return np.full(point_count, POSITIVE)
    labels = _to_finite_array(point_labels)
    if labels is None or labels.shape != (point_count,) or not np.isin(labels, (POSITIVE, NEGATIVE)).all():
        raise UserError(
            f"point_labels must have one label for each of the {point_count} points, 1 for lesion or 0 for "
            f"background, not {point_labels!r:.80}."
        )
    return labels.astype(int)


def _parse_box(box: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the two corners of `box`, rounded outward and clipped to the image, as int [2, 2]."""
    edges, (height, width) = _to_finite_array(box), shape
    if edges is None or edges.shape != (4,) or not (edges[:2] < edges[2:]).all():
        raise UserError(
            f"box must be (left, top, right, bottom), with left < right and top < bottom, not {box!r:.80}."
        )
    top_left: np.ndarray = np.floor(edges[:2])
    bottom_right: np.ndarray = np.ceil(edges[2:])
    corners = np.stack([top_left, bottom_right]).clip(0, (width, height)).astype(int)
    if not (corners[0] < corners[1]).all():
        raise UserError(
            f"The box ({', '.join(f'{edge:g}' for edge in edges)}) is outside the image, which is "
            f"{width}×{height} pixels. Give it in pixels of the image after its EXIF orientation is applied."
        )
    return corners


def _to_finite_array(values: Any) -> np.ndarray | None:
    """Returns `values` as a float array, or None unless they are all finite numbers."""
    try:
        array = np.asarray(values, float)
    except TypeError, ValueError, OverflowError:
        return None
    return array if np.isfinite(array).all() else None
