"""Writes predictions.csv and lesions.csv. New records are appended, and any other change needs a rewrite."""

import codecs
import collections
import itertools
import json
import logging
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO

from lesion_io import tables
from lesion_io.filesystem import get_stat_signature, name_file_in_errors
from mcan_jax.prediction_store import export_state
from mcan_jax.prediction_store.csv_rows import COLUMNS, LESION_COLUMNS, format_lesion_rows, format_row
from mcan_jax.prediction_store.database import Database, decode_text
from mcan_jax.prediction_store.export_state import OUTDATED, ExportState, Snapshot
from mcan_jax.prediction_store.output_kinds import LESION_TABLE_FILE, TABLE_FILE
from mcan_jax.prediction_store.record import Record
from mcan_jax.prediction_store.record_queries import IN_ID_LIST

TABLE_FILES = (TABLE_FILE, LESION_TABLE_FILE)
log = logging.getLogger(__name__)


def write_tables(
    database: Database, files: Sequence[IO[bytes] | None], last_id: int, excluded_ids: Collection[int] = ()
) -> None:
    """Writes the tables to `files`, which are in the order of TABLE_FILES. None skips that table."""
    with tempfile.TemporaryFile() as table_body, tempfile.TemporaryFile() as lesion_body:
        bodies, is_ascii = (table_body, lesion_body), [True, True]
        for chunks in _encode_tables(database, last_id, excluded_ids):
            for index, chunk in enumerate(chunks):
                bodies[index].write(chunk)
                is_ascii[index] &= chunk.isascii()
        for file, body, is_ascii_body in zip(files, bodies, is_ascii, strict=True):
            if file:
                file.write(b"" if is_ascii_body else codecs.BOM_UTF8)  # As tables.encode_table does.
                body.seek(0)
                shutil.copyfileobj(body, file)


def append_new_rows(directory: Path, database: Database, snapshot: Snapshot) -> bool:
    """Brings both tables up to `snapshot` by appending. Returns False if they must be rewritten instead."""
    states = _read_states(directory, database)
    if not all(state.signature and state.is_appendable(snapshot) for state in states):
        return False
    if states[0].last_id >= snapshot.last_id:
        return True
    for page in export_state.iterate_pages(database, after_id=states[0].last_id, last_id=snapshot.last_id):
        chunks = _encode_records(database, page)
        if any(
            not chunk.isascii() and not _has_bom(directory / name)
            for name, chunk in zip(TABLE_FILES, chunks, strict=True)
        ):
            return False
        states = [
            _append_chunk(directory, state, chunk)._replace(revision=snapshot.revision, last_id=page[-1].id)
            for state, chunk in zip(states, chunks, strict=True)
        ]
        _save_states(database, states)
    return True


def rewrite_tables(
    directory: Path, database: Database, snapshot: Snapshot, excluded_ids: Collection[int] = ()
) -> bool:
    """Replaces both tables. Returns False, and changes nothing, if predictions.csv has edits to import."""
    table_path, lesion_path = paths = [directory / name for name in TABLE_FILES]
    with (
        export_state.open_partial_file(table_path) as table,
        export_state.open_partial_file(lesion_path) as lesions,
    ):
        write_tables(database, (table, lesions), snapshot.last_id, excluded_ids)
        table.flush()
        lesions.flush()
        table_state, lesion_state = _read_states(directory, database)
        if table_path.exists() and not table_state.signature:
            return False
        if lesion_path.exists() and not lesion_state.signature:
            _preserve_edited_lesion_table(lesion_path)
        export_state.replace_with_partial_file(table_path, table)
        export_state.replace_with_partial_file(lesion_path, lesions)
    revision = OUTDATED if excluded_ids else snapshot.revision
    states = [
        ExportState(
            path.name,
            get_stat_signature(path),
            revision,
            snapshot.last_id,
            path.stat().st_size,
            export_state.compute_crc(path),
        )
        for path in paths
    ]
    _save_states(database, states)
    return True


