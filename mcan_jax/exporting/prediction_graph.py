"""Builds the exported graph: a loop over the batch, with TTA, prompts and the confidence around the model."""

from typing import Any

import numpy as np
import onnx
from ml_collections import ConfigDict
from onnx import helper

from mcan_jax.data.click_encoding import CLICK_CHANNELS, POSITIVE, accepts_clicks
from mcan_jax.exporting import confidence_nodes, model_graph, prompt_nodes
from mcan_jax.exporting.graph_tracing import (
    Value,
    add_branch,
    add_loop,
    add_output,
    call,
    inline_graph,
    to_value,
    trace_graph,
)
from mcan_jax.exporting.prompt_nodes import PromptValues
from mcan_jax.models.registry import MODELS
from mcan_jax.onnx import writer
from mcan_jax.storage.model_file import TrainedModel

# The step along the rows and the columns of each TTA view. With click maps, only the first two views run.
VIEW_STEPS = np.array([[1, 1], [-1, -1], [-1, 1], [1, -1]])
CLICK_VIEW_COUNT = 2
# Each optional input's declared shape and default. A first axis of 1 is broadcast over the batch.
PROMPT_INPUTS: dict[str, tuple[list[str | int], np.ndarray]] = {
    "points": (["points_batch", "point_count", 2], np.zeros((1, 0, 2), np.float32)),
    "point_labels": (["labels_batch", "label_count"], np.full((1, 1), POSITIVE, np.int64)),
    "box": (["box_batch", 4], np.zeros((1, 4), np.float32)),
}


def build_prediction_graph(trained: TrainedModel) -> onnx.ModelProto:
    """Returns the graph that docs/export.md describes, without metadata."""
    size = trained.config.data.image_size
    input_names = list(PROMPT_INPUTS) if accepts_clicks(trained.config.model) else ["box"]
    with trace_graph() as nodes:
        pixels = Value("pixels")
        points, labels, boxes = (
            Value(name) if name in input_names else to_value(default)
            for name, (_, default) in PROMPT_INPUTS.items()
        )
        batch_shape = call("Shape", pixels, end=1)
        points = call("Expand", points, call("Concat", batch_shape, [1, 1], axis=0))
        labels = call("Expand", labels, call("Shape", points, end=2))
        boxes = call("Expand", boxes, call("Concat", batch_shape, [1], axis=0))

        def segment_row(index: Value) -> tuple[Any, ...]:
            prompt = PromptValues.from_padded(points.take(index), labels.take(index), boxes.take(index))
            return True, *_segment_image(trained, pixels.take(index), prompt)

        probability, confidence = add_loop(pixels.get_length(), segment_row)
        add_output("probability", probability)
        add_output("confidence", confidence)

    inputs = [_declare_tensor("pixels", np.uint8, ["batch", size, size, 3])]
    defaults = []  # In ONNX, an input that also has an initializer is optional.
    for name in input_names:
        shape, default = PROMPT_INPUTS[name]
        inputs.append(_declare_tensor(name, default.dtype, shape))
        defaults.append(onnx.numpy_helper.from_array(default, name))
    outputs = [
        _declare_tensor("probability", np.float32, ["batch", size, size]),
        _declare_tensor("confidence", np.float32, ["batch"]),
    ]
    graph = helper.make_graph(nodes, trained.config.model.name, inputs, outputs, defaults)
    return writer.set_opset(helper.make_model(graph, producer_name="mcan-jax"))


def _segment_image(trained: TrainedModel, pixels: Value, prompt: PromptValues) -> list[Value]:
    """Returns the probability map and the confidence of one image, uint8 [size, size, 3]."""
    size, predict_config = trained.config.data.image_size, trained.config.predict
    view_logits, slopes = _run_views(trained, pixels, prompt)

    def segment_with_prompt() -> tuple[Value, ...]:
        (logits,) = add_branch(
            prompt.has_box(),
            lambda: [prompt_nodes.apply_box(view_logits, prompt.box, size=size)],
            lambda: [view_logits],
        )
        logits, probability = _combine_views(logits, slopes, predict_config)
        return logits, prompt_nodes.apply_prompt(probability, prompt, predict_config, size=size), to_value(1.0)

    def segment_without_prompt() -> tuple[Value, ...]:
        logits, probability = _combine_views(view_logits, slopes, predict_config)
        if not predict_config.one_lesion:
            return logits, probability, to_value(1.0)
        mask = probability >= float(predict_config.threshold)
        return logits, probability, confidence_nodes.compute_dropped_area_factor(mask, size=size)

    logits, probability, factor = add_branch(prompt.is_given(), segment_with_prompt, segment_without_prompt)
    confidence = confidence_nodes.compute_confidence(
        logits if predict_config.flips else None,
        probability,
        pixels,
        size=size,
        threshold=float(predict_config.threshold),
    )
    return [probability.reshape(size, size), confidence * factor]


def _combine_views(view_logits: Value, slopes: Value, predict_config: ConfigDict) -> tuple[Value, Value]:
    """Returns the views' logits at the model's level, and the probability of their mean."""
    if predict_config.level:
        view_logits -= slopes.reduce("Mean", 0) * float(predict_config.level)
    mean_logits = view_logits.reduce("Mean", 0) if predict_config.flips else view_logits.take(0)
    return view_logits, call("Sigmoid", mean_logits)


def _run_views(trained: TrainedModel, pixels: Value, prompt: PromptValues) -> list[Value]:
    """Returns the logits and the slopes of each TTA view, both [view_count, size, size]."""
    size, inputs = trained.config.data.image_size, {"pixels": (pixels, 3)}
    if accepts_clicks(trained.config.model):
        (click_maps,) = add_branch(
            prompt.is_given(),
            lambda: [prompt_nodes.encode_clicks(prompt, size=size)],
            lambda: [call("Expand", 0.0, [size, size, CLICK_CHANNELS])],
        )
        inputs["click_maps"] = click_maps, CLICK_CHANNELS

    def run_view(index: Value) -> tuple[Any, ...]:
        steps = to_value(VIEW_STEPS).take(index)
        bounds = call("Min", steps, 0), steps * (size + 1), [0, 1], steps
        # The static shapes let ONNX Runtime fuse the model's operators.
        flipped = {
            name: call("Slice", value, *bounds).reshape(1, size, size, channel_count)
            for name, (value, channel_count) in inputs.items()
        }
        outputs = _run_model(trained, flipped, prompt)
        return True, *(call("Slice", output.reshape(size, size), *bounds) for output in outputs)

    view_count: Value | int = len(VIEW_STEPS) if trained.config.predict.flips else 1
    if "click_maps" in inputs and trained.config.predict.flips:
        view_count = call("Where", prompt.is_given(), CLICK_VIEW_COUNT, view_count)
    return add_loop(view_count, run_view)


def _run_model(trained: TrainedModel, inputs: dict[str, Value], prompt: PromptValues) -> list[Value]:
    def inline_model(model_inputs: dict[str, Value]) -> list[Value]:
        graph = model_graph.convert_model(trained, with_clicks="click_maps" in model_inputs)
        return inline_graph(graph, model_inputs)

    # Only a built-in model is known to treat all-zero click maps as none, so that one copy of it suffices.
    if "click_maps" not in inputs or trained.config.model.name in MODELS:
        return inline_model(inputs)
    return add_branch(
        prompt.is_given(), lambda: inline_model(inputs), lambda: inline_model({"pixels": inputs["pixels"]})
    )


def _declare_tensor(name: str, dtype: Any, shape: list[str | int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
