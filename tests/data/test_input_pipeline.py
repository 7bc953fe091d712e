"""Batch sampling, preprocessing, mask levels and the click encoding."""

import types

import jax
import numpy as np
import pytest

from mcan_jax.data import batches, levels
from mcan_jax.data.click_encoding import NEGATIVE, PADDING, POSITIVE, encode_clicks
from mcan_jax.data.preprocess import preprocess_images
from mcan_jax.models.interface import CLICK_MAP_CHANNELS


def sample_indices(steps, *, source_sizes=(11,), weights=(), seed=0):
    sampler = batches.EpochSampler(source_sizes, weights, batch_size=3, seed=seed)
    return list(batches.iterate_training_batches(list, sampler, steps=steps))


def preprocess(pixels, *, balance="none", standardise="none"):
    return preprocess_images(pixels, types.SimpleNamespace(balance=balance, standardise=standardise))


@pytest.mark.parametrize("sources", [{}, {"source_sizes": (4, 3), "weights": (0.5, 3)}])
def test_order_depends_only_on_seed_and_step(sources):
    assert sample_indices(range(4, 8), **sources) == sample_indices(range(8), **sources)[4:]
    assert sample_indices(range(3), **sources) != sample_indices(range(3, 6), **sources)
    assert sample_indices(range(3), **sources) != sample_indices(range(3), seed=1, **sources)


def test_unweighted_epoch_is_one_permutation_of_all_sources():
    """Unfinished runs of earlier releases resume only with this order."""
    indices = sample_indices(range(3, 6), source_sizes=(7, 0, 4))
    assert len(np.unique(indices)) == 9
    assert np.ravel(indices).tolist() == np.random.default_rng([0, 1]).permutation(11)[:9].tolist()


def test_source_weight_is_number_of_draws_per_example_and_epoch():
    counts = np.bincount(
        np.ravel(sample_indices(range(6), source_sizes=(6, 4, 4), weights=(1, 2.5, 0.5))), minlength=14
    )
    assert counts[:6].tolist() == [1] * 6
    assert sorted(counts[6:10]) == [2, 2, 3, 3] and sorted(counts[10:]) == [0, 0, 1, 1]


def test_evaluation_keeps_partial_last_batch():
    examples = [
        {"id": b"%d" % n, "image": np.zeros(1), "mask": np.zeros(1), "native_mask": b""} for n in range(11)
    ]
    assert [len(batch.ids) for batch in batches.iterate_evaluation_batches(examples, batch_size=4)] == [4, 4, 3]


def test_color_balance_and_normalization_methods():
    pixels = np.array([[[[10, 20, 60], [30, 60, 120]]], [[[0, 0, 0], [0, 0, 0]]]], np.uint8)
    min_max, gray_world = (preprocess(pixels, balance=name) for name in ("min_max", "grey_world"))
    np.testing.assert_allclose(min_max[0], (pixels[0] - 10) / 110, rtol=1e-6)
    np.testing.assert_allclose(gray_world[0].mean((0, 1)), 50 / 255, rtol=1e-6)
    assert not min_max[1].any() and not gray_world[1].any()
    imagenet, centered = (preprocess(pixels, standardise=name) for name in ("imagenet", "image_mean"))
    np.testing.assert_allclose(imagenet[1, 0, 0], [-2.1179, -2.0357, -1.8044], atol=1e-4)
    np.testing.assert_allclose(centered.mean((1, 2)), 0, atol=1e-6)


def test_tighter_mask_has_higher_level():
    distance = np.hypot(*np.indices((96, 96)) - 48)
    pixels = np.repeat(np.interp(distance, [10, 35], [60, 200])[..., None], 3, -1)
    contrasts = [levels.measure_contour_contrast(pixels, distance < radius) for radius in (34, 28, 18, 0)]
    wide, median, tight, empty = levels.compute_levels(np.array(contrasts))
    assert wide < median == empty == 0 < tight


def test_click_maps_are_gaussians_per_label_in_numpy_and_jax():
    points = (np.float32([[10, 40], [50, 5], [20, 20], [33, 33]]) + 0.5) / 64
    labels = np.array([POSITIVE, POSITIVE, NEGATIVE, PADDING])
    rows, columns = np.indices((64, 64))
    expected = [
        np.max([np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2)) for x, y in centers], 0)
        for centers in ([(10, 40), (50, 5)], [(20, 20)])
        for sigma in (1, 6.4)
    ]
    maps = encode_clicks(points, labels, size=64)
    assert maps.dtype == np.float32 and maps.shape == (64, 64, CLICK_MAP_CHANNELS)
    np.testing.assert_allclose(maps, np.stack(expected, -1), atol=1e-5)
    batched = jax.jit(encode_clicks, static_argnames="size")(points[None], labels[None], size=64)
    np.testing.assert_allclose(batched[0], maps, atol=1e-5)
    assert not encode_clicks(points, np.full(4, PADDING), size=64).any()
