"""Finds images and masks by the user's path patterns, such as scans/{id}.jpg."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path, PurePath

from lesion_io import file_listing
from lesion_io.errors import DataError
from lesion_io.file_listing import SourceFile
from tfds_isic.layouts.directories import LISTED_SUFFIXES, SPLIT_BY_DIRECTORY_NAME, FilesBySplit, SplitFiles
from tfds_isic.layouts.yolo_layout import LABEL_SUFFIX
from tfds_isic.manifest import get_mask_id, is_prediction_artifact
from tfds_isic.prepared_datasets import Reading

WILDCARD = re.compile(r"(\{id\}|\{split\}|\*\*/|\*)")


class PathPattern:
    """A pattern relative to `source`. `*` matches any part of a name, and `**/` any directories."""

    def __init__(self, source: Path, pattern: str) -> None:
        self._source, self._pattern = source, pattern
        prefix = WILDCARD.split(pattern)[0].rpartition("/")[0]
        self._directory = source / prefix
        expression = _translate_pattern(unicodedata.normalize("NFC", pattern.removeprefix(f"{prefix}/")))
        self._regex = re.compile(expression, re.IGNORECASE)
        # Matches "ID/PATH" if PATH matches the pattern with that id.
        with_id = "(?P<id>[^/]+)/" + expression.replace("(?P<id>[^/]+)", "(?P=id)")
        self._regex_with_id = re.compile(with_id, re.IGNORECASE)

    def find_files(self) -> dict[PurePath, SourceFile]:
        """Returns the matching files by path, each with the longest id that the pattern allows."""
        suffixes = (
            [LABEL_SUFFIX] if self._pattern.lower().endswith(LABEL_SUFFIX) else [*LISTED_SUFFIXES, ".json"]
        )
        files = {}
        if self._directory.is_dir():
            for file in file_listing.list_directory_images(self._directory, suffixes=suffixes):
                if match := self._regex.fullmatch(self._get_relative_path(file)):
                    files[file.path] = dataclasses.replace(file, explicit_id=match.groupdict().get("id", ""))
        if not files:
            raise DataError(
                f"No file in {self._source} matches the pattern {self._pattern}, which is relative to it."
            )
        return files

    def resolve_ids(self, files: dict[PurePath, SourceFile], known_ids: Collection[str]) -> None:
        """Gives each of `files` its longest possible id in `known_ids`, since `*` leaves the id's end open."""
        if "*" not in self._pattern:
            return
        lengths = sorted(set(map(len, known_ids)), reverse=True)
        for path, file in files.items():
            if get_mask_id(file, known_ids) in known_ids:
                continue
            text = self._get_relative_path(file)
            substrings = (text[start : start + length] for length in lengths for start in range(len(text)))
            for id in substrings:
                if id in known_ids and self._regex_with_id.fullmatch(f"{id}/{text}"):
                    files[path] = dataclasses.replace(file, explicit_id=id)
                    break

    def parse_split(self, file: SourceFile) -> str | None:
        """Returns the split that `{split}` matches in the path of `file`, or None if the pattern has none."""
        if "{split}" not in self._pattern:
            return None
        match = self._regex_with_id.fullmatch(f"{file.id}/{self._get_relative_path(file)}")
        assert match
        if match["split"].lower() not in SPLIT_BY_DIRECTORY_NAME:
            raise DataError(f"{file.path} is in the split '{match['split']}'. Rename that train, val or test.")
        return SPLIT_BY_DIRECTORY_NAME[match["split"].lower()]

    def _get_relative_path(self, file: SourceFile) -> str:
        return unicodedata.normalize("NFC", file.path.relative_to(self._directory).as_posix())


def find_files(source: Path, pattern: str) -> list[SourceFile]:
    return list(PathPattern(source, pattern).find_files().values())


