"""Computes, in memory, the changes to one record and its files. RecordStore commits them."""

import io
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from lesion_io.errors import UserError
from lesion_io.filesystem import read_optional_bytes
from lesion_io.images import signed_png
from lesion_io.images.input_image import InputImage
from lesion_io.masks.binary_masks import compute_mask_checksum
from mcan_jax.geometry.crops import DEFAULT_CROP_OPTIONS, CropOptions
from mcan_jax.geometry.scales import DICOM, MANUAL, SHARED
from mcan_jax.inference.prediction import Prediction
from mcan_jax.prediction_store import extra_files, mask_analysis
from mcan_jax.prediction_store.csv_rows import CONFIDENCE_DIGITS
from mcan_jax.prediction_store.output_files import format_path_conflict, is_replaceable
from mcan_jax.prediction_store.output_kinds import CROP_KINDS, EXTRA_SUFFIXES, MASK_SUFFIX, STATE_DIRECTORY
from mcan_jax.prediction_store.record import (
    ACCEPTED,
    CORRECTED,
    PREDICTED,
    PRESENT,
    Record,
)
from mcan_jax.prediction_store.synchronized_record import SynchronizedRecord

SUPERSEDED_DIRECTORY = f"{STATE_DIRECTORY}/superseded"


class RecordChange(NamedTuple):
    """A change that can be committed if the record and its mask file are still those that it started from."""

    before: Record | None
    mask_file_checksum_before: str
    after: Record
    files: dict[str, bytes | None]  # By path in the directory. None deletes the file.
    problems: Sequence[str] = ()
    merged: Record | None = None  # A second record of the same image, to delete.
    has_new_prediction: bool = False  # Whether a model made the mask that it writes.
    coco_polygons: bytes | None = None  # For the polygon cache, which saves decoding the mask again.

    @property
    def is_empty(self) -> bool:
        return self.after == self.before and not self.files and not self.merged

    @property
    def overwritten_ids(self) -> list[int]:
        """The records whose exported rows stop agreeing with their mask files."""
        return [each.id for each in (self.before, self.merged) if each and each.mask in self.files]


