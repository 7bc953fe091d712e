"""`inference.confidence` as ONNX nodes."""

import numpy as np

from mcan_jax.exporting.component_nodes import label_components
from mcan_jax.exporting.graph_tracing import Value, call, call_multiple
from mcan_jax.inference import confidence


def compute_confidence(
    view_logits: Value | None, probability: Value, pixels: Value, *, size: int, threshold: float
) -> Value:
    """Returns the confidence, without the factor of `compute_dropped_area_factor`.

    Args:
        view_logits: [view_count, size, size], at the model's level, or None without TTA.
        probability: [size, size].
        pixels: uint8 [size, size, 3].
        size: The model's input size.
        threshold: The minimum probability of a lesion pixel.
    """
    score = _compute_area_ratio(
        probability > confidence.HIGH_PROBABILITY, probability > confidence.LOW_PROBABILITY
    )
    if view_logits is not None:
        intersection, union = (call("Sigmoid", view_logits.reduce(op, 0)) >= threshold for op in ("Min", "Max"))
        score = call("Sqrt", score * _compute_area_ratio(intersection, union))
    return call("Where", _has_structure(pixels, size) & (probability.reduce("Max") >= threshold), score, 0.0)


def compute_dropped_area_factor(mask: Value, *, size: int) -> Value:
    """Returns the factor by which the second largest component of `mask` lowers the confidence."""
    areas, _ = call_multiple("TopK", label_components(mask, size=size).areas, [2], output_count=2)
    ratio = areas.take(1) / call("Max", areas.take(0), 1.0)
    return call("Relu", -ratio / confidence.MAX_DROPPED_AREA_RATIO + 1.0)


def _compute_area_ratio(subset: Value, superset: Value) -> Value:
    return subset.count_true() / call("Max", superset.count_true(), 1.0)


def _has_structure(pixels: Value, size: int) -> Value:
    grid_size, cell_size = confidence.GRID_SIZE, size // confidence.GRID_SIZE
    planes, extent = call("Transpose", pixels, perm=(2, 0, 1)).astype(np.float32), grid_size * cell_size
    rows = call("Slice", planes, [0, 0], [extent, extent], [1, 2]).reshape(3 * grid_size, cell_size, extent)
    cells = rows.reduce("Mean", 1).reshape(-1, cell_size).reduce("Mean", 1)
    noise_limit = _compute_mean_std(planes) * confidence.MIN_LOW_FREQUENCY_FRACTION
    return _compute_mean_std(cells) > call("Max", noise_limit, float(confidence.MIN_CONTRAST))


def _compute_mean_std(planes: Value) -> Value:
    """Returns the mean of the three channels' standard deviations."""
    values = planes.reshape(3, -1)
    deviations = values - call("ReduceMean", values, [1])
    return call("Sqrt", (deviations * deviations).reduce("Mean", 1)).reduce("Mean")
