"""A U-Net with a lightweight decoder on any of the pretrained encoders, as described in docs/networks.md."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from lesion_io.errors import UserError
from mcan_jax import ops
from mcan_jax.models.encoders.base import STRIDES
from mcan_jax.models.encoders.registry import create_encoder, get_encoder_spec
from mcan_jax.models.initializers import uniform
from mcan_jax.models.interface import Probe, check_size_multiple, identity_probe
from mcan_jax.models.layers import Conv, ConvNorm
from mcan_jax.ops.channels_last import max_pool, pixelwise_dot, upsample

HEAD_GAIN = 4  # Lets the logits reach large magnitudes in few training steps.


def _apply_dense(x: Array, features: int, *, name: str) -> Array:
    kernel_init = uniform(fan=x.shape[-1])
    return nn.Dense(features, dtype=x.dtype, kernel_init=kernel_init, dot_general=pixelwise_dot, name=name)(x)


class ClickEncoder(nn.Module):
    """Maps `click_maps` to one residual for each of `widths`, at the corresponding one of `strides`.

    The kernels start at zero, so adding these layers to a trained model does not change its output. They have
    no bias, so all-zero click maps are equivalent to none.
    """

    widths: tuple[int, ...]
    strides: tuple[int, ...]  # Powers of 2, in ascending order.

    @nn.compact
    def __call__(self, click_maps: Array) -> list[Array]:
        residuals, height = [], click_maps.shape[1]
        for level, (width, stride) in enumerate(zip(self.widths, self.strides, strict=True)):
            while click_maps.shape[1] > height // stride:
                click_maps = max_pool(click_maps)
            residuals.append(Conv(width, kernel_init=nn.initializers.zeros, name=f"conv_{level}")(click_maps))
        return residuals


class LightDecoder(nn.Module):
    """Decodes the encoder's four feature maps, finest first, to [batch, height / 4, width / 4, 2]."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, skips: Sequence[Array], residuals: Sequence[Array], train: bool, probe: Probe) -> Array:
        # Globally pooled context gates the channels of the deepest level.
        gate = nn.sigmoid(_apply_dense(skips[-1].mean((1, 2)), self.widths[-1], name="context"))
        x = _apply_dense(skips[-1], self.widths[-1], name="lateral_3") * gate[:, None, None]
        for level in (3, 2, 1, 0):
            if level < 3:
                x = upsample(x, 2) + _apply_dense(skips[level], self.widths[level], name=f"lateral_{level}")
            if residuals:
                x += residuals[level]
            next_width = self.widths[max(level - 1, 0)]
            x = ConvNorm(next_width, kernel_size=3, activation=nn.relu, name=f"merge_{level}")(x, train)
            x = probe(f"Decoder {4 - level}", x, -1)
        return HEAD_GAIN * _apply_dense(x.astype(jnp.float32), 2, name="head")


class EncoderUNet(nn.Module):
    """A U-Net with a lightweight decoder, which predicts masks of adjustable tightness.

    The logits at contour level z are `mask − slope × z`. The slope is positive, so the contours are nested.

    Attributes:
        widths: The decoder's channel counts at strides 4, 8, 16 and 32.
        clicks: Whether the model takes `click_maps`. Training then simulates clicks.
        encoder: mobilenetv3_large, resnet18, resnet50, convnext_tiny or swin_tiny.
        dtype: The computation dtype. The parameters, the norms' statistics and the logits are always float32.

    Example:
        >>> model, images = EncoderUNet(encoder="resnet50"), jnp.zeros((1, 192, 192, 3))
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False)["mask"].shape
        (1, 192, 192)
    """

    widths: tuple[int, ...] = (16, 32, 64, 64)
    clicks: bool = False
    encoder: str = "resnet18"
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self, images: Array, train: bool, *, click_maps: Array | None = None, probe: Probe = identity_probe
    ) -> dict[str, Array]:
        """Maps `images` [batch, height, width, 3] to "mask" logits and "slope", both [batch, height, width].

        With `train`, it updates the "batch_stats" collection. `click_maps`, [batch, height, width, 4], is from
        `encode_clicks`. Without it, the click layers are skipped.
        """
        self.check_size(*images.shape[1:3])
        encoder = create_encoder(self.encoder)
        stem_residual, residuals = None, []
        if click_maps is not None:
            if not self.clicks:
                raise UserError(f"{type(self).__name__} takes click_maps only with clicks=True.")
            widths, strides = (encoder.stem_width, *self.widths), (encoder.stem_stride, *STRIDES)
            click_encoder = ClickEncoder(widths, strides, name="prompt")
            stem_residual, *residuals = click_encoder(click_maps.astype(self.dtype))
        skips = encoder(images.astype(self.dtype), train, stem_residual=stem_residual)
        if not encoder.has_normalized_outputs:
            skips = [ops.standardise(skip, (-1,)) for skip in skips]
        skips = [probe(f"Skip {index}", skip, -1) for index, skip in enumerate(skips, start=1)]
        decoded = LightDecoder(self.widths, name="decoder")(skips, residuals, train, probe)
        return {"mask": upsample(decoded[..., 0], 4), "slope": upsample(2 * nn.softplus(decoded[..., 1]), 4)}

    @nn.nowrap
    def check_size(self, height: int, width: int) -> None:
        check_size_multiple(type(self).__name__, height, width, multiple=STRIDES[-1])

    def __post_init__(self) -> None:
        if len(self.widths) != 4 or min(self.widths) < 1:
            raise UserError(f"{type(self).__name__} requires four widths of 1 or more, but got {self.widths}.")
        get_encoder_spec(self.encoder)  # Rejects an unknown name when the config is validated.
        super().__post_init__()
