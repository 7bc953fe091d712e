"""Adapts a user's NHWC block, which `model.skip_block` or `model.stage_block` names, to MCAN's NCHW arrays."""

import dataclasses
from typing import Any

import flax.linen as nn
from jax import Array

from lesion_io.errors import UserError
from mcan_jax import user_code
from mcan_jax.models.interface import has_call_argument
from mcan_jax.models.mcan.six_level_unet import Block


def create_custom_block(
    reference: str | type, features: int, *, train: bool, name: str, **fields: Any
) -> Block:
    """Instantiates a block inside a compact method.

    Args:
        reference: The linen module's class, or its name as `module:Class`.
        features: The channel count that the block must return. It gets this if it has a field `features`.
        train: Passed to the block's `__call__`, if that has a parameter `train`.
        name: The name of the block's variables.
        **fields: Other values, each of which the block gets if it has such a field.
    """
    is_reference = isinstance(reference, str) and user_code.is_reference(reference)
    block_class = user_code.load_reference(str(reference)) if is_reference else reference
    if not (isinstance(block_class, type) and issubclass(block_class, nn.Module)):
        raise UserError(f"'{reference}' is not a block. Name a subclass of flax.linen.Module, as module:Class.")
    declared_names = {field.name for field in dataclasses.fields(block_class)}
    values = {key: value for key, value in (fields | {"features": features}).items() if key in declared_names}
    try:
        block = block_class(**values, name=name)
    except TypeError as error:
        raise UserError(f"Each field of {reference} but `features` needs a default: {error}.") from error
    kwargs = {"train": train} if has_call_argument(block, "train") else {}

    def apply_block(x: Array) -> Array:
        x = x.transpose(0, 2, 3, 1)
        y, expected_shape = block(x, **kwargs), (*x.shape[:3], features)
        if (shape := getattr(y, "shape", ())) != expected_shape:
            raise UserError(
                f"As {name}, {reference} maps {list(x.shape)} to {list(shape)}, but must return "
                f"{list(expected_shape)}. A field `features` receives that channel count."
            )
        return y.transpose(0, 3, 1, 2).astype(x.dtype)

    return apply_block
