"""Lists the image files in a directory or a zip archive."""

import contextlib
import dataclasses
import functools
import unicodedata
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple, Self

from lesion_io.errors import UNSUPPORTED_FORMATS, DataError, get_suffix
from lesion_io.filesystem import get_stat_signature
from lesion_io.images import dicom

COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif")
DICOM_SUFFIXES = (".dcm", ".dicom")
RARE_SUFFIXES = (".jfif", ".jpe", ".jp2", ".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", *DICOM_SUFFIXES)
IMAGE_SUFFIXES = COMMON_SUFFIXES + RARE_SUFFIXES
UNSUPPORTED_SUFFIXES = tuple(UNSUPPORTED_FORMATS)  # Reading one raises an error that names its format.
ARCHIVE_SUFFIXES = (
    *(".zip", ".7z", ".rar", ".tar", ".tgz", ".tbz2", ".txz"),
    *(".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip.001", ".7z.001"),
)
MAX_NAMES_IN_WARNING = 5


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """A file on disk or in an archive.

    Attributes:
        path: Its path, which for an archive member is below the archive's.
        stat_signature: Changes whenever the content does, and is known without reading it.
        read: Returns the content.
        explicit_id: The id, for layouts in which it is not the stem.
    """

    path: PurePath
    stat_signature: str
    read: Callable[[], bytes]
    explicit_id: str = ""

    @classmethod
    def from_path(cls, path: Path, explicit_id: str = "") -> Self:
        return cls(path, get_stat_signature(path), path.read_bytes, explicit_id)

    @property
    def id(self) -> str:
        # macOS and Linux use different Unicode normalization forms in file names.
        return unicodedata.normalize("NFC", self.explicit_id or get_stem(self.path))


class DirectoryScan(NamedTuple):
    """The images in a directory, and a warning for each kind of file that was skipped."""

    files: list[SourceFile]
    warnings: list[str]


def get_stem(path: PurePath) -> str:
    """Returns the name without its suffix. A numeric one, as in the DICOM UID 1.2.840.7, is kept."""
    suffix = get_suffix(path)
    return path.name[: -len(suffix)] if suffix and not suffix[1:].isdigit() else path.name


def is_archive(path: PurePath) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def list_directory_images(directory: Path, *, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[SourceFile]:
    """Lists the files with `suffixes`, recursively. ".dcm" also selects DICOM files that have no suffix."""
    return [SourceFile.from_path(path) for path in _walk_files(directory) if _is_selected(path, suffixes)]


def list_archives(directory: Path) -> list[Path]:
    """Lists the archives in `directory`, recursively."""
    return list(filter(is_archive, _walk_files(directory)))


def scan_input_directory(directory: Path, *, suffixes: Collection[str] = IMAGE_SUFFIXES) -> DirectoryScan:
    """Like `list_directory_images`, but skips non-image DICOM objects, and reports those and any archives."""
    files, archives, non_images = [], [], []
    for path in _walk_files(directory):
        if is_archive(path):
            archives.append(str(path))
        elif _is_selected(path, suffixes):
            is_dicom = get_suffix(path) in DICOM_SUFFIXES or get_stem(path) == path.name
            if is_dicom and (object_type := dicom.read_non_image_type(path)):
                non_images.append(f"{path} ({object_type})")
            else:
                files.append(SourceFile.from_path(path))
    warnings = []
    if archives:
        warnings.append(f"Skipped archives: {_format_names(archives)}. Extract them to use their images.")
    if non_images:
        warnings.append(f"Skipped DICOM objects that are not images: {_format_names(non_images)}.")
    return DirectoryScan(files, warnings)


def list_zip_images(path: Path) -> list[SourceFile]:
    """Lists the images in the zip archive at `path`. They are read without being extracted."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise DataError(f"{path} is corrupt or incomplete. Download it again.") from error
    return [
        SourceFile(path / info.filename, f"{info.file_size} {info.CRC}", functools.partial(archive.read, info))
        for info in archive.infolist()
        if has_image_name(PurePath(info.filename), IMAGE_SUFFIXES)
    ]


def list_subdirectories(directory: Path) -> dict[str, Path]:
    """Returns the visible subdirectories of `directory`, keyed by lower-case name."""
    return {path.name.lower(): path for path in sorted(directory.glob("[!.]*")) if path.is_dir()}


def _walk_files(directory: Path) -> Iterator[Path]:
    """Yields the visible files below `directory` in sorted order, following symlinks that form no cycle."""
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not (path.is_symlink() and any(map(path.samefile, path.absolute().parents))):
            yield from _walk_files(path)


def _is_selected(path: Path, suffixes: Collection[str]) -> bool:
    return has_image_name(path, suffixes) or (".dcm" in suffixes and _is_dicom_without_suffix(path))


def has_image_name(path: PurePath, suffixes: Collection[str]) -> bool:
    is_ignored = path.name.startswith(".") or path.stem.lower().endswith("_superpixels")
    return get_suffix(path) in suffixes and not is_ignored


def _is_dicom_without_suffix(path: Path) -> bool:
    # DICOMDIR is the index of a disc.
    if get_stem(path) != path.name or path.name.startswith("DICOMDIR") or not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return dicom.is_dicom(file.read(dicom.HEADER_BYTES))
    return False


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_NAMES_IN_WARNING
    return ", ".join(names[:MAX_NAMES_IN_WARNING]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
