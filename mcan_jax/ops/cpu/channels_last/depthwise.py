"""Depthwise convolution as shifted multiply-adds, because XLA's grouped convolution is slow on a CPU."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.cpu.common import find_unroll_factor

TapIndices = tuple[tuple[int, ...], ...]  # (row, column) indices into a kernel.
MAX_UNROLL_FACTOR = 8  # Pixels per iteration in the kernel gradient. More would spill registers.


def depthwise_conv(x: Array, kernel: Array, *, stride: int = 1, taps: TapIndices | None = None) -> Array:
    return _depthwise_conv(x, kernel, stride, taps or tuple(np.ndindex(kernel.shape[:2])))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _depthwise_conv(x: Array, kernel: Array, stride: int, taps: TapIndices) -> Array:
    return _convolve_padded(_pad_spatially(x, len(kernel) // 2), kernel, stride, taps)


def _convolve_padded(padded: Array, kernel: Array, stride: int, taps: TapIndices) -> Array:
    height, width = (size - len(kernel) + 1 for size in padded.shape[1:3])
    operands = (
        (padded[:, row : row + height : stride, column : column + width : stride], kernel[row, column])
        for row, column in taps
    )
    return _sum_products(operands).astype(padded.dtype)


def _depthwise_conv_fwd(
    x: Array, kernel: Array, stride: int, taps: TapIndices
) -> tuple[Array, tuple[Array, Array]]:
    padded = _pad_spatially(x, len(kernel) // 2)
    return barrier(_convolve_padded(padded, kernel, stride, taps)), (padded, kernel)


def _depthwise_conv_bwd(
    stride: int, taps: TapIndices, residuals: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    # Automatic differentiation pads a copy of the gradient for every tap, which is over three times slower.
    padded, kernel = residuals
    gradient = barrier(gradient)
    height, width = (size - 2 * (len(kernel) // 2) for size in padded.shape[1:3])
    input_gradient = _compute_input_gradient(gradient, kernel, stride, taps)[:, :height, :width]
    tap_gradients = _compute_tap_gradients(padded, gradient, stride, taps).astype(kernel.dtype)
    if len(taps) < len(kernel) ** 2:
        return input_gradient, jnp.zeros_like(kernel).at[*np.transpose(taps), 0].set(tap_gradients)
    return input_gradient, tap_gradients.reshape(kernel.shape)


_depthwise_conv.defvjp(_depthwise_conv_fwd, _depthwise_conv_bwd)


def _compute_input_gradient(gradient: Array, kernel: Array, stride: int, taps: TapIndices) -> Array:
    """Uses a polyphase decomposition: input pixels with equal indices modulo `stride` meet the same taps."""
    batch, height, width, channels = gradient.shape
    radius = len(kernel) // 2
    padding = -(-radius // stride)
    padded = _pad_spatially(gradient, padding)

    def compute_phase(row_phase: int, column_phase: int) -> Array:
        operands = []
        for row, column in taps:
            top, row_remainder = divmod(row_phase + radius - row + padding * stride, stride)
            left, column_remainder = divmod(column_phase + radius - column + padding * stride, stride)
            if row_remainder == column_remainder == 0:
                operands.append((padded[:, top : top + height, left : left + width], kernel[row, column]))
        return barrier(_sum_products(operands).astype(gradient.dtype))

    rows = [jnp.stack([compute_phase(row, column) for column in range(stride)], 3) for row in range(stride)]
    return barrier(jnp.stack(rows, 2)).reshape(batch, stride * height, stride * width, channels)


def _compute_tap_gradients(padded: Array, gradient: Array, stride: int, taps: TapIndices) -> Array:
    """Returns [taps, channels]: the sum over pixels of `gradient` times the input under each tap.

    XLA materializes the operand of a reduction, so one fused loop first sums several pixels for all taps.
    """
    batch, height, width, channels = gradient.shape
    pixel_count = batch * height * width
    unroll_factor = find_unroll_factor(pixel_count, limit=MAX_UNROLL_FACTOR)
    # In the flattened input, each tap is at a constant offset from the top left pixel of its window.
    pixels = padded.reshape(-1, channels)
    indices = jnp.arange(len(pixels)).reshape(padded.shape[:3])
    window_starts = indices[:, : stride * height : stride, : stride * width : stride]
    window_starts = barrier(window_starts.reshape(unroll_factor, -1))
    offsets = np.array([row * padded.shape[2] + column for row, column in taps])
    windows = (
        pixels.at[starts[:, None] + offsets].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for starts in window_starts
    )
    gradient_chunks = gradient.reshape(unroll_factor, -1, 1, channels)
    return barrier(_sum_products(zip(windows, gradient_chunks, strict=True))).sum(0)


def _pad_spatially(x: Array, padding: int) -> Array:
    return barrier(jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0))))


def _sum_products(operands: Iterable[tuple[Array, Array]]) -> Array:
    return functools.reduce(jnp.add, (x.astype(jnp.float32) * factor for x, factor in operands))
