"""Augmentation operations: letterbox, vignette, shading, blur, color changes and copy-paste.

An `image` is float [3, height, width] from 0 to 1, and `pixels` is uint8 [height, width, 3]. The coordinates
`y` and `x` run from −1 to 1 across the image.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mcan_jax import ops
from mcan_jax.data.augmentation import sampling
from mcan_jax.data.augmentation.random_parameters import RandomParameters

EDGES = ("top", "bottom", "left", "right")
CHANNELS = ("red", "green", "blue")
# These strings seed the random parameters, so changing one changes every seeded run.
PARAMETER_NAMES = (
    *("darkness", "brownness", "lesion_fading", "shade_down", "shade_across", "shade_outwards"),
    *("ring_radius", "ring_shape", "ring_softness", "skin_patch"),
    *("second_size", "second_direction", "second_distance", "blur_radius"),
    *("bars_layout", "bars_even", "bars_kind", "bars_grey", "bars_red", "bars_blue"),
    *(f"bar_{edge}" for edge in EDGES),
    *("recolor_direction", *(f"recolor_{channel}" for channel in CHANNELS)),
)
MAX_BAR_FRACTION = 0.33  # Of the image size: about that of a portrait phone screenshot.
PATCH_GRID_SIZE = 4
BLACK_THRESHOLD = 40  # Of 255.
# A recolored lesion's RGB difference from the skin, per unit of mean difference.
LESION_COLOR_DIRECTIONS = {
    "blue_gray": (1.5, 1.0, 0.6),
    "gray": (1.25, 0.95, 0.8),
    "red": (0.25, 1.4, 1.2),
    "pink": (0.1, 0.8, 0.5),
    "pale": (-0.3, -0.6, -0.6),
}
MAX_DIRECTION_JITTER = 0.15
RECOLOR_FEATHER_SIGMA = 0.015  # A fraction of the image size.
HUE_RANGE, CHANNEL_RANGE = 180, 255  # OpenCV's scales: of hue, and of saturation and value.
PRIMARY_HUES = np.array([0, 2, 4], np.float32)[:, None, None]  # Of red, green and blue, in units of 60°.


class Letterbox(NamedTuple):
    """The fraction of the image that the bar at each edge covers."""

    top: Array
    bottom: Array
    left: Array
    right: Array

    def compute_coordinates(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Returns y [height, 1] and x [width], which are ±1 at the outermost pixels between the bars."""
        y, x = (jnp.asarray(np.linspace(-1, 1, size, dtype=np.float32)) for size in shape)
        y = (y - self.top + self.bottom) / (1 - self.top - self.bottom)
        return y[:, None], (x - self.left + self.right) / (1 - self.left - self.right)


def sample_letterbox(random: RandomParameters, is_enabled: Array) -> Letterbox:
    """Samples bars at the top and bottom, the left and right, or all edges. Half are symmetric."""
    top, bottom, left, right = (random.get_uniform(f"bar_{edge}", 0, MAX_BAR_FRACTION) for edge in EDGES)
    is_symmetric, layout = random.get_bernoulli("bars_even", 0.5), random.get_uniform("bars_layout", 0, 3)
    bottom, right = jnp.where(is_symmetric, top, bottom), jnp.where(is_symmetric, left, right)
    vertical = is_enabled * jnp.select([layout < 1, layout < 2], [1.0, 0.0], 0.7)
    horizontal = is_enabled * jnp.select([layout < 1, layout < 2], [0.0, 1.0], 0.7)
    return Letterbox(top * vertical, bottom * vertical, left * horizontal, right * horizontal)


def sample_letterbox_color(random: RandomParameters) -> Array:
    """Returns white, black or a tinted gray, as [3, 1, 1]."""
    red, blue = random.get_symmetric("bars_red", 0.08), random.get_symmetric("bars_blue", 0.08)
    gray = jnp.clip(random.get_uniform("bars_grey", 0, 1) + jnp.stack([red, jnp.zeros(()), blue]), 0, 1)
    kind = random.get_uniform("bars_kind", 0, 3)
    return jnp.select([kind < 1, kind < 2], [jnp.ones(3), jnp.zeros(3)], gray)[:, None, None]


