"""Formats a table as Markdown, LaTeX or HTML. All cell text is escaped, because it may be user input."""

import html
import itertools
from typing import NamedTuple

LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, [ and * would be parsed as arguments of the preceding \\.
    "]": "{]}",
    "*": "{*}",
    "×": r"$\times$",
    "−": "$-$",
    "≤": r"$\leq$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "§": r"\S{}",
}
MARKDOWN_ESCAPES = {character: f"\\{character}" for character in "\\`*_|$~[#"} | {
    "<": "&lt;",
    ">": "&gt;",
    "&": "&amp;",
}


class BoldText(str):
    """Cell text that is set in bold."""


class TableSection(NamedTuple):
    title: str  # If non-empty, a row above `rows`.
    rows: list[list[str]]


class ReportTable(NamedTuple):
    caption: str
    headings: list[str]
    sections: list[TableSection]
    name: str = ""  # The end of its LaTeX label.
    column_groups: tuple[str, ...] = ()  # If given, a title for each column. Equal neighbors share theirs.

    @property
    def full_headings(self) -> list[str]:
        """The headings with their groups' titles, for a format that has one header row."""
        pairs = itertools.zip_longest(self.column_groups, self.headings)
        return [f"{group}: {heading}" if group else heading for group, heading in pairs]


def format_markdown(table: ReportTable) -> str:
    def format_cell(text: str) -> str:
        escaped = _escape_text(text, MARKDOWN_ESCAPES)
        return f"**{escaped}**" if isinstance(text, BoldText) else escaped

    def format_row(cells: list[str]) -> str:
        return f"| {' | '.join(map(format_cell, cells))} |"

    header = format_row(table.full_headings)
    lines = [format_cell(table.caption), "", header, "|---" * len(table.headings) + "|"]
    for title, rows in table.sections:
        if title:
            lines.append(f"| *{format_cell(title)}* |" + " |" * (len(table.headings) - 1))
        lines += map(format_row, rows)
    return "\n".join(lines)


def format_latex(table: ReportTable, *, label_prefix: str) -> str:
    """Returns a float whose label is `label_prefix` and `table.name`, which must need no escaping."""

    def format_cell(text: str) -> str:
        escaped = _escape_text(text, LATEX_ESCAPES)
        return rf"\textbf{{{escaped}}}" if isinstance(text, BoldText) else escaped

    def format_row(cells: list[str]) -> str:
        return rf"{' & '.join(map(format_cell, cells))} \\"

    titles, rules, start = [], [], 1
    for title, columns in itertools.groupby(table.column_groups):
        count = len(list(columns))
        titles.append(rf"\multicolumn{{{count}}}{{c}}{{{format_cell(title)}}}")
        if title:
            rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
        start += count
    group_header = [rf"{' & '.join(titles)} \\", " ".join(rules)] if titles else []
    body = []
    for title, rows in table.sections:
        body.append(r"\midrule")
        if title:
            body.append(rf"\multicolumn{{{len(table.headings)}}}{{l}}{{\textit{{{format_cell(title)}}}}} \\")
        body += map(format_row, rows)
    return "\n".join(
        [
            r"\begin{table}\centering",
            rf"\caption{{{format_cell(table.caption)}}}",
            rf"\label{{{label_prefix}{table.name}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}",
            *(r"\toprule", *group_header, format_row(table.headings), *body, r"\bottomrule"),
            r"\end{tabular}}",
            "\\end{table}\n",
        ]
    )


def format_html(table: ReportTable) -> str:
    def format_cell(text: str) -> str:
        return f"<b>{escape_html(text)}</b>" if isinstance(text, BoldText) else escape_html(text)

    def format_row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{format_cell(text)}</{tag}>" for text in cells) + "</tr>"

    lines = [format_row("th", table.full_headings)]
    for title, rows in table.sections:
        if title:
            attributes = f'colspan="{len(table.headings)}" style="text-align: left"'
            lines.append(f"<tr><th {attributes}>{format_cell(title)}</th></tr>")
        lines += (format_row("td", cells) for cells in rows)
    return f"<table><caption>{format_cell(table.caption)}</caption>{''.join(lines)}</table>"


def escape_html(text: str) -> str:
    """Also wraps each $ in its own element, so that a notebook does not typeset $...$ as a formula."""
    return html.escape(text).replace("$", "<span>$</span>")


def _escape_text(text: str, escapes: dict[str, str]) -> str:
    return " ".join(text.split()).translate(str.maketrans(escapes))
