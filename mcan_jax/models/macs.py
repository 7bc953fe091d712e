"""Counts the multiply-accumulates (MACs) of any Flax model from its jaxpr."""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from mcan_jax import ops


def count(model: nn.Module, variables: Mapping[str, Any], *, image_size: int) -> int:
    """Counts the MACs of the convolutions and matrix products in the forward pass of one image.

    As in PyTorch's FLOP counter, resizing is not counted. JAX implements it as products with constant
    matrices, so those products are excluded.

    Args:
        model: A linen module that takes images and `train`.
        variables: The model's variables, or their shapes.
        image_size: The height and width of the image.

    Returns:
        The MAC count. A `while_loop` body counts once, and a `cond` counts as its most expensive branch.

    Example:
        >>> model = UNet(width=8)
        >>> variables = model.init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)), train=False)
        >>> print(f"{macs.count(model, variables, image_size=256) / 1e9:.2f} G")
        0.77 G
    """
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    with ops.forms_for("reference"):
        traced = jax.make_jaxpr(lambda *inputs: model.apply(*inputs, train=False))(variables, images)
    return _count_jaxpr_macs(traced.jaxpr)


def _count_jaxpr_macs(jaxpr: Jaxpr) -> int:
    total = 0
    input_dependent = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        is_input_dependent = [isinstance(var, Var) and var in input_dependent for var in equation.invars]
        if any(is_input_dependent):
            input_dependent.update(equation.outvars)
        if equation.primitive.name == "conv_general_dilated":
            total += _count_conv_macs(equation)
        elif equation.primitive.name == "dot_general" and all(is_input_dependent):
            total += _count_dot_macs(equation)
        else:
            nested = max(map(_count_jaxpr_macs, jaxprs_in_params(equation.params)), default=0)
            total += nested * equation.params["length"] if equation.primitive.name == "scan" else nested
    return total


def _count_conv_macs(equation: JaxprEqn) -> int:
    input_shape, kernel_shape, output_shape = _get_shapes(equation)
    layout = equation.params["dimension_numbers"]
    # A transposed convolution applies its kernel once per input pixel, and others once per output pixel.
    if max(equation.params["lhs_dilation"], default=1) > 1:
        pixel_count = math.prod(input_shape) // input_shape[layout.lhs_spec[1]]
    else:
        pixel_count = math.prod(output_shape) // output_shape[layout.out_spec[1]]
    return pixel_count * math.prod(kernel_shape)


def _count_dot_macs(equation: JaxprEqn) -> int:
    lhs_shape, _, output_shape = _get_shapes(equation)
    (contracting_axes, _), _ = equation.params["dimension_numbers"]
    return math.prod(output_shape) * math.prod(lhs_shape[axis] for axis in contracting_axes)


def _get_shapes(equation: JaxprEqn) -> list[tuple[int, ...]]:
    """Returns the shapes of the inputs of `equation`, followed by those of its outputs."""
    values: list[Any] = [*equation.invars, *equation.outvars]
    return [value.aval.shape for value in values]
