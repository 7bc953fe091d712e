"""The manifest of a source: its images, paired with their masks by id."""

import dataclasses
import re
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path

from lesion_io.errors import get_suffix
from lesion_io.file_listing import COMMON_SUFFIXES, UNSUPPORTED_SUFFIXES, SourceFile

SPLITS = ("train", "val", "test")
MASK_SUFFIX_PATTERN = re.compile(r"_(segmentation|mask|lesion)$", re.IGNORECASE)
ARTIFACT_SUFFIX_PATTERN = re.compile(r"_(overlay|crop|probability)$")  # Prediction saves these with a mask.
NAMING_RULE = (
    "A mask has its image's name, with or without _segmentation, _mask or _lesion before the extension."
)


@dataclasses.dataclass(frozen=True)
class ImageMaskPair:
    id: str
    image: SourceFile
    mask: SourceFile


PairsBySplit = dict[str, list[ImageMaskPair]]
# Returns the image and mask of each reviewed record in a prediction directory, and appends to a list of notes.
ReviewedPairsFn = Callable[[Path, list[str]], list[tuple[SourceFile, SourceFile]]]


@dataclasses.dataclass
class Manifest:
    """The files of a source.

    Attributes:
        splits: The pairs of each split.
        generated_splits: The splits that the source does not predefine, and that are taken from train.
        unpaired: A message for each file that is in no pair.
        ambiguous: A message for each file with an invalid or duplicate id.
        notes: Warnings that are logged whenever the dataset is used.
        groups: The patient or lesion of each id, if the source states it.
        has_annotations: Whether masks are rasterized from shapes, so that `lesion_value` selects labels.
    """

    splits: PairsBySplit = dataclasses.field(default_factory=dict)
    generated_splits: tuple[str, ...] = ()
    unpaired: list[str] = dataclasses.field(default_factory=list)
    ambiguous: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    groups: dict[str, str] = dataclasses.field(default_factory=dict)
    has_annotations: bool = False

    @property
    def pairs(self) -> list[ImageMaskPair]:
        return [pair for pairs in self.splits.values() for pair in pairs]

    def pair_files(self, images: Iterable[SourceFile], masks: Iterable[SourceFile]) -> list[ImageMaskPair]:
        """Returns the pairs of `images` and `masks` with equal ids, and records the remaining files."""
        images, masks = list(images), list(masks)
        image_ids = {image.id for image in images}
        masks = [mask for mask in masks if not is_prediction_artifact(mask, image_ids)]
        mask_ids = {get_mask_id(mask, image_ids) for mask in masks}
        images = [image for image in images if not is_prediction_artifact(image, mask_ids)]
        images_by_id = self._index_by_id([(image.id, image) for image in images], mask_ids)
        masks_by_id = self._index_by_id([(get_mask_id(mask, image_ids), mask) for mask in masks], image_ids)
        # These messages are part of the source signature of an incomplete official dataset.
        self.unpaired += [
            f"{file.path} has no mask" for id, file in images_by_id.items() if id not in masks_by_id
        ]
        self.unpaired += [
            f"{file.path} has no image" for id, file in masks_by_id.items() if id not in images_by_id
        ]
        ids = sorted(images_by_id.keys() & masks_by_id)
        return [ImageMaskPair(id, images_by_id[id], masks_by_id[id]) for id in ids]

    def _index_by_id(
        self, files: Sequence[tuple[str, SourceFile]], counterpart_ids: Container[str]
    ) -> dict[str, SourceFile]:
        skipped = {
            file
            for id, file in files
            if id not in counterpart_ids and get_suffix(file.path) in UNSUPPORTED_SUFFIXES
        }
        if skipped:
            example = min(file.path for file in skipped)
            self.notes.append(f"Skipping {len(skipped)} files in unsupported formats, such as {example}.")
        by_id: dict[str, SourceFile] = {}
        for id, file in select_preferred_formats([(id, file) for id, file in files if file not in skipped]):
            if id.encode(errors="replace").decode() != id:
                self.ambiguous.append(f"{file.path} has a name that is not UTF-8; rename it")
            elif by_id.setdefault(id, file) is not file:
                self.ambiguous.append(f"{by_id[id].path} and {file.path} have the same id; keep one")
        return by_id


def get_mask_id(mask: SourceFile, image_ids: Container[str]) -> str:
    """Returns the id of `mask` without a suffix such as _mask, unless an image id has that suffix too."""
    return mask.id if mask.id in image_ids else MASK_SUFFIX_PATTERN.sub("", mask.id)


def is_prediction_artifact(file: SourceFile, ids: Container[str]) -> bool:
    """Returns whether `file` is named like the overlay, crop or probability map of one of `ids`."""
    return file.id not in ids and ARTIFACT_SUFFIX_PATTERN.sub("", file.id) in ids


def select_preferred_formats(files: Sequence[tuple[str, SourceFile]]) -> list[tuple[str, SourceFile]]:
    """Keeps each id's files in the most common format, since cameras save RAW or HEIC next to a JPEG."""

    def rank_format(file: SourceFile) -> int:
        suffix = get_suffix(file.path)
        return 0 if suffix in COMMON_SUFFIXES else 2 if suffix in UNSUPPORTED_SUFFIXES else 1

    min_ranks: dict[str, int] = {}
    for id, file in files:
        min_ranks[id] = min(rank_format(file), min_ranks.get(id, rank_format(file)))
    return [(id, file) for id, file in files if rank_format(file) == min_ranks[id]]
