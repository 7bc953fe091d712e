"""The augmentation pipeline and its operations."""

import colorsys
import functools

import jax
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates
from scipy import ndimage

from mcan_jax.config.fields import base_config
from mcan_jax.data.augmentation import augmentation_ops, sampling
from mcan_jax.data.augmentation.pipeline import augment_example
from mcan_jax.data.preprocess import ColorBalance
from tests.helpers import sources
from tests.helpers.arrays import assert_close, sample_normal

PIXELS, MASK = (np.asarray(array).astype(np.uint8) for array in sources.make_pair(0, (32, 48)))
IMAGE = PIXELS * np.float32(1 / 255)


def augment_copies(count=32, pixels=PIXELS, mask=MASK, **fields):
    """Returns `count` augmented images and masks, with only `fields` of `config.augment` enabled."""
    config = base_config("mcan", "synthetic").lock().augment
    config.update(fields)
    augment = jax.jit(jax.vmap(functools.partial(augment_example, config=config), (0, None, None, None)))
    keys = jax.random.split(jax.random.key(0), count)
    images, masks = augment(keys, pixels, 255 * mask, ColorBalance(black=0.0, gain=1 / 255))
    return np.moveaxis(np.asarray(images), 1, -1), np.asarray(masks > 0.5)


def make_brown_disk(center, radius):
    mask = np.hypot(*(np.indices((64, 64)) - np.reshape(center, (2, 1, 1)))) <= radius
    return {
        "pixels": np.where(mask[..., None], [120, 80, 50], [200, 170, 150]).astype(np.uint8),
        "mask": mask.astype(np.uint8),
    }


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_flips_are_exact_and_all_four_occur(interpolation):
    observed_flips = set()
    for image, mask in zip(*augment_copies(flip_probability=0.5, interpolation=interpolation), strict=True):
        (axes,) = (
            axes for axes in ((), (0,), (1,), (0, 1)) if np.allclose(image, np.flip(IMAGE, axes), atol=1e-4)
        )
        np.testing.assert_array_equal(mask, np.flip(MASK, axes))
        observed_flips.add(axes)
    assert len(observed_flips) == 4


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_warp_keeps_mask_aligned_with_image(interpolation):
    limits = {"max_degrees": 180.0, "max_zoom": 1.3, "max_shift": 0.1}
    images, masks = augment_copies(warp_probability=1.0, interpolation=interpolation, **limits)
    assert set(np.unique(masks)) == {0, 1}
    assert ((images.mean(-1) < 130 / 255) == masks).mean() > 0.995
    assert len(np.unique(masks, axis=0)) == len(masks)


@pytest.mark.parametrize(("interpolation", "order"), [("nearest", 0), ("bilinear", 1)])
def test_sample_pixels_matches_map_coordinates(interpolation, order):
    coordinates = list(40 * sample_normal(2, 9, 11))
    image, mask = sampling.sample_pixels(PIXELS, MASK, *coordinates, interpolation=interpolation)
    planes = [*np.moveaxis(PIXELS.astype(np.float32), -1, 0), MASK.astype(np.float32)]
    expected = jax.vmap(lambda plane: map_coordinates(plane, coordinates, order, "mirror"))(np.stack(planes))
    assert_close(np.stack([*image, mask]), expected)


def test_zero_padding_is_black_background():
    images, masks = augment_copies(
        warp_probability=1.0, max_degrees=90.0, border="zero", interpolation="nearest"
    )
    is_padding = images.max(-1) == 0
    assert is_padding.any() and not masks[is_padding].any()


def test_vignette_darkens_corners_and_preserves_center():
    images, masks = augment_copies(frame_probability=0.5)
    has_vignette = images[:, 0, 0].max(-1) < 0.5
    assert 5 < has_vignette.sum() < 27
    assert np.allclose(images[:, 10:22, 16:32], IMAGE[10:22, 16:32], atol=1e-4)
    assert not masks[images.max(-1) == 0].any()


def test_color_jitter_stays_within_limits_and_preserves_mask():
    images, masks = augment_copies(colour_probability=1.0, max_brightness=0.1)
    assert 0.05 < np.abs(images - IMAGE).max() <= 0.1001
    assert (masks == MASK).all()


