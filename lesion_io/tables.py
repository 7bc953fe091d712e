"""Reads CSV as people and spreadsheets save it, and writes CSV that a spreadsheet opens without running it."""

import codecs
import contextlib
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lesion_io.errors import DataError, wrap_read_errors
from lesion_io.filesystem import write_atomic, write_text_atomic

DELIMITERS = ",;\t|"
# A spreadsheet that splits on semicolons or tabs ignores quotes in mid-field, so a cell can also start there.
# The look-ahead skips apostrophes, so that text which starts with one survives the round trip.
CELL_START, FORMULA_AHEAD = r"(?:^|(?<=[;\t\r\n]))", r"(?=[ \"']*+[=+\-@\t\r])"
FORMULA_START = re.compile(CELL_START + FORMULA_AHEAD)
ESCAPED_FORMULA_START = re.compile(f"{CELL_START}'{FORMULA_AHEAD}")
SIGNED_NUMBER = re.compile(r"[+-]\d+([.,]\d+)?([eE][+-]?\d+)?")
NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')
# Maps each byte that "surrogateescape" could not decode as UTF-8 to its Windows-1252 character.
WINDOWS_1252_FALLBACK = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", errors="surrogateescape") for byte in range(128, 256)
}


class Table(NamedTuple):
    """The cells of a CSV file. Headings may repeat or be empty, and every row has one cell per heading."""

    headings: list[str]
    rows: list[list[str]]


class VerbatimCell(str):
    """A cell that is written without formula escaping, because the user typed it into the same file."""


def read_csv(path: Path) -> list[dict[str, str]]:
    """Returns the rows that `write_csv` wrote to `path`, as strings, even if a spreadsheet saved them again."""
    table = read_table(path)
    headings = list(map(unescape_cell, table.headings))
    return [dict(zip(headings, map(unescape_cell, row), strict=True)) for row in table.rows]


def read_table(
    path: Path, *, is_header: Callable[[list[str]], bool] | None = None, strip: bool = False
) -> Table:
    """Applies `parse_table` to the file at `path`. A `DataError` names the file."""
    with wrap_read_errors(path):
        return parse_table(path.read_bytes(), is_header=is_header, strip=strip)


def parse_table(
    content: bytes, *, is_header: Callable[[list[str]], bool] | None = None, strip: bool = False
) -> Table:
    """Parses CSV in UTF-8, UTF-16 or Windows-1252, with any of `DELIMITERS`.

    Args:
        content: The bytes of the file.
        is_header: Selects the header, so that title rows are skipped. By default it is the first row.
        strip: Whether to remove the whitespace around cells.

    Returns:
        The table without its blank rows. Cells are not unescaped. It is empty if there is no header.

    Raises:
        DataError: If a stray quote would merge rows. The message has the line number.

    Example:
        >>> parse_table(b"Study 1\\nid;size\\na;1,5\\n", is_header=lambda cells: "id" in cells)
        Table(headings=['id', 'size'], rows=[['a', '1,5']])
    """
    lines = io.StringIO(_decode_text(content), newline="").readlines()
    header = _find_header(lines, is_header, strip=strip)
    if not header:
        return Table([], [])
    headings, *rows = _parse_rows(lines, header, strip=strip)
    width = max(map(len, [headings, *rows]))
    for row in (headings, *rows):
        row += [""] * (width - len(row))
    return Table(headings, rows)


def unescape_cell(cell: str) -> str:
    """Removes the apostrophes that `encode_rows` inserts before formulas."""
    return ESCAPED_FORMULA_START.sub("", cell) if "'" in cell else cell


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes `rows` atomically, under the keys of the first one."""
    write_atomic(path, encode_csv(list(rows[0]), rows))


def encode_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Applies `encode_table` to mappings, whose values must be in the order of `columns`."""
    return encode_table(columns, (row.values() for row in rows))


