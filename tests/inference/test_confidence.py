"""The confidence score, and the confidence threshold that training selects."""

import numpy as np
import pytest

from mcan_jax.evaluation.scoring import ValidationMetrics
from mcan_jax.inference.confidence import compute_confidence
from mcan_jax.training import confidence_threshold
from tests.helpers import sources

PIXELS = np.asarray(sources.make_pair(0, (60, 60))[0])


def make_square(left, size, value=1.0):
    probability = np.zeros((60, 60), np.float32)
    probability[5 : 5 + size, left : left + size] = value
    return probability


def score_views(*views, one_lesion=True):
    return compute_confidence(views, np.mean(views, 0), PIXELS, threshold=0.5, one_lesion=one_lesion)


def test_soft_boundary_and_disagreeing_views_lower_confidence():
    assert score_views(make_square(5, 20), make_square(5, 20)) == 1
    assert score_views(np.maximum(make_square(5, 10), make_square(5, 20, 0.6))) == pytest.approx(0.25)
    assert score_views(make_square(5, 20), make_square(15, 20)) == pytest.approx(1 / 3)


def test_constant_image_has_zero_confidence():
    view, blank = make_square(5, 20), np.full((60, 60, 3), 128, np.uint8)
    assert compute_confidence([view], view, blank, threshold=0.5, one_lesion=True) == 0


def test_second_component_lowers_confidence_only_if_dropped():
    both = make_square(5, 20) + make_square(40, 12)
    assert (score_views(both), score_views(both, one_lesion=False)) == (0, 1)
    assert score_views(make_square(5, 20) + make_square(40, 2)) > 0.95


def test_confidence_threshold_flags_a_fraction_of_correct_masks_given_enough_samples():
    correct = [ValidationMetrics(0.9, 0.9, 0.1, value) for value in np.linspace(0.7, 0.9, 21)]
    incorrect = [ValidationMetrics(0.2, 0.3, 1.0, 0.3)] * 5
    thresholds = [
        confidence_threshold.select_confidence_threshold(metrics, flag_fraction=0.1, default=0.5)
        for metrics in (correct + incorrect, correct, correct[:9])
    ]
    assert thresholds == [0.72, 0.5, 0.5]
