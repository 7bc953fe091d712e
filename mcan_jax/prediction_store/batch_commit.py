"""Plans changes for many items in parallel, and commits them in batches."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from lesion_io.errors import DataError, UserError
from lesion_io.parallel import map_in_threads
from lesion_io.progress import track_progress
from mcan_jax.prediction_store.exporter import Exporter
from mcan_jax.prediction_store.record import Record
from mcan_jax.prediction_store.record_store import RecordStore
from mcan_jax.prediction_store.record_update import RecordChange

# A kill loses at most one batch. One that overwrites masks rewrites the tables, so it grows with them.
MIN_BATCH_SECONDS, SECONDS_PER_REWRITTEN_ROW = 0.25, 1 / 1000
MAX_BATCH_BYTES = 256 << 20
INVALID_NAME_ERRNOS = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)


class CommitOutcome[Item](NamedTuple):
    item: Item
    record: Record | None  # None after a problem that prevented the commit.
    problems: Sequence[str]
    has_new_prediction: bool = False


class BatchCommitter:
    """Commits changes. With an `exporter`, every CSV row agrees with its mask, even after a kill."""

    def __init__(self, store: RecordStore, exporter: Exporter | None) -> None:
        self._store, self._exporter = store, exporter

    def commit(self, changes: Sequence[RecordChange]) -> list[Record | None]:
        """As RecordStore.commit. Rows whose masks it overwrites are first removed, until the next export."""
        overwritten_ids = {record_id for change in changes for record_id in change.overwritten_ids}
        if not (self._exporter and overwritten_ids):
            return self._store.commit(changes)
        with self._exporter.lock():
            self._exporter.update_tables(excluded_ids=overwritten_ids)
            return self._store.commit(changes)

    def process[Item](
        self,
        items: Iterable[Item],
        plan: Callable[[Item, bool], RecordChange | None],
        *,
        label: str,
        total: int,
    ) -> Iterator[CommitOutcome[Item]]:
        """Yields the outcome for each item, once it is committed. No item's problem stops the others.

        Args:
            items: What to plan for.
            plan: Returns an item's change, or None to skip it. Its second argument is True on a retry,
                after another writer made its first change stale.
            label: For the progress display.
            total: The number of items.
        """
        is_retry = False

        def try_plan(item: Item) -> tuple[Item, RecordChange | str | None]:
            try:
                return item, plan(item, is_retry)
            except MemoryError:
                return item, f"There is not enough memory for {item}"
            except (UserError, DataError, OSError) as error:
                return item, str(error)

        while total:
            stale_items: list[Item] = []
            results = track_progress(map_in_threads(try_plan, items), label=label, total=total)
            yield from self._commit_in_batches(results, stale_items)
            items, total, is_retry = stale_items, len(stale_items), True

    def _commit_in_batches[Item](
        self, results: Iterable[tuple[Item, RecordChange | str | None]], stale_items: list[Item]
    ) -> Iterator[CommitOutcome[Item]]:
        batch: list[tuple[Item, RecordChange]] = []
        batch_bytes, duration, start_time = 0, 0.0, time.monotonic()  # The first result is committed at once.
        for item, result in results:
            if isinstance(result, str):
                yield CommitOutcome(item, None, [result])
            elif result and result.is_empty:
                yield CommitOutcome(item, result.after, result.problems)
            elif result:
                batch.append((item, result))
                batch_bytes += sum(len(content or b"") for content in result.files.values())
                if self._exporter and result.overwritten_ids and duration <= MIN_BATCH_SECONDS:
                    duration = max(duration, SECONDS_PER_REWRITTEN_ROW * self._exporter.take_snapshot().last_id)
            if batch and (time.monotonic() - start_time >= duration or batch_bytes > MAX_BATCH_BYTES):
                yield from self._commit_batch(batch, stale_items)
                batch, batch_bytes, duration, start_time = [], 0, MIN_BATCH_SECONDS, time.monotonic()
        if batch:
            yield from self._commit_batch(batch, stale_items)

    def _commit_batch[Item](
        self, batch: Sequence[tuple[Item, RecordChange]], stale_items: list[Item]
    ) -> Iterator[CommitOutcome[Item]]:
        try:
            records = self.commit([change for _, change in batch])
        except OSError as error:
            if len(batch) > 1:  # The others may have valid names, or fit on a nearly full disk.
                for entry in batch:
                    yield from self._commit_batch([entry], stale_items)
            elif error.errno in INVALID_NAME_ERRNOS:
                yield CommitOutcome(batch[0][0], None, [f"{error}. Rename {batch[0][0]}."])
            else:
                raise
            return
        for (item, change), record in zip(batch, records, strict=True):
            if record:
                yield CommitOutcome(item, record, change.problems, change.has_new_prediction)
            else:
                stale_items.append(item)
        if self._exporter:
            with contextlib.suppress(OSError):  # The caller's final export reports it.
                self._exporter.append_new_rows()
