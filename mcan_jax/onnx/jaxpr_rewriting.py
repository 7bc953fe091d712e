"""Rewrites a jaxpr, substituting one ONNX node for each equation that would be lowered to many.

A rule returns None for a case that it does not support, and that equation is then left unchanged.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal

from mcan_jax.onnx.node_primitive import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, emit_node

# Maps the name of a jitted activation function to its ONNX operator and attributes.
ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "relu": ("Relu", {}),
    "softplus": ("Softplus", {}),
    "hard_silu": ("HardSwish", {}),
    "hard_sigmoid": ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
}


class TracedEquation(NamedTuple):
    primitive: str
    params: dict[str, Any]
    inputs: list[Any]
    outputs: list[Any]  # Abstract values, with only a shape and a dtype.
    producer: TracedEquation | None  # The equation that produced the first input.

    @property
    def x(self) -> Array:
        return self.inputs[0]

    def replace_with_node(self, op_type: str, *inputs: Any, **attributes: Any) -> list[Array]:
        (output,) = self.outputs
        return [emit_node(op_type, *inputs, shape=output.shape, dtype=output.dtype, **attributes)]


def rewrite_jaxpr(jaxpr: ClosedJaxpr, inputs: Sequence[Array]) -> list[Array]:
    """Evaluates `jaxpr` on `inputs` with the rewrite rules applied. Must be called during tracing."""
    values: dict[Any, Any] = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))
    values.update(zip(jaxpr.jaxpr.invars, inputs, strict=True))
    producers: dict[int, TracedEquation] = {}

    def read_values(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    for eqn in jaxpr.jaxpr.eqns:
        primitive, params, operands = eqn.primitive, eqn.params, read_values(eqn.invars)
        producer = producers.get(id(eqn.invars[0])) if operands else None
        equation = TracedEquation(
            primitive.name, params, operands, [value.aval for value in eqn.outvars], producer
        )
        outputs = REWRITE_RULES[equation.primitive](equation) if equation.primitive in REWRITE_RULES else None
        if outputs is None:
            result = primitive.bind(*operands, **primitive.get_bind_params(params))
            outputs = result if primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, outputs, strict=True))
        producers.update(dict.fromkeys(map(id, eqn.outvars), equation))
    return read_values(jaxpr.jaxpr.outvars)


def _rewrite_jit(equation: TracedEquation) -> list[Array]:
    name, dtype = equation.params["name"], equation.outputs[0].dtype if equation.outputs else None
    if dtype == np.float32:
        if name in ACTIVATIONS and len(equation.inputs) == 1:
            op_type, attributes = ACTIVATIONS[name]
            return equation.replace_with_node(op_type, equation.x, **attributes)
        if (
            name == "leaky_relu"
            and len(equation.inputs) == 2
            and not isinstance(equation.inputs[1], jax.core.Tracer)
        ):
            return equation.replace_with_node("LeakyRelu", equation.x, alpha=float(equation.inputs[1]))
        is_clip = name == "clip" and [np.shape(limit) for limit in equation.inputs[1:]] == [(), ()]
        if is_clip or name == "_where":
            operands = (lax.convert_element_type(value, dtype) for value in equation.inputs[1:])
            first = lax.convert_element_type(equation.x, dtype if is_clip else bool)
            return equation.replace_with_node("Clip" if is_clip else "Where", first, *operands)
    return rewrite_jaxpr(equation.params["jaxpr"], equation.inputs)


def _inline_custom_derivative(equation: TracedEquation) -> list[Array]:
    return rewrite_jaxpr(equation.params["call_jaxpr"], equation.inputs)


def _rewrite_mean(equation: TracedEquation) -> list[Array] | None:
    reduction, count = equation.producer, equation.inputs[1]
    if (
        not reduction
        or reduction.primitive != "reduce_sum"
        or isinstance(count, jax.core.Tracer)
        or np.shape(count)
    ):
        return None
    axes = reduction.params["axes"]
    if not axes or count != np.prod([reduction.x.shape[axis] for axis in axes]):
        return None
    if count == 1:
        return equation.replace_with_node("Squeeze", reduction.x, _to_int32(axes))
    if reduction.x.ndim == 4 and axes == (2, 3):
        return equation.replace_with_node(
            "Flatten", emit_node("GlobalAveragePool", reduction.x, shape=(*reduction.x.shape[:2], 1, 1))
        )
    return equation.replace_with_node("ReduceMean", reduction.x, _to_int32(axes), keepdims=0)


def _rewrite_channel_subtraction(equation: TracedEquation) -> list[Array] | None:
    """Rewrites batch norm's `x - mean` as an addition, which folds into the preceding convolution."""
    x, other = equation.inputs
    if np.ndim(x) != 4 or np.shape(other)[:3] != (1, 1, 1) or x.dtype != np.float32:
        return None
    return [lax.add(x, lax.neg(other))]


def _rewrite_dense(equation: TracedEquation) -> list[Array] | None:
    x, kernel = equation.inputs
    dense_dimension_numbers = (((x.ndim - 1,), (0,)), ((), ()))
    if (
        kernel.ndim != 2
        or equation.params["dimension_numbers"] != dense_dimension_numbers
        or x.dtype != np.float32
    ):
        return None
    return equation.replace_with_node("MatMul", x, kernel)


