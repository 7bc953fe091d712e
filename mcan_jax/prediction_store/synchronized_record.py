"""Synchronizes a record, in memory, with its mask file, which another program may have edited."""

from pathlib import Path
from typing import Any

import numpy as np

from lesion_io.errors import DataError, UserError
from lesion_io.filesystem import compute_file_checksum, read_optional_bytes
from lesion_io.images import signed_png
from lesion_io.masks.binary_masks import compute_mask_checksum
from mcan_jax.geometry.region_properties import RegionProperties
from mcan_jax.prediction_store import mask_analysis
from mcan_jax.prediction_store.output_files import format_path_conflict
from mcan_jax.prediction_store.output_kinds import EXTRA_SUFFIXES, MASK_SUFFIX
from mcan_jax.prediction_store.record import (
    ACCEPTED,
    CORRECTED,
    NO_LESION,
    PREDICTED,
    UNREADABLE,
    Record,
    StoredLesion,
)


class SynchronizedRecord:
    """A record whose status and measurements describe its mask file as it is on disk.

    Args:
        directory: The prediction directory.
        record: A committed record, or a new one that has only a name.
    """

    def __init__(self, directory: Path, record: Record) -> None:
        self.record = record
        self.problems: list[str] = []
        self._directory, self._before = directory, record if record.id else None
        self._original_name = record.name
        self._was_mask_moved = False  # By the user, along with the image.
        self._mask: np.ndarray | None = None
        self._outdated_kinds: set[str] = set()

        path = directory / record.mask
        if path.is_symlink() or path.is_dir():
            raise UserError(format_path_conflict(path))
        self._mask_file = read_optional_bytes(path)
        self._mask_file_checksum_before = compute_file_checksum(self._mask_file)
        if self._before:
            self._load_mask_file(self._mask_file)
        elif self._mask_file is not None and not signed_png.is_unmodified_png(self._mask_file):
            raise UserError(format_path_conflict(path))

    @property
    def has_readable_mask(self) -> bool:
        return self.record.has_mask and self.record.status != UNREADABLE

    def get_mask(self) -> np.ndarray:
        if self._mask is None:
            if self._mask_file is None:
                raise UserError(f"{self._get_path(MASK_SUFFIX)} is missing. Restore it, or predict it again.")
            self._mask = mask_analysis.decode_mask(self._mask_file, self._get_path(MASK_SUFFIX))
        return self._mask

    def contains_mask(self, mask: np.ndarray) -> bool:
        return self.has_readable_mask and compute_mask_checksum(mask) == self.record.mask_checksum

    def _load_mask_file(self, content: bytes | None) -> None:
        self._mask_file = content
        self._set_fields(has_mask=content is not None, needs_check=False)
        if content is not None and compute_file_checksum(content) != self.record.mask_file_checksum:
            self._read_edited_mask(content)

    def _read_edited_mask(self, content: bytes) -> None:
        """Takes in a mask file that is not the one which the record describes."""
        record, is_model_output = self.record, signed_png.is_unmodified_png(content)
        try:
            mask = self.get_mask()
            if record.width and (record.image_checksum or not is_model_output):
                self._check_shape(mask)
        except (DataError, UserError) as error:
            self.problems.append(f"{error}. Repair it, or delete it to have it predicted again.")
            self._set_fields(status=UNREADABLE, review=True, mask_checksum="", mask_file_checksum="")
            self._set_fields(properties=RegionProperties(), stored_lesions=self._list_excluded_lesions())
            return
        self._measure_mask(mask, content)
        checksum = self.record.mask_checksum
        if checksum == record.mask_checksum:  # It was only saved again, or its record was migrated.
            if record.is_reviewed:
                self._mark_reviewed(record.status)
            return
        if not record.mask_checksum and record.status != UNREADABLE:  # The record is from a CSV row.
            matches_row = record.properties.area == self.record.properties.area and (
                record.properties[2:6] == self.record.properties[2:6]
            )
            if record.status == NO_LESION:  # Only the signature tells whether the model found none either.
                self._set_fields(accepted_checksum=checksum if is_model_output and matches_row else "")
            elif record.status != CORRECTED and (is_model_output or matches_row):
                self._set_fields(accepted_checksum=checksum if record.status == ACCEPTED else "")
                is_model_output = True
            if is_model_output:
                self._set_fields(predicted_checksum=checksum, predicted_review=record.review)
        elif is_model_output and checksum not in (record.predicted_checksum, record.accepted_checksum):
            in_mask_lesions = tuple(each for each in self.record.stored_lesions if not each.excluded_polygons)
            self._set_fields(model_checksum="", predicted_checksum=checksum, stored_lesions=in_mask_lesions)
        if record.mask_checksum or not is_model_output:
            self._outdated_kinds |= EXTRA_SUFFIXES.keys() - {"probability"}
        self._mark_reviewed(CORRECTED)
        self._restore_status()

    def _mark_reviewed(self, status: str) -> None:
        self._set_fields(status=status if self.record.properties.area else NO_LESION, review=False)

    def _restore_status(self) -> None:
        """If the mask is the accepted one or the model's, sets that status."""
        record = self.record
        if record.mask_checksum == record.accepted_checksum:
            self._mark_reviewed(ACCEPTED)
        elif record.mask_checksum == record.predicted_checksum:
            self._set_fields(status=PREDICTED, review=record.predicted_review)

    def _measure_mask(self, mask: np.ndarray, content: bytes) -> None:
        self._mask, self._mask_file = mask, content
        properties, lesions = mask_analysis.measure_mask(mask, self.record.aspect_ratio)
        lesions += self._list_excluded_lesions()
        self._set_fields(
            has_mask=True,
            height=mask.shape[0],
            width=mask.shape[1],
            properties=properties,
            stored_lesions=tuple(sorted(lesions, key=lambda lesion: -lesion.properties.area)),
            mask_checksum=compute_mask_checksum(mask),
            mask_file_checksum=compute_file_checksum(content),
        )

    def _list_excluded_lesions(self) -> tuple[StoredLesion, ...]:
        return tuple(lesion for lesion in self.record.stored_lesions if lesion.excluded_polygons)

    def _check_shape(self, mask: np.ndarray) -> None:
        record = self.record
        if mask.shape != (record.height, record.width):
            size = "×".join(map(str, mask.shape[::-1]))
            raise UserError(
                f"{self._get_path(MASK_SUFFIX)} is {size}, but its image is {record.width}×{record.height}"
            )

    def _get_path(self, suffix: str) -> Path:
        """Returns where a file is on disk: under the original name until the commit, unless it was moved."""
        if self._was_mask_moved and (path := self._directory / (self.record.name + suffix)).exists():
            return path
        return self._directory / (self._original_name + suffix)

    def _set_fields(self, **fields: Any) -> None:
        self.record = self.record._replace(**fields)
