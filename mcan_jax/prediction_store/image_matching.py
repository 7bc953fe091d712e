"""Finds the record of an image, which may have been moved, renamed or given new metadata."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath

from lesion_io.errors import DataError, UserError, get_suffix
from lesion_io.file_listing import IMAGE_SUFFIXES, get_stem
from lesion_io.images.input_image import InputImage
from mcan_jax.prediction_store.database import Database
from mcan_jax.prediction_store.output_kinds import COCO_FILE, LESION_TABLE_FILE, TABLE_FILE
from mcan_jax.prediction_store.record import CHANGED, MISSING, PRESENT, REVIEWED_STATUSES, Record, fold_name
from mcan_jax.prediction_store.record_queries import select_records

CHECKSUM_DIGITS = 8  # Appended to a name that a different image already has.
DEFAULT_NAME = "photo"
# An input may have thousands of identical files. This bounds the work for each.
MAX_DUPLICATES_CHECKED = 8


def get_output_name(image: InputImage, given_name: str | None) -> str:
    """Returns the name for the outputs of `image`. `given_name` keeps its directories if they are relative."""
    if image.path and (not given_name or given_name == str(image.path)):
        return get_stem(image.path)
    path = PurePosixPath((given_name or "").replace("\\", "/").replace("\0", "_"))
    stem = get_stem(path) if get_suffix(path) in IMAGE_SUFFIXES else path.name
    if not stem.strip("."):
        return DEFAULT_NAME
    is_inside = not path.is_absolute() and not any(part.startswith(".") or ":" in part for part in path.parts)
    is_under_export = path.parts[0].casefold() in (TABLE_FILE, LESION_TABLE_FILE, COCO_FILE)
    return (path.parent / stem).as_posix() if is_inside and not is_under_export else stem


def is_same_image(record: Record, image: InputImage) -> bool:
    """Returns whether `image` has the pixels of `record`, which must have a checksum."""
    if record.image_checksum == image.compute_checksum():
        return True
    return bool(record.image_identity) and record.image_identity == image.compute_identity()


class ImageMatcher:
    """Looks up records by an image's path, name and pixels, with a bounded number of indexed queries."""

    def __init__(self, directory: Path, database: Database) -> None:
        self._real_directory, self._database = os.path.realpath(directory), database

    def get_relative_path(self, path: Path) -> str:
        """Returns `path` as Record.image_path. A final symlink is kept, since it may be retargeted."""
        return os.path.relpath(Path(os.path.realpath(path.parent), path.name), self._real_directory)

    def get_image_path(self, record: Record) -> Path | None:
        return (
            Path(os.path.normpath(f"{self._real_directory}/{record.image_path}")) if record.image_path else None
        )

    def find_record(self, image: InputImage, name: str) -> Record | None:
        """Returns the record of `image`, whose outputs would be called `name`, or None if it is new."""
        at_path = self.list_records_at(image.path) if image.path else []
        for record in at_path:
            if record.image_status == PRESENT and record.image_signature == image.stat_signature:
                return record
        for record in at_path:
            if is_same_image(record, image):
                return record
        choices = list_name_choices(image.compute_checksum(), name)
        for record in self._select("folded_name IN (?, ?)", *map(fold_name, choices)):
            if is_same_image(record, image) if record.image_checksum else _matches_imported_row(record, image):
                return record

        duplicates = self._list_duplicates(image.compute_checksum(), image.compute_identity())
        if not image.name:
            return duplicates[0] if duplicates else None
        for each in duplicates:  # An open file has its path as its name, but no image_path.
            has_two_paths = each.image_path and image.path
            if not has_two_paths and Path(each.file).absolute() == Path(image.name).absolute():
                return each
        # A duplicate that is still in place is a copy, and keeps its own record.
        moved = [each for each in duplicates if not each.file or self._is_image_lost(each)]
        file_name = PurePath(image.name).name
        return max(moved, key=lambda each: (PurePath(each.file).name == file_name, each.id), default=None)

    def list_records_at(self, path: Path) -> list[Record]:
        return self._select("image_path = ?", self.get_relative_path(path))

    def list_free_names(self, image_checksum: str, name: str) -> list[str]:
        choices = list_name_choices(image_checksum, name)
        taken = self._select("folded_name IN (?, ?)", *map(fold_name, choices))
        return [each for each in choices if all(fold_name(each) != fold_name(other.name) for other in taken)]

    def find_reviewed_duplicate(self, image: InputImage) -> Record | None:
        condition = f"image_identity = ? AND status IN {REVIEWED_STATUSES} ORDER BY id DESC LIMIT 1"
        return next(iter(self._select(condition, image.compute_identity())), None)

    def find_present_duplicate(self, record: Record) -> Record | None:
        """Returns another record of the same pixels, whose file is still in place."""
        duplicates = self.list_present_records(record.image_checksum, record.image_identity)
        return next(
            (each for each in duplicates if each.id != record.id and each.is_removed == record.is_removed), None
        )

    def list_present_records(self, checksum: str, identity: str) -> Iterator[Record]:
        """Yields records whose image has `checksum` or `identity`, and is still in place."""
        return itertools.filterfalse(self._is_image_lost, self._list_duplicates(checksum, identity, [PRESENT]))

    def locate_image(self, record: Record) -> tuple[InputImage | None, str]:
        """Returns the file of `record` and PRESENT, the file at its path and CHANGED, or None and MISSING."""
        stored_path = self.get_image_path(record)
        image = InputImage(stored_path) if stored_path else None
        if image and image.stat_signature:
            if image.stat_signature == record.image_signature:
                return image, record.image_status
            return image, PRESENT if _is_readable_match(record, image) else CHANGED
        if not record.image_checksum and record.image_status == CHANGED:
            return None, CHANGED
        # The prediction directory itself may have moved, or the record may come from a CSV row.
        for path in (Path(record.file), Path(self._real_directory).parent / record.file):
            image = InputImage(path)
            is_unclaimed = image.stat_signature and all(
                each.is_image_lost for each in self.list_records_at(path)
            )
            if is_unclaimed and _is_readable_match(record, image):
                return image, PRESENT
        return None, MISSING

    def _is_image_lost(self, record: Record) -> bool:
        return bool(record.image_status) and self.locate_image(record)[1] != PRESENT

    def _list_duplicates(self, checksum: str, identity: str, statuses: list[str] | None = None) -> list[Record]:
        records: dict[int, Record] = {}
        with self._database.read() as connection:
            for column, value in (("image_identity", identity), ("image_checksum", checksum)):
                condition = f"{column} = ? AND image_status = ? ORDER BY id DESC LIMIT {MAX_DUPLICATES_CHECKED}"
                for status in (statuses or [PRESENT, MISSING, CHANGED, ""]) if value else []:
                    records |= {each.id: each for each in select_records(connection, condition, value, status)}
        return list(records.values())

    def _select(self, condition: str, *parameters: object) -> list[Record]:
        with self._database.read() as connection:
            return select_records(connection, condition, *parameters)


