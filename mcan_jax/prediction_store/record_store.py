"""Creates, migrates and rebuilds a directory's database, and commits changes to records and files together.

Changes are planned without a lock. A commit takes the write lock, and rejects each change whose record or
mask file has changed since it was planned.
"""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from sqlite3 import Connection

import filelock

from lesion_io.filesystem import compute_file_checksum, read_optional_bytes
from mcan_jax.prediction_store import csv_import, file_operations, record_queries
from mcan_jax.prediction_store.csv_rows import format_lesion_rows, format_row
from mcan_jax.prediction_store.database import CorruptDatabaseError, Database, encode_text
from mcan_jax.prediction_store.output_kinds import STATE_DIRECTORY, TABLE_FILE
from mcan_jax.prediction_store.record import Record, fold_name
from mcan_jax.prediction_store.record_update import RecordChange
from mcan_jax.storage.migrations import prediction_directory as migration

DATABASE_FILE, BACKUP_FILE, CORRUPT_FILE = "records.sqlite", "backup.sqlite", "corrupt.sqlite"
LOCK_POLL_SECONDS = 0.005
log = logging.getLogger(__name__)


class RecordStore:
    """The database and the write lock of one prediction directory.

    Args:
        directory: The prediction directory. It is created by the first write.
        read_only: Whether to work on a temporary copy of the database, and leave `directory` unchanged.
    """

    def __init__(self, directory: Path, *, read_only: bool = False) -> None:
        self.directory = directory
        self.state_directory = directory / STATE_DIRECTORY
        self.read_only = read_only or (directory.is_dir() and not os.access(directory, os.W_OK))
        if self.read_only:
            self.state_directory = Path(tempfile.mkdtemp(prefix="mcan-"))
            weakref.finalize(self, shutil.rmtree, self.state_directory, ignore_errors=True)
        self.database = Database(self.state_directory / DATABASE_FILE)
        self._lock = filelock.FileLock(self.state_directory / "lock")

    def open(self) -> None:
        """Migrates or restores whatever the directory holds, and finishes an interrupted commit."""
        if self.database.path.exists():
            needs_lock = file_operations.has_unfinished_commit(self.directory)
        else:
            paths = [TABLE_FILE, *(f"{STATE_DIRECTORY}/{name}" for name in (DATABASE_FILE, BACKUP_FILE))]
            needs_lock = any((self.directory / path).exists() for path in paths)
            needs_lock = needs_lock or migration.has_json_records(self.directory)
        if needs_lock:
            with self.lock():
                pass

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the re-entrant write lock. Inside it, the database exists and agrees with the files."""
        self.state_directory.mkdir(parents=True, exist_ok=True)
        with self._lock.acquire(poll_interval=LOCK_POLL_SECONDS):
            if not self.database.path.exists():
                self._create_database()
            if not self.read_only and file_operations.has_unfinished_commit(self.directory):
                file_operations.finish_interrupted_commit(self.directory, self.database)
            yield

    def commit(self, changes: Sequence[RecordChange]) -> list[Record | None]:
        """Commits `changes` in one transaction. Returns each one's record, or None if the change is stale."""
        with self.lock():
            try:
                with self.database.write() as connection:
                    records = self._save_records(connection, changes)
                    applied = [change for change, record in zip(changes, records, strict=True) if record]
                    operations = self._stage_files(applied)
                    file_operations.save_operations(connection, operations)
            except Exception:
                if not self.read_only:
                    file_operations.discard_staged_files(self.directory)
                raise
            if not self.read_only:
                file_operations.apply_operations(self.directory, operations)
        return records

    def set_shared_scale(self, size: tuple[int, int], mm_per_pixel: float | None) -> None:
        self.check_writable()
        with self.lock(), self.database.write() as connection:
            record_queries.save_shared_scale(connection, size, mm_per_pixel)
            connection.execute(
                "UPDATE records SET revision = ? WHERE max(width, height) = ? AND min(width, height) = ?",
                (record_queries.increment_revision(connection), max(size), min(size)),
            )
            record_queries.invalidate_exports(connection)

    def write_backup(self) -> None:
        """Replaces the backup. Hold the export lock. If the disk is full, the backup is deleted."""
        backup, partial = (Database(self.state_directory / name) for name in (BACKUP_FILE, "backup.partial"))
        try:
            self.database.copy_to(partial)
            partial.move_to(backup)
        except OSError:
            backup.delete()  # An outdated backup would override the newer CSV file.
        finally:
            partial.delete()

    def rebuild_if_corrupt(self) -> None:
        """Replaces a corrupt database by its backup and the CSV file. Another process may have done so."""
        with self._lock.acquire(poll_interval=LOCK_POLL_SECONDS):
            try:
                self.database.check_integrity()
            except CorruptDatabaseError as error:
                log.warning("%s. It is rebuilt from its backup, %s and the masks.", error, TABLE_FILE)
                self.database.move_to(Database(self.state_directory / CORRUPT_FILE))
                self._create_database()

    def _create_database(self) -> None:
        """Builds the database under a temporary name, so that a kill never leaves half of a migration."""
        partial = Database(self.state_directory / "records.partial")
        try:
            if not self._copy_existing_database(partial):
                partial.create()
                if migration.has_json_records(self.directory):
                    self._import_json_records(partial)
            csv_import.import_table_edits(self.directory, partial)
            partial.move_to(self.database)
        finally:
            partial.delete()
        if not self.read_only:
            migration.archive_json_records(self.directory)

    def _copy_existing_database(self, destination: Database) -> bool:
        for name in (DATABASE_FILE, BACKUP_FILE):  # The first exists only if this store is a read-only copy.
            source = Database(self.directory / STATE_DIRECTORY / name)
            if not source.path.exists():
                continue
            with contextlib.suppress(CorruptDatabaseError):
                source.copy_to(destination)
                if name == BACKUP_FILE:
                    with destination.write() as connection:
                        connection.execute("UPDATE state SET database_id = hex(randomblob(8))")
                        connection.execute("UPDATE records SET needs_check = 1")
                        connection.execute("UPDATE exports SET signature = '', checksum = -1, revision = -1")
                return True
        return False

    def _import_json_records(self, database: Database) -> None:
        legacy = migration.read_json_records(self.directory)
        with database.write() as connection:
            revision = record_queries.increment_revision(connection)
            for fields in legacy.records:
                record_queries.save_record(connection, Record(**fields, needs_check=True), revision)
            for size, mm_per_pixel in legacy.shared_scales.items():
                record_queries.save_shared_scale(connection, size, mm_per_pixel)
            csv_import.save_cells_by_name(connection, legacy.user_cells)

    def _save_records(self, connection: Connection, changes: Sequence[RecordChange]) -> list[Record | None]:
        revision = record_queries.increment_revision(connection)
        records: list[Record | None] = []
        for change in changes:
            before, after = change.before, change.after
            if not self._is_current(connection, change):
                records.append(None)
                continue
            record_id = record_queries.save_record(connection, after, revision)
            if before and (before.name, before.file) != (after.name, after.file):
                record_queries.save_former_name(connection, before, record_id)
            if change.coco_polygons:
                row = record_id, after.mask_checksum, change.coco_polygons
                connection.execute("INSERT OR REPLACE INTO polygon_cache VALUES (?, ?, ?)", row)
            if change.merged:
                record_queries.merge_record(connection, change.merged, record_id, revision)
            if change.merged or (before and _get_exported_values(before) != _get_exported_values(after)):
                record_queries.invalidate_exports(connection)
            records.append(record_queries.select_record(connection, record_id))
        return records

    def _is_current(self, connection: Connection, change: RecordChange) -> bool:
        before, after = change.before, change.after
        for record in filter(None, (before, change.merged)):
            if record_queries.select_record(connection, record.id) != record:
                return False
        mask_file = read_optional_bytes(self.directory / (before or after).mask)
        if compute_file_checksum(mask_file) != change.mask_file_checksum_before:
            return False
        if not before or before.name != after.name:
            query = "SELECT 1 FROM records WHERE folded_name = ? AND id != ?"
            if connection.execute(query, (encode_text(fold_name(after.name)), after.id)).fetchone():
                return False
        if not before and after.image_path:  # Another command may have added the file under another name.
            query = (
                "SELECT 1 FROM records INDEXED BY records_by_path WHERE image_path = ? AND image_checksum = ?"
            )
            return not connection.execute(
                query, (encode_text(after.image_path), after.image_checksum)
            ).fetchone()
        return True

    def _stage_files(self, changes: Sequence[RecordChange]) -> list[file_operations.FileOperation]:
        if self.read_only:
            return []
        files = {path: content for change in changes for path, content in change.files.items()}
        durable = {change.after.mask for change in changes if change.after.is_reviewed}
        return file_operations.stage_files(self.directory, files, durable=durable)

    def check_writable(self) -> None:
        if self.read_only:
            raise OSError(errno.EROFS, "The prediction directory is read-only", str(self.directory))


def _get_exported_values(record: Record) -> tuple[object, ...]:
    # The scales that are not in effect are in no row, but the backup, which a rewrite updates, must have them.
    return format_row(record), format_lesion_rows(record), record.mask_checksum, record.has_mask, record.scales
