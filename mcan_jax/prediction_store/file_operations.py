"""Applies a commit's file writes and deletions so that a kill or a full disk never leaves half of them.

New files are first written to a staging directory. The transaction that changes the records also lists the
operations. They are applied after it, by the same process or, after a kill, by the next writer.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from lesion_io.filesystem import get_stat_signature
from mcan_jax.prediction_store.database import Database, decode_text, encode_text
from mcan_jax.prediction_store.output_kinds import MASK_SUFFIX, STATE_DIRECTORY

STAGING_DIRECTORY = f"{STATE_DIRECTORY}/staging"


class FileOperation(NamedTuple):
    target: str
    target_signature: str  # Before the commit.
    staged_name: str | None  # None deletes the target.


def stage_files(
    directory: Path, files: Mapping[str, bytes | None], *, durable: Collection[str]
) -> list[FileOperation]:
    """Stages `files`, and returns operations in an order that never leaves an overlay beside another mask.

    Args:
        directory: The prediction directory.
        files: The contents by path in `directory`. None deletes a file.
        durable: The paths to flush to the disk, because their contents cannot be computed again.
    """
    if not files:
        return []
    (staging := directory / STAGING_DIRECTORY).mkdir(exist_ok=True)
    deletions: list[FileOperation] = []
    mask_writes: list[FileOperation] = []
    other_writes: list[FileOperation] = []
    for target, content in files.items():
        path, is_mask = directory / target, target.endswith(MASK_SUFFIX)
        signature = get_stat_signature(path)
        if signature and (content is None or not is_mask):
            deletions.append(FileOperation(target, signature, None))
        if content is not None:
            # The name is unique, so that the operations of an earlier commit never match this file.
            operation = FileOperation(target, signature, os.urandom(8).hex())
            _write_staged_file(staging / str(operation.staged_name), content, path, flush=target in durable)
            (mask_writes if is_mask else other_writes).append(operation)
    deletions.sort(key=lambda operation: operation.target.endswith(MASK_SUFFIX))
    return [*deletions, *mask_writes, *other_writes]


def save_operations(connection: Connection, operations: Iterable[FileOperation]) -> None:
    connection.execute("DELETE FROM file_operations")
    connection.executemany(
        "INSERT INTO file_operations VALUES (NULL, ?, ?, ?)", ([*map(encode_text, each)] for each in operations)
    )


def apply_operations(directory: Path, operations: Iterable[FileOperation]) -> None:
    for target, _, staged_name in operations:
        if staged_name:
            (directory / STAGING_DIRECTORY / staged_name).replace(directory / target)
        else:
            (directory / target).unlink(missing_ok=True)
    discard_staged_files(directory)


def has_unfinished_commit(directory: Path) -> bool:
    return (directory / STAGING_DIRECTORY).exists()


def finish_interrupted_commit(directory: Path, database: Database) -> None:
    """Applies the last commit's remaining operations, except on files that have been edited since."""
    with database.read() as connection:
        rows = connection.execute(
            "SELECT target, target_signature, staged_name FROM file_operations ORDER BY position"
        )
        operations = [FileOperation(decode_text(target), *rest) for target, *rest in rows]
    remaining = [
        each
        for each in operations
        if get_stat_signature(directory / each.target) in ("", each.target_signature)
        and (not each.staged_name or (directory / STAGING_DIRECTORY / each.staged_name).exists())
    ]
    apply_operations(directory, remaining)


def discard_staged_files(directory: Path) -> None:
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)


def _write_staged_file(path: Path, content: bytes, target: Path, *, flush: bool) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(target.parent, os.W_OK):  # After the transaction it would be too late to fail.
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        # The file first gets the target's name, so that a name which the file system refuses also fails here.
        with (named_path := path.with_name(target.name)).open("wb") as file:
            file.write(content)
            if flush:
                file.flush()
                os.fsync(file.fileno())
        named_path.rename(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