def _read_states(directory: Path, database: Database) -> list[ExportState]:
    """Returns the state of each table, with an empty signature if the file is missing or has been edited."""
    with database.read() as connection:
        stored = [export_state.read_export_state(connection, name) or ExportState(name) for name in TABLE_FILES]
    states = []
    for state in stored:
        signature = get_stat_signature(path := directory / state.file)
        is_unmodified = signature and (
            signature == state.signature or export_state.compute_crc(path) == state.checksum
        )
        states.append(state._replace(signature=signature if is_unmodified else ""))
        if is_unmodified and signature != state.signature:  # It was only copied or touched.
            _save_states(database, states[-1:])
    return states


def _save_states(database: Database, states: Sequence[ExportState]) -> None:
    with database.write() as connection:
        for state in states:
            export_state.save_export_state(connection, state)


def _encode_tables(
    database: Database, last_id: int, excluded_ids: Collection[int]
) -> Iterator[tuple[bytes, bytes]]:
    with database.read() as connection:
        headings = connection.execute("SELECT heading FROM user_columns ORDER BY position").fetchall()
        user_rows = connection.execute("SELECT cells FROM user_rows ORDER BY position").fetchall()
    user_headings = [tables.VerbatimCell(decode_text(heading)) for (heading,) in headings]
    yield tables.encode_rows([[*COLUMNS, *user_headings]]), tables.encode_rows([LESION_COLUMNS])
    for page in export_state.iterate_pages(database, last_id=last_id):
        yield _encode_records(database, [record for record in page if record.id not in excluded_ids])
    yield tables.encode_rows(map(tables.VerbatimCell, json.loads(cells)) for (cells,) in user_rows), b""


def _encode_records(database: Database, records: Sequence[Record]) -> tuple[bytes, bytes]:
    user_cells = collections.defaultdict[int, dict[int, str]](dict)
    with database.read() as connection:
        column_ids = [row[0] for row in connection.execute("SELECT id FROM user_columns ORDER BY position")]
        ids = json.dumps([record.id for record in records])
        for record_id, column_id, value in connection.execute(
            f"SELECT * FROM user_cells WHERE {IN_ID_LIST}", (ids,)
        ):
            user_cells[record_id][column_id] = tables.VerbatimCell(decode_text(value))
    rows = ((*format_row(record), *map(user_cells[record.id].get, column_ids)) for record in records)
    return tables.encode_rows(rows), tables.encode_rows(
        row for record in records for row in format_lesion_rows(record)
    )


def _append_chunk(directory: Path, state: ExportState, chunk: bytes) -> ExportState:
    path = directory / state.file
    with name_file_in_errors(path), path.open("ab", buffering=0) as file:
        size, remaining = file.tell(), memoryview(chunk)
        try:
            while remaining:
                remaining = remaining[file.write(remaining) :]
        except OSError:
            file.truncate(size)
            raise
    checksum = zlib.crc32(chunk, state.checksum)
    return state._replace(signature=get_stat_signature(path), size=size + len(chunk), checksum=checksum)


def _has_bom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _preserve_edited_lesion_table(path: Path) -> None:
    """Lesion numbers change with corrections, so a user's cells could not stay with their lesions."""
    header = tables.encode_rows([LESION_COLUMNS])
    first_line, *lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines(keepends=True) or [header]
    if first_line == header and all(b"_segmentation.png" in line for line in lines[:-1]):
        return  # We wrote it, and were killed or lost the database before its checksum was saved.
    names = (f"lesions.edited{'' if number == 1 else f'-{number}'}.csv" for number in itertools.count(1))
    destination = next(each for each in map(path.with_name, names) if not each.exists())
    path.replace(destination)
    log.warning(
        "%s was edited, so it is kept as %s. Add your own columns to %s.", path, destination.name, TABLE_FILE
    )
