"""Atomic writes, optional reads and change detection for files."""

import contextlib
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path


def write_atomic(path: Path, content: bytes) -> None:
    """Writes `content` to a temporary file and renames it to `path`, so no reader sees a partial file."""
    temporary_path = path.with_name(f".{os.getpid()}-{threading.get_ident()}.partial")
    try:
        with name_file_in_errors(path):
            temporary_path.write_bytes(content)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def name_file_in_errors(path: Path) -> Iterator[None]:
    """Puts `path` in an OSError that names no file, as ENOSPC does, or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.filename and not str(error.filename).endswith(".partial"):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_text_atomic(path: Path, text: str) -> None:
    """Writes `text` atomically as UTF-8. Undecodable file names in it keep their original bytes."""
    write_atomic(path, text.encode(errors="surrogateescape"))


def read_optional_bytes(path: Path) -> bytes | None:
    """Returns the content of `path`, or None if it does not exist."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def get_stat_signature(path: Path) -> str:
    """Returns a string that changes whenever the content of `path` does, or "" if `stat` fails.

    It includes the ctime, because copying tools can restore the mtime. So it also changes after a `chmod`.
    The format is stored in prediction records and hashed into the names of prepared datasets.
    """
    try:
        stat = path.stat()
    except OSError:
        return ""  # Reading the file fails too, and reports the cause.
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def compute_file_checksum(content: bytes | None) -> str:
    """Returns the length and CRC-32 of `content` in their stored format, or "" for None."""
    return "" if content is None else f"{len(content)} {zlib.crc32(content):08x}"
