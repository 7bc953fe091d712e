"""A perceptual hash that survives resizing, recompression, tinting, flips and 90° rotations.

Lesions are similar in overall shape, so the hash keeps only texture: the sign of a mixed derivative of the
brightness, or zero, at each point of a coarse grid. Model files store it, so it must never change.
"""

import functools
from collections.abc import Iterator

import numpy as np
from PIL import Image

GRID_SIZE = 20
HASH_BYTES = 2 * GRID_SIZE**2 // 8
MIN_DERIVATIVE, BLACK_LEVEL = 0.6, 16  # In gray levels.
# The cosine similarity of near-duplicates reaches CHANCE_MARGIN / sqrt(nonzero count), clipped to this range.
MIN_THRESHOLD, MAX_THRESHOLD, CHANCE_MARGIN = 0.5, 0.9, 9.0
BLOCK_SIZE = 2048  # Images per matmul operand. On a busy machine, BLAS threads make small matmuls slow.


def compute_hash(pixels: np.ndarray) -> np.ndarray:
    """Hashes a resized image, uint8 [size, size, 3], to uint8 [HASH_BYTES]."""
    gray = np.asarray(
        Image.fromarray(pixels).convert("F").resize((GRID_SIZE + 2,) * 2, Image.Resampling.BILINEAR)
    )
    derivatives = np.diff(np.diff(gray, 2, axis=0), 2, axis=1)
    # All images from one dermatoscope have the same black vignette.
    derivatives[np.lib.stride_tricks.sliding_window_view(gray < BLACK_LEVEL, (3, 3)).any((2, 3))] = 0
    return np.packbits([derivatives > MIN_DERIVATIVE, derivatives < -MIN_DERIVATIVE])


def find_duplicates(hashes: np.ndarray, *, references: np.ndarray) -> np.ndarray:
    """Returns, for each of `hashes`, the index of its closest near-duplicate in `references`, or -1."""
    indices, best_scores = np.full(len(hashes), -1), np.zeros(len(hashes))
    for row, column, scores in _iterate_matching_blocks(hashes, references, same_orientation=False):
        improved = np.flatnonzero(scores.max(1) > best_scores[row : row + len(scores)])
        indices[row + improved] = column + scores[improved].argmax(1)
        best_scores[row + improved] = scores[improved].max(1)
    return np.where(best_scores >= 1, indices, -1)


def find_duplicate_pairs(hashes: np.ndarray, *, same_orientation: bool = False) -> list[tuple[int, int]]:
    """Returns enough index pairs to connect each group of near-duplicates in `hashes`.

    With `same_orientation`, flipped and rotated images do not match.
    """
    distinct, first_indices, inverse = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
    pairs = [
        (index, first_indices[group]) for index, group in enumerate(inverse.ravel()) if distinct[group].any()
    ]
    for row, column, scores in _iterate_matching_blocks(distinct, distinct, same_orientation=same_orientation):
        rows, columns = np.nonzero(scores >= 1)
        pairs += zip(first_indices[row + rows], first_indices[column + columns], strict=True)
    return [(int(first), int(second)) for first, second in pairs if first != second]


def _iterate_matching_blocks(
    hashes: np.ndarray, references: np.ndarray, *, same_orientation: bool
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yields the first row, first column and scores of each block of the score matrix that has a match."""
    embed = _unpack_vectors if same_orientation else _decompose_by_symmetry
    columns = range(0, len(references), BLOCK_SIZE)
    reference_blocks = [embed(references[column : column + BLOCK_SIZE]) for column in columns]
    for row in range(0, len(hashes), BLOCK_SIZE):
        block = embed(hashes[row : row + BLOCK_SIZE])
        for column, reference_block in zip(columns, reference_blocks, strict=True):
            if hashes is references and column < row:  # The matrix is symmetric.
                continue
            if same_orientation:
                scores = np.inner(block, reference_block)
            else:
                scores = _score_best_symmetry(block, reference_block)
            if scores.max() >= 1:
                yield row, column, scores


def _unpack_vectors(hashes: np.ndarray) -> np.ndarray:
    """Returns vectors whose inner product reaches 1 for near-duplicates. A blank image matches nothing."""
    positive, negative = np.split(np.unpackbits(hashes, axis=1).view(np.int8), 2, axis=1)
    nonzero_counts = np.maximum((positive | negative).sum(1, keepdims=True), 1)
    thresholds = np.clip(CHANCE_MARGIN / np.sqrt(nonzero_counts), MIN_THRESHOLD, MAX_THRESHOLD)
    return (positive - negative) / np.sqrt(nonzero_counts * thresholds).astype(np.float32)


def _decompose_by_symmetry(hashes: np.ndarray) -> np.ndarray:
    """Returns the even and odd components under each flip: [2, 2, images, GRID_SIZE / 2, GRID_SIZE / 2]."""
    grids, half_size = _unpack_vectors(hashes).reshape(-1, GRID_SIZE, GRID_SIZE), GRID_SIZE // 2
    left, right = grids[..., :half_size], np.flip(grids[..., half_size:], -1)
    grids = np.array([left + right, left - right])
    top, bottom = grids[..., :half_size, :], np.flip(grids[..., half_size:, :], -2)
    return np.array([top + bottom, top - bottom]) / 2


def _score_best_symmetry(components: np.ndarray, reference_components: np.ndarray) -> np.ndarray:
    """Returns the maximum inner product over the 8 flips and 90° rotations.

    A flip only negates the odd components, so 4 flips cost one matmul. The transpose gives the other 4.
    """
    scores = []
    for operand in (components, components.swapaxes(0, 1).mT):
        (even, odd_x), (odd_y, odd_xy) = _flatten_grids(operand) @ _flatten_grids(reference_components).mT
        scores += [even + odd_xy + abs(odd_x + odd_y), even - odd_xy + abs(odd_x - odd_y)]
    return functools.reduce(np.maximum, scores)


def _flatten_grids(components: np.ndarray) -> np.ndarray:
    return components.reshape(*components.shape[:3], -1)
