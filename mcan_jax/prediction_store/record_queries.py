"""Reads and writes records, with their lesions and scales, inside a caller's transaction."""

import collections
import json
from sqlite3 import Connection
from typing import Any

from mcan_jax.geometry.region_properties import RegionProperties
from mcan_jax.geometry.scales import SHARED
from mcan_jax.prediction_store.database import decode_text, encode_text
from mcan_jax.prediction_store.record import REVIEWED_STATUSES, Record, StoredLesion, fold_name

RecordKey = int | str  # An id or a name.
# These fields are columns as they are. The rest of Record's are converted or have their own tables.
_SCALAR_FIELDS = Record._fields[: Record._fields.index("extras")]
_FIELD_DECODERS: list[tuple[int, Any]] = [
    *((index, bool) for index, name in enumerate(_SCALAR_FIELDS) if Record._field_defaults.get(name) is False),
    *((_SCALAR_FIELDS.index(name), decode_text) for name in ("name", "file", "image_path")),
]
_PROPERTY_COLUMNS = ", ".join(f'"{name}"' for name in RegionProperties._fields)
_RECORD_COLUMNS = f"{', '.join(_SCALAR_FIELDS)}, extras, {_PROPERTY_COLUMNS}"
_SELECT_RECORDS = f"""
    SELECT {_RECORD_COLUMNS}, mm_per_pixel FROM records
    LEFT JOIN shared_scales ON long_side = max(width, height) AND short_side = min(width, height)
"""
_UPSERT_RECORD = f"""
    INSERT INTO records ({_RECORD_COLUMNS}, folded_name) VALUES ({{0}})
    ON CONFLICT (id) DO UPDATE SET ({_RECORD_COLUMNS}, folded_name) = ({{0}}) RETURNING id
""".format(", ".join(f"?{number}" for number in range(1, _RECORD_COLUMNS.count(",") + 3)))
IN_ID_LIST = "record_id IN (SELECT value FROM json_each(?))"


def select_records(connection: Connection, condition: str, *parameters: object) -> list[Record]:
    """Returns the records that match `condition`, a WHERE clause with optional ORDER BY and LIMIT."""
    rows = connection.execute(
        f"{_SELECT_RECORDS} WHERE {condition}", [*map(encode_text, parameters)]
    ).fetchall()
    if not rows:
        return []
    ids = (json.dumps([row[1] for row in rows]),)
    lesions, scales = collections.defaultdict(list), collections.defaultdict[int, dict[str, float]](dict)
    for record_id, polygons, *properties in connection.execute(
        f"SELECT record_id, excluded_polygons, {_PROPERTY_COLUMNS} FROM lesions WHERE {IN_ID_LIST} "
        "ORDER BY record_id, position",
        ids,
    ):
        lesions[record_id].append(StoredLesion(RegionProperties(*properties), polygons))
    for record_id, source, mm_per_pixel in connection.execute(f"SELECT * FROM scales WHERE {IN_ID_LIST}", ids):
        scales[record_id][source] = mm_per_pixel

    records = []
    for row in rows:
        fields = list(row[: len(_SCALAR_FIELDS)])
        extras, *properties, shared_scale = row[len(_SCALAR_FIELDS) :]
        for index, decode in _FIELD_DECODERS:
            fields[index] = decode(fields[index])
        record_id = row[1]
        if shared_scale:
            scales[record_id][SHARED] = shared_scale
        fields += tuple(extras.split()), RegionProperties(*properties), tuple(lesions[record_id])
        records.append(Record._make([*fields, scales[record_id]]))
    return records


def select_record(connection: Connection, key: RecordKey) -> Record | None:
    if isinstance(key, str):
        records = select_records(connection, "folded_name = ? AND name = ?", fold_name(key), key)
    else:
        records = select_records(connection, "id = ?", int(key)) if 0 < key < 2**63 else []
    return records[0] if records else None


def select_unreviewed_ids(connection: Connection) -> set[int]:
    return {
        row[0] for row in connection.execute(f"SELECT id FROM records WHERE status NOT IN {REVIEWED_STATUSES}")
    }


def save_record(connection: Connection, record: Record, revision: int) -> int:
    """Inserts `record`, or updates it if it has an id, and returns the id. Its shared scale is not saved."""
    scalars = (record.name, record.id or None, revision, *record[3 : len(_SCALAR_FIELDS)])
    values = (*scalars, " ".join(record.extras), *record.properties, fold_name(record.name))
    record_id: int = connection.execute(_UPSERT_RECORD, [*map(encode_text, values)]).fetchone()[0]
    if record.id:
        connection.execute("DELETE FROM lesions WHERE record_id = ?", (record_id,))
        connection.execute("DELETE FROM scales WHERE record_id = ?", (record_id,))
    connection.executemany(
        f"INSERT INTO lesions VALUES (?, ?, ?{', ?' * len(RegionProperties._fields)})",
        [
            (record_id, position, lesion.excluded_polygons, *lesion.properties)
            for position, lesion in enumerate(record.stored_lesions)
        ],
    )
    connection.executemany(
        "INSERT INTO scales VALUES (?, ?, ?)",
        [(record_id, source, value) for source, value in record.scales.items() if source != SHARED],
    )
    return record_id


def save_former_name(connection: Connection, former: Record, record_id: int) -> None:
    connection.execute(
        "INSERT OR REPLACE INTO former_names VALUES (?, ?, ?)",
        (record_id, encode_text(fold_name(former.name)), encode_text(former.file)),
    )


def merge_record(connection: Connection, duplicate: Record, record_id: int, revision: int) -> None:
    """Deletes `duplicate`, after moving its user cells and its names to the record with `record_id`."""
    for table in ("user_cells", "former_names"):
        connection.execute(
            f"UPDATE OR IGNORE {table} SET record_id = ? WHERE record_id = ?", (record_id, duplicate.id)
        )
    save_former_name(connection, duplicate, record_id)
    connection.execute("DELETE FROM records WHERE id = ?", (duplicate.id,))
    connection.execute("INSERT INTO removed_records VALUES (?, ?)", (revision, duplicate.id))


def has_conflicting_user_cells(connection: Connection, first: Record, second: Record) -> bool:
    query = """
        SELECT 1 FROM user_cells AS a JOIN user_cells AS b USING (column_id)
        WHERE a.record_id = ? AND b.record_id = ? AND a.value != b.value
    """
    return bool(connection.execute(query, (first.id, second.id)).fetchone())


def save_shared_scale(connection: Connection, size: tuple[int, int], mm_per_pixel: float | None) -> None:
    """Sets the scale of images whose sides are `size`, in either order. None removes it."""
    sides = max(size), min(size)
    connection.execute("DELETE FROM shared_scales WHERE long_side = ? AND short_side = ?", sides)
    if mm_per_pixel:
        connection.execute("INSERT INTO shared_scales VALUES (?, ?, ?)", (*sides, float(mm_per_pixel)))


def increment_revision(connection: Connection) -> int:
    return int(connection.execute("UPDATE state SET revision = revision + 1 RETURNING revision").fetchone()[0])


def invalidate_exports(connection: Connection) -> None:
    """Records that the current revision changed an existing row, so that appending is not enough."""
    connection.execute("UPDATE state SET rewrite_revision = revision")
