"""EGE-UNet (Ruan et al., MICCAI 2023), with its blocks for NCHW inputs."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mcan_jax import ops
from mcan_jax.models.mcan.layers import apply_depthwise_conv, apply_pointwise_conv
from mcan_jax.models.mcan.six_level_unet import SixLevelUNet
from mcan_jax.ops import channels_first

DILATIONS = (1, 2, 5, 7)  # Of the four channel groups of `GroupAggregationBridge`.
GATE_SIZE = 8  # A learned gate's length along each spatial axis, before it is resized.
LAYER_NORM_EPSILON = 1e-6
# The loss weight of each level's auxiliary output, from the highest resolution to the lowest.
AUXILIARY_WEIGHTS = {"level_1": 0.5, "level_2": 0.4, "level_3": 0.3, "level_4": 0.2, "level_5": 0.1}


class LayerNorm(nn.Module):
    """Normalizes each pixel over its channels."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, (x.shape[1],))[:, None, None]
        bias = self.param("bias", nn.initializers.zeros, (x.shape[1],))[:, None, None]
        return (ops.standardise(x, (1,), LAYER_NORM_EPSILON) * scale + bias).astype(x.dtype)


class LearnedGate(nn.Module):
    """A learned array that is resized to `shape`, and then convolved. It is constant along an axis of 1.

    Attributes:
        grid_shape: The array's own height and width.
    """

    grid_shape: tuple[int, int]

    @nn.compact
    def __call__(self, shape: tuple[int, ...]) -> Array:
        """Returns a gate that broadcasts to the NCHW `shape`."""
        _, channels, height, width = shape
        grid = self.param("grid", nn.initializers.ones, (channels, *self.grid_shape))
        has_rows, has_columns = (size > 1 for size in self.grid_shape)
        x = channels_first.resize(grid[None], (height if has_rows else 1, width if has_columns else 1))
        x = apply_depthwise_conv(x, (3 if has_rows else 1, 3 if has_columns else 1), name="depthwise")
        return apply_pointwise_conv(ops.gelu(x), channels, name="pointwise")


class HadamardAttention(nn.Module):
    """GHPA: multiplies three channel groups by learned gates on pixels, rows and columns, and convolves one."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        *groups, last_group = jnp.split(LayerNorm(name="input_norm")(x), 4, axis=1)
        grid_shapes = {
            "pixel_gate": (GATE_SIZE, GATE_SIZE),
            "row_gate": (GATE_SIZE, 1),
            "column_gate": (1, GATE_SIZE),
        }
        gated = [
            group * LearnedGate(grid_shape, name=name)(group.shape).astype(x.dtype)
            for group, (name, grid_shape) in zip(groups, grid_shapes.items(), strict=True)
        ]
        last_group = ops.gelu(apply_pointwise_conv(last_group, last_group.shape[1], name="group_pointwise"))
        last_group = apply_depthwise_conv(last_group, name="group_depthwise")
        x = LayerNorm(name="output_norm")(jnp.concatenate([*gated, last_group], 1))
        x = ops.gelu(apply_depthwise_conv(x, name="depthwise"))
        return apply_pointwise_conv(x, self.features, name="pointwise")


class GroupAggregationBridge(nn.Module):
    """GAB: fuses a skip connection with the next deeper one and with mask logits, at four dilations."""

    @nn.compact
    def __call__(self, skip: Array, deeper_skip: Array, logits: Array) -> Array:
        channels = skip.shape[1]
        projected = apply_pointwise_conv(deeper_skip, channels, name="project")
        if projected.shape != skip.shape:
            projected = channels_first.upsample(projected)
        groups = []
        for deeper_group, group, dilation in zip(
            jnp.split(projected, 4, axis=1), jnp.split(skip, 4, axis=1), DILATIONS, strict=True
        ):
            x = LayerNorm(name=f"norm_{dilation}")(jnp.concatenate([deeper_group, group, logits], 1))
            groups.append(apply_depthwise_conv(x, dilation=dilation, name=f"dilated_{dilation}"))
        return apply_pointwise_conv(LayerNorm(name="norm")(jnp.concatenate(groups, 1)), channels, name="fuse")


class EGEUNet(SixLevelUNet):
    """A six-level U-Net with 53,374 parameters, and deep supervision of each decoder level.

    Attributes:
        deep_supervision: Whether training adds the loss of each level's logits. The bridges always use them.
        dtype: The compute dtype. The weights are always float32.

    Example:
        >>> model, images = EGEUNet(), jnp.zeros((1, 128, 128, 3))
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False)["mask"].shape
        (1, 128, 128)
    """

    deep_supervision: bool = True
    dtype: str = "float32"

    @property
    def auxiliary_weights(self) -> dict[str, float]:
        return AUXILIARY_WEIGHTS if self.deep_supervision else {}

    @nn.compact
    def __call__(self, images: Array, train: bool) -> dict[str, Array]:
        """Maps `images` [batch, height, width, 3] to "mask" logits, and in training to each level's too."""

        def create_block(features: int, *, decoding: bool, name: str) -> HadamardAttention:
            return HadamardAttention(features, name=name)

        skips = self.encode(images.astype(self.dtype), self.create_shallow_encoder(), create_block)
        outputs = {}

        def apply_bridge(level: int, x: Array) -> Array:
            name = f"level_{level + 1}"
            logits = apply_pointwise_conv(x, 1, name=f"{name}_head")
            if train and self.deep_supervision:
                outputs[name] = channels_first.resize(logits[:, 0], images.shape[1:3])
            bridge = GroupAggregationBridge(name=f"bridge_{level + 1}")
            skips[level] = bridge(skips[level], skips[level + 1], logits)
            return skips[level]

        outputs["mask"] = self.apply_head(self.decode(skips[5], create_block, apply_bridge))
        return outputs
