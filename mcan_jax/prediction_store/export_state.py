"""Tracks what each exported file holds, to decide whether it is current, can be appended to, or was edited."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from sqlite3 import Connection
from typing import BinaryIO, NamedTuple

from lesion_io.filesystem import name_file_in_errors
from mcan_jax.prediction_store.database import Database
from mcan_jax.prediction_store.output_kinds import STATE_DIRECTORY
from mcan_jax.prediction_store.record import Record
from mcan_jax.prediction_store.record_queries import select_records

PAGE_SIZE = 500  # Records per read transaction.
OUTDATED = -1


class Snapshot(NamedTuple):
    """The database's position when an export starts. Later changes are left to the next export."""

    revision: int
    rewrite_revision: int
    last_id: int


class ExportState(NamedTuple):
    file: str
    signature: str = ""  # The file's stat signature when we last wrote or read it.
    revision: int = OUTDATED
    last_id: int = 0
    size: int = 0
    checksum: int = 0  # The CRC-32 of a CSV file, which recognizes it after the directory is copied.
    is_foreign: bool = False  # The file is not ours, and is left alone.

    def is_appendable(self, snapshot: Snapshot) -> bool:
        return self.revision >= snapshot.rewrite_revision


def read_snapshot(connection: Connection) -> Snapshot:
    query = "SELECT revision, rewrite_revision, (SELECT coalesce(max(id), 0) FROM records) FROM state"
    return Snapshot(*connection.execute(query).fetchone())


def read_export_state(connection: Connection, file: str) -> ExportState | None:
    row = connection.execute("SELECT * FROM exports WHERE file = ?", (file,)).fetchone()
    return ExportState(*row) if row else None


def save_export_state(connection: Connection, state: ExportState) -> None:
    connection.execute("INSERT OR REPLACE INTO exports VALUES (?, ?, ?, ?, ?, ?, ?)", state)


def iterate_pages(database: Database, *, after_id: int = 0, last_id: int) -> Iterator[list[Record]]:
    """Yields the exported records, by id. Each page is its own transaction, so writers do not wait."""
    while True:
        with database.read() as connection:
            condition = f"id > ? AND id <= ? AND has_mask AND NOT is_removed ORDER BY id LIMIT {PAGE_SIZE}"
            page = select_records(connection, condition, after_id, last_id)
        if page:
            yield page
        if len(page) < PAGE_SIZE:
            return
        after_id = page[-1].id


def compute_crc(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


@contextlib.contextmanager
def open_partial_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file from which the caller replaces `path`. The export lock makes its name unique."""
    partial_path = path.parent / STATE_DIRECTORY / f"{path.name}.partial"
    try:
        with name_file_in_errors(path), partial_path.open("w+b") as file:
            yield file
    finally:
        partial_path.unlink(missing_ok=True)


def replace_with_partial_file(path: Path, file: BinaryIO) -> None:
    file.close()
    Path(file.name).replace(path)
