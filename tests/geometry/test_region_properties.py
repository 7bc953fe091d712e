"""Size and shape measurements of masks."""

import numpy as np
import pytest

from mcan_jax.geometry.region_properties import (
    RegionProperties,
    compute_lesion_properties,
    compute_region_properties,
    pad_box,
)


def make_disc(shape, x, y, radius):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return np.hypot(rows - y, columns - x) < radius


def rasterize(contains, spacing):
    """Samples `contains(x, y)` over a 12 mm square around the origin."""
    y, x = np.ogrid[-6 : 6 : spacing[0], -6 : 6 : spacing[1]]
    return contains(x, y)


def test_disc_properties():
    disc = compute_region_properties(make_disc((300, 400), 220, 150, 100.5))
    assert disc[2:6] == (120, 50, 321, 251)
    assert (disc.area, disc.diameter, disc.irregularity) == pytest.approx((np.pi * 100.5**2, 201, 1), rel=0.01)


def test_properties_of_empty_mask_pixel_and_rectangle():
    mask = np.zeros((50, 60), bool)
    assert compute_region_properties(mask) == RegionProperties(area=0)
    assert compute_lesion_properties(mask) == []
    mask[0, 0] = True
    assert compute_region_properties(mask)[:6] == (1, 1, 0, 0, 1, 1)
    mask[:31, :41] = True
    rectangle = compute_region_properties(mask)
    assert rectangle[:6] == (31 * 41, 51, 0, 0, 41, 31)
    assert rectangle.irregularity == pytest.approx(144**2 / (4 * np.pi * 31 * 41), rel=0.15)


@pytest.mark.parametrize("seed", range(10))
def test_diameter_is_the_maximum_pairwise_distance(seed):
    mask = np.zeros((200, 200), bool)
    random_walk = 100 + np.random.default_rng(seed).integers(-1, 2, (600, 2)).cumsum(0)
    mask[tuple(random_walk.T)] = True
    expected = np.linalg.norm(random_walk[:, None] - random_walk, axis=-1).max() + 1
    assert compute_region_properties(mask).diameter == pytest.approx(expected, abs=0.06)


def test_diameter_and_shape_describe_the_largest_lesion():
    circles = [(300, 300, 50), (60, 60, 45), (340, 60, 40), (60, 340, 10)]
    discs = [make_disc((400, 400), *circle) for circle in circles]
    mask, spacing = np.any(discs, 0), (0.1, 0.1)
    lesions, combined = compute_lesion_properties(mask, spacing), compute_region_properties(mask, spacing)
    assert lesions == [compute_region_properties(disc, spacing) for disc in discs]
    for field in ("diameter", "diameter_mm", "irregularity", "asymmetry"):
        assert getattr(combined, field) == getattr(lesions[0], field)
    assert combined.diameter == pytest.approx(100, abs=1)
    assert (combined.area, combined.area_mm2) == (mask.sum(), pytest.approx(mask.sum() / 100))
    assert combined[2:6] == (16, 16, 380, 350)


@pytest.mark.parametrize("spacing", [(0.04, 0.02), (0.01, 0.04), (0.03, 0.02), (0.02, 0.025)])
@pytest.mark.parametrize(
    "contains",
    [
        lambda x, y: np.hypot(x, y) < 5,
        lambda x, y: np.hypot(x / 5, y / 2.5) < 1,
        lambda x, y: (x > -3) & (y > -4) & (x + 0.6 * y < 2),
    ],
    ids=["disc", "ellipse", "triangle"],
)
def test_shape_does_not_depend_on_the_pixel_aspect_ratio(contains, spacing):
    expected = compute_region_properties(rasterize(contains, (0.02, 0.02)), (0.02, 0.02))
    actual = compute_region_properties(rasterize(contains, spacing), spacing)
    assert actual.irregularity == pytest.approx(expected.irregularity, rel=0.05)
    assert actual.asymmetry == pytest.approx(expected.asymmetry, abs=0.015)
    assert (actual.area_mm2, actual.diameter_mm) == pytest.approx(expected[-2:], rel=0.015)


def test_padded_box_is_clipped_to_the_image():
    assert pad_box((10, 20, 50, 30), 0.1, (100, 100)) == (6, 16, 54, 34)
    assert pad_box((10, 20, 50, 30), 1, (60, 80)) == (0, 0, 80, 60)