def test_mask_stays_aligned_under_zoom_out_letterbox_and_copy_paste():
    fields = {"far_probability": 0.5, "bars_probability": 0.5, "second_probability": 0.5, "border": "skin"}
    images, masks = augment_copies(warp_probability=1.0, max_degrees=180.0, **fields)
    assert images[masks].mean() < 80 / 255 and masks.any((1, 2)).all()
    assert np.median(masks.mean((1, 2))) < 1.5 * MASK.mean() and masks.mean((1, 2)).min() < MASK.mean() / 3
    assert max(ndimage.label(mask)[1] for mask in masks) > 1


def test_lesion_free_crop_has_empty_mask():
    images, masks = augment_copies(empty_probability=1.0, warp_probability=1.0, max_degrees=180.0)
    assert not masks.any() and images.min() > 170 / 255


def test_close_up_centers_and_enlarges_off_center_lesion():
    disk = make_brown_disk((20, 42), radius=7)
    images, masks = augment_copies(close_up_probability=1.0, warp_probability=1.0, max_degrees=180.0, **disk)
    extents = masks.any(1).mean(1)
    assert 0.3 < extents.min() < 0.45 and 0.7 < extents.max() < 0.85
    np.testing.assert_allclose([ndimage.center_of_mass(mask) for mask in masks], 31.5, atol=1)
    assert ((images[..., 0] < 160 / 255) == masks).mean() > 0.995


def test_close_up_of_empty_mask_is_unchanged():
    images, masks = augment_copies(mask=np.zeros_like(MASK), close_up_probability=1.0)
    assert not masks.any() and np.allclose(images, IMAGE, atol=1e-4)


def test_recoloring_gives_blue_red_and_pale_lesions_and_preserves_mask_and_distant_skin():
    disk = make_brown_disk((32, 32), radius=8)
    images, masks = augment_copies(64, recolor_probability=1.0, **disk)
    red, _, blue = images[:, 32, 32].T
    assert (blue > red + 0.05).any() and (red > blue + 0.4).any() and (blue > 150 / 255).any()
    assert (masks == disk["mask"]).all()
    assert np.allclose(images[:, 0, 0], disk["pixels"][0, 0] / 255, atol=1e-3)


def test_recoloring_applies_with_its_probability():
    disk = make_brown_disk((32, 32), radius=8)
    images, _ = augment_copies(64, recolor_probability=0.3, **disk)
    assert 10 < (np.abs(images[:, 32, 32] - disk["pixels"][32, 32] / 255).max(1) > 1e-3).sum() < 30


def test_blur_applies_with_its_probability_and_preserves_mask():
    images, masks = augment_copies(blur_probability=0.5)
    roughness = np.abs(np.diff(images, axis=2)).mean((1, 2, 3)) / np.abs(np.diff(IMAGE, axis=1)).mean()
    assert roughness.min() < 0.6 and np.isclose(roughness, 1, atol=1e-3).sum() > 8 and (masks == MASK).all()


@pytest.mark.parametrize(("hue", "saturation", "value"), [(0, 0, 0), (5, -30, 20), (-100, 30, -20)])
def test_shift_hsv_matches_colorsys(hue, saturation, value):
    pixels = [*np.random.default_rng(0).random((200, 3)), (0, 0, 0), (1, 1, 1), (0.5, 0.5, 0.2)]
    expected = [
        colorsys.hsv_to_rgb((h + hue / 180) % 1, *np.clip([s + saturation / 255, v + value / 255], 0, 1))
        for h, s, v in (colorsys.rgb_to_hsv(*pixel) for pixel in pixels)
    ]
    actual = jax.jit(augmentation_ops.shift_hsv)(
        np.float32(pixels).T[:, None], hue=hue, saturation=saturation, value=value
    )
    np.testing.assert_allclose(actual[:, 0].T, expected, atol=1e-5)


def test_hsv_shift_applies_with_its_probability_and_changes_no_other_parameter():
    other_fields = {"flip_probability": 0.5, "colour_probability": 0.5, "max_contrast": 0.2}
    images, masks = augment_copies(64, **other_fields)
    shifted, shifted_masks = augment_copies(64, **other_fields, hsv_probability=0.7, max_value_shift=20.0)
    change = np.abs(shifted.max(-1) - images.max(-1)).max((1, 2))
    assert 35 < (change > 1e-5).sum() < 55 and 0.06 < change.max() < 20.01 / 255
    np.testing.assert_array_equal(masks, shifted_masks)
