"""Opens a prediction directory, reads its records, and exports them. PredictionDirectory adds the edits."""

import contextlib
import functools
import itertools
import os
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO, Concatenate

import numpy as np

from lesion_io.errors import DataError, UserError
from lesion_io.images.input_image import InputImage
from mcan_jax.prediction_store import coco_export, csv_export, export_state, record_queries
from mcan_jax.prediction_store.batch_commit import BatchCommitter
from mcan_jax.prediction_store.change_feed import RecordChanges, read_changes
from mcan_jax.prediction_store.change_planning import ChangePlanner
from mcan_jax.prediction_store.consistency_check import ConsistencyChecker
from mcan_jax.prediction_store.database import CorruptDatabaseError
from mcan_jax.prediction_store.exporter import Exporter
from mcan_jax.prediction_store.output_kinds import COCO_FILE, MASK_SUFFIX
from mcan_jax.prediction_store.record import PRESENT, Record
from mcan_jax.prediction_store.record_queries import RecordKey
from mcan_jax.prediction_store.record_store import RecordStore
from mcan_jax.prediction_store.record_update import RecordUpdate


def rebuild_on_corruption[Directory: DirectoryBase, **Parameters, Result](
    method: Callable[Concatenate[Directory, Parameters], Result],
) -> Callable[Concatenate[Directory, Parameters], Result]:
    """Retries `method` once, after rebuilding a corrupt database."""

    @functools.wraps(method)
    def call(self: Directory, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with contextlib.suppress(CorruptDatabaseError):
            return method(self, *args, **kwargs)
        try:
            self._store.rebuild_if_corrupt()
            self._open()
            return method(self, *args, **kwargs)
        except CorruptDatabaseError as error:
            raise UserError(
                f"{error}, even after a rebuild. Check the disk, or copy {self.path} to another."
            ) from None

    return call


class DirectoryBase:
    """See PredictionDirectory."""

    def __init__(
        self, path: str | os.PathLike[str], *, defer_exports: bool = False, read_only: bool = False
    ) -> None:
        self.path = Path(path).expanduser()
        if file := next((each for each in (self.path, *self.path.parents) if each.is_file()), None):
            raise UserError(f"{file} is a file, so {self.path} cannot be a directory. Change --output.")
        self._store = RecordStore(self.path, read_only=read_only)
        self._database, self._exporter = self._store.database, Exporter(self._store)
        self._defers_exports = defer_exports or self._store.read_only
        self._planner = ChangePlanner(self.path, self._database, read_only=self._store.read_only)
        self._committer = BatchCommitter(self._store, None if self._defers_exports else self._exporter)
        self._checker = ConsistencyChecker(self._store, self._planner, self._committer)
        rebuild_on_corruption(DirectoryBase._open)(self)

    @rebuild_on_corruption
    def get_record(self, key: RecordKey) -> Record | None:
        with self._database.read() as connection:
            return record_queries.select_record(connection, key)

    def list_records(self) -> Iterator[Record]:
        """Yields the records that have a mask and are not removed, in the table's order."""
        after_id = 0
        while page := self._read_page(after_id):
            yield from page
            after_id = page[-1].id

    @rebuild_on_corruption
    def list_changes(self, since: str = "") -> RecordChanges:
        """Returns the records that changed after the version `since`. An unknown one starts a full listing."""
        with self._database.read() as connection:
            return read_changes(connection, since)

    @rebuild_on_corruption
    def list_duplicates(self, image: InputImage) -> list[Record]:
        """Returns records, removed ones included, whose image is in place and has the pixels of `image`."""
        matcher = self._planner.matcher
        return list(matcher.list_present_records(image.compute_checksum(), image.compute_identity()))

    def get_image_path(self, record: Record) -> Path | None:
        """Returns the absolute path at which the image of `record` was last seen."""
        return self._planner.matcher.get_image_path(record)

    @rebuild_on_corruption
    def open_image(self, record: Record) -> InputImage:
        """Returns the image of `record`. If it is missing or has other pixels, marks the record and raises."""
        if not record.image_status:
            raise DataError(f"{record.name} was saved without a file, so its image cannot be shown.")
        image, status = self._planner.matcher.locate_image(record)
        if status != record.image_status:
            self.refresh_record(record)
        if not image or status != PRESENT:
            state = "is missing" if not image else "has changed since its mask was made"
            raise DataError(f"{record.file} {state}. Restore it, or give its new location as --input.")
        return image

    def read_mask(self, record: Record) -> np.ndarray:
        """Returns the mask file of `record` as bool [height, width]."""
        return RecordUpdate(self.path, record).get_mask()

    @rebuild_on_corruption
    def is_own_mask(self, path: Path) -> bool:
        name = Path(self._planner.matcher.get_relative_path(path)).as_posix()
        return name.endswith(MASK_SUFFIX) and self.get_record(name.removesuffix(MASK_SUFFIX)) is not None

    @rebuild_on_corruption
    def refresh(self) -> list[str]:
        """Compares every record with its mask and its image, and returns the problems."""
        self._exporter.import_edits()
        with self._export_afterward():
            return self._checker.check_all_records()

    @rebuild_on_corruption
    def refresh_record(self, record: Record) -> None:
        """Compares one record with its mask and its image."""
        self._checker.check_records([record], is_stale=True)
        self._export_unless_deferred()

    @rebuild_on_corruption
    def export(self, *, create_coco: bool = False) -> None:
        """Imports users' edits of predictions.csv, and updates both tables and any COCO file."""
        if self._store.read_only or not self._database.path.exists():
            return
        self._exporter.import_edits()
        self._checker.check_imported_records()
        if create_coco and not (self.path / COCO_FILE).exists():
            self._checker.check_all_records()
        self._exporter.update_tables()
        self._exporter.update_coco_file(create=create_coco)

    def write_table(self, file: BinaryIO, *, reviewed_only: bool = False) -> None:
        write = functools.partial(csv_export.write_tables, self._database, (file, None))
        self._write_download(file, write, reviewed_only)

    def write_lesion_table(self, file: BinaryIO, *, reviewed_only: bool = False) -> None:
        write = functools.partial(csv_export.write_tables, self._database, (None, file))
        self._write_download(file, write, reviewed_only)

    def write_coco(self, file: BinaryIO, *, reviewed_only: bool = False) -> None:
        write = functools.partial(coco_export.write_coco, self.path, self._database, file)
        self._write_download(file, write, reviewed_only)

    def write_archive(self, file: BinaryIO, *, reviewed_only: bool = False) -> None:
        """Writes a zip file of both tables and the masks."""

        def write_members(last_id: int, excluded_ids: Collection[int]) -> None:
            # The lock keeps the tables and the masks in agreement.
            with self.lock(), zipfile.ZipFile(file, "w") as archive:
                real_directory = self.path.resolve()
                for name in csv_export.TABLE_FILES:
                    with archive.open(name, "w") as member:
                        files = [member if each == name else None for each in csv_export.TABLE_FILES]
                        csv_export.write_tables(self._database, files, last_id, excluded_ids)
                for record in itertools.chain.from_iterable(
                    export_state.iterate_pages(self._database, last_id=last_id)
                ):
                    path = self.path / record.mask
                    is_included = record.id not in excluded_ids and path.is_file()
                    if is_included and path.resolve().is_relative_to(real_directory):
                        archive.writestr(record.mask.encode(errors="replace").decode(), path.read_bytes())

        self._write_download(file, write_members, reviewed_only)

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Returns the re-entrant lock that excludes other writers. Do not export while holding it."""
        return self._store.lock()

    def _open(self) -> None:
        self._store.open()
        self._exporter.import_edits()
        if self._checker.check_imported_records():
            self._export_unless_deferred()

    @rebuild_on_corruption
    def _read_page(self, after_id: int) -> list[Record]:
        return next(export_state.iterate_pages(self._database, after_id=after_id, last_id=2**63 - 1), [])

    @rebuild_on_corruption
    def _write_download(
        self, file: BinaryIO, write: Callable[[int, Collection[int]], None], reviewed_only: bool
    ) -> None:
        """Calls `write` with the id of the last record, and the ids to exclude."""
        file.seek(0)
        file.truncate()
        self._exporter.import_edits()
        self._checker.check_imported_records()
        last_id = self._exporter.take_snapshot().last_id
        with self._database.read() as connection:
            excluded_ids = record_queries.select_unreviewed_ids(connection) if reviewed_only else set()
        write(last_id, excluded_ids)

    @contextlib.contextmanager
    def _export_afterward(
        self, save: Collection[str] = (), problems: list[str] | None = None
    ) -> Iterator[None]:
        """Exports what was committed, also after an error or Ctrl-C. `problems` collects a path conflict."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError, UserError, DataError):
                self._export_unless_deferred()
            raise
        try:
            self._export_unless_deferred(create_coco="coco" in save)
        except UserError as error:
            if problems is None:
                raise
            problems.append(str(error))

    def _export_unless_deferred(self, *, create_coco: bool = False) -> None:
        if not self._defers_exports:
            self.export(create_coco=create_coco)
