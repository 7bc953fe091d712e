"""Renders overlays and probability images."""

import numpy as np
from PIL import Image

from lesion_io.images.input_image import InputImage
from mcan_jax.geometry.crops import CropOptions, crop_box

MAX_OVERLAY_SIZE = 1024
CONTOUR_COLOR = (0, 255, 128)
MIN_SIZE_FOR_THICK_CONTOUR = 400


def render_probability(probability: np.ndarray, *, shape: tuple[int, ...]) -> Image.Image:
    """Returns `probability` as an 8-bit grayscale image, resized to `shape`."""
    grayscale = Image.fromarray(np.round(255 * probability).astype(np.uint8))
    return grayscale.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)


def render_overlay(image: InputImage, mask: np.ndarray) -> Image.Image:
    """Returns `image` with the contour of `mask`, downscaled to at most `MAX_OVERLAY_SIZE`."""
    height, width = mask.shape
    overlay = crop_box(image, (0, 0, width, height), mask.shape, CropOptions(0, longest_side=MAX_OVERLAY_SIZE))
    draw_contour(overlay, Image.fromarray(mask))
    return overlay


def draw_contour(image: Image.Image, mask: Image.Image, color: tuple[int, int, int] = CONTOUR_COLOR) -> None:
    """Draws the inner boundary of a binary `mask` of any size on `image`, in place."""
    eroded = resized_mask = np.asarray(mask.resize(image.size, Image.Resampling.NEAREST).convert("L")) > 127
    for _ in range(1 if max(image.size) < MIN_SIZE_FOR_THICK_CONTOUR else 2):  # Each iteration erodes by 3×3.
        padded = np.pad(eroded, 1, mode="edge")
        eroded_vertically = padded[:-2] & padded[1:-1] & padded[2:]
        eroded = eroded_vertically[:, :-2] & eroded_vertically[:, 1:-1] & eroded_vertically[:, 2:]
    image.paste(color, mask=Image.fromarray(resized_mask & ~eroded))
