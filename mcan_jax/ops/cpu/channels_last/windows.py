"""Operations on the sliding windows of NHWC arrays, padded by window size // 2: im2col and max pooling.

Automatic differentiation pads a full-size copy of the gradient for every tap of a window. The custom VJPs write
the input gradient once.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.cpu.common import shift

POOL_WINDOW, POOL_STRIDE = (3, 3), 2


def extract_patches(x: Array, window: tuple[int, ...], stride: int) -> Array:
    """Concatenates the pixels of each `window` along the channels, in row-major order."""
    return _extract_patches(x, window, stride, x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _extract_patches(x: Array, window: tuple[int, ...], stride: int, shape: tuple[int, ...]) -> Array:
    return jnp.concatenate(_slice_taps(_pad_for_window(x, window), window, stride), -1)


def _extract_patches_bwd(
    window: tuple[int, ...], stride: int, shape: tuple[int, ...], _: None, gradient: Array
) -> tuple[Array]:
    return (_overlap_add(jnp.split(barrier(gradient), math.prod(window), -1), window, stride, shape),)


_extract_patches.defvjp(lambda *args: (_extract_patches(*args), None), _extract_patches_bwd)


@jax.custom_vjp
def overlapping_max_pool(x: Array) -> Array:
    return _overlapping_max_pool_fwd(x)[0]


def _overlapping_max_pool_fwd(x: Array) -> tuple[Array, tuple[Array, Array]]:
    taps = _slice_taps(barrier(_pad_for_window(x, POOL_WINDOW, value=-np.inf)), POOL_WINDOW, POOL_STRIDE)
    maximum = barrier(functools.reduce(jnp.maximum, taps))
    argmax = jnp.zeros_like(maximum)
    for index, tap in reversed(list(enumerate(taps))):  # In a tie, the first tap gets the gradient.
        argmax = jnp.where(tap == maximum, index, argmax)
    return maximum, (barrier(argmax), x[..., :0])  # The empty slice carries the input's height and width.


def _overlapping_max_pool_bwd(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array]:
    (argmax, empty_input), gradient = residuals, barrier(gradient)
    taps = [jnp.where(argmax == index, gradient, 0) for index in range(math.prod(POOL_WINDOW))]
    return (_overlap_add(taps, POOL_WINDOW, POOL_STRIDE, empty_input.shape),)


overlapping_max_pool.defvjp(_overlapping_max_pool_fwd, _overlapping_max_pool_bwd)


def _pad_for_window(x: Array, window: tuple[int, ...], *, value: float = 0) -> Array:
    return jnp.pad(x, [(0, 0), *((size // 2, size // 2) for size in window), (0, 0)], constant_values=value)


def _slice_taps(padded: Array, window: tuple[int, ...], stride: int) -> list[Array]:
    """Returns, for each position in `window`, that pixel of every window."""
    height, width = padded.shape[1] - window[0] + 1, padded.shape[2] - window[1] + 1
    return [
        padded[:, row : row + height : stride, column : column + width : stride]
        for row, column in np.ndindex(window)
    ]


def _overlap_add(taps: Sequence[Array], window: tuple[int, ...], stride: int, shape: Sequence[int]) -> Array:
    """Applies the transpose of `_slice_taps`. Pixels with equal indices modulo `stride` sum the same taps."""
    phases = {phase: jnp.zeros_like(taps[0]) for phase in np.ndindex(stride, stride)}
    for (row, column), tap in zip(np.ndindex(window), taps, strict=True):
        row_shift, row_phase = divmod(row - window[0] // 2, stride)
        column_shift, column_phase = divmod(column - window[1] // 2, stride)
        phases[row_phase, column_phase] += shift(shift(tap, row_shift, axis=1), column_shift, axis=2)
    rows = [jnp.stack([barrier(phases[row, column]) for column in range(stride)], 3) for row in range(stride)]
    batch, row_count, column_count, channels = taps[0].shape
    x = barrier(jnp.stack(rows, 2)).reshape(batch, stride * row_count, stride * column_count, channels)
    return x[:, : shape[1], : shape[2]]
