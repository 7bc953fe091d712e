"""Converts uint8 pixels to model inputs, identically in training, evaluation and prediction."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
DERMOSCOPY_STD = 0.2  # Approximate, for pixel values from 0 to 1.


class ColorBalance(NamedTuple):
    """Maps pixel values to the range 0 to 1. Both fields broadcast against [..., 3, height, width]."""

    black: Array
    gain: Array

    def __call__(self, pixels: Array) -> Array:
        return jnp.clip((pixels - self.black) * self.gain, 0, 1)


def preprocess_images(pixels: Array, config: Any) -> Array:
    """Converts uint8 `pixels` [batch, height, width, 3] to floats. `config` is the `preprocess` section.

    Training calls the two stages separately, and augments between them.
    """
    balance = estimate_color_balance(pixels, method=config.balance)
    return normalize_images(balance(_to_channels_first(pixels)), method=config.standardise)


def estimate_color_balance(pixels: Array, *, method: str) -> ColorBalance:
    """Returns each image's color balance. `method` is a value of `preprocess.balance`."""
    planes, black = _to_channels_first(pixels), jnp.zeros((len(pixels), 1, 1, 1))
    if method == "min_max":
        minimum, maximum = planes.min((1, 2, 3), keepdims=True), planes.max((1, 2, 3), keepdims=True)
        return ColorBalance(minimum, 1 / jnp.maximum(maximum - minimum, 1))
    if method == "grey_world":
        means = planes.mean((2, 3), keepdims=True)
        return ColorBalance(black, means.mean(1, keepdims=True) / jnp.maximum(means, 1e-3) / 255)
    return ColorBalance(black, jnp.full_like(black, 1 / 255))


def normalize_images(planes: Array, *, method: str) -> Array:
    """Converts balanced `planes` [batch, 3, height, width] to model inputs [batch, height, width, 3].

    `method` is a value of `preprocess.standardise`.
    """
    if method == "imagenet":
        planes = (planes - IMAGENET_MEAN[:, None, None]) / IMAGENET_STD[:, None, None]
    if method == "image_mean":
        planes = (planes - planes.mean((2, 3), keepdims=True)) / DERMOSCOPY_STD
    return planes.transpose(0, 2, 3, 1)


def _to_channels_first(pixels: Array) -> Array:
    """A CPU vectorizes over planar channels much better than over interleaved ones."""
    return jnp.transpose(pixels, (0, 3, 1, 2)).astype(jnp.float32)
