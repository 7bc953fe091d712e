"""AEAM for NCHW inputs: squeeze-and-excitation, then SCSA's spatial and channel attention (Si et al., 2024)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mcan_jax import ops
from mcan_jax.models.initializers import he_normal_fan_out
from mcan_jax.models.mcan.layers import GroupNorm
from mcan_jax.ops import channels_first

SPATIAL_KERNEL_SIZES = (3, 5, 7, 9)
POOL_SIZE = 7


class SqueezeExciteGate(nn.Module):
    """Maps channel means [batch, channels] to a squeeze-and-excitation gate of the same shape."""

    @nn.compact
    def __call__(self, means: Array) -> Array:
        channels = means.shape[-1]
        squeeze = nn.Dense(channels // 4, use_bias=False, kernel_init=he_normal_fan_out(), name="squeeze")
        excite = nn.Dense(channels, use_bias=False, kernel_init=he_normal_fan_out(), name="excite")
        return nn.sigmoid(excite(nn.relu(squeeze(means))))


class SpatialAttention(nn.Module):
    """SCSA's SMSA: maps row and column means [batch, channels, length] to gates of the same shapes."""

    @nn.compact
    def __call__(self, row_means: Array, column_means: Array) -> tuple[Array, Array]:
        channels = row_means.shape[1]
        group_size = channels // 4
        # Zero-padded to one size, the kernels of the four channel groups run as a single convolution.
        padded_kernels = []
        for size in SPATIAL_KERNEL_SIZES:
            kernel = self.param(f"kernel_{size}", he_normal_fan_out(groups=group_size), (size, 1, group_size))
            padding = (max(SPATIAL_KERNEL_SIZES) - size) // 2
            padded_kernels.append(jnp.pad(kernel, ((padding, padding), (0, 0), (0, 0))))
        kernel = jnp.concatenate(padded_kernels, -1)[None]
        bias = self.param("bias", nn.initializers.zeros, (channels,))

        def compute_gate(means: Array, norm: GroupNorm) -> Array:
            convolved = channels_first.conv(means[:, :, None], kernel, groups=channels) + bias[:, None, None]
            return nn.sigmoid(norm(convolved))[:, :, 0]

        row_norm, column_norm = GroupNorm(channels, name="row_norm"), GroupNorm(channels, name="column_norm")
        return compute_gate(row_means, row_norm), compute_gate(column_means, column_norm)


class ChannelAttention(nn.Module):
    """SCSA's PCSA: self-attention across the channels of pooled features. Returns a gate [batch, channels]."""

    @nn.compact
    def __call__(self, pooled: Array) -> Array:
        batch, channels, _, _ = pooled.shape
        tokens = GroupNorm(channels, groups=1, name="norm")(pooled).reshape(batch, channels, -1)
        query, key, value = (
            tokens * self.param(name, he_normal_fan_out(groups=channels), (1, channels)).T
            for name in ("query", "key", "value")
        )
        # The scores saturate the softmax, and there the gradient of `nn.softmax` is mostly rounding error.
        attention = jnp.exp(ops.log_softmax(jnp.einsum("bqn,bkn->bqk", query, key) / channels**0.5))
        return nn.sigmoid((attention @ value.mean(2)[..., None])[..., 0])


class ChannelsFirstAEAM(nn.Module):
    """Gates NCHW features by channel, by row, by column, and by channel again.

    Each gate is folded into the reduced inputs of the next, so the full feature map is multiplied only once.
    """

    @nn.compact
    def __call__(self, x: Array) -> Array:
        row_means, column_means = (x.mean(axis, dtype=jnp.float32) for axis in (3, 2))
        excitation = SqueezeExciteGate(name="squeeze_excite")(row_means.mean(2))[..., None]
        spatial_attention = SpatialAttention(name="spatial")
        row_gate, column_gate = spatial_attention(row_means * excitation, column_means * excitation)
        row_gate *= excitation
        pooled = channels_first.average_rows(x * column_gate[:, :, None, :], window=POOL_SIZE)
        pooled = channels_first.average_rows(pooled.mT * row_gate[:, :, None, :], window=POOL_SIZE).mT
        column_gate *= ChannelAttention(name="channel")(pooled)[..., None]
        return (x * row_gate[:, :, :, None] * column_gate[:, :, None, :]).astype(x.dtype)
