"""Dynamic convolution (Chen et al., CVPR 2020) for NCHW inputs."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mcan_jax import ops
from mcan_jax.models.initializers import he_normal_fan_out
from mcan_jax.ops import channels_first


class ChannelsFirstDynamicConv(nn.Module):
    """A 3×3 convolution with a per-example mixture of `kernel_count` kernels. With 1, it is a standard one."""

    features: int
    kernel_count: int = 2

    def __call__(self, x: Array) -> Array:
        """Maps [batch, in, height, width] to [batch, features, height, width]."""
        kernels, weights, biases = self.mix(x)
        return channels_first.dynamic_conv(x, kernels, weights) + biases[..., None, None]

    @nn.compact
    def mix(self, x: Array) -> tuple[Array, Array, Array]:
        """Returns the kernels, the mixture weights [batch, kernel_count] and the biases [batch, features]."""
        batch, channels, _, _ = x.shape
        # `groups` cancels the kernel axis out of the fan, so each kernel is initialized as a standard one.
        shape = (self.kernel_count, 3, 3, channels, self.features)
        kernels = self.param("kernels", he_normal_fan_out(groups=self.kernel_count), shape)
        biases = self.param("biases", nn.initializers.zeros, (self.kernel_count, self.features))
        weights = jnp.ones((batch, 1))
        if self.kernel_count > 1:
            init = he_normal_fan_out()
            squeeze = nn.Dense(max(channels // 4, 4), use_bias=False, kernel_init=init, name="squeeze")
            router = nn.Dense(self.kernel_count, kernel_init=init, name="choose")
            weights = ops.softmax(router(nn.relu(squeeze(x.mean((2, 3))))))
        return kernels.astype(x.dtype), weights.astype(x.dtype), (weights @ biases).astype(x.dtype)
