"""Imports what only predictions.csv has: users' columns and rows, and masks that have no record."""

import collections
import contextlib
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from sqlite3 import Connection

from lesion_io import tables
from lesion_io.errors import DataError, UserError, wrap_read_errors
from lesion_io.filesystem import get_stat_signature
from mcan_jax.geometry.region_properties import RegionProperties
from mcan_jax.geometry.scales import ARGUMENT, DICOM, MANUAL, SCALE_SOURCES, SHARED
from mcan_jax.prediction_store import export_state, record_queries
from mcan_jax.prediction_store.csv_rows import COLUMNS, format_row
from mcan_jax.prediction_store.database import Database, decode_text, encode_text
from mcan_jax.prediction_store.export_state import OUTDATED, ExportState
from mcan_jax.prediction_store.output_kinds import MASK_SUFFIX, TABLE_FILE
from mcan_jax.prediction_store.record import (
    CHANGED,
    CORRECTED,
    PREDICTED,
    PRESENT,
    REVIEWED_STATUSES,
    Record,
    fold_name,
)
from mcan_jax.storage.migrations import prediction_directory as migration


def import_table_edits(directory: Path, database: Database) -> None:
    """Imports predictions.csv if it has changed since it was exported. Otherwise this costs one stat call."""
    path = directory / TABLE_FILE
    with database.read() as connection:
        state = export_state.read_export_state(connection, TABLE_FILE)
    signature = get_stat_signature(path)
    if not signature or (state and state.signature == signature):
        return
    content = path.read_bytes()
    if state and state.checksum == zlib.crc32(content):  # It was only copied or touched.
        with database.write() as connection:
            export_state.save_export_state(connection, state._replace(signature=signature))
        return

    with wrap_read_errors(path):
        complete_content = _drop_interrupted_append(content, state, database) if state else content
        table = _parse_table(complete_content)
    if not table.headings and content.strip():
        raise UserError(
            f"Cannot overwrite {path}: it has no `file` and `mask` columns. Move it, or change --output."
        )
    with database.write() as connection:
        if table.headings:
            _TableImport(directory, connection, table, is_first_import=not state).run()
        new_state = ExportState(TABLE_FILE, signature, OUTDATED, checksum=zlib.crc32(content))
        export_state.save_export_state(connection, new_state)


def save_cells_by_name(connection: Connection, cells_by_name: Mapping[str, Mapping[str, str]]) -> None:
    """Saves the user cells of a migrated directory, which are given by record name and heading."""
    headings = list(dict.fromkeys(heading for cells in cells_by_name.values() for heading in cells))
    column_ids = _save_user_columns(connection, [_avoid_own_heading(heading) for heading in headings])
    for name, cells in cells_by_name.items():
        if record := record_queries.select_record(connection, name):
            _save_user_cells(
                connection, record.id, column_ids, [cells.get(heading, "") for heading in headings]
            )


