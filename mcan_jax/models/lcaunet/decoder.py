"""LCAUnet's decoder, with prior-guided multi-scale fusion (PGMF), and its output heads."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mcan_jax.models.initializers import normal, uniform
from mcan_jax.models.layers import Conv, PatchConv
from mcan_jax.ops.channels_last import instance_norm, transposed_conv


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions with instance norm, and a shortcut that is projected if the channels change."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def apply_conv_norm(x: Array, name: str) -> Array:
            return instance_norm(Conv(self.features, name=name)(x))

        y = apply_conv_norm(nn.leaky_relu(apply_conv_norm(x, "first"), 0.02), "second")
        shortcut = x if x.shape[-1] == self.features else apply_conv_norm(x, "shortcut")
        return nn.leaky_relu(y + shortcut, 0.02)


class ConvTranspose(nn.Module):
    """A 4×4 transposed convolution that upsamples by 2."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", uniform(fan=16 * self.features), (4, 4, x.shape[-1], self.features))
        return transposed_conv(x, kernel.astype(x.dtype))


class Modulation(nn.Module):
    """Two 3×3 convolutions that predict PGMF's gain or offset from the deeper features."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        return Conv(channels, name="second")(nn.leaky_relu(Conv(channels, name="first")(x), 0.2))


class FusionBlock(nn.Module):
    """Upsamples the `deep` features by 2, and fuses them with the `skip` features.

    Attributes:
        guided: Whether to use PGMF, in which `deep` only modulates `skip`, instead of being concatenated.
    """

    guided: bool

    @nn.compact
    def __call__(self, deep: Array, skip: Array) -> Array:
        channels = skip.shape[-1]
        skip = ResidualBlock(channels, name="skip")(skip)
        deep = ResidualBlock(deep.shape[-1], name="deep")(deep)
        prior = instance_norm(ConvTranspose(channels, name="enlarge")(deep))
        if self.guided:
            prior = skip * Modulation(name="gain")(prior) + nn.sigmoid(Modulation(name="offset")(prior))
        return ResidualBlock(channels, name="merge")(jnp.concatenate([prior, skip], -1))


class LCAUnetDecoder(nn.Module):
    """Decodes four `feature_maps`, finest first, to full resolution. The last two skips come from `images`."""

    features: int = 48
    pgmf: bool = True

    @nn.compact
    def __call__(self, images: Array, feature_maps: Sequence[Array]) -> Array:
        full_detail = nn.relu(instance_norm(Conv(self.features, name="full_detail")(images)))
        half_detail = nn.relu(instance_norm(PatchConv(self.features, name="half_detail")(full_detail)))
        x, skips = feature_maps[-1], [*reversed(feature_maps[:-1]), half_detail, full_detail]
        for index, skip in enumerate(skips):
            x = FusionBlock(guided=self.pgmf and index < len(feature_maps) - 1, name=f"fusers_{index}")(x, skip)
        return x


class OutputHeads(nn.Module):
    """Projects the decoder's `features` and each of `edges` to float32 logits [batch, height, width]."""

    @nn.compact
    def __call__(self, features: Array, edges: Sequence[Array]) -> dict[str, Array]:
        def compute_logits(x: Array, *, use_bias: bool, name: str) -> Array:
            # He initialization would give the logits a standard deviation of about 9.
            head = Conv(1, (1, 1), use_bias=use_bias, kernel_init=normal(0.02), name=name)
            return head(x.astype(jnp.float32))[..., 0]

        outputs = {"mask": compute_logits(features, use_bias=False, name="mask")}
        for level, edge in enumerate(edges):
            edge_logits = compute_logits(edge, use_bias=True, name=f"edges_{level}")
            outputs[f"edge_{level}"] = jax.image.resize(edge_logits, outputs["mask"].shape, "bilinear")
        return outputs
