"""Finds the scored images that leaked into a model's training, validation or calibration data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lesion_io.duplicates import keypoint_search, matching
from mcan_jax.data import duplicates
from mcan_jax.data.dataset import Dataset

TrainingRecord = Mapping[str, Any]  # An element of `TrainedModel.training`.
SEARCH_DESCRIPTION = (
    "the search finds near-duplicates that are flipped, cropped by 15% or rotated by 15°, but rarely those "
    "altered further, or other images of the same lesion or patient"
)
SPLIT_LABELS = {"train": "training images", "val": "validation images"}


class LeakageResult(NamedTuple):
    """The lists have one element per scored example, and are None if no check was possible."""

    is_in_training: list[bool] | None
    description: str
    is_in_validation: list[bool] | None = None  # Used only to select the checkpoint or the settings.
    unchecked: Sequence[str] = ()  # Describes each kind of leak that could not be searched for.

    @property
    def is_complete(self) -> bool:
        return self.is_in_training is not None and not self.unchecked


UNKNOWN_LEAKAGE = LeakageResult(None, "not checked, because mask files do not record any training data")


def find_leakage(records: Sequence[TrainingRecord], dataset: Dataset, *, split: str) -> LeakageResult:
    """Searches for the scored images in the data of every run that contributed to a model or an ensemble.

    Args:
        records: The models' training records, with the descriptors from `duplicates.create_leak_record`.
        dataset: The scored dataset.
        split: The scored split.

    Example:
        >>> leak_count = sum(find_leakage(model.training, dataset, split="test").is_in_training or ())
    """
    # A run that kept epoch 0 has its initial weights, which do not depend on its train split.
    trained_records = [record for record in records if record.get("epoch") != 0]
    is_in_training = _merge_matches(_search_records("train", trained_records, dataset, split))
    is_in_validation = _merge_matches(
        [match for kind in ("val", "calibration") for match in _search_records(kind, records, dataset, split)]
    )
    if is_in_training is None:
        titles = " or ".join(record["data"]["title"] for record in records) or "its data"
        description = f"not checked, because the model has no perceptual hashes of {titles}"
        return LeakageResult(None, description, None if is_in_validation is None else is_in_validation.tolist())

    # Among runs on the same data, the last has the most complete record.
    latest_records = {record["data"]["digest"]: record for record in records}.values()
    unchecked = [
        description
        for kind in SPLIT_LABELS
        for record in latest_records
        if (description := _describe_missing_descriptors(kind, record, dataset))
    ]
    is_leaked = is_in_training if is_in_validation is None else is_in_training | is_in_validation
    keypoints = duplicates.get_split_descriptors(dataset, split).descriptors.keypoints
    if count := np.count_nonzero(keypoint_search.has_too_few_keypoints(keypoints) & ~is_leaked):
        unchecked.append(f"near-duplicates of {count} of these images, which have too little texture to match")
    return LeakageResult(
        is_in_training.tolist(),
        SEARCH_DESCRIPTION,
        None if is_in_validation is None else (is_in_validation & ~is_in_training).tolist(),
        list(dict.fromkeys(unchecked)),
    )


def _search_records(
    kind: str, records: Sequence[TrainingRecord], dataset: Dataset, split: str
) -> list[np.ndarray]:
    """Returns a bool array over `split` for each searchable image set of `kind`, a key of RECORD_KEYS."""
    matches = []
    if kind in dataset.splits and any(_is_same_dataset(record, dataset) for record in records):
        matches.append(_search_dataset_split(kind, dataset, split))
        records = [record for record in records if not _is_same_dataset(record, dataset)]
    for record in records:
        references = duplicates.decode_descriptors(record, kind)
        if len(references.hashes):
            queries = duplicates.get_split_descriptors(dataset, split).descriptors
            matches.append(matching.find_duplicates(queries, references=references) >= 0)
    return matches


def _merge_matches(matches: list[np.ndarray]) -> np.ndarray | None:
    return np.any(matches, axis=0) if matches else None


def _search_dataset_split(reference_split: str, dataset: Dataset, split: str) -> np.ndarray:
    """Searches the dataset itself, which has what a record can lack: keypoints, ids and textureless images."""
    queries = duplicates.get_split_descriptors(dataset, split)
    if split == reference_split:
        return np.ones(len(queries.ids), bool)
    return queries.find_duplicates(duplicates.get_split_descriptors(dataset, reference_split)) >= 0


def _describe_missing_descriptors(kind: str, record: TrainingRecord, dataset: Dataset) -> str:
    """Describes the leaks from split `kind` that `record` cannot reveal. Returns "" if there are none."""
    if _is_same_dataset(record, dataset):
        return ""
    hashes_key, keypoints_key = duplicates.RECORD_KEYS[kind]
    images = f"the {SPLIT_LABELS[kind]} of {record['data']['title']}"
    if record.get(hashes_key) is None:
        return f"{images}, of which the model has no perceptual hashes"
    if record.get(keypoints_key) is None:
        return f"cropped or rotated near-duplicates of {images}, of which the model has no keypoint descriptors"
    return ""


def _is_same_dataset(record: TrainingRecord, dataset: Dataset) -> bool:
    return record["data"]["digest"] == dataset.digest
