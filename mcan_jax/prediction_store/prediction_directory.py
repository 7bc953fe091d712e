"""The interface to a prediction directory, which commands, programs and users may all change at once."""

import logging
import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lesion_io.errors import UserError
from lesion_io.images.input_image import InputImage
from mcan_jax.geometry.crops import DEFAULT_CROP_OPTIONS, CropOptions
from mcan_jax.geometry.region_properties import make_square_spacing
from mcan_jax.geometry.scales import COMMAND, MANUAL, SCALE_SOURCES, SHARED, Scale
from mcan_jax.inference.prediction import Prediction
from mcan_jax.inference.predictor import Predictor
from mcan_jax.prediction_store.change_planning import PredictionRequest
from mcan_jax.prediction_store.directory_base import DirectoryBase, rebuild_on_corruption
from mcan_jax.prediction_store.image_matching import get_output_name
from mcan_jax.prediction_store.input_listing import PredictionJob
from mcan_jax.prediction_store.output_kinds import MASK_SUFFIX
from mcan_jax.prediction_store.record import UNREADABLE, Record
from mcan_jax.prediction_store.record_queries import RecordKey
from mcan_jax.prediction_store.record_update import RecordChange, RecordUpdate
from mcan_jax.storage.migrations.prediction_directory import UNCONFIRMED

REMOVABLE_SOURCES = (*SCALE_SOURCES, UNCONFIRMED)
log = logging.getLogger(__name__)


class MaskChangedError(UserError):
    """The mask is no longer the one that the reviewer saw."""


class BatchResult(NamedTuple):
    records: dict[PredictionJob, Record]
    written: set[int]  # The ids of the records whose masks the model has just made.
    problems: list[str]


