"""NHWC convolutions that downsample or upsample."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from mcan_jax.ops.cpu.channels_last.convolution import full_conv
from mcan_jax.ops.cpu.common import shift

SpatialPadding = Sequence[Sequence[int]]  # (low, high) for the height, and for the width.


def patch_conv(x: Array, kernel: Array) -> Array:
    (batch, height, width, _), size = x.shape, len(kernel)
    patches = x.reshape(batch, height // size, size, width // size, -1).swapaxes(2, 3)
    return patches.reshape(batch, height // size, width // size, -1) @ kernel.reshape(-1, kernel.shape[-1])


def transposed_conv(x: Array, kernel: Array) -> Array:
    """Uses one matrix product and overlap-add. In XLA's version, 3 of 4 products are with inserted zeros."""
    batch, height, width, in_channels = x.shape
    # Along the width, even outputs use taps 3 and 1, and odd outputs use taps 2 and 0.
    padded = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0)))
    pairs = jnp.concatenate([padded[:, :, :-1], padded[:, :, 1:]], -1)
    matrix = kernel[:, ::-1].reshape(4, 2, 2, in_channels, -1).transpose(1, 3, 0, 2, 4)
    products = jnp.split(pairs @ matrix.reshape(2 * in_channels, -1), 8, axis=-1)
    rows = [
        jnp.concatenate([products[2 * row][:, :, :-1], products[2 * row + 1][:, :, 1:]], -1) for row in range(4)
    ]
    even_rows, odd_rows = rows[1] + shift(rows[3], 1, axis=1), rows[2] + shift(rows[0], -1, axis=1)
    return jnp.stack([even_rows, odd_rows], 2).reshape(batch, 2 * height, 2 * width, -1)


def input_dilated_conv(x: Array, kernel: Array, dilation: Sequence[int], padding: SpatialPadding) -> Array:
    """Convolves `x` with input `dilation` and `padding`, without multiplying by the inserted zeros.

    Outputs with equal indices modulo `dilation` form a phase, and use the same taps. One convolution of the
    undilated input computes all phases as channels, which are then interleaved (a sub-pixel convolution).
    """
    (height, width, in_channels, out_channels), (row_dilation, column_dilation) = kernel.shape, dilation
    taps = jnp.pad(kernel, [(-height % row_dilation, 0), (-width % column_dilation, 0), (0, 0), (0, 0)])
    taps = taps.reshape(len(taps) // row_dilation, row_dilation, -1, column_dilation, in_channels, out_channels)
    taps = taps[:, ::-1, :, ::-1].transpose(0, 2, 4, 1, 3, 5)
    phases = full_conv(x, taps.reshape(*taps.shape[:3], -1))
    batch, row_count, column_count, _ = phases.shape
    y = phases.reshape(batch, row_count, column_count, row_dilation, -1).swapaxes(2, 3)
    y = y.reshape(batch, row_count * row_dilation, -1, out_channels)

    # `y` has "full" padding. Crop or extend it to the requested `padding`.
    output_padding = []
    for axis, (low, high) in enumerate(padding):
        full_padding = kernel.shape[axis] - 1
        length = low + (x.shape[axis + 1] - 1) * dilation[axis] + 1 + high - full_padding
        output_padding.append((low - full_padding, length - y.shape[axis + 1] - (low - full_padding), 0))
    return lax.pad(y, jnp.zeros((), y.dtype), [(0, 0, 0), *output_padding, (0, 0, 0)])
