"""Progress reporting: a bar in a terminal or notebook, and periodic log lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator

LOG_INTERVAL_SECONDS = 30
PACKAGES = ("mcan_jax", "tfds_isic", "lesion_io")
log = logging.getLogger(__name__)


def track_progress[Item](items: Iterable[Item], *, label: str, total: int, initial: int = 0) -> Iterator[Item]:
    """Yields `items`, and reports the count from `initial` to `total` under `label`."""
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        import tqdm  # Slow to import.

        yield from tqdm.tqdm(items, desc=label, total=total, initial=initial, leave=False, delay=0.5)
        return
    last_log_time = time.monotonic()
    for count, item in enumerate(items, start=initial + 1):
        yield item
        if time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            log.info("%s: %d of %d", label, count, total)
            last_log_time = time.monotonic()


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Sends the log records of `PACKAGES` to standard error, unless the caller has configured logging."""
    root = logging.getLogger()
    if root.handlers:
        yield
        return
    # A root handler also stops absl, which TFDS and Orbax log with, from installing a permanent one.
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.name.startswith((*PACKAGES, "jax")))
    loggers = [logger for logger in map(logging.getLogger, PACKAGES) if logger.level == logging.NOTSET]
    root.addHandler(handler)
    for logger in loggers:
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        root.removeHandler(handler)
        for logger in loggers:
            logger.setLevel(logging.NOTSET)
