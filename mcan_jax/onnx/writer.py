"""Converts a JAX function with static shapes to an ONNX graph, without compiling it.

It supports the primitives of the built-in models. The export of a user-defined model uses jax2onnx instead,
which starts more slowly and monkey-patches JAX while it runs.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from jax.extend.core import ClosedJaxpr, Literal
from jax.interpreters import partial_eval

from mcan_jax import ops
from mcan_jax.onnx import lowering_rules, onnx_runtime
from mcan_jax.onnx.graph_builder import GraphBuilder
from mcan_jax.onnx.jaxpr_rewriting import TracedEquation, rewrite_jaxpr
from mcan_jax.onnx.op_implementations import ONNX_IMPLEMENTATIONS

OPSET = 18


def convert_to_onnx(
    function: Callable[..., Any], inputs: dict[str, jax.ShapeDtypeStruct], *, outputs: list[str], name: str
) -> onnx.ModelProto:
    """Converts `function` of the named `inputs`. Raises NotImplementedError for an unsupported primitive."""
    with ops.replaced(ONNX_IMPLEMENTATIONS):
        traced_jaxpr = jax.make_jaxpr(function)(*inputs.values())
    jaxpr = jax.make_jaxpr(lambda *arrays: rewrite_jaxpr(traced_jaxpr, arrays))(*inputs.values())
    builder = GraphBuilder()
    for output, value in zip(outputs, _lower_jaxpr(builder, jaxpr, list(inputs)), strict=True):
        builder.nodes.append(onnx.helper.make_node("Identity", [value], [output]))
    builder.remove_dead_nodes(outputs)
    input_infos = list(map(_make_value_info, inputs, jaxpr.in_avals, strict=True))
    output_infos = list(map(_make_value_info, outputs, jaxpr.out_avals, strict=True))
    graph = onnx.helper.make_graph(builder.nodes, name, input_infos, output_infos, builder.constants)
    return simplify_model(set_opset(onnx.helper.make_model(graph)))


def simplify_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Folds constants and cancels transposes, with ONNX Runtime's basic graph optimizations."""
    options = onnx_runtime.create_session_options(thread_count=1)
    # Higher levels emit operators that are specific to ONNX Runtime.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "simplified.onnx"))
        onnx_runtime.create_session(model.SerializeToString(), options)
        # ONNX Runtime adds imports of its own opsets, which other runtimes reject.
        return set_opset(onnx.load(options.optimized_model_filepath))


def _lower_jaxpr(builder: GraphBuilder, jaxpr: ClosedJaxpr, inputs: list[str]) -> list[str]:
    """Adds the live equations of `jaxpr` to `builder`, and returns the output names."""
    live_jaxpr, _ = partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)
    names: dict[Any, str] = dict(zip(live_jaxpr.invars, inputs, strict=True))
    for variable, value in zip(live_jaxpr.constvars, jaxpr.consts, strict=True):
        names[variable] = builder.add_constant(np.asarray(value, _get_aval(variable).dtype))

    def get_name(variable: Any) -> str:
        if isinstance(variable, Literal):
            return builder.add_constant(np.asarray(variable.val, _get_aval(variable).dtype))
        return names[variable]

    for eqn in live_jaxpr.eqns:
        input_avals, output_avals = list(map(_get_aval, eqn.invars)), list(map(_get_aval, eqn.outvars))
        equation = TracedEquation(eqn.primitive.name, eqn.params, input_avals, output_avals, producer=None)
        output_names = lowering_rules.lower_equation(builder, equation, list(map(get_name, eqn.invars)))
        names.update(zip(eqn.outvars, output_names, strict=True))
    return list(map(get_name, live_jaxpr.outvars))


def _get_aval(variable: Any) -> Any:
    """Returns the abstract value of `variable` as Any, since JAX's annotation lacks `shape` and `dtype`."""
    return variable.aval


def _make_value_info(name: str, aval: Any) -> onnx.ValueInfoProto:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(aval.dtype)
    return onnx.helper.make_tensor_value_info(name, element_type, aval.shape)


def set_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Makes `OPSET` the only import of `model`, with the lowest IR version that supports it."""
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    return model
