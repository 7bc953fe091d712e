"""Fused dynamic convolution, group norm and max pooling, for MCAN's three highest resolutions.

A phase is the subsampled feature map of the pixels that have the same offset within their 2×2 pooling block.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.cpu.channels_first.convolution import mix_channels, mix_kernels
from mcan_jax.ops.cpu.channels_first.resampling import space_to_depth
from mcan_jax.ops.reductions import NORM_EPSILON, group_mean

PHASE_OFFSETS = ((0, 0), (0, 1), (1, 0), (1, 1))
PooledMoments = tuple[Array, Array, Array]  # The max-pooled array, and the per-channel mean and mean square.


def conv_norm_pool(
    x: Array, kernels: Array, weights: Array | None, biases: Array, scale: Array, bias: Array, *, groups: int
) -> Array:
    """Applies the norm, which is affine per channel, after pooling, so to a quarter of the pixels.

    Max pooling does not commute with a negative `scale`, so such channels are negated before pooling.
    """
    kernels = mix_kernels(kernels, weights).astype(jnp.float32)  # The moments need float32.
    sign = jnp.where(scale < 0, -1.0, 1.0)
    phases = mix_channels(_build_patch_matrices(kernels * sign), _extract_patches(x.astype(jnp.float32)))
    phases = barrier(phases.reshape(len(x), 4, -1, *phases.shape[2:]))
    pooled, mean, mean_square = barrier(_pool_with_moments(phases))
    biases, scale, bias, sign = (values[..., None, None] for values in (biases, scale, bias, sign))
    channel_mean, channel_variance = mean * sign + biases, jnp.maximum(mean_square - mean**2, 0)
    center = group_mean(channel_mean, groups=groups)
    variance = group_mean(channel_variance + (channel_mean - center) ** 2, groups=groups)
    gain = scale * lax.rsqrt(variance + NORM_EPSILON)
    return (pooled * barrier(gain * sign) + barrier((biases - center) * gain + bias)).astype(x.dtype)


def _extract_patches(x: Array) -> Array:
    """Returns the 4×4 receptive field of each pooling block: [batch, 16 × in, height / 2, width / 2]."""
    batch, height, width = len(x), x.shape[2] // 2, x.shape[3] // 2
    padded = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    tiles = space_to_depth(padded).reshape(batch, -1, height + 1, width + 1)
    return jnp.concatenate(
        [tiles[..., top : top + height, left : left + width] for top, left in PHASE_OFFSETS], 1
    )


def _build_patch_matrices(kernels: Array) -> Array:
    """Returns matrices [batch, 4 × out, 16 × in] that map a 4×4 patch to the outputs of its four phases."""
    batch, _, _, in_channels, out_channels = kernels.shape
    shifted_kernels = [
        jnp.pad(kernels, ((0, 0), (top, 1 - top), (left, 1 - left), (0, 0), (0, 0)))
        for top, left in PHASE_OFFSETS
    ]
    tiled = jnp.concatenate(shifted_kernels, -1).reshape(batch, 2, 2, 2, 2 * in_channels, -1).swapaxes(2, 3)
    return tiled.reshape(batch, 16 * in_channels, 4 * out_channels).mT


@jax.custom_vjp
def _pool_with_moments(phases: Array) -> PooledMoments:
    mean, mean_square = (values.mean((3, 4), keepdims=True).mean(1) for values in (phases, phases**2))
    return functools.reduce(jnp.maximum, jnp.unstack(phases, axis=1)), mean, mean_square


def _pool_with_moments_fwd(phases: Array) -> tuple[PooledMoments, tuple[Array, Array]]:
    outputs = barrier(_pool_with_moments(phases))
    is_first, is_second, is_third, _ = (phase == outputs[0] for phase in jnp.unstack(phases, axis=1))
    argmax = jnp.where(is_first, 0, jnp.where(is_second, 1, jnp.where(is_third, 2, 3))).astype(jnp.int8)
    return outputs, (phases, barrier(argmax))


def _pool_with_moments_bwd(residuals: tuple[Array, Array], gradients: PooledMoments) -> tuple[Array]:
    phases, argmax = residuals
    pooled_gradient, mean_gradient, mean_square_gradient = (gradient[:, None] for gradient in gradients)
    pixel_count = 4 * phases.shape[3] * phases.shape[4]
    is_maximum = argmax[:, None] == np.arange(4, dtype=np.int8)[:, None, None, None]
    return (
        jnp.where(is_maximum, pooled_gradient, 0)
        + mean_gradient / pixel_count
        + 2 / pixel_count * mean_square_gradient * phases,
    )


_pool_with_moments.defvjp(_pool_with_moments_fwd, _pool_with_moments_bwd)
