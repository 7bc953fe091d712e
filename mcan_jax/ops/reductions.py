"""Reductions and the normalization epsilon, used by both the reference and the CPU implementations."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from mcan_jax.ops.dispatch import make_replaceable

NORM_EPSILON = 1e-5  # PyTorch's default. Flax's layer and group norms use 1e-6.


@jax.custom_jvp
def reduce_maximum(*arrays: Array) -> Array:
    """Returns the elementwise maximum. In a tie, the first array gets the gradient, as in PyTorch's pooling."""
    return functools.reduce(jnp.maximum, arrays)


@reduce_maximum.defjvp
def _reduce_maximum_jvp(arrays: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    maximum, tangent = arrays[0], tangents[0]
    for other, other_tangent in zip(arrays[1:], tangents[1:], strict=True):
        is_maximum = maximum >= other
        maximum, tangent = jnp.where(is_maximum, maximum, other), jnp.where(is_maximum, tangent, other_tangent)
    return maximum, tangent


@make_replaceable
def group_mean(x: Array, *, groups: int) -> Array:
    """Returns the mean of each channel group of NCHW `x`, repeated per channel: [batch, channels, 1, 1]."""
    means = x.reshape(x.shape[0], groups, -1).mean(-1)
    return jnp.repeat(means, x.shape[1] // groups, axis=1)[..., None, None]
