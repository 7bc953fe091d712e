"""CPU implementations that do not depend on the axis layout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.reductions import NORM_EPSILON


def find_unroll_factor(length: int, *, limit: int) -> int:
    """Returns the largest divisor of `length` that is at most `limit`."""
    return max(factor for factor in range(1, limit + 1) if length % factor == 0)


def shift(x: Array, distance: int, *, axis: int) -> Array:
    """Shifts `x` by `distance` toward higher indices of `axis`, filling with zeros."""
    padding = [(distance, -distance, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), padding)


@jax.custom_vjp
def gelu(x: Array) -> Array:
    return barrier(x * _compute_normal_cdf(x))


def _gelu_fwd(x: Array) -> tuple[Array, Array]:
    x = barrier(x)
    return gelu(x), x


def _gelu_bwd(x: Array, gradient: Array) -> tuple[Array]:
    x = barrier(x)  # The barrier makes XLA recompute Φ(x) instead of saving it as a residual.
    return (barrier(gradient * (_compute_normal_cdf(x) + x * jnp.exp(-0.5 * x * x) * (2 * np.pi) ** -0.5)),)


gelu.defvjp(_gelu_fwd, _gelu_bwd)


def _compute_normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * lax.erf(x * 0.5**0.5)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def standardize(x: Array, axes: tuple[int, ...], epsilon: float = NORM_EPSILON) -> Array:
    return _standardize_fwd(x, axes, epsilon)[0]


def _standardize_fwd(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, tuple[Array, Array]]:
    x_float32 = x.astype(jnp.float32)
    mean, mean_square = x_float32.mean(axes, keepdims=True), (x_float32**2).mean(axes, keepdims=True)
    inverse_std = lax.rsqrt(jnp.maximum(mean_square - mean**2, 0) + epsilon)
    y = ((x_float32 - mean) * inverse_std).astype(x.dtype)
    return y, (y, inverse_std)


def _standardize_bwd(
    axes: tuple[int, ...], _epsilon: float, residuals: tuple[Array, Array], gradient: Array
) -> tuple[Array]:
    # Expressed in terms of the output, so that the input is not a residual.
    y, inverse_std = residuals
    mean, slope = (values.mean(axes, keepdims=True, dtype=jnp.float32) for values in (gradient, gradient * y))
    return ((inverse_std * (gradient - mean - y * slope)).astype(y.dtype),)


standardize.defvjp(_standardize_fwd, _standardize_bwd)
