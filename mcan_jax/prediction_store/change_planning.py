"""Plans the changes that predicting an image, or checking a record against its files, requires."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from pathlib import Path

from lesion_io.errors import UserError
from lesion_io.images.input_image import InputImage
from mcan_jax.geometry.crops import DEFAULT_CROP_OPTIONS, CropOptions
from mcan_jax.geometry.scales import MANUAL, Scale
from mcan_jax.inference.prediction import Prediction
from mcan_jax.prediction_store import record_queries
from mcan_jax.prediction_store.database import Database
from mcan_jax.prediction_store.image_matching import ImageMatcher, list_name_choices
from mcan_jax.prediction_store.record import PRESENT, UNREADABLE, Record, fold_name
from mcan_jax.prediction_store.record_update import RecordChange, RecordUpdate

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PredictionRequest:
    """What to do for each image of a command."""

    predict: Callable[[InputImage], Prediction]  # Called only if the record needs it.
    model_checksum: str
    save: Collection[str] = ()
    scale: Scale | None = None
    remove_scales: Collection[str] = ()
    redo: bool = True  # Whether to replace an unreviewed mask from another model.
    # Whether `predict` returns an existing result. That may be prompted, so the masks are compared too.
    is_precomputed: bool = False
    crop: CropOptions = DEFAULT_CROP_OPTIONS  # Used if `save` has crops.


class ChangePlanner:
    """Reads the database and the files, without a lock, and writes nothing."""

    def __init__(self, directory: Path, database: Database, *, read_only: bool) -> None:
        self._read_only = read_only
        self.matcher = ImageMatcher(directory, database)
        self._directory, self._database = directory, database
        self._logged_warnings: set[str] = set()

    def plan_prediction(self, image: InputImage, name: str, request: PredictionRequest) -> RecordChange:
        """Plans whatever the outputs of `image` lack, which may be nothing."""
        update = self._start_update(image, name)
        if update.record.is_removed:
            if not request.is_precomputed:  # Only saving that very image restores it.
                return update.to_change()
            self.restore_record(update)
        for source in request.remove_scales:
            update.remove_scale(source)
        if request.scale:
            update.set_scale(request.scale.source, request.scale.mm_per_pixel)
        if update.record.status != UNREADABLE or not update.record.has_mask:
            if self._needs_prediction(update, image, request):
                update.apply_prediction(request.predict(image))
                self._log_unused_spacing(image, update.record)
            update.render_extras(image, request.save, request.crop)
        return update.to_change()

    def plan_check(self, record: Record) -> RecordChange:
        """Plans to take in an edited or missing mask, and an image that is gone, changed or back."""
        update = RecordUpdate(self._directory, record)
        if record.image_status:
            image, status = self.matcher.locate_image(record)
            if image and image.path and status == PRESENT:
                image_path = self.matcher.get_relative_path(image.path)
                update.link_image(image, file=record.file, image_path=image_path)
            else:
                update.mark_image_lost(status, image.stat_signature if image else "")
        if self._read_only:
            return update.to_change()
        return self.finish_update(self._merge_into_duplicate(update) or update)

    def restore_record(self, update: RecordUpdate) -> None:
        """Undoes a removal. The record gets a longer name if another image has taken its own."""
        record = update.record
        update.set_removed(False, self.matcher.list_free_names(record.image_checksum, record.original_name))

    def finish_update(self, update: RecordUpdate) -> RecordChange:
        """Renders the outdated extra files of `update` again, and returns its change."""
        if update.record.has_mask and update.has_outdated_extras:
            image, status = (
                self.matcher.locate_image(update.record) if update.record.image_status else (None, "")
            )
            update.render_extras(image if status == PRESENT else None)
        return update.to_change()

    def _start_update(self, image: InputImage, name: str) -> RecordUpdate:
        """Returns an update of the record of `image`, which is linked to it and created if necessary."""
        image_path = self.matcher.get_relative_path(image.path) if image.path else ""
        file = str(image.path or image.name)
        record = self.matcher.find_record(image, name)
        free_names = [] if record else self.matcher.list_free_names(image.compute_checksum(), name)
        if not record and name not in free_names:
            # Another command may have taken the name for this very image, between the two queries.
            record = self.matcher.find_record(image, name)
        if not record:
            if not free_names:
                raise UserError(f"The mask of {image} would have another image's name. Rename the image.")
            update = RecordUpdate(self._directory, Record(free_names[0]))
            update.link_image(image, file=file, image_path=image_path)
            if duplicate := self.matcher.find_reviewed_duplicate(image):
                update.copy_review(RecordUpdate(self._directory, duplicate))
            return update

        update = RecordUpdate(self._directory, record)
        if image_path and image_path == record.image_path:
            update.link_image(image, file=record.file, image_path=image_path)
        elif file and not self._is_at_stored_path(record):
            update.link_image(image, file=file, image_path=image_path)
            # A row that was imported from a CSV file keeps its name, since nothing shows that its image moved.
            is_named = fold_name(record.name) in map(
                fold_name, list_name_choices(image.compute_checksum(), name)
            )
            if not is_named and record.image_checksum and not record.is_removed:
                update.rename(self.matcher.list_free_names(image.compute_checksum(), name))
        return update

    def _is_at_stored_path(self, record: Record) -> bool:
        path = self.matcher.get_image_path(record)
        return bool(path and path.exists()) and self.matcher.locate_image(record)[1] == PRESENT

    def _needs_prediction(self, update: RecordUpdate, image: InputImage, request: PredictionRequest) -> bool:
        record = update.record
        is_outdated = request.redo and record.model_checksum != request.model_checksum
        if not record.has_mask or (
            "probability" in request.save and (is_outdated or update.lacks_extra("probability"))
        ):
            return True
        if record.is_reviewed or not request.redo:
            return False
        return is_outdated or (request.is_precomputed and not update.contains_mask(request.predict(image).mask))

    def _merge_into_duplicate(self, update: RecordUpdate) -> RecordUpdate | None:
        """Merges the two records of an image that was copied and then deleted, or moved under 0.3.0."""
        record = update.record
        if not (record.is_image_lost and update.has_readable_mask):
            return None
        if not (duplicate := self.matcher.find_present_duplicate(record)):
            return None
        if len({each.scales[MANUAL] for each in (record, duplicate) if MANUAL in each.scales}) > 1:
            return None
        with self._database.read() as connection:
            if record_queries.has_conflicting_user_cells(connection, record, duplicate):
                return None
        survivor = RecordUpdate(self._directory, duplicate)
        if not survivor.has_readable_mask or duplicate.needs_check:
            return None
        survivor.merge_duplicate(update)
        return survivor

    def _log_unused_spacing(self, image: InputImage, record: Record) -> None:
        warning = "" if record.scale else image.read_pixel_geometry().warning
        if warning and warning not in self._logged_warnings:
            self._logged_warnings.add(warning)
            log.warning("%s: %s", image, warning)
