"""MCAN (Li et al., Frontiers in Physics, 2024), as reconstructed in docs/networks.md."""

import flax.linen as nn
from jax import Array

from mcan_jax.models.interface import Probe, identity_probe
from mcan_jax.models.mcan.aeam import ChannelsFirstAEAM
from mcan_jax.models.mcan.custom_blocks import create_custom_block
from mcan_jax.models.mcan.dynamic_conv import ChannelsFirstDynamicConv
from mcan_jax.models.mcan.isdconv import ChannelsFirstISDConv
from mcan_jax.models.mcan.six_level_unet import WIDTHS, Block, SixLevelUNet


class MCAN(SixLevelUNet):
    """A six-level U-Net with 132,689 parameters. The attributes select the ablation variants.

    Attributes:
        aeam: Whether each skip connection adds the output of `AEAM`, or of `skip_block`, to its input.
        inception: Whether `ISDConv` uses the Inception convolution, instead of the baseline's partial one.
        dynamic_kernels: The number of kernels in each `DynamicConv`. With 1, it is a standard convolution.
        soft_gate: Whether `ISDConv` uses ScConv's learned spatial gate, instead of a parameter-free one.
        skip_block: A linen module for NHWC inputs, as `module:Class`, that replaces `AEAM`.
        stage_block: Likewise for `ISDConv`. It must have a field `features`, its output's channel count.
        dtype: The compute dtype. The weights are always float32.

    Example:
        >>> model, images = MCAN(), jnp.zeros((1, 128, 128, 3))
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False)["mask"].shape
        (1, 128, 128)
    """

    aeam: bool = True
    inception: bool = True
    dynamic_kernels: int = 2
    soft_gate: bool = False
    skip_block: str | type = ""
    stage_block: str | type = ""
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self, images: Array, train: bool, *, keys: Array | None = None, probe: Probe = identity_probe
    ) -> dict[str, Array]:
        """Maps `images` [batch, height, width, 3] to "mask" logits [batch, height, width]."""
        del keys  # The built-in blocks are deterministic.

        def create_stage_block(features: int, *, decoding: bool, name: str) -> Block:
            if not self.stage_block:
                return ChannelsFirstISDConv(features, decoding, self.inception, self.soft_gate, name=name)
            fields = {"decoding": decoding, "inception": self.inception, "soft_gate": self.soft_gate}
            return create_custom_block(self.stage_block, features, train=train, name=name, **fields)

        def create_skip_block(features: int, *, name: str) -> Block:
            if not self.skip_block:
                return ChannelsFirstAEAM(name=name)
            return create_custom_block(self.skip_block, features, train=train, name=name)

        shallow_blocks = self.create_shallow_encoder(kernel_count=self.dynamic_kernels)
        *feature_maps, x = self.encode(images.astype(self.dtype), shallow_blocks, create_stage_block)
        skips = []
        for stage, skip in enumerate(feature_maps, start=1):
            if self.aeam:
                skip += create_skip_block(skip.shape[1], name=f"bridge_{stage}")(skip)
            skips.append(probe(f"Skip {stage}", skip, 1))
        last_block = ChannelsFirstDynamicConv(WIDTHS[0], self.dynamic_kernels, name="decoder_5")
        x = self.decode(x, create_stage_block, lambda level, _: skips[level], last_block)
        return {"mask": self.apply_head(x)}
