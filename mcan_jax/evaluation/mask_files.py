"""The mask source for `--predictions`: a directory of masks that any tool has saved."""

import collections
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from lesion_io.errors import UserError, format_bullet_list
from lesion_io.file_listing import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, SourceFile, list_directory_images
from lesion_io.masks import binary_masks
from lesion_io.masks.mask_reader import MaskReader
from mcan_jax.data.batches import EvaluationBatch
from mcan_jax.evaluation.mask_sources import PredictedMask, resize_mask
from tfds_isic.layouts.unsupported_formats import check_annotation_format
from tfds_isic.manifest import NAMING_RULE, get_mask_id, is_prediction_artifact, select_preferred_formats

MaskShape = tuple[int, ...]
log = logging.getLogger(__name__)


class FileMaskSource:
    """Yields the masks in `directory`.

    Args:
        directory: Must contain exactly one mask for each id.
        ids: The ids of the scored images.
        value: `data.prediction_value`, the pixel value that marks the lesion.
    """

    batch_size = 1

    def __init__(self, directory: Path, ids: Sequence[str], *, value: str = "") -> None:
        self._directory, self._files = directory, _match_mask_files(directory, ids)
        # Everything that determines the scores. It is hashed into the default output directory's name.
        self.signature: list[object] = [file.stat_signature for file in self._files.values()]
        if value:
            self.signature.append(value)
        self._reader = MaskReader(list(self._files.values()), value=value, are_predictions=True)
        self._inverted_ids, self._shapes = set[str](), set[MaskShape]()
        self._aspect_mismatches, self._transposed_mismatches = set[str](), set[str]()

    def __call__(self, batch: EvaluationBatch) -> Iterator[PredictedMask]:
        for id, ground_truth, png in zip(batch.ids, batch.masks, batch.native_masks, strict=True):
            file, expected_shape = self._files[id], binary_masks.read_stored_shape(png)
            mask = self._reader.read(file).to_array()
            self._check_shape(file, mask.shape, expected_shape)
            resized = binary_masks.resize_mask(binary_masks.to_pil_image(mask), size=len(ground_truth))
            if binary_masks.is_likely_inverted(resized) and not self._reader.value:
                self._inverted_ids.add(id)
            if len(self._inverted_ids) > len(self._files) / 2:
                raise UserError(
                    f"The masks in {self._directory} look inverted: {self._reader.inverted_mask_hint}."
                )
            if mask.shape == expected_shape:
                yield PredictedMask(mask, resized)
            else:
                native = resize_mask(mask, shape=expected_shape)
                yield PredictedMask(native, resized, resized_from=_format_size(mask.shape))

    def _check_shape(self, file: SourceFile, shape: MaskShape, expected_shape: MaskShape) -> None:
        """Accepts a mask that has the ground truth's aspect ratio, or the one size that all masks have."""
        self._shapes.add(shape)
        if not _has_same_aspect_ratio(shape, expected_shape):
            mismatch = (
                f"{file.path} is {_format_size(shape)}, but the ground truth is {_format_size(expected_shape)}"
            )
            if _has_same_aspect_ratio(shape[::-1], expected_shape):
                self._transposed_mismatches.add(mismatch)
            # Fixed-size landscape masks can match a few portrait images in ratio, but rarely in exact size.
            if shape[::-1] == expected_shape or len(self._transposed_mismatches) > len(self._files) / 2:
                raise UserError(
                    f"{mismatch}, so it appears to be transposed or rotated. Save each prediction as "
                    "[height, width] of the EXIF-transposed image."
                )
            self._aspect_mismatches.add(mismatch)
        if self._aspect_mismatches and len(self._shapes) > 1:
            raise UserError(
                f"{min(self._aspect_mismatches)}, so it may be cropped, padded or rotated. Save each "
                "prediction with its image's aspect ratio, or all at one size."
            )


def _match_mask_files(directory: Path, ids: Sequence[str]) -> dict[str, SourceFile]:
    """Returns the mask file of each id. Raises UserError if one is missing or ambiguous."""
    if not directory.is_dir():
        check_annotation_format(directory)
        raise UserError(f"--predictions must be a directory of masks, but {directory} is not a directory.")
    id_counts = collections.Counter(ids)
    files_by_id = collections.defaultdict(list)
    candidates = [
        (get_mask_id(file, id_counts), file)
        for file in list_directory_images(directory, suffixes=IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)
        if not is_prediction_artifact(file, id_counts)
    ]
    for id, file in select_preferred_formats(candidates):
        files_by_id[id].append(file)
    if not files_by_id.keys() & id_counts:
        check_annotation_format(directory)
    errors = [f"{id} has no mask" for id in sorted(id_counts.keys() - files_by_id)]
    errors += [f"{id} is the id of images in two splits" for id, count in id_counts.items() if count > 1]
    errors += [
        f"{' and '.join(str(file.path) for file in files)} have the same id; keep one"
        for id, files in files_by_id.items()
        if len(files) > 1 and id in id_counts
    ]
    if errors:
        raise UserError(
            f"Cannot score {directory}: each image requires exactly one mask.{format_bullet_list(errors)}\n"
            f"{NAMING_RULE}"
        )
    if extra_ids := files_by_id.keys() - id_counts:
        log.info("Skipping %d masks of images outside this split, such as %s.", len(extra_ids), min(extra_ids))
    return {id: files_by_id[id][0] for id in id_counts}


def _has_same_aspect_ratio(shape: MaskShape, other: MaskShape) -> bool:
    """The tolerance is one pixel of the smaller shape."""
    return abs(shape[0] * other[1] - shape[1] * other[0]) <= max(*shape, *other)


def _format_size(shape: MaskShape) -> str:
    return f"{shape[1]}×{shape[0]}"