def sample_vignette(random: RandomParameters, y: Array, x: Array, *, min_radius: float) -> Array:
    """Returns the gain inside a dermatoscope's black ring, which is elliptical after resizing to a square."""
    radius = random.get_uniform("ring_radius", min_radius, 1.4)
    aspect = 1.2 ** random.get_symmetric("ring_shape", 1)
    distance = jnp.sqrt((y / aspect) ** 2 + (x * aspect) ** 2)
    return jnp.clip((radius - distance) / random.get_uniform("ring_softness", 0.01, 0.15), 0, 1)


def sample_shading(random: RandomParameters, y: Array, x: Array) -> Array:
    """Returns the gain of uneven illumination: a linear gradient and a radial falloff."""
    gradient = random.get_symmetric("shade_down", 0.2) * y + random.get_symmetric("shade_across", 0.2) * x
    return 1 + gradient - random.get_uniform("shade_outwards", 0, 0.2) * (y**2 + x**2)


def darken_skin(image: Array, random: RandomParameters) -> Array:
    """Simulates melanin, which absorbs blue most. It also lowers the lesion's contrast."""
    brownness = random.get_uniform("brownness", 0.2, 1)
    absorption = jnp.stack([jnp.ones(()), 1 + 0.5 * brownness, 1 + brownness])[:, None, None]
    faded = image + random.get_uniform("lesion_fading", 0, 0.8) * image * (1 - image)
    return faded * jnp.exp(-random.get_uniform("darkness", 0.2, 1.0) * absorption)


def blur_image(image: Array, sigma: Array | float) -> Array:
    """Applies a separable Gaussian blur as two matrix products. `sigma` is a fraction of the image size."""

    def build_blur_matrix(size: int) -> Array:
        positions = np.arange(size, dtype=np.float32) / size
        exponents = 0.5 * ((positions[:, None] - positions) / sigma) ** 2
        weights = jnp.where(exponents < 8, jnp.exp(-jnp.minimum(exponents, 8)), 0)
        return ops.barrier(weights / weights.sum(0))

    _, height, width = image.shape
    return jnp.einsum("chw,hy->cyw", image @ build_blur_matrix(width), build_blur_matrix(height))


def feather_mask(mask: Array, sigma: Array | float) -> Array:
    """Returns an alpha map that is 1 on `mask` and fades outside it, so that its edge is not the contour."""
    return jnp.clip(2 * blur_image(mask[None], sigma)[0], 0, 1)


def recolor_lesion(image: Array, alpha: Array, skin_color: Array, random: RandomParameters) -> Array:
    """Keeps each pixel's mean difference from `skin_color`, along another RGB direction, blended by `alpha`."""
    directions = jnp.array(list(LESION_COLOR_DIRECTIONS.values()))
    index = random.get_uniform("recolor_direction", 0, len(directions)).astype(jnp.int32)
    jitter = jnp.stack([random.get_symmetric(f"recolor_{name}", MAX_DIRECTION_JITTER) for name in CHANNELS])
    direction = ops.barrier(directions[index] + jitter)[:, None, None]
    difference = skin_color.mean() - (image[0] + image[1] + image[2]) / 3
    return image + alpha * (jnp.clip(skin_color - difference * direction, 0, 1) - image)


def shift_hsv(image: Array, *, hue: Array, saturation: Array, value: Array) -> Array:
    """Adds offsets on OpenCV's scales. The hue wraps around, and the saturation and value are clipped."""
    red, green, blue = image
    maximum, minimum = jnp.maximum(jnp.maximum(red, green), blue), jnp.minimum(jnp.minimum(red, green), blue)
    chroma = jnp.maximum(maximum - minimum, 1e-12)
    new_hue = jnp.select(
        [red == maximum, green == maximum],
        [(green - blue) / chroma, 2 + (blue - red) / chroma],
        4 + (red - green) / chroma,
    )
    new_hue += 6 * hue / HUE_RANGE
    old_saturation = (maximum - minimum) / jnp.maximum(maximum, 1e-12)
    new_saturation = jnp.clip(old_saturation + saturation / CHANNEL_RANGE, 0, 1)
    new_value = jnp.clip(maximum + value / CHANNEL_RANGE, 0, 1)
    # A channel is at its maximum within 60° of its primary hue, and at its minimum beyond 120°.
    distance = jnp.abs((new_hue - PRIMARY_HUES + 3) % 6 - 3)
    return new_value * (1 - new_saturation * jnp.clip(distance - 1, 0, 1))


