"""Operations that do not depend on the axis layout."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcan_jax.ops.cpu import common as cpu
from mcan_jax.ops.dispatch import make_replaceable, with_cpu_implementation
from mcan_jax.ops.reductions import NORM_EPSILON


@with_cpu_implementation(cpu.gelu)
def gelu(x: Array) -> Array:
    """Computes the exact GELU, x Φ(x). `jax.nn.gelu` defaults to the tanh approximation."""
    return jax.nn.gelu(x, approximate=False)


@make_replaceable
def softmax(x: Array) -> Array:
    """Computes the softmax over the last axis."""
    return jax.nn.softmax(x)


@make_replaceable
def log_softmax(x: Array) -> Array:
    """Computes the log-softmax over the last axis."""
    return jax.nn.log_softmax(x)


@with_cpu_implementation(cpu.standardize)
def standardise(x: Array, axes: tuple[int, ...], epsilon: float = NORM_EPSILON) -> Array:
    """Normalizes `x` to zero mean and unit variance over `axes`. The statistics are computed in float32."""
    x_float32 = x.astype(jnp.float32)
    centered = x_float32 - x_float32.mean(axes, keepdims=True)
    variance = (centered * centered).mean(axes, keepdims=True)
    return (centered * lax.rsqrt(variance + epsilon)).astype(x.dtype)
