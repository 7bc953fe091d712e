"""The SQLite file of a prediction directory: its schema, connections, transactions and errors."""

import contextlib
import errno
import os
import re
import sqlite3
import weakref
from collections.abc import Iterator
from pathlib import Path

from lesion_io.errors import UserError
from mcan_jax.prediction_store.record import REVIEWED_STATUSES

SCHEMA_VERSION = 1
BUSY_TIMEOUT_SECONDS = 120
_PROPERTY_COLUMNS = """
    area INTEGER NOT NULL, diameter REAL, "left" INTEGER, top INTEGER, "right" INTEGER, bottom INTEGER,
    irregularity REAL, asymmetry REAL, area_mm2 REAL, diameter_mm REAL
"""
_RECORD_ID = "record_id INTEGER NOT NULL REFERENCES records ON DELETE CASCADE"
SCHEMA = f"""
BEGIN;
CREATE TABLE state (
    database_id TEXT NOT NULL,
    revision INTEGER NOT NULL DEFAULT 0,
    rewrite_revision INTEGER NOT NULL DEFAULT 0,  -- The last one that changed or removed an exported row.
    last_checked_id INTEGER NOT NULL DEFAULT 0
);
INSERT INTO state (database_id) VALUES (hex(randomblob(8)));

CREATE TABLE records (  -- See record.Record.
    id INTEGER PRIMARY KEY AUTOINCREMENT, revision INTEGER NOT NULL, needs_check INTEGER NOT NULL,
    is_removed INTEGER NOT NULL, name TEXT NOT NULL, folded_name TEXT NOT NULL,
    file TEXT NOT NULL, image_path TEXT NOT NULL, image_signature TEXT NOT NULL, image_checksum TEXT NOT NULL,
    image_identity TEXT NOT NULL, image_status TEXT NOT NULL,
    width INTEGER NOT NULL, height INTEGER NOT NULL, aspect_ratio REAL NOT NULL,
    ignores_dicom_scale INTEGER NOT NULL,
    model_checksum TEXT NOT NULL, confidence REAL, review INTEGER NOT NULL, status TEXT NOT NULL,
    has_mask INTEGER NOT NULL, mask_checksum TEXT NOT NULL, mask_file_checksum TEXT NOT NULL,
    predicted_checksum TEXT NOT NULL, predicted_review INTEGER NOT NULL, accepted_checksum TEXT NOT NULL,
    crop_options TEXT NOT NULL, extras TEXT NOT NULL, {_PROPERTY_COLUMNS}
);
CREATE UNIQUE INDEX records_by_name ON records (folded_name, name);
CREATE INDEX records_by_revision ON records (revision);
CREATE INDEX records_by_confidence ON records (coalesce(confidence, 0));
CREATE INDEX records_by_path ON records (image_path);
CREATE INDEX records_by_checksum ON records (image_checksum, image_status);
CREATE INDEX records_by_identity ON records (image_identity, image_status);
CREATE INDEX reviewed_records ON records (image_identity) WHERE status IN {REVIEWED_STATUSES};
CREATE INDEX unchecked_records ON records (needs_check) WHERE needs_check = 1;
CREATE TABLE removed_records (revision INTEGER, id INTEGER, PRIMARY KEY (revision, id)) WITHOUT ROWID;
CREATE TABLE former_names (  -- A spreadsheet that was open during a rename still has these.
    {_RECORD_ID}, folded_name TEXT NOT NULL, file TEXT NOT NULL, PRIMARY KEY (folded_name, file)
) WITHOUT ROWID;
CREATE INDEX former_names_by_record ON former_names (record_id);

CREATE TABLE lesions (
    {_RECORD_ID}, position INTEGER NOT NULL, excluded_polygons TEXT, {_PROPERTY_COLUMNS},
    PRIMARY KEY (record_id, position)
) WITHOUT ROWID;
CREATE TABLE polygon_cache (  -- One line of JSON for each lesion, compressed with zlib.
    {_RECORD_ID} PRIMARY KEY, mask_checksum TEXT NOT NULL, polygons BLOB NOT NULL
);

CREATE TABLE scales (
    {_RECORD_ID}, source TEXT NOT NULL, mm_per_pixel REAL NOT NULL, PRIMARY KEY (record_id, source)
) WITHOUT ROWID;
CREATE TABLE shared_scales (
    long_side INTEGER, short_side INTEGER, mm_per_pixel REAL NOT NULL, PRIMARY KEY (long_side, short_side)
) WITHOUT ROWID;

CREATE TABLE user_columns (id INTEGER PRIMARY KEY, position INTEGER NOT NULL, heading TEXT NOT NULL);
CREATE TABLE user_cells (
    {_RECORD_ID}, column_id INTEGER NOT NULL, value TEXT NOT NULL, PRIMARY KEY (record_id, column_id)
) WITHOUT ROWID;
CREATE TABLE user_rows (position INTEGER PRIMARY KEY, cells TEXT NOT NULL);  -- A JSON array of all cells.

CREATE TABLE exports (  -- See export_state.ExportState.
    file TEXT PRIMARY KEY, signature TEXT NOT NULL, revision INTEGER NOT NULL, last_id INTEGER NOT NULL,
    size INTEGER NOT NULL, checksum INTEGER NOT NULL, is_foreign INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE file_operations (  -- Of the last commit. A NULL staged_name deletes the target.
    position INTEGER PRIMARY KEY, target TEXT NOT NULL, target_signature TEXT NOT NULL, staged_name TEXT
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_ERRNO_BY_CODE = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_CANTOPEN: errno.EACCES,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_BUSY: errno.EBUSY,
}
_SELECT_COLUMNS = """
    SELECT tables.name, columns.name FROM sqlite_schema AS tables, pragma_table_info(tables.name) AS columns
