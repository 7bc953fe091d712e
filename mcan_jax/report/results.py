"""The objects that `evaluate` and `compare` return. They print as text, and render as HTML in a notebook."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lesion_io import tables
from lesion_io.errors import UserError
from mcan_jax.evaluation import saved_masks
from mcan_jax.evaluation.case_selection import select_cases
from mcan_jax.evaluation.clicks import CLICK_COLUMN_PREFIXES
from mcan_jax.evaluation.comparison import ComparisonBlock
from mcan_jax.evaluation.metrics import METRIC_HEADINGS
from mcan_jax.evaluation.plans import EvaluationPlan
from mcan_jax.evaluation.runner import EvaluationOptions, run_evaluation
from mcan_jax.evaluation.summary import PER_IMAGE_FILE, EvaluationSummary
from mcan_jax.report import charts, comparison_figure, comparison_tables, page, summary_text
from mcan_jax.report.table_formats import ReportTable, TableSection, escape_html, format_html, format_markdown


@dataclasses.dataclass(frozen=True, repr=False)
class EvaluationResult:
    """The result of `mcan_jax.evaluate`. Each key of metrics.json is also an attribute.

    Attributes:
        per_image: The mean of each metric over images, such as "iou" and "dice". This is the primary protocol.
        pooled: The metrics of one confusion matrix of all pixels.
        intervals: The 95 % interval of each metric, under "per_image" and "pooled".
        count: The number of scored images.
        by: The same for each group of images, as in by["diagnosis"]["melanoma"]["per_image"]["iou"].
        overlap: The ids of the images that the model was trained on, or None if that is unknown.
        clicks: With `clicks=N`, the mean `iou` after 0 to N clicks and the mean `clicks_to_target`. Else None.
        summary: The content of metrics.json. With several processes, it is empty in all but the main one.
        folder: The output directory.
        has_masks: Whether the masks were saved to its masks/ subdirectory.
    """

    summary: EvaluationSummary
    folder: Path
    has_masks: bool = False

    @property
    def images(self) -> list[dict[str, Any]]:
        """The rows of per_image.csv, with the metrics as floats."""
        rows = tables.read_csv(self.folder / PER_IMAGE_FILE)
        metrics = [
            name for name in rows[0] if name in METRIC_HEADINGS or name.startswith(CLICK_COLUMN_PREFIXES)
        ]
        return [{**row, **{name: float(row[name]) for name in metrics}} for row in rows]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("summary", ()):
            raise AttributeError(f"EvaluationResult has no attribute '{name}'")
        return self.summary[name]

    def __repr__(self) -> str:
        if not self.summary:
            return ""
        footer = f"Written to {self.folder}, with {page.REPORT_FILE}"
        if self.has_masks:
            footer += f", {saved_masks.MASK_DIRECTORY}/ and thumbnails in {saved_masks.THUMBNAIL_ARCHIVE}"
        return f"{summary_text.format_summary(self.summary)}\n{footer}"

    def _repr_html_(self) -> str:
        summary = self.summary
        rows = [
            [protocol, *(f"{values[name]:.4f}" if name in values else "" for name in METRIC_HEADINGS)]
            for protocol, values in (("per_image", summary["per_image"]), ("pooled", summary["pooled"]))
        ]
        caption = f"{summary_text.format_data_label(summary)}; {summary_text.describe_model(summary)}"
        cells_by_caption = {caption: [["", *METRIC_HEADINGS.values()], *rows]}
        for column, groups in summary_text.get_breakdowns(summary).items():
            caption = f"By {column}: means per image, with 95 % intervals"
            cells_by_caption[caption] = summary_text.build_group_table("", groups)
        if summary["clicks"]:
            cells_by_caption["After simulated clicks"] = summary_text.build_click_table(summary)
        html_tables = [
            format_html(ReportTable(caption, headings, [TableSection("", body)]))
            for caption, (headings, *body) in cells_by_caption.items()
        ]
        return "".join([*html_tables, _format_paragraphs(summary_text.list_notes(summary))])


@dataclasses.dataclass(frozen=True, repr=False)
class ComparisonResult:
    """The result of `mcan_jax.compare` and `mcan_jax.ablate`. It prints as Markdown.

    Attributes:
        rows: One dict per method and dataset, with the columns of comparison.csv.
        folder: The output directory.
        tables: The tables of comparison.md.
        figures: The PDF and PNG files that show single cases.
        notes: How the figures' cases were selected, or why there is no figure.
    """

    rows: list[dict[str, Any]]
    folder: Path
    tables: list[ReportTable]
    figures: list[Path]
    notes: list[str]

    def __repr__(self) -> str:
        footer = "\n".join([*self.notes, f"Written to {self.folder}"])
        return "\n\n".join([*map(format_markdown, self.tables), footer])

    def _repr_html_(self) -> str:
        urls = [
            charts.encode_data_url(path.read_bytes(), "image/png")
            for path in self.figures
            if path.suffix == ".png"
        ]
        images = [f'<img src="{url}" alt="Images and masks" style="max-height: 45rem">' for url in urls]
        return "".join([*map(format_html, self.tables), *images, _format_paragraphs(self.notes)])


def report_evaluation(plan: EvaluationPlan, options: EvaluationOptions) -> EvaluationResult:
    """Runs `plan`, and writes its result files and report."""
    output = run_evaluation(plan, options)
    if output.summary:
        page.write_report(plan, output)
    return EvaluationResult(output.summary, output.directory, options.save_masks)


def report_comparison(
    blocks: Sequence[ComparisonBlock], output_directory: Path, *, cases: str | Sequence[str] | None
) -> ComparisonResult:
    """Writes the tables and figures of `blocks`. If `cases` is given, a missing figure is an error."""
    selections = select_cases(blocks, cases)
    report_tables = comparison_tables.write_tables(output_directory, blocks)
    figures, notes = comparison_figure.write_figures(output_directory, blocks, selections)
    if cases and not figures:
        raise UserError(f"{' '.join(notes)} The tables are in {output_directory}.")
    rows = comparison_tables.build_csv_rows(blocks)
    return ComparisonResult(rows, output_directory, report_tables, figures, notes)


def _format_paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{escape_html(line)}</p>" for line in lines)
