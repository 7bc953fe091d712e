"""Concatenates several sources. Each keeps its splits, minus val and test images that another source has."""

import collections
import contextlib
import hashlib
import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lesion_io.errors import UserError, format_bullet_list
from lesion_io.file_listing import SourceFile
from mcan_jax.data import duplicates
from mcan_jax.data.dataset import Dataset, Examples
from tfds_isic.manifest import SPLITS

SEARCH_IMAGE_SIZE = 128  # Fixed, so that models of every input size are scored on the same images.
log = logging.getLogger(__name__)


class IndexEntry(NamedTuple):
    """The location of one example. `members.npz` caches the fields as columns, in this order."""

    source_index: int
    split: str
    example_index: int  # In that source's split.
    source_id: str
    id: str  # `source_id`, with "@" and the source's number if an earlier source has the same id.
    duplicate_of: str  # For an excluded example, the image that another source has.


class CombinedDataset(Dataset):
    """Each split holds the sources' examples, one source after another.

    Args:
        prepare_sources: Returns every source, prepared at the image size that it is given.
        image_size: The size of the examples.
    """

    def __init__(self, prepare_sources: Callable[[int], list[Dataset]], *, image_size: int) -> None:
        self._sources = sources = prepare_sources(image_size)
        first, digests = sources[0], [source.digest for source in sources]
        if len(set(digests)) < len(sources):
            raise UserError("data.also repeats a source of this run. Name each one once.")
        self._builder = first._builder  # It names the remedy for a missing split.
        self.source_titles = _get_unique_titles(sources)
        self.title, self.slug = " + ".join(self.source_titles), f"{first.slug}-and{len(sources) - 1}"
        self.source = " and ".join(source.source for source in sources)
        self.source_directories = [Path(source.source) for source in sources]
        self.image_size, self.folds = first.image_size, first.folds
        self.prediction_value, self._official_counts = first.prediction_value, {}
        self.digest = _hash_strings(digests)
        cache_key = [
            str(duplicates.SEARCH_VERSION),
            *(each.directory.parent.name for each in sources),
            *digests,
        ]
        self.directory = first.directory / f"combined-{_hash_strings(cache_key)}"
        with contextlib.suppress(OSError):  # Prepared data may be read-only.
            self.directory.mkdir(exist_ok=True)

        def compute_columns() -> list[Any]:
            searched = sources if image_size == SEARCH_IMAGE_SIZE else prepare_sources(SEARCH_IMAGE_SIZE)
            return list(zip(*_build_index(searched), strict=True))

        columns = duplicates.load_or_compute_arrays(self.directory / "members.npz", compute_columns)
        self._entries = list(map(IndexEntry, *(column.tolist() for column in columns), strict=True))
        self._entries_by_id = {entry.id: entry for entry in self._entries}
        self.splits = [split for split in SPLITS if self.count_examples(split)]
        if excluded := self.describe_excluded_duplicates("all"):
            log.warning(
                "%d images are excluded from val and test, since another source has them too:%s",
                len(excluded),
                format_bullet_list(excluded),
            )

    def get_split(self, split: str) -> Examples:
        self.check_split_exists(split)
        return _ConcatenatedExamples(self._sources, self._get_entries(split))

    def count_examples(self, split: str) -> int:
        return len(self._get_entries(split))

    def count_examples_by_source(self, split: str) -> list[int]:
        counts = collections.Counter(entry.source_index for entry in self._get_entries(split))
        return [counts[index] for index in range(len(self._sources))]

    def get_model_labeled_ids(self, split: str) -> list[str]:
        ids = [set(source.get_model_labeled_ids(split)) for source in self._sources]
        return sorted(
            entry.id for entry in self._get_entries(split) if entry.source_id in ids[entry.source_index]
        )

    def flag_model_labeled_train_masks(self) -> np.ndarray:
        return np.concatenate([source.flag_model_labeled_train_masks() for source in self._sources])

    def get_source_title(self, id: str) -> str:
        return self.source_titles[self._entries_by_id[id].source_index]

    def get_source_id(self, id: str) -> str:
        return self._entries_by_id[id].source_id

    def get_image_files(self, id: str) -> list[SourceFile]:
        entry = self._entries_by_id[id]
        return self._sources[entry.source_index].get_image_files(entry.source_id)

    def describe_excluded_duplicates(self, split: str) -> list[str]:
        return [
            f"{entry.id} in {entry.split} of {self.get_source_title(entry.id)} is {entry.duplicate_of}"
            for entry in self._entries
            if entry.duplicate_of and split in (entry.split, "all")
        ]

    def _get_entries(self, split: str) -> list[IndexEntry]:
        return [entry for entry in self._entries if not entry.duplicate_of and split in (entry.split, "all")]


class _ConcatenatedExamples(Sequence[dict[str, Any]]):
    def __init__(self, sources: Sequence[Dataset], entries: Sequence[IndexEntry]) -> None:
        keys = {(entry.source_index, entry.split) for entry in entries}
        self._entries = entries
        self._examples = {(index, split): sources[index].get_split(split) for index, split in keys}

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        entry = self._entries[index]
        return self._examples[entry.source_index, entry.split][entry.example_index] | {"id": entry.id.encode()}


def _build_index(sources: Sequence[Dataset]) -> list[IndexEntry]:
    """Lists the examples by split, then by source. Marks val and test images that repeat an earlier one."""
    titles = _get_unique_titles(sources)
    descriptors = {
        (source_index, split): duplicates.get_split_descriptors(source, split)
        for split in SPLITS
        for source_index, source in enumerate(sources)
        if split in source.splits
    }
    first_source_by_id: dict[str, int] = {}
    for (source_index, _), queries in sorted(descriptors.items(), key=lambda item: item[0]):
        for id in queries.ids:
            first_source_by_id.setdefault(id, source_index)

    entries = []
    for position, ((source_index, split), queries) in enumerate(descriptors.items()):
        duplicate_of = [""] * len(queries.ids)
        for (other_index, other_split), references in itertools.islice(descriptors.items(), position):
            if split == "train" or other_index == source_index:
                continue
            for index, match in enumerate(queries.find_duplicates(references)):
                if match >= 0 and not duplicate_of[index]:
                    duplicate_of[index] = f"{references.ids[match]} in {other_split} of {titles[other_index]}"
        for index, id in enumerate(queries.ids):
            unique_id = id if first_source_by_id[id] == source_index else f"{id}@{source_index + 1}"
            entries.append(IndexEntry(source_index, split, index, id, unique_id, duplicate_of[index]))
    return entries


def _get_unique_titles(sources: Sequence[Dataset]) -> list[str]:
    """Returns each source's title, with the source's number if another has the same title."""
    counts = collections.Counter(source.title for source in sources)
    return [
        f"{source.title} ({number})" if counts[source.title] > 1 else source.title
        for number, source in enumerate(sources, start=1)
    ]


def _hash_strings(strings: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(strings)).encode()).hexdigest()[:16]