def encode_table(headings: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """Encodes a whole CSV file as UTF-8.

    Excel needs a byte-order mark to recognize UTF-8, but a plain `csv.DictReader` takes it for a part of the
    first heading. So only a file that is not ASCII gets one.
    """
    content = encode_rows([headings]) + encode_rows(rows)
    return content if content.isascii() else codecs.BOM_UTF8 + content


def encode_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    """Encodes CSV lines as UTF-8 with no byte-order mark. None is an empty cell, and formulas are escaped."""
    return "".join(f"{','.join(map(_format_cell, row))}\n" for row in rows).encode(errors="surrogateescape")


def write_json(path: Path, value: Any) -> None:
    """Writes `value` atomically as indented JSON."""
    write_text_atomic(path, f"{json.dumps(value, indent=2, ensure_ascii=False)}\n")


def _format_cell(value: Any) -> str:
    if not isinstance(value, str):
        text = "" if value is None else str(value)
    elif isinstance(value, VerbatimCell) or SIGNED_NUMBER.fullmatch(value):
        text = value
    else:
        text = FORMULA_START.sub("'", value)
    # csv.writer cannot quote semicolons and tabs, on which LibreOffice also splits by default.
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text


def _decode_text(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    text = content.decode("utf-8-sig", errors="surrogateescape")
    # The fallback is per byte, because release 0.3.0 mixed both encodings in one file. After a byte-order
    # mark, an invalid byte belongs to a file name that is not UTF-8.
    return text if content.startswith(codecs.BOM_UTF8) else text.translate(WINDOWS_1252_FALLBACK)


class _Header(NamedTuple):
    delimiter: str
    line_index: int
    column_count: int


def _find_header(
    lines: list[str], is_header: Callable[[list[str]], bool] | None, *, strip: bool
) -> _Header | None:
    """Returns the first row that passes `is_header`, under the delimiter that gives it the most columns."""
    candidates = []
    for delimiter in DELIMITERS:
        reader, line_index = csv.reader(lines, delimiter=delimiter, skipinitialspace=strip), 0
        with contextlib.suppress(csv.Error):  # A cell exceeds the size limit under this delimiter.
            for cells in reader:
                if any(cells) and (not is_header or is_header([cell.strip() for cell in cells])):
                    candidates.append(_Header(delimiter, line_index, len(cells)))
                    break
                line_index = reader.line_num
    return max(candidates, key=lambda header: (header.column_count, -header.line_index), default=None)


def _parse_rows(lines: list[str], header: _Header, *, strip: bool) -> Iterator[list[str]]:
    """Yields the rows that are not blank, starting with `header`."""
    lines = [*lines[header.line_index :], "\n"]  # With this line, every unclosed quote spans several lines.
    reader, start = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=strip), 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:
                _check_multiline_row(lines[start : reader.line_num], header, strip=strip)
            start = reader.line_num
            if any(row := [cell.strip() for cell in cells] if strip else cells) or start == 1:
                yield row
    except csv.Error:
        raise DataError(
            f'line {header.line_index + start + 1} has a stray quote (") that would merge rows, or a cell of '
            f"over {csv.field_size_limit():,} characters; remove the quote, or the line break inside it"
        ) from None


def _check_multiline_row(lines: list[str], header: _Header, *, strip: bool) -> None:
    """Raises `csv.Error` unless `lines` are one row with a line break in a properly quoted cell."""
    list(csv.reader(lines, delimiter=header.delimiter, skipinitialspace=strip, strict=True))
    # A later stray quote, as in 5", can close the first. Then the lines still look like rows: two are
    # complete, or three or more all have the same number of cells.
    delimiter_counts = [line.count(header.delimiter) for line in lines]
    complete_count = delimiter_counts.count(header.column_count - 1)
    if complete_count > 1 or (len(lines) > 2 and min(delimiter_counts) == max(delimiter_counts)):
        raise csv.Error
