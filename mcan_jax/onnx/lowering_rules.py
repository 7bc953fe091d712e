"""Lowers the JAX primitives that remain in the built-in models after `jaxpr_rewriting` to ONNX nodes.

A rule takes the builder, the equation with its static shapes, and the input names. It returns the output names.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mcan_jax.onnx.graph_builder import GraphBuilder
from mcan_jax.onnx.jaxpr_rewriting import TracedEquation
from mcan_jax.onnx.node_primitive import NODE_PRIMITIVE

ELEMENTWISE_OPS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "neg": "Neg",
    "max": "Max",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "exp": "Exp",
    "erf": "Erf",
    "logistic": "Sigmoid",
}
REDUCTION_OPS = {"reduce_sum": "ReduceSum", "reduce_min": "ReduceMin", "reduce_max": "ReduceMax"}


def lower_equation(builder: GraphBuilder, equation: TracedEquation, inputs: Sequence[str]) -> list[str]:
    """Adds the nodes for `equation`. Raises NotImplementedError if no rule supports it."""
    name = equation.primitive
    if name in ELEMENTWISE_OPS:
        return [builder.add_node(ELEMENTWISE_OPS[name], *inputs)]
    if name in REDUCTION_OPS:
        axes = builder.add_int64(equation.params["axes"])
        return [builder.add_node(REDUCTION_OPS[name], *inputs, axes, keepdims=0, noop_with_empty_axes=1)]
    _check_supported(name in LOWERING_RULES, equation)
    outputs = LOWERING_RULES[name](builder, equation, *inputs)
    return [outputs] if isinstance(outputs, str) else outputs


def _lower_node(builder: GraphBuilder, equation: TracedEquation, x: str, *other_inputs: str) -> str:
    inputs = [x]
    for name, aval in zip(other_inputs, equation.inputs[1:], strict=True):
        is_integer = np.issubdtype(aval.dtype, np.integer)
        inputs.append(builder.add_cast(name, np.int64) if is_integer else name)
    return builder.add_node(equation.params["op_type"], *inputs, **dict(equation.params["attributes"]))


def _lower_cast(builder: GraphBuilder, equation: TracedEquation, x: str) -> str:
    return builder.add_cast(x, equation.params["new_dtype"])


def _lower_rsqrt(builder: GraphBuilder, equation: TracedEquation, x: str) -> str:
    return builder.add_node("Reciprocal", builder.add_node("Sqrt", x))


def _lower_select(builder: GraphBuilder, equation: TracedEquation, condition: str, *cases: str) -> str:
    _check_supported(equation.x.dtype == bool, equation)
    if_false, if_true = cases
    return builder.add_node("Where", condition, if_true, if_false)


def _lower_transpose(builder: GraphBuilder, equation: TracedEquation, x: str) -> str:
    return builder.add_transpose(x, equation.params["permutation"])


def _lower_reshape(builder: GraphBuilder, equation: TracedEquation, x: str) -> str:
    _check_supported(equation.params["dimensions"] is None, equation)
    return builder.add_reshape(x, equation.outputs[0].shape)


def _lower_squeeze(builder: GraphBuilder, equation: TracedEquation, x: str) -> str:
    return builder.add_node("Squeeze", x, builder.add_int64(equation.params["dimensions"]))


def _lower_broadcast(builder: GraphBuilder, equation: TracedEquation, x: str) -> str:
    shape = equation.params["shape"]
    operand_sizes = dict(zip(equation.params["broadcast_dimensions"], equation.x.shape, strict=True))
    unsqueezed = builder.add_reshape(x, [operand_sizes.get(axis, 1) for axis in range(len(shape))])
    return builder.add_node("Expand", unsqueezed, builder.add_int64(shape))


def _lower_concatenate(builder: GraphBuilder, equation: TracedEquation, *operands: str) -> str:
    return builder.add_node("Concat", *operands, axis=equation.params["dimension"])


def _lower_split(builder: GraphBuilder, equation: TracedEquation, x: str) -> list[str]:
    axes, ends = builder.add_int64([equation.params["axis"]]), np.cumsum(equation.params["sizes"])
    bounds = zip(ends - equation.params["sizes"], ends, strict=True)
    return [
        builder.add_node("Slice", x, builder.add_int64([start]), builder.add_int64([end]), axes)
        for start, end in bounds
    ]


def _lower_unstack(builder: GraphBuilder, equation: TracedEquation, x: str) -> list[str]:
    indices = range(len(equation.outputs))
    return [
        builder.add_node("Gather", x, builder.add_int64(index), axis=equation.params["axis"])
        for index in indices
    ]


def _lower_slice(builder: GraphBuilder, equation: TracedEquation, x: str) -> str:
    starts, ends = equation.params["start_indices"], equation.params["limit_indices"]
    axes, strides = range(len(starts)), equation.params["strides"] or [1] * len(starts)
    return builder.add_node("Slice", x, *map(builder.add_int64, (starts, ends, axes, strides)))


def _lower_pad(builder: GraphBuilder, equation: TracedEquation, x: str, value: str) -> str:
    low, high, interior = zip(*equation.params["padding_config"], strict=True)
    _check_supported(not any(interior), equation)
    return builder.add_node("Pad", x, builder.add_int64(low + high), value)


def _lower_gather(builder: GraphBuilder, equation: TracedEquation, table: str, indices: str) -> str:
    """Supports only `table[:, indices]`, which is Swin's lookup of relative position biases."""
    dimension_numbers, shape = equation.params["dimension_numbers"], equation.x.shape
    is_lookup = (
        dimension_numbers.offset_dims,
        dimension_numbers.collapsed_slice_dims,
        dimension_numbers.start_index_map,
    ) == ((0,), (1,), (1,))
    _check_supported(is_lookup and equation.params["slice_sizes"] == (shape[0], 1), equation)
    return builder.add_node(
        "Gather", table, builder.add_reshape(indices, equation.inputs[1].shape[:-1]), axis=1
    )


