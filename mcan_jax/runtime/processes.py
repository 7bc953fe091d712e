"""Multi-process runs. Each process reads its own shard of the data, and process 0 writes all outputs."""

import contextlib
import errno
import json
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn
from urllib.parse import urlsplit

import jax
import numpy as np
from jax.experimental import multihost_utils

from lesion_io.errors import DataError, UserError

LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]:")
DEFAULT_CONNECT_TIMEOUT = 60.0
INTERRUPT_EXIT_TIMEOUT = 5.0
SIGINT_EXIT_CODE = 130


@contextlib.contextmanager
def handle_distributed_errors() -> Iterator[None]:
    """Keeps a failed process from waiting five minutes at JAX's shutdown barrier, and then aborting.

    Raises:
        UserError: If another process disconnects. Pass it, like any user error, to `exit_with_error`.
    """
    try:
        yield
    except KeyboardInterrupt:
        # In training all processes stop together, and shut down normally before this timer fires.
        timer = threading.Timer(INTERRUPT_EXIT_TIMEOUT, os._exit, [SIGINT_EXIT_CODE])
        timer.daemon = True
        timer.start()
        raise
    except UserError, DataError, OSError:
        raise
    except Exception as error:
        if "Gloo" not in str(error):  # JAX has no exception type for a failed collective.
            exit_with_error(traceback.format_exc())
        raise UserError(
            f"Process {jax.process_index()} lost its connection to another process, which has stopped or "
            "failed. Check the output of the other processes, and run the same commands again."
        ) from None


def initialize_distributed(
    coordinator: str,
    *,
    process_count: int | None,
    process_index: int | None,
    timeout: float = DEFAULT_CONNECT_TIMEOUT,
) -> None:
    """Connects this process to the others. Call it inside `handle_distributed_errors`.

    Args:
        coordinator: The HOST:PORT on which process 0 listens, or "auto" to query the cluster's scheduler.
        process_count: The number of processes, or None with "auto".
        process_index: The index of this process, or None with "auto".
        timeout: How many seconds to wait for the other processes.
    """
    arguments = f"coordinator={coordinator}, processes={process_count}, process={process_index}"
    try:
        if coordinator != "auto":
            _check_coordinator_address(coordinator, must_bind=process_index == 0)
        # In a thread, because JAX ignores Ctrl-C while it connects, and aborts when its own timeout expires.
        ThreadPoolExecutor(1).submit(
            jax.distributed.initialize,
            None if coordinator == "auto" else coordinator,
            process_count,
            process_index,
            initialization_timeout=round(timeout) + 60,
            # By default JAX listens on every interface, even if all processes are local.
            coordinator_bind_address=coordinator if coordinator.startswith(LOOPBACK_PREFIXES) else None,
        ).result(timeout)
    except TimeoutError:
        raise UserError(
            f"jax.distributed.initialize failed ({arguments}): not all processes connected within {timeout:g} "
            "s. Start each process with the same --coordinator and --processes and its own --process, or "
            "increase --coordinator-timeout."
        ) from None
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"jax.distributed.initialize failed ({arguments}): {str(error).rstrip('.')}. "
            "Check --coordinator, --processes and --process."
        ) from None
    # JAX's preemption service installs a native handler that swallows SIGTERM, so reinstall Python's.
    # Disabling the service instead would break saving in Orbax 0.11.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    # Gloo, which implements the CPU collectives, logs to standard output, which is reserved for results.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sync_processes()  # Gloo's first collective times out if the processes reach it over 30 s apart.
    if not is_main_process():
        logging.disable(logging.WARNING)


def _check_coordinator_address(coordinator: str, *, must_bind: bool) -> None:
    """Raises a `ValueError` for an invalid port, or one that cannot be bound, because JAX would segfault."""
    address = urlsplit(f"//{coordinator}")
    if not address.port:
        raise ValueError("the port must be from 1 to 65535")
    if must_bind:
        host = (address.hostname or "") if coordinator.startswith(LOOPBACK_PREFIXES) else ""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            socket.create_server((host, address.port), family=family).close()
        except OSError as error:
            cause = "is already in use" if error.errno == errno.EADDRINUSE else f"cannot be bound ({error})"
            raise ValueError(f"port {address.port} {cause}, so choose another one") from None


def exit_with_error(message: str) -> NoReturn:
    """Prints `message` and exits at once. A normal exit would wait minutes at JAX's shutdown barrier."""
    if not jax.distributed.is_initialized():
        sys.exit(message)
    print(message, file=sys.stderr, flush=True)
    os._exit(1)


def is_main_process() -> bool:
    return jax.process_index() == 0


def get_process_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Returns the contiguous slice of `items` that belongs to this process."""
    start, stop = (len(items) * (jax.process_index() + offset) // jax.process_count() for offset in (0, 1))
    return items[start:stop]


def gather_from_processes(value: Any) -> list[Any]:
    """Returns the JSON-serializable `value` of every process, in order. Blocks until all have called it."""
    if jax.process_count() == 1:
        return [value]
    encoded = json.dumps(value).encode()
    max_length = int(multihost_utils.process_allgather(np.int32(len(encoded))).max())
    # Padding to a power of two limits the number of compilations.
    padded = np.frombuffer(encoded.ljust(1 << max_length.bit_length()), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def sync_processes() -> None:
    """Blocks until every process has called it."""
    gather_from_processes(None)
