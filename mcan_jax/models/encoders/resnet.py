"""The ResNet-18 and ResNet-50 encoders (He et al., CVPR 2016), and the loader of timm's weights."""

from typing import ClassVar

import flax.linen as nn
from jax import Array

from mcan_jax.models.encoders.base import Encoder
from mcan_jax.models.encoders.weight_conversion import apply_rename_rules, convert_weights, read_tensors
from mcan_jax.models.interface import Params
from mcan_jax.models.layers import ConvNorm
from mcan_jax.ops.channels_last import overlapping_max_pool
from mcan_jax.pretrained.resnet import HUB_NAMES, HUB_REVISIONS

WIDTH = 64
BOTTLENECK_EXPANSION = 4


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions, or a bottleneck of 1×1, 3×3 and 1×1 convolutions. The first 3×3 has the stride."""

    width: int
    stride: int
    is_bottleneck: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if self.is_bottleneck:
            y = ConvNorm(self.width, activation=nn.relu, name="conv_1")(x, train)
            y = ConvNorm(self.width, 3, self.stride, activation=nn.relu, name="conv_2")(y, train)
            y = ConvNorm(BOTTLENECK_EXPANSION * self.width, name="conv_3")(y, train)
        else:
            y = ConvNorm(self.width, 3, self.stride, activation=nn.relu, name="conv_1")(x, train)
            y = ConvNorm(self.width, 3, name="conv_2")(y, train)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = ConvNorm(y.shape[-1], stride=self.stride, name="shortcut")(x, train)
        return nn.relu(x + y)


class ResNet(Encoder):
    """A 7×7 stem, max pooling, and four stages of `depths` residual blocks."""

    stem_width = WIDTH
    stem_stride = 2
    depths: ClassVar[tuple[int, ...]]
    has_bottlenecks: ClassVar[bool]

    @nn.compact
    def __call__(self, images: Array, train: bool, *, stem_residual: Array | None = None) -> list[Array]:
        x = ConvNorm(WIDTH, kernel_size=7, stride=2, activation=nn.relu, name="stem")(images, train)
        if stem_residual is not None:
            x += stem_residual
        x, feature_maps = overlapping_max_pool(x), []
        for level, depth in enumerate(self.depths):
            for index in range(depth):
                stride, name = 2 if level and not index else 1, f"block_{level + 1}_{index}"
                x = ResidualBlock(WIDTH * 2**level, stride, self.has_bottlenecks, name=name)(x, train)
            feature_maps.append(x)
        return feature_maps


class ResNet18(ResNet):
    """Maps NHWC images to feature maps with 64, 128, 256 and 512 channels."""

    depths = (2, 2, 2, 2)
    has_bottlenecks = False


class ResNet50(ResNet):
    """Maps NHWC images to feature maps with 256, 512, 1024 and 2048 channels."""

    depths = (3, 4, 6, 3)
    has_bottlenecks = True


IGNORED_TENSORS = r"^fc\.|num_batches_tracked$"
FLAX_TO_TIMM = {
    r"^stem": "conv_1",
    r"^block_(\d)_(\d)": r"layer\1.\2",
    r"conv_(\d)\.kernel": r"conv\1.kernel",
    r"conv_(\d)": r"bn\1",
    r"shortcut\.kernel": "downsample.0.kernel",
    r"shortcut": "downsample.1",
    r"\.(kernel|scale)$": ".weight",
    r"\.(mean|var)$": r".running_\1",
}


def load_weights(source: str, template: Params, *, field: str, depth: int) -> Params:
    """Loads the timm checkpoint at `source`, the value of `field`, into `template`, a ResNet of `depth`."""
    return convert_weights(
        read_tensors(source, field=field, hub_name=HUB_NAMES[depth], revision=HUB_REVISIONS[depth]),
        template,
        get_tensor_names=lambda path: [apply_rename_rules(path, FLAX_TO_TIMM)],
        ignore_pattern=IGNORED_TENSORS,
        source=source,
    )
