"""Samples an image and its mask at arbitrary coordinates."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcan_jax import ops

BIT_OFFSETS = np.array([0, 8, 16, 24], np.uint32)  # Of red, green, blue and the mask in a packed pixel.


def sample_pixels(
    pixels: Array, mask: Array, rows: Array, columns: Array, *, interpolation: str
) -> tuple[Array, Array]:
    """Samples uint8 `pixels` [height, width, 3] and `mask` with reflect padding: [3, ...] and [...]."""
    height, width = mask.shape
    # Packing the four bytes into one uint32 needs one gather instead of four.
    channels = [channel.astype(jnp.uint32) for channel in (*jnp.unstack(pixels, axis=-1), mask)]
    packed = ops.barrier(
        functools.reduce(jnp.add, map(jnp.left_shift, channels, BIT_OFFSETS, strict=True)).ravel()
    )

    def gather_pixels(rows: Array, columns: Array) -> tuple[Array, Array]:
        row_starts = reflect_coordinates(rows, height).astype(jnp.int32) * width
        indices = row_starts + reflect_coordinates(columns, width).astype(jnp.int32)
        values = packed.at[ops.barrier(indices)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        values = ops.barrier(values)
        return _to_float(values >> BIT_OFFSETS[:3, None, None] & 255), _to_float(values >> BIT_OFFSETS[3])

    if interpolation == "nearest":
        return gather_pixels(jnp.round(rows), jnp.round(columns))
    top, left = jnp.floor(rows), jnp.floor(columns)
    upper, lower = (
        _interpolate_linearly(gather_pixels(row, left), gather_pixels(row, left + 1), columns - left)
        for row in (top, top + 1)
    )
    return _interpolate_linearly(upper, lower, rows - top)


def reflect_coordinates(coordinates: Array, length: int) -> Array:
    """Reflects `coordinates` about the first and the last pixel, into the range 0 to `length` − 1."""
    period = 2 * length - 2
    return jnp.abs(coordinates - period * jnp.round(coordinates / period))


def _to_float(byte: Array) -> Array:
    return byte.astype(jnp.int32).astype(jnp.float32)  # A CPU converts signed integers faster.


def _interpolate_linearly(
    start: tuple[Array, Array], end: tuple[Array, Array], weight: Array
) -> tuple[Array, Array]:
    return jax.tree.map(lambda start, end: start * (1 - weight) + end * weight, start, end)
