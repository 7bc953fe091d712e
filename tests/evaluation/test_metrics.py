"""Overlap metrics, boundary metrics and confidence intervals."""

import csv

import numpy as np
import pytest
from scipy import ndimage, stats

from lesion_io import tables
from mcan_jax.evaluation import metrics, statistics
from mcan_jax.evaluation.metrics import METRIC_HEADINGS, ConfusionMatrix
from mcan_jax.inference.postprocessing import compute_mask, sigmoid


def test_overlap_metrics_match_known_values():
    confusion = ConfusionMatrix.from_masks(
        np.array([1, 1, 1, 1, 0, 0, 0, 0, 0, 0], bool), np.array([1, 1, 1, 0, 1, 1, 0, 0, 0, 0], bool)
    )
    assert confusion == (3, 1, 2, 4)
    assert metrics.compute_image_metrics(confusion) == pytest.approx(
        {
            "iou": 0.5,
            "dice": 2 / 3,
            "sensitivity": 0.6,
            "specificity": 0.8,
            "accuracy": 0.7,
            "thresholded_jaccard": 0,
            "failed": 1,
        }
    )
    assert metrics.compute_image_metrics(ConfusionMatrix(65, 35, 0, 0))["thresholded_jaccard"] == 0.65


def make_square(start, stop):
    mask = np.zeros((300, 400), bool)  # The diagonal is 500, so the tolerance is 5.
    mask[start:stop, start:stop] = True
    return mask


EMPTY, FULL, PIXEL = make_square(0, 0), make_square(0, 400), make_square(7, 8)
PERFECT = dict.fromkeys(METRIC_HEADINGS, 1) | {"failed": 0, "hd95": 0}
FAILED = {"iou": 0, "dice": 0, "thresholded_jaccard": 0, "failed": 1, "hd95": 1, "boundary_f": 0}
ONE_ERROR_ACCURACY = 1 - 1 / FULL.size


@pytest.mark.parametrize(
    ("predicted", "ground_truth", "expected"),
    [
        *((mask, mask, PERFECT) for mask in (EMPTY, FULL, PIXEL)),
        (EMPTY, FULL, FAILED | {"sensitivity": 0, "specificity": 1, "accuracy": 0}),
        (FULL, EMPTY, FAILED | {"sensitivity": 1, "specificity": 0, "accuracy": 0}),
        (EMPTY, PIXEL, FAILED | {"sensitivity": 0, "specificity": 1, "accuracy": ONE_ERROR_ACCURACY}),
        (PIXEL, np.roll(PIXEL, (3, 4), (0, 1)), {"iou": 0, "hd95": 5 / 500, "boundary_f": 1}),
        (PIXEL, np.roll(PIXEL, (30, 40), (0, 1)), {"iou": 0, "hd95": 50 / 500, "boundary_f": 0}),
        # Only the larger square's corners are farther than 3 from the smaller one.
        (
            make_square(47, 253),
            make_square(50, 250),
            {"iou": 200**2 / 206**2, "hd95": 3 / 500, "boundary_f": 1},
        ),
        (make_square(44, 256), make_square(50, 250), {"sensitivity": 1, "boundary_f": 0}),
    ],
)
def test_mask_metrics_match_known_values(predicted, ground_truth, expected):
    scores = metrics.compute_image_metrics(
        ConfusionMatrix.from_masks(predicted, ground_truth)
    ) | metrics.compute_boundary_metrics(predicted, ground_truth)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(8))
def test_boundary_metrics_match_distance_transform(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(40, 200, 2)
    masks = [ndimage.gaussian_filter(rng.normal(size=shape), 6) > 0.01 for _ in range(2)]
    first, second = (mask & ~ndimage.binary_erosion(mask) for mask in masks)
    forward, backward = (
        ndimage.distance_transform_edt(~target)[start] / np.hypot(*shape)
        for start, target in ((first, second), (second, first))
    )
    expected = {
        "hd95": max(np.percentile(forward, 95), np.percentile(backward, 95)),
        "boundary_f": stats.hmean([np.mean(forward <= 0.01), np.mean(backward <= 0.01)]),
    }
    assert metrics.compute_boundary_metrics(*masks) == pytest.approx(expected)


def test_intervals_are_seeded_and_match_standard_error():
    values = np.random.default_rng(0).normal(0.7, 0.2, 400)
    rows = [{"iou": value, "constant": 1.0} for value in values]
    estimates = statistics.estimate_means(rows)
    assert estimates == statistics.estimate_means(rows) and estimates["constant"] == (1, (1, 1))
    assert estimates["iou"].interval == pytest.approx(
        values.mean() + 1.96 * stats.sem(values) * np.array([-1, 1]), abs=0.002
    )
    assert statistics.estimate_means(rows[:1])["iou"] == (values[0], None)


def test_probability_is_resized_before_thresholding():
    logits = np.log(np.array([[9, 2 / 3]], np.float32))  # 0.9 and 0.4 cross 0.5 at 4/5 of the interval.
    assert compute_mask(sigmoid(logits), shape=(3, 20), threshold=0.5).sum(1).tolist() == [13] * 3


def test_csv_escapes_formula_in_id(tmp_path):
    tables.write_csv(tmp_path / "table.csv", [{"id": "=1+1", "score": -1.0}, {"id": 'a,"b"', "score": 0.5}])
    assert list(csv.reader((tmp_path / "table.csv").read_text().splitlines()))[1:] == [
        ["'=1+1", "-1.0"],
        ['a,"b"', "0.5"],
    ]
