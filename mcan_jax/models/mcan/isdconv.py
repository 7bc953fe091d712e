"""ISDConv for NCHW inputs: ScConv (Li et al., CVPR 2023), an Inception depthwise convolution and a 3×3 one."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mcan_jax import ops
from mcan_jax.models.mcan.layers import ChannelsFirstConv, GroupNorm, apply_depthwise_conv
from mcan_jax.ops.reductions import group_mean


class SpatialReconstruction(nn.Module):
    """ScConv's SRU: keeps strong activations, and adds weak ones to the other half of the channels."""

    soft_gate: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[1]
        if self.soft_gate:
            norm = GroupNorm(channels, name="norm")
            gate = nn.sigmoid(norm(x) * (norm.scale / norm.scale.sum())[:, None, None]).astype(x.dtype)
            informative, redundant = jnp.where(gate > 0.5, x, gate * x), jnp.where(gate > 0.5, 0, gate * x)
        else:
            informative = x * (x >= group_mean(x, groups=4))
            redundant = x - informative
        return cross_reconstruct(informative, redundant)


def cross_reconstruct(informative: Array, redundant: Array) -> Array:
    """Adds the `redundant` activations of each half of the channels to the other half's `informative` ones."""
    return informative + jnp.roll(redundant, redundant.shape[1] // 2, axis=1)


class ChannelReconstruction(nn.Module):
    """ScConv's CRU: transforms the upper and lower channel halves separately, and fuses them by a softmax."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[1]
        squeezed_channels = channels // 4
        upper, lower = jnp.split(x, 2, axis=1)
        upper = ChannelsFirstConv(squeezed_channels, (1, 1), name="squeeze_upper")(upper)
        lower = ChannelsFirstConv(squeezed_channels, (1, 1), name="squeeze_lower")(lower)
        grouped = ChannelsFirstConv(channels, groups=2, use_bias=True, name="grouped")(upper)
        upper = grouped + ChannelsFirstConv(channels, (1, 1), name="expand_upper")(upper)
        expanded = ChannelsFirstConv(channels - squeezed_channels, (1, 1), name="expand_lower")(lower)
        lower = jnp.concatenate([expanded, lower], 1)
        means = jnp.concatenate([upper.mean((2, 3)), lower.mean((2, 3))], 1)
        upper_weight, lower_weight = jnp.split(ops.softmax(means)[..., None, None], 2, axis=1)
        return upper * upper_weight + lower * lower_weight


class InceptionConv(nn.Module):
    """Depthwise 3×3, 1×11 and 11×1 convolutions, each on 1/8 of the channels. The others are unchanged."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        branch_size = x.shape[1] // 8
        *branches, identity = jnp.split(x, [branch_size, 2 * branch_size, 3 * branch_size], axis=1)
        kernel_sizes = {"square": (3, 3), "wide": (1, 11), "tall": (11, 1)}
        convolved = [
            apply_depthwise_conv(branch, kernel_size, name=name)
            for branch, (name, kernel_size) in zip(branches, kernel_sizes.items(), strict=True)
        ]
        return jnp.concatenate([*convolved, identity], 1)


class PartialConv(nn.Module):
    """A 3×3 convolution of half the channels, which SCSONet has in place of `InceptionConv`."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        branch, identity = jnp.split(x, 2, axis=1)
        return jnp.concatenate([ChannelsFirstConv(branch.shape[1], name="conv")(branch), identity], 1)


class ChannelsFirstISDConv(nn.Module):
    """Maps [batch, in, height, width] to [batch, features, height, width]. Channels are multiples of 8.

    The channel count changes last in the encoder and first in the decoder (`decoding`), so the other stages
    run on the smaller count.
    """

    features: int
    decoding: bool = False
    inception: bool = True
    soft_gate: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        spatial = SpatialReconstruction(self.soft_gate, name="spatial")
        channel = ChannelReconstruction(name="channel")
        mixer = InceptionConv(name="inception") if self.inception else PartialConv(name="partial")
        conv = ChannelsFirstConv(self.features, use_bias=True, name="conv")
        if self.decoding:
            return channel(spatial(mixer(conv(x))))
        return conv(mixer(channel(spatial(x))))
