"""A prepared TFDS dataset, and the titles that label results on it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

import tfds_isic
from lesion_io.errors import DataError, UserError, wrap_read_errors
from lesion_io.file_listing import SourceFile
from lesion_io.images import decoding
from mcan_jax.data.sources import DATASETS, DIRECTORY_DATASETS, RESPLIT_DATASETS, parse_sources
from tfds_isic import LesionBuilder
from tfds_isic.manifest import SPLITS
from tfds_isic.splitting import PROTOCOL_7_3_LABEL

Examples = Sequence[dict[str, Any]]


def get_builder_class(name: str) -> type[LesionBuilder]:
    return getattr(tfds_isic, DATASETS[name][0])


def get_public_title(name: str, also: str) -> str:
    """Returns the title of `data.name` and `data.also` without directory names, which may identify patients."""
    titles = []
    for source_name in (name, *(source.name for source in parse_sources(also))):
        is_directory = source_name in DIRECTORY_DATASETS
        title = "a folder of images" if is_directory else get_builder_class(source_name).TITLE
        titles.append(f"{title} ({PROTOCOL_7_3_LABEL})" if source_name in RESPLIT_DATASETS else title)
    return " + ".join(titles)


class Dataset:
    """One prepared source. Wherever a method takes `split`, "all" is the union of the splits."""

    def __init__(self, name: str, builder: LesionBuilder, *, prediction_value: str = "") -> None:
        assert builder.prepared
        self._builder, self.prediction_value = builder, prediction_value
        self.directory = Path(builder.data_dir)
        self.image_size = builder.image_size
        self.splits = [split for split in SPLITS if split in builder.info.splits]
        self.digest: str = builder.info.metadata["digest"]
        self.source = builder.prepared.source
        self.title, self.slug = builder.title, Path(self.source).name if name in DIRECTORY_DATASETS else name
        self.folds, self._official_counts = builder.splitting.folds, builder.official_counts
        if fold_label := builder.splitting.label:
            self.title += f"{'' if builder.is_complete() else ', a part'}, {fold_label}"
            self.slug += f"-fold{builder.splitting.fold}"
            self._official_counts = {}
        self.source_titles, self.source_directories = [self.title], [Path(self.source)]

    def get_split(self, split: str) -> Examples:
        """Returns the examples of `split`. `native_mask` stays encoded, since training never reads it."""
        self.check_split_exists(split)
        return self._builder.as_data_source(split, decoders={"native_mask": tfds.decode.SkipDecoding()})

    def count_examples(self, split: str) -> int:
        return self._builder.info.splits[split].num_examples if split in (*self.splits, "all") else 0

    def count_examples_by_source(self, split: str) -> list[int]:
        """Returns a count for each of `source_titles`. Within one split, the examples are in that order."""
        return [self.count_examples(split)]

    def get_model_labeled_ids(self, split: str) -> list[str]:
        """Returns the ids in `split` whose ground truth is an unmodified prediction of this package."""
        ids_by_split = self._builder.info.metadata.get("model_made", {})
        return sorted(id for name, ids in ids_by_split.items() if split in (name, "all") for id in ids)

    def flag_model_labeled_train_masks(self) -> np.ndarray:
        """Returns a bool for each training example: whether all its source's masks are model-labelled."""
        return np.full(self.count_examples("train"), self._builder.HAS_MODEL_LABELED_TRAIN_MASKS)

    def get_source_title(self, id: str) -> str:
        """Returns the entry of `source_titles` that the example `id` comes from."""
        return self.title

    def get_source_id(self, id: str) -> str:
        """Returns the id that the example `id` has in its own source."""
        return id

    def get_image_files(self, id: str) -> list[SourceFile]:
        """Returns the original files of the images called `id`: none if the source is gone."""
        return self._builder.find_image_files(id)

    def describe_excluded_duplicates(self, split: str) -> list[str]:
        """Returns a line for each image that `split` excludes as a near-duplicate from another source."""
        return []

    def get_official_count(self, split: str) -> int | None:
        counts = self._official_counts
        return (sum(counts.values()) or None) if split == "all" else counts.get(split)

    def describe_count(self, split: str) -> str:
        """Returns text such as "600 images", or "4 of 600 images" for an incomplete official dataset."""
        count, official_count = self.count_examples(split), self.get_official_count(split)
        return f"{count} images" if official_count in (None, count) else f"{count} of {official_count} images"

    def describe_split(self, split: str) -> str:
        return f"{self.title}, {split}, {self.describe_count(split)}"

    def read_display_image(self, example: dict[str, Any], *, size: int) -> np.ndarray:
        """Decodes `example`'s original file at `size`, or returns its prepared image if that is unavailable."""
        files = self.get_image_files(example["id"].decode())
        if len(files) == 1:
            with contextlib.suppress(DataError), wrap_read_errors(files[0].path):
                return decoding.decode_image(files[0].read(), size=size)[0]
        return example["image"]

    def check_split_exists(self, split: str) -> None:
        if split != "all" and split not in self.splits:
            raise UserError(
                f"{self.title} has no {split} split, only: {', '.join(self.splits)}. "
                f"{self._builder.describe_missing_split(split)}"
            )
