"""Point and box prompts. The intensity predictor ignores clicks, so these test what inference enforces."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

import mcan_jax
from lesion_io.errors import UserError
from lesion_io.images import synthetic_images
from tests.helpers.intensity_predictor import compute_iou, create_intensity_predictor, make_discs

SHAPE = (600, 800)
IMAGE, (LARGE_DISC, SMALL_DISC) = make_discs(SHAPE, (250, 300, 150), (650, 150, 60))


@pytest.fixture(params=[True, False], ids=["one_lesion", "all_lesions"])
def predictor(request):
    return create_intensity_predictor(one_lesion=request.param)


@pytest.mark.parametrize("prompt", [{"points": [(640, 160)]}, {"box": (560, 60, 740, 240)}])
def test_prompt_selects_one_of_several_lesions(predictor, prompt):
    result = predictor.predict(IMAGE, **prompt)
    assert compute_iou(result.mask, SMALL_DISC) > 0.97
    assert len(result.lesions) == 1 and not result.review
    np.testing.assert_array_equal(result.mask, result.probability >= predictor.threshold)
    assert result.render_probability().getpixel((650, 150)) == 255


def test_two_points_select_two_lesions(predictor):
    result = predictor.predict(IMAGE, points=[(640, 160), (250, 300)])
    assert compute_iou(result.mask, LARGE_DISC | SMALL_DISC) > 0.95
    assert len(result.lesions) == 2 and result.review


@pytest.mark.parametrize("center", [(1700, 400), (14, 1484)])
def test_point_zooms_in_on_a_lesion_smaller_than_one_model_pixel(predictor, center):
    image, (_, expected) = make_discs((1500, 2000), (700, 700, 300), (*center, 12))
    assert compute_iou(predictor.predict(image, points=[center]).mask, expected) > 0.85


def test_negative_point_makes_a_hole_and_other_holes_are_filled():
    image = IMAGE.copy()
    image[220:260, 230:270] = 226
    result = create_intensity_predictor().predict(image, points=[(250, 380)], point_labels=[0])
    assert result.mask[240, 250] and not result.mask[377:384, 247:254].any()
    assert compute_iou(result.mask, LARGE_DISC) > 0.93


def test_box_decides_uncertain_pixels_but_not_certain_ones(predictor):
    image = np.where(LARGE_DISC, 135, 226).astype(np.uint8)  # Just too light for the model.
    assert not predictor.predict(image).mask.any()
    assert compute_iou(predictor.predict(image, box=(70, 120, 430, 480)).mask, LARGE_DISC) > 0.75
    assert not predictor.predict(image, box=(500, 100, 700, 300)).mask.any()


def test_blurred_mask_of_a_wide_shot_is_replaced_by_a_sharper_one(predictor):
    image, (expected, other) = make_discs(SHAPE, (200, 150, 70), (650, 450, 70))
    image[:, 420:][~other[:, 420:]] = 120  # Uncertain skin, which a line joins to the lesion.
    image[135:165, 260:420] = 120
    assert compute_iou(predictor.predict(image, points=[(200, 150)]).mask, expected) > 0.7


def test_mask_stays_within_the_box(predictor):
    result = predictor.predict(IMAGE, box=(200.5, -50, 899, 320))
    assert result.measures[2:6] == pytest.approx((200, 150, 400, 320), abs=4)
    assert (result.measures.left, result.measures.bottom) == (200, 320)


@pytest.mark.parametrize("seed", range(20))
def test_mask_contains_every_positive_point_and_no_negative_point(predictor, seed):
    rng = np.random.default_rng(seed)
    height, width = shape = rng.choice([1, 7, 64, 300, 900], 2)
    image, _ = make_discs(shape, (width / 2, height / 2, min(shape) / 3))
    spread = rng.choice([2, 1000])  # With the smaller one, opposite labels are in adjacent pixels.
    points = rng.integers(0, (width, height)) + rng.integers(-spread, spread, (rng.integers(1, 12), 2))
    points = np.unique(points % (width, height), axis=0)
    labels = rng.integers(0, 2, len(points))
    box = (0, 0, width / 2, height / 2) if seed % 2 else None
    result = predictor.predict(image, points=points + 0.9, point_labels=labels, box=box)
    assert result.mask.shape == (height, width)
    np.testing.assert_array_equal(result.mask[points[:, 1], points[:, 0]], labels)
    np.testing.assert_array_equal(result.mask, result.probability >= predictor.threshold)


def test_coordinates_refer_to_the_exif_transposed_image(predictor):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(IMAGE).transpose(Image.Transpose.ROTATE_90).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    assert compute_iou(predictor.predict(buffer, points=[(640, 160)]).mask, SMALL_DISC) > 0.95


def test_empty_point_list_is_no_prompt(predictor):
    actual = predictor.predict(IMAGE, points=[], point_labels=[])
    np.testing.assert_array_equal(actual.probability, predictor.predict(IMAGE).probability)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"points": [(800, 10)]}, r"\(800, 10\) is outside the image, which is 800×600"),
        ({"points": [(10, -0.5)]}, "outside the image"),
        ({"points": (10, 10)}, r"list of \(x, y\) pairs"),
        ({"points": [(10, 10), (10,)]}, r"list of \(x, y\) pairs"),
        ({"points": [(10, float("nan"))]}, r"list of \(x, y\) pairs"),
        ({"points": [(10, 10)] * 65}, "at most 64 points"),
        ({"points": [(10, 10)], "point_labels": [1, 0]}, "one label for each"),
        ({"points": [(10, 10)], "point_labels": [2]}, "one label for each"),
        ({"point_labels": [1]}, "one label for each"),
        ({"points": [(10, 10), (10.5, 10)], "point_labels": [1, 0]}, "both label 1 and label 0"),
        ({"box": (50, 50, 20, 90)}, "left < right"),
        ({"box": (50, 50, 90)}, "left < right"),
        ({"box": (800, 0, 900, 90)}, "outside the image"),
    ],
)
def test_invalid_prompt_error_names_the_cause(prompt, message):
    with pytest.raises(UserError, match=message):
        create_intensity_predictor().predict(IMAGE, **prompt)


def test_model_without_clicks_accepts_a_box_but_not_points():
    predictor = create_intensity_predictor(clicks=False)
    assert not predictor.supports_points
    assert compute_iou(predictor.predict(IMAGE, box=(560, 60, 740, 240)).mask, SMALL_DISC) > 0.97
    with pytest.raises(UserError, match=r"not trained with clicks.*Use a box"):
        predictor.predict(IMAGE, points=[(640, 160)])


def test_box_and_point_select_a_lesion_with_the_default_model():
    image, mask = synthetic_images.generate_sample(np.random.default_rng(1))
    model, pixels = mcan_jax.load(), np.tile(image, (2, 2, 1))
    expected = np.pad(np.asarray(mask) > 0, ((0, image.height), (image.width, 0)))
    assert compute_iou(model.predict(pixels, box=Image.fromarray(expected).getbbox()).mask, expected) > 0.6
    point = np.median(np.argwhere(expected), axis=0)[::-1]
    assert compute_iou(model.predict(pixels, points=[point]).mask, expected) > 0.6
