"""Measures a mask's level: how tightly it is drawn around its lesion.

Some annotators follow the dark core, and some include the pale halo. Without the level, a model infers the
annotation style from the camera. So the loss is conditioned on each mask's level, and prediction fixes one.
"""

import numpy as np
from scipy import ndimage

# The background color is sampled between these distances from the mask, as fractions of the image size.
MIN_RING_DISTANCE, MAX_RING_DISTANCE = 3 / 224, 16 / 224
CONTRAST_STD = 0.13  # Of `measure_contour_contrast` on ISIC 2017.
MAX_MASK_LEVEL = 2.5


def measure_contour_contrast(pixels: np.ndarray, mask: np.ndarray) -> float:
    """Returns the contour's median color on a scale from the background's (0) to the lesion's (1).

    It is NaN if `mask` is empty or full, or if the lesion has no contrast.
    """
    size, distance = len(mask), ndimage.distance_transform_edt(~mask)
    ring = (distance > MIN_RING_DISTANCE * size) & (distance <= MAX_RING_DISTANCE * size)
    if not mask.any() or not ring.any():
        return np.nan
    smoothed = ndimage.gaussian_filter(pixels.astype(np.float32), size / 150, axes=(0, 1))
    difference = smoothed - np.median(smoothed[ring], axis=0)
    projection = difference @ difference[mask].mean(0)
    contour = ndimage.binary_dilation(mask) & ~ndimage.binary_erosion(mask, border_value=1)
    lesion_value = np.percentile(projection[mask], 75)
    return float(np.median(projection[contour]) / lesion_value) if lesion_value > 0 else np.nan


def compute_levels(contrasts: np.ndarray) -> np.ndarray:
    """Converts `contrasts` to levels: 0 for the median and for NaN, and 1 for CONTRAST_STD tighter."""
    if np.isnan(contrasts).all():
        return np.zeros(len(contrasts), np.float32)
    levels = np.nan_to_num((contrasts - np.nanmedian(contrasts)) / CONTRAST_STD)
    return np.clip(levels, -MAX_MASK_LEVEL, MAX_MASK_LEVEL).astype(np.float32)
