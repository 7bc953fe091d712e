"""Selects which of a user's dropped files to upload, and stores each upload under a safe name."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from lesion_io.errors import UserError, get_suffix
from lesion_io.file_listing import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, get_stem, has_image_name
from lesion_io.filesystem import write_atomic
from mcan_jax.prediction_store.input_listing import OUTPUT_SUFFIXES, PredictionJob, find_derived_paths
from mcan_jax.prediction_store.output_kinds import MASK_SUFFIX
from mcan_jax.server.uploads import Upload

MAX_STEM_BYTES = 150  # File systems allow 255 bytes, and output names add suffixes to the stem.
DEFAULT_STEM = "image"
RESERVED_CHARACTER_PATTERN = re.compile(r'[\x00-\x1f<>:|?*"]' if os.name == "nt" else r"[\x00-\x1f<>:|?*]")


def select_image_paths(relative_paths: Sequence[str]) -> list[bool]:
    """Returns for each path whether to upload it: not a mask, nor a directory's file of another type."""
    paths = [PurePosixPath(path.lstrip("/")) for path in relative_paths]
    # A file that was chosen on its own is kept whatever its suffix, so that an error says why it is unusable.
    candidates = [path for path in paths if len(path.parts) == 1 or _may_be_image(path)]
    stems = set(map(get_stem, candidates))
    outputs = {
        path
        for path in candidates
        if path.name.endswith(MASK_SUFFIX)
        or (path.name.endswith(OUTPUT_SUFFIXES) and path.stem.rpartition("_")[0] in stems)
    }
    selected = set(candidates) - outputs - find_derived_paths(candidates, PurePosixPath())
    return [path in selected for path in paths]


def write_upload(upload: Upload, upload_directory: Path) -> PredictionJob:
    """Writes `upload` under a sanitized name. It never overwrites another file."""
    stem, suffix = _sanitize_filename(upload.filename)
    upload_directory.mkdir(exist_ok=True)
    for name in (stem, f"{stem}-{hashlib.sha256(upload.content).hexdigest()[:8]}"):
        path = upload_directory / (name + suffix)
        if not os.path.lexists(path):
            write_atomic(path, upload.content)
        if not path.is_symlink() and path.is_file() and path.read_bytes() == upload.content:
            return PredictionJob(path, name)
    raise UserError(f"{path} already exists with other content. Rename the image.")


def _may_be_image(path: PurePosixPath) -> bool:
    may_be_dicom = get_stem(path) == path.name and not path.name.startswith("DICOMDIR")
    return may_be_dicom or has_image_name(path, IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)


def _sanitize_filename(filename: str) -> tuple[str, str]:
    """Returns the stem and the image suffix, if any. A long stem keeps its end, which often has a number."""
    path = PurePosixPath(RESERVED_CHARACTER_PATTERN.sub("_", re.split(r"[/\\]", filename)[-1]))
    stem = get_stem(path) if get_suffix(path) in IMAGE_SUFFIXES else path.name
    encoded = stem.lstrip(". ").encode(errors="replace")  # A leading dot would hide the file.
    if len(encoded) > MAX_STEM_BYTES:
        encoded = encoded[: MAX_STEM_BYTES // 2] + "…".encode() + encoded[-MAX_STEM_BYTES // 2 :]
    return encoded.decode(errors="ignore") or DEFAULT_STEM, path.name[len(stem) :]
