"""Dense NHWC convolutions, which select an algorithm by shape."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcan_jax.ops.cpu.channels_last.windows import extract_patches
from mcan_jax.ops.cpu.channels_last.winograd import count_tiles, winograd_conv
from mcan_jax.ops.cpu.common import shift


def conv(x: Array, kernel: Array, *, stride: int = 1) -> Array:
    if stride > 1:
        return _im2col_conv(x, kernel, stride=stride)
    if kernel.shape[:2] == (1, 1):
        return _pointwise_conv(x, kernel[0, 0])
    # Winograd needs enough channels to amortize the input transform, and enough tiles for the kernel transform.
    is_large = min(kernel.shape[2:]) >= 48 and min(x.shape[1:3]) >= 14
    is_large |= min(kernel.shape[2:]) >= 128 and min(x.shape[1:3]) >= 6 and count_tiles(x) >= 32
    if is_large and kernel.shape[:2] == (3, 3) and x.dtype == jnp.float32:
        return winograd_conv(x, kernel)
    # XLA's convolution is slow at low resolution with many channels, where im2col is cheap.
    if min(kernel.shape[2:]) >= 128 and max(x.shape[1:3]) < 14:
        return _im2col_conv(x, kernel, stride=1)
    # XLA vectorizes the kernel gradient along the batch axis, which is inefficient for small batches.
    return _xla_conv(x, kernel) if len(x) >= 8 else _small_batch_conv(x, kernel)


def full_conv(x: Array, kernel: Array) -> Array:
    """Convolves with "full" padding, kernel_size − 1 on each edge."""
    if kernel.shape[:2] == (1, 1):
        return _pointwise_conv(x, kernel[0, 0])
    return _xla_conv(x, kernel, [(size - 1, size - 1) for size in kernel.shape[:2]])


def _pointwise_conv(x: Array, matrix: Array) -> Array:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


def _im2col_conv(x: Array, kernel: Array, *, stride: int) -> Array:
    """Concatenates the receptive field of each output pixel along the channels, for one matrix product."""
    return _pointwise_conv(extract_patches(x, kernel.shape[:2], stride), kernel.reshape(-1, kernel.shape[-1]))


def _xla_conv(x: Array, kernel: Array, padding: str | list[tuple[int, int]] = "SAME") -> Array:
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


@jax.custom_vjp
def _small_batch_conv(x: Array, kernel: Array) -> Array:
    return _xla_conv(x, kernel)


def _small_batch_conv_bwd(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    # One matrix product gives the kernel gradient faster than XLA's convolution with an image-sized window.
    x, kernel = residuals
    height, width, in_channels, out_channels = kernel.shape
    shifted_inputs = _concatenate_neighbors(x, width, axis=2)
    shifted_gradients = _concatenate_neighbors(gradient, height, axis=1)
    products = jnp.einsum("bhwi,bhwo->io", shifted_inputs, shifted_gradients)
    products = products.reshape(width, in_channels, height, out_channels)
    return _xla_conv(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), products.transpose(2, 0, 1, 3)[::-1]


_small_batch_conv.defvjp(lambda x, kernel: (_xla_conv(x, kernel), (x, kernel)), _small_batch_conv_bwd)


def _concatenate_neighbors(x: Array, count: int, *, axis: int) -> Array:
    """Concatenates the channels of the `count` pixels centered on each pixel along `axis`."""
    return jnp.concatenate([shift(x, count // 2 - tap, axis=axis) for tap in range(count)], -1)