class _TableImport:
    """One import, inside a write transaction."""

    def __init__(
        self, directory: Path, connection: Connection, table: tables.Table, *, is_first_import: bool
    ) -> None:
        self._directory, self._connection, self._table = directory, connection, table
        self._is_first_import = is_first_import
        headings = [heading.strip() for heading in table.headings]
        self._absent_columns = migration.list_absent_columns(headings) if is_first_import else frozenset()
        self._own_indices = _find_own_columns(headings, self._absent_columns)
        self._user_indices = [
            index
            for index, heading in enumerate(headings)
            if index not in self._own_indices.values() and (heading or any(row[index] for row in table.rows))
        ]

    def run(self) -> None:
        connection = self._connection
        headings = self._read_user_cells(self._table.headings)
        if self._absent_columns:
            headings = list(map(_avoid_own_heading, headings))
        self._rename_user_columns(headings)
        column_ids = _save_user_columns(connection, headings)
        connection.execute("DELETE FROM user_rows")
        imported_ids, former_rows = set(), []
        for row in self._table.rows:
            cells = {column: tables.unescape_cell(row[index]) for column, index in self._own_indices.items()}
            record_id, is_former_name = self._find_record(cells) or (self._create_record(cells), False)
            if record_id and is_former_name:
                former_rows.append((record_id, row))
            elif record_id and record_id not in imported_ids:
                imported_ids.add(record_id)
                _save_user_cells(connection, record_id, column_ids, self._read_user_cells(row))
            else:
                own_cells = [
                    row[self._own_indices[name]] if name in self._own_indices else "" for name in COLUMNS
                ]
                all_cells = json.dumps(own_cells + self._read_user_cells(row))
                connection.execute("INSERT INTO user_rows VALUES (NULL, ?)", (all_cells,))
        for record_id, row in former_rows:
            # If its record has a current row too, this one only fills empty cells.
            only_fill = record_id in imported_ids
            _save_user_cells(connection, record_id, column_ids, self._read_user_cells(row), only_fill=only_fill)
            imported_ids.add(record_id)

    def _rename_user_columns(self, headings: Sequence[str]) -> None:
        """Detects edited headings, so that records whose rows are not in the table keep their cells."""
        stored = self._connection.execute("SELECT id, heading FROM user_columns ORDER BY position").fetchall()
        stored_headings = {decode_text(heading) for _, heading in stored}
        for (column_id, old_heading), heading, index in zip(stored, headings, self._user_indices, strict=False):
            if decode_text(old_heading) in headings or heading in stored_headings:
                continue
            values = self._connection.execute("SELECT value FROM user_cells WHERE column_id = ?", (column_id,))
            if {decode_text(value) for (value,) in values} & {row[index] for row in self._table.rows}:
                query = "UPDATE user_columns SET heading = ? WHERE id = ?"
                self._connection.execute(query, (encode_text(heading), column_id))

    def _read_user_cells(self, row: Sequence[str]) -> list[str]:
        cells = [row[index] for index in self._user_indices]
        # Release 0.3.0 escaped users' cells too.
        return list(map(tables.unescape_cell, cells)) if self._absent_columns else cells

    def _find_record(self, cells: Mapping[str, str]) -> tuple[int, bool] | None:
        """Returns the id of a row's record, and whether the row has a former name of that record."""
        for mask, file in zip(_list_spellings(cells["mask"]), _list_spellings(cells["file"]), strict=True):
            if not mask.endswith(MASK_SUFFIX):
                continue
            name = mask.removesuffix(MASK_SUFFIX)
            # After a rename, another image may have the name. The `file` and `area` cells tell them apart.
            query = """
                SELECT id, FALSE AS is_former, file = ?2 AS has_file, name = ?3 AS has_name,
                    area = ?4 AS has_area
                FROM records WHERE folded_name = ?1
                UNION ALL SELECT id, TRUE, former.file = ?2, FALSE, area = ?4
                FROM former_names AS former JOIN records ON id = record_id WHERE former.folded_name = ?1
                ORDER BY has_file DESC, has_area DESC, is_former, has_name DESC
            """
            parameters = [
                *map(encode_text, (fold_name(name), file, name)),
                _parse_number(cells.get("area", "")),
            ]
            match = self._connection.execute(query, parameters).fetchone()
            if match and (match[2] or not match[1] or not self._has_mask_file(mask)):
                return match[0], bool(match[1])
        return None

    def _create_record(self, cells: Mapping[str, str]) -> int | None:
        """Creates a record for a row whose mask exists. Its measurements are taken from that mask later."""
        spellings = list(zip(_list_spellings(cells["mask"]), _list_spellings(cells["file"]), strict=True))
        # In an earlier release's table, a row without a mask is no user's row: its mask was deleted.
        fallback = spellings[0] if self._is_first_import and self._absent_columns else ("", "")
        mask, file = next((each for each in spellings if self._has_mask_file(each[0])), fallback)
        if not _is_mask_name(mask):
            return None
        record = _parse_record(mask.removesuffix(MASK_SUFFIX), file, cells)
        if shared_scale := record.scales.get(SHARED):
            record_queries.save_shared_scale(self._connection, (record.width, record.height), shared_scale)
        revision = record_queries.increment_revision(self._connection)
        record_queries.invalidate_exports(self._connection)
        return record_queries.save_record(self._connection, record, revision)

    def _has_mask_file(self, mask: str) -> bool:
        return _is_mask_name(mask) and (self._directory / mask).is_file()


def _parse_table(content: bytes) -> tables.Table:
    """Parses predictions.csv. Rows above the header, such as a title, are kept among the other rows."""
    table = tables.parse_table(content, is_header=lambda cells: {"file", "mask"} <= set(cells))
    # This fails if the first row has another delimiter than the header, which no spreadsheet writes.
    with contextlib.suppress(DataError, ValueError):
        first_row, rows = tables.parse_table(content)
        rows.insert(0, first_row)
        rows.remove(table.headings)
        return tables.Table(table.headings, rows)
    return table


def _find_own_columns(headings: Sequence[str], absent_columns: frozenset[str]) -> dict[str, int]:
    """Returns the index of each of COLUMNS. Of equal headings, ours follows our previous column."""
    indices: dict[str, int] = {}
    previous_index = -1
    for column in COLUMNS:
        candidates = [index for index, heading in enumerate(headings) if heading == column]
        if candidates and column not in absent_columns:
            previous_index = indices[column] = (
                previous_index + 1 if previous_index + 1 in candidates else candidates[0]
            )
    return indices


