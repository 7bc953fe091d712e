"""Finds pairs of images with matching keypoints, in near-linear time.

Sorting bit rotations of the codes gives candidate pairs. Only those are verified geometrically.

Generated splits depend on these constants, and stored runs on their splits. Changing one needs a new value of
`Splitting.duplicate_search`.
"""

import numpy as np

from lesion_io.duplicates.keypoint_descriptors import KEYPOINT_COUNT, Keypoints, rotate_bits
from lesion_io.parallel import map_in_threads

# Candidate search.
BIT_ROTATION_COUNT, NEIGHBOR_OFFSETS = 16, range(-4, 4)
MAX_HAMMING_DISTANCE, MIN_VOTES = 14, 2
# Verification. Each inlier scores 1 for each bit by which its match is closer than a chance match.
CHANCE_HAMMING_DISTANCE, MIN_SCORE = 24, 60
MAX_DISTORTION, MAX_FRAME_DEVIATION, MAX_ZOOM = 0.25, 0.5, 2.0
FULL_SCORE_SPREAD = 0.07  # Inliers in a narrower band score less, because they may be a watermark or a ruler.
PAIR_BATCH_SIZE = 512


def find_pairs(descriptors: np.ndarray, *, references: np.ndarray) -> np.ndarray:
    """Returns the near-duplicates as [pairs, 2] of indices into `descriptors` and `references`.

    Both have one row of `compute_descriptors` per image.
    """
    pairs, scores = score_candidate_pairs(descriptors, references=references)
    return pairs[scores >= MIN_SCORE]


def score_candidate_pairs(descriptors: np.ndarray, *, references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the candidate pairs of `find_pairs`, and their scores."""
    keypoints, reference_keypoints = Keypoints.from_bytes(descriptors), Keypoints.from_bytes(references)

    def search_references(queries: Keypoints) -> tuple[np.ndarray, np.ndarray]:
        pairs = _find_candidate_pairs(queries, reference_keypoints)
        scores = [
            _score_pairs(queries.select_images(batch[:, 0]), reference_keypoints.select_images(batch[:, 1]))
            for batch in np.array_split(pairs, len(pairs) // PAIR_BATCH_SIZE + 1)
        ]
        return pairs, np.concatenate(scores)

    pairs, scores = zip(
        *map_in_threads(search_references, (keypoints, keypoints.flip_vertically())), strict=True
    )
    return np.concatenate(pairs), np.concatenate(scores)


def has_too_few_keypoints(descriptors: np.ndarray) -> np.ndarray:
    """Returns, for each image, whether it has too few keypoints for a cropped or rotated copy to be found."""
    return Keypoints.from_bytes(descriptors).is_valid.sum(1) < KEYPOINT_COUNT // 4


def _find_candidate_pairs(queries: Keypoints, references: Keypoints) -> np.ndarray:
    """Returns the image pairs with MIN_VOTES similar codes. Those sort close together under some rotation."""
    valid_queries, valid_references = np.flatnonzero(queries.is_valid), np.flatnonzero(references.is_valid)
    if not len(valid_references):
        return np.empty((0, 2), int)
    image_count, votes = len(references.codes), np.empty(0, int)
    for shift in range(0, 64, 64 // BIT_ROTATION_COUNT):
        codes, query_indices = _sort_rotated_codes(queries, valid_queries, shift)
        reference_codes, reference_indices = _sort_rotated_codes(references, valid_references, shift)
        positions = np.searchsorted(reference_codes, codes)
        vote_arrays = [votes]
        for offset in NEIGHBOR_OFFSETS:
            neighbors = np.clip(positions + offset, 0, len(valid_references) - 1)
            matches = np.flatnonzero(
                np.bitwise_count(codes ^ reference_codes[neighbors]) <= MAX_HAMMING_DISTANCE
            )
            reference_images = reference_indices[neighbors[matches]] // KEYPOINT_COUNT
            vote_arrays.append(query_indices[matches] * image_count + reference_images)
        # A keypoint votes once per image. Duplicates match under every rotation, so repeats would fill memory.
        votes = np.unique_counts(np.concatenate(vote_arrays)).values
    query_images = votes // image_count // KEYPOINT_COUNT
    pair_ids, vote_counts = np.unique_counts(query_images * image_count + votes % image_count)
    return np.stack(np.divmod(pair_ids[vote_counts >= MIN_VOTES], image_count), axis=1)


def _sort_rotated_codes(keypoints: Keypoints, indices: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray]:
    codes = rotate_bits(keypoints.codes.ravel()[indices], shift)
    order = np.argsort(codes)
    return codes[order], indices[order]


def _score_pairs(first: Keypoints, second: Keypoints) -> np.ndarray:
    """Returns, for each image pair, the inlier score of the best similarity transform from one match."""
    distances = np.bitwise_count(first.codes[:, :, None] ^ second.codes[:, None])
    distances[~(first.is_valid[:, :, None] & second.is_valid[:, None])] = 64
    matches = distances.argmin(2)
    nearest, second_nearest, *_ = np.moveaxis(np.sort(distances.astype(np.int32)), 2, 0)
    # Round blobs and straight edges are in every image. Their codes resemble others, or their own mirror image.
    asymmetry = np.bitwise_count(first.codes ^ first.flip_vertically().codes)
    scores = np.maximum(np.minimum(second_nearest, asymmetry).clip(max=CHANCE_HAMMING_DISTANCE) - nearest, 0)
    is_mutual = np.take_along_axis(distances.argmin(1), matches, 1) == np.arange(KEYPOINT_COUNT)

    positions, frames = (np.take_along_axis(field, matches, 1) for field in (second.positions, second.frames))
    transforms = frames / first.frames  # The zoom and rotation from each keypoint to its match.
    scores[~is_mutual | (abs(transforms) > MAX_ZOOM) | (abs(transforms) < 1 / MAX_ZOOM)] = 0

    # The axes below are [pair, hypothesis, keypoint].
    hypotheses = transforms[:, :, None]
    expected = hypotheses * (first.positions[:, None] - first.positions[:, :, None])
    actual = positions[:, None] - positions[:, :, None]
    does_position_fit = abs(actual - expected) <= MAX_DISTORTION * abs(actual)
    does_frame_fit = abs(transforms[:, None] - hypotheses) < MAX_FRAME_DEVIATION * abs(hypotheses)
    inlier_scores = (does_position_fit & does_frame_fit) * scores[:, None]
    best_scores = inlier_scores[np.arange(len(scores)), inlier_scores.sum(2).argmax(1)]
    spread = _compute_min_spread(positions, weights=best_scores)
    return best_scores.sum(1) * np.minimum(spread / FULL_SCORE_SPREAD, 1)


def _compute_min_spread(positions: np.ndarray, *, weights: np.ndarray) -> np.ndarray:
    """Returns the weighted standard deviation of each row of `positions` along its minor axis."""
    weights = weights / np.maximum(weights.sum(1, keepdims=True), 1)
    offsets = positions - (weights * positions).sum(1, keepdims=True)
    variances = ((weights * abs(offsets) ** 2).sum(1) - abs((weights * offsets**2).sum(1))) / 2
    return np.sqrt(np.maximum(variances, 0))
