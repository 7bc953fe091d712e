"""Applies the augmentations that `config.augment` enables to one example."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from mcan_jax import ops, user_code
from mcan_jax.data.augmentation import augmentation_ops, sampling
from mcan_jax.data.augmentation.augmentation_ops import CHANNELS
from mcan_jax.data.augmentation.random_parameters import RandomParameters, derive_key
from mcan_jax.data.preprocess import ColorBalance

# These strings seed the random parameters, so changing one changes every seeded run.
PARAMETER_NAMES = (
    *("flip_down", "flip_across", "warp", "angle", "zoom", "stretch", "shift_down", "shift_across"),
    *("far", "distance", "far_down", "far_across", "mirror", "empty", "closeness"),
    *("colour", "brightness", "contrast", "saturation", *CHANNELS),
    *("hsv", "hue_shift", "saturation_shift", "value_shift"),
    *("second", "darken", "shade", "blur", "ring", "bars", *augmentation_ops.PARAMETER_NAMES),
    *("close_up", "close_up_fill", "recolor"),
)
MIN_ZOOM_OUT, MAX_ZOOM_OUT = 1.3, 2.4
MIN_CLOSE_UP_FILL, MAX_CLOSE_UP_FILL = 0.35, 0.8  # The fraction of a close-up that the lesion's box spans.
MAX_CLOSE_UP_ZOOM = 4
REFLECT_PROBABILITY = 0.35  # Of reflect padding with border="skin". The reflections give several lesions.
BORDER_FEATHER = 0.08  # The fraction of the image size over which it fades into the skin color.


def augment_example(
    key: Array, pixels: Array, mask: Array, balance: ColorBalance, *, config: Any, extra: Sequence[str] = ()
) -> tuple[Array, Array]:
    """Augments one image and its mask.

    Args:
        key: The example's PRNG key.
        pixels: uint8 [height, width, 3].
        mask: uint8 [height, width], from 0 for background to 255 for lesion.
        balance: Maps this image's pixel values to the range 0 to 1.
        config: The `augment` section, whose fields mcan_jax/config/fields.py declares.
        extra: The user's augmentations, each as `module:function`. They are applied last.

    Returns:
        The image [3, height, width] and its mask [height, width], both from 0 to 1.
    """
    random = RandomParameters(key, PARAMETER_NAMES)
    letterbox = augmentation_ops.sample_letterbox(random, random.get_bernoulli("bars", config.bars_probability))
    y, x = ops.barrier(letterbox.compute_coordinates(mask.shape))

    source_mask = mask
    image, mask = _warp_example(config, random, pixels, source_mask, y, x)
    if config.second_probability:
        copy, copy_mask, alpha = augmentation_ops.sample_lesion_copy(random, pixels, source_mask, y, x)
        alpha *= random.get_bernoulli("second", config.second_probability) * (1 - mask)
        image, mask = image + alpha * (copy - image), mask + alpha * copy_mask
    image = balance(image)
    if config.recolor_probability:
        skin_color = balance(augmentation_ops.estimate_skin_color(pixels, source_mask))
        image, mask, skin_color = ops.barrier((image, mask, skin_color))
        alpha = augmentation_ops.feather_mask(mask, augmentation_ops.RECOLOR_FEATHER_SIGMA)
        alpha *= random.get_bernoulli("recolor", config.recolor_probability)
        image = augmentation_ops.recolor_lesion(image, alpha, skin_color, random)
    image = _jitter_colors(config, random, image, y, x)
    if config.hsv_probability:
        image = _jitter_hsv(config, random, ops.barrier(image))
    if config.blur_probability:
        is_blurred = random.get_bernoulli("blur", config.blur_probability)
        sigma = jnp.where(is_blurred, random.get_uniform("blur_radius", 0.003, 0.016), 1e-6)
        image = augmentation_ops.blur_image(ops.barrier(image), sigma)
    if config.frame_probability:
        vignette = augmentation_ops.sample_vignette(random, y, x, min_radius=config.frame_least_radius)
        gain = jnp.where(random.get_bernoulli("ring", config.frame_probability), vignette, 1)
        image, mask = image * gain, mask * gain
    if config.bars_probability:
        is_inside = (jnp.abs(y) < 1.001) & (jnp.abs(x) < 1.001)
        bar_color = ops.barrier(augmentation_ops.sample_letterbox_color(random))
        image, mask = jnp.where(is_inside, image, bar_color), mask * is_inside
    for reference in extra:
        augment = user_code.load_reference(reference)
        image, mask = augment(derive_key(key, reference), image.transpose(1, 2, 0), mask)
        image = image.transpose(2, 0, 1)
    return ops.barrier((image, mask))


def _warp_example(
    config: Any, random: RandomParameters, pixels: Array, mask: Array, y: Array, x: Array
) -> tuple[Array, Array]:
    """Composes all geometric augmentations into one coordinate map, so that `pixels` is resampled once."""
    height, width = mask.shape
    rows, columns = _compute_source_coordinates(config, random, mask, y * (height - 1) / 2, x * (width - 1) / 2)
    if config.empty_probability:
        rows, columns = _redirect_to_skin_patch(config, random, pixels, mask, rows, columns)
    image, warped_mask = sampling.sample_pixels(pixels, mask, rows, columns, interpolation=config.interpolation)
    if config.border == "reflect":
        return image, warped_mask / 255

    inset = jnp.minimum(jnp.minimum(rows, height - 1 - rows), jnp.minimum(columns, width - 1 - columns))
    if config.border == "zero":
        return image * (inset >= -0.5), warped_mask / 255 * (inset >= -0.5)
    alpha = jnp.clip(1 + inset / (BORDER_FEATHER * height), 0, 1)
    alpha = jnp.where(random.get_bernoulli("mirror", REFLECT_PROBABILITY), 1, alpha)
    skin_color = ops.barrier(augmentation_ops.estimate_skin_color(pixels, mask))
    return image * alpha + skin_color * (1 - alpha), warped_mask / 255 * alpha


def _compute_source_coordinates(
    config: Any, random: RandomParameters, mask: Array, y: Array, x: Array
) -> tuple[Array, Array]:
    """Maps each output pixel's offset (`y`, `x`) from the center, in pixels, to its source row and column."""
    height, width = mask.shape
    is_warped = random.get_bernoulli("warp", config.warp_probability)
    is_zoomed_out = random.get_bernoulli("far", config.far_probability)
    angle = is_warped * random.get_symmetric("angle", math.radians(config.max_degrees))
    zoom_out = jnp.where(is_zoomed_out, random.get_uniform("distance", MIN_ZOOM_OUT, MAX_ZOOM_OUT), 1)
    scale = config.max_zoom ** (is_warped * random.get_symmetric("zoom", 1)) * zoom_out
    stretch = config.max_stretch ** (is_warped * random.get_symmetric("stretch", 0.5))
    center_row, center_column, max_shift = (height - 1) / 2, (width - 1) / 2, config.max_shift
    if config.close_up_probability:
        is_close_up = random.get_bernoulli("close_up", config.close_up_probability) & ~is_zoomed_out
        row, column, extent = augmentation_ops.locate_lesion(mask)
        fill = random.get_uniform("close_up_fill", MIN_CLOSE_UP_FILL, MAX_CLOSE_UP_FILL)
        close_up = (row, column, jnp.clip(extent / fill, 1 / MAX_CLOSE_UP_ZOOM, 1))
        center_row, center_column, scale = ops.barrier(
            jnp.where(is_close_up, jnp.array(close_up), jnp.array([center_row, center_column, scale]))
        )
        max_shift *= jnp.where(is_close_up, scale, 1)

    def sample_scale_and_shift(axis: str, scale: Array) -> tuple[Array, Array]:
        sign = jnp.where(random.get_bernoulli(f"flip_{axis}", config.flip_probability), -1, 1)
        shift = is_warped * random.get_symmetric(f"shift_{axis}", max_shift)
        return sign * scale, shift + random.get_symmetric(f"far_{axis}", 0.45) * (zoom_out - 1)

    (scale_y, shift_y), (scale_x, shift_x), cosine, sine = ops.barrier(
        (
            sample_scale_and_shift("down", scale * stretch),
            sample_scale_and_shift("across", scale / stretch),
            jnp.cos(angle),
            jnp.sin(angle),
        )
    )
    y, x = y * scale_y + shift_y * height, x * scale_x + shift_x * width
    return y * cosine + x * sine + center_row, x * cosine - y * sine + center_column


