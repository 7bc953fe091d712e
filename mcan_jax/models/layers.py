"""Convolution layers for NHWC inputs, with PyTorch's defaults where Flax's differ."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from mcan_jax.models.initializers import Initializer, he_normal_fan_out
from mcan_jax.ops import NORM_EPSILON, barrier, channels_last

BATCH_NORM_MOMENTUM = 0.9  # The decay rate of the running statistics.


class Conv(nn.Module):
    """A stride-1 convolution with "SAME" padding, computed in the dtype of its input."""

    features: int
    kernel_size: tuple[int, int] = (3, 3)
    use_bias: bool = False
    kernel_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (*self.kernel_size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init or he_normal_fan_out(), shape).astype(x.dtype)
        y = channels_last.conv(x, kernel)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


class PatchConv(nn.Module):
    """A convolution whose kernel size and stride are both `patch_size`."""

    features: int
    patch_size: int = 2
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.patch_size, self.patch_size, x.shape[-1], self.features)
        y = channels_last.patch_conv(x, self.param("kernel", he_normal_fan_out(), shape).astype(x.dtype))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


def identity(x: Array) -> Array:
    return x


class ConvNorm(nn.Module):
    """A convolution, batch norm and an activation. The output has the input's dtype, and the norm is float32.

    Attributes:
        features: The number of output channels.
        kernel_size: The height and width of the kernel.
        stride: The stride along both spatial axes.
        depthwise: Whether the convolution is depthwise.
        activation: An elementwise function.
    """

    features: int
    kernel_size: int = 1
    stride: int = 1
    depthwise: bool = False
    activation: Callable[[Array], Array] = identity

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        groups = self.features if self.depthwise else 1
        shape = (self.kernel_size, self.kernel_size, x.shape[-1] // groups, self.features)
        kernel = self.param("kernel", he_normal_fan_out(groups=groups), shape)
        scale = self.param("scale", nn.initializers.ones, (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (self.features,))
        running_variance = self.variable("batch_stats", "var", jnp.ones, (self.features,))

        convolve = channels_last.depthwise_conv if self.depthwise else channels_last.conv
        x = convolve(x, kernel.astype(x.dtype), stride=self.stride)
        if not train or self.is_initializing():
            gain = scale * lax.rsqrt(running_variance.value + NORM_EPSILON)
            gain, offset = barrier((gain, bias - running_mean.value * gain))
            return self.activation(x * gain + offset).astype(x.dtype)
        y, mean, variance = channels_last.batch_norm(
            x.astype(jnp.float32), scale, bias, activation=self.activation
        )
        for running, value in ((running_mean, mean), (running_variance, variance)):
            running.value = BATCH_NORM_MOMENTUM * running.value + (1 - BATCH_NORM_MOMENTUM) * value
        return y.astype(x.dtype)
