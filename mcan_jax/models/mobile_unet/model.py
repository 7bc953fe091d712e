"""The architecture of the default model, as described in docs/networks.md."""

import dataclasses

from mcan_jax.models.encoder_unet import EncoderUNet


class MobileUNet(EncoderUNet):
    """An `EncoderUNet` whose encoder is always MobileNetV3-Large.

    Example:
        >>> model, images = MobileUNet(), jnp.zeros((1, 192, 192, 3))
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False)["mask"].shape
        (1, 192, 192)
    """

    encoder: str = dataclasses.field(default="mobilenetv3_large", init=False)
