"""SCSONet (Chen et al., Frontiers in Physics, 2024), with its blocks for NCHW inputs."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mcan_jax import ops
from mcan_jax.models.initializers import he_normal_fan_out, normal
from mcan_jax.models.layers import BATCH_NORM_MOMENTUM
from mcan_jax.models.malunet import AttentionBridge
from mcan_jax.models.mcan.dynamic_conv import ChannelsFirstDynamicConv
from mcan_jax.models.mcan.isdconv import ChannelReconstruction, PartialConv, cross_reconstruct
from mcan_jax.models.mcan.layers import ChannelsFirstConv, GroupNorm
from mcan_jax.models.mcan.six_level_unet import WIDTHS, KernelMixer, SixLevelUNet
from mcan_jax.ops import channels_first

ODCONV_HIDDEN_CHANNELS = 16
SRU_GROUP_COUNT = 16
ATTENTION_GROUP_COUNT = 8


class ODConv(nn.Module):
    """A 3×3 convolution with per-example gates on its taps, inputs and outputs (Li et al., ICLR 2022)."""

    features: int
    use_running_average: bool

    def __call__(self, x: Array) -> Array:
        kernels, weights, _ = self.mix(x)
        return channels_first.dynamic_conv(x, kernels, weights)

    @nn.compact
    def mix(self, x: Array) -> tuple[Array, None, Array]:
        """Returns each example's kernel, no mixture weights, and zero biases."""
        batch, channels, _, _ = x.shape
        init = he_normal_fan_out()
        hidden = nn.Dense(ODCONV_HIDDEN_CHANNELS, use_bias=False, kernel_init=init, name="squeeze")(
            x.mean((2, 3), dtype=jnp.float32)
        )
        # The one-pass variance would cancel out, since the images' means are nearly equal.
        norm = nn.BatchNorm(
            self.use_running_average, momentum=BATCH_NORM_MOMENTUM, use_fast_variance=False, name="norm"
        )
        hidden = nn.relu(norm(hidden))

        def compute_gate(name: str, size: int, shape: tuple[int, ...]) -> Array:
            return nn.sigmoid(nn.Dense(size, kernel_init=init, name=name)(hidden)).reshape(batch, *shape)

        kernels = (
            self.param("kernel", init, (3, 3, channels, self.features))
            * compute_gate("tap_gate", 9, (3, 3, 1, 1))
            * compute_gate("input_gate", channels, (1, 1, -1, 1))
            * compute_gate("output_gate", self.features, (1, 1, 1, -1))
        )
        return kernels.astype(x.dtype), None, jnp.zeros((batch, self.features), x.dtype)


class HardSpatialReconstruction(nn.Module):
    """ScConv's SRU as SCSONet has it. The gate is a comparison, so `scale` and `bias` get no gradient."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", normal(1.0), (x.shape[1],))[:, None, None]
        bias = self.param("bias", nn.initializers.zeros, (x.shape[1],))[:, None, None]
        # The groups divide the flattened array, so a channel can be in two.
        normalized = ops.standardise(x.reshape(len(x), SRU_GROUP_COUNT, -1), (2,)).reshape(x.shape)
        informative = x * ((normalized * scale + bias) * (scale / scale.sum()) >= 0)
        return cross_reconstruct(informative, x - informative)


class MultiScaleAttention(nn.Module):
    """Efficient multi-scale attention (Ouyang et al., ICASSP 2023): a pixel gate for each channel group."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        groups = x.reshape(len(x) * ATTENTION_GROUP_COUNT, -1, *x.shape[2:])
        channels = groups.shape[1]
        axis_conv = nn.Dense(channels, kernel_init=he_normal_fan_out(), dtype=x.dtype, name="axis")
        row_gate, column_gate = (nn.sigmoid(axis_conv(groups.mean(axis).mT)).mT for axis in (3, 2))
        norm = GroupNorm(channels, groups=channels, name="norm")
        gated = norm(groups * row_gate[:, :, :, None] * column_gate[:, :, None, :])
        convolved = ChannelsFirstConv(channels, use_bias=True, name="conv")(groups)
        # Each branch is weighted by the softmax of the other's channel means. Those of `gated` are `norm.bias`.
        weighted = (
            ops.softmax(norm.bias)[:, None, None] * convolved
            + ops.softmax(convolved.mean((2, 3)))[..., None, None] * gated
        )
        return (groups * nn.sigmoid(weighted.sum(1, keepdims=True))).reshape(x.shape).astype(x.dtype)


class SCSOBlock(nn.Module):
    """ScConv, a partial convolution and a 3×3 one, reversed in the decoder, and then `MultiScaleAttention`."""

    features: int
    decoding: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        spatial, channel = HardSpatialReconstruction(name="spatial"), ChannelReconstruction(name="channel")
        partial = PartialConv(name="partial")
        conv = ChannelsFirstConv(self.features, use_bias=True, name="conv")
        x = channel(spatial(partial(conv(x)))) if self.decoding else conv(partial(channel(spatial(x))))
        return MultiScaleAttention(name="attention")(x)


class SCSONet(SixLevelUNet):
    """The baseline of MCAN's paper: a six-level U-Net with 159,439 parameters.

    Attributes:
        dtype: The compute dtype. The weights are always float32.

    Example:
        >>> model, images = SCSONet(), jnp.zeros((1, 128, 128, 3))
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False)["mask"].shape
        (1, 128, 128)
    """

    dtype: str = "float32"
    min_micro_batch_size = 2  # The batch norm of `ODConv` has one value per image.

    @nn.compact
    def __call__(self, images: Array, train: bool) -> dict[str, Array]:
        """Maps `images` [batch, height, width, 3] to "mask" logits [batch, height, width]."""
        shallow_blocks: list[KernelMixer] = [
            ChannelsFirstDynamicConv(WIDTHS[0], kernel_count=1, name="encoder_1"),
            ODConv(WIDTHS[1], use_running_average=not train, name="encoder_2"),
            ChannelsFirstDynamicConv(WIDTHS[2], kernel_count=1, name="encoder_3"),
        ]
        *skips, x = self.encode(images.astype(self.dtype), shallow_blocks, SCSOBlock)
        skips = AttentionBridge(name="bridge")(skips)
        last_block = ODConv(WIDTHS[0], use_running_average=not train, name="decoder_5")
        return {"mask": self.apply_head(self.decode(x, SCSOBlock, lambda level, _: skips[level], last_block))}
