"""Tunes glibc's malloc for XLA, which allocates one large buffer per step. Without glibc, this is a no-op."""

import contextlib
import ctypes
import mmap
import platform
from collections.abc import Iterator
from pathlib import Path

GLIBC = ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8
RETAINING_OPTIONS = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0, M_ARENA_MAX: 1}
# The values that glibc's dynamic thresholds reach with large arrays. M_ARENA_MAX cannot be reset.
DEFAULT_OPTIONS = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}
GIGABYTE = 2**30
_current_options = DEFAULT_OPTIONS


def retain_freed_memory() -> None:
    """Keeps freed memory in the heap, which avoids page faults in every step. Call it before JAX starts."""
    _set_malloc_options(RETAINING_OPTIONS)


@contextlib.contextmanager
def retain_freed_memory_temporarily() -> Iterator[None]:
    """Applies `retain_freed_memory` inside the context, and releases the retained memory on exit."""
    previous_options = _current_options
    retain_freed_memory()
    try:
        yield
    finally:
        _set_malloc_options(previous_options)
        release_freed_memory()


def _set_malloc_options(options: dict[int, int]) -> None:
    global _current_options
    _current_options = options
    if GLIBC:
        for option, value in options.items():
            GLIBC.mallopt(option, value)


def release_freed_memory() -> None:
    """Returns freed heap memory to the operating system."""
    if GLIBC:
        GLIBC.malloc_trim(0)


def _get_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class HeapMonitor:
    """Trims the heap after fragmentation.

    If a small allocation splits the freed step buffer, the next step allocates a second one, and RSS jumps.
    """

    def __init__(self) -> None:
        self._max_resident_bytes: int | None = 0  # So that the first call releases the compiler's memory.

    def release_if_grown(self) -> None:
        """Releases freed memory if RSS has jumped. Releasing after every step would cause page faults."""
        if not GLIBC:
            return
        resident_bytes = _get_resident_bytes()
        if self._max_resident_bytes is None:  # The first step after a release gives the RSS with one buffer.
            self._max_resident_bytes = resident_bytes + max(resident_bytes // 3, GIGABYTE)
        elif resident_bytes > self._max_resident_bytes:
            release_freed_memory()
            self._max_resident_bytes = None
