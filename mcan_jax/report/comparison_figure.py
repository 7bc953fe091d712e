"""The qualitative figure of a comparison: one row per image, with the ground truth and each method's mask."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from lesion_io import filesystem
from mcan_jax.evaluation import saved_masks
from mcan_jax.evaluation.case_selection import CaseSelection
from mcan_jax.evaluation.comparison import ComparisonBlock
from mcan_jax.evaluation.mask_sources import resize_mask
from mcan_jax.evaluation.stored_evaluations import ImageKey, MethodResult
from mcan_jax.report import charts
from mcan_jax.report.comparison_tables import format_footnotes, format_method_name

FILE_STEM = "comparison_cases"
CELL_WIDTH, PADDING, LINE_HEIGHT = 1.5, 0.04, 0.15  # In inches.
FONT_SIZE = 8
GROUND_TRUTH_COLOR = "#e8590c"


class FigureCell(NamedTuple):
    """One method's mask of one image. The three arrays have the same height and width."""

    thumbnail: np.ndarray
    ground_truth: np.ndarray
    mask: np.ndarray
    iou: float


def write_figures(
    output_directory: Path, blocks: Sequence[ComparisonBlock], selections: Sequence[CaseSelection]
) -> tuple[list[Path], list[str]]:
    """Writes a figure for each block whose masks were all saved. Returns the paths, and notes for the user."""
    for path in output_directory.glob(f"{FILE_STEM}*"):  # A stale figure would not match the new tables.
        if re.fullmatch(rf"{FILE_STEM}(_\d+)?\.(pdf|png)", path.name):
            path.unlink()
    paths, notes, names_without_masks = [], [], []
    for number, (block, selection) in enumerate(zip(blocks, selections, strict=True), start=1):
        columns = [_read_column(row.method, selection.images) for row in block.rows]
        names_without_masks += [
            row.method.name for row, column in zip(block.rows, columns, strict=True) if column is None
        ]
        if all(columns):
            figure = _draw_figure(block, selection, list(filter(None, columns)))
            stem = f"{FILE_STEM}_{number}" if len(blocks) > 1 else FILE_STEM
            for format in ("pdf", "png"):
                paths.append(output_directory / f"{stem}.{format}")
                filesystem.write_atomic(paths[-1], charts.encode_figure(figure, format, dpi=300))
            notes.append(f"{stem}.png and .pdf: {block.data_label}. {selection.description}")
    if names_without_masks:
        names = ", ".join(dict.fromkeys(names_without_masks))
        notes.append(f"For the figure of images and masks, evaluate these again with --save=masks: {names}.")
    return paths, notes


def _read_column(method: MethodResult, images: Sequence[ImageKey]) -> list[FigureCell] | None:
    """Reads each image from the first seed of the fold that has it. Returns None if a file is missing."""
    column = []
    for key in images:
        evaluation = next(evaluation for evaluation in method.evaluations if key in evaluation.metrics_by_image)
        mask = saved_masks.read_mask(evaluation.directory, key.id, evaluation.mask_checksums[key])
        arrays = saved_masks.read_thumbnail(evaluation.directory, key.id, key.ground_truth_checksum)
        if mask is None or arrays is None:
            return None
        thumbnail, ground_truth = arrays
        mask = resize_mask(mask, shape=ground_truth.shape)
        column.append(FigureCell(thumbnail, ground_truth, mask, evaluation.metrics_by_image[key]["iou"]))
    return column


def _draw_figure(
    block: ComparisonBlock, selection: CaseSelection, columns: Sequence[Sequence[FigureCell]]
) -> Figure:
    """Positions everything in inches from the top left, so that rows of any aspect ratio are tightly packed."""
    titles = [
        charts.wrap_text(title, CELL_WIDTH)
        for title in ("Image", "Ground truth", *map(format_method_name, block.rows))
    ]
    shapes = [cell.ground_truth.shape for cell in columns[0]]
    heights = [CELL_WIDTH * np.clip(height / width, 0.5, 1.5) for height, width in shapes]
    labels = [
        charts.wrap_text(key.id, height + 0.2) for key, height in zip(selection.images, heights, strict=True)
    ]
    left, top = _measure_text_height(labels) + 2 * PADDING, _measure_text_height(titles) + 2 * PADDING
    column_lefts = [left + index * (CELL_WIDTH + PADDING) for index in range(len(titles))]
    width, bottom = column_lefts[-1] + CELL_WIDTH + PADDING, top + sum(heights) + PADDING * len(heights)
    caption = charts.wrap_text(_format_caption(block, selection), width)
    figure = Figure((width, bottom + _measure_text_height([caption]) + 2 * PADDING))
    canvas = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(figure.get_figheight(), 0))
    canvas.set_axis_off()

    def draw_text(x: float, y: float, text: str, **style: Any) -> None:
        canvas.text(x, y, text, fontsize=FONT_SIZE, parse_math=False, **style)

    for x, title in zip(column_lefts, titles, strict=True):
        draw_text(x + CELL_WIDTH / 2, top - PADDING, title, ha="center", va="bottom")
    draw_text(PADDING, bottom + PADDING, caption, va="top", color="#444")
    for label, height, cells in zip(labels, heights, zip(*columns, strict=True), strict=True):
        draw_text(left - PADDING, top + height / 2, label, rotation=90, ha="right", va="center", ma="center")
        panels = [
            canvas.inset_axes((x, top, CELL_WIDTH, height), transform=canvas.transData) for x in column_lefts
        ]
        _draw_row(panels, cells)
        top += height + PADDING
    return figure


def _draw_row(panels: Sequence[Any], cells: Sequence[FigureCell]) -> None:
    ground_truth = cells[0].ground_truth
    panels[0].imshow(cells[0].thumbnail)
    for axes, mask in zip(panels[1:], (ground_truth, *(cell.mask for cell in cells)), strict=True):
        axes.imshow(mask, cmap="gray", vmin=0, vmax=1)
    for axes, cell in zip(panels[2:], cells, strict=True):
        if ground_truth.any() and not ground_truth.all() and min(ground_truth.shape) > 1:
            axes.contour(ground_truth, [0.5], colors=GROUND_TRUTH_COLOR, linewidths=0.7)
        background = {"facecolor": "black", "edgecolor": "none", "pad": 1}
        style = {"color": "white", "fontsize": FONT_SIZE, "bbox": background, "ha": "right", "va": "bottom"}
        axes.text(0.98, 0.03, f"{cell.iou:.2f}", transform=axes.transAxes, **style)
    for axes in panels:
        axes.set_axis_off()


def _format_caption(block: ComparisonBlock, selection: CaseSelection) -> str:
    sentences = [
        f"{block.data_label}.",
        selection.description,
        "The orange contour is the ground truth, and the number is the IoU.",
    ]
    seed_counts = (
        sum(selection.images[0] in evaluation.metrics_by_image for evaluation in row.method.evaluations)
        for row in block.rows
    )
    if max(seed_counts) > 1:
        sentences.append("Of several seeds, the first is shown.")
    return " ".join([*sentences, format_footnotes(block.rows)])


def _measure_text_height(texts: Sequence[str]) -> float:
    return LINE_HEIGHT * max(text.count("\n") + 1 for text in texts)
