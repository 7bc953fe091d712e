"""Fused batch norm and activation, with a custom VJP that minimizes passes over the feature map."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.reductions import NORM_EPSILON

Activation = Callable[[Array], Array]
BatchNormOutputs = tuple[Array, Array, Array]  # The output, the mean and the variance.
BatchNormResiduals = tuple[Array, Array, Array, Array, Array]


def batch_norm(
    x: Array, scale: Array, bias: Array, *, activation: Activation, epsilon: float = NORM_EPSILON
) -> BatchNormOutputs:
    y, mean, variance = _batch_norm(x.reshape(-1, x.shape[-1]), scale, bias, activation, epsilon)
    return y.reshape(x.shape), mean, variance


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _batch_norm(
    x: Array, scale: Array, bias: Array, activation: Activation, epsilon: float
) -> BatchNormOutputs:
    return _batch_norm_fwd(x, scale, bias, activation, epsilon)[0]


def _batch_norm_fwd(
    x: Array, scale: Array, bias: Array, activation: Activation, epsilon: float
) -> tuple[BatchNormOutputs, BatchNormResiduals]:
    x = barrier(x)
    mean = x.mean(0)
    variance = jnp.maximum((x * x).mean(0) - mean**2, 0)
    inverse_std = lax.rsqrt(variance + epsilon)
    gain, offset = barrier((scale * inverse_std, bias - mean * scale * inverse_std))
    return (activation(x * gain + offset), mean, variance), (x, mean, inverse_std, gain, offset)


def _batch_norm_bwd(
    activation: Activation, _epsilon: float, residuals: BatchNormResiduals, gradients: BatchNormOutputs
) -> tuple[Array, Array, Array]:
    x, mean, inverse_std, gain, offset = barrier(residuals)
    _, activation_vjp = jax.vjp(activation, x * gain + offset)
    (gradient,) = barrier(activation_vjp(gradients[0]))
    bias_gradient = gradient.sum(0)
    scale_gradient = ((gradient * x).sum(0) - mean * bias_gradient) * inverse_std
    slope = -gain * inverse_std * scale_gradient / len(x)
    slope, intercept = barrier((slope, -gain * bias_gradient / len(x) - slope * mean))
    return gain * gradient + slope * x + intercept, scale_gradient, bias_gradient


_batch_norm.defvjp(_batch_norm_fwd, _batch_norm_bwd)