def _rewrite_broadcast(equation: TracedEquation) -> list[Array] | None:
    shape = equation.params["shape"]
    operand_sizes = dict(zip(equation.params["broadcast_dimensions"], np.shape(equation.x), strict=True))
    new_axes = [axis for axis in range(len(shape)) if axis not in operand_sizes]
    if not (operand_sizes and new_axes) or any(
        size != operand_sizes.get(axis, 1) for axis, size in enumerate(shape)
    ):
        return None
    if new_axes == [1, 2] and len(shape) == 4:  # A channel gate. The transpose cancels the feature map's.
        gate = emit_node("Unsqueeze", equation.x, _to_int32([2, 3]), shape=(*equation.x.shape, 1, 1))
        return [lax.transpose(gate, TO_CHANNELS_LAST)]
    return equation.replace_with_node("Unsqueeze", equation.x, _to_int32(new_axes))


def _rewrite_single_channel_conv(equation: TracedEquation) -> list[Array] | None:
    """Rewrites a 1×1 convolution to one channel as MatMul. Conv would compute a whole block of channels."""
    (x, kernel), dimension_numbers = equation.inputs, equation.params["dimension_numbers"]
    is_channels_first = dimension_numbers.lhs_spec == dimension_numbers.out_spec == (0, 1, 2, 3)
    if not is_channels_first or kernel.size != x.shape[1] or equation.outputs[0].shape[1:] != (1, *x.shape[2:]):
        return None
    batch, channels, height, width = x.shape
    pixels = emit_node(
        "Reshape", x, _to_int32([-1, channels, height * width]), shape=(batch, channels, height * width)
    )
    product = emit_node("MatMul", lax.reshape(kernel, (1, channels)), pixels, shape=(batch, 1, height * width))
    return equation.replace_with_node("Reshape", product, _to_int32([-1, 1, height, width]))


def _rewrite_slice(equation: TracedEquation) -> list[Array] | None:
    starts, ends = equation.params["start_indices"], equation.params["limit_indices"]
    axes = [axis for axis, size in enumerate(equation.x.shape) if size != equation.outputs[0].shape[axis]]
    has_strides = max(equation.params["strides"] or [1]) > 1
    if not axes or has_strides:
        return None
    starts, ends = (_to_int32([bounds[axis] for axis in axes]) for bounds in (starts, ends))
    return equation.replace_with_node("Slice", equation.x, starts, ends, _to_int32(axes))


def _rewrite_gather(equation: TracedEquation) -> list[Array] | None:
    """Rewrites indexing with a scalar along one axis, as in `x[:, 0]`."""
    (x, index), axes = equation.inputs, equation.params["dimension_numbers"].start_index_map
    remaining_shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    is_collapsed = equation.params["dimension_numbers"].collapsed_slice_dims == axes
    if index.shape != (1,) or not is_collapsed or equation.outputs[0].shape != remaining_shape:
        return None
    if x.ndim == 4 and axes == (3,):  # Selects a channel. The transpose cancels the convolution's.
        x, axes = lax.transpose(x, TO_CHANNELS_FIRST), (1,)
    if x.shape[axes[0]] == 1:
        return equation.replace_with_node("Squeeze", x, _to_int32(axes))
    return equation.replace_with_node("Gather", x, lax.squeeze(index, [0]), axis=axes[0])


def _rewrite_flip(equation: TracedEquation) -> list[Array]:
    axes = equation.params["dimensions"]
    if not axes:
        return [equation.x]
    minus_ones, ends = np.full(len(axes), -1, np.int32), np.full(len(axes), -(2**31), np.int32)
    return equation.replace_with_node("Slice", equation.x, minus_ones, ends, _to_int32(axes), minus_ones)


def _rewrite_pool(equation: TracedEquation) -> list[Array] | None:
    """Rewrites Flax's `max_pool` and `avg_pool`. ONNX pools only over the last axes."""
    window, strides, padding = (
        equation.params[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    is_dilated = max(*equation.params["base_dilation"], *equation.params["window_dilation"]) > 1
    if len(window) != 4 or is_dilated or {window[0], window[3], strides[0], strides[3]} != {1}:
        return None
    batch, height, width, channels = equation.outputs[0].shape
    (top, bottom), (left, right) = padding[1:3]
    options = {"kernel_shape": window[1:3], "strides": strides[1:3], "pads": (top, left, bottom, right)}
    feature_maps, shape = lax.transpose(equation.x, TO_CHANNELS_FIRST), (batch, channels, height, width)
    if equation.primitive == "reduce_window_max":
        pooled = emit_node("MaxPool", feature_maps, shape=shape, **options)
    else:
        means = emit_node("AveragePool", feature_maps, shape=shape, count_include_pad=1, **options)
        pooled = lax.mul(means, np.float32(window[1] * window[2]))
    return [lax.transpose(pooled, TO_CHANNELS_LAST)]


def _to_int32(values: Sequence[int] | int) -> np.ndarray:
    return np.array(values, np.int32)


REWRITE_RULES: dict[str, Callable[[TracedEquation], list[Array] | None]] = {
    "jit": _rewrite_jit,
    "custom_jvp_call": _inline_custom_derivative,
    "custom_vjp_call": _inline_custom_derivative,
    "div": _rewrite_mean,
    "sub": _rewrite_channel_subtraction,
    "dot_general": _rewrite_dense,
    "broadcast_in_dim": _rewrite_broadcast,
    "conv_general_dilated": _rewrite_single_channel_conv,
    "slice": _rewrite_slice,
    "gather": _rewrite_gather,
    "rev": _rewrite_flip,
    "reduce_window_max": _rewrite_pool,
    "reduce_window_sum": _rewrite_pool,
}
