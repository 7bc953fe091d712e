"""Keeps a directory's CSV and COCO files in step with its database."""

import contextlib
from collections.abc import Collection, Iterator

import filelock

from mcan_jax.prediction_store import coco_export, csv_export, csv_import, export_state, record_queries
from mcan_jax.prediction_store.export_state import Snapshot
from mcan_jax.prediction_store.output_kinds import TABLE_FILE
from mcan_jax.prediction_store.record_store import LOCK_POLL_SECONDS, RecordStore


class Exporter:
    """Works under its own lock, so that a long rewrite blocks no commit. Take it before the write lock."""

    def __init__(self, store: RecordStore) -> None:
        self._store, self._directory, self._database = store, store.directory, store.database
        self._lock = filelock.FileLock(store.state_directory / "export.lock")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with self._lock.acquire(poll_interval=LOCK_POLL_SECONDS):
            yield

    def import_edits(self) -> None:
        """Imports what a user has changed in predictions.csv."""
        if self._database.path.exists():
            with self.lock():
                csv_import.import_table_edits(self._directory, self._database)

    def take_snapshot(self) -> Snapshot:
        # Under the write lock, no committed record is still waiting for its mask file.
        with self._store.lock(), self._database.read() as connection:
            return export_state.read_snapshot(connection)

    def append_new_rows(self) -> None:
        """Updates the tables only if that needs no rewrite, or if they do not exist yet."""
        with self.lock():
            if not (self._directory / TABLE_FILE).exists():
                self.update_tables()
            else:
                csv_export.append_new_rows(self._directory, self._database, self.take_snapshot())

    def update_tables(self, excluded_ids: Collection[int] = ()) -> None:
        """Makes both tables current. Rows of `excluded_ids` are left out, until the next update."""
        with self.lock():
            while True:
                csv_import.import_table_edits(self._directory, self._database)
                snapshot = self.take_snapshot()
                if excluded_ids:
                    # If the database cannot be written, this fails before any row has been removed.
                    with self._database.write() as connection:
                        record_queries.increment_revision(connection)
                        record_queries.invalidate_exports(connection)
                elif csv_export.append_new_rows(self._directory, self._database, snapshot):
                    return
                else:
                    self._store.write_backup()
                if csv_export.rewrite_tables(self._directory, self._database, snapshot, excluded_ids):
                    return

    def update_coco_file(self, *, create: bool) -> None:
        with self.lock():
            coco_export.update_coco_file(self._directory, self._database, self.take_snapshot(), create=create)
