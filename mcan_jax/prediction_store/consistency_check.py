"""Selects records to compare with their masks and images, and commits what has changed."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from mcan_jax.prediction_store import record_queries
from mcan_jax.prediction_store.batch_commit import BatchCommitter
from mcan_jax.prediction_store.change_planning import ChangePlanner
from mcan_jax.prediction_store.database import encode_text
from mcan_jax.prediction_store.export_state import PAGE_SIZE
from mcan_jax.prediction_store.record import Record
from mcan_jax.prediction_store.record_store import RecordStore
from mcan_jax.prediction_store.record_update import RecordChange

# A command checks the records under its inputs, and this many others in rotation. So its cost depends on
# its inputs, not on the size of the directory.
MIN_ROTATING_CHECKS, ROTATING_CHECKS_PER_INPUT = 120, 10


class ConsistencyChecker:
    """Each method but `check_imported_records` returns the problems that it found."""

    def __init__(self, store: RecordStore, planner: ChangePlanner, committer: BatchCommitter) -> None:
        self._store, self._database, self._planner, self._committer = store, store.database, planner, committer

    def check_all_records(self) -> list[str]:
        return self._check_ids(self._select_ids("TRUE ORDER BY id"))

    def check_imported_records(self) -> bool:
        """Measures and links the records that were migrated or rebuilt. Returns whether there were any."""
        if not (ids := self._select_ids("needs_check = 1")):
            return False
        self._check_ids(ids)
        # A record whose image is gone can be merged only now that its duplicates have been checked.
        self._check_ids(self._select_ids("image_status IN ('missing', 'changed')"))
        if failed_ids := self._select_ids("needs_check = 1"):  # Such as a mask that is a symlink.
            with self._database.write() as connection:
                connection.executemany(
                    "UPDATE records SET needs_check = 0, status = 'unreadable', mask_checksum = '', "
                    "mask_file_checksum = '' WHERE id = ? AND needs_check = 1",
                    [(each,) for each in failed_ids],
                )
        return True

    def check_replaced_images(self, path: Path, current: Record) -> list[str]:
        """Checks the records of the images that were at `path` before the image of `current`."""
        records = self._planner.matcher.list_records_at(path)
        return self.check_records(
            [each for each in records if each.id != current.id and not each.is_image_lost]
        )

    def check_after_command(self, inputs: Sequence[Path], processed: Collection[Record]) -> list[str]:
        """Checks the records under `inputs` that are not among `processed`, and the next ones in rotation."""
        ids = dict.fromkeys(self._rotate(MIN_ROTATING_CHECKS + ROTATING_CHECKS_PER_INPUT * len(processed)))
        for path in inputs:
            if path.is_dir():
                prefix = self._planner.matcher.get_relative_path(path / "_").removesuffix("_")
                ids |= dict.fromkeys(
                    self._select_ids("image_path BETWEEN ? AND ?", prefix, prefix + chr(0x10FFFF))
                )
            else:
                ids |= dict.fromkeys(each.id for each in self._planner.matcher.list_records_at(path))
        return self._check_ids(sorted(ids.keys() - {record.id for record in processed}))

    def check_records(
        self, records: Iterable[Record], *, total: int | None = None, is_stale: bool = False
    ) -> list[str]:
        """Checks `records`. If `is_stale`, each is first read again."""

        def plan_check(record: Record, is_retry: bool) -> RecordChange | None:
            if not (is_retry or is_stale):
                return self._planner.plan_check(record)
            with self._database.read() as connection:
                current = record_queries.select_record(connection, record.id)
            return self._planner.plan_check(current) if current else None

        if total is None:
            total = len(records := list(records))
        outcomes = self._committer.process(records, plan_check, label="Checking masks", total=total)
        return [problem for outcome in outcomes for problem in outcome.problems]

    def _check_ids(self, ids: Sequence[int]) -> list[str]:
        return self.check_records(self._read_records(ids), total=len(ids))

    def _read_records(self, ids: Sequence[int]) -> Iterator[Record]:
        for page_ids in itertools.batched(ids, PAGE_SIZE, strict=False):
            with self._database.read() as connection:
                condition = "id IN (SELECT value FROM json_each(?))"
                page = record_queries.select_records(connection, condition, str(list(page_ids)))
            yield from page

    def _rotate(self, count: int) -> list[int]:
        """Returns the `count` ids that follow those of the previous call."""
        with self._database.read() as connection:
            (previous_id,) = connection.execute("SELECT last_checked_id FROM state").fetchone()
        ids = self._select_ids("id > ? ORDER BY id LIMIT ?", previous_id, count)
        ids += self._select_ids("id <= ? ORDER BY id LIMIT ?", previous_id, count - len(ids))
        if len(ids) == count:
            with self._database.write() as connection:
                connection.execute("UPDATE state SET last_checked_id = ?", (ids[-1],))
        return ids

    def _select_ids(self, condition: str, *parameters: object) -> list[int]:
        with self._database.read() as connection:
            rows = connection.execute(
                f"SELECT id FROM records WHERE {condition}", [*map(encode_text, parameters)]
            )
            return [row[0] for row in rows]
