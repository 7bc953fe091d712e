"""Recognizes archives and annotation formats that are not read, so that a message can name them."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lesion_io import file_listing, tables
from lesion_io.errors import DataError

MAX_INSPECTED_FILE_COUNT = 20  # Per suffix, those with the shortest paths.
TABLE_SAMPLE_BYTES = 2**16
RUN_LENGTH_HEADING = re.compile(r"encoded_?pixels|.*(?<![a-z])rle(?![a-z]).*|run[_ -]?lengths?", re.IGNORECASE)
RUN_LENGTH_CELL = re.compile(r"\d+ \d+( \d+ \d+){2,}")


def check_annotation_format(path: Path) -> None:
    """Raises a DataError that names the format, if the file `path` or a file below it is in a known one."""
    for suffix, identify_format in ((".json", _identify_json_format), (".csv", _identify_table_format)):
        if path.is_dir():
            listed = file_listing.list_directory_images(path, suffixes=[suffix])
            files = sorted((Path(file.path) for file in listed), key=lambda file: len(file.parts))
        else:
            files = [path] if path.suffix.lower() == suffix else []
        for file in files[:MAX_INSPECTED_FILE_COUNT]:
            try:
                description = identify_format(file)
            except OSError, ValueError, RecursionError, DataError:
                continue
            if description:
                raise DataError(
                    f"{file} is {description}, which is not supported. Convert it to one PNG mask per image."
                )


def describe_archives(source: Path) -> list[str]:
    """Returns a warning about the archives below `source`, or nothing if there are none."""
    archives = file_listing.list_archives(source)
    if not archives:
        return []
    return [f"Skipping {len(archives)} archives, such as {archives[0]}. Extract them to use their files."]


@contextlib.contextmanager
def report_archives(source: Path) -> Iterator[None]:
    """Adds `describe_archives` to a DataError, since the missing files may be in an archive."""
    try:
        yield
    except DataError as error:
        raise type(error)("\n".join([str(error), *describe_archives(source)])) from None


def _identify_json_format(path: Path) -> str:
    def has_keys(value: Any, *keys: str) -> bool:
        return isinstance(value, dict) and all(key in value for key in keys)

    document = json.loads(path.read_bytes())
    first_item = document[0] if isinstance(document, list) and document else None
    if has_keys(document, "size", "objects"):
        return "an annotation in Supervisely's format"
    if has_keys(first_item, "image_id", "segmentation") or has_keys(first_item, "image_id", "bbox"):
        return "a COCO result list"
    if has_keys(first_item, "data", "annotations"):
        return "a task list in Label Studio's own JSON format"
    return ""


def _identify_table_format(path: Path) -> str:
    with path.open("rb") as file:
        sample = file.read(TABLE_SAMPLE_BYTES).replace(b'"', b"")  # The sample may end inside a quoted cell.
    table = tables.parse_table(sample, strip=True)
    has_heading = any(map(RUN_LENGTH_HEADING.fullmatch, table.headings))
    has_runs = any(RUN_LENGTH_CELL.fullmatch(cell) for row in table.rows for cell in row)
    return "a table of run-length encoded masks" if has_heading or has_runs else ""