def _lower_dot_general(builder: GraphBuilder, equation: TracedEquation, left: str, right: str) -> str:
    """Lowers any `dot_general` to a batched MatMul."""
    contracting, batch = equation.params["dimension_numbers"]
    matrices = []
    for operand_index, operand in enumerate((left, right)):
        shape = equation.inputs[operand_index].shape
        free_axes = [
            axis
            for axis in range(len(shape))
            if axis not in (*batch[operand_index], *contracting[operand_index])
        ]
        groups = (
            (batch[operand_index], free_axes, contracting[operand_index])
            if operand_index == 0
            else (batch[operand_index], contracting[operand_index], free_axes)
        )
        transposed = builder.add_transpose(operand, [axis for group in groups for axis in group])
        matrices.append(
            builder.add_reshape(transposed, [math.prod(shape[axis] for axis in group) for group in groups])
        )
    return builder.add_reshape(builder.add_node("MatMul", *matrices), equation.outputs[0].shape)


def _lower_conv(builder: GraphBuilder, equation: TracedEquation, x: str, kernel: str) -> str:
    params, dimension_numbers = equation.params, equation.params["dimension_numbers"]
    _check_supported(params["batch_group_count"] == 1, equation)
    x, kernel = (
        builder.add_transpose(x, dimension_numbers.lhs_spec),
        builder.add_transpose(kernel, dimension_numbers.rhs_spec),
    )
    pads = np.transpose(params["padding"])  # All the starts, then all the ends.
    if max(params["lhs_dilation"]) > 1:
        convolved = _lower_transposed_conv(builder, equation, x, kernel, pads)
    else:
        options = {"strides": params["window_strides"], "dilations": params["rhs_dilation"]}
        convolved = builder.add_node(
            "Conv", x, kernel, pads=pads.ravel().tolist(), group=params["feature_group_count"], **options
        )
    return builder.add_transpose(convolved, np.argsort(dimension_numbers.out_spec).tolist())


def _lower_transposed_conv(
    builder: GraphBuilder, equation: TracedEquation, x: str, kernel: str, pads: np.ndarray
) -> str:
    """JAX dilates and pads the input, whereas ConvTranspose takes a flipped kernel and crops the output."""
    params, kernel_shape = equation.params, equation.inputs[1].shape
    kernel_size = np.array([kernel_shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]])
    crops = kernel_size - 1 - pads
    has_default_options = (
        max(*params["window_strides"], *params["rhs_dilation"], params["feature_group_count"]) == 1
    )
    _check_supported(has_default_options and len(kernel_size) == 2 and crops.min() >= 0, equation)
    minus_ones, ends = builder.add_int64([-1, -1]), builder.add_int64((-kernel_size - 1).tolist())
    flipped_kernel = builder.add_node("Slice", kernel, minus_ones, ends, builder.add_int64([2, 3]), minus_ones)
    iohw_kernel = builder.add_transpose(flipped_kernel, (1, 0, 2, 3))
    return builder.add_node(
        "ConvTranspose", x, iohw_kernel, strides=params["lhs_dilation"], pads=crops.ravel().tolist()
    )


def _check_supported(is_supported: bool, equation: TracedEquation) -> None:
    if not is_supported:
        raise NotImplementedError(f"No lowering rule supports {equation.primitive} with these parameters.")


LOWERING_RULES: dict[str, Callable[..., str | list[str]]] = {
    NODE_PRIMITIVE.name: _lower_node,
    "convert_element_type": _lower_cast,
    "rsqrt": _lower_rsqrt,
    "select_n": _lower_select,
    "transpose": _lower_transpose,
    "reshape": _lower_reshape,
    "squeeze": _lower_squeeze,
    "broadcast_in_dim": _lower_broadcast,
    "concatenate": _lower_concatenate,
    "split": _lower_split,
    "unstack": _lower_unstack,
    "slice": _lower_slice,
    "pad": _lower_pad,
    "gather": _lower_gather,
    "dot_general": _lower_dot_general,
    "conv_general_dilated": _lower_conv,
}
