"""Computes the confidence score of a predicted mask."""

from collections.abc import Sequence
from statistics import geometric_mean

import numpy as np

from mcan_jax.geometry.components import label_components

HIGH_PROBABILITY, LOW_PROBABILITY = 0.9, 0.1
MAX_DROPPED_AREA_RATIO = 0.3  # The confidence is 0 if a dropped component has this fraction of the kept area.
GRID_SIZE = 8
MIN_CONTRAST = 1.0  # In 8-bit intensity levels.
MIN_LOW_FREQUENCY_FRACTION = 0.35


def compute_confidence(
    views: Sequence[np.ndarray],
    probability: np.ndarray,
    pixels: np.ndarray,
    *,
    threshold: float,
    one_lesion: bool,
) -> float:
    """Returns a score from 0 to 1. It is high if the boundary is sharp, views agree and nothing is dropped.

    Args:
        views: The probabilities of each TTA view of each model, aligned with the image, each [size, size].
        probability: Their combined probability, before post-processing.
        pixels: The resized image, uint8 [size, size, 3].
        threshold: The minimum probability of a lesion pixel.
        one_lesion: Whether post-processing keeps only the largest component.
    """
    if not has_structure(pixels):
        return 0.0
    scores = [compute_sharpness(probability)]
    if len(views) > 1:
        scores.append(_compute_area_ratio(np.min(views, 0) >= threshold, np.max(views, 0) >= threshold))
    if not all(scores):
        return 0.0
    dropped_area_ratio = _compute_second_component_ratio(probability >= threshold) if one_lesion else 0.0
    return geometric_mean(scores) * max(1 - dropped_area_ratio / MAX_DROPPED_AREA_RATIO, 0.0)


def compute_sharpness(probability: np.ndarray) -> float:
    """Returns the area above `HIGH_PROBABILITY` divided by the area above `LOW_PROBABILITY`."""
    return _compute_area_ratio(probability > HIGH_PROBABILITY, probability > LOW_PROBABILITY)


def has_structure(pixels: np.ndarray) -> bool:
    """Returns False for a constant image or for noise, on which the model's probabilities are meaningless."""
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)  # NumPy reduces this layout faster.
    cell_size = len(pixels) // GRID_SIZE
    extent = GRID_SIZE * cell_size
    cells = planes[:, :extent, :extent].reshape(3, GRID_SIZE, cell_size, GRID_SIZE, cell_size)
    low_frequency_std = cells.mean(2).mean(-1).std((1, 2)).mean()
    return bool(low_frequency_std > max(MIN_CONTRAST, MIN_LOW_FREQUENCY_FRACTION * planes.std((1, 2)).mean()))


def _compute_area_ratio(subset: np.ndarray, superset: np.ndarray) -> float:
    return int(np.count_nonzero(subset)) / max(int(np.count_nonzero(superset)), 1)


def _compute_second_component_ratio(mask: np.ndarray) -> float:
    """Returns the area of the second largest component divided by the area of the largest."""
    second_area, largest_area = np.sort(np.bincount(label_components(mask)[mask], minlength=2))[-2:]
    return int(second_area) / max(int(largest_area), 1)