class PredictionDirectory(DirectoryBase):
    """The masks, records and tables in one directory. Threads may share it, and other processes may write too.

    A method's `key` is a record's name, which is its mask's path without `_segmentation.png`, or its id.

    Args:
        path: The directory. It is created by the first write.
        defer_exports: If True, only `export` updates the CSV and COCO files. Otherwise every method does.
        read_only: If True, nothing in `path` is changed. This is automatic if `path` is not writable.

    Example:
        >>> directory = PredictionDirectory("predictions")
        >>> directory.set_scale("lesion", 0.01).measures.diameter_mm
    """

    @rebuild_on_corruption
    def load_mask(self, key: RecordKey) -> tuple[Record, np.ndarray]:
        """Returns a record and its mask, which agree even if the file has just been edited."""
        while True:
            record = self._update_record(key, lambda _: None)
            if (update := RecordUpdate(self.path, record)).record == record:
                if record.has_mask and record.status == UNREADABLE:
                    raise UserError(" ".join(update.problems))
                return record, update.get_mask()

    @rebuild_on_corruption
    def add_prediction(
        self,
        prediction: Prediction,
        *,
        save: Collection[str] = (),
        crop: CropOptions = DEFAULT_CROP_OPTIONS,
        path: Path | None = None,
        name: str | None = None,
        redo: bool = True,
    ) -> Record:
        """Saves `prediction`, unless its image has a reviewed mask.

        Args:
            prediction: The result for one image.
            save: The optional outputs to write.
            crop: The options for crops.
            path: The file that holds the image, if it was predicted from bytes.
            name: The name for its outputs. The record's name is longer if a different image has this one.
            redo: Whether to replace an unreviewed mask that the image already has.
        """
        self._store.check_writable()
        image = InputImage(path) if path else prediction.image
        name = name or get_output_name(image, None if path else prediction.name)
        request = PredictionRequest(
            lambda _: prediction,
            prediction.model_checksum,
            save,
            prediction.given_scale,
            redo=redo,
            is_precomputed=True,
            crop=crop,
        )
        with self._export_afterward(save):
            record = self._commit_until_current(lambda: self._planner.plan_prediction(image, name, request))
            if image.path:
                self._checker.check_replaced_images(image.path, record)
        return record

    @rebuild_on_corruption
    def predict_images(
        self,
        predictor: Predictor,
        jobs: Sequence[PredictionJob],
        *,
        save: Collection[str] = (),
        crop: CropOptions = DEFAULT_CROP_OPTIONS,
        mm_per_pixel: float | None = None,
        remove_scales: Collection[str] = (),
        redo: bool = True,
        on_done: Callable[[PredictionJob, Record | None], None] | None = None,
        stop: threading.Event | None = None,
        inputs: Sequence[Path] | None = None,
    ) -> BatchResult:
        """Makes what the outputs of `jobs` lack. An image's problem is reported, and does not stop the others.

        Args:
            predictor: The model.
            jobs: The images and their output names.
            save: The optional outputs to write.
            crop: The options for crops. A crop that has other options is replaced.
            mm_per_pixel: The scale of those of these images that have no more specific one.
            remove_scales: The sources of the scales to remove from these images.
            redo: Whether to replace unreviewed masks from other models.
            on_done: Called with each job and its committed record, which is None after a problem.
            stop: Once it is set, the remaining jobs are skipped.
            inputs: The paths in which `jobs` were found. The other records under them are checked too.
        """
        self._store.check_writable()
        scale = Scale(spacing[0], COMMAND) if (spacing := make_square_spacing(mm_per_pixel)) else None
        request = PredictionRequest(
            predictor.predict, predictor.ensemble.checksum, save, scale, remove_scales, redo, crop=crop
        )
        input_paths = {os.path.realpath(job.path) for job in jobs}

        def plan_job(job: PredictionJob, _is_retry: bool) -> RecordChange | None:
            if stop and stop.is_set():
                return None
            change = self._planner.plan_prediction(InputImage(job.path), job.name, request)
            for path in map(self.path.joinpath, change.files):
                if os.path.realpath(path) in input_paths:
                    raise UserError(
                        f"{path} is an input, so it cannot be an output for {job}. Change --output."
                    )
            return change

        result, removed_count = BatchResult({}, set(), []), 0
        with self._export_afterward(save, result.problems):
            for job, record, problems, is_new in self._committer.process(
                jobs, plan_job, label="Predicting", total=len(jobs)
            ):
                result.problems.extend(problems)
                if record and record.is_removed:
                    removed_count += 1
                elif record:
                    result.records[job] = record
                    result.written.update([record.id] if is_new else [])
                if on_done:
                    on_done(job, record)
            if SHARED in remove_scales:
                for size in {
                    (each.width, each.height) for each in result.records.values() if SHARED in each.scales
                }:
                    self._store.set_shared_scale(size, None)
            if inputs is not None:
                result.problems.extend(self._checker.check_after_command(inputs, result.records.values()))
        if removed_count:
            log.info("Images skipped because they were removed on the review page: %d.", removed_count)
        return result

    @rebuild_on_corruption
    def correct(
        self, key: RecordKey, mask: np.ndarray, *, expected_checksum: str, accept: bool = True
    ) -> Record:
        """Saves a reviewer's mask, measures it, and renders the files that depend on it again.

        Args:
            key: The record.
            mask: bool [height, width], at the image's size.
            expected_checksum: The `mask_checksum` of the mask that the reviewer started from.
            accept: Whether a mask that equals the model's is accepted, or becomes unreviewed.

        Raises:
            MaskChangedError: If someone else has reviewed the image since, with a different result.
        """
        mask = np.asarray(mask, bool)

        def apply_correction(update: RecordUpdate) -> None:
            # A correction overrides a newer prediction, and may be sent twice.
            if update.record.is_reviewed and not update.contains_mask(mask):
                _check_mask_checksum(update.record, expected_checksum)
            update.correct(mask)
            if accept:
                update.accept()
            else:
                update.withdraw_acceptance()

        self._store.check_writable()
        return self._update_record(key, apply_correction)

    @rebuild_on_corruption
    def accept(self, key: RecordKey, *, expected_checksum: str) -> Record:
        """Marks the mask with `expected_checksum` as reviewed, so that no model replaces it."""

        def accept_mask(update: RecordUpdate) -> None:
            _check_mask_checksum(update.record, expected_checksum)
            update.get_mask()  # Raises if the file is missing.
            update.accept()

        self._store.check_writable()
        return self._update_record(key, accept_mask)

    @rebuild_on_corruption
    def remove_image(self, key: RecordKey) -> Record:
        """Leaves an image out of all exports and later commands. Its outputs are kept for `restore_image`."""

        def remove_record(update: RecordUpdate) -> None:
            if not (record := update.record).is_removed:
                update.set_removed(True, [record.removed_prefix + record.name])

        self._store.check_writable()
        return self._update_record(key, remove_record)

    @rebuild_on_corruption
    def restore_image(self, record_id: int) -> Record:
        """Undoes `remove_image`."""

        def restore_record(update: RecordUpdate) -> None:
            if update.record.is_removed:
                self._planner.restore_record(update)

        self._store.check_writable()
        return self._update_record(record_id, restore_record)

    @rebuild_on_corruption
    def set_scale(self, key: RecordKey, mm_per_pixel: float, *, source: str = MANUAL) -> Record:
        """Sets the scale of one image. The default `source` takes precedence over all others."""
        make_square_spacing(mm_per_pixel)
        self._store.check_writable()
        return self._update_record(key, lambda update: update.restore_scale(source, mm_per_pixel))

    @rebuild_on_corruption
    def set_shared_scale(self, key: RecordKey, mm_per_pixel: float | None) -> Record:
        """Sets the scale of all images of this one's size, also later ones, that have no more specific one."""
        make_square_spacing(mm_per_pixel)
        record = self._require_record(key)
        with self._export_afterward():
            self._store.set_shared_scale((record.width, record.height), mm_per_pixel)
        return self._require_record(key)

    @rebuild_on_corruption
    def remove_scale(self, key: RecordKey, source: str | None = None) -> Record:
        """Removes the scale from `source`, by default the one in effect. A shared one is removed for all."""
        scale = self._require_record(key).scale
        (source,) = parse_scale_sources([source or (scale.source if scale else UNCONFIRMED)], allow_all=False)
        if source == SHARED:
            return self.set_shared_scale(key, None)
        self._store.check_writable()
        return self._update_record(key, lambda update: update.remove_scale(source))

    def _require_record(self, key: RecordKey) -> Record:
        if not (record := self.get_record(key)):
            raise UserError(f"{self.path} has no record {key!r}. Use a mask's path without {MASK_SUFFIX}.")
        return record

    def _update_record(self, key: RecordKey, modify: Callable[[RecordUpdate], None]) -> Record:
        def plan_update() -> RecordChange:
            modify(update := RecordUpdate(self.path, self._require_record(key)))
            return self._planner.finish_update(update)

        with self._export_afterward():
            return self._commit_until_current(plan_update)

    def _commit_until_current(self, plan: Callable[[], RecordChange]) -> Record:
        while True:
            change = plan()
            if record := change.after if change.is_empty else self._committer.commit([change])[0]:
                return record


def parse_scale_sources(sources: str | Iterable[str] | None, *, allow_all: bool = True) -> frozenset[str]:
    """Validates `sources`, which lists scale sources as an iterable or as a comma-separated string."""
    names = {
        name.strip().lower() for name in (sources.split(",") if isinstance(sources, str) else sources or ())
    } - {""}
    choices = (*REMOVABLE_SOURCES, "all") if allow_all else REMOVABLE_SOURCES
    if unknown := sorted(names.difference(choices)):
        raise UserError(f"There is no scale source {unknown[0]} to remove. Choose from {','.join(choices)}.")
    return frozenset(REMOVABLE_SOURCES if "all" in names else names)


def _check_mask_checksum(record: Record, expected_checksum: str) -> None:
    if record.mask_checksum != expected_checksum:
        raise MaskChangedError(
            f"The mask of {record.file or record.name} has changed since it was shown. Review it again."
        )
