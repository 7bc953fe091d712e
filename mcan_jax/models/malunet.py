"""MALUNet (Ruan et al., BIBM 2022), with its blocks for NCHW inputs."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcan_jax import ops
from mcan_jax.models.initializers import he_normal_fan_out, normal
from mcan_jax.models.mcan.layers import ChannelsFirstConv, GroupNorm, apply_depthwise_conv, apply_pointwise_conv
from mcan_jax.models.mcan.six_level_unet import SixLevelUNet
from mcan_jax.ops import channels_first

DILATIONS = (7, 5, 2, 1)  # Of the four channel groups of `DilatedGatedAttention`.
MEMORY_EXPANSION = 4  # The memory units of `ExternalAttention` per channel.


class SeparableConv(nn.Module):
    """A depthwise convolution, group norm and a 1×1 convolution."""

    features: int
    kernel_size: int = 3

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = apply_depthwise_conv(x, (self.kernel_size, self.kernel_size), name="depthwise")
        return apply_pointwise_conv(GroupNorm(x.shape[1], name="norm")(x), self.features, name="pointwise")


class DilatedGatedAttention(nn.Module):
    """DGA: dilated depthwise convolutions of four channel groups, followed by a gated residual unit."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[1]
        groups = [
            apply_depthwise_conv(group, dilation=dilation, name=f"dilated_{dilation}")
            for group, dilation in zip(jnp.split(x, len(DILATIONS), axis=1), DILATIONS, strict=True)
        ]
        x = GroupNorm(channels, name="norm")(jnp.concatenate(groups, 1))
        x = ops.gelu(apply_pointwise_conv(x, channels, name="mix"))
        gate = nn.sigmoid(SeparableConv(channels, name="gate")(x))
        value = ops.gelu(SeparableConv(channels, 5, name="value")(x))
        shortcut = apply_pointwise_conv(x, self.features, name="shortcut")
        return ops.gelu(SeparableConv(self.features, name="output")(gate * value)) + shortcut


class ExternalAttention(nn.Module):
    """IEA: a residual block in which each pixel attends to learned memory units (Guo et al., 2021)."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, channels, height, width = x.shape
        unit_count = MEMORY_EXPANSION * channels
        keys = self.param("keys", normal((2 / channels) ** 0.5), (channels, unit_count))
        values = self.param("values", lambda _: keys.T)  # The two are equal only at initialization.
        queries = apply_pointwise_conv(x, channels, name="query")
        scores = channels_first.conv(queries, keys[None, None].astype(x.dtype))
        # Normalized over the pixels, and then over the units.
        attention = ops.softmax(scores.reshape(batch, unit_count, -1).astype(jnp.float32))
        attention /= 1e-9 + attention.sum(1, keepdims=True)
        attention = attention.reshape(batch, unit_count, height, width).astype(x.dtype)
        y = channels_first.conv(attention, values[None, None].astype(x.dtype))
        y = ChannelsFirstConv(channels, (1, 1), name="output")(y)
        return ops.gelu(x + GroupNorm(channels, name="norm")(y))


class MALUNetBlock(nn.Module):
    """`ExternalAttention` and then `DilatedGatedAttention`, or the reverse in the decoder."""

    features: int
    decoding: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        external, gated = ExternalAttention(name="external"), DilatedGatedAttention(self.features, name="gated")
        return external(gated(x)) if self.decoding else gated(external(x))


class AttentionBridge(nn.Module):
    """SAB and CAB: gates all skip connections, by pixel with a shared convolution and by channel jointly.

    With the pixel gate s and the channel gate c, each feature map is multiplied by s + c (1 + s).
    """

    @nn.compact
    def __call__(self, skips: Sequence[Array]) -> list[Array]:
        spatial_conv = ChannelsFirstConv(1, (7, 7), use_bias=True, dilation=3, name="spatial")
        pixel_gates = [
            nn.sigmoid(spatial_conv(jnp.concatenate([x.mean(1)[:, None], x.max(1)[:, None]], 1))) for x in skips
        ]
        means = jnp.concatenate(
            [(x * (1 + gate)).mean((2, 3)) for x, gate in zip(skips, pixel_gates, strict=True)], 1
        )
        # A 1-D convolution along the channels of all levels.
        kernel = self.param("channel_kernel", he_normal_fan_out(), (1, 3, 1, 1)).astype(means.dtype)
        means = channels_first.conv(means[:, None, None], kernel)[:, 0, 0]
        logits = nn.Dense(means.shape[1], kernel_init=normal(0.02), dtype=means.dtype, name="channel")(means)
        boundaries = np.cumsum([x.shape[1] for x in skips[:-1]])
        channel_gates = jnp.split(nn.sigmoid(logits)[..., None, None], boundaries, axis=1)
        return [
            x * (pixel_gate + channel_gate * (1 + pixel_gate))
            for x, pixel_gate, channel_gate in zip(skips, pixel_gates, channel_gates, strict=True)
        ]


class MALUNet(SixLevelUNet):
    """A six-level U-Net with four kinds of attention, and 177,943 parameters.

    Attributes:
        dtype: The compute dtype. The weights are always float32.

    Example:
        >>> model, images = MALUNet(), jnp.zeros((1, 128, 128, 3))
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False)["mask"].shape
        (1, 128, 128)
    """

    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Array, train: bool) -> dict[str, Array]:
        """Maps `images` [batch, height, width, 3] to "mask" logits [batch, height, width]."""
        *skips, x = self.encode(images.astype(self.dtype), self.create_shallow_encoder(), MALUNetBlock)
        skips = AttentionBridge(name="bridge")(skips)
        return {"mask": self.apply_head(self.decode(x, MALUNetBlock, lambda level, _: skips[level]))}
