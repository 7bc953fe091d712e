"""The ConvNeXt-T encoder (Liu et al., CVPR 2022), and the loader of timm's weights."""

import functools

import flax.linen as nn
from jax import Array

from mcan_jax.models.attention import WEIGHT_INIT, LayerNorm, Mlp
from mcan_jax.models.encoders.base import Encoder
from mcan_jax.models.encoders.weight_conversion import apply_rename_rules, convert_weights, read_tensors
from mcan_jax.models.interface import Params
from mcan_jax.models.layers import PatchConv
from mcan_jax.ops.channels_last import depthwise_conv
from mcan_jax.pretrained.convnext import HUB_NAME, HUB_REVISION

WIDTH, DEPTHS = 96, (3, 3, 9, 3)
KERNEL_SIZE = 7
NORM_EPSILON = 1e-6
INITIAL_LAYER_SCALE = 1e-6


class ConvNeXtBlock(nn.Module):
    """A residual branch of a 7×7 depthwise convolution, a pre-norm MLP and a per-channel scale."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        kernel = self.param("kernel", WEIGHT_INIT, (KERNEL_SIZE, KERNEL_SIZE, 1, channels)).astype(x.dtype)
        bias = self.param("bias", nn.initializers.zeros, (channels,)).astype(x.dtype)
        layer_scale = self.param("layer_scale", nn.initializers.constant(INITIAL_LAYER_SCALE), (channels,))
        return x + layer_scale.astype(x.dtype) * Mlp(NORM_EPSILON, name="mlp")(depthwise_conv(x, kernel) + bias)


class ConvNeXtTiny(Encoder):
    """Maps NHWC images to feature maps with 96, 192, 384 and 768 channels."""

    stem_width = WIDTH
    stem_stride = 4
    has_normalized_outputs = False

    @nn.compact
    def __call__(self, images: Array, train: bool, *, stem_residual: Array | None = None) -> list[Array]:
        norm = functools.partial(LayerNorm, epsilon=NORM_EPSILON)
        x = norm(name="stem_norm")(PatchConv(WIDTH, patch_size=4, use_bias=True, name="stem")(images))
        if stem_residual is not None:
            x += stem_residual
        feature_maps = []
        for stage, depth in enumerate(DEPTHS):
            if stage:
                x = norm(name=f"downsample_norm_{stage}")(x)
                x = PatchConv(WIDTH * 2**stage, use_bias=True, name=f"downsample_{stage}")(x)
            for index in range(depth):
                x = ConvNeXtBlock(name=f"block_{stage}_{index}")(x)
            feature_maps.append(x)
        return feature_maps


IGNORED_TENSORS = r"^head\."
FLAX_TO_TIMM = {
    r"^stem\.": "stem.0.",
    r"^stem_norm": "stem.1",
    r"^downsample_norm_(\d)": r"stages.\1.downsample.0",
    r"^downsample_(\d)": r"stages.\1.downsample.1",
    r"^(block_\d_\d)\.(kernel|bias)": r"\1.conv_dw.\2",
    r"^block_(\d)_(\d)": r"stages.\1.blocks.\2",
    r"layer_scale": "gamma",
    r"mlp\.norm": "norm",
    r"widen": "fc1",
    r"narrow": "fc2",
    r"\.(kernel|scale)$": ".weight",
}


def load_weights(source: str, template: Params, *, field: str) -> Params:
    """Loads the timm checkpoint at `source`, the value of `field`, into the structure of `template`."""
    return convert_weights(
        read_tensors(source, field=field, hub_name=HUB_NAME, revision=HUB_REVISION),
        template,
        get_tensor_names=lambda path: [apply_rename_rules(path, FLAX_TO_TIMM)],
        ignore_pattern=IGNORED_TENSORS,
        source=source,
    )
