"""Converts a model to ONNX graphs with weights, from one view of one image to its logits and slopes."""

import onnx

from lesion_io.errors import UserError
from mcan_jax.onnx import graph_cache, graph_generation, writer
from mcan_jax.storage.model_file import TrainedModel


def convert_model(trained: TrainedModel, *, with_clicks: bool) -> onnx.GraphProto:
    """Returns a graph with the inputs and outputs of `graph_generation.generate_graph`.

    Raises:
        NotImplementedError: If the model has an operation that cannot be converted.
        UserError: If the model is user-defined, and jax2onnx is not installed.
    """
    if graph_cache.is_built_in(trained):
        return writer.simplify_model(_load_built_in_model(trained, with_clicks=with_clicks)).graph
    try:
        from mcan_jax.exporting import jax2onnx_conversion
    except ImportError as error:
        raise UserError(
            f'The ONNX export of a user-defined model needs jax2onnx ({error}). Run: pip install ".[onnx]"'
        ) from None
    return jax2onnx_conversion.convert_model(trained, with_clicks=with_clicks).graph


def _load_built_in_model(trained: TrainedModel, *, with_clicks: bool) -> onnx.ModelProto:
    """Returns the graph that prediction runs, with the weights in place of their declarations."""
    weights = trained.get_graph_weights(with_clicks=with_clicks)
    model = onnx.load_from_string(
        graph_cache.load_graph(trained, with_clicks=with_clicks)
        or graph_generation.generate_graph(trained.config, weights, with_clicks=with_clicks)
    )
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            initializer.CopyFrom(onnx.numpy_helper.from_array(weights[initializer.name], initializer.name))
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    return model