def _redirect_to_skin_patch(
    config: Any, random: RandomParameters, pixels: Array, mask: Array, rows: Array, columns: Array
) -> tuple[Array, Array]:
    """With `empty_probability`, reflects the coordinates into a lesion-free patch, which tiles the image."""
    top, left, has_patch = ops.barrier(augmentation_ops.sample_skin_patch(random, pixels, mask))
    is_empty = has_patch & random.get_bernoulli("empty", config.empty_probability)
    scale = random.get_uniform("closeness", 0.2, 0.8)
    height, width = (size // augmentation_ops.PATCH_GRID_SIZE for size in mask.shape)
    return (
        jnp.where(is_empty, top + sampling.reflect_coordinates(rows * scale, height), rows),
        jnp.where(is_empty, left + sampling.reflect_coordinates(columns * scale, width), columns),
    )


def _jitter_colors(config: Any, random: RandomParameters, image: Array, y: Array, x: Array) -> Array:
    """Changes the saturation, skin tone, illumination, contrast, tint and brightness."""
    is_jittered = random.get_bernoulli("colour", config.colour_probability)
    if config.max_saturation or config.darken_probability:
        image = ops.barrier(image)
    if config.max_saturation:
        gray = (image[0] + image[1] + image[2]) / 3
        image = image + is_jittered * random.get_symmetric("saturation", config.max_saturation) * (image - gray)
    if config.darken_probability:
        is_darkened = random.get_bernoulli("darken", config.darken_probability)
        image = jnp.where(is_darkened, augmentation_ops.darken_skin(image, random), image)
    if config.shade_probability:
        is_shaded = random.get_bernoulli("shade", config.shade_probability)
        image *= jnp.where(is_shaded, augmentation_ops.sample_shading(random, y, x), 1)
    tint = jnp.stack([random.get_symmetric(channel, config.max_tint) for channel in CHANNELS])[:, None, None]
    gain = (1 + is_jittered * random.get_symmetric("contrast", config.max_contrast)) * (1 + is_jittered * tint)
    gain, offset = ops.barrier((gain, is_jittered * random.get_symmetric("brightness", config.max_brightness)))
    return jnp.clip(image * gain + offset, 0, 1)


def _jitter_hsv(config: Any, random: RandomParameters, image: Array) -> Array:
    shifted = augmentation_ops.shift_hsv(
        image,
        hue=random.get_symmetric("hue_shift", config.max_hue_shift),
        saturation=random.get_symmetric("saturation_shift", config.max_saturation_shift),
        value=random.get_symmetric("value_shift", config.max_value_shift),
    )
    return jnp.where(random.get_bernoulli("hsv", config.hsv_probability), shifted, image)
