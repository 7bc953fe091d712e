"""Resolves a job's input addresses, and lists their images, archives or Parquet files."""

import collections
import enum
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pyarrow import fs
from ray.data.datasource.path_util import _resolve_paths_and_filesystem

from lesion_io.errors import UserError
from lesion_io.file_listing import IMAGE_SUFFIXES, has_image_name, is_archive
from mcan_jax.prediction_store.input_listing import find_derived_paths, list_images

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
log = logging.getLogger(__name__)


class InputKind(enum.Enum):
    IMAGES = "images"
    ARCHIVES = "archives"
    PARQUET = "Parquet files"


class InputFile(NamedTuple):
    path: str
    size: int
    mtime_ns: int | None


class InputListing(NamedTuple):
    filesystem: fs.FileSystem
    roots: list[str]  # The paths that the addresses resolve to, without their schemes and credentials.
    kind: InputKind
    files: list[InputFile]
    problems: list[str]  # One for each file that cannot be opened, and so is not in `files`.


def resolve_address(address: str) -> tuple[fs.FileSystem, str]:
    """Returns the file system of a local path or a URI, and the absolute path in it."""
    if "://" not in address:
        return fs.LocalFileSystem(), Path(address).expanduser().resolve().as_posix()
    paths, filesystem = _resolve_paths_and_filesystem(address)
    if not paths:
        raise UserError(
            f"Ray cannot open this {address.partition(':')[0]}:// address. Check its spelling, and install "
            "the fsspec package of its scheme if pyarrow has no such file system."
        )
    return filesystem, paths[0].rstrip("/")


def list_inputs(addresses: Sequence[str], *, output_directory: str) -> InputListing:
    """Lists the files at `addresses`, except those in `output_directory`. All must be of one kind."""
    filesystems, roots = zip(*map(resolve_address, addresses), strict=True)
    filesystem = filesystems[0]
    if any(other.type_name != filesystem.type_name for other in filesystems):
        raise UserError("The inputs are on different file systems. Run a job for each, with its own --output.")
    files: dict[str, InputFile | None] = {}
    kinds = set()
    for root in roots:
        kind, root_files = _list_root(filesystem, root, output_directory)
        kinds.add(kind.value)
        files |= root_files
    if len(kinds) > 1:
        raise UserError(f"The inputs mix {' and '.join(sorted(kinds))}. Run a job for each kind.")
    problems = [
        f"{path!r} cannot be opened: check its permissions and link, and that its name is UTF-8"
        for path, file in files.items()
        if not file
    ]
    return InputListing(filesystem, sorted(set(roots)), kind, sorted(filter(None, files.values())), problems)


def select_images(names: Collection[str]) -> set[str]:
    """Returns those of the relative paths `names` that are images, and not hidden or another image's mask."""
    paths = {name: PurePosixPath(name.lstrip("/")) for name in names}
    images = {
        name: path for name, path in paths.items() if has_image_name(path, IMAGE_SUFFIXES) and _is_visible(path)
    }
    derived_paths = find_derived_paths(list(images.values()), PurePosixPath())
    return {name for name, path in images.items() if path not in derived_paths}


def _list_root(
    filesystem: fs.FileSystem, root: str, output_directory: str
) -> tuple[InputKind, dict[str, InputFile | None]]:
    """Returns a directory's images, or else its archives, or else its Parquet files."""
    is_local = isinstance(filesystem, fs.LocalFileSystem)
    root_info = filesystem.get_file_info(root)
    if root_info.type == fs.FileType.NotFound:
        raise UserError(f"{root} does not exist. Check --input.")
    if root_info.type == fs.FileType.File:
        kind = _get_container_kind(root) or InputKind.IMAGES
        if kind is InputKind.IMAGES and is_archive(PurePosixPath(root)):
            raise UserError(f"{root} is not a zip or tar archive. Extract it, and name the directory.")
        return kind, {root: InputFile(root, root_info.size, root_info.mtime_ns)}
    if is_local and (paths := _list_local_images(root)):
        return InputKind.IMAGES, {path: _stat_local_file(path) for path in paths}

    infos = {
        info.path.removeprefix(f"{root}/"): info
        for info in filesystem.get_file_info(fs.FileSelector(root, recursive=True))
        if info.is_file and not info.path.startswith(f"{output_directory}/")
    }
    image_names = set() if is_local else select_images(infos)
    files_by_kind = collections.defaultdict[InputKind, dict[str, InputFile | None]](dict)
    for name, info in infos.items():
        file_kind = InputKind.IMAGES if name in image_names else _get_container_kind(name)
        # Spark and Hive keep their own files under names with an underscore.
        is_bookkeeping = file_kind is InputKind.PARQUET and "/_" in f"/{name}"
        if file_kind and _is_visible(PurePosixPath(name)) and not is_bookkeeping:
            files_by_kind[file_kind][info.path] = InputFile(info.path, info.size, info.mtime_ns)
    kinds = [kind for kind in InputKind if kind in files_by_kind]
    if not kinds:
        raise UserError(f"{root} holds no images, zip or tar archives, or Parquet files.")
    for kind in kinds[1:]:
        log.warning("Skipping the %s in %s, since it has %s.", kind.value, root, kinds[0].value)
    return kinds[0], files_by_kind[kinds[0]]


def _list_local_images(directory: str) -> list[str]:
    """Returns the images of `--mode=predict`, which also recognizes DICOM files and masks by content."""
    try:
        return [job.path.as_posix() for job in list_images([Path(directory)])]
    except UserError:  # It has no images.
        return []


def _stat_local_file(path: str) -> InputFile | None:
    """Returns None for a file that would fail Ray's reader, and with it the whole job."""
    if not os.access(path, os.R_OK) or path.encode(errors="replace").decode() != path:
        return None
    stat = Path(path).stat()
    return InputFile(path, stat.st_size, stat.st_mtime_ns)


def _get_container_kind(path: str) -> InputKind | None:
    if path.lower().endswith(ARCHIVE_SUFFIXES):
        return InputKind.ARCHIVES
    return InputKind.PARQUET if path.lower().endswith(PARQUET_SUFFIXES) else None


def _is_visible(path: PurePosixPath) -> bool:
    return not any(part == "__MACOSX" or (part.startswith(".") and part != "..") for part in path.parts)
