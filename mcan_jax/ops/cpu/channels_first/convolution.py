"""Stride-1 NCHW convolutions, each as one matrix product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.cpu.channels_first.depthwise import depthwise_conv
from mcan_jax.ops.cpu.common import shift


def conv(x: Array, kernel: Array, *, groups: int = 1, dilation: int = 1) -> Array:
    # Taps that reach past a small feature map meet only padding.
    top, left = (max(kernel.shape[axis] // 2 - (x.shape[2 + axis] - 1) // dilation, 0) for axis in (0, 1))
    kernel = kernel[top : kernel.shape[0] - top, left : kernel.shape[1] - left]
    if groups == x.shape[1] == kernel.shape[3] > 1:
        return depthwise_conv(x, kernel, dilation)
    if groups > 1:  # Expand to a dense, block-diagonal kernel.
        input_groups = np.arange(x.shape[1]) // kernel.shape[2]
        output_groups = np.arange(kernel.shape[3]) // (kernel.shape[3] // groups)
        kernel = jnp.tile(kernel, (1, 1, groups, 1)) * (input_groups[:, None] == output_groups)
    return _convolve(x, kernel, dilation)


def dynamic_conv(x: Array, kernels: Array, weights: Array | None) -> Array:
    return _convolve(x, mix_kernels(kernels, weights))


def mix_kernels(kernels: Array, weights: Array | None) -> Array:
    """Returns each example's kernel, [batch, kh, kw, in, out]."""
    return kernels if weights is None else jnp.tensordot(weights, kernels, 1)


def _convolve(x: Array, kernel: Array, dilation: int = 1) -> Array:
    """Convolves `x` with one `kernel` [kh, kw, in, out], or with one per example, [batch, kh, kw, in, out].

    The matrix product applies all kernel rows along the width. The results are shifted vertically and summed.
    """
    *batch, height, width, in_channels, out_channels = kernel.shape
    matrix = jnp.moveaxis(kernel, -1, -3).reshape(*batch, height * out_channels, width * in_channels)
    matrices = jnp.broadcast_to(matrix, (len(x), *matrix.shape[-2:]))
    if width > 1:
        x = barrier(x)
        x = jnp.concatenate([shift(x, dilation * (width // 2 - tap), axis=3) for tap in range(width)], 1)
    rows = jnp.split(mix_channels(matrices, x), height, axis=1)
    if height == 1:
        return rows[0]
    shifted_rows = (shift(row, dilation * (height // 2 - tap), axis=2) for tap, row in enumerate(rows))
    return barrier(functools.reduce(jnp.add, shifted_rows))


def mix_channels(matrices: Array, x: Array) -> Array:
    """Applies a per-example 1×1 convolution with `matrices` [batch, out, in]."""
    return barrier(_matmul(matrices, barrier(x).reshape(*x.shape[:2], -1)).reshape(len(x), -1, *x.shape[2:]))


@jax.custom_vjp
def _matmul(matrices: Array, x: Array) -> Array:
    return barrier(matrices) @ x


def _matmul_bwd(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    # Without barriers on the small matrices, XLA transposes the large feature maps instead of the matrices.
    matrices, x = residuals
    return barrier(jnp.einsum("bin,bon->bio", x, gradient)).mT, _matmul(matrices.mT, gradient)


_matmul.defvjp(lambda *inputs: (_matmul(*inputs), inputs), _matmul_bwd)
