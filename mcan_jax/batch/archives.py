"""Lists and reads the images in zip and tar archives, through the standard library.

Ray Data has no zip reader, and its tar reader accepts only WebDataset's order and unique names.
"""

import collections
import contextlib
import functools
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from typing import NamedTuple

from pyarrow import ArrowInvalid, fs

from lesion_io.errors import DataError
from mcan_jax.batch.listing import select_images

READ_BUFFER_BYTES = 256 << 10  # Without a buffer, each tar header is a request to object storage.
ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    ArrowInvalid,  # A seek to before the start of a truncated file.
)


class ArchiveMember(NamedTuple):
    position: int  # Its index among the archive's members.
    path: str  # ARCHIVE/NAME, which is unique: a repeated name gets the suffix #2, #3 and so on.
    size: int


class _Entry(NamedTuple):
    name: str  # Empty for a directory.
    size: int
    read: Callable[[], bytes]


def list_members(filesystem: fs.FileSystem, path: str) -> list[ArchiveMember]:
    """Returns the images in the archive at `path`, in stored order."""
    with _open_archive(filesystem, path) as entries:
        names_and_sizes = [(entry.name, entry.size) for entry in entries]
    image_names = select_images({name for name, _ in names_and_sizes})
    members, counts = [], collections.Counter[str]()
    for position, (name, size) in enumerate(names_and_sizes):
        if name in image_names:
            # A tar archive's names need not be UTF-8, but Parquet's strings must be.
            name = name.removeprefix("./").encode(errors="backslashreplace").decode()
            counts[name] += 1
            suffix = f"#{counts[name]}" if counts[name] > 1 else ""
            members.append(ArchiveMember(position, f"{path}/{name}{suffix}", size))
    return members


def read_members(
    filesystem: fs.FileSystem, path: str, members: Sequence[ArchiveMember]
) -> Iterator[tuple[str, bytes]]:
    """Yields the path and content of each of `members`, in one pass. A corrupt zip member is empty."""
    paths_by_position = {member.position: member.path for member in members}
    with _open_archive(filesystem, path) as entries:
        for position, entry in enumerate(entries):
            if position in paths_by_position:
                yield paths_by_position[position], entry.read()


@contextlib.contextmanager
def _open_archive(filesystem: fs.FileSystem, path: str) -> Iterator[Iterator[_Entry]]:
    try:
        with io.BufferedReader(filesystem.open_input_file(path), READ_BUFFER_BYTES) as file:
            yield _iterate_zip(file, path) if path.lower().endswith(".zip") else _iterate_tar(file)
    except ARCHIVE_ERRORS:
        raise DataError(f"{path} is corrupt or incomplete. Download it again.") from None


def _iterate_zip(file: io.BufferedReader, path: str) -> Iterator[_Entry]:
    archive = zipfile.ZipFile(file)

    def read_member(info: zipfile.ZipInfo) -> bytes:
        try:
            return archive.read(info)
        except ARCHIVE_ERRORS:  # The other members are independent of it.
            return b""
        except RuntimeError:  # Includes NotImplementedError.
            raise DataError(
                f"{path} is encrypted, or uses a compression method such as Deflate64 that Python lacks. "
                "Extract it, and name the directory."
            ) from None

    for info in archive.infolist():
        name = "" if info.is_dir() else info.filename
        yield _Entry(name, info.file_size, functools.partial(read_member, info))


def _iterate_tar(file: io.BufferedReader) -> Iterator[_Entry]:
    with tarfile.open(fileobj=file) as archive:

        def read_member(info: tarfile.TarInfo) -> bytes:
            try:
                content = archive.extractfile(info)
            except KeyError, RecursionError:  # A link whose target is missing, or a cycle of links.
                return b""
            return content.read() if content else b""

        for info in archive:
            yield _Entry("" if info.isdir() else info.name, info.size, functools.partial(read_member, info))
