"""Matplotlib charts. Each has its dataset as the title, because it may be copied out of its page."""

import base64
import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mcan_jax.evaluation.metrics import JACCARD_THRESHOLD
from mcan_jax.evaluation.statistics import Estimate

BLUE, ORANGE = "#2563a8", "#c2570c"
CAPTION_STYLE: dict[str, Any] = {"fontsize": 9, "color": "#555", "parse_math": False}
CHARACTERS_PER_INCH = 13


def plot_curves(
    steps: Sequence[int], curves: Mapping[str, np.ndarray], *, xlabel: str, ylabel: str, title: str
) -> Figure:
    """Plots up to two `curves` over the integer `steps`."""
    figure, axes = _create_chart(title, xlabel=xlabel, ylabel=ylabel)
    for (name, values), color in zip(curves.items(), (BLUE, ORANGE), strict=False):
        axes.plot(steps, values, color=color, label=name, marker="." if len(steps) < 30 else "")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False)
    return figure


def plot_iou_histogram(ious: Sequence[float], *, title: str) -> Figure:
    figure, axes = _create_chart(title, xlabel="IoU", ylabel="Images", xlim=(0, 1))
    _, edges, bars = axes.hist(ious, np.arange(21) / 20, edgecolor="white")
    for left_edge, bar in zip(edges, bars, strict=False):
        bar.set_facecolor(ORANGE if left_edge < JACCARD_THRESHOLD else BLUE)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_bars(estimates: Mapping[str, Estimate], *, xlabel: str, title: str) -> Figure:
    figure, axes = _create_chart(
        title, size=(4.4, _compute_panel_height(estimates)), xlabel=xlabel, xlim=(0, 1)
    )
    _draw_bars(axes, estimates)
    return figure


def plot_bar_panels(
    estimates_by_title: Mapping[str, Mapping[str, Estimate]], *, xlabel: str, footnote: str
) -> Figure:
    """Stacks one bar chart per title."""
    width, heights = 6.5, list(map(_compute_panel_height, estimates_by_title.values()))
    figure = Figure((width, sum(heights) + (0.4 if footnote else 0)), layout="constrained")
    panels = figure.subplots(len(estimates_by_title), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, estimates) in zip(panels, estimates_by_title.items(), strict=True):
        axes.set(xlabel=xlabel, xlim=(0, 1))
        axes.set_title(textwrap.fill(title, 50), **CAPTION_STYLE)
        axes.spines[["top", "right"]].set_visible(False)
        _draw_bars(axes, estimates)
    if footnote:
        figure.supxlabel(wrap_text(footnote, width), **CAPTION_STYLE)
    return figure


def encode_figure(figure: Figure, format: str, *, dpi: int = 200) -> bytes:
    """Returns reproducible bytes. A PDF gets TrueType fonts, because publishers reject the default Type 3."""
    metadata = {"CreationDate": None} if format == "pdf" else {"Date": None}
    with matplotlib.rc_context({"svg.hashsalt": "mcan-jax", "pdf.fonttype": 42}):
        figure.savefig(buffer := io.BytesIO(), format=format, dpi=dpi, metadata=metadata)
    return buffer.getvalue()


def encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def wrap_text(text: str, width_inches: float) -> str:
    return textwrap.fill(text, int(CHARACTERS_PER_INCH * width_inches))


def _compute_panel_height(estimates: Mapping[str, Estimate]) -> float:
    return 1.4 + 0.45 * len(estimates)


def _draw_bars(axes: Any, estimates: Mapping[str, Estimate]) -> None:
    for index, (value, interval) in enumerate(estimates.values()):
        axes.barh(index, value, 0.65, color=BLUE)
        axes.plot(interval or (), [index] * len(interval or ()), color="black", marker="|")
        axes.text(0.02, index, f"{value:.3f}", va="center", color="white" if value > 0.2 else "black")
    labels = ["\n".join(textwrap.fill(line, 36) for line in name.splitlines()) for name in estimates]
    axes.set_yticks(range(len(estimates)), labels, parse_math=False)
    axes.invert_yaxis()


def _create_chart(
    title: str, *, size: tuple[float, float] = (4.4, 3), **axes_options: Any
) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    figure.suptitle(wrap_text(title, size[0]), **CAPTION_STYLE)
    axes = figure.add_subplot(**axes_options)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
