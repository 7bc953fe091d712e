"""Defers SIGINT and SIGTERM, so that training can save a checkpoint before it exits."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yields an event that the first SIGINT or SIGTERM sets. A second signal goes to the previous handler."""
    stop_requested = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()  # No other may install a handler.
    signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def handle_signal(*_: object) -> None:
        stop_requested.set()
        restore_handlers()

    previous_handlers = {number: signal.signal(number, handle_signal) for number in signals}
    try:
        yield stop_requested
    finally:
        restore_handlers()
