"""Resolves `config.model.name` to a model class. Importing this module does not import JAX."""

import dataclasses
from typing import Any

from lesion_io.errors import UserError
from mcan_jax import user_code

# References instead of classes, so that each is imported on first use.
MODELS = {
    "mcan": "mcan_jax.models.mcan:MCAN",
    "scsonet": "mcan_jax.models.scsonet:SCSONet",
    "malunet": "mcan_jax.models.malunet:MALUNet",
    "ege_unet": "mcan_jax.models.ege_unet:EGEUNet",
    "lcaunet": "mcan_jax.models.lcaunet:LCAUnet",
    "mobile_unet": "mcan_jax.models.mobile_unet:MobileUNet",
    "encoder_unet": "mcan_jax.models.encoder_unet:EncoderUNet",
    "unet": "mcan_jax.models.unet:UNet",
    "attention_unet": "mcan_jax.models.unet:AttentionUNet",
}
FLAX_FIELDS = ("name", "parent")


def get_model_class(name: str) -> type[Any]:
    """Imports and returns the linen class for `name`, a key of `MODELS` or a `module:Class` reference."""
    import flax.linen as nn  # Lazy, so that reading a stored config does not import JAX.

    if name not in MODELS and not user_code.is_reference(name):
        raise UserError(f"Unknown model '{name}'. Use module:Class, or one of: {', '.join(MODELS)}.")
    model_class = user_code.load_reference(MODELS.get(name, name))
    if user_code.is_nnx_class(model_class):
        from mcan_jax.models.nnx_adapter import create_linen_class

        return create_linen_class(model_class)
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise UserError(f"{name} is not a model. It must be a subclass of flax.linen.Module or nnx.Module.")
    return model_class


def get_model_defaults(name: str) -> dict[str, Any]:
    """Returns the default of each field of the model `name` that a config can store."""
    defaults = {}
    for field in dataclasses.fields(get_model_class(name)):
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise UserError(f"The field '{field.name}' of {name} needs a default, which a config can override.")
        if field.init and field.name not in FLAX_FIELDS and _is_config_value(field.default):
            defaults[field.name] = field.default
    return defaults


def _is_config_value(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, bool | int | float | str) for item in items)
