"""The MobileNetV3-Large encoder (Howard et al., ICCV 2019), and the loader of timm's weights."""

import functools
import math
from typing import NamedTuple

import flax.linen as nn
from jax import Array

from mcan_jax.models.encoders.base import Encoder
from mcan_jax.models.encoders.weight_conversion import apply_rename_rules, convert_weights, read_tensors
from mcan_jax.models.initializers import he_normal_fan_out
from mcan_jax.models.interface import Params
from mcan_jax.models.layers import ConvNorm
from mcan_jax.pretrained.mobilenet import HUB_NAME, HUB_REVISION


class BlockConfig(NamedTuple):
    kernel_size: int  # Of the depthwise convolution.
    expanded_features: int
    features: int
    stride: int = 1


STEM_WIDTH, LAST_WIDTH = 16, 960
STAGES = (
    (BlockConfig(3, 16, 16),),
    (BlockConfig(3, 64, 24, stride=2), BlockConfig(3, 72, 24)),
    (BlockConfig(5, 72, 40, stride=2), BlockConfig(5, 120, 40), BlockConfig(5, 120, 40)),
    (BlockConfig(3, 240, 80, stride=2), BlockConfig(3, 200, 80), *[BlockConfig(3, 184, 80)] * 2),
    (BlockConfig(3, 480, 112), BlockConfig(3, 672, 112)),
    (BlockConfig(5, 672, 160, stride=2), BlockConfig(5, 960, 160), BlockConfig(5, 960, 160)),
)
RELU_STAGES = (0, 1, 2)  # The other stages use hard swish.
SQUEEZE_EXCITE_STAGES = (2, 4, 5)
OUTPUT_STAGES = (1, 2, 4)  # The last stages at strides 4, 8 and 16.


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation with a hard sigmoid gate, for NHWC inputs."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        dense = functools.partial(nn.Dense, dtype=x.dtype, kernel_init=he_normal_fan_out())
        squeeze, excite = dense(8 * math.ceil(channels / 32), name="squeeze"), dense(channels, name="excite")
        gate = nn.hard_sigmoid(excite(nn.relu(squeeze(x.mean((1, 2))))))
        return x * gate[:, None, None]


class InvertedResidual(nn.Module):
    """1×1 expansion, depthwise convolution and 1×1 projection, with a residual if the shape is unchanged."""

    config: BlockConfig
    use_relu: bool
    use_squeeze_excite: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        kernel_size, expanded_features, features, stride = self.config
        activation = nn.relu if self.use_relu else nn.hard_swish
        y = x
        if expanded_features != x.shape[-1]:
            y = ConvNorm(expanded_features, activation=activation, name="widen")(y, train)
        y = ConvNorm(
            expanded_features, kernel_size, stride, depthwise=True, activation=activation, name="depthwise"
        )(y, train)
        if self.use_squeeze_excite:
            y = SqueezeExcite(name="gate")(y)
        y = ConvNorm(features, name="narrow")(y, train)
        return x + y if stride == 1 and features == x.shape[-1] else y


class MobileNetV3(Encoder):
    """Maps NHWC images to feature maps at strides 4, 8, 16 and 32, with 24, 40, 112 and 960 channels."""

    stem_width = STEM_WIDTH
    stem_stride = 2

    @nn.compact
    def __call__(self, images: Array, train: bool, *, stem_residual: Array | None = None) -> list[Array]:
        x = ConvNorm(STEM_WIDTH, kernel_size=3, stride=2, activation=nn.hard_swish, name="stem")(images, train)
        if stem_residual is not None:
            x += stem_residual
        feature_maps = []
        for stage, block_configs in enumerate(STAGES):
            for index, config in enumerate(block_configs):
                x = InvertedResidual(
                    config, stage in RELU_STAGES, stage in SQUEEZE_EXCITE_STAGES, name=f"block_{stage}_{index}"
                )(x, train)
            if stage in OUTPUT_STAGES:
                feature_maps.append(x)
        return [*feature_maps, ConvNorm(LAST_WIDTH, activation=nn.hard_swish, name="last")(x, train)]


IGNORED_TENSORS = r"^(conv_head|classifier)\.|num_batches_tracked$"
FLAX_TO_TIMM = {
    r"^stem\.kernel": "conv_stem.kernel",
    r"^stem": "bn1",
    r"^last\.kernel": "blocks.6.0.conv.kernel",
    r"^last": "blocks.6.0.bn1",
    r"^block_(\d)_(\d)": r"blocks.\1.\2",
    # The first block has no expansion, so timm's layer numbers are lower by one.
    r"(?<=^blocks\.0\.0\.)narrow\.kernel": "conv_pw.kernel",
    r"(?<=^blocks\.0\.0\.)narrow": "bn2",
    r"depthwise\.kernel": "conv_dw.kernel",
    r"(?<=^blocks\.0\.0\.)depthwise": "bn1",
    r"widen\.kernel": "conv_pw.kernel",
    r"narrow\.kernel": "conv_pwl.kernel",
    r"widen": "bn1",
    r"depthwise": "bn2",
    r"narrow": "bn3",
    r"gate\.squeeze": "se.conv_reduce",
    r"gate\.excite": "se.conv_expand",
    r"\.(kernel|scale)$": ".weight",
    r"\.(mean|var)$": r".running_\1",
}


def load_weights(source: str, template: Params, *, field: str = "pretrained.mobilenet") -> Params:
    """Loads the timm checkpoint at `source` into the structure of `template`."""
    tensors = read_tensors(source, field=field, hub_name=HUB_NAME, revision=HUB_REVISION)
    # timm's squeeze-and-excitation uses 1×1 convolutions where `SqueezeExcite` uses dense layers.
    tensors = {name: tensor.squeeze() if ".se." in name else tensor for name, tensor in tensors.items()}
    return convert_weights(
        tensors,
        template,
        get_tensor_names=lambda path: [apply_rename_rules(path, FLAX_TO_TIMM)],
        ignore_pattern=IGNORED_TENSORS,
        source=source,
    )
