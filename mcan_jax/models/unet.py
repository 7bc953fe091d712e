"""U-Net and Attention U-Net, the baselines of both papers, written with built-in Flax layers."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mcan_jax.models.interface import check_size_multiple

LEVEL_COUNT = 4  # The number of 2× downsampling steps.


class DoubleConv(nn.Module):
    """Two repetitions of a 3×3 convolution, batch norm and ReLU."""

    features: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for _ in range(2):
            init = nn.initializers.he_normal()
            x = nn.Conv(self.features, (3, 3), use_bias=False, kernel_init=init, dtype=x.dtype)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9, dtype=x.dtype)(x))
        return x


class AttentionGate(nn.Module):
    """Scales each pixel of `skip` by additive attention between `skip` and the `decoded` features."""

    @nn.compact
    def __call__(self, skip: Array, decoded: Array, train: bool) -> Array:
        def project(x: Array, features: int) -> Array:
            x = nn.Conv(features, (1, 1), use_bias=False, dtype=x.dtype)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9, dtype=x.dtype)(x)

        hidden_features = max(skip.shape[-1] // 2, 1)
        hidden = nn.relu(project(skip, hidden_features) + project(decoded, hidden_features))
        return skip * nn.sigmoid(project(hidden, 1))


class UNet(nn.Module):
    """U-Net (Ronneberger et al., MICCAI 2015), with batch norm and "SAME" padding.

    Attributes:
        width: The channel count at full resolution. It doubles at each of the four deeper levels.
        dtype: The compute dtype. The weights are always float32.

    Example:
        >>> model, images = UNet(width=16), jnp.zeros((1, 128, 128, 3))
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False).shape
        (1, 128, 128)
    """

    width: int = 64
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        """Maps `images` [batch, height, width, 3] to logits [batch, height, width]."""
        x, skips = images.astype(self.dtype), []
        for level in range(LEVEL_COUNT):
            skips.append(DoubleConv(self.width * 2**level, name=f"encoder_{level}")(x, train))
            x = nn.max_pool(skips[level], (2, 2), (2, 2))
        x = DoubleConv(self.width * 2**LEVEL_COUNT, name="bottom")(x, train)
        for level in reversed(range(LEVEL_COUNT)):
            features = self.width * 2**level
            x = nn.ConvTranspose(features, (2, 2), (2, 2), dtype=x.dtype, name=f"up_{level}")(x)
            skip = self.filter_skip(skips[level], x, train, level=level)
            x = DoubleConv(features, name=f"decoder_{level}")(jnp.concatenate([skip, x], -1), train)
        return nn.Conv(1, (1, 1), name="head")(x)[..., 0]

    def filter_skip(self, skip: Array, decoded: Array, train: bool, *, level: int) -> Array:
        """Returns the skip features for the decoder. Subclasses override this identity."""
        return skip

    @nn.nowrap
    def check_size(self, height: int, width: int) -> None:
        check_size_multiple("U-Net", height, width, multiple=2**LEVEL_COUNT)


class AttentionUNet(UNet):
    """Attention U-Net (Oktay et al., MIDL 2018): a `UNet` with an attention gate on each skip connection."""

    def filter_skip(self, skip: Array, decoded: Array, train: bool, *, level: int) -> Array:
        return AttentionGate(name=f"gate_{level}")(skip, decoded, train)
