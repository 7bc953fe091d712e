"""NHWC wrappers of MCAN's blocks, for use with Flax's layers in other models."""

from collections.abc import Callable

from jax import Array

from mcan_jax.models.mcan import aeam, dynamic_conv, isdconv


def _apply_to_nhwc(nchw_block: Callable[[Array], Array], x: Array) -> Array:
    return nchw_block(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)


class AEAM(aeam.ChannelsFirstAEAM):
    """MCAN's attention block. It preserves the input shape, whose channel count must be a multiple of 4.

    It multiplies the input by four gates in (0, 1): squeeze-and-excitation, a row gate, a column gate, and
    channel self-attention. The last three are SCSA (Si et al., 2024).

    Example:
        >>> block, x = AEAM(), jnp.ones((2, 28, 28, 8))
        >>> block.apply(block.init(jax.random.key(0), x), x).shape
        (2, 28, 28, 8)
    """

    def __call__(self, x: Array) -> Array:
        return _apply_to_nhwc(super().__call__, x)


class DynamicConv(dynamic_conv.ChannelsFirstDynamicConv):
    """A 3×3 convolution with "SAME" padding and a per-example kernel (Chen et al., CVPR 2020).

    The kernel is Σₖ πₖ Wₖ, where π is a softmax that two dense layers compute from the example's channel means.
    The bias is mixed with the same weights.

    Attributes:
        features: The number of output channels.
        kernel_count: The number of kernels Wₖ. With 1, this is a standard convolution.

    Example:
        >>> block, x = DynamicConv(features=16), jnp.ones((2, 28, 28, 8))
        >>> block.apply(block.init(jax.random.key(0), x), x).shape
        (2, 28, 28, 16)
    """

    def __call__(self, x: Array) -> Array:
        return _apply_to_nhwc(super().__call__, x)


class ISDConv(isdconv.ChannelsFirstISDConv):
    """MCAN's convolution block. It preserves the resolution. Both channel counts must be multiples of 8.

    It applies ScConv (Li et al., CVPR 2023), then depthwise 3×3, 1×11 and 11×1 convolutions as in
    InceptionNeXt, then a 3×3 convolution.

    Attributes:
        features: The number of output channels.
        decoding: Whether to apply the three stages in reverse order, which is cheaper if channels decrease.
        inception: If false, a 3×3 convolution of half the channels replaces the depthwise convolutions.
        soft_gate: Whether ScConv's spatial gate is learned, instead of a threshold at the group mean.

    Example:
        >>> block, x = ISDConv(features=16), jnp.ones((2, 28, 28, 8))
        >>> block.apply(block.init(jax.random.key(0), x), x).shape
        (2, 28, 28, 16)
    """

    def __call__(self, x: Array) -> Array:
        return _apply_to_nhwc(super().__call__, x)
