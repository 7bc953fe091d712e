"""A JAX primitive that represents one ONNX node."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.typing import ArrayLike

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)  # ONNX operators use the NCHW layout.
NODE_PRIMITIVE = Primitive("mcan_onnx_node")
NODE_PRIMITIVE.def_abstract_eval(lambda *inputs, shape, dtype, **params: jax.core.ShapedArray(shape, dtype))


def emit_node(
    op_type: str,
    x: Array,
    *inputs: ArrayLike,
    shape: Sequence[Any] | None = None,
    dtype: Any = None,
    **attributes: Any,
) -> Array:
    """Returns the output of an ONNX operator. JAX can trace it, but cannot execute it.

    Args:
        op_type: The operator's name in the ONNX standard.
        x: The first input.
        *inputs: The other inputs. Integer inputs are cast to int64, which ONNX requires for shapes and axes.
        shape: The output shape. The default is that of `x`.
        dtype: The output dtype. The default is that of `x`.
        **attributes: The operator's attributes, with tuples in place of lists.

    Example:
        >>> pooled = emit_node("MaxPool", x, shape=(batch, 8, 4, 4), kernel_shape=(2, 2), strides=(2, 2))
    """
    shape = x.shape if shape is None else tuple(shape)
    return NODE_PRIMITIVE.bind(
        x, *inputs, op_type=op_type, shape=shape, dtype=dtype or x.dtype, attributes=tuple(attributes.items())
    )
