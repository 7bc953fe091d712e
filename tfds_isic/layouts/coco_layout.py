"""Finds the images that COCO files list, anywhere in the source."""

import collections
import dataclasses
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePath

from lesion_io.annotations import coco
from lesion_io.errors import DataError
from lesion_io.file_listing import SourceFile
from tfds_isic.layouts.directories import (
    FilesBySplit,
    SplitFiles,
    describe_unannotated,
    infer_split,
    list_images,
)
from tfds_isic.manifest import Manifest
from tfds_isic.prepared_datasets import Reading


def list_coco_files(
    source: Path,
    documents: Sequence[SourceFile],
    images: Sequence[SourceFile] | None,
    reading: Reading,
    manifest: Manifest,
) -> FilesBySplit:
    """Returns the files of each split, or nothing if no document is COCO JSON.

    An image's split is the one in its document's path or, failing that, in its own directory's path.

    Args:
        source: The directory that the paths are relative to.
        documents: JSON files. Those in other formats are ignored.
        images: The candidate images. By default, all in `source`.
        reading: Selects the lesion's categories, and what to do with unannotated images.
        manifest: Receives warnings, and is marked as having annotations.
    """
    entries = coco.read_entries(documents, lesion_value=reading.lesion_value)
    if not entries:
        return {}
    images = images or list_images(source)
    images_by_name = collections.defaultdict(list)
    for image in images:
        images_by_name[unicodedata.normalize("NFC", image.path.name)].append(image)

    files: FilesBySplit = collections.defaultdict(SplitFiles)
    listed_paths = set()
    for entry in entries:
        candidates = images_by_name[unicodedata.normalize("NFC", entry.image_name.name)]
        matches = _select_best_matches(candidates, entry, source)
        listed_paths |= {image.path for image in matches}
        if not entry.is_annotated and reading.unannotated == "skip":
            continue
        split = _infer_relative_split(entry.document_path, source)
        if matches and not split:
            split = _infer_relative_split(matches[0].path.parent, source)
        files[split].images += [dataclasses.replace(image, explicit_id="") for image in matches]
        files[split].masks.append(entry.mask)
    if None in files and len(files) > 1:
        raise DataError(
            f"{files[None].masks[0].path} is in no split, while others are. Check that its image exists, and "
            "put train, val or test in the name of its COCO file."
        )

    if unlisted := [image.path for image in images if image.path not in listed_paths]:
        manifest.notes.append(
            f"Skipping {len(unlisted)} images that no COCO file lists, such as {unlisted[0]}."
        )
    if unannotated := [entry.image_name for entry in entries if not entry.is_annotated]:
        manifest.notes.append(describe_unannotated(unannotated, reading))
    manifest.has_annotations = True
    return dict(files) or {None: SplitFiles()}


def _infer_relative_split(path: PurePath, source: Path) -> str | None:
    return infer_split(path.relative_to(source) if path.is_relative_to(source) else PurePath(path.name))


def _select_best_matches(
    candidates: Sequence[SourceFile], entry: coco.CocoEntry, source: Path
) -> list[SourceFile]:
    """Ranks images of the same name, since `file_name` may start at any directory. Pairing reports a tie."""
    document_split = _infer_relative_split(entry.document_path, source)

    def score_match(image: SourceFile) -> tuple[bool, bool]:
        has_same_path = image.path.parts[-len(entry.image_name.parts) :] == entry.image_name.parts
        return has_same_path, _infer_relative_split(image.path.parent, source) == document_split

    max_score = max(map(score_match, candidates), default=None)
    return [image for image in candidates if score_match(image) == max_score]
