"""Connected components of a binary mask, and the rule for which of them count as lesions.

Components are labeled on the mask's run-length encoding. For a large mask this takes a fraction of the time
and memory of `scipy.ndimage.label`, which writes an int32 for every pixel. Importing SciPy would also double
the start-up time of a prediction.
"""

import dataclasses

import numpy as np

Box = tuple[int, int, int, int]  # Left, top, right and bottom in pixels. Right and bottom are exclusive.

# A component other than the largest is a lesion if it has MIN_LESION_PIXELS and reaches either fraction.
MIN_LESION_PIXELS = 9
MIN_FRACTION_OF_LARGEST = 0.01
MIN_FRACTION_OF_IMAGE = 0.001
# These bound the cost of measuring the lesions of a noisy or striped mask.
MAX_LESION_COUNT = 1000
MAX_BOX_COVERAGE = 8  # The total area of the bounding boxes, divided by the image's area.


@dataclasses.dataclass(frozen=True, eq=False)
class Component:
    """One 8-connected component of a mask."""

    runs: np.ndarray  # As `find_runs` returns them.
    box: Box
    area: int
    image_shape: tuple[int, ...]

    @property
    def local_mask(self) -> np.ndarray:
        """The component within `box`, as a bool array."""
        left, top, right, bottom = self.box
        height, width = bottom - top, right - left
        boundaries = (self.runs[:, :1] - top) * width + self.runs[:, 1:] - left
        lengths = np.diff(boundaries.ravel(), prepend=0, append=height * width)
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)

    def to_mask(self) -> np.ndarray:
        """Returns the component as a bool array of `image_shape`."""
        mask = np.zeros(self.image_shape, bool)
        mask[to_slices(self.box)] = self.local_mask
        return mask


def to_slices(box: Box) -> tuple[slice, slice]:
    """Returns the row and column slices that index `box`."""
    left, top, right, bottom = box
    return slice(top, bottom), slice(left, right)


def normalize_box(box: Box, shape: tuple[int, ...]) -> tuple[float, float, float, float]:
    """Returns `box` as fractions of the width and height of an image of `shape`."""
    (left, top, right, bottom), (height, width) = box, shape
    return left / width, top / height, right / width, bottom / height


def compute_bounding_box(mask: np.ndarray) -> Box | None:
    """Returns the bounding box of the nonzero pixels of `mask`, or None if there are none."""
    rows = np.flatnonzero(mask.any(1))
    if not len(rows):
        return None
    top, bottom = int(rows[0]), int(rows[-1]) + 1
    columns = np.flatnonzero(mask[top:bottom].any(0))
    return int(columns[0]), top, int(columns[-1]) + 1, bottom


def find_runs(mask: np.ndarray) -> np.ndarray:
    """Returns the horizontal runs of `mask` in raster order, as int32 [count, 3]: row, start, exclusive end."""
    if not (box := compute_bounding_box(mask)):
        return np.zeros((0, 3), np.int32)
    left, top, _, _ = box
    transitions = np.diff(mask[to_slices(box)], axis=1, prepend=False, append=False)
    rows, columns = np.divmod(np.flatnonzero(transitions).astype(np.int32), transitions.shape[1])
    return np.stack([rows[::2] + top, columns[::2] + left, columns[1::2] + left], axis=1)


def find_lesions(mask: np.ndarray) -> list[Component]:
    """Returns the 8-connected components of `mask` that are large enough to be lesions, largest first.

    Args:
        mask: bool [height, width].

    Returns:
        The largest component, whatever its size, and those that reach the minimum size. The list ends early
        at `MAX_LESION_COUNT` or `MAX_BOX_COVERAGE`.

    Example:
        >>> [lesion.area for lesion in find_lesions(np.ones((30, 40), bool))]
        [1200]
    """
    runs = find_runs(mask)
    if not len(runs):
        return []
    labels = _label_runs(runs, width=mask.shape[1], connectivity=8)
    areas = np.bincount(labels, runs[:, 2] - runs[:, 1])
    min_area = min(MIN_FRACTION_OF_LARGEST * areas.max(), MIN_FRACTION_OF_IMAGE * mask.size)
    candidates = np.union1d(np.flatnonzero(areas >= max(min_area, MIN_LESION_PIXELS)), areas.argmax())
    order = np.argsort(labels, kind="stable")
    sorted_labels = labels[order]

    lesions, total_box_area = [], 0
    for label in candidates[np.argsort(-areas[candidates], kind="stable")][:MAX_LESION_COUNT]:
        start, end = np.searchsorted(sorted_labels, [label, label + 1])
        rows, starts, ends = (component_runs := runs[order[start:end]]).T
        box = left, top, right, bottom = int(starts.min()), int(rows[0]), int(ends.max()), int(rows[-1]) + 1
        total_box_area += (right - left) * (bottom - top)
        if total_box_area > MAX_BOX_COVERAGE * mask.size:
            break
        lesions.append(Component(component_runs, box, int(areas[label]), mask.shape))
    return lesions


def label_components(mask: np.ndarray) -> np.ndarray:
    """Returns a positive label for each 4-connected component, and 0 elsewhere. Labels are not consecutive."""
    runs, width = find_runs(mask), mask.shape[1]
    values = np.zeros(2 * len(runs) + 1, int)
    values[1::2] = 1 + _label_runs(runs, width=width, connectivity=4)
    boundaries = runs[:, :1] * width + runs[:, 1:]
    return np.repeat(values, np.diff(boundaries.ravel(), prepend=0, append=mask.size)).reshape(mask.shape)


def _label_runs(runs: np.ndarray, *, width: int, connectivity: int) -> np.ndarray:
    """Labels each run with the index of the first run of its component, by vectorized union-find."""
    labels = np.arange(len(runs))
    first, second = _find_adjacent_runs(runs, width=width, connectivity=connectivity)
    while len(first):
        np.minimum.at(labels, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(compressed := labels[labels], labels):
            labels = compressed
        first, second = labels[first], labels[second]
        is_unmerged = first != second
        first, second = first[is_unmerged], second[is_unmerged]
    return labels


def _find_adjacent_runs(runs: np.ndarray, *, width: int, connectivity: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index pairs of runs that touch.

    Of two runs that touch, one is the other's leftmost neighbor in its row, so two searches find all pairs.
    """
    stride = width + 1
    starts, ends = (runs[:, 0] * stride + runs[:, column] for column in (1, 2))
    if connectivity == 4:  # Runs that only meet at a corner do not touch.
        ends -= 1
    indices, neighbors = [], []
    for offset in (-stride, stride):
        candidates = np.searchsorted(ends, starts + offset).clip(max=len(runs) - 1)
        is_adjacent = (starts[candidates] <= ends + offset) & (ends[candidates] >= starts + offset)
        indices.append(np.flatnonzero(is_adjacent))
        neighbors.append(candidates[is_adjacent])
    return np.concatenate(indices), np.concatenate(neighbors)
