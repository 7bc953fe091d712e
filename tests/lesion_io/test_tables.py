"""CSV as people and spreadsheets save it, and as spreadsheets open it."""

import codecs
import csv
import io
import random

import pytest

from lesion_io import tables
from lesion_io.errors import DataError
from lesion_io.tables import Table, VerbatimCell, encode_rows, encode_table, parse_table


def has_id_heading(cells):
    return "id" in cells


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", tables.DELIMITERS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_delimiters_and_newlines_give_the_same_table(encoding, delimiter, newline):
    rows = [["id", "name", "size, mm"], ["a", "Müller", "-1,5"], ["b", '5" €', ""]]
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator=newline).writerows(rows)
    assert parse_table(buffer.getvalue().encode(encoding)) == Table(rows[0], rows[1:])


def test_mixed_utf_8_and_windows_1252_is_decoded():
    assert parse_table("a,b\nJosé,".encode() + "Müller\n".encode("cp1252")).rows == [["José", "Müller"]]


def test_duplicate_headings_and_surplus_cells_are_kept():
    expected = Table(["id", "note", "note", ""], [["a", " x", "y", "z"], ["b", "", "", ""]])
    assert parse_table(b"\nid,note,note\na, x,y,z\n,,\n\nb\n") == expected


def test_title_rows_are_skipped_and_cells_stripped():
    content = b'sep=;\nStudy 1, part 2\n\n id ; note\na; "x; y" \n'
    assert parse_table(content, is_header=has_id_heading, strip=True) == Table(["id", "note"], [["a", "x; y"]])
    assert parse_table(b"a,b\n", is_header=has_id_heading) == parse_table(b"") == Table([], [])


@pytest.mark.parametrize(
    "rows",
    [
        'b,"big,x\nc,nevus,x\nd,nevus,x\n',
        'b,"big,x\nc,"nevus",x\nd,nevus,x\n',
        'b,"big,x\nc,nevus,x\nd,5",x\n',
        'b,x,"\nc,x,"\n',  # Ditto marks.
        'b,"big\nc,nevus\nd,5"\n',
        'b,"big,x',
        'b,"big,x\n' + "c,nevus,x\n" * 20_000,
    ],
    ids=["unclosed", "next quote", "inch mark", "ditto", "short rows", "last row", "long"],
)
def test_stray_quote_is_rejected_with_its_line(rows, tmp_path):
    (path := tmp_path / "table.csv").write_text(f"Title\nid,diagnosis,site\na,nevus,x\n{rows}")
    with pytest.raises(DataError, match=r"table\.csv cannot be read: line 4 has a stray quote"):
        tables.read_table(path, is_header=has_id_heading)


def test_quotes_that_merge_no_rows_are_accepted():
    content = b'id,"clinical\nnote",site\na,"one, two\nthree, ""four"", five",x\nb,5" wide,y\n'
    rows = [["a", 'one, two\nthree, "four", five', "x"], ["b", '5" wide', "y"]]
    assert parse_table(content) == Table(["id", "clinical\nnote", "site"], rows)


def test_numbers_and_verbatim_cells_are_not_escaped():
    row = ["-1.5", "+2", "-1,5", -1e-9, None, VerbatimCell("+ve"), "=1+1", "-1+1", "a-b"]
    assert encode_rows([row]) == b"-1.5,+2,\"-1,5\",-1e-09,,+ve,'=1+1,'-1+1,a-b\n"


def test_text_round_trips_and_starts_no_formula_under_any_delimiter():
    rng = random.Random(0)
    texts = ["a;=1+1;b.jpg", *("".join(rng.choices("=+-@;,\t\r\n\"' aü", k=6)) for _ in range(1000))]
    headings = ["id", "file", *"abcdef"]
    for text in texts:
        content = encode_table(headings, [["x", text, *"123456"]])
        assert tables.unescape_cell(parse_table(content).rows[0][1]) == text
        for delimiter in ",;\t":
            rows = csv.reader(io.StringIO(content.decode(), newline=""), delimiter=delimiter)
            assert not any(cell.lstrip(" ").startswith(tuple("=+-@")) for row in rows for cell in row), text


def test_only_non_ascii_tables_get_a_byte_order_mark(tmp_path):
    assert encode_table(["name"], [["Miller"]]) == b"name\nMiller\n"
    assert encode_table(["name"], [["Müller"]]) == codecs.BOM_UTF8 + "name\nMüller\n".encode()
    rows = [{"file": "Müller.jpg", "=id": "caf\udce9.jpg"}]  # The second name is not UTF-8.
    tables.write_csv(tmp_path / "table.csv", rows)
    assert tables.read_csv(tmp_path / "table.csv") == rows
