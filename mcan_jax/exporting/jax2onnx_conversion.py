"""Converts a user-defined model to a compact ONNX graph.

jax2onnx translates JAX primitives. Where it would emit many nodes for a single ONNX operator,
`op_implementations` and `jaxpr_rewriting` substitute that operator.
"""

import functools
from typing import Any

import jax
import jax2onnx
import onnx
import onnx_ir
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import partial_eval
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_native_primitive

from mcan_jax import ops
from mcan_jax.onnx import graph_generation
from mcan_jax.onnx.jaxpr_rewriting import rewrite_jaxpr
from mcan_jax.onnx.node_primitive import NODE_PRIMITIVE
from mcan_jax.onnx.op_implementations import ONNX_IMPLEMENTATIONS
from mcan_jax.onnx.writer import OPSET, simplify_model
from mcan_jax.storage.model_file import TrainedModel


def convert_model(trained: TrainedModel, *, with_clicks: bool) -> onnx.ModelProto:
    """Returns a graph with the inputs and outputs of `graph_generation.generate_graph`, and with weights."""
    forward, inputs = graph_generation.create_forward_fn(trained.config, with_clicks=with_clicks)
    variables = jax.device_put(trained.variables)  # A model's `+=` would modify NumPy arrays in place.
    # Tracing comes first, because jax2onnx monkey-patches JAX and Flax while it runs.
    with ops.replaced(ONNX_IMPLEMENTATIONS):
        traced = jax.make_jaxpr(functools.partial(forward, variables))(*inputs.values())
    # The NNX bridge runs the model's random initializers, whose results it then overwrites.
    live_jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    jaxpr = ClosedJaxpr(live_jaxpr, traced.consts)
    onnx_model = jax2onnx.to_onnx(
        lambda *arrays: rewrite_jaxpr(jaxpr, arrays),
        list(inputs.values()),
        model_name=trained.config.model.name,
        opset=OPSET,
        input_names=list(inputs),
        output_names=graph_generation.OUTPUT_NAMES,
    )
    return simplify_model(onnx_model)


@register_native_primitive(jaxpr_primitive=NODE_PRIMITIVE.name)
class _NodePlugin(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: JaxprEqn) -> None:
        inputs = [ctx.get_value_for_var(variable) for variable in eqn.invars]
        for index, value in enumerate(inputs[1:], start=1):
            if value.dtype.is_integer():
                inputs[index] = ctx.builder.op("Cast", [value], {"to": onnx_ir.DataType.INT64})
                inputs[index].dtype = onnx_ir.DataType.INT64
        (output,) = eqn.outvars
        op_type, attributes = eqn.params["op_type"], dict(eqn.params["attributes"])
        result = ctx.builder.op(op_type, inputs, attributes, output=ctx.get_value_for_var(output))
        ctx.bind_value_for_var(output, result)
