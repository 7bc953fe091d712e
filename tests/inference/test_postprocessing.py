"""Post-processing of probability maps."""

import numpy as np
import pytest

from mcan_jax.inference.postprocessing import compute_mask, keep_largest_component, resize_probability, sigmoid
from tests.helpers.arrays import sample_normal


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (16, 16), (275, 800), (301, 129), (64, 5), (2011, 3007)])
def test_mask_equals_the_thresholded_resized_probability(shape):
    probability = sigmoid(sample_normal(16, 16) - np.linspace(0, 5, 16, dtype=np.float32))
    expected = resize_probability(probability, shape=shape) >= 0.4
    np.testing.assert_array_equal(compute_mask(probability, shape=shape, threshold=0.4), expected)


def test_keep_largest_component_removes_other_components_and_fills_holes():
    probability = np.full((9, 9), 0.2, np.float32)
    np.testing.assert_array_equal(keep_largest_component(probability, threshold=0.5), probability)
    probability[3:8, 3:8] = 0.8
    expected = probability.copy()
    probability[0, 0], probability[5, 5], expected[0, 0], expected[5, 5] = 0.9, 0.1, 0, 1
    np.testing.assert_array_equal(keep_largest_component(probability, threshold=0.5), expected, strict=True)
