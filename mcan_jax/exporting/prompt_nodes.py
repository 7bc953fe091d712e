"""The steps of `inference.prompted_segmentation` within one viewport, as ONNX nodes."""

from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mcan_jax.data.click_encoding import CLICK_SIGMAS, MAX_EXPONENT, NEGATIVE, PADDING, POSITIVE
from mcan_jax.exporting.component_nodes import label_components
from mcan_jax.exporting.graph_tracing import Value, add_loop, call, to_value
from mcan_jax.inference import prompted_segmentation


class PromptValues(NamedTuple):
    """One image's prompt. Coordinates are fractions of the image's width and height."""

    points: Value  # float32 [count, 2]. The count may be 0.
    is_positive: Value  # bool [count]
    box: Value  # float32 [4]. It is empty if there is no box.

    @classmethod
    def from_padded(cls, points: Value, labels: Value, box: Value) -> PromptValues:
        is_used = labels > PADDING
        return cls(points.compress(is_used), call("Equal", labels.compress(is_used), POSITIVE), box)

    def is_given(self) -> Value:
        return (self.points.get_length() > 0) | self.has_box()

    def has_box(self) -> Value:
        return self.box.take(2) > self.box.take(0)


def encode_clicks(prompt: PromptValues, *, size: int) -> Value:
    """Returns the click maps of a given prompt. A box without a positive point adds a click at its center."""
    needs_center = (prompt.has_box() & (prompt.is_positive.count_true() < 1.0)).reshape(1)
    center = prompt.box.reshape(1, 2, 2).reduce("Mean", 1).compress(needs_center)
    points = call("Concat", prompt.points, center, axis=0)
    is_positive = call("Concat", prompt.is_positive, needs_center.compress(needs_center), axis=0)
    offsets = points.reshape(-1, 2, 1, 1) - _get_cell_centers(size)[:, None] / size
    exponents = offsets * offsets / (2 * np.tile(CLICK_SIGMAS, 2) ** 2)  # [count, 2, size, channel]
    gaussians = call("Exp", -call("Min", exponents, float(MAX_EXPONENT)))
    channel_labels = np.repeat([POSITIVE, NEGATIVE], len(CLICK_SIGMAS))
    has_label = call("Equal", is_positive.reshape(-1, 1, 1), channel_labels == POSITIVE)
    along_x, along_y = gaussians.take(0, axis=1) * has_label.astype(np.float32), gaussians.take(1, axis=1)
    return (call("Unsqueeze", along_y, [2]) * call("Unsqueeze", along_x, [1])).reduce("Max", 0)


def apply_box(view_logits: Value, box: Value, *, size: int) -> Value:
    """Adds the prior of `box`, and sets the logits more than one cell outside it to background."""
    corners, centers = box.reshape(2, 2, 1) * float(size), to_value(_get_cell_centers(size))
    low, high = corners.take(0), corners.take(1)
    is_inside = (centers > low - 1.0) & (centers < high + 1.0)
    offsets = (centers - low) * 2.0 / (high - low) - 1.0
    squares = offsets * offsets
    radii = call("Sqrt", squares.take(1).reshape(size, 1) + squares.take(0))
    prior = (-radii + prompted_segmentation.BOX_PRIOR_RADIUS) * float(prompted_segmentation.BOX_PRIOR_SLOPE)
    logits = view_logits + call("Clip", prior, *map(float, prompted_segmentation.BOX_PRIOR_RANGE))
    is_kept = is_inside.take(1).reshape(size, 1) & is_inside.take(0)
    return call("Where", is_kept, logits, prompted_segmentation.BACKGROUND_LOGIT)


def apply_prompt(probability: Value, prompt: PromptValues, predict_config: ConfigDict, *, size: int) -> Value:
    """Returns the probability map after enforcing the points, and keeping only the selected components."""
    threshold, one_lesion = float(predict_config.threshold), predict_config.one_lesion
    is_inside = (prompt.points >= 0.0) & (prompt.points < 1.0)
    is_visible = is_inside.take(0, axis=1) & is_inside.take(1, axis=1)
    positions, is_positive = (
        prompt.points.compress(is_visible) * float(size),
        prompt.is_positive.compress(is_visible),
    )

    def enforce_point(index: Value, current: Value) -> tuple[Any, ...]:
        sign = call("Where", is_positive.take(index), 1.0, -1.0)
        return True, _enforce_point(current, positions.take(index), sign, size=size, threshold=threshold)

    (probability,) = add_loop(positions.get_length(), enforce_point, probability)
    columns, rows = (positions.take(axis, axis=1).astype(np.int64) for axis in (0, 1))
    is_lesion = probability >= threshold
    components = label_components(is_lesion, size=size)
    clicked_labels = components.get_labels(rows * size + columns).compress(is_positive)
    has_positive = clicked_labels.get_length() > 0
    largest_label = call("ArgMax", components.areas).compress((~has_positive).reshape(1))
    selected_labels = call("Concat", clicked_labels, largest_label, axis=0)
    is_selected = components.select_pixels(selected_labels).reshape(size, size)
    if one_lesion:  # Fills the holes that have no negative point.
        padded = call("Pad", (is_lesion & is_selected).astype(np.uint8), [1, 1, 1, 1]).astype(bool)
        background = label_components(~padded, size=size + 2)
        negative_cells = ((rows + 1) * (size + 2) + columns + 1).compress(~is_positive)
        open_labels = background.get_labels(call("Concat", [0], negative_cells, axis=0))
        is_open = call(
            "Slice", background.select_pixels(open_labels).reshape(size + 2, size + 2), [1, 1], [-1, -1]
        )
        is_selected = (is_lesion & is_selected) | ~is_open
    else:
        is_selected = is_lesion & (is_selected | ~(has_positive | prompt.has_box()))
    return call("Where", call("Equal", is_selected, is_lesion), probability, is_selected.astype(np.float32))


def _enforce_point(probability: Value, position: Value, sign: Value, *, size: int, threshold: float) -> Value:
    offsets = position.reshape(2, 1) - _get_cell_centers(size)
    is_near = call("Abs", offsets) < 1.0
    weights = call("Exp", offsets * offsets * (-0.5 / (prompted_segmentation.CORRECTION_SIGMA * size) ** 2))
    gaussian, logits = weights.take(1).reshape(size, 1) * weights.take(0), _to_logits(probability)
    deficits = -sign * (logits - _to_logits(threshold)) + prompted_segmentation.CORRECTION_MARGIN
    is_point_cell = is_near.take(1).reshape(size, 1) & is_near.take(0)
    amplitude = call("Where", is_point_cell, deficits / gaussian, 0.0).reduce("Max")
    return call("Where", amplitude > 0.0, call("Sigmoid", logits + gaussian * (sign * amplitude)), probability)


def _to_logits(probability: Value | float) -> Value:
    epsilon = prompted_segmentation.PROBABILITY_EPSILON
    clipped = call("Clip", probability, epsilon, 1 - epsilon)
    return call("Log", clipped / (-clipped + 1.0))


def _get_cell_centers(size: int) -> np.ndarray:
    return np.arange(size) + 0.5
