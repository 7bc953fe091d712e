"""Operations on NCHW arrays, [batch, channels, height, width], with HWIO kernels."""

import jax.numpy as jnp
from jax import Array, lax

from mcan_jax.ops.common import standardise
from mcan_jax.ops.cpu.channels_first import convolution, pooled_convolution, resampling
from mcan_jax.ops.dispatch import make_replaceable, with_cpu_implementation
from mcan_jax.ops.reductions import reduce_maximum

LAYOUT = ("NCHW", "HWIO", "NCHW")


@with_cpu_implementation(convolution.conv)
def conv(x: Array, kernel: Array, *, groups: int = 1, dilation: int = 1) -> Array:
    """Convolves `x` with an odd-sized `kernel` [kh, kw, in / groups, out], with stride 1 and "SAME" padding."""
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", None, (dilation, dilation), LAYOUT, feature_group_count=groups
    )


@with_cpu_implementation(convolution.dynamic_conv)
def dynamic_conv(x: Array, kernels: Array, weights: Array | None) -> Array:
    """Convolves each example with its own weighted sum of kernels.

    Args:
        x: [batch, in, height, width].
        kernels: [kernel_count, kh, kw, in, out].
        weights: [batch, kernel_count], or None if `kernels` has one kernel for each example.
    """
    if weights is None:  # One group for each example.
        grouped_kernel = jnp.moveaxis(kernels, 0, -2).reshape(*kernels.shape[1:4], -1)
        return conv(x.reshape(1, -1, *x.shape[2:]), grouped_kernel, groups=len(x)).reshape(
            len(x), -1, *x.shape[2:]
        )
    if x.shape[0] == 1:
        return conv(x, jnp.tensordot(weights[0], kernels, 1))
    # Convolution is linear, so mixing the outputs is equivalent, and needs only one convolution per batch.
    outputs = conv(x, jnp.concatenate(list(kernels), -1))
    outputs = outputs.reshape(x.shape[0], len(kernels), -1, *x.shape[2:])
    return (outputs * weights[:, :, None, None, None]).sum(1)


@make_replaceable
def group_norm(x: Array, scale: Array, bias: Array, *, groups: int) -> Array:
    """Applies group normalization with a per-channel `scale` and `bias`."""
    normalized = standardise(x.reshape(x.shape[0], groups, -1), (2,)).reshape(x.shape)
    return (normalized * scale[:, None, None] + bias[:, None, None]).astype(x.dtype)


@with_cpu_implementation(resampling.max_pool)
def max_pool(x: Array) -> Array:
    """Applies 2×2 max pooling with stride 2."""
    return reduce_maximum(*(x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)))


@with_cpu_implementation(pooled_convolution.conv_norm_pool)
def conv_norm_pool(
    x: Array, kernels: Array, weights: Array | None, biases: Array, scale: Array, bias: Array, *, groups: int
) -> Array:
    """Applies a 3×3 `dynamic_conv` with per-example `biases` [batch, out], `group_norm` and `max_pool`."""
    convolved = dynamic_conv(x, kernels, weights) + biases[:, :, None, None]
    return max_pool(group_norm(convolved, scale, bias, groups=groups))


@with_cpu_implementation(resampling.average_rows)
def average_rows(x: Array, *, window: int) -> Array:
    """Average-pools the last axis with size and stride min(`window`, its length), dropping the remainder."""
    window = min(window, x.shape[-1])
    window_count = x.shape[-1] // window
    return x[..., : window_count * window].reshape(*x.shape[:-1], window_count, window).mean(-1)


@with_cpu_implementation(resampling.upsample)
def upsample(x: Array) -> Array:
    """Upsamples by 2, bilinearly with aligned corners, which `jax.image.resize` does not support."""
    return resize(x, (2 * x.shape[2], 2 * x.shape[3]))


def resize(x: Array, shape: tuple[int, ...]) -> Array:
    """Resizes the last two axes to `shape`, bilinearly with aligned corners."""
    row_matrix, column_matrix = map(resampling.build_interpolation_matrix, x.shape[-2:], shape, strict=True)
    return ((x.mT @ row_matrix).mT @ column_matrix).astype(x.dtype)
