"""Lets a client mirror the records: a full listing in pages, and then only what has changed.

A version is "DATABASE_ID_REVISION". During a full listing, it also has the sort key of the last record. The
revision is the one at the start of the listing, so whatever changes meanwhile follows as a change.
"""

import re
from sqlite3 import Connection
from typing import NamedTuple

from mcan_jax.prediction_store.record import Record
from mcan_jax.prediction_store.record_queries import select_records

FIRST_PAGE_SIZE, PAGE_SIZE = 250, 2500  # The client renders the first page while it loads the others.
EMPTY_VERSION = "empty"  # A database that does not exist yet has a new id on every read.
_VERSION_PATTERN = re.compile(r"([0-9A-F]+)_(\d{1,18})(?:_(\d+(?:\.\d+)?(?:e-\d+)?)_(\d{1,18}))?", re.ASCII)
_SORT_KEY = "coalesce(confidence, 0)"  # As in the index records_by_confidence.


class RecordChanges(NamedTuple):
    version: str  # Pass it to the next call.
    records: list[Record]  # Also those that are removed or have no mask.
    deleted_ids: list[int]
    is_reset: bool  # Whether a full listing starts, so that any earlier records must be dropped.
    has_more: bool  # Whether the full listing continues.


def read_changes(connection: Connection, since: str) -> RecordChanges:
    """Returns what follows the version `since`. A full listing has the least confident records first."""
    database_id, revision = connection.execute("SELECT database_id, revision FROM state").fetchone()
    if not revision:
        return RecordChanges(EMPTY_VERSION, [], [], is_reset=since != EMPTY_VERSION, has_more=False)
    version, match = f"{database_id}_{revision}", _VERSION_PATTERN.fullmatch(since)
    if not match or match[1] != database_id:
        return _read_page(connection, version, after=(-1, 0), size=FIRST_PAGE_SIZE)._replace(is_reset=True)
    if match[3]:
        after = float(match[3]), int(match[4])
        return _read_page(connection, f"{database_id}_{match[2]}", after=after, size=PAGE_SIZE)
    records = sorted(select_records(connection, "revision > ?", int(match[2])), key=lambda record: record.id)
    deleted = connection.execute("SELECT id FROM removed_records WHERE revision > ?", (int(match[2]),))
    return RecordChanges(version, records, [row[0] for row in deleted], is_reset=False, has_more=False)


def _read_page(connection: Connection, version: str, *, after: tuple[float, int], size: int) -> RecordChanges:
    condition = f"{_SORT_KEY} >= ?1 AND ({_SORT_KEY}, id) > (?1, ?2) ORDER BY {_SORT_KEY}, id LIMIT ?3"
    records = select_records(connection, condition, *after, size)
    if has_more := len(records) == size:
        version += f"_{records[-1].confidence or 0}_{records[-1].id}"
    return RecordChanges(version, records, [], is_reset=False, has_more=has_more)
