"""Converts logits at the model's resolution to a mask at the image's resolution."""

import numpy as np
from PIL import Image

from mcan_jax.geometry.components import label_components

CellIndices = tuple[np.ndarray, np.ndarray]  # Rows and columns.
MIN_SPARSE_UPSAMPLING_FACTOR = 4  # Below it, resizing the whole map is faster than interpolating the boundary.


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def keep_largest_component(probability: np.ndarray, *, threshold: float) -> np.ndarray:
    """Sets the holes of the largest component to 1, and all other components to 0."""
    is_kept = fill_holes(select_largest_component(probability >= threshold))
    return override_probability(probability, is_kept, threshold=threshold)


def select_largest_component(mask: np.ndarray) -> np.ndarray:
    """Returns the largest 4-connected component of `mask`."""
    labels = label_components(mask)
    return mask & (labels == np.bincount(labels[mask], minlength=1).argmax())


def select_components(mask: np.ndarray, cells: np.ndarray | CellIndices) -> np.ndarray:
    """Returns the 4-connected components of `mask` that contain one of `cells`, which may be a bool mask."""
    labels = label_components(mask)
    is_selected = np.zeros(labels.max() + 1, bool)
    is_selected[labels[cells]] = True
    return is_selected.take(labels) & mask


def fill_holes(mask: np.ndarray, *, kept_cells: CellIndices | None = None) -> np.ndarray:
    """Fills the holes of `mask`, except those that contain one of `kept_cells`."""
    rows, columns = kept_cells or np.zeros((2, 0), int)
    background = np.pad(~mask, 1, constant_values=True)  # The padding connects all that is outside.
    return ~select_components(background, (np.append(rows + 1, 0), np.append(columns + 1, 0)))[1:-1, 1:-1]


def override_probability(probability: np.ndarray, mask: np.ndarray, *, threshold: float) -> np.ndarray:
    """Sets `probability` to 0 or 1 wherever thresholding it disagrees with `mask`."""
    return np.where(mask == (probability >= threshold), probability, mask)


def resize_probability(probability: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    """Resizes a float32 map bilinearly to `shape`, which is a height and a width."""
    if probability.shape == shape:
        return probability
    return np.asarray(Image.fromarray(probability).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def compute_mask(probability: np.ndarray, *, shape: tuple[int, ...], threshold: float) -> np.ndarray:
    """Returns `resize_probability(probability, shape=shape) >= threshold`, without a full-size float array.

    Each output pixel lies between two rows of `probability`, and needs interpolation only where they disagree.
    """
    (height, width), row_count = shape, len(probability)
    if height < MIN_SPARSE_UPSAMPLING_FACTOR * row_count:
        return resize_probability(probability, shape=shape) >= threshold
    resized_rows = resize_probability(probability, shape=(row_count, width))
    is_lesion = resized_rows >= threshold
    positions = np.clip((np.arange(height) + 0.5) * (row_count / height) - 0.5, 0, row_count - 1)
    upper_rows = positions.astype(int)
    mask = is_lesion[upper_rows]
    rows, columns = np.divmod(np.flatnonzero(is_lesion[:-1] != is_lesion[1:]), width)
    upper_values, lower_values = resized_rows[rows, columns], resized_rows[rows + 1, columns]
    first_output_rows = np.searchsorted(upper_rows, np.arange(row_count))
    starts, ends = first_output_rows[rows], first_output_rows[rows + 1]
    for offset in range((ends - starts).max(initial=0)):
        output_rows = np.minimum(starts + offset, ends - 1)
        weights = positions[output_rows] - rows
        values = (1 - weights) * upper_values + weights * lower_values
        mask[output_rows, columns] = values.astype(np.float32) >= threshold
    return mask
