"""MCAN's convolution and normalization layers, for NCHW inputs."""

import flax.linen as nn
from jax import Array

from mcan_jax.models.initializers import he_normal_fan_out
from mcan_jax.ops import channels_first


class ChannelsFirstConv(nn.Module):
    """A stride-1 convolution with "SAME" padding, computed in the dtype of its input."""

    features: int
    kernel_size: tuple[int, int] = (3, 3)
    groups: int = 1
    use_bias: bool = False
    dilation: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (*self.kernel_size, x.shape[1] // self.groups, self.features)
        kernel = self.param("kernel", he_normal_fan_out(groups=self.groups), shape).astype(x.dtype)
        y = channels_first.conv(x, kernel, groups=self.groups, dilation=self.dilation)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))[:, None, None].astype(x.dtype)
        return y


def apply_pointwise_conv(x: Array, features: int, *, name: str) -> Array:
    """Applies a 1×1 convolution with a bias. Call it inside a compact method."""
    return ChannelsFirstConv(features, (1, 1), use_bias=True, name=name)(x)


def apply_depthwise_conv(
    x: Array, kernel_size: tuple[int, int] = (3, 3), *, dilation: int = 1, name: str
) -> Array:
    """Applies a depthwise convolution with a bias. Call it inside a compact method."""
    channels = x.shape[1]
    return ChannelsFirstConv(channels, kernel_size, channels, use_bias=True, dilation=dilation, name=name)(x)


class GroupNorm(nn.Module):
    """Group normalization with a per-channel scale and bias."""

    features: int
    groups: int = 4

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))

    def __call__(self, x: Array) -> Array:
        return channels_first.group_norm(x, self.scale, self.bias, groups=self.groups)
