"""Operations on NHWC arrays, [batch, height, width, channels], with HWIO kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcan_jax.ops.common import standardise
from mcan_jax.ops.cpu.channels_last import batch_norm as cpu_batch_norm
from mcan_jax.ops.cpu.channels_last import convolution, depthwise, strided_convolution, windows
from mcan_jax.ops.cpu.channels_last.batch_norm import Activation
from mcan_jax.ops.cpu.channels_last.depthwise import TapIndices
from mcan_jax.ops.dispatch import make_replaceable, with_cpu_implementation
from mcan_jax.ops.reductions import NORM_EPSILON, reduce_maximum

LAYOUT = ("NHWC", "HWIO", "NHWC")


def _convolve_with_padding(x: Array, kernel: Array, *, stride: int, groups: int) -> Array:
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=LAYOUT, feature_group_count=groups
    )


@with_cpu_implementation(convolution.conv)
def conv(x: Array, kernel: Array, *, stride: int = 1) -> Array:
    """Convolves `x` with an odd-sized `kernel`, with PyTorch's symmetric zero padding of kernel_size // 2."""
    return _convolve_with_padding(x, kernel, stride=stride, groups=1)


@with_cpu_implementation(depthwise.depthwise_conv)
def depthwise_conv(x: Array, kernel: Array, *, stride: int = 1, taps: TapIndices | None = None) -> Array:
    """Convolves `x` depthwise with `kernel` [size, size, 1, channels], padded as in `conv`.

    For a sparse kernel, `taps` lists the (row, column) of each entry that can be nonzero.
    """
    return _convolve_with_padding(x, kernel, stride=stride, groups=x.shape[-1])


@with_cpu_implementation(strided_convolution.patch_conv)
def patch_conv(x: Array, kernel: Array) -> Array:
    """Convolves `x` with a stride equal to the size of `kernel`, without padding."""
    return lax.conv_general_dilated(x, kernel, kernel.shape[:2], "VALID", dimension_numbers=LAYOUT)


@with_cpu_implementation(strided_convolution.transposed_conv)
def transposed_conv(x: Array, kernel: Array) -> Array:
    """Upsamples by 2, like PyTorch's transposed convolution with a 4×4 `kernel`, stride 2 and padding 1."""
    return lax.conv_general_dilated(
        x, kernel[::-1, ::-1], (1, 1), ((2, 2), (2, 2)), lhs_dilation=(2, 2), dimension_numbers=LAYOUT
    )


@make_replaceable
def pixelwise_dot(x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    """Calls `lax.dot_general`. It marks a dense layer that an exporter may write as a 1×1 convolution."""
    return lax.dot_general(x, kernel, *args, **kwargs)


@make_replaceable
def max_pool(x: Array) -> Array:
    """Applies 2×2 max pooling with stride 2."""
    batch, height, width, channels = x.shape
    blocks = x.reshape(batch, height // 2, 2, width // 2, 2, channels)
    return reduce_maximum(*(blocks[:, :, row, :, column] for row in (0, 1) for column in (0, 1)))


@with_cpu_implementation(windows.overlapping_max_pool)
def overlapping_max_pool(x: Array) -> Array:
    """Applies 3×3 max pooling with stride 2 and padding 1."""
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


@make_replaceable
def upsample(x: Array, factor: int) -> Array:
    """Upsamples `x` bilinearly by `factor`. The channel axis is optional."""
    batch, height, width, *channels = x.shape
    return jax.image.resize(x, (batch, factor * height, factor * width, *channels), "bilinear")


def instance_norm(x: Array) -> Array:
    """Applies instance normalization without a scale or bias."""
    return standardise(x, (1, 2))


@with_cpu_implementation(cpu_batch_norm.batch_norm)
def batch_norm(x: Array, scale: Array, bias: Array, *, activation: Activation) -> tuple[Array, Array, Array]:
    """Applies training-mode batch normalization, followed by the elementwise `activation`.

    Returns:
        The output, and the per-channel batch mean and variance, through which no gradient flows.
    """
    mean, variance = x.mean((0, 1, 2)), jnp.var(x, (0, 1, 2))
    y = activation((x - mean) * lax.rsqrt(variance + NORM_EPSILON) * scale + bias)
    return y, lax.stop_gradient(mean), lax.stop_gradient(variance)