def list_name_choices(image_checksum: str, name: str) -> tuple[str, str]:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parent.parts:
        raise UserError(
            f"The name {name} is outside the prediction directory. Use a relative name without '..'."
        )
    return name, f"{name}-{image_checksum[:CHECKSUM_DIGITS]}"


def has_checksum_suffix(record_name: str, name: str) -> bool:
    """Returns whether `record_name` is the second of the choices for `name`."""
    return fold_name(record_name[:-CHECKSUM_DIGITS]) == fold_name(f"{name}-")


def _is_readable_match(record: Record, image: InputImage) -> bool:
    try:
        return is_same_image(record, image) if record.image_checksum else _has_same_size(record, image)
    except DataError:
        return False


def _matches_imported_row(record: Record, image: InputImage) -> bool:
    """A CSV row has no checksum. It has the image's size, and its path from some working directory."""
    if (
        not record.file
        or record.image_status == CHANGED
        or PurePath(record.file).name != PurePath(image.name).name
    ):
        return False
    named = InputImage(record.file)
    if named.stat_signature and named.compute_checksum() != image.compute_checksum():
        return False
    return _has_same_size(record, image)


def _has_same_size(record: Record, image: InputImage) -> bool:
    return not record.width or image.decode_resized(1)[1] == (record.height, record.width)