"""
_MISSING_SCHEMA_PATTERN = re.compile("no such (table|column)|has no column named")
_ConnectionPool = list[tuple[tuple[int, int], sqlite3.Connection]]


class CorruptDatabaseError(Exception):
    """The database file is corrupt. PredictionDirectory rebuilds it and retries."""


class Database:
    """Runs transactions on one SQLite file, from any thread.

    It uses SQLite's default rollback journal, since WAL needs shared memory, which network drives lack.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pool: _ConnectionPool = []
        weakref.finalize(self, _close_connections, self._pool)

    def read(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """Opens a read transaction. It blocks writers, so keep it short. A missing file reads as empty."""
        return self._run_transaction("BEGIN")

    def write(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """Opens a write transaction, which is committed unless the block raises."""
        return self._run_transaction("BEGIN IMMEDIATE")

    def create(self) -> None:
        """Replaces the file with an empty database."""
        self.delete()
        with self._translate_errors(), contextlib.closing(sqlite3.connect(self.path)) as connection:
            connection.executescript(SCHEMA)

    def delete(self) -> None:
        _close_connections(self._pool)
        for path in (Path(f"{self.path}-journal"), self.path):
            path.unlink(missing_ok=True)

    def move_to(self, destination: Database) -> None:
        _close_connections(self._pool)
        _close_connections(destination._pool)
        # SQLite would roll the destination's journal back into the new file.
        Path(f"{destination.path}-journal").unlink(missing_ok=True)
        self.path.replace(destination.path)

    def copy_to(self, destination: Database) -> None:
        """Copies a consistent snapshot, and raises CorruptDatabaseError if that is corrupt."""
        destination.delete()
        with self.read() as connection, contextlib.closing(sqlite3.connect(destination.path)) as copy:
            connection.backup(copy)
        destination.check_integrity("quick_check")

    def check_integrity(self, pragma: str = "integrity_check") -> None:
        with self.read() as connection:
            if connection.execute(f"PRAGMA {pragma}(1)").fetchone() != ("ok",):
                raise CorruptDatabaseError(f"{self.path} fails SQLite's {pragma}")
            with _open_empty_database() as empty:  # SQLite's check passes if only a name is corrupt.
                if set(empty.execute(_SELECT_COLUMNS)) - set(connection.execute(_SELECT_COLUMNS)):
                    raise CorruptDatabaseError(f"{self.path} lacks a table or a column")

    @contextlib.contextmanager
    def _run_transaction(self, begin_statement: str) -> Iterator[sqlite3.Connection]:
        with self._translate_errors(), self._borrow_connection() as connection, connection:
            connection.execute(begin_statement)
            self._check_version(connection)
            yield connection

    @contextlib.contextmanager
    def _borrow_connection(self) -> Iterator[sqlite3.Connection]:
        try:
            # A pooled connection is invalid after a fork, and after another process rebuilds the file.
            key = os.getpid(), self.path.stat().st_ino
        except FileNotFoundError, NotADirectoryError:
            with _open_empty_database() as empty:
                yield empty
            return
        connection = self._take_pooled_connection(key) or self._connect()
        try:
            yield connection
        finally:
            self._pool.append((key, connection))

    def _take_pooled_connection(self, key: tuple[int, int]) -> sqlite3.Connection | None:
        with contextlib.suppress(IndexError):
            while True:
                pooled_key, connection = self._pool.pop()
                if pooled_key == key:
                    return connection
                connection.close()
        return None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self.path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    def _check_version(self, connection: sqlite3.Connection) -> None:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise UserError(
                f"{self.path} has schema version {version}, from a newer release. Upgrade, or change --output."
            )
        if version < 1:
            raise CorruptDatabaseError(f"{self.path} has no schema")

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The primary result code.
            if code in _ERRNO_BY_CODE:
                raise OSError(_ERRNO_BY_CODE[code], str(error), str(self.path)) from None
            is_invalid_text = not code and isinstance(error, sqlite3.OperationalError)
            is_invalid_schema = _MISSING_SCHEMA_PATTERN.search(str(error))
            if is_invalid_text or is_invalid_schema or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise CorruptDatabaseError(f"{self.path} is corrupt: {error}") from None
            raise


def encode_text[Value](value: Value) -> Value | bytes:
    """Converts a string with surrogates, such as a non-UTF-8 file name, to a BLOB. TEXT rejects them."""
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return value.encode(errors="surrogatepass")
    return value


def decode_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogatepass")


@contextlib.contextmanager
def _open_empty_database() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(SCHEMA)
        yield connection


def _close_connections(pool: _ConnectionPool) -> None:
    with contextlib.suppress(IndexError):
        while True:
            pool.pop()[1].close()
