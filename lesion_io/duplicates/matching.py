"""Finds near-duplicate images by their perceptual hashes, keypoint descriptors or names."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from lesion_io.duplicates import keypoint_descriptors, keypoint_search, perceptual_hash

# Roboflow exports each augmented variant of NAME.jpg as NAME_jpg.rf.HASH.jpg.
ROBOFLOW_ID = re.compile(r"(.+?)(_(jpe?g|png|bmp|tiff?|webp))?[._-]rf[._-][0-9a-z]{16,}", re.IGNORECASE)


class ImageDescriptors(NamedTuple):
    """The perceptual hashes and keypoint descriptors of a set of images, as one uint8 row per image."""

    hashes: np.ndarray
    keypoints: np.ndarray

    @classmethod
    def from_images(cls, images: Iterable[np.ndarray]) -> Self:
        """Computes the descriptors of resized `images`, each uint8 [size, size, 3]."""
        rows = [
            (perceptual_hash.compute_hash(image), keypoint_descriptors.compute_descriptors(image))
            for image in images
        ]
        return cls(*map(np.array, zip(*rows, strict=True)))


def find_duplicates(queries: ImageDescriptors, *, references: ImageDescriptors) -> np.ndarray:
    """Searches `references` for a near-duplicate of each of `queries`.

    Args:
        queries: The images to search for.
        references: The images to search in. Without their keypoints, crops and small rotations are missed.

    Returns:
        For each query, the index of a near-duplicate in `references`, or -1.

    Example:
        >>> test, train = map(ImageDescriptors.from_images, (test_images, train_images))
        >>> is_leaked = find_duplicates(test, references=train) >= 0
    """
    indices = perceptual_hash.find_duplicates(queries.hashes, references=references.hashes)
    unmatched = np.flatnonzero(indices < 0)
    rows, matches = keypoint_search.find_pairs(queries.keypoints[unmatched], references=references.keypoints).T
    indices[unmatched[rows]] = matches
    return indices


def find_duplicate_pairs(descriptors: ImageDescriptors) -> list[tuple[int, int]]:
    """Returns enough index pairs to connect each group of near-duplicates."""
    pairs = keypoint_search.find_pairs(descriptors.keypoints, references=descriptors.keypoints).tolist()
    keypoint_pairs = [(first, second) for first, second in pairs if first != second]
    return perceptual_hash.find_duplicate_pairs(descriptors.hashes) + keypoint_pairs


def find_variants(ids: Sequence[str], *, references: Sequence[str]) -> np.ndarray:
    """Returns, for each of `ids`, the index in `references` of a Roboflow variant of the same image, or -1."""
    indices = {name: index for index, name in enumerate(map(get_original_name, references)) if name}
    return np.array([indices.get(get_original_name(image_id), -1) for image_id in ids], int)


def get_original_name(image_id: str) -> str:
    """Returns the name of the image from which Roboflow derived `image_id`, or "" for any other id."""
    match = ROBOFLOW_ID.match(image_id)
    return match[1] if match else ""
