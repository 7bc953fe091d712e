"""Builds an ONNX graph with dynamic shapes and control flow from Python expressions.

    with trace_graph() as nodes:
        total = call("ReduceSum", Value("x") * 2.0, keepdims=0)

A Python operand becomes a constant: float32 for a float, int64 for an int. ONNX does not promote types, so a
float tensor needs `2.0`, and not `2`.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper


@dataclasses.dataclass(frozen=True)
class _Scope:
    nodes: list[onnx.NodeProto]
    name_counter: Iterator[int]  # Shared with the enclosing scopes, whose names a subgraph must not reuse.


_scope: contextvars.ContextVar[_Scope] = contextvars.ContextVar("scope")


def _define_operator(op_type: str) -> Callable[..., Value]:
    return lambda *operands: call(op_type, *operands)


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor in the graph. The operators broadcast as NumPy's do."""

    name: str

    __add__, __sub__, __mul__, __truediv__, __neg__ = map(_define_operator, ("Add", "Sub", "Mul", "Div", "Neg"))
    __and__, __or__, __invert__ = map(_define_operator, ("And", "Or", "Not"))
    __lt__, __gt__, __ge__ = map(_define_operator, ("Less", "Greater", "GreaterOrEqual"))

    def astype(self, dtype: type) -> Value:
        return call("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> Value:
        return call("Reshape", self, shape)

    def take(self, indices: Any, axis: int = 0) -> Value:
        return call("Gather", self, indices, axis=axis)

    def compress(self, condition: Value) -> Value:
        """Returns the entries of the first axis at which `condition` is true."""
        return call("Compress", self, condition, axis=0)

    def slice(self, start: int, end: int, axis: int = 0) -> Value:
        return call("Slice", self, [start], [end], [axis])

    def reduce(self, reduction: str, *axes: int) -> Value:
        """Applies "Sum", "Mean", "Min" or "Max" over `axes`, or over all axes if there are none."""
        return call(f"Reduce{reduction}", self, *([axes] if axes else []), keepdims=0)

    def count_true(self) -> Value:
        """Returns the number of true entries, as float32."""
        return self.astype(np.float32).reduce("Sum")

    def get_length(self) -> Value:
        return call("Shape", self).take(0)


@contextlib.contextmanager
def trace_graph() -> Iterator[list[onnx.NodeProto]]:
    """Collects the nodes that are added inside the context."""
    parent = _scope.get(None)
    with _scope.set(scope := _Scope([], parent.name_counter if parent else itertools.count())):
        yield scope.nodes
    for node in scope.nodes:  # The optimizer of ONNX Runtime 1.20 fails on unnamed nodes.
        node.name = node.output[0]


def call(op_type: str, *inputs: Any, **attributes: Any) -> Value:
    """Adds a node of the standard operator `op_type`, and returns its only output."""
    return call_multiple(op_type, *inputs, output_count=1, **attributes)[0]


def call_multiple(op_type: str, *inputs: Any, output_count: int, **attributes: Any) -> list[Value]:
    input_names = [to_value(each).name for each in inputs]
    output_names = [_create_name() for _ in range(output_count)]
    _scope.get().nodes.append(helper.make_node(op_type, input_names, output_names, **attributes))
    return list(map(Value, output_names))


def to_value(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    array = np.asarray(operand)
    tensor = onnx.numpy_helper.from_array(array.astype(np.float32) if array.dtype == float else array)
    return call("Constant", value=tensor)


def add_output(name: str, value: Value) -> None:
    _scope.get().nodes.append(helper.make_node("Identity", [value.name], [name]))


def inline_graph(graph: onnx.GraphProto, inputs: dict[str, Value]) -> list[Value]:
    """Adds a copy of `graph`, with its weights, and returns its outputs."""
    prefix, nodes = f"{_create_name()}_", _scope.get().nodes
    graph = onnx.compose.add_prefix_graph(graph, prefix)
    for name, value in inputs.items():
        add_output(prefix + name, value)
    # ONNX Runtime prepacks only the weights that are in the same subgraph as their operator.
    nodes.extend(helper.make_node("Constant", [], [each.name], value=each) for each in graph.initializer)
    nodes.extend(graph.node)
    return [Value(output.name) for output in graph.output]


def add_branch(
    condition: Value, if_true: Callable[[], Sequence[Any]], if_false: Callable[[], Sequence[Any]]
) -> list[Value]:
    """Adds an If node, which runs only one of the two functions' nodes."""
    then_branch, else_branch = _trace_subgraph(if_true, []), _trace_subgraph(if_false, [])
    output_count = len(then_branch.output)
    return call_multiple(
        "If", condition, output_count=output_count, then_branch=then_branch, else_branch=else_branch
    )


def add_loop(max_count: Any, body: Callable[..., Sequence[Any]], *initial_state: Value) -> list[Value]:
    """Adds a Loop node.

    Args:
        max_count: The maximum number of iterations.
        body: Maps the iteration's index and the state to whether to continue, the next state, and any outputs.
        *initial_state: The state before the first iteration.

    Returns:
        The final state, and then each output, stacked over the iterations.
    """
    index, condition = (
        helper.make_tensor_value_info(_create_name(), element_type, [])
        for element_type in (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
    )
    state = [helper.make_empty_tensor_value_info(_create_name()) for _ in initial_state]
    subgraph = _trace_subgraph(
        lambda: body(*(Value(each.name) for each in (index, *state))), [index, condition, *state]
    )
    output_count = len(subgraph.output) - 1
    return call_multiple("Loop", max_count, True, *initial_state, output_count=output_count, body=subgraph)


def _trace_subgraph(
    function: Callable[[], Sequence[Any]], inputs: list[onnx.ValueInfoProto]
) -> onnx.GraphProto:
    with trace_graph() as nodes:
        outputs = [call("Identity", each) for each in function()]  # A subgraph must compute its own outputs.
    output_infos = [helper.make_empty_tensor_value_info(output.name) for output in outputs]
    return helper.make_graph(nodes, _create_name(), inputs, output_infos)


def _create_name() -> str:
    return f"t{next(_scope.get().name_counter)}"
