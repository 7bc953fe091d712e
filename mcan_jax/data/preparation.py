"""Prepares a dataset for `mcan_jax.prepare`, checks it, and writes the ids of each split."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lesion_io import filesystem
from lesion_io.errors import UserError, format_bullet_list
from mcan_jax.data import duplicates
from mcan_jax.data.dataset import Dataset
from tfds_isic.manifest import SPLITS

IdsBySplit = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class PreparationResult:
    """The result of `mcan_jax.prepare`.

    Attributes:
        folder: The directory of the prepared dataset.
        counts: The number of examples in each split.
        duplicates: One line for each image that has a near-duplicate in another split.
        ids: The sorted ids of each split.
        ids_folder: The directory with one id list per split. None for read-only data without `output`.
    """

    folder: Path
    counts: dict[str, int]
    duplicates: list[str]
    ids: dict[str, list[str]] = dataclasses.field(repr=False)
    ids_folder: Path | None
    text: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.text


def inspect_dataset(
    dataset: Dataset, output_directory: Path | None, *, fold: int, batch_size: int
) -> PreparationResult:
    """Writes the id lists of `dataset`, and reports its counts and the problems that would affect training."""
    lines = [f"Ready in {dataset.directory}", *(f"  {dataset.describe_split(split)}" for split in SPLITS)]
    ids = {
        split: sorted(duplicates.get_split_descriptors(dataset, split).ids) if split in dataset.splits else []
        for split in SPLITS
    }
    if ids_directory := _resolve_ids_directory(dataset, output_directory, fold=fold):
        lines += _write_ids(ids_directory, ids, dataset)
    else:
        lines.append("That directory is read-only. To get each split's ids, pass another as --output.")

    counts = {split: dataset.count_examples(split) for split in SPLITS}
    if counts["train"] < batch_size:
        lines.append(f"The train split is smaller than a batch of {batch_size}, so it cannot train.")
    if leaks := duplicates.find_cross_split_duplicates(dataset):
        lines.append(f"These duplicates across splits bias the scores upward:{format_bullet_list(leaks)}")
    return PreparationResult(dataset.directory, counts, leaks, ids, ids_directory, "\n".join(lines))


def _resolve_ids_directory(dataset: Dataset, output_directory: Path | None, *, fold: int) -> Path | None:
    if not output_directory:
        return dataset.directory / "splits" if os.access(dataset.directory, os.W_OK) else None
    directory = output_directory / f"fold{fold}" if dataset.folds else output_directory
    for source in dataset.source_directories:
        if directory.resolve().is_relative_to(source):  # The source may have its own train.txt.
            raise UserError(
                f"{output_directory} is inside the data source {source}. Pass an output directory outside it."
            )
    return directory


def _write_ids(directory: Path, ids: IdsBySplit, dataset: Dataset) -> list[str]:
    """Writes the id lists, with a subdirectory per source if there are several. Returns a line for each."""
    _write_id_lists(directory, ids)
    lines = [f"Each split's ids are in {directory}"]
    if len(dataset.source_titles) > 1:
        for number, title in enumerate(dataset.source_titles, start=1):
            source_ids = {
                split: sorted(
                    dataset.get_source_id(id) for id in ids[split] if dataset.get_source_title(id) == title
                )
                for split in SPLITS
            }
            _write_id_lists(directory / f"source{number}", source_ids)
            lines.append(f"  source{number} has those of {title}")
    return lines


def _write_id_lists(directory: Path, ids: IdsBySplit) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for split in SPLITS:  # An empty split gets a file too, which replaces any stale one.
        filesystem.write_text_atomic(directory / f"{split}.txt", "".join(f"{id}\n" for id in ids[split]))
