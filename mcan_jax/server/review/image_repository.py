"""The images that a review may show. Requests identify one by id, never by path."""

import contextlib
import itertools
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from starlette.exceptions import HTTPException

from lesion_io.errors import DataError, UserError
from lesion_io.images.input_image import InputImage
from mcan_jax.prediction_store.input_listing import PredictionJob, list_images
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from mcan_jax.prediction_store.record import MISSING, PRESENT, Record
from mcan_jax.server.review.upload_files import write_upload
from mcan_jax.server.uploads import Upload

UPLOAD_DIRECTORY = "added-photos"
LISTING_TIMEOUT_SECONDS = 0.5  # Start-up waits this long, so that it can fail for inputs without images.
MAX_MISSING_FILES_PER_POLL = 100


class ImageChanges(NamedTuple):
    """The records that changed after a cursor, or a page of all records."""

    cursor: str
    is_snapshot: bool  # Whether this is the first page.
    has_more: bool
    visible_records: list[Record]
    hidden_record_ids: list[int]
    deleted_record_ids: list[int]


class ImageRepository:
    """A view of a prediction directory. A record is visible if its image is in the inputs or the output.

    Attributes:
        directory: The prediction directory, with deferred exports.
        has_inputs: Whether the review has inputs other than its uploads.
    """

    def __init__(self, inputs: Sequence[Path], output_directory: Path) -> None:
        if missing_paths := [path for path in inputs if not path.exists()]:
            raise UserError(f"{missing_paths[0]} does not exist. Check the path of --input.")
        self.directory = PredictionDirectory(output_directory, defer_exports=True)
        self._root_prefixes = tuple(
            os.path.realpath(path).rstrip(os.sep) + os.sep for path in (*inputs, output_directory)
        )
        self._input_record_ids: set[int] = set()
        self._missing_paths: dict[int, Path] = {}  # The mask or image that hides a record, by its id.
        self._revealed_ids: list[int] = []  # Of the records that became visible without changing.
        self._session_id = secrets.token_hex(4)
        self._upload_directory = output_directory / UPLOAD_DIRECTORY
        self._upload_prefix = f"{output_directory.resolve() / UPLOAD_DIRECTORY}{os.sep}"
        self.has_inputs = not all(map(self._is_in_upload_directory, inputs))

        executor = ThreadPoolExecutor(1)
        self._listing = executor.submit(self._list_jobs, inputs)
        executor.shutdown(wait=False)
        with contextlib.suppress(TimeoutError):
            self._listing.result(LISTING_TIMEOUT_SECONDS)

    @property
    def input_jobs(self) -> list[PredictionJob]:
        """The images in the inputs. This blocks until they are listed."""
        return self._listing.result()[0]

    @property
    def upload_jobs(self) -> list[PredictionJob]:
        """The images uploaded in earlier reviews. This blocks until they are listed."""
        return self._listing.result()[1]

    def list_changes(self, cursor: str) -> ImageChanges:
        """Returns the changes after `cursor`, in time proportional to their number."""
        self._recheck_missing_files()
        revealed_count = len(self._revealed_ids)
        match = re.fullmatch(rf"{self._session_id}:(\d{{1,18}}):(.*)", cursor, re.ASCII)
        changes = self.directory.list_changes(match[2] if match else "")
        revealed_ids = self._revealed_ids[int(match[1]) : revealed_count] if match else []
        visible_records, deleted_ids = [], list(changes.deleted_ids)
        hidden_ids: list[int] = []
        for record in (*changes.records, *filter(None, map(self.directory.get_record, revealed_ids))):
            if self._is_visible(record):
                visible_records.append(record)
                continue
            (hidden_ids if record.has_mask and not record.is_removed else deleted_ids).append(record.id)
            if path := self._get_missing_path(record):
                self._missing_paths[record.id] = path
        new_cursor = f"{self._session_id}:{revealed_count}:{changes.version}"
        return ImageChanges(
            new_cursor, changes.is_reset, changes.has_more, visible_records, hidden_ids, deleted_ids
        )

    def list_records(self) -> Iterator[Record]:
        """Yields the visible records that are not removed."""
        return filter(self._is_visible, self.directory.list_records())

    def get_record(self, image_id: str) -> Record:
        """Returns the visible record whose `format_image_id` is `image_id`, or raises a 404."""
        match = re.match(r"\d{1,18}", image_id, re.ASCII)
        record = self.directory.get_record(int(match[0])) if match else None
        if not record or format_image_id(record) != image_id or not self._is_visible(record):
            raise HTTPException(404, "This image is not in the review. Choose one from the gallery.")
        return record

    def open_image(self, record: Record) -> InputImage:
        """Returns a visible record's image. Raises DataError if the file is missing or has changed."""
        path = self.directory.get_image_path(record)
        if record.id not in self._input_record_ids and not self._is_in_roots(os.path.realpath(path or "/")):
            raise DataError(f"{record.file} is a symbolic link to a file outside --input and --output.")
        return self.directory.open_image(record)

    def find_duplicate(self, image: InputImage) -> Record | None:
        """Returns a visible record with the pixels of `image`, preferably one that is not removed."""
        duplicates = filter(self._is_visible, self.directory.list_duplicates(image))
        return min(duplicates, key=lambda record: record.is_removed, default=None)

    def register_input(self, record: Record) -> None:
        """Makes an input's record visible, even if a symbolic link or a duplicate puts its path elsewhere."""
        was_visible = self._is_visible(record)
        self._input_record_ids.add(record.id)
        if self._is_visible(record) != was_visible:
            self._revealed_ids.append(record.id)

    def store_upload(self, upload: Upload) -> PredictionJob:
        """Writes `upload` to UPLOAD_DIRECTORY under a sanitized name. It never overwrites another file."""
        if not self._is_in_roots(os.path.realpath(self._upload_directory)):
            raise UserError(
                f"{self._upload_directory} links to another directory. Remove it, or change --output."
            )
        with self.directory.lock():
            return write_upload(upload, self._upload_directory)

    def _list_jobs(self, inputs: Sequence[Path]) -> tuple[list[PredictionJob], list[PredictionJob]]:
        # If the output is inside an input directory, uploads must not be listed again under other names.
        jobs = list_images(inputs, is_own_mask=self.directory.is_own_mask)
        upload_paths = filter(self._is_in_upload_directory, sorted(self._upload_directory.glob("[!.]*")))
        return [job for job in jobs if not self._is_in_upload_directory(job.path)], list_images([*upload_paths])

    def _is_in_upload_directory(self, path: Path) -> bool:
        return (os.path.realpath(path) + os.sep).startswith(self._upload_prefix)

    def _get_missing_path(self, record: Record) -> Path | None:
        if not record.has_mask:
            return self.directory.path / record.mask
        return self.directory.get_image_path(record) if record.image_status == MISSING else None

    def _recheck_missing_files(self) -> None:
        """Makes a record visible again once its file is back, as after a network drive's outage."""
        for record_id, path in itertools.islice(self._missing_paths.copy().items(), MAX_MISSING_FILES_PER_POLL):
            self._missing_paths.pop(record_id, None)
            if not path.exists():
                self._missing_paths[record_id] = path  # At the end, so that the polls rotate through all.
            elif record := self.directory.get_record(record_id):
                self.directory.refresh_record(record)

    def _is_visible(self, record: Record) -> bool:
        if not record.has_mask or record.image_status != PRESENT:
            return False
        path = self.directory.get_image_path(record)
        return record.id in self._input_record_ids or (path is not None and self._is_in_roots(str(path)))

    def _is_in_roots(self, path: str) -> bool:
        return (path + os.sep).startswith(self._root_prefixes)


def format_image_id(record: Record) -> str:
    """Includes the image's checksum, so that a stale page cannot edit another directory's record of that id."""
    return f"{record.id}-{record.image_checksum[:16]}"
