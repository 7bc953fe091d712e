"""Builds the tables of a comparison, and writes them as Markdown, LaTeX, CSV and a bar chart."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lesion_io import filesystem, tables
from mcan_jax.evaluation.comparison import TESTED_METRIC, ComparisonBlock, ComparisonRow
from mcan_jax.evaluation.metrics import METRIC_HEADINGS
from mcan_jax.evaluation.statistics import BOOTSTRAP_DESCRIPTION, Estimate
from mcan_jax.report import charts
from mcan_jax.report.table_formats import BoldText, ReportTable, TableSection, format_latex, format_markdown

CellFormatter = Callable[[ComparisonRow, ComparisonBlock], str]
DECIMALS = 3
MINIMIZED_METRICS = ("failed", "hd95")
SIDE_BY_SIDE_METRICS = ("iou", "dice", "hd95")
FOOTNOTES = {
    "†": "Some or all of these images selected its checkpoint or settings, which biases its scores upward.",
    "‡": "It was trained on some or all of these images.",
    "§": "Its masks were resized to the ground truth's size.",
}


def write_tables(output_directory: Path, blocks: Sequence[ComparisonBlock]) -> list[ReportTable]:
    """Writes comparison.md, .tex, .csv, .png and .svg. Returns the tables."""
    rows = _list_rows(blocks)
    report_tables = [_build_per_image_table(blocks), _build_pooled_table(blocks)]
    if any(row.parameter_count for row in rows):
        report_tables.append(_build_model_table(blocks))
    if any(row.differences for row in rows):
        report_tables.append(_build_difference_table(blocks))
    if len(blocks) > 1:
        report_tables.append(_build_side_by_side_table(blocks))
    chart = charts.plot_bar_panels(
        {
            block.data_label: {format_method_name(row): row.per_image["iou"] for row in block.rows}
            for block in blocks
        },
        xlabel="Mean IoU per image, with its 95 % interval",
        footnote=format_footnotes(rows),
    )
    markdown = "\n\n".join(map(format_markdown, report_tables)) + "\n"
    # The directory's name keeps the labels of two comparisons in one paper distinct.
    label_prefix = f"tab:{re.sub(r'[^A-Za-z0-9]+', '-', output_directory.resolve().name)}:"
    latex_tables = (format_latex(table, label_prefix=label_prefix) for table in report_tables)
    latex = "\n".join(["% Requires the booktabs and graphicx packages.", *latex_tables])
    output_directory.mkdir(parents=True, exist_ok=True)
    filesystem.write_text_atomic(output_directory / "comparison.md", markdown)
    filesystem.write_text_atomic(output_directory / "comparison.tex", latex)
    tables.write_csv(output_directory / "comparison.csv", build_csv_rows(blocks))
    for format in ("png", "svg"):
        filesystem.write_atomic(output_directory / f"comparison.{format}", charts.encode_figure(chart, format))
    return report_tables


def build_csv_rows(blocks: Sequence[ComparisonBlock]) -> list[dict[str, Any]]:
    """Returns the rows of comparison.csv."""
    return [_build_csv_row(row, block) for block in blocks for row in block.rows]


def format_method_name(row: ComparisonRow) -> str:
    """Returns the method's name with its footnote symbols."""
    return f"{row.method.name} {''.join(_list_footnote_symbols(row))}".strip()


def format_footnotes(rows: Sequence[ComparisonRow]) -> str:
    """Returns the footnotes for the symbols that `rows` use."""
    symbols = {symbol for row in rows for symbol in _list_footnote_symbols(row)}
    return " ".join(f"{symbol} {text}" for symbol, text in FOOTNOTES.items() if symbol in symbols)


def _list_footnote_symbols(row: ComparisonRow) -> list[str]:
    counts = row.validation_leak_count, row.training_leak_count, row.resized_count
    return [symbol for symbol, count in zip(FOOTNOTES, counts, strict=True) if count]


def _list_rows(blocks: Sequence[ComparisonBlock]) -> list[ComparisonRow]:
    return [row for block in blocks for row in block.rows]


