"""Resolves `model.encoder` to an encoder and its pretrained weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lesion_io.errors import UserError
from mcan_jax.models.encoders import convnext, mobilenet, resnet, swin
from mcan_jax.models.encoders.base import Encoder
from mcan_jax.models.interface import Params

MODULE_NAME = "encoder"  # The top-level submodule that `pretrained.encoder` initializes.


class EncoderSpec(NamedTuple):
    module_class: type[Encoder]
    hub_name: str  # The default checkpoint.
    load_weights: Callable[..., Params]  # (source, template, *, field) -> weights


ENCODERS = {
    "mobilenetv3_large": EncoderSpec(mobilenet.MobileNetV3, mobilenet.HUB_NAME, mobilenet.load_weights),
    "resnet18": EncoderSpec(resnet.ResNet18, resnet.HUB_NAMES[18], partial(resnet.load_weights, depth=18)),
    "resnet50": EncoderSpec(resnet.ResNet50, resnet.HUB_NAMES[50], partial(resnet.load_weights, depth=50)),
    "convnext_tiny": EncoderSpec(convnext.ConvNeXtTiny, convnext.HUB_NAME, convnext.load_weights),
    "swin_tiny": EncoderSpec(swin.SwinTiny, swin.HUB_NAME, swin.load_weights),
}


def get_encoder_spec(name: str) -> EncoderSpec:
    if name not in ENCODERS:
        raise UserError(f"Unknown encoder '{name}'. Set model.encoder to one of: {', '.join(ENCODERS)}.")
    return ENCODERS[name]


def create_encoder(name: str) -> Encoder:
    """Returns the encoder `name`, as the submodule "encoder" of the model that calls this function.

    Example:
        >>> encoder, images = create_encoder("resnet18"), jnp.zeros((1, 64, 64, 3))
        >>> variables = encoder.init(jax.random.key(0), images, train=False)
        >>> [x.shape[1:] for x in encoder.apply(variables, images, train=False)]
        [(16, 16, 64), (8, 8, 128), (4, 4, 256), (2, 2, 512)]
    """
    return get_encoder_spec(name).module_class(name=MODULE_NAME)
