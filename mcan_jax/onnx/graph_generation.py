"""Generates a model's ONNX graph from its Flax code. The graph has no weights, so any checkpoint can use it."""

from collections.abc import Callable

import jax
import numpy as np
import onnx
from flax import traverse_util
from jax import Array
from ml_collections import ConfigDict

from mcan_jax.config.building import build_model
from mcan_jax.data.click_encoding import CLICK_CHANNELS
from mcan_jax.data.preprocess import preprocess_images
from mcan_jax.models.interface import Variables, compute_logits_and_slopes
from mcan_jax.onnx import writer

OUTPUT_NAMES = ["logits", "slopes"]


def generate_graph(config: ConfigDict, weights: dict[str, np.ndarray], *, with_clicks: bool = False) -> bytes:
    """Returns a graph from one image's `pixels`, and `click_maps` if `with_clicks`, to `logits` and `slopes`.

    Args:
        config: A trained model's config, with float32 as its dtype.
        weights: Its tensors by path. Only their shapes and dtypes are used.
        with_clicks: Whether the graph takes `click_maps`.

    Raises:
        NotImplementedError: If the model uses a JAX primitive that has no lowering rule.
    """
    forward, inputs = create_forward_fn(config, with_clicks=with_clicks)

    def forward_with_weights(*arrays: Array) -> tuple[Array, Array]:
        variables = traverse_util.unflatten_dict(dict(zip(weights, arrays[len(inputs) :], strict=True)), "/")
        return forward(variables, *arrays[: len(inputs)])

    specs = inputs | {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in weights.items()}
    onnx_model = writer.convert_to_onnx(
        forward_with_weights, specs, outputs=OUTPUT_NAMES, name=config.model.name
    )
    _declare_external_weights(onnx_model.graph, weights)
    return onnx_model.SerializeToString()


def create_forward_fn(
    config: ConfigDict, *, with_clicks: bool
) -> tuple[Callable[..., tuple[Array, Array]], dict[str, jax.ShapeDtypeStruct]]:
    """Returns the function that a graph computes, and its inputs after the first, which is the variables."""
    model, size = build_model(config), config.data.image_size
    inputs = {"pixels": jax.ShapeDtypeStruct((1, size, size, 3), np.uint8)}
    if with_clicks:
        inputs["click_maps"] = jax.ShapeDtypeStruct((1, size, size, CLICK_CHANNELS), np.float32)

    def forward(variables: Variables, pixels: Array, click_maps: Array | None = None) -> tuple[Array, Array]:
        images = preprocess_images(pixels, config.preprocess)
        return compute_logits_and_slopes(model, variables, images, click_maps=click_maps)

    return forward, inputs


def _declare_external_weights(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> None:
    """Turns the weight inputs into external initializers, which ONNX Runtime can fold into its kernels."""
    # An unused weight, such as an auxiliary head's, stays an input. Otherwise ONNX Runtime would remove the
    # initializer, and then reject the value that the session supplies for it.
    used_names = {name for node in graph.node for name in node.input}
    inputs = [value for value in graph.input if value.name not in weights or value.name not in used_names]
    del graph.input[:]
    graph.input.extend(inputs)
    del graph.value_info[:]
    for name, weight in weights.items():
        initializer = graph.initializer.add(name=name, dims=weight.shape, data_type=onnx.TensorProto.FLOAT)
        initializer.data_location = onnx.TensorProto.EXTERNAL
        initializer.external_data.add(key="location", value="supplied")
