"""Connected components, compared with SciPy's, and the limits on what counts as a lesion."""

import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

from mcan_jax.geometry import components
from mcan_jax.geometry.components import compute_bounding_box, find_lesions
from mcan_jax.geometry.polygons import trace_pixel_polygons, trace_polygons


@pytest.mark.parametrize("density", [0.1, 0.4, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(1, 30), (30, 1), (41, 57)])
def test_components_match_scipy(shape, density, monkeypatch):
    monkeypatch.setattr(components, "MIN_LESION_PIXELS", 1)
    monkeypatch.setattr(components, "MIN_FRACTION_OF_IMAGE", 0)
    mask = np.random.default_rng(0).random(shape) < density
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    expected = sorted((labels == label for label in range(1, count + 1)), key=lambda each: -each.sum())
    actual = find_lesions(mask)
    np.testing.assert_array_equal([lesion.to_mask() for lesion in actual], expected)
    assert [(lesion.area, lesion.box) for lesion in actual] == [
        (each.sum(), compute_bounding_box(each)) for each in expected
    ]


def test_specks_are_not_lesions():
    mask = np.zeros((1000, 1000), bool)
    mask[5, 5] = True
    assert [lesion.area for lesion in find_lesions(mask)] == [1]
    mask[100:300, 100:300] = mask[400:440, 100:140] = mask[500:510, 100:110] = True
    assert [lesion.area for lesion in find_lesions(mask)] == [200**2, 40**2]


def test_lesion_count_and_total_box_area_are_bounded():
    rows, columns = np.ogrid[:600, :600]
    grid, stripes = (rows % 6 < 4) & (columns % 6 < 4), (rows + columns) % 6 < 2
    assert len(find_lesions(grid)) == components.MAX_LESION_COUNT
    box_areas = [lesion.local_mask.size for lesion in find_lesions(stripes)]
    assert stripes.size < sum(box_areas) <= components.MAX_BOX_COVERAGE * stripes.size


def test_labeling_needs_less_memory_than_a_label_image():
    mask = np.zeros((3000, 3000), bool)
    mask[:2000, :2000] = mask[2500:, 2500:] = True
    tracemalloc.start()
    lesions = find_lesions(mask)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(lesions) == 2 and peak_bytes < 2.5 * mask.nbytes


@pytest.mark.parametrize("trace", [trace_polygons, trace_pixel_polygons])
def test_polygons_of_a_component_are_in_image_coordinates(trace):
    rows, columns = np.ogrid[:90, :120]
    mask = np.hypot(rows - 40, columns - 70) < 25
    (lesion,) = find_lesions(mask)
    np.testing.assert_allclose(trace(lesion.local_mask, origin=lesion.box[:2]), trace(mask), atol=0.01)


@pytest.mark.parametrize("density", [0, 0.4, 0.6, 1])
@pytest.mark.parametrize("shape", [(1, 30), (30, 1), (41, 57)])
def test_four_connected_labels_match_scipy(shape, density):
    mask = np.random.default_rng(0).random(shape) < density
    labels = components.label_components(mask)
    consecutive_labels = np.searchsorted(np.union1d(labels, 0), labels)
    np.testing.assert_array_equal(consecutive_labels, ndimage.label(mask)[0])
