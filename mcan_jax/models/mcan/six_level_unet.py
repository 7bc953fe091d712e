"""The six-level U-Net of MALUNet, for NCHW inputs. EGE-UNet, SCSONet and MCAN fill it with other blocks."""

from collections.abc import Callable, Sequence
from typing import Protocol

import flax.linen as nn
from jax import Array

from mcan_jax import ops
from mcan_jax.models.interface import check_size_multiple
from mcan_jax.models.mcan.dynamic_conv import ChannelsFirstDynamicConv
from mcan_jax.models.mcan.layers import ChannelsFirstConv, GroupNorm, apply_pointwise_conv
from mcan_jax.ops import channels_first

WIDTHS = (8, 16, 24, 32, 48, 64)
SIZE_MULTIPLE = 32
Block = Callable[[Array], Array]
BlockFactory = Callable[..., Block]  # (features, *, decoding, name) -> block


class KernelMixer(Protocol):
    def mix(self, x: Array) -> tuple[Array, Array | None, Array]:
        """Returns the `kernels`, `weights` and `biases` of `channels_first.conv_norm_pool` for `x`."""


class SixLevelUNet(nn.Module):
    """A subclass calls `encode`, `decode` and `apply_head` from its compact `__call__`."""

    @nn.nowrap
    def check_size(self, height: int, width: int) -> None:
        check_size_multiple(type(self).__name__, height, width, multiple=SIZE_MULTIPLE)

    @nn.nowrap
    def create_shallow_encoder(self, *, kernel_count: int = 1) -> list[ChannelsFirstDynamicConv]:
        """Returns the 3×3 convolutions of encoder stages 1 to 3."""
        return [
            ChannelsFirstDynamicConv(width, kernel_count, name=f"encoder_{stage}")
            for stage, width in enumerate(WIDTHS[:3], start=1)
        ]

    @nn.nowrap
    def encode(
        self, images: Array, shallow_blocks: Sequence[KernelMixer], create_deep_block: BlockFactory
    ) -> list[Array]:
        """Returns the NCHW outputs of the six encoder stages. All but the last halve the resolution.

        Args:
            images: [batch, height, width, 3], in the compute dtype.
            shallow_blocks: The 3×3 convolutions of stages 1 to 3.
            create_deep_block: Creates the blocks of stages 4 to 6.
        """
        self.check_size(*images.shape[1:3])
        x, feature_maps = images.transpose(0, 3, 1, 2), []
        for stage, width in enumerate(WIDTHS[:5], start=1):
            norm = GroupNorm(width, name=f"encoder_{stage}_norm")
            if stage <= len(shallow_blocks):
                mixture = shallow_blocks[stage - 1].mix(x)
                x = channels_first.conv_norm_pool(x, *mixture, norm.scale, norm.bias, groups=norm.groups)
            else:
                block = create_deep_block(width, decoding=False, name=f"encoder_{stage}")
                x = channels_first.max_pool(norm(block(x)))
            x = ops.gelu(x)
            feature_maps.append(x)
        return [*feature_maps, ops.gelu(create_deep_block(WIDTHS[5], decoding=False, name="encoder_6")(x))]

    @nn.nowrap
    def decode(
        self,
        x: Array,
        create_deep_block: BlockFactory,
        get_skip: Callable[[int, Array], Array],
        last_block: Block | None = None,
    ) -> Array:
        """Runs the five decoder stages, and returns their last output, at half the image's resolution.

        Args:
            x: The output of encoder stage 6.
            create_deep_block: Creates the blocks of stages 1 to 3.
            get_skip: Maps a level, from 4 down to 0, and the decoder's output there to the features to add.
            last_block: The block of stage 5. By default it is a 3×3 convolution, like that of stage 4.
        """
        blocks: list[Block] = [
            *(
                create_deep_block(WIDTHS[5 - stage], decoding=True, name=f"decoder_{stage}")
                for stage in (1, 2, 3)
            ),
            ChannelsFirstConv(WIDTHS[1], use_bias=True, name="decoder_4"),
            last_block or ChannelsFirstConv(WIDTHS[0], use_bias=True, name="decoder_5"),
        ]
        for stage, block in enumerate(blocks, start=1):
            level = 5 - stage
            x = GroupNorm(WIDTHS[level], name=f"decoder_{stage}_norm")(block(x))
            x = ops.gelu(channels_first.upsample(x) if stage > 1 else x)
            x += get_skip(level, x)
        return x

    @nn.nowrap
    def apply_head(self, x: Array) -> Array:
        """Maps the output of `decode` to logits [batch, height, width]."""
        return channels_first.upsample(apply_pointwise_conv(x, 1, name="head"))[:, 0]
