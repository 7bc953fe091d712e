"""Implementations of `mcan_jax.ops` in terms of ONNX operators that runtimes have fast kernels for."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcan_jax import ops
from mcan_jax.onnx.node_primitive import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, emit_node
from mcan_jax.ops import channels_first, channels_last, reductions
from mcan_jax.ops.cpu.channels_first import resampling


def gelu(x: Array) -> Array:
    """Uses the sequence of operations that ONNX Runtime fuses into one Gelu kernel."""
    return x * (jax.lax.erf(x / math.sqrt(2)) + 1) * 0.5


def softmax(x: Array) -> Array:
    return emit_node("Softmax", x)


def log_softmax(x: Array) -> Array:
    return emit_node("LogSoftmax", x)


def dynamic_conv(x: Array, kernels: Array, weights: Array | None) -> Array:
    """Convolves with all `kernels` at once, and mixes the outputs by `weights` in one MatMul."""
    batch, _, height, width = x.shape
    if weights is None:
        return jnp.concatenate(list(map(channels_first.conv, jnp.split(x, batch), kernels, strict=True)))
    if batch == 1:  # For a single image, mixing the kernels first halves the work.
        return channels_first.conv(x, jnp.tensordot(weights[0], kernels, 1))
    outputs = channels_first.conv(x, jnp.concatenate(list(kernels), -1)).reshape(batch, len(kernels), -1)
    mixed = emit_node("MatMul", weights[:, None], outputs, shape=(batch, 1, outputs.shape[2]))
    return mixed.reshape(batch, -1, height, width)


def pixelwise_dot(x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    """Uses a 1×1 convolution, which keeps `x` in the layout of the adjacent convolutions."""
    if x.ndim == 4:
        return channels_last.conv(x, kernel[None, None])
    return jax.lax.dot_general(x, kernel, *args, **kwargs)


def group_mean(x: Array, *, groups: int) -> Array:
    batch, channels, _, _ = x.shape
    means = x.reshape(batch, groups, -1).mean(-1)
    group_indices = np.arange(channels, dtype=np.int32)[:, None, None] // (channels // groups)
    return emit_node("Gather", means, group_indices, shape=(batch, channels, 1, 1), axis=1)


def standardize(x: Array, axes: tuple[int, ...], epsilon: float = ops.NORM_EPSILON) -> Array:
    if x.ndim == 4 and axes == (1, 2):
        return _apply_instance_norm(x.transpose(TO_CHANNELS_FIRST), epsilon).transpose(TO_CHANNELS_LAST)
    last_axes = tuple(range(-len(axes), 0))
    moved = jnp.moveaxis(x, axes, last_axes)
    ones = np.ones(moved.shape[-len(axes) :], x.dtype)
    normalized = emit_node("LayerNormalization", moved, ones, axis=-len(axes), epsilon=epsilon)
    return jnp.moveaxis(normalized, last_axes, axes)


def group_norm(x: Array, scale: Array, bias: Array, *, groups: int) -> Array:
    normalized = _apply_instance_norm(x.reshape(x.shape[0], groups, -1)).reshape(x.shape)
    # With a mean of 0 and a variance of 1, BatchNormalization is a single-pass affine transform.
    mean, variance = np.zeros(len(scale), x.dtype), np.ones(len(scale), x.dtype)
    return emit_node("BatchNormalization", normalized, scale, bias, mean, variance, epsilon=0.0)


def max_pool(x: Array) -> Array:
    batch, channels, height, width = x.shape
    shape = (batch, channels, height // 2, width // 2)
    return emit_node("MaxPool", x, shape=shape, kernel_shape=(2, 2), strides=(2, 2))


def max_pool_channels_last(x: Array) -> Array:
    return max_pool(x.transpose(TO_CHANNELS_FIRST)).transpose(TO_CHANNELS_LAST)


def average_rows(x: Array, *, window: int) -> Array:
    window_size = min(window, x.shape[-1])
    shape = (*x.shape[:-1], x.shape[-1] // window_size)
    return emit_node("AveragePool", x, shape=shape, kernel_shape=(1, window_size), strides=(1, window_size))


def upsample(x: Array) -> Array:
    rows, columns = (resampling.build_interpolation_matrix(size, 2 * size) for size in x.shape[2:])
    return _resize_with_matmul(x, jnp.asarray(rows.T), jnp.asarray(columns))


def upsample_channels_last(x: Array, factor: int) -> Array:
    batch, height, width, *channels = x.shape
    if not channels:
        rows, columns = (_build_interpolation_matrix(size, factor) for size in (height, width))
        return _resize_with_matmul(x, jnp.asarray(rows.T), jnp.asarray(columns))
    empty_roi, scales = np.zeros(0, np.float32), np.array([1, 1, factor, factor], np.float32)
    feature_maps, shape = x.transpose(TO_CHANNELS_FIRST), (batch, *channels, factor * height, factor * width)
    return emit_node("Resize", feature_maps, empty_roi, scales, shape=shape, mode="linear").transpose(
        TO_CHANNELS_LAST
    )


def _build_interpolation_matrix(length: int, factor: int) -> np.ndarray:
    """Returns the [length, factor × length] matrix of linear interpolation between pixel centers."""
    positions = np.clip((np.arange(factor * length) + 0.5) / factor - 0.5, 0, length - 1)
    return np.maximum(1 - np.abs(positions - np.arange(length)[:, None]), 0).astype(np.float32)


def _resize_with_matmul(x: Array, rows: Array, columns: Array) -> Array:
    """For feature maps with few channels, two MatMul nodes are faster than Resize."""
    return emit_node("MatMul", rows, x @ columns, shape=(*x.shape[:-2], rows.shape[0], columns.shape[1]))


def _apply_instance_norm(x: Array, epsilon: float = ops.NORM_EPSILON) -> Array:
    ones, zeros = np.ones(x.shape[1], x.dtype), np.zeros(x.shape[1], x.dtype)
    return emit_node("InstanceNormalization", x, ones, zeros, epsilon=epsilon)


ONNX_IMPLEMENTATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    ops.gelu: gelu,
    ops.softmax: softmax,
    ops.log_softmax: log_softmax,
    reductions.group_mean: group_mean,
    channels_first.dynamic_conv: dynamic_conv,
    channels_last.pixelwise_dot: pixelwise_dot,
    ops.standardise: standardize,
    channels_first.group_norm: group_norm,
    channels_first.max_pool: max_pool,
    channels_first.average_rows: average_rows,
    channels_first.upsample: upsample,
    channels_last.max_pool: max_pool_channels_last,
    channels_last.upsample: upsample_channels_last,
}
