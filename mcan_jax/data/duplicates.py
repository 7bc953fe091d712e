"""Near-duplicate descriptors of a prepared dataset: the cross-split search, and a model's leak record."""

import base64
import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lesion_io import filesystem
from lesion_io.duplicates import keypoint_descriptors, matching, perceptual_hash
from lesion_io.errors import DECODE_ERRORS
from lesion_io.progress import track_progress
from mcan_jax.data.dataset import Dataset

# For each use of an image, the stored keys of its perceptual hash and its keypoint descriptors.
RECORD_KEYS = {
    "train": ("fingerprints", "landmarks"),
    "val": ("val_fingerprints", "val_landmarks"),
    "calibration": ("calibration_fingerprints", "calibration_landmarks"),
}
ROW_BYTES = (perceptual_hash.HASH_BYTES, keypoint_descriptors.DESCRIPTOR_BYTES)
SEARCH_VERSION = 1  # Increment it when the search changes, to invalidate cached results.


class SplitDescriptors(NamedTuple):
    """The ids and descriptors of a split's examples, in order."""

    ids: list[str]
    descriptors: matching.ImageDescriptors

    def find_duplicates(self, references: SplitDescriptors) -> np.ndarray:
        """Returns, per image, the index of a near-duplicate or a Roboflow variant in `references`, or −1."""
        matches = matching.find_duplicates(self.descriptors, references=references.descriptors)
        return np.where(matches >= 0, matches, matching.find_variants(self.ids, references=references.ids))


@functools.lru_cache(maxsize=8)  # The file cache cannot be written if the prepared data is read-only.
def get_split_descriptors(dataset: Dataset, split: str) -> SplitDescriptors:
    def compute_descriptors() -> list[Any]:
        examples = dataset.get_split(split)
        images = track_progress(
            (example["image"] for example in examples), label=f"Describing {split}", total=len(examples)
        )
        ids = [example["id"].decode() for example in examples]
        return [ids, *matching.ImageDescriptors.from_images(images)]

    path = dataset.directory / f"descriptors-{split}.npz"
    ids, *descriptors = load_or_compute_arrays(path, compute_descriptors)
    return SplitDescriptors(ids.tolist(), matching.ImageDescriptors(*descriptors))


def find_cross_split_duplicates(dataset: Dataset) -> list[str]:
    """Returns a line for each image that has a near-duplicate in an earlier split."""

    def search_splits() -> list[Any]:
        lines = []
        for first, second in itertools.combinations(dataset.splits, 2):
            references, queries = get_split_descriptors(dataset, first), get_split_descriptors(dataset, second)
            for id, index in zip(queries.ids, queries.find_duplicates(references), strict=True):
                if index >= 0:
                    lines.append(f"{id} in {second} is {references.ids[index]} in {first}")
        return [sorted(lines)]

    (lines,) = load_or_compute_arrays(dataset.directory / f"duplicates-{SEARCH_VERSION}.npz", search_splits)
    return lines.tolist()


@functools.lru_cache(maxsize=1)  # Every best checkpoint stores it.
def create_leak_record(dataset: Dataset) -> dict[str, str]:
    """Returns the descriptors that a model stores, so that an evaluation can detect leaked images.

    Args:
        dataset: The dataset whose train split trained the model, and whose val split selected its checkpoint.

    Returns:
        Base64 text under both splits' RECORD_KEYS. It holds no id, and no image can be reconstructed from it.
    """
    record: dict[str, str] = {}
    for split in ("train", "val"):
        descriptors = [get_split_descriptors(dataset, split).descriptors] if split in dataset.splits else []
        record |= _encode_descriptors(split, descriptors)
    return record


def remove_repeated_descriptors(training: Mapping[str, Any], leak_record: Mapping[str, str]) -> dict[str, Any]:
    """Returns an earlier run's record `training`, without the rows that `leak_record` has under the same key.

    A value that is equal in both is kept, since `Run.load_best_model` omits its key altogether.
    """
    result = dict(training)
    for key, row_bytes in (pair for keys in RECORD_KEYS.values() for pair in zip(keys, ROW_BYTES, strict=True)):
        if training.get(key) and training[key] != leak_record.get(key):
            rows, repeated = (_decode_rows(record.get(key), row_bytes) for record in (training, leak_record))
            result[key] = _encode_rows([rows], excluded=[repeated])
    return result


def add_calibration_descriptors(
    training: Mapping[str, Any], dataset: Dataset, splits: Sequence[str]
) -> dict[str, Any]:
    """Returns a run's record `training`, with the images of `splits` added as calibration images.

    They have their own keys, so that a record without validation descriptors is still recognized as such.
    """
    added = [get_split_descriptors(dataset, split).descriptors for split in splits]
    descriptors = [decode_descriptors(training, "calibration"), *added]
    return dict(training) | _encode_descriptors("calibration", descriptors)


def decode_descriptors(training: Mapping[str, Any], kind: str) -> matching.ImageDescriptors:
    """Decodes the descriptors under RECORD_KEYS[`kind`]. A missing key gives an array with no rows."""
    texts = map(training.get, RECORD_KEYS[kind])
    return matching.ImageDescriptors(*map(_decode_rows, texts, ROW_BYTES, strict=True))


def _encode_descriptors(kind: str, descriptors: Sequence[matching.ImageDescriptors]) -> dict[str, str]:
    hashes_key, keypoints_key = RECORD_KEYS[kind]
    return {
        hashes_key: _encode_rows([each.hashes for each in descriptors]),
        keypoints_key: _encode_rows([each.keypoints for each in descriptors]),
    }


def _encode_rows(arrays: Sequence[np.ndarray], *, excluded: Sequence[np.ndarray] = ()) -> str:
    """Encodes the distinct rows in sorted order, so that the order reveals nothing about the ids."""
    rows, excluded_rows = ({row.tobytes() for array in group for row in array} for group in (arrays, excluded))
    return base64.b64encode(b"".join(sorted(rows - excluded_rows))).decode()


def _decode_rows(text: str | None, row_bytes: int) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text or ""), np.uint8).reshape(-1, row_bytes)


def load_or_compute_arrays(path: Path, compute: Callable[[], list[Any]]) -> list[np.ndarray]:
    """Caches the result of `compute` at `path`. Prepared data is immutable, so the cache is never stale."""
    with contextlib.suppress(*DECODE_ERRORS, EOFError), np.load(path) as stored:
        return list(stored.values())
    arrays = list(map(np.array, compute()))
    np.savez(content := io.BytesIO(), *arrays)
    with contextlib.suppress(OSError):  # Prepared data may be read-only.
        filesystem.write_atomic(path, content.getvalue())
    return arrays
