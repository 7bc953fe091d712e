"""Builds the Flax module that a config describes. It is separate from `fields`, which must not import JAX."""

import flax.linen as nn
from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax.config.fields import flatten_config
from mcan_jax.models import interface, registry
from mcan_jax.runtime import devices


def build_model(config: ConfigDict) -> nn.Module:
    """Instantiates `config.model`. A dtype of "auto" is resolved for the current devices."""
    options = flatten_config(config.model)
    name = options.pop("name")
    if options.get("dtype") == "auto":
        options["dtype"] = "bfloat16" if devices.has_native_bfloat16() else "float32"
    try:
        model = registry.get_model_class(name)(**options)
    except TypeError as error:
        raise UserError(f"{name} does not accept the fields under config.model: {error}.") from error
    if not interface.has_call_argument(model, "train"):
        raise UserError(f"{name} must define __call__(self, images, train), with those parameter names.")
    return model