def _avoid_own_heading(heading: str) -> str:
    """Renames a user's column whose heading a later release took."""
    return f"your {heading}" if heading in COLUMNS else heading


def _save_user_columns(connection: Connection, headings: Sequence[str]) -> list[int]:
    """Replaces the user columns, and returns their ids. A column that remains keeps its cells."""
    unused_ids = collections.defaultdict(list)
    for column_id, heading in connection.execute("SELECT id, heading FROM user_columns ORDER BY position"):
        unused_ids[decode_text(heading)].append(column_id)
    column_ids = []
    for position, heading in enumerate(headings):
        column_id = unused_ids[heading].pop(0) if unused_ids[heading] else None
        query = "INSERT OR REPLACE INTO user_columns VALUES (?, ?, ?) RETURNING id"
        column_ids.append(connection.execute(query, (column_id, position, encode_text(heading))).fetchone()[0])
    for column_id in (each for ids in unused_ids.values() for each in ids):
        connection.execute("DELETE FROM user_columns WHERE id = ?", (column_id,))
        connection.execute("DELETE FROM user_cells WHERE column_id = ?", (column_id,))
    return column_ids


def _save_user_cells(
    connection: Connection,
    record_id: int,
    column_ids: Sequence[int],
    cells: Sequence[str],
    *,
    only_fill: bool = False,
) -> None:
    if not only_fill:
        connection.execute("DELETE FROM user_cells WHERE record_id = ?", (record_id,))
    connection.executemany(
        "INSERT OR IGNORE INTO user_cells VALUES (?, ?, ?)",
        [
            (record_id, column_id, encode_text(cell))
            for column_id, cell in zip(column_ids, cells, strict=True)
            if cell
        ],
    )


def _drop_interrupted_append(content: bytes, state: ExportState, database: Database) -> bytes:
    """A kill during an append can leave a part of a row, which must not be taken for a user's row."""
    last_line_start = content.rfind(b"\n") + 1
    if last_line_start < state.size or last_line_start == len(content):
        return content
    with database.read() as connection:
        unexported = record_queries.select_records(connection, "id > ?", state.last_id)
    is_partial_row = any(
        tables.encode_rows([format_row(each)]).startswith(content[last_line_start:]) for each in unexported
    )
    return content[:last_line_start] if is_partial_row else content


def _list_spellings(text: str) -> list[str]:
    """Returns `text`, and what it was if a spreadsheet opened our UTF-8 as Windows-1252 and saved that."""
    if text.isascii():
        return [text, text]
    return [text, text.encode("cp1252", errors="replace").decode(errors="surrogateescape")]


def _is_mask_name(mask: str) -> bool:
    path = PurePosixPath(mask)
    return mask.endswith(MASK_SUFFIX) and not path.is_absolute() and ".." not in path.parts and "\0" not in mask


def _parse_record(name: str, file: str, cells: Mapping[str, str]) -> Record:
    numbers = {column: _parse_number(cell) for column, cell in cells.items()}
    width, height, area = (int(numbers.get(column) or 0) for column in ("width", "height", "area"))
    box = {column: numbers.get(column) for column in ("left", "top", "right", "bottom")}
    source, mm_per_pixel = cells.get("scale_source"), numbers.get("mm_per_pixel")
    if source is None:
        scales = migration.convert_row_scale(file, area, numbers.get("area_mm2"))
    else:
        is_known_source = source in (*SCALE_SOURCES, migration.UNCONFIRMED)
        scales = {source: mm_per_pixel} if mm_per_pixel and is_known_source else {}
    image_status = cells.get("image_status", PRESENT) if file else ""
    return Record(
        name,
        needs_check=True,
        file=file,
        image_status=image_status if image_status in ("", CHANGED) else PRESENT,
        width=width,
        height=height,
        ignores_dicom_scale=source not in (None, MANUAL, ARGUMENT, DICOM, migration.UNCONFIRMED),
        confidence=numbers.get("confidence"),
        review=cells.get("review", "").lower() != "false",
        # Unless the row says otherwise, a mask without a valid signature is a correction.
        status=cells["status"] if cells.get("status") in (PREDICTED, *REVIEWED_STATUSES) else CORRECTED,
        has_mask=True,
        properties=RegionProperties(area)._replace(
            **{key: int(value) for key, value in box.items() if value is not None}
        ),
        scales=scales,
    )


def _parse_number(cell: str) -> float | None:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(cell.replace(",", "."))) < 2**31:
            return number
    return None