def _build_table(
    name: str, caption: str, blocks: Sequence[ComparisonBlock], columns: dict[str, CellFormatter]
) -> ReportTable:
    """A single dataset is named in the caption. Several are named in section titles."""
    sections = [
        TableSection(
            block.data_label if len(blocks) > 1 else "",
            [
                [format_method_name(row), *(format_cell(row, block) for format_cell in columns.values())]
                for row in block.rows
            ],
        )
        for block in blocks
    ]
    data_label = blocks[0].data_label if len(blocks) == 1 else f"On {len(blocks)} datasets"
    caption = f"{data_label}: {caption} {format_footnotes(_list_rows(blocks))}".strip()
    return ReportTable(caption, ["Model", *columns], sections, name)


def _format_mean(name: str, row: ComparisonRow, block: ComparisonBlock) -> str:
    estimate = row.per_image[name]
    text = _format_estimate(estimate) if name == "iou" else f"{estimate.value:.{DECIMALS}f}"
    return BoldText(text) if name in _list_best_metrics(row, block) else text


def _build_side_by_side_table(blocks: Sequence[ComparisonBlock]) -> ReportTable:
    """Returns one row per method, and a group of columns per dataset."""
    headings = [*(METRIC_HEADINGS[name] for name in SIDE_BY_SIDE_METRICS), "p"]
    cells_by_method: dict[str, list[str]] = {
        row.method.name: [""] * (len(blocks) * len(headings)) for row in _list_rows(blocks)
    }
    for index, block in enumerate(blocks):
        for row in block.rows:
            iou, *others = (_format_mean(name, row, block) for name in SIDE_BY_SIDE_METRICS)
            iou = type(iou)(f"{iou} {''.join(_list_footnote_symbols(row))}".strip())  # Keeps it bold.
            start = index * len(headings)
            cells_by_method[row.method.name][start : start + len(headings)] = (
                iou,
                *others,
                _format_p_value(row.p_value),
            )
    caption = (
        "Means per image on each dataset, with the 95 % interval of IoU. The best is in bold. p: two-sided "
        "Wilcoxon signed-rank test of each image's IoU against the dataset's first row, with Holm's "
        f"correction. {format_footnotes(_list_rows(blocks))}"
    )
    return ReportTable(
        caption.strip(),
        ["Model", *headings * len(blocks)],
        [TableSection("", [[name, *cells] for name, cells in cells_by_method.items()])],
        "datasets",
        column_groups=("", *(block.data_label for block in blocks for _ in headings)),
    )


def _build_per_image_table(blocks: Sequence[ComparisonBlock]) -> ReportTable:
    columns: dict[str, CellFormatter] = {
        heading: functools.partial(_format_mean, name) for name, heading in METRIC_HEADINGS.items()
    }
    caption = f"means per image, at each mask's native resolution. Intervals: {BOOTSTRAP_DESCRIPTION}."
    if test_count := sum(row.p_value is not None for row in _list_rows(blocks)):
        columns["p"] = lambda row, _: _format_p_value(row.p_value)
        correction = (
            f"with Holm's correction for {test_count} comparisons" if test_count > 1 else "the only comparison"
        )
        caption += (
            " The best is in bold. p: two-sided Wilcoxon signed-rank test of each image's "
            f"{METRIC_HEADINGS[TESTED_METRIC]} against the dataset's first row, {correction}."
        )
    return _build_table("per-image", caption, blocks, columns)


def _build_pooled_table(blocks: Sequence[ComparisonBlock]) -> ReportTable:
    def format_pooled(name: str, row: ComparisonRow, block: ComparisonBlock) -> str:
        text = f"{row.pooled[name]:.{DECIMALS}f}"
        is_best = _is_best(name, row.pooled[name], [other.pooled[name] for other in block.rows])
        return BoldText(text) if is_best else text

    columns: dict[str, CellFormatter] = {"Size": lambda row, _: f"{row.image_size}×{row.image_size}"}
    for name in blocks[0].rows[0].pooled:
        columns[f"Pooled {METRIC_HEADINGS[name]}"] = functools.partial(format_pooled, name)
    return _build_table("pooled", "one confusion matrix of all pixels, at that size.", blocks, columns)


