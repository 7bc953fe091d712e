"""Depthwise NCHW convolution as shifted multiply-adds of flattened feature maps, which vectorize well."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.cpu.common import find_unroll_factor

MAX_UNROLL_FACTOR = 4  # More would lengthen the compilation.


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def depthwise_conv(x: Array, kernel: Array, dilation: int) -> Array:
    """Convolves `x` with `kernel` [kh, kw, 1, channels], with stride 1 and "SAME" padding."""
    return _sum_taps(_slice_taps(x, kernel.shape, dilation), kernel).reshape(x.shape)


def _depthwise_conv_bwd(dilation: int, residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    # Both gradients use the shifted copies of the output's gradient, in the reverse order of the taps.
    x, kernel = residuals
    taps = _slice_taps(gradient, kernel.shape, dilation)[::-1]
    pixels = x.reshape(*x.shape[:2], -1)
    # XLA materializes the operand of a reduction, so a fused loop first sums several examples.
    chunk_count = find_unroll_factor(len(x), limit=MAX_UNROLL_FACTOR)
    partial_sums = [functools.reduce(jnp.add, jnp.split(tap * pixels, chunk_count)) for tap in taps]
    tap_gradients = barrier(jnp.stack(partial_sums)).sum((1, 3))
    return _sum_taps(taps, kernel).reshape(x.shape), tap_gradients.reshape(kernel.shape)


depthwise_conv.defvjp(
    lambda x, kernel, dilation: (depthwise_conv(x, kernel, dilation), (x, kernel)), _depthwise_conv_bwd
)


def _slice_taps(x: Array, kernel_shape: tuple[int, ...], dilation: int) -> list[Array]:
    """Returns the input under each tap, [batch, channels, height × width]."""
    batch, channels, height, width = x.shape
    row_offsets, column_offsets = (dilation * (np.arange(size) - size // 2) for size in kernel_shape[:2])
    padding = int(row_offsets[-1] * width + column_offsets[-1])
    padded = barrier(jnp.pad(x.reshape(batch, channels, -1), ((0, 0), (0, 0), (padding, padding))))
    columns, taps = np.arange(height * width) % width, []
    for row_offset in row_offsets:
        for column_offset in column_offsets:
            start = padding + row_offset * width + column_offset
            tap = padded[..., start : start + height * width]
            # A flat shift wraps around the ends of the rows.
            is_inside = (columns + column_offset >= 0) & (columns + column_offset < width)
            taps.append(tap * is_inside.astype(x.dtype) if column_offset else tap)
    return taps


def _sum_taps(taps: list[Array], kernel: Array) -> Array:
    weights = kernel.reshape(len(taps), -1, 1)
    return barrier(functools.reduce(jnp.add, map(jnp.multiply, taps, weights, strict=True)))
