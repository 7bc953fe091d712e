"""Reads a user's CSV file that has one row per image."""

import collections
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from lesion_io import tables
from lesion_io.duplicates import matching
from lesion_io.errors import DataError
from lesion_io.file_listing import IMAGE_SUFFIXES

# Heading patterns are in order of preference, and are matched without case, spaces or punctuation.
ID_SUFFIX_PATTERN = "(ids?|no|nr|num|number|code|key|identifier|ref|uid|uuid|name)?"
COMMON_IMAGE_HEADINGS = ("imageid", "isicid", "imagename", "image", "filename", "file", "id")
IMAGE_HEADINGS = (
    *COMMON_IMAGE_HEADINGS,
    f"(image|img|photo|picture|file|isic)s?(file)?(path|{ID_SUFFIX_PATTERN})",
    "path",
    "name",
)
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null")


class TableColumn(NamedTuple):
    heading: str
    cells: list[str]


def read_column(path: Path, heading: str, ids: Collection[str]) -> dict[str, str]:
    """Reads one column of a table for some images.

    Args:
        path: A CSV file with a column of image ids or file names.
        heading: The heading of the column to read, in any case and with any spaces or punctuation.
        ids: The ids of the images.

    Returns:
        The cell of each id that has a row. A missing value, such as NA, is an empty string.

    Raises:
        DataError: If the file lacks either column, or gives an image two values.

    Example:
        >>> read_column(Path("diagnoses.csv"), "diagnosis", ["a", "b", "unlisted"])
        {'a': 'melanoma', 'b': ''}
    """
    heading = unicodedata.normalize("NFC", heading).strip()

    def find_requested(columns: list[TableColumn]) -> list[TableColumn]:
        exact = [column for column in columns if column.heading == heading]
        return exact or find_columns(columns, [re.escape(_normalize_heading(heading) or heading)])

    columns = read_columns(
        path, is_header=lambda columns: bool(find_columns(columns, IMAGE_HEADINGS) and find_requested(columns))
    )
    if not columns:
        raise DataError(_describe_missing_column(path, heading))
    column, *others = find_requested(columns)
    if any(other.cells != column.cells for other in others):
        raise DataError(f"{path} has several columns named '{heading}'. Rename all but one.")
    values = {}
    for id, rows in find_rows(ids, select_image_column(columns, ids)).items():
        cells = [column.cells[row] for row in rows if column.cells[row].casefold() not in MISSING_VALUES]
        if len(set(map(str.casefold, cells))) > 1:
            raise DataError(f"{path} gives {id} more than one '{column.heading}'. Keep one of its rows.")
        values[id] = " ".join(cells[0].split()) if cells else ""
    return values


def read_columns(path: Path, *, is_header: Callable[[list[TableColumn]], bool]) -> list[TableColumn]:
    """Returns the columns below the first row that passes `is_header`, or none if no row does."""

    def to_columns(headings: Sequence[str], rows: Sequence[Sequence[str]] = ()) -> list[TableColumn]:
        columns = [
            [unicodedata.normalize("NFC", cell) for cell in cells]
            for cells in zip(headings, *rows, strict=True)
        ]
        return [TableColumn(heading, cells) for heading, *cells in columns]

    table = tables.read_table(path, is_header=lambda headings: is_header(to_columns(headings)), strip=True)
    return to_columns(table.headings, table.rows)


def find_columns(columns: Sequence[TableColumn], patterns: Sequence[str]) -> list[TableColumn]:
    """Returns the columns whose headings match `patterns`, in the order of the patterns."""
    return [
        column
        for pattern in patterns
        for column in columns
        if re.fullmatch(pattern, _normalize_heading(column.heading))
    ]


def select_image_column(
    columns: Sequence[TableColumn], ids: Collection[str], patterns: Sequence[str] = IMAGE_HEADINGS
) -> TableColumn:
    """Returns the column that contains the most `ids`, since a column named "id" may only number the rows."""
    return max(find_columns(columns, patterns), key=lambda column: len(find_rows(ids, column)))


def find_rows(ids: Collection[str], image_column: TableColumn) -> dict[str, list[int]]:
    """Returns the row indices of each id that has any. A Roboflow variant falls back to its original's rows."""
    rows, id_set = collections.defaultdict(list), set(ids)
    for index, name in enumerate(image_column.cells):
        path = PureWindowsPath(name)  # It accepts both slashes.
        has_suffix = path.name not in id_set and path.suffix.lower() in IMAGE_SUFFIXES
        if name in id_set:
            rows[name].append(index)
        elif name:
            rows[path.stem if has_suffix else path.name].append(index)
    return {id: indices for id in ids if (indices := rows.get(id) or rows.get(matching.get_original_name(id)))}


def _describe_missing_column(path: Path, heading: str) -> str:
    columns = read_columns(
        path, is_header=lambda columns: len(columns) > 1 and bool(find_columns(columns, IMAGE_HEADINGS))
    )
    if not columns:
        return f"{path} needs a header with the columns image_id and {heading}."
    headings = ", ".join(column.heading for column in columns if column.heading)
    return f"{path} has no column '{heading}'. Choose from: {headings}."


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()