def estimate_skin_color(pixels: Array, mask: Array) -> Array:
    """Returns the mean of `pixels` outside the uint8 `mask` and any vignette: [3, 1, 1], from 0 to 255."""
    colors = pixels[::4, ::4].astype(jnp.float32)
    weights = ((mask[::4, ::4] < 128) & (colors.max(-1) > BLACK_THRESHOLD)) + 1e-6
    return ((colors * weights[..., None]).sum((0, 1)) / weights.sum())[:, None, None]


def locate_lesion(mask: Array) -> tuple[Array, Array, Array]:
    """Returns the center row and column of the uint8 `mask`'s bounding box, and its longer edge.

    The edge is a fraction of the image size. For an empty mask, the box is the whole image.
    """
    centers, extents = [], []
    for is_lesion in (mask.max(1) > 127, mask.max(0) > 127):
        first, last = jnp.argmax(is_lesion), len(is_lesion) - 1 - jnp.argmax(is_lesion[::-1])
        centers.append((first + last) / 2)
        extents.append((last - first + 1) / len(is_lesion))
    return centers[0], centers[1], jnp.maximum(*extents)


def sample_skin_patch(random: RandomParameters, pixels: Array, mask: Array) -> tuple[Array, Array, Array]:
    """Samples a bright, lesion-free cell of a grid. Returns its top, its left, and whether one exists."""
    height, width = (size // PATCH_GRID_SIZE for size in mask.shape)

    def split_patches(values: Array) -> Array:
        values = values[: PATCH_GRID_SIZE * height, : PATCH_GRID_SIZE * width]
        return values.reshape(PATCH_GRID_SIZE, height, PATCH_GRID_SIZE, width)

    is_lesion_free = split_patches(mask).max((1, 3)) < 26
    is_bright = split_patches(pixels[..., 0]).mean((1, 3)) > 2 * BLACK_THRESHOLD
    counts = jnp.cumsum((is_lesion_free & is_bright).ravel())
    index = jnp.argmax(counts > random.get_uniform("skin_patch", 0, 1) * counts[-1])
    row, column = jnp.divmod(index, PATCH_GRID_SIZE)
    return row * height, column * width, counts[-1] > 0


def sample_lesion_copy(
    random: RandomParameters, pixels: Array, mask: Array, y: Array, x: Array
) -> tuple[Array, Array, Array]:
    """Samples an off-center copy of the lesion. Returns its pixels, its mask, and a soft disk as its alpha."""
    weights = mask.astype(jnp.float32) / 255
    area = weights.sum() + 1
    row, column = (weights.sum(axis) @ jnp.arange(mask.shape[1 - axis]) / area for axis in (1, 0))
    angle = random.get_symmetric("second_direction", np.pi)
    distance = random.get_uniform("second_distance", 0.5, 0.9)
    row, column, radius, copy_radius, center_y, center_x = ops.barrier(
        (
            *(row, column, jnp.sqrt(area / np.pi), random.get_uniform("second_size", 0.1, 0.3)),
            *(distance * jnp.sin(angle), distance * jnp.cos(angle)),
        )
    )
    y, x = (y - center_y) / copy_radius, (x - center_x) / copy_radius  # In units of the lesion's radius.
    rows, columns = jnp.broadcast_arrays(row + y * radius, column + x * radius)
    copy, copy_mask = sampling.sample_pixels(pixels, mask, rows, columns, interpolation="nearest")
    return copy, copy_mask / 255, jnp.clip((1.7 - jnp.sqrt(y**2 + x**2)) / 0.5, 0, 1)
