"""Overlap and boundary metrics of a predicted mask against its ground truth."""

import math
from typing import NamedTuple, Self

import numpy as np

from mcan_jax.geometry.region_properties import compute_bounding_box

JACCARD_THRESHOLD = 0.65  # The ISIC challenge counts a lower IoU as 0.
BOUNDARY_TOLERANCE = 0.01  # The maximum distance between matching contour pixels, over the image diagonal.
# The column heading of each per-image metric, in table order.
METRIC_HEADINGS = {
    "iou": "IoU",
    "dice": "Dice",
    "sensitivity": "Sens.",
    "specificity": "Spec.",
    "accuracy": "Acc.",
    "thresholded_jaccard": "Thr.IoU",
    "failed": "Failed",
    "hd95": "HD95",
    "boundary_f": "Bound.F",
}

MetricValues = dict[str, float]


class ConfusionMatrix(NamedTuple):
    """Pixel counts. They are Python integers, so a sum over a dataset cannot overflow."""

    true_positive: int
    false_positive: int
    false_negative: int
    true_negative: int

    @classmethod
    def from_masks(cls, predicted: np.ndarray, ground_truth: np.ndarray) -> Self:
        tp = int(np.count_nonzero(predicted & ground_truth))
        fp = int(np.count_nonzero(predicted)) - tp
        fn = int(np.count_nonzero(ground_truth)) - tp
        return cls(tp, fp, fn, ground_truth.size - tp - fp - fn)

    def compute_metrics(self) -> MetricValues:
        """Returns the overlap metrics as fractions. A ratio of 0/0, as for two empty masks, is 1."""
        tp, fp, fn, tn = self
        return {
            "iou": _divide_or_one(tp, tp + fp + fn),
            "dice": _divide_or_one(2 * tp, 2 * tp + fp + fn),
            "sensitivity": _divide_or_one(tp, tp + fn),
            "specificity": _divide_or_one(tn, tn + fp),
            "accuracy": _divide_or_one(tp + tn, sum(self)),
        }


def compute_iou(predicted: np.ndarray, ground_truth: np.ndarray) -> float:
    return ConfusionMatrix.from_masks(predicted, ground_truth).compute_metrics()["iou"]


def compute_image_metrics(confusion: ConfusionMatrix) -> MetricValues:
    """Returns the overlap metrics of one image, and the ISIC challenge's `thresholded_jaccard` and `failed`."""
    values = confusion.compute_metrics()
    has_failed = values["iou"] < JACCARD_THRESHOLD
    return values | {"thresholded_jaccard": 0.0 if has_failed else values["iou"], "failed": float(has_failed)}


def compute_boundary_metrics(predicted: np.ndarray, ground_truth: np.ndarray) -> MetricValues:
    """Returns `hd95` and `boundary_f`. If exactly one mask is empty, they have their worst values, 1 and 0."""
    predicted_contour, true_contour = find_contour_pixels(predicted), find_contour_pixels(ground_truth)
    if not len(predicted_contour) or not len(true_contour):
        is_mismatch = len(predicted_contour) != len(true_contour)
        return {"hd95": float(is_mismatch), "boundary_f": float(not is_mismatch)}
    directed_distances = [
        _compute_nearest_distances(predicted_contour, true_contour),
        _compute_nearest_distances(true_contour, predicted_contour),
    ]
    diagonal = math.hypot(*ground_truth.shape)
    precision, recall = (
        float(np.mean(distances <= BOUNDARY_TOLERANCE * diagonal)) for distances in directed_distances
    )
    return {
        "hd95": float(max(np.percentile(distances, 95) for distances in directed_distances)) / diagonal,
        "boundary_f": 2 * precision * recall / (precision + recall) if precision else 0.0,
    }


def _divide_or_one(numerator: int, denominator: int) -> float:
    return numerator / denominator if denominator else 1.0


def find_contour_pixels(mask: np.ndarray) -> np.ndarray:
    """Returns the (row, column) [count, 2] of each foreground pixel with a 4-neighbor outside the mask."""
    if not (bounds := compute_bounding_box(mask)):
        return np.zeros((0, 2))
    left, top, right, bottom = bounds
    crop = mask[top:bottom, left:right]
    contour = crop.copy()
    contour[1:-1, 1:-1] &= ~(crop[2:, 1:-1] & crop[:-2, 1:-1] & crop[1:-1, 2:] & crop[1:-1, :-2])
    return np.stack(np.divmod(np.flatnonzero(contour), crop.shape[1]), 1) + np.array([top, left])


def _compute_nearest_distances(points: np.ndarray, contour: np.ndarray) -> np.ndarray:
    # A k-d tree visits only contour pixels, where a distance transform would visit the whole image.
    from scipy.spatial import KDTree  # Slow to import, and not needed before the first training step.

    return KDTree(contour, leafsize=64, balanced_tree=False, compact_nodes=False).query(points)[0]
