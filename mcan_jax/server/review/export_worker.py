"""Rewrites the CSV and COCO files in the background, since that takes time proportional to the record count."""

import logging
import threading
import time

from lesion_io.errors import DataError, UserError
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory

MIN_INTERVAL_SECONDS = 0.25
MAX_INTERVAL_SECONDS = 60
IDLE_TO_BUSY_RATIO = 4  # An export holds the GIL, and so slows down the requests that overlap it.
log = logging.getLogger(__name__)


class ExportWorker:
    """Calls `directory.export` periodically until `stop`. The call is cheap when nothing has changed.

    Attributes:
        error: Why the last export failed, or None.
    """

    def __init__(self, directory: PredictionDirectory) -> None:
        self.error: str | None = None
        self._directory = directory
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def flush(self) -> None:
        """Exports on the calling thread. A failure is logged once, and retried by the next export."""
        with self._lock:
            try:
                self._directory.export()
            except (UserError, DataError, OSError) as error:
                message = (
                    f"Your work is saved, but the tables in {self._directory.path} are out of date: {error}"
                )
                if message != self.error:
                    log.warning("%s", message)
                self.error = message
            else:
                self.error = None

    def stop(self) -> None:
        """Stops the thread, and exports any remaining changes."""
        self._stop_event.set()
        self._thread.join()
        self.flush()

    def _run_loop(self) -> None:
        interval = MIN_INTERVAL_SECONDS
        while not self._stop_event.wait(interval):
            start_time = time.monotonic()
            self.flush()
            idle_seconds = IDLE_TO_BUSY_RATIO * (time.monotonic() - start_time)
            interval = min(max(idle_seconds, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)
