"""The local edits that a click or a box makes, on a model that segments dark pixels."""

import numpy as np
import pytest

from lesion_io.images.input_image import InputImage
from mcan_jax.geometry.rasterization import encode_runs
from mcan_jax.inference.level_contours import LevelContours
from mcan_jax.inference.prompts import parse_prompt
from mcan_jax.server.review.prompt_edits import Click, compute_click_edit, trace_replaced_lesions
from mcan_jax.server.review.shapes import (
    ContourShape,
    SavedMaskShape,
    StrokeShape,
    rasterize_shapes,
    serialize_contours,
)
from tests.helpers.intensity_predictor import compute_iou, create_intensity_predictor, make_discs

SHAPE = (900, 1200)
PIXELS, (LARGE, SMALL) = make_discs(SHAPE, (400, 450, 250), (950, 200, 60))
_, (LOBE, WIDE_SMALL) = make_discs(SHAPE, (680, 450, 110), (950, 200, 80))
COLUMNS = np.arange(SHAPE[1])


def run_model(prompt):
    return LevelContours(create_intensity_predictor().ensemble, InputImage(PIXELS), shape=SHAPE, prompt=prompt)


def create_shapes(mask):
    return [SavedMaskShape(kind="saved", runs=encode_runs(mask))]


def draw_contours(shapes, contours, *, is_foreground):
    edit = ContourShape(kind="contours", contours=serialize_contours(contours), is_foreground=is_foreground)
    return rasterize_shapes([*shapes, edit], image_shape=SHAPE)


def apply_click(shapes, click, previous_clicks=()):
    contours = compute_click_edit(shapes, [*previous_clicks, click], image_shape=SHAPE, run_model=run_model)
    return draw_contours(shapes, contours, is_foreground=click.is_positive)


@pytest.mark.parametrize(
    ("mask", "click", "expected"),
    [
        pytest.param(LARGE, Click(950, 200, True), LARGE | SMALL, id="starts_another_lesion"),
        pytest.param(LARGE & (COLUMNS < 450), Click(550, 450, True), LARGE, id="adds_a_part"),
        pytest.param(LARGE | LOBE | SMALL, Click(730, 450, False), LARGE | SMALL, id="removes_a_part"),
        pytest.param(LARGE | SMALL, Click(955, 200, False), LARGE, id="removes_a_lesion"),
        pytest.param(LARGE, Click(400, 450, True), LARGE, id="already_inside"),
        pytest.param(LARGE, Click(950, 200, False), LARGE, id="already_outside"),
    ],
)
def test_click_changes_only_its_region_in_one_direction(mask, click, expected):
    actual = apply_click(create_shapes(mask), click)
    assert (actual >= mask).all() if click.is_positive else (actual <= mask).all()
    assert actual[click.y, click.x] == click.is_positive and compute_iou(actual, expected) > 0.97
    assert expected[450, 170:630].all() == actual[450, 170:630].all()  # No seam.
    assert actual[SMALL].mean() == pytest.approx(expected[SMALL].mean(), abs=0.05)


@pytest.mark.parametrize("fragment_radius", [0, 10])
def test_negative_click_at_the_centroid_trims_the_only_lesion(fragment_radius):
    _, (too_wide, fragment) = make_discs(SHAPE, (950, 320, 210), (100, 800, fragment_radius))
    mask = apply_click(create_shapes(too_wide | fragment), Click(950, 320, False))
    assert mask[SMALL].mean() > 0.7 and mask.sum() < too_wide.sum() / 2


def test_click_keeps_what_was_erased_unless_it_is_clicked():
    eraser = StrokeShape(kind="stroke", points=[(450, 250), (450, 350)], radius=40, is_foreground=False)
    shapes = [*create_shapes(LARGE & (COLUMNS < 450)), eraser]
    mask = apply_click(shapes, Click(550, 450, True))
    assert mask[450, 450:630].all() and not mask[250:350, 425:475].any()
    assert apply_click(shapes, Click(450, 300, True))[250:350, 425:475].all()


def test_click_overrides_an_earlier_one_on_the_same_pixel():
    previous_clicks = [Click(550, 450, False), Click(950, 200, True)]
    mask = apply_click(create_shapes(LARGE & (COLUMNS < 450) | SMALL), Click(550, 450, True), previous_clicks)
    assert compute_iou(mask, LARGE | SMALL) > 0.97


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        pytest.param((860, 110, 1040, 290), LARGE, id="contains_a_lesion"),
        pytest.param((500, 400, 700, 600), LARGE | WIDE_SMALL, id="crosses_a_lesion"),
        pytest.param((100, 50, 1100, 750), WIDE_SMALL, id="contains_both"),
    ],
)
def test_box_replaces_only_the_lesion_that_it_contains_and_outlines(box, expected):
    shapes, output = create_shapes(LARGE | WIDE_SMALL), run_model(parse_prompt(None, None, box, shape=SHAPE))
    replaced = trace_replaced_lesions(shapes, box, output, image_shape=SHAPE)
    assert np.array_equal(draw_contours(shapes, replaced, is_foreground=False), expected)
