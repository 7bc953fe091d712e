"""The files of `--save=masks`: an evaluation's masks, and thumbnails for the comparison figure."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lesion_io import filesystem
from lesion_io.errors import DECODE_ERRORS, UserError
from lesion_io.file_listing import list_directory_images
from lesion_io.images import signed_png
from lesion_io.masks import binary_masks
from lesion_io.parallel import map_in_threads
from lesion_io.progress import track_progress
from mcan_jax.data.dataset import Dataset
from mcan_jax.evaluation.mask_sources import resize_mask
from mcan_jax.prediction_store.output_files import format_path_conflict, is_replaceable
from mcan_jax.prediction_store.output_kinds import MASK_SUFFIX

MASK_DIRECTORY = "masks"
THUMBNAIL_ARCHIVE = "figure_photos.zip"  # With it, the figure needs neither the dataset nor its path.
THUMBNAIL_SIZE = 480


def create_mask_directory(output_directory: Path, ids: Sequence[str]) -> None:
    """Raises UserError if the directory contains annotated or edited masks, such as the ground truth."""
    if len(set(ids)) < len(ids):
        raise UserError("Cannot save masks: images in two splits have the same id. Evaluate one split.")
    (output_directory / MASK_DIRECTORY).mkdir(parents=True, exist_ok=True)
    for file in list_directory_images(output_directory / MASK_DIRECTORY):
        if not is_replaceable(path := Path(file.path)):
            raise UserError(format_path_conflict(path))


def write_mask(output_directory: Path, id: str, mask: np.ndarray) -> None:
    filesystem.write_atomic(_get_mask_path(output_directory, id), signed_png.encode_signed_png(mask))


def read_mask(output_directory: Path, id: str, expected_checksum: str) -> np.ndarray | None:
    """Returns the saved mask, or None if it is missing or stale, as after a later evaluation without --save."""
    try:
        mask = binary_masks.decode_stored_mask(_get_mask_path(output_directory, id).read_bytes())
    except DECODE_ERRORS:
        return None
    return mask if mask.ndim == 2 and binary_masks.compute_mask_checksum(mask) == expected_checksum else None


def write_thumbnails(output_directory: Path, dataset: Dataset, split: str) -> None:
    """Writes each example's thumbnail, and its ground truth at that size, to THUMBNAIL_ARCHIVE."""

    def encode_example(example: dict[str, Any]) -> tuple[str, bytes, bytes]:
        ground_truth = binary_masks.decode_stored_mask(example["native_mask"])
        thumbnail = create_thumbnail(example, dataset)
        thumbnail.save(jpeg := io.BytesIO(), "JPEG", quality=90)
        resized = Image.fromarray(resize_mask(ground_truth, shape=thumbnail.size[::-1]))
        stem = _get_member_stem(example["id"].decode(), binary_masks.compute_mask_checksum(ground_truth))
        return stem, jpeg.getvalue(), binary_masks.encode_stored_mask(resized)

    examples = dataset.get_split(split)
    encoded = map_in_threads(encode_example, examples)
    with zipfile.ZipFile(output_directory / THUMBNAIL_ARCHIVE, "w") as archive:
        for stem, jpeg, png in track_progress(encoded, label="Saving thumbnails", total=len(examples)):
            archive.writestr(f"{stem}.jpg", jpeg)
            archive.writestr(f"{stem}.png", png)


def read_thumbnail(
    output_directory: Path, id: str, ground_truth_checksum: str
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the thumbnail and its ground truth, or None if they were not saved."""
    stem = _get_member_stem(id, ground_truth_checksum)
    try:
        with zipfile.ZipFile(output_directory / THUMBNAIL_ARCHIVE) as archive:
            jpeg, png = archive.read(f"{stem}.jpg"), archive.read(f"{stem}.png")
        return np.asarray(Image.open(io.BytesIO(jpeg))), binary_masks.decode_stored_mask(png)
    except (KeyError, *DECODE_ERRORS):
        return None


def create_thumbnail(example: dict[str, Any], dataset: Dataset) -> Image.Image:
    """Returns the example's image in its original aspect ratio, with a longer side of THUMBNAIL_SIZE."""
    shape = binary_masks.read_stored_shape(example["native_mask"])
    height, width = (max(1, round(THUMBNAIL_SIZE * size / max(shape))) for size in shape)
    return Image.fromarray(dataset.read_display_image(example, size=THUMBNAIL_SIZE)).resize((width, height))


def _get_mask_path(output_directory: Path, id: str) -> Path:
    return output_directory / MASK_DIRECTORY / f"{id}{MASK_SUFFIX}"


def _get_member_stem(id: str, ground_truth_checksum: str) -> str:
    return f"{id}-{ground_truth_checksum}"
