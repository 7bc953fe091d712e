"""Runs built-in Flax layers with the CPU implementations, so that user models are fast without changes.

`nn.Conv`, `nn.ConvTranspose` and `nn.BatchNorm` are intercepted in their common configurations. Other
configurations and layers are unchanged.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from mcan_jax.ops.cpu.channels_last import convolution, depthwise, strided_convolution
from mcan_jax.ops.cpu.channels_last.batch_norm import batch_norm
from mcan_jax.ops.cpu.channels_last.strided_convolution import SpatialPadding


def intercept_layer(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    """An interceptor for `nn.intercept_methods`."""
    layer = context.module
    if context.method_name != "__call__" or layer.scope is None or layer.is_initializing():
        return method(*args, **kwargs)
    if type(layer) is nn.BatchNorm and _is_supported_batch_norm(layer, *args, **kwargs):
        return _apply_batch_norm(layer, *args, **kwargs)
    replacement = None
    if type(layer) is nn.Conv and not (layer.conv_general_dilated or layer.conv_general_dilated_cls):
        replacement = layer.copy(parent=None, name=None, conv_general_dilated=_conv_general_dilated)
    elif type(layer) is nn.ConvTranspose:
        replacement = _to_input_dilated_conv(layer)
    if replacement is None:
        return method(*args, **kwargs)
    return replacement.apply(layer.variables, *args, **kwargs)


def _is_supported_batch_norm(
    layer: nn.BatchNorm, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
) -> bool:
    is_training = not nn.merge_param("use_running_average", layer.use_running_average, use_running_average)
    is_float32 = x.dtype == layer.param_dtype == jnp.float32 and layer.dtype in (None, jnp.float32)
    has_default_reduction = layer.axis == -1 and layer.axis_name is None and mask is None
    return (
        is_training
        and is_float32
        and has_default_reduction
        and layer.use_scale
        and layer.use_bias
        and layer.use_fast_variance
    )


def _apply_batch_norm(layer: nn.BatchNorm, x: Array, *_: Any, **__: Any) -> Array:
    variables = nn.unbox(layer.variables)
    scale, bias = variables["params"]["scale"], variables["params"]["bias"]
    y, mean, variance = batch_norm(x, scale, bias, activation=lambda y: y, epsilon=layer.epsilon)
    for name, value in (("mean", mean), ("var", variance)):
        running = variables["batch_stats"][name]
        layer.put_variable("batch_stats", name, layer.momentum * running + (1 - layer.momentum) * value)
    return y


def _to_input_dilated_conv(layer: nn.ConvTranspose) -> nn.Conv | None:
    """Returns the `nn.Conv` with input dilation that is equivalent to `layer`, or None if it is unsupported."""
    kernel_size, strides = layer.kernel_size, layer.strides
    is_unsupported = layer.transpose_kernel or layer.kernel_dilation or layer.preferred_element_type
    if is_unsupported or isinstance(kernel_size, int) or not strides or layer.padding not in ("SAME", "VALID"):
        return None
    if isinstance(strides, int):
        strides = [strides] * len(kernel_size)

    def compute_padding(size: int, stride: int) -> tuple[int, int]:
        """Returns the padding that `lax.conv_transpose` applies to one axis."""
        if layer.padding == "VALID":
            return size - 1, max(size, stride) - 1
        low = min(size - 1, (size + stride - 1) // 2)
        return low, size + stride - 2 - low

    return nn.Conv(
        layer.features,
        kernel_size,
        padding=list(map(compute_padding, kernel_size, strides, strict=True)),
        input_dilation=strides,
        use_bias=layer.use_bias,
        mask=layer.mask,
        dtype=layer.dtype,
        precision=layer.precision,
        promote_dtype=layer.promote_dtype,
        conv_general_dilated=_conv_general_dilated,
        parent=None,
    )


def _conv_general_dilated(
    x: Array, kernel: Array, strides: Sequence[int], padding: Any, **kwargs: Any
) -> Array:
    """Replaces `lax.conv_general_dilated` for the arguments that `nn.Conv` passes."""
    fallback = functools.partial(lax.conv_general_dilated, x, kernel, strides, padding, **kwargs)
    if x.ndim != 4 or x.dtype != jnp.float32 or max(kwargs["rhs_dilation"]) > 1 or strides[0] != strides[1]:
        return fallback()
    (height, width), stride, groups = kernel.shape[:2], strides[0], kwargs["feature_group_count"]
    if max(kwargs["lhs_dilation"]) > 1:
        if stride > 1 or groups > 1 or isinstance(padding, str):
            return fallback()
        return strided_convolution.input_dilated_conv(x, kernel, kwargs["lhs_dilation"], padding)

    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], (height, width), strides, padding)
    if height % 2 == 0 or width % 2 == 0:
        return fallback()
    if groups == 1:
        return _convolve_with_padding(convolution.conv, x, kernel, stride, padding)
    if groups == x.shape[-1] == kernel.shape[-1] and height == width >= stride:
        return _convolve_with_padding(depthwise.depthwise_conv, x, kernel, stride, padding)
    return fallback()


def _convolve_with_padding(
    conv: Callable[..., Array], x: Array, kernel: Array, stride: int, padding: SpatialPadding
) -> Array:
    """Emulates any `padding` with a `conv` that pads by kernel_size // 2: pads the input, crops the output."""
    radii = [size // 2 for size in kernel.shape[:2]]
    if list(map(tuple, padding)) == [(radius, radius) for radius in radii]:
        return conv(x, kernel, stride=stride)
    input_padding, output_slices = [], []
    for length, radius, (low, high) in zip(x.shape[1:3], radii, padding, strict=True):
        start, output_length = -(-radius // stride), (low + length + high - 2 * radius - 1) // stride + 1
        input_padding.append((low + start * stride - radius, high, 0))
        output_slices.append(slice(start, start + output_length))
    padded = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *input_padding, (0, 0, 0)])
    return conv(padded, kernel, stride=stride)[:, *output_slices]
