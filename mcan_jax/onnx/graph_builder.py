"""Accumulates the nodes and constants of an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from jax.typing import ArrayLike


class GraphBuilder:
    """Each `add_*` method returns the name of the value that it adds."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._transposes: dict[str, tuple[str, list[int]]] = {}  # Output name to input name and permutation.

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def add_constant(self, value: ArrayLike) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_int64(self, values: Sequence[int] | int) -> str:
        """Adds an int64 constant, the type that ONNX requires for shapes, axes and indices."""
        return self.add_constant(np.array(values, np.int64))

    def add_cast(self, x: str, dtype: Any) -> str:
        return self.add_node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.add_node("Reshape", x, self.add_int64(shape))

    def add_transpose(self, x: str, permutation: Sequence[int]) -> str:
        """Merges consecutive transposes, which ONNX Runtime might separate to compute in a slower layout."""
        source, previous_permutation = self._transposes.get(x, (x, range(len(permutation))))
        composed = [previous_permutation[axis] for axis in permutation]
        if composed == sorted(composed):
            return source
        name = self.add_node("Transpose", source, perm=composed)
        self._transposes[name] = source, composed
        return name

    def remove_dead_nodes(self, outputs: Sequence[str]) -> None:
        """Removes the nodes that none of `outputs` depends on."""
        live_values, live_nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.output[0] in live_values:
                live_values.update(node.input)
                live_nodes.append(node)
        self.nodes = live_nodes[::-1]
