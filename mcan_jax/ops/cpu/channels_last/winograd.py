"""Winograd convolution F(4×4, 3×3), with a quarter of the multiplications (Lavin and Gray, CVPR 2016).

Convolution is polynomial multiplication. Each 6×6 input tile and the kernel are evaluated at 6×6 points,
multiplied pointwise, and interpolated to a 4×4 output tile.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.cpu.common import shift

TILE_SIZE = 4
# The sixth point is infinity. These points give less rounding error than small integers.
INTERPOLATION_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)


def _build_vandermonde_matrix(term_count: int) -> np.ndarray:
    return np.vstack([np.vander(INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


OUTPUT_TRANSFORM = _build_vandermonde_matrix(TILE_SIZE)
KERNEL_TRANSFORM = np.kron(_build_vandermonde_matrix(3), _build_vandermonde_matrix(3)).astype(np.float32)
INPUT_TRANSFORM = np.linalg.inv(_build_vandermonde_matrix(TILE_SIZE + 2)).T.round(12)


def count_tiles(x: Array) -> int:
    """Returns the number of output tiles in the whole batch."""
    batch, height, width, _ = x.shape
    return batch * math.ceil(height / TILE_SIZE) * math.ceil(width / TILE_SIZE)


@jax.custom_vjp
def winograd_conv(x: Array, kernel: Array) -> Array:
    """Computes `conv(x, kernel)` for a float32 `kernel` [3, 3, in, out]."""
    return _winograd_conv_fwd(x, kernel)[0]


def _winograd_conv_fwd(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    tiles = _to_winograd_domain(x, INPUT_TRANSFORM)
    taps = jnp.tensordot(KERNEL_TRANSFORM, kernel.swapaxes(0, 1).reshape(9, *kernel.shape[2:]), 1)
    return _from_winograd_domain(tiles @ taps, OUTPUT_TRANSFORM, x.shape), (tiles, taps)


def _winograd_conv_bwd(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    tiles, taps = residuals
    product_gradient = _to_winograd_domain(gradient, OUTPUT_TRANSFORM)
    tile_gradient = jnp.einsum("pto,pio->pti", product_gradient, taps)
    tap_gradient = barrier(jnp.einsum("pti,pto->pio", tiles, product_gradient))
    kernel_gradient = jnp.tensordot(KERNEL_TRANSFORM.T, tap_gradient, 1)
    kernel_gradient = kernel_gradient.reshape(3, 3, *taps.shape[1:]).swapaxes(0, 1)
    return _from_winograd_domain(tile_gradient, INPUT_TRANSFORM, gradient.shape), kernel_gradient


winograd_conv.defvjp(_winograd_conv_fwd, _winograd_conv_bwd)


def _to_winograd_domain(x: Array, transform: np.ndarray) -> Array:
    """Transforms `x` to [36 points, tiles, channels]. With a 6-column `transform`, adjacent tiles overlap."""
    span = transform.shape[1]
    overlap = (span - TILE_SIZE) // 2
    x = jnp.pad(x, [(0, 0), *((overlap, overlap + -size % TILE_SIZE) for size in x.shape[1:3]), (0, 0)])
    for axis in (1, 3):  # The height, then the width, whose axis the first `stack` has incremented.
        x = barrier(x)  # Prevents XLA from recomputing each pass inside the next.
        slices = [
            lax.slice_in_dim(x, start, x.shape[axis] - span + 1 + start, TILE_SIZE, axis)
            for start in range(span)
        ]
        x = jnp.stack(_apply_sparse_matrix(transform, slices))
    return x.reshape(36, -1, x.shape[-1])


def _from_winograd_domain(points: Array, transform: np.ndarray, shape: Sequence[int]) -> Array:
    """Applies the transpose of `_to_winograd_domain`. `shape` gives the batch size, height and width."""
    batch, height, width, _ = shape
    x = points.reshape(6, 6, batch, -(-height // TILE_SIZE), -(-width // TILE_SIZE), -1)
    for axis in (3, 1):
        slices = _apply_sparse_matrix(transform.T, list(x))
        if len(slices) > TILE_SIZE:  # Add the overlaps to the adjacent tiles.
            leading_overlap, *slices, trailing_overlap = slices
            slices[0] += shift(trailing_overlap, 1, axis=axis)
            slices[-1] += shift(leading_overlap, -1, axis=axis)
        x = jnp.stack(slices, axis + 1)
        x = barrier(x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]))
    return x[:, :height, :width]


def _apply_sparse_matrix(matrix: np.ndarray, arrays: Sequence[Array]) -> list[Array]:
    """Computes `matrix @ arrays`, skipping the zero entries of `matrix`."""
    rows = ([float(factor) * x for factor, x in zip(row, arrays, strict=True) if factor] for row in matrix)
    return [functools.reduce(jnp.add, terms) for terms in rows]
