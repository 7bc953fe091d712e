"""Selects the confidence under which a run's masks are flagged. Models differ in their range of confidences."""

from collections.abc import Sequence

import numpy as np

from mcan_jax.evaluation.metrics import JACCARD_THRESHOLD
from mcan_jax.evaluation.scoring import ValidationMetrics

MIN_CORRECT_MASKS, MIN_INCORRECT_MASKS = 20, 5


def has_enough_correct_masks(metrics: Sequence[ValidationMetrics]) -> bool:
    return len(_get_correct_confidences(metrics)) >= MIN_CORRECT_MASKS


def select_confidence_threshold(
    metrics: Sequence[ValidationMetrics], *, flag_fraction: float, default: float
) -> float:
    """Returns the threshold that flags `flag_fraction` of the correct masks.

    With too few correct masks it is `default`, and with too few incorrect ones it is at most `default`.
    """
    if not flag_fraction or not has_enough_correct_masks(metrics):
        return default
    threshold = round(float(np.quantile(_get_correct_confidences(metrics), flag_fraction)), 4)
    incorrect_count = sum(image.iou < JACCARD_THRESHOLD for image in metrics)
    return threshold if incorrect_count >= MIN_INCORRECT_MASKS else min(threshold, default)


def _get_correct_confidences(metrics: Sequence[ValidationMetrics]) -> list[float]:
    """Omits a confidence of 0, as of an empty mask, which every threshold flags."""
    return [image.confidence for image in metrics if image.iou >= JACCARD_THRESHOLD and image.confidence]
