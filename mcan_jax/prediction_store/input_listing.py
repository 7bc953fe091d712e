"""Finds the images among the files and directories that a user gives as input."""

import logging
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from lesion_io.errors import UserError, get_suffix
from lesion_io.file_listing import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, get_stem, scan_input_directory
from lesion_io.images import signed_png
from mcan_jax.prediction_store.output_kinds import EXTRA_SUFFIXES, MASK_SUFFIX, OVERLAY_SUFFIX
from tfds_isic.layouts.directories import MASK_DIRECTORY_NAMES
from tfds_isic.manifest import MASK_SUFFIX_PATTERN

PH2_MASK_DIRECTORY_PATTERN = re.compile(r"IMD\d+_(lesion|roi)", re.IGNORECASE)
OUTPUT_SUFFIXES = (MASK_SUFFIX, *EXTRA_SUFFIXES.values())
log = logging.getLogger(__name__)


class PredictionJob(NamedTuple):
    path: Path
    name: str  # For its outputs: its stem, with its subdirectories in the input.

    def __str__(self) -> str:
        return str(self.path)


def list_images(
    inputs: Sequence[Path], *, is_own_mask: Callable[[Path], bool] = lambda _: False
) -> list[PredictionJob]:
    """Returns a job for each file in `inputs`, and for each image in and below its directories.

    Args:
        inputs: Files and directories. A file that is reached twice gets one job.
        is_own_mask: Recognizes the output directory's masks, which have no signature once they are corrected.
    """
    jobs: dict[tuple[str, str], PredictionJob] = {}
    for path in inputs:
        for job in (
            _list_directory(path, is_own_mask) if path.is_dir() else [PredictionJob(path, get_stem(path))]
        ):
            jobs.setdefault((os.path.realpath(job.path.parent), job.path.name), job)
    return list(jobs.values())


def _list_directory(directory: Path, is_own_mask: Callable[[Path], bool]) -> list[PredictionJob]:
    files, warnings = scan_input_directory(directory, suffixes=IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)
    paths = [Path(file.path) for file in files]
    derived = find_derived_paths(paths, directory) | {
        path
        for path in paths
        if path.name.endswith(OUTPUT_SUFFIXES) and (signed_png.is_signed(path) or is_own_mask(path))
    }
    if len(derived) == len(paths):
        message = f"{directory} holds no images, such as JPEG, PNG, HEIC, DICOM, TIFF or BMP files."
        raise UserError(" ".join([message, *warnings]))
    for warning in warnings:
        log.warning("%s", warning)
    if derived:
        log.info("Skipping %d masks and overlays, such as %s.", len(derived), min(derived))
    jobs = [
        PredictionJob(path, (path.parent.relative_to(directory) / get_stem(path)).as_posix())
        for path in paths
        if path not in derived
    ]
    # Cameras save a RAW file beside the JPEG. One that is alone is kept, so that an error names its format.
    readable_names = {job.name for job in jobs if get_suffix(job.path) not in UNSUPPORTED_SUFFIXES}
    return [
        job
        for job in jobs
        if get_suffix(job.path) not in UNSUPPORTED_SUFFIXES or job.name not in readable_names
    ]


def find_derived_paths(paths: Sequence[PurePath], root: PurePath) -> set[PurePath]:
    """Returns those `paths` under `root` that are named as the mask or overlay of another. It reads no file."""
    stems = set(map(get_stem, paths))
    derived = {path for path in paths if _has_derived_name(path, stems)}
    return derived | _find_files_in_mask_directories(paths, root)


def _has_derived_name(path: PurePath, stems: Collection[str]) -> bool:
    """Returns whether `path` is named as the mask or overlay of an image with one of `stems`."""
    if PH2_MASK_DIRECTORY_PATTERN.fullmatch(path.parent.name):
        return True
    has_suffix = MASK_SUFFIX_PATTERN.search(path.stem) or path.name.endswith(OVERLAY_SUFFIX)
    # PH2 names its masks _lesion.bmp, but a clinic may use _lesion for a close-up.
    may_be_close_up = path.stem.lower().endswith("_lesion") and path.suffix.lower() != ".bmp"
    return bool(has_suffix) and path.stem.rpartition("_")[0] in stems and not may_be_close_up


def _find_files_in_mask_directories(paths: Sequence[PurePath], root: PurePath) -> set[PurePath]:
    """Returns the files such as masks/a.png for which there is an image such as images/a.jpg."""
    candidates = {
        path
        for path in paths
        if any(part.lower() in MASK_DIRECTORY_NAMES for part in path.parent.relative_to(root).parts)
    }
    image_stems = {get_stem(path) for path in paths if path not in candidates}
    return {path for path in candidates if get_stem(path) in image_stems}
