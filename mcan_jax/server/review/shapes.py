"""A mask edit as the page sends it: a list of shapes, rasterized in order.

Shapes are pure geometry, so the saved mask is the displayed one, even after a restart or a change of model.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from mcan_jax.geometry.components import Box
from mcan_jax.geometry.rasterization import MaskCanvas

MAX_LEVEL_OFFSET = 3
Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
PixelIndex = Annotated[int, Field(ge=0, le=1_000_000)]
Points = Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=1, max_length=100_000)]


class SavedMaskShape(BaseModel):
    """The run-length encoded mask from before the edit. The page resends it, so undo survives a restart."""

    kind: Literal["saved"]
    runs: list[tuple[PixelIndex, PixelIndex, PixelIndex]]


class ContourShape(BaseModel):
    """A region that the model has outlined, filled by the even-odd rule."""

    kind: Literal["contours"]
    contours: list[Points]
    is_foreground: bool


class StrokeShape(BaseModel):
    kind: Literal["stroke"]
    points: Points
    radius: float = Field(gt=0, le=5000)
    is_foreground: bool


class PolygonShape(BaseModel):
    kind: Literal["polygon"]
    points: Points = Field(min_length=3)
    is_foreground: bool


class StencilShape(BaseModel):
    """Fills the foreground that `shapes` leave on an empty mask."""

    kind: Literal["stencil"]
    shapes: list[Annotated[StrokeShape | PolygonShape, Field(discriminator="kind")]]
    is_foreground: bool


EditShape = Annotated[
    SavedMaskShape | ContourShape | StrokeShape | PolygonShape | StencilShape, Field(discriminator="kind")
]


def rasterize_shapes(shapes: Sequence[EditShape], *, image_shape: tuple[int, int]) -> np.ndarray:
    """Returns the bool mask of a whole image."""
    return _draw_shapes(shapes, (0, 0, image_shape[1], image_shape[0]), scale=1).to_mask()


def sample_shapes(shapes: Sequence[EditShape], window: Box, grid_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the mask within `window` as bool `grid_shape`, without an array of the image's size."""
    left, top, right, bottom = window
    scale = min(1, 2 * max(grid_shape) / max(right - left, bottom - top))
    return _draw_shapes(shapes, window, scale=scale).to_mask(grid_shape)


def serialize_contours(contours: Iterable[np.ndarray]) -> list[list[list[float]]]:
    return [contour.round(1).tolist() for contour in contours]


def _draw_shapes(shapes: Sequence[EditShape], window: Box, *, scale: float) -> MaskCanvas:
    canvas = MaskCanvas(window, scale=scale)
    for shape in shapes:
        match shape:
            case SavedMaskShape():
                canvas.draw_runs(shape.runs)
            case ContourShape():
                canvas.draw_contours(shape.contours, value=shape.is_foreground)
            case StrokeShape():
                canvas.draw_stroke(shape.points, radius=shape.radius, value=shape.is_foreground)
            case PolygonShape():
                canvas.draw_polygon(shape.points, value=shape.is_foreground)
            case StencilShape():
                canvas.draw_stencil(_draw_shapes(shape.shapes, window, scale=scale), value=shape.is_foreground)
    return canvas