def list_files_by_patterns(source: Path, reading: Reading, notes: list[str]) -> FilesBySplit:
    """Returns the files that `reading.images` and `reading.masks` match, and adds skipped images to `notes`."""
    has_ids = "{id}" in reading.images and "{id}" in reading.masks
    if not has_ids or ("{split}" in reading.images) != ("{split}" in reading.masks):
        raise DataError(
            "data.images and data.masks must both contain {id}, as in scans/{id}.jpg and labels/{id}.png, and "
            "both or neither {split}. Or data.masks may name COCO files, as in annotations/*.json."
        )
    image_pattern, mask_pattern = PathPattern(source, reading.images), PathPattern(source, reading.masks)
    images, masks = image_pattern.find_files(), mask_pattern.find_files()
    if len(WILDCARD.sub("", reading.masks)) > len(WILDCARD.sub("", reading.images)):
        _assign_shared_files(mask_pattern, masks, images, has_wildcard="*" in reading.masks)
    else:
        _assign_shared_files(image_pattern, images, masks, has_wildcard="*" in reading.images)
    mask_pattern.resolve_ids(masks, {image.id for image in images.values()})
    image_pattern.resolve_ids(images, {mask.id for mask in masks.values()})

    files: FilesBySplit = collections.defaultdict(SplitFiles)
    for image in images.values():
        files[image_pattern.parse_split(image)].images.append(image)
    for mask in masks.values():
        files[mask_pattern.parse_split(mask)].masks.append(mask)
    for split_files in files.values():
        _check_one_mask_per_image(split_files.masks, reading.masks)
    if not reading.masks.lower().endswith(LABEL_SUFFIX):  # For YOLO, data.unannotated decides.
        _skip_images_without_masks(files, reading.masks, notes)
    return dict(files)


def _assign_shared_files(
    specific_pattern: PathPattern,
    specific: dict[PurePath, SourceFile],
    general: dict[PurePath, SourceFile],
    *,
    has_wildcard: bool,
) -> None:
    """Gives a file that matches both patterns to the one with more literal text: a_gt.png to {id}_gt.png.

    With a wildcard, as in {id}_*.png, it must also have a counterpart: case_1.png is no mask of "case".
    """
    general_ids = {file.id for file in general.values()}
    specific_pattern.resolve_ids(specific, general_ids)
    for path in specific.keys() & general.keys():
        is_specific = not has_wildcard or specific[path].id in general_ids
        del (general if is_specific else specific)[path]


def _check_one_mask_per_image(masks: list[SourceFile], pattern: str) -> None:
    first_masks: dict[tuple[str, str], SourceFile] = {}
    for mask in masks:
        if (first := first_masks.setdefault((mask.id, mask.path.suffix), mask)) is not mask:
            raise DataError(
                f"{first.path} and {mask.path} have the same id, {mask.id}, under the pattern {pattern}. "
                "Narrow data.masks to one mask per image, such as one annotator's."
            )


def _skip_images_without_masks(files: FilesBySplit, pattern: str, notes: list[str]) -> None:
    """A pattern may select a subset, such as one annotator's masks. A mask with no image is still an error."""
    skipped = []
    for split_files in files.values():
        image_ids = {image.id for image in split_files.images}
        mask_ids = {get_mask_id(mask, image_ids) for mask in split_files.masks}
        skipped += [
            image
            for image in split_files.images
            if image.id not in mask_ids and not is_prediction_artifact(image, mask_ids)
        ]
        split_files.images = [image for image in split_files.images if image.id in mask_ids]
    if skipped:
        notes.append(f"Skipping {len(skipped)} images with no mask under {pattern}, such as {skipped[0].path}.")


def _translate_pattern(pattern: str) -> str:
    expressions = {"{id}": "(?P<id>[^/]+)", "{split}": "(?P<split>[^/_]+)", "**/": "(?:.*/)?", "*": "[^/]*?"}
    parts = []
    for token in WILDCARD.split(pattern):
        parts.append(expressions.get(token, re.escape(token)))
        if token in ("{id}", "{split}"):  # A repeated field must match the same text.
            expressions[token] = f"(?P={token[1:-1]})"
    return "".join(parts)