class RecordUpdate(SynchronizedRecord):
    """Applies predictions, corrections and other edits to a record, and collects the files to write."""

    def __init__(self, directory: Path, record: Record) -> None:
        super().__init__(directory, record)
        self._prediction: Prediction | None = None
        self._merged: Record | None = None
        self._has_new_prediction = False
        self._coco_polygons: bytes | None = None
        self._files_by_suffix: dict[str, bytes | None] = {}
        self._other_files: dict[str, bytes | None] = {}

    @property
    def has_outdated_extras(self) -> bool:
        return any(self._get_path(EXTRA_SUFFIXES[kind]).exists() for kind in self._outdated_kinds)

    def link_image(self, image: InputImage, *, file: str, image_path: str) -> None:
        """Records where the image is. If its bytes are new, this reads its identity and DICOM scale."""
        record = self.record
        if image_path != record.image_path:
            self._outdated_kinds.add("labelme")
        is_unchanged = image.stat_signature and image.stat_signature == record.image_signature
        if not record.image_identity or not (is_unchanged or image.compute_checksum() == record.image_checksum):
            self._read_image(image)
        status = PRESENT if image_path else ""
        self._set_fields(
            file=file, image_path=image_path, image_signature=image.stat_signature, image_status=status
        )

    def mark_image_lost(self, status: str, stat_signature: str) -> None:
        self._set_fields(image_status=status, image_signature=stat_signature)

    def rename(self, names: Iterable[str]) -> None:
        """Moves the record's files to the first of `names` that is free, or already has its moved mask."""
        suffixes = [MASK_SUFFIX, *(EXTRA_SUFFIXES[kind] for kind in self.record.extras)]
        for name in names:
            mask_path = self._directory / (name + MASK_SUFFIX)
            was_moved = not self.record.has_mask and mask_path.is_file() and not mask_path.is_symlink()
            if was_moved or all(is_replaceable(self._directory / (name + suffix)) for suffix in suffixes):
                self._set_fields(name=name)
                self._outdated_kinds.add("labelme")
                if was_moved:
                    self._was_mask_moved = True
                    self._load_mask_file(mask_path.read_bytes())
                return

    def set_removed(self, is_removed: bool, names: Sequence[str]) -> None:
        """Removes or restores the record, and moves its files to one of `names`."""
        self.rename(names)
        if self.record.name not in names:
            mask_path = self._directory / (self.record.original_name + MASK_SUFFIX)
            raise UserError(f"Cannot move {self._get_path(MASK_SUFFIX)}: {mask_path} is taken. Rename it.")
        self._set_fields(is_removed=is_removed)

    def apply_prediction(self, prediction: Prediction) -> None:
        """A reviewed mask is kept, and gets only the confidence and the probability map of `prediction`."""
        self._prediction = prediction
        self._outdated_kinds.add("probability")
        confidence = round(prediction.confidence, CONFIDENCE_DIGITS)
        self._set_fields(model_checksum=prediction.model_checksum, confidence=confidence)
        if self.record.has_mask and self.record.is_reviewed:
            return
        excluded_lesions = mask_analysis.measure_excluded_lesions(prediction, self.record.aspect_ratio)
        self._set_fields(stored_lesions=excluded_lesions)
        self._has_new_prediction = True
        self._write_mask(prediction.mask, signed_png.encode_signed_png(prediction.mask))
        self._set_fields(predicted_checksum=self.record.mask_checksum, predicted_review=bool(prediction.review))
        self._restore_status()

    def correct(self, mask: np.ndarray) -> None:
        """Writes a reviewer's mask. If it is the model's mask again, the record is no longer corrected."""
        self._check_shape(mask)
        if self.contains_mask(mask):
            return
        if compute_mask_checksum(mask) == self.record.predicted_checksum:
            content = signed_png.encode_signed_png(mask)
        else:
            Image.fromarray(mask).save(buffer := io.BytesIO(), "PNG", compress_level=1)
            content = buffer.getvalue()
        self._write_mask(mask, content)
        self._set_fields(accepted_checksum="")
        self._mark_reviewed(CORRECTED)
        self._restore_status()

    def accept(self) -> None:
        if self.record.status == PREDICTED:
            self._set_fields(accepted_checksum=self.record.mask_checksum)
            self._mark_reviewed(ACCEPTED)

    def withdraw_acceptance(self) -> None:
        """Makes the model's own mask unreviewed again."""
        if self.record.mask_checksum == self.record.predicted_checksum:
            self._set_fields(accepted_checksum="")
            self._restore_status()

    def set_scale(self, source: str, mm_per_pixel: float | None) -> None:
        """Sets the scale from `source`, or removes it if `mm_per_pixel` is None."""
        scales = {key: value for key, value in self.record.scales.items() if key != source}
        self._set_fields(scales=scales | ({source: float(mm_per_pixel)} if mm_per_pixel else {}))

    def restore_scale(self, source: str, mm_per_pixel: float) -> None:
        """Undoes `remove_scale`."""
        if source == DICOM:
            self._set_fields(ignores_dicom_scale=False)
        self.set_scale(source, mm_per_pixel)

    def remove_scale(self, source: str) -> None:
        if source == DICOM and DICOM in self.record.scales:
            self._set_fields(ignores_dicom_scale=True)  # Otherwise a metadata edit would restore it.
        if source != SHARED:
            self.set_scale(source, None)

    def copy_review(self, other: RecordUpdate) -> None:
        """Copies the reviewed mask and the manual scale of another record of the same pixels."""
        if not (other.has_readable_mask and other.record.is_reviewed and other._mask_file):
            return
        self._write_mask(other.get_mask(), other._mask_file)
        fields = "status review confidence model_checksum predicted_checksum predicted_review accepted_checksum"
        self._set_fields(**{name: getattr(other.record, name) for name in (*fields.split(), "stored_lesions")})
        if MANUAL not in self.record.scales:
            self.set_scale(MANUAL, other.record.scales.get(MANUAL))

    def merge_duplicate(self, other: RecordUpdate) -> None:
        """Absorbs a record of the same pixels whose file is gone. Of two reviewed masks, the later wins."""
        if other.record.is_reviewed:
            own_time, other_time = (each._get_path(MASK_SUFFIX).stat().st_mtime_ns for each in (self, other))
            superseded = other if self.record.is_reviewed and own_time >= other_time else self
            if superseded.record.is_reviewed and other.record.mask_checksum != self.record.mask_checksum:
                name = f"{other.record.id}-{Path(superseded.record.mask).name}"
                self._other_files[f"{SUPERSEDED_DIRECTORY}/{name}"] = superseded._mask_file
            if superseded is self:
                self.copy_review(other)
        self._set_fields(scales={**other.record.scales, **self.record.scales})
        if self.record.ignores_dicom_scale or other.record.ignores_dicom_scale:
            self.remove_scale(DICOM)
        self._merged = other._before
        self._other_files[other.record.mask] = None
        for suffix in map(EXTRA_SUFFIXES.__getitem__, other.record.extras):
            if is_replaceable(other._get_path(suffix)):
                self._other_files[other.record.name + suffix] = None

    def lacks_extra(self, kind: str) -> bool:
        return kind not in self.record.extras or not self._get_path(EXTRA_SUFFIXES[kind]).exists()

    def render_extras(
        self, image: InputImage | None, save: Collection[str] = (), crop: CropOptions = DEFAULT_CROP_OPTIONS
    ) -> None:
        """Writes the missing files of `save`, and all outdated ones. Those that lack `image` are deleted."""
        if "coco" in save and self._has_new_prediction:
            self._coco_polygons = mask_analysis.encode_coco_polygons(self.get_mask())
        if "crops" in save:
            save = {*save} - {"crops"} | {CROP_KINDS[crop.format]}
            self._outdated_kinds |= {*CROP_KINDS.values()} - save
            if crop != CropOptions.from_json(self.record.crop_options):
                self._outdated_kinds.add(CROP_KINDS[crop.format])
                self._set_fields(crop_options=crop.to_json())
        extras = set(self.record.extras)
        for kind, suffix in EXTRA_SUFFIXES.items():
            is_outdated = kind in self._outdated_kinds and self._get_path(suffix).exists()
            if not is_outdated and not (kind in save and self.lacks_extra(kind)):
                continue
            extras.discard(kind)
            paths = {self._get_path(suffix), self._directory / (self.record.name + suffix)}
            if conflicts := [path for path in paths if not is_replaceable(path)]:
                if kind in save or kind in self.record.extras:
                    self.problems.append(format_path_conflict(conflicts[0]))
                continue
            self._files_by_suffix[suffix] = self._encode_extra(kind, image) if self.has_readable_mask else None
            if self._files_by_suffix[suffix] is not None:
                extras.add(kind)
        self._set_fields(extras=tuple(sorted(extras)))

    def to_change(self) -> RecordChange:
        contents, files = self._files_by_suffix, dict(self._other_files)
        if self.record.name != self._original_name:
            suffixes = [MASK_SUFFIX, *(EXTRA_SUFFIXES[kind] for kind in self.record.extras)]
            contents = {suffix: read_optional_bytes(self._get_path(suffix)) for suffix in suffixes} | contents
            files |= {
                self._original_name + suffix: None
                for suffix in contents
                if self._get_path(suffix) == self._directory / (self._original_name + suffix)
            }
        files |= {self.record.name + suffix: content for suffix, content in contents.items()}
        return RecordChange(
            self._before,
            self._mask_file_checksum_before,
            self.record,
            files,
            self.problems,
            self._merged,
            self._has_new_prediction,
            self._coco_polygons,
        )

    def _read_image(self, image: InputImage) -> None:
        geometry, previous_aspect_ratio = image.read_pixel_geometry(), self.record.aspect_ratio
        self._set_fields(
            image_checksum=image.compute_checksum(),
            image_identity=image.compute_identity(),
            aspect_ratio=geometry.aspect_ratio,
        )
        self.set_scale(
            DICOM, geometry.spacing[1] if geometry.spacing and not self.record.ignores_dicom_scale else None
        )
        if geometry.aspect_ratio != previous_aspect_ratio:
            self._set_fields(mask_file_checksum="")  # A mask that is missing is measured when it is back.
            if self.has_readable_mask and self._mask_file:
                self._measure_mask(self.get_mask(), self._mask_file)

    def _write_mask(self, mask: np.ndarray, content: bytes) -> None:
        self._files_by_suffix[MASK_SUFFIX] = content
        self._outdated_kinds |= EXTRA_SUFFIXES.keys() - {"probability"}
        self._measure_mask(mask, content)

    def _encode_extra(self, kind: str, image: InputImage | None) -> bytes | None:
        if kind != "labelme":
            crop = CropOptions.from_json(self.record.crop_options)
            return extra_files.encode_extra_image(kind, self.get_mask(), image, self._prediction, crop)
        record = self.record
        image_path = os.path.relpath(
            f"{self._directory.resolve()}/{record.image_path}",
            self._directory.resolve() / Path(record.name).parent,
        )
        return extra_files.encode_labelme(
            self.get_mask(), image_path=image_path if record.image_path else record.file
        )