def _build_model_table(blocks: Sequence[ComparisonBlock]) -> ReportTable:
    columns: dict[str, CellFormatter] = {
        "Parameters": lambda row, _: f"{row.parameter_count:,}" if row.parameter_count else "?",
        "MACs": lambda row, _: f"{row.mac_count / 1e9:.4g} G" if row.mac_count else "?",
        "Training time": lambda row, _: _format_duration(row.training_seconds),
        "IoU": lambda row, _: f"{row.per_image['iou'].value:.{DECIMALS}f}",
        "Seen": lambda row, _: "?" if row.training_leak_count is None else str(row.training_leak_count),
        "Chosen on": lambda row, _: (
            "?" if row.validation_leak_count is None else str(row.validation_leak_count)
        ),
    }
    if any(len(row.run_ious) > 1 for row in _list_rows(blocks)):
        columns["IoU of each run"] = lambda row, _: ", ".join(f"{iou:.{DECIMALS}f}" for iou in row.run_ious)
    caption = (
        "MACs of one forward pass at the model's image size, one run's time in training steps on its own "
        "hardware, and the mean IoU per image. Seen counts the images in its training data, and Chosen on "
        "those in its validation data."
    )
    return _build_table("models", caption, blocks, columns)


def _build_difference_table(blocks: Sequence[ComparisonBlock]) -> ReportTable:
    def format_difference(name: str, row: ComparisonRow, _: ComparisonBlock) -> str:
        return _format_estimate(row.differences[name], sign="+") if row.differences else "baseline"

    caption = (
        "paired differences from the baseline. The intervals and the test cover the sampling of images, and "
        "not the variance between training runs."
    )
    columns: dict[str, CellFormatter] = {
        METRIC_HEADINGS[name]: functools.partial(format_difference, name) for name in ("iou", "dice", "hd95")
    }
    return _build_table("differences", caption, [block for block in blocks if len(block.rows) > 1], columns)


def _list_best_metrics(row: ComparisonRow, block: ComparisonBlock) -> list[str]:
    return [
        name
        for name in METRIC_HEADINGS
        if _is_best(name, row.per_image[name].value, [other.per_image[name].value for other in block.rows])
    ]


def _is_best(metric: str, value: float, values: Sequence[float]) -> bool:
    """Values that are equal at the printed precision are tied."""
    best = min(values) if metric in MINIMIZED_METRICS else max(values)
    return len(values) > 1 and round(value, DECIMALS) == round(best, DECIMALS)


def _format_estimate(estimate: Estimate, *, sign: str = "") -> str:
    value, *bounds = (
        f"{number:{sign}z.{DECIMALS}f}" for number in (estimate.value, *(estimate.interval or ()))
    )
    return (f"{value} ({' to '.join(bounds)})" if bounds else value).replace("-", "−")


def _format_p_value(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if value > 0.001 else "≤0.001"


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _build_csv_row(row: ComparisonRow, block: ComparisonBlock) -> dict[str, Any]:
    cells: dict[str, Any] = {
        "name": row.method.name,
        "parameters": row.parameter_count,
        "macs": row.mac_count,
        "image_size": row.image_size,
        "seen": row.training_leak_count,
        "runs": len(row.run_ious),
        **{f"pooled_{name}": value for name, value in row.pooled.items()},
    }
    for suffix, estimates in (("", row.per_image), ("_difference", row.differences)):
        for name in METRIC_HEADINGS:
            value, interval = estimates.get(name, (None, None))
            low, high = interval or (None, None)
            cells |= {f"{name}{suffix}": value, f"{name}{suffix}_low": low, f"{name}{suffix}_high": high}
    return cells | {
        "p_value": row.p_value,
        "uncorrected_p_value": row.uncorrected_p_value,
        "chosen_on": row.validation_leak_count,
        "resized": row.resized_count,
        "training_seconds": row.training_seconds,
        "best": " ".join(_list_best_metrics(row, block)),
        "data": block.data_label,
    }
